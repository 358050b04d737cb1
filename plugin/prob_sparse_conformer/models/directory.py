"""A model's config, and the files that it names, in any of the formats that we read."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from prob_sparse_conformer.attention.options import SparseOptions, split_options
from prob_sparse_conformer.common.checks import is_number
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.models.registry import (
    MODEL_SPECS,
    EncoderSpec,
    ModelSpec,
    get_encoder_spec,
    has_layer_type,
)

NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?P<exponent>[eE][-+]?\d+)?")
COUNTS = (
    *("n_fft", "n_mels", "hop_length", "lfr_m", "lfr_n", "attention_heads", "linear_units"),
    *("num_blocks", "num_layers", "embed_size", "hidden_size", "joint_space_size"),
)
AVERAGED = re.compile(r"(?<=\.ave_)\d+(?=best\.pth$)")  # the count in valid.acc.ave_10best.pth

# The config that a directory's own index names, and its weights if it names them too.
Index = tuple[Path, Path | None] | None


@dataclass(frozen=True)
class ModelDirectory:
    toolkit: str  # a key of MODEL_SPECS
    root: Path
    config_path: Path
    weights_path: Path
    config: Mapping[str, Any] = field(repr=False)

    def get_section(self, name: str) -> dict[str, Any]:
        """A copy of a part of the config, such as `frontend_conf`; empty if absent or null."""
        section = get_config_section(self.config, name, self.config_path)
        return {key: self._parse_value(name, key, value) for key, value in section.items()}

    def _parse_value(self, section: str, key: str, value: Any) -> Any:
        """The toolkits' parts fail on a wrong type without naming the key, and some fail late."""
        if match := isinstance(value, str) and NUMBER.fullmatch(value):
            if key == "fs":  # ESPnet's recipes save it in quotes
                return round(float(value))
            if not match["exponent"]:  # 1e-5 is a number to FunASR, but text to PyYAML
                raise self.make_error(f"{section}.{key} is the text {value!r}; remove its quotes")
            value = float(value)
        if key in COUNTS and not (type(value) is int and value > 0):
            raise self.make_error(f"{section}.{key} must be a whole number above 0, not {value!r}")
        return value

    def get_choice(
        self, name: str, supported: Iterable[str | None], default: str | None = None
    ) -> Any:
        """A setting that names a class. We build only those that we know to run no foreign code."""
        value, supported = self.config.get(name, default), tuple(supported)
        if value not in supported:
            listed = ", ".join(choice or "null" for choice in supported)
            raise self.make_error(f"{name} is {value or 'null'}; it must be one of: {listed}")
        return value

    def get_number(self, conf: Mapping[str, Any], name: str, default: float | None) -> Any:
        """A numeric setting in `conf`, which is the config or a section of it."""
        value = conf.get(name, default)
        if not (value is default or is_number(value)):
            raise self.make_error(f"{name} must be a number, not {value!r}")
        return value

    def make_error(self, reason: object) -> ModelError:
        return ModelError(f"{self.config_path}: {reason}")

    def make_package_error(self, dependent: str, error: ModuleNotFoundError) -> ModelError:
        package = (error.name or str(error)).partition(".")[0]
        return self.make_error(f"{dependent} needs the package {package}, which is not installed")

    @property
    def spec(self) -> ModelSpec:
        return MODEL_SPECS[self.toolkit]

    @property
    def encoder_spec(self) -> EncoderSpec:
        return get_encoder_spec(self.config)

    @property
    def options(self) -> SparseOptions:
        """The sparse options stored with the model. A dense model gets the defaults."""
        conf = self.get_section("encoder_conf")
        if self.config["encoder"] != self.encoder_spec.name and has_layer_type(conf):
            conf["share_layers"] = 1  # in the stock encoder each layer selects for itself
        return split_options(conf)[0]

    @property
    def durations(self) -> tuple[int, ...]:
        """The frames that a token-and-duration transducer can step. Other models have none."""
        listed = self.get_section("joint_network_conf").get("durations", [])
        if not isinstance(listed, Sequence) or any(type(n) is not int or n < 0 for n in listed):
            raise self.make_error(
                f"durations must be a list of whole numbers from 0, not {listed!r}"
            )
        return tuple(listed)

    @property
    def has_bpe_model(self) -> bool:
        return self.spec.has_bpe_model(self.config)

    @property
    def bpe_model(self) -> Path:
        """The sentencepiece model, from wherever either toolkit's config names it."""
        stored = self.get_section("tokenizer_conf").get("bpemodel") or self.config.get("bpemodel")
        return self.find_file(stored or "bpe.model")

    def find_file(self, stored: str) -> Path:
        """Find a file that the config names by the path that it had during training."""
        path = Path(str(stored))
        tails = [Path(*path.parts[i:]) for i in range(bool(path.anchor), len(path.parts))]
        inside = [base / tail for tail in tails for base in (self.root, self.config_path.parent)]
        # An experiment lies in RECIPE/exp/NAME, and its paths start at RECIPE.
        around = [parent / path for parent in self.config_path.absolute().parents[:4]]
        for candidate in [*inside, *around, path]:
            if candidate.is_file():
                return candidate
        raise ModelError(
            f"{self.config_path} names {stored}, which is missing; put {path.name} in {self.root}"
        )

    def read_pieces(self, stored: str | list[str]) -> list[str]:
        """Read a token list. It is in the config, or in a JSON array, or one token to a line."""
        pieces, path = stored, self.config_path
        if isinstance(stored, str):
            path = self.find_file(stored)
            try:
                text = path.read_text(encoding="utf-8-sig")
                lines = [line[:1] + line[1:].rstrip() for line in text.rstrip("\n").split("\n")]
                pieces = json.loads(text) if path.suffix == ".json" else lines
            except ValueError as error:
                raise ModelError(f"cannot read {path}: {error}") from error
        if not isinstance(pieces, list) or not pieces:
            raise ModelError(f"{path} has no token_list; use the files that training saved")
        for index, piece in enumerate(pieces):
            if not isinstance(piece, str):  # YAML reads a bare 1, no or null as something else
                raise ModelError(f"{path}: token {index} is {piece!r}, not text; put it in quotes")
        return list(pieces)


def get_config_section(config: Mapping[str, Any], name: str, path: Path) -> Mapping[str, Any]:
    """The settings under `name` in a config or an index, which was read from `path`."""
    section = config.get(name) or {}
    if not isinstance(section, Mapping):
        raise ModelError(f"{path}: {name} must hold settings as `name: value`, not {section!r}")
    return section


def find_first_match(directory: Path, patterns: tuple[str, ...], description: str) -> Path:
    """The file that matches the earliest pattern. Several matches are an error."""
    for pattern in patterns:
        paths = sorted(filter(Path.is_file, directory.glob(pattern)))  # a link may be dangling
        if len({AVERAGED.sub("", str(path)) for path in paths}) > 1:
            raise ModelError(f"name the model that you mean: {', '.join(map(str, paths))}")
        if paths:  # espnet3 keeps its averages of 1, 2, 3, ... checkpoints, and the last is best
            return max(paths, key=lambda path: (len(path.name), path.name))
    raise ModelError(f"{directory} has no {description}: none of {', '.join(patterns)}")
