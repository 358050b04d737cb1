"""A transducer's greedy search on a GPU: steps of one shape in a CUDA graph, with no read between.

The tokens are those of `standalone.greedy.search_transducer`. That drops finished utterances from
its steps, which suits a CPU, and reads every step's labels, which would leave a GPU idle.
"""

import logging
import threading
from collections import deque
from contextlib import nullcontext
from itertools import islice, repeat
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from prob_sparse_conformer.common import progress
from prob_sparse_conformer.common.devices import upload_tensor
from prob_sparse_conformer.common.slicing import ceil_div
from prob_sparse_conformer.decoding.base import EncodedBatch, require_finite, select_labels
from prob_sparse_conformer.decoding.options import ScoreHook
from prob_sparse_conformer.engine.cuda.probe import can_use_triton
from prob_sparse_conformer.engine.cuda_graphs import capture_graph
from prob_sparse_conformer.engine.prepare import copy_module
from prob_sparse_conformer.standalone.greedy import MAX_TOKENS_PER_FRAME, Token

GRAPH_STEPS = 16
MAX_REPLAYS = 64  # from one read to the next
TDT_FRAMES_PER_STEP = 2  # about, in speech; it predicts how many replays a batch needs
MIN_BATCH_SIZE = 16
MIN_CAPACITY = 4096  # rows of encoder output
MAX_IDLE_SEARCHES = 16
MAX_PROBE_ERROR = 0.05  # of the kernels' logits, relative to PyTorch's
FUSED_ACTIVATIONS = {nn.ReLU: "relu", nn.Tanh: "tanh"}

_pools: "WeakKeyDictionary[nn.Module, SearchPool]" = WeakKeyDictionary()
_pools_lock = threading.Lock()
_cublas_lock = threading.Lock()  # graphs may share a cuBLAS workspace, so one runs at a time


def search_batch(
    head: nn.Module, batch: EncodedBatch, blank: int, durations: list[int], hook: ScoreHook | None
) -> list[list[Token]]:
    """The tokens of each utterance. `head` is a `RecurrentTransducer` on the batch's device."""
    with torch.autocast("cuda", enabled=False):
        with _pools_lock:
            if head not in _pools:  # the copy keeps no reference to `head`, so both go together
                _pools[head] = SearchPool(copy_module(head), blank, durations)
            pool = _pools[head]
        projected = pool.head.project(batch.pack().to(pool.head.embed.weight.dtype))
        search = pool.take_search(len(batch.lengths), len(projected), hook)
        tokens = search.run(projected, batch.lengths)
    with pool.lock:
        pool.idle.appendleft(search)
    return tokens


def collect_tokens(trace: np.ndarray, starts: np.ndarray, blank: int) -> list[list[Token]]:
    """The tokens in a search's `trace` [steps, B, 4], whose utterances begin at rows `starts`."""
    require_finite(float(trace[..., 3].sum()), "the transducer's output")
    trace = trace.transpose(1, 0, 2)
    emitted_mask = trace[..., 0] != blank
    counts, (*columns, confidences) = emitted_mask.sum(1), trace[emitted_mask].T
    labels, first_rows, end_rows = (column.astype(int) for column in columns)
    offsets = starts.repeat(counts)
    fields = labels, first_rows - offsets, end_rows - offsets, confidences
    # `Token(...)` is a Python function, and takes twice as long.
    rows = zip(*(field.tolist() for field in fields), strict=True)
    tokens = map(tuple.__new__, repeat(Token), rows)
    return [list(islice(tokens, count)) for count in counts.tolist()]


class SearchPool:
    """The recorded searches of one head. A thread takes one out for as long as it uses it."""

    def __init__(self, head: Any, blank: int, durations: list[int]) -> None:
        self.head, self.blank, self.durations = head, blank, durations
        self.idle: deque[BatchedSearch] = deque(maxlen=MAX_IDLE_SEARCHES)
        self.lock = threading.Lock()
        self.weights = FusedSearch.cast_weights(head) if FusedSearch.supports(head) else None

    def take_search(self, count: int, row_count: int, hook: ScoreHook | None) -> "BatchedSearch":
        batch_size = max(MIN_BATCH_SIZE, _round_to_power_of_2(count))
        with self.lock:
            for search in self.idle:
                fits = len(search.rows) == batch_size and len(search.projected) > row_count
                if fits and search.hook is hook:
                    self.idle.remove(search)
                    return search
        capacity = max(MIN_CAPACITY, _round_to_power_of_2(2 * row_count))  # later batches vary
        try:
            if self.weights is not None:
                return FusedSearch(self, batch_size, capacity, hook)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # Triton passes on whatever its compilers or the driver raise
            logging.getLogger(__name__).warning("Decoding more slowly, without Triton: %s", error)
            self.weights = None
        return BatchedSearch(self, batch_size, capacity, hook)


