"""Copy the configs (conf/) and the recipes (egs/) into a directory."""

import argparse
import filecmp
import os
import shutil
import sysconfig
from pathlib import Path

from prob_sparse_conformer.errors import ProbSparseError

DIRECTORIES = ("conf", "egs")
# What running a recipe, or this command, leaves beside it in a checkout.
GENERATED = {"__pycache__", "exp", ".commands"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="DIR", type=Path, help="created if it does not exist")


def run(args: argparse.Namespace) -> int:
    print(*copy_recipes(args.directory), sep="\n")
    return 0


def find_recipes_root() -> Path:
    """Return the parent of conf/ and egs/: the installed package, or the root of a checkout."""
    package = Path(__file__).parents[1]
    return package if (package / "conf").is_dir() else package.parents[1]


def copy_recipes(destination: Path) -> list[Path]:
    """Copy conf/ and egs/ into `destination`, or nothing if that would overwrite an edit."""
    from prob_sparse_conformer.storage.staging import write_atomically

    root = find_recipes_root()
    sources = {
        destination / file.relative_to(root): file
        for directory in DIRECTORIES
        for file in sorted((root / directory).rglob("*"))
        if file.is_file() and GENERATED.isdisjoint(file.relative_to(root).parts)
    }
    # An empty file holds no edit, and is what a copy onto a full disk may have left.
    existing = [copy for copy in sources if copy.exists() and copy.stat().st_size]
    edited = [str(copy) for copy in existing if not filecmp.cmp(sources[copy], copy, shallow=False)]
    if edited:
        raise ProbSparseError(
            f"nothing was copied, because these files would be overwritten: {', '.join(edited)}"
        )
    for copy in sources.keys() - existing:
        copy.parent.mkdir(parents=True, exist_ok=True)
        with write_atomically(copy) as partial_path:
            shutil.copy(sources[copy], partial_path)
    # egs/prob-sparse.sh reads this when no environment is activated.
    with write_atomically(destination / "egs/.commands") as partial_path:
        partial_path.write_bytes(os.fsencode(sysconfig.get_path("scripts")))
    return list(sources)
