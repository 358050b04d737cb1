"""Fused attention: scores on near keys and pool means, position terms, softmax and values.

A task is one head on a range of queries. It packs the keys in that range's context, and then
processes the queries in groups that attend to the same keys.
"""

import math
from typing import NamedTuple

from prob_sparse_conformer.kernels.cpu.launch import FloatScratch, IntScratch, Kernel
from prob_sparse_conformer.kernels.cpu.products import multiply_floats
from prob_sparse_conformer.kernels.cpu.vectors import (
    LANES,
    Floats,
    Ints,
    exp,
    jit,
    load,
    load_first,
    maximum,
    multiply_add,
    prefetch,
    reduce_max,
    reduce_sum,
    splat,
    store,
    transpose,
)

GROUP_SIZE = 32  # queries
BAND_SIZE = 8  # queries that share a product with the table; a wider band spans more distances
PREFETCH_FRAMES = 6  # the stride between one head's rows defeats the hardware prefetcher
EXACT, POOLED, OWN_VALUE = range(3)  # the rule for lazy queries
MASKED_SCORE = -math.inf
UNBOUNDED = 2**30  # greater than any distance


class KernelArgs(NamedTuple):
    """Strides are in 4-byte elements."""

    query: Floats  # [L, H, d]
    key: Floats
    value: Floats
    stride: int
    output: Floats  # [L, H, d], contiguous
    scale: float
    is_lazy: Ints  # [H, L], unless every query is exact

    # `sides` is 0 under absolute positions and 1 under the latest. Under legacy positions it is 2,
    # for keys to the right are scored by the next query, on their own part of the table.
    sides: int
    content_bias: Floats  # [H, d]
    position_bias: Floats
    table: Floats  # [H, d, table_stride]
    table_stride: int
    zero_columns: Ints  # [sides] the table's column for a distance of 0
    pooled_table: Floats  # [H, P, d, pooled_stride] means of P columns, by the first one modulo P
    pooled_stride: int

    heads: int
    width: int  # d
    padded: int  # the stride of rows of d values, with room for whole vectors
    length: int
    start: int  # the range of queries to compute
    stop: int
    task_frames: int  # a multiple of `pool`
    chunk: int
    halo_frames: int
    lazy: int
    pool: int
    near_pools: int
    far_pools: int  # the maximum distance from a query to a key, in pools

    keys: FloatScratch  # [d, keys_stride]: the task's keys, then from `means_offset` their means
    keys_stride: int
    values: FloatScratch  # [keys_stride, padded] likewise
    means_offset: int
    key_means: FloatScratch  # [pools, padded], before they are transposed
    frames: IntScratch  # [GROUP]
    queries: FloatScratch  # [GROUP_SIZE, padded]; later, the group's outputs
    scores: FloatScratch  # [GROUP_SIZE, scores_stride]
    scores_stride: int
    by_distance: FloatScratch  # [BAND_SIZE, scores_stride]
    far_scores: FloatScratch  # [P, BAND_SIZE, far_stride] position terms on pool means
    far_stride: int


@jit
def get_context(frame: int, chunk: int, halo_frames: int, length: int) -> tuple[int, int]:
    """The first key that `frame` sees, and one past its last."""
    start = frame // chunk * chunk
    return max(start - halo_frames, 0), min(start + chunk + halo_frames, length)


@jit
def pack_keys_and_values(args: KernelArgs, head: int, first: int, stop: int) -> None:
    """Fill `keys` and `values` with frames `first` to `stop`, and with their pools' means."""
    width, stride = args.width, args.keys_stride
    for start in range(first, stop, args.pool):
        end = min(start + args.pool, stop)
        mean_index = args.means_offset + (start - first) // args.pool
        weight, value_mean = splat(1 / (end - start)), args.values + mean_index * args.padded
        key_mean = args.key_means + (mean_index - args.means_offset) * args.padded
        for column in range(0, width, LANES):
            store(key_mean + column, splat(0))
            store(value_mean + column, splat(0))
        for frame in range(start, end):
            i = frame * args.stride + head * width
            prefetch(args.key + (i + PREFETCH_FRAMES * args.stride), width)
            prefetch(args.value + (i + PREFETCH_FRAMES * args.stride), width)
            for column in range(0, width, LANES):
                key = load_first(args.key + (i + column), width - column)
                value = load_first(args.value + (i + column), width - column)
                store(args.values + ((frame - first) * args.padded + column), value)
                store(key_mean + column, multiply_add(key, weight, load(key_mean + column)))
                store(value_mean + column, multiply_add(value, weight, load(value_mean + column)))
        keys = args.key + (start * args.stride + head * width)
        transpose(keys, args.stride, end - start, width, args.keys + (start - first), stride)
    pools = (stop - first + args.pool - 1) // args.pool
    transpose(args.key_means, args.padded, pools, width, args.keys + args.means_offset, stride)


