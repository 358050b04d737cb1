"""Absolute positions that have weights. The stock encoders keep them in their input layer."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

from prob_sparse_conformer.attention.positions import PositionStyle, compute_sinusoids
from prob_sparse_conformer.modeling.layers import FusableModule, apply_mask

KERNEL, GROUPS = 128, 16  # wav2vec 2.0's, which ESPnet's encoders do not let a config change


class LearntPositions(FusableModule):
    """It takes the input layer's whole output [B, T, D], and `valid_mask`."""

    def __init__(self, style: PositionStyle) -> None:
        super().__init__()
        self.style = style


class ScaledPositions(LearntPositions):
    def __init__(self, style: PositionStyle) -> None:
        super().__init__(style)
        self.alpha = nn.Parameter(torch.tensor(1.0))

    def forward(self, x: Tensor, valid_mask: Tensor | None) -> Tensor:
        encodings = compute_sinusoids(torch.arange(x.size(1), device=x.device), self.style.width)
        x = x + self.alpha * encodings.to(x.dtype)
        return F.dropout(x, self.style.dropout_rate, self.training)


class ConvolutionalPositions(LearntPositions):
    """As in ESPnet, the result replaces the input, and is not added to it."""

    def __init__(self, style: PositionStyle) -> None:
        super().__init__(style)
        conv = nn.Conv1d(style.width, style.width, KERNEL, padding=KERNEL // 2, groups=GROUPS)
        nn.init.normal_(conv.weight, std=2 / (KERNEL * style.width) ** 0.5)
        nn.init.zeros_(conv.get_parameter("bias"))
        self.convs = nn.ModuleList([weight_norm(conv, dim=2)])

    def forward(self, x: Tensor, valid_mask: Tensor | None) -> Tensor:
        x = self.convs[0](apply_mask(x, valid_mask).transpose(1, 2))
        return F.gelu(x[:, :, :-1]).transpose(1, 2)  # an even kernel gives one frame too many


LEARNT_POSITIONS = {"scaled_abs_pos": ScaledPositions, "conv": ConvolutionalPositions}
