"""Segmentation, and how the pipeline joins the results of segments."""

from itertools import pairwise

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from prob_sparse_conformer.standalone.greedy import Hypothesis, search_ctc
from prob_sparse_conformer.standalone.pipeline import UNFINISHED, Pipeline
from prob_sparse_conformer.standalone.segmentation import find_cuts
from prob_sparse_conformer.standalone.sound import Sound
from speech import RATE, say

PIECES = ["<blank>", "a", "b", "<space>"]


def find_ctc_cuts(labels, max_frames):
    return find_cuts(search_ctc(labels, [1.0] * len(labels), blank=0), len(labels), max_frames)


@given(st.lists(st.integers(0, 2), max_size=200))
def test_cuts_cover_every_frame_in_bounded_segments(labels):
    cuts = find_ctc_cuts(labels, max_frames=16)
    assert (cuts[0], cuts[-1]) == (0, len(labels))
    assert all(0 <= end - start <= 16 for start, end in pairwise(cuts))


def test_cut_is_in_the_middle_of_the_longest_pause():
    labels = [1] * 10 + [0] * 2 + [1] * 3 + [0] * 5 + [1] * 50
    assert find_ctc_cuts(labels, max_frames=64) == [0, 17, 70]


def test_segments_are_joined_rank_by_rank():
    results = [
        [Hypothesis.from_ids([1], -1, ("first",)), Hypothesis.from_ids([2, 3], -2, ("second",))],
        [],
        [Hypothesis.from_ids([2], -4, ("last",))],
    ]
    segments = [slice(n * RATE, (n + 1) * RATE) for n in range(3)]
    pipeline = Pipeline(lambda waveforms: results, PIECES, RATE, segment=lambda samples: segments)
    sounds = [Sound(np.zeros(RATE, np.float32), RATE), Sound(say()[0], RATE, warnings=["damaged"])]
    silent, spoken = pipeline.run(sounds)
    assert silent.hypotheses == [Hypothesis([])]
    assert [([t.id for t in h.tokens], h.score, h.sources) for h in spoken.hypotheses] == [
        ([1, 3, 2], -5, ("first", "last")),
        ([2, 3, 2], -6, ("second", "last")),
    ]
    assert spoken.warnings == ["damaged", f"{UNFINISHED} from 1.0 s on"]
