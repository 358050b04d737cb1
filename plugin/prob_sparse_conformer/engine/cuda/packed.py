"""An encoder on packed rows and Triton kernels, replayed as CUDA graphs over buckets of rows."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from prob_sparse_conformer.attention.backends.choice import create_batched_backend
from prob_sparse_conformer.attention.backends.triton import PackedTritonBackend
from prob_sparse_conformer.attention.metadata import AttentionMetadata
from prob_sparse_conformer.attention.options import SparseOptions
from prob_sparse_conformer.engine.cuda import probe
from prob_sparse_conformer.engine.cuda.layers import TritonInferenceBackend, current_layout
from prob_sparse_conformer.engine.cuda.subsampling import PackedInput
from prob_sparse_conformer.engine.cuda_backend import Request, is_capturing
from prob_sparse_conformer.engine.cuda_graphs import GraphCache, Step, round_to_bucket
from prob_sparse_conformer.engine.prepare import prepare_for_inference
from prob_sparse_conformer.kernels.triton import layout
from prob_sparse_conformer.modeling.learnt_positions import LEARNT_POSITIONS
from prob_sparse_conformer.modeling.stack import Stack, zero_padding
from prob_sparse_conformer.modeling.subsampling import TokenInput

MAX_GRAPHS = 256
MAX_GRAPH_VALUES = 2**24  # rows times width; a larger batch takes longer to run than to launch
MIN_BUCKET_ROWS = 128  # one tile of a matrix product
BUCKETS_PER_OCTAVE = 32
MIN_SLOTS = 16


class Shape(NamedTuple):
    """All that the launches of a pass depend on, and so the key of its graph."""

    row_count: int
    slot_count: int  # at least the number of utterances
    max_length: int  # at least the longest utterance's, as far as attention depends on it
    dtype: torch.dtype  # of the residual and the outputs
    all_blocks: bool


class Graph(NamedTuple):
    batch: layout.PackedBatch
    replay: Step
    outputs: list[Tensor]


class PackedEncoder(nn.Module):
    """The prepared layers of one `Stack`, to which it holds no reference."""

    def __init__(self, stack: Stack, dtype: torch.dtype) -> None:
        super().__init__()
        backend, self.device = TritonInferenceBackend(dtype), next(stack.parameters()).device
        self.embed = PackedInput(stack.embed, dtype)
        self.blocks = nn.ModuleList(prepare_for_inference(x, backend) for x in stack.blocks)
        self.graphs: GraphCache[Graph] = GraphCache(self.device, MAX_GRAPHS)
        self.lock = threading.RLock()

    @staticmethod
    def supports(stack: Stack) -> bool:
        """Whether every layer of `stack` keeps packed utterances apart."""
        backend = TritonInferenceBackend(torch.float32)
        has_learnt_positions = stack.config.pos_enc_layer_type in LEARNT_POSITIONS
        return not has_learnt_positions and all(map(backend.supports, stack.blocks))

    @staticmethod
    def accepts(stack: Stack, request: Request) -> bool:
        """The kernel has no rule for a prompt, which needs one unless attention is exact."""
        batch_size, frames, _ = request.features.shape
        is_exact = stack.options.is_exact_at(stack.embed.output_length(frames))
        return batch_size > 0 and (is_exact or not stack.config.prompt_frames)

    def replay(self, stack: Stack, request: Request) -> list[Tensor] | None:
        """Return what `encode` does, if a graph of this shape has been recorded."""
        if not self.accepts(stack, request) or is_capturing(request.features):
            return None
        with self.lock:
            if (graph := self.graphs.find(_get_shape(stack, request, stack.options))) is None:
                return None
            with self.graphs.serialize():
                return _replay(stack, request, graph)

    def encode(self, stack: Stack, request: Request) -> list[Tensor]:
        """Return what `stack.encode` does. A batch fills its bucket with or without a graph."""
        shape = _get_shape(stack, request, stack.options)
        # A replay would miss changes to the CTC head that conditions the blocks.
        is_recordable = not (stack.interctc_use_conditioning or is_capturing(request.features))
        with self.lock:
            if is_recordable and shape.row_count * stack.output_size() <= MAX_GRAPH_VALUES:
                record = partial(self._record, stack, request, shape, stack.options, self.graphs)
                self.graphs.find_or_record(shape, shape.row_count, record)
            outputs = self.replay(stack, request)
            return outputs or self._run_eagerly(stack, request, shape, stack.options)

    def run_probe(self, stack: Stack, options: SparseOptions) -> tuple[list[Tensor], list[Tensor]]:
        """Return every block's output on the probe: ours, and that of the layers of `stack`."""
        embed = stack.embed
        frames = torch.tensor([(n - 1) * embed.stride + embed.min_frames for n in probe.LENGTHS])
        width = stack.output_size() if isinstance(embed, TokenInput) else stack.input_size
        features = probe.create_probe_input(int(frames.max()), width, stack)
        request = Request(features, frames.to(self.device), frames, None, True)
        shape = _get_shape(stack, request, options)
        if options.sparse_rate < 1:
            actual = self._run_eagerly(stack, request, shape, options)
        else:  # this half of the probe checks graphs too
            graphs: GraphCache[Graph] = GraphCache(self.device, 1)
            graph = self._record(stack, request, shape, options, graphs)
            with graphs.serialize():
                actual = _replay(stack, request, graph)
        expected = stack.encode(
            zero_padding(features, request.frames),
            request.frames,
            None,
            lambda x: create_batched_backend(replace(x, options=options, prompt_frames=0)),
            all_blocks=True,
        )
        return actual, expected

    def _run_eagerly(
        self, stack: Stack, request: Request, shape: Shape, options: SparseOptions
    ) -> list[Tensor]:
        size = shape.row_count * stack.embed.stride, request.features.size(2)
        features = request.features.new_empty(size, dtype=torch.float32)
        batch = layout.allocate_batch(features, shape.row_count, shape.slot_count)
        with torch.cuda.device_of(features):  # Triton launches on the current device
            _pack(stack, request, batch)
            outputs = self._run(stack, batch, shape, options, request.ctc)
            return _unpack(stack, request, batch, outputs)

    def _record(
        self, stack: Stack, request: Request, shape: Shape, options: SparseOptions, graphs: Any
    ) -> Graph:
        def get_buffer(name: object, *size: int, dtype: torch.dtype = shape.dtype) -> Tensor:
            return graphs.get_buffer(name, size, dtype)

        def run() -> None:
            torch._foreach_copy_(outputs, self._run(stack, batch, shape, options))

        size = shape.row_count * stack.embed.stride, request.features.size(2)
        output_count = len(stack.create_zero_outputs(request.features, 0, shape.all_blocks))
        with torch.inference_mode(False), graphs.serialize():
            features = get_buffer("features", *size, dtype=torch.float32)
            batch = layout.allocate_batch(features, shape.row_count, shape.slot_count)
            size = shape.row_count, stack.output_size()
            outputs = [get_buffer(index, 1, *size) for index in range(output_count)]
            _pack(stack, request, batch)
            [replay] = graphs.pool.capture(run)
        return Graph(batch, replay, outputs)

    def _run(
        self, stack: Stack, batch: Any, shape: Shape, options: SparseOptions, ctc: Any = None
    ) -> list[Tensor]:
        """Return the outputs as packed rows [1, rows, D]."""

        def create_backend(metadata: AttentionMetadata) -> PackedTritonBackend:
            settings = batch.layout.lengths, shape.max_length, options, metadata.style
            return PackedTritonBackend(AttentionMetadata(*settings), batch.layout)

        layers: list[Any] = [lambda *_: self.embed(batch).to(shape.dtype), *self.blocks]
        inputs = batch.features, batch.layout.lengths[:0], ctc  # the layout stands in for lengths
        with _enter_pass(batch.layout):
            return stack.encode(*inputs, create_backend, layers, all_blocks=shape.all_blocks)


