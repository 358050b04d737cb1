"""NVIDIA's Parakeet, CTC or TDT, as transformers stores it. It needs no toolkit or transformers."""

import json
import re
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.features.log_mel import ParakeetLogMel
from prob_sparse_conformer.features.normalization import ParakeetMVN
from prob_sparse_conformer.features.pipeline import Features
from prob_sparse_conformer.modeling.checkpoint import convert_parakeet_keys
from prob_sparse_conformer.models.directory import (
    Index,
    ModelDirectory,
    find_first_match,
    get_config_section,
)
from prob_sparse_conformer.models.model import Model, create_model
from prob_sparse_conformer.standalone.greedy import MAX_TOKENS_PER_FRAME
from prob_sparse_conformer.standalone.text import join_marked
from prob_sparse_conformer.standalone.vocabulary import Vocabulary
from prob_sparse_conformer.storage.index import CONFIG
from prob_sparse_conformer.storage.records import read_mapping

MODEL_TYPES = ("parakeet_ctc", "parakeet_tdt")
FRONTEND_SETTINGS = (
    *("sampling_rate", "feature_size", "n_fft"),
    *("win_length", "hop_length", "preemphasis"),
)
SIZES = {
    "output_size": "hidden_size",
    "attention_heads": "num_attention_heads",
    "linear_units": "intermediate_size",
    "num_blocks": "num_hidden_layers",
    "cnn_module_kernel": "conv_kernel_size",
    "subsampling_channels": "subsampling_conv_channels",
}
LAYERS = {
    "input_layer": "depthwise8",
    "macaron_style": True,
    "rel_pos_type": "latest",
    "layer_norm_eps": 1e-5,
    "final_norm": False,
}
# What we assume. A config that leaves one out has that value.
FIXED_IN_ENCODER = {
    "hidden_act": "silu",
    "subsampler_hidden_act": "relu",
    "subsampling_factor": 8,
    "subsampling_conv_kernel_size": 3,
    "subsampling_conv_stride": 2,
}
FIXED_IN_DECODER = {"hidden_act": "relu", "max_symbols_per_step": MAX_TOKENS_PER_FRAME}
# The biases that each setting of the config can turn off. Ours are then zero.
OPTIONAL_BIASES = {
    "attention_bias": r"\.(linear_(q|k|v|out)|w_[12])\.bias$",
    "convolution_bias": r"\.(pointwise_conv[12]|depthwise_conv)\.bias$",
}


def read_index(root: Path) -> Index:
    path = root / "config.json"
    return (path, None) if path.is_file() and not (root / CONFIG).is_file() else None


def matches_config(path: Path, config: Mapping[str, Any]) -> bool:
    return path.name == "config.json"


def read_directory(
    root: Path, path: Path, upstream: Mapping[str, Any], weights: Path | None
) -> ModelDirectory:
    """Translate transformers' configs into the toolkits' sections."""
    if (model_type := upstream.get("model_type")) not in MODEL_TYPES:
        raise ModelError(
            f"{path}: model_type is {model_type}; of transformers' models, we run "
            + " and ".join(MODEL_TYPES)
        )
    encoder = get_config_section(upstream, "encoder_config", path)
    for section, fixed in ((encoder, FIXED_IN_ENCODER), (upstream, FIXED_IN_DECODER)):
        for name, value in fixed.items():
            if section.get(name, value) != value:
                raise ModelError(f"{path}: {name} is {section[name]}; it must be {value}")
    try:
        config = {
            "encoder": "conformer",
            "encoder_conf": translate_encoder_conf(encoder),
            "frontend_conf": _read_frontend_conf(root),
            "absent_biases": [name for name in OPTIONAL_BIASES if not encoder.get(name, True)],
            **(
                _translate_tdt_conf(upstream)
                if model_type == "parakeet_tdt"
                else {"blank_id": upstream["pad_token_id"]}
            ),
        }
    except KeyError as error:
        raise ModelError(f"{path} has no {error}") from error
    weights = weights or find_first_match(root, ("model.safetensors",), "weights")
    return ModelDirectory("parakeet", root, path, weights, config)


def translate_encoder_conf(upstream: Mapping[str, Any]) -> dict[str, Any]:
    """Our encoder's options for transformers' `encoder_config`."""
    sizes = {option: upstream[name] for option, name in SIZES.items()}
    return sizes | LAYERS | {"scale_input": upstream.get("scale_input", True)}


