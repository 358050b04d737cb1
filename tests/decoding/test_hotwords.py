"""Hotwords: the automaton against a naive matcher, respelling, and each decoder."""

import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from prob_sparse_conformer import load
from prob_sparse_conformer.cli import main
from prob_sparse_conformer.decoding.base import EncodedBatch
from prob_sparse_conformer.decoding.boosting import create_booster
from prob_sparse_conformer.decoding.ctc import CtcDecoder
from prob_sparse_conformer.decoding.options import DecodingOptions
from prob_sparse_conformer.errors import OptionError
from prob_sparse_conformer.standalone.confirmation import confirm_hotwords
from prob_sparse_conformer.standalone.greedy import Token
from prob_sparse_conformer.standalone.hotwords import MAX_PHRASES
from prob_sparse_conformer.standalone.text import join_marked
from prob_sparse_conformer.standalone.vocabulary import Vocabulary
from speech import SAMPLE, SAMPLE_TEXT, say

LETTERS = ["<blank>", "<unk>", "<space>", *"abcdefghijklmnopqrstuvwxyz'-+é你好世界"]


def create_vocabulary(pieces=LETTERS):
    return Vocabulary(pieces, join_marked, blank=0, special={1})


@pytest.fixture(scope="module")
def model(tiny_models):
    return load(tiny_models / "transducer-latest")


@pytest.mark.parametrize(
    ("phrases", "text", "expected"),
    [
        (["McCoy", "iPhone"], "mccoy's iphone iphones", "McCoy's iPhone iphones"),
        (["Don"], "don don't", "Don don't"),
        (["Jean-Luc", "Le Mans"], "jean luc in le-mans", "Jean-Luc in Le Mans"),
        (["St. John", "Zoë", "Rene\u0301"], "st john zoe rene rené", "St. John Zoë rene René"),
        (["New", "New York", "York Times"], "new new york times", "New New York Times"),
        (["C++", "Apple", "APPLE"], "c c++ apple", "c C++ Apple"),
        (["iPad世界"], "你好ipad 世界", "你好iPad世界"),
    ],
)
def test_match_is_written_as_listed(phrases, text, expected):
    hotwords = create_booster(create_vocabulary(), phrases).hotwords
    assert hotwords.respell_text(text)[0] == expected


def test_respelt_word_spans_the_words_that_it_replaces():
    vocabulary = create_vocabulary()
    ids = [LETTERS.index("<space>" if x == " " else x) for x in "a jean luc b"]
    tokens = [Token(token_id, n, n + 1, 1 - n / 100) for n, token_id in enumerate(ids)]
    hotwords = create_booster(vocabulary, ["Jean-Luc"]).hotwords
    words = hotwords.respell_transcript(vocabulary.transcript(tokens, 1)).words
    assert [(x.text, x.start, x.end, x.confidence) for x in words] == [
        ("a", 0, 1, 1),
        ("Jean-Luc", 2, 10, 0.91),
        ("b", 11, 12, 0.89),
    ]


def test_threads_with_different_lists_do_not_mix(model):
    speech, lists = say()[0], [["Old Man"], ["River"], []] * 2
    with ThreadPoolExecutor(3) as pool:
        texts = list(pool.map(lambda x: model.transcribe(speech, hotwords=x).text, lists))
    expected = [SAMPLE_TEXT.replace("OLD MAN", "Old Man"), SAMPLE_TEXT.replace("RIVER", "River")]
    assert texts == [*expected, SAMPLE_TEXT] * 2


def test_unspellable_phrase_is_reported_by_name(model):
    with pytest.warns(UserWarning, match="cannot spell: 'Москва', 'R2D2'$"):
        text = model.transcribe(say()[0], hotwords=["Москва", "River", " ", "R2D2"]).text
    assert text == SAMPLE_TEXT.replace("RIVER", "River")


