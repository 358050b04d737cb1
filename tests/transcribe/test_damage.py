"""Damage and truncation are measured, and healthy files get no warning."""

import re

import av
import numpy as np
import pytest
import soundfile
from scipy.signal import correlate

from audio_cases import SPEECH, add_id3_picture, cut_off, encode, mux, zero_bytes
from prob_sparse_conformer.audio import read_audio, read_sound
from prob_sparse_conformer.errors import InputError
from speech import RATE, SAMPLE

LONG_SPEECH = np.tile(SPEECH, 6)
SECONDS = len(LONG_SPEECH) / RATE
FORMATS = {
    "a.aac": ("aac", {}),
    "a.ac3": ("ac3", {"rate": 32000}),
    "a.aiff": ("pcm_s16be", {}),
    "a.au": ("pcm_s16be", {}),
    "a.caf": ("pcm_s16le", {}),
    "a.flac": ("flac", {}),
    "a.w64": ("pcm_s16le", {}),
    "a.m4a": ("aac", {"movflags": "faststart"}),
    "a.mp3": ("mp3", {}),
    "a.opus": ("libopus", {}),
    "a.ts": ("mp2", {"rate": 32000}),
    "a.wav": ("pcm_s16le", {}),
    "a.webm": ("libopus", {"cluster_time_limit": "500"}),
    "no-xing.mp3": ("mp3", {"write_xing": "0"}),
    "rf64.wav": ("pcm_s16le", {"rf64": "always"}),
    "primed.m4a": ("aac", {"rate": 8000}),
    "fragments.mp4": ("aac", {"movflags": "empty_moov", "frag_duration": "1000000"}),
    "longer-video.avi": ("mp3", {"video": 60}),
    "longer-video.mkv": ("flac", {"video": 60}),
    "longer-video.mp4": ("aac", {"video": 60}),
    "piped.flac": ("flac", {"piped": "flac"}),
    "piped.mka": ("pcm_s16le", {"piped": "matroska"}),
    "piped.wav": ("pcm_s16le", {"piped": "wav"}),
    "piped-rf64.wav": ("pcm_s16le", {"piped": "wav", "rf64": "always"}),
}


@pytest.fixture(scope="module")
def encoded(tmp_path_factory):
    directory = tmp_path_factory.mktemp("formats")
    return {
        name: encode(
            directory / name, codec, samples=LONG_SPEECH, layout="mono", **options
        ).read_bytes()
        for name, (codec, options) in FORMATS.items()
    }


@pytest.fixture
def path(name, encoded, tmp_path):
    (tmp_path / name).write_bytes(encoded[name])
    return tmp_path / name


def parse_lost_seconds(message):
    return float(re.search(r"([\d.]+) s of [\d.]+ s is missing", str(message))[1])


@pytest.mark.parametrize("name", FORMATS)
def test_healthy_file_is_read_from_path_or_bytes_without_warning(path):
    sound = read_sound(path, RATE)
    assert (sound.warnings, sound.gaps) == ([], [])
    assert sound.seconds == pytest.approx(SECONDS, abs=0.2)
    from_bytes = read_sound(path.read_bytes(), RATE, source_rate=8000)
    assert np.array_equal(from_bytes.samples, sound.samples)


@pytest.mark.parametrize("name", ["a.aac", "a.mp3", "no-xing.mp3"])
@pytest.mark.parametrize("trailer", [b"", b"TAG" + 125 * b" "], ids=len)
def test_tags_between_concatenated_files_are_not_damage(path, trailer):
    path.write_bytes(2 * add_id3_picture(path.read_bytes() + trailer))
    sound = read_sound(path, RATE)
    assert sound.warnings == []
    assert sound.seconds == pytest.approx(2 * SECONDS, abs=0.5)


@pytest.mark.parametrize("name", ["a.mp3"])
@pytest.mark.parametrize("end", [b"", b"APETAGEX\xd0\7\0\0\xd0\7\0\0"], ids=["padding", "APE"])
def test_mp3_trailer_is_not_damage(path, end):
    path.write_bytes(path.read_bytes() + end + bytes(2016))
    assert read_sound(path, RATE).warnings == []


def test_timestamp_gap_is_not_damage(tmp_path):
    sound = read_sound(mux(tmp_path / "a.mka", {0: SPEECH, 6: SPEECH, 60: SPEECH}), RATE)
    assert sound.warnings == [] and len(sound.gaps) == 2


DAMAGED_FORMATS = [
    "a.aac",
    "a.ac3",
    "a.flac",
    "a.m4a",
    "a.mp3",
    "a.opus",
    "a.ts",
    "a.webm",
    "no-xing.mp3",
]