@jit
def gather_queries(args: KernelArgs, head: int, count: int, bias: Floats, shift: int) -> None:
    """Fill `queries` with those `shift` after the group's frames, biased and scaled."""
    for column in range(0, args.width, LANES):
        i, lanes = head * args.width + column, args.width - column
        bias_vector = load_first(bias + i, lanes if args.sides else 0)
        for row in range(count):
            frame = min(args.frames[row] + shift, args.length - 1)
            query = load_first(args.query + (frame * args.stride + i), lanes)
            store(
                args.queries + (row * args.padded + column),
                (query + bias_vector) * splat(args.scale),
            )


@jit
def add_position_term(
    args: KernelArgs, head: int, count: int, side: int, first: int, stop: int, scores: Floats
) -> None:
    """Add one side's term on keys `first` to `stop` to `scores`, given its position queries."""
    nearest, furthest = (
        (1, UNBOUNDED) if side else (-UNBOUNDED, UNBOUNDED if args.sides == 1 else 0)
    )
    table = args.table + (head * args.width * args.table_stride + args.zero_columns[side])
    stride = args.scores_stride
    for band in range(0, count, BAND_SIZE):
        rows = min(BAND_SIZE, count - band)
        lowest = max(first - args.frames[band + rows - 1], nearest)
        highest = min(stop - 1 - args.frames[band], furthest)
        queries, shape = args.queries + band * args.padded, (rows, args.width, highest + 1 - lowest)
        columns, products = table + lowest, args.by_distance
        multiply_floats(
            queries, args.padded, columns, args.table_stride, products, stride, shape, False
        )
        for row in range(rows):
            frame = args.frames[band + row]
            terms = products + (row * stride - frame - lowest)
            target, end = scores + ((band + row) * stride - first), min(stop, frame + furthest + 1)
            for key in range(max(first, frame + nearest), end, LANES):
                store(target + key, load(target + key) + load_first(terms + key, end - key))


@jit
def compute_far_scores(args: KernelArgs, head: int, start: int, stop: int) -> None:
    """Fill `far_scores` for the pools from frame `start` to `stop`.

    Queries with the same index in their pool have the same table phase, so they share a product.
    """
    for phase in range(min(args.pool, stop - start)):
        count = (stop - start - phase + args.pool - 1) // args.pool
        for row in range(count):
            args.frames[row] = start + row * args.pool + phase
            prefetch(
                args.query + ((args.frames[row] + 1) * args.stride + head * args.width), args.width
            )
        for side in range(args.sides):
            gather_queries(args, head, count, args.position_bias, side)
            lowest = 1 if side else -args.far_pools
            highest = args.far_pools if side == args.sides - 1 else 0
            column, table_phase = divmod(args.zero_columns[side] - phase, args.pool)
            means = (
                (head * args.pool + table_phase) * args.width * args.pooled_stride + column + lowest
            )
            scores = args.far_scores + (
                phase * BAND_SIZE * args.far_stride + args.far_pools + lowest
            )
            shape = (count, args.width, highest + 1 - lowest)
            table = args.pooled_table + means
            multiply_floats(
                args.queries,
                args.padded,
                table,
                args.pooled_stride,
                scores,
                args.far_stride,
                shape,
                False,
            )


@jit
def softmax(scores: Floats, count: int) -> float:
    """Turn `scores` into weights, and return the factor that normalises them."""
    store(scores + count, splat(MASKED_SCORE))
    max_score, sums = splat(MASKED_SCORE), splat(0)
    for i in range(0, count, LANES):
        max_score = maximum(max_score, load(scores + i))
    max_score = splat(reduce_max(max_score))
    for i in range(0, count, LANES):
        weights = exp(load(scores + i) - max_score)
        store(scores + i, weights)
        sums = sums + weights
    return 1 / reduce_sum(sums)


