"""A file for each recording, and an index of which audio each came from, so that a run resumes."""

import hashlib
import json
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from prob_sparse_conformer.audio.recordings import Recording
from prob_sparse_conformer.errors import InputError
from prob_sparse_conformer.storage.staging import write_atomically

INDEX_NAME = ".prob-sparse-index"  # JSON lines of [file name, fingerprint]; a name's last one holds
MAX_NAME_BYTES = 255
FINGERPRINT_BLOCKS, BLOCK_BYTES = 16, 4096


class OutputDirectory:
    def __init__(self, root: Path, suffixes: Sequence[str]) -> None:
        root.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=root).close()  # a read-only directory fails before the work
        self.root, self.suffixes, self.index = root, suffixes, root / INDEX_NAME
        self.pending: dict[str, Recording] = {}  # by key
        self.missing_suffixes: dict[str, list[str]] = {}  # by the key of a pending recording
        self.fingerprints: dict[str, str] = {}  # by file name
        for line in self.index.read_bytes().splitlines() if self.index.exists() else ():
            with suppress(ValueError, TypeError):  # a full disk may have truncated a line
                self.fingerprints.update([json.loads(line)])

    def select_pending(self, recordings: Sequence[Recording]) -> list[Recording]:
        """Return the recordings that have no output of their own yet, keyed as their files are."""
        pending, indexed_count = [], len(self.fingerprints)
        for recording in recordings:
            keyed = replace(recording, key=recording.path_key or recording.key)
            try:
                suffixes = [
                    suffix
                    for suffix in self.suffixes
                    if recording.problem or not self._has_output(recording, keyed.key, suffix)
                ]
                if suffixes:
                    self.missing_suffixes.setdefault(keyed.key, suffixes)
                    pending.append(self.pending.setdefault(keyed.key, keyed))
            except (InputError, OSError, UnicodeError) as error:
                pending.append(replace(keyed, problem=str(error)))
        if done := len(recordings) - len(pending):
            print(f"Skipping {done} of {len(recordings)}: already in {self.root}", file=sys.stderr)
        if count := len(self.fingerprints) - indexed_count:
            print(f"{count} files have no record of their audio; matched by name", file=sys.stderr)
        return pending

    def write(self, key: str, suffix: str, text: str) -> None:
        if suffix in self.missing_suffixes[key]:
            name = _get_file_name(self.root, key, suffix)
            # The index comes first, so that an interruption leaves no file of unknown origin.
            if not (self.root / name).exists():
                self._add_to_index(name, _compute_fingerprint(self.pending[key]))
            write_output(self.root, key, suffix, text)

    def _has_output(self, recording: Recording, key: str, suffix: str) -> bool:
        if key in self.pending:
            raise InputError(f"{recording.origin} has the same output name as another input: {key}")
        path = self.root / (name := _get_file_name(self.root, key, suffix))
        # Releases to 0.4.1 named a file after `recording.key`, and kept no index. Such a file
        # belongs to the first recording of that key that has not changed since it was written.
        for candidate in dict.fromkeys([name, recording.key + suffix]):
            if os.path.isfile(output := self.root / candidate):  # noqa: PTH113  (it may be too long)
                fingerprint = _compute_fingerprint(recording)
                if candidate not in self.fingerprints and _is_newer(output, recording.path):
                    self._add_to_index(candidate, fingerprint)
                if self.fingerprints.get(candidate) == fingerprint:
                    return True
        if path.exists():
            raise InputError(
                f"{path} was not made from the audio that is now in {recording.origin}; "
                "delete it, or name a new --output-dir"
            )
        return False

    def _add_to_index(self, name: str, fingerprint: str) -> None:
        self.fingerprints[name] = fingerprint
        with self.index.open("a") as file:
            file.write(json.dumps([name, fingerprint]) + "\n")


def write_output(root: Path, key: str, suffix: str, text: str, overwrite: bool = False) -> None:
    path = root / _get_file_name(root, key, suffix)
    if path.exists() and not overwrite:  # some file systems ignore case, and give two keys one file
        raise InputError(f"{path} already exists, and was not replaced")
    path.parent.mkdir(parents=True, exist_ok=True)
    with write_atomically(path) as partial_path:
        partial_path.write_text(text, encoding="utf-8", errors="backslashreplace")


def _get_file_name(root: Path, key: str, suffix: str) -> str:
    """A key comes from a list that anyone may have written. Its slashes make subdirectories."""
    is_plain = "\0" not in key and not {"", ".", ".."} & set(key.replace("\\", "/").split("/"))
    parent, slash, stem = key.rpartition("/")
    if len(os.fsencode(stem + suffix)) > MAX_NAME_BYTES:
        digest = hashlib.sha256(encoded := os.fsencode(stem)).hexdigest()[:16]
        stem = f"{encoded[:200].decode(errors='ignore')}-{digest}"
    name = parent + slash + stem + suffix
    if not (is_plain and (root / name).resolve().is_relative_to(root.resolve())):
        raise InputError(f"the key {key!r} cannot name a file inside {root}")
    return name


def _is_newer(output: Path, source: Path) -> bool:
    """Unlike the modification time, the change time shows a file that was moved or unpacked."""
    return not source.exists() or output.stat().st_ctime >= source.stat().st_ctime


def _compute_fingerprint(recording: Recording) -> str:
    """Hash a file's size and evenly spaced blocks: that is quick, and survives a move or a copy."""
    digest = hashlib.sha256(repr(recording.span).encode())
    if recording.command or not recording.path.is_file():  # or an entry of an archive
        digest.update(os.fsencode(recording.origin))
        return digest.hexdigest()[:32]
    with recording.path.open("rb") as file:
        digest.update(b"%d" % (size := file.seek(0, os.SEEK_END)))
        for offset in range(0, size, max(BLOCK_BYTES, size // FINGERPRINT_BLOCKS)):
            file.seek(offset)
            digest.update(file.read(BLOCK_BYTES))
    return digest.hexdigest()[:32]
