"""The automaton that gives a token a bonus for continuing a hotword.

After Andrusenko et al., "TurboBias" (arXiv 2508.07014): a prefix of a phrase earns a bonus, which
is refunded if the phrase is abandoned. Here the trie holds characters and a token spans several,
so every segmentation and capitalisation of a phrase matches, and no tokenizer is needed.

A pattern is a phrase between two spaces, and a state is a prefix of a pattern. In shapes, S counts
states, E edges and V tokens.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple
from unicodedata import east_asian_width

import numpy as np

# Chosen on LibriSpeech dev-clean. With more, a listed word replaces its own inflections.
BONUS_PER_LETTER, MAX_BONUS_LETTERS = 1.4, 6
MAX_BONUS = BONUS_PER_LETTER * MAX_BONUS_LETTERS
BOUNDARY, UNMATCHED = 0, 1  # the states between words, and inside a word that starts no pattern


class Tables(NamedTuple):
    """NumPy arrays, or tensors on one device. The methods have fixed shapes and read no value."""

    root_targets: Any  # [2, V]: the transitions of `BOUNDARY` and `UNMATCHED`, which are dense
    root_bonuses: Any
    roots: Any  # [S]: which of those two a state falls back on
    suffixes: (
        Any  # [depth, S]: a state's suffixes that are states, the shortest first and itself last
    )
    refunds: Any  # [S]: the bonus that a state has earned since it last completed a phrase
    first_edges: Any  # [S]; each state has an edge for the blank
    last_edges: Any
    edge_range: Any  # from 0 to the maximum number of edges of a state
    labels: Any  # [E]
    targets: Any
    bonuses: Any

    def compute_bonuses(self, states: Any) -> Any:
        """[B] -> what each token adds to the score [B, V]. The blank's is that of ending there."""
        bonuses = self._expand_rows(states, self.root_bonuses, self.bonuses)
        return bonuses - self.refunds[states][:, None]

    def advance(self, states: Any, labels: Any) -> Any:
        """The states [B] after `labels` [B]. A blank changes none."""
        targets = self._expand_rows(states, self.root_targets, self.targets)
        return targets[_enumerate_rows(states), labels]

    def _expand_rows(self, states: Any, root_values: Any, edge_values: Any) -> Any:
        """[B, V]. The edges of a longer suffix overwrite those of a shorter one."""
        values, rows = root_values[self.roots[states]], _enumerate_rows(states)[:, None]
        for sources in self.suffixes[:, states, None]:
            edges = (self.first_edges[sources] + self.edge_range).clip(max=self.last_edges[sources])
            values[rows, self.labels[edges]] = edge_values[edges]
        return values


def _enumerate_rows(states: Any) -> Any:
    """`arange(len(states))` in the library of `states`, and on its device."""
    return (states >= 0).cumsum(0) - 1


def is_spellable(pattern: str, spellings: Collection[str]) -> bool:
    ends = {1}
    for end in range(2, len(pattern) + 1):
        if any(start in ends for start, _ in _find_last_tokens(pattern[:end], spellings)):
            ends.add(end)
    return max(ends) >= len(pattern) - 1


def _find_last_tokens(prefix: str, spellings: Collection[str]) -> Iterator[tuple[int, str]]:
    """Each spelling that ends `prefix`, and the length before it. Two spaces count as one."""
    for start in reversed(range(len(prefix))):
        if (spelling := prefix[start:]) in spellings:
            yield start, spelling
            if spelling[0] == " ":
                yield start + 1, spelling


def compute_bonus(text: str) -> float:
    """The log-probability that `text` earns as a phrase or the start of one, at a weight of 1."""
    letters = text.replace(" ", "")[:MAX_BONUS_LETTERS]
    count = sum(3 if east_asian_width(x) == "W" else 1 for x in letters)  # a syllable counts as 3
    return BONUS_PER_LETTER * min(count, MAX_BONUS_LETTERS)


def compute_prefix_bonuses(patterns: Collection[str]) -> tuple[dict[str, float], dict[str, float]]:
    """What each prefix has earned, and how much of that it keeps for phrases that it completed."""
    earned, kept, kept_lengths = {" ": 0.0, "": 0.0}, {" ": 0.0, "": 0.0}, {" ": 0}
    for prefix in dict.fromkeys(x[:end] for x in patterns for end in range(2, len(x) + 1)):
        parent, is_complete = prefix[:-1], f"{prefix} " in patterns
        earned[prefix] = kept[parent] + compute_bonus(prefix[kept_lengths[parent] :])
        kept[prefix] = earned[prefix] if is_complete else kept[parent]
        kept_lengths[prefix] = len(prefix) if is_complete else kept_lengths[parent]
    return earned, kept


def build_tables(
    earned: Mapping[str, float],
    kept: Mapping[str, float],
    spellings: Mapping[int, str],
    token_count: int,
    blank: int,
) -> Tables:
    """`spellings` has the text of each token that has any, by its id."""
    states = {prefix: state for state, prefix in enumerate(earned)}

    def find_suffixes(text: str) -> list[int]:
        starts = (start for start, letter in enumerate(text) if letter == " ")
        return [states[text[start:]] for start in starts if text[start:] in states]

    root_targets = np.full((2, token_count), UNMATCHED)
    tokens = defaultdict(list)
    for token, spelling in spellings.items():
        tokens[spelling].append(token)
        for root, text in enumerate([" " + spelling.lstrip(), spelling]):
            root_targets[root, token] = [*find_suffixes(text), UNMATCHED][0]
    edges = [(state, blank, state) for state in states.values()]
    edges += (
        (states[prefix[:start]], token, states[prefix])
        for prefix in states
        for start, spelling in _find_last_tokens(prefix, tokens)
        if start > 1
        for token in tokens[spelling]
    )
    table = np.array(edges)
    sources, labels, targets = table[table[:, 0].argsort()].T.copy()
    edge_counts = np.bincount(sources)
    bonuses, kept_bonuses = (np.array([*x.values()], np.float32) for x in (earned, kept))
    chains = [[state, *filter(None, find_suffixes(prefix[1:]))] for prefix, state in states.items()]
    levels = reversed(range(max(map(len, chains))))
    return Tables(
        root_targets=root_targets,
        root_bonuses=bonuses[root_targets],
        roots=np.array([BOUNDARY if prefix[-1:] == " " else UNMATCHED for prefix in states]),
        suffixes=np.array([[x[min(level, len(x) - 1)] for x in chains] for level in levels]),
        refunds=bonuses - kept_bonuses,
        first_edges=edge_counts.cumsum() - edge_counts,
        last_edges=edge_counts.cumsum() - 1,
        edge_range=np.arange(edge_counts.max()),
        labels=labels,
        targets=targets,
        bonuses=np.where(labels == blank, 0, bonuses[targets] - kept_bonuses[sources]),
    )
