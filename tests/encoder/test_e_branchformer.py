"""The E-Branchformer against both stock ones, and on each of our paths."""

import importlib
from dataclasses import asdict

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from attention_cases import sparse_options
from encoder_cases import E_BRANCHFORMER_POSITIONS as POSITIONS
from encoder_cases import (
    FEATURES,
    SMALL_E_BRANCHFORMER,
    build_small_e_branchformer,
    perturb_vectors,
)
from prob_sparse_conformer import ProbSparseEBranchformerEncoder
from prob_sparse_conformer.attention.options import PRESETS
from prob_sparse_conformer.engine import cpu_runner
from prob_sparse_conformer.engine.cpu.convolution import DepthwiseConvolution
from prob_sparse_conformer.engine.prepare import is_unmodified
from prob_sparse_conformer.errors import OptionError
from prob_sparse_conformer.modeling.checkpoint import to_current_key
from prob_sparse_conformer.models.registry import E_BRANCHFORMER

EXACT = asdict(PRESETS["exact"])
toolkits = pytest.mark.parametrize("toolkit", ["espnet", "funasr"])


def import_stock_class(toolkit):
    return importlib.import_module(E_BRANCHFORMER.get_stock_module(toolkit)).EBranchformerEncoder


def build_pair(toolkit, input_size=FEATURES, **changes):
    conf = SMALL_E_BRANCHFORMER | changes
    stock = perturb_vectors(import_stock_class(toolkit)(input_size, **conf))
    plugin = ProbSparseEBranchformerEncoder(input_size, **conf, **EXACT)
    plugin.load_state_dict(stock.state_dict())
    return stock, plugin


def assert_same_in_eval(stock, plugin, frames, input_size=FEATURES, **extra):
    """Both with gradients on and off, which take different paths."""
    inputs = torch.randn(1, frames, input_size), torch.tensor([frames])
    expected = stock.eval()(*inputs, **extra)
    for with_gradients in (True, False):
        with torch.set_grad_enabled(with_gradients):
            actual = plugin.eval()(*inputs, **extra)
        torch.testing.assert_close(actual[:2], expected[:2], atol=1e-4, rtol=0)


def run_training_step(encoder, frames):
    """The output at real frames, and the gradients of the features and the weights."""
    torch.manual_seed(0)
    features = torch.randn(len(frames), max(frames), FEATURES, requires_grad=True)
    output, lengths, _ = encoder.train()(features, torch.tensor(frames))
    output = output[torch.arange(output.size(1)) < lengths[:, None]]
    torch.manual_seed(1)  # the stock encoder has drawn for its layer drop
    (output * torch.randn_like(output)).mean(0).sum().backward()
    return output, features.grad, {to_current_key(k): p.grad for k, p in encoder.named_parameters()}


@toolkits
@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize("by_layer_type", [False, True])
def test_outputs_and_gradients_match(toolkit, positions, by_layer_type):
    stock, plugin = build_pair(toolkit, **POSITIONS[positions])
    if by_layer_type:
        conf = SMALL_E_BRANCHFORMER | POSITIONS[positions] | {"attention_layer_type": "prob_sparse"}
        plugin = import_stock_class(toolkit)(FEATURES, **conf, sparse_rate=1.0, max_context=None)
        plugin.load_state_dict(stock.state_dict())
    assert list(map(to_current_key, plugin.state_dict())) == list(
        map(to_current_key, stock.state_dict())
    )
    for frames in (7, 92, 2201):
        assert_same_in_eval(stock, plugin, frames)
    actual, expected = (run_training_step(encoder, [92, 92]) for encoder in (plugin, stock))
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@toolkits
@pytest.mark.parametrize(
    "changes",
    [
        *({"input_layer": name} for name in ("linear", "conv2d2", "conv2d6", "conv2d8")),
        {"use_ffn": False},
        {"macaron_ffn": False, "ffn_activation_type": "relu"},
        {"gate_activation": "swish", "merge_conv_kernel": 1},
        {"gate_activation": "tanh", "use_linear_after_conv": True},
        {"interctc_layer_idx": [2, 1]},
        {"interctc_layer_idx": None},
    ],
    ids=str,
)
def test_stock_options_match(toolkit, changes):
    assert_same_in_eval(*build_pair(toolkit, **changes), 611)


@pytest.mark.parametrize(
    ("changes", "input_size"),
    [
        *(({"input_layer": f"conv1d{stride}"}, FEATURES) for stride in (1, 2, 3)),
        ({"input_layer": None}, SMALL_E_BRANCHFORMER["output_size"]),
        (POSITIONS["absolute"] | {"qk_norm": True}, FEATURES),
        (POSITIONS["absolute"] | {"pos_enc_layer_type": "scaled_abs_pos"}, FEATURES),
    ],
    ids=str,
)
def test_espnets_own_options_match(changes, input_size):
    pair = build_pair("espnet", input_size, **changes)
    for frames in (7, 8, 9, 611):
        assert_same_in_eval(*pair, frames, input_size)


