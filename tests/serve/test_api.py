"""A real server on loopback, with the official client."""

import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import replace
from http.client import HTTPConnection
from types import SimpleNamespace

import numpy as np
import openai
import pytest
import uvicorn

from prob_sparse_conformer.cli import main
from prob_sparse_conformer.cli.serve import create_listener
from prob_sparse_conformer.evaluation.benchmark.server import BODY, HEADERS
from prob_sparse_conformer.server import admission
from prob_sparse_conformer.server.app import create_app
from prob_sparse_conformer.server.protocol import is_term_list
from prob_sparse_conformer.server.scheduler import Scheduler
from serve_cases import encode_audio, make_wav, wait_until
from speech import SAMPLE, SAMPLE_TEXT

AUDIO, API_KEY, ROUTE = SAMPLE.read_bytes(), "test-key", "/v1/audio/transcriptions"
MAX_BYTES, MAX_SECONDS, MAX_REQUESTS = 2**21, 60, 6
AUTHORIZED = HEADERS | {"Authorization": f"Bearer {API_KEY}"}


def create_client(port, api_key=API_KEY):
    return openai.OpenAI(
        base_url=f"http://127.0.0.1:{port}/v1",
        api_key=api_key,
        max_retries=0,
        http_client=openai.DefaultHttpxClient(trust_env=False),  # never through a proxy
        _strict_response_validation=True,
    )


@pytest.fixture(scope="module")
def server(transcriber):
    """Clearing `is_running` holds the inference thread at its next batch."""
    is_running, scheduler = threading.Event(), Scheduler(MAX_SECONDS)
    is_running.set()

    def encode(features, lengths):
        is_running.wait()
        return transcriber.recognizer.encoder(features, lengths)

    app = create_app(scheduler, "tiny", API_KEY, MAX_BYTES, MAX_REQUESTS)
    http = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none", lifespan="off"))
    listener = create_listener("127.0.0.1", 0, is_authenticated=True)
    port, scheduler.is_ready = listener.getsockname()[1], True
    with ThreadPoolExecutor(2) as pool, create_client(port) as client:
        serving = pool.submit(http.run, [listener])
        recognizers = {None: replace(transcriber.recognizer, encoder=encode)}
        pool.submit(scheduler.run_jobs, recognizers, lambda: not serving.done())
        yield SimpleNamespace(port=port, client=client, scheduler=scheduler, is_running=is_running)
        http.should_exit = True


@pytest.fixture
def create(server):
    def create_transcription(file=AUDIO, **fields):
        return server.client.audio.transcriptions.create(model="whisper-1", file=file, **fields)

    yield create_transcription
    server.is_running.set()
    wait_until(lambda: get_metric(server, "active_requests") == 0)


@contextmanager
def send_request(port, body, headers=AUTHORIZED, method="POST", route=ROUTE):
    with closing(HTTPConnection("127.0.0.1", port, timeout=120)) as connection:
        connection.request(method, route, body, headers)
        yield connection


def fetch_route(port, route, headers=AUTHORIZED):
    with send_request(port, None, headers, "GET", route) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def get_metric(server, name):
    lines = fetch_route(server.port, "/metrics")[1].splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"prob_sparse_{name}"))


def get_error(connection):
    response = connection.getresponse()
    return response.status, json.load(response)["error"]["message"]


@pytest.mark.parametrize("form", ["text", "srt", "vtt"])
def test_text_formats_equal_the_command_output(create, form, tiny_models, capsys):
    model = tiny_models / "transducer-latest"
    main(["transcribe", str(SAMPLE), "--model", str(model), "--format", form])
    assert create(response_format=form) == capsys.readouterr().out


def test_json_formats(create, transcriber):
    assert (create().text, create().warnings) == (SAMPLE_TEXT, [])
    assert create(response_format="verbose_json").words is None
    granularities = ["word", "segment"]
    result = create(
        response_format="verbose_json", timestamp_granularities=granularities, language="en"
    )
    assert (result.text, result.language, result.warnings) == (SAMPLE_TEXT, "en", [])
    assert result.duration == pytest.approx(5.329, abs=0.001)
    assert " ".join(segment.text for segment in result.segments) == SAMPLE_TEXT
    assert [(word.word, word.start, word.end) for word in result.words] == [
        (word.text, round(word.start, 3), round(word.end, 3))
        for word in transcriber.transcribe(AUDIO).words
    ]


