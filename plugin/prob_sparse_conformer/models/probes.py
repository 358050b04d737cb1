"""What the checks of a converted model and of an exported one share."""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from prob_sparse_conformer.audio import read_audio
from prob_sparse_conformer.decoding.transducer import Transducer
from prob_sparse_conformer.models.model import Model

# The sample of synthetic speech. On a tone or noise, harmless changes drift as far as ruinous ones.
PROBE = Path(__file__).with_name("probe.flac")


def compute_probe_features(model: Model, frames: int | None = None) -> Tensor:
    """The features [T, F] of the sample, repeated if it is to give `frames` encoder frames."""
    speech = read_audio(PROBE, model.features.sample_rate)
    if frames is not None:
        speech = np.resize(speech, frames * model.encoder.subsampling * model.features.hop)
    return model.features(torch.from_numpy(speech))


@torch.no_grad()
def attach_probe(model: Model) -> None:
    """Give the sample to an encoder that checks its int8 on it."""
    if model.encoder.checks_int8:
        features = compute_probe_features(model)
        prompted, _ = model.add_prompt(features[None], torch.tensor([len(features)]))
        model.encoder.probe_features = prompted[0]


def compute_probe_logits(transducer: Transducer, labels: Tensor, encoded: Tensor) -> Tensor:
    """Scores of `encoded` [B, frames, width] after two steps from `labels` [B], so with a state."""
    _, state = transducer.predict(labels, None)
    predicted, _ = transducer.predict(labels.flip(0), state)
    return transducer.join(transducer.project(encoded), predicted[:, None])


def compute_relative_error(actual: Tensor, expected: Tensor) -> float:
    """Infinite, not NaN, where either holds a NaN, so that it is the largest of any errors."""
    return float(
        ((actual - expected).norm() / expected.norm().clamp(min=1e-30)).nan_to_num(torch.inf)
    )
