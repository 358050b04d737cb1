"""Find the files of a FunASR directory. This module does not import FunASR."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.models.directory import (
    Index,
    ModelDirectory,
    find_first_match,
    get_config_section,
)
from prob_sparse_conformer.models.registry import (
    E_BRANCHFORMER,
    SANM,
    SENSE_VOICE,
    get_encoder_spec,
)
from prob_sparse_conformer.storage.records import read_mapping

INDEX = "configuration.json"
# The best first: the usual names, then what the trainer leaves behind.
WEIGHTS = ("model.safetensors", "model.pt", "model.pt.avg*", "model.pt.best", "model.pb")
# Each setting that holds a path, and the names under which its file is found if there is no index.
FUNASR_FILES = {
    ("tokenizer_conf", "token_list"): ("tokens.json", "tokens.txt"),
    ("tokenizer_conf", "bpemodel"): ("bpe.model",),
    ("tokenizer_conf", "seg_dict"): ("seg_dict",),
    ("frontend_conf", "cmvn_file"): ("am.mvn",),
    ("frontend_conf", "mel_file"): ("mel_filters.npy",),
    ("normalize_conf", "stats_file"): ("feats_stats.npz",),
}
SANM_SETTINGS = {"sanm_shfit", "sanm_shift", "tp_blocks"}  # the first is FunASR's own spelling
STREAMING_MODELS = ("ParaformerStreaming", "SCAMA", "UniASR")


def read_index(root: Path) -> Index:
    name = _read_file_names(root).get("config")
    return (root / str(name), None) if name else None


def _read_file_names(root: Path) -> Mapping[str, Any]:
    path = root / INDEX
    return get_config_section(read_mapping(path), "file_path_metas", path) if path.is_file() else {}


def matches_config(path: Path, config: Mapping[str, Any]) -> bool:
    """FunASR names its tokenizer's class. espnet3 has the same key, but with settings under it."""
    return isinstance(config.get("tokenizer"), str) or config.get("frontend") == "wav_frontend"


def read_directory(
    root: Path, config_path: Path, config: dict[str, Any], weights: Path | None
) -> ModelDirectory:
    require_supported_model(config, config_path)
    index = _read_file_names(root)
    for (section, setting), usual_names in FUNASR_FILES.items():
        conf = get_config_section(config, section, config_path)
        stored = conf.get(setting)
        name = get_config_section(index, section, root / INDEX).get(setting)
        # Beside an index, a file of the usual name may be left over from another model.
        if not index and (stored or setting not in ("mel_file", "stats_file")):
            name = next((usual for usual in usual_names if (root / usual).is_file()), None)
        # A fine-tuning run copies its starting point's index, but leaves the files where they are.
        if name and ((root / str(name)).is_file() or not stored):
            config[section] = {**conf, setting: name}
    if weights is None and "init_param" in index:
        weights = root / str(index["init_param"])
    weights = weights or find_first_match(config_path.parent, WEIGHTS, "weights")
    return ModelDirectory("funasr", root, config_path, weights, config)


def require_supported_model(config: Mapping[str, Any], path: Path) -> None:
    """Refuse by name the well-known FunASR models that cannot take our encoder."""
    conf = get_config_section(config, "encoder_conf", path)
    if (kind := config.get("model")) in STREAMING_MODELS:
        raise ModelError(
            f"{path} describes a {kind} model, and streaming models are not supported: our "
            "encoders take whole utterances. Use an offline Paraformer, or FunASR's own encoder"
        )
    spec = SENSE_VOICE if "tp_blocks" in conf or kind == "SenseVoiceSmall" else SANM
    if SANM_SETTINGS & set(conf) and config.get("encoder") not in spec.all_names:
        raise ModelError(
            f"{path} describes a {kind} model whose encoder is SANM, so its weights do not fit "
            f"{config.get('encoder')}; use `encoder: {spec.name}`"
        )
    if get_encoder_spec(config) is E_BRANCHFORMER and conf.get("input_layer", "conv2d") is None:
        raise ModelError(
            f"{path}: `input_layer: null` is not supported for FunASR's E-Branchformer, "
            "which then has no positions at all"
        )
    if "tokenizer" not in config and config.get("frontend") == "wav_frontend":
        raise ModelError(
            f"{path} describes a model for FunASR 0.x. Download a revision of it that was made "
            "for FunASR 1.0 or later, whose config.yaml names a tokenizer"
        )
