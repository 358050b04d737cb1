"""Choose a device, and copy to it without waiting for it."""

import logging

import torch
from torch import Tensor

from prob_sparse_conformer.errors import OptionError


def choose_device(required_bytes: int) -> torch.device:
    """`--device auto`: an NVIDIA GPU if one works and has the memory, or else the CPU."""
    if torch.version.cuda is not None and torch.cuda.is_available():
        try:
            device = torch.ones(1, device="cuda").device  # it may be too old for this PyTorch
            reusable_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            if torch.cuda.mem_get_info()[0] + reusable_bytes >= required_bytes:
                return device
            reason = f"it has less than {required_bytes / 2**30:.1f} GiB free"
        except RuntimeError as error:
            reason = str(error).partition("\n")[0]
        logging.getLogger(__name__).warning("Using the CPU and not the GPU: %s", reason)
    return torch.device("cpu")


def parse_device(name: str) -> torch.device:
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:  # each backend has its own
        reason = str(error).partition("\n")[0]
        raise OptionError(f"the device {name} cannot be used: {reason}") from error


def upload_tensor(values: Tensor, device: torch.device) -> Tensor:
    """A copy from pageable memory would first wait for the work that is queued on a GPU."""
    if device.type == "cuda" and values.is_cpu:
        return values.pin_memory().to(device, non_blocking=True)
    return values.to(device)
