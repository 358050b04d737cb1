"""Spread recordings over a Dask cluster. Workers read the audio, and send back only results."""

import shlex
import sys
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache, partial
from itertools import takewhile
from pathlib import Path

from distributed import Client, Future, KilledWorker, TimeoutError, wait

from prob_sparse_conformer.audio.recordings import Recording
from prob_sparse_conformer.common import progress
from prob_sparse_conformer.errors import ProbSparseError
from prob_sparse_conformer.pipeline.transcription import GROUP_RECORDINGS, Failure, Success

TASK_BYTES = 2**23  # about 8 minutes of FLAC
TASKS_PER_THREAD = 2  # that are unfinished, so that a worker never waits for the client
FUTURES_PER_THREAD = 64  # with those whose results wait for an earlier task

Results = Sequence[Success | Failure]  # of one recording
Transcribe = Callable[[Sequence[Recording]], Iterable[Results]]
Warn = Callable[[str], object]
Load = Callable[[Warn], Transcribe]

_load_lock = threading.Lock()


@dataclass(frozen=True)
class _Run:
    """Hashed by `id`, which keys the workers' caches: a model may change between two runs."""

    load: Load = field(compare=False)
    directory: Path = field(default_factory=Path.cwd)
    id: uuid.UUID = field(default_factory=uuid.uuid4)


def transcribe_on_cluster(
    address: str, load: Load, recordings: Sequence[Recording], in_order: bool, warn: Warn
) -> Iterator[Results]:
    """Yield each recording's results. Each worker process calls `load`, which is pickled, once."""
    try:
        client = Client(address)
    except (OSError, ValueError) as error:
        raise ProbSparseError(f"cannot connect to a Dask scheduler at {address}: {error}") from None
    submit = partial(client.submit, _run_task, _Run(load), pure=False)
    warn_once = cache(warn)  # every task returns the warnings of `load`
    remaining, tasks = deque(recordings), dict[Future, list[Recording]]()
    try:
        if not client.nthreads():
            progress.write_text(f"Waiting for a worker to join {address}\n", sys.stderr)
        while remaining or tasks:
            thread_count = sum(client.nthreads().values()) or 1
            running = [future for future in tasks if not future.done()]
            while (
                remaining
                and len(running) < TASKS_PER_THREAD * thread_count
                and len(tasks) < FUTURES_PER_THREAD * thread_count
            ):
                # Tasks shrink towards the end, so that the workers finish together.
                batch = _pop_batch(remaining, len(remaining) // (4 * thread_count))
                running.append(future := submit(batch))
                tasks[future] = batch
            if not (done := list((takewhile if in_order else filter)(Future.done, tasks))):
                with suppress(TimeoutError):  # then count the workers again
                    wait(running, timeout=1, return_when="FIRST_COMPLETED")
            for future in done:
                yield from _get_results(future, tasks.pop(future), submit, warn_once)
    except (CancelledError, OSError) as error:
        raise ProbSparseError(f"the run on {address} was interrupted: {error}") from None
    finally:
        client.close()


def _pop_batch(remaining: deque[Recording], max_count: int) -> list[Recording]:
    """Segments of one file stay in one batch, so that the file is decoded once."""
    batch: list[Recording] = []
    size, max_count = 0, min(max(1, max_count), GROUP_RECORDINGS)
    while remaining and len(batch) < max_count and size < TASK_BYTES:
        origin = remaining[0].origin
        with suppress(OSError, ValueError):
            size += Path(origin).stat().st_size
        while remaining and remaining[0].origin == origin:
            batch.append(remaining.popleft())
    return batch


def _get_results(
    future: Future, batch: list[Recording], submit: Callable[..., Future], warn: Warn
) -> Iterator[Results]:
    """Dask reruns the tasks of a dead worker, and raises `KilledWorker` if several die on one."""
    try:
        warnings, results = future.result()
    except KilledWorker:
        if (middle := len(batch) // 2) == 0:
            yield [Failure(batch[0].key, f"{batch[0].key}: every worker that ran it died")]
        for half in (batch[:middle], batch[middle:]) if middle else ():
            yield from _get_results(submit(half), half, submit, warn)
        return
    for warning in warnings:
        warn(warning)
    yield from results


@lru_cache(maxsize=2)
def _load_once(run: _Run) -> tuple[list[str], Transcribe]:
    warnings: list[str] = []
    return warnings, run.load(warnings.append)


def _run_task(run: _Run, batch: list[Recording]) -> tuple[list[str], list[Results]]:
    """Paths are relative to the client's directory. `chdir` would affect a worker's other tasks."""
    with _load_lock:
        warnings, transcribe = _load_once(run)
    prefix = f"cd {shlex.quote(str(run.directory))} || exit; "
    resolved = [
        replace(
            item, path=run.directory / item.path, command=item.command and prefix + item.command
        )
        for item in batch
    ]
    origins = {new.key: (new.origin, old.origin) for new, old in zip(resolved, batch, strict=True)}
    return warnings, [
        [_restore_origin(result, *origins[result.key]) for result in results]
        for results in transcribe(resolved)
    ]


def _restore_origin(result: Success | Failure, resolved: str, given: str) -> Success | Failure:
    """Make the messages name a recording as they would on one machine."""
    if isinstance(result, Failure):
        return replace(result, error=result.error.replace(resolved, given))
    warnings = [warning.replace(resolved, given) for warning in result.transcript.warnings]
    return replace(result, transcript=replace(result.transcript, warnings=warnings))
