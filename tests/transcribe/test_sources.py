"""Every kind of source goes through `read_sound`."""

import io
import os
import threading
import tracemalloc

import kaldiio
import numpy as np
import pytest
import soundfile
import soxr
import torch
from hypothesis import given
from hypothesis import strategies as st

from audio_cases import SPEECH, encode, mux
from prob_sparse_conformer.audio import Sound, read_audio, read_sound, resampling
from prob_sparse_conformer.audio.corpora import read_corpus
from prob_sparse_conformer.audio.recordings import read_list, read_recordings
from prob_sparse_conformer.errors import InputError
from speech import RATE, SAMPLE

PCM = soundfile.read(SAMPLE, dtype="int16")[0]
SOURCES = {
    "str": str(SAMPLE),
    "bytes": SAMPLE.read_bytes(),
    "memoryview": memoryview(SAMPLE.read_bytes()),
    "raw bytes": PCM.tobytes(),
    "float64": SPEECH.astype(float),
    "int16": PCM,
    "int32": PCM.astype(np.int32) << 16,
    "[1, N]": SPEECH[None],
    "[2, N]": np.stack([SPEECH, SPEECH]),
    "[N, 2]": np.stack([0 * SPEECH, SPEECH], axis=1),
    "tensor": torch.tensor(SPEECH[None], requires_grad=True),
    "Sound": Sound(SPEECH, RATE),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_every_source_gives_the_same_samples(kind):
    samples = read_sound(SOURCES[kind], RATE, source_rate=RATE).samples
    assert samples.dtype == np.float32 and np.array_equal(samples, SPEECH)


@pytest.mark.parametrize("shape", [(0,), (1, 0), (0, 2)])
def test_empty_array_is_accepted(shape):
    assert read_sound(np.zeros(shape), RATE, 8000).samples.shape == (0,)


def test_open_file_is_read_from_its_start_and_stays_open():
    soundfile.write(buffer := io.BytesIO(), PCM, RATE, format="FLAC")
    assert np.array_equal(read_audio(buffer, RATE), SPEECH) and not buffer.closed


def test_named_pipe_may_carry_an_m4a_with_its_index_last(tmp_path):
    path = encode(tmp_path / "a.m4a", "aac", samples=np.tile(SPEECH, 3))
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[path.read_bytes()], daemon=True).start()
    assert np.array_equal(read_audio(pipe, RATE), read_audio(path, RATE))


def test_source_rate_applies_only_to_headerless_sources(tmp_path):
    narrow = soxr.resample(PCM, RATE, 8000)
    soundfile.write(tmp_path / "a.wav", narrow, 8000)
    narrow.tofile(tmp_path / "a.PCM")
    expected = read_audio(tmp_path / "a.wav", RATE)
    wav = (tmp_path / "a.wav").read_bytes()
    assert np.array_equal(read_sound(wav, RATE, 44100).samples, expected)
    for source in (
        wav,
        narrow,
        narrow.tobytes(),
        tmp_path / "a.PCM",
        Sound(narrow / np.float32(2**15), 8000),
    ):
        np.testing.assert_allclose(read_sound(source, RATE, 8000).samples, expected, atol=1e-4)


def test_arrays_are_resampled_in_frames_of_bounded_size(monkeypatch):
    """FFmpeg rejects a frame of over 2 GiB, which is 3.1 hours at 48 kHz."""
    sizes, resample_frames = [], resampling.resample_frames

    def record_sizes(frames, rate):
        return resample_frames((sizes.append(frame.samples) or frame for frame in frames), rate)

    monkeypatch.setattr(resampling, "resample_frames", record_sizes)
    samples = read_sound(soxr.resample(SPEECH, RATE, 48000), RATE, 48000).samples
    assert max(sizes) <= 2**16 < sum(sizes)
    assert np.linalg.norm(samples - SPEECH) < 0.05 * np.linalg.norm(SPEECH)


