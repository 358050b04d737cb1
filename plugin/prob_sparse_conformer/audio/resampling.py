"""Convert decoded frames and arrays to a model's sample rate."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain

import av
import numpy as np

from prob_sparse_conformer.standalone.sound import Sound, mix_down, mix_surround


def resample_frames(
    frames: Iterable[av.AudioFrame], sample_rate: int, keep_channels: bool = False
) -> Iterator[np.ndarray]:
    """Frames of one format, rate and layout -> a second at a time of [samples, channels]."""
    resampler = av.AudioResampler(format="flt", rate=sample_rate, frame_size=sample_rate)
    for frame in chain.from_iterable(map(resampler.resample, chain(frames, [None]))):
        block = frame.to_ndarray().reshape(frame.samples, -1)
        names = [] if keep_channels else [channel.name for channel in frame.layout.channels]
        yield mix_surround(block, names.index("FC"))[:, None] if "FC" in names[1:] else block


def resample_sound(sound: Sound, sample_rate: int) -> Sound:
    def make_frames() -> Iterator[av.AudioFrame]:
        for start in range(0, len(sound.samples), 2**16):  # FFmpeg limits a frame to 2 GiB
            block = sound.samples[None, start : start + 2**16]
            frame = av.AudioFrame.from_ndarray(block, "flt", "mono")
            frame.sample_rate = sound.sample_rate
            yield frame

    if sound.sample_rate == sample_rate:
        return sound
    samples = mix_down(resample_frames(make_frames(), sample_rate))
    gaps = [(min(i * sample_rate // sound.sample_rate, len(samples)), gap) for i, gap in sound.gaps]
    return replace(sound, samples=samples, sample_rate=sample_rate, gaps=gaps)
