"""The options of prob-sparse attention, their limits, and the named presets."""

from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from fractions import Fraction
from typing import Any

from prob_sparse_conformer.common.checks import is_number, require, require_choice, require_count
from prob_sparse_conformer.common.slicing import Count, ceil_div, round_up

CHUNK_FRAMES = 128  # larger chunks make fewer, fuller matrix products, but overshoot the context
MIN_DENSE_BELOW = 256  # of `auto`: sparse attention is slower on fewer frames, in any model


@dataclass(frozen=True)
class SparseOptions:
    """What docs/options.md describes. Counts are in encoder frames."""

    sparse_rate: float = 0.125
    sample_factor: float = 5
    share_layers: int = 4
    selection: str = "kl"
    lazy: str = "pooled"
    near_frames: int = 64
    pool_frames: int = 32
    max_context: int | None = 256
    dense_below: Any = "auto"  # an encoder resolves it, so its backends always read an int
    precision: str = "auto"

    def __post_init__(self) -> None:
        rate, factor = self.sparse_rate, self.sample_factor
        require("sparse_rate", rate, is_number(rate) and 0 < rate <= 1, "a number in (0, 1]")
        require("sample_factor", factor, is_number(factor) and factor > 0, "a number above 0")
        require_choice("selection", self.selection, ("kl", "random"))
        require_choice("lazy", self.lazy, ("pooled", "value"))
        require_choice("precision", self.precision, ("auto", "fp32", "bf16", "int8"))
        require_count("share_layers", self.share_layers, minimum=1)
        require_count("near_frames", self.near_frames, minimum=0)
        require_count("pool_frames", self.pool_frames, minimum=1)
        require(
            "max_context",
            self.max_context,
            self.max_context is None or (type(self.max_context) is int and self.max_context > 0),
            "a whole number of at least 1, or null for the whole utterance",
        )
        require(
            "dense_below",
            self.dense_below,
            self.dense_below == "auto" or (type(self.dense_below) is int and self.dense_below >= 0),
            "a whole number of at least 0, or auto",
        )
        # Computed here, because `torch.compile` cannot trace a Fraction.
        fraction = max(Fraction(rate).limit_denominator(10**6), Fraction(1, 10**6))
        object.__setattr__(self, "_rate", fraction.as_integer_ratio())

    def resolve(self, auto_dense_below: int) -> "SparseOptions":
        """Return these options with a model's own value in place of `dense_below: auto`."""
        return replace(self, dense_below=auto_dense_below) if self.dense_below == "auto" else self

    @property
    def rate_fraction(self) -> tuple[int, int]:
        """The numerator and the denominator of `sparse_rate`."""
        return self._rate  # type: ignore[attr-defined]

    @property
    def is_exact(self) -> bool:
        """Whether attention is the stock encoder's at every length."""
        return self.sparse_rate == 1 and self.max_context is None

    def is_exact_at(self, frames: int) -> bool:
        """Whether up to `frames` frames, every query is active and sees every key."""
        is_dense = self.sparse_rate == 1 or frames < self.dense_below
        return is_dense and (self.legacy_frames is None or frames <= self.legacy_frames)

    @property
    def context_chunks(self) -> int:
        """Chunks seen on each side of a query's own. Unbounded, the utterance is one chunk."""
        return ceil_div(self.max_context or 0, CHUNK_FRAMES)

    @property
    def chunk_frames(self) -> int:
        """Frames in a chunk under bounded context: whole pools that cover the bound."""
        assert self.max_context is not None
        return round_up(ceil_div(self.max_context, self.context_chunks), self.pool_frames)

    @property
    def near_pools(self) -> int:
        """Pools on each side of its own whose keys a lazy query sees one by one."""
        return ceil_div(self.near_frames, self.pool_frames)

    @property
    def legacy_frames(self) -> int | None:
        """The cap on an utterance's length, as legacy positions use it."""
        return None if self.max_context is None else (self.context_chunks + 1) * self.chunk_frames

    def get_quota(self, frames: Count) -> Count:
        """ceil(sparse_rate * frames), in integers: as floats, 0.55 * 100 would give 56."""
        numerator, denominator = self.rate_fraction
        return ceil_div(frames * numerator, denominator)


OPTION_NAMES = tuple(field.name for field in fields(SparseOptions))

PRESETS = {
    "default": SparseOptions(),
    "exact": SparseOptions(sparse_rate=1.0, max_context=None),
    "paper": SparseOptions(
        sparse_rate=0.5, lazy="value", share_layers=4, max_context=None, dense_below=0
    ),
}


def split_options(conf: Mapping[str, Any]) -> tuple[SparseOptions, dict[str, Any]]:
    """Split an `encoder_conf` into our options and the stock Conformer's."""
    sparse = {name: value for name, value in conf.items() if name in OPTION_NAMES}
    return SparseOptions(**sparse), {name: conf[name] for name in conf if name not in sparse}
