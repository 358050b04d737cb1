"""Support for an NPU toolchain's 8-bit quantisation: its calibration samples, and a simulation."""

from collections.abc import Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes.common import ShapeInferencePass
from torch import Tensor

from prob_sparse_conformer.audio.recordings import Recording
from prob_sparse_conformer.errors import InputError
from prob_sparse_conformer.export.check import compute_expected_outputs, make_noise, pad_features
from prob_sparse_conformer.export.nodes import NodeBuilder, finalize_model
from prob_sparse_conformer.models.model import Model
from prob_sparse_conformer.pipeline.transcription import Failure, read_in_groups

MAX_SAMPLES = 100
CHANNEL_AXES = {"Conv": 0, "MatMul": -1}  # of the weight, which is the second input


def simulate_quantization(source: Path) -> ir.Model:
    """The static graph at `source`, with its float tensors rounded to 8 bits as RKNN's default is.

    A tensor gets 256 levels from its minimum to its maximum in that run, and a weight gets them per
    output channel. Biases, the gains of norms and scalars stay exact.
    """
    model = ShapeInferencePass()(ir.load(source)).model
    nodes: list[Any] = list(model.graph)
    for node in nodes:
        op = NodeBuilder(node)
        for index, x in enumerate(node.inputs):
            if not x or x.dtype != ir.DataType.FLOAT or (x.is_initializer() and len(x.shape) < 2):
                continue
            if x.is_initializer() and index == 1 and node.op_type in CHANNEL_AXES:
                weight = _round_channels(x.const_value.numpy(), CHANNEL_AXES[node.op_type])
                x.const_value = ir.tensor(weight, name=x.name)
            else:
                rounded = op.DequantizeLinear(*op.DynamicQuantizeLinear(x, num_outputs=3))
                node.replace_input_with(index, rounded)
    return finalize_model(model)


def _round_channels(weight: np.ndarray, axis: int) -> np.ndarray:
    axes = tuple(other for other in range(weight.ndim) if other != axis % weight.ndim)
    span = weight.max(axes, keepdims=True, initial=0) - weight.min(axes, keepdims=True, initial=0)
    scales = (span / 255).clip(min=1e-30)
    return (weight / scales).round() * scales


@torch.inference_mode()
def write_samples(model: Model, frames: int, recordings: Sequence[Recording], root: Path) -> int:
    """Write inputs and PyTorch's outputs as `INDEX/NAME.npy`, and return the number of samples.

    `dataset.txt` is RKNN's list of them: a line for each sample, with a path for each input.
    """
    min_frames, lines = model.encoder.min_frames, []
    clips = (clip for clip in _read_clips(model, frames, recordings) if len(clip) >= min_frames)
    for index, clip in enumerate(islice(clips, MAX_SAMPLES)):
        inputs = dict(zip(["features", "lengths"], pad_features(clip, frames), strict=True))
        (directory := root / f"{index:03}").mkdir(parents=True)
        for name, tensor in (inputs | compute_expected_outputs(model, **inputs)).items():
            np.save(directory / f"{name}.npy", tensor.numpy())
        lines.append(" ".join(f"{directory.name}/{name}.npy" for name in inputs) + "\n")
    if not lines:
        raise InputError("the recordings for calibration are all too short to give a sample")
    (root / "dataset.txt").write_text("".join(lines))
    return len(lines)


def _read_clips(model: Model, frames: int, recordings: Sequence[Recording]) -> Iterator[Tensor]:
    """Features of at most `frames` frames. Without `recordings`, two clips of noise."""
    if not recordings:
        for count in frames, max(frames * 2 // 3, model.encoder.min_frames):
            yield make_noise((count, model.encoder.input_size), count)
    for _, audio in chain.from_iterable(read_in_groups(recordings, model.features.sample_rate)):
        if isinstance(audio, Failure):
            raise InputError(audio.error)
        yield from model.features(torch.from_numpy(audio.samples)).split(frames)
