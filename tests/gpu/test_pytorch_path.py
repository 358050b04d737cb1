"""The plain PyTorch path on a GPU. Without one, the CPU is made to take it."""

import copy
from dataclasses import replace

import pytest
import torch
import torch.distributed as distributed
from torch import nn
from torch.utils.checkpoint import checkpoint

from attention_cases import Case, compute_reference_output
from encoder_cases import (
    FEATURES,
    POSITIONS,
    build_small_e_branchformer,
    build_small_encoder,
    perturb_vectors,
)
from gpu_cases import SPARSE, assert_matches_cpu, get_runner, make_batch, replicate_module
from prob_sparse_conformer.attention.backends.sdpa import SdpaBackend
from prob_sparse_conformer.attention.options import SparseOptions
from prob_sparse_conformer.engine import cuda_backend as precision
from prob_sparse_conformer.engine import cuda_runner as runner
from prob_sparse_conformer.engine import drop_in
from prob_sparse_conformer.errors import OptionError


@pytest.fixture
def encoder(gpu):
    return build_small_encoder(num_blocks=2, **SPARSE).to(gpu)


@pytest.fixture
def layer_type(gpu):
    stock = pytest.importorskip("espnet2.asr.encoder.conformer_encoder")
    conf = {"output_size": 16, "attention_heads": 2, "linear_units": 8, "num_blocks": 3}
    encoder = perturb_vectors(stock.ConformerEncoder(FEATURES, **conf, rel_pos_type="latest"))
    drop_in.swap_attention(encoder, SparseOptions(**SPARSE, precision="fp32"))
    return encoder.eval().to(gpu)


def make_inputs(device, *lengths):
    features, lengths = make_batch(*lengths)
    return features.nan_to_num().to(device), lengths.to(device)


def compute_gradients(module, output):
    weights = [weight for weight in module.parameters() if weight.requires_grad]
    return torch.autograd.grad(output.sin().sum(), weights)


@pytest.mark.parametrize("kind", ["latest", "legacy", "absolute"])
@pytest.mark.parametrize("frames", [45, 91])  # one group of queries, and several
def test_attention_matches_the_reference_with_its_gradients(gpu, kind, frames):
    options = SparseOptions(near_frames=4, pool_frames=4, max_context=16, dense_below=20)
    case = Case(kind, options, [frames, 19], heads=2, head_width=8)
    module, x = case.build()
    expected = torch.cat(
        [compute_reference_output(module, x[b, :n], case) for b, n in enumerate(case.lengths)]
    )
    expected = expected, compute_gradients(module, expected)
    backend = SdpaBackend(case.create_metadata(frames, device=gpu))
    actual = module.to(gpu)(x.to(gpu), backend)[backend.metadata.valid_mask[..., 0]]
    actual = actual, compute_gradients(module, actual)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, check_device=False)


@pytest.mark.parametrize(
    "conf",
    [
        POSITIONS["latest"] | {"input_layer": "depthwise8", "final_norm": False},
        POSITIONS["legacy"] | {"input_layer": "conv2dpad", "max_context": 8},
        POSITIONS["absolute"] | {"qk_norm": True, "interctc_layer_idx": [1]},
        {"input_layer": "linear", "normalize_before": False, "concat_after": True},
        {"positionwise_layer_type": "conv1d", "use_cnn_module": False},
    ],
)
def test_each_precision_gives_the_differentiable_paths_output(gpu, monkeypatch, conf):
    monkeypatch.setattr(runner, "SUBSAMPLING_FRAMES", 15)
    monkeypatch.setattr(runner, "MIN_SUBSAMPLING_FRAMES", 1)
    encoder = build_small_encoder(num_blocks=2, selection="random", **SPARSE | conf).to(gpu)
    features, lengths = make_batch(117, 30, 0, padding=2)
    expected = assert_matches_cpu(encoder, features, lengths, torch.inference_mode)
    encoder.options = replace(encoder.options, precision="auto")
    with torch.no_grad():
        actual = encoder(features.to(gpu), lengths)[0]
    actual, expected = (x[0] if isinstance(x, tuple) else x for x in (actual, expected))
    assert actual.dtype == torch.float32
    assert 1e-4 < (actual - expected).norm() / expected.norm() < 0.02


