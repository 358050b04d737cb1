"""Voice activity detection (VAD) from level and pitch, on frames of 20 ms.

A frame is speech if it rises above the background, as a syllable does, and has a pitch that
changes. Steady noise fails the first test, clicks and breaths the second, and notes the third.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

FRAME_SECONDS = 0.02
SYLLABLE_DB = 10  # the prominence of a syllable
MIN_PITCH_HZ, MAX_PITCH_HZ, MAX_HARMONIC_HZ = 60, 400, 1500
MIN_VOICED_CORRELATION = 0.35  # a higher threshold misses low and rough voices
STEADY_FRAMES, MIN_STEADY_SIMILARITY = 3, 0.9  # a note's harmonics stay this similar for this long
MAX_STEADY_FRACTION = 0.75  # of the voiced frames in 2 s of speech
CHUNK_FRAMES = 1000  # bounds the memory of the FFTs
MAX_RADIUS_FRAMES = 75  # of any window

Reduce = Callable[..., Any]
EXTREMES: dict[Reduce, np.ufunc] = {
    np.min: np.minimum,
    np.max: np.maximum,
    np.all: np.logical_and,
    np.any: np.logical_or,
}


def compute_peak_to_peak(samples: np.ndarray, rate: int) -> np.ndarray:
    """[frames] of float64. Unlike a peak amplitude, it ignores a DC offset."""
    starts = np.arange(0, len(samples), round(FRAME_SECONDS * rate) or 1)
    return np.maximum.reduceat(samples, starts).astype(float) - np.minimum.reduceat(samples, starts)


def reduce_windows(reduce: Reduce, values: np.ndarray, seconds: float) -> np.ndarray:
    """For each frame, `reduce` of the `values` [frames] within `seconds` on either side of it."""
    radius = round(seconds / FRAME_SECONDS)
    padded = np.concatenate([values[:1].repeat(radius), values, values[-1:].repeat(radius)])
    width = 2 * radius + 1
    if reduce is np.sum:
        totals = np.concatenate([[0], padded]).cumsum()
        return totals[width:] - totals[:-width]
    if (combine := EXTREMES.get(reduce)) is None:
        return reduce(sliding_window_view(padded, width), axis=1)
    covered = 1
    while shift := min(covered, width - covered):  # each pass doubles the window
        padded, covered = combine(padded[:-shift], padded[shift:]), covered + shift
    return padded


def find_runs(mask: np.ndarray) -> np.ndarray:
    """[runs, 2]: the start and stop index of each run of True."""
    padded = np.zeros(len(mask) + 2, bool)
    padded[1:-1] = mask
    return (padded[1:] != padded[:-1]).nonzero()[0].reshape(-1, 2)


class FrameBatch:
    """The frames of one or more recordings end to end, so that a NumPy call serves them all.

    No recording may be empty. Each gets the results that it would get alone.
    """

    def __init__(self, peak_to_peaks: Sequence[np.ndarray]) -> None:
        self.peak_to_peak = np.concatenate(peak_to_peaks)
        self.sizes = np.array([len(values) for values in peak_to_peaks])
        stops = self.sizes.cumsum()
        self.starts = stops - self.sizes
        self.slices = [slice(*bounds) for bounds in pairwise([0, *stops.tolist()])]
        if len(self.sizes) > 1:  # repeat each one's end frames, so that no window reaches the next
            counts = np.ones(stops[-1], int)
            counts[self.starts[1:]] += MAX_RADIUS_FRAMES
            counts[self.starts[1:] - 1] += MAX_RADIUS_FRAMES
            frames = np.arange(stops[-1])
            self.padded_indices = frames.repeat(counts)
            padding = self.expand_values(2 * MAX_RADIUS_FRAMES * np.arange(len(self.sizes)))
            self.valid_indices = frames + padding

    def find_maxima(self, values: np.ndarray) -> np.ndarray:
        """[frames] -> [recordings]"""
        return np.maximum.reduceat(values, self.starts)

    def expand_values(self, values: np.ndarray) -> np.ndarray:
        """[recordings] -> [frames]"""
        return values.repeat(self.sizes)

    def reduce_windows(self, reduce: Reduce, values: np.ndarray, seconds: float) -> np.ndarray:
        if len(self.sizes) == 1:
            return reduce_windows(reduce, values, seconds)
        padded = values.take(self.padded_indices)
        return reduce_windows(reduce, padded, seconds).take(self.valid_indices)

    def compute_levels(self) -> tuple[np.ndarray, np.ndarray]:
        """Each frame's level in dB, and its prominence: its dB above the background."""
        floors = self.find_maxima(self.peak_to_peak) * 1e-6
        floors[floors == 0] = 1
        levels = 20 * np.log10(np.maximum(self.peak_to_peak, self.expand_values(floors)))
        background = self.reduce_windows(np.max, self.reduce_windows(np.min, levels, 0.4), 0.4)
        return levels, levels - background

    def find_sounds(
        self, levels: np.ndarray, prominence: np.ndarray, unit_seconds: float
    ) -> list[list[tuple[int, int]]]:
        """Each recording's sounds between pauses, with 0.2 s margins, in `unit_seconds`."""
        is_loud = levels > self.reduce_windows(np.max, levels, 1.5) - SYLLABLE_DB  # as music is
        mask = self.reduce_windows(np.any, is_loud | (prominence > SYLLABLE_DB), 0.2)
        runs = find_runs(np.insert(mask, self.starts, False))  # so that none joins two recordings
        starts = self.starts + np.arange(len(self.starts)) + 1
        owners = starts.searchsorted(runs[:, 0], "right") - 1
        bounds = (
            ((runs - starts[owners, None]) / (unit_seconds / FRAME_SECONDS)).round().astype(int)
        )
        sounds: list[list[tuple[int, int]]] = [[] for _ in self.slices]
        for owner, (start, stop) in zip(owners.tolist(), bounds.tolist(), strict=True):
            sounds[owner].append((start, stop))
        return sounds