@jit
def attend_group(args: KernelArgs, head: int, count: int, origin: int, pool_in_band: int) -> None:
    """Write the outputs of the group's `count` frames. `origin` is the first packed frame.

    Lazy queries come with their pool's row in `far_scores`, and active ones with -1.
    """
    size, stride, query_pool = args.pool, args.scores_stride, args.frames[0] // args.pool
    first, stop = near_first, near_stop = get_context(
        args.frames[0], args.chunk, args.halo_frames, args.length
    )
    pools = 0
    if pool_in_band >= 0:
        near_first = max(first, (query_pool - args.near_pools) * size)
        near_stop = min(stop, (query_pool + args.near_pools + 1) * size)
        pools = (stop - first + size - 1) // size
    # A row of scores holds the near keys, then the means, then the keys of a last, short pool.
    near, means = near_stop - near_first, args.means_offset + (first - origin) // size
    tail_count = stop % size if pools and stop > near_stop else 0
    far, last = args.scores + near, args.scores + (near + pools)

    for row in range(count):
        prefetch(args.query + (args.frames[row] * args.stride + head * args.width), args.width)
    gather_queries(args, head, count, args.content_bias, 0)
    for i, columns, scores in (
        (near_first - origin, near, args.scores),
        (means, pools, far),
        (stop - tail_count - origin, tail_count, last),
    ):
        shape = (count, args.width, columns)
        multiply_floats(
            args.queries, args.padded, args.keys + i, args.keys_stride, scores, stride, shape, False
        )
    for side in range(args.sides):
        gather_queries(args, head, count, args.position_bias, side)
        add_position_term(args, head, count, side, near_first, near_stop, args.scores)
        if tail_count:
            add_position_term(args, head, count, side, stop - tail_count, stop, last)

    log_size, log_tail_count = splat(math.log(size)), math.log(max(tail_count, 1))
    for row in range(count):
        if pools:
            scores, phase = far + row * stride, args.frames[row] - query_pool * size
            terms = args.far_scores + (
                (phase * BAND_SIZE + pool_in_band) * args.far_stride + args.far_pools
            )
            terms, last_sum = terms + (first // size - query_pool), splat(0)
            for i in range(0, tail_count, LANES):
                last_sum = last_sum + load_first(scores + (pools + i), tail_count - i)
            for i in range(0, pools, LANES):
                term = load_first(terms + i, pools - i if args.sides else 0)
                store(scores + i, load(scores + i) + term + log_size)
            if tail_count:
                scores[pools - 1] = reduce_sum(last_sum) / tail_count + log_tail_count
            for i in range((near_first - first) // size, (near_stop - first + size - 1) // size):
                scores[i] = MASKED_SCORE
        prefetch(args.output + (args.frames[row] * args.heads + head) * args.width, args.width)
        args.by_distance[row] = softmax(args.scores + row * stride, near + pools)

    for i, depth, weights, add in (
        (near_first - origin, near, args.scores, False),
        (means, pools, far, True),
    ):
        values, shape = args.values + i * args.padded, (count, depth, args.width)
        multiply_floats(weights, stride, values, args.padded, args.queries, args.padded, shape, add)
    for row in range(count):
        write_output(
            args, head, args.frames[row], args.queries + row * args.padded, args.by_distance[row]
        )


@jit
def write_output(args: KernelArgs, head: int, frame: int, row: Floats, factor: float) -> None:
    output = args.output + (frame * args.heads + head) * args.width
    whole = args.width // LANES * LANES
    for column in range(0, whole, LANES):
        store(output + column, load(row + column) * splat(factor))
    for column in range(whole, args.width):
        output[column] = row[column] * factor


@Kernel
def attend(args: KernelArgs, task_index: int) -> None:
    head, start = task_index % args.heads, args.start + task_index // args.heads * args.task_frames
    stop, is_lazy = min(start + args.task_frames, args.stop), args.is_lazy + head * args.length
    origin = get_context(start, args.chunk, args.halo_frames, args.length)[0]
    pack_keys_and_values(
        args, head, origin, get_context(stop - 1, args.chunk, args.halo_frames, args.length)[1]
    )

    # First come the active queries of each chunk, and then the lazy ones of each pool.
    for is_lazy_pass in range(2 if args.lazy == POOLED else 1):
        size, count = args.pool if is_lazy_pass else args.chunk, 0
        for first in range(start // size * size, stop, size):
            pool_in_band = (first - start) // size % BAND_SIZE if is_lazy_pass else -1
            if pool_in_band == 0:
                compute_far_scores(args, head, first, min(first + BAND_SIZE * size, stop))
            end = min(first + size, stop)
            for frame in range(max(first, start), end):
                args.frames[count] = frame
                count += args.lazy == EXACT or is_lazy[frame] == is_lazy_pass
                if count == GROUP_SIZE or (count > 0 and frame == end - 1):
                    attend_group(args, head, count, origin, pool_in_band)
                    count = 0
    if args.lazy == OWN_VALUE:
        for frame in range(start, stop):
            if is_lazy[frame]:
                write_output(args, head, frame, args.values + (frame - origin) * args.padded, 1.0)
