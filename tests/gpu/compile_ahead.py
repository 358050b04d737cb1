"""Compiles the kernels for a GPU that need not be here, and prints what each would use.

    python tests/gpu/compile_ahead.py 90 paper,bfloat16,latest,default ...

A variant is a size, a dtype, a kind of positions and a key of OPTIONS; or `search`, a dtype and a
batch size. This is a process of its own, as Triton cannot both interpret and compile in one.
"""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import asdict

import torch
import triton
from torch import nn
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from prob_sparse_conformer import ProbSparseConformerEncoder
from prob_sparse_conformer.attention.backends import triton as triton_backend
from prob_sparse_conformer.attention.options import PRESETS
from prob_sparse_conformer.decoding.batched_search import FusedSearch, SearchPool
from prob_sparse_conformer.decoding.transducer import RecurrentTransducer
from prob_sparse_conformer.engine.cuda.packed import PackedEncoder
from prob_sparse_conformer.engine.cuda_backend import Request

SIZES = {
    "paper": {"cnn_module_kernel": 15},
    "parakeet": {"output_size": 1024, "attention_heads": 8, "input_layer": "depthwise8"},
    "odd": {"output_size": 144, "linear_units": 100, "cnn_module_kernel": 3},
    "wide": {"output_size": 512, "attention_heads": 2, "cnn_module_kernel": 3},
}
OPTIONS = {name: asdict(options) for name, options in PRESETS.items()}
OPTIONS |= {"small-pools": {"pool_frames": 12}, "large-pools": {"pool_frames": 80}}
POSITIONS = {"absolute": {"pos_enc_layer_type": "abs_pos", "selfattention_layer_type": "selfattn"}}


class AbsentGpu:
    """As much of a driver as Triton needs to specialise and compile a launch as it would there."""

    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability

    def get_current_stream(self, device):
        return 0


def read_resource_usage(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", binary.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", report).groups())
    return {
        "kernel": compiled.name,
        "registers": registers,
        "spilled_bytes": stack,
        "shared_bytes": compiled.metadata.shared,
        "tensor_cores": next((x for x in ("wgmma", "mma.sync") if x in compiled.asm["ptx"]), None),
    }


def launch_encoder(size, dtype, kind, preset):
    conf = SIZES[size] | POSITIONS.get(kind, {"rel_pos_type": kind}) | OPTIONS[preset]
    encoder = ProbSparseConformerEncoder(80, num_blocks=1, **conf).eval()
    frames = torch.empty(1, dtype=torch.long)
    request = Request(torch.empty(1, 20_000, 80), frames, frames, None, False)
    PackedEncoder(encoder, dtype).encode(encoder, request)


def launch_search(dtype, batch_size):
    """One step of a transducer's search, at Parakeet TDT's size."""
    sizes = {"lin_enc": (1024, 640), "lin_dec": (640, 640), "lin_out": (640, 8198)}
    joint = {name: nn.Linear(*size) for name, size in sizes.items()}
    joint = nn.ModuleDict(joint | {"joint_activation": nn.ReLU()})
    head = RecurrentTransducer(nn.Embedding(8193, 640), [nn.LSTM(640, 640)], joint)
    head.product_dtype, FusedSearch._check_kernels = dtype, lambda self: None
    pool = SearchPool(head, 8192, [0, 1, 2, 3, 4])
    pool.weights = FusedSearch.cast_weights(head)
    search = FusedSearch(pool, batch_size, 4096, None)
    search.choose_labels(*search.compute_logits(), search.trace[0])


def compile_variant(variant):
    kernels = {}

    def get_compiler(kernel, grid):
        def compile_launch(*arguments, **options):
            kernels[kernel.warmup(*arguments, grid=grid, **options)] = None

        return compile_launch

    JITFunction.__getitem__ = get_compiler
    name, dtype, *rest = variant.split(",")
    with torch.device("meta"), torch.no_grad():
        if name == "search":
            launch_search(getattr(torch, dtype), int(*rest))
        else:
            launch_encoder(name, getattr(torch, dtype), *rest)
    for compiled in kernels:
        print(json.dumps({"variant": variant, **read_resource_usage(compiled)}), flush=True)


if __name__ == "__main__":
    driver.set_active(AbsentGpu(int(sys.argv[1])))
    triton_backend.is_hopper = lambda device: sys.argv[1] == "90"
    torch.autocast = lambda *_, **__: nullcontext()  # meta tensors have none
    for variant in sys.argv[2:]:
        compile_variant(variant)
