"""CPU inference on one unpadded utterance in fp32, through the Numba kernels."""

import math
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from prob_sparse_conformer.attention.backend import AttentionBackend, AttentionLayer, Projections
from prob_sparse_conformer.attention.metadata import AttentionMetadata
from prob_sparse_conformer.attention.positions import PositionStyle
from prob_sparse_conformer.attention.selection import compute_seeded_noise
from prob_sparse_conformer.common.memory import allocate_floats
from prob_sparse_conformer.common.slicing import Tile, ceil_div, round_up
from prob_sparse_conformer.kernels.cpu import attention as kernel
from prob_sparse_conformer.kernels.cpu import selection
from prob_sparse_conformer.kernels.cpu.vectors import CACHE_LINE, LANES

TASK_FRAMES = 1024  # queries in one task of the kernel
TABLE_MULTIPLE = 512  # with unbounded context, utterances of similar length share a table
MAX_CACHED_DISTANCE = 1024
NO_POSITIONS = 0, None, None, None, 0, None, None, 0
LAYOUT_START = kernel.KernelArgs._fields.index("heads")  # later fields are the same in all layers


class TableKey(NamedTuple):
    """What a table depends on besides its layer: `2 * half` positions, from `origin - 1` down.

    Legacy positions fill only the second half. Their table is then the same for every length,
    which determines only the column of distance 0.
    """

    style: PositionStyle
    half: int
    origin: int
    pool_frames: int


class PositionTable:
    """A layer's position table as the kernel reads it: [H, d, stride], a column per distance."""

    def __init__(self, layer: AttentionLayer, key: TableKey, encodings: Tensor) -> None:
        self.width, self.pool_frames = 2 * key.half, key.pool_frames
        self.stride = pad_stride(self.width + LANES)
        self.pooled_stride = self.width // key.pool_frames
        self.biases = [flatten_bias(x, key.style) for x in (layer.pos_bias_u, layer.pos_bias_v)]
        projected = layer.linear_pos(encodings).float()
        padded = F.pad(projected, (0, 0, self.width - len(projected), self.stride - self.width))
        head_width = key.style.width // layer.heads
        self.columns = padded.T.contiguous().view(layer.heads, head_width, self.stride)

    @cached_property
    def pooled(self) -> Tensor:
        """[H, P, d, 2S / P] means of P columns, padded since a vector is read past the end."""
        pool = self.pool_frames
        sums = F.pad(F.pad(self.columns[..., : self.width], (0, pool)).double().cumsum(2), (1, 0))
        means = (sums[..., pool:-1] - sums[..., : self.width]).float() / pool
        return F.pad(means.unflatten(2, (-1, pool)).permute(0, 3, 1, 2).flatten(), (0, LANES))


