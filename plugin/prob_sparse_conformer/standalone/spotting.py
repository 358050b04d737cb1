"""Hotwords in CTC output: the best path that leaves the greedy one only to spell whole phrases.

CTC scores do not depend on earlier tokens, so this needs no second pass of the model. Unlike a
hook on the greedy tokens, it can add or drop one, which a misspelt name usually needs.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from prob_sparse_conformer.standalone.automaton import MAX_BONUS
from prob_sparse_conformer.standalone.hotwords import Hotwords

MAX_LABELS, MAX_PATHS = 8, 32  # in each frame
CTC_FACTOR = 0.4  # of the weight: this search finds far more near misses than a greedy one

# By the matched prefix and the last label: the score relative to the greedy path's, and a linked
# list of (frame, rank, earlier entries) for the frames that do not take their best label.
Paths = dict[tuple[str, int], tuple[float, Any]]


def spot_hotwords(
    hotwords: Hotwords, weight: float, logit_slices: Iterable[np.ndarray], blank: int
) -> tuple[list[int], list[float]]:
    """Each frame's label and its probability, from consecutive slices [frames, vocabulary]."""
    labels, log_probs = map(np.concatenate, zip(*map(_find_top_labels, logit_slices), strict=True))
    weight *= CTC_FACTOR
    costs, margin = log_probs[:, :1] - log_probs, weight * MAX_BONUS
    paths: Paths = {(" ", blank): (0.0, None)}
    for frame, count in enumerate((costs <= margin).sum(1).tolist()):
        choices = list(zip(labels[frame].tolist(), costs[frame, :count].tolist(), strict=False))
        extended: Paths = {}
        for (prefix, last), (score, history) in paths.items():
            for rank, (label, cost) in enumerate(choices):
                steps: Iterable[tuple[str, float]] = [(prefix, 0)] * (len(prefix) > 1 or not rank)
                if label not in (blank, last):
                    spelling, is_spoken = hotwords.spellings.get(label, " "), choices[0][0] != blank
                    steps = _extend_prefix(hotwords, prefix, spelling, not rank, is_spoken)
                for following, bonus in steps:
                    total, key = score - cost + weight * bonus, (following, label)
                    if key not in extended or total > extended[key][0]:
                        extended[key] = total, (frame, rank, history) if rank else history
        paths = _prune_paths(extended, margin)
    _, history = max(
        (path for (prefix, _), path in paths.items() if hotwords.can_end(prefix)),
        key=lambda path: path[0],
    )
    ranks = np.zeros(len(labels), np.int64)
    while history:
        frame, ranks[frame], history = history
    chosen = np.arange(len(labels)), ranks
    return labels[chosen].tolist(), np.exp(log_probs[chosen]).tolist()


def _extend_prefix(
    hotwords: Hotwords, prefix: str, spelling: str, is_best: bool, is_spoken: bool
) -> Iterator[tuple[str, float]]:
    """The prefixes that a token can lead to, with their bonuses. No phrase starts in silence."""
    bonuses, is_boundary = hotwords.kept_bonuses, prefix.endswith(" ")
    if len(prefix) > 1 and (longer := prefix + spelling.removeprefix(" " * is_boundary)) in bonuses:
        yield longer, bonuses[longer] - bonuses[prefix]
    is_inside_word = len(prefix) > 1 and not is_boundary and spelling[:1].isalnum()
    if hotwords.can_end(prefix) and not is_inside_word:
        start = " " + spelling.lstrip() if is_boundary else spelling
        if is_spoken and len(start) > 1 and start in bonuses:
            yield start, bonuses[start]
        if is_best:
            yield " " * spelling.endswith(" "), 0


def _prune_paths(paths: Paths, margin: float) -> Paths:
    """The paths outside a phrase always stay, since only they are sure to reach the end."""
    outside = {key: path for key, path in paths.items() if len(key[0]) <= 1}
    floor = max(score for score, _ in outside.values()) - margin
    ranked = sorted((x for x in paths.items() if x[1][0] >= floor), key=lambda x: -x[1][0])
    return outside | dict(ranked[:MAX_PATHS])


def _find_top_labels(logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The best labels and their log-probabilities, each [frames, MAX_LABELS], the best first."""
    count, rows = min(MAX_LABELS, logits.shape[1]), np.arange(len(logits))[:, None]
    labels = np.argpartition(logits, -count)[:, -count:]
    labels = labels[rows, np.argsort(-logits[rows, labels])]
    scores = logits - logits[rows, labels[:, :1]]
    return labels, scores[rows, labels] - np.log(np.exp(scores).sum(1, keepdims=True))
