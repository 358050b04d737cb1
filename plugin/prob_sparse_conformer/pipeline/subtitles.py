"""Gather words into cues that read well, and write them as SubRip or WebVTT.

Every word boundary has a cost for breaking there, and every cue one for its shape.
Dynamic programming finds the cheapest cues for the whole recording.
"""

import math
import re
from collections.abc import Iterator, Sequence
from itertools import accumulate
from unicodedata import category, east_asian_width

from prob_sparse_conformer.pipeline.cue_timing import MAX_CUE_MS, Cue, SubtitleStyle, schedule_cues
from prob_sparse_conformer.pipeline.sentences import ABBREVIATION, find_sentence_ends
from prob_sparse_conformer.pipeline.transcription import Success
from prob_sparse_conformer.standalone.vocabulary import WORD, Transcript, Word

MAX_PAUSE_SECONDS = 2.0  # within a cue
WIDE_BRACKETS = str.maketrans("<>", "\uff1c\uff1e")  # a player would hide <unk> as a tag

# The cost of ending a cue at each kind of boundary. Ending a line costs half.
AT_SENTENCE, AT_CLAUSE, AT_PAUSE, BEFORE_PHRASE, IN_PHRASE, AFTER_OPENER = 0, 2, 4, 7, 14, 40
PER_CUE = 3
LONE_WORDS = 20  # one or two in a cue, or one on a line
BURIED_SENTENCE_END = 8  # inside a line
STRADDLE = 6  # a part of one sentence in a cue with another
PER_MISSING_SECOND = 10  # of the time that a cue takes to read
PAUSE_SECONDS = 0.3

CLAUSE_END = re.compile(r"[,;:\u2013\u2014\u3001\uff0c\uff1b\uff1a]\W*$")
# English words that belong to what follows them. In any language, most very short words do.
OPENERS = re.compile(
    "a|an|the|and|but|or|nor|as|if|than|that|which|who|whom|whose|when|where|while|what|why|"
    "how|because|although|though|unless|until|about|after|against|among|at|before|between|by|for|"
    "from|in|into|of|on|over|through|to|towards?|under|upon|with|within|without"
)
BOUND_TO_NEXT = re.compile(
    rf"{OPENERS.pattern}|my|your|his|its|our|their|every|very|i|she|they|"
    r"(?!it$|me$|us$|up$|go$)[^\W\d\u2e80-\U0003ffff]{1,2}"
)


def format_subtitles(results: Sequence[Success], style: SubtitleStyle, is_vtt: bool) -> str:
    """A whole file for one recording. `results` has one entry, or one for each channel."""
    cues = sorted(cue for result in results for cue in _create_timed_cues(result, style))
    blocks, mark = (["WEBVTT\n"], ".") if is_vtt else ([], ",")
    for number, (start, end, text) in enumerate(cues, start=1):
        shown = text.replace("&", "&amp;") if is_vtt else text
        times = " --> ".join(_format_timestamp(time, mark) for time in (start, end))
        blocks.append(f"{number}\n{times}\n{shown}\n")
    return "\n".join(blocks)


def _create_timed_cues(result: Success, style: SubtitleStyle) -> Iterator[Cue]:
    label = "" if result.channel is None else f"[{result.channel}] "
    cues = _Layout(result.transcript, style, label).find_best_cues()
    # A corrected result may have words after the end of its recording.
    is_inside = cues and cues[-1].start < 1000 * result.seconds
    return schedule_cues(cues, round(1000 * result.seconds, 0) if is_inside else math.inf, style)


