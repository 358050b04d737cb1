"""From tokens to text, and to words with times."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import pairwise
from typing import Any

from prob_sparse_conformer.standalone.greedy import Token
from prob_sparse_conformer.standalone.text import (
    UNSPACED,
    SpeechWarning,
    format_warnings,
    read_tags,
    spell_tokens,
    tidy_spaces,
)

WORD = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")  # each such character gets a time
HAS_UNSPACED = re.compile(f"[{UNSPACED}]")


@dataclass(frozen=True, init=False)
class Word:
    """A word with its punctuation, or one character of Chinese or Japanese."""

    text: str
    start: float  # seconds
    end: float
    # The probability of its least certain token. Rounding moves it, so `==` leaves it out.
    confidence: float = field(default=1.0, compare=False)

    def __init__(self, text: str, start: float, end: float, confidence: float = 1.0) -> None:
        """A frozen dataclass's own takes three times as long, which a GPU would wait for."""
        fields = self.__dict__
        fields["text"], fields["confidence"] = text, confidence
        fields["start"], fields["end"] = start, end


@dataclass(frozen=True)
class Transcript:
    """What was said in one recording."""

    text: str
    words: Sequence[Word]  # all of `text` but its spaces, in order
    tokens: Sequence[str] = ()  # the pieces that spell `text`
    warnings: list[str] = field(default_factory=list)  # why speech may be missing
    # Those of `warnings` that have times, before they were formatted.
    speech_warnings: Sequence[SpeechWarning] = field(default=(), compare=False, repr=False)
    tags: dict[str, str] = field(default_factory=dict)  # SenseVoice's language, emotion and event

    def split(self, indices: Sequence[int]) -> list["Transcript"]:
        """Split before the words at `indices`. The parts have no `tokens`."""
        starts = [*(match.start() for match in WORD.finditer(self.text)), len(self.text)]
        return [
            Transcript(self.text[starts[i] : starts[j]].strip(), self.words[i:j], (), self.warnings)
            for i, j in pairwise([0, *indices, len(self.words)])
        ]

    @classmethod
    def joined(cls, parts: Sequence["Transcript"]) -> "Transcript":
        text = tidy_spaces(" ".join(part.text for part in parts))
        warnings = [warning for part in parts for warning in part.warnings]
        tags = {kind: value for part in parts for kind, value in part.tags.items()}  # the latest
        return cls(text, [word for part in parts for word in part.words], (), warnings, tags=tags)


@dataclass(frozen=True)
class Vocabulary:
    pieces: Sequence[str]  # by token id
    join: Callable[[list[str]], str]  # the toolkit's own way from pieces to text
    blank: int
    special: Collection[int] = ()  # tokens that are left out of the text, such as the end symbol

    @property
    def space(self) -> int | None:
        return self.pieces.index("<space>") if "<space>" in self.pieces else None

    def transcript(self, tokens: Sequence[Token], frame_seconds: float) -> Transcript:
        written, pieces, warnings = spell_tokens(
            tokens, self.pieces, self.special, self.join, frame_seconds
        )
        text = " ".join(self.join(pieces).split())
        words = _time_marked_words(text, written, pieces, frame_seconds)
        words = words or _time_words(text, written, pieces, frame_seconds)
        tags = read_tags(self.pieces[x.id] for x in tokens if x.id in self.special)
        return Transcript(text, words, pieces, format_warnings(warnings), warnings, tags)


def _time_words(
    text: str, tokens: Sequence[Token], pieces: list[str], frame_seconds: float
) -> list[Word]:
    """Tokens are matched to `text` by their letters, so that any joiner works."""
    letters, cursor = _fold_case(text), 0
    sources: list[Any] = [None] * len(text)  # the token of each offset, if it has one
    for token, piece in zip(tokens, pieces, strict=True):
        if (spelling := _get_spelling(piece)) and (offset := letters.find(spelling, cursor)) >= 0:
            cursor = offset + len(spelling)
            sources[offset:cursor] = [token] * (cursor - offset)
    words, start, end = [], 0, 0
    for match in WORD.finditer(text):
        word, spoken = match[0], sources[match.start() : match.end()]
        if not (word.isalnum() and all(spoken)):
            # Punctuation is not spoken: a full stop may be emitted long after its word.
            alphanumeric = [x for x, char in zip(spoken, word, strict=True) if x and char.isalnum()]
            spoken = alphanumeric or list(filter(None, spoken))
        start, end = (spoken[0].start, spoken[-1].end) if spoken else (end, end)
        confidence = min([token.confidence for token in spoken]) if spoken else 0.0
        words.append(Word(word, start * frame_seconds, end * frame_seconds, confidence))
    return words


def _time_marked_words(
    text: str, tokens: Sequence[Token], pieces: list[str], frame_seconds: float
) -> list[Word]:
    """`_time_words` in half the time, or [] unless each word has a `▁` and a letter."""
    texts = text.split()
    if "▁".join(texts) != "".join(pieces).removeprefix("▁") or HAS_UNSPACED.search(text):
        return []
    starts, ends, confidences, is_new = [], [], [], True
    for token, piece in zip(tokens, pieces, strict=True):
        is_new = is_new or piece[:1] == "▁"
        if not _has_letter(piece):
            continue
        if is_new:
            starts.append(token.start * frame_seconds)
            ends.append(token.end * frame_seconds)
            confidences.append(token.confidence)
            is_new = False
        else:
            ends[-1] = token.end * frame_seconds
            if token.confidence < confidences[-1]:
                confidences[-1] = token.confidence
    return list(map(Word, texts, starts, ends, confidences)) if len(starts) == len(texts) else []


@cache
def _get_spelling(piece: str) -> str:
    return "" if piece == "<space>" else _fold_case(piece.removesuffix("@@").strip("▁"))


@cache
def _has_letter(piece: str) -> bool:
    return any(map(str.isalnum, _get_spelling(piece)))


def _fold_case(text: str) -> str:
    """Lower case, letter for letter. FunASR writes spelt-out letters as capitals."""
    # `lower` makes two characters of a dotted I, and chooses a sigma's form by its context.
    return text.replace("\u0130", "i").replace("\u03a3", "\u03c3").lower()
