import csv
import json
import time
from pathlib import Path

import jiwer
import numpy as np
import pytest
import soundfile
import torch

from prob_sparse_conformer import ProbSparseConformerEncoder
from prob_sparse_conformer.attention.options import PRESETS
from prob_sparse_conformer.cli import main
from prob_sparse_conformer.engine import limits
from prob_sparse_conformer.engine.cpu_runner import CpuRunner
from prob_sparse_conformer.evaluation import run
from speech import RATE, SAMPLE, SAMPLE_TEXT, make_recording, make_utterances, say


@pytest.fixture
def evaluate(tiny_models, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments, model="transducer-latest"):
        status = main(["evaluate", "--model", str(tiny_models / model), *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


def write_kaldi_directory(**tables):
    Path("data").mkdir()
    for name, text in tables.items():
        Path("data", name.replace("_", ".")).write_bytes(text.encode())
    return "data"


def write_corpus(waveforms, texts):
    for number, samples in enumerate(waveforms):
        soundfile.write(f"{number}.flac", samples, RATE)
    wav_scp = "".join(f"{number} {number}.flac\n" for number in range(len(texts)))
    return write_kaldi_directory(
        wav_scp=wav_scp, text="".join(f"{n} {t}\n" for n, t in enumerate(texts))
    )


def read_results(directory):
    with Path(directory, "results.csv").open() as file:
        rows = {row["setting"]: row for row in csv.DictReader(file)}
    return rows, [
        json.loads(line) for line in Path(directory, "texts.jsonl").read_text().splitlines()
    ]


def test_sweep_scores_each_setting_and_names_the_best(librispeech_corpus, evaluate):
    status, out, _ = evaluate(
        *(librispeech_corpus, "--limit", 9, "--preset", "paper", "--stock"),
        *("--sweep", "sparse_rate=0.2,1"),
    )
    rows, texts = read_results("evaluation-1")
    assert status == 0
    assert list(rows) == ["dense", "sparse_rate=0.2", "sparse_rate=1", "stock"]
    assert len({row["key"].partition("-")[0] for row in texts}) == 3
    for name, row in rows.items():
        wer = jiwer.wer([item["reference"] for item in texts], [t["texts"][name] for t in texts])
        assert float(row["wer"]) == pytest.approx(100 * wer, abs=0.01)
        assert float(row["real_time_factor"]) > 0 and float(row["peak_mib"]) > 0
        assert f"{100 * wer:.2f}" in next(
            line for line in out.splitlines() if line.startswith(name)
        )
    assert float(rows["sparse_rate=0.2"]["loss_low"]) > 10  # the paper's rule, with no retraining
    for same in ("sparse_rate=1", "stock"):
        assert rows[same]["loss_low"] == rows[same]["loss_high"] == "0"
    assert float(rows["stock"]["peak_mib"]) > float(rows["dense"]["peak_mib"])
    assert "Within 0.5 WER points of dense: sparse_rate=1." in out
    assert rows["sparse_rate=0.2"]["sparse_on"] == "9"
    assert "Speed was not judged" in out and "speed-up" not in out
    assert Path("evaluation-1/error_against_speed.png").read_bytes().startswith(b"\x89PNG")


def test_precision_sweep_packs_weights_once_per_precision(evaluate, monkeypatch):
    packed, pack = [], CpuRunner.__init__

    def note_packing(runner, stack, backend):
        packed.append(backend.precision)
        pack(runner, stack, backend)

    monkeypatch.setattr(CpuRunner, "__init__", note_packing)
    data = write_corpus(*make_utterances(3))
    _, out, _ = evaluate(data, "--preset", "exact", "--sweep", "precision=bf16,int8")
    rows = read_results("evaluation-1")[0]
    assert [row["precision"] for row in rows.values()] == packed == ["fp32", "bf16", "int8"]
    assert "Within 0.5 WER points of dense: precision=bf16, precision=int8." in out

    evaluate(data, "--out", "auto")
    chosen = ProbSparseConformerEncoder(80, num_blocks=1).precision
    assert read_results("auto")[0]["sparse"]["precision"] == chosen


def test_segments_give_the_texts_of_their_own_files(evaluate):
    (first, second), (one, two) = make_utterances(2)
    for name, samples in {"1": first, "2": second, "a b": np.concatenate([first, second])}.items():
        soundfile.write(f"{name}.wav", samples, RATE)
    text, cut = f"a {one}\nb {two}\nlate WORDS\n", len(first) / RATE
    evaluate(write_kaldi_directory(wav_scp="a 1.wav\nb 2.wav", text=text), "--out", "apart")
    Path("data/wav.scp").write_text("both a b.wav")
    Path("data/segments").write_text(f"a both 0 {cut}\nb both {cut} -1\nlate both 1 99\n")
    _, out, err = evaluate("data", "--out", "joined")
    assert read_results("joined")[1][:2] == read_results("apart")[1][:2]
    assert "2 utterances" in out and "1 left out" in out
    assert "late runs past the end of a b.wav" in err


def test_untidy_kaldi_directory_scores_as_a_clean_one(evaluate):
    Path("bad.wav").write_text("not audio")
    data = write_kaldi_directory(
        wav_scp=f"\ufeffa\t{SAMPLE}\r\n\r\nbad bad.wav\r\npipe touch ran |\r\n",
        text=f"\ufeffa\t{SAMPLE_TEXT.capitalize()}.\r\nbad A\r\npipe B\r\nlost C\r\n",
    )
    _, out, err = evaluate(data, "--out", "out")
    rows, [row, *errors] = read_results("out")
    wer = jiwer.wer(SAMPLE_TEXT, row["texts"]["sparse"])
    assert float(rows["sparse"]["wer"]) == pytest.approx(100 * wer, abs=0.01)
    assert {item["key"] for item in errors} == {"bad", "pipe", "lost"}
    assert "3 left out" in out and all(item["error"] in err for item in errors)
    assert not Path("ran").exists()


def test_manifest_is_scored_and_list_of_paths_is_compared_with_dense(evaluate):
    row = {"audio_filepath": str(SAMPLE), "text": f"[noise] {SAMPLE_TEXT} again"}
    Path("manifest.json").write_text(json.dumps(row))
    _, out, _ = evaluate("manifest.json", "--out", "scored")
    dense = read_results("scored")[0]["dense"]
    assert [dense[kind] for kind in ("substitutions", "deletions", "insertions")] == list("010")
    assert " 0/1/0 " in out and "no transcripts" not in out

    Path("files.txt").write_text(str(SAMPLE))
    _, out, _ = evaluate("files.txt", "--preset", "paper", "--out", "compared")
    rows, [texts] = read_results("compared")
    assert texts["reference"] == SAMPLE_TEXT and "With no transcripts" in out
    assert float(rows["dense"]["wer"]) == 0 < float(rows["sparse"]["wer"])


def test_chinese_is_compared_by_character(aishell_corpus, evaluate):
    _, out, _ = evaluate(aishell_corpus, "--limit", 1)
    assert "CER loss" in out and "WER" not in out
    assert not list(Path().iterdir())


def test_utterance_that_fails_in_dense_is_excluded_from_every_setting(evaluate, monkeypatch):
    monkeypatch.setattr(limits, "MAX_KEYS", 100)
    segments = "a r 0 2\nb r 0 2\nlong r 0 -1\n"
    data = write_kaldi_directory(wav_scp=f"r {SAMPLE}", segments=segments, text="a A\nb B\nlong C")
    _, _, err = evaluate(data, "--set", "max_context=32", "--out", "out")
    assert [len(row.get("texts", ())) for row in read_results("out")[1]] == [2, 2, 0]
    assert "the setting dense fails on long" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--sweep", "sparse_rate=0.5,2"], "sparse_rate must be a number in (0, 1], not 2"),
        (["--sweep", "rate=0.5"], "unknown option rate"),
        (["--sweep", "lazy=value", "--sweep", "lazy=pooled"], "swept twice"),
        (["--sweep", f"near_frames={','.join(map(str, range(65)))}"], "at most 64"),
        (["--sweep", "precision=fp32,fp8"], "precision must be one of"),
        (["--out", "data"], "data exists"),
        (["--out", "data", "--overwrite"], "would delete data"),
        ([], "no speech to score; a: cannot read absent.wav"),
    ],
)
def test_invalid_arguments_are_reported(evaluate, arguments, message):
    status, out, err = evaluate(
        write_kaldi_directory(wav_scp="a absent.wav", text="a A"), *arguments
    )
    assert (status, out) == (1, "")
    assert message in err


