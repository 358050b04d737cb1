"""Parakeet TDT v3 with its real weights, on audio that it loses or garbles without our help."""

import io
import re
import subprocess

import numpy as np
import pytest

from non_speech import NON_SPEECH
from prob_sparse_conformer import load
from prob_sparse_conformer.audio import read_audio
from prob_sparse_conformer.standalone.retries import UNKNOWN_LANGUAGE
from speech import RATE, SAMPLE_TEXT, room_noise, say

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def model():
    return load()


def synthesize(text, voice="en"):
    command = ["espeak-ng", "-v", voice, "-s", "150", "--stdout", text]
    wav = subprocess.run(command, capture_output=True, check=True).stdout
    return read_audio(io.BytesIO(wav), RATE)


def get_words(transcript):
    return re.findall(r"\w+", transcript.text.upper())


def test_short_cuts_of_running_speech_have_words(model):
    rng, speech = np.random.default_rng(0), say()[0]
    bounds = rng.uniform((0.2, 0.9), (2.2, 3), (8, 2)).cumsum(1) * RATE
    for transcript in model.transcribe([speech[int(start) : int(stop)] for start, stop in bounds]):
        assert len(set(get_words(transcript)) & set(SAMPLE_TEXT.split())) >= 2


def test_clips_that_start_and_end_within_words_are_complete(model, shared):
    """Without retries the first has no text, and the end of the second is hallucinated."""
    path = shared / "speech/LibriSpeech/test-clean/1089/134686/1089-134686-0000.flac"
    speech = read_audio(path, RATE)
    first, second = model.transcribe([speech[60117:128278], speech[77029:156990]])
    assert "bruised potatoes and fat mutton pieces" in first.text
    assert "mutton pieces to be ladled out" in second.text


def test_one_word_answers_are_all_transcribed(model):
    """The first pass skips the last one."""
    answers = ["YES", "WELL", "NO", "OKAY", "SEVEN"]
    samples = np.concatenate([np.pad(synthesize(word.lower()), RATE) for word in answers])
    first, *others = get_words(model.transcribe(samples + room_noise(len(samples) / RATE)))
    assert first in ("YES", "YEAH")  # the synthetic "s" is faint
    assert others == answers[1:]


def test_non_speech_has_no_words_and_no_warnings(model):
    clips = [samples[: 3 * RATE] for samples in NON_SPEECH.values()]
    assert [(t.text, t.warnings) for t in model.transcribe(clips)] == [("", [])] * len(clips)


def test_mandarin_gets_a_language_warning(model):
    transcript = model.transcribe(synthesize("jin1 tian1 wo3 men5 qu4 gong1 yuan2 san4 bu4", "cmn"))
    assert any(warning.startswith(UNKNOWN_LANGUAGE) for warning in transcript.warnings)


def test_greek_words_keep_their_final_sigma(model):
    text = "Ευχαριστώ πολύ για τις πληροφορίες σας. Πώς σας λένε;"  # noqa: RUF001
    transcript = model.transcribe(synthesize(text, "el"))
    assert "πληροφορίες σας" in transcript.text
    assert not transcript.warnings
