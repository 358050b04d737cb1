"""The cost model behind `dense_below: auto`. It reads a model's shape, and never the machine."""

from torch import nn

from prob_sparse_conformer.attention.options import MIN_DENSE_BELOW, PRESETS
from prob_sparse_conformer.attention.positions import PositionStyle

MIN_SAVING = 0.05  # of the encoder's time
MAX_DENSE_BELOW = 2048  # for a model so wide that it never saves that much
# Times on a CPU, in multiplications of an int8 linear layer.
DENSE_COST = 2.5  # of a multiplication in attention, which runs in fp32 and feeds a softmax
SPARSE_COST = 3.5  # the same with selection, pooling and smaller products


def estimate_dense_below(blocks: list[nn.Module], style: PositionStyle) -> int:
    """Return the shortest length at which the default options save `MIN_SAVING` in `blocks`."""
    linear_cost = sum(weight.numel() for block in blocks for weight in block.parameters()) / len(
        blocks
    )
    # A key costs a content score, a weighted value and, under relative positions, a position term.
    key_cost = style.width * (2 if style.kind == "absolute" else 3)
    for frames in range(MIN_DENSE_BELOW, MAX_DENSE_BELOW, PRESETS["default"].pool_frames):
        dense_keys, sparse_keys = _count_keys(frames)
        dense_cost = linear_cost + DENSE_COST * key_cost * dense_keys
        if linear_cost + SPARSE_COST * key_cost * sparse_keys <= (1 - MIN_SAVING) * dense_cost:
            return frames
    return MAX_DENSE_BELOW


def _count_keys(frames: int) -> tuple[float, float]:
    """Return the mean number of keys that a query scores, under exact and sparse attention."""
    options = PRESETS["default"]
    context = _average_window(frames, options.chunk_frames, options.context_chunks)
    near = _average_window(frames, options.pool_frames, options.near_pools)
    lazy = near + context / options.pool_frames
    return context, options.sparse_rate * context + (1 - options.sparse_rate) * lazy


def _average_window(frames: int, size: int, radius: int) -> float:
    """Return the mean frames in a query's group of `size` and the `radius` groups on each side."""
    key_count = 0
    for start in range(0, frames, size):
        window = min(start + (radius + 1) * size, frames) - max(start - radius * size, 0)
        key_count += min(size, frames - start) * window
    return key_count / frames
