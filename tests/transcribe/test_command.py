import json
import signal
import subprocess
import sys
from dataclasses import replace
from functools import partial
from importlib.metadata import version

import jiwer
import numpy as np
import pytest
import soundfile
import soxr
import torch
from hypothesis import given
from hypothesis import strategies as st

from audio_cases import SPEECH, cut_off, encode, mux, zero_bytes
from prob_sparse_conformer.audio import Sound, read_audio
from prob_sparse_conformer.audio.recordings import Recording
from prob_sparse_conformer.cli import main
from prob_sparse_conformer.engine.scheduler import batch_by_length
from prob_sparse_conformer.errors import InputError
from prob_sparse_conformer.models.load import load_model
from prob_sparse_conformer.pipeline.transcription import (
    GROUP_RECORDINGS,
    GROUP_SECONDS,
    LONG_SECONDS,
    group_by_duration,
    transcribe_group,
    transcribe_recordings,
)
from speech import RATE, SAMPLE, SAMPLE_TEXT, texts_of


def test_fresh_process_repeats_the_rows_quietly_and_skips_slow_imports(tmp_path, model, transcribe):
    slow = {"espnet2.tasks.asr", "funasr", "transformers", "torch._dynamo", "scipy.linalg"}
    script = (
        "import sys; from prob_sparse_conformer.cli import main; status = main(sys.argv[1:]);"
        f"assert not {slow} & set(sys.modules);"
        "sys.exit(status)"
    )
    (tmp_path / "wav.scp").write_text("".join(f"{number} {SAMPLE}\n" for number in range(9)))
    arguments = [tmp_path / "wav.scp", "--format", "jsonl"]
    arguments += ["--set", "dense_below=0", "--set", "selection=random"]
    _, expected, _ = transcribe(*arguments)  # this also compiles the kernels
    command = [sys.executable, "-c", script, "transcribe", "--model", model, *arguments]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (process.stdout, process.stderr) == (expected, "")
    rows = [json.loads(line) for line in expected.splitlines()]
    assert [row["words"] for row in rows] == 9 * [rows[0]["words"]]
    assert jiwer.cer(SAMPLE_TEXT, rows[0]["text"]) < 0.15


def test_transcript_is_independent_of_batch_mates(model):
    speech = read_audio(SAMPLE, RATE)
    clips = [speech[:RATE], np.resize(speech, 15 * RATE)]
    recognizer = load_model(model, settings={"dense_below": 0}).recognizer()
    state = torch.get_rng_state()
    alone = [recognizer.transcribe([clip])[0] for clip in clips]
    assert recognizer.transcribe(clips) == alone == recognizer.transcribe(clips[::-1])[::-1]
    assert torch.equal(torch.get_rng_state(), state)


def test_recognizer_takes_any_source_and_refuses_nan(tmp_path, model):
    recognizer = load_model(model).recognizer()
    m4a = encode(tmp_path / "index-last.m4a", "aac").read_bytes()
    aiff = encode(tmp_path / "a.aiff", "pcm_s16be").read_bytes()
    arrays = [SPEECH[None], np.stack([SPEECH, SPEECH]), torch.from_numpy(SPEECH)]
    assert texts_of(recognizer, [SAMPLE, m4a, aiff, *arrays]) == 6 * [SAMPLE_TEXT]
    with pytest.raises(InputError, match="NaN"):
        recognizer.transcribe([np.append(SPEECH, np.nan)])


def test_stereo_mp3_gives_the_text_of_the_mono_wav(tmp_path, transcribe):
    stereo = soxr.resample(np.stack(2 * [read_audio(SAMPLE, RATE)], axis=1), RATE, 44100)
    soundfile.write(tmp_path / "a.mp3", stereo, 44100, compression_level=0)
    assert transcribe(tmp_path / "a.mp3") == transcribe(SAMPLE)


