"""`exact` against the real ESPnet and FunASR encoders."""

import copy
import importlib
from dataclasses import asdict, replace
from itertools import product

import pytest
import torch

from encoder_cases import FEATURES, POSITIONS, SMALL, build_small_encoder, perturb_vectors
from prob_sparse_conformer import ProbSparseConformerEncoder
from prob_sparse_conformer.attention.options import PRESETS
from prob_sparse_conformer.engine.drop_in import swap_attention
from prob_sparse_conformer.modeling.checkpoint import to_current_key

STOCK = {
    "espnet": "espnet2.asr.encoder.conformer_encoder",
    "funasr": "funasr.models.conformer.encoder",
}
toolkits = pytest.mark.parametrize("toolkit", STOCK)


def build_pair(toolkit, input_size=FEATURES, **changes):
    torch.manual_seed(0)
    conf = SMALL | changes
    stock = perturb_vectors(
        importlib.import_module(STOCK[toolkit]).ConformerEncoder(input_size, **conf)
    )
    plugin = ProbSparseConformerEncoder(input_size, **conf, **asdict(PRESETS["exact"]))
    plugin.load_state_dict(stock.state_dict())
    return stock, plugin


def assert_same_in_eval(stock, plugin, frames=92, input_size=FEATURES, **extra):
    """Both with gradients on and off, which take different paths."""
    features, lengths = torch.randn(1, frames, input_size), torch.tensor([frames])
    expected = stock.eval()(features, lengths, **extra)
    for with_gradients in (True, False):
        with torch.set_grad_enabled(with_gradients):
            actual = plugin.eval()(features, lengths, **extra)
        torch.testing.assert_close(actual[:2], expected[:2], atol=1e-4, rtol=0)


@toolkits
@pytest.mark.parametrize("positions", POSITIONS)
@pytest.mark.parametrize("swapped", [False, True])
def test_outputs_and_gradients_match(toolkit, positions, swapped):
    stock, plugin = build_pair(toolkit, **POSITIONS[positions])
    if swapped:
        plugin = copy.deepcopy(stock)
        swap_attention(plugin, PRESETS["exact"])
    for frames in (7, 92, 1301):
        assert_same_in_eval(stock, plugin, frames)

    features, lengths = torch.randn(2, 92, FEATURES), torch.tensor([92, 92])
    direction = torch.randn(2, 22, SMALL["output_size"])

    def run_training_step(encoder):
        leaf = features.clone().requires_grad_()
        output = encoder.train()(leaf, lengths)[0]
        (output * direction).mean(1).sum().backward()
        gradients = {to_current_key(name): p.grad for name, p in encoder.named_parameters()}
        state = {to_current_key(name): value for name, value in encoder.state_dict().items()}
        return output, leaf.grad, gradients, state

    torch.testing.assert_close(
        run_training_step(plugin), run_training_step(stock), atol=1e-4, rtol=0
    )


@toolkits
@pytest.mark.parametrize(
    "changes",
    [
        *({"input_layer": name} for name in ("linear", "conv2d2", "conv2d6", "conv2d8")),
        *({"activation_type": name} for name in ("relu", "selu", "tanh", "hardtanh")),
        {"macaron_style": False},
        {"use_cnn_module": False},
        {"macaron_style": False, "use_cnn_module": False},
        {"interctc_layer_idx": [2, 1]},
        {"stochastic_depth_rate": 0.3},
    ],
    ids=str,
)
def test_stock_options_match(toolkit, changes):
    assert_same_in_eval(*build_pair(toolkit, **changes), frames=611)


@pytest.mark.parametrize(
    ("toolkit", "changes", "input_size"),
    [
        ("espnet", {"input_layer": "conv2d1"}, FEATURES),
        ("espnet", {"max_pos_emb_len": 10}, FEATURES),
        ("espnet", {"input_layer": None}, SMALL["output_size"]),
        ("funasr", {"input_layer": "conv2dpad"}, FEATURES),
    ],
)
def test_options_of_one_toolkit_match(toolkit, changes, input_size):
    assert_same_in_eval(*build_pair(toolkit, input_size, **changes), input_size=input_size)


