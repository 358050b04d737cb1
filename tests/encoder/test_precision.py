"""Inference in int8 and bf16, against fp32."""

import os
import subprocess
import sys
from dataclasses import asdict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from encoder_cases import FEATURES, POSITIONS, build_small_encoder, perturb_vectors
from prob_sparse_conformer.attention.options import PRESETS
from prob_sparse_conformer.engine.cpu.linear import has_onednn
from prob_sparse_conformer.engine.cpu_backend import LINEAR_LAYERS, CpuInferenceBackend
from prob_sparse_conformer.kernels.cpu import products

BOUNDS = {"fp32": 1e-5, "bf16": 0.01, "int8": 0.025}  # of one layer's output


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return (actual - expected).norm() / expected.norm()


@settings(max_examples=150)
@given(
    precision=st.sampled_from(["int8", "int8", "bf16", "fp32"]),
    rows=st.sampled_from([7, 1, 6, 50, 301]),
    inputs=st.sampled_from([64, 20, 33, 200, 1024]),
    outputs=st.sampled_from([64, 30, 66, 400]),
    has_norm=st.booleans(),
    has_bias=st.booleans(),
    activation=st.sampled_from([None, nn.SiLU(), nn.ReLU(), nn.GELU(), nn.GLU(), nn.Tanh()]),
    threads=st.sampled_from([1, 3]),
)
@torch.no_grad()
def test_linear_layer_of_any_shape_is_close_to_fp32(
    precision, rows, inputs, outputs, has_norm, has_bias, activation, threads
):
    torch.manual_seed(0)
    linear = nn.Linear(inputs, outputs, bias=has_bias)
    norm = perturb_vectors(nn.LayerNorm(inputs)) if has_norm else None
    x = 3 * torch.randn(1, rows, inputs) + 1
    expected = nn.Sequential(*filter(None, [norm, linear, activation]))(x)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        actual = LINEAR_LAYERS[precision](linear.weight, linear.bias, norm, activation)(x)
    assert relative_error(actual, expected) < BOUNDS[precision]


@settings(max_examples=60)
@given(
    rows=st.sampled_from([1, 23, 24, 75, 301]),
    width=st.sampled_from([64, 20, 128]),
    units=st.sampled_from([64, 33, 200]),
    activation=st.sampled_from([nn.SiLU(), nn.GLU(), nn.Tanh()]),
    scale=st.sampled_from([0.5, 1.0, 0.0]),
    threads=st.sampled_from([1, 3, 16]),
)
@torch.no_grad()
def test_fused_int8_branch_equals_the_unfused_layers(
    rows, width, units, activation, scale, threads
):
    widened = 2 * units if isinstance(activation, nn.GLU) else units
    make, norm = LINEAR_LAYERS["int8"], perturb_vectors(nn.LayerNorm(width))
    first = make(torch.randn(widened, width), torch.randn(widened), norm, activation)
    last = make(torch.randn(width, units), torch.randn(width))
    x, residual = torch.randn(1, rows, width), torch.randn(1, width, rows).mT
    expected = residual + scale * last(first(x))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        assert torch.equal(last.forward_fused(first, x, residual, scale), expected)


@settings(max_examples=20)
@given(rows=st.sampled_from([0, 1, 2, 77]), width=st.sampled_from([32, 96]))
@torch.no_grad()
def test_layer_norm_kernel_matches_pytorch(rows, width):
    norm, x = perturb_vectors(nn.LayerNorm(width)), 3 * torch.randn(1, width, rows).mT + 5
    kernel = CpuInferenceBackend("int8").fuse((norm,))
    torch.testing.assert_close(kernel(x), norm(x))
    with pytest.raises(ValueError, match=str(width)):
        kernel(x[..., 1:])


@pytest.mark.skipif(not has_onednn(), reason="only oneDNN keeps a kernel for each shape")
@torch.no_grad()
def test_many_lengths_reach_onednn_as_few_shapes():
    linear = LINEAR_LAYERS["fp32"](torch.randn(4, 4), None)
    with torch.profiler.profile(record_shapes=True) as profile:
        for rows in range(20, 1000, 7):
            assert linear(torch.zeros(1, rows, 4)).shape == (1, rows, 4)
    calls = [event for event in profile.events() if event.name == "mkldnn::_linear_pointwise"]
    assert 0 < len({tuple(event.input_shapes[0]) for event in calls}) < 32


