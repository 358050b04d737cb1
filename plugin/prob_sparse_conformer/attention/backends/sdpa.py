"""One call of `scaled_dot_product_attention` per layer, for a GPU, where launches dominate.

Every query is scored on its context's keys and on their pools' means. A mask then leaves an active
query the keys, and a lazy one its near keys and the far means. That saves no arithmetic, but it
takes fewer operations than the stock attention. No value is read from the device.
"""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from prob_sparse_conformer.attention.backend import AttentionBackend, AttentionLayer, Projections
from prob_sparse_conformer.attention.chunks import MASKED_SCORE, ChunkLayout
from prob_sparse_conformer.attention.heads import split_heads
from prob_sparse_conformer.attention.metadata import AttentionMetadata
from prob_sparse_conformer.attention.positions import narrow_table, relative_shift
from prob_sparse_conformer.common.slicing import ceil_div, compute_tiles, map_tiles, round_up

ALIGNMENT = 8  # CUDA's attention kernel copies a bias whose row length is not a multiple of this
MAX_BIAS_BYTES = 2**29  # per tile; at the paper's size, that is an hour in bf16


@dataclass(frozen=True)
class GroupBiases:
    """The columns of a group are its W keys, followed by the mean keys of its n pools.

    A bias masks the columns that a query does not attend to, and adds ln(frames) to a mean key.
    Without pooled queries, n is 0. A global prompt's keys are further columns, after these.
    """

    exact: Tensor  # [B, N, 1, C or 1, W + n] for an active query
    lazy: Tensor | None  # [B, N, 1, C, W + n] for a pooled query
    mean_weights: Tensor | None  # [B, N, n, W] each key's weight in each pool's mean


@dataclass
class MaskSelection:
    is_active: Tensor  # [B, N, H, C, 1]
    bias: Tensor | None = None  # [B, N, H, C, W + n], cached unless the pass is tiled


