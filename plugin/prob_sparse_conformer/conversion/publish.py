"""Check a converted directory, and list the files to upload."""

from dataclasses import dataclass
from pathlib import Path

from prob_sparse_conformer.conversion.card import read_results, render_card
from prob_sparse_conformer.conversion.check import probe_model
from prob_sparse_conformer.conversion.convert import import_format
from prob_sparse_conformer.errors import ModelError, OptionError
from prob_sparse_conformer.models.hub import HUB_ID
from prob_sparse_conformer.storage.index import MANIFEST, is_external_link, read_manifest

RESULTS = "results.csv"


@dataclass(frozen=True)
class Release:
    hub_id: str
    files: list[Path]  # the largest first
    card: str
    license: str | None


def parse_modelscope_id(name: str) -> str:
    match = HUB_ID.fullmatch(name)
    if not match or match["hub"] == "hf":
        raise OptionError(f"{name!r} is not OWNER/NAME on ModelScope")
    return match["id"]


def prepare_release(
    directory: Path,
    hub_id: str,
    license: str | None = None,
    credit: str | None = None,
    results: Path | None = None,
) -> Release:
    """Load and run the model in `directory`, and render its card. Nothing leaves this machine."""
    hub_id = parse_modelscope_id(hub_id)
    manifest = read_manifest(directory)
    if manifest is None:
        raise ModelError(
            f"{directory} is not a directory that convert wrote; "
            "make one with `prob-sparse convert MODEL OUT --to funasr`"
        )
    files = [directory / name for name in (*manifest.files, MANIFEST)]
    implicit = [directory / RESULTS] if results is None and (directory / RESULTS).is_file() else []
    if link := next(filter(is_external_link, files + implicit), None):
        raise ModelError(
            f"nothing was uploaded: {link} links to a file outside the model; "
            "if that file should be published, put it in place of the link"
        )
    results = implicit[0] if implicit else results
    table = read_results(results) if results else None

    model = import_format(manifest.toolkit).load_converted(directory)
    options, rate = probe_model(model).options, model.features.sample_rate
    license = license or manifest.source.license
    card = render_card(hub_id, manifest, options, rate, license, credit, table)
    files.sort(key=lambda file: file.stat().st_size, reverse=True)
    return Release(hub_id, files, card, license)
