"""The E-Branchformer: its options, its block with the stock parameter names, and its encoder."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from prob_sparse_conformer.attention.backend import AttentionBackend
from prob_sparse_conformer.common.checks import require, require_count
from prob_sparse_conformer.engine.encoder import Encoder
from prob_sparse_conformer.modeling.config import ACTIVATIONS, SWITCH, EncoderConfig
from prob_sparse_conformer.modeling.context import ForwardContext
from prob_sparse_conformer.modeling.layers import (
    RESIDUAL,
    Dropout,
    FeedForward,
    FusableModule,
    FusionGroup,
    add_residual,
    convolve_over_time,
)

GATE_ACTIVATIONS = {"identity": nn.Identity, **ACTIVATIONS}
CHOICES = {
    "gate_activation": tuple(GATE_ACTIVATIONS),
    "ffn_activation_type": tuple(ACTIVATIONS),
    "use_linear_after_conv": SWITCH,
    "use_ffn": SWITCH,
    "macaron_ffn": SWITCH,
}


@dataclass(frozen=True)
class EBranchformerConfig(EncoderConfig):
    """The union of ESPnet's and FunASR's `encoder_conf`."""

    layer_type_key = "attention_layer_type"
    normalizes_intermediate = False

    num_blocks: int = 12
    rel_pos_type: str = "latest"
    attention_layer_type: str = "rel_selfattn"
    cgmlp_linear_units: int = 2048
    cgmlp_conv_kernel: int = 31
    use_linear_after_conv: bool = False
    gate_activation: str = "identity"
    merge_conv_kernel: int = 3
    use_ffn: bool = False
    macaron_ffn: bool = False
    ffn_activation_type: str = "swish"
    gradient_checkpoint_layers: Sequence[int] = ()

    def __post_init__(self) -> None:
        if self.interctc_layer_idx is None:  # the stock default, which a saved config may hold
            object.__setattr__(self, "interctc_layer_idx", [])
        super().__post_init__()
        self.require_choices(CHOICES)
        parities = {"cgmlp_linear_units": 0, "cgmlp_conv_kernel": 1, "merge_conv_kernel": 1}
        for name, parity in parities.items():
            size = getattr(self, name)
            require_count(name, size, minimum=1)
            require(name, size, size % 2 == parity, "odd" if parity else "even")
        layers = self.gradient_checkpoint_layers
        is_valid = hasattr(layers, "__len__") and all(type(layer) is int for layer in layers)
        require("gradient_checkpoint_layers", layers, is_valid, "a list of layer numbers")

    @property
    def recomputed_layers(self) -> Sequence[int]:
        return self.gradient_checkpoint_layers


class ProbSparseEBranchformerEncoder(Encoder):
    """An E-Branchformer encoder with prob-sparse attention, and the stock encoders' parameters.

    After Kim, Wu, Peng, Pan, Sridhar, Han and Watanabe, "E-Branchformer: Branchformer with Enhanced
    merging for speech recognition", SLT 2022.

    Args:
        input_size: the width F of the features.
        **encoder_conf: ESPnet's or FunASR's E-Branchformer options, and those of `SparseOptions`.

    Example:
        >>> encoder = ProbSparseEBranchformerEncoder(80, use_ffn=True, macaron_ffn=True).eval()
        >>> output, lengths, _ = encoder(torch.randn(2, 400, 80), torch.tensor([400, 250]))
        >>> output.shape, lengths
        (torch.Size([2, 99, 256]), tensor([99, 61]))
    """

    def __init__(self, input_size: int, **encoder_conf: Any) -> None:
        super().__init__(input_size, *EBranchformerConfig.parse(encoder_conf), EBranchformerBlock)


def create_depthwise(channels: int, kernel: int) -> nn.Conv1d:
    return nn.Conv1d(channels, channels, kernel, padding=kernel // 2, groups=channels)


class SpatialGating(FusableModule):
    """One half of the channels, convolved along time, gates the other half."""

    def __init__(self, config: EBranchformerConfig) -> None:
        super().__init__()
        channels = config.cgmlp_linear_units // 2
        self.norm = nn.LayerNorm(channels, eps=config.layer_norm_eps)
        self.conv = create_depthwise(channels, config.cgmlp_conv_kernel)
        self.linear = nn.Linear(channels, channels) if config.use_linear_after_conv else None
        self.act = GATE_ACTIVATIONS[config.gate_activation]()
        self.dropout = Dropout(config.dropout_rate)

    def espnet_initialization_fn(self) -> None:
        """Start with an open gate. Both toolkits call this when a config has `init`."""
        for layer in (self.conv, self.linear):
            if layer is not None and layer.bias is not None:
                nn.init.normal_(layer.weight, std=1e-6)
                nn.init.ones_(layer.bias)

    def forward(self, x: Tensor, valid_mask: Tensor | None) -> Tensor:
        """[B, T, 2C] to [B, T, C]."""
        value, gate = x.chunk(2, dim=2)
        gate = convolve_over_time(self.conv, self.norm(gate), valid_mask)
        if self.linear is not None:
            gate = self.linear(gate)
        return self.dropout(value * self.act(gate))


class GatedMlp(FusableModule):
    """The local branch, which the paper calls cgMLP."""

    def __init__(self, config: EBranchformerConfig) -> None:
        super().__init__()
        width, units = config.output_size, config.cgmlp_linear_units
        self.channel_proj1 = nn.ModuleList([nn.Linear(width, units), nn.GELU()])
        self.csgu = SpatialGating(config)
        self.channel_proj2 = nn.Linear(units // 2, width)

    def forward(self, x: Tensor, valid_mask: Tensor | None) -> Tensor:
        widen, activation = self.channel_proj1
        return self.channel_proj2(self.csgu(activation(widen(x)), valid_mask))


class EBranchformerBlock(FusableModule):
    def __init__(self, config: EBranchformerConfig, index: int) -> None:
        super().__init__()
        width, is_macaron = config.output_size, config.use_ffn and config.macaron_ffn

        def create_feed_forward() -> FeedForward:
            activation = ACTIVATIONS[config.ffn_activation_type]()
            return FeedForward(width, config.linear_units, activation, config.dropout_rate)

        # The stock order, so that an optimiser's saved state fits these parameters too.
        self.attn = config.create_self_attention(index)
        self.cgmlp = GatedMlp(config)
        self.feed_forward = create_feed_forward() if config.use_ffn else None
        self.feed_forward_macaron = create_feed_forward() if is_macaron else None
        if config.use_ffn:
            self.norm_ff = config.create_layer_norm()
        if is_macaron:
            self.norm_ff_macaron = config.create_layer_norm()
        self.norm_mha = config.create_layer_norm()
        self.norm_mlp = config.create_layer_norm()
        self.norm_final = config.create_layer_norm()
        self.dropout = Dropout(config.dropout_rate)
        self.depthwise_conv_fusion = create_depthwise(2 * width, config.merge_conv_kernel)
        self.merge_proj = nn.Linear(2 * width, width)
        self.ff_scale = 0.5 if is_macaron else 1.0
        self.halo_frames = config.cgmlp_conv_kernel // 2 + config.merge_conv_kernel // 2

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """[B, T, D] to [B, T, D]."""
        if self.feed_forward_macaron is not None:
            x = context.apply_tiled(self.run_before_attention, x)
        attended = context.apply_attention(self.attend, x)
        return context.apply_tiled(
            self.run_after_attention, x, attended, halo_frames=self.halo_frames
        )

    def run_before_attention(self, x: Tensor, valid_mask: Tensor | None) -> Tensor:
        assert self.feed_forward_macaron is not None
        return self.add_branch(x, self.feed_forward_macaron(self.norm_ff_macaron(x)), self.ff_scale)

    def attend(self, x: Tensor, backend: AttentionBackend) -> Tensor:
        return self.dropout(self.attn(self.norm_mha(x), backend))

    def run_after_attention(self, x: Tensor, attended: Tensor, valid_mask: Tensor | None) -> Tensor:
        local = self.dropout(self.cgmlp(self.norm_mlp(x), valid_mask))
        both = torch.cat([attended, local], dim=2)
        both = both + convolve_over_time(self.depthwise_conv_fusion, both, valid_mask)
        x = self.add_branch(x, self.merge_proj(both))
        if self.feed_forward is not None:
            x = self.add_branch(x, self.feed_forward(self.norm_ff(x)), self.ff_scale)
        return self.norm_final(x)

    def add_branch(self, x: Tensor, branch: Tensor, scale: float = 1.0) -> Tensor:
        return add_residual(x, self.dropout(branch), scale)

    def get_fusion_groups(self) -> Iterator[FusionGroup]:
        if (macaron := self.feed_forward_macaron) is not None:
            yield self.norm_ff_macaron, *macaron.get_branch_layers()
        yield self.norm_mha, self.attn
        yield self.norm_mlp, *self.cgmlp.channel_proj1
        yield self.merge_proj, RESIDUAL
        if (last := self.feed_forward) is not None:
            yield self.norm_ff, *last.get_branch_layers()
        yield RESIDUAL, self.norm_final
