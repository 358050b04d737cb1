"""What the tests of the pipeline on a GPU share with those on a simulated device."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence

from prob_sparse_conformer.audio import read_audio
from prob_sparse_conformer.decoding.base import EncodedBatch
from prob_sparse_conformer.decoding.transducer import RecurrentTransducer
from prob_sparse_conformer.features.log_mel import EspnetLogMel, ParakeetLogMel, make_mel_filters
from prob_sparse_conformer.features.normalization import GlobalMVN, ParakeetMVN, UtteranceMVN
from prob_sparse_conformer.features.pipeline import Features
from prob_sparse_conformer.models.probes import PROBE

RATE, ENCODED_WIDTH = 16_000, 5


def build_espnet_features(normalize, peak=None, **conf):
    frontend = EspnetLogMel(**conf)
    frontend.logmel.melmat = make_mel_filters(RATE, frontend.n_fft, 80)
    if isinstance(normalize, GlobalMVN):
        normalize.mean, normalize.std = torch.randn(80), 1 + torch.rand(80)
    return Features(frontend, normalize, RATE, frontend.hop, 80, peak)


FEATURES = {
    "parakeet": lambda: Features(ParakeetLogMel(), ParakeetMVN(), RATE, 160, 80),
    "espnet": lambda: build_espnet_features(UtteranceMVN()),
    "global": lambda: build_espnet_features(GlobalMVN(80), 0.5, win_length=400, hop_length=160),
    "variance": lambda: build_espnet_features(UtteranceMVN(False, True), n_fft=401),
    "uncentred": lambda: build_espnet_features(None, center=False, normalized=True),
}


def make_waveforms():
    """They end within speech, where wrong padding shows. Two are too short for any frame."""
    speech = read_audio(PROBE, RATE)[8000:]
    speech = speech + np.random.default_rng(0).normal(0, 1e-3, len(speech)).astype(np.float32)
    return [speech[:length] for length in (9600, 0, 16_001, 1600, 900, 12_799)]


@torch.no_grad()
def build_head(durations, rnn_class=nn.LSTM, activation=nn.ReLU, width=10, label_count=6):
    """A transducer with two layers, whose blank is 0."""
    layers = nn.ModuleList([rnn_class(width + 2, width), rnn_class(width, width)])
    joint = {
        "lin_enc": nn.Linear(ENCODED_WIDTH, width + 1),
        "lin_dec": nn.Linear(width, width + 1),
        "joint_activation": activation(),
        "lin_out": nn.Linear(width + 1, label_count + len(durations)),
    }
    joint["lin_dec"].weight *= 10  # so that a wrong state changes the tokens
    joint["lin_out"].weight *= 3
    embed = nn.Embedding(label_count, width + 2)
    return RecurrentTransducer(embed, layers, nn.ModuleDict(joint)).eval()


def make_encoded_batch(lengths):
    """The padding is NaN, so a search that reads it fails."""
    rows = [torch.randn(length, ENCODED_WIDTH) for length in lengths]
    return EncodedBatch(pad_sequence(rows, batch_first=True, padding_value=torch.nan), lengths)


@dataclass(frozen=True)
class CyclingHook:
    """Makes the n-th token of each utterance 1 + n % 3."""

    def rescore(self, log_probs, states):
        labels = torch.arange(log_probs.size(2), device=states.device)
        return log_probs + 1e4 * (labels == 1 + states[:, None, None] % 3)

    def advance(self, states, labels):
        return states + 1


def assert_same_tokens(actual, expected):
    assert [[t[:3] for t in row] for row in actual] == [[t[:3] for t in row] for row in expected]
    confidences = [[token.confidence for row in x for token in row] for x in (actual, expected)]
    assert confidences[0] == pytest.approx(confidences[1], abs=1e-4)
