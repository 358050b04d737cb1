"""Write an ESPnet, FunASR or Parakeet model as a sparse one for FunASR."""

import logging
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from funasr import AutoModel

from prob_sparse_conformer.conversion import files
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.modeling.checkpoint import convert_keys_for_funasr
from prob_sparse_conformer.models import registry
from prob_sparse_conformer.models.funasr.directory import FUNASR_FILES, INDEX
from prob_sparse_conformer.models.model import Model
from prob_sparse_conformer.models.weights import read_weights
from prob_sparse_conformer.storage.records import write_json, write_yaml

Config = dict[str, Any]

MIN_BYTES_PER_WEIGHT = 4
LOSS_SETTINGS = ("interctc_weight", "lsm_weight", "length_normalized_loss")
NORMALIZERS = {"utterance_mvn": "UtteranceMVN", "global_mvn": "GlobalMVN", None: None}
# ESPnet's decoder has these and FunASR's does not. None of them changes what it decodes.
ESPNET_ONLY = ("layer_drop_rate", "use_flash_attn", "use_sdpa", "gradient_checkpoint_layers")
JOINT_ACTIVATIONS = ("tanh", "relu", "selu", "swish", "hardtanh")


def write_model(model: Model, directory: Path) -> None:
    parts = {"espnet": _convert_espnet, "funasr": _convert_funasr, "parakeet": _convert_parakeet}
    config: Config = {"model": registry.MODEL_NAME, "model_conf": _make_model_conf(model)}
    config |= {"decoder": "auto"} | files.make_encoder_sections(model)
    config |= parts[model.directory.toolkit](model, directory)
    tokens = write_json(list(model.vocabulary.pieces), directory / "tokens.json")
    config["tokenizer_conf"]["token_list"] = tokens
    _report_dropped_decoder(model)
    if config["normalize"] == "GlobalMVN":
        config["normalize_conf"]["stats_file"] = files.write_statistics(model, directory)
    write_yaml(config, directory / "config.yaml")
    files.write_weights(convert_keys_for_funasr(model.network.state_dict()), directory / "model.pt")

    # FunASR resolves only the paths that this file lists.
    paths: Config = {"config": "config.yaml", "init_param": "model.pt"}
    for section, setting in FUNASR_FILES:
        if name := config[section].get(setting):
            paths.setdefault(section, {})[setting] = name
    index = {"framework": "pytorch", "task": "auto-speech-recognition", "model": {"type": "funasr"}}
    write_json(index | {"file_path_metas": paths}, directory / INDEX)


def load_converted(directory: Path) -> Model:
    """Load through FunASR's own loader, as users will."""
    logging.disable(logging.WARNING)
    try:
        with torch.random.fork_rng(devices=[]):
            options = {"device": "cpu", "ncpu": torch.get_num_threads(), "trust_remote_code": False}
            built, _ = AutoModel.build_model(model=str(directory), **options)
    finally:
        logging.disable(logging.NOTSET)
    return built.as_model()


def _report_dropped_decoder(model: Model) -> None:
    source = model.directory
    if "decoder" in model.network or not source.config.get("decoder"):
        return
    if any(key.startswith("decoder.") for key in read_weights(source.weights_path)):
        logging.getLogger(__name__).warning(
            "The source's %s decoder is left out, because FunASR's format has only a Transformer "
            "attention decoder. The model decodes with CTC alone, which may be less accurate.",
            source.config["decoder"],
        )


def _make_model_conf(model: Model) -> Config:
    stored, vocabulary = model.directory.get_section("model_conf"), model.vocabulary
    weight = stored.get("auxiliary_ctc_weight") or stored.get("ctc_weight", 0.5)
    if model.ctc is None or "decoder" not in model.network:
        weight = float(model.ctc is not None)
    return {
        "ctc_weight": weight,
        **{name: stored[name] for name in LOSS_SETTINGS if name in stored},
        "blank_id": vocabulary.blank,
        **dict(zip(("sos", "eos"), model.sentence_ends or (None, None), strict=True)),
        "unspoken_ids": sorted(vocabulary.special),
    }


