"""Helpers for wrapping a toolkit's functions. Every program that uses a toolkit imports this."""

import functools
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from prob_sparse_conformer.errors import OptionError
from prob_sparse_conformer.models.registry import ENCODER_SPECS, LAYER_TYPE

SUPPORTED_SETTINGS = "; or ".join(
    f"use `encoder: {spec.name}`, or the stock {spec.title} with "
    f"`{spec.layer_type_key}: {LAYER_TYPE}`"
    for spec in ENCODER_SPECS
    if spec.layer_type_key
)


def wrap(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replace `owner.name` with the decorated function, whose first argument is the original."""
    member = inspect.getattr_static(owner, name)
    stock = getattr(member, "__func__", member)

    def replace(function: Callable[..., Any]) -> None:
        @functools.wraps(stock)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return function(stock, *args, **kwargs)

        vars(wrapper).update(__signature__=inspect.signature(stock))  # for `getfullargspec`
        setattr(owner, name, wrapper if member is stock else type(member)(wrapper))

    return replace


def wrap_everywhere(module: Any, name: str, function: Callable[..., Any]) -> None:
    """Like `wrap`, and also rebind `name` in every module that has already imported it."""
    stock = getattr(module, name)
    wrap(module, name)(function)
    for importer in list(sys.modules.values()):
        # A static lookup, because asking a lazy module for an attribute would import it.
        if inspect.getattr_static(importer, name, None) is stock:
            vars(importer)[name] = getattr(module, name)


def check_safely(predicate: Callable[[], object]) -> bool:
    """Whether a call concerns this plugin. One with unexpected arguments does not."""
    try:
        return bool(predicate())
    except Exception:
        return False


def is_converted(directory: str | Path) -> bool:
    """Whether `convert` wrote `directory`."""
    return Path(directory, "prob_sparse.json").is_file()


def make_unsupported_error(component: str, advice: str = SUPPORTED_SETTINGS) -> OptionError:
    return OptionError(f"{component} does not support prob-sparse attention; {advice}")