@pytest.mark.parametrize(
    ("phrases", "weight", "message"),
    [
        ("river", 1, "must be a list of strings"),
        ([b"river"], 1, "must be a list of strings"),
        (["a"] * (MAX_PHRASES + 1), 1, "the limit is 20000"),
        (["a" * 101], 1, "over 100 characters"),
        (["a"], float("nan"), "hotword_weight must be from 0 to 10"),
    ],
)
def test_invalid_hotwords_are_refused(phrases, weight, message):
    with pytest.raises(OptionError, match=message):
        create_booster(create_vocabulary(), phrases, weight)


def test_equal_arguments_share_one_hook_and_no_phrases_need_none():
    first, second = (create_booster(create_vocabulary(), ["ab"], 2) for _ in range(2))
    assert first is second
    assert create_booster(create_vocabulary(), ["ab"], 3).hotwords is first.hotwords
    assert create_booster(create_vocabulary(), []) is None


def follow_tokens(booster, ids, token_count):
    """The state after each token, and the bonus of a hypothesis that ends after the last."""
    states, total = [torch.zeros(1, dtype=torch.long)], 0
    for token_id in [*ids, 0]:
        total += float(booster.rescore(torch.zeros(1, 1, token_count), states[-1])[0, 0, token_id])
        states.append(booster.advance(states[-1], torch.tensor([token_id])))
    assert states[-1] == states[-2]  # after the blank
    return [int(state) for state in states[1:-1]], total


PIECES = ["<blank>", "<unk>", "▁", "a", "b", "A", "▁a", "▁B", "ab", "▁ab", "ba", "▁aba"]


@settings(max_examples=60)
@given(
    st.lists(
        st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3).map(" ".join),
        min_size=1,
        max_size=6,
    ),
    st.lists(st.integers(2, len(PIECES) - 1), max_size=12),
)
def test_state_is_the_longest_suffix_that_starts_a_phrase(phrases, ids):
    booster = create_booster(create_vocabulary(PIECES), phrases)
    prefixes = [f" {x} "[:end] for x in phrases for end in range(2, len(x) + 3)]
    prefixes = list(dict.fromkeys([" ", "", *prefixes]))
    states, total = follow_tokens(booster, ids, len(PIECES))
    for count, state in enumerate(states, start=1):
        text = re.sub(" +", " ", " " + join_marked(PIECES[i] for i in ids[:count]).lower())
        assert prefixes[state] == max(filter(text.endswith, prefixes), key=len)
    if ids and not any(f" {phrase}" in text for phrase in phrases):
        assert total == pytest.approx(0, abs=1e-4)  # every unfinished phrase was refunded


@pytest.mark.parametrize(
    ("pieces", "phrase", "ids"),
    [
        (["▁Al", "imen", "t", "ary", "tary"], "alimentary", [0, 1, 4]),
        (["al@@", "imen@@", "tary", "the"], "Alimentary", [3, 0, 1, 2]),
        (["new", "york", "the"], "New York", [2, 0, 1]),
        (["你", "好", "世", "界"], "好世界", [0, 1, 2, 3, 0]),
        (["▁", "你好", "世界", "i", "pad"], "世界iPad", [0, 1, 2, 3, 4]),
    ],
)
def test_only_a_complete_phrase_keeps_its_bonus(pieces, phrase, ids):
    booster = create_booster(create_vocabulary(["<blank>", "<unk>", *pieces]), [phrase])
    ids = [token_id + 2 for token_id in ids]
    assert follow_tokens(booster, ids, len(pieces) + 2)[1] > 1
    assert follow_tokens(booster, ids[:2], len(pieces) + 2)[1] == pytest.approx(0, abs=1e-5)


