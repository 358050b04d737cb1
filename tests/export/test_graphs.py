"""The graphs, in ONNX Runtime, against the encoder that they are traced from."""

import json
from dataclasses import asdict

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic

from encoder_cases import (
    FEATURES,
    POSITIONS,
    SMALL,
    build_small_e_branchformer,
    build_small_encoder,
)
from prob_sparse_conformer.attention.options import PRESETS
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.export import graphs, sessions
from prob_sparse_conformer.export.audit import audit_graph
from prob_sparse_conformer.export.check import make_noise
from prob_sparse_conformer.export.exporter import Exporter, Function, Port
from prob_sparse_conformer.export.int8 import quantize_graph
from prob_sparse_conformer.export.outliers import (
    compute_fingerprint,
    make_candidates,
    measure_layers,
)
from prob_sparse_conformer.export.sessions import Session, save_graph
from prob_sparse_conformer.models.probes import compute_relative_error

MINUTE, BLOCKS = 6000, 2
LATEST, LEGACY, ABSOLUTE = POSITIONS.values()
# Between them they take every branch of the traced code. test_attention.py tries far more options.
CASES = {
    "default": LATEST,
    "paper, legacy": asdict(PRESETS["paper"]) | LEGACY | {"activation_type": "selu"},
    "exact, absolute": asdict(PRESETS["exact"]) | ABSOLUTE | {"input_layer": "conv2dpad"},
    "exact, bounded": LEGACY | {"sparse_rate": 1, "input_layer": "conv2d6"},
    "pooled, unbounded": LEGACY | {"max_context": None, "activation_type": "hardtanh"},
    "random, narrow": LATEST
    | {"selection": "random", "share_layers": 1, "max_context": 7, "pool_frames": 3}
    | {"dense_below": 40, "input_layer": "depthwise8", "subsampling_channels": 4},
    "plain blocks": ABSOLUTE
    | {"macaron_style": False, "use_cnn_module": False, "activation_type": "tanh"}
    | {"dense_below": 0, "input_layer": "linear"},
    "E-Branchformer": {"use_linear_after_conv": True, "input_layer": "conv1d2"},
}


def mark_cases(*quick):
    slow = pytest.mark.slow
    return [pytest.param(name, marks=() if name in quick else slow) for name in CASES]


def build_encoder(case):
    build = build_small_e_branchformer if case == "E-Branchformer" else build_small_encoder
    # A second block shows only whether the selection is shared, which two cases cover.
    blocks = BLOCKS if case in ("default", "random, narrow") else 1
    sizes = {"num_blocks": blocks, "output_size": 32, "linear_units": 64}  # which can be rotated
    return build(**CASES[case] | sizes | {"precision": "fp32"})


def get_dynamic_graph(case):
    return graphs.trace_dynamic_encoder(build_encoder(case), None)


@pytest.fixture(scope="module", params=[0, -1], ids=["plain", "both remedies"])
def int8_graph(request, tmp_path_factory):
    save_graph(get_dynamic_graph("default"), path := tmp_path_factory.mktemp("int8") / "fp32.onnx")
    layers = measure_layers(build_encoder("default"), None, make_noise((100, FEATURES), 0))
    return quantize_graph(path, {key: layer[request.param] for key, layer in layers.items()})


def open_session(graph):
    proto = ir.to_proto(graph)
    onnx.checker.check_model(proto, full_check=True)
    assert [(opset.domain, opset.version) for opset in proto.opset_import] == [("", 18)]
    return Session(proto.SerializeToString())


@torch.no_grad()
def assert_matches(session, encoder, lengths, frames=None, padding_value=torch.nan):
    features = make_noise((len(lengths), frames or max(lengths), encoder.input_size), 0)
    for row, length in enumerate(lengths):
        features[row, length:] = padding_value
    actual = session(features, torch.tensor(lengths))
    expected, counts, _ = encoder(features, torch.tensor(lengths))
    assert actual["encoded_lengths"].tolist() == counts.tolist()
    assert actual["encoded"].shape == expected.shape
    for row, expected_row in zip(actual["encoded"], expected, strict=True):
        assert compute_relative_error(row, expected_row) < 1e-3


@pytest.mark.parametrize("case", mark_cases("default"))
def test_dynamic_graph_matches_pytorch_at_any_length(case):
    encoder, session = build_encoder(case), open_session(get_dynamic_graph(case))
    longest = 2 * MINUTE if encoder.options.max_context is None else 10 * MINUTE
    for lengths in [[1], [7], [100, 1500, 0, 6], [1026, 1027], [515, 516], [longest]]:
        assert_matches(session, encoder, lengths)


@pytest.mark.parametrize("case", mark_cases("default"))
def test_npu_graph_passes_the_audit_and_masks_padding(case):
    encoder = build_encoder(case)
    graph = graphs.trace_static_encoder(encoder, None, 1800)
    audit_graph(graph, "the graph", (), for_npu=True)
    session = open_session(graph)
    for length in (1800, 1555, 1026, 7, 0):
        assert_matches(session, encoder, [length], 1800, padding_value=1e6)


