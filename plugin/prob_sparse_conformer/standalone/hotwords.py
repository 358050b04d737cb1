"""A list of hotwords, compiled for one vocabulary, and the respelling of its matches in a text."""

import re
import unicodedata
from bisect import bisect_right
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from prob_sparse_conformer.standalone.automaton import (
    build_tables,
    compute_prefix_bonuses,
    is_spellable,
)
from prob_sparse_conformer.standalone.text import UNSPACED, join_marked
from prob_sparse_conformer.standalone.vocabulary import WORD, Transcript, Vocabulary, Word

CACHED_LISTS = 8
MAX_WEIGHT = 10
MAX_PHRASES = 20_000
MAX_PHRASE_LENGTH = 100

# A phrase may start at any character of these scripts. The rest are Thai, Lao, Myanmar and Khmer.
UNSPACED_LETTER = f"[{UNSPACED}\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff]"
LETTERS = rf"(?:(?!{UNSPACED_LETTER})\w)+"
# What a match consists of: whole words without a possessive 's, and symbols other than hyphens.
UNIT = re.compile(rf"{LETTERS}(?:['\u2019](?![sS]\b){LETTERS})*|[^\s\-\u2010]")
EQUIVALENTS = str.maketrans("-\u2010\u2019", "  '")
UNSPOKEN = dict.fromkeys(".,:!?\u00b7\u30fb", " ") | {"'": ""}  # if the vocabulary lacks them


def validate_hotwords(phrases: Sequence[str], weight: float) -> None:
    if not isinstance(phrases, list | tuple) or not all(isinstance(x, str) for x in phrases):
        raise ValueError(f"hotwords must be a list of strings, not {phrases!r:.80}")
    if len(phrases) > MAX_PHRASES:
        raise ValueError(f"hotwords has {len(phrases)} phrases; the limit is {MAX_PHRASES}")
    if len(longest := max(phrases, key=len, default="")) > MAX_PHRASE_LENGTH:
        raise ValueError(f"the hotword {longest[:40]!r}... has over {MAX_PHRASE_LENGTH} characters")
    is_number = isinstance(weight, int | float) and not isinstance(weight, bool)
    if not (is_number and 0 <= weight <= MAX_WEIGHT):
        raise ValueError(f"hotword_weight must be from 0 to {MAX_WEIGHT}, not {weight!r}")


