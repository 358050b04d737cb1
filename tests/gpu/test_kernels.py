"""Each Triton kernel against its reference: on a GPU if there is one, or else interpreted."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import nn

from attention_cases import KINDS, Case, cases, compute_reference_output
from prob_sparse_conformer.attention.backends.sdpa import SdpaBackend
from prob_sparse_conformer.attention.options import PRESETS, SparseOptions
from prob_sparse_conformer.modeling.subsampling import build_input_layer

pytest.importorskip("triton")

from triton.runtime.jit import KernelInterface

from prob_sparse_conformer.attention.backend import Projections
from prob_sparse_conformer.attention.backends.triton import TritonBackend
from prob_sparse_conformer.engine.cuda import subsampling
from prob_sparse_conformer.kernels.triton import layout
from prob_sparse_conformer.kernels.triton.convolution import convolve_depthwise
from prob_sparse_conformer.kernels.triton.linear import apply_linear, interleave_gates
from prob_sparse_conformer.kernels.triton.norm import NormWeights, add_norm

GUARD_SIZE = 4096
ACTIVATIONS = {"silu": F.silu, "relu": F.relu, "gelu": F.gelu, "glu": F.glu, None: torch.clone}
# The interpreter has no bf16.
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]


def run_examples(count):
    """A GPU compiles a kernel for each example, so it runs fewer."""
    count = 4 if torch.cuda.is_available() else count
    phases = [Phase.generate]  # shrinking would take minutes
    return settings(max_examples=count, phases=phases, suppress_health_check=list(HealthCheck))


@pytest.fixture(autouse=True)
def guard_buffers(monkeypatch):
    """Run kernels on copies between guard values: a stray read gives NaN, and a write is seen."""
    get_launcher = KernelInterface.__getitem__

    def launch(kernel, grid, *arguments, **options):
        guarded, checks = list(arguments), []
        for index, x in enumerate(arguments):
            if torch.is_tensor(x):
                span = 1 + sum((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
                guard = x.new_full([GUARD_SIZE], torch.nan if x.is_floating_point() else 99)
                flat = x.detach().as_strided([span], [1])
                buffer = torch.cat([guard, flat, guard])
                guarded[index] = buffer.as_strided(x.shape, x.stride(), GUARD_SIZE)
                checks.append((flat, guard, buffer.split([GUARD_SIZE, span, GUARD_SIZE])))
        get_launcher(kernel, grid)(*guarded, **options)
        for flat, guard, (before, result, after) in checks:
            torch.testing.assert_close([before, after], [guard, guard], equal_nan=True)
            flat.copy_(result)

    def get_guarded_launcher(kernel, grid):
        return lambda *arguments, **options: launch(kernel, grid, *arguments, **options)

    monkeypatch.setattr(KernelInterface, "__getitem__", get_guarded_launcher)
    with torch.no_grad():
        yield


def assert_close(actual, expected, dtype):
    tolerance = 1e-4 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(actual.float().cpu(), expected, atol=tolerance, rtol=tolerance)


def pack(features, frames, embed, device):
    row_count = layout.count_rows(frames, embed.stride) + 3
    buffer = torch.full((row_count * embed.stride, features.size(2)), torch.nan, device=device)
    batch = layout.allocate_batch(buffer, row_count, len(frames) + 2)
    inputs = features.to(device), torch.tensor(frames, device=device)
    layout.pack(*inputs, batch, embed.stride, embed.min_frames)
    return batch


def measure_errors(case, device, dtype, *backend_classes):
    """Yield each backend's largest error in a frame, relative to the mean norm of a frame."""
    module, x = case.build()
    rows = enumerate(case.lengths)
    expected = torch.cat([compute_reference_output(module, x[b, :n], case) for b, n in rows])
    module.to(device, dtype)
    for backend_class in backend_classes:
        backend = backend_class(case.create_metadata(x.size(1), device=device))
        output = module(x.to(device, dtype), backend)[backend.metadata.valid_mask[..., 0]].cpu()
        yield (output - expected).norm(dim=1).max() / expected.norm(dim=1).mean()


@run_examples(15)
@given(case=cases())
def test_attention_matches_the_reference(device, case):
    case = replace(case, heads=min(case.heads, 2))
    (error,) = measure_errors(case, device, torch.float32, TritonBackend)
    assert error < 3e-5


