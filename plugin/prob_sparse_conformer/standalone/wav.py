"""Read a WAV file at a model's sample rate, with numpy alone."""

import wave
from fractions import Fraction
from math import ceil

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from prob_sparse_conformer.standalone.sound import mix_down

MIN_SAMPLE_RATE, MAX_SAMPLE_RATE = 1_000, 768_000  # a header outside these is damaged
# The low-pass filter: a sinc under a Kaiser window.
ZERO_CROSSINGS = 16  # on each side
KAISER_BETA = 9.0
DOWNSAMPLING_CUTOFF = 0.97  # of the new Nyquist frequency


def read_wav(path: str, sample_rate: int) -> np.ndarray:
    """Mono float32 [N] at `sample_rate`, from integer samples of any width, rate and channels."""
    try:
        with wave.open(path) as file:
            width, channels = file.getsampwidth(), file.getnchannels()
            if not MIN_SAMPLE_RATE <= (file_rate := file.getframerate()) <= MAX_SAMPLE_RATE:
                raise ValueError(f"invalid sample rate in the header: {file_rate} Hz")
            blocks = iter(lambda: file.readframes(file_rate), b"")
            samples = mix_down(decode_pcm(block, width, channels) for block in blocks)
    except (wave.Error, EOFError, RuntimeError) as error:  # the last is for a bad chunk size
        raise ValueError(
            "not a WAV file of integer samples; convert it with: ffmpeg -i FILE converted.wav"
        ) from error
    return resample_audio(samples, file_rate, sample_rate)


def decode_pcm(data: bytes, width: int, channels: int) -> np.ndarray:
    """Little-endian samples of `width` bytes -> float32 [N, channels]."""
    end = len(data) - len(data) % (width * channels)  # a file may be truncated within a sample
    octets = np.frombuffer(data[:end], np.uint8).reshape(-1, channels, width)
    if width == 1:  # 8-bit samples alone are unsigned
        octets = octets ^ np.uint8(128)
    integers = np.pad(octets, ((0, 0), (0, 0), (4 - width, 0))).view("<i4")[..., 0]
    return (integers / 2**31).astype(np.float32)


def resample_audio(samples: np.ndarray, input_rate: int, output_rate: int) -> np.ndarray:
    """Polyphase resampling of float32 `samples` [N]."""
    if input_rate == output_rate or not len(samples):
        return samples
    up, down = Fraction(output_rate, input_rate).as_integer_ratio()
    cutoff = min(1.0, DOWNSAMPLING_CUTOFF * up / down)
    radius = ceil(ZERO_CROSSINGS / cutoff)
    # Every `up`-th output sample lies equally far behind an input sample, so they share a filter.
    starts, remainders = np.divmod(np.arange(up) * down, up)
    distances = np.arange(-radius, radius + 1) - remainders[:, None] / up  # [up, taps]
    taper = np.i0(KAISER_BETA * np.sqrt((1 - (distances / radius) ** 2).clip(min=0)))
    filters = np.sinc(cutoff * distances) * taper
    filters = (filters / filters.sum(1, keepdims=True)).astype(np.float32)

    windows = sliding_window_view(np.pad(samples, radius), 2 * radius + 1)  # a view, [N, taps]
    output = np.empty(ceil(Fraction(len(samples) * up, down)), np.float32)
    for phase, start in enumerate(starts):
        output[phase::up] = np.einsum("nt,t->n", windows[start::down], filters[phase])
    return output
