"""A decoded recording, and the downmix of its channels to mono."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from prob_sparse_conformer.standalone.vad import compute_peak_to_peak

SILENT_CHANNEL_ENERGY = 0.01  # as a fraction of the loudest channel's
INVERTED_CORRELATION = -0.9


@dataclass(frozen=True, eq=False)
class Sound:
    """Mono audio. Gaps in a file's timestamps are listed, not filled, so they take no memory."""

    samples: np.ndarray  # [samples] of float32, with full scale at 1
    sample_rate: int
    gaps: list[tuple[int, float]] = field(default_factory=list)  # (next sample's index, seconds)
    warnings: list[str] = field(default_factory=list)  # why speech may be missing
    channel: int | None = None  # its index, if a file's channels are read separately

    @property
    def seconds(self) -> float:
        """The duration that a player shows, which includes the gaps."""
        return len(self.samples) / self.sample_rate + sum(seconds for _, seconds in self.gaps)

    @cached_property
    def peak_to_peak(self) -> np.ndarray:
        """[frames] of the VAD. One pass over the samples serves every check of their level."""
        return compute_peak_to_peak(self.samples, self.sample_rate)

    @classmethod
    def concatenate(cls, sounds: Sequence["Sound"]) -> "Sound":
        """Join sounds of one sample rate, with their gaps and warnings."""
        arrays, gaps, offset = [], [], 0
        for sound in sounds:
            arrays += [sound.samples] if len(sound.samples) else []
            gaps += [(offset + index, seconds) for index, seconds in sound.gaps]
            offset += len(sound.samples)
        samples = np.concatenate(arrays) if len(arrays) > 1 else [*arrays, sounds[0].samples][0]
        warnings = [warning for sound in sounds for warning in sound.warnings]
        return cls(samples, sounds[0].sample_rate, gaps, warnings)

    def iter_runs(self) -> Iterator[tuple[int, np.ndarray]]:
        """Each run of samples between two gaps, with its sample offset on a player's timeline."""
        first, skipped = 0, 0.0
        for stop, seconds in [*self.gaps, (len(self.samples), 0.0)]:
            yield first + round(skipped * self.sample_rate), self.samples[first:stop]
            first, skipped = stop, skipped + seconds

    def fill_gaps(self) -> np.ndarray:
        """The samples with zeros in the gaps, so that they follow a player's timeline."""
        if not self.gaps:
            return self.samples
        runs = list(self.iter_runs())
        samples = np.zeros(runs[-1][0] + len(runs[-1][1]), np.float32)
        for start, run in runs:
            samples[start : start + len(run)] = run
        return samples

    def crop(self, start: float, end: float) -> "Sound":
        """A copy of the audio from second `start` to second `end`, gaps included."""
        first, stop = (round(min(time, self.seconds) * self.sample_rate) for time in (start, end))
        parts, gaps, count, reached = [self.samples[:0]], [], 0, first
        for offset, run in self.iter_runs():
            if (resumed := min(offset, stop)) > reached:
                gaps.append((count, (resumed - reached) / self.sample_rate))
            parts.append(run[max(0, first - offset) : max(0, stop - offset)])
            count, reached = count + len(parts[-1]), max(first, offset + len(run))
        return replace(self, samples=np.concatenate(parts), gaps=gaps)


def mix_down(blocks: Iterable[np.ndarray], channel: int | None = None) -> np.ndarray:
    """Join blocks of [samples, channels] of float32 into one channel of [samples].

    It is the mean of the channels that carry sound, so that speech on one side keeps its level.
    A channel of opposite polarity is inverted first, since it would cancel the other.
    With `channel`, it is that channel alone.
    """
    # One buffer that grows in place needs half the memory of a list that is joined at the end.
    sums, energies = bytearray(), []
    for block in blocks:
        if channel is not None and channel >= block.shape[1]:
            raise ValueError(f"it has no channel {channel}; its last is {block.shape[1] - 1}")
        if channel is not None or block.shape[1] == 1:
            sums += block[:, channel or 0].tobytes()
            continue
        energy = np.einsum("sc,sc->c", block, block)
        lead = np.argmax(energy > SILENT_CHANNEL_ENERGY * energy.max())
        agreement = np.einsum("sc,s->c", block, block[:, lead])
        is_inverted = agreement < INVERTED_CORRELATION * np.sqrt(energy) * np.sqrt(energy[lead])
        signs = np.where(is_inverted, -1, 1).astype(np.float32)
        sums += np.einsum("sc,c->s", block, signs).tobytes()
        energies.append(energy)
    samples = np.frombuffer(sums, np.float32)
    if energies:
        energy = np.sum(energies, axis=0)
        samples /= np.count_nonzero(energy > SILENT_CHANNEL_ENERGY * energy.max()) or 1
    return samples


def mix_surround(block: np.ndarray, center: int) -> np.ndarray:
    """Mix about a second of [samples, channels] whose layout has a centre channel into [samples].

    The centre has the dialogue, so it is taken alone if it has sound. Music fills several other
    channels at once; sound in only one other is a second speaker, and is mixed in.
    """
    energy = np.einsum("sc,sc->c", block, block)
    has_sound = energy > SILENT_CHANNEL_ENERGY * energy.max()
    return block[:, center] if has_sound[center] and has_sound.sum() != 2 else mix_down([block])
