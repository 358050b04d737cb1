"""The kernels check no address, so here every buffer lies against a page that cannot be touched.

A step out of bounds ends the test run with a segmentation fault, and Python names the kernel.
"""

import ctypes
import mmap
import random
import sys

import pytest
import torch

from encoder_cases import FEATURES, POSITIONS, build_small_encoder
from prob_sparse_conformer.attention.backends import cpu
from prob_sparse_conformer.engine import cpu_runner
from prob_sparse_conformer.kernels.cpu.launch import Kernel
from prob_sparse_conformer.kernels.cpu.threads import LAUNCH, team

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it has no mprotect")


def allocate_guarded(words, at_end):
    """Words that read as NaN, with a forbidden page right after them or right before."""
    page = mmap.PAGESIZE
    size = 4 * words + -4 * words % page
    memory = torch.frombuffer(mmap.mmap(-1, size + 2 * page, mmap.MAP_PRIVATE), dtype=torch.int32)
    for guard in (0, page + size):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.data_ptr() + guard), page, 0) == 0
    first = (page + size) // 4 - words if at_end else page // 4
    return memory[first : first + words].fill_(-1)


def launch_guarded(kernel, args, task_count, at_end):
    fields, copies = list(args), []
    for i in kernel.scratch:
        copies.append((None, allocate_guarded(args[i], at_end)))
        fields[i] = copies[-1][1].data_ptr()
    for i in kernel.tensors:
        fields[i] = 0
        if (tensor := args[i]) is not None:
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            words = 1 + sum((size - 1) * stride for size, stride in steps)
            original = tensor.detach().as_strided([words], [1]).view(torch.int32)
            copies.append((original, allocate_guarded(words, at_end).copy_(original)))
            fields[i] = copies[-1][1].data_ptr()
    kernel.layout.pack_into(team.state, 8 * LAUNCH, 0, task_count, kernel.entry, 0, 0, *fields)
    team.run(task_count, 1)
    for original, copy in copies:
        if original is not None and not torch.equal(original, copy):
            original.copy_(copy)


def draw_conf(choose):
    heads = choose([1, 2, 3])
    return choose(list(POSITIONS.values())) | {
        "attention_heads": heads,
        "output_size": heads * choose([2, 10, 32, 34, 64]),
        "linear_units": choose([1, 33, 64, 130]),
        "num_blocks": 1,
        "cnn_module_kernel": choose([1, 7, 31]),
        "input_layer": choose(["linear", "linear", "linear", "conv2d", "conv2d6", "depthwise8"]),
        "subsampling_channels": choose([1, 5, 32, 70]),
        "max_pos_emb_len": choose([5000, 30]),
        "sparse_rate": choose([0.01, 0.125, 0.5, 0.9, 1.0]),
        "sample_factor": choose([0.01, 5, 1000]),
        "selection": choose(["kl", "kl", "random"]),
        "lazy": choose(["pooled", "pooled", "pooled", "value"]),
        "near_frames": choose([0, 1, 33, 64, 1000]),
        "pool_frames": choose([1, 2, 3, 7, 31, 32, 33, 100, 129, 500]),
        "max_context": choose([None, 1, 2, 31, 128, 129, 256, 700]),
        "dense_below": 0,
    }


@pytest.mark.parametrize("seed", range(60))
@torch.no_grad()
def test_kernels_stay_in_bounds_and_read_no_uninitialised_memory(monkeypatch, seed):
    choose = random.Random(seed).choice
    conf, threads = draw_conf(choose), choose([1, 2, 3, 5, 16])
    frames = choose([1, 2, 15, 31, 32, 33, 127, 129, 257, 499, 501, 512, 513, 1025])
    inputs = torch.randn(1, frames, FEATURES), torch.tensor([frames])
    monkeypatch.setattr(cpu_runner, "ATTENTION_FRAMES", choose([50, 300, 4096]))
    monkeypatch.setattr(cpu, "TASK_FRAMES", choose([40, 1024]))
    monkeypatch.setattr(cpu_runner, "LOCAL_FRAMES", choose([200, 2048]))
    expected = build_small_encoder(**conf, precision="int8")(*inputs)[0]
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    for at_end in (True, False):
        monkeypatch.setattr(
            Kernel, "__call__", lambda *call, end=at_end: launch_guarded(*call, end)
        )
        assert torch.equal(build_small_encoder(**conf, precision="int8")(*inputs)[0], expected)
