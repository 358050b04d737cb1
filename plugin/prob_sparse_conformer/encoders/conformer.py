"""The Conformer: its options, its block with the stock parameter names, and its encoder."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from prob_sparse_conformer.attention.backend import AttentionBackend
from prob_sparse_conformer.common.checks import require, require_count
from prob_sparse_conformer.engine.encoder import Encoder
from prob_sparse_conformer.errors import OptionError
from prob_sparse_conformer.modeling.config import ACTIVATIONS, SWITCH, EncoderConfig, is_rate
from prob_sparse_conformer.modeling.context import ForwardContext
from prob_sparse_conformer.modeling.layers import (
    RESIDUAL,
    ConvolutionalFeedForward,
    Dropout,
    FeedForward,
    FusableModule,
    FusionGroup,
    Pointwise,
    add_residual,
    apply_mask,
)

CHOICES = {
    "activation_type": tuple(ACTIVATIONS),
    "macaron_style": SWITCH,
    "use_cnn_module": SWITCH,
    "normalize_before": SWITCH,
    "concat_after": SWITCH,
}


@dataclass(frozen=True)
class ConformerConfig(EncoderConfig):
    """The union of ESPnet's and FunASR's `encoder_conf`."""

    layer_type_key = "selfattention_layer_type"
    feed_forward_types = ("linear", "conv1d", "conv1d-linear")

    selfattention_layer_type: str = "rel_selfattn"
    macaron_style: bool = False
    activation_type: str = "swish"
    use_cnn_module: bool = True
    cnn_module_kernel: int = 31
    stochastic_depth_rate: float | list[float] = 0.0
    normalize_before: bool = True
    concat_after: bool = False
    ctc_trim: bool = False
    positionwise_conv_kernel_size: int = 3

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_choices(CHOICES)
        if self.ctc_trim:
            raise OptionError(
                "ctc_trim must be false: it shortens an utterance between blocks, but all our "
                "blocks share one layout of chunks. It has no weights, and only skips final silence"
            )
        if self.positionwise_layer_type != "linear":
            name, kernel = "positionwise_conv_kernel_size", self.positionwise_conv_kernel_size
            require_count(name, kernel, minimum=1)
            require(name, kernel, kernel % 2 == 1, "odd")
        kernel, rates = self.cnn_module_kernel, self.skip_rates
        require_count("cnn_module_kernel", kernel, minimum=1)
        require("cnn_module_kernel", kernel, kernel % 2 == 1 or not self.use_cnn_module, "odd")
        require(
            "stochastic_depth_rate",
            self.stochastic_depth_rate,
            len(rates) == self.num_blocks and all(map(is_rate, rates)),
            f"a number in [0, 1), or a list of {self.num_blocks} of them",
        )

    def create_activation(self) -> nn.Module:
        return ACTIVATIONS[self.activation_type]()

    def create_feed_forward(self) -> FeedForward | ConvolutionalFeedForward:
        sizes, kind = (self.output_size, self.linear_units), self.positionwise_layer_type
        if kind == "linear":
            return FeedForward(*sizes, self.create_activation(), self.dropout_rate)
        kernel, ends_linear = self.positionwise_conv_kernel_size, kind == "conv1d-linear"
        return ConvolutionalFeedForward(*sizes, kernel, self.dropout_rate, ends_linear=ends_linear)

    @property
    def has_final_norm(self) -> bool:
        return self.final_norm and self.normalize_before

    @property
    def skip_rates(self) -> list[float]:
        rate: Any = self.stochastic_depth_rate
        return list(rate) if hasattr(rate, "__len__") else [rate] * self.num_blocks


class ProbSparseConformerEncoder(Encoder):
    """A Conformer encoder with prob-sparse attention, and the stock encoders' parameters.

    After Wang, Sun, Xie and Ma, "Efficient Conformer with Prob-Sparse Attention Mechanism for
    End-to-End Speech Recognition", Interspeech 2021.

    Args:
        input_size: the width F of the features.
        **encoder_conf: ESPnet's or FunASR's Conformer options, and those of `SparseOptions`.

    Example:
        >>> encoder = ProbSparseConformerEncoder(80, num_blocks=12, sparse_rate=0.25).eval()
        >>> output, lengths, _ = encoder(torch.randn(2, 400, 80), torch.tensor([400, 250]))
        >>> output.shape, lengths
        (torch.Size([2, 99, 256]), tensor([99, 61]))
    """

    def __init__(self, input_size: int, **encoder_conf: Any) -> None:
        super().__init__(input_size, *ConformerConfig.parse(encoder_conf), ConformerBlock)


class Convolution(FusableModule):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        width, kernel = config.output_size, config.cnn_module_kernel
        self.pointwise_conv1 = Pointwise(width, 2 * width)
        self.gate = nn.GLU()
        self.depthwise_conv = nn.Conv1d(width, width, kernel, padding=kernel // 2, groups=width)
        self.norm = nn.BatchNorm1d(width)
        self.pointwise_conv2 = Pointwise(width, width)
        self.activation = config.create_activation()

    def forward(self, x: Tensor, valid_mask: Tensor | None) -> Tensor:
        """`valid_mask` [B, T, 1] keeps padding from leaking into the last valid frames."""
        x = apply_mask(self.gate(self.pointwise_conv1(x)), valid_mask)
        x = self.norm(self.depthwise_conv(x.transpose(1, 2))).transpose(1, 2)
        return self.pointwise_conv2(self.activation(x))

    def get_fusion_groups(self) -> Iterator[FusionGroup]:
        yield self.depthwise_conv, self.norm, self.activation


class ConformerBlock(FusableModule):
    def __init__(self, config: ConformerConfig, index: int) -> None:
        super().__init__()
        width = config.output_size
        # The stock order, so that an optimiser's saved state fits these parameters too.
        self.self_attn = config.create_self_attention(index)
        self.feed_forward = config.create_feed_forward()
        self.feed_forward_macaron = config.create_feed_forward() if config.macaron_style else None
        self.conv_module = Convolution(config) if config.use_cnn_module else None
        self.norm_ff = config.create_layer_norm()
        self.norm_mha = config.create_layer_norm()
        if config.macaron_style:
            self.norm_ff_macaron = config.create_layer_norm()
        if config.use_cnn_module:
            self.norm_conv = config.create_layer_norm()
            self.norm_final = config.create_layer_norm()
        self.dropout = Dropout(config.dropout_rate)
        self.concat_linear = nn.Linear(2 * width, width) if config.concat_after else None
        self.normalize_before = config.normalize_before
        self.ff_scale = 0.5 if config.macaron_style else 1.0
        self.skip_rate = config.skip_rates[index]
        self.halo_frames = config.cnn_module_kernel // 2 if config.use_cnn_module else 0
        self.halo_frames += self.feed_forward.halo_frames

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """[B, T, D] to [B, T, D]."""
        if self.feed_forward_macaron is not None:
            x = context.apply_tiled(
                self.run_before_attention, x, halo_frames=self.feed_forward.halo_frames
            )
        x = context.apply_attention(self.attend, x, inplace=True)
        return context.apply_tiled(self.run_after_attention, x, halo_frames=self.halo_frames)

    def run_before_attention(self, x: Tensor, valid_mask: Tensor | None) -> Tensor:
        assert self.feed_forward_macaron is not None
        branch = self.feed_forward_macaron
        return self.apply_branch(x, self.norm_ff_macaron, branch, valid_mask, self.ff_scale)

    def attend(self, x: Tensor, backend: AttentionBackend) -> Tensor:
        if self.concat_linear is None:
            return self.apply_branch(x, self.norm_mha, self.self_attn, backend)
        inputs = self.norm_mha(x) if self.normalize_before else x
        both = torch.cat([inputs, self.self_attn(inputs, backend)], dim=2)
        return self.add_branch(
            x, self.concat_linear(both), self.norm_mha
        )  # stock has no dropout here

    def run_after_attention(self, x: Tensor, valid_mask: Tensor | None) -> Tensor:
        if self.conv_module is not None:
            x = self.apply_branch(x, self.norm_conv, self.conv_module, valid_mask)
        x = self.apply_branch(x, self.norm_ff, self.feed_forward, valid_mask, self.ff_scale)
        return x if self.conv_module is None else self.norm_final(x)

    def apply_branch(
        self, x: Tensor, norm: Any, branch: Any, extra: Any, scale: float = 1.0
    ) -> Tensor:
        """`x + scale * branch(x, extra)`, with `norm` before the branch or after the sum."""
        output = branch(norm(x) if self.normalize_before else x, extra)
        return self.add_branch(x, self.dropout(output), norm, scale)

    def add_branch(self, x: Tensor, output: Tensor, norm: Any, scale: float = 1.0) -> Tensor:
        if self.training:
            scale /= 1 - self.skip_rate  # makes up for the steps in which the block is skipped
        x = add_residual(x, output, scale)
        return x if self.normalize_before else norm(x)

    def get_fusion_groups(self) -> Iterator[FusionGroup]:
        first = 0 if self.normalize_before else 1  # a norm after the sum does not feed the branch
        if isinstance(macaron := self.feed_forward_macaron, FeedForward):
            yield (self.norm_ff_macaron, *macaron.get_branch_layers())[first:]
        if self.concat_linear is None:
            yield (self.norm_mha, self.self_attn, RESIDUAL)[first:]
        if (conv := self.conv_module) is not None:
            yield (self.norm_conv, conv.pointwise_conv1, conv.gate)[first:]
            yield conv.pointwise_conv2, RESIDUAL
        if isinstance(last := self.feed_forward, FeedForward):
            yield (self.norm_ff, *last.get_branch_layers())[first:]
            if self.normalize_before and conv is not None:
                yield RESIDUAL, self.norm_final
