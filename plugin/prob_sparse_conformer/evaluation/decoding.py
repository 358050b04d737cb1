"""Turn the beam search arguments of `evaluate` into the toolkit's decoding options."""

from pathlib import Path
from typing import Any

from prob_sparse_conformer.errors import ModelError, OptionError
from prob_sparse_conformer.models.directory import find_first_match
from prob_sparse_conformer.storage.records import read_mapping

NGRAM_SUFFIXES = (".arpa", ".bin")
LM_WEIGHTS = ("valid.loss.ave.pth", "valid.loss.ave_*.pth", "valid.loss.best.pth", "*.pth")


def get_search_options(
    config: Path | None, beam_size: int | None, lm: Path | None, lm_weight: float | None
) -> dict[str, Any]:
    """Return the settings in the decode config `config`, overridden by the other arguments."""
    options = dict(read_mapping(config)) if config else {}
    if beam_size is not None:
        options["beam_size"] = beam_size
    if lm is not None and not lm.exists():
        raise ModelError(f"there is no language model at {lm}")
    if lm is not None and lm.suffix in NGRAM_SUFFIXES:
        options["ngram_file"] = str(lm)
    elif lm is not None:
        weights = find_first_match(lm, LM_WEIGHTS, "weights") if lm.is_dir() else lm
        options |= {
            "lm_train_config": str(weights.with_name("config.yaml")),
            "lm_file": str(weights),
        }
    if lm_weight is not None:
        if lm is None:
            raise OptionError("--lm-weight needs --lm")
        options["ngram_weight" if lm.suffix in NGRAM_SUFFIXES else "lm_weight"] = lm_weight
    return options


def describe_search(options: dict[str, Any]) -> str:
    """State if there is no language model, since a decode config has `lm_weight` regardless."""
    has_lm = options.get("lm_file") or options.get("ngram_file")
    listed = ", ".join(f"{name}={value}" for name, value in options.items())
    return f"Beam search with {listed}{'' if has_lm else '; no language model'}"
