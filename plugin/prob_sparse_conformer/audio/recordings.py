"""Turn the files, directories and lists that a user names into keyed recordings, and read them."""

import math
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from pathlib import Path
from typing import BinaryIO

from prob_sparse_conformer.audio.kaldi import read_table, run_pipe, split_archive_entry
from prob_sparse_conformer.audio.manifests import (
    URL_SCHEMES,
    Entry,
    locate_file,
    read_manifest_entries,
)
from prob_sparse_conformer.errors import InputError
from prob_sparse_conformer.standalone.sound import Sound

SOUND_SUFFIXES = (
    "3ga aac ac3 adts aif aifc aiff amr ape au awb bwf caf dsf dss dts eac3 flac gsm m4a m4b m4r "
    "mka mp2 mp3 mpa mpc mpga oga ogg opus pcm ra raw rf64 snd sph spx tta voc w64 wav wave weba "
    "wma wv"
)
VIDEO_SUFFIXES = (
    "3g2 3gp 3gpp asf avi dv f4v flv m2t m2ts m4v mkv mov mp4 mpeg mpg mts mxf ogv rm rmvb ts vob "
    "webm wmv"
)
SUFFIXES = frozenset(f".{name}" for name in f"{SOUND_SUFFIXES} {VIDEO_SUFFIXES}".split())
LIST_SUFFIXES = (".scp", ".txt", ".text", ".list", ".lst", ".json", ".jsonl", ".tsv", ".csv")
PIPE_ADVICE = "transcribe, evaluate and the recipes run it only with --allow-pipes"
MAX_OVERSHOOT_SECONDS = 0.5  # as in Kaldi, a segment may end this far past its recording


@dataclass(frozen=True)
class Recording:
    key: str
    path: Path  # of a file, or of an offset in a Kaldi archive, such as wav.ark:4
    problem: str | None = None  # why it must not be opened, if that is known from its listing
    span: tuple[float, float] | None = None  # start and end in seconds, if not the whole file
    url: str | None = None  # what a list gives instead of a path; this package never fetches it
    command: str | None = None  # of a piped line, if pipes are allowed; `path` is then the list
    text: str | None = None  # the transcript, if a manifest has one
    # If no list gives an id: a key that depends only on the path, as the user or list spelt it.
    path_key: str | None = field(default=None, compare=False)

    @property
    def origin(self) -> str:
        return self.command or self.url or str(self.path)


def read_recordings(
    recordings: Iterable[Recording], read: Callable[[str | BinaryIO], Sequence[Sound]]
) -> Iterator[tuple[str, Sound | InputError]]:
    """Yield each key with each of its sounds, or with the error that reading it raised.

    `read` takes a path, a URL or a command's output, once for consecutive segments of one file.
    """
    runs = groupby(recordings, key=lambda item: (item.origin, item.command, item.problem))
    for (origin, command, problem), run in runs:
        sounds: Sequence[Sound | InputError]
        try:
            if problem:
                raise InputError(problem)
            sounds = read(run_pipe(command) if command else origin)
        except InputError as error:
            sounds = [InputError(str(error))]  # the traceback would keep the samples in memory
        for recording in run:
            for sound in sounds:
                yield recording.key, _extract_span(sound, recording)


def _extract_span(sound: Sound | InputError, recording: Recording) -> Sound | InputError:
    if recording.span is None or isinstance(sound, InputError):
        return sound
    (start, end), seconds = recording.span, sound.seconds
    if start >= seconds or seconds + MAX_OVERSHOOT_SECONDS < end < math.inf:
        return InputError(
            f"{recording.key} runs past the end of {recording.origin}, at {seconds:.2f} s"
        )
    return sound.crop(start, end)


def list_recordings(sources: Sequence[Path], allow_pipes: bool = False) -> list[Recording]:
    """Return the recordings in the order given. A key is a list's id, or else the file's stem.

    A stem that is not unique is replaced by the path from the sources' common directory.
    """
    recordings: list[Recording] = []
    directories = []
    for source in dict.fromkeys(sources):
        is_directory = os.path.isdir(source)  # noqa: PTH112  (`Path` raises without permission)
        directories.append(directory := (source if is_directory else source.parent).resolve())
        path, problem = directory / source.name, None  # a symlink keeps its own name
        if is_directory:
            for item in find_audio(directory):
                path_key = _make_path_key(source / item.path.relative_to(directory))
                recordings.append(replace(item, path_key=path_key))
            continue
        try:
            if is_list(source):
                recordings += read_list(source, allow_pipes)
                continue
            split_archive_entry(source)[0].stat()
        except FileNotFoundError:
            problem = f"{source} does not exist"
        except (OSError, ValueError) as error:
            problem = f"cannot read {source}: {getattr(error, 'strerror', error)}"
        except InputError as error:
            if len(sources) == 1:
                raise
            problem = str(error)  # a stray text file in `directory/*` must not stop the rest
        recordings.append(Recording(source.stem, path, problem, path_key=_make_path_key(source)))
    # A file may be named both by itself and by its directory.
    return _make_keys_unique(list(dict.fromkeys(recordings)), os.path.commonpath(directories))


