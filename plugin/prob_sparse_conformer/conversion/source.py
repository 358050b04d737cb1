"""The origin and the licence of a model."""

import logging
import re
import shutil
from pathlib import Path

import yaml

from prob_sparse_conformer.models.directory import ModelDirectory
from prob_sparse_conformer.models.hub import KNOWN_MODELS, resolve_hub_id
from prob_sparse_conformer.storage.index import MANIFEST, Source, is_external_link, read_manifest

KNOWN_MODELS_LICENSE = "cc-by-4.0"  # their cards are not among the files that are fetched
NOTICES = ("LICENSE", "LICENSE.md", "LICENSE.txt", "NOTICE")
FRONT_MATTER = re.compile(r"---\n(.*?)\n---", re.DOTALL)

log = logging.getLogger(__name__)


class Provenance:
    """The source, licence and notices of the model in `directory`, which the user called `name`."""

    def __init__(self, name: str, directory: ModelDirectory) -> None:
        self.name, self.toolkit, self.root = name, directory.toolkit, directory.root
        # A FunASR run that was fine-tuned from a converted model inherits that model's terms.
        base = directory.config.get("model_path")
        if base and Path(str(base), MANIFEST).is_file():
            self.root = Path(base)
        self.manifest = read_manifest(self.root)

    def describe(self) -> Source:
        if self.manifest:
            return self.manifest.source
        hub_id, card = resolve_hub_id(self.name), self.root / "README.md"
        stated = None if is_external_link(card) else _read_card_license(card)
        known = KNOWN_MODELS_LICENSE if self.name.partition("@")[0] in KNOWN_MODELS else None
        return Source(self.toolkit, hub_id and hub_id.removeprefix("ms:"), stated or known)

    def copy_notices(self, destination: Path) -> None:
        """Skip links to outside files, since `destination` may later be published."""
        for name in NOTICES:
            notice = self.root / name
            if not notice.is_file() or (self.manifest and name not in self.manifest.files):
                continue
            if is_external_link(notice):
                log.warning(
                    "%s links to a file outside the model, so it was not copied. "
                    "To keep it, replace the link with the file and run this again.",
                    notice,
                )
            else:
                shutil.copyfile(notice, destination / name)


def _read_card_license(card: Path) -> str | None:
    """Both hubs keep it in the YAML at the top of a model's README."""
    try:
        match = FRONT_MATTER.match(card.read_text(encoding="utf-8-sig"))
        header = yaml.safe_load(match[1]) if match else None
    except (OSError, ValueError, yaml.YAMLError):
        return None
    name = header.get("license") if isinstance(header, dict) else None
    return name if isinstance(name, str) else None
