"""egs/custom, on Kaldi-style directories and on recordings with no transcripts."""

import re
import shutil

import numpy as np
import pytest
import soundfile

from full_disk import limit_file_size
from modelscope_server import serve_modelscope
from prob_sparse_conformer.audio.kaldi import read_table
from prob_sparse_conformer.recipes.tokens import learn_tokens
from speech import RATE, SAMPLE, SAMPLE_TEXT, make_recording, room_noise, say

SPEECH = say()[0]


@pytest.fixture
def corpus(tmp_path):
    (root := tmp_path / "my data").mkdir()
    return root


@pytest.fixture
def model(tiny_models):
    return tiny_models / "transducer-latest"


@pytest.fixture
def run_custom(run_recipe, corpus):
    def run(*arguments, status=0):
        options = ["--corpus", corpus, "--stop-stage", "tokens", "--override", "data.speeds=[1.0]"]
        return run_recipe("custom", *options, *arguments, status=status)

    return run


def write_tables(directory, **tables):
    """Write them with a BOM and CRLF, as Notepad does."""
    directory.mkdir(exist_ok=True)
    for name, lines in tables.items():
        (directory / name.replace("_", ".")).write_bytes("\r\n".join(lines).encode("utf-8-sig"))


def write_sample(directory, count=1, text=SAMPLE_TEXT):
    keys = [f"{directory.name[0]}{number}" for number in range(count)]
    write_tables(directory, wav_scp=[f"{key} {SAMPLE}" for key in keys])
    if text:
        write_tables(directory, text=[f"{key} {text}" for key in keys])


def read_clips(exp, name):
    paths = read_table(exp / "data" / name / "wav.scp")
    return {key: soundfile.read(path, dtype="float32")[0] for key, path in paths.items()}


def test_custom_recipe_reads_segments_archives_and_pipes(run_custom, corpus, exp):
    (archive := corpus / "wav.ark").write_bytes(b"b " + SAMPLE.read_bytes())
    piped = shutil.copy(SAMPLE, corpus / "piped.wav")
    write_tables(
        corpus / "train",
        wav_scp=[f"a {SAMPLE}", f"b {archive}:2", f"c echo >> '{exp}.log'; cat '{piped}' |"],
        segments=["../../up a 0 1", "u2 b 1 2", "u3 c 2 3", "u4 c 3 4", "late a 9 10"],
        text=["../../up THE", "u2 OLD", "u3 MAN", "u4 RIVER", "late NO"],
    )
    for split, span in (("dev", "4 5"), ("test", "0.5 1.5")):  # one id, and different audio
        write_tables(corpus / split, wav_scp=[f"a {SAMPLE}"], segments=[f"u2 a {span}"])
        write_tables(corpus / split, text=["u2 THE"])
    log = exp.with_name(f"{exp.name}.log")

    assert "add --allow-pipes" in run_custom(status=1) and not log.exists()
    assert "runs past the end" in run_custom("--allow-pipes")
    actual = [
        clip for name in ("train", "valid", "test/test") for clip in read_clips(exp, name).values()
    ]
    for clip, start in zip(actual, (0, 1, 2, 3, 4, 0.5), strict=True):
        np.testing.assert_allclose(clip, SPEECH[int(start * RATE) :][:RATE], atol=1e-4)
    assert len(list(exp.glob("audio/*/*.flac"))) == 6

    assert "  tokens/" not in run_custom("--allow-pipes") and log.read_text() == "\n"
    soundfile.write(piped, SPEECH[::-1], RATE)
    assert "  tokens/" in run_custom("--allow-pipes")


def test_custom_recipe_holds_out_missing_dev_and_test(run_custom, corpus, exp):
    write_sample(corpus, count=20)
    assert "2 for dev, 2 for test" in run_custom()
    ids = [set(read_table(exp / "data" / x / "text")) for x in ("train", "valid", "test/test")]
    assert list(map(len, ids)) == [16, 2, 2] and len(set.union(*ids)) == 20


def test_custom_recipe_reports_layout_errors(run_recipe, run_custom, corpus):
    assert "give --corpus DIR" in run_recipe("custom", status=1)
    assert "no audio or video files" in run_custom(status=1)
    write_sample(corpus / "training")
    assert "no split train (it has: training)" in run_custom(status=1)
    write_sample(corpus / "train")
    assert "too few to hold some out" in run_custom(status=1)
    assert "no split val " in run_custom("--override", "data.valid=[val]", status=1)
    write_tables(corpus / "training", wav_scp=["t0 other.wav"])
    both = "data.train=[train, training]"
    assert "t0 names different audio" in run_custom("--override", both, status=1)
    write_sample(corpus / "train", count=3)
    assert "it is too long: 5.33 s" in run_custom("--override", "data.max_seconds=5", status=1)
    (corpus / "train/wav.scp").unlink()
    assert "has a text, but no wav.scp" in run_custom(status=1)


