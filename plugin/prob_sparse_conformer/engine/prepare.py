"""The one builder of inference modules: copies that run the same `forward` over faster layers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights
from torch.utils import dlpack

from prob_sparse_conformer.common.memory import release_file_pages
from prob_sparse_conformer.modeling.config import ACTIVATIONS
from prob_sparse_conformer.modeling.hooks import has_forward_hooks
from prob_sparse_conformer.modeling.layers import (
    Dropout,
    FusableModule,
    FusionGroup,
    Pointwise,
    SelfAttention,
)
from prob_sparse_conformer.modeling.subsampling import FramewiseInput, Subsampling

NO_OP_LAYERS = (Dropout, nn.Dropout, nn.Identity)  # in eval mode
CONTAINERS = (FusableModule, FramewiseInput, nn.ModuleList)
KNOWN_LAYERS = {
    *ACTIVATIONS.values(),
    *NO_OP_LAYERS,
    *(FramewiseInput, nn.ModuleList, Pointwise, nn.BatchNorm1d, nn.Conv1d, nn.Conv2d),
    *(nn.GELU, nn.GLU, nn.GRUCell, nn.LayerNorm, nn.Linear, nn.LSTMCell),
}

Module = TypeVar("Module", bound=nn.Module)


class InferenceBackend(ABC):
    """A device and a precision. Instances are hashable, and equal ones build equal modules."""

    dtype: torch.dtype  # of attention's inputs

    def supports(self, module: nn.Module) -> bool:
        """Whether this backend can run `module`, whose layers are all unmodified."""
        return True

    @abstractmethod
    def fuse(self, group: FusionGroup) -> nn.Module | None:
        """Return one module for `group`, which may be a single layer, or None to keep it as is."""


class InferenceLayer(nn.Module):
    """A backend's layer. It is never hooked, so a call skips PyTorch's dispatch of hooks."""

    def __call__(self, *inputs: Any) -> Any:
        return self.forward(*inputs)


class Passthrough(InferenceLayer):
    """Replaces a layer whose work is done by the module that its group was fused into."""

    def forward(self, x: Tensor) -> Tensor:
        return x


class FoldedNorm(Passthrough):
    """Replaces a batch norm that was folded into the convolution before it."""


class PositionProjection(nn.Linear):
    """Marks `linear_pos`, whose output a backend may cache, so that it is not quantised."""


def prepare_for_inference(module: Module, backend: InferenceBackend) -> Module:
    """Return a copy of `module` whose layers `backend` has fused and packed.

    `module` is not changed, and shares the memory of the weights that need no packing. The copy
    lists the tensors that it was built from in `source_weights`. If a user has modified a layer,
    for example with LoRA or a hook, the result is `module` itself.
    """
    if not (is_unmodified(module) and backend.supports(module)):
        return module
    # The list lets a root that is a single layer be replaced like any other.
    root = nn.ModuleList([_copy_for_inference(module, backend.dtype)])
    owners = [layer for layer in root.modules() if isinstance(layer, CONTAINERS)]
    replacements: dict[nn.Module, nn.Module] = {}
    for group in (group for owner in owners for group in _get_fusion_groups(owner)):
        if (fused := backend.fuse(group)) is not None:
            replacements |= dict.fromkeys(group, Passthrough())
            # The first layer after any leading norm runs the whole group.
            replacements[group[isinstance(group[0], nn.LayerNorm)]] = fused
    for owner in owners:
        for name, layer in list(owner.named_children()):
            if not isinstance(layer, CONTAINERS):
                set_layer(owner, name, replacements.get(layer) or backend.fuse((layer,)) or layer)
    prepared: Any = root[0]
    prepared.source_weights = [*module.parameters(), *module.buffers()]
    for weight in module.parameters():  # a large model would otherwise stay resident in fp32 too
        release_file_pages(weight)
    return prepared


def is_unmodified(module: nn.Module, allow_training: bool = False) -> bool:
    """Whether no layer of `module` is replaced, tied, hooked or in training mode."""
    layers = [layer for _, layer in module.named_modules(remove_duplicate=False)]
    return (
        all(map(_is_known_layer, layers))
        and (allow_training or not any(map(_is_training, layers)))
        and len(set(layers)) == len(layers)
        and not has_forward_hooks(module)
        # A quantised or sharded weight is a subclass, whose data is not what its dtype says.
        and all(type(weight.detach()) is Tensor for weight in module.parameters())
    )


def copy_module(module: nn.Module, cls: type[nn.Module] | None = None) -> Any:
    """Return a shallow copy of `module` with no hooks, as an instance of `cls` if that is given."""
    copy = object.__new__(cls or type(module))
    nn.Module.__init__(copy)
    vars(copy).update(vars(module) | vars(copy), training=module.training)
    for override in ("forward", "_compiled_call_impl"):  # both are bound to `module`
        vars(copy).pop(override, None)
    for registry in ("_modules", "_parameters", "_buffers"):
        vars(copy)[registry].update(vars(module)[registry])
    return copy


def set_layer(owner: nn.Module, name: str, layer: nn.Module) -> None:
    """Also store `layer` as a plain attribute, which avoids the slow `nn.Module.__getattr__`."""
    owner._modules[name] = vars(owner)[name] = layer


def _is_training(layer: nn.Module) -> bool:
    return layer.training and isinstance(layer, FusableModule | nn.Dropout | nn.BatchNorm1d)


def _is_known_layer(layer: nn.Module) -> bool:
    """A user's subclass, or a layer in place of a dropout, could read a group's intermediates."""
    if not isinstance(layer, FusableModule):
        return type(layer) in KNOWN_LAYERS and getattr(layer, "approximate", "none") == "none"
    is_builtin = type(layer).__module__.partition(".")[0] == __name__.partition(".")[0]
    has_plain_dropout = isinstance(layer._modules.get("dropout"), (*NO_OP_LAYERS, type(None)))
    return (is_builtin or FusableModule in type(layer).__bases__) and has_plain_dropout


def _get_fusion_groups(owner: nn.Module) -> Iterator[FusionGroup]:
    """Yield the groups that `owner` declares, each split at any attention layer within it."""
    for group in owner.get_fusion_groups() if isinstance(owner, FusableModule) else ():
        attention = next((layer for layer in group if isinstance(layer, SelfAttention)), None)
        if attention is None:
            yield tuple(layer for layer in group if not isinstance(layer, FoldedNorm))
            continue
        index = group.index(attention)
        if attention.linear_qkv is not None:
            yield *group[:index], attention.linear_qkv
        yield attention.linear_out, *group[index + 1 :]


def _copy_for_inference(module: nn.Module, dtype: torch.dtype, cls: Any = None) -> Any:
    """Copy the tree of layers, and apply the rewrites that suit every backend."""
    if isinstance(module, NO_OP_LAYERS):
        return Passthrough()
    copy = copy_module(module, cls)
    for name, weight in module.named_parameters(recurse=False):
        copy._parameters[name] = vars(copy)[name] = nn.Parameter(_alias(weight), False)
    for name, buffer in module.named_buffers(recurse=False):
        copy._buffers[name] = _alias(buffer)
    for name, layer in module.named_children():
        is_position = name == "linear_pos" and type(layer) is nn.Linear
        cls = PositionProjection if is_position else None
        set_layer(copy, name, _copy_for_inference(layer, dtype, cls))
    for group in copy.get_fusion_groups() if isinstance(copy, FusableModule) else ():
        _fold_batch_norm(copy, *group[:2])
    if isinstance(copy, SelfAttention):
        _pack_attention(copy, dtype)
    elif isinstance(copy, Subsampling) and type(copy.out) is nn.Linear:
        set_weights(copy.out, copy.get_channels_last_weight(), copy.out.bias)
        copy.is_channels_last = True
    return copy


def _fold_batch_norm(owner: nn.Module, conv: Any, norm: Any = None) -> None:
    if type(conv) is nn.Conv1d and type(norm) is nn.BatchNorm1d and norm.running_var is not None:
        statistics: Any = norm.running_mean, norm.running_var, norm.eps, norm.weight, norm.bias
        for name in [name for name, layer in owner.named_children() if layer is norm]:
            set_weights(conv, *fuse_conv_bn_weights(conv.weight, conv.bias, *statistics))
            set_layer(owner, name, FoldedNorm())


def _pack_attention(attention: SelfAttention, dtype: torch.dtype) -> None:
    """Do once what the layer otherwise does on every call."""
    attention.table_cache = {}
    if hasattr(attention, "pos_bias_u"):
        attention.position_biases = attention.get_position_biases().to(dtype)
        vars(attention)["pos_bias_u"], vars(attention)["pos_bias_v"] = attention.position_biases
    if attention.can_pack_projections():
        set_weights(attention.linear_q, *attention.pack_projections())
        set_layer(attention, "linear_qkv", attention.linear_q)
        for name in ("linear_q", "linear_k", "linear_v"):
            del attention._modules[name], vars(attention)[name]


def set_weights(layer: nn.Module, weight: Tensor, bias: Tensor | None) -> None:
    layer.weight = nn.Parameter(weight, False)
    layer.bias = None if bias is None else nn.Parameter(bias, False)  # type: ignore[assignment]


def _alias(tensor: Tensor) -> Tensor:
    """Return the same memory under another storage, so that reading it is not seen as a write."""
    tensor = tensor.detach()
    is_tracked = tensor.is_cpu or tensor.is_cuda
    return dlpack.from_dlpack(dlpack.to_dlpack(tensor)) if is_tracked else tensor
