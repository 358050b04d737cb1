"""Runs a model's heads, such as CTC or a transducer, in its encoder's precision."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prob_sparse_conformer.engine.cpu.linear import is_plain_cpu
from prob_sparse_conformer.engine.cpu_backend import LINEAR_LAYERS, CpuInferenceBackend
from prob_sparse_conformer.engine.prepare import (
    InferenceBackend,
    InferenceLayer,
    copy_module,
    prepare_for_inference,
    set_layer,
)
from prob_sparse_conformer.engine.weight_cache import WeightCacheMixin
from prob_sparse_conformer.modeling.layers import FusionGroup

MIN_PACKED_WEIGHTS = 200_000  # on the few rows of a search, a smaller layer is faster unpacked

Probe = Callable[[Any, Tensor], object]  # runs a head's layers on the encoder's output [T, D]


class Head(WeightCacheMixin):
    """A linear layer, or a module of linear layers and RNN cells, that follows its encoder.

    If the encoder checks its int8, so does a head that is one layer or has a `probe`.
    """

    def __init__(self, layers: nn.Module, encoder: nn.Module, probe: Probe | None = None) -> None:
        super().__init__()
        self.layers = layers
        # A toolkit's own encoder, with only our attention in it, has neither attribute.
        self.get_precision = partial(getattr, encoder, "precision", "fp32")
        self.is_frozen = getattr(encoder, "is_frozen", False)
        self.checks_int8 = getattr(encoder, "checks_int8", False)
        self.checks_int8 &= probe is not None or isinstance(layers, nn.Linear)
        self.run_probe = partial(_run_probe, encoder, probe)

    def get_inference_module(self) -> Any:
        """Return a module that computes what `layers` does, packed if this is CPU inference."""
        if torch.is_grad_enabled():
            return self.layers
        if all(map(is_plain_cpu, self.parameters())):
            return self.get_prepared(
                _prepare_head, HeadBackend(self.get_precision(), self.checks_int8)
            )
        weight = next(self.parameters())
        if weight.is_cpu or not hasattr(self.layers, "predict"):  # only a transducer has graphs
            return self.layers
        is_bf16 = self.get_precision() == "bf16" and weight.dtype == torch.float32
        backend = GpuHeadBackend(torch.bfloat16 if is_bf16 else weight.dtype, weight.device)
        return self.get_prepared(_prepare_gpu_head, backend)

    def create_search(
        self, search_class: Callable[..., Any], **settings: Any
    ) -> Callable[..., Any]:
        """Return `search_class(layers, **settings)`, on the layers as they are at each call."""
        return partial(_run_search, self, search_class, settings)


@torch.inference_mode()
def _run_search(
    head: Head, search_class: Callable[..., Any], settings: dict[str, Any], encoded: Any
) -> Any:
    return search_class(head.get_inference_module(), **settings)(encoded)


def accelerate_linear(linear: nn.Module, encoder: nn.Module) -> None:
    """Accelerate a CTC head that a toolkit's own code calls. Its hooks and its weights stay."""
    if type(linear) is nn.Linear and linear.weight.numel() >= MIN_PACKED_WEIGHTS:
        accelerate_module(linear, encoder)


def accelerate_module(module: nn.Module, encoder: nn.Module, probe: Probe | None = None) -> None:
    if "forward" not in vars(module):
        unhooked = copy_module(module)
        unhooked._parameters, unhooked._modules = module._parameters, module._modules
        module.forward = partial(_forward, Head(unhooked, encoder, probe))


def _forward(head: Head, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    return (head.get_inference_module() if is_plain_cpu(x) else head.layers)(x, *args, **kwargs)


def _run_probe(encoder: Any, probe: Probe | None, layers: nn.Module) -> object:
    encoded = encoder(*encoder.get_probe_batch())[0][0]
    return layers(encoded) if probe is None else probe(layers, encoded)


def _prepare_head(head: Head, backend: "HeadBackend") -> nn.Module:
    prepared = _prepare_layers(head.layers, backend)
    if backend.needs_probe:
        head.run_probe(prepared)
    return prepared


def _prepare_layers(module: nn.Module, backend: InferenceBackend) -> nn.Module:
    """Each layer is prepared by itself, so that one that a user has modified affects no other."""
    is_hooked = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    if is_hooked or hasattr(module, "weight") or not module._modules:
        return prepare_for_inference(module, backend)
    prepared = copy_module(module)
    for name, layer in module.named_children():
        set_layer(prepared, name, _prepare_layers(layer, backend))
    return prepared


def _prepare_gpu_head(head: Head, backend: "GpuHeadBackend") -> nn.Module:
    """The copy lasts until a weight changes, and so do the graphs that a search records on it."""
    prepared: Any = _prepare_layers(head.layers, backend)
    prepared.product_dtype = backend.dtype
    return prepared


@dataclass(frozen=True)
class GpuHeadBackend(InferenceBackend):
    """It casts no layer, since logits that are rounded to bf16 change the tokens."""

    dtype: torch.dtype
    device: torch.device

    def fuse(self, group: FusionGroup) -> None:
        return None


class HeadBackend(CpuInferenceBackend):
    def fuse(self, group: FusionGroup, norm: nn.LayerNorm | None = None) -> nn.Module | None:
        match group:
            case [nn.Linear() as layer] if layer.weight.numel() < MIN_PACKED_WEIGHTS:
                return SmallLinear(layer)
            case [nn.Conv1d()]:  # the kernel takes one utterance, and a head may get a batch
                return None
            case [nn.RNNCellBase() as cell] if cell.weight_hh.numel() >= MIN_PACKED_WEIGHTS:
                cell_class = PackedLstmCell if isinstance(cell, nn.LSTMCell) else PackedGruCell
                return cell_class(cell, LINEAR_LAYERS[self.precision])
        return super().fuse(group, norm)


class SmallLinear(InferenceLayer):
    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.forward = partial(F.linear, weight=layer.weight, bias=layer.bias)


class PackedCell(InferenceLayer):
    input_linear: nn.Module
    hidden_linear: nn.Module

    def __init__(self, cell: nn.RNNCellBase, create_linear: Any) -> None:
        super().__init__()
        set_layer(self, "input_linear", create_linear(cell.weight_ih, cell.bias_ih))
        set_layer(self, "hidden_linear", create_linear(cell.weight_hh, cell.bias_hh))


class PackedLstmCell(PackedCell):
    def forward(self, x: Tensor, state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        """As `nn.LSTMCell`, whose gates are input, forget, candidate and output."""
        hidden, cell = state
        gates, width = self.input_linear(x).add_(self.hidden_linear(hidden)), hidden.size(1)
        input_gate, forget_gate, _, output_gate = gates.sigmoid().chunk(4, 1)
        cell = (forget_gate * cell).addcmul_(input_gate, gates.narrow(1, 2 * width, width).tanh())
        return cell.tanh().mul_(output_gate), cell


class PackedGruCell(PackedCell):
    def forward(self, x: Tensor, hidden: Tensor) -> Tensor:
        """As `nn.GRUCell`, whose gates are reset, update and candidate."""
        new, old = self.input_linear(x).chunk(3, 1), self.hidden_linear(hidden).chunk(3, 1)
        reset, update = (new[0] + old[0]).sigmoid_(), (new[1] + old[1]).sigmoid_()
        return new[2].addcmul(reset, old[2]).tanh_().lerp_(hidden, update)
