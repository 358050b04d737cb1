"""The input layers: from features to the model's width and frame rate."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prob_sparse_conformer.common import progress
from prob_sparse_conformer.common.checks import require
from prob_sparse_conformer.common.slicing import Count, Tile, ceil_div, compute_tiles, map_tiles
from prob_sparse_conformer.modeling.checkpoint import to_current_key
from prob_sparse_conformer.modeling.layers import FusableModule, FusionGroup
from prob_sparse_conformer.modeling.learnt_positions import LearntPositions

# (kernel, stride) of each convolution
CONVOLUTIONS = {
    "conv1d1": ((3, 1), (3, 1)),
    "conv1d2": ((3, 1), (3, 2)),
    "conv1d3": ((3, 1), (5, 3)),
    "conv2d": ((3, 2), (3, 2)),
    "conv2d1": ((3, 1), (3, 1)),
    "conv2d2": ((3, 2), (3, 1)),
    "conv2d6": ((3, 2), (5, 3)),
    "conv2d8": ((3, 2), (3, 2), (3, 2)),
    "conv2dpad": ((3, 2), (3, 2)),
}


class FramewiseInput(nn.Sequential):
    """An input layer that keeps the frame rate."""

    stride = 1
    min_frames = 1

    def output_length(self, frames: Count) -> Count:
        return frames

    def forward(self, features: Tensor, frames: Tensor | None = None) -> Tensor:
        for layer in self:
            if not isinstance(layer, LearntPositions):  # the stack applies those
                features = layer(features)
        return features

    def set_positions(self, positions: LearntPositions) -> None:
        self.append(positions)

    def forward_tiled(self, features: Tensor, frames: Tensor | None, max_frames: int) -> Tensor:
        return self(features)  # nothing within it is larger than its output


class TokenInput(FramewiseInput):
    """An embedding. The encoder looks tokens up first, so that all its paths take features."""

    def look_up(self, tokens: Tensor, lengths: Tensor) -> Tensor:
        """[B, T], with anything as padding, to [B, T, D]."""
        valid_mask = torch.arange(tokens.size(1), device=tokens.device) < lengths[:, None]
        return self[0](tokens * valid_mask)

    def forward(self, features: Tensor, frames: Tensor | None = None) -> Tensor:
        return features


class PromptInput(FramewiseInput):
    """Puts the embeddings of `ids` before an utterance's features, as SenseVoice does."""

    def __init__(self, embedding: nn.Module, ids: list[int]) -> None:
        super().__init__(embedding)
        self.ids = ids

    def output_length(self, frames: Count) -> Count:
        return frames + len(self.ids)

    def forward(self, features: Tensor, frames: Tensor | None = None) -> Tensor:
        prompt = torch.stack([self.get_parameter("0.weight")[index] for index in self.ids])
        return torch.cat([prompt.to(features).expand(features.size(0), -1, -1), features], 1)


class Subsampling(FusableModule):
    """Convolutions `conv`, then a projection `out`, which loads under either of its names."""

    conv: nn.ModuleList
    out: nn.Linear
    stride: int
    min_frames: int
    receptive_field: int  # input frames that an output frame reads, from its own first one on
    lead_in = 0  # output frames at the start of a tile that lack their left context
    is_channels_last = False  # whether `out` has the weight of `get_channels_last_weight`

    def output_length(self, frames: Count) -> Count:
        """Not above 0 for less than `min_frames`."""
        return (frames + (self.stride - self.min_frames)) // self.stride

    def set_positions(self, positions: LearntPositions) -> None:
        self.pos_enc = positions

    def project(self, x: Tensor) -> Tensor:
        """[B, channels, T, frequency] to [B, T, D]."""
        return self.out(
            (x.movedim(1, 3) if self.is_channels_last else x.transpose(1, 2)).flatten(2)
        )

    def get_channels_last_weight(self) -> Tensor:
        """The weight of `out`, with its columns reordered for input whose channels come last."""
        channels = self.conv[0].out_channels
        return self.out.weight.unflatten(1, (channels, -1)).transpose(1, 2).flatten(1)

    def forward_tiled(self, features: Tensor, frames: Tensor | None, max_frames: int) -> Tensor:
        """Return what `forward` does, computing at most `max_frames` output frames at a time."""

        def compute(tile: Tile) -> Tensor:
            if not torch.compiler.is_compiling():
                progress.allow_preemption()
            first = tile.input_slice.start * self.stride
            stop = (tile.input_slice.stop - 1) * self.stride + self.receptive_field
            return self(features[:, first:stop], None if frames is None else frames - first)

        length = self.output_length(features.size(1))
        if length <= max_frames:  # a single tile would make `torch.compile` specialise on `length`
            return self(features, frames)
        return map_tiles(compute, compute_tiles(length, max_frames, self.lead_in))

    def get_fusion_groups(self) -> Iterator[FusionGroup]:
        return (pair for pair in pairwise(self.conv) if isinstance(pair[1], nn.ReLU))

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *args: Any) -> None:
        for key in [key for key in state if key.startswith(prefix)]:
            state[to_current_key(key)] = state.pop(key)
        super()._load_from_state_dict(state, prefix, *args)


