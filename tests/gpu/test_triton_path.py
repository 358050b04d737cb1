"""The encoder's Triton path. Without a GPU it is interpreted, and a replay runs the step again."""

import logging
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch

from encoder_cases import FEATURES, POSITIONS, build_small_e_branchformer, build_small_encoder
from gpu_cases import (
    ForbidHostTensors,
    assert_matches_cpu,
    get_runner,
    make_batch,
    replicate_module,
)
from prob_sparse_conformer import ProbSparseConformerEncoder
from prob_sparse_conformer.attention.options import SparseOptions
from prob_sparse_conformer.encoders.sanm import ProbSparseSenseVoiceEncoder
from prob_sparse_conformer.engine.cuda import probe
from prob_sparse_conformer.engine.cuda_graphs import GraphCache, round_to_bucket
from prob_sparse_conformer.engine.drop_in import swap_attention
from prob_sparse_conformer.evaluation.benchmark.counting import Counter
from prob_sparse_conformer.evaluation.benchmark.encoders import PAPER_SIZE

pytest.importorskip("triton")

from triton.runtime.jit import KernelInterface

from prob_sparse_conformer.attention.backends.triton import TritonBackend
from prob_sparse_conformer.engine.cuda import layers, packed

SPARSE = {"sparse_rate": 0.3, "near_frames": 2, "pool_frames": 8, "dense_below": 10}
TINY = {"num_blocks": 1, "attention_heads": 1, "sparse_rate": 1.0, "input_layer": "linear"}
TINY |= {"macaron_style": False, "use_cnn_module": False}


@pytest.fixture(autouse=True)
def small_buckets(device, monkeypatch):
    monkeypatch.setattr(packed, "MIN_BUCKET_ROWS", 16)
    monkeypatch.setattr(packed, "MIN_SLOTS", 2)


def get_graphs(encoder):
    return get_runner(encoder).packed.graphs.graphs


@pytest.mark.parametrize(
    "conf",
    [
        POSITIONS["latest"] | {"input_layer": "depthwise8", "num_blocks": 2, "share_layers": 2},
        POSITIONS["legacy"] | {"input_layer": "conv2dpad", "max_context": 8},
        POSITIONS["absolute"] | {"qk_norm": True, "num_blocks": 2, "interctc_layer_idx": [1]},
        {"use_cnn_module": False, "lazy": "value", "max_context": None, "concat_after": True},
        {"normalize_before": False, "activation_type": "selu", "input_layer": "conv2d6"},
    ],
)
def test_conformer_matches_the_pytorch_path(device, conf):
    encoder = build_small_encoder(**{"num_blocks": 1, "attention_heads": 1} | SPARSE | conf)
    assert_matches_cpu(encoder.to(device), *make_batch(157, 30, 0, padding=2))
    assert get_graphs(encoder) == {}


def test_kernels_reading_the_weights_does_not_prepare_the_encoder_again(device):
    encoder = build_small_encoder(**TINY | {"input_layer": "depthwise8"}).to(device)
    runners = []
    for _ in range(2):
        assert_matches_cpu(encoder, *make_batch(20))
        runners.append(get_runner(encoder))
    assert runners[0] is runners[1]


def test_e_branchformer_matches_the_pytorch_path(device):
    encoder = build_small_e_branchformer(num_blocks=1, attention_heads=1, **SPARSE).to(device)
    assert_matches_cpu(encoder, *make_batch(90, 41))
    assert get_runner(encoder).packed


def test_sense_voice_is_packed_while_its_attention_is_exact(device):
    conf = {"output_size": 16, "attention_heads": 1, "linear_units": 8, "num_blocks": 1}
    encoder = ProbSparseSenseVoiceEncoder(FEATURES, **conf, tp_blocks=1, precision="fp32", **SPARSE)
    for frames in (9, 9, 30, 30):
        assert_matches_cpu(encoder.eval().to(device), *make_batch(frames, 6))
    assert [shape.row_count for shape in get_graphs(encoder)] == [32]


@pytest.mark.parametrize(
    "conf",
    [{"positionwise_layer_type": "conv1d"}, POSITIONS["absolute"] | {"pos_enc_layer_type": "conv"}],
)
def test_layers_that_mix_packed_utterances_take_the_pytorch_path(device, conf):
    encoder = build_small_encoder(**TINY | conf, output_size=16).to(device)
    assert_matches_cpu(encoder, *make_batch(20, 9))
    assert get_runner(encoder).packed is None


def test_bucket_shares_one_graph_and_no_call_sees_another(device):
    encoder = build_small_encoder(**TINY).to(device)
    assert_matches_cpu(encoder, *make_batch(12, 10))
    kept = assert_matches_cpu(encoder, *make_batch(15, 15), torch.inference_mode)
    before = kept.clone()
    assert_matches_cpu(encoder, *make_batch(19))
    assert len(get_graphs(encoder)) == 1
    assert torch.equal(kept, before)


def test_cache_holds_few_graphs_and_drops_those_that_a_larger_one_cannot_share(device):
    cache = GraphCache(device, max_graphs=2)
    recorded = [cache.find_or_record(n, n, lambda n=n: n) for n in (4, 4, 2, 2, 3, 3, 4, 9, 9)]
    assert recorded == [None, 4, None, 2, None, None, 4, None, 9]
    assert cache.graphs == {9: 9}


def test_buckets_waste_one_part_in_their_count_per_octave():
    assert all(size <= round_to_bucket(size, 32) <= size * 33 / 32 for size in range(1, 5000))
    assert len({round_to_bucket(size, 32) for size in range(1025, 2049)}) == 32


