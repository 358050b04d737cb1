"""The stages before training, and when they are repeated."""

import os
from pathlib import Path

import numpy as np
import pytest
import soundfile

from prob_sparse_conformer.audio.kaldi import read_table

TRANSCRIPT = "transcript/aishell_transcript_v0.8.txt"


@pytest.fixture
def prepare(run_recipe, aishell):
    def run(*arguments, status=0):
        options = ["--corpus", aishell, "--stop-stage", "tokens", "--override"]
        return run_recipe(
            "aishell", *options, "data.max_utterances=null", *arguments, status=status
        )

    return run


@pytest.fixture
def clips(aishell):
    """A few training clips. The others are deleted, to save time."""
    clips = sorted(aishell.glob("wav/train/*/*"))
    for clip in clips[8:]:
        clip.unlink()
    return clips[:8]


def test_prepare_reports_and_skips_bad_utterances(prepare, aishell, clips, exp):
    texts = read_table(aishell / TRANSCRIPT)
    del texts[clips[0].stem]
    texts[clips[1].stem] = ""
    (aishell / TRANSCRIPT).write_text("".join(f"{k} {v}\n" for k, v in texts.items()), "utf-8")
    clips[2].write_text("not audio")
    soundfile.write(clips[3], np.zeros(800), 16000)
    soundfile.write(clips[4], np.zeros(0), 16000)
    clips[5].unlink()
    clips[5].symlink_to("gone")
    soundfile.write(clips[6], 32768 * soundfile.read(clips[6])[0], 16000, "FLOAT")

    assert "7 left out" in prepare()
    skip_reasons = read_table(exp / "data/train/left_out")
    reasons = ["no transcript", "empty", "cannot read", "too short", "no samples", "cannot read"]
    for clip, reason in zip(clips, [*reasons, "beyond full scale"], strict=False):
        assert reason in skip_reasons[clip.stem]
    kept = {f"{speed}{clip.stem}" for speed in ("sp0.9-", "", "sp1.1-") for clip in clips[7:]}
    for name in ("text", "wav.scp", "speech_shape"):
        assert set(read_table(exp / "data/train" / name)) == kept


def test_prepare_writes_mono_clips_at_each_speed(prepare, clips, exp):
    tone = 0.5 * np.sin(2 * np.pi * 1000 * np.arange(44100) / 44100)
    clips[0].unlink()
    soundfile.write(clips[0].with_suffix(".ogg"), np.stack([tone, tone], axis=1), 44100)
    prepare()
    paths, shapes = (read_table(exp / "data/train" / name) for name in ("wav.scp", "speech_shape"))
    for prefix, speed in (("sp0.9-", 0.9), ("", 1), ("sp1.1-", 1.1)):
        samples, rate = soundfile.read(paths[prefix + clips[0].stem])
        assert rate == 16000 and samples.shape == (int(shapes[prefix + clips[0].stem]),)
        assert len(samples) == pytest.approx(16000 / speed, rel=0.02)
        pitch = np.abs(np.fft.rfft(samples)).argmax() * rate / len(samples)
        assert pitch == pytest.approx(1000 * speed, abs=2)
    assert not any(key.startswith("sp") for key in read_table(exp / "data/valid/text"))


def test_prepare_invalidates_later_steps_only_if_content_changes(prepare, aishell, clips, exp):
    def makes_new_tokens(*arguments):
        return "  tokens/" in prepare(*arguments)

    assert makes_new_tokens()
    assert "data/train" not in prepare()

    # The same corpus, copied again and saved on Windows with AISHELL's spaces between words.
    os.utime(clips[0], (0, 0))
    lines = [f"{k}\t{' '.join(v)} \r\n\r\n" for k, v in read_table(aishell / TRANSCRIPT).items()]
    (aishell / TRANSCRIPT).write_bytes("".join(lines).encode("utf-8-sig"))
    assert not makes_new_tokens()

    samples, rate = soundfile.read(clips[0])
    soundfile.write(clips[0], samples[::-1], rate)
    assert makes_new_tokens()
    assert makes_new_tokens("--override", "data.speeds=[1.0]")
    assert len(read_table(exp / "data/train/text")) == len(clips)
    assert not makes_new_tokens()


def test_prepare_reuses_clips_after_an_interruption(prepare, clips, exp):
    prepare()
    (exp / "data/train/done").unlink()
    lost, *kept = map(Path, read_table(exp / "data/train/wav.scp").values())
    lost.unlink()
    times = [clip.stat().st_mtime_ns for clip in kept]
    prepare()
    assert lost.exists() and [clip.stat().st_mtime_ns for clip in kept] == times


def test_later_stage_requires_earlier_ones_with_the_same_settings(run_recipe, prepare, clips):
    assert "use --stage 2" in prepare("--stage", 3, status=1)
    prepare()
    prepare("--stage", 3, "--corpus", "no longer needed")
    assert "use --stage 2" in prepare("--stage", 3, "--override", "data.speeds=[1]", status=1)
    assert "use --stage 4" in prepare("--stage", 8, "--stop-stage", 8, status=1)


def test_missing_split_error_lists_the_available_splits(run_recipe, librispeech_corpus):
    output = run_recipe(
        "librispeech", "--corpus", librispeech_corpus.parent, "--size", "paper", status=1
    )
    assert "no split train-clean-100 (it has: dev-clean, test-clean, train-clean-5)" in output


def test_initial_model_of_another_language_is_refused(prepare, clips, tiny_models):
    output = prepare("--init", tiny_models / "transducer-latest", status=1)
    assert "cannot tokenize the transcripts: it lacks 100%" in output
