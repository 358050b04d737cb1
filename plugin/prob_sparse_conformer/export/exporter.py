"""`torch.onnx.export`, with branches and loops whose bodies are exported once, on their own.

`torch.cond` would trace both branches again in every block, with sizes that are formulas of the
input's length. That takes about 15 s a block, where a block's other layers take about 1 s.
"""

import logging
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple
from unittest.mock import patch

import onnx_ir as ir
import torch
from onnxscript import opset18, optimizer
from torch import Tensor, nn
from torch.export import Dim
from torch.onnx._internal.exporter._registration import ONNXRegistry
from torch.utils._pytree import tree_flatten, tree_unflatten

from prob_sparse_conformer.export.nodes import OPSET, finalize_model

PENDING = "pending"  # the domain of an `If` or a `Scan` that has no bodies yet
EXAMPLE_SIZE = 3  # stands for a dynamic size in tracing, which would specialise on 0 or 1
LAYOUT_OPERATORS = {"Gather", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}
SELU_ALPHA, SELU_SCALE = 1.6732632423543772, 1.0507009873554805

# Building the operator registry takes longer than tracing a small function, so it is done once.
_get_registry = staticmethod(cache(ONNXRegistry.from_torchlib))


class Port(NamedTuple):
    """An input or output. A size that is not an `int` is dynamic."""

    shape: Sequence[Any]
    dtype: torch.dtype = torch.float32

    def make_example(self) -> Tensor:
        return torch.zeros([_get_example_size(size) for size in self.shape], dtype=self.dtype)

    def get_dynamic_axes(self) -> dict[int, Any]:
        return {axis: Dim.DYNAMIC for axis, n in enumerate(self.shape) if not isinstance(n, int)}


class Function(NamedTuple):
    """A callable to export as one graph."""

    compute: Callable[..., Any]
    inputs: Sequence[Port]
    weights: Sequence[nn.Module | None] = ()  # the modules whose parameters it reads


class Exporter:
    """Within a function that it exports, `choose` and `scan` provide control flow.

    With `is_static`, every constant is folded. Otherwise large ones, such as the position tables,
    are computed when the graph is loaded.
    """

    def __init__(self, is_static: bool = False) -> None:
        self.is_static = is_static
        self._bodies: dict[str, Function] = {}

    @torch.no_grad()
    def export(self, function: Function) -> ir.Model:
        with _suppress_warnings(), patch.object(ONNXRegistry, "from_torchlib", _get_registry):
            program = torch.onnx.export(
                _FunctionModule(function),
                ([port.make_example() for port in function.inputs],),
                dynamic_shapes=([port.get_dynamic_axes() for port in function.inputs],),
                dynamo=True,
                opset_version=OPSET,
                custom_translation_table=TRANSLATIONS,
                optimize=False,
                verbose=False,
            )
            assert program is not None
            model = program.model
            optimizer.optimize_ir(model, output_size_limit=sys.maxsize, should_fold=self._must_fold)
        self._attach_bodies(model.graph)
        model.opset_imports.pop(PENDING, None)
        return finalize_model(model)

    def choose(
        self,
        condition: Tensor,
        if_true: Callable[..., Tensor],
        if_false: Callable[..., Tensor],
        operands: Sequence[Any],
        shape: Sequence[Any],
    ) -> Tensor:
        """One of two functions of `operands`. Functions of one name share one exported body."""
        leaves, layout = tree_flatten(operands)
        tensors = [leaf for leaf in leaves if leaf is not None]

        def add_body(branch: Callable[..., Tensor]) -> str:
            def compute(*inputs: Tensor) -> Tensor:
                remaining = iter(inputs)
                arguments = [leaf if leaf is None else next(remaining) for leaf in leaves]
                return branch(*tree_unflatten(arguments, layout))

            ports = [Port(x.shape, x.dtype) for x in tensors]
            self._bodies.setdefault(branch.__name__, Function(compute, ports))
            return branch.__name__

        bodies = {"then_branch": add_body(if_true), "else_branch": add_body(if_false)}
        return _add_pending_node("If", [condition, *tensors], bodies, [Port(shape)])[0]

    def scan(
        self,
        step: Callable[..., Any],
        inputs: Sequence[Tensor],
        results: Sequence[Port],
        weights: Sequence[nn.Module | None],
    ) -> Sequence[Tensor]:
        """Stack the `results` that `step` gives for each row of `inputs`."""
        rows = [Port(x.shape[1:], x.dtype) for x in inputs]
        self._bodies[step.__name__] = Function(step, rows, weights)
        stacked = [Port([inputs[0].size(0), *shape], dtype) for shape, dtype in results]
        return _add_pending_node("Scan", inputs, {"body": step.__name__}, stacked)

    def _attach_bodies(self, graph: ir.Graph) -> None:
        exported: dict[str, ir.Graph] = {}
        pending: list[Any] = [node for node in graph if node.domain == PENDING]
        for node in pending:
            for role, attribute in list(node.attributes.items()):
                if (name := attribute.as_string()) not in exported:
                    exported[name] = self.export(self._bodies[name]).graph
                body = exported[name].clone()
                if node.op_type == "If":  # a branch has no inputs, and reads the outer values
                    ir.convenience.replace_all_uses_with(list(body.inputs), node.inputs[1:])
                    body.inputs.clear()
                node.attributes[role] = ir.AttrGraph(role, body)
            node.domain = ""
            if node.op_type == "If":
                node.resize_inputs(1)

    def _must_fold(self, node: ir.Node) -> bool | None:
        """Whether to fold a node whose inputs are constants. None means only if they are small."""
        return True if self.is_static or node.op_type in LAYOUT_OPERATORS else None


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """The exporter's warnings concern the traced code, which a user cannot change."""
    previous_level = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(previous_level)