@pytest.mark.parametrize("case", mark_cases("default"))
def test_npu_graph_float_tensors_have_bounded_ranges(case):
    """A large mask, seed or frame index would take the 8-bit range of any tensor that it joins."""
    graph = graphs.trace_static_encoder(build_encoder(case), None, 1800).graph
    floats = [x for node in graph for x in node.outputs if x.dtype == ir.DataType.FLOAT]
    graph.outputs.extend(x for x in floats if not x.is_graph_output())
    session = Session(ir.to_proto(ir.Model(graph, ir_version=8)).SerializeToString())
    outputs = session(make_noise((1, 1800, FEATURES), 0), torch.tensor([1555]))
    counts = {x.name for x in floats if x.shape[-1:] == (1,)}  # ranks and quotas, up to a chunk
    peaks = {x.name: float(outputs[x.name].abs().max()) for x in floats if x.name not in counts}
    assert len(peaks) > 30 and {name: peak for name, peak in peaks.items() if peak > 100} == {}


@pytest.mark.parametrize("op_type", ["Selu", "Softsign", "Where", "NotInOnnx"])
def test_npu_audit_rejects_any_operator_that_is_not_supported(op_type):
    nodes = [ir.node("Relu", []), ir.node(op_type, [])]
    model = ir.Model(ir.Graph([], [], nodes=nodes), ir_version=8)
    assert audit_graph(model, "a.onnx", (), for_npu=False) == sorted(["Relu", op_type])
    with pytest.raises(ModelError, match=rf"unsupported operators are {op_type} \(1\)$"):
        audit_graph(model, "a.onnx", (), for_npu=True)


def test_dynamic_graph_computes_full_rows_for_active_queries_only(tmp_path):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    graph = ir.to_proto(get_dynamic_graph("default")).SerializeToString()
    session = onnxruntime.InferenceSession(graph, options)
    frames = 4096
    features = make_noise((1, 4 * frames + 3, FEATURES), 0).numpy()
    session.run(None, {"features": features, "lengths": np.array([features.shape[1]])})
    events = json.loads((tmp_path / session.end_profiling()).read_text())
    scores = sum(
        int(event["args"]["output_size"]) // 4
        for event in events
        if event["args"].get("op_name") == "Softmax"
    )
    scores_per_query = scores / (frames * SMALL["attention_heads"] * BLOCKS)
    assert scores_per_query == 184 + 640 / 8  # a lazy row for all, and a full one for an eighth


def test_graph_contains_no_source_paths(int8_graph):
    for graph in get_dynamic_graph("default"), int8_graph:
        assert b"prob_sparse_conformer" not in ir.to_proto(graph).SerializeToString()


@torch.no_grad()
def test_int8_output_is_independent_of_batch_and_padding(int8_graph):
    session, features = open_session(int8_graph), make_noise((2, 1500, FEATURES), 0)
    features[0] *= 50
    features[1, 1100:] = 1e6
    inputs = features[1:, :1100], torch.tensor([1100])
    alone = session(*inputs)["encoded"][0]
    batched = session(features, torch.tensor([1500, 1100]))["encoded"][1]
    assert torch.equal(batched[: len(alone)], alone)
    assert compute_relative_error(alone, build_encoder("default")(*inputs)[0][0]) < 0.05


def test_int8_weights_cannot_overflow_a_cpu_without_vnni(int8_graph):
    """There, the products of each pair of bytes with their weights are summed in 16 bits."""
    products = [node for node in int8_graph.graph.all_nodes() if node.op_type == "MatMulInteger"]
    weights = [node.inputs[1].const_value.numpy().astype(int) for node in products]
    assert len(weights) == 2 + 11 * BLOCKS  # the subsampler's two, and the blocks'
    for part in (weight.clip(*side) for weight in weights for side in [(0, None), (None, 0)]):
        assert 255 * np.abs(part[::2] + part[1::2]).max() < 2**15


@pytest.mark.parametrize("shape", [[1, None, 41], [None, 41]], ids=["MatMul", "Gemm"])
@torch.no_grad()
def test_int8_layer_is_more_accurate_than_quantize_dynamic(shape, tmp_path):
    layer, path = torch.nn.Linear(41, 24), tmp_path / "linear.onnx"
    save_graph(Exporter().export(Function(layer, [Port(shape)], [layer])), path)
    clip, example = (make_noise([size or 200 for size in shape], seed) + 3 for seed in (1, 0))
    [plain, _] = make_candidates(clip.flatten(0, -2), layer.weight)
    graph = quantize_graph(path, {compute_fingerprint(layer.weight.numpy().T): plain})
    assert [node.op_type for node in graph.graph].count("Add") == 1

    [plugin_output] = open_session(graph)(example).values()
    quantize_dynamic(path, path, per_channel=True, reduce_range=True)
    [upstream_output] = Session(path)(example).values()
    assert (
        compute_relative_error(plugin_output, layer(example))
        < compute_relative_error(upstream_output, layer(example)) / 2
    )


def test_large_model_keeps_one_session_with_equal_outputs(tmp_path, monkeypatch):
    monkeypatch.setattr(sessions, "MAX_INLINE_BYTES", 0)
    save_graph(get_dynamic_graph("default"), tmp_path / "encoder.onnx")
    small = sessions.EncoderSessions(tmp_path / "encoder.onnx")
    assert small.get_session(is_long=True) is small.get_session(is_long=False)

    monkeypatch.setattr(sessions, "LARGE_BYTES", 0)
    large = sessions.EncoderSessions(small.graph)
    inputs = torch.randn(1, 90, FEATURES), torch.tensor([90])
    for_short, for_long = large.get_session(is_long=False), large.get_session(is_long=True)
    assert for_short is not for_long is large.get_session(is_long=True)
    assert large.get_session(is_long=False) is not for_short
    torch.testing.assert_close(for_long(*inputs), for_short(*inputs))
