"""Convert a model to a self-contained directory for one toolkit."""

import gc
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from prob_sparse_conformer.common.checks import require_choice, require_package
from prob_sparse_conformer.conversion import check
from prob_sparse_conformer.conversion.source import Provenance
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.models.hub import find_model
from prob_sparse_conformer.models.load import import_quietly, load_model, read_directory
from prob_sparse_conformer.models.registry import MODEL_SPECS
from prob_sparse_conformer.storage.index import WEIGHTS, Manifest
from prob_sparse_conformer.storage.staging import require_replaceable, stage_directory


def convert_model(
    name: str,
    destination: Path,
    toolkit: str,
    preset: str | None = None,
    settings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    allow_drift: bool = False,
    provenance: Provenance | None = None,
) -> Manifest:
    """Write the model `name` to `destination` for `toolkit`, which is espnet or funasr.

    Sparse options that change the encoder's output too much are refused, unless `allow_drift`.
    The directory appears only once it has been loaded, and its outputs match the source's.
    `provenance` names another model to credit, such as the one that `name` was fine-tuned from.
    """
    require_choice("the toolkit", toolkit, WEIGHTS)
    require_replaceable(destination, "convert", overwrite)
    path = find_model(name)
    source = read_directory(path)
    if toolkit == "espnet" and source.spec.espnet_obstacle:
        raise ModelError(
            f"{name} cannot be converted for ESPnet: {source.spec.espnet_obstacle}; use --to funasr"
        )
    writer, model = import_format(toolkit), load_model(str(path), preset, settings, frozen=True)
    model.require_convertible("convert")
    size = writer.MIN_BYTES_PER_WEIGHT * sum(
        weight.numel() for weight in model.network.parameters()
    )
    provenance = provenance or Provenance(name, source)
    sources = [source.config_path, source.weights_path]
    with stage_directory(destination, "convert", overwrite, sources, size) as directory:
        expected = check.probe_model(model)
        if not allow_drift:
            check.require_low_drift(model, expected)
        writer.write_model(model, directory)
        provenance.copy_notices(directory)
        names = sorted(file.name for file in directory.iterdir())
        decoders = list(model.decoders if "decoder" in model.network else model.heads)
        manifest = Manifest(toolkit, decoders, names, provenance.describe())
        manifest.write(directory)

        del model  # so that a large model is in memory only once
        gc.collect()
        check.require_same_outputs(expected, check.probe_model(writer.load_converted(directory)))
    return manifest


def import_format(toolkit: str) -> ModuleType:
    """Return the module with the `write_model` and `load_converted` of `toolkit`."""
    require_package(MODEL_SPECS[toolkit].package, toolkit, f"a directory for {toolkit}")
    return import_quietly(f"{__package__}.{toolkit}")
