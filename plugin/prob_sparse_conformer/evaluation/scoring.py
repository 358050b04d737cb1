"""Word and character error rates, and confidence intervals for the difference of two systems."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from rapidfuzz.distance import Levenshtein

from prob_sparse_conformer.errors import InputError

Metric = Literal["WER", "CER"]

RESAMPLES, BATCH = 10_000, 100  # of the bootstrap: in all, and drawn at once
MIN_UTTERANCES = 20  # with fewer, a bootstrap's interval is too narrow
EDITS = {"replace": "substitutions", "delete": "deletions", "insert": "insertions"}
# The scripts that put no spaces between words. Each of their characters is scored as a word.
UNSPACED = (
    "\u3005-\u3007\u3021-\u3029\u303b\u3400-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"  # Chinese
    "\u3040-\u30ff\u31f0-\u31ff\u3100-\u312f\ua000-\ua48f"  # kana, Bopomofo and Yi
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff"  # Thai, Lao, Tibetan, Myanmar and Khmer
    "\u1950-\u19df\u1a20-\u1aaf\uaa60-\uaadf"  # the Tai scripts
    "\u1b00-\u1b7f\ua980-\ua9ff"  # Balinese and Javanese
)
APOSTROPHES = str.maketrans("\u2018\u2019\u02bc", "'" * 3)
TAG = r"<[^\s<>]+>"  # such as <unk>, which is one word and one character
# Transcribers mark what is not speech as [noise], <SPOKEN_NOISE>, {breath} or ++cough++.
NOISE_TAG = re.compile(rf"\[[^\[\]]*\]|\{{\w+\}}|\+\+\w+\+\+|(?!<unk>){TAG}")
UNITS = {
    "WER": re.compile(rf"{TAG}|[{UNSPACED}]|(?:(?!{TAG})[^\s{UNSPACED}])+"),
    "CER": re.compile(rf"{TAG}|\S|(?<![{UNSPACED}]) (?![{UNSPACED}])"),
}


@dataclass(frozen=True)
class Score:
    metric: Metric
    errors: np.ndarray  # [utterances] substitutions, deletions and insertions
    lengths: np.ndarray  # [utterances] words or characters in the reference
    edit_counts: dict[str, int] = field(default_factory=dict)  # the total of each edit operation

    @property
    def percent(self) -> float:
        return float(100 * self.errors.sum() / self.lengths.sum())


class HotwordCounts(NamedTuple):
    hotwords_spoken: int
    hotwords_recalled: int
    false_alarms: int


@dataclass(frozen=True)
class Estimate:
    """A measured figure and its 95% interval."""

    value: float
    low: float
    high: float


def compute_score(references: Sequence[str], hypotheses: Sequence[str], metric: Metric) -> Score:
    """Count errors, ignoring case, punctuation, and spaces beside an unspaced script."""
    pairs = [
        (
            UNITS[metric].findall(normalize_text(reference)),
            UNITS[metric].findall(normalize_text(hypothesis)),
        )
        for reference, hypothesis in zip(references, hypotheses, strict=True)
    ]
    lengths = np.array([len(reference) for reference, _ in pairs])
    if not lengths.any():
        raise InputError("the transcripts have no words to score against")
    alignments = [Levenshtein.editops(*pair) for pair in pairs]
    counts = Counter(edit.tag for edits in alignments for edit in edits)
    edit_counts = {name: counts[tag] for tag, name in EDITS.items()}
    return Score(metric, np.array(list(map(len, alignments))), lengths, edit_counts)


def count_hotwords(
    references: Sequence[str], hypotheses: Sequence[str], phrases: Iterable[str]
) -> HotwordCounts:
    """An occurrence of a phrase is correct if the alignment matches all its words in a row."""
    listed = {tuple(UNITS["WER"].findall(normalize_text(phrase))) for phrase in phrases}
    lengths = set(map(len, listed)) - {0}

    def count(words: list[str]) -> int:
        return sum(
            tuple(words[i : i + n]) in listed for n in lengths for i in range(len(words) - n + 1)
        )

    spoken = written = recalled = 0
    for pair in zip(references, hypotheses, strict=True):
        reference, hypothesis = (UNITS["WER"].findall(normalize_text(text)) for text in pair)
        spoken, written = spoken + count(reference), written + count(hypothesis)
        blocks = Levenshtein.editops(reference, hypothesis).as_matching_blocks()
        recalled += sum(count(reference[block.a : block.a + block.size]) for block in blocks)
    return HotwordCounts(spoken, recalled, written - recalled)


def estimate_loss(system: Score, baseline: Score, mask: np.ndarray | None = None) -> Estimate:
    """Return the error rate of `system` minus that of `baseline`, in points, within `mask`."""
    if not np.array_equal(system.lengths, baseline.lengths):
        raise ValueError("the two systems were not scored on the same utterances")
    rows = slice(None) if mask is None else mask
    extra_errors, lengths = (system.errors - baseline.errors)[rows], system.lengths[rows]
    loss = estimate_ratio(100 * extra_errors, lengths)
    if len(lengths) >= MIN_UTTERANCES:
        return loss
    # Resampling a few utterances misses the variance within each, so a sign test widens it.
    margin = 100 * 1.96 * math.sqrt(np.abs(extra_errors).sum()) / max(1, int(lengths.sum()))
    low, high = min(loss.low, loss.value - margin), max(loss.high, loss.value + margin)
    return Estimate(loss.value, low, high)


def describe_speech_needed(loss: Estimate, limit: float) -> str:
    """Say how much speech would move the interval of `loss`, which includes `limit`, off it."""
    # The interval narrows with the square root of the speech. Where it allows for no loss at all,
    # that is as likely a truth as the measured loss, which may lie arbitrarily near the limit.
    candidates = [loss.value, 0] if loss.low <= 0 else [loss.value]
    assumed = max(candidates, key=lambda value: abs(limit - value))
    if assumed == limit:
        return "no amount of speech would settle a loss that equals the limit"
    factor = max(2, ((loss.high - loss.low) / 2 / (limit - assumed)) ** 2)
    rounded = round(factor, -max(0, int(math.log10(factor)) - 1))
    return f"about {rounded:,.0f} times as much speech would settle it if the loss is {assumed:.2g}"


def estimate_ratio(numerators: np.ndarray, denominators: np.ndarray) -> Estimate:
    """Return the ratio of two sums over the same [items], with a seeded, paired bootstrap."""
    generator, count = np.random.default_rng(0), len(numerators)
    draws = (generator.integers(count, size=(BATCH, count)) for _ in range(RESAMPLES // BATCH))
    sums = np.hstack([(numerators[rows].sum(1), denominators[rows].sum(1)) for rows in draws])
    ratios = sums[0] / np.where(sums[1], sums[1], 1)
    low, high = np.percentile(ratios, [2.5, 97.5]).tolist()
    return Estimate(float(numerators.sum() / (denominators.sum() or 1)), low, high)


def choose_metric(references: Iterable[str]) -> Metric:
    """Return CER if most of the words are characters of an unspaced script, or else WER."""
    words = UNITS["WER"].findall(normalize_text(" ".join(references)))
    unspaced = re.findall(f"[{UNSPACED}]", "".join(words))
    return "CER" if 2 * len(unspaced) > len(words) else "WER"


def normalize_text(text: str) -> str:
    """Fold case, collapse spaces, and remove noise tags and punctuation but inner apostrophes."""
    text = unicodedata.normalize("NFKC", text).casefold().translate(APOSTROPHES)
    text = NOISE_TAG.sub(" ", text).replace("\u0451", "\u0435")  # Russian writes yo as ye at will
    text = re.sub(rf"({TAG})|\W|_", lambda match: match[1] or _normalize_character(match[0]), text)
    return " ".join(re.sub(r"(?<!\w)'|'(?!\w)", " ", text).split())


def _normalize_character(character: str) -> str:
    category = unicodedata.category(character)
    if category == "Cf":  # an invisible character, such as a soft hyphen
        return ""
    return " " if (category[0] == "P" and character != "'") or category == "Cc" else character
