import html
import math
import re
from dataclasses import replace
from itertools import accumulate
from unicodedata import normalize

import pysubs2
import pytest
import webvtt
from hypothesis import given
from hypothesis import strategies as st

from prob_sparse_conformer.pipeline.cue_timing import SubtitleStyle
from prob_sparse_conformer.pipeline.formats import render_results
from prob_sparse_conformer.pipeline.sentences import find_sentence_ends
from prob_sparse_conformer.pipeline.transcription import Success
from prob_sparse_conformer.standalone.vocabulary import WORD, Transcript, Word

EVENLY = [i / 4 for i in range(99)]


def create_result(text, starts=EVENLY):
    words = [
        Word(w, start, start + 0.1) for w, start in zip(WORD.findall(text), starts, strict=False)
    ]
    return Success("key", Transcript(text, words), seconds=words[-1].end + 0.2)


def subtitles(result):
    return render_results([result], "srt")


def get_cue_texts(result):
    return [block.split("\n", 2)[2].strip() for block in subtitles(result).split("\n\n")]


def test_pause_ends_a_cue_and_short_cue_is_extended():
    assert subtitles(create_result("good morning all", [0, 0.3, 3661.5])) == (
        "1\n00:00:00,000 --> 00:00:01,000\ngood morning\n\n2\n01:01:01,500 --> 01:01:01,800\nall\n"
    )


def test_vtt_has_header_timestamps_and_escapes():
    assert render_results([create_result("R&D --> here")], "vtt") == (
        "WEBVTT\n\n1\n00:00:00.000 --> 00:00:00.800\nR&amp;D --\uff1e here\n"
    )
    silent = Success("key", Transcript("", []), 1)
    assert (render_results([silent], "vtt"), subtitles(silent)) == ("WEBVTT\n", "")


@pytest.mark.parametrize(("word", "space", "in_a_line"), [("abcde", " ", 7), ("好", "", 21)])
def test_cue_has_at_most_two_lines_of_42_columns(word, space, in_a_line):
    line, starts = space.join([word] * in_a_line), [i / 10 for i in range(99)]
    assert get_cue_texts(create_result(space.join([line] * 4), starts)) == 2 * [f"{line}\n{line}"]


def test_cue_lasts_at_most_seven_seconds_and_leaves_no_lone_word():
    result = create_result(" ".join(["word"] * 16), [i / 2 for i in range(16)])
    assert get_cue_texts(result) == 2 * [" ".join(["word"] * 8)]


@pytest.mark.parametrize(
    "cues",
    [
        ["We waited all day for the ferry.", "Nobody could tell us\nwhy it had not come back."],
        [
            "When the rain had stopped at last,\nwe went down to the harbour,",
            "where the boats lay\nwith their sails still wet.",
        ],
        ["No. I have never met Mr. Brown\nor any of his sisters."],
        ["She kept the letters\nin the bottom of an old sea chest."],
    ],
)
def test_cues_and_lines_break_at_sentences_and_clauses(cues):
    assert get_cue_texts(create_result(" ".join(" ".join(cues).split()))) == cues


@pytest.mark.parametrize(
    "sentence",
    [
        "Wir treffen uns alle am 14. Oktober vor dem Rathaus.",
        "She has worked for the U.S. Department of Energy.",
        "Es gibt hier viele Tiere, z.B. Katzen und Hunde.",
        "Es gibt hier viele Tiere, z. B. Katzen bzw. Hunde.",
        "They waited outside room No. 5 with Dr. Brown.",
        "Das kostet uns im Monat max. zwanzig Euro mehr.",
    ],
)
def test_abbreviations_and_ordinals_end_no_cue_or_turn(sentence):
    [cue] = get_cue_texts(speaker := create_result(sentence))
    assert ".\n" not in cue
    sides = [replace(speaker, channel=0), replace(create_result("Yes.", [0.3]), channel=1)]
    assert render_results(sides, "text").splitlines() == [f"[0] {sentence}", "[1] Yes."]


@pytest.mark.parametrize(
    "text", ["to the U.S. Then", "he is 14. She", "so do I. Mary", "in 1999. Mary", "go home. then"]
)
def test_sentence_ends_are_found_beside_abbreviations(text):
    assert find_sentence_ends(text.split())[-1]


