"""Queries, keys and values, split into heads."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor


class Heads(NamedTuple):
    """Both queries are already scaled by 1 / sqrt(d), and have their position bias added."""

    query: Tensor  # [B, H, T, d]
    key: Tensor  # [B, H, T, d]
    value: Tensor  # [B, H, T, d]
    position_query: Tensor | None  # [B, H, T, e]; None under absolute positions

    def map_queries(self, transform: Callable[[Tensor], Tensor]) -> "Heads":
        """The same keys and values, with `transform` applied to both kinds of query."""
        position_query = None if self.position_query is None else transform(self.position_query)
        return Heads(transform(self.query), self.key, self.value, position_query)


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[B, T, D] to [B, H, T, d]."""
    return x.unflatten(2, (heads, -1)).transpose(1, 2)
