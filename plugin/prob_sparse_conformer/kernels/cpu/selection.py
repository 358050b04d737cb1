"""The CPU kernel that chooses the active queries. A task is one head on one chunk."""

import math
from typing import NamedTuple

from prob_sparse_conformer.kernels.cpu.attention import (
    GROUP_SIZE,
    MASKED_SCORE,
    PREFETCH_FRAMES,
    get_context,
)
from prob_sparse_conformer.kernels.cpu.launch import FloatScratch, Kernel
from prob_sparse_conformer.kernels.cpu.products import multiply_floats
from prob_sparse_conformer.kernels.cpu.vectors import (
    LANES,
    Floats,
    Ints,
    is_greater,
    jit,
    load,
    load_first,
    maximum,
    prefetch,
    reduce_max,
    reduce_sum,
    splat,
    store,
    transpose,
)


class KernelArgs(NamedTuple):
    query: Floats  # [L, H, d], with `stride` elements between frames
    key: Floats
    stride: int
    bias: Floats  # [H, d]
    heads: int
    width: int  # d
    padded: int  # d, rounded up to whole vectors
    length: int
    chunk: int
    halo_frames: int
    sample_factor: float  # 0 if `measure` is given
    measure: Floats  # [H, L]
    quota: int
    last_quota: int
    is_lazy: Ints  # [H, L], the result
    samples: FloatScratch  # [samples_stride, padded]
    keys: FloatScratch  # the same, transposed
    samples_stride: int
    queries: FloatScratch  # [GROUP_SIZE, padded]
    scores: FloatScratch  # [GROUP_SIZE, samples_stride]


@jit
def compute_measures(args: KernelArgs, head: int, start: int, stop: int) -> None:
    """Each query's highest score less its mean, on keys spread evenly over its context."""
    first, last = get_context(start, args.chunk, args.halo_frames, args.length)
    key_count, stride, head_offset = last - first, args.samples_stride, head * args.width
    count = min(max(math.ceil(args.sample_factor * math.log(key_count)), 1), key_count)
    for sample in range(count):
        key = args.key + (
            (first + (2 * sample + 1) * key_count // (2 * count)) * args.stride + head_offset
        )
        for i in range(0, args.width, LANES):
            store(args.samples + (sample * args.padded + i), load_first(key + i, args.width - i))
    transpose(args.samples, args.padded, count, args.width, args.keys, stride)
    for group in range(start, stop, GROUP_SIZE):
        rows = min(GROUP_SIZE, stop - group)
        for row in range(rows):
            prefetch(
                args.query + ((group + row + PREFETCH_FRAMES) * args.stride + head_offset),
                args.width,
            )
            for i in range(0, args.width, LANES):
                query = load_first(
                    args.query + ((group + row) * args.stride + head_offset + i), args.width - i
                )
                bias = load_first(args.bias + (head_offset + i), args.width - i)
                store(args.queries + (row * args.padded + i), query + bias)
        shape = (rows, args.width, count)
        multiply_floats(
            args.queries, args.padded, args.keys, stride, args.scores, stride, shape, False
        )
        for row in range(rows):
            scores, max_score, sums = args.scores + row * stride, splat(MASKED_SCORE), splat(0)
            store(scores + count, max_score)
            for i in range(0, count, LANES):
                max_score = maximum(max_score, load(scores + i))
                sums = sums + load_first(scores + i, count - i)
            args.measure[head * args.length + group + row] = (
                reduce_max(max_score) - reduce_sum(sums) / count
            )


@Kernel
def select(args: KernelArgs, task_index: int) -> None:
    head, start = task_index % args.heads, task_index // args.heads * args.chunk
    stop, measure = min(start + args.chunk, args.length), args.measure + head * args.length
    quota = args.quota if stop < args.length else args.last_quota
    if args.sample_factor > 0:
        compute_measures(args, head, start, stop)
    for frame in range(start, stop):
        # The rank counts earlier queries whose measure is not lower, and higher later ones.
        value, rank = splat(measure[frame]), splat(0)
        for i in range(start, frame, LANES):
            rank = rank - is_greater(value, load_first(measure + i, frame - i), frame - i)
        for i in range(frame + 1, stop, LANES):
            rank = rank + is_greater(load_first(measure + i, stop - i), value, stop - i)
        args.is_lazy[head * args.length + frame] = frame - start + reduce_sum(rank) >= quota
