"""A device that computes on the CPU, counts the host's reads and refuses mixed devices."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

DEVICE, CPU = torch.device("xla"), torch.device("cpu")  # any name that is not the CPU's
READS = {"tolist", "item", "nonzero", "equal", "__bool__", "__int__", "__float__", "__index__"}
MAY_MIX_DEVICES = {"copy_", "__set__", "_has_compatible_shallow_copy_type"}


def is_on_device(tensor):
    return getattr(tensor.untyped_storage(), "is_simulated", False)


class SimulatedDevice(TorchFunctionMode):
    """Within it, a tensor on `DEVICE` is one whose storage is marked."""

    def __init__(self):
        super().__init__()
        self.read_count, self.upload_sizes = 0, []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        uses_device = any(map(is_on_device, tensors))
        if name == "__get__":
            simulated = {"device": DEVICE, "is_cpu": False} if uses_device else {}
            attribute = getattr(function.__self__, "__name__", None)
            return simulated[attribute] if attribute in simulated else function(*args)
        if name == "cpu":
            return self.move_tensor(args[0], CPU, None)
        if name == "to":
            kwargs.pop("copy", None)
            if len(args) > 1 and isinstance(other := args[1], Tensor):
                args = args[0], DEVICE if is_on_device(other) else CPU, other.dtype
            return self.move_tensor(args[0], *torch._C._nn._parse_to(*args[1:], **kwargs)[:2])
        if uses_device and name not in MAY_MIX_DEVICES:
            assert all(is_on_device(x) or not x.dim() for x in tensors), f"{name} mixes devices"
            assert name not in ("numpy", "__array__"), f"{name} of a tensor on the device"
            has_mask = name == "__getitem__" and any(x.dtype == torch.bool for x in tensors[1:])
            self.read_count += name in READS or has_mask
        if kwargs.get("device") is not None:
            uses_device = torch.device(kwargs["device"]).type == DEVICE.type
            kwargs["device"] = CPU if uses_device else kwargs["device"]
        result = function(*args, **kwargs)
        for tensor in tree_leaves(result) if uses_device and name != "copy_" else ():
            if isinstance(tensor, Tensor):
                tensor.untyped_storage().is_simulated = True
        return result

    def move_tensor(self, tensor, device, dtype):
        was_on_device = is_on_device(tensor)
        ends_on_device = was_on_device if device is None else device.type == DEVICE.type
        self.read_count += was_on_device and not ends_on_device
        if ends_on_device and not was_on_device:
            self.upload_sizes.append(tensor.numel())
        result = tensor.to(dtype or tensor.dtype, copy=was_on_device != ends_on_device)
        result.untyped_storage().is_simulated = ends_on_device
        return result