def test_hook_reads_no_value_and_its_tables_grow_with_the_phrases_alone():
    rng = np.random.default_rng(0)
    pieces = [*LETTERS, *(f"▁{n}" for n in range(8000))]
    phrases = ["".join(rng.choice(LETTERS[3:29], 8)) for _ in range(2000)]
    booster = create_booster(create_vocabulary(pieces), phrases)
    assert sum(array.nbytes for array in booster.hotwords.tables) < 1000 * len(phrases)
    states = torch.zeros(3, dtype=torch.long, device="meta")  # reading a value would raise
    scores = booster.rescore(torch.zeros(3, 2, len(pieces), device="meta"), states)
    assert booster.advance(states, scores[:, 0].argmax(1)).shape == (3,)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("transducer-latest", ["--decoder", "ctc"]),
        ("transducer-latest", ["--decoder", "transducer"]),
        ("transducer-latest", ["--beam-size", 3]),
        ("hybrid-legacy", ["--decoder", "beam"]),
        ("hybrid-legacy", ["--beam-size", 3]),  # through ESPnet's own `Speech2Text`
    ],
)
def test_each_decoder_writes_the_hotword(tiny_models, tmp_path, capsys, name, arguments):
    (path := tmp_path / "names.txt").write_bytes("\ufeffMorning\r\n\r\n".encode())
    weight = 7.5 if "ctc" in arguments else 3
    arguments += ["--hotwords-file", path, "--hotword", "Childred", "--hotword-weight", weight]
    assert (
        main(list(map(str, ["transcribe", SAMPLE, "--model", tiny_models / name, *arguments]))) == 0
    )
    # The tiny models know one sentence, so what follows a changed word is arbitrary.
    expected = SAMPLE_TEXT.replace("CHILDREN THERE", "Childred").replace("MORNING", "Morning")
    assert capsys.readouterr().out.startswith(expected)


@pytest.mark.parametrize(
    ("plain", "boosted", "probability", "expected"),
    [
        ("a thematic is", "a emetic is", 0.5, "a emetic is"),
        ("a thematic is", "a emetic is", 0.1, "a thematic is"),  # it costs more than its bonus
        ("an ember or a thematic", "an emeer or a emetic", 0.5, "an ember or a emetic"),
        ("an e metic is", "an emetic  is", 0.5, "an emetic is"),
        ("thematic is given", "emetic", 0.5, "emetic is given"),  # the boosted search skipped words
    ],
)
def test_greedy_search_keeps_only_complete_and_probable_hotwords(
    plain, boosted, probability, expected
):
    def create_tokens(text, probability):
        return [
            Token(
                LETTERS.index(x.replace(" ", "<space>")), n, n + 1, 1 if x == " " else probability
            )
            for n, x in enumerate(text)
        ]

    vocabulary = create_vocabulary()
    hotwords = create_booster(vocabulary, ["emetic"]).hotwords
    tokens = confirm_hotwords(
        hotwords, 1, create_tokens(plain, 1), create_tokens(boosted, probability)
    )
    assert vocabulary.transcript(tokens, 1).text == expected


@pytest.mark.parametrize(
    ("best", "second", "expected"),
    [
        ("a f_chs b", "___u_____", "a fuchs b"),  # a token is added
        ("a fuschs b", "__________", "a fuchs b"),  # a token is dropped
        ("a f_chb", "___u___", "a fchb"),  # the phrase is incomplete
        ("a f_chsia", "___u__sia", "a fchsia"),  # it would be part of a word
        ("a ______", "__fuchs_", "a"),  # it would start in silence
    ],
)
def test_ctc_path_changes_only_to_spell_a_whole_phrase(best, second, expected):
    vocabulary, logits = create_vocabulary(), torch.full((1, len(best), len(LETTERS)), -30.0)
    for text, score in (second, -1), (best, 0):
        ids = [LETTERS.index({"_": "<blank>", " ": "<space>"}.get(x, x)) for x in text]
        logits[0, range(len(best)), ids] = score
    options = DecodingOptions(create_booster(vocabulary, ["fuchs"]))
    [[result]] = CtcDecoder(torch.nn.Identity, 0).decode(EncodedBatch(logits, [len(best)]), options)
    assert vocabulary.transcript(result.tokens, 1).text == expected
