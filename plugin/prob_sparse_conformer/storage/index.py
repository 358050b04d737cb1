"""The JSON index that lists the files of a directory that one of our commands wrote."""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from prob_sparse_conformer.common.checks import require_choice
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.storage.records import read_mapping, write_json

INDEXES = {"convert": "prob_sparse.json", "export": "export.json", "evaluate": "evaluation.json"}
MANIFEST = INDEXES["convert"]
MANIFEST_VERSION = 1
CONFIG = "config.yaml"  # users may change a converted model's options in it
WEIGHTS = {"espnet": "model.pth", "funasr": "model.pt"}


@dataclass(frozen=True)
class Source:
    """The model that a directory was made from. Its path is omitted, since it may be published."""

    kind: str  # espnet, funasr or parakeet
    hub_id: str | None = None
    license: str | None = None


@dataclass(frozen=True)
class Manifest:
    """The index of a converted directory."""

    toolkit: str
    decoders: list[str]
    files: list[str]  # every file of the model, apart from the manifest itself
    source: Source

    def write(self, directory: Path) -> None:
        write_index(asdict(self), directory / MANIFEST, MANIFEST_VERSION)


def read_manifest(directory: Path) -> Manifest | None:
    """Return None if `convert` did not write the directory. Refuse one that is incomplete."""
    if not (directory / MANIFEST).is_file():
        return None
    with open_index(directory / MANIFEST, MANIFEST_VERSION) as content:
        require_choice("toolkit", content["toolkit"], WEIGHTS)
        source = Source(**content["source"])
        return Manifest(content["toolkit"], content["decoders"], content["files"], source)


def write_index(content: Mapping[str, Any], path: Path, version: int) -> None:
    write_json({"format_version": version, **content}, path)


@contextmanager
def open_index(path: Path, version: int) -> Iterator[dict[str, Any]]:
    """Yield the content of an index, and then check that all its `files` are in the directory.

    If the caller's block raises KeyError, TypeError or ValueError, `path` is reported as damaged.
    """
    directory = path.parent
    try:
        content = dict(json.loads(path.read_bytes()))
        content.pop("checksums", None)
        if (stored_version := content.pop("format_version")) != version:
            raise ModelError(
                f"{directory} is in format {stored_version}, and this release reads {version}: "
                "upgrade prob-sparse-conformer"
            )
        yield content
        foreign = [name for name in content["files"] if Path(name).name != name]
    except (ValueError, KeyError, TypeError) as error:
        raise ModelError(f"{path} is damaged: {error!r}") from error
    if foreign:
        raise ModelError(f"{path} lists files that are not in its directory: {foreign}")
    if missing := [name for name in content["files"] if not (directory / name).is_file()]:
        raise ModelError(f"{directory} is incomplete: it lacks {', '.join(missing)}")


def is_external_link(file: Path) -> bool:
    """Whether `file` links to something outside its directory, which may be a private file.

    A snapshot in Hugging Face's cache is made of links into the cache's own `blobs`.
    """
    directory = file.parent.resolve()
    caches = directory.parents[1:3] if directory.parent.name == "snapshots" else ()
    roots = [directory, *(cache / "blobs" for cache in caches)]
    return not any(Path(os.path.realpath(file)).is_relative_to(root) for root in roots)


def add_checksums(directory: Path, command: str) -> None:
    """Add the checksum of every file in `directory` to the index of `command`, or a new one."""
    index = directory / INDEXES[command]
    content = read_mapping(index) if index.exists() else {}
    files = sorted(path for path in directory.rglob("*") if path.is_file() and path != index)
    checksums = {path.relative_to(directory).as_posix(): compute_checksum(path) for path in files}
    write_json(content | {"checksums": checksums}, index)


def find_foreign_path(directory: Path, command: str) -> Path | None:
    """Return the first path that `command` did not write, or whose checksum has changed."""
    written = _read_checksums(directory / INDEXES[command])
    subdirectories = {parent.as_posix() for name in written for parent in Path(name).parents}

    def is_listed(path: Path) -> bool:
        name = path.relative_to(directory).as_posix()
        # Running an export's script leaves bytecode behind.
        if fnmatch(name, "portable/__pycache__/*.pyc") or name == "portable/__pycache__":
            return "portable" in subdirectories and not path.is_symlink()
        if path.is_symlink() or not path.is_file():
            return name in subdirectories and not path.is_symlink()
        if name not in written:
            return False
        return name == CONFIG or written[name] is None or written[name] == compute_checksum(path)

    return next((path for path in directory.rglob("*") if not is_listed(path)), None)


def _read_checksums(index: Path) -> dict[str, str | None]:
    """Return the checksum of each file by its relative path, or {} if `index` is invalid."""
    with suppress(ModelError, KeyError, TypeError):
        return read_mapping(index)["checksums"] | {index.name: None}
    return {}


def compute_checksum(path: Path, algorithm: str = "sha256") -> str:
    digest = hashlib.new(algorithm, usedforsecurity=False)
    with path.open("rb") as file:
        while data := file.read(2**20):
            digest.update(data)
    return digest.hexdigest()
