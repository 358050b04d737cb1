"""The toolkits' default beam search for a transducer (Graves, 2012), on batches of hypotheses.

In each frame they take the best hypothesis, end it with a blank, and extend it by its likeliest
tokens. They stop when a beam of ended hypotheses beats all that still wait. No step raises a score,
so they have then taken exactly those that reach the cutoff, which is the score of the beam's worst.
The order does not matter. So this search takes a batch at a time, and gets the same result.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from prob_sparse_conformer.decoding.base import require_finite
from prob_sparse_conformer.decoding.options import ScoreHook
from prob_sparse_conformer.decoding.transducer import Transducer

MAX_HOOK_STEPS = 20  # in one frame. A hook can raise scores, so the search might never end

# The tokens so far and its state before the last, None at first -> weighted log-probabilities
# [vocabulary] of the next token, and its new state.
LanguageModel = Callable[[tuple[int, ...], Any], tuple[Tensor, Any]]


class BeamHypothesis(NamedTuple):
    score: float
    yseq: list[int]  # as the toolkits have it: a blank, then the tokens


@dataclass(eq=False, slots=True)
class _Prefix:
    """A sequence of tokens, with what depends on them alone. It serves every frame."""

    tokens: tuple[int, ...]
    predicted: Tensor  # [1, J]
    state: Tensor  # [1, ...]
    hook_state: int = 0
    lm_scores: Tensor | None = None
    lm_state: Any = None
    children: dict[int, "_Prefix"] = field(default_factory=dict)  # by the token that is added


Ended = tuple[float, _Prefix]
Waiting = tuple[float, _Prefix, int]  # the last token is not in the prefix yet

_get_score = itemgetter(0)


@dataclass(frozen=True)
class TransducerBeamSearch:
    transducer: Transducer
    blank: int
    beam_size: int
    score_norm: bool = True  # whether the results are ranked by their score for each token
    language_model: LanguageModel | None = None
    score_hook: ScoreHook | None = None

    def __call__(self, encoded: Tensor) -> list[BeamHypothesis]:
        """All the hypotheses that reach the end of [frames, width], the best first."""
        start = torch.tensor([self.blank], device=encoded.device)
        beam = [(0.0, self._create_prefix((), *self.transducer.predict(start, None), 0, None))]
        for index, frame in enumerate(self.transducer.project(encoded)[:, None, None], start=1):
            beam = self._search_frame(frame, beam, is_last=index == len(encoded))
        hypotheses = [BeamHypothesis(score, [self.blank, *prefix.tokens]) for score, prefix in beam]
        rank = _get_score_per_token if self.score_norm else attrgetter("score")
        return sorted(hypotheses, key=rank, reverse=True)

    def _search_frame(self, frame: Tensor, beam: list[Ended], is_last: bool) -> list[Ended]:
        """The hypotheses that go on to the next frame, the worst first. `frame` is [1, 1, J]."""
        ended: list[Ended] = []
        waiting: list[Waiting] = []
        expanded_scores: list[float] = []
        batch, cutoff, step_count = beam, -math.inf, 0
        while batch and (self.score_hook is None or step_count < MAX_HOOK_STEPS):
            step_count += 1
            self._expand(frame, batch, ended, waiting, is_last)
            expanded_scores += map(_get_score, batch)
            ended.sort(key=_get_score)
            if len(ended) >= self.beam_size:
                cutoff = ended[-self.beam_size][0]
            waiting.sort(key=_get_score, reverse=True)
            selected = [item for item in waiting[: self.beam_size] if item[0] >= cutoff]
            batch, waiting = self._extend_prefixes(selected), waiting[len(selected) :]
        if self.score_hook is not None:
            return ended[-self.beam_size :]
        # The toolkits keep all that beat the best hypothesis which they would have left waiting.
        left = max([waiting[0][0], *(score for score in expanded_scores if score < cutoff)])
        return [item for item in ended if item[0] > left]

    def _expand(
        self,
        frame: Tensor,
        batch: list[Ended],
        ended: list[Ended],
        waiting: list[Waiting],
        is_last: bool,
    ) -> None:
        """Add each hypothesis with a blank to `ended`, and with its best tokens to `waiting`."""
        predicted = torch.stack([prefix.predicted for _, prefix in batch])
        scores = self.transducer.join(frame, predicted)[:, 0].log_softmax(1, torch.float32)
        blanks = scores[:, self.blank].tolist()
        require_finite(sum(blanks), "the transducer's output")  # or the search would never end
        if self.score_hook is not None:
            states = torch.tensor([prefix.hook_state for _, prefix in batch], device=scores.device)
            scores = self.score_hook.rescore(scores[:, None], states)[:, 0]
            blanks = scores[:, self.blank].tolist() if is_last else blanks
        scores[:, self.blank] = -math.inf
        gains, tokens = scores.topk(min(self.beam_size, scores.size(1) - 1))
        if self.language_model is not None:
            lm_scores: list[Any] = [prefix.lm_scores for _, prefix in batch]
            gains += torch.stack(lm_scores).gather(1, tokens)
            require_finite(gains.amax(), "the language model's output")
        for (score, prefix), blank, *choices in zip(
            batch, blanks, gains.tolist(), tokens.tolist(), strict=True
        ):
            ended.append((score + blank, prefix))
            waiting += [(score + gain, prefix, token) for gain, token in zip(*choices, strict=True)]

    def _extend_prefixes(self, selected: list[Waiting]) -> list[Ended]:
        """Give each its whole prefix. The predictor runs once, for those that are new."""
        new = list({(p, token): None for _, p, token in selected if token not in p.children})
        if new:
            states = torch.cat([prefix.state for prefix, _ in new])
            labels = torch.tensor([token for _, token in new], device=states.device)
            outputs = (item.split(1) for item in self.transducer.predict(labels, states))
            hook_states = [prefix.hook_state for prefix, _ in new]
            if (hook := self.score_hook) is not None:
                hook_states = hook.advance(labels.new_tensor(hook_states), labels).tolist()
            for (prefix, token), predicted, state, hook_state in zip(
                new, *outputs, hook_states, strict=True
            ):
                tokens = (*prefix.tokens, token)
                prefix.children[token] = self._create_prefix(
                    tokens, predicted, state, hook_state, prefix.lm_state
                )
        return [(score, prefix.children[token]) for score, prefix, token in selected]

    def _create_prefix(
        self,
        tokens: tuple[int, ...],
        predicted: Tensor,
        state: Tensor,
        hook_state: int,
        lm_state: Any,
    ) -> _Prefix:
        lm_outputs = self.language_model(tokens, lm_state) if self.language_model else ()
        return _Prefix(tokens, predicted, state, hook_state, *lm_outputs)


def _get_score_per_token(hypothesis: BeamHypothesis) -> float:
    return hypothesis.score / len(hypothesis.yseq)
