"""Warnings reach the user in each interface. A random TDT is unsure of every word."""

import re

import numpy as np
import pytest

from converted_cases import auto_model
from parakeet_cases import save_tiny_tdt
from prob_sparse_conformer import load
from prob_sparse_conformer.audio import Sound
from prob_sparse_conformer.cli import main
from prob_sparse_conformer.conversion.convert import convert_model
from prob_sparse_conformer.pipeline.live import transcribe_live
from prob_sparse_conformer.standalone.retries import UNKNOWN_LANGUAGE, filter_warnings
from prob_sparse_conformer.standalone.text import SpeechWarning
from speech import RATE, SAMPLE, say

EXPECTED = f"{UNKNOWN_LANGUAGE} (0.0 to 5.3 s)"


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    save_tiny_tdt(path := tmp_path_factory.mktemp("tdt"))
    return str(path)


def test_command_line_prints_warnings(directory, capsys):
    assert main(["transcribe", str(SAMPLE), "--model", directory]) == 0
    assert EXPECTED in capsys.readouterr().err


def test_python_and_auto_model_return_warnings(directory, tmp_path):
    assert EXPECTED in load(directory).transcribe(SAMPLE).warnings
    convert_model(directory, tmp_path / "funasr", "funasr")
    assert EXPECTED in auto_model(tmp_path / "funasr").generate(str(SAMPLE))[0]["warnings"]


def test_live_warnings_cover_the_stream_once(directory):
    chunks = [Sound(chunk, RATE) for chunk in np.array_split(np.tile(say()[0], 4), 20)]
    parts = transcribe_live(load(directory).recognizer, chunks)
    lines = "".join(line for part in parts for line in part.warnings if UNKNOWN_LANGUAGE in line)
    times = np.array(re.findall(r"([\d.]+) to ([\d.]+) s", lines), float)
    assert (times[0, 0], times[-1, 1]) == (0, 21.3)
    assert (times[1:, 0] >= times[:-1, 1]).all()


@pytest.mark.parametrize(
    ("unclear_seconds", "seconds", "is_kept"), [(5, 5, True), (12, 90, False), (70, 3600, True)]
)
def test_language_warning_needs_more_than_a_brief_passage(unclear_seconds, seconds, is_kept):
    warnings = [SpeechWarning("other", 0, 1), SpeechWarning(UNKNOWN_LANGUAGE, 0, unclear_seconds)]
    assert filter_warnings(warnings, seconds) == warnings[: 1 + is_kept]