def test_overwrite_never_deletes_the_model_or_audio_excluded_by_limit(evaluate, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    Path("mine").mkdir()
    data = write_kaldi_directory(wav_scp="a a.wav\nb mine/b.wav", text="a A\nb B")
    assert "would delete mine" in evaluate(data, "--limit", "1", "--out", "mine", "--overwrite")[2]
    Path("model").mkdir()
    assert "would delete" in evaluate(data, "--model=~/model", "--out", "model", "--overwrite")[2]


LOSSY_OPTIONS = ("--set", "sparse_rate=0.01", "--set", "lazy=value", "--set", "dense_below=256")


def test_setting_that_did_not_run_is_not_approved(evaluate):
    waveforms, texts = make_utterances(3)
    waveforms[0] = np.pad(waveforms[0], (0, 30 * RATE))  # long, but the encoder gets no silence
    data = write_corpus(waveforms, texts)
    _, out, _ = evaluate(data, *LOSSY_OPTIONS, "--out", "out")
    row = read_results("out")[0]["sparse"]
    assert (row["loss"], row["sparse_on"], row["bounded_on"]) == ("0", "0", "0")
    assert "long enough for sparse attention to run: sparse." in out and "Within" not in out

    # The bound acts on these clips, but that does not test the lazy queries; nor the other way.
    _, out, _ = evaluate(data, *LOSSY_OPTIONS, "--set", "max_context=32", "--max-loss", 100)
    assert "long enough for sparse attention" in out and "Within" not in out
    _, out, _ = evaluate(data, *LOSSY_OPTIONS, "--set", "dense_below=0", "--max-loss", 100)
    assert "long enough for bounded attention" in out and "Within" not in out


def test_short_utterances_do_not_hide_the_damage_to_a_long_one(evaluate):
    (waveforms, texts), (long, text) = make_utterances(30), make_recording(16)
    data = write_corpus([*waveforms, long], [*texts, text])
    _, out, _ = evaluate(data, *LOSSY_OPTIONS, "--max-loss", 15, "--out", "ruinous")
    row = read_results("ruinous")[0]["sparse"]
    assert (row["sparse_on"], row["bounded_on"]) == ("1", "1")
    assert float(row["loss"]) < 15 < float(row["loss_there"])
    assert float(row["speedup_low"]) < float(row["speedup"]) < float(row["speedup_high"])
    assert "No setting that ran is within 15" in out
    assert "Within 15 WER points of dense: sparse." in evaluate(data, "--max-loss", 15)[1]


def test_beam_search_is_credited_only_with_the_segments_that_it_decoded(evaluate):
    data = write_corpus(*zip(make_recording(41), strict=True))
    evaluate(data, "--beam-size", 2, "--out", "out")
    assert read_results("out")[0]["sparse"]["bounded_on"] == "0"


def test_every_setting_has_run_on_speech_before_it_is_timed(evaluate, monkeypatch):
    calls, warm = [], []

    def note_call(module, *_):
        if isinstance(module, ProbSparseConformerEncoder):
            calls.append(module.options)

    def clock():
        warm.append(set(calls))
        return time.perf_counter()

    monkeypatch.setattr(run, "perf_counter", clock)
    speech, text = say()
    data = write_corpus([np.pad(speech, (5 * RATE, 0))], [text])
    with torch.nn.modules.module.register_module_forward_hook(note_call):
        evaluate(data)
    assert warm[0] == {PRESETS[name].resolve(256) for name in ("exact", "default")}


def test_output_directory_that_cannot_be_made_fails_before_the_model_is_loaded(evaluate):
    data = write_corpus(*make_utterances(1))
    status, out, err = evaluate(data, "--out", "0.flac/out", model="absent")
    assert (status, out) == (1, "") and "cannot write 0.flac/out" in err


def test_decode_config_applies_to_every_row(evaluate):
    data = write_corpus([say()[0]], [say()[1]])
    Path("decode.yaml").write_text("{ctc_weight: 0.0, lm_weight: 0.6, maxlenratio: -3.0}")
    arguments = "--decode-config", "decode.yaml", "--beam-size", 2, "--out", "out"
    status, out, _ = evaluate(data, *arguments, model="hybrid-legacy")
    assert status == 0
    assert "maxlenratio=-3.0, beam_size=2; no language model" in out
    assert all(
        float(row["wer"]) > 80 for row in read_results("out")[0].values()
    )  # cut at three tokens
    status, _, err = evaluate(data, "--beam-size", 2, "--decoder", "ctc")
    assert status == 1 and "--decoder ctc has no beam" in err


def test_piped_line_is_scored_only_if_allowed(evaluate):
    data = write_kaldi_directory(wav_scp=f"a cat '{SAMPLE}' |\n", text=f"a {SAMPLE_TEXT}\n")
    status, _, err = evaluate(data)
    assert status == 1 and "--allow-pipes" in err
    assert evaluate(data, "--allow-pipes", "--out", "out")[0] == 0
    assert read_results("out")[1][0]["texts"]["dense"] == SAMPLE_TEXT


def test_hotwords_get_a_recall_and_false_alarms(evaluate):
    data = write_corpus([say()[0]], [SAMPLE_TEXT])
    hotwords = ["--hotword", "old man", "--hotword", "Childred", "--hotword-weight", 3]
    status, out, _ = evaluate(data, *hotwords, "--out", "out")
    assert status == 0 and "hotword recall" in out and "1/1 (100%)" in out
    row = read_results("out")[0]["sparse"]
    assert [row[x] for x in ("hotwords_spoken", "hotwords_recalled", "false_alarms")] == ["1"] * 3
