"""Standard input, and live speech."""

import json
import os
import signal
import subprocess
import sys
import threading
from dataclasses import replace
from functools import partial

import jiwer
import numpy as np
import pytest
import soxr

from audio_cases import SPEECH, add_id3_picture, encode, zero_bytes
from prob_sparse_conformer.audio import Sound, pipe
from prob_sparse_conformer.audio.containers import TrackDecoder
from prob_sparse_conformer.cli import transcribe as transcribe_command
from prob_sparse_conformer.errors import InputError
from prob_sparse_conformer.models.load import load_model
from prob_sparse_conformer.pipeline.live import transcribe_live
from prob_sparse_conformer.standalone.vocabulary import Transcript
from speech import RATE, SAMPLE, SAMPLE_TEXT, make_recording, room_noise


def to_pcm(samples):
    return (samples * 2**15).astype("<i2").tobytes()


@pytest.fixture(scope="module")
def recognizer(tiny_models):
    return load_model(str(tiny_models / "transducer-latest")).recognizer()


@pytest.fixture
def transcribe_stdin(transcribe, recognizer, monkeypatch):
    """Run `transcribe -` on bytes. A live pipe stays open until its first samples are decoded."""
    monkeypatch.setattr(transcribe_command, "_load_recognizer", lambda _: recognizer)

    def run(content, *arguments, is_live=False):
        read_descriptor, write_descriptor = os.pipe()
        may_close, read_chunks = threading.Event(), pipe.Pipe.read_chunks

        def write():
            with os.fdopen(write_descriptor, "wb") as file:
                file.write(content)
                file.flush()
                may_close.wait(60 * is_live)

        monkeypatch.setattr(pipe, "LIVE_AFTER_SECONDS", 0 if is_live else 60)
        monkeypatch.setattr(
            pipe.Pipe, "read_chunks", lambda *args: may_close.set() or read_chunks(*args)
        )
        threading.Thread(target=write, daemon=True).start()
        with os.fdopen(read_descriptor, closefd=False) as stdin:  # a thread may still read it
            monkeypatch.setattr(sys, "stdin", stdin)
            result = transcribe("-", *arguments)
            may_close.set()
        return result

    return run


def test_piped_file_matches_its_path(tmp_path, transcribe_stdin, transcribe):
    path = encode(tmp_path / "stdin.m4a", "aac")
    assert transcribe_stdin(path.read_bytes(), "--format", "jsonl") == transcribe(
        path, "--format", "jsonl"
    )


@pytest.mark.parametrize("is_live", [False, True])
def test_raw_samples_require_a_sample_rate(transcribe_stdin, is_live):
    content = to_pcm(soxr.resample(SPEECH, RATE, 48000))
    status, out, _ = transcribe_stdin(content, "--sample-rate", 48000, is_live=is_live)
    assert (status, out.split()) == (0, SAMPLE_TEXT.split())
    status, out, err = transcribe_stdin(content, is_live=is_live)
    assert (status, out) == (1, "") and "for raw samples, give" in err


@pytest.mark.parametrize(("name", "codec"), [("a.wav", "pcm_s16le"), ("a.ogg", "libopus")])
def test_live_source_may_have_a_header(tmp_path, transcribe_stdin, name, codec):
    content = encode(tmp_path / name, codec).read_bytes()
    status, out, _ = transcribe_stdin(content, "--format", "vtt", is_live=True)
    assert status == 0 and out.count("WEBVTT") == 1
    assert [word for word in out.split()[1:] if word.isalpha()] == SAMPLE_TEXT.split()


STREAMS = [("a.mp3", "mp3"), ("a.aac", "aac"), ("a.ts", "mp2")]


def assert_live_matches_file(transcribe_stdin, content):
    """Return the warnings, which must also agree."""
    rows, messages = [], []
    for is_live in (False, True):
        status, out, err = transcribe_stdin(content, "--format", "jsonl", is_live=is_live)
        assert status == 0
        rows.append([word for line in out.splitlines() for word in json.loads(line)["words"]])
        messages.append(err.replace("standard input", "the input"))
    expected, actual = (" ".join(word["word"] for word in words) for words in rows)
    assert expected.endswith(SAMPLE_TEXT[-30:]) and jiwer.wer(expected, actual) < 0.1
    assert rows[1][-1]["start"] == pytest.approx(rows[0][-1]["start"], abs=0.2)
    assert messages[0] == messages[1]
    return messages[0]


@pytest.mark.parametrize(("name", "codec"), STREAMS)
def test_live_source_continues_after_damage(tmp_path, transcribe_stdin, name, codec):
    path = encode(tmp_path / name, codec, 32000, np.tile(SPEECH, 2))
    assert "is damaged" in assert_live_matches_file(
        transcribe_stdin, zero_bytes(path, 0.04).read_bytes()
    )


