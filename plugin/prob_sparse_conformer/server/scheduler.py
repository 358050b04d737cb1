"""A multilevel queue that batches requests of similar duration, and lets shorter ones preempt.

All inference runs on one thread, since two would compete for PyTorch's cores and for the GIL. A
preempting batch runs inside `progress.allow_preemption`, on top of the longer batch's stack.
"""

import logging
import threading
import time
from bisect import bisect_left
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import BinaryIO

from starlette.exceptions import HTTPException

from prob_sparse_conformer.audio import Sound, read_sound
from prob_sparse_conformer.common import progress
from prob_sparse_conformer.engine.scheduler import get_batch_seconds
from prob_sparse_conformer.errors import InputError, OptionError
from prob_sparse_conformer.pipeline.recognizer import Recognizer
from prob_sparse_conformer.pipeline.transcription import Success
from prob_sparse_conformer.server.protocol import CallOptions

LEVEL_SECONDS = (30, 120, 480, 1920, 7680)  # the maximum duration at each level but the last
# After a preemption, a batch runs for this fraction of its length before that level preempts again.
RESUME_FRACTION = 0.5

Event = str | Success | HTTPException  # the text so far, the result, or the error
Recognizers = dict[str | None, Recognizer]  # by language; None is the default


@dataclass(eq=False)
class Job:
    file: BinaryIO
    seconds: float  # an estimate, since the file is decoded only when the job runs
    options: CallOptions
    is_streamed: bool
    on_event: Callable[[Event], object]  # called on the inference thread
    level: int = 0
    is_cancelled: bool = False

    def send_event(self, event: Event) -> None:
        if not self.is_cancelled:
            self.on_event(event)


class _Interrupt(BaseException):
    """Unwinds reading or inference, past any `except Exception`."""


class Scheduler:
    recognizers: Recognizers

    def __init__(self, max_seconds: float) -> None:
        self.level_seconds = [*(s for s in LEVEL_SECONDS if s < max_seconds), max_seconds]
        self.queue: list[Job] = []  # in order of arrival
        self.condition = threading.Condition()
        self.is_ready = False

    def submit_job(self, job: Job) -> None:
        job.level = bisect_left(self.level_seconds, job.seconds)
        if job.level == len(self.level_seconds):
            message = f"the audio is over the limit of {self.level_seconds[-1]} s; split the input"
            return job.send_event(HTTPException(413, message))
        with self.condition:
            self.queue.append(job)
            self.condition.notify()

    def cancel_job(self, job: Job) -> None:
        with self.condition, suppress(ValueError):
            job.is_cancelled = True
            self.queue.remove(job)

    def run_jobs(self, recognizers: Recognizers, should_continue: Callable[[], bool]) -> None:
        self.recognizers = recognizers
        while should_continue():
            with self.condition:
                self.condition.wait_for(lambda: self.queue, timeout=0.1)
            if batch := self._pop_batch(lambda level: True):
                self._run_batch(batch)

    def _pop_batch(self, is_eligible: Callable[[int], bool]) -> list[Job]:
        """Remove the oldest job of an eligible level, and those that can run with it."""
        with self.condition:
            if not (first := next((job for job in self.queue if is_eligible(job.level)), None)):
                return []
            batch = [first]
            free_seconds = get_batch_seconds(self.recognizers[None].device) - first.seconds
            for job in [] if _is_incremental(first) else self.queue:
                is_compatible = (job.level, job.options) == (first.level, first.options)
                fits = job is not first and job.seconds <= free_seconds
                if is_compatible and fits and not _is_incremental(job):
                    batch.append(job)
                    free_seconds -= job.seconds
            self.queue = [job for job in self.queue if job not in batch]
            return batch

    def _run_batch(self, batch: list[Job]) -> None:
        level = batch[0].level
        next_times = [0.0] * level  # from when each lower level may preempt

        def handle_preemption() -> None:
            if all(job.is_cancelled for job in batch):
                raise _Interrupt
            start = time.monotonic()
            if level and (
                shorter := self._pop_batch(lambda n: n < level and start >= next_times[n])
            ):
                shorter_level = shorter[0].level
                self._run_batch(shorter)
                end = time.monotonic()
                next_times[shorter_level] = end + RESUME_FRACTION * (end - start)

        token = progress.preemption_handler.set(handle_preemption)
        with suppress(_Interrupt), progress.report_to(None):
            self._transcribe_jobs({job: sound for job in batch if (sound := self._read_job(job))})
        progress.preemption_handler.reset(token)

    def _read_job(self, job: Job) -> Sound | None:
        """Return None if the job has failed, or was longer than its estimate and is resubmitted."""

        def check_duration(stage: str, seconds: int, _: int) -> None:
            if stage == "reading" and seconds > self.level_seconds[job.level]:
                job.seconds = seconds
                raise _Interrupt

        try:
            with progress.report_to(check_duration):
                return read_sound(job.file, self.recognizers[None].sample_rate)
        except _Interrupt:
            if not job.is_cancelled:
                self.submit_job(job)
        except Exception as error:
            job.send_event(_convert_error(error))
        return None

    def _transcribe_jobs(self, sounds: dict[Job, Sound]) -> None:
        if not sounds:
            return
        first, first_sound = next(iter(sounds.items()))
        try:
            recognizer, notices = self._configure_recognizer(first.options)
            if _is_incremental(first):
                first.send_event("")  # the file is valid, so the response may start
                for recognition in recognizer.recognize_incrementally(first_sound):
                    transcripts = [recognizer.build_transcript(recognition)]
                    first.send_event(transcripts[0].text)
            else:
                transcripts = recognizer.transcribe(list(sounds.values()))
        except Exception as error:
            if len(sounds) == 1:
                return first.send_event(_convert_error(error))
        else:
            for (job, sound), transcript in zip(sounds.items(), transcripts, strict=True):
                transcript = replace(transcript, warnings=notices + transcript.warnings)
                job.send_event(Success("", transcript, sound.seconds))
            return
        for job, sound in sounds.items():  # retry each alone, so that only the one at fault fails
            self._transcribe_jobs({job: sound})

    def _configure_recognizer(self, options: CallOptions) -> tuple[Recognizer, list[str]]:
        """Also return the warnings, which may quote hotwords and so must not reach the log."""
        recognizer = self.recognizers.get(options.language, self.recognizers[None])
        notices: list[str] = []
        if len(self.recognizers) > 1 and options.language not in self.recognizers:
            notices.append(f"language was ignored, since the model has no {options.language!r}")
        hotwords, weight = options.hotwords, options.hotword_weight
        return recognizer.with_hotwords(hotwords, weight, notices.append), notices


def _is_incremental(job: Job) -> bool:
    return job.is_streamed and job.level > 0


def _convert_error(error: Exception) -> HTTPException:
    """Return a new exception, since the traceback of `error` keeps the samples in memory."""
    if isinstance(error, InputError | OptionError):
        return HTTPException(400, str(error))
    logging.getLogger(__name__).error("transcription failed", exc_info=error)
    return HTTPException(500, f"transcription failed with {type(error).__name__}; see the log")
