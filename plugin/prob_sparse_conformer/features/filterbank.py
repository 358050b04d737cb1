"""A frontend as two matrices, for the runtimes that compute its spectrum as a product."""

from typing import Any, NamedTuple

import numpy as np

KALDI_PREEMPHASIS, KALDI_LOWEST_HZ = 0.97, 20
KALDI_WINDOWS: dict[str, Any] = {
    "hamming": np.hamming,
    "hanning": np.hanning,
    "povey": lambda size: np.hanning(size) ** 0.85,
    "blackman": np.blackman,
    "rectangular": np.ones,
}


class Filterbank(NamedTuple):
    hop: int
    spectrum: np.ndarray  # complex [samples of a frame, bins]; the window is part of it
    filters: np.ndarray  # [bins, mels]
    added_power: float
    min_power: float


def make_log_mel_filterbank(frontend: Any) -> Filterbank:
    """That of a `LogMel`, without its pre-emphasis."""
    padding = frontend.n_fft - len(frontend.window)
    window = frontend.window.cpu().double().numpy()
    window = np.pad(window, (padding // 2, padding - padding // 2))
    spectrum = np.fft.rfft(np.diag(window), norm="ortho" if frontend.normalized else None)
    filters = frontend.logmel.melmat.cpu().numpy()
    return Filterbank(frontend.hop, spectrum, filters, frontend.added_power, frontend.min_power)


def make_kaldi_filterbank(frontend: Any) -> Filterbank:
    """That of FunASR's `WavFrontend`. The steps before the FFT are linear, so impulses give it."""
    width = int(frontend.fs * frontend.frame_length / 1000)
    hop = int(frontend.fs * frontend.frame_shift / 1000)
    size = 1 << (width - 1).bit_length()
    frames = (np.eye(width) - 1 / width) * (2**15 if frontend.upsacle_samples else 1)
    frames -= KALDI_PREEMPHASIS * np.pad(frames, ((0, 0), (1, 0)), "edge")[:, :-1]
    spectrum = np.fft.rfft(frames * KALDI_WINDOWS[frontend.window](width), size)

    # Triangles of equal width on the mel scale, whose constant factor does not matter here.
    mels = np.log1p(np.fft.rfftfreq(size, 1 / frontend.fs) / 700)[:, None]
    edges = np.linspace(np.log1p(KALDI_LOWEST_HZ / 700), mels.max(), frontend.n_mels + 2)
    filters = (1 - np.abs(mels - edges[1:-1]) / (edges[1] - edges[0])).clip(min=0)
    return Filterbank(hop, spectrum, filters, 0.0, float(np.finfo(np.float32).eps))