class Conv2dSubsampling(Subsampling):
    """Unpadded convolutions over time and frequency, then a projection."""

    def __init__(self, name: str, input_size: int, width: int) -> None:
        super().__init__()
        self.conv = nn.ModuleList()
        self.stride, self.receptive_field = 1, 1
        for kernel, stride in CONVOLUTIONS[name]:
            self.conv.append(nn.Conv2d(width if self.conv else 1, width, kernel, stride))
            self.conv.append(nn.ReLU(inplace=True))
            self.receptive_field += (kernel - 1) * self.stride
            self.stride *= stride
        # FunASR's `conv2dpad` appends zeros, so that T frames give ceil(T / 4).
        self.end_padding = self.receptive_field - 1 if name == "conv2dpad" else 0
        self.min_frames = self.receptive_field - self.end_padding
        min_size = self.receptive_field
        require("input_size", input_size, input_size >= min_size, f"at least {min_size} for {name}")
        self.out = nn.Linear(width * ((input_size - min_size) // self.stride + 1), width)

    def forward(self, features: Tensor, frames: Tensor | None = None) -> Tensor:
        """[B, frames, F], with zeros as padding, to [B, T, D]. No valid output reads padding."""
        x = F.pad(features, (0, 0, 0, self.end_padding)) if self.end_padding else features
        x = x[..., None].permute(0, 3, 1, 2)  # channels last, which convolutions keep and prefer
        for layer in self.conv:
            x = layer(x)  # [B, D, time, frequency]
        return self.project(x)


class Conv1dSubsampling(Subsampling):
    """Two unpadded convolutions over time alone, then a projection."""

    def __init__(self, name: str, input_size: int, width: int) -> None:
        super().__init__()
        (first, _), (second, self.stride) = CONVOLUTIONS[name]
        self.conv = nn.ModuleList([nn.Conv1d(input_size, width, first), nn.ReLU(inplace=True)])
        self.conv.extend([nn.Conv1d(width, width, second, self.stride), nn.ReLU(inplace=True)])
        self.out = nn.Linear(width, width)
        self.min_frames = self.receptive_field = first + second - 1

    def forward(self, features: Tensor, frames: Tensor | None = None) -> Tensor:
        """[B, frames, F] to [B, T, D]. No valid output reads padding."""
        x = features.transpose(1, 2)
        for layer in self.conv:
            x = layer(x)
        return self.project(x[..., None])


class DepthwiseSubsampling(Subsampling):
    """Parakeet's: three padded convolutions of stride 2, the last two depthwise separable."""

    stride = 8
    min_frames = 1
    receptive_field = 8
    lead_in = 1
    end_padding = 0

    def __init__(self, input_size: int, width: int, channels: int) -> None:
        super().__init__()
        self.conv = nn.ModuleList([nn.Conv2d(1, channels, 3, 2, 1), nn.ReLU(inplace=True)])
        for _ in range(2):
            self.conv.append(nn.Conv2d(channels, channels, 3, 2, 1, groups=channels))
            self.conv.extend([nn.Conv2d(channels, channels, 1), nn.ReLU(inplace=True)])
        self.out = nn.Linear(channels * self.output_length(input_size), width)

    def forward(self, features: Tensor, frames: Tensor | None = None) -> Tensor:
        """[B, frames, F], with zeros as any padding past `frames` [B], to [B, T, D]."""
        x = features[..., None].permute(0, 3, 1, 2)
        for layer in self.conv:
            if frames is not None and getattr(layer, "groups", 1) > 1:
                frames = ceil_div(frames, 2)  # a depthwise layer's last window reads padding
                valid_mask = torch.arange(x.size(2), device=x.device) < frames[:, None]
                x = x * valid_mask[:, None, :, None]
            x = layer(x)
        return self.project(x)


def build_input_layer(
    name: str | None,
    input_size: int,
    width: int,
    dropout_rate: float,
    channels: int,
    padding_idx: int,
) -> FramewiseInput | Subsampling:
    if name == "depthwise8":
        return DepthwiseSubsampling(input_size, width, channels)
    if name == "pe":  # SANM's, whose first block changes the width
        return FramewiseInput()
    if name is None:
        allowed = f"output_size ({width}) when input_layer is null"
        require("input_size", input_size, input_size == width, allowed)
        return FramewiseInput()
    if name == "embed":
        return TokenInput(nn.Embedding(input_size, width, padding_idx))
    if name == "linear":
        norm = nn.LayerNorm(width)
        return FramewiseInput(nn.Linear(input_size, width), norm, nn.Dropout(dropout_rate))
    cls = Conv1dSubsampling if name.startswith("conv1d") else Conv2dSubsampling
    return cls(name, input_size, width)
