"""Let a model that ESPnet has loaded for inference compute the features of long audio.

Its frontend and normalisers mask padding through a matrix of frames x frames: 130 GB for an hour.
"""

from functools import partial
from typing import Any

import torch
from espnet2.asr.frontend.default import DefaultFrontend
from espnet2.layers.global_mvn import GlobalMVN
from espnet2.layers.utterance_mvn import UtteranceMVN
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from prob_sparse_conformer.features.pipeline import normalize_features, run_frontend_in_slices


def make_features_linear(model: nn.Module) -> None:
    """Only these instances change. A stock model in the same process is unaffected."""
    for module in model.modules():
        if type(module) is DefaultFrontend and module.apply_stft:
            module.forward = partial(_compute_features, module)
        elif type(module) in (GlobalMVN, UtteranceMVN):
            module.forward = partial(_normalize, module)


def _compute_features(frontend: Any, samples: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Each utterance is computed alone and in slices, so it does not depend on its batch."""
    stock = partial(DefaultFrontend.forward, frontend)
    if frontend.training or samples.dim() != 2:  # several channels are enhanced as a whole
        return stock(samples, lengths)
    rate, hop = frontend.logmel.mel_options["sr"], frontend.hop_length
    min_samples = frontend.stft.n_fft // 2 + 1 if frontend.stft.center else frontend.stft.n_fft
    features = [
        run_frontend_in_slices(stock, row[:length], rate, hop)
        if length >= min_samples
        else row.new_zeros(1, frontend.n_mels)  # the encoder then reports it as too short
        for row, length in zip(samples, lengths.tolist(), strict=True)
    ]
    frame_counts = torch.tensor([len(row) for row in features], device=lengths.device)
    return pad_sequence(features, batch_first=True), frame_counts


def _normalize(normalizer: nn.Module, x: Tensor, ilens: Any = None) -> tuple[Tensor, Tensor]:
    return normalize_features(partial(type(normalizer).forward, normalizer), x, ilens)
