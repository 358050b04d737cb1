"""Attention in a dynamic graph: one unpadded utterance, whose length is known only at run time.

ONNX has no views, and every operator costs a pass over memory. So the rows that a group of queries
reads are fetched by one gather, with indices that all layers share, and scored by one product.
Shapes are those of the package `attention`, without the batch.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from prob_sparse_conformer.attention.backend import AttentionBackend, AttentionLayer, Projections
from prob_sparse_conformer.attention.chunks import ChunkLayout, to_attention_bias
from prob_sparse_conformer.attention.heads import Heads
from prob_sparse_conformer.attention.metadata import AttentionMetadata
from prob_sparse_conformer.attention.options import SparseOptions
from prob_sparse_conformer.attention.positions import relative_shift
from prob_sparse_conformer.common.slicing import ceil_div


class Context(NamedTuple):
    """What each chunk's queries see in exact attention."""

    keys: Tensor  # [N, W] frames
    bias: Tensor  # [N, 1, W] masks those outside the utterance
    distances: Tensor  # [C + W] from a query to a key


class Active(NamedTuple):
    """The forms of a `Selection` that a graph reads."""

    rows: Tensor  # [H, N, A] among the rows of [H, T, d]
    columns: Tensor  # [H, N, A, W]
    sources: Tensor  # [T, H]


class Pools(NamedTuple):
    """What the lazy queries of each of the n pools read.

    That is `near` frames, then `far` means of full pools by their offset from the query's, and
    then the mean of the utterance's last pool, which need not be full.
    """

    rows: Tensor  # [n, near + far + 1] among the Q frames, followed by the n means
    bias: Tensor  # [n, 1, near + far + 1] masks, and ln(frames) for means
    valid_count: Tensor  # [n, 1] frames in each pool
    near_distances: Tensor  # [P + near]
    far_distances: Tensor  # [P, far] from each index in a pool to the first frame of another
    last_distances: Tensor  # [n, P] likewise, to the last pool


def as_size(count: Tensor, min_size: int = 1) -> Any:
    """Return the integer in `count` as one symbolic size. Sizes that are formulas trace slowly."""
    size = count.item()
    torch._check(size >= min_size)
    return size


