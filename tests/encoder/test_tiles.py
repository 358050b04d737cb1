"""Each x86 tile, chosen through Numba's target. `.ci/arm` runs the same check on Arm's."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from prob_sparse_conformer.kernels.cpu import products, quantization

CHECK = Path(__file__).parents[1] / "tile_check.py"
TARGETS = {
    "avx512vnni": "+avx2,+fma,+avx512f,+avx512bw,+avx512vl,+avx512vnni",
    "avxvnni": "+avx2,+fma,+avxvnni",
    "avx512bw": "+avx2,+fma,+avx512f,+avx512bw,+avx512vl",
    "avx2": "+avx2,+fma",
    "generic": "",
}


def test_limits_of_the_pair_tiles_fit_16_bits():
    for name in ("avx2", "avx512bw"):
        assert 2 * products.BYTE_TILES[name].zero_point * quantization.MAX_PAIR_SUM < 2**15
    assert quantization.MAX_WEIGHT_NORM * quantization.MAX_INPUT_NORM < 2**15


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="the targets are x86")
@pytest.mark.parametrize("tile", TARGETS)
def test_tile_compiles_and_gives_exact_sums_where_it_can_run(tile):
    can_run = tile in {*products.FEATURES, "generic"}
    command = [sys.executable, CHECK, *([] if can_run else ["--compile-only"])]
    target = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": TARGETS[tile]}
    assert subprocess.check_output(command, env=os.environ | target, text=True).split() == [tile]
