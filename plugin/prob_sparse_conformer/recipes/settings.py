"""Read a recipe's settings from its `recipe.yaml`, the size's config and the user's overrides.

A layer replaces a key whole, since the `scheduler_conf` of one scheduler does not suit another.
OmegaConf would merge the two, and its typed fields would change the values that digests hold.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import MISSING, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from prob_sparse_conformer.common.checks import (
    is_number,
    require,
    require_choice,
    require_count,
    require_known,
)
from prob_sparse_conformer.errors import InputError, OptionError
from prob_sparse_conformer.storage.records import read_mapping

Conf = dict[str, Any]
SECTIONS = ("data", "model", "train", "finetune", "teach", "average", "decode", "sweeps")
METRICS = ("WER", "CER", "auto")
EXPONENT = re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+")


@dataclass(frozen=True)
class Source:
    """A corpus's layout, and its archives on OpenSLR."""

    layout: str
    folder: str = ""  # the directory that its archives unpack to
    # By split: its `path` under the mirror, and its `md5`.
    archives: dict[str, dict[str, str]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_choice("source.layout", self.layout, ("aishell", "librispeech", "kaldi"))


@dataclass(frozen=True)
class Data:
    train: list[str]  # names of splits
    valid: list[str]
    test: list[str]
    speeds: list[float]
    min_seconds: float
    max_utterances: int | None  # of each set, evenly spaced
    token_type: str
    bpe_size: int
    metric: Literal["WER", "CER", "auto"]
    max_seconds: float | None = None  # of a transcribed utterance, in training and validation

    def __post_init__(self) -> None:
        for name in ("train", "valid", "test"):
            splits = getattr(self, name)
            is_list = is_list_of(splits, lambda split: isinstance(split, str))
            require(f"data.{name}", splits, is_list, "a list of splits, such as [dev]")
        is_list = is_list_of(self.speeds, lambda speed: is_number(speed) and 0.5 <= speed <= 2)
        require("data.speeds", self.speeds, is_list, "a list of numbers from 0.5 to 2")
        is_valid = is_number(self.min_seconds) and self.min_seconds > 0
        require("data.min_seconds", self.min_seconds, is_valid, "a number above 0")
        if (limit := self.max_seconds) is not None:
            is_valid = is_number(limit) and limit > self.min_seconds
            require("data.max_seconds", limit, is_valid, "null, or above data.min_seconds")
        if self.max_utterances is not None:
            require_count("data.max_utterances", self.max_utterances, minimum=1)
        require_choice("data.token_type", self.token_type, ("char", "bpe", "auto"))
        require_count("data.bpe_size", self.bpe_size, minimum=4)
        require("data.metric", self.metric, self.metric in METRICS, "WER, CER or auto")


@dataclass(frozen=True)
class Settings:
    source: Source
    data: Data
    model: Conf  # for espnet2.bin.asr_train, as are the next three
    train: Conf
    finetune: Conf  # only the keys that differ from `train`
    teach: Conf  # only the keys that differ from `finetune`
    best_epochs: int  # how many to average
    decode: Conf  # for espnet2.bin.asr_inference
    sweeps: dict[str, list[Any]]  # the values to try, by option


def is_list_of(values: object, is_allowed: Callable[[Any], bool]) -> bool:
    """Whether `values` is a non-empty list of distinct values that pass `is_allowed`."""
    if not isinstance(values, list) or not all(map(is_allowed, values)):
        return False
    return 0 < len(values) == len(set(values))


def read_settings(
    recipe: Path, size: str, configs: Sequence[Path] = (), overrides: Iterable[tuple[str, Any]] = ()
) -> Settings:
    """Each file replaces single keys of a section, whole. `overrides` have dotted paths."""
    base = read_config(base_path := recipe / "recipe.yaml")
    _require_keys(base, ("source", "configs", "data"), base_path)
    _require_fields(base["source"], Source, base_path)
    directory = recipe / base["configs"]
    layers = [read_config(directory / f"{name}.yaml") for name in ("paper", size)]
    layers += [{"data": base["data"]}, base.get("sizes", {}).get(size, {})]
    conf: dict[str, Conf] = {section: {} for section in SECTIONS}
    for layer in [*layers, *map(read_config, configs)]:
        require_known(layer, SECTIONS)
        for section, keys in layer.items():
            require(section, keys, isinstance(keys, dict), "a section of settings")
            conf[section] |= keys
    for path, value in overrides:
        _apply_override(conf, path, value)
    conf = _parse_exponents(conf)

    _require_fields(conf["data"], Data, f"the data section of {base_path}")
    require_known(conf["average"], ["best_epochs"])
    best_epochs = conf.pop("average")["best_epochs"]
    require_count("average.best_epochs", best_epochs, minimum=1)
    data = Data(**conf.pop("data"))
    return Settings(Source(**base["source"]), data, best_epochs=best_epochs, **conf)


def _apply_override(conf: Conf, path: str, value: Any) -> None:
    *parents, key = path.split(".")
    if not parents:
        raise OptionError(f"{path} needs its section, as in train.max_epoch")
    require_known(parents[:1], SECTIONS)
    for parent in parents:
        conf = conf.setdefault(parent, {})
        if not isinstance(conf, dict):
            raise OptionError(f"{path} cannot be set, because {parent} is not a section")
    conf[key] = value


def _parse_exponents(value: Any) -> Any:
    """Turn strings such as 1e-3 into numbers, which YAML 1.1 does not do."""
    if isinstance(value, dict):
        return {key: _parse_exponents(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_parse_exponents, value))
    return float(value) if isinstance(value, str) and EXPONENT.fullmatch(value) else value


def read_config(path: Path) -> Conf:
    return read_mapping(path, InputError)


def _require_fields(conf: Conf, schema: type, origin: object) -> None:
    required = [x.name for x in fields(schema) if x.default is x.default_factory is MISSING]
    _require_keys(conf, required, origin)
    require_known(conf, [declared.name for declared in fields(schema)])


def _require_keys(conf: object, keys: Iterable[str], origin: object) -> None:
    if missing := [key for key in keys if not isinstance(conf, dict) or key not in conf]:
        raise InputError(f"{origin} lacks {', '.join(missing)}")
