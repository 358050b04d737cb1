import json

import numpy as np
import pytest
import soundfile

from audio_cases import SPEECH, mux
from prob_sparse_conformer.audio import read_audio
from speech import RATE, SAMPLE, SAMPLE_TEXT, say

(FIRST, FIRST_TEXT), (SECOND, SECOND_TEXT) = say(0, 11), say(11)


@pytest.fixture
def call_path(tmp_path):
    """The right channel speaks first and last, and the left one starts before it has finished."""
    stereo = np.zeros((10 * RATE, 2), np.float32)
    for speech, second, channel in [(FIRST, 0, 1), (SECOND, 2, 0), (FIRST, 6, 1)]:
        stereo[second * RATE :][: len(speech), channel] = speech
    soundfile.write(tmp_path / "call.wav", stereo, RATE)
    return tmp_path / "call.wav"


def test_separate_channels_are_labelled_and_in_time_order(call_path, transcribe):
    turns = f"[1] {FIRST_TEXT}\n[0] {SECOND_TEXT}\n[1] {FIRST_TEXT}\n"
    assert transcribe(call_path, "--channels", "separate") == (0, turns, "")
    _, out, _ = transcribe(call_path, SAMPLE, "--channels", "separate")
    keyed = [f"call\t{turn}" for turn in turns.splitlines()]
    assert out.splitlines() == [*keyed, f"synthetic\t[0] {SAMPLE_TEXT}"]


def test_jsonl_has_a_row_for_each_channel_of_each_segment(tmp_path, call_path, transcribe):
    (tmp_path / "wav.scp").write_text(f"call {call_path}\n")
    (tmp_path / "segments").write_text("early call 0 5\nlate call 5 -1\n")
    _, out, _ = transcribe(tmp_path / "wav.scp", "--channels", "separate", "--format", "jsonl")
    rows = list(map(json.loads, out.splitlines()))
    assert [(row["key"], row["channel"], row["text"]) for row in rows] == [
        ("early", 0, SECOND_TEXT),
        ("early", 1, FIRST_TEXT),
        ("late", 0, ""),
        ("late", 1, FIRST_TEXT),
    ]
    assert rows[0]["words"][0]["start"] == pytest.approx(2.1, abs=0.3)


def test_channel_index_selects_one_channel(call_path, transcribe):
    assert transcribe(call_path, "--channels", "0") == (0, f"{SECOND_TEXT}\n", "")
    status, out, err = transcribe(call_path, "--channels", "2")
    assert (status, out) == (1, "") and "no channel 2; its last is 1" in err


def test_track_option_selects_a_track(tmp_path, transcribe):
    path = mux(tmp_path / "a.mkv", {0: FIRST}, {0: SECOND})
    assert transcribe(path, "--track", 1) == (0, f"{SECOND_TEXT}\n", "")


@pytest.mark.parametrize("channel_count", [3, 6, 8])
def test_surround_mix_is_the_centre_channel(tmp_path, channel_count):
    """FLAC implies a layout for each channel count, with the centre third."""
    speech = np.round(SPEECH[RATE // 2 :][: 4 * RATE] * 2**15) / 2**15
    samples = np.random.normal(0, speech.std(), (len(speech), channel_count))
    samples[:, 2] = speech
    soundfile.write(tmp_path / "a.flac", samples, RATE)
    np.testing.assert_allclose(read_audio(tmp_path / "a.flac", RATE), speech, atol=1e-4)


@pytest.mark.parametrize("channels", [[0], [0, 1], [4], [2, 4]])
def test_surround_mix_keeps_speakers_outside_the_centre(tmp_path, channels):
    samples = np.zeros((len(SPEECH), 6))
    for channel in channels:
        samples[:, channel] = np.random.normal(0, 0.1, len(SPEECH))
    soundfile.write(tmp_path / "a.flac", samples, RATE)
    expected = samples.sum(1) / len(channels)
    np.testing.assert_allclose(read_audio(tmp_path / "a.flac", RATE), expected, atol=1e-4)