def test_very_short_file_among_a_thousand_gives_empty_text(tmp_path, transcribe):
    speech = read_audio(SAMPLE, RATE)
    for number in range(1001):
        soundfile.write(
            tmp_path / f"{number:04}.wav", speech[: 700 if number == 500 else 6000], RATE
        )
    status, out, err = transcribe(tmp_path)
    texts = [line.split("\t")[1] for line in out.splitlines()]
    assert status == 0 and "1001/1001" in err
    assert all(line.isprintable() for line in err.split("\n"))  # a log gets no control codes
    assert texts.pop(500) == "" and texts[0] and texts == 1000 * texts[:1]


def test_segments_beside_a_wav_scp_name_the_results(tmp_path, transcribe):
    (tmp_path / "wav.scp").write_text(f"whole {SAMPLE}\n")
    (tmp_path / "segments").write_text("start whole 0 2\nrest whole 2 -1\n")
    start, rest = transcribe(tmp_path / "wav.scp")[1].splitlines()
    assert start.startswith("start\tTHE OLD M") and "GLAD" not in start
    assert rest.startswith("rest\t") and "GLAD" in rest and "OLD" not in rest


def test_bad_and_tiny_files_do_not_stop_a_directory(tmp_path, transcribe):
    speech = read_audio(SAMPLE, RATE)
    one_side = np.stack([0 * speech, speech], axis=1)
    (tmp_path / "a.wav").write_text("not audio")
    soundfile.write(tmp_path / "b.wav", speech[:0], RATE)
    soundfile.write(tmp_path / "c.wav", speech[:800], RATE)
    soundfile.write(tmp_path / "d.wav", speech, RATE)
    soundfile.write(tmp_path / "会 议.FLAC", soxr.resample(one_side, RATE, 44100), 44100)

    status, out, err = transcribe(tmp_path, "--format", "jsonl")
    bad, empty, tiny, mono, stereo = map(json.loads, out.splitlines())
    assert status == 1
    assert bad.keys() == {"key", "error"} and bad["error"] in err
    assert empty == {"key": "b", "text": "", "words": [], "duration": 0.0}
    assert tiny["text"] == ""
    assert stereo["key"] == "会 议"
    assert stereo["text"] == mono["text"] == " ".join(word["word"] for word in mono["words"])


def test_damage_is_in_the_row_and_on_stderr(tmp_path, transcribe):
    names = ("damaged", "half", "healthy")
    damaged, half, _ = (
        encode(tmp_path / f"{n}.flac", "flac", samples=np.tile(SPEECH, 3)) for n in names
    )
    zero_bytes(damaged, 0.03)
    cut_off(half, 0.5)
    (tmp_path / "raw.pcm").write_bytes(SAMPLE.read_bytes()[44:])

    status, out, err = transcribe(tmp_path, "--format", "jsonl")
    damaged, half, healthy, raw = map(json.loads, out.splitlines())
    assert status == 1 and "warnings" not in healthy
    [warning] = damaged["warnings"]
    assert "s is missing" in warning and f"warning: damaged: {warning}" in err
    assert damaged["words"][-1]["end"] == pytest.approx(healthy["words"][-1]["end"], abs=0.1)
    assert "over 10%" in half["error"] and "no header" in raw["error"]
    status, out, err = transcribe(tmp_path / "damaged.flac")
    assert status == 0 and out.startswith("THE OLD") and warning in err


