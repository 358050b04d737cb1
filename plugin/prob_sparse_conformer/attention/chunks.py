"""The division of a padded batch into chunks, which gives the backends regular shapes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from prob_sparse_conformer.attention.options import SparseOptions
from prob_sparse_conformer.common.slicing import ceil_div, round_up

MASKED_SCORE = -3e4  # finite, in fp16 too, so that a row that is all padding gives no NaN


@dataclass(frozen=True)
class ChunkLayout:
    lengths: Tensor  # [B]
    count: int  # N
    size: int  # C
    context_radius: int  # chunks that a query attends to on each side of its own

    @property
    def frames(self) -> int:
        return self.count * self.size

    @property
    def halo_frames(self) -> int:
        return self.context_radius * self.size

    @property
    def window(self) -> int:
        return self.size + 2 * self.halo_frames

    def arange(self, *bounds: int) -> Tensor:
        return torch.arange(*bounds, device=self.lengths.device)

    def get_starts(self) -> Tensor:
        """[N]"""
        return self.arange(self.count) * self.size

    def get_key_bounds(self) -> tuple[Tensor, Tensor]:
        """The first key [N] that each chunk sees, and one past its last [B, N]."""
        starts = self.get_starts()
        stops = torch.minimum(starts + (self.size + self.halo_frames), self.lengths[:, None])
        return (starts - self.halo_frames).clamp(min=0), stops

    def pad(self, x: Tensor, halo_frames: int = 0) -> Tensor:
        """`x` [B, H, T, d] with zeros around it, as [B, H, Q + 2 * margin, d]."""
        return pad_frames(x, halo_frames, self.frames + halo_frames - x.size(2))


def compute_chunk_layout(lengths: Tensor, frames: int, options: SparseOptions) -> ChunkLayout:
    """Branches replace `min`, which would give `torch.compile` complex symbolic sizes."""
    if options.max_context is None or frames <= options.chunk_frames:
        return ChunkLayout(lengths, 1, round_up(frames, options.pool_frames), 0)
    count, context_radius = ceil_div(frames, options.chunk_frames), options.context_chunks
    return ChunkLayout(
        lengths,
        count,
        options.chunk_frames,
        context_radius if count > context_radius else count - 1,
    )


def pad_frames(x: Tensor, before: int, after: int) -> Tensor:
    """Zeros around `x` [..., frames, width]. `F.pad` would first fill all of the result."""
    zeros = x.new_zeros(*x.shape[:-2], before + after, x.size(-1))
    return torch.cat([zeros[..., :before, :], x, zeros[..., before:, :]], dim=-2)


def copy_windows(x: Tensor, stride: int, span: int) -> Tensor:
    """Windows [B, H, n, span * stride, d] of `x` [B, H, (n + span - 1) * stride, d].

    They are copied, because a view from `unfold` is slow to differentiate.
    """
    blocks = x.unflatten(2, (-1, stride))
    count = blocks.size(2) - span + 1
    return torch.cat([blocks[:, :, first : first + count] for first in range(span)], dim=3)


def to_attention_bias(visible: Tensor) -> Tensor:
    """What to add to scores so that only the `visible` ones count."""
    return (visible.float() - 1) * -MASKED_SCORE
