"""Build and rewrite ONNX graphs node by node."""

from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import ClearMetadataAndDocStringPass

OPSET = 18
IR_VERSION = 8  # the oldest that has this opset, so that older runtimes load the graphs


class NodeBuilder:
    """`op.Add(x, 1.0)` adds a node at the end of a graph, or before a node, and returns its output.

    An input that is not an `ir.Value` becomes an initializer, in float32 if it is a float.
    """

    def __init__(self, position: ir.Graph | ir.Node) -> None:
        self.graph: Any = position.graph if isinstance(position, ir.Node) else position
        self._insert: Any = position.prepend if isinstance(position, ir.Node) else position.append

    def __getattr__(self, op_type: str) -> Any:
        def add_node(*inputs: Any, num_outputs: int = 1, **attributes: Any) -> Any:
            values = [x if isinstance(x, ir.Value) else self.add_constant(x) for x in inputs]
            self._insert(node := ir.node(op_type, values, attributes, num_outputs=num_outputs))
            return node.outputs[0] if num_outputs == 1 else node.outputs

        return add_node

    def add_constant(self, data: Any) -> ir.Value:
        array = np.asarray(data)
        array = np.asarray(array, np.float32 if array.dtype.kind == "f" else None, order="C")
        tensor: Any = ir.tensor(array, name=f"constant_{len(self.graph.initializers)}")
        value = ir.val(tensor.name, tensor.dtype, tensor.shape, const_value=tensor)
        self.graph.initializers.add(value)
        return value

    def add_output(self, x: ir.Value, shape: list[Any]) -> None:
        x.dtype, x.shape = ir.DataType.FLOAT, ir.Shape(shape)
        self.graph.outputs.append(x)

    def get_length(self, x: ir.Value) -> ir.Value:
        return self.Gather(self.Shape(x), 0)


def _convert_scan_to_loop(scan: Any) -> None:
    """Rewrite a `Scan` over all its inputs as a `Loop`.

    OpenVINO rejects a nested `Scan`, and can give wrong results when the row count changes.
    """
    body = scan.attributes["body"].as_graph()
    op, index = NodeBuilder(body[0]), ir.val("index", ir.DataType.INT64, [])
    for x, port in zip(scan.inputs, body.inputs, strict=True):
        replace_value(port, op.Gather(x, index))
    condition = ir.val("condition", ir.DataType.BOOL, [])
    body.inputs.clear()
    body.inputs.extend([index, condition])
    body.outputs.insert(0, op.Identity(condition))
    body.outputs[0].type, body.outputs[0].shape = condition.type, condition.shape

    op, scan.op_type = NodeBuilder(scan), "Loop"
    scan.replace_input_with(0, op.get_length(scan.inputs[0]))
    scan.resize_inputs(2)
    scan.replace_input_with(1, op.add_constant(True))


def replace_value(old: ir.Value, new: ir.Value) -> None:
    new.type, new.shape = old.type, old.shape  # which the output of a graph must state
    old.replace_all_uses_with(new, replace_graph_outputs=True)


def remove_unused_initializers(model: ir.Model) -> None:
    """ONNX Runtime warns of each one. The pass for unused nodes leaves those of subgraphs."""
    for graph in model.graphs():
        for name, value in list(graph.initializers.items()):
            if not (value.uses() or value.is_graph_output()):
                del graph.initializers[name]


def finalize_model(model: ir.Model) -> ir.Model:
    """Prepare `model` for saving. Its subgraphs were built apart, so their names may collide."""
    for node in [node for node in model.graph if node.op_type == "Scan"]:
        _convert_scan_to_loop(node)
    remove_unused_initializers(model)
    model.ir_version, model.producer_name = IR_VERSION, "prob-sparse-conformer"
    ClearMetadataAndDocStringPass()(model)  # it holds the paths of the source files
    ports = {*model.graph.inputs, *model.graph.outputs}
    values = [x for graph in model.graphs() for x in (*graph.inputs, *graph.initializers.values())]
    for index, node in enumerate(model.graph.all_nodes()):
        node.name = f"{node.op_type}_{index}"
        values += node.outputs
    for index, value in enumerate(value for value in values if value not in ports):
        value.name = f"{str(value.name).partition('#')[0]}#{index}"
        if value.shape is not None:  # ONNX Runtime assumes that dynamic sizes of one name are equal
            value.shape = ir.Shape([n if isinstance(n, int) else None for n in value.shape])
    return model
