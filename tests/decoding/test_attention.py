"""Each toolkit's joint search gives the same hypotheses on our scorers as on its own."""

import pytest
import torch
from espnet2.asr.ctc import CTC
from espnet2.asr.decoder.transformer_decoder import TransformerDecoder
from espnet2.legacy.nets.batch_beam_search import BatchBeamSearch
from espnet2.legacy.nets.scorers.ctc import CTCPrefixScorer
from funasr.models.transformer import decoder as funasr_decoder
from funasr.models.transformer.scorers import ctc as funasr_ctc
from funasr.models.transformer.scorers.length_bonus import LengthBonus
from funasr.models.transformer.search import BeamSearch
from hypothesis import given, settings
from hypothesis import strategies as st

from prob_sparse_conformer.decoding.attention import LOG_ZERO, CtcPrefixScorer, run_joint_search
from prob_sparse_conformer.models.funasr.beam import StockBeamSearch

WIDTH = 12
SEARCHES = {
    "frames": st.sampled_from([17, 1, 2, 40]),
    "size": st.sampled_from([20, 7]),
    "beam_size": st.sampled_from([3, 1, 5]),
    "ctc_weight": st.sampled_from([0.3, 0, 0.9, 1]),
    "sharpness": st.sampled_from([1, 30]),
    "seed": st.integers(0, 999),
}


def build_ctc_head(size, sharpness, seed):
    torch.manual_seed(seed)
    head = CTC(size, WIDTH).eval()
    head.ctc_lo.weight *= sharpness
    return head


def assert_same_hypotheses(actual, expected):
    """But for hypotheses that CTC rules out, whose scores are the toolkits' rounding errors."""
    actual, expected = (
        [
            hypothesis
            for hypothesis in best[:3]
            if hypothesis.score > -1e6 and 0 not in hypothesis.yseq
        ]
        for best in (actual, expected)
    )
    assert [hypothesis.yseq.tolist() for hypothesis in actual] == [
        hypothesis.yseq.tolist() for hypothesis in expected
    ]
    scores = [float(hypothesis.score) for hypothesis in expected]
    assert [float(hypothesis.score) for hypothesis in actual] == pytest.approx(scores, abs=1e-3)
    for fast, stock_hypothesis in zip(actual, expected, strict=True):
        parts = {name: float(part) for name, part in stock_hypothesis.scores.items()}
        assert fast.scores == pytest.approx(parts, abs=1e-3)


@settings(max_examples=80)
@given(
    **SEARCHES,
    conf=st.sampled_from(
        [{}, {"qk_norm": True}, {"concat_after": True}, {"normalize_before": False}]
    ),
)
@torch.no_grad()
def test_joint_search_matches_espnet(frames, size, beam_size, ctc_weight, sharpness, seed, conf):
    ctc, encoded = build_ctc_head(size, sharpness, seed), torch.randn(frames, WIDTH)
    decoder = TransformerDecoder(size, WIDTH, 2, 16, 2, **conf).eval()
    search = BatchBeamSearch(
        {"decoder": decoder, "ctc": CTCPrefixScorer(ctc, size - 1)},
        {"decoder": 1 - ctc_weight, "ctc": ctc_weight},
        *(beam_size, size, size - 1, size - 1),
        pre_beam_score_key=None if ctc_weight == 1 else "full",
    )
    assert_same_hypotheses(run_joint_search(search, encoded), search(encoded))


@settings(max_examples=50)
@given(**SEARCHES, penalty=st.sampled_from([0, 0.5]))
@torch.no_grad()
def test_joint_search_matches_funasr(frames, size, beam_size, ctc_weight, sharpness, seed, penalty):
    ctc, encoded = build_ctc_head(size, sharpness, seed), torch.randn(frames, WIDTH)
    scorers = {
        "decoder": funasr_decoder.TransformerDecoder(size, WIDTH, 2, 16, 2).eval(),
        "ctc": funasr_ctc.CTCPrefixScorer(ctc, 2),
        "length_bonus": LengthBonus(size),
    }
    weights = {"decoder": 1 - ctc_weight, "ctc": ctc_weight, "length_bonus": penalty}
    stock, fast = (
        search_class(
            scorers, weights, beam_size, size, 1, 2, None, 1.5, None if ctc_weight == 1 else "full"
        )
        for search_class in (BeamSearch, StockBeamSearch)
    )
    assert_same_hypotheses(run_joint_search(fast, encoded), stock(encoded))


@given(st.lists(st.integers(1, 3), max_size=9), st.integers(1, 12), st.sampled_from([1, 100]))
@torch.no_grad()
def test_finished_hypothesis_score_matches_the_ctc_loss(labels, frames, sharpness):
    ctc, encoded, total = build_ctc_head(5, sharpness, 0), torch.randn(frames, WIDTH), 0.0
    scorer, sequence = CtcPrefixScorer(ctc, eos=4), torch.tensor([[4, *labels, 4]])
    parents = [scorer.batch_init_state(encoded)]
    for length in range(1, sequence.size(1)):
        scores, parents = scorer.batch_score_partial(sequence[:, :length], None, parents, encoded)
        total += scores[0, sequence[0, length]].item()
    loss = torch.nn.functional.ctc_loss(
        ctc.log_softmax(encoded[None])[0],
        sequence[0, 1:-1],
        [frames],
        [len(labels)],
        reduction="sum",
    )
    assert total == pytest.approx(max(-loss.item(), LOG_ZERO), rel=1e-4)
