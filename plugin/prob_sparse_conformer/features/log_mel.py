"""Log-mel features, with ESPnet's or Parakeet's settings, for unpadded utterances in inference.

They use torch alone, because importing ESPnet's frontend, librosa or transformers takes longer
than transcribing minutes of speech.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prob_sparse_conformer.common.checks import require_count

WINDOWS = (None, "bartlett", "blackman", "hamming", "hann", "kaiser")
# Slaney's mel scale is linear up to the knee, and logarithmic above it.
KNEE_HZ, KNEE_MEL = 1000.0, 15.0
LOG_STEP = math.log(6.4) / 27


def parse_rate(fs: int | str) -> int:
    """ESPnet's configs may spell a sample rate as "16k"."""
    return round(float(str(fs).lower().replace("k", "e3")))


class LogMel(nn.Module):
    """Implements FunASR's frontend interface, so that FunASR can run it too."""

    window: Tensor
    preemphasis = 0.0
    center, normalized, pad_mode = True, False, "reflect"  # as `torch.stft` takes them
    keeps_last_frame = True
    min_power, added_power = 0.0, 0.0  # the two usual ways to keep the logarithm finite

    def __init__(self, sample_rate: int, hop: int, window: Tensor, n_fft: int, size: int) -> None:
        super().__init__()
        require_count("hop_length", hop, minimum=1)
        require_count("n_fft", n_fft, minimum=len(window))
        self.fs, self.hop, self.n_fft, self.size = sample_rate, hop, n_fft, size
        self.register_buffer("window", window, persistent=False)
        self.logmel = nn.Module()  # a subclass adds `melmat`, the filters [n_fft / 2 + 1, size]

    def output_size(self) -> int:
        return self.size

    def forward(
        self, samples: Tensor, lengths: Tensor | Sequence[int], **_: Any
    ) -> tuple[Tensor, Tensor]:
        """Samples [B, N] -> features [B, T, size], and their lengths [B], which are all T."""
        if self.preemphasis:
            samples = samples - self.preemphasis * F.pad(samples, (1, -1))
        spectrum = torch.stft(
            samples,
            self.n_fft,
            self.hop,
            len(self.window),
            self.window,
            self.center,
            self.pad_mode,
            self.normalized,
            return_complex=True,
        ).mT
        power = spectrum.real.square() + spectrum.imag.square()
        mel = (power if self.keeps_last_frame else power[:, :-1]) @ self.logmel.get_buffer("melmat")
        features = (mel + self.added_power).clamp(min=self.min_power).log()
        return features, torch.full_like(torch.as_tensor(lengths), features.size(1))


class EspnetLogMel(LogMel):
    """The arguments and the buffer are those of ESPnet's `DefaultFrontend`.

    `fmin`, `fmax` and `htk` are not used: they shape only the filters, which a checkpoint stores.
    """

    min_power = 1e-10

    def __init__(
        self,
        fs: int | str = 16000,
        n_fft: int = 512,
        win_length: int | None = None,
        hop_length: int = 128,
        window: str | None = "hann",
        center: bool = True,
        normalized: bool = False,
        onesided: bool = True,
        n_mels: int = 80,
        fmin: int | None = None,
        fmax: int | None = None,
        htk: bool = False,
        frontend_conf: dict[str, Any] | None = None,
        apply_stft: bool = True,
    ) -> None:
        for name, is_unsupported in {
            "use_wpe": (frontend_conf or {}).get("use_wpe"),
            "use_beamformer": (frontend_conf or {}).get("use_beamformer"),
            "apply_stft: false": not apply_stft,
            "onesided: false": not onesided,
            f"window: {window}": window not in WINDOWS,
        }.items():
            if is_unsupported:
                raise ValueError(f"a frontend with {name} is not supported")
        make_window = getattr(torch, f"{window}_window") if window else torch.ones
        super().__init__(
            parse_rate(fs), hop_length, make_window(win_length or n_fft), n_fft, n_mels
        )
        self.center, self.normalized = center, normalized
        self.logmel.register_buffer("melmat", torch.zeros(n_fft // 2 + 1, n_mels))


class StoredLogMel(EspnetLogMel):
    """For FunASR, which keeps no frontend in a checkpoint. `mel_file` has the model's filters."""

    def __init__(self, mel_file: str, **conf: Any) -> None:
        super().__init__(**conf)
        self.logmel.load_state_dict({"melmat": torch.from_numpy(np.load(mel_file))})


class ParakeetLogMel(LogMel):
    """The arguments are those of the model's `preprocessor_config.json`."""

    pad_mode, keeps_last_frame, added_power = "constant", False, 2**-24

    def __init__(
        self,
        sampling_rate: int = 16000,
        feature_size: int = 80,
        n_fft: int = 512,
        win_length: int = 400,
        hop_length: int = 160,
        preemphasis: float = 0.97,
    ) -> None:
        window = torch.hann_window(win_length, periodic=False)
        super().__init__(sampling_rate, hop_length, window, n_fft, feature_size)
        self.preemphasis = preemphasis
        filters = make_mel_filters(sampling_rate, n_fft, feature_size)
        self.logmel.register_buffer("melmat", filters, persistent=False)


def make_mel_filters(sample_rate: int, n_fft: int, size: int) -> Tensor:
    """Slaney's triangles of equal area [n_fft / 2 + 1, size], up to half the sample rate."""
    max_mel = KNEE_MEL + math.log(sample_rate / 2 / KNEE_HZ) / LOG_STEP
    mels = torch.linspace(0, max_mel, size + 2, dtype=torch.float64)
    above_knee = KNEE_HZ * torch.exp(LOG_STEP * (mels - KNEE_MEL))
    edges = torch.where(mels < KNEE_MEL, mels * KNEE_HZ / KNEE_MEL, above_knee)
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    hz = torch.fft.rfftfreq(n_fft, 1 / sample_rate, dtype=torch.float64)[:, None]
    height = torch.minimum((hz - left) / (peak - left), (right - hz) / (right - peak)).clamp(min=0)
    return (height * 2 / (right - left)).float()
