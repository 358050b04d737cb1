"""Size batches for a device, and overlap reading, the device's work and the host's."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import copy_context
from functools import cache
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

# An encoder's batch, in seconds of audio with its padding.
CPU_BATCH_SECONDS = 400
MAX_BATCH_SECONDS = 1300  # more is no faster on an H100
BYTES_PER_SECOND = 24 * 2**20  # of a GPU's memory, which also holds the other workers' batches
WORKER_COUNT = 3  # for each GPU: while one waits for it, the others preprocess and write text

Item = TypeVar("Item")
Result = TypeVar("Result")

_oversize_lock = threading.RLock()  # a GPU takes one item beyond the budget at a time


@cache
def get_batch_seconds(device: torch.device) -> int:
    if device.type != "cuda":
        return CPU_BATCH_SECONDS
    total_bytes = torch.cuda.get_device_properties(device).total_memory
    return min(total_bytes // BYTES_PER_SECOND, MAX_BATCH_SECONDS)


def batch_by_length(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Indices in batches of similar length, each within `budget` once padded, or of one item."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    while order:
        size = max(1, budget // max(1, lengths[order[0]]))
        yield order[:size]
        order = order[size:]


def run_in_batches(
    run: Callable[[list[Any]], Result], items: Sequence[Any], budget: int, device: torch.device
) -> Iterator[tuple[list[int], Result]]:
    """The indices and the result of each batch of `items`. One that exhausts a GPU is halved."""
    pending = list(batch_by_length(list(map(len, items)), budget))[::-1]
    while pending:
        indices = pending.pop()
        is_oversize = device.type == "cuda" and len(items[indices[0]]) > budget
        try:
            with _oversize_lock if is_oversize else nullcontext():
                results = [run([items[index] for index in indices])]
        except torch.OutOfMemoryError:
            if not (half := len(indices) // 2):
                raise
            pending += [indices[half:], indices[:half]]
        else:
            yield indices, results.pop()  # so that the next batch does not find it in memory


def map_overlapped(
    function: Callable[[Item], Result], items: Iterable[Item], device: torch.device
) -> Iterator[Result]:
    """Like `map`, while a thread produces the next items. On a GPU, several calls run at once."""
    if device.type != "cuda":
        return map(function, prefetch_items(items, 1))
    workers = _get_workers(device)
    futures = (workers.submit(copy_context().run, function, item) for item in items)
    return map(Future.result, prefetch_items(futures, WORKER_COUNT))


def prefetch_items(items: Iterable[Item], count: int) -> Iterator[Item]:
    """Iterate over `items` in a thread that keeps up to `count` ahead of the caller."""
    queue: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
    free_slots, is_closed = threading.Semaphore(count), False

    def produce_items() -> None:
        try:
            iterator = iter(items)
            while free_slots.acquire() and not is_closed:
                queue.put((next(iterator), None))
        except BaseException as error:  # StopIteration too
            queue.put((None, error))

    def take_item() -> Item:
        item, error = queue.get()
        if error is not None:
            raise error
        free_slots.release()
        return item

    # As a daemon, it cannot delay the exit while it waits for a pipe.
    threading.Thread(target=copy_context().run, args=[produce_items], daemon=True).start()
    try:
        yield from iter(take_item, queue)  # no item is the queue, so StopIteration ends it
    finally:
        is_closed = True
        free_slots.release()


@cache
def _get_workers(device: torch.device) -> ThreadPoolExecutor:
    """Each keeps one stream for good, since the allocator caches memory for each stream."""

    def set_stream() -> None:
        torch.cuda.set_device(device)
        # PyTorch reuses the streams of each priority, and graphs are recorded on the default's.
        torch.cuda.set_stream(torch.cuda.Stream(device, priority=-1))

    return ThreadPoolExecutor(WORKER_COUNT, "prob-sparse", set_stream)
