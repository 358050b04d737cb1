"""Greedy search for CTC, for a plain transducer, and for a token-and-duration transducer (TDT).

The caller scores the frames and chooses their labels, in PyTorch or in ONNX Runtime.
"""

from collections.abc import Callable, Iterable, Sequence
from itertools import groupby, islice
from typing import Any, NamedTuple

LOOK_AHEAD = 8  # frames scored in one step; a TDT scores one, since it skips blanks by itself
MAX_TOKENS_PER_FRAME = 10  # a TDT that keeps choosing a duration of 0 is then moved on

Choice = tuple[int, float, int]  # a frame's best label, its probability, and the frames to step


class Token(NamedTuple):
    """A vocabulary entry, emitted in the encoder frames from `start` up to `end`."""

    id: int
    start: int
    end: int
    confidence: float = 1.0  # the probability that the model gave it


class Hypothesis(NamedTuple):
    tokens: list[Token]
    score: float = 0.0  # of a beam search
    is_finished: bool = True  # false if a beam search did not reach the end of its sentence
    sources: tuple[Any, ...] = ()  # a toolkit's own result for each segment, if it did the search

    @classmethod
    def from_ids(cls, ids: Iterable[int], score: float, sources: tuple[Any, ...]) -> "Hypothesis":
        """For a toolkit's search, whose tokens have no times."""
        return cls([Token(token_id, 0, 0) for token_id in ids], score, sources=sources)


NBest = list[Hypothesis]  # the best first


def search_ctc(labels: Iterable[int], probabilities: Sequence[float], blank: int) -> list[Token]:
    """A token for each run of frames with the same best label, except the runs of blanks."""
    tokens, end = [], 0
    for label, run in groupby(labels):
        start, end = end, end + len(list(run))
        if label != blank:
            tokens.append(Token(label, start, end, max(probabilities[start:end])))
    return tokens


def skip_prompt(tokens: Iterable[Token], prompt_frames: int) -> list[Token]:
    """Count the frames of `tokens` from the end of the prompt, where the audio starts."""
    return [
        x._replace(start=max(x.start - prompt_frames, 0), end=max(x.end - prompt_frames, 0))
        for x in tokens
    ]


def search_transducer(
    predict: Callable[[dict[int, int]], None],
    choose: Callable[[dict[int, int]], Iterable[Iterable[Choice]]],
    lengths: Sequence[int],
    blank: int,
) -> list[list[Token]]:
    """The tokens of a batch of utterances, each of which is known by its row in `lengths`.

    `predict({row: label})` advances those rows' predictors, which have already been given a blank.
    `choose({row: frame})` gives each of those rows the choices for one or more frames from that
    frame on. They are valid up to the first that is not a blank, which changes the predictor.
    """
    tokens: list[list[Token]] = [[] for _ in lengths]
    frames = {row: 0 for row, length in enumerate(lengths) if length}
    emitted: dict[int, int] = {}
    while frames:
        if emitted:
            predict(emitted)
        emitted = {}
        for row, choices in zip(frames, choose(frames), strict=True):
            for label, confidence, duration in islice(choices, lengths[row] - frames[row]):
                start = frames[row]
                if label == blank or _is_last_in_frame(tokens[row], start):
                    duration = max(duration, 1)
                frames[row] = min(start + duration, lengths[row])
                if label != blank:
                    tokens[row].append(Token(label, start, frames[row], confidence))
                    emitted[row] = label
                    break
        frames = {row: frame for row, frame in frames.items() if frame < lengths[row]}
    return tokens


def _is_last_in_frame(tokens: Sequence[Token], frame: int) -> bool:
    """Whether one more token is the last that `frame` may have."""
    before = MAX_TOKENS_PER_FRAME - 1
    return len(tokens) >= before and tokens[-before].start == frame
