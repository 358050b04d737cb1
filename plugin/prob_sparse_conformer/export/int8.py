"""Dynamic int8 quantisation of a graph's linear layers and convolutions.

A product has the operators that ONNX Runtime's `quantize_dynamic` writes. That function is not
called, because it has no remedy for outliers and holds several copies of a model in memory.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view
from onnx_ir.passes.common import DeduplicateInitializersPass, RemoveUnusedNodesPass

from prob_sparse_conformer.export import outliers
from prob_sparse_conformer.export.check import TOLERANCES, measure_speech_error, require_within
from prob_sparse_conformer.export.nodes import (
    NodeBuilder,
    finalize_model,
    remove_unused_initializers,
    replace_value,
)
from prob_sparse_conformer.export.outliers import Method, QuantizedLayer, compute_fingerprint
from prob_sparse_conformer.models.model import Model
from prob_sparse_conformer.models.probes import compute_probe_features


def quantize_accurately(
    model: Model, source: Path
) -> tuple[ir.Model, float, Counter[Method | None]]:
    """The int8 form of the graph at `source`, its error, and how many layers use each method.

    The method None is fp32.
    """
    candidates = outliers.measure_layers(model.encoder, model.ctc, compute_probe_features(model))
    for target in outliers.TARGETS:
        layers = outliers.choose_methods(candidates, target)
        graph = quantize_graph(source, layers)
        if (error := measure_speech_error(model, graph, source.parent)) <= TOLERANCES["int8"]:
            break
    methods = Counter(layers[key].method if key in layers else None for key in candidates)
    return graph, require_within(error, "int8", "the int8 encoder"), methods


def quantize_graph(source: Path, layers: Mapping[bytes, QuantizedLayer]) -> ir.Model:
    """The graph at `source`, with each layer whose fingerprint is in `layers` replaced by int8."""
    model = ir.load(source)
    for node in list(model.graph.all_nodes()):
        weight = _get_weight(node)
        if weight is not None and (layer := layers.get(compute_fingerprint(weight))):
            (_replace_convolution if node.op_type == "Conv" else _replace_linear)(node, layer)
    RemoveUnusedNodesPass()(model)
    remove_unused_initializers(model)
    ir.external_data.load_to_model(model)  # so that the result may replace `source`
    # With their constants shared, layers that have one input rotate and quantise it once.
    return finalize_model(DeduplicateInitializersPass()(model).model)


def _get_weight(node: Any) -> np.ndarray | None:
    """The weight [inputs, outputs] of a linear layer, or of a convolution that can be unfolded.

    Depthwise ones stay in fp32, and so does the first, whose one input channel is the features.
    """
    if node.op_type not in ("Conv", "Gemm", "MatMul") or node.inputs[1].const_value is None:
        return None
    weight = node.inputs[1].const_value.numpy()
    if node.op_type == "Conv" and weight.shape[1] > 1 and not any(node.attributes.get_ints("pads")):
        return weight.transpose(2, 3, 1, 0).reshape(-1, len(weight))
    return (weight.T if node.attributes.get_int("transB") else weight) if weight.ndim == 2 else None


def _replace_linear(node: Any, layer: QuantizedLayer) -> None:
    [output], biases = node.outputs, node.inputs[2:]
    match output.consumers():
        case [add] if not biases and add.op_type == "Add":  # a `MatMul` has its bias in an `Add`
            if biases := [x for x in add.inputs if x.const_value is not None and len(x.shape) == 1]:
                [output] = add.outputs
    replace_value(output, _add_product(NodeBuilder(node), node.inputs[0], layer, biases))


def _replace_convolution(node: Any, layer: QuantizedLayer) -> None:
    """Write a convolution as a product with its input's patches: only products are fast in int8."""
    op, (x, weight, *biases) = NodeBuilder(node), node.inputs
    (output_channels, channels, *kernel), (_, _, times, bands) = weight.shape, x.shape
    time_stride, band_stride = node.attributes.get_ints("strides")
    indices = sliding_window_view(np.arange(times * bands).reshape(times, bands), kernel)
    indices = indices[::time_stride, ::band_stride]  # [times, bands, *kernel] of the output

    def unfold(rows: ir.Value) -> ir.Value:
        patches = op.Gather(rows, indices.flatten()) if len(layer.weight) > channels else rows
        return op.Reshape(patches, [-1, len(layer.weight)])

    x = op.Reshape(op.Transpose(x, perm=[0, 2, 3, 1]), [-1, channels])
    if any(layer.method):
        y = _add_product(op, unfold(x), layer, biases)
    else:  # each value is quantised once, and the patches are copied as bytes
        y = _add_product(op, x, layer, biases, unfold)
    y = op.Reshape(y, [1, *indices.shape[:2], output_channels])
    replace_value(node.outputs[0], op.Transpose(y, perm=[0, 3, 1, 2]))


def _add_product(
    op: NodeBuilder, x: Any, layer: QuantizedLayer, biases: Any, unfold: Callable = lambda x: x
) -> ir.Value:
    """`x` times the layer's weight, plus any `biases`. `unfold` applies to the quantised `x`."""
    if layer.method.rotates:
        groups = op.MatMul(op.Reshape(x, [-1, outliers.GROUP]), outliers.ROTATION)
        x = op.Reshape(groups, op.Shape(x))
    if layer.method.scales_frames:
        peaks = op.Max(op.ReduceMax(op.Abs(x), [-1]), 1e-12)
        x = op.Div(x, peaks)
    levels, scale, zero_point = op.DynamicQuantizeLinear(x, num_outputs=3)
    weight_zero_points = np.zeros(len(layer.scales), np.int8)
    sums = op.MatMulInteger(unfold(levels), layer.weight, zero_point, weight_zero_points)
    y = op.Mul(op.Cast(sums, to=ir.DataType.FLOAT), op.Mul(scale, layer.scales))
    if layer.method.scales_frames:
        y = op.Mul(y, peaks)
    return op.Add(y, layer.bias_correction.numpy() + sum(b.const_value.numpy() for b in biases))
