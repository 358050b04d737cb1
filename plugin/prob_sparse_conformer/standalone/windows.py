"""Split a long recording into overlapping windows for an exported encoder."""

from collections.abc import Iterator
from math import ceil
from typing import NamedTuple

# In encoder frames. A dynamic graph takes any length, but its memory grows with it.
WINDOW_FRAMES = 3072
MAX_HALO_FRAMES = 256  # encoder frames of context at each end of a window, whose output is dropped


class Window(NamedTuple):
    features: slice
    kept: slice  # of the window's output; consecutive windows' slices are contiguous


def compute_windows(frames: int, max_frames: int, stride: int, min_frames: int) -> Iterator[Window]:
    """Cover `frames` of features with windows of at most `max_frames`, overlapping for context."""
    output_count = (max_frames - min_frames) // stride + 1
    halo_frames = min(output_count // 4, MAX_HALO_FRAMES)
    last_start = max(ceil((frames - max_frames) / stride), 0)  # in encoder frames
    covered = 0
    for start in range(0, last_start, output_count - 2 * halo_frames):
        features = slice(start * stride, start * stride + max_frames)
        yield Window(features, slice(covered - start, output_count - halo_frames))
        covered = start + output_count - halo_frames
    yield Window(slice(last_start * stride, frames), slice(covered - last_start, None))


def get_dynamic_window(frames: int, stride: int, min_frames: int, max_context: int | None) -> int:
    """The `max_frames` of a dynamic graph. Unbounded context needs all `frames` at once."""
    if max_context is None:
        return max(frames, min_frames)
    return (WINDOW_FRAMES - 1) * stride + min_frames