@pytest.mark.parametrize(
    "change",
    [
        lambda encoder, state: encoder.load_state_dict(state, assign=True),
        lambda encoder, state: [weight.data.mul_(1.5) for weight in encoder.parameters()],
        lambda encoder, state: encoder.encoders[0].feed_forward.register_forward_hook(
            lambda module, inputs, output: 2 * output
        ),
        lambda encoder, state: setattr(
            encoder, "options", replace(encoder.options, sparse_rate=0.1, lazy="value")
        ),
    ],
)
def test_graphs_follow_changes_to_the_encoder(device, change):
    encoder, inputs = build_small_encoder(**TINY, dense_below=0).to(device), make_batch(14)
    for _ in range(2):
        before = assert_matches_cpu(encoder, *inputs)
    change(encoder, build_small_encoder(seed=1, **TINY).to(device).state_dict())
    assert not torch.allclose(assert_matches_cpu(encoder, *inputs), before, atol=0.01)


@torch.no_grad()
def test_replicas_of_data_parallel_compute_the_same(device, monkeypatch):
    encoder, (features, lengths) = build_small_encoder(**TINY).to(device), make_batch(14)
    expected = encoder(features.to(device), lengths)[0]
    for replica in replicate_module(encoder, monkeypatch):
        actual = replica(features.to(device), lengths)[0]
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("how", ["cast", "autocast"])
def test_callers_fp16_reaches_the_kernels(device, how):
    encoder = build_small_encoder(num_blocks=1, attention_heads=1, sparse_rate=1.0).to(device)
    features, lengths = make_batch(60, 33)
    expected = encoder(features := features.to(device), lengths)[0]
    if how == "cast":
        encoder, features = encoder.half(), features.half()
    with torch.no_grad(), torch.autocast(device.type, torch.half, enabled=how == "autocast"):
        actual = encoder(features, lengths)[0]
    assert get_runner(encoder).packed
    assert actual.dtype == features.dtype
    assert 1e-5 < (actual - expected).norm() / expected.norm() < 4 * torch.finfo(torch.half).eps


def test_threads_get_their_own_results(device):
    encoder = build_small_encoder(**TINY).to(device)
    inputs = [[x.to(device) for x in make_batch(frames)] for frames in range(8, 14)]
    expected = [encoder(*pair)[0] for pair in inputs]

    def encode(pair):
        stream = torch.cuda.Stream() if device.type == "cuda" else None
        with torch.no_grad(), stream or nullcontext():
            return encoder(*pair)[0]

    torch.get_device_module(device).synchronize()
    actual = list(ThreadPoolExecutor(4).map(encode, inputs))
    torch.get_device_module(device).synchronize()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", POSITIONS)
@pytest.mark.parametrize("shape", [(1, 360_000), (3, 2_000)])
def test_no_value_is_read_and_an_hour_takes_under_4_gib(monkeypatch, kind, shape):
    """Meta tensors have sizes but no values, so whatever would wait for a GPU raises."""
    launches = []
    monkeypatch.setattr(probe, "has_triton", lambda device: True)
    monkeypatch.setattr(probe, "passes_probe", lambda *_: True)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # meta has none
    monkeypatch.setattr(
        KernelInterface, "__getitem__", lambda kernel, _: lambda *_, **__: launches.append(kernel)
    )
    with torch.device("meta"):
        conf = PAPER_SIZE | {"num_blocks": 2, "rel_pos_type": "legacy"} | POSITIONS[kind]
        encoder = ProbSparseConformerEncoder(80, **conf, precision="bf16").eval()
        features, lengths = torch.empty(*shape, 80), torch.empty(shape[0], dtype=torch.long)
    with torch.no_grad(), ForbidHostTensors(), Counter() as counter:
        encoder(features, lengths)
    names = [kernel.fn.__name__ for kernel in launches]
    assert names.count("attention_kernel") == 2
    assert names.count("add_norm_kernel") == 1 + 2 * 4  # each sum also computes the next norm
    assert features.nbytes < counter.peak_bytes < 4 * 2**30


def fail_to_compile(*_):
    raise RuntimeError("no C compiler")


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [(fail_to_compile, "no C compiler"), (lambda x, weight, *_: 9 * x @ weight.T, "on a probe")],
)
def test_faulty_kernel_gives_the_pytorch_path_and_one_warning(
    device, monkeypatch, caplog, kernel, reason
):
    monkeypatch.setattr(layers, "apply_linear", kernel)
    encoder = build_small_encoder(**TINY).to(device)
    with caplog.at_level(logging.WARNING):
        for _ in range(2):
            assert_matches_cpu(encoder, *make_batch(14))
    (message,) = caplog.messages
    assert "PyTorch path" in message and reason in message


def test_switch_turns_the_kernels_off(device, monkeypatch):
    monkeypatch.setenv(probe.SWITCH, "0")
    encoder = build_small_encoder(**TINY).to(device)
    assert_matches_cpu(encoder, *make_batch(14))
    assert get_runner(encoder).packed is None


def test_layer_type_gets_the_kernel(device):
    stock = pytest.importorskip("espnet2.asr.encoder.conformer_encoder")
    conf = {"output_size": 16, "linear_units": 8, "num_blocks": 1, "use_cnn_module": False}
    encoder = stock.ConformerEncoder(FEATURES, attention_heads=2, **conf)
    swap_attention(encoder, SparseOptions(**SPARSE, precision="fp32"))
    features, lengths = make_batch(90, 90)
    assert_matches_cpu(encoder.eval().to(device), features, lengths)
    assert get_runner(encoder.encoders[0].self_attn).create_backend is TritonBackend
