"""Inference keeps folded weights, which must follow every way of changing the real ones."""

import copy
import pickle

import pytest
import torch
from torch.nn.utils import prune

from encoder_cases import FEATURES, build_small_encoder
from prob_sparse_conformer.engine import cpu_runner
from prob_sparse_conformer.modeling.layers import FeedForward

INPUT = (
    torch.randn(1, 90, FEATURES, generator=torch.Generator().manual_seed(0)),
    torch.tensor([90]),
)


def load(encoder):
    encoder.load_state_dict(build_small_encoder(seed=1).state_dict())


def assign(encoder):
    encoder.load_state_dict(build_small_encoder(seed=1).state_dict(), assign=True)


def train(encoder):
    encoder.train()(*INPUT)[0][..., 0].sum().backward()
    torch.optim.SGD(encoder.parameters(), lr=0.01, fused=True).step()
    encoder.eval()


def write_through_data(encoder):
    encoder.encoders[1].self_attn.linear_pos.weight.data.mul_(3)


def prune_through_data(encoder):
    encoder.encoders[0].self_attn.linear_v.weight.data[1:8] = 0


def prune_columns_through_data(encoder):
    encoder.encoders[0].feed_forward.w_2.weight.data[:, 1:3] = 0


def edit_a_statistic_through_data(encoder):
    encoder.encoders[0].conv_module.norm.running_mean.data[5] += 9


def change_eps(encoder):
    encoder.encoders[0].norm_ff.eps = 4.0


def replace_a_forward(encoder):
    encoder.encoders[0].feed_forward.w_1.forward = lambda x: x.new_ones(*x.shape[:2], 40)


def swap_an_activation(encoder):
    encoder.encoders[0].feed_forward.activation = torch.nn.Tanh().eval()


def tie_two_layers(encoder):
    encoder.encoders[0].feed_forward = encoder.encoders[0].feed_forward_macaron


def transpose_through_data(encoder):
    weight = encoder.encoders[0].self_attn.linear_v.weight
    weight.data = weight.data.T


def share_a_weight(encoder):
    block = encoder.encoders[0]
    block.feed_forward.w_1.weight = torch.nn.Parameter(block.feed_forward_macaron.w_1.weight)


def parametrize_a_weight(encoder):
    layer = torch.nn.utils.parametrizations.weight_norm(encoder.encoders[0].self_attn.linear_v)
    layer.parametrizations.weight.original0.data *= 2


def prune_a_layer(encoder):
    prune.l1_unstructured(encoder.encoders[0].feed_forward.w_1, "weight", 0.5)


def edit_one_value(encoder):
    with torch.no_grad():
        encoder.encoders[0].conv_module.norm.running_mean[5] += 9


def round_trip_through_bfloat16(encoder):
    encoder.to(torch.bfloat16).to(torch.float32)


def replace_a_layer(encoder):
    attention = encoder.encoders[0].self_attn
    attention.linear_v = torch.nn.Sequential(attention.linear_v, torch.nn.Tanh()).eval()


def remove_a_projection(encoder):
    encoder.encoders[0].self_attn.linear_k = torch.nn.Identity().eval()


def remove_the_end_of_a_branch(encoder):
    encoder.encoders[0].self_attn.linear_out = torch.nn.Identity().eval()
    encoder.encoders[1].conv_module.pointwise_conv2 = torch.nn.Identity().eval()


def replace_a_dropout(encoder):
    encoder.encoders[0].dropout = torch.nn.Tanh().eval()


def subclass_a_branch(encoder):
    class WithShortcut(FeedForward):
        def forward(self, x, valid_mask):
            return super().forward(x) + x

    encoder.encoders[0].feed_forward.__class__ = WithShortcut


def change_a_branch_scale(encoder):
    encoder.encoders[0].ff_scale = 0.0


def write_through_numpy(encoder):
    encoder.encoders[0].feed_forward.w_2.weight.detach().numpy()[:] *= 2


def write_a_statistic_through_numpy(encoder):
    encoder.encoders[0].conv_module.norm.running_mean.numpy()[5] += 9


def hook_a_layer(encoder):
    encoder.encoders[0].feed_forward.register_forward_hook(lambda module, inputs, output: -output)