@contextmanager
def _enter_pass(rows: layout.Layout) -> Iterator[None]:
    """Autocast is off, since prepared layers cast their own inputs."""
    token = current_layout.set(rows)
    try:
        with torch.no_grad(), torch.autocast(rows.starts.device.type, enabled=False):
            yield
    finally:
        current_layout.reset(token)


def _get_shape(stack: Stack, request: Request, options: SparseOptions) -> Shape:
    batch_size, frames, _ = request.features.shape
    # Reading lengths from a GPU would wait for it, so rows are then reserved for the padding too.
    is_readable = request.given_frames.is_cpu and not is_capturing(request.features)
    counts = request.given_frames.long().tolist() if is_readable else [frames] * batch_size
    row_count = layout.count_rows(counts, stack.embed.stride)
    length = stack.embed.output_length(max(counts))
    if options.max_context is None:
        max_length = round_to_bucket(length, 1, MIN_BUCKET_ROWS)
    else:  # only whether any utterance can be sparse matters
        max_length = options.dense_below if length >= options.dense_below else 0
    return Shape(
        round_to_bucket(row_count, BUCKETS_PER_OCTAVE, MIN_BUCKET_ROWS),
        round_to_bucket(batch_size, 1, MIN_SLOTS),
        max_length,
        request.features.dtype,
        request.all_blocks,
    )


def _replay(stack: Stack, request: Request, graph: Graph) -> list[Tensor]:
    _pack(stack, request, graph.batch)
    graph.replay()
    return _unpack(stack, request, graph.batch, graph.outputs)


def _pack(stack: Stack, request: Request, batch: layout.PackedBatch) -> None:
    layout.pack(request.features, request.frames, batch, stack.embed.stride, stack.embed.min_frames)


def _unpack(stack: Stack, request: Request, batch: Any, outputs: list[Tensor]) -> list[Tensor]:
    batch_size, frames, _ = request.features.shape
    length = stack.embed.output_length(frames)
    return [layout.unpack(rows, batch.layout, batch_size, length) for rows in outputs]
