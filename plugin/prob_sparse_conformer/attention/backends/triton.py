"""Attention in inference on an NVIDIA GPU. Import it only where Triton is installed."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from prob_sparse_conformer.attention.backend import AttentionBackend, AttentionLayer, Projections
from prob_sparse_conformer.attention.metadata import AttentionMetadata
from prob_sparse_conformer.attention.selection import compute_seeded_noise
from prob_sparse_conformer.kernels.triton.attention import attention_kernel
from prob_sparse_conformer.kernels.triton.layout import Layout, count_tiles, get_padded_layout
from prob_sparse_conformer.kernels.triton.operations import pad_width
from prob_sparse_conformer.kernels.triton.selection import measure_kernel, rank_kernel

MAX_BLOCK = 64  # queries in a tile, and keys in a step


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


def choose_tile(head_bytes: int, is_legacy: bool, device: torch.device) -> dict[str, int]:
    """Return a tile that fits in registers and shared memory, for rows of `head_bytes`."""
    if head_bytes <= 128:
        tile = MAX_BLOCK, 4, 2 if is_legacy else 3
    elif head_bytes <= 256:  # only Hopper's products can leave their operands in shared memory
        tile = (MAX_BLOCK, 4, 1) if is_hopper(device) else (32, 2, 2)
    else:
        tile = 32 if head_bytes <= 512 else 16, 4, 1
    return dict(zip(("BLOCK", "num_warps", "num_stages"), tile, strict=True))


class TritonBackend(AttentionBackend):
    """Attends within a padded batch, and leaves zeros at its padding."""

    prefers_packed_projections = True

    def __init__(self, metadata: AttentionMetadata, layout: Layout | None = None) -> None:
        super().__init__(metadata)
        self.layout = layout = layout or get_padded_layout(metadata.lengths, metadata.frames)
        self.placement = layout.starts, layout.lengths, len(layout.starts), len(layout.row_frames)
        self.chunk = 0 if self.options.max_context is None else self.options.chunk_frames
        self.halo_frames = self.options.context_chunks * self.chunk

    def get_max_distance(self) -> int:
        """The margin lets a tile read whole blocks of a table with no mask."""
        return (self.chunk + self.halo_frames or self.metadata.frames) + 2 * MAX_BLOCK

    def attend(self, projections: Projections, layer: AttentionLayer) -> Tensor:
        with torch.cuda.device_of(projections.query):  # Triton launches on the current device
            return self._attend(projections, layer)

    def _attend(self, projections: Projections, layer: AttentionLayer) -> Tensor:
        metadata, options, shape = self.metadata, self.options, projections.query.shape
        qkv = torch.cat(projections[:3], 2) if projections.packed is None else projections.packed
        qkv, head_dim = qkv.contiguous(), shape[2] // layer.heads
        sizes = {"HEADS": layer.heads, "HEAD_DIM": head_dim, "PADDED_DIM": pad_width(head_dim)}
        sizes |= {"CHUNK": self.chunk, "HALO": self.halo_frames}
        # Each fp32 operand is held as two TF32 parts.
        head_bytes = sizes["PADDED_DIM"] * (8 if qkv.dtype == torch.float32 else 2)
        tile = choose_tile(head_bytes, metadata.style.kind == "legacy", qkv.device)
        grid = count_tiles(self.layout, self.chunk, tile["BLOCK"]), layer.heads

        biases, table, table_sizes = None, None, (0, 0)
        if self.positions is not None:
            biases, table = layer.get_position_biases().to(qkv.dtype), self._get_table(layer, qkv)
            table_sizes = table.size(1), self.positions.origin
        if metadata.is_sparse and metadata.selection is None:
            sizes_and_block = sizes | {"BLOCK": tile["BLOCK"]}
            metadata.selection = self._select(qkv, biases, layer, grid, sizes_and_block)
        output = qkv.new_zeros(shape) if self.has_padding else qkv.new_empty(shape)
        attention_kernel[grid](
            qkv, biases, table, metadata.selection, output, layer.scale, *table_sizes,
            metadata.style.legacy_origin, *self.placement, **sizes, **tile,
            KIND=metadata.style.kind, LAZY=options.lazy if metadata.is_sparse else None,
            POOL=options.pool_frames, NEAR_POOLS=options.near_pools,
        )  # fmt: skip
        return output

    def _get_table(self, layer: AttentionLayer, qkv: Tensor) -> Tensor:
        """Return [H, rows, d]. Under bounded context it is the same for every input."""
        assert self.positions is not None
        is_capturing = qkv.is_cuda and torch.cuda.is_current_stream_capturing()
        cache = layer.table_cache if self.chunk and layer.table_cache is not None else {}
        if (table := cache.get(key := (TritonBackend, self.positions.half))) is None:
            table = self.positions.project(layer).transpose(0, 1).to(qkv.dtype).contiguous()
            if not is_capturing:  # a graph's tensors have no values until it is replayed
                cache[key] = table
        return table

    def _select(
        self, qkv: Tensor, biases: Tensor | None, layer: AttentionLayer, grid: Any, sizes: Any
    ) -> Tensor:
        """Return [H, rows], nonzero at active queries."""
        options, row_frames = self.options, self.layout.row_frames
        if options.selection == "random":
            measures = compute_seeded_noise(row_frames.long(), layer.heads, layer.layer_index)
        else:
            measures = qkv.new_empty(layer.heads, len(row_frames), dtype=torch.float32)
            factor = float(options.sample_factor)
            measure_kernel[grid](qkv, biases, measures, factor, *self.placement, **sizes)
        active_mask = torch.empty_like(measures, dtype=torch.int8)
        rank_kernel[grid](
            measures, active_mask, *options.rate_fraction, options.dense_below, *self.placement,
            self.chunk, sizes["BLOCK"],
        )  # fmt: skip
        return active_mask


class PackedTritonBackend(TritonBackend):
    """Attends within packed rows [1, rows, D]. `metadata.frames` bounds an utterance's length."""

    has_padding = False

    def get_frame_indices(self) -> Tensor:
        return self.layout.row_frames
