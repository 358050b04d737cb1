"""Write and load the frontend and the vocabulary of an export.

The toolkit's files and settings are for programs that compute the features themselves. This
package reads them only from an export that has no `features.onnx`.
"""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import nn

from prob_sparse_conformer.common.checks import require_choice, require_count
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.export.description import DESCRIPTION, FEATURES, PIECES, Description
from prob_sparse_conformer.export.sessions import ExportedFeatures
from prob_sparse_conformer.features.pipeline import Features
from prob_sparse_conformer.models.directory import ModelDirectory
from prob_sparse_conformer.models.funasr.directory import FUNASR_FILES
from prob_sparse_conformer.models.load import import_builder
from prob_sparse_conformer.models.model import Model
from prob_sparse_conformer.models.registry import MODEL_SPECS
from prob_sparse_conformer.models.weights import load_weights
from prob_sparse_conformer.standalone.text import JOINERS, read_pieces, to_text, write_pieces
from prob_sparse_conformer.standalone.vocabulary import Vocabulary
from prob_sparse_conformer.storage.records import write_json

TOKENS, BUFFERS, BPE_MODEL = "tokens.json", "frontend.safetensors", "bpe.model"


def write_frontend(model: Model, directory: Path) -> dict[str, Any]:
    """Write its files, and return the part of the model's config that describes it."""
    source = model.directory
    names = ("frontend", "normalize", "tokenizer", "token_type", "speech_volume_normalize")
    config = {name: source.config[name] for name in names if name in source.config}
    config |= {f"{name}_conf": source.get_section(f"{name}_conf") for name in names[:2]}
    config["normalize_conf"].pop("stats_file", None)  # its numbers are among the buffers
    tokenizer = source.get_section("tokenizer_conf")
    if source.toolkit == "funasr":
        config["tokenizer_conf"] = {n: tokenizer[n] for n in ["token_type"] if n in tokenizer}

    for (section, setting), (name, *_) in FUNASR_FILES.items():
        if section == "frontend_conf" and config[section].get(setting):
            shutil.copyfile(source.find_file(config[section][setting]), directory / name)
            config[section][setting] = name
    if source.has_bpe_model:
        shutil.copyfile(source.bpe_model, directory / BPE_MODEL)
    write_pieces(model.vocabulary.pieces, directory / PIECES)
    write_json(list(model.vocabulary.pieces), directory / TOKENS)
    buffers = _get_modules(model.features).state_dict()
    (directory / BUFFERS).write_bytes(save({name: x.contiguous() for name, x in buffers.items()}))
    return config


def load_frontend(root: Path, description: Description) -> tuple[Features, Vocabulary]:
    if FEATURES not in description.files:
        return _load_with_toolkit(root, description)
    try:
        require_choice("joiner", description.joiner, JOINERS)
        require_count("sample_rate", description.sample_rate, minimum=1)
        require_count("hop", description.hop, minimum=1)
        pieces = read_pieces(root / PIECES)
    except ValueError as error:
        raise ModelError(f"{root} is damaged: {error}") from error
    join = partial(to_text, joiner=description.joiner, toolkit=description.toolkit)
    features = ExportedFeatures.load(root / FEATURES, description.sample_rate, description.hop)
    return features, Vocabulary(pieces, join, description.blank, set(description.unspoken))


def _load_with_toolkit(root: Path, description: Description) -> tuple[Features, Vocabulary]:
    toolkit, path = description.toolkit, root / DESCRIPTION
    directory = ModelDirectory(toolkit, root, path, root / BUFFERS, description.config)
    try:
        require_choice("toolkit", toolkit, MODEL_SPECS)
        features, join = import_builder(directory, str(root)).build_features_and_joiner(directory)
    except (TypeError, ValueError, RuntimeError) as error:  # a part refuses a setting or a file
        raise ModelError(f"{path}: {error}") from error
    load_weights(_get_modules(features).eval(), directory.weights_path)
    pieces = directory.read_pieces(TOKENS)
    return features, Vocabulary(pieces, join, description.blank, set(description.unspoken))


def _get_modules(features: Features) -> nn.ModuleDict:
    stages = {"frontend": features.frontend, "normalize": features.normalize}
    return nn.ModuleDict({name: s for name, s in stages.items() if isinstance(s, nn.Module)})
