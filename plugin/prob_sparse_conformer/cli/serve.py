"""Serve a model behind OpenAI's transcription API."""

import argparse
import gc
import ipaddress
import os
import signal
import socket
import sys
import threading
from pathlib import Path
from typing import Any

from prob_sparse_conformer.cli import make_count_parser, model_arguments
from prob_sparse_conformer.common.checks import require, require_package
from prob_sparse_conformer.errors import OptionError
from prob_sparse_conformer.models.hub import DEFAULT_MODEL

API_KEY_VARIABLE = "PROB_SPARSE_API_KEY"
WARM_UP_SECONDS = (5, 30)  # dense and sparse attention have different kernels
LIMITS = {
    "--max-upload-mb": (1024, "the size of a request, in MiB"),
    "--max-seconds": (4 * 3600, "the duration of a recording"),
    "--max-requests": (256, "the requests that are in progress or queued"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--model",
        default=DEFAULT_MODEL,
        help=f"{model_arguments.MODEL_HELP} (default: %(default)s)",
    )
    text = f"(default: %(default)s); beyond loopback, set {API_KEY_VARIABLE} or --behind-proxy"
    add("--host", default="127.0.0.1", help=f"the address to listen on {text}")
    add("--port", type=int, default=8000, help="(default: 8000); 0 picks a free one")
    add("--behind-proxy", action="store_true", help="a proxy authenticates every request")
    for flag, (default, text) in LIMITS.items():
        text = f"the limit on {text} (default: {default})"
        add(flag, type=make_count_parser(1), default=default, metavar="N", help=text)
    model_arguments.add_sparse_options(parser)
    model_arguments.add_run_options(parser)


def run(args: argparse.Namespace) -> int:
    """HTTP gets a new thread. The model keeps this one, whose OpenMP pool it starts as it loads."""
    for package in ("fastapi", "prometheus_client", "python_multipart", "uvicorn"):
        require_package(package, "serve", "serve")
    api_key = os.environ.get(API_KEY_VARIABLE, "").strip()
    listener = create_listener(args.host, args.port, bool(api_key) or args.behind_proxy)

    import numpy as np
    import uvicorn

    from prob_sparse_conformer.audio import read_audio
    from prob_sparse_conformer.models.probes import PROBE
    from prob_sparse_conformer.server.app import create_app
    from prob_sparse_conformer.server.scheduler import Scheduler

    scheduler, path = Scheduler(args.max_seconds), Path(args.model)
    name = path.resolve().name if path.exists() else args.model  # clients need no local path
    app = create_app(scheduler, name, api_key, args.max_upload_mb * 2**20, args.max_requests)
    server = uvicorn.Server(uvicorn.Config(app, ws="none", lifespan="off"))
    http_thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    http_thread.start()

    model: Any = model_arguments.load_runnable(args)
    recognizers = {x: model.with_language(x).recognizer(args.decoder) for x in model.languages}
    recognizers[None] = recognizer = model.recognizer(args.decoder)
    speech = read_audio(PROBE, rate := recognizer.sample_rate)
    recognizer.transcribe([np.resize(speech, seconds * rate) for seconds in WARM_UP_SECONDS])
    gc.freeze()  # a full collection of PyTorch's objects would stall a request
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    host, port = listener.getsockname()[:2]
    scheduler.is_ready = True
    print(
        f"Serving {name} at http://{f'[{host}]' if ':' in host else host}:{port}/v1",
        file=sys.stderr,
    )
    scheduler.run_jobs(recognizers, http_thread.is_alive)
    return 0 if server.should_exit else 1


def create_listener(host: str, port: int, is_authenticated: bool) -> socket.socket:
    """`host` is resolved once, so that the address that is checked is the one that is bound."""
    require("--port", port, 0 <= port < 2**16, "from 0 to 65535")
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
    except (OSError, UnicodeError) as error:
        raise OptionError(f"cannot resolve --host {host!r}: {error}") from None
    if not (is_authenticated or ipaddress.ip_address(address[0]).is_loopback):
        raise OptionError(
            f"--host {host} would let other machines use the server; set {API_KEY_VARIABLE}, "
            "or pass --behind-proxy if a proxy authenticates every request"
        )
    listener = socket.create_server(address, family=family)
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a response waits 40 ms
    return listener
