import jiwer
import numpy as np
import pytest
import scipy.stats
from hypothesis import given
from hypothesis import strategies as st

from prob_sparse_conformer.errors import InputError
from prob_sparse_conformer.evaluation.scoring import (
    Score,
    choose_metric,
    compute_score,
    count_hotwords,
    estimate_loss,
)

sentences = st.lists(st.sampled_from(["a", "be", "bee", "it's"]), max_size=6).map(" ".join)


@given(st.lists(st.tuples(sentences.filter(bool), sentences), min_size=1, max_size=5))
def test_error_rates_match_jiwer(pairs):
    references, hypotheses = map(list, zip(*pairs, strict=True))
    for metric, rate in [("WER", jiwer.wer), ("CER", jiwer.cer)]:
        expected = 100 * rate(references, hypotheses)
        assert compute_score(references, hypotheses, metric).percent == pytest.approx(expected)


@pytest.mark.parametrize(
    ("reference", "hypothesis", "metric", "errors", "length"),
    [
        ("IT'S WELL KNOWN HE SAID", "\u201cIt\u2019s well-known,\u201d he said.", "WER", 0, 5),
        ("NO SEC\u00adRETS\0", "no secrets", "WER", 0, 2),
        ("<SPOKEN_NOISE> A_B", "<sos/eos> a b", "WER", 0, 2),
        ("[noise] hello there [laughter]", "Hello there.", "WER", 0, 2),
        ("a [door slams] b {breath} ++UM++", "a b", "CER", 0, 3),
        ("\u0415\u0429\u0401 \u0435\u0308\u0436", "\u0435\u0449\u0435 \u0435\u0436", "WER", 0, 2),
        ("WE'RE HERE", "were 'here'", "WER", 1, 2),
        ("广州市 房地产 中介", "广州市房地产\uff0c中介。", "CER", 0, 8),
        ("广州市 房地产", "广 州<unk>房 地 产", "CER", 1, 6),
        ("打开 WIFI 吧", "打开\uff57ifi", "WER", 1, 4),
        ("二 \u3007 \u3007 八 年", "二\u3007\u3007八年", "CER", 0, 5),
        ("人 々 \U00020bb7 田", "人々\U00020bb7田", "CER", 0, 4),
        ("IT'S HERE", "it\u02bcs here", "WER", 0, 2),
        ("สวัสดี ครับ", "สวัสดีครับ", "CER", 0, 10),
        ("สวัสดี", "สวสดี", "CER", 1, 6),
    ],
)
def test_scoring_ignores_case_punctuation_and_noise_tags(
    reference, hypothesis, metric, errors, length
):
    result = compute_score([reference], [hypothesis], metric)
    assert (result.errors.tolist(), result.lengths.tolist()) == ([errors], [length])


def test_errors_are_counted_by_kind():
    result = compute_score(["a b c", "d e f", "g"], ["a x c", "d", "w x y g"], "WER")
    assert result.edit_counts == {"substitutions": 1, "deletions": 2, "insertions": 3}


def test_one_error_in_one_utterance_is_within_chance():
    baseline, system = (
        compute_score(["a b c d"], [text], "WER") for text in ("a b c d", "a b c x")
    )
    loss = estimate_loss(system, baseline)
    assert loss.low < 0 < loss.value == 25


def test_words_heard_in_silence_are_errors():
    assert compute_score(["A B", ""], ["A B", "UM"], "WER").percent == 50
    with pytest.raises(InputError, match="no words"):
        compute_score(["", "..."], ["A", "B"], "WER")


def test_chinese_is_scored_by_character():
    assert choose_metric(["打开 bluetooth 吧"]) == "CER"
    assert choose_metric(["the word 中 means middle"]) == "WER"


@pytest.mark.parametrize("text", ["สวัสดีครับ", "ສະບາຍດີ", "សួស្តី", "မင်္ဂလာပါ", "བཀྲ་ཤིས"])
def test_unspaced_scripts_are_scored_by_character(text):
    assert choose_metric([text]) == "CER"


@pytest.mark.parametrize("text", ["안녕 하세요", "नमस्ते दुनिया", "xin chào"])
def test_script_with_spaces_is_scored_by_word(text):
    assert choose_metric([text]) == "WER" and compute_score([text], [text], "WER").lengths == [2]


def test_bootstrap_interval_matches_scipy_and_is_deterministic():
    generator = np.random.default_rng(1)
    lengths = generator.integers(5, 40, size=200)
    baseline = Score("WER", generator.binomial(lengths, 0.3), lengths)
    system = Score("WER", baseline.errors + generator.binomial(lengths, 0.02), lengths)
    expected = scipy.stats.bootstrap(
        (system.errors - baseline.errors, lengths),
        lambda extra, words, axis: 100 * extra.sum(axis) / words.sum(axis),
        paired=True,
        method="percentile",
        rng=0,
    ).confidence_interval
    result = estimate_loss(system, baseline)
    assert result.value == pytest.approx(system.percent - baseline.percent)
    assert (result.low, result.high) == pytest.approx(expected, abs=0.03)
    assert result == estimate_loss(system, baseline)


def test_hotword_is_recalled_only_where_it_was_spoken():
    references = ["AN EMETIC IN NEW YORK", "the canal of new york", "他在北京"]
    hypotheses = ["A thematic in New York.", "emetic the canal of new work", "他在北京"]
    assert count_hotwords(references, hypotheses, ["Emetic", "New York", "北京", "?"]) == (4, 2, 1)