@pytest.mark.parametrize(
    ("kind", "head_width", "options", "lengths"),
    [
        ("latest", 64, SparseOptions(), [531, 70]),
        ("legacy", 48, SparseOptions(), [403]),
        ("absolute", 128, SparseOptions(dense_below=0), [200]),
        ("latest", 36, SparseOptions(sparse_rate=1.0, max_context=64), [210]),
        ("legacy", 160, PRESETS["exact"], [70]),
        ("latest", 128, PRESETS["paper"], [150, 3]),
        ("latest", 16, SparseOptions(0.05, pool_frames=24, near_frames=4, max_context=None), [261]),
        ("legacy", 16, SparseOptions(0.05, pool_frames=80, near_frames=0, dense_below=0), [235]),
    ],
)
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_attention_in_half_precision_matches_the_reference_at_real_sizes(
    device, dtype, kind, head_width, options, lengths
):
    options = replace(options, selection="random")  # rounding would change a choice by the measure
    case = Case(kind, options, lengths, heads=1, head_width=head_width, padding=5)
    error, pytorch_error = measure_errors(case, device, dtype, TritonBackend, SdpaBackend)
    assert error < min(2 * pytorch_error, 8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("kind", KINDS)
def test_attention_never_reads_padding(device, kind):
    options = SparseOptions(near_frames=4, pool_frames=8, max_context=16, dense_below=20)
    case = Case(kind, options, [45, 7, 0], heads=1, head_width=8, padding=9)
    module, x = case.build()
    qkv = module.to(device).project(x.to(device), packed=True).packed

    def attend(padding_value):
        backend = TritonBackend(case.create_metadata(x.size(1), device=device))
        corrupted = qkv.where(backend.metadata.valid_mask, padding_value)
        return backend.attend(Projections(*corrupted.chunk(3, 2), corrupted), module)

    assert torch.equal(attend(torch.nan), attend(0))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@run_examples(8)
@given(
    shape=st.tuples(*map(st.sampled_from, ([131, 1], [64, 7, 72], [256, 6, 138]))),
    activation=st.sampled_from(["glu", "silu", "relu", "gelu"]),
)
def test_linear_matches_pytorch(device, dtype, shape, activation):
    row_count, in_width, out_width = shape
    layer, x = nn.Linear(in_width, out_width), torch.randn(1, row_count, in_width)
    weights = [interleave_gates(w) if activation == "glu" else w for w in layer.parameters()]
    actual = apply_linear(*(y.to(device, dtype) for y in (x, *weights)), activation)
    assert_close(actual, ACTIVATIONS[activation](layer(x)), dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@run_examples(8)
@given(
    shape=st.sampled_from([(9, 256), (1, 6), (3, 1030), (40, 48)]),
    has_branch=st.booleans(),
    has_final_norm=st.booleans(),
)
def test_add_norm_matches_pytorch(device, dtype, shape, has_branch, has_final_norm):
    def normalize(x, weight, bias, eps):
        return F.layer_norm(x, shape[1:], weight.cpu(), bias.cpu(), eps)

    norm, final = (NormWeights(*torch.rand(2, shape[1]).to(device), eps) for eps in (1e-5, 0.1))
    wide, branch = torch.randn(1, shape[0], 2 * shape[1]), torch.randn(1, *shape).to(dtype)
    expected = wide[..., shape[1] :] + (0.5 * branch if has_branch else 0)
    expected = normalize(expected, *final) if has_branch and has_final_norm else expected
    rest = (branch.to(device), 0.5, final if has_final_norm else None) if has_branch else ()
    residual, output = add_norm(wide.to(device)[..., shape[1] :], norm, dtype, *rest)
    assert_close(residual, expected, torch.float32)
    assert_close(output, normalize(expected, *norm), dtype)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@run_examples(6)
@given(
    lengths=st.lists(st.sampled_from([37, 1, 2, 9]), min_size=2, max_size=3),
    sizes=st.sampled_from([(64, 9), (5, 1), (70, 15)]),
    activation=st.sampled_from(["silu", None]),
)
def test_depthwise_convolution_keeps_utterances_apart(device, dtype, lengths, sizes, activation):
    width, kernel = sizes
    conv = nn.Conv1d(width, width, kernel, padding=kernel // 2, groups=width)
    x = torch.randn(len(lengths), max(lengths), width)
    batch = pack(x, lengths, build_input_layer(None, width, width, 0, 1, 0), device)
    rows = batch.features.where(batch.frame_mask[:, None], torch.nan)[None].to(dtype)
    weights = conv.weight[:, 0].T.contiguous().to(device), conv.bias.to(device)
    output = convolve_depthwise(rows, *weights, activation, batch.layout)
    for index, actual in enumerate(layout.unpack(output, batch.layout, *x.shape[:2])):
        expected = ACTIVATIONS[activation](conv(x[index, : lengths[index]].T).T)
        assert_close(actual, F.pad(expected, (0, 0, 0, x.size(1) - len(expected))), dtype)


@pytest.mark.parametrize(
    ("name", "channels", "dtype", "frames"),
    [
        ("conv2d", 72, torch.float32, [141, 0, 7, 6, 30]),
        ("conv2d", 264, torch.float16, [27, 12]),
        ("conv2dpad", 8, torch.float32, [1, 24, 17]),
        ("conv2d8", 8, torch.float32, [40, 15]),
        ("depthwise8", 8, torch.float32, [271, 1, 16, 0, 35]),
        ("depthwise8", 136, torch.float16, [24, 9]),
        ("conv2d6", 8, torch.float32, [230, 11]),
        ("conv1d2", 8, torch.float32, [5, 9, 0] * 45),  # more utterances than a block of them
        ("linear", 8, torch.float32, [40, 1]),
        pytest.param("conv2d", 256, torch.bfloat16, [900, 333], marks=pytest.mark.gpu),
        pytest.param("depthwise8", 256, torch.bfloat16, [900, 333], marks=pytest.mark.gpu),
    ],
)
def test_input_layer_on_packed_tiles_matches_each_utterance_alone(
    device, monkeypatch, name, channels, dtype, frames
):
    monkeypatch.setattr(subsampling, "TILE_ROWS", 32)
    monkeypatch.setattr(subsampling, "UNFUSED_TILE_ROWS", 32)
    embed = build_input_layer(name, 21, channels, 0.0, channels, 0).eval()
    features = torch.randn(len(frames), max(frames), 21)
    expected = torch.zeros(len(frames), embed.output_length(max(frames)), channels)
    for index, count in enumerate(frames):
        features[index, count:] = torch.nan
        if count >= embed.min_frames:
            expected[index, : embed.output_length(count)] = embed(features[index, None, :count])[0]
    batch = pack(features, frames, embed, device)
    rows = subsampling.PackedInput(embed.to(device), dtype)(batch)
    assert_close(layout.unpack(rows, batch.layout, *expected.shape[:2]), expected, dtype)
