"""Caches a module's inference copy for as long as its layers and weights are unchanged.

A tensor's version misses writes through `.data` and writes in inference mode. So each weight's
storage is marked copy-on-write, with no other owner: the first write through any view of it clears
the mark, and copies nothing. Memory that PyTorch does not manage alone is compared with a copy.
"""

import operator
import threading
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from itertools import chain, starmap
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from prob_sparse_conformer.common.memory import release_file_pages
from prob_sparse_conformer.modeling.hooks import GLOBAL_FORWARD_HOOKS

REGISTRIES = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")

Prepared = TypeVar("Prepared", bound=nn.Module)

_is_marked: Callable[[Tensor], bool] = torch._C._is_cow_tensor  # type: ignore[attr-defined]
_get_storage_address: Callable[[Tensor], int] = torch._C._data_address  # type: ignore[attr-defined]
_snapshots: "weakref.WeakSet[Snapshot]" = weakref.WeakSet()
_build_lock = threading.RLock()


class WeightCacheMixin(nn.Module):
    """The cache follows `load_state_dict`, `.to()`, optimiser steps, in-place edits and hooks."""

    is_frozen = False  # set by an owner that never changes the module, to skip the check

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._cache = _Cache()

    def can_cache(self) -> bool:
        """False in a trace, and in a replica of `DataParallel`, which lasts for one call.

        A replica has no `parameters()`, and shares its cache with those on the other devices.
        """
        is_traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        return not (is_traced or getattr(self, "_is_replica", False))

    def get_prepared(self, build: Callable[[Any, Any], Prepared], backend: Hashable) -> Prepared:
        """Return `build(self, backend)`, which calls `prepare_for_inference` on some layers."""
        if not self.can_cache():
            return build(self, backend)
        key = build, backend
        if (prepared := self._look_up(key)) is not None:
            return prepared
        with _build_lock, torch.inference_mode(False), torch.no_grad():
            if (prepared := self._look_up(key)) is None:  # or another thread has just built it
                self._cache.entry = None  # free the old copy before allocating the new one
                for other in _snapshots:  # marking a shared weight again would hide a write
                    other.is_stale = other.is_stale or not other.are_marked()
                prepared = build(self, backend)
                for device in {x.device for x in self.parameters() if x.is_cuda}:
                    torch.cuda.current_stream(device).synchronize()  # other streams will read it
                snapshot = None if self.is_frozen else Snapshot(self, prepared)
                self._cache.entry = key, prepared, snapshot
        return prepared

    def peek_prepared(self, build: Callable[[Any, Any], Prepared], backend: Hashable) -> Any:
        """Return what `get_prepared` last did, or None. It is unchecked, and may be stale."""
        cached_key, prepared, _ = self._cache.entry or (None, None, None)
        return prepared if cached_key == (build, backend) else None

    def _look_up(self, key: object) -> Any:
        cached_key, prepared, snapshot = self._cache.entry or (None, None, None)
        return prepared if cached_key == key and (snapshot is None or snapshot.is_valid()) else None

    def train(self, mode: bool = True) -> Any:
        if mode:
            self._cache.entry = None
        return super().train(mode)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_frozen or any(weight.is_cuda for weight in self.parameters()):
            self._cache.entry = self._cache.training = None  # so `.cpu()` frees the GPU's memory
        return super()._apply(*args, **kwargs)


class _Cache:
    entry: "tuple[object, nn.Module, Snapshot | None] | None" = None
    training: Any = None  # an encoder's `TrainingGraphs`

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()  # copies start empty: packed weights cannot be pickled


class Snapshot:
    """The state of `root`, in flat lists, since traversing its modules would be much slower."""

    def __init__(self, root: nn.Module, prepared: nn.Module) -> None:
        layers = list(root.modules())
        self.layers, self.classes = layers[1:], list(set(map(type, layers)))
        # The root's attributes hold this snapshot, and each pass reads them anyway. A hooked layer
        # runs unprepared, and pruning's hook sets one of its attributes on every pass.
        unhooked = [x for x in self.layers if not (x._forward_hooks or x._forward_pre_hooks)]
        self.dicts: list[Any] = [*GLOBAL_FORWARD_HOOKS, *map(vars, unhooked)]
        self.dicts += [vars(layer)[name] for layer in layers for name in REGISTRIES]
        self.sizes = list(map(len, self.dicts))
        self.views = [entries.values() for entries in self.dicts if entries]
        self.objects = list(self._list_objects())

        tensors = [x for x in (*root.parameters(), *root.buffers()) if type(x.detach()) is Tensor]
        self.tensors = [x for x in tensors if x.is_cpu or x.is_cuda]
        self.retained = [x.detach() for x in self.tensors]  # `.data =` leaves these as they are
        self.versioned = [x for x in tensors if not (x.is_cpu or x.is_cuda or x.is_inference())]
        self.identities = self._list_identities()

        self.marked: list[Tensor] = []
        self.compared: list[tuple[Tensor, Tensor]] = []
        sources = chain(*(getattr(x, "source_weights", ()) for x in prepared.modules()))
        for tensor in (x for x in sources if x.is_cpu or x.is_cuda):
            if _try_mark(tensor):
                self.marked.append(tensor)
            else:  # as integers, NaN equals itself
                bits = tensor.detach().view(getattr(torch, f"int{8 * tensor.element_size()}"))
                self.compared.append((bits, bits.clone()))
        self.is_stale = False
        _snapshots.add(self)

    def is_valid(self) -> bool:
        return (
            not self.is_stale
            and list(map(len, self.dicts)) == self.sizes
            and all(map(operator.is_, self._list_objects(), self.objects))
            and self._list_identities() == self.identities
            and all(map(Tensor.is_set_to, self.tensors, self.retained))
            and self.are_marked()
            and all(starmap(torch.equal, self.compared))
        )

    def are_marked(self) -> bool:
        return all(map(_is_marked, self.marked))

    def _list_objects(self) -> Iterator[object]:
        forwards = map(operator.attrgetter("forward"), self.classes)
        return chain(forwards, map(type, self.layers), *self.views)

    def _list_identities(self) -> list[int]:
        return [*map(_get_storage_address, self.tensors), *(x._version for x in self.versioned)]


def take_ownership(module: nn.Module) -> None:
    """Copy weights that were loaded by assignment into memory whose writes can be tracked."""
    for weight in module.parameters():
        if not weight.untyped_storage().resizable():
            loaded, weight.data = weight.data, weight.data.clone()
            release_file_pages(loaded)


def _try_mark(tensor: Tensor) -> bool:
    """Mark the storage of `tensor`, unless NumPy, a file or another process can write to it."""
    # On a CPU, batch norm opens its statistics for writing even in eval, and comparing is cheap.
    is_cpu_buffer = tensor.is_cpu and not isinstance(tensor, nn.Parameter)
    if not is_cpu_buffer and tensor.untyped_storage().resizable():
        with suppress(RuntimeError):  # its allocator is not PyTorch's own
            torch._lazy_clone(tensor.detach())
            return True
    return False
