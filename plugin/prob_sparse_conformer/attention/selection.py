"""Choosing the active queries: the top share of each chunk, by the sampled measure."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from prob_sparse_conformer.attention.chunks import MASKED_SCORE, ChunkLayout
from prob_sparse_conformer.attention.options import SparseOptions

MAX_TRACED_WINDOW = 2**20  # frames; a graph takes samples for this where context has no bound


@dataclass
class Selection:
    """The active queries, in the forms that the layers which share them read."""

    chunks: ChunkLayout
    offsets: Tensor  # [B, H, N, A] frames within the chunk, ascending
    is_used: Tensor  # [B, H, N, A] false in the slots that are beyond a short chunk's quota

    @cached_property
    def frames(self) -> Tensor:
        """[B, H, N * A] in int32, with -1 in unused slots."""
        frames = self.offsets + self.chunks.get_starts()[:, None]
        return frames.where(self.is_used, -1).flatten(2).int().contiguous()

    @cached_property
    def rows(self) -> Tensor:
        """[B, H, N, A] the slots' queries, as rows of a [B, H, Q, d] tensor."""
        return self._all_rows[..., :1] + self.offsets

    @cached_property
    def columns(self) -> Tensor:
        """[B, H, N, A, W] the index of each key among a slot's scores by distance."""
        shifts = self.chunks.size - 1 - self.offsets
        return shifts[..., None] + self.chunks.arange(self.chunks.window)

    @cached_property
    def sources(self) -> Tensor:
        """[B, Q, H] each output's row among all lazy outputs, followed by all active ones."""
        slots = self._all_rows.numel() + self.chunks.arange(self.rows.numel()).view_as(self.rows)
        rows = self._all_rows.scatter(3, self.offsets, torch.where(self.is_used, slots, self.rows))
        return rows.flatten(2).transpose(1, 2).contiguous()

    @cached_property
    def _all_rows(self) -> Tensor:
        batch, heads = self.offsets.shape[:2]
        rows = self.chunks.arange(batch * heads * self.chunks.frames)
        return rows.view(batch, heads, -1, self.chunks.size)


class QuerySelector:
    """Chooses the active queries. What depends on lengths only is computed once."""

    def __init__(
        self, chunks: ChunkLayout, frames: int, options: SparseOptions, training: bool
    ) -> None:
        self.chunks, self.options, self.training = chunks, options, training
        self.frame, lengths = chunks.arange(chunks.frames), chunks.lengths
        self.padding_mask = self.frame >= lengths[:, None, None]  # [B, 1, Q]
        valid_count = (lengths[:, None] - chunks.get_starts()).clamp(0, chunks.size)
        self.quotas = options.get_quota(valid_count)[:, None, :, None]  # [B, 1, N, 1]

        first, stop = chunks.get_key_bounds()
        key_count, factor = (
            (stop - first).clamp(min=1)[..., None],
            options.sample_factor,
        )  # [B, N, 1]
        count = torch.minimum(
            (factor * key_count.float().log()).ceil().long().clamp(min=1), key_count
        )
        if options.max_context is not None:
            max_window = (2 * options.context_chunks + 1) * options.chunk_frames
        else:
            is_traced = torch.compiler.is_compiling() or not isinstance(chunks.window, int)
            max_window = MAX_TRACED_WINDOW if is_traced else chunks.window
        sample = chunks.arange(min(math.ceil(factor * math.log(max_window)) + 1, max_window))
        # Surplus samples repeat the last one, which leaves the max as it is.
        sampled = first[:, None] + (2 * torch.minimum(sample, count - 1) + 1) * key_count // (
            2 * count
        )
        self.sampled = sampled.clamp(max=frames - 1)  # [B, N, n] frames
        self.sample_weights = ((sample < count) / count)[:, None, :, :, None]  # [B, 1, N, n, 1]
        self._operands: dict[torch.dtype, list[Tensor]] = {}  # those of the measure's products

    def select(self, query: Tensor, key: Tensor, layer: int) -> Selection:
        """Choose among `query` [B, H, T or Q, d], given `key` [B, H, T, d]."""
        measure = self._compute_measure(self.chunks.pad(query.detach()), key, layer)
        offsets, ranks = find_top_indices(measure, self.options.get_quota(self.chunks.size)).sort(
            dim=3
        )
        return Selection(self.chunks, offsets, ranks < self.quotas)

    def select_mask(self, query: Tensor, key: Tensor, layer: int) -> Tensor:
        """The choice among `query` [B, H, Q, d] as a mask [B, H, Q]: all, under `dense_below`."""
        order = find_top_indices(
            self._compute_measure(query.detach(), key, layer), self.chunks.size
        )
        is_taken = self._is_rank_taken.expand_as(order)
        return is_taken.scatter(3, order, is_taken).flatten(2)

    @cached_property
    def _is_rank_taken(self) -> Tensor:
        """[B, 1, N, C]"""
        is_short = self.chunks.lengths[:, None, None, None] < self.options.dense_below
        return is_short | (self.frame[: self.chunks.size] < self.quotas)

    def _compute_measure(self, query: Tensor, key: Tensor, layer: int) -> Tensor:
        """What ranks the queries of each chunk: [B, H, N, C]. Padding ranks last."""
        chunks, (batch, heads) = self.chunks, query.shape[:2]
        if self.options.selection == "kl":
            return self._compute_max_minus_mean(query, key.detach())
        if self.training:
            noise = torch.rand(batch, heads, chunks.frames, device=query.device)
        else:
            noise = compute_seeded_noise(self.frame, heads, layer).expand(batch, -1, -1)
        return noise.masked_fill(self.padding_mask, -1).unflatten(2, (-1, chunks.size))

    def _compute_max_minus_mean(self, query: Tensor, key: Tensor) -> Tensor:
        """Of each query's scores on keys spread over its context.

        Scores are linear, so the mean is taken off the few keys and not off the many scores.
        """
        (batch, heads, _, width), samples = key.shape, self.sampled.size(2)
        if key.dtype not in self._operands:
            centring = torch.eye(samples, device=key.device) - self.sample_weights.mT
            padding = (self.padding_mask * MASKED_SCORE).unflatten(2, (-1, 1, self.chunks.size))
            self._operands[key.dtype] = [
                x.expand(-1, heads, -1, -1, -1).to(key.dtype).flatten(0, 2)
                for x in (centring, padding)
            ]
        centring, padding = self._operands[key.dtype]
        sampled = self.sampled.flatten(1)[:, None, :, None].expand(-1, heads, -1, width)
        keys = centring @ key.gather(2, sampled).reshape(-1, samples, width)  # [B * H * N, n, d]
        scores = torch.baddbmm(padding, keys, query.reshape(-1, self.chunks.size, width).mT)
        return scores.amax(1).view(batch, heads, -1, self.chunks.size)


def find_top_indices(measure: Tensor, count: int) -> Tensor:
    """The indices of the `count` highest along the last axis; a tie goes to the earlier."""
    return measure.argsort(dim=-1, descending=True, stable=True)[..., :count]


def compute_seeded_noise(frame: Tensor, heads: int, layer: int) -> Tensor:
    """Noise [H, frames] that depends on frame, head and layer only, on any device."""
    prime = 16_777_213  # below 2**24, so that float32 holds every value
    state = frame * 7_919 + torch.arange(heads, device=frame.device)[:, None] * 1_299_709
    state = (state + (layer + 1) * 15_485_863) % prime
    for _ in range(3):
        state = (state * state + 104_729) % prime
    return state.float()