class SdpaBackend(AttentionBackend):
    """Queries attend in N groups of C, and the groups of all utterances are one batch.

    A group is a chunk. In a short input it is all the frames, which avoids copying their keys.
    """

    prefers_packed_projections = supports_global_prompt = True

    def __init__(self, metadata: AttentionMetadata) -> None:
        super().__init__(metadata)
        self.groups = chunks = metadata.chunks
        if metadata.frames <= chunks.size + chunks.window:
            size = round_up(metadata.frames, math.gcd(ALIGNMENT, self.options.pool_frames))
            self.groups = ChunkLayout(metadata.lengths, 1, size, 0)
        self.biases: dict[torch.dtype, GroupBiases] = {}

    def get_max_distance(self) -> int:
        return self.groups.size + self.groups.halo_frames

    def attend(self, projections: Projections, layer: AttentionLayer) -> Tensor:
        metadata, groups, halo = self.metadata, self.groups, self.groups.halo_frames
        qkv = torch.cat(projections[:3], 2) if projections.packed is None else projections.packed
        batch, _, width = projections.query.shape
        if qkv.dtype not in self.biases:
            self.biases[qkv.dtype] = compute_group_biases(metadata, groups, qkv.dtype)
        biases = self.biases[qkv.dtype]
        must_select = metadata.is_sparse and metadata.selection is None
        # Selection needs whole chunks, and legacy positions read one query more.
        frames = metadata.chunks.frames if must_select else groups.frames
        padded = F.pad(qkv, (0, 0, halo, frames - metadata.frames + (halo or 1)))
        query, key_value = padded.split([width, 2 * width], 2)
        query = split_heads(query[:, halo:], layer.heads)

        position_query = table = None
        if (positions := self.positions) is not None:
            query_biases = layer.get_position_biases()[:, None, :, None].to(query.dtype)
            query, position_query = query + query_biases
            position_query = positions.widen_query_prefix(position_query, groups.frames)
            table = positions.compute_table(layer)
            table = narrow_table(table, 1 - groups.size - halo, groups.size + groups.window)
        if must_select:
            key = split_heads(projections.key, layer.heads)
            is_active = metadata.selector.select_mask(query[:, :, :frames], key, layer.layer_index)
            is_active = self._split_groups(is_active[:, :, : groups.frames, None])
            metadata.selection = MaskSelection(is_active)

        def attend_range(frame_range: slice) -> Tensor:
            """Return [B, frames, D] for a range of whole groups."""
            start, stop = frame_range.start, frame_range.stop
            indices = slice(start // groups.size, stop // groups.size)
            means = None if biases.mean_weights is None else biases.mean_weights[:, indices]
            bias = self._get_bias(biases, indices)
            if position_query is not None and table is not None:
                term = self._compute_position_term(position_query[:, :, start:stop], table, means)
                bias = bias.add(term, alpha=layer.scale)
                del term  # it is as large as the scores
            context = key_value[:, start : stop + 2 * halo]
            context = context.unfold(1, groups.window, groups.size).mT if halo else context[:, None]
            if means is not None:
                context = torch.cat([context, means @ context], 2)  # [B, N, W + n, 2D]
            if metadata.needs_global_prompt:
                prompt = key_value[:, None, halo : halo + metadata.prompt_frames]
                prompt = F.pad(prompt, (0, 0, 0, ALIGNMENT - prompt.size(2)))
                context = torch.cat([context, prompt.expand(-1, context.size(1), -1, -1)], 2)
            key, value = (split_heads(x, layer.heads) for x in context.flatten(0, 1).chunk(2, 2))
            queries = self._split_groups(query[:, :, start:stop]).flatten(0, 1)  # [B * N, H, C, d]
            output = F.scaled_dot_product_attention(
                queries, key, value, bias.flatten(0, 1), layer.get_dropout_rate(), scale=layer.scale
            )
            return output.transpose(1, 2).reshape(batch, stop - start, width)

        if groups.count == 1:  # a tile would make `torch.compile` specialise on the length
            output = attend_range(slice(0, groups.size))
        else:
            score_count = batch * layer.heads * groups.size * biases.exact.size(4)
            max_groups = max(MAX_BIAS_BYTES // max(score_count * qkv.element_size(), 1), 1)
            tiles = compute_tiles(groups.frames, max_groups * groups.size, unit=groups.size)
            output = map_tiles(lambda tile: attend_range(tile.input_slice), tiles)
        if metadata.selection is not None and self.options.lazy == "value":
            is_active = metadata.selection.is_active.transpose(2, 3).flatten(1, 2)  # [B, Q, H, 1]
            value = key_value[:, halo : halo + groups.frames, width:]
            output, value = (x.unflatten(2, (layer.heads, -1)) for x in (output, value))
            output = torch.where(is_active, output, value).flatten(2)
        output = output[:, : metadata.frames]
        if metadata.needs_global_prompt:
            prompt = self._attend_from_prompt(projections, layer)
            output = torch.cat([prompt, output[:, metadata.prompt_frames :]], 1)
        return output.contiguous()

    def _attend_from_prompt(self, projections: Projections, layer: AttentionLayer) -> Tensor:
        """Return [B, G, D]: the prompt's exact attention to all keys, under absolute positions."""
        query, key, value = (split_heads(x, layer.heads) for x in projections[:3])
        query = query[:, :, : self.metadata.prompt_frames]
        bias = self.metadata.padding_mask.mT[:, None].to(query.dtype) * MASKED_SCORE
        output = F.scaled_dot_product_attention(
            query, key, value, bias, layer.get_dropout_rate(), scale=layer.scale
        )
        return output.transpose(1, 2).flatten(2)

    def _split_groups(self, x: Tensor) -> Tensor:
        """[B, H, N * C, d] to [B, N, H, C, d]."""
        return x.unflatten(2, (-1, self.groups.size)).transpose(1, 2)

    def _get_bias(self, biases: GroupBiases, indices: slice) -> Tensor:
        """Return the bias of the groups `indices`. Layers that share a selection share it."""
        selection = self.metadata.selection
        if selection is None or biases.lazy is None:
            return biases.exact[:, indices]
        if selection.bias is not None and selection.bias.dtype == biases.lazy.dtype:
            return selection.bias
        is_active = selection.is_active[:, indices]
        bias = biases.exact[:, indices].where(is_active, biases.lazy[:, indices])
        if bias.size(1) == self.groups.count:
            selection.bias = bias
        return bias

    def _compute_position_term(self, query: Tensor, table: Tensor, means: Tensor | None) -> Tensor:
        """Return [B, N, H, C, W + n], unscaled. A pool's term is the mean of its keys' terms."""
        by_distance = (query @ table.mT).unflatten(2, (-1, self.groups.size))
        key_terms = relative_shift(by_distance)  # [B, H, N, C, W]
        if means is None:
            return key_terms.transpose(1, 2)
        pool_terms = key_terms @ means.mT[:, None]
        return torch.cat([key_terms.transpose(1, 2), pool_terms.transpose(1, 2)], 4)


def compute_group_biases(
    metadata: AttentionMetadata, groups: ChunkLayout, dtype: torch.dtype
) -> GroupBiases:
    """`groups` is `metadata.chunks`, or all frames as one group."""
    options, chunks = metadata.options, metadata.chunks
    window, halo, pool = groups.window, groups.halo_frames, options.pool_frames
    is_pooled = metadata.is_sparse and options.lazy == "pooled"
    offset = groups.arange(window)  # of each column's first frame within the window
    if is_pooled:
        pool_count = round_up(ceil_div(window, pool), ALIGNMENT)
        offset = torch.cat([offset, groups.arange(0, pool_count * pool, pool)])
    query = groups.arange(groups.frames).view(-1, 1, groups.size, 1)
    key = groups.arange(-halo, groups.frames - halo, groups.size).view(-1, 1, 1, 1) + offset
    remaining = metadata.lengths.view(-1, 1, 1, 1, 1) - key  # [B, N, 1, 1, W + n] frames
    is_masked = is_padding = remaining <= 0
    if halo:
        is_masked = is_padding | (key < 0) | (offset >= window)
    elif chunks.count > chunks.context_radius + 1:  # one group spans more than a context
        is_masked = is_padding | _exceeds_radius(query, key, chunks.size, chunks.context_radius)
    is_mean, valid_count = groups.arange(offset.size(0)) >= window, remaining.clamp(1, pool)
    if metadata.needs_global_prompt:  # its keys leave their own columns and their pools
        prompt_count = (metadata.prompt_frames - key).clamp(min=0)
        is_prompt = prompt_count >= valid_count.where(is_mean, 1)
        is_masked, is_padding = is_masked | is_prompt, is_padding | is_prompt
        valid_count = (valid_count - prompt_count).clamp(min=1)
    if not is_pooled:
        bias = _append_prompt_columns(is_masked.to(dtype) * MASKED_SCORE, metadata)
        return GroupBiases(bias, None, None)

    log_count = (valid_count.log() * is_mean).to(dtype)
    is_wrong_kind = _exceeds_radius(query, key, pool, options.near_pools) != is_mean
    pool_index = offset // pool
    is_member = (pool_index[window:, None] == pool_index[:window]) & ~is_padding[..., :window]
    exact, lazy = (
        _append_prompt_columns(torch.masked_fill(log_count, is_masked | x, MASKED_SCORE), metadata)
        for x in (is_mean, is_wrong_kind)
    )
    return GroupBiases(exact, lazy, (is_member / valid_count[..., window:].mT).to(dtype)[:, :, 0])


def _append_prompt_columns(bias: Tensor, metadata: AttentionMetadata) -> Tensor:
    """Add `ALIGNMENT` columns, of which the first G are visible, if there is a global prompt."""
    if not metadata.needs_global_prompt:
        return bias
    count = metadata.prompt_frames
    return F.pad(F.pad(bias, (0, count)), (0, ALIGNMENT - count), value=MASKED_SCORE)


def _exceeds_radius(query: Tensor, key: Tensor, block_size: int, radius: int) -> Tensor:
    """Whether two frames are more than `radius` blocks of `block_size` frames apart."""
    return (query // block_size - key // block_size).abs() > radius
