"""The base class of the adapters, which declare every change that we make to a toolkit.

A patch either adds a name to a registry, or wraps a callable that a config could pass our name to.
A wrapper keeps the signature, and passes any other call straight through. The rest of this package
is imported, and the toolkit's version is checked, only when `resolve` is first called.
"""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, ClassVar

from prob_sparse_conformer.errors import OptionError
from prob_sparse_conformer.hosts.patching import make_unsupported_error, wrap
from prob_sparse_conformer.models.registry import (
    ENCODER_SPECS,
    EncoderSpec,
    get_sparse_prefixes,
    has_layer_type,
)

Patch = Callable[[ModuleType], None]


class ToolkitAdapter(ABC):
    name: ClassVar[str]  # of the toolkit's distribution, and of its subpackage in `hosts`
    package: ClassVar[str]  # the one that has `__version__`
    tested_versions: ClassVar[tuple[str, str]]  # the oldest and the newest release that CI runs
    # These ignore our layer type, or fail on a bare assertion. Any other raises its own error.
    unsupported_encoders: ClassVar[tuple[str, ...]]

    def __init__(self) -> None:
        self.patches: dict[str, Patch] = self.declare_patches() | {
            spec.get_stock_module(self.name): partial(self.add_layer_type, spec)
            for spec in ENCODER_SPECS
            if spec.layer_type_key
        }
        self.patch_errors: dict[str, Exception] = {}  # reported only to a program that names us
        self.is_active = False  # whether the program has named our encoder or layer type

    @abstractmethod
    def declare_patches(self) -> dict[str, Patch]:
        """The toolkit's modules by name, and the method that patches each once it has loaded."""

    def patch_module(self, module: ModuleType) -> None:
        try:
            self.patches[module.__name__](module)
        except Exception as error:  # whatever went wrong, the toolkit's own import must succeed
            self.patch_errors[module.__name__] = error

    def resolve(self, location: str) -> Any:
        """Import this package's `module:name`. The first call also patches the weight loaders."""
        try:
            if not self.is_active:
                self.require_supported_version()
                resolve_name(f"{__package__}.{self.name}.loading:patch_loaders")()
                self.is_active = True
            return resolve_name(f"prob_sparse_conformer.{location}")
        except (ImportError, AttributeError) as error:
            if self.name not in str(error):  # the missing module or attribute is not the toolkit's
                raise
            raise self.make_version_error(f": {error}") from error

    def has_sparse_encoder(self, model: object) -> bool:
        return self.is_active and bool(get_sparse_prefixes(model))

    def get_version(self) -> str:
        return str(getattr(sys.modules.get(self.package), "__version__", "of unknown version"))

    def require_supported_version(self) -> None:
        """A release newer than `tested_versions` is accepted as long as every patch applied."""
        from packaging.version import InvalidVersion, Version

        with suppress(InvalidVersion):  # ESPnet reports 0.0.0 when it does not know its version
            if Version("0") < Version(self.get_version()) < Version(self.tested_versions[0]):
                raise self.make_version_error()
        for module, error in self.patch_errors.items():
            raise self.make_version_error(f": patching {module} failed ({error})") from error

    def make_version_error(self, cause: str = "") -> OptionError:
        return OptionError(
            f"prob-sparse-conformer supports {self.name} {' to '.join(self.tested_versions)}, "
            f"and cannot run on {self.name} {self.get_version()}{cause}"
        )

    def add_layer_type(self, spec: EncoderSpec, module: ModuleType) -> None:
        @wrap(getattr(module, spec.stock_class), "__init__")
        def construct(stock: Callable[..., None], /, *args: Any, **conf: Any) -> None:
            if has_layer_type(conf):
                construct_sparse = self.resolve("hosts.encoders:construct_with_layer_type")
                stock = partial(construct_sparse, spec, stock)
            stock(*args, **conf)

    def reject_layer_type(self, candidates: Iterable[object]) -> None:
        """Make each of `unsupported_encoders` among `candidates` raise on our layer type."""

        def construct(stock: Callable[..., None], encoder: Any, /, *args: Any, **conf: Any) -> None:
            if has_layer_type(conf):
                raise make_unsupported_error(type(encoder).__name__)
            stock(encoder, *args, **conf)

        for encoder_class in {candidate for candidate in candidates if isinstance(candidate, type)}:
            if encoder_class.__name__ in self.unsupported_encoders:
                wrap(encoder_class, "__init__")(construct)
