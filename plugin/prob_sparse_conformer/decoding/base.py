"""The interface of a decoder, and the steps that the greedy decoders share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from prob_sparse_conformer.common.devices import upload_tensor
from prob_sparse_conformer.decoding.boosting import run_greedy_search
from prob_sparse_conformer.decoding.options import DecodingOptions, ScoreHook
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.standalone.confirmation import relabel_token
from prob_sparse_conformer.standalone.greedy import NBest, Token


class EncodedBatch(NamedTuple):
    frames: Tensor  # [B, T, D], padded
    lengths: list[int]

    def get_rows(self) -> list[Tensor]:
        """Each utterance's [length, D]."""
        return [row[:length] for row, length in zip(self.frames, self.lengths, strict=True)]

    def pack(self) -> Tensor:
        """[sum of lengths, D]. A single utterance, which may be hours long, is not copied."""
        if len(self.lengths) == 1:
            return self.frames[0, : self.lengths[0]]
        valid_mask = np.arange(self.frames.size(1)) < np.array(self.lengths)[:, None]
        indices = upload_tensor(torch.from_numpy(np.flatnonzero(valid_mask)), self.frames.device)
        return self.frames.flatten(0, 1).index_select(0, indices)

    @classmethod
    def concatenate(cls, batches: Sequence["EncodedBatch"]) -> "EncodedBatch":
        if len(batches) == 1:
            return batches[0]
        width = max(batch.frames.size(1) for batch in batches)
        padded = [F.pad(x.frames, (0, 0, 0, width - x.frames.size(1))) for x in batches]
        return cls(torch.cat(padded), [length for batch in batches for length in batch.lengths])


class Decoder(ABC):
    @abstractmethod
    def decode(self, batch: EncodedBatch, options: DecodingOptions) -> list[NBest]:
        """The hypotheses of each utterance. It changes nothing on the decoder or the model."""

    def validate(self, options: DecodingOptions) -> None:  # noqa: B027
        """Raise now any error that `options` would cause in `decode`."""


class SentenceDecoder(Decoder):
    """A decoder that is trained on single sentences, so a long recording is segmented for it."""

    greedy: Decoder | None  # finds the pauses; without one, the signal level does


def require_finite(values: Tensor | float, name: str) -> None:
    """A decoder would turn NaN into blanks, and so into empty text."""
    total = values.sum(dtype=torch.float32) if isinstance(values, Tensor) else values
    if not math.isfinite(total):
        raise ModelError(
            f"{name} has values that are NaN or infinite: "
            "the model's weights are damaged, or it overflows in half precision"
        )


def select_labels(
    logits: Tensor, blank: int, hook: ScoreHook | None, states: Tensor
) -> tuple[Tensor, Tensor]:
    """The probability and the label [B, frames] to take from `logits` [B, frames, vocabulary]."""
    probabilities = logits.softmax(2, torch.float32)
    best_probabilities, labels = probabilities.max(2)
    if hook is None:
        return best_probabilities, labels
    scores = hook.rescore(logits.log_softmax(2, torch.float32), states)
    scores[..., blank] = -math.inf
    labels = labels.where(labels == blank, scores.argmax(2))
    return probabilities.gather(2, labels[..., None])[..., 0], labels


def rescore_tokens(
    tokens: Sequence[Token], logits: Tensor, blank: int, hook: ScoreHook
) -> list[Token]:
    """Relabel independently predicted tokens, from their `logits` [tokens, vocabulary]."""

    def search(hook: ScoreHook | None) -> list[list[Token]]:
        if hook is None or not tokens:
            return [list(tokens)]
        choices, state = [], torch.zeros(1, dtype=torch.long, device=logits.device)
        for token_logits in logits[:, None, None]:
            choices.append(select_labels(token_logits, blank, hook, state))
            state = hook.advance(state, choices[-1][1][0])
        probabilities, labels = (
            torch.cat(x).flatten().tolist() for x in zip(*choices, strict=True)
        )
        return [list(map(relabel_token, tokens, labels, probabilities))]

    return run_greedy_search(search, hook)[0]
