"""Configs and records on disk, in YAML and JSON."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from prob_sparse_conformer.errors import ModelError, ProbSparseError


def read_mapping(path: Path, error_class: type[ProbSparseError] = ModelError) -> dict[str, Any]:
    try:
        data = path.read_bytes()
        content = json.loads(data) if path.suffix == ".json" else yaml.load(data, yaml.CSafeLoader)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise error_class(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise error_class(f"{path} holds no settings")
    return content


def write_yaml(content: Mapping[str, Any], path: Path) -> None:
    path.write_text(yaml.safe_dump(content, sort_keys=False, allow_unicode=True), encoding="utf-8")


def write_json(content: object, path: Path) -> str:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    return path.name
