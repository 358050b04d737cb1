import subprocess
import sys

import pytest
import torch

from encoder_cases import FEATURES, build_small_encoder
from prob_sparse_conformer import ProbSparseConformerEncoder
from prob_sparse_conformer.attention.options import PRESETS
from prob_sparse_conformer.attention.positions import PositionStyle
from prob_sparse_conformer.engine.drop_in import DropInAttention
from prob_sparse_conformer.errors import InputError, OptionError


@pytest.mark.parametrize(
    ("name", "value", "allowed"),
    [
        ("sparse_rate", 0, "(0, 1]"),
        ("sparse_rate", 1.5, "(0, 1]"),
        ("sparse_rate", "half", "(0, 1]"),
        ("sample_factor", float("nan"), "above 0"),
        ("share_layers", 0, "at least 1"),
        ("share_layers", True, "at least 1"),
        ("pool_frames", 2.5, "whole number"),
        ("near_frames", -1, "at least 0"),
        ("max_context", 0, "null"),
        ("dense_below", -1, "at least 0"),
        ("dense_below", "Auto", "or auto"),
        ("precision", "fp16", "auto, fp32, bf16, int8"),
        ("selection", "top", "kl, random"),
        ("lazy", "mean", "pooled, value"),
        ("sparse_rat", 0.5, "did you mean sparse_rate?"),
        *((name, "yes", "true, false") for name in ("concat_after", "qk_norm", "zero_triu")),
        ("ctc_trim", True, "one layout of chunks"),
        ("positionwise_layer_type", "conv2d", "conv1d-linear"),
        ("input_layer", "vgg2l", "conv2d8"),
        ("pos_enc_layer_type", "rope", "abs_pos"),
        ("selfattention_layer_type", "selfattn", "rel_selfattn"),
        ("attention_heads", 5, "multiple"),
        ("cnn_module_kernel", 8, "odd"),
        ("interctc_layer_idx", [3], "1 to 2"),
        ("stochastic_depth_rate", [0.1], "list of 3"),
    ],
)
def test_bad_option_is_named_with_what_is_allowed(name, value, allowed):
    with pytest.raises(OptionError) as error:
        build_small_encoder(**{name: value})
    assert name in str(error.value)
    assert allowed in str(error.value)


@pytest.mark.parametrize(
    ("shape", "lengths", "message"),
    [
        ((1, 50, FEATURES + 1), [50], "features must be"),
        ((50, FEATURES), [50], "features must be"),
        ((1, 50, FEATURES), [50, 50], r"lengths must be \[1\]"),
        ((1, 50, FEATURES), [51], "lengths must be 0 to 50"),
    ],
)
def test_bad_input_is_refused(shape, lengths, message):
    with pytest.raises(ValueError, match=message):
        build_small_encoder()(torch.zeros(shape), torch.tensor(lengths))


def build_meta_encoder(width, units, **changes):
    shape = {"output_size": width, "linear_units": units, "macaron_style": True, "num_blocks": 2}
    with torch.device("meta"):
        return ProbSparseConformerEncoder(80, **shape, **changes)


def test_auto_dense_below_grows_with_the_cost_outside_attention():
    shapes = (32, 64), (256, 2048), (1024, 4096), (2048, 32768)
    tiny, paper, parakeet, huge = (build_meta_encoder(*x).options.dense_below for x in shapes)
    assert 256 == tiny < paper < parakeet < huge == 2048
    assert paper < 20 * 25  # 20 s at the paper's size is sparse
    assert parakeet > 30 * 12.5  # a TDT's longest segment is not


def test_explicit_dense_below_is_kept_and_an_assigned_auto_is_resolved():
    encoder = build_meta_encoder(1024, 4096, dense_below=256)
    assert encoder.options.dense_below == 256
    encoder.options = PRESETS["default"]
    assert encoder.options == build_meta_encoder(1024, 4096).options
    encoder.options = PRESETS["paper"]
    assert encoder.options.dense_below == 0


def test_mask_with_a_hole_is_refused_with_the_reason():
    masks = torch.arange(50)[None] == 20
    with pytest.raises(OptionError, match="unbroken run"):
        build_small_encoder()(torch.zeros(1, 50, FEATURES), torch.tensor([50]), masks=masks)


def test_streaming_state_is_refused_by_name():
    with pytest.raises(OptionError, match="prev_states"):
        build_small_encoder()(torch.zeros(1, 50, FEATURES), torch.tensor([50]), torch.zeros(1))


def test_encoder_needs_no_toolkit():
    script = """
import sys
sys.modules["espnet2"] = sys.modules["funasr"] = None
import prob_sparse_conformer
assert "torch" not in sys.modules
print(prob_sparse_conformer.ProbSparseConformerEncoder(80, num_blocks=1).output_size())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "256\n"


@pytest.mark.parametrize("with_gradients", [False, True])
def test_layer_type_refuses_unbounded_attention_over_an_hour(with_gradients):
    from espnet2.legacy.nets.pytorch_backend.transformer.attention import MultiHeadedAttention

    stock, x = MultiHeadedAttention(1, 2, 0.0).eval(), torch.zeros(1, 90_000, 2)
    attention = DropInAttention(stock, PositionStyle("absolute", 2), PRESETS["exact"])
    with torch.set_grad_enabled(with_gradients), pytest.raises(InputError, match="max_context"):
        attention(x, x, x, None)
