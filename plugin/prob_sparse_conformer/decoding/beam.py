"""Run a beam search, attention or transducer, and align its labels in time."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

import torch
from torch import Tensor

from prob_sparse_conformer.decoding.base import (
    Decoder,
    EncodedBatch,
    SentenceDecoder,
    require_finite,
)
from prob_sparse_conformer.decoding.options import DecodingOptions
from prob_sparse_conformer.standalone.greedy import Hypothesis, NBest, Token

# One utterance [frames, D] -> hypotheses with the toolkits' `yseq` and `score`, the best first.
BeamSearch = Callable[[Tensor], Sequence[Any]]


@dataclass(frozen=True)
class BeamDecoder(SentenceDecoder):
    create_search: Callable[[DecodingOptions], BeamSearch]
    greedy: Decoder | None
    special: Collection[int]  # the blank, and the start and end symbols

    def validate(self, options: DecodingOptions) -> None:
        self.create_search(options)

    @torch.inference_mode()
    def decode(self, batch: EncodedBatch, options: DecodingOptions) -> list[NBest]:
        search, rows = self.create_search(options), batch.get_rows()
        if self.greedy is None:
            return [self._decode_row(search, row, None, options.nbest) for row in rows]
        return [
            self._decode_row(search, row, greedy.tokens, options.nbest)
            for row, [greedy] in zip(rows, self.greedy.decode(batch, options), strict=True)
        ]

    def _decode_row(
        self, search: BeamSearch, encoded: Tensor, greedy: list[Token] | None, nbest: int
    ) -> NBest:
        if not len(encoded) or greedy == []:  # an attention decoder hallucinates words in silence
            return [Hypothesis([])]
        hypotheses = []
        for result in search(encoded)[:nbest]:
            require_finite(score := float(result.score), "the decoder's output")
            labels = [label for label in map(int, result.yseq) if label not in self.special]
            tokens = (
                align_labels(labels, greedy)
                if greedy
                else _spread_labels(labels, score, len(encoded))
            )
            # The toolkits truncate a hypothesis when it has a token for every frame.
            is_truncated = len(labels) >= len(encoded) > len(greedy or ())
            hypotheses.append(Hypothesis(tokens, score, is_finished=not is_truncated))
        return hypotheses or [Hypothesis(greedy or [], is_finished=False)]


def _spread_labels(labels: Sequence[int], score: float, frame_count: int) -> list[Token]:
    """An attention decoder alone has no alignment, so its tokens share time and score evenly."""
    count = len(labels)
    confidence = math.exp(min(score, 0) / (count + 1))
    return [
        Token(label, n * frame_count // count, (n + 1) * frame_count // count, confidence)
        for n, label in enumerate(labels)
    ]


def align_labels(labels: Sequence[int], timed: Sequence[Token]) -> list[Token]:
    """Give each label the frames of its counterpart in `timed`, a similar, non-empty sequence."""
    matcher = SequenceMatcher(a=labels, b=[token.id for token in timed], autojunk=False)
    tokens = []
    for _, start, end, timed_start, timed_end in matcher.get_opcodes():
        for index in range(start, end):
            offset = (index - start) * (timed_end - timed_start) // (end - start)
            counterpart = timed[min(timed_start + offset, len(timed) - 1)]
            confidence = counterpart.confidence
            if counterpart.id != labels[index]:  # an upper bound for any other label
                confidence = min(confidence, 1 - confidence)
            tokens.append(counterpart._replace(id=labels[index], confidence=confidence))
    return tokens
