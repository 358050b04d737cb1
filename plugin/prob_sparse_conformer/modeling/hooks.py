"""Detects the hooks and overrides through which a user's code observes a layer."""

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

GLOBAL_FORWARD_HOOKS = (torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks)
GLOBAL_BACKWARD_HOOKS = (
    torch_module._global_backward_hooks,
    torch_module._global_backward_pre_hooks,
)


def has_forward_hooks(module: nn.Module) -> bool:
    """Whether a hook, or a patched `forward`, would run with any of the layers of `module`."""
    return any(GLOBAL_FORWARD_HOOKS) or any(
        layer._forward_hooks or layer._forward_pre_hooks or _has_patched_forward(layer)
        for layer in module.modules()
    )


def can_bypass(layer: nn.Module) -> bool:
    """Whether using the weights of `layer` is indistinguishable from calling it."""
    return (
        type(layer.weight) in (nn.Parameter, Tensor)
        and not has_forward_hooks(layer)
        and not (layer._backward_hooks or layer._backward_pre_hooks or any(GLOBAL_BACKWARD_HOOKS))
    )


def _has_patched_forward(layer: nn.Module) -> bool:
    if torch.compiler.is_compiling():  # it cannot trace where a class's method was defined
        return "forward" in vars(layer)
    defined_in = getattr(type(layer).forward, "__globals__", {}).get("__name__")
    return "forward" in vars(layer) or all(c.__module__ != defined_in for c in type(layer).mro())