def _read_frontend_conf(root: Path) -> dict[str, Any]:
    """Since transformers 5, a processor keeps its feature extractor's settings in its own file."""
    path = root / "processor_config.json"
    upstream = (
        get_config_section(read_mapping(path), "feature_extractor", path) if path.is_file() else {}
    )
    upstream = upstream or read_mapping(root / "preprocessor_config.json")
    return {key: upstream[key] for key in FRONTEND_SETTINGS if key in upstream}


def _translate_tdt_conf(upstream: Mapping[str, Any]) -> dict[str, Any]:
    """With the keys of FunASR's transducer, so that `convert` can pass the sections on."""
    width = upstream["decoder_hidden_size"]
    return {
        "blank_id": upstream["blank_token_id"],
        "decoder_conf": {
            "embed_size": width,
            "hidden_size": width,
            "num_layers": upstream["num_decoder_layers"],
        },
        "joint_network_conf": {
            "joint_space_size": width,
            "joint_activation_type": "relu",
            "durations": upstream["durations"],
        },
    }


def build_model(directory: ModelDirectory) -> Model:
    features, _ = build_features_and_joiner(directory)
    vocabulary = _read_vocabulary(directory)
    with torch.device("meta"):  # drawing 600M random weights would take longer than loading them
        model = create_model(directory, features, vocabulary)
        if directory.durations:
            _add_transducer(model)
        else:
            model.add_ctc(nn.Linear(model.encoder.output_size(), len(vocabulary.pieces)))
            model.network["ctc"] = nn.ModuleDict({"ctc_lo": model.heads["ctc"]})
    absent = [OPTIONAL_BIASES[name] for name in directory.config["absent_biases"]]
    model.network.register_load_state_dict_pre_hook(partial(_rename_upstream_weights, absent))
    return model


def _add_transducer(model: Model) -> None:
    conf, durations = model.directory.get_section("decoder_conf"), model.directory.durations
    size, width = len(model.vocabulary.pieces), conf["hidden_size"]
    # Given a weight, an embedding draws none. Doing that on the meta device imports a compiler.
    embed = nn.Embedding.from_pretrained(torch.empty(size, width))
    layers = nn.ModuleList(nn.LSTM(width, width) for _ in range(conf["num_layers"]))
    joint = nn.ModuleDict(
        {
            "lin_enc": nn.Linear(model.encoder.output_size(), width),
            "lin_dec": nn.Linear(width, width),
            "joint_activation": nn.ReLU(),
            "lin_out": nn.Linear(width, size + len(durations)),
        }
    )
    model.network["decoder"] = nn.ModuleDict({"embed": embed, "rnn": layers})
    model.network["joint_network"] = joint
    model.add_transducer(embed, layers, joint)


def build_features_and_joiner(
    directory: ModelDirectory,
) -> tuple[Features, Callable[[list[str]], str]]:
    """What an exported model needs besides its graphs."""
    frontend = ParakeetLogMel(**directory.get_section("frontend_conf"))
    rate, hop, size = frontend.fs, frontend.hop, frontend.size
    return Features(frontend, ParakeetMVN(), rate, hop, size), join_marked


def _read_vocabulary(directory: ModelDirectory) -> Vocabulary:
    path = directory.find_file("tokenizer.json")
    try:
        tokenizer = json.loads(path.read_bytes())
        added = {token["id"]: token["content"] for token in tokenizer["added_tokens"]}
        by_id = {index: piece for piece, index in tokenizer["model"]["vocab"].items()} | added
        pieces = [by_id[index] for index in range(len(by_id))]
    except (ValueError, KeyError, AttributeError) as error:
        raise ModelError(f"{path} is not a BPE tokenizer: {error!r}") from error
    blank = directory.get_number(directory.config, "blank_id", None)
    # The other added tokens are digits, which are text.
    marks = {index for index, piece in added.items() if piece.startswith("<")}
    return Vocabulary(pieces, join_marked, blank, special=marks)


def _rename_upstream_weights(
    absent: list[str], network: nn.Module, state: dict[str, Tensor], *_: object
) -> None:
    """Give `state` our keys, and zeros for the biases that match a pattern in `absent`."""
    zeros = {
        key: torch.zeros(weight.shape)
        for key, weight in network.named_parameters()
        if any(re.search(pattern, key) for pattern in absent)
    }
    renamed = zeros | convert_parakeet_keys(state)
    state.clear()
    state.update(renamed)
