"""Attention for NPUs: full score matrices, and masks in place of sorting, scattering and choosing.

It gives what `reference` defines, for a fixed number of frames. It saves no work.

An NPU's toolchain quantises each float tensor to 256 levels between its minimum and maximum. So no
float tensor here mixes magnitudes: masks are 0 or 1, a masked score is just below the other scores,
and frame indices stay integers.
"""

from functools import cached_property

from torch import Tensor

from prob_sparse_conformer.attention.backend import AttentionBackend, AttentionLayer, Projections
from prob_sparse_conformer.attention.chunks import compute_chunk_layout
from prob_sparse_conformer.attention.metadata import AttentionMetadata
from prob_sparse_conformer.attention.positions import narrow_table, relative_shift
from prob_sparse_conformer.attention.selection import QuerySelector, compute_seeded_noise

# A masked key gets at most exp(-20) of the weight of the least visible key: under 5e-6 in all, for
# the 2,048 keys of the largest graph.
MASK_MARGIN = 20.0


class NpuBackend(AttentionBackend):
    """For inference. Only `lengths` varies, so all that does not depend on it is a constant."""

    def __init__(self, metadata: AttentionMetadata) -> None:
        super().__init__(metadata)
        self.chunks, self.frames, lengths = metadata.chunks, metadata.frames, metadata.lengths
        self.frame = self.chunks.arange(self.frames)
        self.chunk = self.frame // self.chunks.size
        self.pool = self.frame // self.options.pool_frames
        self.valid = (self.frame < lengths[:, None, None, None]).float()  # [B, 1, 1, T]
        chunk_distance = (self.chunk[:, None] - self.chunk).abs()  # [T, T]
        self.in_context = chunk_distance <= self.chunks.context_radius

    def get_max_distance(self) -> int:
        return self.frames

    def attend(self, projections: Projections, layer: AttentionLayer) -> Tensor:
        heads, table = self.prepare_heads(projections, layer)
        scores = content = heads.query @ heads.key.mT  # [B, H, T, T]
        if table is not None and heads.position_query is not None:
            rows = narrow_table(table, 1 - self.frames, 2 * self.frames)
            scores = content + relative_shift(heads.position_query @ rows.mT)
        if self.metadata.is_sparse and self.metadata.selection is None:
            self.metadata.selection = self._select(content, layer.layer_index)
        active = self.metadata.selection
        if active is not None and self.options.lazy == "pooled":
            scores = self._pool_scores(scores, active)
        output = mask_scores(scores, self.valid * self.in_context).softmax(3) @ heads.value
        if active is not None and self.options.lazy == "value":
            output = blend(active, output, heads.value)
        return output.transpose(1, 2).flatten(2)

    def _pool_scores(self, scores: Tensor, active: Tensor) -> Tensor:
        """Give a lazy query's far keys their pool's mean score, which equals one pooled key."""
        pools = self.pool[:: self.options.pool_frames]
        members = (self.pool[:, None] == pools).float()  # [T, n]
        valid_members = self.valid.mT * members  # [B, 1, T, n]
        means = scores @ valid_members / valid_members.sum(2, keepdim=True).clamp(min=1)
        is_far = (self.pool[:, None] - self.pool).abs() > self.options.near_pools
        return blend((1 - active) * is_far, means @ members.T, scores)

    def _select(self, content: Tensor, layer: int) -> Tensor:
        """Return [B, H, T, 1]: 1 at active queries. A rank counts a chunk's higher measures."""
        mean_weights, quotas = self._samples_and_quotas
        if self.options.selection == "kl":
            peak = mask_scores(content, (mean_weights > 0).float()).amax(3)
            measure = (peak - (content * mean_weights).sum(3))[:, :, None]  # [B, H, 1, T]
        else:  # scaled into [0, 1), which fp16 holds too
            measure = compute_seeded_noise(self.frame, content.size(1), layer)[:, None] / 2**24
        measure = measure * self.valid + (self.valid - 1)  # valid frames have 0 or more
        is_higher = (measure > measure.mT).float()
        earlier = (self.chunk[:, None] == self.chunk).tril(-1).float()
        ranks = (is_higher * earlier.T + (1 - is_higher.mT) * earlier).sum(3, keepdim=True)
        return (ranks < quotas).float()

    @cached_property
    def _samples_and_quotas(self) -> tuple[Tensor, Tensor]:
        """Each key's weight [B, 1, T, T] in a query's sample, and the query's quota [B, 1, T, 1].

        `QuerySelector` tabulates both for every length, and `lengths` indexes the tables. A quota
        is lowered by 0.5, so that quantising a rank cannot change the comparison.
        """
        all_lengths = self.chunks.arange(self.frames + 1)
        chunks = compute_chunk_layout(all_lengths, self.frames, self.options)
        selector = QuerySelector(chunks, self.frames, self.options, training=False)
        is_short = (all_lengths < self.options.dense_below)[:, None, None, None]
        sampled, mean_weights, quotas = (
            table.index_select(0, self.metadata.lengths)
            for table in (
                selector.sampled,  # [B, N, n]
                selector.sample_weights[:, 0],  # [B, N, n, 1]
                selector.quotas.masked_fill(is_short, chunks.size + 1) - 0.5,  # [B, 1, N, 1]
            )
        )
        is_sampled = sampled[..., None] == self.frame
        by_chunk = (is_sampled * mean_weights).sum(2)[:, None]  # [B, 1, N, T]
        own_chunk = (self.chunk[:, None] == chunks.arange(chunks.count)).float()  # [T, N]
        return own_chunk @ by_chunk, own_chunk @ quotas


def mask_scores(scores: Tensor, visible: Tensor) -> Tensor:
    """`scores` [..., keys], with `MASK_MARGIN` under their row's minimum where `visible` is 0."""
    return blend(visible, scores, scores.amin(-1, keepdim=True) - MASK_MARGIN)


def blend(mask: Tensor, if_one: Tensor, if_zero: Tensor) -> Tensor:
    """`torch.where` for a float `mask`, since some NPU compilers reject `Where`."""
    return mask * if_one + (1 - mask) * if_zero
