"""Refuse an utterance whose unbounded attention would take hours, or more memory than there is."""

import os

from prob_sparse_conformer.attention.options import SparseOptions
from prob_sparse_conformer.errors import InputError

MAX_KEYS = 30_000  # per query: 20 minutes at 40 ms a frame
BYTES_PER_SCORE = 16  # in float32: by distance (two), with content, and as a weight
ADVICE = "set max_context (the default is 256), or cut the recording"


def check_attention_cost(options: SparseOptions, frames: int, maps_on_cpu: int) -> None:
    """`maps_on_cpu` counts the attention maps held whole and at once in main memory.

    A GPU that runs out says so at once, but a CPU process swaps or is killed.
    """
    keys = frames if options.max_context is None else min(frames, 2 * options.max_context)
    setting = f"max_context: {options.max_context or 'null'}"
    if keys > MAX_KEYS:
        raise InputError(
            f"{frames:,} encoder frames are too many for {setting}, whose cost grows with the "
            f"square of the length (the limit is {MAX_KEYS:,}); {ADVICE}"
        )
    if maps_on_cpu and hasattr(os, "sysconf"):  # Windows has none, and fails the allocation itself
        required_gib = maps_on_cpu * options.get_quota(frames) * keys * BYTES_PER_SCORE / 2**30
        if required_gib > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30:
            raise InputError(
                f"a batch of {frames:,} encoder frames needs about {required_gib:.0f} GiB with "
                f"{setting}, more than this machine has; use a smaller batch, {ADVICE}"
            )
