"""Decides whether the Triton path runs: on a suitable GPU, once it has matched PyTorch's output."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache
from importlib import import_module
from importlib.util import find_spec

import torch
from packaging.version import Version
from torch import Tensor, nn

from prob_sparse_conformer.attention.options import SparseOptions

SWITCH = "PROB_SPARSE_TRITON"
MIN_TRITON = Version("3.6")
LENGTHS = (300, 70)  # of the probe's utterances in encoder frames: one sparse and one dense
DENSE_BELOW = 128
# Of any block's relative error. Rounding changes which queries are selected, and grows with depth:
# bf16 alone moves the last block of Parakeet TDT by about 0.09.
TOLERANCES = {torch.bfloat16: 0.25, torch.float16: 0.1, torch.float32: 0.05}
FALLBACK = "Using the slower PyTorch path on %s, without Triton: %s"

logger = logging.getLogger(__name__)


def can_use_triton(x: Tensor) -> bool:
    return os.environ.get(SWITCH) != "0" and x.dtype in TOLERANCES and has_triton(x.device)


@cache
def has_triton(device: torch.device) -> bool:
    """Whether `device` suits the kernels. For a GPU that does not, the log says why, once."""
    if device.type != "cuda":
        return False
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        reason = "the kernels need an NVIDIA GPU of compute capability 8.0 or more"
    elif not find_spec("triton") or Version(import_module("triton").__version__) < MIN_TRITON:
        reason = f"the kernels need Triton {MIN_TRITON} or later"
    else:
        return True
    logger.warning(FALLBACK, device, reason)
    return False


def create_probe_input(frames: int, width: int, module: nn.Module) -> Tensor:
    """Return [2, frames, width]. It is fixed, and does not use the global random state."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(len(LENGTHS), frames, width, generator=generator, device="cpu")
    return values.to(next(module.parameters()))


def passes_probe(
    run_both: Callable[[SparseOptions], Iterable[Sequence[Tensor]]],
    options: SparseOptions,
    dtype: torch.dtype,
    device: torch.device,
) -> bool:
    """`run_both` returns the outputs of the Triton path in `dtype`, and then PyTorch's."""
    sparse = replace(options, dense_below=min(options.dense_below, DENSE_BELOW))
    try:
        for variant in dict.fromkeys([sparse, replace(sparse, sparse_rate=1.0)]):
            with torch.autocast(device.type, enabled=False):
                pairs = zip(*run_both(variant), strict=True)
                errors = [(x.float() - y).norm() / y.float().norm() for x, y in pairs]
            error = torch.stack(errors).max().item()
            if not error <= TOLERANCES[dtype]:
                raise ArithmeticError(f"its output on a probe is {error:.0%} from PyTorch's")
    except torch.OutOfMemoryError:  # the next call may have the memory
        raise
    except Exception as error:  # Triton passes on whatever its compilers or the driver raise
        logger.warning(FALLBACK, device, error)
        return False
    return True
