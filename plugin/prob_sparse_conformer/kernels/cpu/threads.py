"""The threads that run a kernel's tasks. They are PyTorch's own, with which ours would compete.

An OpenMP region ends only when every thread has run, which takes a time slice if another process
has its core. So a region lasts for many launches. Its workers poll for tasks, the calling thread
takes tasks too, and a launch waits only for tasks that have started.
"""

import ctypes
import math
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from prob_sparse_conformer.kernels.cpu.compiler import Entry, compile_function
from prob_sparse_conformer.kernels.cpu.vectors import Builder, Value, jit

# A team's state is an array of int64. The current launch starts a cache line later.
PENDING, IS_STOPPED, NEXT_THREAD, ADDRESS, YIELD, SLEEP = range(6)
LAUNCH, STATE_SIZE = 16, 144
FINISHED, TASK_COUNT, ENTRY = range(LAUNCH, LAUNCH + 3)
SPIN_COUNT = 2**21  # about a millisecond, after which a started task is probably descheduled
POLL_COUNT = 2**13  # a few milliseconds, after which an idle worker sleeps between polls
SLEEP_DURATION = 1 if sys.platform == "win32" else 1000  # a millisecond
CGROUP_ROOT = Path("/sys/fs/cgroup")

_openmp: Any = ctypes.CDLL(torch._C.__file__)
if has_openmp := hasattr(_openmp, "GOMP_parallel_start"):
    _openmp.GOMP_parallel_start.argtypes = [Entry, ctypes.c_void_p, ctypes.c_uint]
if sys.platform == "win32":
    _waits = ctypes.windll.kernel32.SwitchToThread, ctypes.windll.kernel32.Sleep
else:
    _waits = ctypes.CDLL(None).sched_yield, ctypes.CDLL(None).usleep


class Team(threading.local):
    """A calling thread's workers."""

    def __init__(self) -> None:
        self.state = (ctypes.c_int64 * STATE_SIZE)()
        self.address, self.size, self.is_kept = ctypes.addressof(self.state), 1, False
        waits = (ctypes.cast(function, ctypes.c_void_p).value or 0 for function in _waits)
        self.state[ADDRESS], self.state[YIELD], self.state[SLEEP] = self.address, *waits
        self.workers: list[threading.Thread] = []  # only where PyTorch has no OpenMP

    def run(self, task_count: int, thread_count: int) -> None:
        """Run the launch that `state` holds, on at most `thread_count` threads."""
        _, dispatch = _compile_loops()
        try:
            if self.size != thread_count:
                self._restart(thread_count if task_count > 1 else 1)
            dispatch(self.address)
        finally:
            if not self.is_kept:
                self.stop()

    def _restart(self, size: int) -> None:
        self.stop()
        serve, _ = _compile_loops()
        self.state[IS_STOPPED], self.state[NEXT_THREAD], self.size = 0, 1, size
        if has_openmp and size > 1:
            _openmp.GOMP_parallel_start(serve, self.address, size)
            return
        for _ in range(size - 1):
            (worker := threading.Thread(target=serve, args=[self.address])).start()
            self.workers.append(worker)

    def stop(self) -> None:
        """Give the threads back to PyTorch, until the next launch."""
        if self.size > 1:
            self.state[IS_STOPPED], self.size = 1, 1
            if has_openmp:
                _openmp.GOMP_parallel_end()
            while self.workers:
                self.workers.pop().join()

    @contextmanager
    def keep(self, is_enabled: bool = True) -> Iterator[None]:
        """Keep the workers between launches, which leaves PyTorch's operators only this thread.

        With `is_enabled` false, it suspends any enclosing `keep`.
        """
        was_kept, self.is_kept = self.is_kept, is_enabled
        try:
            if not is_enabled:
                self.stop()
            elif self.size == 1:
                self._restart(torch.get_num_threads())
            yield
        finally:
            self.is_kept = was_kept
            if not was_kept:
                self.stop()


team = Team()


def apply_cpu_quota() -> None:
    """PyTorch counts the host's cores, and threads beyond a container's quota are throttled."""
    quota = read_cpu_quota(CGROUP_ROOT)
    if torch.get_num_threads() >= quota + 1 and "OMP_NUM_THREADS" not in os.environ:
        team.stop()  # within an OpenMP region, the new count would end with the region
        torch.set_num_threads(math.ceil(quota))


@cache
def read_cpu_quota(root: Path) -> float:
    """Return the cores' worth of time that cgroup v2 or v1 allows, or infinity."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError):
            quota, period = " ".join((root / name).read_text() for name in names).split()
            return int(quota) / int(period) if quota.isdecimal() else math.inf
    return math.inf


@cache
def _compile_loops() -> tuple[Any, Any]:
    if hasattr(os, "register_at_fork"):  # a child lacks OpenMP's threads, and would wait for them
        os.register_at_fork(after_in_child=partial(torch.set_num_threads, 1))
    pointer = types.CPointer(types.int64)
    serve = compile_function(_serve, "serve", pointer)
    return Entry(serve), Entry(compile_function(_dispatch, "dispatch", pointer))


def _serve(state: Any) -> None:
    thread_index, idle_count = _fetch_and_add(state, NEXT_THREAD, 1), 0
    while not _load(state, IS_STOPPED):
        idle_count = 0 if _load(state, PENDING) > 0 else idle_count + 1
        _run_pending_tasks(state, thread_index)
        _call(state[YIELD if idle_count < POLL_COUNT else SLEEP], SLEEP_DURATION, 0, 0)


def _dispatch(state: Any) -> None:
    _exchange(state, PENDING, state[TASK_COUNT])
    _run_pending_tasks(state, 0)
    spin_count = 0
    while _load(state, FINISHED) < state[TASK_COUNT]:
        spin_count += 1
        if spin_count > SPIN_COUNT:
            _call(state[YIELD], 0, 0, 0)


@jit
def _run_pending_tasks(state: Any, thread_index: int) -> None:
    """The launch is read only after a task is claimed, so a late worker finds the current one."""
    while _load(state, PENDING) > 0:
        pending = _fetch_and_add(state, PENDING, -1)
        if pending > 0:
            _call(state[ENTRY], state[ADDRESS], thread_index, state[TASK_COUNT] - pending)
            _fetch_and_add(state, FINISHED, 1)


def _define_atomic(operation: str) -> Any:
    def emit(_: Any, builder: Builder, __: Any, arguments: Any) -> Value:
        state, field, value = arguments
        return builder.atomic_rmw(operation, builder.gep(state, [field]), value, "acq_rel")

    return intrinsic(lambda _, state, field, value: (types.int64(state, *[types.int64] * 2), emit))


_fetch_and_add, _exchange = _define_atomic("add"), _define_atomic("xchg")


@intrinsic
def _load(_: Any, state: Any, field: Any) -> Any:
    def emit(_: Any, builder: Builder, __: Any, arguments: Any) -> Value:
        return builder.load_atomic(builder.gep(arguments[0], arguments[1:]), "acquire", 8)

    return types.int64(state, types.int64), emit


@intrinsic
def _call(_: Any, address: Any, first: Any, second: Any, third: Any) -> Any:
    """Call the C function at `address`, which takes up to three integers."""

    def emit(context: Any, builder: Builder, __: Any, arguments: Any) -> Value:
        signature = ir.FunctionType(ir.VoidType(), [x.type for x in arguments[1:]])
        builder.call(builder.inttoptr(arguments[0], signature.as_pointer()), arguments[1:])
        return context.get_dummy_value()

    return types.none(*[types.int64] * 4), emit
