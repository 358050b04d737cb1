"""Compare exported graphs with the PyTorch modules that they were traced from."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor

from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.export.sessions import ExportedTransducer, Session, save_graph
from prob_sparse_conformer.features.pipeline import Features
from prob_sparse_conformer.models.model import Model
from prob_sparse_conformer.models.probes import (
    compute_probe_features,
    compute_probe_logits,
    compute_relative_error,
)

# Of the norm of the difference, over the norm of PyTorch's output. docs/onnx.md explains int8's.
TOLERANCES = {"fp32": 1e-3, "int8": 0.1}
SEEDS = (0, 1)  # rounding can flip a near tie between two queries, but hardly for both seeds


@torch.inference_mode()
def check_encoder(model: Model, path: Path, frames: int | None) -> float:
    """Return the graph's error on inputs with noise in their padding, or raise if too large."""
    session, encoder = Session(path), model.encoder
    # In encoder frames: the minimum, a short utterance, and a sparse one longer than the context.
    probes = 1, 45, max(encoder.options.dense_below, encoder.options.legacy_frames or 256) + 37
    batches = [[(n - 1) * encoder.subsampling + encoder.min_frames for n in probes]]
    if frames is not None:
        batches = [[frames], [max(frames * 2 // 3, encoder.min_frames)]]

    def measure_error(lengths: Sequence[int], seed: int) -> float:
        shape = (len(lengths), frames or max(lengths), encoder.input_size)
        inputs = make_noise(shape, seed), torch.tensor(lengths)
        actual, expected = session(*inputs), compute_expected_outputs(model, *inputs)
        if not torch.equal(actual["encoded_lengths"], counts := expected.pop("encoded_lengths")):
            return 1.0
        valid_mask = torch.arange(expected["encoded"].size(1)) < counts[:, None]
        return max(
            compute_relative_error(actual[k][valid_mask], x[valid_mask])
            for k, x in expected.items()
        )

    for seed in SEEDS:
        if (error := max(measure_error(batch, seed) for batch in batches)) <= TOLERANCES["fp32"]:
            break
    return require_within(error, "fp32", "the fp32 encoder")


@torch.inference_mode()
def measure_speech_error(
    model: Model, graph: ir.Model, directory: Path, frames: int | None = None
) -> float:
    """A quantised graph's mean relative error per frame, on speech. It uses space in `directory`.

    On noise an accurate model can be 100% off, and a few frames would dominate an overall norm.
    A static graph's `frames` include padding, so that its masks take effect.
    """
    features = compute_probe_features(model, frames and frames // model.encoder.subsampling + 1)
    features = features[: frames and max(frames * 9 // 10, model.encoder.min_frames)]
    inputs = pad_features(features, frames or len(features))
    with TemporaryDirectory(dir=directory) as scratch:
        save_graph(graph, path := Path(scratch, "quantized.onnx"))
        actual, expected = Session(path)(*inputs), compute_expected_outputs(model, *inputs)
    [count] = expected.pop("encoded_lengths")
    return max(
        fmean(map(compute_relative_error, actual[k][0], x[0, :count])) for k, x in expected.items()
    )


@torch.inference_mode()
def check_features(features: Features, path: Path) -> float:
    """On noise of rising level, as long as one slice of the graph's loop and as several."""
    session, errors = Session(path), []
    for seconds in 0.5, 3.007:
        count = round(seconds * features.sample_rate)
        samples = make_noise([count], 0) * torch.logspace(-3, -1, count)
        actual, expected = session(samples)["features"], features(samples)
        has_same_shape = actual.shape == expected.shape
        errors.append(compute_relative_error(actual, expected) if has_same_shape else 1.0)
    return require_within(max(errors), "fp32", "the graph of the features")


@torch.inference_mode()
def check_transducer(model: Model, directory: Path) -> float:
    labels = torch.arange(3) % len(model.vocabulary.pieces)
    encoded = make_noise((len(labels), 5, model.encoder.output_size()), 0)
    assert model.transducer is not None
    actual = compute_probe_logits(ExportedTransducer(directory), labels, encoded)
    error = compute_relative_error(actual, compute_probe_logits(model.transducer, labels, encoded))
    return require_within(error, "fp32", "the transducer")


def compute_expected_outputs(model: Model, features: Tensor, lengths: Tensor) -> dict[str, Tensor]:
    """PyTorch's outputs in fp32, under the names of the graph's outputs."""
    options = model.encoder.options
    model.encoder.options = replace(options, precision="fp32")
    try:
        encoded, counts = model.encode(features, lengths)
    finally:
        model.encoder.options = options
    outputs = {"encoded": encoded, "encoded_lengths": counts}
    return outputs if model.ctc is None else outputs | {"ctc_logits": model.ctc(encoded)}


def pad_features(features: Tensor, frames: int) -> tuple[Tensor, Tensor]:
    """An encoder's inputs [1, frames, F] and [1], for one utterance's `features` [T, F]."""
    return F.pad(features, (0, 0, 0, frames - len(features)))[None], torch.tensor([len(features)])


def make_noise(shape: Sequence[int], seed: int) -> Tensor:
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


def require_within(error: float, precision: str, subject: str) -> float:
    if error > TOLERANCES[precision]:
        raise ModelError(
            f"nothing was written: {subject} differs from PyTorch's by {error:.2g}, "
            f"and the limit is {TOLERANCES[precision]:g}"
        )
    return error