def test_stale_header_and_an_archive_give_the_whole_text(tmp_path, transcribe):
    encode(tmp_path / "piped.wav", "pcm_s16le", piped="wav", rf64="always")
    (tmp_path / "wav.ark").write_bytes(b"utt " + SAMPLE.read_bytes())
    (tmp_path / "ark.scp").write_text("utt wav.ark:4\n")
    result = transcribe(tmp_path / "piped.wav", tmp_path / "ark.scp")
    assert result == (0, f"piped\t{SAMPLE_TEXT}\nutt\t{SAMPLE_TEXT}\n", "")


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc and limits the address space")
def test_with_little_memory_a_gap_is_read_and_only_a_huge_file_fails(tmp_path, model):
    mux(tmp_path / "b-gap.mka", {0: SPEECH, 9 * 3600: SPEECH})
    soundfile.write(tmp_path / "c-huge.wav", np.resize(SPEECH, 9 * 3600 * 10), 10)
    for name in ("a.wav", "d.wav"):
        (tmp_path / name).symlink_to(SAMPLE)
    script = (
        "import resource, sys, torch, av; from prob_sparse_conformer.cli import main;"
        "torch.set_num_threads(1); main(['transcribe', sys.argv[2] + '/a.wav', *sys.argv[3:]]);"
        "used = int(open('/proc/self/statm').read().split()[0]) * resource.getpagesize();"
        "resource.setrlimit(resource.RLIMIT_AS, 2 * [used + 2**28]); sys.exit(main(sys.argv[1:]))"
    )
    arguments = ["transcribe", tmp_path, "--model", model, "--format", "jsonl"]
    done = subprocess.run(
        [sys.executable, "-c", script, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 1 and "Traceback" not in done.stderr, done.stderr
    _, before, gap, huge, after = map(json.loads, done.stdout.splitlines())
    assert before["text"] == after["text"] == SAMPLE_TEXT
    assert gap["text"] == f"{SAMPLE_TEXT} {SAMPLE_TEXT}"
    assert gap["words"][-1]["end"] == pytest.approx(9 * 3600 + after["words"][-1]["end"], abs=0.2)
    assert "not enough memory" in huge["error"]


@pytest.mark.parametrize("allocate", [torch.empty, np.empty], ids=["torch", "numpy"])
def test_running_out_of_memory_in_the_encoder_fails_one_recording(model, allocate):
    recognizer = load_model(model).recognizer()

    def greedy_encoder(features, lengths):
        allocate(2**58 if lengths.max() > 600 else 1)
        return recognizer.encoder(features, lengths)

    group = [(str(times), Sound(np.tile(SPEECH, times), RATE)) for times in (1, 2, 1)]
    before, failed, after = transcribe_group(replace(recognizer, encoder=greedy_encoder), group)
    assert before.transcript.text == after.transcript.text == SAMPLE_TEXT
    assert "not enough memory" in failed.error


def test_wav_scp_pipe_needs_allow_pipes(tmp_path, transcribe):
    (tmp_path / "wav.scp").write_text(f"pipe touch {tmp_path}/ran |\nbare\ngood {SAMPLE}\n")
    status, out, err = transcribe(tmp_path / "wav.scp")
    assert status == 1
    assert out.startswith("good\tTHE ") and out.count("\n") == 1
    assert "shell command for pipe" in err and "no file for bare" in err
    assert "--allow-pipes" in err and not (tmp_path / "ran").exists()


def test_allowed_pipe_runs_once_for_all_its_segments(tmp_path, transcribe):
    lines = [f"good echo >> {tmp_path}/ran; cat '{SAMPLE}' |", "bad echo no disk >&2; exit 3 |"]
    (tmp_path / "wav.scp").write_text("\n".join([*lines, "mute true |"]))
    (tmp_path / "segments").write_text("a good 0 -1\nb good 0 2.76\nc bad 0 1\nd mute 0 1\n")
    status, out, err = transcribe(tmp_path / "wav.scp", "--allow-pipes")
    assert status == 1 and out.startswith(f"a\t{SAMPLE_TEXT}\nb\tTHE OLD MAN")
    assert "failed (3): no disk" in err and "the output of `true`" in err
    assert (tmp_path / "ran").read_text() == "\n"


def test_subtitles_contain_the_transcript(transcribe):
    _, text, _ = transcribe(SAMPLE, "--decoder", "ctc")
    status, out, _ = transcribe(SAMPLE, "--decoder", "ctc", "--format", "srt")
    assert status == 0
    assert out.startswith("1\n00:00:00,")
    assert [word for word in out.split() if word[0].isalpha()] == text.split()


def test_presets_and_settings_reach_the_encoder(transcribe):
    paper = transcribe(SAMPLE, "--preset", "paper")
    restored = transcribe(SAMPLE, "--preset", "paper", "--set", "sparse_rate=1")
    assert paper != restored == transcribe(SAMPLE, "--set", "max_context=null")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "sparse_rate=1.5"], "sparse_rate must be a number in (0, 1], not 1.5"),
        (["--set", "sparse_rat=0.5"], "did you mean sparse_rate?"),
        (["--device", "gpu"], "the device gpu cannot be used"),
        (["--device", "cuda:99"], "the device cuda:99 cannot be used"),
        (["other.wav", "--format", "srt"], "one recording at a time"),
    ],
)
def test_invalid_arguments_are_reported(transcribe, arguments, message):
    status, out, err = transcribe(SAMPLE, *arguments)
    assert (status, out) == (1, "")
    assert message in err