def test_e_branchformer_is_prepared_for_bf16(gpu):
    encoder = build_small_e_branchformer(selection="random", **SPARSE).to(gpu)
    features, lengths = make_batch(117, 30)
    expected = assert_matches_cpu(encoder, features, lengths)
    encoder.options = replace(encoder.options, precision="bf16")
    with torch.no_grad():
        actual = encoder(features.to(gpu), lengths)[0]
    assert get_runner(encoder).layers
    assert 1e-4 < (actual - expected).norm() / expected.norm() < 0.02


def test_auto_is_bf16_where_a_gpu_has_it_unless_attention_is_exact(gpu, monkeypatch):
    assert precision.resolve_gpu_precision(SparseOptions(), gpu) == "bf16"
    assert precision.resolve_gpu_precision(SparseOptions(1.0, max_context=None), gpu) == "fp32"
    monkeypatch.setattr(precision, "has_bf16", lambda device: False)
    assert precision.resolve_gpu_precision(SparseOptions(), gpu) == "fp32"


def test_int8_is_refused_in_inference_only(gpu):
    encoder = build_small_encoder(precision="int8").to(gpu)
    with torch.no_grad(), pytest.raises(OptionError, match="auto, fp32 or bf16 on a GPU"):
        encoder(*make_inputs(gpu, 30))
    assert encoder.train()(*make_inputs(gpu, 30))[0].isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("how", ["cast", "autocast", "hooked"])
@torch.no_grad()
def test_callers_own_arithmetic_is_kept(gpu, dtype, how):
    encoder = build_small_encoder(selection="random", **SPARSE).to(gpu)
    features, lengths = make_inputs(gpu, 90, 50)
    expected = encoder(features, lengths)[0]
    if how == "cast":
        encoder, features = encoder.to(dtype), features.to(dtype)
    elif how == "hooked":
        encoder.encoders[0].register_forward_hook(lambda *_: None)
    with torch.autocast(gpu.type, dtype, enabled=how != "cast"):
        actual = encoder(features, lengths)[0]
    assert actual.dtype == features.dtype
    assert 1e-5 < (actual - expected).norm() / expected.norm() < 4 * torch.finfo(dtype).eps


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.register_forward_hook(lambda module, make_inputs, output: 2 * output),
        lambda layer: setattr(layer, "__class__", Doubled),
        lambda layer: setattr(layer, "forward", lambda x: 2 * nn.Linear.forward(layer, x)),
        lambda layer: [weight.data.mul_(2) for weight in layer.parameters()],
    ],
    ids=["hook", "subclass", "forward", "weights"],
)
@torch.no_grad()
def test_change_to_one_projection_takes_effect(gpu, encoder, change, training):
    features, lengths = make_inputs(gpu, 90, 50)
    expected = copy.deepcopy(encoder).train(training)
    for weight in expected.encoders[1].self_attn.linear_v.parameters():
        weight.mul_(2)
    before = encoder.train(training)(features, lengths)[0]
    change(encoder.encoders[1].self_attn.linear_v)
    actual = encoder(features, lengths)[0]
    torch.testing.assert_close(actual, expected(features, lengths)[0], atol=1e-4, rtol=1e-4)
    assert not torch.allclose(actual, before, atol=0.01)


def test_backward_hook_on_one_projection_runs(gpu, encoder):
    calls = []
    encoder.encoders[0].self_attn.linear_k.register_full_backward_hook(lambda *_: calls.append(1))
    encoder.train()(*make_inputs(gpu, 30))[0].sum().backward()
    assert calls == [1]


