"""Run every part of a model on a fixed recording, to compare it with another."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from prob_sparse_conformer.attention.options import PRESETS, SparseOptions
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.models import probes
from prob_sparse_conformer.models.model import Model
from prob_sparse_conformer.models.registry import requests_plugin

PROBE_FRAMES = 320  # of the encoder
PROBE_TOKENS = 8
# Both are differences as a fraction of the root mean square. docs/convert.md has the measurements.
TOLERANCE = 1e-3  # between a model and its converted directory, under the same options
MAX_DRIFT = 0.45  # between the encoder's outputs under the source's options and under new ones


@dataclass(frozen=True)
class ProbeResult:
    options: SparseOptions
    pieces: list[str]
    outputs: dict[str, Tensor]  # by the part of the model that computed them


@torch.inference_mode()
def probe_model(model: Model, options: SparseOptions | None = None) -> ProbeResult:
    """Run the model under `options`, or else its own, with sparse attention at any length.

    It runs in fp32, because int8's rounding would hide a small error in a converted directory.
    """
    original = model.encoder.options
    features = probes.compute_probe_features(model, PROBE_FRAMES)
    model.encoder.options = replace(options or original, dense_below=0, precision="fp32")
    encoded, lengths = model.encode(features[None], torch.tensor([len(features)]))
    model.encoder.options = original
    labels = torch.arange(PROBE_TOKENS) % len(model.vocabulary.pieces)
    outputs = {"frontend": features, "encoder": encoded}
    if model.ctc is not None:
        outputs["CTC head"] = model.ctc(encoded)
    if model.transducer is not None:
        frames = encoded[:, :PROBE_TOKENS]
        outputs["transducer"] = probes.compute_probe_logits(model.transducer, labels, frames)
    elif "decoder" in model.network:
        decoder = model.network["decoder"]
        outputs["decoder"], _ = decoder(encoded, lengths, labels[None], torch.tensor([len(labels)]))
    for part, output in outputs.items():
        if not output.isfinite().all():
            raise ModelError(f"the model's {part} gives NaN or infinity; its weights are damaged")
    return ProbeResult(options or original, list(model.vocabulary.pieces), outputs)


def require_low_drift(model: Model, result: ProbeResult) -> None:
    """Refuse options whose encoder output is far from that under the source's options."""
    source = model.directory
    source_options = source.options if requests_plugin(source.config) else PRESETS["exact"]
    if source_options == result.options:
        return
    baseline = probe_model(model, source_options).outputs["encoder"]
    drift = probes.compute_relative_error(result.outputs["encoder"], baseline)
    if drift > MAX_DRIFT:
        raise ModelError(
            f"nothing was written: these sparse options change the encoder's output by "
            f"{drift:.0%}, and more than {MAX_DRIFT:.0%} usually ruins the text. Choose others, "
            "or fine-tune with them first. To write the directory anyway, pass --allow-drift"
        )


def require_same_outputs(source: ProbeResult, result: ProbeResult) -> None:
    mismatches = [key for key in ("options", "pieces") if vars(source)[key] != vars(result)[key]]
    for part, expected in source.outputs.items():
        actual = result.outputs.get(part)
        if actual is None or actual.shape != expected.shape:
            mismatches.append(part)
        elif (error := probes.compute_relative_error(actual, expected)) > TOLERANCE:
            mismatches.append(f"{part} (by {error:.2%})")
    if listed := ", ".join(mismatches):
        raise ModelError(f"nothing was written: the result differs from the source in its {listed}")