@toolkits
def test_defaults_are_the_stock_ones(toolkit):
    stock = import_stock_class(toolkit)(FEATURES)
    plugin = ProbSparseEBranchformerEncoder(FEATURES, **EXACT)
    plugin.load_state_dict(stock.state_dict())
    assert_same_in_eval(stock, plugin, 60)


@toolkits
def test_self_conditioning_matches(toolkit):
    from espnet2.asr.ctc import CTC

    stock, plugin = build_pair(toolkit, interctc_layer_idx=[1, 2], interctc_use_conditioning=True)
    stock.conditioning_layer = plugin.conditioning_layer = nn.Linear(5, stock.output_size())
    assert_same_in_eval(stock, plugin, 92, ctc=CTC(5, stock.output_size()))


def test_espnets_init_gives_the_stock_weights():
    from espnet2.torch_utils.initialize import initialize

    stock, plugin = build_pair("espnet", use_linear_after_conv=True)
    for encoder in (stock, plugin):
        torch.manual_seed(0)
        initialize(encoder, "xavier_uniform")
    expected = {to_current_key(key): value for key, value in stock.state_dict().items()}
    torch.testing.assert_close(dict(plugin.state_dict()), expected, atol=0, rtol=0)


@pytest.mark.parametrize("layers", [[0, 1, 2, 3], [2]])
def test_checkpointing_saves_memory_and_changes_no_gradient(layers):
    conf = {"dropout_rate": 0.2, "positional_dropout_rate": 0.2, "attention_dropout_rate": 0.2}
    conf |= {"sparse_rate": 0.3, "share_layers": 2, "max_context": 32}

    def step(**more):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            return run_training_step(build_small_e_branchformer(**conf, **more), [2100, 333]), len(
                saved
            )

    (expected, before), (actual, after) = step(), step(gradient_checkpoint_layers=layers)
    torch.testing.assert_close(actual, expected)
    assert after < 0.8 * before


@settings(max_examples=25)
@given(
    options=sparse_options,
    positions=st.sampled_from(list(POSITIONS.values())),
    frames=st.lists(st.sampled_from([150, 0, 7, 12, 83, 301]), min_size=2, max_size=3),
    tile_frames=st.sampled_from([3, 32, 512]),
    input_layer=st.sampled_from(["conv2d", "conv1d3"]),
)
def test_batch_padding_and_tiles_change_nothing(
    options, positions, frames, tile_frames, input_layer
):
    encoder = build_small_e_branchformer(input_layer=input_layer, **positions, **asdict(options))
    batch = torch.randn(len(frames), max(frames) + 37, FEATURES)
    for row, count in zip(batch, frames, strict=True):
        row[count:] = torch.nan
    batched = encoder(batch, torch.tensor(frames))[0]  # as on a GPU
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_runner, "ATTENTION_FRAMES", 40)
        patch.setattr(cpu_runner, "LOCAL_FRAMES", tile_frames)
        torch.testing.assert_close(
            encoder(batch, torch.tensor(frames))[0], batched, atol=1e-4, rtol=0
        )


@pytest.mark.parametrize(("precision", "bound"), [("bf16", 0.01), ("int8", 0.025)])
@torch.no_grad()
def test_lower_precision_is_used_and_is_close(precision, bound):
    inputs = torch.randn(1, 900, FEATURES), torch.tensor([900])
    expected = build_small_e_branchformer()(*inputs)[0]
    encoder = build_small_e_branchformer(precision=precision)
    assert is_unmodified(encoder.encoders[0])
    assert 1e-4 < (encoder(*inputs)[0] - expected).norm() / expected.norm() < bound


@torch.no_grad()
def test_kernels_gelu_is_the_exact_one():
    x = torch.cat([torch.linspace(-9, 9, 999), torch.tensor([-1e30, 1e30, torch.nan])])[None, None]
    identity = nn.Conv1d(1, 1, 1, bias=False)
    nn.init.ones_(identity.weight)
    kernel = DepthwiseConvolution(identity, nn.GELU())
    torch.testing.assert_close(kernel(x), nn.GELU()(x), atol=1e-6, rtol=1e-6, equal_nan=True)

    block = build_small_e_branchformer().encoders[0]
    block.cgmlp.channel_proj1[1].approximate = "tanh"
    assert not is_unmodified(block)


@pytest.mark.parametrize(
    "conf",
    [
        {"cgmlp_linear_units": 33},
        {"cgmlp_conv_kernel": 4},
        {"merge_conv_kernel": 0},
        {"gate_activation": "gelu"},
        {"use_ffn": "yes"},
        {"attention_layer_type": "fast_selfattn"},
        {"gradient_checkpoint_layers": 3},
        {"macaron_style": True},
        {"selfattention_layer_type": "prob_sparse"},
    ],
    ids=str,
)
def test_bad_option_is_refused_by_name(conf):
    with pytest.raises(OptionError, match=next(iter(conf))):
        build_small_e_branchformer(**conf)