ABSOLUTE = POSITIONS["absolute"]
RARE_OPTIONS = [
    {"positionwise_layer_type": "conv1d", "positionwise_conv_kernel_size": 5},
    {"positionwise_layer_type": "conv1d-linear"},
    {"normalize_before": False, "interctc_layer_idx": [1]},
    {"concat_after": True},
    {"concat_after": True, "normalize_before": False},
    {"zero_triu": True, **POSITIONS["latest"]},
    {"zero_triu": True},
    ABSOLUTE | {"pos_enc_layer_type": "scaled_abs_pos"},
    ABSOLUTE | {"pos_enc_layer_type": "scaled_abs_pos", "input_layer": "linear"},
]
RARE_IN_ESPNET = [
    ABSOLUTE | {"qk_norm": True},
    {"qk_norm": True},
    ABSOLUTE | {"pos_enc_layer_type": "conv", "output_size": 32},
    ABSOLUTE | {"pos_enc_layer_type": "conv", "output_size": 32, "input_layer": "linear"},
]


@pytest.mark.parametrize(
    ("toolkit", "changes"),
    [*product(STOCK, RARE_OPTIONS), *product(["espnet"], RARE_IN_ESPNET)],
    ids=str,
)
def test_rare_options_match_with_their_keys_in_order(toolkit, changes):
    stock, plugin = build_pair(toolkit, **changes)
    assert list(plugin.state_dict()) == [to_current_key(name) for name in stock.state_dict()]
    swapped = copy.deepcopy(stock)
    swap_attention(swapped, PRESETS["exact"])
    assert_same_in_eval(stock, swapped)
    assert_same_in_eval(stock, plugin, frames=530 * plugin.subsampling)  # more than one slice


@pytest.mark.parametrize("changes", RARE_OPTIONS + RARE_IN_ESPNET, ids=str)
def test_rare_options_keep_padding_out_on_the_sparse_paths(changes):
    encoder = build_small_encoder(
        **changes | {"interctc_layer_idx": []}, dense_below=0, near_frames=8, pool_frames=8
    )
    features, lengths = torch.randn(2, 300, FEATURES), torch.tensor([300, 170])
    with torch.no_grad():
        alone = encoder(features[1:, :170], lengths[1:])[0][0]
    torch.testing.assert_close(
        encoder(features, lengths)[0][1, : len(alone)], alone, atol=1e-4, rtol=0
    )
    encoder.options = replace(encoder.options, precision="int8")
    with torch.no_grad():
        assert (encoder(features[1:, :170], lengths[1:])[0][0] - alone).norm() < 0.2 * alone.norm()


@toolkits
def test_tokens_as_input_match(toolkit):
    stock, plugin = build_pair(toolkit, input_layer="embed")
    tokens, lengths = torch.randint(FEATURES, (1, 30)), torch.tensor([30])
    expected = stock.eval()(tokens, lengths)[0]
    padded = torch.nn.functional.pad(tokens, (0, 5), value=-1)
    for with_gradients in (True, False):
        with torch.set_grad_enabled(with_gradients):
            actual = plugin.eval()(padded, lengths)[0][:, :30]
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("changes", [{}, {"interctc_layer_idx": [1]}], ids=str)
def test_all_hidden_states_match(changes):
    masks = torch.zeros(1, 92, dtype=torch.bool)
    assert_same_in_eval(*build_pair("espnet", **changes), masks=masks, return_all_hs=True)


def test_masks_replace_lengths():
    encoder = build_small_encoder()
    features = torch.randn(2, 92, FEATURES)
    lengths = torch.tensor([92, 50])
    masks = torch.arange(92) >= lengths[:, None]
    expected = encoder(features, lengths, return_all_hs=True)[:2]
    with torch.no_grad():
        actual = encoder(features, torch.tensor([92, 92]), masks=masks, return_all_hs=True)[:2]
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@toolkits
def test_self_conditioning_matches(toolkit):
    from espnet2.asr.ctc import CTC

    stock, plugin = build_pair(toolkit, interctc_layer_idx=[1, 2], interctc_use_conditioning=True)
    stock.conditioning_layer = plugin.conditioning_layer = torch.nn.Linear(5, stock.output_size())
    assert_same_in_eval(stock, plugin, ctc=CTC(5, stock.output_size()))


@toolkits
def test_parameters_come_in_the_stock_order(toolkit):
    """An optimiser's saved state is matched to parameters by their order."""
    stock, plugin = build_pair(toolkit)
    assert list(plugin.state_dict()) == [to_current_key(name) for name in stock.state_dict()]


def test_checkpoint_with_a_key_missing_is_refused_by_name():
    stock, plugin = build_pair("funasr")
    state = stock.state_dict()
    del state["embed.out.0.bias"]
    with pytest.raises(RuntimeError, match=r"embed\.out\.bias"):
        plugin.load_state_dict(state)
