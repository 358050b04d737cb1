"""Write a corpus as the Kaldi-style directories that ESPnet reads, with speed perturbation."""

import io
import json
import os
import shlex
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from functools import partial
from itertools import chain, groupby, pairwise
from pathlib import Path
from typing import TypeVar

import numpy as np
import soundfile
import soxr
from tqdm.contrib.concurrent import thread_map

from prob_sparse_conformer.audio import Sound, read_sound
from prob_sparse_conformer.audio.corpora import Corpus, Utterance, sample_evenly
from prob_sparse_conformer.audio.kaldi import split_archive_entry, write_table
from prob_sparse_conformer.audio.recordings import read_recordings
from prob_sparse_conformer.errors import InputError
from prob_sparse_conformer.recipes import Stage
from prob_sparse_conformer.recipes.workspace import RecipeError, Workspace, compute_digest
from prob_sparse_conformer.storage.staging import write_atomically

FLAC_MD5 = slice(26, 42)  # the bytes of a FLAC header that hold the MD5 of the samples
MAX_REASONS_PRINTED = 5
UNTRANSCRIBED = "<untranscribed>"  # a placeholder in `text`, since ESPnet refuses an empty value
MAX_CLIPPED_FRACTION = 0.05  # of a recording's samples; FLAC cannot hold any beyond full scale

Result = TypeVar("Result")


@dataclass(frozen=True)
class DataSet:
    """The settings of a prepared directory. Stored digests include these field names."""

    name: str
    splits: list[str]
    speeds: list[float]
    sample_rate: int
    min_seconds: float
    max_utterances: int | None
    max_seconds: float | None = None
    is_own: bool = False  # the user's data, and not a published corpus

    @property
    def directory(self) -> str:
        return f"data/{self.name}"

    @property
    def role(self) -> str:
        return self.name.partition("/")[0]

    @property
    def digest(self) -> str:
        """It omits the settings at their defaults, so that adding a setting repeats no work."""
        defaults = {field.name: field.default for field in fields(self)}
        return compute_digest({k: v for k, v in asdict(self).items() if v != defaults[k]})


@dataclass(frozen=True)
class Clip:
    id: str
    text: str
    path: Path
    sample_count: int
    md5: str


def read_digest(workspace: Workspace, data: DataSet) -> str:
    """Return the digest of the prepared ids, texts and samples, which later steps depend on."""
    record = _read_record(workspace, data)
    if record.get("settings") != data.digest:
        workspace.require_stage(Stage.prepare, data.directory)
    return record["content"]


def prepare_set(workspace: Workspace, data: DataSet, corpus: Corpus, thread_count: int) -> None:
    utterances = sample_evenly(corpus.utterances, data.max_utterances)
    versions = [(x.id, x.text, _hash_audio(data, x)) for x in utterances]
    record = {"settings": data.digest}
    record["corpus"] = compute_digest([workspace.root, versions, corpus.skip_reasons])
    if record.items() <= _read_record(workspace, data).items():
        return

    clips, skip_reasons = [], dict(corpus.skip_reasons)
    make_clips = partial(_make_clips, data, workspace.root / "audio")
    for utterance, result in map_recordings(make_clips, utterances, thread_count, data.directory):
        if isinstance(result, str):
            skip_reasons[utterance.id] = result
        else:
            clips += result

    directory = workspace.root / data.directory
    directory.mkdir(parents=True, exist_ok=True)
    (directory / "done").unlink(missing_ok=True)
    clips.sort(key=lambda clip: clip.id)
    write_table(directory / "wav.scp", {clip.id: clip.path for clip in clips})
    write_table(directory / "text", {clip.id: clip.text for clip in clips})
    write_table(directory / "speech_shape", {clip.id: clip.sample_count for clip in clips})
    write_table(directory / "left_out", skip_reasons)

    hours = sum(clip.sample_count for clip in clips) / data.sample_rate / 3600
    print(f"  {data.directory}: {len(clips)} clips, {hours:.2f} h")
    if skip_reasons:
        print(f"    {len(skip_reasons)} left out, all listed in {directory / 'left_out'}")
    for key in list(skip_reasons)[:MAX_REASONS_PRINTED]:
        print(f"    {key}: {skip_reasons[key]}")
    if not clips:
        raise RecipeError(f"no utterance of {', '.join(data.splits)} can be used")
    record["content"] = compute_digest([(clip.id, clip.text, clip.md5) for clip in clips])
    with write_atomically(directory / "done") as path:
        path.write_text(json.dumps(record, indent=2))


def _read_record(workspace: Workspace, data: DataSet) -> dict[str, str]:
    path = workspace.root / data.directory / "done"
    return json.loads(path.read_text()) if path.exists() else {}


def map_recordings(
    function: Callable[[list[Utterance]], list[Result]],
    utterances: Sequence[Utterance],
    thread_count: int,
    title: str,
) -> Iterator[tuple[Utterance, Result]]:
    """`function` gets all the segments of one recording together, so that it is decoded once."""
    groups = [list(group) for _, group in groupby(utterances, lambda x: x.recording.origin)]
    results = thread_map(function, groups, max_workers=thread_count, desc=title, disable=None)
    return zip(utterances, chain.from_iterable(results), strict=True)


