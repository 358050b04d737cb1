"""Find the cheapest way to keep each layer accurate in int8.

A few channels or frames of a layer's input can be far larger than the rest, which one scale then
leaves with very few levels. Two remedies help, and each costs ONNX Runtime a pass over the input.
So every layer is measured on a clip of speech, and gets only what it needs. The clip sets no scale.
It does give each layer's mean input, for which the bias corrects the weights' rounding error.
"""

from collections.abc import Mapping
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from prob_sparse_conformer.attention.backends.onnx import OnnxBackend
from prob_sparse_conformer.export.graphs import encode_with_head
from prob_sparse_conformer.modeling.stack import Stack
from prob_sparse_conformer.models.probes import compute_relative_error

# The relative error to aim for in each layer. If the encoder exceeds its limit, the next is tried.
TARGETS = (0.01, 0.007, 0.005)
MAX_ROWS = 256  # of a layer's input on which its error is measured
GROUP = 32  # channels that are rotated together; the cost grows with it
# A Hadamard matrix. Random signs keep a mean that all channels share from concentrating in one.
ROTATION = (
    reduce(np.kron, [np.array([[1, 1], [1, -1]])] * 5)
    * np.random.RandomState(0).choice([-1, 1], (GROUP, 1))
    / GROUP**0.5
).astype(np.float32)


class Method(NamedTuple):
    rotates: bool  # the input's channels and the weights alike, which leaves their product as it is
    scales_frames: bool  # each to the same peak, and the output back


METHODS = [Method(False, False), Method(True, False), Method(False, True), Method(True, True)]


class QuantizedLayer(NamedTuple):
    method: Method
    error: float  # relative, of the layer's output
    weight: Tensor  # [inputs, outputs] in int8
    scales: Tensor  # [outputs]
    bias_correction: Tensor  # [outputs] the rounding error of the output on the mean input


def choose_methods(
    candidates: Mapping[bytes, list[QuantizedLayer]], target: float = TARGETS[0]
) -> dict[bytes, QuantizedLayer]:
    """Each layer's cheapest candidate that meets `target`, or that is nearly as good as its best.

    A layer whose best error is over three times the target is left out, and stays in fp32.
    """
    chosen = {}
    for key, layers in candidates.items():
        if (best := min(layer.error for layer in layers)) <= 3 * target:
            chosen[key] = next(x for x in layers if x.error <= max(target, 1.1 * best))
    return chosen


def make_candidates(x: Tensor, weight: Tensor) -> list[QuantizedLayer]:
    """`weight` [outputs, inputs] under each method, cheapest first, measured on `x` [N, inputs]."""
    sampled, candidates = slice(None, None, len(x) // MAX_ROWS + 1), []
    expected, forms = x[sampled] @ weight.T, {False: _quantize_weight(x, weight)}
    if weight.size(1) % GROUP == 0:
        forms[True] = _quantize_weight(_rotate_channels(x), _rotate_channels(weight))
    for method in (method for method in METHODS if method.rotates in forms):
        rows, levels, scales, correction = forms[method.rotates]
        peaks = rows.abs().amax(1, keepdim=True).clamp(min=1e-12) if method.scales_frames else 1
        actual = (_round_input(rows / peaks) * peaks)[sampled] @ levels.float() * scales
        error = compute_relative_error(actual + correction, expected)
        candidates.append(QuantizedLayer(method, error, levels, scales, correction))
    return candidates


def compute_fingerprint(weight: np.ndarray) -> bytes:
    """The key that identifies a layer in a graph by its float32 `weight` [inputs, outputs]."""
    bits = weight.view(np.int32)  # integer sums are exact in any order
    return bits.sum(0).tobytes() + bits.sum(1).tobytes()


@torch.no_grad()
def measure_layers(encoder: Stack, ctc: Any, features: Tensor) -> dict[bytes, list[QuantizedLayer]]:
    """The candidates of each layer that could be int8, by fingerprint, on `features` [T, F]."""

    def choose(condition: Tensor, if_true: Any, if_false: Any, operands: Any, _: object) -> Tensor:
        return (if_true if condition else if_false)(*operands)

    backend = partial(OnnxBackend, choose=choose)  # the graph's own, since others join some layers
    with LayerObserver() as observer:
        encode_with_head(encoder, ctc, features[None], torch.tensor([len(features)]), backend)
    return observer.candidates


class LayerObserver(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.candidates: dict[bytes, list[QuantizedLayer]] = {}

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.linear:
            self._measure_layer(*args[:2])
        elif function is F.conv2d and args[1].size(1) > 1:
            x, weight, _, (down, across) = args[:4]
            patches = x.unfold(2, weight.size(2), down).unfold(3, weight.size(3), across)
            self._measure_layer(patches.movedim(1, -1).flatten(3), weight.movedim(1, -1).flatten(1))
        return function(*args, **kwargs or {})

    def _measure_layer(self, x: Tensor, weight: Tensor) -> None:
        key = compute_fingerprint(weight.detach().numpy().T)
        self.candidates[key] = make_candidates(x.flatten(0, -2), weight)


def _quantize_weight(x: Tensor, weight: Tensor) -> tuple[Tensor, ...]:
    """`x`, followed by the `weight`, `scales` and `bias_correction` of a `QuantizedLayer`.

    Without VNNI, x86 adds the products of each pair of inputs in 16 bits. The inputs are at most
    255, so the sum fits if the two weights, and their sum, are at most 128.
    """
    pairs, mean = weight[:, :-1:2] + weight[:, 1::2], x.mean(0)
    scales = (torch.cat([weight, pairs], 1).abs_().amax(1) / 127).clamp(min=1e-30)
    levels = (weight / scales[:, None]).round_()
    return x, levels.char().T.contiguous(), scales, weight @ mean - levels @ mean * scales


def _rotate_channels(x: Tensor) -> Tensor:
    return (x.unflatten(-1, (-1, GROUP)) @ torch.from_numpy(ROTATION)).flatten(-2)


def _round_input(x: Tensor) -> Tensor:
    """As `DynamicQuantizeLinear` does: 256 levels span all of `x`, and zero."""
    scale = ((x.max().clamp(min=0) - x.min().clamp(max=0)) / 255).clamp(min=1e-30)
    return (x / scale).round_().mul_(scale)
