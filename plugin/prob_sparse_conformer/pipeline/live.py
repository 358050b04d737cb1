"""Transcribe speech as it arrives, by decoding overlapping windows. The encoder does not stream.

Each window ends at the newest sample and starts some seconds before the last emitted word. Its
words are final once enough audio has followed them; the rest are decoded again.
"""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from prob_sparse_conformer.audio import Sound
from prob_sparse_conformer.errors import InputError
from prob_sparse_conformer.pipeline.recognizer import Recognizer
from prob_sparse_conformer.pipeline.sentences import find_sentence_ends
from prob_sparse_conformer.standalone.text import SpeechWarning, format_warnings
from prob_sparse_conformer.standalone.vocabulary import Transcript, Word

STEP_SECONDS = 2.0  # the minimum of new audio for which a window is decoded
LOOKAHEAD_SECONDS = 1.5  # of audio after a word, before it is final
CONTEXT_SECONDS = (6.0, 14.0)  # the minimum and maximum that a window starts before its new words
JITTER_SECONDS = 0.4  # how far two windows may disagree on a word's time


def transcribe_live(recognizer: Recognizer, chunks: Iterable[Sound]) -> Iterator[Transcript]:
    """Yield the new words of each window. If `chunks` fails, the remaining words come first."""
    window = Sound(np.zeros(0, np.float32), recognizer.sample_rate)
    offset = decoded_until = checked_until = 0.0  # seconds from the start of the source
    emitted: list[Word] = []  # the final words that are still in the window
    warnings: list[str] = []

    def decode_window(final_until: float, warnings: list[str]) -> Iterator[Transcript]:
        nonlocal checked_until
        [result] = recognizer.transcribe([window])
        words = [replace(w, start=w.start + offset, end=w.end + offset) for w in result.words]
        start = _find_first_new_word(words, emitted)
        stop = max(start, sum(word.end <= final_until for word in words))
        emitted.extend(words[start:stop])
        # A warning is final once no later window can add words for its audio.
        word_ends, previous = [word.end for word in emitted[-1:]], checked_until
        checked_until = max(previous, _choose_window_start(emitted, final_until), *word_ends)
        final = _clip_warnings(result.speech_warnings, offset, previous, checked_until)
        if (warnings := warnings + format_warnings(final)) or start < stop:
            timed = format_warnings(result.speech_warnings)
            warnings += [line for line in result.warnings if line not in timed]
            yield replace(result, words=words, warnings=warnings).split([start, stop])[1]

    try:
        for chunk in chunks:
            warnings += chunk.warnings
            window = Sound.concatenate([window, replace(chunk, warnings=[])])
            if round(offset + window.seconds - decoded_until, 3) >= STEP_SECONDS:
                decoded_until = offset + window.seconds
                yield from decode_window(decoded_until - LOOKAHEAD_SECONDS, [])
                start = _choose_window_start(emitted, decoded_until - LOOKAHEAD_SECONDS)
                dropped = max(0, start - offset) // recognizer.frame_seconds
                dropped *= recognizer.frame_seconds  # whole frames, so that windows agree on times
                window, offset = window.crop(dropped, math.inf), offset + dropped
                emitted[:-1] = [word for word in emitted[:-1] if word.end > start]
    except InputError:
        yield from decode_window(math.inf, warnings)
        raise
    yield from decode_window(math.inf, warnings)


def _clip_warnings(
    warnings: Iterable[SpeechWarning], offset: float, earliest: float, latest: float
) -> Iterator[SpeechWarning]:
    """Add `offset` to their times, and keep the parts from `earliest` to `latest`."""
    for message, start, end in warnings:
        first, last = max(start + offset, earliest), min(end + offset, latest)
        if last - first >= min(JITTER_SECONDS, (end - start) / 2):
            yield SpeechWarning(message, first, last)


def _find_first_new_word(words: Sequence[Word], emitted: Sequence[Word]) -> int:
    """The index after the last emitted word, matched by its spelling and time, or else by time."""
    if not emitted:
        return 0
    last = emitted[-1]
    matches = [
        (abs(word.start - last.start), index + 1)
        for index, word in enumerate(words)
        if abs(word.start - last.start) <= JITTER_SECONDS
        and _normalize_word(word) == _normalize_word(last)
    ]
    return min(matches)[1] if matches else sum(w.start + w.end < 2 * last.end for w in words)


def _normalize_word(word: Word) -> str:
    return re.sub(r"\W", "", word.text.casefold())


def _choose_window_start(emitted: Sequence[Word], final_until: float) -> float:
    """A model is most accurate from the start of a sentence, or else from the longest pause."""
    latest, earliest = (final_until - seconds for seconds in CONTEXT_SECONDS)
    sentence_ends = find_sentence_ends([word.text for word in emitted])
    candidates = [
        (is_end, after.start - before.end, (before.end + after.start) / 2)
        for (before, after), is_end in zip(pairwise(emitted), sentence_ends, strict=True)
        if earliest <= (before.end + after.start) / 2 <= latest
    ]
    return max(candidates)[2] if candidates else earliest
