"""The pooled lazy rule: exact keys nearby, and one mean key for each pool further off."""

from dataclasses import dataclass

import torch
from torch import Tensor

from prob_sparse_conformer.attention.chunks import (
    ChunkLayout,
    copy_windows,
    pad_frames,
    to_attention_bias,
)
from prob_sparse_conformer.attention.heads import Heads, split_heads
from prob_sparse_conformer.attention.options import SparseOptions
from prob_sparse_conformer.attention.positions import narrow_table, relative_shift, take_rows
from prob_sparse_conformer.common.dropout import apply_dropout


@dataclass(frozen=True)
class PoolLayout:
    """How the chunks fall into pools. It depends on lengths only, so all layers share it.

    There are n = Q / P pools. A pool sees `near` keys one by one, and `far` = W / P mean keys.
    An utterance's last pool has another mean position when it is not full, which `last_*` correct.
    """

    size: int  # P
    context_radius: int  # near pools on each side
    bias: Tensor  # [B, 1, n, 1, near + far] masks, and ln(frames) for mean keys
    mean_weights: Tensor  # [B, n, 1, P] each frame's weight in its pool's mean
    last_distance: Tensor  # [B, n] pools from each pool to the last
    last_weights: Tensor  # [B, 1, 1, 1, P] the weights of its frames, less those of a full pool
    last_column: Tensor  # [B, 1, n, 1, far] one where it stands among each pool's mean keys