class BatchedSearch:
    """Each step scores one frame of every utterance. A finished one stays at its stop."""

    lock: Any = _cublas_lock
    state_dtype: torch.dtype | None = None  # by default, the weights'

    def __init__(self, pool: SearchPool, batch_size: int, capacity: int, hook: ScoreHook | None):
        self.head, self.blank, self.hook = pool.head, pool.blank, hook
        weight = pool.head.embed.weight
        self.device, self.duration_count = weight.device, len(pool.durations)
        self.durations = torch.tensor(pool.durations or [1]).to(self.device)
        like = {"device": self.device, "dtype": self.state_dtype or weight.dtype}
        self.projected = torch.zeros(capacity, self.head.lin_dec.out_features, **like)
        # The predictor's state before it is given `labels`, so that a blank changes neither.
        state_shape = batch_size, 2 * len(self.head.cells), self.head.hidden_size
        self.state = torch.zeros(state_shape, **like)
        self.counters = torch.zeros(5, batch_size, dtype=torch.long, device=self.device)
        self.rows, self.stops, self.labels, self.repeats, self.hook_states = self.counters
        # Each step's label or blank, first row, end row and probability.
        self.trace = torch.zeros(GRAPH_STEPS, batch_size, 4, device=self.device)
        with self.lock:
            self.graph = capture_graph(self.run_steps, self.device) if weight.is_cuda else None

    def run(self, projected: Tensor, lengths: list[int]) -> list[list[Token]]:
        """`projected` [sum of lengths, J] has the utterances end to end."""
        count, stops = len(lengths), np.cumsum(lengths)
        starts, counters = stops - lengths, np.zeros(self.counters.shape, np.int64)
        counters[0, :count], counters[1, :count], counters[2] = starts, stops, self.blank
        self.counters.copy_(upload_tensor(torch.from_numpy(counters), self.device))
        self.projected[: len(projected)] = projected
        self.state.zero_()

        traces, remaining = [], max(lengths)
        frames_per_replay = GRAPH_STEPS * (TDT_FRAMES_PER_STEP if self.duration_count else 1)
        while remaining:
            progress.report("decoding", max(lengths) - remaining, max(lengths))
            replay_count = min(ceil_div(remaining, frames_per_replay), MAX_REPLAYS)
            with self.lock:
                trace = torch.cat([self._replay() for _ in range(replay_count)]).cpu()
            traces.append(trace.numpy()[:, :count])
            remaining = int((stops - traces[-1][-1, :, 2]).max())
        return collect_tokens(np.concatenate(traces), starts, self.blank)

    def _replay(self) -> Tensor:
        (self.graph or self.run_steps)()
        return self.trace.clone()

    def run_steps(self) -> None:
        for record in self.trace:
            self.choose_labels(*self.compute_logits(), record)

    def compute_logits(self) -> tuple[Tensor, Tensor]:
        """The logits [B, vocabulary + durations], and the state after `labels`."""
        predicted, next_state = self.head.predict(self.labels, self.state)
        return self.head.join(self.projected[self.rows], predicted), next_state

    def choose_labels(self, logits: Tensor, next_state: Tensor, record: Tensor) -> None:
        """Advance each utterance by its best choice, and write that to `record` [B, 4]."""
        durations, blank = self.durations, self.blank
        if self.duration_count:
            logits, duration_logits = logits.tensor_split([-self.duration_count], 1)
            durations = durations[duration_logits.argmax(1)]
        choices = select_labels(logits[:, None], blank, self.hook, self.hook_states)
        (probabilities, labels), is_active = (x[:, 0] for x in choices), self.rows < self.stops
        is_emitted = (labels != blank) & is_active
        must_advance = ~is_emitted | (self.repeats >= MAX_TOKENS_PER_FRAME - 1)
        ends = (self.rows + durations.maximum(must_advance)).minimum(self.stops)
        probabilities = probabilities.masked_fill(~is_active, 0)  # such a row may hold any values
        fields = labels.masked_fill(~is_emitted, blank), self.rows, ends, probabilities
        record.copy_(torch.stack(fields, 1))
        self.repeats.add_(1).mul_(ends == self.rows)
        self.rows.copy_(ends)
        self.labels.copy_(labels.where(is_emitted, self.labels))
        self.state.copy_(next_state.where(is_emitted[:, None, None], self.state))
        if self.hook is not None:
            hook_states = self.hook.advance(self.hook_states, labels)
            self.hook_states.copy_(hook_states.where(is_emitted, self.hook_states))


