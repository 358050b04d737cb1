"""Gathers the active queries, attends with each kind separately, and merges the outputs.

No lazy query gets a full row of scores. That takes the least arithmetic and the most operations,
so it suits training on a CPU.
"""

from functools import cached_property, partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from prob_sparse_conformer.attention.backend import AttentionBackend, AttentionLayer, Projections
from prob_sparse_conformer.attention.chunks import (
    ChunkLayout,
    compute_chunk_layout,
    copy_windows,
    to_attention_bias,
)
from prob_sparse_conformer.attention.heads import Heads
from prob_sparse_conformer.attention.pools import PoolLayout, attend_pooled, compute_pool_layout
from prob_sparse_conformer.attention.positions import narrow_table, relative_shift, take_rows
from prob_sparse_conformer.attention.selection import Selection
from prob_sparse_conformer.common.dropout import apply_dropout

MIN_CHECKPOINTED_FRAMES = 1024  # training then recomputes scores and windows, and saves neither


class GatheredBackend(AttentionBackend):
    def attend(self, projections: Projections, layer: AttentionLayer) -> Tensor:
        chunks, frames = self.metadata.chunks, self.metadata.frames
        heads, table = self.prepare_heads(projections, layer)
        if not self.metadata.is_sparse:
            return attend_dense(heads, table, chunks, layer.get_dropout_rate())[:, :frames]
        output = self._attend_sparse(heads.map_queries(chunks.pad), table, layer)[:, :frames]
        if self.options.dense_below > 1 and len(self.short_rows):
            return self._recompute_short_rows(output, heads, table, layer.get_dropout_rate())
        return output

    @cached_property
    def short_rows(self) -> Tensor:
        """The utterances that may be under `dense_below`. Reading lengths would stall a GPU."""
        lengths = self.metadata.lengths
        if lengths.is_cpu and not torch.compiler.is_compiling():
            return (lengths < self.options.dense_below).nonzero()[:, 0]
        return self.metadata.chunks.arange(lengths.size(0))

    @cached_property
    def pools(self) -> PoolLayout:
        return compute_pool_layout(self.metadata.chunks, self.options)

    def _attend_sparse(self, heads: Heads, table: Tensor | None, layer: AttentionLayer) -> Tensor:
        """Return [B, Q, D], from queries that are padded to whole chunks."""
        metadata, chunks, dropout = self.metadata, self.metadata.chunks, layer.get_dropout_rate()
        if metadata.selection is None:
            metadata.selection = metadata.selector.select(heads.query, heads.key, layer.layer_index)
        selection = metadata.selection

        def attend_and_merge(heads: Heads) -> Tensor:
            if self.options.lazy == "pooled":
                lazy = attend_pooled(heads, table, chunks, self.pools, dropout)
            else:
                lazy = chunks.pad(heads.value)
            selected = heads.map_queries(partial(take_rows, rows=selection.rows.flatten(2)))
            active = attend_chunks(selected, table, chunks, selection, dropout)
            outputs = torch.cat([lazy.flatten(0, 2), active.flatten(0, 2)])
            return take_rows(outputs, selection.sources).flatten(2)

        is_compiling = torch.compiler.is_compiling()  # the compiler chooses what to recompute
        if metadata.training and not is_compiling and metadata.frames >= MIN_CHECKPOINTED_FRAMES:
            return checkpoint(attend_and_merge, heads, use_reentrant=False)
        return attend_and_merge(heads)

    def _recompute_short_rows(
        self, output: Tensor, heads: Heads, table: Tensor | None, dropout: float
    ) -> Tensor:
        """Give exact attention to the utterances that are shorter than `dense_below`."""
        frames, rows = self.options.dense_below - 1, self.short_rows
        chunks = compute_chunk_layout(self.metadata.lengths[rows], frames, self.options)
        heads = Heads._make(x if x is None else x[rows, :, :frames] for x in heads)
        table = table if table is None or table.size(0) == 1 else table[rows]
        exact = attend_dense(heads, table, chunks, dropout)[:, :frames]
        prefix, suffix = output.split([frames, self.metadata.frames - frames], 1)
        recomputed = exact.where((chunks.lengths <= frames)[:, None, None], prefix[rows])
        return torch.cat([prefix.index_copy(0, rows, recomputed), suffix], 1)


def attend_dense(heads: Heads, table: Tensor | None, chunks: ChunkLayout, dropout: float) -> Tensor:
    """Return [B, Q, D], with every query active."""
    output = attend_chunks(heads.map_queries(chunks.pad), table, chunks, None, dropout)
    return output.transpose(1, 2).flatten(2)


def attend_chunks(
    heads: Heads,
    table: Tensor | None,
    chunks: ChunkLayout,
    selection: Selection | None,
    dropout: float,
) -> Tensor:
    """Exact attention for the queries [B, H, N * A, d] of `heads`. With no selection, A is C."""
    span, halo = 2 * chunks.context_radius + 1, chunks.halo_frames
    key = copy_windows(chunks.pad(heads.key, halo), chunks.size, span)  # [B, H, N, W, d]
    value = copy_windows(chunks.pad(heads.value, halo), chunks.size, span)
    frame = chunks.get_starts()[:, None] - halo + chunks.arange(chunks.window)  # [N, W]
    is_visible = (frame >= 0) & (frame < chunks.lengths[:, None, None])
    bias = to_attention_bias(is_visible)[:, None, :, None].to(key.dtype)
    if table is not None and heads.position_query is not None:
        rows = narrow_table(table, 1 - chunks.size - halo, chunks.size + chunks.window)
        by_distance = (heads.position_query @ rows.mT).unflatten(2, (chunks.count, -1))
        if selection is None:
            bias = bias + relative_shift(by_distance)
        else:
            bias = bias + by_distance.gather(4, selection.columns)
    scores = heads.query.unflatten(2, (chunks.count, -1)) @ key.mT + bias  # [B, H, N, A, W]
    weights = apply_dropout(scores.softmax(4), dropout)
    return (weights.to(value.dtype) @ value).flatten(2, 3)
