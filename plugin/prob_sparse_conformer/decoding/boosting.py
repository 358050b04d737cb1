"""Phrase boosting: the hotwords' automaton as a decoder's score hook."""

import warnings
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from prob_sparse_conformer.decoding.options import ScoreHook
from prob_sparse_conformer.errors import OptionError
from prob_sparse_conformer.standalone.arguments import DEFAULT_WEIGHT
from prob_sparse_conformer.standalone.automaton import Tables
from prob_sparse_conformer.standalone.confirmation import GREEDY_FACTOR, confirm_hotwords
from prob_sparse_conformer.standalone.greedy import Token
from prob_sparse_conformer.standalone.hotwords import (
    CACHED_LISTS,
    Hotwords,
    compile_hotwords,
    validate_hotwords,
)
from prob_sparse_conformer.standalone.spotting import spot_hotwords
from prob_sparse_conformer.standalone.vocabulary import Vocabulary


class PhraseBooster:
    """A `ScoreHook`. Its first call on a device copies the tables there."""

    def __init__(self, hotwords: Hotwords, weight: float) -> None:
        self.hotwords, self.weight = hotwords, weight
        self._tables: dict[torch.device, Tables] = {}

    def rescore(self, log_probs: Tensor, states: Tensor) -> Tensor:
        bonuses = self._get_tables(states.device).compute_bonuses(states)
        return log_probs.add(bonuses[:, None], alpha=self.weight)

    def advance(self, states: Tensor, labels: Tensor) -> Tensor:
        return self._get_tables(states.device).advance(states, labels)

    def spot_phrases(self, slices: Iterable[Tensor], blank: int) -> tuple[list[int], list[float]]:
        """Each frame's label and probability, from slices of CTC logits [frames, vocabulary]."""
        arrays = (logits.float().cpu().numpy() for logits in slices)
        return spot_hotwords(self.hotwords, self.weight, arrays, blank)

    def _get_tables(self, device: torch.device) -> Tables:
        if device not in self._tables:
            tensors = (torch.as_tensor(array, device=device) for array in self.hotwords.tables)
            # If two threads copy them, both use the first copy: a CUDA graph keeps its addresses.
            self._tables.setdefault(device, Tables(*tensors))
        return self._tables[device]


_get_booster = lru_cache(2 * CACHED_LISTS)(PhraseBooster)


def run_greedy_search(
    search: Callable[[ScoreHook | None], list[list[Token]]], hook: ScoreHook | None
) -> list[list[Token]]:
    """`search(hook)`, the tokens of each utterance. For hotwords it runs both with and without."""
    if not isinstance(hook, PhraseBooster):
        return search(hook)
    boosted = search(_get_booster(hook.hotwords, GREEDY_FACTOR * hook.weight))
    return list(map(partial(confirm_hotwords, hook.hotwords, hook.weight), search(None), boosted))


def require_hotwords(phrases: Sequence[str], weight: float) -> None:
    try:
        validate_hotwords(phrases, weight)
    except ValueError as error:
        raise OptionError(str(error)) from None


def create_booster(
    vocabulary: Vocabulary,
    phrases: Sequence[str] | None,
    weight: float | None = None,
    warn: Callable[[str], object] = warnings.warn,
) -> PhraseBooster | None:
    """None for no phrases. Recent arguments give the same object. `warn` gets the unspellable."""
    weight = DEFAULT_WEIGHT if weight is None else weight
    require_hotwords(() if phrases is None else phrases, weight)
    if not phrases:
        return None
    hotwords = compile_hotwords(vocabulary, phrases)
    for warning in hotwords.warnings:
        warn(warning)
    return _get_booster(hotwords, weight)
