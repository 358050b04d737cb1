"""The SANM encoders against FunASR's, their prompt frames, and their check of int8."""

import pytest
import torch
from funasr.register import tables

from prob_sparse_conformer.attention.options import PRESETS
from prob_sparse_conformer.encoders.sanm import ProbSparseSanmEncoder, ProbSparseSenseVoiceEncoder
from prob_sparse_conformer.engine import cpu_runner
from prob_sparse_conformer.engine.cpu import checked
from prob_sparse_conformer.errors import OptionError
from prob_sparse_conformer.evaluation.benchmark.encoders import SanmSize

CLASSES = {
    "SANMEncoder": ProbSparseSanmEncoder,
    "SenseVoiceEncoderSmall": ProbSparseSenseVoiceEncoder,
}
SHAPE = {"output_size": 32, "attention_heads": 2, "linear_units": 64, "num_blocks": 2}
SHAPE |= {"input_layer": "pe", "dropout_rate": 0.0}
EXACT = {"sparse_rate": 1.0, "max_context": None}


def build_pair(name, input_size=40, options=EXACT, **conf):
    torch.manual_seed(0)
    stock = tables.encoder_classes[name](input_size, **SHAPE | conf)
    for weight in stock.parameters():  # so that no norm is the identity
        weight.data += 0.1 * torch.randn_like(weight) * (weight.ndim == 1)
    encoder = CLASSES[name](input_size, **SHAPE | conf | options)
    encoder.load_state_dict(stock.state_dict())
    return stock, encoder


def encode(encoder, features):
    return encoder(features[None].clone(), torch.tensor([len(features)]))[0][0]


def compute_error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("name", "input_size", "conf"),
    [
        ("SANMEncoder", 40, {}),
        (
            "SANMEncoder",
            32,
            {"sanm_shfit": 5},
        ),  # the punctuation model's first block has a residual
        ("SANMEncoder", 40, {"kernel_size": 4, "num_blocks": 1}),
        ("SenseVoiceEncoderSmall", 40, {"tp_blocks": 2}),
        ("SenseVoiceEncoderSmall", 40, {}),
    ],
)
def test_exact_matches_stock_in_outputs_and_gradients(name, input_size, conf):
    stock, encoder = build_pair(name, input_size, **conf)
    assert list(dict(encoder.named_parameters())) == list(dict(stock.named_parameters()))
    features, lengths = torch.randn(3, 50, input_size), torch.tensor([50, 1, 23])
    valid_mask = torch.arange(50) < lengths[:, None]
    expected, actual = (module(features.clone(), lengths) for module in (stock, encoder))
    assert len(actual) == len(expected) and actual[1].tolist() == expected[1].tolist()
    outputs = [result[0][valid_mask] for result in (actual, expected)]
    torch.testing.assert_close(*outputs, atol=1e-4, rtol=1e-4)
    direction = torch.randn_like(outputs[0])
    torch.testing.assert_close(
        torch.autograd.grad(outputs[0], list(encoder.parameters()), direction),
        torch.autograd.grad(outputs[1], list(stock.parameters()), direction),
        atol=1e-4,
        rtol=1e-4,
    )
    with torch.no_grad():
        inferred = encoder.eval()(features, lengths)[0][valid_mask]
    torch.testing.assert_close(inferred, outputs[1], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", CLASSES)
@torch.no_grad()
def test_default_attention_is_exact_up_to_30_seconds(name):
    stock, encoder = build_pair(name, options={"precision": "fp32"})
    features = torch.randn(700, 40)
    errors = [
        compute_error(encode(encoder.eval(), x), encode(stock, x))
        for x in (features[:504], features)
    ]
    assert errors[0] < 1e-5 < errors[1]
    encoder.options = PRESETS["default"]
    assert encoder.options.is_exact_at(504)


@pytest.mark.parametrize("name", CLASSES)
def test_tiles_and_padding_do_not_change_a_sparse_result(name, monkeypatch):
    monkeypatch.setattr(cpu_runner, "ATTENTION_FRAMES", 40)
    monkeypatch.setattr(cpu_runner, "LOCAL_FRAMES", 30)
    options = {"dense_below": 20, "max_context": 16, "pool_frames": 4, "near_frames": 4}
    encoder = build_pair(name, options=options | {"precision": "fp32"}, sanm_shfit=2)[1].eval()
    batch = torch.randn(3, 150, 40), torch.tensor([150, 12, 77])
    expected = encoder(*batch)[0]
    with torch.no_grad():
        torch.testing.assert_close(encoder(*batch)[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "is_global"), zip(CLASSES, [False, True], strict=True))
@torch.no_grad()
def test_only_a_prompt_sees_and_is_seen_by_distant_frames(name, is_global):
    encoder = build_pair(name, options={"precision": "fp32"}, num_blocks=1)[1].eval()
    features = torch.randn(1500, 40)
    for changed, observed in ((0, -1), (-1, 0)):
        other = features.clone()
        other[changed] *= -1
        is_equal = encode(encoder, other)[observed].equal(encode(encoder, features)[observed])
        assert is_equal != is_global


@torch.no_grad()
def test_layers_with_planted_outliers_stay_in_fp32(monkeypatch):
    def measure_int8(has_outliers):
        stock, encoder = build_pair("SANMEncoder", options={"precision": "int8"}, output_size=64)
        if has_outliers:  # the same function, with one hidden unit 1,000 times as large
            feed_forward = encoder.encoders[0].feed_forward
            feed_forward.w_1.weight[3] *= 1000
            feed_forward.w_1.bias[3] *= 1000
            feed_forward.w_2.weight[:, 3] /= 1000
        features = torch.randn(80, 40)
        error = compute_error(encode(encoder.eval(), features), encode(stock, features))
        layers = encoder._cache.entry[1].named_modules()
        checks = {name: x for name, x in layers if isinstance(x, checked.CheckedLayer)}
        return error, [name for name, x in checks.items() if x.error > checked.MAX_INT8_ERROR]

    clean_error, clean_fallbacks = measure_int8(has_outliers=False)
    error, fallbacks = measure_int8(has_outliers=True)
    assert 1e-4 < error < 1.2 * clean_error < 0.03
    assert (clean_fallbacks, fallbacks) == ([], ["blocks.1.feed_forward.w_1"])
    monkeypatch.setattr(checked, "MAX_INT8_ERROR", float("inf"))
    assert measure_int8(has_outliers=True)[0] > 10 * error


@pytest.mark.parametrize(
    "conf",
    [
        {"input_layer": "pe_online"},
        {"normalize_before": False},
        {"interctc_layer_idx": [1]},
        {"qk_norm": True},
        {"lora_list": ["q"]},
        {"sanm_shfit": -1},
        {"tp_blocks": 2},
    ],
)
def test_unsupported_option_is_refused_by_name(conf):
    with pytest.raises(OptionError, match=next(iter(conf))):
        ProbSparseSanmEncoder(40, **SHAPE | conf)


@torch.no_grad()
def test_benchmark_rows_compute_the_stock_output():
    size, features = SanmSize("paraformer", blocks=2), torch.randn(20, 560)
    expected = encode(size.build_encoder("stock"), features)
    for row in ("exact", *size.peer_bases):
        assert compute_error(encode(size.build_encoder(row), features), expected) < 1e-4
