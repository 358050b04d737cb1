from dataclasses import asdict, replace

import pytest
import torch

from encoder_cases import FEATURES, POSITIONS, build_small_encoder
from prob_sparse_conformer.attention.backends import choice, gathered
from prob_sparse_conformer.attention.options import PRESETS
from prob_sparse_conformer.modeling.layers import Dropout

LENGTHS = torch.tensor([700, 211, 3])


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("masked_keys", [0, 384])
def test_every_parameter_gets_a_finite_gradient(
    preset, positions, autocast, masked_keys, monkeypatch
):
    monkeypatch.setattr(choice, "MAX_MASKED_KEYS_ON_CPU", masked_keys)
    options = replace(PRESETS[preset], dense_below=PRESETS[preset].dense_below and 60)
    dropout = {"dropout_rate": 0.1, "attention_dropout_rate": 0.1, "positional_dropout_rate": 0.1}
    encoder = build_small_encoder(**asdict(options), **POSITIONS[positions], **dropout).train()
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        output = encoder(torch.randn(3, 700, FEATURES), LENGTHS)[0]
    (output * torch.randn_like(output)).sum().backward()
    for name, parameter in encoder.named_parameters():
        assert parameter.grad.isfinite().all(), name
        assert parameter.grad.any() or name.endswith(("linear_k.bias", "depthwise_conv.bias")), name


@pytest.mark.parametrize(
    "changes",
    [
        {"dropout_rate": 0.1},
        {"attention_dropout_rate": 0.1},
        {"positional_dropout_rate": 0.1},
        {"stochastic_depth_rate": 0.5},
        {"layer_drop_rate": 0.5},
        {"selection": "random"},
    ],
    ids=str,
)
def test_each_source_of_noise_acts_in_training_only(changes):
    encoder, features = build_small_encoder(dense_below=0, **changes), torch.randn(3, 700, FEATURES)

    def varies():
        first, *others = (encoder(features, LENGTHS)[0] for _ in range(4))
        return not all(torch.equal(first, other) for other in others)

    assert not varies()
    encoder.train()
    assert varies()


@pytest.mark.parametrize("masked_keys", [0, 384])
def test_utterance_under_dense_below_trains_with_exact_attention(masked_keys, monkeypatch):
    monkeypatch.setattr(choice, "MAX_MASKED_KEYS_ON_CPU", masked_keys)
    features = torch.randn(3, 700, FEATURES)
    sparse, exact = (
        build_small_encoder(
            use_cnn_module=False, lazy="value", dense_below=60, sparse_rate=rate
        ).train()(features, LENGTHS)[0]
        for rate in (0.125, 1.0)
    )
    torch.testing.assert_close(sparse[1:], exact[1:], atol=1e-4, rtol=0)
    assert not torch.allclose(sparse[0], exact[0], atol=0.01)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
@torch.no_grad()
def test_other_precisions_agree_with_fp32(dtype):
    encoder, features = build_small_encoder(dense_below=0), torch.randn(3, 700, FEATURES)
    expected = encoder(features, LENGTHS)[0]
    actual = encoder.to(dtype)(features.to(dtype), LENGTHS)[0]
    assert actual.dtype == dtype
    assert (actual - expected).norm() < 0.02 * expected.norm()


def test_long_batch_compiles_whole():
    torch.compiler.reset()
    encoder, features = build_small_encoder(num_blocks=1).train(), torch.randn(2, 4200, FEATURES)
    compiled = torch.compile(encoder, backend="eager", fullgraph=True)
    actual, expected = (
        candidate(features, torch.tensor([4200, 300]))[0] for candidate in (compiled, encoder)
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_recomputing_attention_leaves_the_gradients_as_they_are(monkeypatch):
    monkeypatch.setattr(choice, "MAX_MASKED_KEYS_ON_CPU", 0)

    def compute_gradients(recompute_frames):
        monkeypatch.setattr(gathered, "MIN_CHECKPOINTED_FRAMES", recompute_frames)
        encoder = build_small_encoder(
            share_layers=2, selection="random", attention_dropout_rate=0.2, dense_below=60
        )
        output = encoder.train()(torch.randn(3, 700, FEATURES), LENGTHS)[0]
        return torch.autograd.grad(output, list(encoder.parameters()), torch.randn_like(output))

    torch.testing.assert_close(compute_gradients(1), compute_gradients(10_000))


@pytest.mark.parametrize("rate", [0.1, 0.5, 0.9])
def test_dropout_drops_its_share_and_keeps_the_mean(rate):
    torch.manual_seed(0)
    output = Dropout(rate)(torch.ones(501, 999))
    for column in range(4):  # each quarter of a random word
        assert (output.view(-1)[column::4] == 0).float().mean() == pytest.approx(rate, abs=0.005)
    assert output.mean() == pytest.approx(1, abs=0.02)


def test_gradients_of_gradients_are_those_without_onednn(monkeypatch):
    def second_gradient():
        encoder, features = build_small_encoder(), torch.randn(1, 90, FEATURES, requires_grad=True)
        loss = encoder(features, torch.tensor([90]))[0][..., 0].sum()
        weight = encoder.encoders[0].conv_module.pointwise_conv2.weight
        (gradient,) = torch.autograd.grad(loss, weight, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), features)[0]

    actual = second_gradient()
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: False)
    assert (actual - second_gradient()).norm() < 1e-4 * actual.norm()
