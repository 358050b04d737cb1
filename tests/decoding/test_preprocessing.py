"""Spikes, muted intervals and levels, on samples alone."""

from itertools import pairwise

import numpy as np
import pytest

from non_speech import NON_SPEECH
from prob_sparse_conformer.audio import Sound
from prob_sparse_conformer.standalone.preprocessing import (
    PAUSE_SECONDS,
    preprocess_audio,
    preprocess_batch,
)
from speech import RATE, make_recording, read_test_clean, room_noise, say

SPEECH = say()[0]
MUTES = {
    "zeros": np.zeros(10 * RATE),
    "a constant": np.full(10 * RATE, 0.01),
    "dither": np.random.default_rng(0).integers(-1, 2, 10 * RATE) / 2**15,
    "A-law": np.random.default_rng(0).choice([-8, 8], 10 * RATE) / 2**15,
}


def preprocess_parts(*parts, gaps=()):
    samples = np.concatenate(parts).astype(np.float32)
    samples.flags.writeable = False
    return preprocess_audio(Sound(samples, RATE, list(gaps)))


def compute_level_db(samples):
    return 20 * np.log10(samples.std())


@pytest.mark.parametrize("scale", [1e-4, 1, 2**15])
def test_ordinary_speech_keeps_its_samples_at_any_scale(scale):
    samples = scale * make_recording(30)[0]
    assert np.array_equal(preprocess_parts(samples).samples, samples)


def test_utterances_of_test_clean_keep_their_samples(shared):
    for samples in read_test_clean(shared)[0]:
        assert preprocess_audio(Sound(samples, RATE)).samples is samples


@pytest.mark.parametrize("attenuation_db", [25, 30, 40])
def test_only_the_quiet_speaker_is_amplified(attenuation_db):
    pause, quiet = room_noise(0.5), SPEECH * 10 ** (-attenuation_db / 20)
    samples = preprocess_parts(SPEECH, pause, quiet, pause, SPEECH).samples
    assert np.array_equal(samples[: len(SPEECH)], SPEECH)
    assert np.array_equal(samples[-len(SPEECH) :], SPEECH)
    amplified = samples[len(SPEECH) + len(pause) :][: len(SPEECH)]
    assert compute_level_db(amplified) - compute_level_db(SPEECH) == pytest.approx(-5, abs=4)


def test_attenuated_speakers_of_test_clean_are_amplified(shared):
    waveforms, amplified = read_test_clean(shared, step=8)[0], []
    for loud, other in pairwise(waveforms):
        quiet = other * (loud.std() / other.std() / 32)
        is_amplified = abs(preprocess_parts(loud, quiet).samples[-len(quiet) :]) > 4 * abs(quiet)
        amplified.append(np.average(is_amplified, weights=quiet**2))
    assert np.mean(amplified) > 0.9


@pytest.mark.parametrize("noise", NON_SPEECH.values(), ids=NON_SPEECH)
def test_non_speech_is_not_amplified(noise):
    samples = np.concatenate([SPEECH, noise, SPEECH]).astype(np.float32)
    assert np.array_equal(preprocess_parts(samples).samples, samples)


@pytest.mark.parametrize("mute", MUTES.values(), ids=MUTES)
def test_mute_becomes_a_pause_and_later_times_are_kept(mute):
    audio, seconds = preprocess_parts(SPEECH, mute, SPEECH), len(SPEECH) / RATE
    removed_seconds = (2 * len(SPEECH) + len(mute) - len(audio.samples)) / RATE
    assert removed_seconds == pytest.approx(10 - PAUSE_SECONDS, abs=0.3)
    assert audio.get_time_offsets([1, seconds + 1]) == pytest.approx([0, removed_seconds])
    assert not preprocess_parts(mute).samples.size


def test_timestamp_gap_becomes_a_pause():
    audio = preprocess_parts(SPEECH, SPEECH, gaps=[(len(SPEECH), 9 * 3600)])
    assert len(audio.samples) == 2 * len(SPEECH) + PAUSE_SECONDS * RATE
    assert audio.get_time_offsets([1, 7]) == pytest.approx([0, 9 * 3600 - PAUSE_SECONDS])


@pytest.mark.parametrize("spike", [1e5, -1e5, 3e38])
def test_only_the_spike_is_removed(spike):
    spiked, expected = SPEECH.copy(), SPEECH.copy()
    spiked[30_000], expected[30_000] = spike, 0
    assert np.array_equal(preprocess_parts(spiked).samples, expected)


@pytest.mark.parametrize("length", [0, 1, 2, 319, 321, 2000])
def test_preprocessing_accepts_any_length(length):
    assert len(preprocess_parts(SPEECH[RATE:][:length]).samples) in (0, length)


def test_batch_gives_each_recording_the_result_that_it_gets_alone():
    speech, spiked = say()[0], say()[0].copy()
    spiked[30_000] = 1e5
    recordings = [speech, speech[:0], np.concatenate([speech, speech / 32]), speech[:100], spiked]
    recordings += [np.concatenate([speech / 32, np.zeros(2 * RATE), speech]), np.zeros(RATE)]
    sounds = [Sound(samples.astype(np.float32), RATE) for samples in recordings]
    for actual, sound in zip(preprocess_batch(sounds), sounds, strict=True):
        expected = preprocess_audio(sound)
        assert np.array_equal(actual.samples, expected.samples) and actual.cuts == expected.cuts
