"""CUDA graphs, for work whose kernels take longer to launch than to run."""

import math
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

import torch
from torch import Tensor

from prob_sparse_conformer.common.slicing import round_up

Graph = TypeVar("Graph")
Step = Callable[[], None]  # reads and writes only tensors that outlive it

_capture_lock = threading.RLock()  # a process records one graph at a time


class GraphPool:
    """The memory of graphs that run one at a time. The allocator shares it within one stream."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.is_empty = device, True
        if device.type == "cuda":
            self.stream, self.handle = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def capture(self, *steps: Step) -> list[Step]:
        """Run `steps` once, and return what replays each: itself, on a device with no graphs."""
        if self.device.type != "cuda":
            for step in steps:
                step()
            return list(steps)
        caller = torch.cuda.current_stream(self.device)
        with _capture_lock, torch.cuda.device(self.device), torch.cuda.stream(self.stream):
            self.stream.wait_stream(caller)
            for step in steps:  # libraries initialise per thread and stream, which is not recorded
                step()
            caller.wait_stream(self.stream)
            if self.is_empty:  # the allocator cannot release its cache while it records
                torch.cuda.empty_cache()
                self.is_empty = False
            return [self._record(step) for step in steps]

    def _record(self, step: Step) -> Step:
        """`torch.cuda.graph` would also wait for the device, and empty the cache every time."""
        graph = torch.cuda.CUDAGraph()
        with torch.inference_mode(False):  # it creates random state that later graphs update
            graph.capture_begin(self.handle, capture_error_mode="thread_local")
        try:
            step()
        finally:
            graph.capture_end()
        return graph.replay


def capture_graph(step: Step, device: torch.device, pool: GraphPool | None = None) -> Step:
    """Return what replays `step`. On a GPU, `step` runs once first."""
    return (pool or GraphPool(device)).capture(step)[0] if device.type == "cuda" else step


def round_to_bucket(size: int, buckets_per_octave: int = 4, min_step: int = 1) -> int:
    """Round `size` up to one of a few sizes, so that a graph serves many."""
    step = max(min_step, (1 << size.bit_length()) // (2 * buckets_per_octave))
    return round_up(size, step)


class GraphCache(Generic[Graph]):
    """Graphs that share one pool and their input and output buffers. Callers hold a lock."""

    def __init__(self, device: torch.device, max_graphs: int) -> None:
        self.device, self.max_graphs = device, max_graphs
        self.idle = torch.cuda.Event() if device.type == "cuda" else None
        self.seen_keys: set[Hashable] = set()
        self._reset(0)

    def _reset(self, max_size: int) -> None:
        self.max_size, self.pool = max_size, GraphPool(self.device)
        self.graphs: dict[Hashable, Graph] = {}
        self.buffers: dict[Hashable, Tensor] = {}

    def find(self, key: Hashable) -> Graph | None:
        return self.graphs.get(key)

    def find_or_record(self, key: Hashable, size: int, record: Callable[[], Graph]) -> Graph | None:
        """Record a graph when its `key` comes a second time, unless there are too many.

        A graph reuses the memory of larger ones, but not of smaller ones. So the largest `size`
        yet discards the others, and the pool holds about as much as one graph needs.
        """
        if key in self.graphs or key not in self.seen_keys:
            self.seen_keys.add(key)
            return self.find(key)
        if size > self.max_size:
            self._reset(size)
        if len(self.graphs) < self.max_graphs:  # evicting could mean recording on every call
            try:
                self.graphs[key] = record()
            except BaseException:  # a pool cannot be used again once it has lost its only graph
                self._reset(0)
                raise
        return self.find(key)

    def get_buffer(self, name: Hashable, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Return a view of the memory that all the graphs share under `name`."""
        buffer, count = self.buffers.get((name, dtype)), math.prod(shape)
        if buffer is None or len(buffer) < count:
            buffer = self.buffers[name, dtype] = torch.empty(count, dtype=dtype, device=self.device)
        return buffer[:count].view(*shape)

    @contextmanager
    def serialize(self) -> Iterator[None]:
        """Order the work queued within after that of the last call, even on another stream."""
        if self.idle is None:
            yield
            return
        with torch.cuda.device(self.device):
            stream = torch.cuda.current_stream()
            self.idle.wait(stream)
            yield
            self.idle.record(stream)
