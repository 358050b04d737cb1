"""Run a model's frontend and normalisation in time and memory that grow only linearly."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from prob_sparse_conformer.common import progress
from prob_sparse_conformer.common.slicing import compute_tiles
from prob_sparse_conformer.features.batched import BatchedFeatures, can_batch

MIN_INPUT_SECONDS = 0.1  # less contains no word, and the frontends raise on less than one window
SLICE_SECONDS = 10
HALO_SECONDS = 0.25  # exceeds the context of any frontend's window or frame stack
# For a neural frontend, where every frame depends on the whole input.
NETWORK_SECONDS = 28, 1  # a slice and its halo; Whisper's frontend takes 30 at most

# The toolkits' signature: (padded batch, lengths) -> (padded batch, lengths).
Stage = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Features:
    frontend: Stage
    normalize: Stage | None
    sample_rate: int
    hop: int  # samples from one frame to the next
    size: int  # of a frame, as the encoder gets it
    peak: float | None = None  # ESPnet's speech_volume_normalize, to which a recording is scaled
    preencoder: Stage | None = None
    slice_seconds: tuple[float, float] = (SLICE_SECONDS, HALO_SECONDS)
    batched: dict[torch.device, BatchedFeatures] = field(
        default_factory=dict, init=False, compare=False, repr=False
    )

    def __call__(self, samples: Tensor) -> Tensor:
        """Samples [N] -> normalised features [T, size], on the CPU."""
        if not len(samples := torch.from_numpy(self._prepare_samples(samples.numpy()))):
            return samples.new_zeros(0, self.size)
        return self.postprocess_frames(
            run_frontend_in_slices(
                self.frontend, samples, self.sample_rate, self.hop, self.slice_seconds
            )
        )

    def compute_batch(
        self, waveforms: Sequence[np.ndarray], device: torch.device
    ) -> tuple[Tensor, Tensor]:
        """Padded features [B, T, size], on `device` if it can compute them, and their lengths."""
        is_batched = self.preencoder is None and can_batch(self.frontend, self.normalize)
        if device.type == "cpu" or not is_batched:
            rows = [self(torch.from_numpy(samples)) for samples in waveforms]
            return pad_sequence(rows, batch_first=True), torch.tensor(list(map(len, rows)))
        if device not in self.batched:
            # Another thread's stream may already be reading the first one's matrices.
            self.batched.setdefault(device, BatchedFeatures(self.frontend, self.normalize, device))
        return self.batched[device](list(map(self._prepare_samples, waveforms)))

    def _prepare_samples(self, samples: np.ndarray) -> np.ndarray:
        if len(samples) < MIN_INPUT_SECONDS * self.sample_rate:
            return samples[:0]
        if self.peak is None or not samples.any():
            return samples
        return samples * (1 / np.abs(samples).max() * np.float32(self.peak))

    def postprocess_frames(self, frames: Tensor) -> Tensor:
        """The frontend's output [T, ...] -> the encoder's input [T, size]."""
        features, lengths = frames[None], torch.tensor([len(frames)])
        if self.normalize is not None:
            features, lengths = normalize_features(self.normalize, features, lengths)
        if self.preencoder is not None:
            features, lengths = self.preencoder(features, lengths)
        return features[0]


@torch.no_grad()
def measure_hop(frontend: Any, sample_rate: int) -> int:
    """Samples from one frame to the next, which the toolkits' frontends do not all expose."""
    short, long = (
        frontend(torch.zeros(1, n), torch.tensor([n]))[0].size(1)
        for n in (sample_rate, 5 * sample_rate)
    )
    hop, declared = 4 * sample_rate / (long - short), getattr(frontend, "hop_length", 1)
    return round(hop / declared) * declared or round(hop)  # some subsample after the declared hop


def run_frontend_in_slices(
    frontend: Stage,
    samples: Tensor,
    sample_rate: int,
    hop: int,
    seconds: tuple[float, float] = (SLICE_SECONDS, HALO_SECONDS),
) -> Tensor:
    """Samples [N] -> the features [T, size] that the frontend would give for all of them."""
    size, halo = (math.ceil(duration * sample_rate / hop) for duration in seconds)
    parts = []  # joined at the end, since only the frontend knows how many frames the last has
    for read, kept in progress.track_steps(
        "features", compute_tiles(len(samples) // hop + 1, size, halo)
    ):
        part = samples[read.start * hop : read.stop * hop]
        frames, _ = frontend(part[None], torch.tensor([len(part)], device=part.device))
        parts.append(frames[0, kept])
    return torch.cat(parts)


def normalize_features(
    normalize: Stage, features: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """The toolkits mask features [B, T, F] through a T x T matrix. A fourth axis avoids that."""
    normalized, lengths = normalize(features[:, :, None], lengths)
    return normalized[:, :, 0], lengths
