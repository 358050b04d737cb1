"""A subsampler's first two 3x3 convolutions of stride 2, with no store of the first's output."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from prob_sparse_conformer.kernels.triton.operations import activate, dot, pad_width


@triton.jit(do_not_specialize=["frame_count", "position_count"])
def subsample_kernel(
    features, frame_mask, first_weight, second_weight, second_bias, output,
    frame_count, position_count, BINS: tl.constexpr, OUT_BINS: tl.constexpr,
    CHANNELS: tl.constexpr, PADDED: tl.constexpr, DEPTHWISE: tl.constexpr,
    BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    position = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    PAD: tl.constexpr = 1 if DEPTHWISE else 0
    STEPS: tl.constexpr = 1 if DEPTHWISE else (CHANNELS + BLOCK_K - 1) // BLOCK_K
    patch = tl.arange(0, 16)[None, :]  # nine taps, a one for the bias, and zeros
    channel = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)[None, :]
    total = tl.zeros([BLOCK_M, BLOCK_N], tl.float32) + tl.load(second_bias + channel)
    for tap in range(9):
        time = position // OUT_BINS * 2 + tap // 3 - PAD
        frequency = position % OUT_BINS * 2 + tap % 3 - PAD
        frame, mel = 2 * time + patch // 3 - PAD, 2 * frequency + patch % 3 - PAD
        mask = (patch < 9) & (frame >= 0) & (frame < frame_count) & (mel >= 0) & (mel < BINS)
        inputs = tl.where(patch == 9, 1.0, tl.load(features + frame * BINS + mel, mask, 0.0))
        if DEPTHWISE:  # the second convolution pads each utterance with zeros
            is_valid = tl.load(frame_mask + 2 * time, (time >= 0) & (2 * time < frame_count), 0)
            is_valid = (is_valid != 0) & (frequency >= 0) & (2 * frequency < BINS)
            inputs = tl.where(is_valid, inputs, 0.0)
        inputs = inputs.to(first_weight.dtype.element_ty)
        for step in range(STEPS):
            k = (tl.program_id(1) * PAD + step) * BLOCK_K + tl.arange(0, BLOCK_K)
            taps = tl.load(first_weight + tl.trans(patch) * PADDED + k[None, :])
            hidden = activate(dot(inputs, taps), "relu")
            if DEPTHWISE:
                total += hidden * tl.load(second_weight + tap * PADDED + channel).to(tl.float32)
            else:
                weight = tl.load(second_weight + (tap * PADDED + k[:, None]) * PADDED + channel)
                total = dot(hidden.to(weight.dtype), weight, total)
    if not DEPTHWISE:
        total = activate(total, "relu")
    is_stored = (position < position_count) & (channel < CHANNELS)
    tl.store(output + position.to(tl.int64) * CHANNELS + channel, total, is_stored)


class FusedConvolutions:
    """Either two unpadded convolutions, each with ReLU, or Parakeet's padded and depthwise form."""

    def __init__(self, first: Any, second: Any, dtype: torch.dtype) -> None:
        self.channels, self.is_depthwise = first.out_channels, second.padding == (1, 1)
        if self.is_depthwise:
            sizes = 64, 128, 128, 4
        elif dtype == torch.float32:
            sizes = 64, 64, 32, 4
        else:
            sizes = 128, min(max(pad_width(self.channels), 64), 256), 64, 8
        self.tile = dict(zip(("BLOCK_M", "BLOCK_N", "BLOCK_K", "num_warps"), sizes, strict=True))
        extra = -self.channels % self.tile["BLOCK_N"]
        taps = torch.cat([first.weight.flatten(1).T, first.bias[None]])  # [10, C]
        weight = second.weight.flatten(2).permute(2, 1, 0)  # [9, C or 1, C]
        weight = F.pad(weight, (0, extra, 0, 0 if self.is_depthwise else extra))
        self.weights = [x.to(dtype).contiguous() for x in (F.pad(taps, (0, extra, 0, 6)), weight)]
        self.bias = F.pad(second.bias, (0, extra)).float()

    def __call__(self, features: Tensor, frame_mask: Tensor) -> Tensor:
        """[frames, F] to [frames / 4, frequency, C]."""
        frame_count, bins = features.shape
        out_bins = triton.cdiv(bins, 4) if self.is_depthwise else (bins - 3) // 4
        output = self.weights[0].new_empty(frame_count // 4, out_bins, self.channels)
        position_count, padded = frame_count // 4 * out_bins, self.bias.size(0)
        grid = triton.cdiv(position_count, self.tile["BLOCK_M"]), padded // self.tile["BLOCK_N"]
        subsample_kernel[grid](
            features, frame_mask, *self.weights, self.bias, output, frame_count, position_count,
            bins, out_bins, self.channels, padded, self.is_depthwise, **self.tile, num_stages=2,
        )  # fmt: skip
        return output
