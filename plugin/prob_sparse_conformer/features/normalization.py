"""Normalise the mean and variance of features, as ESPnet and Parakeet do."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence


class UtteranceMVN(nn.Module):
    """ESPnet's class of this name. That of some FunASR releases divides by sqrt(deviation)."""

    def __init__(self, norm_means: bool = True, norm_vars: bool = False, eps: float = 1e-20):
        super().__init__()
        self.norm_means, self.norm_vars, self.eps = norm_means, norm_vars, eps

    def forward(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Features [B, T, ...] keep their shape. Only a batch of several may have padding."""
        if len(features) > 1:
            rows = (row[None, :n] for row, n in zip(features, lengths.tolist(), strict=True))
            return pad_sequence([self(row, lengths)[0][0] for row in rows], True), lengths
        mean, deviation = self.compute_statistics(features)
        if self.norm_means:
            features = features - mean
        return features / deviation if self.norm_vars else features, lengths

    def compute_statistics(self, features: Tensor) -> tuple[Tensor, Tensor | float]:
        """The mean and the deviation over time of one utterance's features [1, T, ...]."""
        mean = features.mean(1, keepdim=True)
        if not self.norm_vars:
            return mean, 1
        return mean, (features - mean).square().mean(1, keepdim=True).sqrt().clamp(min=self.eps)


class ParakeetMVN(UtteranceMVN):
    def __init__(self) -> None:
        super().__init__(norm_vars=True, eps=1e-5)

    def compute_statistics(self, features: Tensor) -> tuple[Tensor, Tensor]:
        deviation, mean = torch.std_mean(features, dim=1, keepdim=True)
        return mean, deviation + self.eps


class GlobalMVN(UtteranceMVN):
    """Either toolkit's class of this name.

    `stats_file` is not read, because its path is often stale and the checkpoint has its values.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self, size: int, stats_file: object = None, norm_vars: bool = True, **conf: Any
    ) -> None:
        super().__init__(norm_vars=norm_vars, **conf)
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))

    def compute_statistics(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return self.mean, self.std
