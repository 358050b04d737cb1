import io

import numpy as np
import pytest
import soundfile
import soxr
from scipy.signal import correlate

from audio_cases import SPEECH, add_id3_picture, encode, mux
from prob_sparse_conformer.audio import containers, read_audio, read_sound
from prob_sparse_conformer.errors import InputError
from speech import RATE, SAMPLE


def assert_matches_speech(samples, tolerance):
    assert samples.dtype == np.float32
    assert 0 <= len(samples) - len(SPEECH) < 0.1 * RATE  # a codec may pad its last block
    assert np.linalg.norm(samples[: len(SPEECH)] - SPEECH) <= tolerance * np.linalg.norm(SPEECH)


@pytest.mark.parametrize(
    ("subtype", "tolerance"),
    [
        *[(subtype, 0) for subtype in ("PCM_16", "PCM_24", "PCM_32", "FLOAT", "DOUBLE")],
        *[(subtype, 0.07) for subtype in ("PCM_U8", "ULAW", "ALAW")],
    ],
)
def test_wav_is_read_in_any_sample_format(tmp_path, subtype, tolerance):
    soundfile.write(tmp_path / "a.wav", SPEECH, RATE, subtype)
    assert_matches_speech(read_audio(tmp_path / "a.wav", RATE), tolerance)


@pytest.mark.parametrize(
    ("name", "codec", "rate"),
    [
        ("a.flac", "flac", 96000),
        ("会议 记录.MP3", "mp3", 32000),
        ("a.opus", "libopus", 48000),
        ("a.m4a", "aac", 44100),
        ("a.mp4", "aac", 48000),
    ],
)
def test_stereo_is_resampled_from_any_container(tmp_path, name, codec, rate):
    path = encode(tmp_path / name, codec, rate, video=name.endswith("mp4"))
    assert_matches_speech(read_audio(path, RATE), 0.15)


@pytest.mark.parametrize(("channels", "channel"), [(2, 0), (2, 1), (6, 2), (10, 9)])
def test_speech_in_one_channel_keeps_its_level(tmp_path, channels, channel):
    samples = np.zeros((len(SPEECH), channels))
    samples[:, channel] = SPEECH
    soundfile.write(tmp_path / "a.wav", samples, RATE, "FLOAT")
    assert_matches_speech(read_audio(tmp_path / "a.wav", RATE), 0)


@pytest.mark.parametrize("length", [0, 1, 100])
def test_empty_and_tiny_files_are_read(tmp_path, length):
    soundfile.write(tmp_path / "a.wav", np.zeros(length), RATE)
    assert read_audio(tmp_path / "a.wav", RATE).tolist() == [0] * length


def test_non_utf8_tags_are_ignored(tmp_path):
    with soundfile.SoundFile(tmp_path / "a.wav", "w", RATE, 1, "FLOAT") as file:
        file.title = "TAGS"
        file.write(SPEECH)
    data = (tmp_path / "a.wav").read_bytes().replace(b"TAGS", "会议".encode("gbk"))
    (tmp_path / "a.wav").write_bytes(data)
    assert_matches_speech(read_audio(tmp_path / "a.wav", RATE), 0)


def test_url_like_name_is_read_as_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "concat:a.wav").write_bytes(SAMPLE.read_bytes())
    assert_matches_speech(read_audio((tmp_path / "concat:a.wav").relative_to(tmp_path), RATE), 0)


def test_unreadable_file_error_names_the_cause(tmp_path):
    (tmp_path / "text.wav").write_text("not audio")
    soundfile.write(tmp_path / "nan.wav", np.full(100, np.nan), RATE, "FLOAT")
    (tmp_path / "raw.pcm").write_bytes(SAMPLE.read_bytes()[44:])
    encode(tmp_path / "mute.mp4", None, video=1)
    reasons = {
        "absent.wav": "No such file",
        "text.wav": "Invalid data",
        "nan.wav": "NaN",
        "raw.pcm": "no header",
        "mute.mp4": "no sound track",
    }
    for name, reason in reasons.items():
        with pytest.raises(InputError, match=f"{name}.*{reason}"):
            read_audio(tmp_path / name, RATE)


def test_duration_limit_applies_to_decoded_audio(tmp_path, monkeypatch):
    path = mux(tmp_path / "a.mkv", {40000: SPEECH, 80000: SPEECH})
    assert len(read_sound(path, RATE).samples) == 2 * len(SPEECH)
    with pytest.raises(InputError, match="limit of 10 hours"):  # it would fill the gap with zeros
        read_audio(path, RATE)
    monkeypatch.setattr(containers, "MAX_HOURS", 1.5 * len(SPEECH) / RATE / 3600)
    with pytest.raises(InputError, match="over the limit"):
        read_sound(path, RATE)


def test_inverted_channel_does_not_cancel_the_other(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.stack([SPEECH, -SPEECH], axis=1), RATE, "FLOAT")
    assert_matches_speech(read_audio(tmp_path / "a.wav", RATE), 0)


