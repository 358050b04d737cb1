"""Check a graph's operators against those that NPUs support and those that the user bans."""

import re
from collections import Counter
from collections.abc import Collection, Iterable

import onnx
import onnx_ir as ir

from prob_sparse_conformer.errors import ModelError, OptionError

# The ONNX operators that RKNN Toolkit 2.3.0 lists as supported. Four are left out: `If` and
# `EyeLike` need constant inputs, `GatherElements` is reported to fail on devices, and other
# compilers reject `Where`.
NPU_OPERATORS = """
    Add And ArgMax ArgMin AveragePool BatchNormalization Cast Clip Concat Constant ConstantOfShape
    Conv ConvTranspose Cos DepthToSpace DequantizeLinear Div Dropout Elu Equal Erf Exp Expand
    Flatten Floor Gather Gemm GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual GRU HardSigmoid
    HardSwish Identity InstanceNormalization LayerNormalization LeakyRelu Less LessOrEqual Log
    LogSoftmax LpNormalization LRN LSTM MatMul Max MaxPool MaxRoiPool MaxUnpool
    MeanVarianceNormalization Min Mish Mod Mul Pad Pow PRelu QuantizeLinear ReduceMax ReduceMean
    ReduceMin ReduceSum Relu Reshape Resize ReverseSequence RoiAlign ScatterND Shape Sigmoid Sin
    Size Slice Softmax Softplus SpaceToDepth Split Sqrt Squeeze Sub Tanh Tile Transpose Unsqueeze
"""


def parse_operators(arguments: Iterable[str]) -> set[str]:
    """The ONNX operators named in `arguments`, in any case, between commas or white space."""
    known = {schema.name.lower(): schema.name for schema in onnx.defs.get_all_schemas()}
    names = [name for argument in arguments for name in re.findall(r"[^\s,]+", argument)]
    if unknown := [name for name in names if name.lower() not in known]:
        raise OptionError(f"ONNX has no operator called {', '.join(unknown)}")
    return {known[name.lower()] for name in names}


def audit_graph(model: ir.Model, name: str, banned: Collection[str], for_npu: bool) -> list[str]:
    """Return the sorted operators of `model` and its subgraphs, or raise if one is not allowed."""
    counts = Counter(node.op_type for node in model.graph.all_nodes())
    unsupported = counts.keys() - NPU_OPERATORS.split() if for_npu else ()
    for reason, rejected in {"banned": banned, "unsupported": unsupported}.items():
        if listed := ", ".join(f"{op} ({counts[op]})" for op in sorted(counts) if op in rejected):
            raise ModelError(f"{name} fails the audit; its {reason} operators are {listed}")
    return sorted(counts)
