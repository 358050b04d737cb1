"""Retries, with a scripted search in place of the model. test_parakeet.py has the real one."""

import numpy as np
import pytest

from non_speech import NON_SPEECH
from prob_sparse_conformer.standalone.greedy import Hypothesis, Token
from prob_sparse_conformer.standalone.pipeline import Pipeline
from prob_sparse_conformer.standalone.retries import (
    MISSED_SPEECH,
    UNKNOWN_LANGUAGE,
    retry_skipped_speech,
    split_at_pauses,
)
from prob_sparse_conformer.standalone.sound import Sound
from speech import RATE, room_noise, say

PIECES = ["▁a", "▁b", "."]
A, B, STOP = range(3)
HOP = RATE // 10
SPEECH = say(0, 10)[0][: 21 * HOP]  # no pause in it
WORD = say(2, 3)[0]
ANSWERS = np.concatenate([WORD, room_noise(2), WORD, room_noise(2), WORD])
OUTER_ANSWERS = [Token(A, 0, 3), Token(STOP, 30, 31), Token(A, 46, 48)]


def make_words(frame_count, confidence=0.9, label=A):
    return [Token(label, frame, frame + 1, confidence) for frame in range(frame_count)]


def run_retries(tokens, samples, answer):
    """`answer` maps a waveform's frame count to tokens. Returns tokens, warnings and the counts."""
    frame_counts = []

    def search(waveforms):
        frame_counts.extend(len(waveform) // HOP for waveform in waveforms)
        return [answer(len(waveform) // HOP) for waveform in waveforms]

    samples = samples.astype(np.float32)
    [result] = retry_skipped_speech([tokens], [samples], search, PIECES, HOP, RATE)
    return *result, frame_counts


def test_complete_first_pass_is_not_retried():
    assert run_retries(make_words(21), SPEECH, None) == (make_words(21), [], [])


@pytest.mark.parametrize("first_pass", [[], make_words(21, 0.4)], ids=["empty", "hallucinated"])
def test_padded_retry_keeps_the_times_of_the_segment(first_pass):
    tokens, warnings, frame_counts = run_retries(first_pass, SPEECH, make_words)
    assert (warnings, frame_counts) == ([], [3 + 21 + 3])
    assert [token.start for token in tokens] == [0, 0, 0, *range(21), 20, 20, 20]
    assert {token.confidence for token in tokens} == {0.9}


def test_one_word_answer_is_inserted_after_a_late_full_stop():
    tokens, warnings, _ = run_retries(OUTER_ANSWERS, ANSWERS, lambda _: [Token(B, 5, 8, 0.7)])
    assert [token.id for token in tokens] == [A, STOP, B, A]
    assert tokens[2].start == pytest.approx(23, abs=1)
    assert not warnings


def test_end_of_a_word_is_not_retried_as_another_word():
    assert run_retries(make_words(16), SPEECH, None) == (make_words(16), [], [])


def test_unsure_words_are_not_replaced_by_a_part_of_the_speech():
    tokens, _, _ = run_retries(make_words(21, 0.75), SPEECH, lambda _: make_words(8))
    assert tokens == make_words(21, 0.75)


def test_speech_that_is_still_missed_is_retried_in_halves():
    def answer(frame_count):
        return make_words(frame_count) if frame_count < 42 else []

    tokens, warnings, _ = run_retries([], np.tile(SPEECH, 2), answer)
    assert (tokens[0].start, tokens[-1].end, warnings) == (0, 41, [])
    assert tokens == sorted(tokens)


def test_speech_that_no_retry_recognises_is_reported():
    tokens, [warning], frame_counts = run_retries(OUTER_ANSWERS, ANSWERS, lambda _: [])
    assert tokens == OUTER_ANSWERS
    assert warning == (MISSED_SPEECH, pytest.approx(2.1, abs=0.15), pytest.approx(2.7, abs=0.15))
    assert len(frame_counts) == 4


def test_low_confidence_is_reported_as_a_possible_unknown_language():
    _, warnings, _ = run_retries(make_words(21, 0.5), SPEECH, lambda n: make_words(n, 0.4))
    assert warnings == [(UNKNOWN_LANGUAGE, 0, pytest.approx(2.1))]


@pytest.mark.parametrize("samples", NON_SPEECH.values(), ids=NON_SPEECH)
def test_non_speech_gives_no_filler_and_no_warning(samples):
    filler = make_words(2, 0.8)
    assert run_retries(filler, samples, lambda _: filler) == ([], [], [106])


def test_confident_sentence_is_kept_where_the_vad_finds_no_voice():
    tokens, _, _ = run_retries([], NON_SPEECH["hiss"], lambda _: make_words(10))
    assert len(tokens) == 10


def test_retries_of_all_segments_share_batches():
    batch_sizes = []

    def search(waveforms):
        batch_sizes.append(len(waveforms))
        return [make_words(len(waveform) // HOP) for waveform in waveforms]

    retry_skipped_speech([[]] * 5, [SPEECH] * 5, search, PIECES, HOP, RATE)
    assert batch_sizes == [5]


def test_pipeline_reports_times_from_before_preprocessing():
    def decode(waveforms):
        return [[Hypothesis([])] for _ in waveforms]

    sound = Sound(np.concatenate([WORD, room_noise(1), WORD]), RATE, gaps=[(RATE, 60)])
    [result] = Pipeline(decode, PIECES, RATE, HOP, retry=decode).run([sound])
    assert result.warnings == [f"{MISSED_SPEECH} (0.0 to 0.5 s, 61.1 to 61.6 s)"]


def test_long_recording_is_split_at_pauses_without_loss():
    samples = np.random.default_rng(0).normal(size=7001).astype(np.float32)  # 70 s at 100 Hz
    for second in (3, 22, 47):  # the first would leave too short a segment
        samples[100 * second - 30 : 100 * second + 30] *= 0.01
    segments = split_at_pauses(samples, hop=10, rate=100)
    assert [round(segment.start / 100) for segment in segments] == [0, 22, 47]
    assert np.array_equal(np.concatenate([samples[segment] for segment in segments]), samples)
    assert split_at_pauses(samples[:3000], hop=10, rate=100) == [slice(0, 3000)]
