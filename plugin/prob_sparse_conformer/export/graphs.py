"""The graphs of an exported model, traced from the modules that PyTorch runs."""

from collections.abc import Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import onnx_ir as ir
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from prob_sparse_conformer.attention.backends.npu import NpuBackend
from prob_sparse_conformer.attention.backends.onnx import OnnxBackend, as_size
from prob_sparse_conformer.common.slicing import ceil_div
from prob_sparse_conformer.decoding.transducer import RecurrentTransducer
from prob_sparse_conformer.export.exporter import Exporter, Function, Port
from prob_sparse_conformer.modeling.stack import Stack
from prob_sparse_conformer.modeling.subsampling import FramewiseInput

SUBSAMPLING_FRAMES = 32  # encoder frames in a slice, so that its activations fit in a cache
ENCODER_PORTS = ["features", "lengths"], ["encoded", "encoded_lengths", "ctc_logits"]


def trace_dynamic_encoder(encoder: Stack, ctc: nn.Module | None) -> ir.Model:
    """For any batch and length. It takes the utterances in turn, as PyTorch does on a CPU.

    So no padding is computed, and no int8 scale depends on another utterance in the batch.
    """
    exporter, embed = Exporter(), encoder.embed
    layers = [partial(embed_in_slices, exporter, embed), *encoder.blocks]
    backend = partial(OnnxBackend, choose=exporter.choose)
    widths = [encoder.output_size()]
    if ctc is not None:
        widths.append(len(ctc(torch.zeros(widths))))

    def get_max_length(features: Tensor) -> Any:
        return torch.sym_max(embed.output_length(features.size(-2)), 0)

    def encode_utterance(features: Tensor, frames: Tensor) -> list[Tensor]:
        length = as_size(embed.output_length(frames).clamp(min=0), min_size=0)
        frames = frames.clamp(min=encoder.min_frames)  # too short a clip runs, and is dropped
        with _ChannelsLast():
            outputs = encode_with_head(encoder, ctc, features[None], frames[None], backend, layers)
        padding = (0, 0, 0, get_max_length(features) - length)
        return [F.pad(output[0].narrow(0, 0, length), padding) for output in outputs]

    def encode(features: Tensor, lengths: Tensor) -> list[Tensor]:
        results = [Port([get_max_length(features), width]) for width in widths]
        encoded, *ctc_logits = exporter.scan(
            encode_utterance, [features, lengths], results, [encoder, ctc]
        )
        return [encoded, embed.output_length(lengths).clamp(min=0), *ctc_logits]

    inputs = Port([None, None, encoder.input_size]), Port([None], torch.int64)
    return _name_ports(exporter.export(Function(encode, inputs)), *ENCODER_PORTS)


def trace_static_encoder(encoder: Stack, ctc: nn.Module | None, frames: int) -> ir.Model:
    """For one utterance that is padded to `frames`, with the operators that NPUs have."""

    def encode(features: Tensor, lengths: Tensor) -> list[Tensor]:
        features = features * (torch.arange(frames) < lengths[:, None])[..., None]
        encoded, *ctc_logits = encode_with_head(encoder, ctc, features, lengths, NpuBackend)
        return [encoded, encoder.embed.output_length(lengths).clamp(min=0), *ctc_logits]

    inputs = Port([1, frames, encoder.input_size]), Port([1], torch.int64)
    graph = Exporter(is_static=True).export(Function(encode, inputs, [encoder, ctc]))
    return _name_ports(graph, *ENCODER_PORTS)


def trace_predictor(transducer: RecurrentTransducer) -> ir.Model:
    _, state = transducer.predict(torch.tensor([0]), None)
    inputs = Port([None], torch.int64), Port([None, *state.shape[1:]])
    graph = Exporter().export(Function(transducer.predict, inputs, [transducer]))
    return _name_ports(graph, ["labels", "state"], ["predicted", "next_state"])


