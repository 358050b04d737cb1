"""int8 for weights that nobody has tried it on: each layer is first compared with fp32."""

import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from prob_sparse_conformer.engine.prepare import InferenceLayer

# Of one fusion group. In the test models, groups with no outliers are within half of this.
MAX_INT8_ERROR = 0.04

logger = logging.getLogger("prob_sparse_conformer")


class CheckedLayer(InferenceLayer):
    """Its first call, which must be on the probe clip, chooses between int8 and fp32 for good."""

    def __init__(self, int8_layer: nn.Module, create_fp32_layer: Callable[[], Any]) -> None:
        super().__init__()
        self.layer, self.error = int8_layer, 0.0
        self.forward = partial(self._choose_precision, create_fp32_layer)

    def _choose_precision(self, create_fp32_layer: Callable[[], Any], x: Tensor) -> Any:
        fp32_layer = create_fp32_layer()
        expected, actual = (_resolve(layer(x), x) for layer in (fp32_layer, self.layer))
        # The median over channels, since a few huge ones would hide the others' error in a norm.
        errors, sizes = (y.flatten(0, -2).norm(dim=0) for y in (actual - expected, expected))
        self.error = float((errors / sizes.clamp(min=1e-30)).median())
        if not self.error <= MAX_INT8_ERROR:
            logger.info("A layer stays in fp32: its error in int8 is %.1f%%", 100 * self.error)
            self.layer = fp32_layer
        self.forward = self.layer.forward
        return self.layer(x)


def _resolve(output: Any, x: Tensor) -> Tensor:
    """Return the value of a deferred branch by itself, without its residual `x`."""
    return output if isinstance(output, Tensor) else output(torch.zeros_like(x), 1.0)