@pytest.mark.parametrize(("name", "codec"), STREAMS)
def test_live_source_may_start_in_mid_frame(tmp_path, transcribe_stdin, name, codec):
    content = encode(tmp_path / name, codec, 32000).read_bytes()
    assert assert_live_matches_file(transcribe_stdin, content[777:]) == ""


def test_stream_joined_in_mid_frame_is_decoded_while_the_pipe_is_open(tmp_path):
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, encode(tmp_path / "a.mp3", "mp3", 32000).read_bytes()[777:30000])
    source = pipe.Pipe(read_descriptor)
    (timeout := threading.Timer(30, source.close)).start()
    assert len(next(source.read_chunks(RATE, None, None, None)).samples) and not source.is_closed
    timeout.cancel()
    os.close(write_descriptor)


@pytest.mark.parametrize(("name", "codec"), [("a.mp3", "mp3"), ("a.ogg", "libopus")])
def test_live_source_may_concatenate_different_files(tmp_path, transcribe_stdin, name, codec):
    first = encode(tmp_path / name, codec).read_bytes()
    second = encode(tmp_path / name, codec, 48000, layout="mono").read_bytes()
    second = add_id3_picture(second) if codec == "mp3" else second
    assert assert_live_matches_file(transcribe_stdin, first + second) == ""


@pytest.mark.parametrize("output_format", ["text", "srt"])
def test_live_words_are_written_before_an_error(transcribe_stdin, monkeypatch, output_format):
    decode = TrackDecoder.decode

    def decode_and_fail(*arguments, **options):
        yield from decode(*arguments, **options)
        raise InputError("the source failed")

    monkeypatch.setattr(TrackDecoder, "decode", decode_and_fail)
    status, out, err = transcribe_stdin(
        SAMPLE.read_bytes(), "--format", output_format, is_live=True
    )
    assert status == 1 and "the source failed" in err
    assert [word for word in out.split() if word.isalpha()] == SAMPLE_TEXT.split()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_live_subtitles_are_written_after_a_signal(transcribe_stdin, monkeypatch, capsys, number):
    read_chunks = pipe.Pipe.read_chunks

    def read_and_signal(*arguments):
        for index, chunk in enumerate(read_chunks(*arguments)):
            if index == 0:
                signal.raise_signal(number)
            yield chunk

    monkeypatch.setattr(pipe.Pipe, "read_chunks", read_and_signal)
    previous_handler = signal.signal(number, signal.SIG_DFL)  # the tests may run under nohup
    with pytest.raises(SystemExit, match=str(128 + number)):
        transcribe_stdin(
            to_pcm(SPEECH[: 2 * RATE]), "--sample-rate", RATE, "--format", "srt", is_live=True
        )
    assert signal.signal(number, previous_handler) == signal.SIG_DFL
    assert " ".join(SAMPLE_TEXT.split()[:3]) in capsys.readouterr().out


def test_stdin_rejects_unsupported_arguments(tmp_path, transcribe_stdin):
    assert "other recordings" in transcribe_stdin(b"", SAMPLE)[2]
    assert "--output-dir" in transcribe_stdin(b"", "--output-dir", tmp_path)[2]
    assert "it is empty" in transcribe_stdin(b"")[2]
    assert "needs a whole file" in transcribe_stdin(b"", "--channels", "separate", is_live=True)[2]


def test_live_windows_match_the_file_with_bounded_latency_and_size(model):
    speech, _ = make_recording(25)
    samples = np.concatenate([speech, room_noise(20), SPEECH])
    whole, consumed, windows = load_model(model).recognizer("ctc"), [], []

    def encoder(features, lengths):
        windows.append(int(lengths) * whole.features.hop / RATE)
        return whole.encoder(features, lengths)

    chunks = (
        consumed.append(chunk) or Sound(chunk, RATE) for chunk in np.array_split(samples, 200)
    )
    parts = []
    for part in transcribe_live(replace(whole, encoder=encoder), chunks):
        assert sum(map(len, consumed)) / RATE - part.words[0].end < 4.5
        parts.append(part)
    live, [expected] = Transcript.joined(parts), whole.transcribe([samples])
    assert jiwer.wer(expected.text, live.text) < 0.03
    assert live.words[-1].start == pytest.approx(expected.words[-1].start, abs=0.1)
    assert max(windows) < 18.5


def test_live_text_is_incremental_and_sigint_flushes_the_rest(model):
    command = ["prob-sparse", "transcribe", "-", "--sample-rate", str(RATE), "--model", model]
    reset_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "preexec_fn": reset_sigint}
    with subprocess.Popen([*command, "--format", "jsonl"], **pipes) as run:
        run.stdin.write(to_pcm(SPEECH))
        run.stdin.flush()
        rows = [run.stdout.readline()]
        run.send_signal(signal.SIGINT)
        rows += run.stdout.readlines()
    assert run.returncode == 130 and len(rows) > 1
    assert " ".join(json.loads(row)["text"] for row in rows) == SAMPLE_TEXT