def test_espnet_transducer_has_a_beam_search(transcribe):
    assert transcribe(SAMPLE, "--decoder", "beam") == transcribe(SAMPLE)


def test_results_stream_before_all_recordings_are_read(tmp_path, model):
    soundfile.write(tmp_path / "a.wav", np.zeros(10), RATE)
    waiting = [Recording(str(number), tmp_path / "a.wav") for number in range(1000)]
    recordings = (waiting.pop(0) for _ in range(1000))
    results = transcribe_recordings(load_model(model).recognizer(), recordings)
    assert next(results).key == "0"
    assert len(waiting) >= 997  # the next group, of two, is read meanwhile
    for number, result in enumerate(results, start=1):
        assert result.key == str(number)
        assert 1000 - len(waiting) <= number + 2 * GROUP_RECORDINGS
    assert number == 999


def test_mistyped_path_is_reported_before_any_model_is_sought(capsys):
    assert main(["transcribe", "typo.wav", "--model", "./nowhere", "--format", "jsonl"]) == 1
    assert json.loads(capsys.readouterr().out) == {
        "key": "typo",
        "error": "typo.wav does not exist",
    }


def test_version_is_the_installed_one(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"prob-sparse {version('prob-sparse-conformer')}\n"


def test_help_needs_no_dependency_and_no_posix():
    script = (
        "import sys; sys.modules.update(dict.fromkeys('av fcntl numpy torch tqdm yaml'.split()));"
        "from prob_sparse_conformer.cli import main; main(['--help'])"
    )
    assert "transcribe" in subprocess.check_output([sys.executable, "-c", script], text=True)


@pytest.mark.parametrize("status", [130, 141], ids=["Ctrl-C", "closed pipe"])
def test_interrupted_run_prints_whole_rows_and_no_error(tmp_path, model, status):
    (tmp_path / "wav.scp").write_text("".join(f"{number} {SAMPLE}\n" for number in range(5000)))
    command = ["prob-sparse", "transcribe", tmp_path / "wav.scp", "--model", model]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    may_be_interrupted = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, preexec_fn=may_be_interrupted, **pipes) as run:
        rows = [run.stdout.readline() for _ in range(3)]
        if status == 130:
            run.send_signal(signal.SIGINT)
            rows += run.stdout.readlines()
        run.stdout.close()
        assert "rror" not in run.stderr.read()
    assert run.returncode == status
    assert rows == [f"{number}{rows[0][1:]}" for number in range(len(rows))]


@given(st.lists(st.integers(0, 200), max_size=40))
def test_groups_keep_the_order_and_bound_the_audio_held(seconds):
    keyed = [(str(number), Sound(np.zeros(count), 1)) for number, count in enumerate(seconds)]
    groups = list(group_by_duration(keyed, size=1))
    assert [key for group in groups for key, _ in group] == [key for key, _ in keyed]
    for lengths in ([audio.seconds for _, audio in group] for group in groups):
        assert sum(lengths[:-1]) < GROUP_SECONDS
        assert len(lengths) == 1 or max(lengths) < LONG_SECONDS


def test_batch_holds_recordings_of_like_length():
    assert list(batch_by_length([2, 50, 3, 40, 1, 200], budget=100)) == [[5], [1, 3], [2, 0, 4]]
