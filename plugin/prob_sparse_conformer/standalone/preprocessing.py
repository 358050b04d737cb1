"""Remove what makes a model misrecognise a recording: spikes, muted intervals and uneven levels.

A recording that has none of them keeps its samples bit for bit. All three are detected from each
frame's peak-to-peak amplitude, so that an hour of audio takes little time.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from prob_sparse_conformer.standalone.sound import Sound
from prob_sparse_conformer.standalone.vad import (
    FRAME_SECONDS,
    SYLLABLE_DB,
    FrameBatch,
    compute_peak_to_peak,
    detect_pitch,
    find_runs,
    reduce_windows,
    remove_tones,
)

SPIKE_RATIO = 8  # a sample beyond full scale is a spike if it is this far above any sustained sound

DITHER_PEAK_TO_PEAK = 2**-10  # covers 16-bit dither, and A-law's smallest step after resampling
MIN_MUTE_SECONDS = 1  # a shorter mute does little harm, and ordinary corpora have them
PAUSE_SECONDS = 0.5  # what remains of a mute or a gap, so that the words around it stay apart

QUIET_DB = 18  # speech that is this far below the loud speech of its recording is amplified
HEADROOM_DB = 5  # to about this far below it
MIN_VOICED_FRAMES = 11  # in a second of speech


@dataclass(frozen=True, eq=False)
class PreprocessedAudio:
    samples: np.ndarray  # [samples] of float32; empty if the recording has no signal at all
    cuts: list[tuple[float, float]]  # (a time in `samples`, the total seconds removed up to it)
    peak_to_peak: np.ndarray  # [frames] of `samples`

    def get_time_offsets(self, seconds: list[float]) -> np.ndarray:
        """What to add to each time in `samples` to get the time in the recording."""
        times, totals = np.array([(-np.inf, 0), *self.cuts]).T
        return totals[times.searchsorted(seconds, side="right") - 1]


def preprocess_audio(sound: Sound) -> PreprocessedAudio:
    """The samples to give to a model. `sound` is never modified."""
    return preprocess_batch([sound])[0]


def preprocess_batch(sounds: Sequence[Sound]) -> list[PreprocessedAudio]:
    """`preprocess_audio` of each sound. Only those that may need a change are examined singly."""
    results = [PreprocessedAudio(sound.samples[:0], [], np.zeros(0)) for sound in sounds]
    indices = [i for i, sound in enumerate(sounds) if not _has_no_signal(sound.peak_to_peak)]
    if not indices:
        return results
    audible = [sounds[index] for index in indices]
    batch = FrameBatch([sound.peak_to_peak for sound in audible])
    # The largest amplitude that lasts 0.1 s, which no spike or click does.
    sustained = batch.find_maxima(batch.reduce_windows(np.min, batch.peak_to_peak, 0.05))
    has_spike = batch.find_maxima(batch.peak_to_peak) > np.maximum(1, SPIKE_RATIO * sustained)
    is_muted = batch.peak_to_peak <= batch.expand_values(_get_mute_threshold(sustained))
    may_have_mute = batch.find_maxima(batch.reduce_windows(np.all, is_muted, MIN_MUTE_SECONDS / 3))
    repaired = [
        _repair_audio(sound, amplitude)
        if is_suspect or sound.gaps
        else PreprocessedAudio(sound.samples, [], sound.peak_to_peak)
        for sound, amplitude, is_suspect in zip(
            audible, sustained.tolist(), has_spike | may_have_mute, strict=True
        )
    ]
    if any(audio.samples is not s.samples for audio, s in zip(repaired, audible, strict=True)):
        batch = FrameBatch([audio.peak_to_peak for audio in repaired])
    amplified = _amplify_quiet_speech(repaired, batch, audible)
    for index, audio in zip(indices, amplified, strict=True):
        results[index] = audio
    return results


def _repair_audio(sound: Sound, sustained: float) -> PreprocessedAudio:
    """Remove spikes, and shorten mutes and gaps."""
    samples, peak_to_peak, rate = sound.samples, sound.peak_to_peak, sound.sample_rate
    hop = round(FRAME_SECONDS * rate)
    if peak_to_peak.max() > (limit := max(1, SPIKE_RATIO * sustained)):
        indices = np.flatnonzero((peak_to_peak > limit).repeat(hop)[: len(samples)])
        samples = samples.copy()
        samples[indices[np.abs(samples[indices]) > max(1, sustained)]] = 0
        peak_to_peak = compute_peak_to_peak(samples, rate)

    edges = hop * find_runs(peak_to_peak <= _get_mute_threshold(sustained))
    mutes = edges[edges[:, 1] - edges[:, 0] >= MIN_MUTE_SECONDS * rate].clip(max=len(samples))
    silences = [(start, stop, 0.0) for start, stop in mutes.tolist()]
    silences += [(index, index, seconds) for index, seconds in sound.gaps]
    cuts: list[tuple[float, float]] = []
    if silences:
        samples, cuts = _shorten_silences(samples, sorted(silences), rate)
        peak_to_peak = compute_peak_to_peak(samples, rate)
    return PreprocessedAudio(samples, cuts, peak_to_peak)


def _get_mute_threshold(sustained: np.ndarray | float) -> np.ndarray:
    """It follows a recording that is very faint, or whose full scale is not 1."""
    return np.minimum(np.maximum(DITHER_PEAK_TO_PEAK, sustained * 2**-16), sustained * 2**-6)


def _has_no_signal(peak_to_peak: np.ndarray) -> bool:
    """Whether a recording is all zeros, a constant or dither. Faint speech is far less steady."""
    peak = peak_to_peak.max(initial=0)
    return not peak or (
        peak <= DITHER_PEAK_TO_PEAK and peak <= 3 * _get_quantile(peak_to_peak, 0.1)
    )


def _get_quantile(values: np.ndarray, fraction: float) -> float:
    """As `np.quantile`, whose overhead exceeds all other work on an utterance. 0 if it is empty."""
    index, weight = divmod(fraction * (len(values) - 1), 1)
    neighbours = np.sort(values)[int(index) : int(index) + 2].tolist() or [0.0]
    return neighbours[0] + weight * (neighbours[-1] - neighbours[0])


def _shorten_silences(
    samples: np.ndarray, silences: list[tuple[int, int, float]], rate: int
) -> tuple[np.ndarray, list[tuple[float, float]]]:
    """Replace each silence with a short pause, and list the cuts.

    A silence is its start index, its stop index, and the seconds of a gap in the timestamps.
    Models were not trained on digital silence. They hallucinate in it, and it lowers the mean that
    most of them subtract from their features, so that they also misrecognise the speech around it.
    """
    merged = [silences[0]]
    for start, stop, gap_seconds in silences[1:]:
        if start <= merged[-1][1]:
            start, previous_stop, previous_seconds = merged.pop()
            stop, gap_seconds = max(stop, previous_stop), gap_seconds + previous_seconds
        merged.append((start, stop, gap_seconds))

    parts, cuts, offset, length, removed_seconds = [], [], 0, 0, 0.0
    for start, stop, gap_seconds in merged:
        seconds = (stop - start) / rate + gap_seconds
        pause = round(min(seconds, PAUSE_SECONDS) * rate)
        parts += [samples[offset:start], np.zeros(pause, np.float32)]
        length, offset = length + start - offset + pause, stop
        removed_seconds += seconds - pause / rate
        cuts.append(((length - pause / 2) / rate, removed_seconds))
    return np.concatenate([*parts, samples[offset:]]), cuts


def _amplify_quiet_speech(
    recordings: list[PreprocessedAudio], batch: FrameBatch, sounds: Sequence[Sound]
) -> list[PreprocessedAudio]:
    """Amplify speech that is far below the rest of its recording.

    A model that normalises its features over the recording treats such speech as silence.
    """
    levels, prominence = batch.compute_levels()
    syllable_mask = prominence > SYLLABLE_DB
    loud_levels = [_get_quantile(levels[s][syllable_mask[s]], 0.95) for s in batch.slices]
    loud_level = batch.expand_values(np.array(loud_levels))
    # The envelope bridges the dips between syllables, but falls as soon as loud speech has ended.
    envelope = batch.reduce_windows(np.min, batch.reduce_windows(np.max, levels, 0.5), 0.5)
    candidate_mask = syllable_mask & (envelope < loud_level - QUIET_DB / 2)
    is_low = envelope < loud_level - QUIET_DB
    is_suspect = batch.find_maxima(candidate_mask & is_low)
    if is_suspect.any():  # pitch is costly, so skip those that get no gain even if all have one
        is_faint_voice = _keep_dense_frames(candidate_mask, batch.reduce_windows)
        is_faint_voice &= levels < loud_level - QUIET_DB
        is_low &= batch.reduce_windows(np.any, is_faint_voice, 0.7)
        is_suspect &= batch.find_maxima(batch.reduce_windows(np.all, is_low, 0.1))

    results = list(recordings)
    for index in np.flatnonzero(is_suspect).tolist():
        samples, frames, sound = recordings[index].samples, batch.slices[index], sounds[index]
        rate = sound.sample_rate
        is_voiced = detect_pitch(samples, candidate_mask[frames], rate)
        if not _keep_dense_frames(is_voiced).any():
            continue
        voice_mask = _keep_dense_frames(remove_tones(samples, is_voiced, rate))
        gains = _compute_gains(voice_mask, levels[frames], envelope[frames], loud_levels[index])
        if gains.any():
            samples = samples.copy() if samples is sound.samples else samples
            _apply_gains(samples, gains, round(FRAME_SECONDS * rate))
            peak_to_peak = compute_peak_to_peak(samples, rate)
            results[index] = PreprocessedAudio(samples, recordings[index].cuts, peak_to_peak)
    return results


def _keep_dense_frames(mask: np.ndarray, reduce: Callable[..., Any] = reduce_windows) -> np.ndarray:
    return mask & (reduce(np.sum, mask, 0.5) >= MIN_VOICED_FRAMES)


def _compute_gains(
    voice_mask: np.ndarray, levels: np.ndarray, envelope: np.ndarray, loud_level: float
) -> np.ndarray:
    """The gain in dB [frames] of one recording."""
    # Join the syllables, with 0.3 s to spare at either end.
    is_speech = reduce_windows(np.all, reduce_windows(np.any, voice_mask, 0.7), 0.4)
    speech_level = reduce_windows(np.max, np.where(voice_mask, levels, -np.inf), 1)
    shortfall = np.where(is_speech, loud_level - np.maximum(envelope, speech_level), 0)
    # A quiet speaker's louder words are amplified too, or they would end up below the others.
    is_quiet = reduce_windows(np.any, reduce_windows(np.all, shortfall > QUIET_DB, 0.1), 3)
    gains = np.where(is_quiet, shortfall - HEADROOM_DB, 0).clip(min=0)
    return reduce_windows(np.mean, reduce_windows(np.min, gains, 0.1), 0.1)


def _apply_gains(samples: np.ndarray, gains: np.ndarray, hop: int) -> None:
    """Apply `gains` [frames] in place, each as a ramp from the gain of the previous frame."""
    factors = 10 ** (np.pad(gains, (1, 0), mode="edge") / 20)
    ramp = np.linspace(0, 1, hop, dtype=np.float32)
    for frame in np.flatnonzero((factors[:-1] != 1) | (factors[1:] != 1)).tolist():
        part, (before, after) = samples[frame * hop : (frame + 1) * hop], factors[frame : frame + 2]
        part *= (before + (after - before) * ramp)[: len(part)]