@pytest.mark.parametrize("seconds", [2, 35])
def test_stream_deltas_add_up_to_the_text(create, transcriber, seconds):
    *deltas, done = create(audio := make_wav(seconds), stream=True)
    assert done.type == "transcript.text.done"
    assert "".join(event.delta for event in deltas) == done.text
    assert done.text == transcriber.transcribe(audio).text


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": "River, Old Man"},
        {"keywords": ["River", "Old Man"]},
        {"extra_body": {"hotwords": ["River", "Old Man"]}},
        {"extra_body": {"hotwords": "\ufeffRiver\r\n\r\nOld Man\r\n", "hotword_weight": 1}},
    ],
)
def test_hotwords_are_boosted(create, transcriber, fields):
    expected = transcriber.transcribe(AUDIO, hotwords=["River", "Old Man"]).text
    assert create(**fields).text == expected != SAMPLE_TEXT


def test_prose_is_not_a_term_list():
    assert all(map(is_term_list, ["Dask", "Dr. Wu, U.S. Army, Node.js.", "魔搭社区、达摩院"]))
    prose = ["Hello, welcome to my lecture.", "and then we went down to the river", "你好。"]
    assert not any(map(is_term_list, prose))


def test_warnings_reach_the_client_in_every_format(create, server):
    fields = {"file": AUDIO[:-9000], "temperature": 0.5, "prompt": "It was late. We left."}
    warnings = create(**fields, extra_body={"hotwords": "河"}).warnings
    for word in ("temperature", "prompt", "cut off", "河"):
        assert sum(word in warning for warning in warnings) == 1
    warnings = create(**fields).warnings
    assert list(create(**fields, stream=True))[-1].warnings == warnings
    api = server.client.audio.transcriptions.with_raw_response
    headers = api.create(model="tiny", response_format="srt", **fields).headers
    assert json.loads(headers["X-Warnings"]) == warnings
    unknown = {f"unknown_{index}": 1 for index in range(200)}
    headers = api.create(
        model="tiny", response_format="text", file=AUDIO, extra_body=unknown
    ).headers
    assert len(headers["X-Warnings"]) < 4000
    assert "more" in json.loads(headers["X-Warnings"])[-1]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"file": b"not audio"}, "cannot read"),
        ({"file": b"", "stream": True}, "empty"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"response_format": "srt", "stream": True}, "stream=true"),
        ({"extra_body": {"hotwords": "RIVER", "hotword_weight": -1}}, "hotword_weight"),
    ],
)
def test_bad_request_gets_an_error_in_openai_shape(create, fields, message):
    with pytest.raises(openai.BadRequestError, match=message) as raised:
        create(**fields)
    assert raised.value.type == "invalid_request_error"


def test_api_key_guards_all_but_health(server):
    assert [model.id for model in server.client.models.list()] == ["tiny"]
    with create_client(server.port, "wrong") as client, pytest.raises(openai.AuthenticationError):
        client.audio.transcriptions.create(model="tiny", file=AUDIO)
    statuses = [fetch_route(server.port, route, {})[0] for route in ("/health", "/metrics")]
    assert statuses == [200, 401]


def test_server_is_unavailable_until_ready(create, server, monkeypatch):
    monkeypatch.setattr(server.scheduler, "is_ready", False)
    assert fetch_route(server.port, "/health")[0] == 503
    with pytest.raises(openai.InternalServerError, match="loading"):
        create()


def test_metrics_count_requests_and_audio(create, server):
    names = 'responses_total{status="200"}', "audio_seconds_total"
    before = np.array([get_metric(server, name) for name in names])
    create()
    after = np.array([get_metric(server, name) for name in names])
    assert after - before == pytest.approx([1, 5.329], 1e-3)


def test_named_paths_and_urls_are_never_opened(create, server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "private.wav").write_bytes(AUDIO)
    with socket.create_server(("127.0.0.1", 0)) as target:
        url = f"http://127.0.0.1:{target.getsockname()[1]}/a.wav"
        hls = "#EXTM3U\n#EXT-X-TARGETDURATION:6\n#EXTINF:6,\n{}\n#EXT-X-ENDLIST\n"
        playlists = [hls.format(url), hls.format(path), "ffconcat version 1.0\nfile private.wav\n"]
        for content in [*playlists, url, str(path)]:
            with pytest.raises(openai.BadRequestError):
                create(("list.m3u8", content.encode()))
        for name in (url, str(path)):
            headers = AUTHORIZED | {"Content-Type": "application/x-www-form-urlencoded"}
            with send_request(server.port, f"file={name}", headers) as connection:
                assert get_error(connection)[0] == 400
        target.setblocking(False)
        with pytest.raises(BlockingIOError):
            target.accept()