def trace_joint(transducer: RecurrentTransducer, width: int) -> ir.Model:
    def join(encoded: Tensor, predicted: Tensor) -> Tensor:
        return transducer.join(transducer.project(encoded), predicted[:, None])

    predicted, _ = transducer.predict(torch.tensor([0]), None)
    inputs = Port([None, None, width]), Port([None, predicted.size(1)])
    graph = Exporter().export(Function(join, inputs, [transducer]))
    return _name_ports(graph, ["encoded", "predicted"], ["logits"])


def encode_with_head(
    encoder: Stack, ctc: Any, features: Tensor, frames: Tensor, *backend: Any
) -> list[Tensor]:
    """The encoder's output, and the CTC head's if there is one."""
    conditioner = ctc and SimpleNamespace(softmax=lambda x: ctc(x).softmax(2))
    encoded = encoder.encode(features, frames, conditioner, *backend)[-1]
    return [encoded] if ctc is None else [encoded, ctc(encoded)]


def embed_in_slices(exporter: Exporter, embed: Any, features: Tensor, frames: Tensor) -> Tensor:
    """The input layer's output [1, T, D] for the first `frames` [1] of `features` [1, ., F]."""

    def read_rows(rows: Tensor) -> Tensor:
        """Past the utterance's end, rows are zeros, whatever the padding holds."""
        valid_mask = (rows < frames) & (rows < features.size(1))
        return F.pad(features[0], (0, 0, 1, 0))[(rows + 1) * valid_mask]

    if isinstance(embed, FramewiseInput):
        return embed(read_rows(torch.arange(as_size(frames[0])))[None])
    length, outputs = embed.output_length(frames[0]), embed.lead_in + SUBSAMPLING_FRAMES
    indices = torch.arange(as_size(length))

    def embed_slice(rows: Tensor, frames: Tensor) -> Tensor:
        return embed(rows[None], frames[None])[0, :outputs]

    slice_indices = torch.arange(as_size(ceil_div(length, SUBSAMPLING_FRAMES)))
    starts = slice_indices * SUBSAMPLING_FRAMES * embed.stride
    slices = read_rows(
        starts[:, None] + torch.arange((outputs - 1) * embed.stride + embed.receptive_field)
    )
    result = Port([outputs, embed.out.out_features])
    [x] = exporter.scan(embed_slice, [slices, frames - starts], [result], [embed])
    # Every slice but the first loses its lead-in.
    skipped = (indices - embed.lead_in).clamp(min=0) // SUBSAMPLING_FRAMES * embed.lead_in
    return x.flatten(0, 1)[indices + skipped][None]


class _ChannelsLast(TorchFunctionMode):
    """Within it, the layers of a convolution module take forms that ONNX Runtime runs quickly.

    Its fast convolutions have two dimensions, and can read and write channels last.
    """

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.conv1d:
            x, weight, bias, stride, padding, dilation, groups = args
            x = x.transpose(1, 2)[:, None].permute(0, 3, 1, 2)
            geometry = (1, *stride), (0, *padding), (1, *dilation)
            x = F.conv2d(x, weight[:, :, None], bias, *geometry, groups)
            return x.permute(0, 2, 3, 1)[:, 0].transpose(1, 2)
        if function is F.batch_norm:
            x, mean, variance = args
            scale = kwargs["weight"] / (variance + kwargs["eps"]).sqrt()
            return (x.transpose(1, 2) * scale + (kwargs["bias"] - mean * scale)).transpose(1, 2)
        return function(*args, **kwargs or {})


def _name_ports(model: ir.Model, inputs: Sequence[str], outputs: Sequence[str]) -> ir.Model:
    """Name the graph's ports, and their dynamic sizes."""
    ports = [*model.graph.inputs, *model.graph.outputs]
    for value, name in zip(ports, [*inputs, *outputs], strict=False):  # there may be no CTC head
        axes = iter(["batch", "frames" if name == "features" else "encoded_frames"])
        value.name = name
        value.shape = ir.Shape([n if isinstance(n, int) else next(axes) for n in value.shape or ()])
    return model