@torch.no_grad()
def test_int8_stays_accurate_beside_outlier_channels_and_frames():
    weight, x = torch.randn(64, 256), torch.randn(100, 256)
    x[:, 7] *= 100  # with one scale a frame and no rotation, the rest would have 2 bits
    weight[:, 7] = 0
    x[3] *= 1e6
    actual, expected = LINEAR_LAYERS["int8"](weight, None)(x), x @ weight.T
    assert relative_error(actual[4:], expected[4:]) < 0.07


@torch.no_grad()
def test_int8_propagates_nan_and_refuses_another_width():
    linear, x = LINEAR_LAYERS["int8"](torch.randn(8, 200), None), torch.randn(3, 200)
    x[1, 3], x[2] = torch.nan, 0
    output = linear(x)
    assert output[0].isfinite().all() and output[1].isnan().all() and not output[2].any()
    with pytest.raises(ValueError, match="200"):
        linear(x[:, :199])


@pytest.mark.parametrize("precision", ["int8", "bf16"])
@pytest.mark.parametrize("input_layer", ["conv2d", "conv2d6", "depthwise8", "linear"])
@torch.no_grad()
def test_encoder_is_close_to_fp32_and_keeps_its_weights(precision, input_layer):
    conf = POSITIONS["latest"] | {"input_layer": input_layer}
    inputs = torch.randn(2, 1200, FEATURES), torch.tensor([1200, 90])
    encoder, in_fp32 = build_small_encoder(**conf, precision=precision), build_small_encoder(**conf)
    assert 1e-4 < relative_error(encoder(*inputs)[0], in_fp32(*inputs)[0]) < 2 * BOUNDS[precision]
    torch.testing.assert_close(encoder.state_dict(), in_fp32.state_dict(), atol=0, rtol=0)


@torch.no_grad()
def test_int8_is_bitwise_independent_of_batch_and_threads(monkeypatch):
    encoder, batch = build_small_encoder(precision="int8"), torch.randn(2, 2300, FEATURES)
    batch[1] *= 1000
    alone = encoder(batch[:1, :2200], torch.tensor([2200]))[0]
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    together = encoder(batch, torch.tensor([2200, 2300]))[0]
    assert torch.equal(together[:1, : alone.size(1)], alone)


@pytest.mark.parametrize(
    ("preset", "has_fast_int8", "chosen"),
    [("default", True, "int8"), ("default", False, "fp32"), ("exact", True, "fp32")],
)
def test_auto_is_int8_where_that_is_faster_and_never_under_exact(
    monkeypatch, preset, has_fast_int8, chosen
):
    monkeypatch.setattr(products, "HAS_FAST_INT8", has_fast_int8)
    assert build_small_encoder(**asdict(PRESETS[preset])).precision == chosen


def test_gradients_are_computed_in_fp32_whatever_the_precision():
    inputs = torch.randn(1, 90, FEATURES), torch.tensor([90])
    assert torch.equal(
        build_small_encoder(precision="int8")(*inputs)[0], build_small_encoder()(*inputs)[0]
    )


ON_ANOTHER_PROCESSOR = """
import sys, torch
from encoder_cases import FEATURES, build_small_encoder
from prob_sparse_conformer.engine.cpu.int8 import Int8Linear
torch.set_grad_enabled(False)
inputs, encoded = torch.load(sys.argv[1])
weight, x = torch.randn(70, 200), torch.randn(9, 200)
assert (Int8Linear(weight, None)(x) - x @ weight.T).norm() < 0.025 * (x @ weight.T).norm()
torch.testing.assert_close(build_small_encoder()(*inputs)[0], encoded, atol=1e-4, rtol=0)
print(build_small_encoder(precision="auto").precision)
"""


@pytest.mark.slow
@pytest.mark.skipif("avx2" not in products.FEATURES, reason="it needs a processor with AVX2")
@pytest.mark.parametrize(
    ("features", "isa", "chosen"), [("+avx2,+fma", "AVX2", "int8"), ("", "SSE41", "fp32")]
)
@torch.no_grad()
def test_kernels_run_on_older_processors(tmp_path, features, isa, chosen):
    inputs = torch.randn(1, 1500, FEATURES), torch.tensor([1500])
    torch.save((inputs, build_small_encoder()(*inputs)[0]), tmp_path / "case.pt")
    processor = {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": features}
    environment = os.environ | processor | {"ONEDNN_MAX_CPU_ISA": isa}
    environment["PYTHONPATH"] = os.pathsep.join(sys.path)
    command = [sys.executable, "-c", ON_ANOTHER_PROCESSOR, tmp_path / "case.pt"]
    assert subprocess.check_output(command, env=environment, text=True).split() == [chosen]
