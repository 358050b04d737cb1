"""The WAV reader and the resampler of an export's script, against the package's own."""

import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from prob_sparse_conformer.audio import read_audio
from prob_sparse_conformer.standalone.wav import read_wav, resample_audio
from speech import RATE, SAMPLE

SPEECH = read_audio(SAMPLE, RATE)
RATES = [8000, 11025, 16001, 22050, 44100, 48000, 96000]


@pytest.mark.parametrize("subtype", ["PCM_U8", "PCM_16", "PCM_24", "PCM_32"])
def test_read_wav_matches_read_audio(tmp_path, subtype):
    path = str(tmp_path / "a.wav")
    soundfile.write(path, np.stack([SPEECH, -SPEECH / 2, 0 * SPEECH], 1), RATE, subtype)
    np.testing.assert_allclose(read_wav(path, RATE), read_audio(path, RATE), atol=1e-7)


@pytest.mark.parametrize("rate", RATES)
def test_read_wav_resamples_like_read_audio(tmp_path, rate):
    soundfile.write(path := str(tmp_path / "a.wav"), read_audio(SAMPLE, rate), rate)
    actual, expected = read_wav(path, RATE), read_audio(path, RATE)
    assert abs(len(actual) - len(expected)) <= 1
    count = min(len(actual), len(expected))
    assert np.linalg.norm(actual[:count] - expected[:count]) < 0.005 * np.linalg.norm(expected)


@settings(max_examples=30)
@given(st.sampled_from(RATES), st.floats(0.01, 0.49))
def test_resampling_keeps_the_passband_and_removes_aliases(rate, cycles_per_sample):
    def make_tone(sample_rate):
        times = np.arange(sample_rate // 5) / sample_rate
        return np.sin(2 * np.pi * frequency * times).astype(np.float32)

    frequency, interior = cycles_per_sample * rate, slice(100, RATE // 5 - 100)
    output = resample_audio(make_tone(rate), rate, RATE)[interior]
    if frequency < 0.39 * min(rate, RATE):
        np.testing.assert_allclose(output, make_tone(RATE)[interior], atol=1e-3)
    else:
        assert np.abs(output).max() < (1e-3 if frequency > 0.58 * RATE else 1.01)


@pytest.mark.parametrize("count", [0, 1, 5])
@pytest.mark.parametrize("rate", [8000, 44100])
def test_resampling_accepts_input_shorter_than_its_filter(count, rate):
    output = resample_audio(np.ones(count, np.float32), rate, RATE)
    assert len(output) == np.ceil(count * RATE / rate)


@pytest.mark.parametrize(
    ("offset", "data", "message"),
    [(24, bytes(4), "sample rate|not a WAV"), (16, b"\xff\xff\xff\x0f", "not a WAV file")],
    ids=["sample rate", "chunk size"],
)
def test_read_wav_rejects_a_damaged_header(tmp_path, offset, data, message):
    soundfile.write(path := tmp_path / "a.wav", SPEECH, RATE)
    content = path.read_bytes()
    path.write_bytes(content[:offset] + data + content[offset + len(data) :])
    with pytest.raises(ValueError, match=message):
        read_wav(str(path), RATE)
