"""Run several recognizers on one corpus, and record their texts, time and memory."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
import torch

from prob_sparse_conformer.audio import Sound
from prob_sparse_conformer.audio.corpora import Corpus, Utterance
from prob_sparse_conformer.common import progress
from prob_sparse_conformer.errors import InputError
from prob_sparse_conformer.evaluation.measure import measure_peak_mib
from prob_sparse_conformer.evaluation.stock import StockRecognizer
from prob_sparse_conformer.pipeline.recognizer import Recognizer
from prob_sparse_conformer.pipeline.transcription import (
    Failure,
    Group,
    Success,
    read_in_groups,
    transcribe_group,
)

AnyRecognizer = Recognizer | StockRecognizer

MIN_ROUNDS = 10  # fewer timings cannot estimate their own noise
WARM_UP_FRAMES = 50, 800  # of the encoder; the longer is enough for sparse and bounded attention
CACHED_SECONDS = 90  # after this much audio, the encoder's caches have their full size


@dataclass
class Run:
    """One recognizer's texts and measurements."""

    texts: list[str] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)  # from samples to text, for each round
    peak_mib: float = 0  # of PyTorch's tensors while encoding the longest utterance


@dataclass
class Evaluation:
    runs: dict[str, Run]
    skip_reasons: dict[str, str]  # by id. An utterance that fails in one run is skipped in all
    warnings: dict[str, list[str]] = field(default_factory=dict)  # by id: speech may be missing
    utterances: list[Utterance] = field(default_factory=list)  # in the order of each run's texts
    seconds: list[float] = field(default_factory=list)  # of each utterance
    frames: list[int] = field(default_factory=list)  # of each utterance, as the encoder saw it

    @property
    def references(self) -> list[str]:
        """The transcripts, or for a corpus that has none, the texts of the first run."""
        if self.utterances[0].is_transcribed:
            return [utterance.text for utterance in self.utterances]
        return next(iter(self.runs.values())).texts


def evaluate(
    corpus: Corpus,
    recognizers: Mapping[str, AnyRecognizer],
    count_frames: Callable[[Sound], int] | None,
    device: torch.device,
) -> Evaluation:
    """Interleave the recognizers on each group of utterances, so that load affects them equally."""
    evaluation = Evaluation({name: Run() for name in recognizers}, dict(corpus.skip_reasons))
    utterances = {item.id: item for item in corpus.utterances}
    [sample_rate] = {recognizer.sample_rate for recognizer in recognizers.values()}
    longest, is_warm = np.zeros(0, np.float32), False
    order = deque(recognizers.items())
    for group in _read_rounds(corpus, sample_rate):
        is_warm = is_warm or _warm_up(group, list(recognizers.values()))
        order.rotate()  # the first recognizer pays to set up the kernels for each new length
        for key, sound in _run_round(group, dict(order), evaluation).items():
            evaluation.utterances.append(utterances[key])
            evaluation.seconds.append(len(sound.samples) / sample_rate)
            if count_frames:
                evaluation.frames.append(count_frames(sound))
            if sound.warnings:
                evaluation.warnings[key] = list(sound.warnings)
            longest = max(longest, sound.samples, key=len)
    if not len(longest):
        reasons = [
            f"{key}: {reason}"
            for key, reason in evaluation.skip_reasons.items()
            if key in utterances
        ]
        raise InputError(f"there is no speech to score; {'; '.join(reasons[:3]) or 'all is empty'}")
    for name, recognizer in recognizers.items():
        recognizer.encode([longest[: CACHED_SECONDS * sample_rate]])
        job = partial(recognizer.encode, [longest])
        evaluation.runs[name].peak_mib = measure_peak_mib(job, device)
    return evaluation


def _read_rounds(corpus: Corpus, sample_rate: int) -> Iterator[Group]:
    """Yield the groups that `transcribe` would decode, split to give at least `MIN_ROUNDS`."""
    recordings = [item.recording for item in corpus.utterances]
    size = max(1, len(recordings) // (2 * MIN_ROUNDS))
    for group in read_in_groups(progress.create_bar(recordings, unit="utterance"), sample_rate):
        yield from (group[start : start + size] for start in range(0, len(group), size))


def _warm_up(group: Group, recognizers: Sequence[Any]) -> bool:
    """Run the packing and imports of a first call, untimed. Return whether `group` has speech.

    It uses the corpus's speech, because silence would never reach the encoder.
    """
    sounds = [audio for _, audio in group if isinstance(audio, Sound) and audio.samples.any()]
    if not sounds:
        return False
    samples = sounds[0].samples
    short, long = (frames * recognizers[0].hop for frames in WARM_UP_FRAMES)
    speech = samples[max(0, np.abs(samples).argmax() - short // 2) :][:short]
    for recognizer in recognizers:
        with suppress(InputError):  # a setting may refuse audio of that length
            recognizer.transcribe([Sound(speech, recognizer.sample_rate)])
            recognizer.encode([np.resize(speech, long)])
    return True


def _run_round(
    group: Group, recognizers: Mapping[str, AnyRecognizer], evaluation: Evaluation
) -> dict[str, Sound]:
    """Add a group's texts and times to the runs. Return the sounds that no run failed on."""
    evaluation.skip_reasons |= {
        key: audio.error for key, audio in group if isinstance(audio, Failure)
    }
    sounds = {key: audio for key, audio in group if isinstance(audio, Sound)}
    measurements = {}
    for name, recognizer in recognizers.items() if sounds else ():
        start = perf_counter()
        results = transcribe_group(recognizer, list(sounds.items()))
        texts = [item.transcript.text for item in results if isinstance(item, Success)]
        measurements[name] = texts, perf_counter() - start
        if failed := {item.key: item.error for item in results if isinstance(item, Failure)}:
            for key, error in failed.items():
                evaluation.skip_reasons[key] = f"the setting {name} fails on {error}"
            rest: Group = [(key, audio) for key, audio in sounds.items() if key not in failed]
            return _run_round(rest, recognizers, evaluation)
    for name, (texts, seconds) in measurements.items():
        evaluation.runs[name].texts += texts
        evaluation.runs[name].seconds.append(seconds)
    return sounds
