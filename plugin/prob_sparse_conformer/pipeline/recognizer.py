"""The pipeline on PyTorch: recordings in, transcripts out."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from warnings import warn

import numpy as np
import torch
from torch import Tensor

from prob_sparse_conformer.audio import Sound, Source, read_sound
from prob_sparse_conformer.common import progress
from prob_sparse_conformer.decoding.base import (
    Decoder,
    EncodedBatch,
    SentenceDecoder,
    require_finite,
)
from prob_sparse_conformer.decoding.boosting import PhraseBooster, create_booster
from prob_sparse_conformer.decoding.options import DEFAULT_OPTIONS, DecodingOptions
from prob_sparse_conformer.engine.scheduler import get_batch_seconds, run_in_batches
from prob_sparse_conformer.errors import InputError
from prob_sparse_conformer.features.pipeline import Features, Stage
from prob_sparse_conformer.kernels.cpu.threads import team
from prob_sparse_conformer.standalone.greedy import NBest
from prob_sparse_conformer.standalone.pipeline import (
    UNFINISHED,
    Pipeline,
    Recognition,
    SegmentedAudio,
)
from prob_sparse_conformer.standalone.segmentation import (
    GreedyPass,
    run_loudness_pass,
    segment_by_tokens,
)
from prob_sparse_conformer.standalone.vocabulary import Transcript, Vocabulary

# The segments that are decoded together, from one progress report to the next.
CPU_PROGRESS_SEGMENTS, GPU_PROGRESS_SEGMENTS = 8, 256
INCREMENT_SEGMENTS = 4
# A GPU's search takes as many steps for one utterance as for many, so it takes this many batches.
GPU_SEARCH_BATCHES = 8


@dataclass(frozen=True)
class Recognizer:
    features: Features
    encoder: Stage  # [B, T, F] and lengths -> [B, L, D] and lengths
    decoder: Decoder
    vocabulary: Vocabulary
    frame_seconds: float  # from one encoder frame to the next
    fills_gaps: bool = False  # whether `standalone.retries` guards against skipped sentences
    options: DecodingOptions = DEFAULT_OPTIONS  # for a call that gives none
    device: torch.device = torch.device("cpu")  # of the encoder  # noqa: RUF009
    keeps_team: bool = False  # whether our CPU kernels do all of a batch's heavy work

    @property
    def sample_rate(self) -> int:
        return self.features.sample_rate

    @property
    def hop(self) -> int:
        """Samples from one encoder frame to the next."""
        return round(self.frame_seconds * self.sample_rate)

    @property
    def batch_samples(self) -> int:
        """The size of the encoder's batch, padding included."""
        return get_batch_seconds(self.device) * self.sample_rate

    def with_hotwords(
        self,
        phrases: Sequence[str] | None,
        weight: float | None = None,
        warn: Callable[[str], object] = warn,
    ) -> "Recognizer":
        """A recognizer that boosts `phrases` and writes them as listed. This one is unchanged."""
        if (booster := create_booster(self.vocabulary, phrases, weight, warn)) is None:
            return self
        return replace(self, options=replace(self.options, score_hook=booster))

    def transcribe(
        self, sources: "Sequence[Source] | Source", options: DecodingOptions | None = None
    ) -> list[Transcript]:
        """A transcript for each path, bytes, open file, or array at `sample_rate`, in order."""
        sounds = [read_sound(source, self.sample_rate) for source in as_list(sources)]
        return [self.build_transcript(result) for result in self.recognize(sounds, options)]

    @torch.inference_mode()
    def transcribe_features(self, frames: np.ndarray | Tensor) -> Transcript:
        """The transcript of one utterance's features [T, F], before any normalisation."""
        features = self.features.postprocess_frames(torch.as_tensor(frames, dtype=torch.float32))
        batch, totals = self._encode_features(features[None], torch.tensor([len(features)]))
        _check_totals([totals])
        [nbest] = self.decoder.decode(batch, self.options)
        warnings = [] if nbest[0].is_finished else [UNFINISHED]
        return self.build_transcript(Recognition(nbest, warnings))

    def recognize(
        self, sounds: Sequence[Sound], options: DecodingOptions | None = None
    ) -> list[Recognition]:
        """The n-best token sequences of each recording."""
        return self._create_pipeline(options or self.options, len(sounds)).run(sounds)

    def recognize_incrementally(
        self, sound: Sound, options: DecodingOptions | None = None
    ) -> Iterator[Recognition]:
        """The result so far, after every few segments. The last is that of `recognize`."""
        pipeline = self._create_pipeline(options or self.options, 1)
        return pipeline.run_incrementally(sound, INCREMENT_SEGMENTS)

    def segment(self, sound: Sound) -> SegmentedAudio:
        """What the decoder is given of a recording. Most greedy decoders take it whole."""
        return self._create_pipeline(self.options, 1).split(sound)

    def run_greedy_pass(self, samples: np.ndarray) -> GreedyPass:
        greedy = self.decoder.greedy if isinstance(self.decoder, SentenceDecoder) else self.decoder
        if greedy is None:
            return run_loudness_pass(samples, self.hop)
        [frames] = self.encode([samples])
        [[best]] = greedy.decode(EncodedBatch(frames[None], [len(frames)]), DEFAULT_OPTIONS)
        return GreedyPass(best.tokens, self.vocabulary.space, len(frames), self.hop)

    @torch.inference_mode()
    def decode(self, waveforms: Sequence[np.ndarray], options: DecodingOptions) -> list[NBest]:
        """The hypotheses of each mono float32 waveform, with no preprocessing or segmentation."""
        budget = self.batch_samples * (1 if self.device.type == "cpu" else GPU_SEARCH_BATCHES)
        search = partial(self._decode_batch, options)
        results: dict[int, NBest] = {}
        with team.keep(self.keeps_team):
            for indices, nbests in run_in_batches(search, waveforms, budget, self.device):
                results.update(zip(indices, nbests, strict=True))
        return [results[index] for index in range(len(waveforms))]

    @torch.inference_mode()
    def encode(self, waveforms: Sequence[np.ndarray]) -> list[Tensor]:
        """The encoder's output [frames, D] for each waveform."""
        rows: dict[int, Tensor] = {}
        for indices, (batch, totals) in self._encode_batches(waveforms):
            _check_totals([totals])
            rows.update(zip(indices, batch.get_rows(), strict=True))
        return [rows[index] for index in range(len(waveforms))]

    def _create_pipeline(self, options: DecodingOptions, recording_count: int) -> Pipeline:
        needs_segments = isinstance(self.decoder, SentenceDecoder)

        def decode_silently(waveforms: list[np.ndarray]) -> list[NBest]:
            with progress.report_to(None):
                return self.decode(waveforms, options)

        def decode(waveforms: list[np.ndarray]) -> list[NBest]:
            if not needs_segments and len(waveforms) <= recording_count:
                return self.decode(waveforms, options)  # each stage reports its own progress
            size = CPU_PROGRESS_SEGMENTS if self.device.type == "cpu" else GPU_PROGRESS_SEGMENTS
            results = []
            for start in progress.track_steps("searching", range(0, len(waveforms), size)):
                results += decode_silently(waveforms[start : start + size])
            return results

        segment = partial(segment_by_tokens, self.run_greedy_pass, self.sample_rate)
        return Pipeline(
            decode,
            self.vocabulary.pieces,
            self.sample_rate,
            self.hop,
            segment=segment if needs_segments else None,
            retry=decode_silently if self.fills_gaps else None,
        )

    def build_transcript(self, result: Recognition) -> Transcript:
        transcript = self.vocabulary.transcript(result.hypotheses[0].tokens, self.frame_seconds)
        if isinstance(hook := self.options.score_hook, PhraseBooster):
            transcript = hook.hotwords.respell_transcript(transcript)
        if not result.warnings:
            return transcript
        warnings = result.warnings + transcript.warnings
        speech_warnings = [*result.speech_warnings, *transcript.speech_warnings]
        return replace(transcript, warnings=warnings, speech_warnings=speech_warnings)

    def _decode_batch(self, options: DecodingOptions, waveforms: list[np.ndarray]) -> list[NBest]:
        """`waveforms` are in descending order of length, which the encoder's batches keep."""
        batches, totals = zip(*(x for _, x in self._encode_batches(waveforms)), strict=True)
        batch = EncodedBatch.concatenate(batches)
        if self.device.type == "cpu" or isinstance(self.decoder, SentenceDecoder):
            _check_totals(totals)
            return self.decoder.decode(batch, options)
        try:
            return self.decoder.decode(batch, options)
        finally:  # an earlier read would leave a GPU idle while the search is launched
            _check_totals(totals)

    def _encode_batches(
        self, waveforms: Sequence[np.ndarray]
    ) -> Iterator[tuple[list[int], tuple[EncodedBatch, Tensor]]]:
        def encode(waveforms: list[np.ndarray]) -> tuple[EncodedBatch, Tensor]:
            return self._encode_features(*self.features.compute_batch(waveforms, self.device))

        return run_in_batches(encode, waveforms, self.batch_samples, self.device)

    def _encode_features(self, features: Tensor, lengths: Tensor) -> tuple[EncodedBatch, Tensor]:
        """The output, and the sums [2] of the input and the output for `_check_totals`."""
        encoded, lengths = self.encoder(features, lengths)
        totals = [x.sum(dtype=torch.float32).to(encoded.device) for x in (features, encoded)]
        return EncodedBatch(encoded, lengths.tolist()), torch.stack(totals)


def _check_totals(totals: Sequence[Tensor]) -> None:
    for features_total, encoded_total in torch.stack(list(totals)).tolist():
        if not math.isfinite(features_total):
            raise InputError("the samples are so large that the features overflow")
        require_finite(encoded_total, "the encoder's output")


def as_list(sources: Any) -> Sequence[Source]:
    if isinstance(sources, list | tuple):
        return sources
    shape: Sequence[int] = getattr(sources, "shape", ())
    if len(shape) == 2 and 1 < shape[0] < shape[1]:
        raise InputError(
            f"an array of {list(shape)} could be channels or recordings; "
            "give [array] for one recording, or list(array) for several"
        )
    return [sources]
