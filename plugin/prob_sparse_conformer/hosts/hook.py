"""The import hook, which passes a toolkit's modules to that toolkit's adapter as they load.

Neither toolkit has plugin entry points, so prob_sparse_conformer.pth installs this at every Python
start-up. It must therefore import nothing that Python has not loaded already.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

SWITCH = "PROB_SPARSE_HOOK"
# A toolkit's top-level package, and the subpackage of `hosts` that holds its adapter.
TOOLKITS = {"espnet2": "espnet", "espnet3": "espnet", "funasr": "funasr"}

# The function to call with each module once it has loaded. `load_adapter` fills this in.
callbacks: "dict[str, Callable[[ModuleType], None]]" = {}


def is_switched_off() -> bool:
    return os.environ.get(SWITCH, "").lower() in ("0", "off", "false", "no")


def install_at_start_up() -> None:
    if not is_switched_off():
        register()


def register() -> None:
    """Make the encoder known to ESPnet and FunASR, whether they are imported yet or not.

    A normal install does this by itself. Call it where Python reads no .pth file: after
    `pip install --target`, on PYTHONPATH, or in a frozen program. A second call does nothing.
    """
    if any(isinstance(finder, Finder) for finder in sys.meta_path):
        return
    loaded_modules = dict(sys.modules)
    sys.meta_path.insert(0, Finder())
    for package in TOOLKITS.keys() & loaded_modules:
        load_adapter(package)
    for name, callback in callbacks.items():
        if name in loaded_modules:
            callback(loaded_modules[name])


def load_adapter(package: str) -> None:
    from contextlib import suppress
    from importlib import import_module

    with suppress(ImportError):  # a broken install of this package must not break the toolkit
        adapter = import_module(f"{__package__}.{TOOLKITS[package]}.adapter").adapter
        callbacks.update(dict.fromkeys(adapter.patches, adapter.patch_module))


class Finder:
    """Delegates to Python's other finders, and wraps the loaders of the modules that we patch."""

    def __init__(self) -> None:
        self.pending: set[str] = set()  # Python holds its import lock while it calls a finder

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if not (name in TOOLKITS or name in callbacks) or name in self.pending:
            return None
        from importlib.util import find_spec

        self.pending.add(name)
        try:
            spec: Any = find_spec(name)
        finally:
            self.pending.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = PatchingLoader(spec, spec.loader)
        return spec


class PatchingLoader:
    """Executes a module with its original loader, and then patches it."""

    def __init__(self, spec: "ModuleSpec", loader: "Any") -> None:
        self.spec, self.loader = spec, loader

    def __getattr__(self, name: str) -> object:
        return getattr(self.loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        name = self.spec.name
        module.__loader__ = self.spec.loader = self.loader
        if name in TOOLKITS:  # first, because FunASR's __init__ imports the modules that we patch
            load_adapter(name)
        self.loader.exec_module(module)
        if name in callbacks:
            callbacks[name](module)