class FusedSearch(BatchedSearch):
    """The same steps in Triton, for an LSTM predictor: 5 kernels with two layers, not about 50."""

    lock, state_dtype = nullcontext(), torch.float32

    def __init__(self, pool: SearchPool, batch_size: int, capacity: int, hook: ScoreHook | None):
        self.weights: Any = pool.weights
        self.utterances = torch.arange(batch_size, device=pool.head.embed.weight.device)
        super().__init__(pool, batch_size, capacity, hook)
        with torch.cuda.device_of(self.state):
            self._check_kernels()

    @staticmethod
    def supports(head: Any) -> bool:
        return (
            can_use_triton(head.embed.weight)
            and head.has_memory
            and type(head.activation) in FUSED_ACTIVATIONS
            and type(head.lin_dec) is type(head.lin_out) is nn.Linear
            and type(head.embed) is nn.Embedding
        )

    @staticmethod
    def cast_weights(head: Any) -> list[tuple[Tensor, ...]]:
        """Each layer's matrices in the head's `product_dtype`, then its bias in fp32."""
        layers: list[Any] = [(x.weight_ih, x.weight_hh, x.bias_ih + x.bias_hh) for x in head.cells]
        for x in (head.lin_dec, head.lin_out):
            layers.append(
                (x.weight, x.weight.new_zeros(len(x.weight)) if x.bias is None else x.bias)
            )
        dtype = getattr(head, "product_dtype", head.embed.weight.dtype)
        weights = [(*(x.to(dtype).contiguous() for x in xs), bias.float()) for *xs, bias in layers]
        if head.embed.weight.is_cuda:  # other streams will read them
            torch.cuda.current_stream(head.embed.weight.device).synchronize()
        return weights

    def compute_logits(self) -> tuple[Tensor, Tensor]:
        from prob_sparse_conformer.kernels.triton import decoding as kernels

        *cells, predictor, output = self.weights
        (batch_size, _, width), size = self.state.shape, output[0].element_size()
        block_m, block_n, block_k = (
            (16, 32, 256 // size) if batch_size < 64 else (64, 64, 128 // size)
        )

        def launch(kernel: Any, column_count: int, *arguments: Any) -> None:
            grid = ceil_div(column_count, block_n), batch_size // block_m
            kernel[grid](*arguments, block_m, block_n, block_k, num_stages=3)

        x, x_rows, next_state = self.head.embed.weight, self.labels, torch.empty_like(self.state)
        for index, weights in enumerate(cells):
            states = self.state[:, 2 * index], next_state[:, 2 * index], self.state.stride(0)
            inputs = x, x_rows, x.stride(0)
            launch(kernels.lstm_kernel, 4 * width, *inputs, *weights, *states, x.size(1), width)
            x, x_rows = states[1], self.utterances
        activation = FUSED_ACTIVATIONS[type(self.head.activation)]
        for weights, name in ((predictor, activation), (output, "")):
            y = x.new_empty(batch_size, len(weights[0]))
            arguments = x, x.stride(0), *weights, self.projected, self.rows, y
            launch(kernels.linear_kernel, y.size(1), *arguments, x.size(1), y.size(1), name)
            x = y
        return x, next_state

    def _check_kernels(self) -> None:
        """Compare one step with PyTorch's, from a state that is not zero."""
        self.labels.copy_(self.utterances % self.head.embed.num_embeddings)
        self.state.copy_(self.compute_logits()[1])
        logits, next_state = self.compute_logits()
        predicted, _ = self.head.predict(self.labels, self.state.to(self.head.embed.weight.dtype))
        expected = self.head.join(torch.zeros_like(predicted), predicted).float()
        if not (error := float((logits - expected).norm() / expected.norm())) <= MAX_PROBE_ERROR:
            raise ArithmeticError(f"its logits on a probe are {error:.0%} from PyTorch's")
        for index, choose in enumerate([self.choose_labels, super().choose_labels]):
            self.counters.zero_()
            self.stops.fill_(2)
            choose(logits, next_state, self.trace[index])
        if not self.trace[0].allclose(self.trace[1], atol=1e-3):
            raise ArithmeticError("its labels on a probe differ from PyTorch's")

    def choose_labels(self, logits: Tensor, next_state: Tensor, record: Tensor) -> None:
        from prob_sparse_conformer.kernels.triton import decoding as kernels

        if self.hook is not None:
            return super().choose_labels(logits, next_state, record)
        sizes = logits.size(1) - self.duration_count, self.duration_count, self.state.stride(0)
        blocks = list(map(_round_to_power_of_2, sizes))
        kernels.choose_kernel[(len(logits),)](
            *(logits, self.durations, self.rows, self.stops, self.labels, self.repeats),
            *(self.state, next_state, record),
            *(*sizes[:2], self.blank, MAX_TOKENS_PER_FRAME - 1, sizes[2], *blocks),
            num_warps=16 if blocks[0] > 4096 else 4,
        )


def _round_to_power_of_2(count: int) -> int:
    return 1 << max(count - 1, 1).bit_length()