class _FunctionModule(nn.Module):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.compute = function.compute
        self.weights = nn.ModuleList(module for module in function.weights if module is not None)

    def forward(self, inputs: list[Tensor]) -> Any:
        return self.compute(*inputs)


def _add_pending_node(
    op: str, inputs: Sequence[Tensor], bodies: Any, results: Sequence[Port]
) -> Any:
    shapes, dtypes = zip(*results, strict=True)
    return torch.onnx.ops.symbolic_multi_out(
        f"{PENDING}::{op}", inputs, bodies, dtypes=dtypes, shapes=shapes, version=1
    )


def _get_example_size(size: Any) -> int:
    """Evaluate a symbolic size at `EXAMPLE_SIZE`, so that related sizes stay consistent."""
    if isinstance(size, torch.SymInt):
        formula = size.node.expr
        return int(formula.subs(dict.fromkeys(formula.free_symbols, EXAMPLE_SIZE)))
    return EXAMPLE_SIZE if size is None else size


def _translate_index(x: Any, indices: Sequence[Any]) -> Any:
    """`x[rows]` or `x[:, rows]` as one `Gather`, which copies whole rows."""
    [axis] = [axis for axis, rows in enumerate(indices) if rows is not None]
    return opset18.Gather(x, indices[axis], axis=axis)


def _translate_sort(x: Any, stable: bool = True, dim: int = -1, descending: bool = False) -> Any:
    """`TopK` is stable: ties go to the lower index."""
    axis: Any = opset18.Constant(value_ints=[dim])
    count = opset18.Gather(opset18.Shape(x), axis)
    return opset18.TopK(x, count, axis=dim, largest=descending)


def _translate_selu(x: Any) -> Any:
    """RKNN supports `Elu` but not `Selu`."""
    scale: Any = opset18.Constant(value_float=SELU_SCALE)
    return opset18.Mul(opset18.Elu(x, alpha=SELU_ALPHA), scale)


TRANSLATIONS: Any = {
    torch.ops.aten.index.Tensor: _translate_index,
    torch.ops.aten.sort.stable: _translate_sort,
    torch.ops.aten.selu.default: _translate_selu,
}
