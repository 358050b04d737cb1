"""What an encoder computes: an input layer, then its blocks, with any attention backend."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prob_sparse_conformer.attention.backend import BackendFactory
from prob_sparse_conformer.attention.break_even import estimate_dense_below
from prob_sparse_conformer.attention.metadata import AttentionMetadata
from prob_sparse_conformer.attention.options import SparseOptions
from prob_sparse_conformer.attention.positions import compute_sinusoids
from prob_sparse_conformer.modeling.config import EncoderConfig
from prob_sparse_conformer.modeling.context import ForwardContext
from prob_sparse_conformer.modeling.layers import apply_mask
from prob_sparse_conformer.modeling.learnt_positions import LEARNT_POSITIONS
from prob_sparse_conformer.modeling.subsampling import build_input_layer

Layers = Sequence[Callable[..., Tensor]]  # the input layer, then the blocks


class Stack(nn.Module):
    """`create_block` takes the config and the block's index."""

    def __init__(
        self,
        input_size: int,
        config: EncoderConfig,
        options: SparseOptions,
        create_block: Callable[[Any, int], nn.Module],
    ) -> None:
        super().__init__()
        self.input_size, self.config = input_size, config
        self.embed = build_input_layer(
            config.input_layer,
            input_size,
            config.output_size,
            config.dropout_rate,
            config.subsampling_channels,
            config.padding_idx,
        )
        if learnt := LEARNT_POSITIONS.get(config.pos_enc_layer_type):
            self.embed.set_positions(learnt(config.positions))
        self.add_blocks(partial(create_block, config))
        self.after_norm = config.create_layer_norm() if config.has_final_norm else nn.Identity()
        self.subsampling, self.min_frames = self.embed.stride, self.embed.min_frames
        # The toolkits' models read the first two, and supply the layer.
        self.interctc_layer_idx = list(config.interctc_layer_idx)
        self.interctc_use_conditioning = config.interctc_use_conditioning
        self.conditioning_layer: nn.Module | None = None
        self.auto_dense_below = estimate_dense_below(self.blocks, config.positions)
        self.options = options

    def add_blocks(self, create_block: Callable[[int], nn.Module]) -> None:
        """Register the blocks under the stock encoder's names."""
        self.encoders = nn.ModuleList(map(create_block, range(self.config.num_blocks)))

    @property
    def blocks(self) -> list[nn.Module]:
        return list(self.encoders)

    @property
    def final_norm(self) -> nn.Module:
        return self.after_norm

    def apply_block(self, index: int, block: Any, x: Tensor, context: ForwardContext) -> Tensor:
        return block(x, context)

    @property
    def options(self) -> SparseOptions:
        return self._options

    @options.setter
    def options(self, options: SparseOptions) -> None:
        self._options = self.resolve_options(options)

    def resolve_options(self, options: SparseOptions) -> SparseOptions:
        """Return what `options` mean for this encoder, with `dense_below` as an int."""
        return options.resolve(self.auto_dense_below)

    def output_size(self) -> int:
        return self.config.output_size

    def encode(
        self,
        features: Tensor,
        frames: Tensor,
        ctc: Any,
        create_backend: BackendFactory,
        layers: Layers | None = None,
        context_class: type[ForwardContext] = ForwardContext,
        *,
        all_blocks: bool = False,
    ) -> list[Tensor]:
        """Return the intermediate outputs and then the last, each [B, T, D] and zero at padding.

        `features` [B, frames, F] must be zero past `frames` [B]. `layers` replace the encoder's
        own. With `all_blocks`, the intermediate outputs are those of all the blocks.
        """
        embed, *blocks = layers or [self.embed, *self.blocks]
        x, style = embed(features, frames), self.config.positions
        lengths = self.embed.output_length(frames).clamp(min=0)
        metadata = AttentionMetadata(
            lengths, x.size(1), self.options, style, self.training, self.config.prompt_frames
        )
        context = context_class(create_backend(metadata))
        x, outputs = self.add_positions(x, context), []
        for index, block in enumerate(blocks):
            context.start_block(index, len(blocks))
            if not (self.training and self._should_skip(index)):
                x = self.apply_block(index, block, x, context)
            if all_blocks:
                outputs.append(context.clone_if_inplace(x))
            elif index + 1 in self.interctc_layer_idx:
                is_normalized = self.config.normalizes_intermediate
                outputs.append(context.clone_if_inplace(self.after_norm(x) if is_normalized else x))
                if self.interctc_use_conditioning:
                    x = x + self._compute_conditioning(outputs[-1], ctc)
        return [apply_mask(output, context.valid_mask) for output in [*outputs, self.final_norm(x)]]

    def create_zero_outputs(self, features: Tensor, frames: int, all_blocks: bool) -> list[Tensor]:
        """Return zeros in the shapes that `encode` returns."""
        shape = (features.size(0), frames, self.output_size())
        intermediate_count = len(self.blocks if all_blocks else set(self.interctc_layer_idx))
        return [features.new_zeros(shape) for _ in range(intermediate_count + 1)]

    def add_positions(self, x: Tensor, context: ForwardContext) -> Tensor:
        """Always return a new tensor: `x` may be the caller's, and a step may work in place."""
        if self.config.pos_enc_layer_type in LEARNT_POSITIONS:
            *_, positions = self.embed.children()
            return positions(x, context.valid_mask)
        style = context.metadata.style
        x = x * (math.sqrt(style.width) if self.config.scale_input else 1)
        if style.kind == "absolute":
            x = x + compute_sinusoids(context.backend.get_frame_indices(), x.size(2)).to(x.dtype)
        return F.dropout(x, style.dropout_rate, self.training)

    def _should_skip(self, index: int) -> bool:
        keep_rate = (1 - self.config.skip_rates[index]) * (1 - self.config.layer_drop_rate)
        return keep_rate < 1 and torch.rand(()).item() >= keep_rate

    def _compute_conditioning(self, output: Tensor, ctc: Any) -> Tensor:
        if ctc is None or self.conditioning_layer is None:
            raise ValueError("interctc_use_conditioning needs `ctc` and a `conditioning_layer`")
        return self.conditioning_layer(ctc.softmax(output))


def zero_padding(features: Tensor, frames: Tensor) -> Tensor:
    """`features` [B, frames, F] with zeros past `frames` [B], even in place of NaN."""
    padding_mask = torch.arange(features.size(1), device=features.device) >= frames[:, None]
    return features.masked_fill(padding_mask[..., None], 0)
