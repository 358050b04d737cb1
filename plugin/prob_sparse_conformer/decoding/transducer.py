"""Greedy decoding of a transducer, a whole batch in each step.

A token-and-duration transducer (TDT) scores, after the vocabulary, how many frames to step. A plain
transducer always steps one frame, so it emits at most one token a frame, as in ESPnet.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, repeat
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from prob_sparse_conformer.common import progress
from prob_sparse_conformer.decoding.base import Decoder, EncodedBatch, require_finite, select_labels
from prob_sparse_conformer.decoding.batched_search import search_batch
from prob_sparse_conformer.decoding.boosting import run_greedy_search
from prob_sparse_conformer.decoding.options import DecodingOptions, ScoreHook
from prob_sparse_conformer.modeling.hooks import has_forward_hooks
from prob_sparse_conformer.standalone.greedy import (
    LOOK_AHEAD,
    Choice,
    Hypothesis,
    NBest,
    Token,
    search_transducer,
)


class Transducer(Protocol):
    """The predictor and the joint network. J is the joint's width."""

    def project(self, encoded: Tensor) -> Tensor:
        """[frames, width] -> [frames, J]"""

    def predict(self, labels: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """Labels [B] and state [B, ...], None at the start -> [B, J] and the next state."""

    def join(self, projected: Tensor, predicted: Tensor) -> Tensor:
        """[B or 1, frames, J] and [B, 1, J] -> scores [B, frames, vocabulary + durations]"""


@dataclass(frozen=True)
class TransducerDecoder(Decoder):
    get_head: Callable[[], Transducer]
    blank: int
    durations: Sequence[int] = ()  # the frame counts that a TDT's last logits stand for

    @torch.inference_mode()
    def decode(self, batch: EncodedBatch, options: DecodingOptions) -> list[NBest]:
        if not any(batch.lengths):
            return [[Hypothesis([])] for _ in batch.lengths]
        results = run_greedy_search(partial(self._search, batch), options.score_hook)
        return [[Hypothesis(tokens)] for tokens in results]

    def _search(self, batch: EncodedBatch, hook: ScoreHook | None) -> list[list[Token]]:
        head = self.get_head()
        # A graph would not call a user's hooks.
        if not batch.frames.is_cpu and isinstance(head, nn.Module) and not has_forward_hooks(head):
            return search_batch(head, batch, self.blank, list(self.durations), hook)
        scorer = _GreedyScorer(self, head, batch, hook)
        results = search_transducer(scorer.predict, scorer.choose, batch.lengths, self.blank)
        # One check is enough: NaN in a weight shows in every step, or stays in the state.
        for values in (scorer.projected, scorer.state, scorer.logits):
            require_finite(values, "the transducer's output")
        return results


class _GreedyScorer:
    """The tensors of one batch, behind the two callbacks of `search_transducer`."""

    def __init__(
        self,
        decoder: TransducerDecoder,
        head: Transducer,
        batch: EncodedBatch,
        hook: ScoreHook | None,
    ):
        self.head, self.blank, self.durations = head, decoder.blank, decoder.durations
        self.lengths, self.hook, self.device = batch.lengths, hook, batch.frames.device
        self.offsets = list(accumulate(batch.lengths, initial=0))
        # A step may score frames past an utterance's end, which the search then skips.
        size = 1 if self.durations else LOOK_AHEAD
        self.projected = F.pad(self.head.project(batch.pack()), (0, 0, 0, size))
        self.windows = self.projected.unfold(0, size, 1).transpose(1, 2)  # a view, [start, size, J]
        blanks = torch.full((len(batch.lengths),), self.blank, device=self.device)
        self.predicted, self.state = self.head.predict(blanks, None)
        self.hook_states = torch.zeros_like(blanks)

    def predict(self, labels: dict[int, int]) -> None:
        ids = torch.tensor([*labels.values()], device=self.device)
        if (rows := self._index_rows(labels)) is None:
            self.predicted, self.state = self.head.predict(ids, self.state)
        else:
            self.predicted[rows], self.state[rows] = self.head.predict(ids, self.state[rows])
        if self.hook is not None:
            states = self.hook.advance(_select_rows(self.hook_states, rows), ids)
            self.hook_states[... if rows is None else rows] = states

    def choose(self, frames: dict[int, int]) -> Iterator[Iterator[Choice]]:
        rows, first_row = self._index_rows(frames), next(iter(frames))
        progress.report("decoding", frames[first_row], self.lengths[first_row])
        starts = [self.offsets[row] + frame for row, frame in frames.items()]
        if len(starts) == 1:  # a view is quicker than a gather
            projected = self.windows.narrow(0, starts[0], 1)
        else:
            projected = self.windows[torch.tensor(starts, device=self.device)].contiguous()
        predicted = _select_rows(self.predicted, rows).unsqueeze(1)
        self.logits = logits = self.head.join(projected, predicted)
        durations: Iterable[Iterable[int]] = repeat(repeat(1))
        if self.durations:
            logits, duration_logits = logits.tensor_split([-len(self.durations)], 2)
            best = duration_logits.argmax(2).tolist()
            durations = ([self.durations[index] for index in row] for row in best)
        states = _select_rows(self.hook_states, None if self.hook is None else rows)
        probabilities, labels = select_labels(logits, self.blank, self.hook, states)
        return map(zip, labels.tolist(), probabilities.tolist(), durations)

    def _index_rows(self, rows: dict[int, int]) -> Tensor | None:
        """The keys of `rows`, or None for the whole batch, which needs no gather."""
        return None if len(rows) == len(self.lengths) else torch.tensor([*rows], device=self.device)


def _select_rows(values: Tensor, rows: Tensor | None) -> Tensor:
    return values if rows is None else values.index_select(0, rows)


class RecurrentTransducer(nn.Module):
    """The `Transducer` of either toolkit: an embedding, LSTM or GRU layers, and a joint network."""

    def __init__(self, embed: nn.Embedding, layers: nn.ModuleList, joint: nn.Module) -> None:
        super().__init__()
        self.embed = embed
        self.cells = nn.ModuleList(_as_cell(layer) for layer in layers)
        first: Any = layers[0]
        self.has_memory, self.hidden_size = isinstance(first, nn.LSTM), first.hidden_size
        self.lin_enc = joint.get_submodule("lin_enc")
        self.lin_dec = joint.get_submodule("lin_dec")
        self.activation = joint.get_submodule("joint_activation")
        self.lin_out = joint.get_submodule("lin_out")

    def project(self, encoded: Tensor) -> Tensor:
        return self.lin_enc(encoded)

    def predict(self, labels: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """The state is [B, 2 * layers, hidden]: each layer's output, then an LSTM's memory."""
        x = self.embed(labels)
        if state is None:
            state = x.new_zeros(len(labels), 2 * len(self.cells), self.hidden_size)
        before, after = state.unbind(1), []
        for cell, hidden, memory in zip(self.cells, before[::2], before[1::2], strict=True):
            if self.has_memory:
                x, memory = cell(x, (hidden, memory))
            else:
                x = cell(x, hidden)
            after += [x, memory]
        return self.lin_dec(x), torch.stack(after, dim=1)

    def join(self, projected: Tensor, predicted: Tensor) -> Tensor:
        return self.lin_out(self.activation(projected + predicted))


def _as_cell(layer: nn.Module) -> nn.Module:
    """A cell on the layer's own parameters. For one step it is several times as fast."""
    assert isinstance(layer, nn.LSTM | nn.GRU)
    kind = nn.LSTMCell if isinstance(layer, nn.LSTM) else nn.GRUCell
    cell = kind(layer.input_size, layer.hidden_size, device="meta")
    _share_parameters(cell, layer)
    layer.register_load_state_dict_post_hook(partial(_share_parameters, cell))  # it may assign
    return cell


def _share_parameters(cell: nn.Module, layer: nn.Module, *_: object) -> None:
    for name, parameter in layer.named_parameters():
        setattr(cell, name.removesuffix("_l0"), parameter)
