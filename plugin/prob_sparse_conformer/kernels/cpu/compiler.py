"""Compiling a function to machine code, and keeping that on disk."""

import ctypes
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from prob_sparse_conformer.errors import OptionError
from prob_sparse_conformer.kernels.cpu.products import TILE_NAME

Entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

_code_owners: list[object] = []


def compile_function(function: Callable[..., None], name: str, *argument_types: Any) -> int:
    """Return the address of `function`'s code. `name` identifies it in the cache."""
    if numba.config.DISABLE_JIT:
        raise OptionError("NUMBA_DISABLE_JIT is set, but CPU inference needs Numba's compiler")
    # Numba names its cache after the function, and would notice a change to one file only.
    sources = sorted(Path(__file__).parent.glob("*.py"))
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()
    function.__qualname__ = f"{name}_{TILE_NAME}_{digest[:12]}"
    with global_compiler_lock:
        address, owner = _load_or_compile(function, types.void(*argument_types))
    _code_owners.append(owner)
    return address


def _load_or_compile(function: Callable[..., None], signature: Any) -> tuple[int, object]:
    """The address of `function`'s machine code, and the object that keeps that code alive."""
    # Before it reads its cache, Numba imports all of its compiler and SciPy. Ours need neither.
    context = cpu_target.target_context.subtarget(refresh=lambda: None)
    try:
        if cached := _load_cached(FunctionCache(function), signature, context):
            name = cached.fndesc.llvm_cfunc_wrapper_name
            return cached.library.get_pointer_to_function(name), cached
        compiled = numba.cfunc(signature, cache=True, _nrt=False)(function)
    except (RuntimeError, OSError):  # no cache directory is writable, or the disk is full
        compiled = numba.cfunc(signature, _nrt=False)(function)
    return compiled.address, compiled


def _load_cached(function_cache: Any, signature: Any, context: Any) -> Any:
    """Return the cached overload, or None. A damaged entry is discarded."""
    try:
        return function_cache.load_overload(signature, context)
    except Exception:  # unpickling a damaged file can raise any exception
        function_cache.flush()
        return None
