"""Checks that this processor's int8 tile gives exact sums, and prints the tile's name.

It needs no PyTorch, so that it is quick to run for several targets, and under emulation.
"""

import ctypes
import sys

import numba
import numpy as np

from prob_sparse_conformer.kernels.cpu import products
from prob_sparse_conformer.kernels.cpu.products import BYTE_COLUMNS, BYTE_ROWS, PANEL, ZERO_POINT
from prob_sparse_conformer.kernels.cpu.quantization import quantize
from prob_sparse_conformer.kernels.cpu.vectors import floats, index, ints

CHANNELS = 128
DEPTH = CHANNELS // 4
STRIP_ROWS = products.get_strip_rows(DEPTH)


def compile_for_arrays(*argument_types):
    def decorate(function):
        compiled = numba.cfunc(numba.void(*argument_types), _nrt=False)(function)
        call = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(argument_types))(compiled.address)
        call.owner = compiled
        return lambda *arguments: call(*(x if type(x) is int else x.ctypes.data for x in arguments))

    return decorate


@compile_for_arrays(floats, index, ints)
def quantize_row(row, is_weight, words):
    quantize(row, CHANNELS, is_weight > 0, words)


@compile_for_arrays(ints, index, ints, ints)
def multiply(words, rows, panel, sums):
    for column in range(0, PANEL, BYTE_COLUMNS):
        products.write_offsets(panel + column * STRIP_ROWS, DEPTH)
    products.multiply_bytes(words, DEPTH, rows, panel, sums, DEPTH, panel, 0)


def quantize_rows(rows, is_weight):
    words = np.zeros((len(rows), DEPTH), np.int32)
    for row, target in zip(rows, words, strict=True):
        quantize_row(row, int(is_weight), target)
    return words


def create_patterns(seed):
    """[PANEL, CHANNELS] rows. A sum is at its extreme where a row meets itself or its negation."""
    random = np.random.default_rng(seed)
    density = np.geomspace(0.01, 2, PANEL)[:, None]
    rows = random.normal(size=(PANEL, CHANNELS))
    rows = [rows, np.abs(rows), np.sign(rows), np.ones_like(rows)][seed % 4]
    magnitude = 10 ** random.uniform(-25, 15, (PANEL, 1))
    return (rows * (random.random(rows.shape) < density) * magnitude).astype(np.float32)


def check_sums(seed):
    """Return the largest sum of 16 channels that share a 16-bit lane."""
    patterns = create_patterns(seed)
    weights, inputs = quantize_rows(patterns, True), quantize_rows([*patterns, *-patterns], False)
    panel = np.zeros((PANEL // BYTE_COLUMNS, STRIP_ROWS, BYTE_COLUMNS), np.int32)
    panel[:, :DEPTH] = weights.reshape(-1, BYTE_COLUMNS, DEPTH).transpose(0, 2, 1)
    right = weights.view(np.int8).astype(int)
    left = (inputs.view(np.uint8) - np.uint8(ZERO_POINT)).view(np.int8).astype(int)
    # Only a tile with no offsets leaves the zero point in its sums.
    expected = (left + ZERO_POINT * (not products.HAS_OFFSETS)) @ right.T
    for start in range(len(inputs) - BYTE_ROWS + 1):
        rows, sums = start % BYTE_ROWS + 1, np.zeros((BYTE_ROWS, PANEL), np.int32)
        multiply(inputs[start:], rows, panel, sums)
        np.testing.assert_array_equal(sums[:rows], expected[start : start + rows])
    groups = (x.reshape(len(x), -1, products.GROUP_WORDS, 2, 2) for x in (left, right))
    return np.abs(np.einsum("rgwhb,cgwhb->rcgh", *groups)).max()


if __name__ == "__main__":
    if "--compile-only" not in sys.argv:
        assert max(map(check_sums, range(40))) > 0.97 * 2**15, "the worst case was not reached"
    print(products.TILE_NAME)
