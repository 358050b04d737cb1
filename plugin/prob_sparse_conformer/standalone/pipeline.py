"""The one path from samples to tokens: preprocess, segment, decode, retry and join.

`transcribe`, `load()`, `AutoModel`, `Speech2Text` and an export's script each supply `decode`.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from prob_sparse_conformer.standalone.greedy import Hypothesis, NBest, Token
from prob_sparse_conformer.standalone.preprocessing import PreprocessedAudio, preprocess_batch
from prob_sparse_conformer.standalone.retries import (
    filter_warnings,
    retry_skipped_speech,
    split_at_pauses,
)
from prob_sparse_conformer.standalone.sound import Sound
from prob_sparse_conformer.standalone.text import SpeechWarning, format_warnings
from prob_sparse_conformer.standalone.vad import FRAME_SECONDS, compute_peak_to_peak

UNFINISHED = "the beam search ended unfinished, so words may be wrong or missing"

Decode = Callable[[list[np.ndarray]], list[NBest]]  # an empty result counts as unfinished
SegmentResult = tuple[NBest, list[SpeechWarning]]
Segmenter = Callable[[np.ndarray], list[slice]]


class SegmentedAudio(NamedTuple):
    audio: PreprocessedAudio
    segments: list[slice]  # of `audio.samples`; a silent recording has none

    @property
    def waveforms(self) -> list[np.ndarray]:
        return [self.audio.samples[segment] for segment in self.segments]

    def get_peak_to_peaks(self, rate: int) -> Iterator[np.ndarray]:
        """Those of `waveforms`. A segment of whole frames needs no pass over its samples."""
        hop, samples = round(FRAME_SECONDS * rate), self.audio.samples
        for segment in self.segments:
            if segment.start % hop or (segment.stop % hop and segment.stop < len(samples)):
                yield compute_peak_to_peak(samples[segment], rate)
            else:
                yield self.audio.peak_to_peak[segment.start // hop : -(-segment.stop // hop)]


class Recognition(NamedTuple):
    hypotheses: NBest  # at least one, with frames counted from the start of the recording
    warnings: list[str]
    speech_warnings: Sequence[SpeechWarning] = ()  # those of `warnings` that have times


@dataclass(frozen=True)
class Pipeline:
    decode: Decode  # it gets every segment of every recording in one call
    pieces: Sequence[str]  # by token id
    sample_rate: int
    hop: int = 1  # samples from one encoder frame to the next, if the tokens have times
    segment: Segmenter | None = None  # None decodes each recording whole
    retry: Decode | None = None  # decodes again the speech that `decode` skipped

    def run(self, sounds: Sequence[Sound]) -> list[Recognition]:
        recordings = [self._segment_audio(audio) for audio in preprocess_batch(sounds)]
        results = iter(self._decode_segments(recordings))
        return [
            self._join_segments(sound, recording, list(islice(results, len(recording.segments))))
            for sound, recording in zip(sounds, recordings, strict=True)
        ]

    def run_incrementally(self, sound: Sound, segment_count: int) -> Iterator[Recognition]:
        """The result so far, after each `segment_count` segments. The last is that of `run`."""
        audio, segments = self.split(sound)
        results: list[SegmentResult] = []
        for start in range(0, len(segments) or 1, segment_count):
            stop = start + segment_count
            results += self._decode_segments([SegmentedAudio(audio, segments[start:stop])])
            yield self._join_segments(sound, SegmentedAudio(audio, segments[:stop]), results)

    def split(self, sound: Sound) -> SegmentedAudio:
        """Preprocess and segment a recording."""
        return self._segment_audio(preprocess_batch([sound])[0])

    def _segment_audio(self, audio: PreprocessedAudio) -> SegmentedAudio:
        if not (length := len(audio.samples)):
            return SegmentedAudio(audio, [])
        if self.retry is not None:
            return SegmentedAudio(audio, split_at_pauses(audio.samples, self.hop, self.sample_rate))
        segments = self.segment(audio.samples) if self.segment else [slice(0, length)]
        return SegmentedAudio(audio, segments)

    def _decode_segments(self, recordings: list[SegmentedAudio]) -> list[SegmentResult]:
        waveforms = [waveform for recording in recordings for waveform in recording.waveforms]
        results = self.decode(waveforms)
        if (retry := self.retry) is None:
            return [(nbest or [Hypothesis([], is_finished=False)], []) for nbest in results]

        def search(crops: list[np.ndarray]) -> list[list[Token]]:
            return [nbest[0].tokens for nbest in retry(crops)]

        first_pass, rate = [nbest[0].tokens for nbest in results], self.sample_rate
        peak_to_peaks = [x for recording in recordings for x in recording.get_peak_to_peaks(rate)]
        checked = retry_skipped_speech(
            first_pass, waveforms, search, self.pieces, self.hop, rate, peak_to_peaks
        )
        return [([Hypothesis(tokens)], warnings) for tokens, warnings in checked]

    def _join_segments(
        self, sound: Sound, recording: SegmentedAudio, results: list[SegmentResult]
    ) -> Recognition:
        warnings, speech_warnings, timed_results = list(sound.warnings), [], []
        for segment, (nbest, segment_warnings) in zip(recording.segments, results, strict=True):
            audio, first = recording.audio, segment.start // self.hop
            for message, *bounds in segment_warnings:
                times = [segment.start / self.sample_rate + bound for bound in bounds]
                start, end = (times + audio.get_time_offsets(times)).tolist()
                speech_warnings.append(SpeechWarning(message, start, end))
            timed_results.append(
                [h._replace(tokens=self._shift_tokens(h.tokens, audio, first)) for h in nbest]
            )
            if not nbest[0].is_finished:
                [token] = self._shift_tokens(nbest[0].tokens[:1] or [Token(0, 0, 0)], audio, first)
                seconds = token.start * self.hop / self.sample_rate
                warnings.append(f"{UNFINISHED} from {seconds:.1f} s on")
        # Rank n takes every segment's n-th hypothesis, or its last.
        hypotheses = [
            self._concatenate([nbest[min(rank, len(nbest) - 1)] for nbest in timed_results])
            for rank in range(max(map(len, timed_results), default=1))
        ]
        seconds = len(recording.audio.samples) / self.sample_rate
        speech_warnings = filter_warnings(speech_warnings, seconds)
        return Recognition(hypotheses, warnings + format_warnings(speech_warnings), speech_warnings)

    def _shift_tokens(
        self, tokens: list[Token], audio: PreprocessedAudio, first_frame: int
    ) -> list[Token]:
        """From frames of a segment to frames of the recording as it was before preprocessing."""
        if not (first_frame or audio.cuts):
            return tokens
        frame_seconds = self.hop / self.sample_rate
        starts = [(first_frame + token.start) * frame_seconds for token in tokens]
        shifts = first_frame + audio.get_time_offsets(starts) // frame_seconds
        return [
            Token(token.id, token.start + shift, token.end + shift, token.confidence)
            for token, shift in zip(tokens, shifts.astype(int).tolist(), strict=True)
        ]

    def _concatenate(self, parts: list[Hypothesis]) -> Hypothesis:
        """Where spaces are tokens, one is put between two segments that have none."""
        if len(parts) == 1:
            return parts[0]
        space = self.pieces.index("<space>") if "<space>" in self.pieces else None
        tokens: list[Token] = []
        for part in filter(None, (part.tokens for part in parts)):
            if tokens and space is not None and space not in (tokens[-1].id, part[0].id):
                tokens.append(Token(space, 0, 0))
            tokens += part
        return Hypothesis(
            tokens,
            sum(part.score for part in parts),
            all(part.is_finished for part in parts),
            tuple(source for part in parts for source in part.sources),
        )
