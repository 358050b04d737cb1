"""Write a directory or a file atomically, and replace only what the same command wrote.

A directory is written as `.NAME.partial-XXXX/new` beside its destination, because only a rename
within one file system is atomic. The directory that it replaces is first renamed to `old` there.
The run holds a lock in that scratch directory, so later runs can tell if it is stale.
"""

import hashlib
import os
import shutil
import signal
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from prob_sparse_conformer.errors import ProbSparseError
from prob_sparse_conformer.storage.index import add_checksums, find_foreign_path

SCRATCH_INFIX = ".partial-"


def require_replaceable(
    destination: Path, command: str, overwrite: bool = False, sources: Iterable[Path] = ()
) -> None:
    """Refuse a `destination` that `command` (convert, export or evaluate) may not or cannot write.

    It must be new or empty. With `overwrite`, it may also hold what the same command wrote,
    unless that includes one of `sources`, the run's inputs.
    """
    target = destination.resolve()
    _remove_stale_scratch(target.parent)
    if target.exists():
        if not target.is_dir():
            raise ProbSparseError(f"{destination} is a file; name a directory")
        if not overwrite and any(target.iterdir()):
            raise ProbSparseError(
                f"{destination} exists; name a new directory, or pass --overwrite"
            )
        for protected in (*sources, Path.cwd(), Path.home()):
            if protected.resolve().is_relative_to(target):
                raise ProbSparseError(
                    f"replacing {destination} would delete {protected}; name a new directory"
                )
        if foreign := find_foreign_path(destination, command):
            raise ProbSparseError(
                f"replacing {destination} would delete {foreign}, which {command} did not write "
                "or which has changed since; move it away, or name a new directory"
            )
        if target.stat().st_dev != target.parent.stat().st_dev:  # it could not be renamed
            raise ProbSparseError(f"{destination} is a mount point; name a directory inside it")
    nearest = next(parent for parent in target.parents if parent.exists())
    for directory in (nearest, target) if target.exists() else (nearest,):
        with (
            _name_path_in_errors(destination),
            tempfile.TemporaryFile(dir=directory, buffering=0) as probe,
        ):
            probe.write(b"\0")


@contextmanager
def stage_directory(
    destination: Path,
    command: str,
    overwrite: bool = False,
    sources: Iterable[Path] = (),
    size: int = 0,
) -> Iterator[Path]:
    """Yield an empty directory, which becomes `destination` if the block succeeds.

    The disk must have `size` bytes free. The other arguments are those of `require_replaceable`.
    """
    sources, target = tuple(sources), destination.resolve()
    require_replaceable(destination, command, overwrite, sources)
    target.parent.mkdir(parents=True, exist_ok=True)
    if (free := shutil.disk_usage(target.parent).free) < size:
        raise ProbSparseError(
            f"cannot write {destination}: it needs {size:,} bytes, and its disk has {free:,} free"
        )
    with ExitStack() as stack:
        stack.enter_context(_unwind_on_sigterm())
        scratch = Path(tempfile.mkdtemp(prefix=f".{target.name}{SCRATCH_INFIX}", dir=target.parent))
        stack.enter_context(_lock_scratch(scratch))
        (new := scratch / "new").mkdir()
        with _name_path_in_errors(destination, only_if_unnamed=True):
            yield new
            add_checksums(new, command)
        require_replaceable(destination, command, overwrite, sources)  # it may have changed since
        if target.exists():
            target.rename(scratch / "old")
        new.rename(target)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which replaces `path` only if the block finishes."""
    # `path.name` may already have the maximum length. Libraries choose a format by the suffix.
    digest = hashlib.sha256(os.fsencode(path.name)).hexdigest()[:16]
    partial = path.with_name(f"{SCRATCH_INFIX}{digest}{path.suffix[:16]}")
    try:
        with _name_path_in_errors(path, only_if_unnamed=True):
            yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextmanager
def _lock_scratch(scratch: Path) -> Iterator[None]:
    """Lock `scratch`, and delete it afterwards. Raises `TimeoutError` if it is in use."""
    new, old = scratch / "new", scratch / "old"
    lock = FileLock(scratch / "lock", blocking=False)
    lock.acquire()
    try:
        yield
    finally:
        if old.exists() and new.exists():  # the run stopped between its two renames
            old.rename(scratch.with_name(scratch.name[1:].rpartition(SCRATCH_INFIX)[0]))
        lock.release()
        shutil.rmtree(scratch, ignore_errors=True)


def _remove_stale_scratch(parent: Path) -> None:
    for scratch in parent.glob(f".*{SCRATCH_INFIX}{'?' * 8}"):
        with suppress(OSError):  # it belongs to a live run, or to another user
            names = {path.name for path in scratch.iterdir()} - {"lock"}
            # A run makes `new` only once it has the lock, so an empty one may be in use.
            if names and names <= {"new", "old"} and not scratch.is_symlink():
                with _lock_scratch(scratch):
                    pass


@contextmanager
def _unwind_on_sigterm() -> Iterator[None]:
    """By default, SIGTERM ends Python without running any `finally` block."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    with ExitStack() as stack:
        if is_main_thread and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, signal.SIG_DFL)
        yield


@contextmanager
def _name_path_in_errors(destination: Path, only_if_unnamed: bool = False) -> Iterator[None]:
    """Add `destination` to an `OSError`, since one from a full disk has no `filename`."""
    try:
        yield
    except OSError as error:
        if only_if_unnamed and error.filename:
            raise
        raise ProbSparseError(f"cannot write {destination}: {error.strerror or error}") from error