@given(
    st.lists(
        st.tuples(st.sampled_from(["a", "of", "end.", "w" * 50]), st.floats(0.1, 3)), min_size=1
    )
)
def test_cues_keep_every_word_and_every_limit(steps):
    starts = [sum(step for _, step in steps[:count]) for count in range(len(steps))]
    result = create_result(" ".join(word for word, _ in steps), starts)
    cues = [text.split("\n") for text in get_cue_texts(result)]
    assert "".join("".join(get_cue_texts(result)).split()) == result.transcript.text.replace(
        " ", ""
    )
    assert all(len(lines) <= 2 and max(map(len, lines)) <= 42 for lines in cues)
    clocks = re.findall(r"[\d:]{8},\d+", subtitles(result))
    assert clocks == sorted(clocks)


def test_sides_of_a_call_take_turns_and_an_interruption_splits_no_sentence():
    caller = create_result("Is that the shop? I need a key. Thanks.", [*EVENLY[:8], 5])
    clerk = create_result("Yes. We have them.", [1.1, 3, 3.2, 3.4])
    sides = [replace(caller, channel=0), replace(clerk, channel=1)]
    assert render_results(sides, "text").splitlines() == [
        "[0] Is that the shop? I need a key.",
        "[1] Yes. We have them.",
        "[0] Thanks.",
    ]
    assert re.findall(r"\[\d\] \w+", render_results(sides, "srt")) == [
        "[0] Is",
        "[1] Yes",
        "[0] Thanks",
    ]


@pytest.mark.parametrize("word", ["ah", "abc" * 100, "<unk>" * 30], ids=len)
def test_one_word_of_forty_seconds_keeps_to_the_limits(word):
    result = Success("key", Transcript(word, [Word(word, 1, 41)]), seconds=50)
    times = [float(s) for s in re.findall(r"00:00:([\d.]+)", subtitles(result).replace(",", "."))]
    assert times == sorted(times) and times[0] == 1
    assert all(0 < end - start < 7.001 for start, end in zip(times[::2], times[1::2], strict=True))
    cues = [normalize("NFKC", text).split("\n") for text in get_cue_texts(result)]
    assert "".join(line for lines in cues for line in lines) == word
    for lines in cues:  # brackets are shown at twice the width
        assert len(lines) <= 2 and all(len(re.sub("[<>]", "..", line)) <= 42 for line in lines)


def test_key_cannot_break_a_row():
    assert (
        render_results([Success("a\tb\nc d", Transcript("", []), 0)], "text", True)
        == "a\\tb\\nc d\t\n"
    )


def test_line_of_thai_never_starts_with_a_mark():
    word = "ที่" * 84
    [first, *_] = get_cue_texts(Success("key", Transcript(word, [Word(word, 0, 5)]), seconds=5))
    assert first.split("\n") == 2 * ["ที่" * 42]


def get_cues(result, **style):
    """Each cue's start and end in milliseconds, and its text."""
    text = render_results([result], "srt", style=SubtitleStyle(**style))
    return [(cue.start, cue.end, cue.plaintext) for cue in pysubs2.SSAFile.from_string(text)]


@given(
    st.lists(st.tuples(st.sampled_from(["a", "wonderful", "end."]), st.floats(0, 2)), min_size=1),
    st.integers(10, 60),
    st.sampled_from([0, 0.08, 0.5]),
)
def test_cues_keep_the_gap_and_use_the_pauses_for_reading(steps, width, gap):
    starts = list(accumulate(step for _, step in steps))
    result = replace(create_result(" ".join(word for word, _ in steps), starts), seconds=math.inf)
    cues = get_cues(result, max_line_width=width, min_gap=gap)
    assert " ".join(text for *_, text in cues).split() == result.transcript.text.split()
    for (start, end, text), following in zip(cues, [*cues[1:], [math.inf]], strict=True):
        assert start < end <= following[0] - 1000 * gap
        assert max(map(len, text.split("\n"))) <= width
        assert len(text) / (end - start) < 20 / 1000 or end == following[0] - 1000 * gap


def test_fast_cue_extends_into_the_pauses_on_either_side():
    text = "Nobody could tell us anything about it. Yes."
    result = replace(create_result(text, [5, 5.1, 5.2, 5.3, 5.4, 5.5, 5.6, 8]), seconds=20)
    assert get_cues(result)[0][:2] == (5000, 6951)
    assert get_cues(result, max_chars_per_second=12)[0][:2] == (4669, 7920)


def test_independent_parser_reads_the_vtt():
    result = create_result("R&D is <b> here. 你好世界。", [0, 0.3, 0.6, 0.9, 5, 5.2, 5.4, 5.6, 5.8])
    captions = webvtt.from_string(render_results([result], "vtt"))
    assert [(x.start, x.end, html.unescape(x.text)) for x in captions] == [
        ("00:00:00.000", "00:00:01.500", "R&D is \uff1cb\uff1e here."),
        ("00:00:05.000", "00:00:06.100", "你好世界。"),
    ]
