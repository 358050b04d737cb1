"""Write an ESPnet model as a sparse one for ESPnet."""

import shutil
from pathlib import Path
from typing import Any

from prob_sparse_conformer.conversion import files
from prob_sparse_conformer.modeling.checkpoint import to_current_key
from prob_sparse_conformer.models.load import load_model
from prob_sparse_conformer.models.model import Model
from prob_sparse_conformer.models.weights import read_weights
from prob_sparse_conformer.storage.records import write_yaml

MIN_BYTES_PER_WEIGHT = 2  # a checkpoint in half precision stays so
# The settings that build a model and its input. The rest of a config describes a training run.
SETTINGS = (
    *("input_size", "joint_net_conf", "ctc_conf", "init", "use_preprocessor", "token_type"),
    *("bpemodel", "non_linguistic_symbols", "cleaner", "g2p", "speech_volume_normalize"),
    *("use_lang_prompt", "use_nlp_prompt", "aux_ctc_tasks"),
)
PARTS = ("frontend", "specaug", "normalize", "model", "decoder", "preprocessor")
# ESPnet's own loader needs these, and a config that is written by hand may omit them.
DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(("input_size", "init", "specaug", "non_linguistic_symbols", "cleaner", "g2p")),
    **{"frontend": "default", "normalize": "utterance_mvn", "model": "espnet"},
    **{"token_type": "bpe", "use_preprocessor": True, "ctc_conf": {}},
}


def write_model(model: Model, directory: Path) -> None:
    source = model.directory
    config = DEFAULTS | {k: source.config[k] for k in (*SETTINGS, *PARTS) if k in source.config}
    config |= {f"{part}_conf": source.get_section(f"{part}_conf") for part in PARTS}
    config |= files.make_encoder_sections(model)
    config["rir_scp"] = None  # without this key ESPnet ignores speech_volume_normalize
    config["token_list"] = list(model.vocabulary.pieces)

    config["bpemodel"] = None
    if source.has_bpe_model:
        config["bpemodel"] = shutil.copyfile(source.bpe_model, directory / "bpe.model").name
    if symbols := config["non_linguistic_symbols"]:
        lines = [f"{symbol}\n" for symbol in files.read_symbols(model, symbols)]
        (directory / "nlsyms.txt").write_text("".join(lines), encoding="utf-8")
        config["non_linguistic_symbols"] = "nlsyms.txt"
    if config["normalize"] == "global_mvn":
        config["normalize_conf"]["stats_file"] = files.write_statistics(model, directory)
    config["preprocessor_conf"].pop("data_aug_effects", None)  # it may name files of noise
    write_yaml(config, directory / "config.yaml")

    # From the checkpoint, since ESPnet can run decoders that `model` was built without.
    weights = read_weights(source.weights_path)
    weights = {to_current_key(key): value for key, value in weights.items()}
    files.write_weights(weights, directory / "model.pth")


def load_converted(directory: Path) -> Model:
    return load_model(str(directory), frozen=True)