def _convert_espnet(model: Model, directory: Path) -> Config:
    source, frontend = model.directory, model.network["frontend"]
    if model.features.peak is not None:
        raise source.make_error("FunASR has no speech_volume_normalize")
    np.save(directory / "mel_filters.npy", frontend.get_buffer("logmel.melmat").numpy())
    normalize = NORMALIZERS[source.config.get("normalize", "utterance_mvn")]
    if normalize == "UtteranceMVN" and source.get_section("normalize_conf").get("norm_vars"):
        normalize = registry.STANDARDIZE
    tokenizer = {
        "token_type": source.config.get("token_type", "bpe"),
        "unk_symbol": source.get_section("preprocessor_conf").get("unk_symbol", "<unk>"),
    }
    if source.has_bpe_model:
        tokenizer["bpemodel"] = shutil.copyfile(source.bpe_model, directory / "bpe.model").name
    return _convert_espnet_decoder(model) | {
        "frontend": registry.LOG_MEL_FRONTEND,
        "frontend_conf": source.get_section("frontend_conf") | {"mel_file": "mel_filters.npy"},
        "normalize": normalize,
        "normalize_conf": source.get_section("normalize_conf"),
        "tokenizer": registry.TOKENIZER,
        "tokenizer_conf": tokenizer,
    }


def _convert_espnet_decoder(model: Model) -> Config:
    if "decoder" not in model.network:
        return {"decoder_class": None}
    conf = model.directory.get_section("decoder_conf")
    if model.transducer is None:
        if conf.pop("qk_norm", False):
            raise ModelError("FunASR's Transformer decoder has no qk_norm; use --to espnet")
        conf = {name: value for name, value in conf.items() if name not in ESPNET_ONLY}
        return {"decoder_class": "TransformerDecoder", "decoder_conf": conf}

    activation = model.directory.get_section("joint_net_conf").get("joint_activation_type", "tanh")
    if activation not in JOINT_ACTIVATIONS:
        raise ModelError(f"FunASR's joint network has no {activation} activation; use --to espnet")
    conf = {name: conf[name] for name in ("rnn_type", "num_layers", "embed_pad") if name in conf}
    sizes = dict.fromkeys(("embed_size", "hidden_size"), model.transducer.embed.embedding_dim)
    return {
        "decoder_class": "rnnt_decoder",
        "decoder_conf": conf | sizes,
        "joint_network_conf": {
            "joint_space_size": model.transducer.lin_enc.out_features,
            "joint_activation_type": activation,
        },
    }


def _convert_funasr(model: Model, directory: Path) -> Config:
    """Copy only the model's parts: other keys may name a training run's files, or code to run."""
    source = model.directory
    config: Config = {}
    for part in ("frontend", "specaug", "normalize", "tokenizer"):
        config[part] = source.config.get(part)
        config[f"{part}_conf"] = source.get_section(f"{part}_conf")
    if config["frontend"] in ("WavFrontend", "wav_frontend"):
        config["frontend_conf"]["dither"] = 0.0
    tokenizer = config["tokenizer_conf"]
    tokenizer["seg_dict"] = tokenizer.pop("seg_dict_file", None) or tokenizer.get("seg_dict")
    if isinstance(symbols := tokenizer.get("non_linguistic_symbols"), str):
        tokenizer["non_linguistic_symbols"] = files.read_symbols(model, symbols)
    if tokenizer["seg_dict"]:
        _require_seg_dict(model, tokenizer["seg_dict"])
    if not source.has_bpe_model:
        tokenizer.pop("bpemodel", None)
    for (section, setting), default_names in FUNASR_FILES.items():
        stored = config[section].pop(setting, None)
        if stored and setting not in ("token_list", "stats_file"):  # these two are regenerated
            shutil.copyfile(source.find_file(stored), directory / default_names[0])
            config[section][setting] = default_names[0]

    if "decoder" not in model.network:
        return {"decoder_class": None} | config
    class_name = "TransformerDecoder" if model.transducer is None else "rnnt_decoder"
    sections = [name for name in ("decoder_conf", "joint_network_conf") if name in source.config]
    config |= {name: source.get_section(name) for name in sections}
    return {"decoder_class": class_name} | config


def _require_seg_dict(model: Model, stored: str) -> None:
    """A config may name any file on this machine, and what is copied may be published."""
    known, lines = set(model.vocabulary.pieces), model.directory.read_pieces(stored)
    entries = [line.split()[1:] for line in lines]
    if 2 * sum(bool(pieces) and known.issuperset(pieces) for pieces in entries) <= len(lines):
        raise ModelError(f"seg_dict names {stored}, which does not map words to the model's tokens")


def _convert_parakeet(model: Model, directory: Path) -> Config:
    sections = () if model.transducer is None else ("decoder_conf", "joint_network_conf")
    return {
        "decoder_class": "rnnt_decoder" if sections else None,
        **{name: model.directory.get_section(name) for name in sections},
        "frontend": registry.PARAKEET_FRONTEND,
        "frontend_conf": model.directory.get_section("frontend_conf"),
        "normalize": registry.PARAKEET_NORMALIZE,
        "normalize_conf": {},
        "tokenizer": registry.TOKENIZER,
        "tokenizer_conf": {"token_type": "pieces"},
    }