def test_truncated_flac_and_concatenated_mp3_keep_their_other_frames(tmp_path, caplog):
    soundfile.write(tmp_path / "whole.flac", SPEECH, RATE)
    (tmp_path / "cut.flac").write_bytes((tmp_path / "whole.flac").read_bytes()[:-700])
    samples = read_audio(tmp_path / "cut.flac", RATE)
    assert len(samples) > len(SPEECH) - RATE // 2
    assert np.array_equal(samples, SPEECH[: len(samples)])
    assert "cut.flac is cut off" in caplog.text

    once = encode(tmp_path / "once.mp3", "mp3", 32000).read_bytes()
    (tmp_path / "twice.mp3").write_bytes(once + once)
    assert len(read_audio(tmp_path / "twice.mp3", RATE)) == pytest.approx(2 * len(SPEECH), rel=0.03)


def test_narrowband_vorbis_is_upsampled(tmp_path):
    narrow = soxr.resample(SPEECH, RATE, 8000)
    soundfile.write(tmp_path / "a.ogg", narrow, 8000, "VORBIS", compression_level=0)
    assert_matches_speech(np.pad(read_audio(tmp_path / "a.ogg", RATE), (0, 2)), 0.3)


@pytest.mark.parametrize(("rate", "layout"), [(22050, "stereo"), (32000, "mono")])
def test_stream_may_change_its_rate_or_channels(tmp_path, rate, layout):
    first = encode(tmp_path / "1.mp3", "mp3", 32000)
    second = encode(tmp_path / "2.mp3", "mp3", rate, layout=layout)
    (tmp_path / "both.mp3").write_bytes(first.read_bytes() + second.read_bytes())
    samples = read_audio(tmp_path / "both.mp3", RATE)
    assert len(samples) == pytest.approx(2 * len(SPEECH), rel=0.04)
    assert_matches_speech(samples[: len(SPEECH)], 0.15)
    assert samples[len(SPEECH) :].std() == pytest.approx(SPEECH.std(), rel=0.5)


def test_default_track_keeps_its_timestamps(tmp_path, caplog):
    path = mux(tmp_path / "a.mkv", {0: SPEECH}, {2: SPEECH, 20: SPEECH}, default=1)
    samples = read_audio(path, RATE)
    assert not samples[: 2 * RATE].any() and not samples[8 * RATE : 20 * RATE].any()
    assert_matches_speech(samples[2 * RATE :][: len(SPEECH)], 0)
    assert_matches_speech(samples[20 * RATE :], 0)
    assert "has 2 tracks with sound, and only track 1 is read" in caplog.text


def test_silent_default_track_is_skipped(tmp_path):
    path = mux(tmp_path / "a.mkv", {0: 0 * SPEECH}, {0: SPEECH})
    sound = read_sound(path, RATE)
    assert np.array_equal(sound.samples, SPEECH) and sound.warnings == []
    assert not read_audio(path, RATE, track=0).any()
    with pytest.raises(InputError, match="no track 2; its last is 1"):
        read_sound(path, RATE, track=2)


@pytest.mark.parametrize("seconds", [0.05, 4])
@pytest.mark.parametrize(
    ("rate", "channels", "codec"),
    [(RATE, 2, "VORBIS"), (8000, 1, "VORBIS"), (RATE, 1, "VORBIS"), (RATE, 1, "OPUS")],
)
def test_chained_ogg_may_change_its_parameters(rate, channels, codec, seconds):
    def encode_link(samples, rate, channels, codec):
        samples = np.stack(channels * [soxr.resample(samples, RATE, rate)], axis=1)
        soundfile.write(buffer := io.BytesIO(), samples, rate, codec, format="OGG")
        return buffer.getvalue()

    start = SPEECH[: int(seconds * RATE)]
    links = [
        encode_link(start, RATE, 1, "VORBIS"),
        encode_link(SPEECH, rate, channels, codec),
        encode_link(SPEECH, RATE, 1, "VORBIS"),
    ]
    sound = read_sound(b"".join(links), RATE)
    assert sound.warnings == []
    assert sound.seconds * RATE == pytest.approx(len(start) + 2 * len(SPEECH), abs=0.1 * RATE)
    lag = correlate(sound.samples[: -len(SPEECH)], SPEECH).argmax() - len(SPEECH)
    assert lag == pytest.approx(len(start), abs=0.1 * RATE)


@pytest.mark.parametrize(
    ("name", "codec"), [("a.mp3", "mp3"), ("a.aac", "aac"), ("a.wav", "pcm_s16le")]
)
def test_id3_picture_changes_nothing(tmp_path, name, codec):
    content = encode(tmp_path / name, codec).read_bytes()
    sound = read_sound(add_id3_picture(content), RATE)
    assert sound.warnings == [] and np.array_equal(sound.samples, read_audio(content, RATE))
