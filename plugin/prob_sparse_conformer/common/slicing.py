"""Computes a long sequence one tile at a time, so that memory does not grow with its length."""

from collections import deque
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

if TYPE_CHECKING:
    from torch import Tensor

Count = TypeVar("Count", bound=Any)  # an int, or a tensor of them


def ceil_div(count: Count, size: int) -> Count:
    return (count + (size - 1)) // size


def round_up(count: Count, size: int) -> Count:
    return ceil_div(count, size) * size


class Tile(NamedTuple):
    input_slice: slice  # the tile's own frames, and a halo on each side
    output_slice: slice  # its own frames, relative to the start of `input_slice`


def compute_tiles(frames: int, max_frames: int, halo_frames: int = 0, unit: int = 1) -> list[Tile]:
    """Return the fewest equal tiles of about `max_frames` or less, aligned to `unit` frames."""
    if frames <= max_frames:  # `torch.compile` then need not specialise on `frames`
        return [Tile(slice(0, frames), slice(0, frames))]
    stride = round_up(ceil_div(frames, ceil_div(frames, max_frames)), unit)
    tiles = []
    for start in range(0, frames, stride):
        first, stop = max(start - halo_frames, 0), min(start + stride, frames)
        input_slice = slice(first, min(stop + halo_frames, frames))
        tiles.append(Tile(input_slice, slice(start - first, stop - first)))
    return tiles


def map_tiles(
    compute: Callable[[Tile], "Tensor"], tiles: Sequence[Tile], out: "Tensor | None" = None
) -> "Tensor":
    """Concatenate the `output_slice` of each `compute(tile)` [B, input frames, D].

    The result is filled incrementally, since `torch.cat` would hold a long recording twice. It is
    written to `out` if the widths match. `out` may be the input of `compute`, because a tile's
    output is written only once no later tile reads those frames.
    """
    if len(tiles) == 1:
        return compute(tiles[0])
    frames = tiles[-1].input_slice.stop
    pending: deque[tuple[int, Any]] = deque()
    next_starts = [*(tile.input_slice.start for tile in tiles[1:]), frames]
    for tile, next_start in zip(tiles, next_starts, strict=True):
        output = compute(tile)[:, tile.output_slice]
        if out is None or out.size(2) != output.size(2):
            out = output.new_empty(output.size(0), frames, output.size(2))
        pending.append((tile.input_slice.start + tile.output_slice.stop, output))
        while pending and pending[0][0] <= next_start:
            stop, output = pending.popleft()
            out[:, stop - output.size(1) : stop] = output
    assert out is not None
    return out
