"""The limits of subtitles, and when each cue is shown. Times are whole milliseconds."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from prob_sparse_conformer.common.checks import is_number, require, require_count

MIN_CUE_MS, MAX_CUE_MS = 1000, 7000
HOLD_MS = 500  # a cue stays this long after its last word, unless the next one is due
MAX_LEAD_MS = 500  # a cue that is too brief to read may start this long before its first word
FRAME_MS = 40  # the shortest cue; it delays the next if their words have the same times


@dataclass(frozen=True)
class SubtitleStyle:
    max_line_width: int = 42  # columns
    max_chars_per_second: float = 20.0
    min_gap: float = 0.08  # seconds between two cues

    def __post_init__(self) -> None:
        require_count("--max-line-width", self.max_line_width, minimum=10)
        speed, gap = self.max_chars_per_second, self.min_gap
        require("--max-chars-per-second", speed, is_number(speed) and speed >= 1, "at least 1")
        require("--min-gap", gap, is_number(gap) and 0 <= gap <= 1, "from 0 to 1 second")

    def get_reading_ms(self, character_count: int) -> int:
        return min(int(1000 * character_count / self.max_chars_per_second) + 1, MAX_CUE_MS)


DEFAULT_STYLE = SubtitleStyle()


class Cue(NamedTuple):
    start: int
    end: int
    text: str  # with its line break


def schedule_cues(spoken: Sequence[Cue], duration: float, style: SubtitleStyle) -> Iterator[Cue]:
    """From the times of the cues' words to the times at which they are shown."""
    gap, reading = round(1000 * style.min_gap), [style.get_reading_ms(len(x.text)) for x in spoken]
    # The earliest start of each leaves the cue before it time to be spoken and read.
    earliest = [0, *(max(x.end, x.start + ms) + gap for x, ms in zip(spoken, reading, strict=True))]
    limit, cues = duration, []
    for (start, end, text), needed, floor in reversed(
        list(zip(spoken, reading, earliest, strict=False))
    ):
        shown = min(max(end - start + HOLD_MS, MIN_CUE_MS, needed), MAX_CUE_MS)
        end = int(min(start + shown, limit))
        start = min(start, max(end - needed, start - MAX_LEAD_MS, floor))
        cues.append(Cue(start, end, text))
        limit = start - gap
    floor = 0
    for start, end, text in reversed(cues):
        start = max(start, floor)
        end = max(end, start + FRAME_MS)
        yield Cue(start, end, text)
        floor = end + gap
