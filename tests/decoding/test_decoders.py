"""`Decoder.decode` on padded batches: its tokens, its score hook, and its reads of the device."""

from dataclasses import dataclass

import pytest
import torch
from espnet2.asr.decoder.transducer_decoder import TransducerDecoder as Predictor
from espnet2.asr.transducer.beam_search_transducer import BeamSearchTransducer
from espnet2.asr_transducer.joint_network import JointNetwork
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode

from prob_sparse_conformer.decoding.base import EncodedBatch
from prob_sparse_conformer.decoding.beam import align_labels
from prob_sparse_conformer.decoding.ctc import SLICE_FRAMES, CtcDecoder
from prob_sparse_conformer.decoding.options import DecodingOptions
from prob_sparse_conformer.decoding.transducer import RecurrentTransducer, TransducerDecoder
from prob_sparse_conformer.errors import OptionError
from prob_sparse_conformer.models.load import load_model
from prob_sparse_conformer.standalone.greedy import Token
from speech import RATE, SAMPLE_TEXT, say

SIZE, WIDTH = 6, 5
CTC = CtcDecoder(nn.Identity, blank=0)


def decode(decoder, rows, **options):
    """The padding is NaN, so a decoder that reads it fails."""
    frames = pad_sequence(rows, batch_first=True, padding_value=torch.nan)
    results = decoder.decode(EncodedBatch(frames, list(map(len, rows))), DecodingOptions(**options))
    return [best.tokens for [best] in results]


def get_positions(results):
    return [[token[:3] for token in tokens] for tokens in results]


@torch.no_grad()
def build_transducer(rnn_type="lstm", layers=1, blank_bias=0.3, durations=()):
    """Our decoder, and the ESPnet modules that it runs."""
    predictor = Predictor(SIZE, rnn_type, layers, 8)
    joint = JointNetwork(SIZE + len(durations), WIDTH, 8, 7)
    joint.lin_dec.weight *= 10  # so that a wrong state changes the tokens
    joint.lin_out.bias[0] += blank_bias
    head = RecurrentTransducer(predictor.embed, predictor.decoder, joint)
    return TransducerDecoder(lambda: head, 0, durations), predictor, joint


def test_ctc_merges_repeats_and_drops_blanks():
    rows = [[0, 1, 1, 0, 1, 2, 2], [], [2] * (SLICE_FRAMES + 1)]
    assert decode(CTC, [99 * torch.eye(4)[labels] for labels in rows]) == [
        [(1, 1, 3, 1), (1, 4, 5, 1), (2, 5, 7, 1)],
        [],
        [(2, 0, SLICE_FRAMES + 1, 1)],
    ]


def test_ctc_confidence_is_the_probability_of_the_best_frame():
    probabilities = torch.tensor([[0.1, 0.6, 0.3], [0.1, 0.8, 0.1], [0.3, 0.3, 0.4]])
    [tokens] = decode(CTC, [probabilities.log()])
    assert [token.confidence for token in tokens] == pytest.approx([0.8, 0.4])


@settings(max_examples=40)
@given(
    lengths=st.lists(st.integers(0, 40), min_size=1, max_size=5),
    rnn_type=st.sampled_from(["lstm", "gru"]),
    layers=st.integers(1, 3),
    blank_bias=st.sampled_from([-9, 0.3, 0.8, 9]),
    seed=st.integers(0, 1000),
)
@torch.no_grad()
def test_transducer_tokens_match_espnets_greedy_search(lengths, seed, **conf):
    torch.manual_seed(seed)
    decoder, predictor, joint = build_transducer(**conf)
    rows = [torch.randn(length, WIDTH) for length in lengths]
    stock = BeamSearchTransducer(predictor, joint, beam_size=1)
    assert [[token.id for token in tokens] for tokens in decode(decoder, rows)] == [
        stock(encoded)[0].yseq[1:] for encoded in rows
    ]