def read_segments(segments: Sequence[Utterance], rate: int) -> Iterator[Sound | InputError]:
    recordings = (segment.recording for segment in segments)
    return (sound for _, sound in read_recordings(recordings, lambda x: [read_sound(x, rate)]))


def _hash_audio(data: DataSet, utterance: Utterance) -> str:
    return hash_audio_source(utterance) if data.is_own else _hash_file_status(utterance.audio)


def _hash_file_status(path: Path) -> str:
    """A missing file is no error here, but when it is read."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        return ""
    return compute_digest([status.st_size, status.st_mtime_ns])


def hash_audio_source(utterance: Utterance) -> str:
    """A user's id does not identify the audio, so this covers its path or command too."""
    command = utterance.command
    files = _list_input_files(command) if command else [split_archive_entry(utterance.audio)[0]]
    source = command or utterance.audio.absolute()
    return compute_digest([source, utterance.span, [_hash_file_status(file) for file in files]])


def _list_input_files(command: str) -> list[Path]:
    """Return the words of `command` that name files, except the targets of redirections."""
    lexer = shlex.shlex(command, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    try:
        words = [word for previous, word in pairwise(["", *lexer]) if ">" not in previous]
    except ValueError:  # the shell will report the unclosed quote
        return []
    return [Path(word) for word in words if os.path.isfile(word)]  # noqa: PTH113


def _get_clip_paths(data: DataSet, cache: Path, utterance: Utterance) -> dict[str, Path]:
    """Return the paths by clip id, in the order of `data.speeds`."""
    version = compute_digest([_hash_audio(data, utterance), data.sample_rate])
    keys = [utterance.id if speed == 1 else f"sp{speed}-{utterance.id}" for speed in data.speeds]
    if data.is_own:  # the user's ids may not be valid file names
        return {key: cache / version[:2] / f"{compute_digest(key)}.{version}.flac" for key in keys}
    return {key: cache / utterance.speaker / f"{key}.{version}.flac" for key in keys}


def _make_clips(data: DataSet, cache: Path, segments: list[Utterance]) -> list[list[Clip] | str]:
    """Return each segment's clips, or the reason to leave it out. Cached clips are reused."""
    paths = {x.id: _get_clip_paths(data, cache, x) for x in segments}
    errors = {x.id: "its transcript is empty" for x in segments if x.is_transcribed and not x.text}
    cached = {key for key in paths if all(map(Path.exists, paths[key].values()))}
    missing = [x for x in segments if x.id not in errors and x.id not in cached]
    for segment, sound in zip(missing, read_segments(missing, data.sample_rate), strict=True):
        if isinstance(sound, InputError):
            errors[segment.id] = str(sound)
        elif sound.warnings and segment.is_transcribed:  # the audio may have lost some words
            errors[segment.id] = "; ".join(sound.warnings)
        else:
            errors[segment.id] = _write_clips(data, sound.fill_gaps(), paths[segment.id].values())
    return [errors.get(x.id) or _read_clips(data, x, paths[x.id]) for x in segments]


def _write_clips(data: DataSet, original: np.ndarray, paths: Iterable[Path]) -> str:
    """Return the reason why the audio is unusable, or an empty string."""
    if (abs(original) > 1).sum() > MAX_CLIPPED_FRACTION * len(original):
        return "its samples go far beyond full scale, which is -1 to 1"
    for speed, path in zip(data.speeds, paths, strict=True):
        if path.exists():
            continue
        # Speed perturbation by resampling, which changes both pitch and tempo.
        samples = soxr.resample(original, data.sample_rate * speed, data.sample_rate)
        if not len(samples):
            return "it has no samples"
        path.parent.mkdir(parents=True, exist_ok=True)
        encoded = io.BytesIO()  # so that a full disk raises OSError, and not libsndfile's error
        soundfile.write(encoded, samples.clip(-1, 1), data.sample_rate, format="FLAC")
        with write_atomically(path) as partial_path:
            partial_path.write_bytes(encoded.getvalue())
    return ""


def _read_clips(data: DataSet, utterance: Utterance, paths: Mapping[str, Path]) -> list[Clip] | str:
    clips, text = [], utterance.text or UNTRANSCRIBED
    for key, path in paths.items():
        with path.open("rb") as file:
            md5 = file.read(FLAC_MD5.stop)[FLAC_MD5].hex()
        clips.append(Clip(key, text, path, soundfile.info(path).frames, md5))
    seconds = min(clip.sample_count for clip in clips) / data.sample_rate
    if seconds < data.min_seconds:
        return f"it is too short: {seconds:.3f} s, and data.min_seconds is {data.min_seconds}"
    seconds = clips[0].sample_count * data.speeds[0] / data.sample_rate
    if utterance.is_transcribed and data.max_seconds and round(seconds, 2) > data.max_seconds:
        return (
            f"it is too long: {seconds:.2f} s, and data.max_seconds is {data.max_seconds}; "
            "a segments file can split it"
        )
    return clips