@pytest.mark.parametrize(
    "change",
    [
        load,
        assign,
        train,
        write_through_data,
        prune_through_data,
        prune_columns_through_data,
        edit_a_statistic_through_data,
        change_eps,
        replace_a_forward,
        swap_an_activation,
        tie_two_layers,
        transpose_through_data,
        share_a_weight,
        parametrize_a_weight,
        prune_a_layer,
        edit_one_value,
        round_trip_through_bfloat16,
        replace_a_layer,
        remove_a_projection,
        remove_the_end_of_a_branch,
        replace_a_dropout,
        subclass_a_branch,
        change_a_branch_scale,
        write_through_numpy,
        write_a_statistic_through_numpy,
        hook_a_layer,
    ],
)
def test_inference_reflects_a_change_to_the_encoder(change):
    encoder = build_small_encoder(rel_pos_type="latest")
    with torch.inference_mode():
        before = encoder(*INPUT)[0]
    change(encoder)
    with torch.no_grad():
        after = encoder(*INPUT)[0]
    assert not torch.allclose(after, before, atol=1e-3)
    torch.testing.assert_close(after, encoder(*INPUT)[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("get_view", [lambda x: x.data, lambda x: x.detach().numpy()])
@torch.no_grad()
def test_partial_write_through_an_earlier_view_takes_effect(get_view):
    encoder = build_small_encoder()
    view = get_view(encoder.encoders[0].feed_forward.w_2.weight)
    for row in (1, 2):
        before = encoder(*INPUT)[0]
        view[row, 1:3] = 9
        assert_output_changed(encoder, before)


@torch.inference_mode()
def test_partial_write_takes_effect_in_an_encoder_built_in_inference_mode():
    encoder = build_small_encoder()
    before = encoder(*INPUT)[0]
    encoder.encoders[0].feed_forward.w_2.weight[1, 1:3] = 9
    assert_output_changed(encoder, before)


@torch.no_grad()
def test_encoders_that_share_a_weight_both_see_a_write_and_then_stay_cached():
    encoders = build_small_encoder(), build_small_encoder()
    weight = encoders[0].encoders[0].feed_forward.w_2.weight
    encoders[1].encoders[0].feed_forward.w_2.weight = weight
    outputs = [encoder(*INPUT)[0] for encoder in encoders]
    weight.data[1, 1:3] = 9
    for encoder, before in zip(encoders, outputs, strict=True):
        assert_output_changed(encoder, before)
    for encoder in encoders:
        entry = encoder._cache.entry
        encoder(*INPUT)
        assert encoder._cache.entry is entry


def assert_output_changed(encoder, before):
    actual = encoder(*INPUT)[0]
    assert not torch.allclose(actual, before, atol=1e-3)
    reloaded = build_small_encoder()
    reloaded.load_state_dict(encoder.state_dict())
    assert torch.equal(actual, reloaded(*INPUT)[0])


def test_inference_follows_a_global_hook_and_a_patched_class(monkeypatch):
    encoder = build_small_encoder()

    def infer():
        with torch.no_grad():
            output = encoder(*INPUT)[0]
        torch.testing.assert_close(output, encoder(*INPUT)[0], atol=1e-4, rtol=0)
        return output

    def negate(module, inputs, output):
        return -output if isinstance(module, torch.nn.SiLU) else None

    before = infer()
    with torch.nn.modules.module.register_module_forward_hook(negate):
        assert not torch.allclose(infer(), before, atol=1e-3)
    assert torch.equal(infer(), before)
    monkeypatch.setattr(torch.nn.SiLU, "forward", lambda self, x: x.sin())
    assert not torch.allclose(infer(), before, atol=1e-3)


@torch.no_grad()
def test_weights_are_packed_once_and_stay_plain_parameters():
    encoder = build_small_encoder()
    encoder(*INPUT)
    packed = encoder._cache.entry
    assert all(weight.data.isfinite().all() for weight in encoder.to("cpu").parameters())
    encoder(*INPUT)
    assert encoder._cache.entry is packed
    assert {type(weight) for weight in encoder.parameters()} == {torch.nn.Parameter}


@torch.no_grad()
def test_dynamic_quantisation_finds_the_linear_layers():
    """It is what ESPnet's `quantize_asr_model` does."""
    encoder = build_small_encoder()
    quantized = torch.ao.quantization.quantize_dynamic(encoder, {torch.nn.Linear})
    assert not any(isinstance(layer, torch.nn.Linear) for layer in quantized.modules())
    actual, expected = quantized(*INPUT)[0], encoder(*INPUT)[0]
    assert 1e-4 < (actual - expected).norm() / expected.norm() < 0.1


@torch.inference_mode()
def test_encoder_that_has_run_can_be_copied_and_pickled():
    encoder = build_small_encoder()
    expected = encoder(*INPUT)[0]
    for duplicate in (copy.deepcopy(encoder), pickle.loads(pickle.dumps(encoder))):
        assert torch.equal(duplicate(*INPUT)[0], expected)


@pytest.mark.parametrize("target", [torch.float16, torch.float64, "meta"])
@pytest.mark.parametrize("layer", ["", "encoders.0.feed_forward.w_2"])
@torch.no_grad()
def test_weights_that_do_not_match_the_features_are_an_error_and_not_a_crash(layer, target):
    encoder = build_small_encoder(precision="int8")
    encoder.get_submodule(layer).to(target)
    with pytest.raises((RuntimeError, ValueError), match=r"type|device|float32"):
        encoder(*INPUT)


def test_position_bias_of_another_type_is_converted():
    encoder = build_small_encoder(dense_below=0)
    attention = encoder.encoders[0].self_attn
    for bias in (attention.pos_bias_u, attention.pos_bias_v):
        bias.data = bias.data.half().float()
    expected = encoder(*INPUT)[0]
    for bias in (attention.pos_bias_u, attention.pos_bias_v):
        bias.data = bias.data.half()
    with torch.no_grad():
        torch.testing.assert_close(encoder(*INPUT)[0], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "make_layer"),
    [
        ("norm", lambda: torch.nn.GroupNorm(4, 24)),
        ("norm", lambda: torch.nn.BatchNorm1d(24, track_running_stats=False)),
        ("depthwise_conv", lambda: torch.nn.Conv1d(24, 24, 31, padding=15, groups=24)),
    ],
)
def test_replaced_layer_with_a_larger_radius_sees_all_of_a_long_utterance(
    monkeypatch, name, make_layer
):
    monkeypatch.setattr(cpu_runner, "LOCAL_FRAMES", 512)
    encoder, inputs = build_small_encoder(), (torch.randn(1, 2600, FEATURES), torch.tensor([2600]))
    setattr(encoder.encoders[0].conv_module, name, make_layer().eval())
    with torch.no_grad():
        output = encoder(*inputs)[0]
    torch.testing.assert_close(output, encoder(*inputs)[0], atol=1e-4, rtol=0)


@torch.no_grad()
def test_pruned_layer_does_not_make_every_pass_pack_the_others():
    encoder = build_small_encoder()
    prune_a_layer(encoder)
    encoder(*INPUT)
    packed = encoder._cache.entry
    encoder(*INPUT)
    assert encoder._cache.entry is packed