def detect_pitch(samples: np.ndarray, candidate_mask: np.ndarray, rate: int) -> np.ndarray:
    """The frames of `candidate_mask` [frames] that have a pitch."""
    is_voiced = np.zeros(len(candidate_mask), bool)
    for frames in _split_frames(candidate_mask):
        correlations = _compute_autocorrelations(samples, frames, rate)
        is_voiced[frames] = correlations.max(1) > MIN_VOICED_CORRELATION
    return is_voiced


def remove_tones(samples: np.ndarray, is_voiced: np.ndarray, rate: int) -> np.ndarray:
    """The frames of `is_voiced` [frames] that belong to no note or tone."""
    is_steady = np.zeros_like(is_voiced)
    for frames in _split_frames(is_voiced):
        triples = frames + np.array([[0], [-STEADY_FRAMES], [STEADY_FRAMES]])
        unique, indices = np.unique(triples.ravel(), return_inverse=True)
        correlations = _compute_autocorrelations(samples, unique, rate)[indices.reshape(3, -1)]
        norms = np.linalg.norm(correlations, axis=2)
        products = (correlations[0] * correlations[1:]).sum(2)
        is_steady[frames] = (products > MIN_STEADY_SIMILARITY * (norms[0] * norms[1:])).any(0)
    if not is_steady.any():
        return is_voiced
    steady_count, voiced_count = (reduce_windows(np.sum, x, 1) for x in (is_steady, is_voiced))
    return is_voiced & (steady_count <= MAX_STEADY_FRACTION * voiced_count)


def detect_voice(samples: np.ndarray, candidate_mask: np.ndarray, rate: int) -> np.ndarray:
    return remove_tones(samples, detect_pitch(samples, candidate_mask, rate), rate)


def _split_frames(mask: np.ndarray) -> list[np.ndarray]:
    [frames] = mask.nonzero()
    return [frames[start : start + CHUNK_FRAMES] for start in range(0, len(frames), CHUNK_FRAMES)]


@cache
def _get_pitch_analysis(rate: int) -> tuple[np.ndarray, np.ndarray, slice]:
    """A window's offsets from its frame's first sample, its weights, and the bins to keep."""
    hop = round(FRAME_SECONDS * rate)
    offsets, hertz = np.arange(-hop // 2, 2 * hop), np.fft.rfftfreq(4 * hop, 1 / rate)
    # Rumble correlates at any lag, and hiss masks the harmonics.
    bins = np.flatnonzero((hertz > MIN_PITCH_HZ) & (hertz < MAX_HARMONIC_HZ))
    return offsets, np.hanning(len(offsets)), slice(bins[0], bins[-1] + 1)


def _compute_autocorrelations(samples: np.ndarray, frames: np.ndarray, rate: int) -> np.ndarray:
    """[frames, lags], for the pitch periods of a voice, relative to the value at lag 0."""
    hop = round(FRAME_SECONDS * rate)
    offsets, weights, bins = _get_pitch_analysis(rate)
    spectra = np.fft.rfft(
        samples.take(hop * frames[:, None] + offsets, mode="clip") * weights, 4 * hop
    )
    magnitudes = np.zeros_like(spectra)
    magnitudes[:, bins] = np.abs(spectra[:, bins])
    correlations = np.fft.irfft(magnitudes)
    lags = slice(rate // MAX_PITCH_HZ, rate // MIN_PITCH_HZ)
    return correlations[:, lags] / correlations[:, :1].clip(min=1e-30)
