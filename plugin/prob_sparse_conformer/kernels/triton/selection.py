"""Choosing the active queries of packed rows: a measure for each, and then its rank."""

import triton
import triton.language as tl

from prob_sparse_conformer.kernels.triton.layout import locate_tile
from prob_sparse_conformer.kernels.triton.operations import dot, load_columns


@triton.jit(do_not_specialize=["slot_count", "row_count"])
def measure_kernel(
    qkv, content_bias, measures, sample_factor, starts, lengths, slot_count, row_count,
    HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    CHUNK: tl.constexpr, HALO: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Write `measures` [H, rows]: each query's max minus mean score over the sampled keys."""
    start, length, tile_start, chunk_start, chunk_stop = locate_tile(
        starts, lengths, slot_count, CHUNK, BLOCK
    )
    if tile_start >= chunk_stop:
        return
    WIDTH: tl.constexpr = HEADS * HEAD_DIM
    frame, head = tile_start + tl.arange(0, BLOCK), tl.program_id(1)
    dim = tl.arange(0, PADDED_DIM)[None, :]
    qkv += start * (3 * WIDTH) + head * HEAD_DIM + dim
    rows = qkv + tl.minimum(frame, length - 1).to(tl.int64)[:, None] * (3 * WIDTH)
    query = load_columns(rows, dim, HEAD_DIM, PADDED_DIM)
    if content_bias is not None:
        query += load_columns(content_bias + head * HEAD_DIM + dim, dim, HEAD_DIM, PADDED_DIM)

    first = tl.maximum(chunk_start - HALO, 0)
    key_count = tl.minimum(chunk_stop + HALO, length) - first
    count = tl.ceil(sample_factor * tl.log(key_count.to(tl.float32)))
    count = tl.maximum(tl.minimum(count, key_count.to(tl.float32)).to(tl.int32), 1)
    best, total = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.float32)
    for first_sample in range(0, count, 32):
        sample = first_sample + tl.arange(0, 32)  # a surplus sample repeats the last one
        index = tl.minimum(sample, count - 1).to(tl.int64)
        keys = qkv + (first + (2 * index + 1) * key_count // (2 * count))[:, None] * (3 * WIDTH)
        scores = dot(query, tl.trans(load_columns(keys + WIDTH, dim, HEAD_DIM, PADDED_DIM)))
        best = tl.maximum(best, tl.max(scores, 1))
        total += tl.sum(tl.where(sample[None, :] < count, scores, 0.0), 1)
    measures += head.to(tl.int64) * row_count + start
    tl.store(measures + frame, best - total / count, frame < chunk_stop)


@triton.jit(
    do_not_specialize=["numerator", "denominator", "dense_below", "slot_count", "row_count"]
)
def rank_kernel(
    measures, active_mask, numerator, denominator, dense_below,
    starts, lengths, slot_count, row_count, CHUNK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Mark the top share of each chunk in `active_mask` [H, rows]. A tie goes to the earlier."""
    start, length, tile_start, chunk_start, chunk_stop = locate_tile(
        starts, lengths, slot_count, CHUNK, BLOCK
    )
    if tile_start >= chunk_stop:
        return
    offset = tl.program_id(1).to(tl.int64) * row_count + start
    frame, rank = tile_start + tl.arange(0, BLOCK), tl.zeros([BLOCK], tl.int32)
    own = tl.load(measures + offset + frame, frame < chunk_stop, 0.0)[:, None]
    for first in range(chunk_start, chunk_stop, BLOCK):
        other_frame = first + tl.arange(0, BLOCK)[None, :]
        other = tl.load(measures + offset + other_frame, other_frame < chunk_stop, -float("inf"))
        is_ahead = (other > own) | ((other == own) & (other_frame < frame[:, None]))
        rank += tl.sum(is_ahead.to(tl.int32), 1)
    quota = tl.cdiv((chunk_stop - chunk_start).to(tl.int64) * numerator, denominator)
    is_active = (rank < quota) | (length < dense_below)
    tl.store(active_mask + offset + frame, is_active, frame < chunk_stop)
