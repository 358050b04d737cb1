"""A model's frontend and normalisation as one graph, from samples [N] to features [T, F].

It is written operator by operator, because the toolkits' frontends fix the length when traced.
The spectrum is a convolution, which every runtime has, and a loop over slices bounds its memory.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from prob_sparse_conformer.export.nodes import IR_VERSION, OPSET, NodeBuilder, finalize_model
from prob_sparse_conformer.features.filterbank import (
    Filterbank,
    make_kaldi_filterbank,
    make_log_mel_filterbank,
)
from prob_sparse_conformer.features.log_mel import LogMel
from prob_sparse_conformer.features.normalization import GlobalMVN, ParakeetMVN
from prob_sparse_conformer.features.pipeline import Features

SLICE_FRAMES = 128
END = 2**31 - 1  # as the end of a `Slice`


def build_features_graph(features: Features) -> ir.Model:
    x, frontend = ir.val("samples", ir.DataType.FLOAT, ["samples"]), features.frontend
    op = NodeBuilder(ir.Graph([x], [], nodes=[], name="features", opset_imports={"": OPSET}))
    if features.peak is not None:
        peak = op.Max(op.ReduceMax(op.Abs(x)), 1e-30)
        x = op.Mul(x, op.Div(float(features.peak), peak))
    x = (_add_log_mel if isinstance(frontend, LogMel) else _add_kaldi_fbank)(op, x, frontend)
    if features.normalize is not None:
        x = _add_normalization(op, x, features.normalize)
    x.name = "features"
    op.add_output(x, ["frames", features.size])
    return finalize_model(ir.Model(op.graph, ir_version=IR_VERSION))


def _add_log_mel(op: NodeBuilder, x: ir.Value, frontend: Any) -> ir.Value:
    size, bank = frontend.n_fft, make_log_mel_filterbank(frontend)
    if frontend.preemphasis:
        previous = op.Pad(op.Slice(x, [0], [-1]), [1, 0])
        x = op.Sub(x, op.Mul(previous, float(frontend.preemphasis)))
    if frontend.center:
        x = op.Pad(x, [size // 2] * 2, mode=frontend.pad_mode)
    frames = op.Div(op.Sub(op.get_length(x), size), frontend.hop)
    return _apply_filterbank(op, bank, x, op.Add(frames, int(frontend.keeps_last_frame)))


def _add_kaldi_fbank(op: NodeBuilder, x: ir.Value, frontend: Any) -> ir.Value:
    """FunASR's `WavFrontend`, without dither."""
    bank = make_kaldi_filterbank(frontend)
    width, hop = len(bank.spectrum), bank.hop
    if frontend.snip_edges:
        frames = op.Div(op.Sub(op.get_length(x), width - hop), hop)
    else:
        frames = op.Div(op.Add(op.get_length(x), hop // 2), hop)
        start = op.Slice(x, [width - 1], [-END], [0], [-1])  # each end is mirrored
        end = op.Slice(x, [-1], [-width], [0], [-1])
        x = op.Slice(op.Concat(start, x, end, axis=0), [width - width // 2 + hop // 2], [END])
    x = _apply_filterbank(op, bank, x, frames)

    # Every `lfr_n`-th frame is stacked with its neighbours.
    centres = op.Unsqueeze(op.Range(0, frames, frontend.lfr_n), [1])
    rows = op.Add(centres, np.arange(frontend.lfr_m) - (frontend.lfr_m - 1) // 2)
    x = op.Gather(x, op.Min(op.Max(rows, 0), op.Sub(frames, 1)))
    x = op.Reshape(x, [-1, frontend.output_size()])
    if frontend.cmvn is None:
        return x
    shifts, scales = frontend.cmvn[:, : frontend.output_size()].numpy()
    return op.Mul(op.Add(x, shifts), scales)


def _apply_filterbank(op: NodeBuilder, bank: Filterbank, x: ir.Value, frames: ir.Value) -> ir.Value:
    """Samples [N] -> the logarithms of the first `frames` of mel energies, [frames, mels]."""
    width, hop, mels = len(bank.spectrum), bank.hop, bank.filters.shape[1]
    hops = SLICE_FRAMES + (width - 1) // hop  # that a slice reads

    block = ir.val("block", ir.DataType.FLOAT, [hops, hop])
    body = NodeBuilder(ir.Graph([block], [], nodes=[], name="slice"))
    kernels = np.hstack([bank.spectrum.real, bank.spectrum.imag]).T[:, None]
    y = body.Conv(body.Reshape(block, [1, 1, -1]), kernels, strides=[hop])
    y = body.Transpose(body.Reshape(y, [len(kernels), SLICE_FRAMES]), perm=[1, 0])
    y = body.MatMul(body.Mul(y, y), np.vstack([bank.filters] * 2))
    y = body.Log(body.Max(body.Add(y, bank.added_power), bank.min_power))
    body.add_output(y, [SLICE_FRAMES, mels])

    # With zeros to fill the last slice, the samples become rows of one hop each.
    rows = op.Add(op.Div(op.get_length(x), hop), hops + 1)
    padding = op.Sub(op.Mul(rows, hop), op.get_length(x))
    x = op.Reshape(op.Pad(x, op.Mul(padding, [0, 1])), [-1, hop])
    starts = op.Unsqueeze(op.Range(0, frames, SLICE_FRAMES), [1])
    blocks = op.Gather(x, op.Add(starts, np.arange(hops)))
    x = op.Reshape(op.Scan(blocks, body=body.graph), [-1, mels])
    return op.Slice(x, [0], op.Unsqueeze(frames, [0]))


def _add_normalization(op: NodeBuilder, x: ir.Value, normalize: Any) -> ir.Value:
    deviation: Any
    if isinstance(normalize, GlobalMVN):
        centred, deviation = op.Sub(x, normalize.mean.numpy()), normalize.std.numpy()
    else:
        centred = x
        for _ in range(2):  # the second pass removes the rounding error of a long recording's mean
            centred = op.Sub(centred, op.ReduceMean(centred, [0]))
        deviation = _add_deviation(op, centred, normalize) if normalize.norm_vars else None
    x = centred if normalize.norm_means else x
    return op.Div(x, deviation) if normalize.norm_vars else x


def _add_deviation(op: NodeBuilder, centred: ir.Value, normalize: Any) -> ir.Value:
    squares = op.ReduceSum(op.Mul(centred, centred), [0])
    count, eps = op.Cast(op.get_length(centred), to=ir.DataType.FLOAT.value), float(normalize.eps)
    if isinstance(normalize, ParakeetMVN):
        return op.Add(op.Sqrt(op.Div(squares, op.Sub(count, 1.0))), eps)
    deviation = op.Max(op.Sqrt(op.Div(squares, count)), eps)
    # Older FunASR releases divide by the deviation's square root, which gives 2 here and not 1.
    probe, _ = normalize(torch.tensor([[[4.0], [-4.0]]]), torch.tensor([2]))
    return op.Sqrt(deviation) if probe.max() > 1.5 else deviation
