"""SANM, the encoder of Paraformer and SenseVoice, with FunASR's parameter names.

After Gao, Zhang, Lei and McLoughlin, "SAN-M: Memory Equipped Self-Attention for End-to-End Speech
Recognition", Interspeech 2020.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prob_sparse_conformer.attention.backend import AttentionBackend, Projections
from prob_sparse_conformer.attention.options import SparseOptions
from prob_sparse_conformer.common.checks import require_choice, require_count
from prob_sparse_conformer.engine.encoder import Encoder
from prob_sparse_conformer.modeling.config import EncoderConfig
from prob_sparse_conformer.modeling.context import ForwardContext
from prob_sparse_conformer.modeling.layers import (
    Dropout,
    FeedForward,
    FusableModule,
    FusionGroup,
    add_residual,
    apply_mask,
)

# What `dense_below: auto` selects. Attention is then exact up to 512 frames, which is 30 s.
AUTO_OPTIONS = {"dense_below": 513, "max_context": 384}
# Every other option must keep its default, which is its value in all the published models.
VARIABLE_OPTIONS = (
    *("output_size", "attention_heads", "linear_units", "num_blocks", "tp_blocks", "padding_idx"),
    *("dropout_rate", "positional_dropout_rate", "attention_dropout_rate"),
    *("kernel_size", "sanm_shfit", "positionwise_conv_kernel_size", "training_graphs"),
)


@dataclass(frozen=True)
class SanmConfig(EncoderConfig):
    """The `encoder_conf` of FunASR's `SANMEncoder`."""

    input_layer: str | None = "pe"
    pos_enc_layer_type: str = "abs_pos"
    pos_enc_class: str = "SinusoidalPositionEncoder"
    selfattention_layer_type: str = "sanm"
    normalize_before: bool = True
    concat_after: bool = False
    positionwise_conv_kernel_size: int = 1  # as in stock, a linear layer does not read it
    kernel_size: int = 11
    sanm_shfit: int = 0  # sic: frames by which the memory's window moves into the past

    def __post_init__(self) -> None:
        for option in (option for option in fields(self) if option.name not in VARIABLE_OPTIONS):
            default = [] if option.name == "interctc_layer_idx" else option.default
            require_choice(option.name, getattr(self, option.name), [default])
        self.check_numbers()
        require_count("kernel_size", self.kernel_size, minimum=1)
        require_count("sanm_shfit", self.sanm_shfit, minimum=0)


@dataclass(frozen=True)
class SenseVoiceConfig(SanmConfig):
    """The `encoder_conf` of FunASR's `SenseVoiceEncoderSmall`."""

    prompt_frames = 4  # language, event, emotion and text normalisation

    tp_blocks: int = 0  # more blocks, which follow `after_norm`
    layer_norm_eps: float = 1e-5
    stochastic_depth_rate: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("tp_blocks", self.tp_blocks, minimum=0)

    @property
    def skip_rates(self) -> list[float]:
        return [0.0] * (self.num_blocks + self.tp_blocks)


