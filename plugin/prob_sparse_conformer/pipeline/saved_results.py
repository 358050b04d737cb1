"""Read the JSONL that `transcribe` wrote, in which a person may have changed the words."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from pathlib import Path
from typing import Any

from prob_sparse_conformer.audio.kaldi import read_lines
from prob_sparse_conformer.errors import InputError
from prob_sparse_conformer.pipeline.sentences import TERMINATOR
from prob_sparse_conformer.pipeline.transcription import Failure, Success
from prob_sparse_conformer.standalone.text import TAG_VALUES, UNSPACED
from prob_sparse_conformer.standalone.vocabulary import WORD, Transcript, Word

ADDED_WORD_SECONDS = 0.3  # at most, for a word that has no times
MAX_DISORDER_SECONDS = 1.0  # live windows may disagree on times by less than this
MAX_NUMBER = 10**9


def read_results(path: Path, warn: Callable[[str], object]) -> list[Success | Failure]:
    results = []
    for number, line in read_lines(path):
        try:
            results.append(result := _parse_row(row := json.loads(line)))
        except json.JSONDecodeError as error:
            cause = f"invalid JSON at column {error.colno}: {error.msg}"
            raise InputError(f"{path}, line {number}: {cause}") from error
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path}, line {number}: {error}") from error
        if isinstance(result, Success) and row.get("text") not in (None, result.transcript.text):
            warn(f'{path}, line {number}: "text" differs from "words"; "words" was used')
    return results


def _get_field(row: Any, name: str, kind: type, default: Any = ...) -> Any:
    """`float` stands for any number that is not negative. With no `default`, it is required."""
    if not isinstance(row, dict):
        raise ValueError(f"expected an object with {name!r}, not {row!r:.60}")
    if (value := row.get(name)) is None and default is not ...:
        return default
    is_numeric = kind in (int, float)
    is_valid = type(value) is kind or (is_numeric and type(value) is int)
    if not is_valid or (is_numeric and not 0 <= row[name] < MAX_NUMBER):
        expected = "a number from 0" if is_numeric else "a list" if kind is list else "a string"
        context = json.dumps(row, ensure_ascii=False)
        raise ValueError(f"{name!r} must be {expected} in {context:.80}")
    return value


def _parse_row(row: Any) -> Success | Failure:
    key = _get_field(row, "key", str)
    if "error" in row:
        return Failure(key, _get_field(row, "error", str))
    entries = list(map(_parse_word, _get_field(row, "words", list)))
    for before, after in pairwise(word for word in entries if not math.isnan(word.start)):
        if after.start < before.start - MAX_DISORDER_SECONDS:
            raise ValueError(f"{after.text!r} starts at {after.start}, before the previous word")
    words = [part for word in _assign_times(entries) for part in _split_word(word)]
    text = _join_words([word.text for word in words], _get_field(row, "text", str, ""))
    warnings = list(map(str, _get_field(row, "warnings", list, [])))
    seconds = _get_field(row, "duration", float, math.inf)
    channel = _get_field(row, "channel", int, None)
    tags = {kind: _get_field(row, kind, str) for kind in TAG_VALUES if kind in row}
    return Success(key, Transcript(text, words, warnings=warnings, tags=tags), seconds, channel)


def _parse_word(entry: Any) -> Word:
    """The times are NaN if it has none."""
    text, start = _get_field(entry, "word", str), _get_field(entry, "start", float, math.nan)
    if (end := _get_field(entry, "end", float, start)) < start:
        raise ValueError(f"{text!r} ends at {end}, before its start at {start}")
    return Word(text, start, end, _get_field(entry, "confidence", float, 1.0))


def _assign_times(words: Sequence[Word]) -> Iterator[Word]:
    """Words with no times adjoin the previous word, or the next one if they start a sentence."""
    for is_untimed, run in groupby(range(len(words)), lambda index: math.isnan(words[index].start)):
        first, stop = (indices := list(run))[0], indices[-1] + 1
        if not is_untimed:
            yield from words[first:stop]
            continue
        start = words[first - 1].end if first else 0
        end = max(start, words[stop].start) if stop < len(words) else math.inf
        seconds = min(end - start, ADDED_WORD_SECONDS * len(indices))
        if stop < len(words) and (not first or TERMINATOR.search(words[first - 1].text)):
            start = end - seconds
        yield from _spread_words(words[first:stop], start, start + seconds)


def _split_word(word: Word) -> list[Word]:
    """An edited entry may hold several words, or none."""
    parts = [replace(word, text=text) for text in WORD.findall(word.text)]
    return parts if len(parts) == 1 else _spread_words(parts, word.start, word.end)


def _spread_words(words: Sequence[Word], start: float, end: float) -> list[Word]:
    step = (end - start) / max(1, len(words))
    return [
        replace(x, start=start + n * step, end=start + (n + 1) * step) for n, x in enumerate(words)
    ]


def _join_words(words: Sequence[str], original: str) -> str:
    """Beside a Chinese or Japanese character there is a space only where `original` has one."""
    if WORD.findall(original) == words:
        return " ".join(original.split())
    matches = pairwise(WORD.finditer(original))
    spaced = {(before[0], after[0]) for before, after in matches if before.end() < after.start()}
    return "".join(words[:1]) + "".join(
        after
        if re.search(f"[{UNSPACED}]", before + after) and (before, after) not in spaced
        else f" {after}"
        for before, after in pairwise(words)
    )
