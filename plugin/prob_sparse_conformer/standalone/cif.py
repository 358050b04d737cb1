"""Continuous integrate-and-fire (Dong and Xu, 2020), which divides frames among tokens."""

import numpy as np


def align_tokens(weights: np.ndarray) -> tuple[np.ndarray, list[int], list[int]]:
    """Return each frame's share [N, T] in each token, and the tokens' start and end frames.

    Token n takes the frames in which the running sum of `weights` goes from n to n + 1. Of the
    T + 1 weights, the last belongs to no frame: it may complete a last token.
    """
    sums = np.cumsum([0, *weights], dtype=np.float64).astype(np.float32)
    indices = np.arange(int(sums[-1] if weights[-1] else sums[-1].round()), dtype=np.float32)
    shares = np.diff((sums[:-1] - indices[:, None]).clip(0, 1))
    shares[indices + 1 > sums[-1]] = 0  # as in FunASR, if only rounding gave that token
    starts, ends = (
        np.searchsorted(sums[1:], indices + fraction).clip(max=len(weights) - 2)
        for fraction in (0.1, 0.9)  # the weight of a pause is small, but not zero
    )
    return shares, starts.tolist(), (ends + 1).tolist()
