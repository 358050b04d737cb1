"""`render`, and several formats in one pass of `transcribe`."""

import json

import numpy as np
import pytest
import soundfile

from prob_sparse_conformer.cli import main
from prob_sparse_conformer.cli.output import SUFFIXES
from speech import RATE, SAMPLE, say


@pytest.fixture
def render(capsys, tmp_path):
    def run(rows, *arguments):
        lines = (row if isinstance(row, str) else json.dumps(row) for row in rows)
        (path := tmp_path / "saved.jsonl").write_text("\r\n".join(lines), encoding="utf-8-sig")
        status = main(["render", str(path), *map(str, arguments)])
        return status, *capsys.readouterr()

    return run


def create_row(*words, **fields):
    entries = [dict(zip(("word", "start", "end"), word, strict=False)) for word in words]
    return {"key": "a", "words": entries} | fields


@pytest.mark.parametrize("channels", ["mix", "separate"])
def test_render_repeats_the_bytes_of_transcribe(transcribe, render, tmp_path, channels):
    speech = say()[0]
    soundfile.write(tmp_path / "a.wav", np.stack([speech, speech * (channels == "mix")], 1), RATE)
    (tmp_path / "wav.scp").write_text("a a.wav\n")
    style = ["--max-line-width", 20, "--max-chars-per-second", 12, "--min-gap", 0.2]
    arguments = ["--format", ",".join(SUFFIXES), "--output-dir", tmp_path, "--channels", channels]
    assert transcribe(tmp_path / "wav.scp", *arguments, *style)[0] == 0
    rows = (tmp_path / "a.jsonl").read_text().splitlines()
    for form, suffix in SUFFIXES.items():
        expected = (tmp_path / f"a{suffix}").read_text()
        assert "RIVER" in expected
        assert render(rows, "--format", form, *style) == (0, expected, "")


def test_resumed_run_writes_only_the_missing_formats(transcribe, tmp_path):
    (tmp_path / "wav.scp").write_text(f"a {SAMPLE}\n")
    arguments = [tmp_path / "wav.scp", "--output-dir", tmp_path, "--format"]
    transcribe(*arguments, "jsonl")
    (tmp_path / "a.jsonl").write_text("edited")
    assert transcribe(*arguments, "jsonl,srt")[0] == 0
    assert (tmp_path / "a.jsonl").read_text() == "edited"
    assert "RIVER" in (tmp_path / "a.srt").read_text()
    assert "Skipping 1 of 1" in transcribe(*arguments, "srt,jsonl")[2]
    assert "several formats need --output-dir" in transcribe(SAMPLE, "--format", "srt,vtt")[2]


def test_words_may_be_edited_added_and_deleted(render):
    words = [
        ("Oh",),
        ("New York", 2, 3),
        ("", 3, 4),
        ("is.",),
        ("It",),
        ("你们", 9, 10),
        ("OK", 10, 11),
    ]
    status, out, err = render([create_row(*words, text="new work is 他们 OK")], "--format", "jsonl")
    assert status == 0 and 'line 1: "text" differs from "words"' in err
    row = json.loads(out)
    assert row["text"] == "Oh New York is. It你们 OK"
    assert [word["start"] for word in row["words"]] == [1.7, 2, 2.5, 4, 4.3, 9, 9.5, 10]


def test_rows_of_a_live_source_make_one_subtitle_file(render):
    rows = [create_row(("good", 0, 0.3)), create_row(("morning", 0.3, 0.6))]
    assert render(rows)[1] == "good\nmorning\n"
    assert render(rows, "--format", "srt")[1] == "1\n00:00:00,000 --> 00:00:01,100\ngood morning\n"


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ('{"key": "b", "words": [}', "invalid JSON at column 24"),
        ("[]", "expected an object"),
        ({"key": "b", "text": "no words"}, "'words' must be a list"),
        (create_row((7, 1, 2)), "'word' must be a string"),
        (create_row(("x", "1", 2)), "'start' must be a number"),
        (create_row(("x", float("nan"), 2)), "'start' must be a number"),
        (create_row(("x", 2, 1)), "'x' ends at 1, before its start"),
        (create_row(("x", 20, 21), ("y", 2, 3)), "'y' starts at 2, before the previous word"),
    ],
)
def test_broken_line_is_reported_with_its_number(render, row, cause):
    status, out, err = render([create_row(("a", 0, 1)), "", row])
    assert (status, out) == (1, "")
    assert f"saved.jsonl, line 3: {cause}" in err


def test_files_are_replaced_only_on_request_and_stay_inside_the_directory(render, tmp_path):
    rows = [create_row(("one", 0, 1)), {"key": "b", "error": "b.mp4 has no sound track"}]
    assert "give --output-dir" in render(rows, "--format", "srt")[2]
    assert render(rows) == (1, "a\tone\n", "prob-sparse: error: b.mp4 has no sound track\n")
    arguments = ["--output-dir", tmp_path / "out"]
    render(rows, *arguments)
    assert "already exists" in render([create_row(("two", 0, 1))], *arguments)[2]
    assert (tmp_path / "out/a.txt").read_text() == "one\n"
    assert render([create_row(("two", 0, 1))], *arguments, "--overwrite")[0] == 0
    assert (tmp_path / "out/a.txt").read_text() == "two\n"
    assert "cannot name a file" in render([create_row(key="../a")], *arguments)[2]
