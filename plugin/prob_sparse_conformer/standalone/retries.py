"""Recover the speech that a token-and-duration transducer (TDT) skips, and report what is left.

Such a model can emit blanks for a sentence or a one-word answer that it recognises in isolation.
It can also emit nothing, or hallucinate, for a clip that starts or ends within a word. The encoder
causes both, so a retry has to change the samples: it crops them, and pads them like an utterance.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from math import fsum
from typing import NamedTuple

import numpy as np

from prob_sparse_conformer.standalone import vad
from prob_sparse_conformer.standalone.greedy import Token
from prob_sparse_conformer.standalone.text import SpeechWarning

MIN_SEGMENT_SECONDS, MAX_SEGMENT_SECONDS = 8, 30
PAUSE_SECONDS = 0.5
LONG_GAP_SECONDS = 1.5  # such a gap is retried whatever the VAD says, since noise can mask speech
WORD_SECONDS = 0.6  # a slowly spoken word; its audio may extend this far beyond its tokens
MIN_VOICE_SECONDS, CLEAR_VOICE_SECONDS = 0.04, 0.2
# Each is the seconds added at either end, and the level of the added noise relative to the audio.
PADDINGS = ((0.32, 0.03), (0.24, 0.0), (0.8, 0.1))
FADE_SECONDS = 0.08

# A confidence is a mean over tokens. In noise or music the model hallucinates a filler word.
MIN_CONFIDENCE, LOW_CONFIDENCE, HIGH_CONFIDENCE, MAX_FILLER_CONFIDENCE = 0.6, 0.7, 0.8, 0.9
MAX_FILLER_TOKENS = 6
TOKENS_PER_VOICE_SECOND = 10

MISSED_SPEECH = "speech was detected, but no words were recognised"
UNKNOWN_LANGUAGE = "the speech may be unclear, or in a language that the model lacks"

Search = Callable[[list[np.ndarray]], list[list[Token]]]  # waveforms -> the tokens of each


def split_at_pauses(samples: np.ndarray, hop: int, rate: int) -> list[slice]:
    """Segments of `samples` that start at multiples of `hop`. Each ends in its quietest pause."""
    min_frames = round(MIN_SEGMENT_SECONDS * rate / hop)
    max_frames, frame_count = round(MAX_SEGMENT_SECONDS * rate / hop), len(samples) // hop
    if frame_count <= max_frames:
        return [slice(0, len(samples))] if len(samples) else []
    power, cuts = _compute_power(samples, hop, rate), [0]
    while frame_count - cuts[-1] > max_frames:
        first, stop = cuts[-1] + min_frames, min(cuts[-1] + max_frames, frame_count - min_frames)
        cuts.append(first + int(power[first:stop].argmin()))
    return [slice(*bounds) for bounds in pairwise([*(cut * hop for cut in cuts), len(samples)])]


def retry_skipped_speech(
    first_pass: Sequence[list[Token]],
    waveforms: Sequence[np.ndarray],
    search: Search,
    pieces: Sequence[str],
    hop: int,
    rate: int,
    peak_to_peaks: Sequence[np.ndarray] = (),
) -> list[tuple[list[Token], list[SpeechWarning]]]:
    """The corrected tokens and the warnings of each waveform. All share each call of `search`.

    `peak_to_peaks` are those of `waveforms`, if the caller has them.
    """
    if not waveforms:
        return []
    batch = vad.FrameBatch(peak_to_peaks or [vad.compute_peak_to_peak(x, rate) for x in waveforms])
    levels, prominence = batch.compute_levels()
    sounds = batch.find_sounds(levels, prominence, hop / rate)
    segments = [
        _Segment(tokens, samples, pieces, hop, rate, levels[s], prominence[s], runs)
        for tokens, samples, s, runs in zip(
            first_pass, waveforms, batch.slices, sounds, strict=True
        )
    ]
    for segment in filter(_Segment.is_hallucination, segments):
        segment.tokens = []

    def retry(spans: list[_Span], padding_count: int = 1) -> None:
        for span, tokens in _decode_spans(spans, search, PADDINGS[:padding_count]).items():
            span.segment.merge_tokens(span, tokens)

    unsure = [s for s in segments if s.tokens and _get_confidence(s.tokens) < HIGH_CONFIDENCE]
    retry([_Span(s, 0, s.frame_count, s.frame_count) for s in unsure], len(PADDINGS))
    gaps = [_Span(s, *gap) for s in segments for gap in s.find_gaps(s.tokens)]
    retry([gap for gap in gaps if gap.stop - gap.start >= LONG_GAP_SECONDS * rate / hop])
    retry([span for s in segments for span in s.find_speech(s.tokens)], len(PADDINGS))
    for depth in (1, 2):
        retry([part for s in segments for x in s.find_speech(s.tokens) for part in x.split(depth)])
    return [(segment.tokens, list(segment.check_tokens())) for segment in segments]


def filter_warnings(warnings: list[SpeechWarning], seconds: float) -> list[SpeechWarning]:
    """Drop the language warnings if they cover under half of `seconds`, and under 1 min."""
    others = [warning for warning in warnings if warning.message != UNKNOWN_LANGUAGE]
    unclear_seconds = sum(w.end - w.start for w in warnings if w.message == UNKNOWN_LANGUAGE)
    return warnings if unclear_seconds >= min(seconds / 2, 2 * MAX_SEGMENT_SECONDS) else others


class _Span(NamedTuple):
    """The encoder frames of a segment from `start` up to `stop`."""

    segment: "_Segment"
    start: int
    stop: int
    sound_frames: float = np.inf  # of the continuous sound that it is part of, if the VAD found one
    voice_seconds: float = 0
    is_clear: bool = False  # whether the voice is long or loud enough to be a word

    def split(self, depth: int) -> list["_Span"]:
        """Halve it `depth` times, each at its quietest frame. Short spans give no parts."""
        segment, quarter = self.segment, (self.stop - self.start) // 4
        if not depth or 4 * quarter * segment.hop < LONG_GAP_SECONDS * segment.rate:
            return [] if depth else [self]
        power = _compute_power(segment.samples, segment.hop, segment.rate)
        cut = self.start + quarter + int(power[self.start + quarter : self.stop - quarter].argmin())
        halves = self._replace(stop=cut), self._replace(start=cut)
        return [part for half in halves for part in half.split(depth - 1)]

    def shift_token(self, token: Token, offset: int) -> Token:
        start, end = (min(max(x + offset, self.start), self.stop - 1) for x in token[1:3])
        return token._replace(start=start, end=end)

    def is_credible(self, tokens: list[Token]) -> bool:
        """Few or unsure tokens need the VAD's support: a sound about as long as their words."""
        segment, confidence = self.segment, _get_confidence(tokens)
        max_seconds = 1 + WORD_SECONDS * sum(map(segment.starts_word, tokens))
        fits_sound = self.sound_frames * segment.hop <= max_seconds * segment.rate
        is_short = len(tokens) <= MAX_FILLER_TOKENS
        if confidence >= HIGH_CONFIDENCE:
            return fits_sound or not is_short
        # An unsure sentence between recognised ones is usually background speech, misrecognised.
        is_supported = fits_sound and self.is_clear and (is_short or not segment.tokens)
        return is_supported and confidence >= MIN_CONFIDENCE


