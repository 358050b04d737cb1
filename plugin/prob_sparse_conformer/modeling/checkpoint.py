"""Every renaming of a checkpoint's keys. Our own names are those of ESPnet 202611.

FunASR, and ESPnet before 202611, keep the subsampler's projection and the positional encoding
together in a Sequential named `out`. No other key of their encoders differs from ours.
"""

import re
from collections.abc import Mapping

from torch import Tensor

FROM_PARAKEET = {
    "ctc_head": "ctc.ctc_lo",
    "subsampling.layers": "embed.conv",
    "subsampling.linear": "embed.out",
    "encoder.layers": "encoder.encoders",
    "feed_forward1": "feed_forward_macaron",
    "feed_forward2": "feed_forward",
    "linear1": "w_1",
    "linear2": "w_2",
    "conv": "conv_module",
    "q_proj": "linear_q",
    "k_proj": "linear_k",
    "v_proj": "linear_v",
    "o_proj": "linear_out",
    "relative_k_proj": "linear_pos",
    "bias_u": "pos_bias_u",
    "bias_v": "pos_bias_v",
    "norm_feed_forward1": "norm_ff_macaron",
    "norm_feed_forward2": "norm_ff",
    "norm_self_att": "norm_mha",
    "norm_out": "norm_final",
    "decoder.embedding": "decoder.embed",
    "decoder.decoder_projector": "joint_network.lin_dec",
    "encoder_projector": "joint_network.lin_enc",
    "joint.head": "joint_network.lin_out",
}
PARAKEET_NAME = re.compile(rf"\b({'|'.join(map(re.escape, FROM_PARAKEET))})\b")


def to_current_key(key: str) -> str:
    """Return `key`, under any prefix, as our encoder and ESPnet 202611 spell it."""
    key = re.sub(r"(?<!upstream)\.upstream\.model\.", ".upstream.upstream.model.", key)  # s3prl's
    key = re.sub(r"\bembed\.out\.0\.(weight|bias)$", r"embed.out.\1", key)
    return re.sub(r"\bembed\.out\.1\.", "embed.pos_enc.", key)


def to_legacy_key(key: str) -> str:
    """Return `key`, under any prefix, as FunASR and older ESPnet spell it."""
    key = re.sub(r"\bembed\.out\.(weight|bias)$", r"embed.out.0.\1", key)
    return re.sub(r"\bembed\.pos_enc\.", "embed.out.1.", key)


def convert_parakeet_keys(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the weights that transformers saved, under our names."""
    renamed = {}
    for key, value in weights.items():
        new_key = PARAKEET_NAME.sub(lambda match: FROM_PARAKEET[match[0]], key)
        new_key = re.sub(r"^decoder\.lstm\.(\w+)_l(\d+)$", r"decoder.rnn.\2.\1_l0", new_key)
        renamed[new_key] = (
            value.flatten(1) if key == "ctc_head.weight" else value
        )  # a 1-wide kernel
    return renamed


def convert_keys_for_funasr(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a whole model's weights under the keys of a model converted for FunASR."""
    renamed = {}
    for key, value in weights.items():
        key = re.sub(r"^decoder\.decoder\.", "decoder.rnn.", key)
        key = re.sub(r"^ctc_lin\.", "ctc.ctc_lo.", key)
        if not key.startswith("frontend."):
            renamed[to_legacy_key(key)] = value
    # FunASR's joint network adds the two projections too, but gives only one of them a bias.
    if (bias := renamed.pop("joint_network.lin_dec.bias", None)) is not None:
        renamed["joint_network.lin_enc.bias"] = renamed["joint_network.lin_enc.bias"] + bias
    return renamed
