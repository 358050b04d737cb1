"""Segment a long recording at its pauses, for a decoder that is trained on single sentences."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from prob_sparse_conformer.standalone.greedy import Token

WHOLE_SECONDS = 40  # on anything longer a beam search is slow, and attention loses its alignment
SEGMENT_SECONDS = 15  # at most; about what models are trained on
QUIET_FRACTION = 0.2  # of a recording's frames; speech has at least this many pauses and closures


class GreedyPass(NamedTuple):
    """The result of greedy decoding of a whole recording, which shows where its pauses are."""

    tokens: list[Token]
    space: int | None  # the id of the token between words, which may lie inside a pause
    frame_count: int  # of the encoder's output
    hop: int  # samples from one of those frames to the next


def segment_by_tokens(
    run_greedy_pass: Callable[[np.ndarray], GreedyPass], sample_rate: int, samples: np.ndarray
) -> list[slice]:
    """Each segment is encoded anew, since an attention decoder looks for an utterance's ends."""
    if len(samples) <= WHOLE_SECONDS * sample_rate:
        return [slice(0, len(samples))]
    tokens, space, frame_count, hop = run_greedy_pass(samples)
    spoken = [token for token in tokens if token.id != space]
    cuts = find_cuts(spoken, frame_count, round(SEGMENT_SECONDS * sample_rate / hop))
    starts = [token.start for token in spoken]
    return [
        slice(start * hop, end * hop if end < frame_count else len(samples))
        for start, end in pairwise(cuts)
        if bisect_left(starts, start) < bisect_left(starts, end)  # a token starts in it
    ]


def run_loudness_pass(samples: np.ndarray, hop: int) -> GreedyPass:
    """For a model with no greedy decoder: every frame but the quietest counts as a token."""
    frames = samples[: len(samples) // hop * hop].reshape(-1, hop)
    power = np.einsum("ij,ij->i", frames, frames)
    loud = np.flatnonzero(power >= np.quantile(power, QUIET_FRACTION)).tolist()
    return GreedyPass([Token(0, frame, frame + 1) for frame in loud], None, len(frames), hop)


def find_cuts(tokens: Sequence[Token], frame_count: int, max_frames: int) -> list[int]:
    """Frames to cut at, from 0 to `frame_count`, so that no segment exceeds `max_frames`."""
    distances = [0] * frame_count  # from the nearest token
    edges = [Token(-1, 0, 0), *tokens, Token(-1, frame_count, frame_count)]
    for before, after in pairwise(edges):
        for frame in range(before.end, after.start):
            distances[frame] = min(frame - before.end + 1, after.start - frame)
    cuts, min_frames = [0], max_frames // 8
    while frame_count - cuts[-1] > max_frames:
        choices = range(cuts[-1] + min_frames, min(cuts[-1] + max_frames, frame_count - min_frames))
        cuts.append(max(reversed(choices), key=distances.__getitem__))
    return [*cuts, frame_count]