class _Layout:
    """Boundary i precedes word i. A cue or a line runs from one boundary to a later one."""

    def __init__(self, transcript: Transcript, style: SubtitleStyle, label: str) -> None:
        self.style, self.label, self.width = style, label, style.max_line_width - len(label)
        self.words = list(_split_wide_words(transcript, self.width))
        self.lengths = [0, *accumulate(len(word.text) for word in self.words)]
        self.offsets = [0, *accumulate(_count_columns(word.text) for word in self.words)]
        sentence_ends = find_sentence_ends([word.text for word in self.words])
        self.breaks = [0, *map(_compute_break_cost, self.words, self.words[1:], sentence_ends), 0]
        self.sentences = list(accumulate(cost == AT_SENTENCE for cost in self.breaks))

    def find_best_cues(self) -> list[Cue]:
        best = [(0.0, 0, 0)]  # by boundary: the minimum cost, and the last cue's line starts
        for stop in range(1, len(self.words) + 1):
            options = (
                (best[first][0] + self.compute_cost(first, middle, stop), first, middle)
                for first in self.find_starts(stop)
                for middle in self.find_line_ends(first, stop)
            )
            best.append(min(options))
        cues, stop = [], len(self.words)
        while stop:
            _, first, middle = best[stop]
            text = f"{self.get_text(first, middle)}\n{self.get_text(middle, stop)}".strip()
            start, end = self.words[first].start, self.words[stop - 1].end
            cues.append(Cue(round(1000 * start), round(1000 * end), self.label + text))
            stop = first
        return cues[::-1]

    def find_starts(self, stop: int) -> Iterator[int]:
        """Where a cue that ends at `stop` can start. One word is always a cue."""
        yield stop - 1
        for first in reversed(range(stop - 1)):
            word, last = self.words[first], self.words[stop - 1]
            if (
                self.count_columns(first, stop) > 2 * self.width + 1
                or last.end - word.start > MAX_CUE_MS / 1000
                or self.words[first + 1].start - word.end > MAX_PAUSE_SECONDS
            ):
                return
            yield first

    def find_line_ends(self, first: int, stop: int) -> Iterator[int]:
        """Where the cue's first line can end. A cue that fits on one line is not broken."""
        for middle in range(stop, first, -1):
            if self.count_columns(middle, stop) > self.width:
                return
            if self.count_columns(first, middle) <= self.width:
                yield middle
                if middle == stop:
                    return

    def compute_cost(self, first: int, middle: int, stop: int) -> float:
        top, bottom = self.count_columns(first, middle), self.count_columns(middle, stop)
        cost = PER_CUE + self.breaks[stop] + 4 * (1 - (top + bottom) / (2 * self.width)) ** 2
        if stop - first <= 2 or top + bottom <= 8:
            cost += LONE_WORDS
        if stop < len(self.words):
            available = self.words[stop].start - self.words[first].start - self.style.min_gap
            length = len(self.label) + self.lengths[stop] - self.lengths[first]
            cost += PER_MISSING_SECOND * max(
                0, length / self.style.max_chars_per_second - available
            )
        buried = self.sentences[stop - 1] - self.sentences[first]
        if buried:  # sentences that share a cue should be whole
            cost += STRADDLE * sum(self.breaks[index] != AT_SENTENCE for index in (first, stop))
        if middle < stop:
            cost += self.breaks[middle] / 2 + 16 * ((top - bottom) / (top + bottom)) ** 2
            cost += LONE_WORDS * (min(middle - first, stop - middle) == 1)
            buried -= self.breaks[middle] == AT_SENTENCE
        return cost + BURIED_SENTENCE_END * buried

    def count_columns(self, first: int, stop: int) -> int:
        has_space = first < stop and self.words[first].text[0] == " "
        return self.offsets[stop] - self.offsets[first] - has_space

    def get_text(self, first: int, stop: int) -> str:
        return "".join(word.text for word in self.words[first:stop]).lstrip()


def _compute_break_cost(before: Word, after: Word, ends_sentence: bool) -> int:
    """A model that writes no punctuation still has its pauses."""
    last, following = before.text.strip().lower(), after.text.strip().lower()
    pause = after.start - before.end
    is_closing = category(following[0]) in ("Pe", "Pf", "Po") and after.text[0] != " "
    is_abbreviation = not ends_sentence and ABBREVIATION.fullmatch(before.text.strip())
    if is_closing or is_abbreviation or BOUND_TO_NEXT.fullmatch(last):
        return IN_PHRASE if pause > 3 * PAUSE_SECONDS else AFTER_OPENER
    if ends_sentence or pause > 3 * PAUSE_SECONDS:
        return AT_SENTENCE
    if CLAUSE_END.search(last):
        return AT_CLAUSE
    if pause > PAUSE_SECONDS:
        return AT_PAUSE
    return BEFORE_PHRASE if OPENERS.fullmatch(following) and following != "of" else IN_PHRASE


def _split_wide_words(transcript: Transcript, width: int) -> Iterator[Word]:
    """Each word with any space before it. One that is wider than a line comes in parts."""
    for word, match in zip(transcript.words, WORD.finditer(transcript.text), strict=True):
        space = " " if transcript.text[match.start() - 1] == " " else ""
        text = word.text.translate(WIDE_BRACKETS)
        step, first = (word.end - word.start) / len(text), 0
        for stop in range(1, len(text) + 1):
            if stop == len(text) or _count_columns(text[first : stop + 1]) > width:
                times = word.start + first * step, word.start + stop * step
                yield Word(("" if first else space) + text[first:stop], *times)
                first = stop


def _count_columns(text: str) -> int:
    """Chinese characters take two columns each, and marks above or below a letter take none."""
    if text.isascii():
        return len(text)
    letters = (letter for letter in text if category(letter) != "Mn")
    return sum(2 if east_asian_width(letter) in "WF" else 1 for letter in letters)


def _format_timestamp(time: int, mark: str) -> str:
    whole, milliseconds = divmod(time, 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{milliseconds:03}"