class Hotwords:
    """`special` has the ids of the tokens that are not text. Threads may share it."""

    def __init__(
        self, phrases: Sequence[str], pieces: Sequence[str], special: Collection[int], blank: int
    ) -> None:
        self.spellings = spellings = _spell_pieces(pieces, {*special, blank})
        known = set(spellings.values())
        self.alphabet = set("".join(known))
        self.unspellable: list[str] = []
        # A phrase's folded units give the phrase as it is written, and its prefixes give "".
        self.written: dict[tuple[str, ...], str] = {}
        self.patterns: dict[str, None] = {}
        for phrase in filter(None, dict.fromkeys(" ".join(x.split()) for x in phrases)):
            pattern = _fold_text(f" {self._fold_phrase(phrase)} ")
            if pattern == " " or not is_spellable(pattern, known):
                self.unspellable.append(phrase)
                continue
            self.patterns[pattern] = None
            phrase = unicodedata.normalize("NFC", phrase)
            key = tuple(unit for unit, _ in self._find_units(phrase))
            for length in range(1, len(key)):
                self.written.setdefault(key[:length], "")
            self.written[key] = self.written.get(key) or phrase
        earned, self.kept_bonuses = compute_prefix_bonuses(self.patterns)
        self.tables = build_tables(earned, self.kept_bonuses, spellings, len(pieces), blank)

    def can_end(self, prefix: str) -> bool:
        """Whether the automaton's state `prefix` is a whole phrase, or outside every phrase."""
        return len(prefix) <= 1 or f"{prefix.rstrip()} " in self.patterns

    @property
    def warnings(self) -> list[str]:
        names = ", ".join(map(repr, self.unspellable))
        message = f"ignored the hotwords that the model's vocabulary cannot spell: {names}"
        return [message] if names else []

    def respell_text(self, text: str) -> tuple[str, list[int]]:
        """`text` with each match as it is listed, and each new character's offset in `text`."""
        parts, offsets, cursor = list[str](), list[int](), 0
        for start, end, written in self.find_matches(text):
            parts += [text[cursor:start], written]
            offsets += range(cursor, start)
            offsets += (start + n * (end - start) // len(written) for n in range(len(written)))
            cursor = end
        return "".join(parts) + text[cursor:], [*offsets, *range(cursor, len(text))]

    def respell_transcript(self, transcript: Transcript) -> Transcript:
        """A hyphen may join or split words, so a new word spans the old ones that it replaces."""
        text, offsets = self.respell_text(transcript.text)
        if text == transcript.text:
            return transcript
        starts, words = [match.start() for match in WORD.finditer(transcript.text)], []
        for match in WORD.finditer(text):
            first, last = (
                bisect_right(starts, offsets[i]) for i in (match.start(), match.end() - 1)
            )
            old = transcript.words[first - 1 : last]
            words.append(Word(match[0], old[0].start, old[-1].end, min(x.confidence for x in old)))
        return replace(transcript, text=text, words=words)

    def find_matches(self, text: str) -> Iterator[tuple[int, int, str]]:
        """The range and new text of each word's longest match, less what the last one covered."""
        units, covered = self._find_units(text), 0
        for first in range(len(units)):
            key: tuple[str, ...] = ()
            stop, phrase = 0, ""
            for index in range(first, len(units)):
                if (key := (*key, units[index][0])) not in self.written:
                    break
                if self.written[key]:
                    stop, phrase = index + 1, self.written[key]
            if stop <= covered:
                continue
            start = units[first][1].start()
            if first < covered:
                start = units[covered - 1][1].end()
                phrase = phrase[self._find_units(phrase)[covered - 1 - first][1].end() :]
            yield start, units[stop - 1][1].end(), phrase
            covered = stop

    def _find_units(self, text: str) -> list[tuple[str, re.Match[str]]]:
        units = ((self._fold_phrase(match[0]).strip(), match) for match in UNIT.finditer(text))
        return [unit for unit in units if unit[0]]

    def _fold_phrase(self, text: str) -> str:
        """Also drop the accents and the unspoken punctuation that the vocabulary lacks."""
        if self.alphabet.issuperset(text := _fold_text(text)):
            return text
        return "".join(
            x if x in self.alphabet else UNSPOKEN.get(x, _strip_accents(x)) for x in text
        )


_compile_cached = lru_cache(CACHED_LISTS)(Hotwords)


def compile_hotwords(vocabulary: Vocabulary, phrases: Sequence[str]) -> Hotwords:
    """Recent arguments give the same object again."""
    pieces, special = tuple(vocabulary.pieces), frozenset(vocabulary.special)
    return _compile_cached(tuple(phrases), pieces, special, vocabulary.blank)


def _strip_accents(letter: str) -> str:
    base = unicodedata.normalize("NFD", letter)[0]
    return base if base.isascii() else letter  # in other scripts, the marks may be the letter


def _fold_text(text: str) -> str:
    """Lower case, with one space at each word boundary, so that pieces and phrases compare."""
    text = unicodedata.normalize("NFKC", text).casefold().translate(EQUIVALENTS)
    return re.sub(
        r"\s+", " ", text if text.isascii() else re.sub(UNSPACED_LETTER, r" \g<0> ", text)
    )


def _spell_pieces(pieces: Sequence[str], special: Collection[int]) -> dict[int, str]:
    """The folded text of each token. Where pieces mark no spaces, all but `@@` pieces end words."""
    is_marked = "<space>" in pieces or any(piece.startswith("▁") for piece in pieces)
    return {
        index: _fold_text(join_marked([piece]) if is_marked else f"{piece} ".removesuffix("@@ "))
        for index, piece in enumerate(pieces)
        if index not in special
    }
