"""Random attention modules and inputs, and what the reference makes of them."""

from dataclasses import dataclass

import torch
from hypothesis import strategies as st

from prob_sparse_conformer.attention import reference
from prob_sparse_conformer.attention.metadata import AttentionMetadata
from prob_sparse_conformer.attention.options import SparseOptions
from prob_sparse_conformer.attention.positions import PositionStyle
from prob_sparse_conformer.modeling.layers import SelfAttention

KINDS = ["latest", "legacy", "absolute"]


@dataclass
class Case:
    kind: str
    options: SparseOptions
    lengths: list
    heads: int
    head_width: int
    padding: int = 0
    legacy_origin: int = 5000
    seed: int = 0
    prompt_frames: int = 0

    def __post_init__(self):
        self.options = self.options.resolve(256)

    @property
    def style(self):
        return PositionStyle(self.kind, self.heads * self.head_width, 0.0, self.legacy_origin)

    def create_metadata(self, frames, row_count=None, device=None):
        lengths = torch.tensor(self.lengths[:row_count], device=device)
        return AttentionMetadata(
            lengths, frames, self.options, self.style, False, self.prompt_frames
        )

    def build(self):
        torch.manual_seed(self.seed)
        width = self.style.width
        module = SelfAttention(
            width, self.heads, 0.0, layer_index=3, relative=self.kind != "absolute"
        )
        return module.eval(), 2 * torch.randn(
            len(self.lengths), max(self.lengths) + self.padding, width
        )


sparse_options = st.builds(
    SparseOptions,
    sparse_rate=st.sampled_from([0.35, 0.01, 0.5, 0.9, 1.0]),
    sample_factor=st.sampled_from([5, 0.5, 1, 100]),
    share_layers=st.integers(1, 3),
    selection=st.sampled_from(["kl", "kl", "random"]),
    lazy=st.sampled_from(["pooled", "pooled", "value"]),
    near_frames=st.sampled_from([4, 0, 1, 16, 100]),
    pool_frames=st.sampled_from([4, 1, 3, 8]),
    max_context=st.sampled_from([16, None, 1, 7, 256]),
    dense_below=st.sampled_from([0, 0, 20]),
    precision=st.just("fp32"),
)


def cases():
    return st.builds(
        Case,
        kind=st.sampled_from(KINDS),
        options=sparse_options,
        lengths=st.lists(
            st.sampled_from([45, 1, 2, 7, 16, 19, 20, 33, 63]), min_size=1, max_size=3
        ),
        heads=st.integers(1, 3),
        head_width=st.sampled_from([4, 2, 10, 36]),
        padding=st.sampled_from([0, 1, 21]),
        legacy_origin=st.sampled_from([5000, 30]),
        seed=st.integers(0, 99),
    )


def compute_reference_scores(module, x, case):
    """Scaled content scores, whole scores and values of one utterance `x` [L, D]."""
    query, key, value = (
        project(x).unflatten(1, (module.heads, -1)).transpose(0, 1)
        for project in (module.linear_q, module.linear_k, module.linear_v)
    )
    scale = query.size(2) ** -0.5
    if case.kind == "absolute":
        content = query @ key.mT * scale
        return content, content, value
    content = (query + module.pos_bias_u[:, None]) @ key.mT * scale
    position = reference.compute_position_scores(
        query + module.pos_bias_v[:, None],
        module.linear_pos.weight,
        case.kind,
        case.options,
        case.legacy_origin,
    )
    return content, content + position * scale, value


def compute_reference_selection(module, x, case):
    content, _, _ = compute_reference_scores(module, x, case)
    return reference.select(content, case.options, module.layer_index) | (
        len(x) < case.options.dense_below
    )


def compute_reference_output(module, x, case, active=None):
    _, scores, value = compute_reference_scores(module, x, case)
    active = compute_reference_selection(module, x, case) if active is None else active
    output = reference.attend(scores, value, active, case.options, case.prompt_frames)
    return module.linear_out(output.transpose(0, 1).flatten(1))
