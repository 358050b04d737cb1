"""The model card, which ModelScope shows as a model's page."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import yaml

from prob_sparse_conformer.attention.options import SparseOptions
from prob_sparse_conformer.audio.kaldi import read_text
from prob_sparse_conformer.errors import InputError
from prob_sparse_conformer.storage.index import Manifest, Source

Table = Sequence[Sequence[str]]  # the headers, then the rows

MARKUP = re.compile(r"[\\`*_\[\]<>|&#~$]")
SOURCE_KINDS = {"espnet": "an ESPnet", "funasr": "a FunASR", "parakeet": "a Parakeet"}
USAGE = {
    "funasr": """\
from funasr import AutoModel

model = AutoModel(model="{hub_id}")
print(model.generate(input="speech.wav")[0]["text"])""",
    "espnet": """\
import soundfile
from espnet2.bin.asr_inference import Speech2Text
from modelscope import snapshot_download

directory = snapshot_download("{hub_id}")
speech, _ = soundfile.read("speech.wav")  # mono, at the model's sample rate
print(Speech2Text(f"{{directory}}/config.yaml", f"{{directory}}/model.pth")(speech)[0][0])""",
}
CARD = """\
---
{header}---

# {title}

A speech recogniser for {rate} Hz audio. Its encoder has prob-sparse attention, from the
`prob-sparse-conformer` package.

## Use

```sh
pip install '.[{extras}]'  # in a checkout of prob-sparse-conformer
prob-sparse transcribe speech.wav --model {hub_id}
```

```python
{use}
```

Decoders: {decoders}.

## Options

{options}

## Results

{results}

## Source and licence

{source}

Licence: {license}.
"""


def render_card(
    hub_id: str,
    manifest: Manifest,
    options: SparseOptions,
    sample_rate: int,
    license: str | None,
    credit: str | None,
    results: Table | None,
) -> str:
    header = {
        "license": license or "other",
        "frameworks": ["pytorch"],
        "tasks": ["auto-speech-recognition"],
        "tags": ["conformer", "prob-sparse-conformer", manifest.toolkit],
    }
    settings = [(k, "null" if v is None else str(v)) for k, v in asdict(options).items()]
    credits = _describe_origin(manifest.source), _escape_text(credit or "")
    return CARD.format(
        header=yaml.safe_dump(header, sort_keys=False, allow_unicode=True),
        title=_escape_text(hub_id),
        hub_id=hub_id,
        rate=sample_rate,
        extras=",".join(sorted({manifest.toolkit, "funasr"})),  # funasr brings ModelScope's client
        use=USAGE[manifest.toolkit].format(hub_id=hub_id),
        decoders=_escape_text(", ".join(manifest.decoders)),
        options=_format_table([("option", "value"), *settings]),
        results=_format_table(results) if results else "None were given with this model.",
        source="\n\n".join(filter(None, credits)),
        license=_escape_text(license or "not stated"),
    )


def read_results(path: Path) -> Table:
    """Read a CSV file with headers, such as `evaluate` and the recipes write."""
    try:
        rows = [row for row in csv.reader(io.StringIO(read_text(path))) if "".join(row).strip()]
    except csv.Error as error:
        raise InputError(f"{path} is not a CSV file: {error}") from error
    if len(rows) < 2 or len(rows[0]) < 2 or any(len(row) != len(rows[0]) for row in rows):
        raise InputError(f"{path} must be comma-separated: headers, then rows of as many columns")
    return rows


def _describe_origin(source: Source) -> str:
    origin = f"{SOURCE_KINDS.get(source.kind, 'a')} model"
    if source.hub_id:
        hub = "Hugging Face" if source.hub_id.startswith("hf:") else "ModelScope"
        origin = f"{_escape_text(source.hub_id.removeprefix('hf:'))}, {origin} on {hub}"
    terms = f", whose licence is {_escape_text(source.license)}" if source.license else ""
    return f"Made from {origin}{terms}. Its attention and its file layout were changed."


def _format_table(rows: Table) -> str:
    headers, *body = ([_escape_text(cell) for cell in row] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (headers, ["---"] * len(headers), *body))


def _escape_text(text: str) -> str:
    """Join the lines, and escape all Markdown and HTML markup."""
    return MARKUP.sub(r"\\\g<0>", " ".join(text.split()))