class ReadCounter(TorchFunctionMode):
    """Counts the calls that would wait for a GPU. A tensor from `cpu()` is free to read."""

    READS = ("tolist", "item", "cpu", "numpy", "__bool__", "__int__", "__float__", "__index__")

    def __init__(self):
        super().__init__()
        self.count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += function.__name__ in self.READS
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("durations", [(), (0, 1, 2)], ids=["transducer", "tdt"])
def test_transducer_reads_do_not_grow_with_the_batch(durations):
    decoder, row = build_transducer(durations=durations)[0], torch.randn(30, WIDTH)
    with ReadCounter() as single:
        expected = decode(decoder, [row])
    with ReadCounter() as batched:
        actual = decode(decoder, [row] * 32)
    assert get_positions(actual) == get_positions(expected) * 32
    assert 0 < batched.count == single.count


@dataclass(frozen=True)
class CountingHook:
    """Makes the n-th token of each utterance 1 + n % 3."""

    def rescore(self, log_probs, states):
        assert log_probs.exp().sum(2).allclose(torch.ones(()))
        return log_probs + 1e4 * nn.functional.one_hot(1 + states % 3, log_probs.size(2))[:, None]

    def advance(self, states, labels):
        assert labels.equal(1 + states % 3)
        return states + 1


@pytest.mark.parametrize("durations", [None, (), (0, 1, 2)], ids=["ctc", "transducer", "tdt"])
def test_score_hook_chooses_the_tokens_with_a_state_for_each_utterance(durations):
    decoder = CTC if durations is None else build_transducer("lstm", 1, -1, durations)[0]
    rows = [torch.randn(length, WIDTH) for length in (40, 0, 25, 33)]
    results = decode(decoder, rows, score_hook=CountingHook())
    assert all(len(results[index]) > 3 for index in (0, 2, 3))
    for tokens in results:
        assert [token.id for token in tokens] == [1 + n % 3 for n in range(len(tokens))]
    alone = [decode(decoder, [row], score_hook=CountingHook())[0] for row in rows]
    assert get_positions(results) == get_positions(alone)


def test_score_hook_keeps_blanks_and_reports_the_models_own_confidence():
    probabilities = torch.tensor([[0.1, 0.3, 0.6, 0], [0.9, 0.1, 0, 0], [0.1, 0, 0.7, 0.2]])
    [tokens] = decode(CTC, [probabilities.log()], score_hook=CountingHook())
    assert tokens == [(1, 0, 1, pytest.approx(0.3)), (2, 2, 3, pytest.approx(0.7))]


@pytest.mark.parametrize("name", ["transducer-latest", "hybrid-legacy"])
def test_options_apply_to_one_call_only(tiny_models, name):
    model, speech = load_model(str(tiny_models / name)), say()[0]
    greedy, beam = model.recognizer(), model.recognizer("beam")
    hooked = DecodingOptions(score_hook=CountingHook())
    assert greedy.transcribe(speech, hooked)[0].text != SAMPLE_TEXT
    assert greedy.transcribe(speech)[0].text == SAMPLE_TEXT

    [nbest] = beam.decode([speech[:RATE]], DecodingOptions(beam_size=4, nbest=3))
    assert len({hypothesis.score for hypothesis in nbest}) == 3
    assert len(beam.decode([speech[:RATE]], beam.options)[0]) == 1


@pytest.mark.parametrize("options", [{"beam_size": 0}, {"nbest": 1.5}, {"ctc_weight": 2}], ids=str)
def test_invalid_option_is_named(options):
    with pytest.raises(OptionError, match=f"{next(iter(options))} must be"):
        DecodingOptions(**options)


@pytest.mark.parametrize(
    ("labels", "starts"),
    [([1, 2, 3], [0, 10, 20]), ([1, 3], [0, 20]), ([1, 9, 3, 9], [0, 10, 20, 20]), ([], [])],
)
def test_beam_labels_take_the_greedy_times(labels, starts):
    tokens = align_labels(labels, [Token(1, 0, 1), Token(2, 10, 11), Token(3, 20, 21)])
    assert [(token.id, token.start) for token in tokens] == list(zip(labels, starts, strict=True))


def test_beam_label_that_greedy_decoding_rejected_has_low_confidence():
    tokens = align_labels([1, 9], [Token(1, 0, 1, 0.9), Token(2, 10, 11, 0.7)])
    assert [token.confidence for token in tokens] == pytest.approx([0.9, 0.3])
