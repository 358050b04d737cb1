"""What a job would launch and hold on a GPU, counted on meta tensors, which need none.

Meta tensors have shapes but no values, so whatever would wait for a GPU raises an error.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from prob_sparse_conformer.evaluation.measure import Job

aten = torch.ops.aten
LAUNCH_NOTHING = (aten._unsafe_view, aten.empty, aten.empty_like, aten.new_empty)


class Cost(NamedTuple):
    operations: int  # views left out
    peak_mib: float  # of the tensors that the job makes


def count_operations(job: Job) -> Cost:
    with _FusedAsOnCuda(), Counter() as counter:
        job()
    return Cost(counter.operations, counter.peak_bytes / 2**20)


class Counter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.operations = self.peak_bytes = 0
        self._live_bytes: dict[StorageWeakRef, int] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if not func.is_view:
            self.operations += func.overloadpacket not in LAUNCH_NOTHING
            self._live_bytes = {
                reference: size
                for reference, size in self._live_bytes.items()
                if not reference.expired()
            }
            for storage in (x.untyped_storage() for x in tree_leaves(result) if torch.is_tensor(x)):
                self._live_bytes[StorageWeakRef(storage)] = storage.nbytes()
            self.peak_bytes = max(self.peak_bytes, sum(self._live_bytes.values()))
        return result


class _FusedAsOnCuda(TorchFunctionMode):
    """On meta tensors PyTorch spells out two functions for which CUDA has one kernel each."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        fused: dict[Any, Any] = {
            F.scaled_dot_product_attention: _run_fused_attention,
            F.dropout: _run_fused_dropout,
        }
        return fused.get(func, func)(*args, **kwargs or {})


def _run_fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    **options: Any,
) -> Tensor:
    bias = None if attn_mask is None else attn_mask.to(query.dtype).expand(*query.shape[:3], -1)
    operands = query, key, value, bias, torch.is_grad_enabled(), dropout_p
    return aten._scaled_dot_product_efficient_attention(*operands, scale=options.get("scale"))[0]


def _run_fused_dropout(x: Tensor, p: float, training: bool, inplace: bool) -> Tensor:
    return torch.native_dropout(x, p, True)[0] if training and p > 0 else x
