"""Timing and peak memory of any job."""

import os
import platform
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile

Job = Callable[[], object]

MIN_ROUNDS = 3
IDLE_SECONDS, MAX_IDLE_CHECKS = 0.01, 50


def is_accelerator(device: torch.device) -> bool:
    return device.type not in ("cpu", "meta")


def measure_ms(job: Job, device: torch.device) -> float:
    start = time.perf_counter()
    job()
    if is_accelerator(device):  # PyTorch 2.5 has no `accelerator`
        getattr(torch, "accelerator", torch.get_device_module(device)).synchronize(device)
    return 1000 * (time.perf_counter() - start)


def _wait_for_idle_threads() -> None:
    """A pool's threads spin-wait after their work, which would slow another pool's threads."""
    for _ in range(MAX_IDLE_CHECKS):
        before = time.process_time()
        time.sleep(IDLE_SECONDS)
        if time.process_time() - before < IDLE_SECONDS / 10:
            return


def time_in_turns(
    jobs: Mapping[str, Job], device: torch.device, seconds: float, has_several_pools: bool = False
) -> dict[str, list[float]]:
    """Return the milliseconds of each run. Jobs are interleaved, so load affects them equally.

    Each job runs `MIN_ROUNDS` times, and then again until its runs add up to `seconds`.
    `has_several_pools` is true if the jobs do not all use one thread pool.
    """
    times: dict[str, list[float]] = {name: [] for name in jobs}
    elapsed = dict.fromkeys(jobs, 0.0)
    while pending := [
        name for name in jobs if len(times[name]) < MIN_ROUNDS or elapsed[name] < seconds
    ]:
        for name in pending:
            start = time.perf_counter()
            if has_several_pools:
                _wait_for_idle_threads()
            times[name].append(measure_ms(jobs[name], device))
            elapsed[name] += time.perf_counter() - start
    return times


def measure_peak_mib(job: Job, device: torch.device) -> float:
    """Return the peak of PyTorch's allocator during `job`, minus its usage before.

    It is 0 on a device that keeps no such statistics.
    """
    if is_accelerator(device):
        if not hasattr(backend := torch.get_device_module(device), "max_memory_allocated"):
            return 0
        backend.reset_peak_memory_stats(device)
        before = backend.memory_allocated(device)
        job()
        return (backend.max_memory_allocated(device) - before) / 2**20
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler announces every start
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        job()
    events = profiler.profiler.kineto_results.events()
    changes = sorted(
        (event.start_ns(), event.nbytes()) for event in events if event.name() == "[memory]"
    )
    return max(accumulate(change for _, change in changes), default=0) / 2**20


@contextmanager
def limit_to_free_memory() -> Iterator[None]:
    """Make an allocation fail beyond free memory. Linux would overcommit, and kill the process."""
    if sys.platform != "linux":
        yield
        return
    import resource

    status = Path("/proc/self/status").read_text() + Path("/proc/meminfo").read_text()
    size = {name: 1024 * int(kib) for name, kib in re.findall(r"(\w+):\s+(\d+) kB", status)}
    free, container = size["MemAvailable"], Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (limit := container.read_text().strip()).isdecimal():
        free = min(free, int(limit) - size["VmRSS"])
    before = resource.getrlimit(resource.RLIMIT_DATA)
    limits = [
        size["VmData"] + free,
        *(value for value in before if value != resource.RLIM_INFINITY),
    ]
    resource.setrlimit(resource.RLIMIT_DATA, (min(limits), before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)


def get_resident_peak_mib() -> float | None:
    """Return this process's peak resident set size, or None on Windows."""
    if sys.platform == "win32":
        return None
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**20


def describe_hardware(device: torch.device) -> str:
    if is_accelerator(device):
        get_name = getattr(torch.get_device_module(device), "get_device_name", None)
        return get_name(device) if get_name else f"{device} on {platform.machine()}"
    if device.type == "meta":
        return "meta tensors"
    name, cpuinfo = platform.processor() or platform.machine(), Path("/proc/cpuinfo")
    for line in cpuinfo.read_text().splitlines() if cpuinfo.exists() else []:
        if line.startswith("model name"):
            name = line.partition(":")[2].strip()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads)"