class CpuBackend(AttentionBackend):
    """With a `tile` of whole chunks, it takes that tile's frames and computes only its outputs."""

    has_padding = False

    def __init__(self, metadata: AttentionMetadata, tile: Tile | None = None) -> None:
        super().__init__(metadata)
        whole = slice(0, metadata.frames)
        inputs, self.output_slice = tile or Tile(whole, whole)
        self.offset, self.frames = inputs.start, inputs.stop - inputs.start
        self.is_pooled = metadata.is_sparse and self.options.lazy == "pooled"
        self.layouts: dict[int, kernel.KernelArgs] = {}  # by head count

    def attend(self, projections: Projections, layer: AttentionLayer) -> Tensor:
        query, key, value = inputs = projections[:3]
        shape, heads = (1, self.frames, self.metadata.style.width), layer.heads
        if any(x.shape != shape or x.dtype != torch.float32 or not x.is_cpu for x in inputs):
            raise ValueError(f"queries, keys and values must be CPU float32 of shape {list(shape)}")
        if query.stride(2) != 1 or not query.stride() == key.stride() == value.stride():
            query, key, value = (x.contiguous() for x in inputs)
        output = allocate_floats(*shape)
        start = self.output_slice.start
        stop = self.output_slice.stop
        if stop - start < self.frames:
            output[:, :start] = output[:, stop:] = 0

        # The selection is a mask for each tile, by the tile's first output frame.
        masks = self.metadata.selection = self.metadata.selection or {}
        if self.metadata.is_sparse and self.offset + start not in masks:
            masks[self.offset + start] = self._select(query, key, layer)
        if heads not in self.layouts:
            self.layouts[heads] = self._compute_layout(heads)
        is_lazy, layout = masks.get(self.offset + start), self.layouts[heads][LAYOUT_START:]
        operands = query, key, value, query.stride(1), output, layer.scale, is_lazy
        args = kernel.KernelArgs._make((*operands, *self._get_position_args(layer), *layout))
        kernel.attend(args, heads * ceil_div(stop - start, args.task_frames))
        return output

    def _compute_layout(self, heads: int) -> kernel.KernelArgs:
        """Return arguments in which only the fields from `LAYOUT_START` on are set."""
        chunks, pool = self.metadata.chunks, self.options.pool_frames
        start, stop = self.output_slice.start, self.output_slice.stop
        width, threads = self.metadata.style.width // heads, torch.get_num_threads()
        lazy = kernel.POOLED if self.is_pooled else kernel.OWN_VALUE
        # Every thread gets the same number of tasks.
        tasks = round_up(ceil_div(stop - start, TASK_FRAMES), threads // math.gcd(threads, heads))
        task_frames, padded = round_up(ceil_div(stop - start, tasks), pool), pad_stride(width)
        # Products are rounded up to whole tiles, which the extra LANES leave room for.
        key_count = min(task_frames + chunks.size + chunks.window, self.frames)
        means_offset = round_up(key_count, LANES)
        keys_stride = pad_stride(means_offset + ceil_div(key_count, pool) + LANES)
        window = min(chunks.window, self.frames)
        scores_stride = pad_stride(window + max(chunks.size, window // pool + pool) + 2 * LANES)
        far_pools = self.get_max_distance() // pool - 1
        far_stride = pad_stride(2 * far_pools + LANES)
        return kernel.KernelArgs(
            **dict.fromkeys(kernel.KernelArgs._fields[:LAYOUT_START], 0),
            heads=heads,
            width=width,
            padded=padded,
            length=self.frames,
            start=start,
            stop=stop,
            task_frames=task_frames,
            chunk=chunks.size,
            halo_frames=chunks.halo_frames,
            lazy=lazy if self.metadata.is_sparse else kernel.EXACT,
            pool=pool,
            near_pools=self.options.near_pools,
            far_pools=far_pools,
            keys=round_up(width, CACHE_LINE) * keys_stride,
            keys_stride=keys_stride,
            values=keys_stride * padded,
            means_offset=means_offset,
            key_means=ceil_div(key_count, pool) * padded,
            frames=kernel.GROUP_SIZE,
            queries=kernel.GROUP_SIZE * padded,
            scores=kernel.GROUP_SIZE * scores_stride,
            scores_stride=scores_stride,
            by_distance=kernel.BAND_SIZE * scores_stride,
            far_scores=pool * kernel.BAND_SIZE * far_stride if self.is_pooled else 0,
            far_stride=far_stride,
        )

    def _select(self, query: Tensor, key: Tensor, layer: AttentionLayer) -> Tensor:
        """Return int32 [H, L]: 1 at the lazy queries, and 0 at the active ones."""
        options, chunks, style = self.options, self.metadata.chunks, self.metadata.style
        heads, frames, width = layer.heads, self.frames, style.width // layer.heads
        is_random, is_relative = options.selection == "random", style.kind != "absolute"
        padded, factor = round_up(width, LANES), options.sample_factor
        sample_count = min(math.ceil(factor * math.log(chunks.window)), frames)
        samples_stride, measure = pad_stride(sample_count + LANES), query.new_empty(heads, frames)
        if is_random:
            frame_index = self.offset + chunks.arange(frames)
            measure = compute_seeded_noise(frame_index, heads, layer.layer_index)
        is_lazy = torch.empty_like(measure, dtype=torch.int32)
        bias = layer.pos_bias_u if is_relative else query.new_zeros(style.width)
        args = selection.KernelArgs(
            query=query,
            key=key,
            stride=query.stride(1),
            bias=flatten_bias(bias, style),
            heads=heads,
            width=width,
            padded=padded,
            length=frames,
            chunk=chunks.size,
            halo_frames=chunks.halo_frames,
            sample_factor=0 if is_random else factor,
            measure=measure,
            quota=options.get_quota(chunks.size),
            last_quota=options.get_quota((frames - 1) % chunks.size + 1),
            is_lazy=is_lazy,
            samples=samples_stride * padded,
            keys=padded * samples_stride,
            samples_stride=samples_stride,
            queries=kernel.GROUP_SIZE * padded,
            scores=kernel.GROUP_SIZE * samples_stride,
        )
        selection.select(args, heads * ceil_div(frames, chunks.size))
        return is_lazy

    def _get_position_args(self, layer: AttentionLayer) -> tuple[Any, ...]:
        """Return the kernel's arguments from `sides` to `pooled_stride`."""
        if self.metadata.style.kind == "absolute":
            return NO_POSITIONS
        key, zero_columns = self._table_layout
        if (table := (layer.table_cache or {}).get(key)) is None:
            table = PositionTable(layer, key, self._encodings)
            if layer.table_cache is not None and key.half <= MAX_CACHED_DISTANCE:
                layer.table_cache = {key: table}
        columns = table.columns, table.stride, zero_columns
        pooled = table.pooled if self.is_pooled else None
        return (
            1 + (key.style.kind == "legacy"),
            *table.biases,
            *columns,
            pooled,
            table.pooled_stride,
        )

    @cached_property
    def _encodings(self) -> Tensor:
        """The input [rows, D] of every layer's `linear_pos`."""
        key, _ = self._table_layout
        count = key.half if key.style.kind == "legacy" else 2 * key.half
        return key.style.encode(key.origin - 1 - torch.arange(count, device="cpu"))

    @cached_property
    def _table_layout(self) -> tuple[TableKey, Tensor]:
        """The table that this pass needs, and its columns [sides] of distance 0."""
        style, pool = self.metadata.style, self.options.pool_frames
        max_length = self.options.legacy_frames
        half = round_up(round_up(self.get_max_distance(), TABLE_MULTIPLE), pool)
        half = min(half, max_length or half)
        origin, zero_columns = half, [half - 1]
        if style.kind == "legacy":
            length = min(self.metadata.frames, max_length or self.metadata.frames)
            origin, zero_columns = max(style.legacy_origin, length), [half + length - 1, half - 2]
        key = TableKey(style, half, origin, pool)
        return key, torch.tensor(zero_columns, dtype=torch.int32, device="cpu")


def pad_stride(columns: int) -> int:
    """Round up to an odd number of cache lines, so that rows map to different cache sets."""
    return round_up(columns, 2 * CACHE_LINE) + CACHE_LINE


def flatten_bias(bias: Tensor, style: PositionStyle) -> Tensor:
    """Return `bias` [H, d] as the D contiguous floats that a kernel reads."""
    return bias.to("cpu", torch.float32).contiguous().view(style.width)
