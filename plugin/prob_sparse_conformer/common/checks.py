"""Checks of a user's settings and installation. Each error names the cause and what would work."""

import difflib
import importlib.util
import math
from collections.abc import Collection, Iterable

from prob_sparse_conformer.errors import ModelError, OptionError

MAX_LISTED_OPTIONS = 60  # ESPnet's commands have more options than anyone would read


def is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def require(name: str, value: object, is_allowed: bool, allowed: str) -> None:
    if not is_allowed:
        raise OptionError(f"{name} must be {allowed}, not {value!r}")


def require_count(name: str, value: object, minimum: int) -> None:
    is_allowed = type(value) is int and value >= minimum
    require(name, value, is_allowed, f"a whole number of at least {minimum}")


def require_choice(name: str, value: object, choices: Iterable[object]) -> None:
    choices = tuple(choices)
    names = ["null" if choice is None else str(choice).lower() for choice in choices]
    allowed = names[0] if len(names) == 1 else f"one of {', '.join(names)}"
    require(name, value, value in choices, allowed)


def require_known(names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            guess = difflib.get_close_matches(str(name), known, n=1)
            hint = f" (did you mean {guess[0]}?)" if guess else ""
            listed = (
                f"; the options are {', '.join(known)}" if len(known) <= MAX_LISTED_OPTIONS else ""
            )
            raise OptionError(f"unknown option {name}{hint}{listed}")


def require_package(package: str, extra: str, purpose: str) -> None:
    if importlib.util.find_spec(package) is None:
        raise ModelError(f"{purpose} needs {package}: pip install 'prob-sparse-conformer[{extra}]'")


def require_onnx(purpose: str) -> None:
    for package in ("onnx", "onnx_ir", "onnxruntime", "onnxscript"):
        require_package(package, "onnx", purpose)