@pytest.mark.parametrize(
    ("text", "is_bpe"),
    [
        ("straße über öl", True),
        ("привет старый мир", True),
        ("老人走到河边 ok", False),
        ("สวัสดีครับ", False),
        (" ".join(chr(0xAC00 + 2 * n) + chr(0xAC01 + 2 * n) for n in range(40)), False),
    ],
)
def test_auto_token_type_follows_the_writing_system(text, is_bpe, tmp_path):
    learn_tokens([text], "auto", 60, tmp_path)
    assert (tmp_path / "bpe.model").exists() == is_bpe
    assert set(text) - {" "} <= set((tmp_path / "tokens.txt").read_text(encoding="utf-8"))


def test_transcripts_are_normalized_to_the_initial_models_tokens(run_custom, corpus, exp, model):
    write_sample(corpus, count=3, text=f"“The old-man,” <unk> {SAMPLE_TEXT.lower() * 2} 7.")
    assert "will be learnt as <unk>" in run_custom("--init", model)
    [text] = read_table(exp / "data/train/text").values()
    assert text == f"THE OLD MAN <unk> {SAMPLE_TEXT * 2} 7"


def test_supervised_experiment_without_transcripts_is_refused_early(run_custom, corpus, exp, model):
    write_sample(corpus, count=3, text=None)
    output = run_custom("--init", model, "--experiment", "taught,E1,B1", status=1)
    assert "E1 and B1 cannot be trained without transcripts" in output
    assert "B0 cannot be trained without" in run_custom("--experiment", "taught", status=1)
    assert not list(exp.glob("[!.]*"))
    run_custom("--init", model, "--experiment", "taught")
    assert "without transcripts" in run_custom("--init", model, "--stage", "tokens", status=1)


def test_untranscribed_recordings_are_split_at_pauses(run_custom, corpus, exp, model):
    recording = np.concatenate([part for _ in range(10) for part in (SPEECH, room_noise(1))])
    (corpus / "day 1").mkdir()
    soundfile.write(corpus / "day 1/long talk.flac", recording, RATE)
    soundfile.write(corpus / "silent.wav", np.zeros(RATE), RATE)
    (corpus / "broken.mp3").write_text("not audio")
    options = ["--init", model, "--experiment", "taught"]
    assert "give an --exp outside it" in run_custom(*options, "--exp", corpus / "exp", status=1)

    assert "2 left out" in run_custom(*options)
    parts = read_clips(exp, "train") | read_clips(exp, "valid") | read_clips(exp, "test/test")
    assert all(key.startswith("day%201/long%20talk.flac-") for key in parts)
    np.testing.assert_allclose(
        np.concatenate([parts[k] for k in sorted(parts)]), recording, atol=1e-4
    )
    for part in parts.values():
        assert len(part) <= 30 * RATE and np.abs(part[-RATE // 10 :]).max() < 0.005
    assert all(read_table(exp / "data/train/text").values())  # ESPnet's statistics need a value
    assert "data/train" not in run_custom(*options)


def test_recipe_resumes_after_a_full_disk(run_custom, corpus, exp, model, tmp_path):
    write_sample(corpus, count=3)
    model = shutil.copytree(model, tmp_path / "initial")
    (model / "LICENSE").write_bytes(terms := bytes(2**23))  # the largest file, and the last
    options = ["--init", model, "--experiment", "B0", "--decoder", "ctc", "--stop-stage", "pack"]
    for max_bytes, stage in ((0, "prepare"), (150_000, "average"), (2**22, "pack")):
        with limit_file_size(max_bytes):
            output = run_custom(*options, status=1)
        assert "File too large" in output and re.findall(r"stage \d+: (\w+)", output)[-1] == stage
    run_custom(*options)
    assert (exp / "models/B0/LICENSE").read_bytes() == terms


@pytest.mark.slow
def test_taught_experiment_needs_only_audio(run_custom, corpus, exp, model):
    for seed in range(4):
        soundfile.write(corpus / f"{seed}.ogg", make_recording(4, seed)[0], RATE)
    options = [
        "--init",
        model,
        "--experiment",
        "taught",
        "--decoder",
        "ctc",
        "--stop-stage",
        "pack",
    ]
    output = run_custom(*options)
    assert "end within the warm-up of 10" in output
    assert "| test (against B0's text) | taught " in output and "and not accuracy" in output
    assert "(against B0's text),taught" in (exp / "models/taught/results.csv").read_text()


@pytest.mark.slow
def test_upload_refuses_a_clearly_worse_or_stale_model(
    run_custom, corpus, exp, model, tmp_path, monkeypatch
):
    write_sample(corpus, count=3)
    options = ["--init", model, "--experiment", "default-untuned", "--decoder", "ctc"]
    options += ["--set", "lazy=value", "--set", "dense_below=0", "--stop-stage", "upload"]
    options += ["--upload", "owner/name"]
    with serve_modelscope(monkeypatch, tmp_path) as hub:
        output = run_custom(*options, status=1)
        assert "Use B0." in output and "add --allow-worse" in output and not hub.models
        assert "too small to trust" in output

        # What another run packed under that name is not what this verdict is about.
        (card := next(exp.glob("models/B0@*/results.csv"))).write_text("set,system,WER\n")
        assert "use --stage 10" in run_custom(
            *options, "--allow-worse", "--stage", "upload", status=1
        )
        assert not hub.models and card.exists()
