"""A kernel: how its arguments and scratch memory reach the threads that run its tasks."""

import struct
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Annotated, Any, Generic, TypeVar

import torch
from numba import types
from numba.extending import intrinsic

from prob_sparse_conformer.kernels.cpu.compiler import compile_function
from prob_sparse_conformer.kernels.cpu.threads import ENTRY, LAUNCH, team
from prob_sparse_conformer.kernels.cpu.vectors import CACHE_LINE, Builder, Value, floats, ints, jit

# An argument that is given as a size in words. Each thread gets a pointer to its own buffer.
FloatScratch = Annotated[Any, floats, "scratch"]
IntScratch = Annotated[Any, ints, "scratch"]

SCALARS = {int: types.int64, float: types.float64}
SCRATCH, SCRATCH_BYTES, ARGS = range(ENTRY + 1, ENTRY + 4)  # the rest of a team's state

KernelArgs = TypeVar("KernelArgs", bound=tuple[Any, ...])


class _Scratch(threading.local):
    """The buffers of one thread's launches. Reusing them keeps them in cache."""

    def __init__(self) -> None:
        self.reserve(0)

    def reserve(self, size: int) -> None:
        self.memory = torch.empty(size // 4, dtype=torch.int32, device="cpu")
        self.size, self.address = size, self.memory.data_ptr()


_scratch = _Scratch()


class Kernel(Generic[KernelArgs]):
    """Decorates `body(args, task_index)`. A call runs `task_count` tasks on PyTorch's threads.

    `args` is a NamedTuple of ints, floats, tensors and scratch sizes. The body sees pointers.
    """

    def __init__(self, body: Callable[[KernelArgs, int], None]) -> None:
        self.body, self.args_class = jit(body), body.__annotations__["args"]
        hints = list(self.args_class.__annotations__.values())
        self.field_types = [SCALARS.get(hint) or hint.__metadata__[0] for hint in hints]
        self.scratch = _find_scratch_fields(self.args_class)
        self.tensors = [
            i for i, h in enumerate(hints) if h not in SCALARS and i not in self.scratch
        ]
        formats = "".join("d" if hint is float else "q" for hint in hints)
        self.layout = struct.Struct("q" * (ARGS - LAUNCH) + formats)

    def __call__(self, args: KernelArgs, task_count: int) -> None:
        fields, size, thread_count = list(args), 0, torch.get_num_threads()
        for i in self.tensors:
            fields[i] = 0 if fields[i] is None else fields[i].data_ptr()
        for i in self.scratch:
            fields[i], size = size, size + 4 * (fields[i] + -fields[i] % CACHE_LINE)
        if _scratch.size < thread_count * size:
            _scratch.reserve(thread_count * size)
        header = 0, task_count, self.entry, _scratch.address, size
        self.layout.pack_into(team.state, 8 * LAUNCH, *header, *fields)
        team.run(task_count, thread_count)

    @cached_property
    def entry(self) -> int:
        """The address of the code that runs one task."""
        body = self.body

        def run_task(state: Any, thread_index: int, task_index: int) -> None:
            body(_get_thread_args(state, thread_index), task_index)

        args_type = types.NamedTuple(self.field_types, self.args_class)
        state_type = types.CPointer(types.Tuple([*[types.int64] * ARGS, args_type]))
        return compile_function(run_task, body.__name__, state_type, types.int64, types.int64)


def _find_scratch_fields(args_class: type) -> list[int]:
    hints = args_class.__annotations__.values()
    return [i for i, hint in enumerate(hints) if hint in (FloatScratch, IntScratch)]


@intrinsic
def _get_thread_args(_: Any, state: Any, thread_index: Any) -> Any:
    """The launch's arguments, with its scratch pointers moved to this thread's memory."""
    args_type = state.dtype[ARGS]

    def emit(_: Any, builder: Builder, __: Any, arguments: Any) -> Value:
        header, thread_index = builder.load(arguments[0]), arguments[1]
        args = builder.extract_value(header, ARGS)
        offset = builder.mul(thread_index, builder.extract_value(header, SCRATCH_BYTES))
        offset = builder.add(offset, builder.extract_value(header, SCRATCH))
        for i in _find_scratch_fields(args_type.instance_class):
            pointer = builder.extract_value(args, i)
            moved = builder.add(builder.ptrtoint(pointer, offset.type), offset)
            args = builder.insert_value(args, builder.inttoptr(moved, pointer.type), i)
        return args

    return args_type(state, types.int64), emit
