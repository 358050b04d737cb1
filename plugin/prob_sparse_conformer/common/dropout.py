"""Dropout that is cheap on a CPU, where the stock masks are much of a training step."""

import torch
import torch.nn.functional as F
from torch import Tensor

LEVELS = 2**16


def apply_dropout(x: Tensor, rate: float) -> Tensor:
    """A CPU draws 16 random bits a value, not 32 or 64, and keeps its mask in bytes, not floats."""
    if not (rate > 0 and x.is_cpu):
        return F.dropout(x, rate, training=rate > 0)
    words = torch.empty(x.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
    levels = words.view(torch.int16)[: x.numel()].view(x.shape)
    dropped = min(round(rate * LEVELS), LEVELS - 1)
    is_kept = levels >= dropped - LEVELS // 2
    return (x * is_kept).mul_(LEVELS / (LEVELS - dropped))
