"""Compiling, caching and launching the CPU kernels in unusual processes."""

import multiprocessing
import sys
import threading
from importlib import reload
from typing import NamedTuple

import numba
import pytest
import torch

from encoder_cases import FEATURES, build_small_encoder
from prob_sparse_conformer.engine.cpu.int8 import Int8Linear
from prob_sparse_conformer.errors import OptionError
from prob_sparse_conformer.kernels import cpu
from prob_sparse_conformer.kernels.cpu import threads
from prob_sparse_conformer.kernels.cpu.launch import Kernel
from prob_sparse_conformer.kernels.cpu.vectors import Floats
from prob_sparse_conformer.modeling import stack


class FillArgs(NamedTuple):
    output: Floats


def fill(args: FillArgs, task_index):
    args.output[task_index] = task_index


@Kernel
def increment(args: FillArgs, task_index):
    args.output[task_index] += 1


def run_new_kernel():
    output = torch.zeros(3)
    Kernel(fill)(FillArgs(output), 3)
    return output.tolist()


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_truncated_cache_file_is_compiled_again(tmp_path, monkeypatch, suffix, kept_fraction):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    run_new_kernel()
    [path] = tmp_path.rglob(f"*fill*.{suffix}")
    content = path.read_bytes()
    path.write_bytes(content[: int(kept_fraction * len(content))])
    assert run_new_kernel() == [0, 1, 2]
    monkeypatch.delattr(numba, "cfunc")  # the repaired cache must now be enough
    assert run_new_kernel() == [0, 1, 2]


def test_disabled_jit_is_reported_by_its_variable(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    with pytest.raises(OptionError, match="NUMBA_DISABLE_JIT"):
        run_new_kernel()


@pytest.mark.parametrize("version", [(0, 63), (0, 69)])
def test_untested_numba_is_refused_with_the_tested_range(monkeypatch, version):
    monkeypatch.setattr(numba, "version_info", numba.version_info._replace(short=version))
    with pytest.raises(ImportError, match=r"numba>=0\.64,<0\.69"):
        reload(cpu)


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
@pytest.mark.filterwarnings("ignore:This process.*is multi-threaded")
@torch.no_grad()
def test_forked_child_runs_after_the_parent_used_two_threads(two_threads):
    linear, x = Int8Linear(torch.randn(256, 256), None), torch.randn(400, 256)
    expected = linear(x).sin()
    child = multiprocessing.get_context("fork").Process(
        target=lambda: sys.exit(not torch.equal(linear(x).sin(), expected)), daemon=True
    )
    child.start()
    child.join(timeout=60)
    assert child.exitcode == 0


@pytest.fixture(params=["openmp", "python"])
def team(request, monkeypatch, two_threads):
    monkeypatch.setattr(threads, "has_openmp", threads.has_openmp and request.param == "openmp")
    return threads.team


def test_each_task_runs_once_in_many_launches_of_one_team(team):
    output = torch.zeros(50)
    with team.keep():
        for launch in range(5000):
            increment(FillArgs(output), launch % 50 + 1)
    assert output.tolist() == list(range(5000, 0, -100))


def test_launch_does_not_wait_for_a_worker_that_has_not_started(team, monkeypatch):
    output, has_returned, waits = torch.zeros(4), threading.Event(), []
    stalled_worker = threads.Entry(lambda _: waits.append(has_returned.wait(timeout=30)))
    loops = stalled_worker, threads._compile_loops()[1]
    monkeypatch.setattr(threads, "_compile_loops", lambda: loops)
    with team.keep():
        increment(FillArgs(output), 4)
        has_returned.set()
    assert output.tolist() == [1] * 4 and waits == [True]


@torch.no_grad()
def test_encoder_starts_one_team_and_stops_it_after_an_error(team, monkeypatch):
    encoder = build_small_encoder(precision="int8")
    inputs, sizes = (torch.randn(1, 400, FEATURES), torch.tensor([400])), []
    encoder(*inputs)
    restart = team._restart
    monkeypatch.setattr(team, "_restart", lambda size: [sizes.append(size), restart(size)])
    monkeypatch.setattr(stack, "apply_mask", lambda *_: 1 / 0)  # the last step of a pass
    with pytest.raises(ZeroDivisionError):
        encoder(*inputs)
    assert sizes.count(2) == 1 and team.size == 1


def test_disabled_keep_gives_the_threads_back_to_pytorch(team):
    with team.keep():
        assert team.size == 2
        with team.keep(False):
            increment(FillArgs(torch.zeros(2)), 2)
            assert team.size == 1


@pytest.mark.parametrize(
    ("files", "variable", "expected"),
    [
        ({"cpu.max": "50000 100000"}, None, 1),
        ({"cpu.max": "150000 100000"}, None, 2),
        ({"cpu.max": "max 100000"}, None, 2),
        ({"cpu.max": "50000 100000"}, "2", 2),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, None, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None, 2),
        ({}, None, 2),
    ],
)
@torch.no_grad()
def test_cpu_quota_limits_the_threads(
    tmp_path, monkeypatch, two_threads, files, variable, expected
):
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setattr(threads, "CGROUP_ROOT", tmp_path)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if variable:
        monkeypatch.setenv("OMP_NUM_THREADS", variable)
    with threads.team.keep():  # as in a recognizer
        build_small_encoder(num_blocks=1)(torch.zeros(1, 20, FEATURES), torch.tensor([20]))
    assert torch.get_num_threads() == expected
