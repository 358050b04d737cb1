"""The kernels compile for an A100, an L4 and an H100, with no GPU at hand, and fit them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

SHARED_BYTES = {"80": 163 * 1024, "89": 99 * 1024, "90": 227 * 1024}  # a block's limit
MAX_SPILLED_BYTES = 400  # the fastest tiles spill a little; an oversized one spills kilobytes
VARIANTS = {
    "80": ["parakeet,bfloat16,latest,default", "search,bfloat16,16"],
    "89": ["odd,float16,legacy,paper", "search,float16,64"],
    "90": ["paper,bfloat16,latest,default", "search,bfloat16,64"],
}
PRODUCT_KERNELS = {"attention_kernel", "linear_kernel", "subsample_kernel", "measure_kernel"}
PRODUCT_KERNELS |= {"lstm_kernel"}  # of the search, which has a `linear_kernel` too


@pytest.mark.slow
@pytest.mark.parametrize("capability", VARIANTS)
def test_kernels_use_tensor_cores_and_fit_shared_memory(capability, tmp_path):
    pytest.importorskip("triton")
    script = Path(__file__).with_name("compile_ahead.py")
    result = subprocess.run(
        [sys.executable, script, capability, *VARIANTS[capability]],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        stdout=subprocess.PIPE,
        check=True,
    )
    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert {kernel["kernel"] for kernel in kernels if kernel["tensor_cores"]} == PRODUCT_KERNELS
    for kernel in kernels:
        assert kernel["shared_bytes"] <= SHARED_BYTES[capability], kernel
        assert kernel["spilled_bytes"] <= MAX_SPILLED_BYTES, kernel
