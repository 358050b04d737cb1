from dataclasses import astuple

import pytest
from espnet2.text.char_tokenizer import CharTokenizer
from funasr.utils.postprocess_utils import sentence_postprocess
from hypothesis import given
from hypothesis import strategies as st

from prob_sparse_conformer.standalone.greedy import Token
from prob_sparse_conformer.standalone.text import UNKNOWN_TOKEN
from prob_sparse_conformer.standalone.vocabulary import Vocabulary, _time_marked_words, _time_words

JOINERS = {
    "char": CharTokenizer().tokens2text,
    "funasr": lambda pieces: sentence_postprocess(pieces)[0],
    "bpe": lambda pieces: "".join(pieces).replace("▁", " ").replace("<unk>", " ⁇ "),
}


@pytest.mark.parametrize(
    ("joiner", "pieces", "text", "words"),
    [
        ("char", "<space> A <space> <space> A N </s>", "A AN", [("A", 1, 2), ("AN", 4, 6)]),
        ("bpe", "▁a b <unk> ▁ a", "ab ⁇ a", [("ab", 0, 2), ("⁇", 2, 2), ("a", 4, 5)]),
        ("funasr", "he@@ llo <unk> u s", "hello US", [("hello", 0, 2), ("US", 3, 5)]),
        ("funasr", "你 好 o@@ k", "你好ok", [("你", 0, 1), ("好", 1, 2), ("ok", 2, 4)]),
        ("char", "", "", []),
    ],
)
def test_words_take_the_times_of_their_tokens(joiner, pieces, text, words):
    all_pieces = ["<blank>", "</s>", *pieces.split()]
    tokens = [Token(all_pieces.index(piece), i, i + 1) for i, piece in enumerate(pieces.split())]
    transcript = Vocabulary(all_pieces, JOINERS[joiner], 0, {1}).transcript(tokens, frame_seconds=1)
    assert transcript.text == text
    assert [astuple(word)[:3] for word in transcript.words] == words


def test_punctuation_does_not_affect_word_time_or_confidence():
    tokens = [Token(0, 0, 1, 0.9), Token(1, 1, 2, 0.7), Token(2, 9, 10, 0.3)]
    [word] = Vocabulary(["▁a", "b", "."], JOINERS["bpe"], 3).transcript(tokens, 1).words
    assert astuple(word) == ("ab.", 0, 2, 0.7)


@pytest.mark.parametrize(
    ("joiner", "special", "pieces", "text", "omitted"),
    [
        ("bpe", {0}, "▁τη <unk> ▁πώ <unk> .", "της πώς.", None),
        ("bpe", {0}, "▁πώ <unk> <unk>", "πώς", "2.0 to 3.0 s"),
        ("bpe", {0}, "▁προ <unk> όν", "προόν", "1.0 to 2.0 s"),
        ("bpe", {0}, "▁a <unk>", "a", "1.0 to 2.0 s"),
        ("bpe", (), "▁πώ <unk>", "πώ ⁇", None),
        ("funasr", (), "<unk> hello", "hello", "0.0 to 1.0 s"),
    ],
)
def test_unknown_token_is_written_or_reported(joiner, special, pieces, text, omitted):
    all_pieces = ["<unk>", *pieces.split(), "<blank>"]
    tokens = [Token(all_pieces.index(piece), i, i + 1) for i, piece in enumerate(pieces.split())]
    vocabulary = Vocabulary(all_pieces, JOINERS[joiner], len(all_pieces) - 1, special)
    transcript = vocabulary.transcript(tokens, frame_seconds=1)
    assert transcript.text == text
    assert transcript.warnings == ([f"{UNKNOWN_TOKEN} ({omitted})"] if omitted else [])


PIECES = ["▁a", "▁B.", "▁", "▁-", "a", "İ", "Σ", ",", "'", "你", "▁好", "a▁b", "<unk>", "<space>"]


@given(st.lists(st.sampled_from(PIECES), max_size=6))
def test_words_by_marks_equal_words_by_letters(pieces):
    tokens = [Token(0, 2 * i, 2 * i + 1, 1 / (1 + 7 * i % 5)) for i in range(len(pieces))]
    arguments = " ".join(JOINERS["bpe"](pieces).split()), tokens, pieces, 0.08
    if (actual := _time_marked_words(*arguments)) or set(pieces) <= {"▁a", "▁B.", "a"}:
        assert list(map(astuple, actual)) == list(map(astuple, _time_words(*arguments)))
