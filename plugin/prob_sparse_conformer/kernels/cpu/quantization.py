"""Rotating a row of inputs or weights, and rounding it to bytes whose sums are exact.

`PairTile` adds in 16 bits, which two limits on the rounded values keep exact:

- It multiplies a pair of weights by unsigned inputs of at most 2 * INPUT_LEVELS, and saturates. The
  limit on each weight and on their sum, MAX_PAIR_SUM, keeps the result under 2**15.
- It adds a group of 16 products. By Cauchy-Schwarz, their sum is at most the norm of the group's
  weights times that of its inputs, and MAX_WEIGHT_NORM * MAX_INPUT_NORM < 2**15.
"""

import math

from prob_sparse_conformer.kernels.cpu.products import GROUP_WORDS, HAS_OFFSETS, ZERO_POINT
from prob_sparse_conformer.kernels.cpu.vectors import (
    LANES,
    Floats,
    Ints,
    absolute,
    hadamard,
    jit,
    load,
    maximum,
    multiply_add,
    prefetch,
    reduce_max,
    reduce_sum,
    splat,
    store,
    store_bytes,
    sum_alternate_pairs,
    sum_pairs,
)

# The channels that are rotated together. Wider blocks even out the groups' norms.
MIN_BLOCK = 2 * LANES
MAX_BLOCK = 1024 if HAS_OFFSETS else MIN_BLOCK
WEIGHT_LEVELS, INPUT_LEVELS = 127, ZERO_POINT if HAS_OFFSETS else 127
MAX_PAIR_SUM, MAX_WEIGHT_NORM, MAX_INPUT_NORM = 146, 174, 188
PAIR_GAIN = WEIGHT_LEVELS / (MAX_PAIR_SUM - 1)  # rounding can add 1 to a pair's sum
ROUNDING_NORM = 0.501 * math.sqrt(2 * GROUP_WORDS)  # what rounding can add to a group's norm
MIN_SCALE = 1e-15  # far above the values whose squares underflow


@jit
def rotate(x: Floats, mean: float, gains: Floats, padded: int, block: int, row: Floats) -> None:
    """`row` = the Walsh-Hadamard transform of each `block` of `(x - mean) * gains`, unscaled."""
    for i in range(0, padded, MIN_BLOCK):
        prefetch(x + (padded + i), MIN_BLOCK)  # usually the next row
        left = hadamard((load(x + i) - splat(mean)) * load(gains + i))
        right = hadamard((load(x + (i + LANES)) - splat(mean)) * load(gains + (i + LANES)))
        store(row + i, left + right)
        store(row + (i + LANES), left - right)
    span = MIN_BLOCK
    while span < block:
        for start in range(0, padded, 2 * span):
            for i in range(start, start + span, LANES):
                left, right = load(row + i), load(row + (i + span))
                store(row + i, left + right)
                store(row + (i + span), left - right)
        span *= 2


@jit
def quantize(row: Floats, padded: int, is_weight: bool, words: Ints) -> float:
    """Round `row` into `words`, and return its scale. Inputs get the tile's zero point."""
    peak = squared_norm = not_finite = splat(0)
    for i in range(0, padded, LANES):
        x = load(row + i)
        peak = maximum(peak, absolute(x))
        if HAS_OFFSETS:
            if is_weight:
                peak = maximum(peak, absolute(sum_pairs(x)) * splat(PAIR_GAIN))
            x = sum_alternate_pairs(x * x)
            squared_norm = maximum(squared_norm, x)
        not_finite = multiply_add(x, splat(0), not_finite)
    max_norm = (MAX_WEIGHT_NORM if is_weight else MAX_INPUT_NORM) - ROUNDING_NORM
    norm_scale = math.sqrt(reduce_max(squared_norm)) / max_norm
    peak_scale = reduce_max(peak) / (WEIGHT_LEVELS if is_weight else INPUT_LEVELS)
    scale = max(peak_scale, norm_scale, MIN_SCALE)
    inverse = splat(1 / scale)
    for i in range(0, padded, LANES):
        store_bytes(words + i // 4, load(row + i) * inverse, 0 if is_weight else ZERO_POINT)
    return scale + reduce_sum(not_finite)  # so that a NaN propagates
