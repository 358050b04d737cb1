"""The options of one call of a decoder."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from prob_sparse_conformer.common.checks import is_number, require, require_count

BEAM_SIZE = 10
CTC_WEIGHT = 0.5


class ScoreHook(Protocol):
    """Changes which tokens a decoder emits. A greedy one asks only where the model emits a token.

    The decoder keeps an int64 state for each hypothesis, 0 at the start, so a hook can be shared.
    What `rescore` adds to the blank, a beam search adds to a hypothesis that ends in that state.
    """

    def rescore(self, log_probs: Tensor, states: Tensor) -> Tensor:
        """New scores for `log_probs` [B, frames, vocabulary], given `states` [B]."""

    def advance(self, states: Tensor, labels: Tensor) -> Tensor:
        """The states [B] after `labels` [B] are emitted."""


@dataclass(frozen=True)
class DecodingOptions:
    score_hook: ScoreHook | None = None
    # The rest apply to a beam search.
    beam_size: int = BEAM_SIZE
    ctc_weight: float = CTC_WEIGHT  # against the attention decoder's score
    nbest: int = 1
    toolkit_options: Mapping[str, Any] = field(default_factory=dict)  # a decode config; these win

    def __post_init__(self) -> None:
        require_count("beam_size", self.beam_size, minimum=1)
        require_count("nbest", self.nbest, minimum=1)
        weight = self.ctc_weight
        require("ctc_weight", weight, is_number(weight) and 0 <= weight <= 1, "from 0 to 1")


DEFAULT_OPTIONS = DecodingOptions()