@pytest.mark.parametrize(
    ("kind", "training", "sizes"),
    [
        ("latest", True, [3300]),
        ("legacy", False, [300]),
        pytest.param("latest", False, [1100, 1200, 1450], marks=pytest.mark.slow),
    ],
)
def test_encoder_compiles_whole_and_not_for_each_length(gpu, kind, training, sizes):
    graphs = []

    def backend(graph, example_inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    encoder = (
        build_small_encoder(num_blocks=1, dense_below=10, **POSITIONS[kind]).to(gpu).train(training)
    )
    compiled = torch.compile(encoder, backend=backend, fullgraph=True)
    for frames in sizes:
        features, lengths = make_inputs(gpu, frames, 30)
        with torch.set_grad_enabled(training):
            expected, actual = (
                candidate(features, lengths)[0] for candidate in (encoder, compiled)
            )
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    assert len(graphs) <= 2  # for the first length, and then for any
    if training:
        actual, expected = compute_gradients(encoder, actual), compute_gradients(encoder, expected)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_every_parameter_takes_part_in_each_step_of_ddp(gpu, encoder, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        alone = copy.deepcopy(encoder.train())
        wrapped = nn.parallel.DistributedDataParallel(encoder)
        for frames in (90, 30, 90):  # sparse, dense, sparse
            features, lengths = make_inputs(gpu, frames, 20)
            encoder.zero_grad()
            wrapped(features, lengths)[0].sin().sum().backward()
            expected = compute_gradients(alone, alone(features, lengths)[0])
            actual = tuple(weight.grad for weight in encoder.parameters())
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    finally:
        distributed.destroy_process_group()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("name", ["encoder", "layer_type"])
def test_replicas_of_data_parallel_compute_the_same(gpu, request, monkeypatch, name, training):
    module, (features, lengths) = request.getfixturevalue(name), make_inputs(gpu, 90, 50)

    def run(candidate):
        torch.manual_seed(0)
        output = candidate(features, lengths)[0]
        return (output, compute_gradients(module, output)) if training else output

    with torch.set_grad_enabled(training):
        expected = run(module.train(training))
        for _ in range(2):
            (replica, _) = replicate_module(module, monkeypatch)
            torch.testing.assert_close(run(replica), expected, atol=1e-4, rtol=1e-4)


def test_layer_type_shares_one_backend_per_pass_and_no_selection(gpu, layer_type, monkeypatch):
    backends, create_batched_backend = [], drop_in.create_batched_backend

    def counted(*args, **kwargs):
        backends.append(create_batched_backend(*args, **kwargs))
        return backends[-1]

    monkeypatch.setattr(drop_in, "create_batched_backend", counted)
    features, lengths = make_inputs(gpu, 90, 30)
    with torch.no_grad():
        shared = [layer_type(features, lengths)[0] for _ in range(2)]
        assert len(backends) == 2
        for block in layer_type.encoders:
            block.self_attn.register_forward_pre_hook(
                lambda _, args: (*args[:-1], args[-1].clone())
            )
        apart = layer_type(features, lengths)[0]
    assert len(backends) == 5
    torch.testing.assert_close(shared, [apart, apart])
    torch.testing.assert_close(apart, layer_type(features, lengths)[0], atol=1e-4, rtol=1e-4)


def test_recomputed_layers_of_the_layer_type_draw_the_same_dropout(gpu, layer_type):
    features, lengths = make_inputs(gpu, 90, 30)

    def run():
        torch.manual_seed(0)
        return compute_gradients(layer_type, layer_type.train()(features, lengths)[0])

    expected = run()
    for block in layer_type.encoders:
        block.forward = lambda *args, original=block.forward: checkpoint(
            original, *args, use_reentrant=False
        )
    torch.testing.assert_close(run(), expected, atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_layer_type_follows_precision_and_compiles_whole(gpu, layer_type):
    attention, x = layer_type.encoders[0].self_attn, torch.randn(2, 40, 16, device=gpu)
    mask = (torch.arange(40) < torch.tensor([[[40]], [[7]]])).to(gpu)
    attention.options = replace(attention.options, selection="random")
    expected = attention(x, x, x, None, mask)
    attention.options = replace(attention.options, precision="auto")
    torch.compiler.reset()
    for candidate in (attention, torch.compile(attention, backend="eager", fullgraph=True)):
        actual = candidate(x, x, x, None, mask)
        assert actual.dtype == torch.float32
        assert 1e-4 < (actual - expected).norm() / expected.norm() < 0.02
