"""Our transducer beam search beside the default searches of both toolkits."""

import pytest
import torch
from espnet2.asr.decoder.transducer_decoder import TransducerDecoder
from espnet2.asr.transducer.beam_search_transducer import BeamSearchTransducer
from espnet2.asr_transducer.joint_network import JointNetwork
from espnet2.lm.seq_rnn_lm import SequentialRNNLM
from espnet2.lm.transformer_lm import TransformerLM
from funasr.models.transducer import beam_search_transducer as funasr
from funasr.models.transducer.rnnt_decoder import RNNTDecoder
from hypothesis import given, settings
from hypothesis import strategies as st

from prob_sparse_conformer.decoding.transducer import RecurrentTransducer
from prob_sparse_conformer.decoding.transducer_beam import TransducerBeamSearch
from prob_sparse_conformer.engine.heads import Head
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.models.espnet_searches import search_with_beam

SIZE, WIDTH, HIDDEN = 7, 5, 8
LANGUAGE_MODELS = {
    None: lambda: None,
    "rnn": lambda: SequentialRNNLM(SIZE, unit=4, nlayers=1).eval(),
    "transformer": lambda: TransformerLM(SIZE, None, 4, 4, 1, 4, 1).eval(),
}
CASES = {
    "frames": st.integers(0, 12),
    "rnn_type": st.sampled_from(["lstm", "gru"]),
    "layers": st.integers(1, 2),
    "blank_bias": st.sampled_from([0, 1.5, 9]),
    "score_norm": st.booleans(),
    "seed": st.integers(0, 1000),
}


def make_joint(blank_bias):
    joint = JointNetwork(SIZE, WIDTH, HIDDEN, 6).requires_grad_(False)
    joint.lin_dec.weight *= 10  # so that a wrong state changes the tokens
    joint.lin_out.weight *= 3
    joint.lin_out.bias[0] += blank_bias
    return joint


def assert_same_hypotheses(actual, expected):
    assert [hypothesis.yseq for hypothesis in actual] == [
        hypothesis.yseq for hypothesis in expected
    ]
    scores = [float(hypothesis.score) for hypothesis in expected]
    assert [hypothesis.score for hypothesis in actual] == pytest.approx(scores, abs=1e-4)


@settings(max_examples=80)
@given(
    **CASES,
    beam_size=st.integers(2, 9),
    nbest=st.sampled_from([1, 3, 999]),
    lm=st.sampled_from([None, *LANGUAGE_MODELS]),
    lm_weight=st.sampled_from([0, 0.3, 1.5]),
)
@torch.no_grad()
def test_nbest_list_matches_espnet(frames, rnn_type, layers, blank_bias, seed, lm, **options):
    torch.manual_seed(seed)
    predictor, joint = TransducerDecoder(SIZE, rnn_type, layers, HIDDEN), make_joint(blank_bias)
    stock = BeamSearchTransducer(predictor, joint, lm=LANGUAGE_MODELS[lm](), **options)
    head = Head(RecurrentTransducer(predictor.embed, predictor.decoder, joint), encoder=None)
    encoded = torch.randn(frames, WIDTH)
    assert_same_hypotheses(search_with_beam(stock, head, encoded), stock(encoded))


@settings(max_examples=30)
@given(**CASES, beam_size=st.integers(1, SIZE))
@torch.no_grad()
def test_hypotheses_match_funasr(frames, rnn_type, layers, blank_bias, seed, **options):
    torch.manual_seed(seed)
    predictor, joint = RNNTDecoder(SIZE, 4, HIDDEN, rnn_type, layers), make_joint(blank_bias)
    search = TransducerBeamSearch(
        RecurrentTransducer(predictor.embed, predictor.rnn, joint), blank=0, **options
    )
    stock = funasr.BeamSearchTransducer(predictor, joint, nbest=999, **options)
    encoded = torch.randn(frames, WIDTH)
    assert_same_hypotheses(search(encoded), stock(encoded))


@pytest.mark.parametrize("options", [{"score_norm_during": True}, {"lm_weight": -0.1}])
@torch.no_grad()
def test_espnets_search_is_kept_where_a_step_can_raise_a_score(options):
    predictor, joint = TransducerDecoder(SIZE, hidden_size=HIDDEN), make_joint(4)
    stock = BeamSearchTransducer(predictor, joint, 2, LANGUAGE_MODELS["rnn"](), **options)
    encoded = torch.randn(3, WIDTH)
    assert_same_hypotheses(search_with_beam(stock, None, encoded), stock(encoded))


@torch.no_grad()
def test_nan_weight_raises_model_error():
    predictor, joint = TransducerDecoder(SIZE, hidden_size=HIDDEN), make_joint(0)
    predictor.embed.weight[1:] = torch.nan
    transducer = RecurrentTransducer(predictor.embed, predictor.decoder, joint)
    with pytest.raises(ModelError, match="the transducer's output has values that are NaN"):
        TransducerBeamSearch(transducer, blank=0, beam_size=3)(torch.randn(4, WIDTH))