@dataclass(eq=False)
class _Segment:
    tokens: list[Token]
    samples: np.ndarray
    pieces: Sequence[str]
    hop: int
    rate: int
    levels: np.ndarray  # [frames of the VAD]
    prominence: np.ndarray
    sounds: list[tuple[int, int]]  # the start and stop of each, in encoder frames
    # Every pass asks again about the same tokens: the last that were searched, and what they gave.
    searched: list[Token] | None = None
    gaps: Sequence[tuple[int, int]] = ()
    speech: list[tuple[int, int, int, float, bool]] | None = None

    @property
    def frame_count(self) -> int:
        return -(-len(self.samples) // self.hop)

    def starts_word(self, token: Token) -> bool:
        return self.pieces[token.id].startswith("▁")

    def is_hallucination(self) -> bool:
        """Whether the tokens are an unsure filler in audio that has not even a faint voice."""
        if not 0 < len(self.tokens) <= MAX_FILLER_TOKENS:
            return False
        if _get_confidence(self.tokens) >= MAX_FILLER_CONFIDENCE:
            return False
        candidate_mask = self.prominence > vad.SYLLABLE_DB / 2
        return not vad.detect_voice(self.samples, candidate_mask, self.rate).any()

    def find_gaps(self, tokens: list[Token]) -> Sequence[tuple[int, int]]:
        """The start and stop of each gap around the words that is long enough to hide a sound."""
        if tokens is self.searched:
            return self.gaps
        word_frames = WORD_SECONDS * self.rate / self.hop
        min_frames = max(1, min([word_frames, *(stop - start for start, stop in self.sounds)]))
        gaps, end, pieces = [], 0, self.pieces
        for token in tokens:
            piece = pieces[token.id]
            if piece.isalnum():  # a full stop may be emitted anywhere in a gap
                end = token.end
            elif piece.startswith("▁"):
                if token.start - end >= min_frames:
                    gaps.append((end, token.start))
                end = token.end
        if self.frame_count - end >= min_frames:
            gaps.append((end, self.frame_count))
        self.searched, self.gaps, self.speech = tokens, gaps, None
        return gaps

    def find_speech(self, tokens: list[Token]) -> list[_Span]:
        """Each continuous sound that has a voice, as far as it lies in a gap."""
        if not (gaps := self.find_gaps(tokens)):
            return []
        if self.speech is None:
            self.speech = list(self._detect_speech(gaps))
        return [_Span(self, *fields) for fields in self.speech]

    def _detect_speech(
        self, gaps: Sequence[tuple[int, int]]
    ) -> Iterator[tuple[int, int, int, float, bool]]:
        scale = self.hop / self.rate / vad.FRAME_SECONDS  # VAD frames for each encoder frame
        levels, margin = self.levels, WORD_SECONDS * self.rate / self.hop
        for (gap_start, gap_stop), (start, stop) in product(gaps, self.sounds):
            first = gap_start + margin if start < gap_start else start
            last = gap_stop - margin if stop > gap_stop else stop
            if first >= last:
                continue
            frames = np.arange(len(levels)) / scale
            mask = (self.prominence > vad.SYLLABLE_DB) & (first <= frames) & (frames < last)
            voice_levels = levels[vad.detect_voice(self.samples, mask, self.rate)]
            if (seconds := len(voice_levels) * vad.FRAME_SECONDS) >= MIN_VOICE_SECONDS:
                is_loud = voice_levels.max() > levels.max() - vad.SYLLABLE_DB
                is_clear = bool(is_loud or seconds >= CLEAR_VOICE_SECONDS)
                start, stop = max(start, gap_start), min(stop, gap_stop)
                yield start, stop, stop - start, seconds, is_clear

    def merge_tokens(self, span: _Span, tokens: list[Token]) -> None:
        """Fill a gap with `tokens`, or replace all tokens if these are surer and miss no more."""
        if not tokens:
            return
        if span.stop - span.start < self.frame_count or not self.tokens:
            is_later = [t.start >= span.stop and self.starts_word(t) for t in self.tokens]
            index = [*is_later, True].index(True)
            self.tokens = self.tokens[:index] + tokens + self.tokens[index:]
        elif _get_confidence(tokens) > _get_confidence(self.tokens):
            old = sum(missed.voice_seconds for missed in self.find_speech(self.tokens))
            new = sum(missed.voice_seconds for missed in self.find_speech(tokens))
            self.tokens = tokens if new < old + CLEAR_VOICE_SECONDS else self.tokens

    def check_tokens(self) -> Iterator[SpeechWarning]:
        seconds, missed = self.hop / self.rate, self.find_speech(self.tokens)
        for span in missed:
            if span.is_clear or not self.tokens:
                yield SpeechWarning(MISSED_SPEECH, span.start * seconds, span.stop * seconds)
        # For a language that it lacks, the model emits unsure tokens or none. Count those as 0.
        count = len(self.tokens) + TOKENS_PER_VOICE_SECOND * sum(s.voice_seconds for s in missed)
        total = sum([token.confidence for token in self.tokens])
        if count > MAX_FILLER_TOKENS and total / count < LOW_CONFIDENCE:
            yield SpeechWarning(UNKNOWN_LANGUAGE, 0, len(self.samples) / self.rate)


def _decode_spans(
    spans: list[_Span], search: Search, paddings: Sequence[tuple[float, float]]
) -> dict[_Span, list[Token]]:
    """The most confident credible tokens of each span. Only short spans get later `paddings`."""
    best: dict[_Span, list[Token]] = {span: [] for span in spans}
    for seconds, noise_level in paddings:
        if not spans:
            break
        hop, rate = spans[0].segment.hop, spans[0].segment.rate
        pad = round(seconds * rate / hop)
        crops = [span.segment.samples[span.start * hop : span.stop * hop] for span in spans]
        results = search([_pad_samples(crop, pad * hop, noise_level, rate) for crop in crops])
        for span, tokens in zip(spans, results, strict=True):
            if span.is_credible(tokens) and _get_confidence(tokens) > _get_confidence(best[span]):
                best[span] = [span.shift_token(token, span.start - pad) for token in tokens]
        spans = [span for span in spans if _get_confidence(best[span]) < HIGH_CONFIDENCE]
        spans = [s for s in spans if (s.stop - s.start) * hop <= MIN_SEGMENT_SECONDS * rate]
    return best


def _pad_samples(samples: np.ndarray, count: int, noise_level: float, rate: int) -> np.ndarray:
    """Fade in and out, add `count` samples at each end, and add seeded noise throughout."""
    ramp = (np.arange(len(samples)) / (FADE_SECONDS * rate)).clip(max=1) ** 2
    padded = np.pad(samples * np.minimum(ramp, ramp[::-1]), count)
    noise = np.random.default_rng(0).normal(0, noise_level * samples.std(), len(padded))
    return (padded + noise).astype(np.float32)


def _get_confidence(tokens: Sequence[Token]) -> float:
    return fsum([token.confidence for token in tokens]) / len(tokens) if tokens else 0.0


def _compute_power(samples: np.ndarray, hop: int, rate: int) -> np.ndarray:
    """[frames], each summed over `PAUSE_SECONDS` around that frame."""
    frames = samples[: len(samples) // hop * hop].reshape(-1, hop)
    window = np.ones(round(PAUSE_SECONDS * rate / hop))
    return np.convolve(np.einsum("ij,ij->i", frames, frames), window, "same")
