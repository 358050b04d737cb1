"""The experiment directory: its finished steps, and the jobs that run in it.

Each step's directory is named after a digest of its settings, which include the names of its
input directories. New settings therefore give that step and all later ones new directories,
and finished work is never overwritten.
"""

import fcntl
import hashlib
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from prob_sparse_conformer.errors import ProbSparseError
from prob_sparse_conformer.recipes import Stage

LOG_TAIL_LINES = 15


class RecipeError(ProbSparseError):
    """A stage cannot run, or has failed."""


def compute_digest(content: Any) -> str:
    serialized = json.dumps(content, sort_keys=True, default=str)
    return hashlib.sha256(serialized.encode()).hexdigest()[:10]


class Workspace:
    def __init__(self, root: Path, first_stage: int = Stage.download):
        self.root = root.resolve()
        self.first_stage = first_stage
        self._jobs: set[subprocess.Popen[bytes]] = set()
        self._lock_fds: tuple[int, ...] = ()

    @contextmanager
    def hold_lock(self) -> Iterator[None]:
        """Jobs inherit the lock, since a trainer may outlive a killed run."""
        self.root.mkdir(parents=True, exist_ok=True)
        with (self.root / ".lock").open("w") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                print(f"waiting for another run, or one of its jobs, to finish in {self.root}")
                fcntl.flock(file, fcntl.LOCK_EX)
            self._lock_fds = (file.fileno(),)
            yield

    def run_step(
        self, stage: Stage, name: str, settings: Mapping[str, Any], build: Callable[[Path], object]
    ) -> Path:
        """Return the finished directory for `settings`. `build` may resume an earlier attempt."""
        directory = self.root / stage.name / f"{name}-{compute_digest(settings)}"
        if not (directory / "done").exists():
            self.require_stage(stage, name)
            print(f"  {self.make_relative(directory)}")
            directory.mkdir(parents=True, exist_ok=True)
            build(directory)
            (directory / "done").write_text(json.dumps(settings, indent=2, default=str))
        return directory

    def require_stage(self, stage: Stage, name: str) -> None:
        """Raise if `--stage` skips the `stage` that builds the missing result `name`."""
        if stage < self.first_stage:
            raise RecipeError(
                f"stage {stage.value} ({stage.name}) has not built {name} with these settings in "
                f"{self.root}; give the options of the earlier run, or use --stage {stage.value}"
            )

    def make_relative(self, path: Path) -> str:
        """Jobs get relative paths, since ESPnet splits a path at any comma or colon in the root."""
        return path.relative_to(self.root).as_posix()

    def run_job(self, arguments: Sequence[object], log: Path, **default_environment: str) -> None:
        """Run `python -m ARGUMENTS`, and append the command and its output to `log`."""
        command = [sys.executable, "-m", *map(str, arguments)]
        with log.open("ab", buffering=0) as file:
            file.write(os.fsencode(f"# {shlex.join(command)}\n"))
            job = subprocess.Popen(
                command,
                cwd=self.root,
                env=default_environment | dict(os.environ),
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                pass_fds=self._lock_fds,
            )
        self._jobs.add(job)
        try:
            status = job.wait()
        finally:
            job.terminate()
            self._jobs.discard(job)
        if status:
            tail = log.read_text(encoding="utf-8", errors="replace").splitlines()[-LOG_TAIL_LINES:]
            raise RecipeError("\n  ".join([f"a job exited with {status}; {log} ends:", *tail]))

    def stop_jobs(self) -> None:
        for job in list(self._jobs):
            job.terminate()
