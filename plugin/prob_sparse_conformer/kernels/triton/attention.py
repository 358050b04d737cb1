"""Prob-sparse attention on packed rows, in one pass with an online softmax.

Scores are linear, so a lazy query's distant pool is the same as giving each of its keys the pool's
mean score. The sparse rule is then a mean over columns, and needs no pooled keys or values.
"""

import triton
import triton.language as tl

from prob_sparse_conformer.kernels.triton.layout import locate_tile
from prob_sparse_conformer.kernels.triton.operations import dot, load_columns

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def score_distances(
    positions, lowest,
    KIND: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Return each query's position score [BLOCK, BLOCK] on the distances from `lowest` up."""
    query, next_query, table, table_rows, left_row, right_row = positions
    distance = lowest + tl.arange(0, BLOCK)[:, None]  # key minus query
    dim = tl.arange(0, PADDED_DIM)[None, :]
    left = table + (left_row + distance) * HEAD_DIM + dim
    if KIND == "latest":
        scores = dot(query, tl.trans(load_columns(left, dim, HEAD_DIM, PADDED_DIM)))
    else:  # legacy's shift gives keys to the right the next query's row, and the next key nothing
        is_left = (distance <= 0) & (left_row + distance >= 0) & (dim < HEAD_DIM)
        is_right = (distance >= 2) & (right_row + distance < table_rows) & (dim < HEAD_DIM)
        right = table + (right_row + distance) * HEAD_DIM + dim
        scores = dot(query, tl.trans(tl.load(left, is_left, 0.0)))
        scores = dot(next_query, tl.trans(tl.load(right, is_right, 0.0)), scores)
    return scores


@triton.jit
def score_keys(
    query, keys, positions, lower, distance, HAS_LOWER: tl.constexpr,
    KIND: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Return the scores [BLOCK, BLOCK] on keys that start `distance` frames after the queries.

    They need position scores on 2 * BLOCK distances. The upper half is returned too, since it is
    the `lower` half of the next block of keys.
    """
    scores, upper = tl.zeros([BLOCK, BLOCK], tl.float32), lower
    if KIND != "absolute":
        if not HAS_LOWER:
            lower = score_distances(
                positions, distance + 1 - BLOCK, KIND, HEAD_DIM, PADDED_DIM, BLOCK
            )
        upper = score_distances(positions, distance + 1, KIND, HEAD_DIM, PADDED_DIM, BLOCK)
        index, lag = tl.arange(0, BLOCK)[None, :], BLOCK - 1 - tl.arange(0, BLOCK)[:, None]
        scores = tl.gather(tl.where(index < lag, upper, lower), (index + lag) % BLOCK, 1)
    key = load_columns(keys, tl.arange(0, PADDED_DIM)[None, :], HEAD_DIM, PADDED_DIM)
    return dot(query, tl.trans(key), scores), upper


@triton.jit
def average_far_pools(
    scores, pool_total, is_valid, is_lazy, frame, first_key, stop,
    POOL: tl.constexpr, NEAR_POOLS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Give a lazy query its mean score on each far pool. `pool_total` is a large pool's sum."""
    pool_index = tl.arange(0, BLOCK)[None, :] // POOL
    if BLOCK // POOL > 2:  # one product then costs less than a sum for each pool
        is_member = (tl.trans(pool_index) == pool_index).to(tl.float32)
        totals = dot(tl.where(is_valid, scores, 0.0), is_member)
        pool_start = first_key + POOL * pool_index
        is_far = tl.abs(pool_start // POOL - frame // POOL) > NEAR_POOLS
        size = tl.minimum(tl.maximum(stop - pool_start, 1), POOL)
        scores = tl.where(is_lazy & is_far, totals / size, scores)
    else:
        for pool in tl.static_range(max(BLOCK // POOL, 1)):
            if POOL <= BLOCK:
                in_pool = (pool_index == pool) & is_valid
                pool_total = tl.sum(tl.where(in_pool, scores, 0.0), 1)[:, None]
            mean = pool_total / tl.minimum(tl.maximum(stop - first_key - POOL * pool, 1), POOL)
            is_far = tl.abs(first_key // POOL + pool - frame // POOL) > NEAR_POOLS
            scores = tl.where(is_lazy & is_far & (pool_index == pool), mean, scores)
    return scores


@triton.jit(
    do_not_specialize=["table_rows", "table_origin", "legacy_origin", "slot_count", "row_count"]
)
def attention_kernel(
    qkv, biases, table, active_mask, output, scale, table_rows, table_origin, legacy_origin,
    starts, lengths, slot_count, row_count,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    CHUNK: tl.constexpr, HALO: tl.constexpr, BLOCK: tl.constexpr,
    KIND: tl.constexpr, LAZY: tl.constexpr, POOL: tl.constexpr, NEAR_POOLS: tl.constexpr,
):  # fmt: skip
    """`qkv` is [rows, 3D], `biases` [2, H, d], `table` [H, table_rows, d] and `output` [rows, D].

    LAZY is the lazy queries' rule, or None if all are active. Only valid rows are read or written.
    """
    start, length, tile_start, chunk_start, chunk_stop = locate_tile(
        starts, lengths, slot_count, CHUNK, BLOCK
    )
    if tile_start >= chunk_stop:
        return
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    GROUP: tl.constexpr = max(BLOCK // POOL, 1) * POOL if LAZY == "pooled" else BLOCK  # whole pools
    head, index = tl.program_id(1), tl.arange(0, BLOCK)
    # Frames count from the context's first key, so that offsets fit in 32 bits at any length.
    first = tl.maximum(chunk_start - HALO, 0)
    start, tile_start, chunk_stop = start + first, tile_start - first, chunk_stop - first
    stop = tl.minimum(chunk_stop + HALO, length - first)
    frame, dim = tile_start + index[:, None], tl.arange(0, PADDED_DIM)[None, :]
    qkv += start * (3 * WIDTH) + head * HEAD_DIM + dim
    own_rows = qkv + tl.minimum(frame, stop - 1) * (3 * WIDTH)
    query = load_columns(own_rows, dim, HEAD_DIM, PADDED_DIM)

    lower = tl.zeros([BLOCK, BLOCK], tl.float32)
    if KIND != "absolute":
        biases += head * HEAD_DIM + dim
        position_bias = load_columns(biases + WIDTH, dim, HEAD_DIM, PADDED_DIM)
        next_query, left_row, right_row = query, table_rows // 2 - 1, table_rows
        if KIND == "legacy":
            next_rows = qkv + tl.minimum(frame + 1, stop - 1) * (3 * WIDTH)
            next_query = load_columns(next_rows, dim, HEAD_DIM, PADDED_DIM) + position_bias
            capped = tl.minimum(length, CHUNK + HALO) if CHUNK > 0 else length
            first_row = table_origin - tl.maximum(capped, legacy_origin)
            left_row, right_row = first_row + capped - 1, first_row - 2
        table += head * table_rows * HEAD_DIM
        positions = query + position_bias, next_query, table, table_rows, left_row, right_row
        query += load_columns(biases, dim, HEAD_DIM, PADDED_DIM)
        if GROUP == BLOCK:
            lower = score_distances(
                positions, 1 - BLOCK - tile_start, KIND, HEAD_DIM, PADDED_DIM, BLOCK
            )
    else:
        positions = query, query, query, 0, 0, 0  # not read
    if LAZY is not None:
        active_mask += head.to(tl.int64) * row_count + start
        is_lazy = tl.load(active_mask + frame, frame < chunk_stop, 1) == 0

    row_max = tl.full([BLOCK], -1e30, tl.float32)
    row_sum, total = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK, PADDED_DIM], tl.float32)
    for group_start in range(0, stop, GROUP):
        group_stop = tl.minimum(group_start + GROUP, stop)
        pool_total = tl.zeros([BLOCK, 1], tl.float32)
        if GROUP > BLOCK:  # one pool spans several blocks of keys, so its mean takes a first pass
            for block_start in range(group_start, group_stop, BLOCK):
                keys = qkv + tl.minimum(block_start + index, stop - 1)[:, None] * (3 * WIDTH)
                pool_scores, _ = score_keys(
                    query, keys + WIDTH, positions, lower, block_start - tile_start,
                    False, KIND, HEAD_DIM, PADDED_DIM, BLOCK,
                )  # fmt: skip
                in_group = block_start + index[None, :] < group_stop
                pool_total += tl.sum(tl.where(in_group, pool_scores, 0.0), 1)[:, None]
        for block in tl.static_range((GROUP + BLOCK - 1) // BLOCK):
            key_start = group_start + block * BLOCK
            rows = qkv + tl.minimum(key_start + index, stop - 1)[:, None] * (3 * WIDTH)
            scores, lower = score_keys(
                query, rows + WIDTH, positions, lower, key_start - tile_start,
                GROUP == BLOCK, KIND, HEAD_DIM, PADDED_DIM, BLOCK,
            )  # fmt: skip
            is_valid = key_start + index[None, :] < group_stop
            if LAZY == "pooled":
                scores = average_far_pools(
                    scores, pool_total, is_valid, is_lazy, frame, group_start, stop,
                    POOL, NEAR_POOLS, BLOCK,
                )  # fmt: skip
            scores = tl.where(is_valid, scores * (scale * LOG2_E), -float("inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            decay, weights = tl.exp2(row_max - new_max), tl.exp2(scores - new_max[:, None])
            value = load_columns(rows + 2 * WIDTH, dim, HEAD_DIM, PADDED_DIM)
            total = dot(weights.to(value.dtype), value, total * decay[:, None])
            row_max, row_sum = new_max, row_sum * decay + tl.sum(weights, 1)
    total /= row_sum[:, None]
    if LAZY == "value":
        own_value = load_columns(own_rows + 2 * WIDTH, dim, HEAD_DIM, PADDED_DIM)
        total = tl.where(is_lazy, own_value.to(tl.float32), total)
    output += (start + frame) * WIDTH + head * HEAD_DIM + dim
    tl.store(output, total, (frame < chunk_stop) & (dim < HEAD_DIM))
