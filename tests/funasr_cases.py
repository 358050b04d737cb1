"""Tiny stock FunASR models."""

import json

import numpy as np
import torch
import yaml
from funasr import AutoModel

from prob_sparse_conformer.modeling.checkpoint import convert_keys_for_funasr
from speech import TINY_MODELS

PIECES = ["<blank>", "<s>", "</s>", "he@@", "llo", "wor@@", "ld", *"你好世界天气很早上", "<unk>"]
# The shape of FunASR's English model, made small: stacked frames and no subsampling.
HYBRID = {
    "model": "Conformer",
    "model_conf": {"ctc_weight": 0.3},
    "encoder": "ConformerEncoder",
    "encoder_conf": {
        "output_size": 16,
        "linear_units": 16,
        "num_blocks": 2,
        "input_layer": "linear",
    },
    "decoder": "TransformerDecoder",
    "decoder_conf": {"linear_units": 16, "num_blocks": 1},
    "frontend": "WavFrontend",
    "frontend_conf": {"lfr_m": 7, "lfr_n": 6},
    "tokenizer": "CharTokenizer",
    "tokenizer_conf": {"unk_symbol": "<unk>"},
}
TRANSDUCER = HYBRID | {
    "model": "Transducer",
    "model_conf": {"auxiliary_ctc_weight": 0.3, "auxiliary_lm_loss_weight": 0.1},
    "encoder_conf": HYBRID["encoder_conf"] | {"input_layer": "conv2d"},
    "decoder": "rnnt_decoder",
    "decoder_conf": {"embed_size": 6, "hidden_size": 8, "num_layers": 2},
    "joint_network": "joint_network",
    "joint_network_conf": {"joint_space_size": 8},
    "frontend_conf": {},
    "normalize": "UtteranceMVN",
    "normalize_conf": {},
}


def save_model(directory, config):
    """A plain directory with random weights, and stock FunASR running it without dither."""
    size = 80 * config["frontend_conf"].get("lfr_m", 1)
    shifts, scales = (" ".join(map(str, np.linspace(*r, size))) for r in [(-9, -14), (0.2, 0.3)])
    (directory / "am.mvn").write_text(
        f"<AddShift>\n<LearnRateCoef> 0 [ {shifts} ]\n<Rescale>\n<LearnRateCoef> 0 [ {scales} ]\n"
    )
    (directory / "tokens.json").write_text(json.dumps(PIECES))
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    frontend = config["frontend_conf"] | {"cmvn_file": str(directory / "am.mvn"), "dither": 0.0}
    stock = AutoModel(
        **config | {"frontend_conf": frontend, "tokenizer_conf": {"token_list": PIECES}},
        device="cpu",
        ncpu=torch.get_num_threads(),
        disable_update=True,
        disable_pbar=True,
    )
    if stock.model.ctc:  # as confident as a trained head, and never emits a start or end symbol
        stock.model.ctc.ctc_lo.weight.data *= 10
        stock.model.ctc.ctc_lo.bias.data[1:3] = -99
    torch.save({"state_dict": stock.model.state_dict(), "epoch": 1}, directory / "model.pt")
    return stock


def save_trained_transducer(directory):
    """ESPnet's tiny transducer in FunASR's classes. One with random weights emits no tokens."""
    source = TINY_MODELS / "transducer-latest"
    saved = yaml.safe_load((source / "config.yaml").read_text())
    width = saved["decoder_conf"]["hidden_size"]
    config = TRANSDUCER | {
        "model_conf": {"sos": None, "eos": None},
        "encoder_conf": saved["encoder_conf"],
        "decoder_conf": saved["decoder_conf"] | {"embed_size": width},
        "joint_network_conf": saved["joint_net_conf"],
    }
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    (directory / "tokens.json").write_text(json.dumps(saved["token_list"]))
    torch.save(convert_keys_for_funasr(torch.load(source / "model.pth")), directory / "model.pt")