@pytest.mark.parametrize("name", DAMAGED_FORMATS)
def test_minor_damage_is_measured_and_keeps_later_times(path):
    whole = read_sound(path, RATE)
    sound = read_sound(zero_bytes(path, 0.03), RATE)
    [warning] = sound.warnings
    assert f"{path} is damaged" in warning
    lost = (len(whole.samples) - len(sound.samples)) / RATE
    assert 0.5 < lost == pytest.approx(parse_lost_seconds(warning), abs=0.15)
    late = slice(26 * RATE, 30 * RATE)
    lag = correlate(sound.fill_gaps()[late], whole.samples[late]).argmax() - 4 * RATE
    assert abs(lag) < 0.1 * RATE


@pytest.mark.parametrize("name", [*DAMAGED_FORMATS, "piped.flac"])
def test_major_damage_is_an_error(path):
    with pytest.raises(InputError, match="over 10%") as error:
        read_sound(zero_bytes(path, 0.2), RATE)
    assert parse_lost_seconds(error.value) == pytest.approx(SECONDS / 5, rel=0.3)


@pytest.mark.parametrize("name", ["longer-video.mkv"])
def test_damaged_audio_end_is_reported_while_video_continues(path):
    with av.open(path) as container:
        positions = [packet.pos for packet in container.demux(audio=0) if packet.size]
    data = bytearray(path.read_bytes())
    first = positions[len(positions) * 3 // 4]
    stop = positions[-1] + 9
    data[first:stop] = bytes(stop - first)
    sound = read_sound(data, RATE)
    assert sound.warnings == [f"the input breaks off at {sound.seconds:.1f} s; any more is lost"]


DECLARED_LENGTH_FORMATS = [
    "a.aiff",
    "a.au",
    "a.caf",
    "a.w64",
    "a.flac",
    "a.m4a",
    "a.mp3",
    "a.wav",
    "a.webm",
    "rf64.wav",
]


@pytest.mark.parametrize("name", DECLARED_LENGTH_FORMATS)
def test_minor_truncation_is_measured(path):
    sound = read_sound(cut_off(path, 0.05), RATE)
    [warning] = sound.warnings
    assert parse_lost_seconds(warning) == pytest.approx(SECONDS - sound.seconds, abs=0.15)


@pytest.mark.parametrize("name", DECLARED_LENGTH_FORMATS)
def test_major_truncation_is_an_error(path):
    with pytest.raises(InputError, match=r"is cut off.*over 10%") as error:
        read_sound(cut_off(path, 0.5), RATE)
    assert parse_lost_seconds(error.value) == pytest.approx(SECONDS / 2, abs=1)


@pytest.mark.parametrize("name", ["a.aac", "a.opus", "piped.flac"])
def test_truncation_without_declared_length_is_a_warning(path):
    sound = read_sound(cut_off(path, 0.5), RATE)
    assert sound.warnings == [f"{path} breaks off at {sound.seconds:.1f} s; any more is lost"]


@pytest.mark.parametrize("name", ["primed.m4a"])
def test_missing_mp4_index_is_reported(path):
    with pytest.raises(InputError, match="index is missing"):
        read_sound(cut_off(path, 0.5), RATE)


@pytest.mark.parametrize("declared_size", [0, 2 * RATE, 0x7FFFF000, 0xFFFFFFFF])
def test_stale_wav_header_loses_no_samples(declared_size):
    data = bytearray(SAMPLE.read_bytes())
    offset = data.index(b"data") + 4
    data[4:8] = min(declared_size + 36, 2**32 - 1).to_bytes(4, "little")
    data[offset : offset + 4] = declared_size.to_bytes(4, "little")
    sound = read_sound(data, RATE)
    assert sound.warnings == [] and np.array_equal(sound.samples, SPEECH)


@pytest.mark.parametrize("tag", [b"id3 \x64\0\0\0" + 100 * b"x", b"TAG" + 125 * b"x"], ids=len)
def test_wav_trailer_is_not_decoded(tag):
    assert np.array_equal(read_audio(SAMPLE.read_bytes() + tag, RATE), SPEECH)


@pytest.mark.parametrize("name", ["a.aiff"])
def test_stale_aiff_header_is_an_error(path):
    data = bytearray(path.read_bytes())
    offset = data.index(b"SSND") + 4
    data[offset : offset + 4] = (2 * RATE + 8).to_bytes(4, "big")
    with pytest.raises(InputError, match=r"the header of .* declares fewer samples"):
        read_sound(data, RATE)


def test_shorten_sphere_error_names_sph2pipe(tmp_path):
    soundfile.write(tmp_path / "a.sph", SPEECH, RATE, "ULAW", format="NIST")
    data = (tmp_path / "a.sph").read_bytes()
    header = data[:1024].replace(b"-s4 ulaw", b"-s27 ulaw,embedded-shorten-v2.00")[:1024]
    with pytest.raises(InputError, match="sph2pipe"):
        read_sound(header + data[1024:], RATE)