class SanmAttention(FusableModule):
    """Self-attention, plus a memory: a depthwise convolution of the values."""

    def __init__(self, config: SanmConfig, input_size: int, index: int) -> None:
        super().__init__()
        width, kernel = config.output_size, config.kernel_size
        self.heads, self.layer_index = config.attention_heads, index
        self.scale = (width // self.heads) ** -0.5
        left_padding = (kernel - 1) // 2 + config.sanm_shfit
        # `Conv1d` pads both sides alike, so the output is cropped to the stock window.
        self.halo_frames = max(left_padding, kernel // 2)
        self.crop_start = self.halo_frames - left_padding
        self.linear_out = nn.Linear(width, width)
        self.linear_q_k_v = nn.Linear(input_size, 3 * width)
        self.fsmn_block = nn.Conv1d(
            width, width, kernel, padding=self.halo_frames, groups=width, bias=False
        )
        self.dropout_rate = config.attention_dropout_rate
        self.dropout = Dropout(self.dropout_rate)

    def attend(self, qkv: Tensor, backend: AttentionBackend) -> Tensor:
        """[B, T, 3D] to [B, T, D], before `linear_out`."""
        layer: Any = self  # under absolute positions, no backend reads position parameters
        return backend.attend(Projections._make((*qkv.chunk(3, dim=2), qkv)), layer)

    def forward(self, attended: Tensor, value: Tensor, valid_mask: Tensor | None) -> Tensor:
        """The layer's output, given the result of `attend` and the values, all [B, T, D]."""
        convolved = self.fsmn_block(apply_mask(value, valid_mask).transpose(1, 2)).transpose(1, 2)
        memory = value + convolved.narrow(1, self.crop_start, value.size(1))
        return self.linear_out(attended) + self.dropout(memory)

    def get_dropout_rate(self) -> float:
        return self.dropout_rate if self.training else 0


class SanmBlock(FusableModule):
    def __init__(self, input_size: int, config: SanmConfig, index: int) -> None:
        super().__init__()
        width = config.output_size
        input_size = input_size if index == 0 else width
        self.self_attn = SanmAttention(config, input_size, index)
        self.feed_forward = FeedForward(width, config.linear_units, nn.ReLU(), config.dropout_rate)
        self.norm1 = nn.LayerNorm(input_size, eps=config.layer_norm_eps)
        self.norm2 = config.create_layer_norm()
        self.dropout = Dropout(config.dropout_rate)
        self.has_attention_residual = input_size == width
        self.halo_frames = self.self_attn.halo_frames

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        """[B, T, input_size] to [B, T, D]."""
        qkv = self.self_attn.linear_q_k_v(self.norm1(x))
        inputs = context.apply_attention(self.self_attn.attend, qkv), qkv.chunk(3, dim=2)[2], x
        return context.apply_tiled(self.run_after_attention, *inputs, halo_frames=self.halo_frames)

    def run_after_attention(
        self, attended: Tensor, value: Tensor, x: Tensor, valid_mask: Tensor | None
    ) -> Tensor:
        branch = self.dropout(self.self_attn(attended, value, valid_mask))
        # The residual keeps the input's dtype: in fp16, the published models overflow.
        x = x + branch if self.has_attention_residual else branch.to(x.dtype)
        return add_residual(x, self.dropout(self.feed_forward(self.norm2(x))))

    def get_fusion_groups(self) -> Iterator[FusionGroup]:
        yield self.norm1, self.self_attn.linear_q_k_v
        yield self.norm2, *self.feed_forward.get_branch_layers()


class ProbSparseSanmEncoder(Encoder):
    """It takes the place of FunASR's `SANMEncoder`. Its input is stacked frames [B, T, F]."""

    config_class = SanmConfig
    checks_int8 = True  # it has not been tried on the published weights

    def __init__(self, input_size: int, **encoder_conf: Any) -> None:
        create_block = partial(SanmBlock, input_size)
        super().__init__(input_size, *self.config_class.parse(encoder_conf), create_block)

    def add_blocks(self, create_block: Callable[[int], nn.Module]) -> None:
        self.encoders0 = nn.ModuleList([create_block(0)])
        self.encoders = nn.ModuleList(map(create_block, range(1, self.config.num_blocks)))

    @property
    def blocks(self) -> list[nn.Module]:
        return [*self.encoders0, *self.encoders]

    def resolve_options(self, options: SparseOptions) -> SparseOptions:
        if options.dense_below != "auto":
            return options
        if options.max_context != SparseOptions.max_context:
            return options.resolve(AUTO_OPTIONS["dense_below"])
        return replace(options, **AUTO_OPTIONS)  # type: ignore[arg-type]

    def add_positions(self, x: Tensor, context: ForwardContext) -> Tensor:
        """Positions count from 1, and all the sines precede all the cosines."""
        half = self.input_size // 2
        rates = torch.exp(torch.arange(half, device=x.device) * -(math.log(10_000) / (half - 1)))
        angles = (context.backend.get_frame_indices() + 1)[:, None] * rates
        encodings = torch.cat([angles.sin(), angles.cos()], dim=1)
        return x * math.sqrt(self.output_size()) + encodings.to(x.dtype)


class ProbSparseSenseVoiceEncoder(ProbSparseSanmEncoder):
    """It takes the place of `SenseVoiceEncoderSmall`. Its input starts with the prompt's frames."""

    config_class = SenseVoiceConfig
    config: SenseVoiceConfig

    def __init__(self, input_size: int, **encoder_conf: Any) -> None:
        super().__init__(input_size, **encoder_conf)
        self.tp_norm = self.config.create_layer_norm()

    def add_blocks(self, create_block: Callable[[int], nn.Module]) -> None:
        super().add_blocks(create_block)
        indices = range(self.config.num_blocks, self.config.num_blocks + self.config.tp_blocks)
        self.tp_encoders = nn.ModuleList(map(create_block, indices))

    @property
    def blocks(self) -> list[nn.Module]:
        return [*super().blocks, *self.tp_encoders]

    def apply_block(self, index: int, block: Any, x: Tensor, context: ForwardContext) -> Tensor:
        output = block(x, context)
        is_last = index + 1 == self.config.num_blocks
        return self.after_norm(output).to(x.dtype) if is_last else output

    @property
    def final_norm(self) -> nn.Module:
        return self.tp_norm

    def forward(self, xs_pad: Tensor, ilens: Tensor, **options: Any) -> Any:  # type: ignore[override]
        """As in stock, it returns only the output and its lengths."""
        return super().forward(xs_pad, ilens, **options)[:2]
