"""Load-test `prob-sparse serve` on loopback, beside `load().transcribe` and `funasr-server`."""

import socket
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from io import BytesIO
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import soundfile

from prob_sparse_conformer.errors import ProbSparseError
from prob_sparse_conformer.evaluation.benchmark import libraries
from prob_sparse_conformer.evaluation.benchmark.processes import PLUGIN_COMMAND, RATE
from prob_sparse_conformer.transcriber import load

CLIENT_COUNT, ROUND_COUNT = 16, 5
HEADERS = {"Content-Type": "multipart/form-data; boundary=benchmark-boundary"}
BODY = (
    b'--benchmark-boundary\r\nContent-Disposition: form-data; name="model"\r\n\r\nwhisper-1\r\n'
    b'--benchmark-boundary\r\nContent-Disposition: form-data; name="file"; filename="a.flac"\r\n'
    b"\r\n%s\r\n--benchmark-boundary--\r\n"
)


def post_audio(port: int, audio: bytes, kind: str = "good") -> int:
    """Return the status. This client is minimal, since it shares the cores with the server."""
    headers = HEADERS | ({"Content-Length": str(2**40)} if kind == "oversized" else {})
    body = BODY % (audio[: len(audio) // 2] if kind == "damaged" else audio)
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/audio/transcriptions", body, headers)
        status = 0 if kind == "abandoned" else connection.getresponse().status
    if kind == "good" and status != 200:
        raise ProbSparseError(f"a valid request failed with status {status}")
    return status


@contextmanager
def start_server(*command: object, clip: bytes) -> Iterator[tuple[int, int]]:
    """Yield the port and the process id, once the server has transcribed `clip`."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port), "--device", "cpu"]
    with tempfile.TemporaryFile("w+") as log:
        with subprocess.Popen(arguments, stdout=log, stderr=log) as process:
            try:
                while process.poll() is None:
                    try:
                        post_audio(port, clip)
                    except (OSError, ProbSparseError):
                        time.sleep(0.5)
                    else:
                        yield port, process.pid
                        return
            finally:
                process.terminate()
        log.seek(0)
        raise ProbSparseError(f"{command[0]} failed:\n{log.read()}")


def measure_seconds(function: Callable[..., Any], *arguments: Any) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def encode_flac(samples: np.ndarray) -> bytes:
    soundfile.write(buffer := BytesIO(), samples, RATE, format="FLAC")
    return buffer.getvalue()


def time_server(data: Path, model: Path, decoder: str, parts: list[str]) -> Iterator[str]:
    paths = libraries.list_audio_files(data)[::5]
    files, speech = [path.read_bytes() for path in paths], libraries.read_joined(paths)
    clip, transcribe = encode_flac(speech[: 5 * RATE]), load(model, decoder=decoder).transcribe
    command = PLUGIN_COMMAND, "serve", "--model", model, "--decoder", decoder
    with start_server(*command, clip=clip) as (port, pid), ThreadPoolExecutor(CLIENT_COUNT) as pool:
        post = partial(post_audio, port)

        def time_clients(port: int, files: list[bytes]) -> float:
            return measure_seconds(lambda: list(pool.map(partial(post_audio, port), files)))

        if "throughput" in parts:
            rounds = [
                (measure_seconds(transcribe, paths), time_clients(port, files))
                for _ in range(ROUND_COUNT)
            ]
            direct, served = np.median(rounds, axis=0)
            title = f"{len(files)} files, {len(speech) / RATE:.0f} s, {CLIENT_COUNT} clients"
            yield f"{title}: transcribe {direct:.2f} s, serve {served:.2f} s"
            rounds = [
                (measure_seconds(transcribe, x), measure_seconds(post, x)) for x in [clip] * 50
            ]
            direct, served = 1000 * np.median(rounds, axis=0)
            yield f"5 s, one client: transcribe {direct:.1f} ms, serve {served:.1f} ms"
        if "hour" in parts:
            hour = encode_flac(np.resize(speech, 3600 * RATE))
            alone = median(measure_seconds(post, clip) for _ in range(20))
            future, latencies = pool.submit(measure_seconds, post, hour), []
            while not future.done():
                latencies.append(measure_seconds(post, clip))
                time.sleep(0.2)
            yield (
                f"5 s: {alone:.3f} s alone; beside an hour ({future.result():.1f} s), median "
                f"{median(latencies):.3f} s and maximum {max(latencies):.3f} s of {len(latencies)}"
            )
        if "soak" in parts:
            clips = [encode_flac(speech[n * RATE : n * 1100 + (n + 1) * RATE]) for n in range(20)]
            kinds = [*["good"] * 27, "damaged", "oversized", "abandoned"]
            for start in range(0, 5000, 1000):
                batch = [(clips[n % 19], kinds[n % 30]) for n in range(start, start + 1000)]
                statuses = Counter(pool.map(lambda item: (item[1], post(*item)), batch))
                pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
                yield f"{start + 1000} requests: {pages / 256:.0f} MiB, {dict(statuses)}"
        if "funasr" in parts:
            peer = "funasr-server", "--model-path", model
            # Its beam search can be slower than real time, so the clips are short.
            clips = [encode_flac(speech[2 * RATE * n :][: 2 * RATE]) for n in range(CLIENT_COUNT)]
            with start_server(*peer, clip=clips[0]) as (peer_port, _):
                ports = {"funasr-server": peer_port, "serve": port}
                seconds = {name: time_clients(number, clips) for name, number in ports.items()}
            yield libraries.format_comparison(f"{CLIENT_COUNT} clips of 2 s at once", seconds)