def compute_pool_layout(chunks: ChunkLayout, options: SparseOptions) -> PoolLayout:
    size, per_chunk = options.pool_frames, chunks.size // options.pool_frames
    context_radius = min(options.near_pools, (chunks.context_radius + 1) * per_chunk - 1)
    lengths, far_pools = chunks.lengths[:, None, None], chunks.arange(chunks.window // size)
    pool_start = size * chunks.arange(chunks.count * per_chunk).view(chunks.count, per_chunk, 1)

    first, stop = chunks.get_key_bounds()
    near = (
        pool_start + chunks.arange((2 * context_radius + 1) * size) - context_radius * size
    )  # [N, C / P, near]
    near_bias = to_attention_bias((near >= first[:, None, None]) & (near < stop[..., None, None]))

    far = chunks.get_starts()[:, None] - chunks.halo_frames + size * far_pools  # [N, far]
    valid_count = ((lengths - far).clamp(0, size) * (far >= 0))[:, :, None]  # [B, N, 1, far]
    is_far = (far[:, None] - pool_start).abs() > context_radius * size
    far_bias = valid_count.clamp(min=1).float().log() + to_attention_bias(
        is_far & (valid_count > 0)
    )

    pool_start, last = pool_start.flatten(), lengths[:, 0] // size * size  # [n] and [B, 1]
    last_index = (
        last - pool_start // chunks.size * chunks.size + chunks.halo_frames
    ) // size  # [B, n]
    last_weights = compute_mean_weights(last + chunks.arange(size) < lengths[:, 0]) - 1 / size
    return PoolLayout(
        size,
        context_radius,
        bias=torch.cat([near_bias, far_bias], dim=3).flatten(1, 2)[:, None, :, None],
        mean_weights=compute_mean_weights(
            chunks.arange(chunks.frames).view(-1, 1, size) < lengths[..., None]
        ),
        last_distance=(last - pool_start) // size,
        last_weights=last_weights[:, None, None, None],
        last_column=(last_index[..., None] == far_pools).float()[:, None, :, None],
    )


def compute_mean_weights(valid_mask: Tensor) -> Tensor:
    valid = valid_mask.float()
    return valid / valid.sum(-1, keepdim=True).clamp(min=1)


def compute_pooled_table(table: Tensor, size: int) -> Tensor:
    """Mean rows [B, H, P, 2S / P, e] of `table`, by a query's index in its pool and by distance."""
    phase = torch.arange(size, device=table.device)[:, None]
    row = torch.arange(2 * size, device=table.device) + phase - (size - 1)
    band = ((row >= 0) & (row < size)).to(table.dtype) / size  # [P, 2P]
    return (band @ copy_windows(pad_frames(table, 0, size), size, 2)).transpose(2, 3).contiguous()


def split_near_and_far(x: Tensor, chunks: ChunkLayout, pools: PoolLayout) -> tuple[Tensor, Tensor]:
    """Of keys or values [B, H, T, d], the near [B, H, n, near, d] and means [B, H, N, far, d]."""
    size = pools.size
    near = pools.context_radius * pools.size
    far = chunks.halo_frames // pools.size
    heads, frames = x.size(1), chunks.frames
    x = pad_frames(x.transpose(1, 2).flatten(2), near, near + frames - x.size(2))  # [B, ., D]
    means = pools.mean_weights.to(x.dtype) @ x.narrow(1, near, frames).unflatten(1, (-1, size))
    means = pad_frames(split_heads(means[:, :, 0], heads), far, far)
    return (
        copy_windows(split_heads(x, heads), size, 2 * pools.context_radius + 1),
        copy_windows(means, chunks.size // size, 2 * chunks.context_radius + 1),
    )


def attend_pooled(
    heads: Heads, table: Tensor | None, chunks: ChunkLayout, pools: PoolLayout, dropout: float
) -> Tensor:
    """The output [B, H, Q, d] that each query has if it is lazy.

    Active queries get one too, as leaving them out would cost the regular shapes.
    """
    size = pools.size

    def split_pools(x: Tensor) -> Tensor:
        return x.flatten(2, -2).unflatten(2, (-1, size))

    near_key, far_key = split_near_and_far(heads.key, chunks, pools)
    near = split_pools(heads.query) @ near_key.mT  # [B, H, n, P, near]
    far = heads.query.unflatten(2, (-1, chunks.size)) @ far_key.mT  # [B, H, N, C, far]
    if table is not None and (query := heads.position_query) is not None:
        rows = narrow_table(table, 1 - size - pools.context_radius * size, size + near.size(4))
        near += relative_shift(split_pools(query @ rows.mT))
        on_full_pools = compute_far_position_scores(
            query, compute_pooled_table(table, size), chunks
        )
        far = split_pools(far.unflatten(3, (-1, size)) + on_full_pools)
        correction = compute_last_pool_correction(split_pools(query), table, pools)
        far = far + correction * pools.last_column.to(far.dtype)
    scores = torch.cat([near, split_pools(far)], dim=4).add_(pools.bias)
    weights = apply_dropout(scores.softmax(4), dropout).to(near_key.dtype)

    near, far = weights.split([near.size(4), far.size(-1)], dim=4)
    near_value, far_value = split_near_and_far(heads.value, chunks, pools)
    far = far.flatten(2, 3).unflatten(2, (-1, chunks.size))
    return (far @ far_value).flatten(2, 3) + (near @ near_value).flatten(2, 3)


def compute_far_position_scores(query: Tensor, pooled_table: Tensor, chunks: ChunkLayout) -> Tensor:
    """The position term [B, H, N, C / P, P, far] of `query` [B, H, Q, e] on full pools."""
    size = pooled_table.size(2)
    half = (chunks.size + chunks.halo_frames) // size
    rows = pooled_table.narrow(3, pooled_table.size(3) // 2 - half, 2 * half)
    by_phase = query.unflatten(2, (-1, size)).transpose(2, 3) @ rows.mT  # [B, H, P, n, 2 * half]
    return relative_shift(by_phase.unflatten(3, (chunks.count, -1))).permute(0, 1, 3, 4, 2, 5)


def compute_last_pool_correction(query: Tensor, table: Tensor, pools: PoolLayout) -> Tensor:
    """What `query` [B, H, n, P, e] must add [B, H, n, P, 1] to its score on the last pool."""
    size = pools.size
    pool_rows = table.unflatten(2, (-1, size)).flatten(3)  # [B or 1, H, 2S / P, P * e]
    tables, heads, count, _ = pool_rows.shape
    first = (pools.last_distance + count // 2 - 1).clamp(0, count - 2)[:, None, :, None]
    starts = torch.arange(tables * heads, device=table.device).view(tables, heads, 1, 1) * count
    rows = take_rows(pool_rows, starts + first + torch.arange(2, device=table.device))
    scores = relative_shift(
        query @ rows.flatten(3).unflatten(3, (2 * size, -1)).mT
    )  # [B, H, n, P, P]
    return (scores * pools.last_weights).sum(4, keepdim=True).to(scores.dtype)