@pytest.mark.parametrize("start", [b"\xff\xff", b"\xff\xfb\x90\0", b"\xff\xf1\x60\x40", b"G\0"])
def test_raw_samples_may_start_like_an_mpeg_stream(start):
    samples = read_sound(start + PCM.tobytes(), RATE, RATE).samples
    assert np.array_equal(samples[len(start) // 2 :], SPEECH)


@pytest.mark.parametrize(
    ("source", "rate", "message"),
    [
        (np.array([0, np.nan]), None, "NaN"),
        (torch.tensor([[0, np.inf, 0], [0, 0, 0]]), 8000, "infinite"),
        (np.zeros((100, 80)), None, r"not \[100, 80\] of float64"),
        (np.zeros(9, np.uint8), None, "of uint8"),
        ([0.0, 0.1], None, "not list"),
        (SPEECH, 0, "positive number of hertz, not 0"),
        (SPEECH, "16k", "not '16k'"),
        (io.StringIO("text"), None, 'mode "rb"'),
        ("http://localhost/a.wav", None, "download it first"),
        (b"", None, "it is empty"),
        (PCM.tobytes(), None, "cannot read the input"),
        (b"odd", RATE, "not 16-bit samples"),
        (b"RIFF" + bytes(100), RATE, "Invalid data"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_source_error_names_the_cause(source, rate, message):
    with pytest.raises(InputError, match=message):
        read_sound(source, RATE, rate)


def test_playlist_in_bytes_cannot_open_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "private.wav").write_bytes(SAMPLE.read_bytes())
    with pytest.raises(InputError):
        read_sound(b"ffconcat version 1.0\nfile private.wav\n", RATE)


def test_gap_takes_no_memory_and_segments_keep_their_offsets(tmp_path):
    mux(tmp_path / "a.mka", {0: SPEECH, 9 * 3600: SPEECH})
    (tmp_path / "wav.scp").write_text("a a.mka\n")
    (tmp_path / "segments").write_text("all a 0 -1\nin a 10 20\nover a 1 32401\nlate a 32401 32402")
    tracemalloc.start()
    sounds = dict(
        read_recordings(read_list(tmp_path / "wav.scp"), lambda name: [read_sound(name, RATE)])
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24
    seconds = len(SPEECH) / RATE
    assert sounds["all"].gaps == [(len(SPEECH), pytest.approx(9 * 3600 - seconds, abs=1e-3))]
    assert (len(sounds["in"].samples), sounds["in"].seconds) == (0, 10)
    assert np.array_equal(sounds["over"].samples, np.concatenate([SPEECH[RATE:], SPEECH[:RATE]]))
    assert sounds["over"].seconds == pytest.approx(9 * 3600)
    assert np.array_equal(sounds["late"].samples, SPEECH[RATE : 2 * RATE])


def test_reading_allocates_the_samples_once(tmp_path):
    soundfile.write(tmp_path / "a.wav", np.resize(PCM, 300 * RATE), RATE)
    tracemalloc.start()
    samples = read_audio(tmp_path / "a.wav", RATE)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * samples.nbytes and samples.flags.writeable


@given(
    st.lists(st.tuples(st.integers(0, 20), st.integers(1, 9)), max_size=4).map(sorted),
    st.lists(st.integers(0, 70), min_size=2, max_size=2).map(sorted),
)
def test_slice_matches_the_zero_filled_timeline(gaps, span):
    sound = Sound(np.arange(1, 21, dtype=np.float32), 1, gaps)
    assert len(sound.fill_gaps()) == sound.seconds
    assert sound.crop(*span).fill_gaps().tolist() == sound.fill_gaps()[slice(*span)].tolist()


@pytest.mark.parametrize(
    "audio_format", [None, "wav", "flac"], ids=["Kaldi", "wav.ark", "flac.ark"]
)
def test_kaldi_and_espnet_archives_are_read(tmp_path, monkeypatch, audio_format):
    monkeypatch.chdir(tmp_path)
    clips = {"first": PCM[:RATE], "second": PCM[RATE:], "third": PCM[:100]}
    writer = (
        {"write_function": "soundfile", "write_kwargs": {"format": audio_format}}
        if audio_format
        else {}
    )
    kaldiio.save_ark("a.ark", {key: (RATE, clips[key]) for key in clips}, "wav.scp", **writer)
    (tmp_path / "text").write_text("first A\nsecond B\nthird C\n")
    monkeypatch.chdir("/")
    utterances = read_corpus(tmp_path).utterances
    assert [utterance.id for utterance in utterances] == list(clips)
    for utterance in utterances:
        sound = read_sound(utterance.audio, RATE)
        assert sound.warnings == [] and np.array_equal(sound.samples * 2**15, clips[utterance.id])


@pytest.mark.parametrize("writer", [None, "pickle"], ids=["features", "pickle"])
def test_non_audio_archive_is_rejected(tmp_path, writer):
    kaldiio.save_ark(str(tmp_path / "a.ark"), {"key": np.zeros((9, 80))}, write_function=writer)
    for entry, message in {":4": "no audio at byte 4", ":99999": "no audio", "": "wav.scp"}.items():
        with pytest.raises(InputError, match=message):
            read_sound(f"{tmp_path}/a.ark{entry}", RATE)