class OnnxBackend(AttentionBackend):
    """`choose(condition, if_true, if_false, operands, shape)` emits an `If` node."""

    has_padding = False

    def __init__(self, metadata: AttentionMetadata, choose: Callable[..., Tensor]) -> None:
        super().__init__(metadata)
        self.choose, self.lengths, options = choose, metadata.lengths, metadata.options
        # `metadata.frames` is symbolic, so the default layout, which branches on it, cannot serve.
        if options.max_context is None:
            pool_count = as_size(ceil_div(self.lengths[0], options.pool_frames))
            layout = 1, pool_count * options.pool_frames, 0
        else:
            chunk_count = as_size(ceil_div(self.lengths[0], options.chunk_frames))
            layout = chunk_count, options.chunk_frames, options.context_chunks
        self.chunks = metadata.chunks = ChunkLayout(self.lengths, *layout)

    def attend(self, projections: Projections, layer: AttentionLayer) -> Tensor:
        options, (heads, table) = self.options, self.prepare_heads(projections, layer)
        is_sparse = options.sparse_rate < 1
        if is_sparse and self.metadata.selection is None:
            self.metadata.selection = self._select(heads, layer.layer_index)
        heads = Heads._make(x if x is None else x[0] for x in heads)
        table = table if table is None else table[0]

        def attend_whole(heads: Heads, table: Tensor | None, *_: object) -> Tensor:
            return attend_exactly(heads, table, options)

        # Up to `legacy_frames`, every query sees every key.
        whole_below = options.dense_below if is_sparse else options.legacy_frames
        if whole_below is None:
            return attend_whole(heads, table)[None]
        pools = self.pools if is_sparse and options.lazy == "pooled" else None
        operands = heads, table, self.context, self.metadata.selection, pools
        is_short = self.lengths[0] < whole_below
        shape = projections.query.shape[1:]
        return self.choose(is_short, attend_whole, attend_by_chunk, operands, shape)[None]

    def _select(self, heads: Heads, layer: int) -> Active:
        selection = self.metadata.selector.select(heads.query, heads.key, layer)
        frames = torch.minimum(
            selection.offsets[0] + self.chunks.get_starts()[:, None], self.lengths - 1
        )
        rows = frames + torch.arange(frames.size(0))[:, None, None] * self.lengths
        sources = selection.sources[0].index_select(0, torch.arange(self.metadata.frames))
        return Active(rows, selection.columns[0], sources)

    @cached_property
    def context(self) -> Context:
        chunks = self.chunks
        keys = chunks.get_starts()[:, None] - chunks.halo_frames + torch.arange(chunks.window)
        valid = torch.minimum(keys.clamp(min=0), self.lengths - 1)
        distances = torch.arange(chunks.size + chunks.window) + 1 - chunks.size - chunks.halo_frames
        return Context(valid, to_attention_bias(valid == keys)[:, None], distances)

    @cached_property
    def pools(self) -> Pools:
        chunks, length = self.chunks, self.lengths[0]
        size, context_radius = self.options.pool_frames, self.options.near_pools
        pool_index, last = torch.arange(chunks.frames // size)[:, None], (length - 1) // size
        max_window = (chunks.size + chunks.halo_frames) // size - 1
        offsets, phase = torch.arange(2 * max_window + 1) - max_window, torch.arange(size)
        valid_count = (length - pool_index * size).clamp(1, size).float()

        near = (pool_index - context_radius) * size + torch.arange((2 * context_radius + 1) * size)
        far = pool_index + offsets
        far = torch.cat([far.where(far < last, -1), last.expand_as(pool_index)], 1)
        far = far.where((far - pool_index).abs() > context_radius, -1)
        starts = torch.cat([near, far * size], 1)
        is_in_context = (
            starts // chunks.size - pool_index * size // chunks.size
        ).abs() <= chunks.context_radius
        is_visible = is_in_context & (starts >= 0) & (starts < length)
        far = far.clamp(min=0)
        log_frames = F.pad(valid_count[:, 0].log()[far], (near.size(1), 0))
        return Pools(
            rows=torch.cat([torch.minimum(near.clamp(min=0), length - 1), chunks.frames + far], 1),
            bias=(log_frames + to_attention_bias(is_visible))[:, None],
            valid_count=valid_count,
            near_distances=torch.arange(size + near.size(1)) + 1 - (context_radius + 1) * size,
            far_distances=offsets * size - phase[:, None],
            last_distances=(last - pool_index) * size - phase,
        )


def attend_exactly(heads: Heads, table: Tensor | None, options: SparseOptions) -> Tensor:
    """[T, D], from one matrix of scores."""
    frames, scores = heads.key.size(1), heads.query @ heads.key.mT
    if table is not None and heads.position_query is not None:
        rows = gather_distances(table, torch.arange(2 * frames) + 1 - frames)
        scores = scores + relative_shift(heads.position_query @ rows.mT)
    if options.legacy_frames and options.dense_below > options.legacy_frames:
        chunk = torch.arange(frames) // options.chunk_frames
        scores = scores + to_attention_bias(
            (chunk[:, None] - chunk).abs() <= options.context_chunks
        )
    return (scores.softmax(2) @ heads.value).transpose(0, 1).flatten(1)


def attend_by_chunk(
    heads: Heads, table: Tensor | None, context: Context, active: Active | None, pools: Pools | None
) -> Tensor:
    """[T, D]. With no `active`, all queries are. With no `pools`, a lazy query gives its value."""
    (count, window), frames = context.keys.shape, heads.key.size(1)
    size = context.distances.size(0) - window
    if active is None:
        chosen = heads.map_queries(lambda x: split_groups(x, count, size))
    else:
        chosen = heads.map_queries(lambda x: x.flatten(0, 1)[active.rows])
    scores = chosen.query @ heads.key[:, context.keys].mT + context.bias  # [H, N, A, W]
    if table is not None and chosen.position_query is not None:
        by_distance = score_by_distance(chosen.position_query, table, context.distances)
        scores = scores + (
            relative_shift(by_distance) if active is None else by_distance.gather(3, active.columns)
        )
    output = scores.softmax(3) @ heads.value[:, context.keys]
    if active is None:
        return output.flatten(1, 2)[:, torch.arange(frames)].transpose(0, 1).flatten(1)
    lazy = (
        split_groups(heads.value, count, size)
        if pools is None
        else attend_pooled(heads, table, pools)
    )
    return torch.cat([lazy.flatten(0, 2), output.flatten(0, 2)])[active.sources].flatten(1)


def attend_pooled(heads: Heads, table: Tensor | None, pools: Pools) -> Tensor:
    """The output [H, n, P, d] that each query has if it is lazy."""
    count, size = pools.last_distances.shape

    def gather_keys(x: Tensor) -> Tensor:
        x = split_groups(x, count, size)
        return torch.cat([x.flatten(1, 2), x.sum(2) / pools.valid_count], 1)[:, pools.rows]

    heads = heads.map_queries(lambda x: split_groups(x, count, size))
    scores = heads.query @ gather_keys(heads.key).mT + pools.bias  # [H, n, P, near + far + 1]
    if table is not None and (query := heads.position_query) is not None:
        sums = table.cumsum(1)

        def compute_mean_rows(distances: Tensor, frames: Any) -> Tensor:
            """Of `frames` rows of the table, from each of `distances` on."""
            ends = gather_distances(sums, distances + frames - 1)
            return (ends - gather_distances(sums - table, distances)) / frames

        near = relative_shift(score_by_distance(query, table, pools.near_distances))
        far = (query.transpose(1, 2) @ compute_mean_rows(pools.far_distances, size).mT).transpose(
            1, 2
        )
        last = query * compute_mean_rows(pools.last_distances, (heads.key.size(1) - 1) % size + 1)
        scores = scores + torch.cat([near, far, last.sum(3, keepdim=True)], 3)
    return scores.softmax(3) @ gather_keys(heads.value)


def score_by_distance(query: Tensor, table: Tensor, distances: Tensor) -> Tensor:
    """[H, groups, queries, distances] for `query` [H, groups, queries, e]."""
    return (query.flatten(1, 2) @ gather_distances(table, distances).mT).unflatten(
        1, query.shape[1:3]
    )


def split_groups(x: Tensor, count: int, size: int) -> Tensor:
    """`x` [H, T, d] as [H, count, size, d], with zeros at its end."""
    return F.pad(x, (0, 0, 0, count * size - x.size(1))).unflatten(1, (count, size))


def gather_distances(table: Tensor, distances: Tensor) -> Tensor:
    """Rows of `table` [H, 2S, e]. A distance beyond it, which a mask hides, gets the nearest."""
    return table[:, (distances + (table.size(1) // 2 - 1)).clamp(0, table.size(1) - 1)]
