"""An input layer on packed features, which it takes as one long utterance."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prob_sparse_conformer.common.slicing import Tile, compute_tiles, map_tiles
from prob_sparse_conformer.engine.cuda.layers import Linear
from prob_sparse_conformer.engine.cuda_backend import CudaInferenceBackend
from prob_sparse_conformer.engine.prepare import prepare_for_inference
from prob_sparse_conformer.kernels.triton.layout import PackedBatch
from prob_sparse_conformer.kernels.triton.subsampling import FusedConvolutions
from prob_sparse_conformer.modeling.subsampling import Conv2dSubsampling, DepthwiseSubsampling

TILE_ROWS = 32_768  # at most 1 GiB of activations in bf16 once the first convolutions are fused
UNFUSED_TILE_ROWS = 8_192
HALO_ROWS = 16  # more than any input layer reads, and a multiple that keeps tiles aligned


class PackedInput(nn.Module):
    def __init__(self, embed: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.layer = prepare_for_inference(embed, CudaInferenceBackend(dtype))
        self.is_depthwise = isinstance(embed, DepthwiseSubsampling)
        is_plain = isinstance(embed, Conv2dSubsampling) and all(
            (conv.kernel_size, conv.stride) == ((3, 3), (2, 2)) for conv in list(embed.conv)[::2]
        )
        self.fused = None
        if is_plain or self.is_depthwise:
            self.fused = FusedConvolutions(embed.conv[0], embed.conv[2], dtype)
        if self.is_depthwise:  # Triton's read of an original weight would look like a write to it
            layers = [self.layer.conv[index].layer for index in (3, 6)]
            self.pointwise = [Linear(layer, dtype, nn.ReLU()) for layer in layers]

    def forward(self, batch: PackedBatch) -> Tensor:
        """Return [1, rows, D]."""
        stride = self.layer.stride

        def compute(tile: Tile) -> Tensor:
            frames = slice(tile.input_slice.start * stride, tile.input_slice.stop * stride)
            x = self._embed(batch.features[frames], batch.frame_mask[frames])
            missing_rows = (frames.stop - frames.start) // stride - x.size(1)  # none is valid
            return F.pad(x, (0, 0, 0, missing_rows)) if missing_rows else x

        max_rows = TILE_ROWS if self.fused else UNFUSED_TILE_ROWS
        row_count = len(batch.features) // stride
        return map_tiles(compute, compute_tiles(row_count, max_rows, HALO_ROWS, HALO_ROWS))

    def _embed(self, features: Tensor, frame_mask: Tensor) -> Tensor:
        if self.fused is None:
            return self.layer(features[None])
        x = self.fused(features, frame_mask)[None]  # [1, time, frequency, C]
        if self.is_depthwise:
            x = self.pointwise[0](x).masked_fill_(~frame_mask[::4, None, None], 0)
            x = self.pointwise[1](self.layer.conv[5](x.movedim(3, 1)).movedim(1, 3))
            return self.layer.project(x.movedim(3, 1))
        x = x.movedim(3, 1)
        for layer in list(self.layer.conv)[4:]:
            x = layer(x)
        return self.layer.project(x)
