"""Transcribe any number of recordings in bounded memory, giving results as they finish."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Protocol, TypeVar

import torch

from prob_sparse_conformer.audio import Sound, Source, read_channels
from prob_sparse_conformer.audio.recordings import Recording, read_recordings
from prob_sparse_conformer.common import progress
from prob_sparse_conformer.engine.scheduler import (
    CPU_BATCH_SECONDS,
    get_batch_seconds,
    map_overlapped,
)
from prob_sparse_conformer.errors import InputError
from prob_sparse_conformer.pipeline.recognizer import Recognizer
from prob_sparse_conformer.standalone.vocabulary import Transcript

GROUP_SECONDS = CPU_BATCH_SECONDS  # a larger group is no faster, and an interruption loses it all
GROUP_RECORDINGS = 256
LONG_SECONDS = 120  # such a recording is a group by itself, so that no result waits for it
# On a CPU, PyTorch, ONNX Runtime and oneDNN have no exception of their own for this.
ALLOCATION_FAILURE = re.compile("allocate memory|not enough memory|bad_alloc|create a primitive$")


@dataclass(frozen=True)
class Success:
    key: str
    transcript: Transcript
    seconds: float
    channel: int | None = None  # where each has a result of its own


@dataclass(frozen=True)
class Failure:
    key: str
    error: str


class SupportsTranscribe(Protocol):
    def transcribe(self, sounds: Sequence[Sound], /) -> list[Transcript]: ...


Group = list[tuple[str, Sound | Failure]]  # keys, each with its sound or the reason why it has none
Reader = Callable[[Source, int], Sequence[Sound]]  # a file and a rate -> its mix, or its channels
Audio = TypeVar("Audio", bound=Sound | Failure)


def transcribe_recordings(
    recognizer: Recognizer,
    recordings: Iterable[Recording],
    show_progress: bool = False,
    read: Reader = read_channels,
) -> Iterator[Success | Failure]:
    """A result for each recording, in order. One that fails does not stop the rest."""

    def transcribe(group: Group) -> list[Success | Failure]:
        with show_progress_if_long(group, show_progress):
            return transcribe_group(recognizer, group)

    device = recognizer.device
    groups = read_in_groups(recordings, recognizer.sample_rate, read, get_batch_seconds(device))
    for results in map_overlapped(transcribe, groups, device):
        yield from results


def show_progress_if_long(
    group: Sequence[tuple[str, Audio]], is_enabled: bool
) -> AbstractContextManager[None]:
    """Show the progress of each stage if the group is one long recording."""
    key, audio = group[0]
    is_shown = is_enabled and _get_sample_seconds(audio) >= LONG_SECONDS
    return progress.show_stages(key) if is_shown else nullcontext()


def transcribe_group(recognizer: SupportsTranscribe, group: Group) -> list[Success | Failure]:
    sounds = [audio for _, audio in group if isinstance(audio, Sound)]
    try:
        transcripts = iter(recognizer.transcribe(sounds))
    except InputError as error:
        problem = str(error)
    except torch.OutOfMemoryError:
        problem = "out of device memory; split the input, or use --device cpu"
    except Exception as error:
        if not isinstance(error, MemoryError) and not ALLOCATION_FAILURE.search(str(error)):
            raise
        problem = "not enough memory to transcribe it; split the input"
    else:
        return [
            Success(key, next(transcripts), audio.seconds, audio.channel)
            if isinstance(audio, Sound)
            else audio
            for key, audio in group
        ]
    if len(group) > 1:  # try each by itself, so that only the one at fault fails
        return [result for item in group for result in transcribe_group(recognizer, [item])]
    return [Failure(key, f"{key}: {problem}") for key, _ in group]


def read_in_groups(
    recordings: Iterable[Recording],
    sample_rate: int,
    read: Reader = read_channels,
    max_seconds: int = GROUP_SECONDS,
) -> Iterator[Group]:
    """Groups start at one recording and double, so that the first text comes at once."""
    keyed = (
        (key, audio if isinstance(audio, Sound) else Failure(key, str(audio)))
        for key, audio in read_recordings(recordings, lambda name: read(name, sample_rate))
    )
    return group_by_duration(keyed, 1, max_seconds)


def group_by_duration(
    keyed: Iterable[tuple[str, Audio]], size: int, max_seconds: int = GROUP_SECONDS
) -> Iterator[list[tuple[str, Audio]]]:
    """Groups that fit in memory, in order. The first has at most `size` recordings."""
    group: list[tuple[str, Audio]] = []
    total = 0.0
    for key, audio in keyed:
        seconds = _get_sample_seconds(audio)
        if group and seconds >= LONG_SECONDS:
            yield group
            group, total = [], 0.0
        group.append((key, audio))
        total += seconds
        if len(group) == size or total >= max_seconds or seconds >= LONG_SECONDS:
            yield group
            group, total, size = [], 0.0, min(2 * size, GROUP_RECORDINGS)
    if group:
        yield group


def _get_sample_seconds(audio: Sound | Failure) -> float:
    """The length of the samples. Gaps do not count, since they cost neither memory nor time."""
    return len(audio.samples) / audio.sample_rate if isinstance(audio, Sound) else 0
