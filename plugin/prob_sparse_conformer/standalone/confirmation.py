"""Take from a boosted greedy search only the hotwords that it completed at an acceptable cost.

A greedy search cannot take a token back, so a bonus for a prefix also damages words that merely
start alike. Here every other word stays as the search without a bonus gave it.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from itertools import accumulate, pairwise

from prob_sparse_conformer.standalone.automaton import compute_bonus
from prob_sparse_conformer.standalone.greedy import Token
from prob_sparse_conformer.standalone.hotwords import Hotwords

GREEDY_FACTOR = 1.5  # of the weight: the search has to commit before a phrase has its whole bonus


def relabel_token(token: Token, label: int, probability: float) -> Token:
    return token if label == token.id else token._replace(id=label, confidence=probability)


def confirm_hotwords(
    hotwords: Hotwords, weight: float, plain: Sequence[Token], boosted: Sequence[Token]
) -> list[Token]:
    """`plain`, with each hotword of `boosted` whose bonus outweighs its lower probability."""
    if not plain or [token.id for token in plain] == [token.id for token in boosted]:
        return list(plain)
    old_texts, new_texts = ([hotwords.spellings.get(x.id, "") for x in y] for y in (plain, boosted))
    old_starts, new_starts = _find_word_starts(old_texts), _find_word_starts(new_texts)
    frames = [plain[index].start for index in old_starts[:-1]]
    offsets = list(accumulate(map(len, new_texts)))

    def find_nearest_word(index: int) -> int:
        frame = boosted[index].start if index < len(boosted) else math.inf
        after = bisect_left(frames, frame)
        is_closer = 0 < after < len(frames) and frame - frames[after - 1] < frames[after] - frame
        return after - is_closer

    def compute_score(tokens: Sequence[Token], texts: Sequence[str]) -> float:
        matches = hotwords.find_matches("".join(texts))
        bonus = max((compute_bonus(written) for _, _, written in matches), default=0)
        return weight * bonus + sum(math.log(token.confidence or 1e-45) for token in tokens)

    tokens, cursor = list[Token](), 0
    for start, end, _ in hotwords.find_matches("".join(new_texts)):
        first = new_starts[bisect_right(new_starts, bisect_right(offsets, start)) - 1]
        stop = new_starts[bisect_right(new_starts, bisect_left(offsets, end))]
        # The boosted search may have skipped the next words, so only overlapping ones are replaced.
        last_word = min(find_nearest_word(stop), bisect_right(frames, boosted[stop - 1].start))
        old = slice(old_starts[find_nearest_word(first)], old_starts[last_word])
        new = slice(first, stop)
        if not cursor <= old.start < old.stop or "".join(old_texts[old]) == "".join(new_texts[new]):
            continue
        if compute_score(boosted[new], new_texts[new]) > compute_score(plain[old], old_texts[old]):
            tokens += [*plain[cursor : old.start], *boosted[new]]
            cursor = old.stop
    return [*tokens, *plain[cursor:]]


def _find_word_starts(texts: Sequence[str]) -> list[int]:
    """Token indices from 0 to `len(texts)`. A token that is only a space joins the next word."""
    pairs = enumerate(pairwise(texts), start=1)
    inner = [i for i, (x, y) in pairs if x != " " and (x.endswith(" ") or y.startswith(" "))]
    return [0, *inner, len(texts)]
