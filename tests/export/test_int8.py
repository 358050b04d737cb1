"""`--int8` treats the layers that need it, and writes nothing that is too far off."""

from unittest.mock import Mock

import pytest
from torch import nn

from encoder_cases import build_small_encoder
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.export import check, graphs, outliers
from prob_sparse_conformer.export.check import make_noise, measure_speech_error
from prob_sparse_conformer.export.int8 import quantize_accurately, quantize_graph
from prob_sparse_conformer.export.outliers import (
    METHODS,
    choose_methods,
    compute_fingerprint,
    measure_layers,
)
from prob_sparse_conformer.export.sessions import save_graph
from prob_sparse_conformer.models.load import load_model
from prob_sparse_conformer.models.probes import compute_probe_features

PLAIN, ROTATED, BY_FRAME, BOTH = METHODS


@pytest.fixture(scope="module")
def outlier_model(tiny_models, tmp_path_factory):
    """A model and its fp32 graph. Three layers of each block get one huge input channel."""
    model = load_model(str(tiny_models / "transducer-latest"), "exact")
    del model.encoder.encoders[2:]
    for block in model.encoder.encoders:
        for norm, layer in [
            (block.norm_ff_macaron, block.feed_forward_macaron.w_1),
            (block.norm_conv, block.conv_module.pointwise_conv1),
            (block.norm_ff, block.feed_forward.w_1),
        ]:
            norm.weight.data[0] *= 1e4
            norm.bias.data[0] *= 1e4
            layer.weight.data[:, 0] /= 1e4
    path = tmp_path_factory.mktemp("outliers") / "encoder.onnx"
    save_graph(graphs.trace_dynamic_encoder(model.encoder, model.ctc), path)
    return model, path


def test_inaccurate_layers_stay_in_fp32(outlier_model, tmp_path):
    model, path = outlier_model
    layers = measure_layers(model.encoder, model.ctc, compute_probe_features(model))
    plain = quantize_graph(path, {key: candidates[0] for key, candidates in layers.items()})
    assert measure_speech_error(model, plain, tmp_path) > check.TOLERANCES["int8"]

    graph, error, methods = quantize_accurately(model, path)
    assert error < 0.05
    assert methods[None] == 3 * len(model.encoder.encoders)
    products = sum(node.op_type == "MatMulInteger" for node in graph.graph.all_nodes())
    assert products == len(layers) - methods[None]


def test_int8_is_rejected_when_no_target_meets_the_tolerance(outlier_model, monkeypatch):
    monkeypatch.setitem(check.TOLERANCES, "int8", 1e-9)
    monkeypatch.setattr(outliers, "_quantize_weight", spy := Mock(wraps=outliers._quantize_weight))
    with pytest.raises(ModelError, match="nothing was written: the int8 encoder differs"):
        quantize_accurately(*outlier_model)
    weights = [compute_fingerprint(call.args[1].detach().numpy()) for call in spy.call_args_list]
    assert len(set(weights)) == len(weights) > 0  # no weight is rounded again for the next target


@pytest.mark.parametrize(
    ("outlier", "method"),
    [((), PLAIN), ((slice(None), 3), ROTATED), ((3, slice(None)), BY_FRAME)],
    ids=["none", "a channel", "a frame"],
)
def test_choose_methods_matches_the_kind_of_outlier(outlier, method):
    encoder = build_small_encoder(input_layer="linear", num_blocks=1)
    layer = encoder.embed[0] = nn.Linear(64, encoder.output_size())
    features = make_noise((250, 64), 0)
    if outlier:
        features[outlier] *= 12
    chosen = choose_methods(measure_layers(encoder, None, features), target=0.02)
    assert chosen[compute_fingerprint(layer.weight.detach().numpy().T)].method == method