def _make_keys_unique(recordings: list[Recording], root: str) -> list[Recording]:
    def get_long_key(item: Recording) -> str:
        if item.path_key and not item.span and item.path.is_relative_to(root):
            return item.path.relative_to(root).as_posix()
        return item.path_key or item.key

    counts = Counter(item.key for item in recordings)
    # A long key may be another file's stem, as with a.wav and a.wav.mp3.
    counts.update([get_long_key(item) for item in recordings if counts[item.key] > 1])
    recordings = [
        replace(item, key=get_long_key(item)) if counts[item.key] > 1 else item
        for item in recordings
    ]
    for key, count in Counter(item.key for item in recordings).items():
        if count > 1:
            raise InputError(f"{count} recordings have the key {key}; give each its own id")
    return recordings


def _make_path_key(path: str | Path) -> str:
    """Return `path` without its root or leading `..`, so that it is valid below any directory."""
    path = Path(os.path.normpath(path))
    return "/".join(part for part in path.parts if part not in (path.anchor, ".."))


def is_list(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(LIST_SUFFIXES)


def read_list(path: Path, allow_pipes: bool = False) -> list[Recording]:
    """Return the recordings in any manifest. A `segments` file beside a `wav.scp` cuts them.

    No command is run yet, but with `allow_pipes`, `read_recordings` will run them.
    """
    recordings = [_resolve_entry(path, entry, allow_pipes) for entry in read_manifest_entries(path)]
    if not recordings:
        raise InputError(f"{path} lists no recordings")
    segments = path.with_name("segments")
    if path.name == "wav.scp" and segments.is_file():
        return _read_segments(segments, {recording.key: recording for recording in recordings})
    return recordings


def _resolve_entry(manifest: Path, entry: Entry, allow_pipes: bool) -> Recording:
    location, key, text, span = entry
    path, path_key = locate_file(manifest, location) or Path(location), None
    if not key:
        label = f"@{span[0]:.3f}-{span[1]:.3f}" if span else ""
        key, path_key = path.stem + label, _make_path_key(location.strip("\"'")) + label
    recording = Recording(key, path, span=span, text=text, path_key=path_key)
    if not location:
        return replace(recording, path=Path(), problem=f"{manifest} gives no file for {key}")
    if location.endswith("|") and allow_pipes:
        return replace(recording, path=manifest, command=location[:-1].strip() or location)
    if location.endswith("|"):
        problem = f"{manifest} gives a shell command for {key}; {PIPE_ADVICE}"
        return replace(recording, path=manifest, problem=problem)
    return replace(recording, url=location) if location.startswith(URL_SCHEMES) else recording


def _read_segments(path: Path, recordings: Mapping[str, Recording]) -> list[Recording]:
    """Group segments by recording, so that each is decoded once. One with none stays whole."""
    segments: dict[str, list[Recording]] = {source: [] for source in recordings}
    for key, value in read_table(path).items():
        try:
            source, first, last = value.split()
            start, end = float(first), math.inf if float(last) == -1 else float(last)
        except ValueError:
            raise InputError(
                f"{path}: {key} needs a recording's id, a start and an end in seconds "
                f"(and no channel), not {value!r}"
            ) from None
        if source not in recordings:
            raise InputError(f"{path}: {key} is a part of {source}, which wav.scp does not list")
        segment = replace(recordings[source], key=key, span=(start, end), path_key=None)
        if not 0 <= start < end:
            problem = f"{path}: {key} cannot run from {first} to {last} seconds"
            segment = replace(segment, problem=problem)
        segments[source].append(segment)
    if not any(segments.values()):
        raise InputError(f"{path} lists no segments; fill it or remove it")
    return [item for source, group in segments.items() for item in group or [recordings[source]]]


def find_audio(directory: Path) -> list[Recording]:
    """Return the audio and video files at any depth, except hidden ones, sorted and keyed by stem.

    A subdirectory that cannot be listed becomes a recording with a `problem`.
    """
    errors: list[OSError] = []
    recordings, visited = [], set(directory.resolve().parents)
    for parent, children, names in os.walk(directory, onerror=errors.append, followlinks=True):
        if (resolved := Path(parent).resolve()) in visited:  # a symlink loops, or leads upwards
            children.clear()
            continue
        visited.add(resolved)
        children[:] = sorted(name for name in children if not name.startswith("."))
        paths = (Path(parent, name) for name in names if not name.startswith("."))
        recordings += [Recording(p.stem, p) for p in paths if p.suffix.lower() in SUFFIXES]
    for error in errors:
        problem = f"cannot list the directory {error.filename}: {error.strerror}"
        recordings.append(Recording(Path(error.filename).stem, Path(error.filename), problem))
    if not recordings:
        wav_scp = directory / "wav.scp"
        hint = f"; for its list, name {wav_scp}" if any(directory.glob("wav.scp")) else ""
        raise InputError(f"{directory} has no audio or video files{hint}")
    return sorted(recordings, key=lambda recording: recording.path)
