"""Parse the files that list recordings: `wav.scp`, JSON lines, tables and plain lists of paths."""

import csv
import json
import math
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from prob_sparse_conformer.audio.kaldi import (
    read_lines,
    read_table,
    read_text,
    split_archive_entry,
    split_row,
)
from prob_sparse_conformer.errors import InputError

URL_SCHEMES = ("http://", "https://")
# The fields of NeMo, FunASR and Common Voice, in that order.
PATH_FIELDS = ("audio_filepath", "source", "path")
TEXT_FIELDS = ("text", "target", "sentence")
LHOTSE_FIELDS = {"sources", "recording_id", "supervisions", "tracks"}
JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"')


class Entry(NamedTuple):
    location: str  # a path, a URL, or a shell command that ends in |
    key: str = ""  # empty if the manifest gives no id
    text: str | None = None
    span: tuple[float, float] | None = None  # start and end, in seconds


def read_manifest_entries(path: Path) -> list[Entry]:
    if path.suffix.lower() == ".scp":
        rows = read_table(path).items()
        return [
            Entry(key) if not value and _is_location(path, key) else Entry(value, key)
            for key, value in rows
        ]
    if path.suffix.lower() in (".tsv", ".csv"):
        return [_parse_record(label, row) for label, row in _read_table_rows(path)]
    if path.suffix.lower() == ".jsonl" or JSON_START.match(read_text(path)):
        return [_parse_record(label, row) for label, row in _read_json_rows(path)]
    # A line that names a file is a path, even with spaces. Any other starts with an id, or with #.
    entries = []
    for _, line in read_lines(path):
        key, value = split_row(line)
        if _is_location(path, line):
            entries.append(Entry(line))
        elif not line.startswith("#"):
            entries.append(Entry(value, key) if value else Entry(line))
    return entries


def locate_file(manifest: Path, location: str) -> Path | None:
    """Resolve a relative path from the working directory, as Kaldi does, or else the manifest's."""
    # Unlike `Path`, `os.path` does not raise for an unknown user's home or an unreadable directory.
    expanded = os.path.expanduser(location.strip("\"'"))  # noqa: PTH111
    paths = (base / name for base in (Path(), manifest.parent) for name in (location, expanded))
    return next((path for path in paths if os.path.exists(split_archive_entry(path)[0])), None)  # noqa: PTH110


def _is_location(manifest: Path, text: str) -> bool:
    return text.startswith(URL_SCHEMES) or locate_file(manifest, text) is not None


def _read_json_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield the value of each line, or each item of one array, with a label for error messages."""
    is_array = (text := read_text(path).strip()).startswith("[")
    for number, line in [(1, text)] if is_array else read_lines(path):
        try:
            value = json.loads(line)
        except ValueError as error:
            raise InputError(f"{path}, line {number}: invalid JSON: {error}") from None
        if is_array:
            yield from ((f"{path}, item {index}", row) for index, row in enumerate(value, start=1))
        else:
            yield f"{path}, line {number}", value


def _read_table_rows(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each row by column name, with a label for error messages."""
    header: list[str] = []
    has_clips = (path.parent / "clips").is_dir()
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not header:
            for delimiter in "\t,;":
                names = [name.lower() for name in _split_cells(line, delimiter)]
                if set(names) & set(PATH_FIELDS):
                    header = names
                    break
        elif any(cells := _split_cells(line, delimiter)):
            if any(cells[len(header) :]):
                raise InputError(
                    f"{path}, line {number}: more cells than the {len(header)} columns"
                )
            row = dict(zip(header, cells, strict=False))
            if has_clips and row.get("path") and "/" not in row["path"]:  # as in Common Voice
                row["path"] = f"clips/{row['path']}"
            yield f"{path}, line {number}", row
    if not header:
        raise InputError(f"{path} has no header row with a column named {' or '.join(PATH_FIELDS)}")


def _split_cells(line: str, delimiter: str) -> list[str]:
    """Spreadsheets quote cells. Common Voice does not, and its sentences have unpaired quotes."""
    cells = line.split(delimiter)
    with suppress(csv.Error):
        cells = next(csv.reader([line], delimiter=delimiter, strict=True))
    return [cell.strip() for cell in cells]


def _parse_record(label: str, row: Any) -> Entry:
    row = row if isinstance(row, Mapping) else {}
    location = next((row[name] for name in PATH_FIELDS if name in row), None)
    if location is None and LHOTSE_FIELDS & row.keys():
        raise InputError(
            f"{label}: this is a lhotse manifest; export it with `lhotse kaldi export "
            "recordings.jsonl.gz supervisions.jsonl.gz DIR` (for cuts, first run `lhotse cut "
            "decompose cuts.jsonl.gz .`), and pass DIR/wav.scp with --allow-pipes"
        )
    if not location or not isinstance(location, str):
        raise InputError(
            f'{label}: expected an object or row with a path, such as {{"source": "a.wav"}}, '
            f"under {' or '.join(PATH_FIELDS)}"
        )
    text = next((str(row[name]) for name in TEXT_FIELDS if row.get(name) is not None), None)
    key = "" if row.get("key") is None else str(row["key"])
    if row.get("offset") in (None, ""):  # `duration` alone only describes the file
        return Entry(location, key, text)
    try:
        start, duration = float(row["offset"]), float(row.get("duration") or 0) or math.inf
        if not 0 <= start < start + duration:
            raise ValueError
    except (TypeError, ValueError):
        raise InputError(
            f"{label}: offset and duration must be non-negative numbers of seconds, "
            f"not {row['offset']!r} and {row.get('duration')!r}"
        ) from None
    return Entry(location, key, text, (start, start + duration))
