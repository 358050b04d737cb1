"""Packed rows: the utterances of a batch end to end, so that no work is spent on padding."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

GAP_ROWS = tl.constexpr(1)  # after each utterance: the zeros that its subsampling reads as padding
UTTERANCE_BLOCK = tl.constexpr(64)


class Layout(NamedTuple):
    """Where each utterance is, in int32. Slots past the batch's size have a length of 0."""

    starts: Tensor  # [U] its first row, ascending
    lengths: Tensor  # [U] its valid rows
    row_frames: Tensor  # [rows] each row's index in its utterance
    row_lengths: Tensor  # [rows] the length of each row's utterance


class PackedBatch(NamedTuple):
    features: Tensor  # [rows * stride, F], zero between utterances
    frame_mask: Tensor  # [rows * stride], true at valid feature frames
    layout: Layout


def count_rows(frame_counts: list[int], stride: int) -> int:
    return sum((count + stride - 1) // stride + GAP_ROWS.value for count in frame_counts)


def allocate_batch(features: Tensor, row_count: int, slot_count: int) -> PackedBatch:
    """Return the batch that `pack` fills, around the buffer `features`."""
    sizes = slot_count, slot_count, row_count, row_count
    layout = Layout._make(features.new_empty(size, dtype=torch.int32) for size in sizes)
    return PackedBatch(features, features.new_empty(len(features), dtype=torch.bool), layout)


def get_padded_layout(lengths: Tensor, frames: int) -> Layout:
    """The layout of a padded batch [B, frames, D], whose rows are already end to end."""
    rows = torch.arange(len(lengths) * frames, dtype=torch.int32, device=lengths.device)
    lengths = lengths.int().clamp(max=frames)
    row_lengths = lengths[:, None].expand(-1, frames).flatten()
    return Layout(rows[::frames].contiguous(), lengths, rows % frames, row_lengths)


@triton.jit(do_not_specialize=["batch_size", "padded_frames", "slot_count", "frame_count"])
def pack_kernel(
    padded, frame_counts, features, frame_mask, starts, lengths, row_frames, row_lengths,
    batch_size, padded_frames, slot_count, frame_count,
    STRIDE: tl.constexpr, MIN_FRAMES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    frame = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    row = frame // STRIDE
    utterance, start = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    total = 0
    for first in range(0, slot_count, UTTERANCE_BLOCK):
        slot = first + tl.arange(0, UTTERANCE_BLOCK)
        counts = tl.minimum(tl.load(frame_counts + slot, slot < batch_size, 0), padded_frames)
        counts = tl.maximum(counts, 0).to(tl.int32)
        spans = tl.where(slot < batch_size, tl.cdiv(counts, STRIDE) + GAP_ROWS, 0)
        slot_starts = total + tl.cumsum(spans, 0) - spans
        has_begun = (slot < batch_size)[None, :] & (slot_starts[None, :] <= row[:, None])
        utterance = tl.maximum(utterance, tl.max(tl.where(has_begun, slot[None, :], 0), 1))
        start = tl.maximum(start, tl.max(tl.where(has_begun, slot_starts[None, :], 0), 1))
        total += tl.sum(spans)
        is_stored = (slot < slot_count) & (tl.program_id(0) == 0)
        tl.store(starts + slot, slot_starts, is_stored)
        tl.store(lengths + slot, tl.maximum(counts + STRIDE - MIN_FRAMES, 0) // STRIDE, is_stored)

    count = tl.minimum(tl.load(frame_counts + utterance), padded_frames)
    is_stored, source = frame < frame_count, frame - start * STRIDE
    is_first = is_stored & (frame % STRIDE == 0)
    tl.store(row_frames + row, row - start, is_first)
    tl.store(row_lengths + row, tl.maximum(count + STRIDE - MIN_FRAMES, 0) // STRIDE, is_first)
    tl.store(frame_mask + frame, source < count, is_stored)
    padded += (utterance.to(tl.int64) * padded_frames + source)[:, None] * WIDTH
    features += frame.to(tl.int64)[:, None] * WIDTH
    for first in range(0, WIDTH, 128):
        column = first + tl.arange(0, 128)[None, :]
        values = tl.load(padded + column, (source < count)[:, None] & (column < WIDTH), 0.0)
        tl.store(features + column, values, is_stored[:, None] & (column < WIDTH))


def pack(padded: Tensor, frames: Tensor, batch: PackedBatch, stride: int, min_frames: int) -> None:
    """Fill `batch` from features `padded` [B, frames, F] of lengths `frames` [B]."""
    (batch_size, padded_frames, width), frame_count = padded.shape, batch.features.size(0)
    pack_kernel[(triton.cdiv(frame_count, 32),)](
        padded.contiguous(), frames.contiguous(), batch.features, batch.frame_mask, *batch.layout,
        batch_size, padded_frames, batch.layout.starts.size(0), frame_count,
        stride, min_frames, width, BLOCK=32,
    )  # fmt: skip


@triton.jit(do_not_specialize=["frames"])
def unpack_kernel(rows, starts, lengths, output, frames, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    tile_count = tl.cdiv(frames, BLOCK)
    utterance = (tl.program_id(0) // tile_count).to(tl.int64)
    frame = tl.program_id(0) % tile_count * BLOCK + tl.arange(0, BLOCK)[:, None]
    rows += (tl.load(starts + utterance).to(tl.int64) + frame) * WIDTH
    output += (utterance * frames + frame) * WIDTH
    is_valid = frame < tl.load(lengths + utterance)
    for first in range(0, WIDTH, 256):
        column = first + tl.arange(0, 256)[None, :]
        values = tl.load(rows + column, is_valid & (column < WIDTH), 0.0)
        tl.store(output + column, values, (frame < frames) & (column < WIDTH))


def unpack(rows: Tensor, layout: Layout, batch_size: int, frames: int) -> Tensor:
    """`rows` [1, rows, D] as a padded batch [batch_size, frames, D], with zeros as padding."""
    output = rows.new_empty(batch_size, frames, rows.size(2))
    unpack_kernel[(batch_size * triton.cdiv(frames, 8),)](
        rows.contiguous(), layout.starts, layout.lengths, output, frames, rows.size(2), BLOCK=8
    )
    return output


@triton.jit
def locate_tile(starts, lengths, slot_count, CHUNK: tl.constexpr, BLOCK: tl.constexpr):
    """Return this program's utterance (first row, length), its first query, and that one's chunk.

    A tile lies within one chunk, and a CHUNK of 0 is the whole utterance. Utterance `u` has the
    spans from `starts[u] // SPAN + u` on, so the grid depends on no length and suits a graph.
    """
    SPAN: tl.constexpr = CHUNK if CHUNK > 0 else BLOCK
    TILES: tl.constexpr = (SPAN + BLOCK - 1) // BLOCK
    span, utterance = tl.program_id(0) // TILES, -1
    for first in range(0, slot_count, UTTERANCE_BLOCK):
        slot = first + tl.arange(0, UTTERANCE_BLOCK)
        first_span = tl.load(starts + slot, slot < slot_count, 0) // SPAN + slot
        utterance += tl.sum(((slot < slot_count) & (first_span <= span)).to(tl.int32))
    start, length = tl.load(starts + utterance), tl.load(lengths + utterance)
    span_start = (span - start // SPAN - utterance) * SPAN
    tile_start = span_start + tl.program_id(0) % TILES * BLOCK
    chunk_start = span_start if CHUNK > 0 else span_start * 0
    chunk_stop = tl.minimum(span_start + CHUNK, length) if CHUNK > 0 else length
    return start.to(tl.int64), length, tile_start, chunk_start, chunk_stop


def count_tiles(layout: Layout, chunk: int, block: int) -> int:
    """The size of a grid's first axis, for `locate_tile`."""
    span = chunk or block
    return (layout.row_frames.size(0) // span + layout.starts.size(0)) * triton.cdiv(span, block)