def test_oversized_upload_is_refused(create, server):
    with send_request(server.port, None, AUTHORIZED | {"Content-Length": 2**40}) as connection:
        assert get_error(connection) == (413, f"the upload is over {MAX_BYTES} bytes")
    with send_request(server.port, iter([BODY % bytes(MAX_BYTES)])) as chunked:
        assert get_error(chunked)[0] == 413
    with pytest.raises(openai.APIStatusError, match=r"413.*upload"):
        create(bytes(2 * MAX_BYTES))


def test_overlong_audio_is_refused_without_queueing(create, server):
    server.is_running.clear()
    with send_request(server.port, BODY % AUDIO), pytest.raises(openai.APIStatusError, match="413"):
        create(encode_audio(np.zeros(8000 * (MAX_SECONDS + 1)), 8000, "FLAC"))


def test_full_queue_is_refused_and_disconnects_empty_it(create, server):
    server.is_running.clear()
    with ThreadPoolExecutor(MAX_REQUESTS) as pool:
        futures = [pool.submit(create) for _ in range(MAX_REQUESTS - 1)]
        with send_request(server.port, BODY % make_wav(35)):
            wait_until(lambda: get_metric(server, "active_requests") == MAX_REQUESTS)
            with pytest.raises(openai.RateLimitError):
                create()
            wait_until(lambda: any(job.level for job in server.scheduler.queue))
        wait_until(lambda: get_metric(server, "active_requests") == MAX_REQUESTS - 1)
        assert not any(job.level for job in server.scheduler.queue)
        server.is_running.set()
    assert {future.result().text for future in futures} == {SAMPLE_TEXT}


def test_stalled_upload_times_out(server, monkeypatch):
    monkeypatch.setattr(admission, "UPLOAD_TIMEOUT_SECONDS", 0.05)
    with send_request(server.port, None, AUTHORIZED | {"Content-Length": 9}) as connection:
        assert get_error(connection)[0] == 408


def test_public_address_needs_a_key_or_a_proxy(monkeypatch, capsys):
    def refuse_to_bind(address, family):
        raise OSError(f"would bind {address[0]}")

    monkeypatch.setattr(socket, "create_server", refuse_to_bind)
    for key, arguments, message in [
        ("", [], "would bind 127.0.0.1"),
        ("", ["--host", "0.0.0.0"], "set PROB_SPARSE_API_KEY"),
        (" ", ["--host", "::"], "set PROB_SPARSE_API_KEY"),
        ("", ["--host", "0.0.0.0", "--behind-proxy"], "would bind 0.0.0.0"),
        ("secret", ["--host", "0.0.0.0"], "would bind 0.0.0.0"),
    ]:
        monkeypatch.setenv("PROB_SPARSE_API_KEY", key)
        assert main(["serve", *arguments]) == 1
        assert message in capsys.readouterr().err


def test_sigterm_finishes_accepted_requests_and_no_text_is_logged(tiny_models, tmp_path):
    code = "import sys; from prob_sparse_conformer.cli import main; sys.exit(main())"
    model = tiny_models / "transducer-latest"
    command = [sys.executable, "-c", code, "serve", "--model", model, "--port", "0"]
    environment = os.environ | {"PROB_SPARSE_API_KEY": API_KEY}
    with (log := tmp_path / "log").open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, env=environment)
    try:
        wait_until(lambda: "/v1\n" in log.read_text() or process.poll() is not None)
        port = int(log.read_text().partition("/v1\n")[0].rpartition(":")[2])
        with create_client(port) as client:
            client.audio.transcriptions.create(model="tiny", file=AUDIO, keywords=["SECRET 河"])
        body = BODY % AUDIO
        with send_request(port, body[:99], AUTHORIZED | {"Content-Length": len(body)}) as upload:
            wait_until(lambda: get_metric(SimpleNamespace(port=port), "active_requests") == 1)
            process.send_signal(signal.SIGTERM)
            wait_until(lambda: "Waiting for connections" in log.read_text())
            upload.send(body[99:])
            assert json.load(upload.getresponse())["text"] == SAMPLE_TEXT
        assert process.wait(120) == 0
    finally:
        process.kill()
    assert not {"SECRET", "RIVER", API_KEY} & set(log.read_text().replace("'", " ").split())
