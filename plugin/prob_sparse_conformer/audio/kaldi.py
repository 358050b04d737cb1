"""Kaldi's files: tables with an id and a value on each line, archives of audio, and pipes."""

import gzip
import os
import re
import subprocess
import zlib
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

from prob_sparse_conformer.errors import InputError
from prob_sparse_conformer.storage.staging import write_atomically


def read_text(path: Path) -> str:
    advice = f"{path} is not UTF-8 text; save it as UTF-8"
    try:
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
            text: str = file.read()
    except UnicodeDecodeError as error:
        raise InputError(advice) from error
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"cannot decompress {path}: {error}") from error
    if "\0" in text:  # UTF-16 of plain letters is valid UTF-8
        raise InputError(advice)
    return text.replace("\ufeff", "")  # joined files have a byte-order mark each


def read_lines(path: Path) -> list[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    lines = enumerate(map(str.strip, read_text(path).split("\n")), start=1)
    return [(number, line) for number, line in lines if line]


def split_row(line: str) -> tuple[str, str]:
    """An id and its value, which may be empty."""
    key, *value = line.split(maxsplit=1)
    return key, "".join(value)


def read_table(path: Path) -> dict[str, str]:
    """The values by id, in the file's order."""
    table: dict[str, str] = {}
    for number, line in read_lines(path):
        key, value = split_row(line)
        if key in table:
            raise InputError(f"{path}, line {number}: the id {key} is used twice")
        table[key] = value
    return table


def write_table(path: Path, table: Mapping[str, object]) -> None:
    with write_atomically(path) as partial_path:
        lines = "".join(f"{key} {value}\n" for key, value in table.items())
        partial_path.write_text(lines, encoding="utf-8", errors="backslashreplace")


def split_archive_entry(path: Path) -> tuple[Path, int | None]:
    """The archive and the byte offset that `wav.ark:4` names. Any other path has no offset."""
    entry = re.fullmatch(r"(.+):([0-9]+)", str(path))
    if entry is None or os.path.exists(path):  # noqa: PTH110
        return path, None
    return Path(entry[1]), int(entry[2])


def read_archive_entry(archive: BinaryIO, offset: int) -> bytes:
    """The audio file that is stored at `offset`.

    Kaldi stores a WAV file as it is. kaldiio, which writes ESPnet's `flac.ark`, puts "AUDIO" and
    a length before a file of any format. Its own reader is not used because it unpickles entries.
    """
    size = archive.seek(0, os.SEEK_END)
    archive.seek(min(offset, size))
    head = archive.read(16)
    if head.startswith(b"RIFF"):
        length = 8 + int.from_bytes(head[4:8], "little")
    elif head.startswith(b"AUDIO") and len(head) > 5:  # then a byte that counts the length's bytes
        length, offset = int.from_bytes(head[6 : 6 + head[5]], "little"), offset + 6 + head[5]
    else:
        raise InputError(f"{archive.name} has no audio at byte {offset}; is it one of features?")
    archive.seek(offset)
    return archive.read(min(length, size))


def run_pipe(command: str) -> BinaryIO:
    """What the command of a piped `wav.scp` line writes. As in Kaldi, `sh` runs it from here."""
    process = subprocess.run(command, shell=True, stdin=subprocess.DEVNULL, capture_output=True)
    if process.returncode:
        last_lines = process.stderr.decode(errors="replace").strip().splitlines()[-1:]
        raise InputError(": ".join([f"`{command}` failed ({process.returncode})", *last_lines]))
    output = BytesIO(process.stdout)
    output.name = f"the output of `{command}`"
    return output
