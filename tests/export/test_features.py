"""The graph of the features and the joiners, against the toolkits' own."""

import io

import onnx
import onnx_ir as ir
import pytest
import sentencepiece
import torch
from funasr.frontends.wav_frontend import WavFrontend
from funasr.models.normalize.utterance_mvn import UtteranceMVN as FunasrMVN
from funasr.utils.postprocess_utils import sentence_postprocess
from hypothesis import given, settings
from hypothesis import strategies as st

from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.export.features import SLICE_FRAMES, build_features_graph
from prob_sparse_conformer.export.sessions import Session
from prob_sparse_conformer.export.standalone import find_joiner
from prob_sparse_conformer.features.log_mel import EspnetLogMel, ParakeetLogMel, make_mel_filters
from prob_sparse_conformer.features.normalization import GlobalMVN, ParakeetMVN, UtteranceMVN
from prob_sparse_conformer.features.pipeline import Features
from prob_sparse_conformer.models.funasr.build import wrap_features
from prob_sparse_conformer.models.probes import compute_relative_error
from prob_sparse_conformer.standalone.text import (
    JOINERS,
    join_funasr,
    read_pieces,
    to_text,
    write_pieces,
)
from prob_sparse_conformer.standalone.vocabulary import Vocabulary
from speech import RATE, SAMPLE_TEXT, room_noise, say

RECORDING = torch.from_numpy(say()[0]).repeat(3)[: 15 * RATE] + torch.from_numpy(room_noise(15))


def make_espnet(normalize, peak=None, **conf):
    frontend = EspnetLogMel(**conf)
    frontend.logmel.melmat.copy_(make_mel_filters(frontend.fs, frontend.n_fft, frontend.size))
    if isinstance(normalize, GlobalMVN):
        normalize.mean.normal_()
        normalize.std.uniform_(1, 2)
    return Features(frontend, normalize, frontend.fs, frontend.hop, frontend.size, peak)


def make_kaldi(normalize=None, has_cmvn=False, **conf):
    frontend = WavFrontend(dither=0.0, **conf)
    frontend.cmvn = torch.rand(2, frontend.output_size() + 1) if has_cmvn else None
    return wrap_features(frontend, normalize)


CASES = {
    "parakeet": lambda: wrap_features(ParakeetLogMel(feature_size=128), ParakeetMVN()),
    "espnet": lambda: make_espnet(UtteranceMVN()),
    "global": lambda: make_espnet(GlobalMVN(80), peak=1, win_length=400, hop_length=160),
    "global means": lambda: make_espnet(
        GlobalMVN(80, norm_vars=False), center=False, normalized=True
    ),
    "odd sizes": lambda: make_espnet(
        UtteranceMVN(False, True), n_fft=400, win_length=301, window=None
    ),
    "stacked": lambda: make_kaldi(has_cmvn=True, lfr_m=7, lfr_n=6),
    "unsnipped": lambda: make_kaldi(
        FunasrMVN(True, True), snip_edges=False, window="povey", lfr_m=4
    ),
    "8 kHz": lambda: make_kaldi(FunasrMVN(False, True), fs=8000, n_mels=40, window="blackman"),
    "unscaled": lambda: make_kaldi(FunasrMVN(), upsacle_samples=False, window="hanning", lfr_n=3),
}


@pytest.mark.parametrize("case", CASES)
def test_features_graph_matches_the_frontend_at_any_length(case):
    features = CASES[case]()
    proto = ir.to_proto(build_features_graph(features))
    onnx.checker.check_model(proto, full_check=True)
    session, edge = Session(proto.SerializeToString()), SLICE_FRAMES * features.hop
    for count in (RATE // 10, edge - 1, edge, edge + 239, edge + 400, len(RECORDING)):
        actual, expected = session(RECORDING[:count])["features"], features(RECORDING[:count])
        assert actual.shape == expected.shape
        assert compute_relative_error(actual, expected) < 1e-4


@settings(max_examples=1000)
@given(st.lists(st.sampled_from([*"你好7ab'-é", "he@@", "llo", "it's", "<unk>"]), max_size=8))
def test_funasr_joiner_matches_sentence_postprocess(pieces):
    assert join_funasr(pieces).strip() == sentence_postprocess(pieces)[0]


def test_sentencepiece_joiner_decodes_bytes_and_special_pieces():
    proto = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([SAMPLE_TEXT]),
        model_writer=proto,
        vocab_size=284,
        byte_fallback=True,
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(model_proto=proto.getvalue())
    pieces = [*model.encode_as_pieces("THE 河 RIVER é"), "<unk>", "</s>"]
    vocabulary = Vocabulary(model.id_to_piece(list(range(284))), model.decode_pieces, blank=1)
    assert to_text(pieces, find_joiner(vocabulary, "espnet"), "espnet") == "THE 河 RIVER é \u2047"


@pytest.mark.parametrize("name", JOINERS)
def test_find_joiner_identifies_a_tokenizer_by_its_output(name):
    pieces = ["<blank>", "<unk>", "<space>", "▁a", "b@@", "c", "你"]
    assert find_joiner(Vocabulary(pieces, JOINERS[name], 0), "espnet") == name
    with pytest.raises(ModelError, match="cannot join pieces"):
        find_joiner(Vocabulary(pieces, "-".join, 0), "espnet")


def test_write_pieces_writes_one_line_per_piece(tmp_path):
    write_pieces(["▁a", " ", "b 2", "\n", "\u2028", ""], tmp_path / "tokens.txt")
    assert read_pieces(tmp_path / "tokens.txt") == ["▁a", " ", "b 2", " ", "\u2028", ""]
