"""Authenticate a request and enforce the limits, before its body is read or its audio decoded."""

import asyncio
import hmac
from contextlib import suppress
from dataclasses import dataclass
from typing import BinaryIO

import av
from prometheus_client import Counter, Gauge, Histogram
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from prob_sparse_conformer.audio.files import OPEN_OPTIONS
from prob_sparse_conformer.server.protocol import create_error_response

UPLOAD_TIMEOUT_SECONDS = 60  # between two parts of a body
TOTAL_UPLOAD_RATIO = 4  # all uploads in progress may total this many times `max_upload_bytes`

RESPONSES = Counter("prob_sparse_responses", "Responses, by HTTP status", ["status"])
ACTIVE = Gauge("prob_sparse_active_requests", "Requests being uploaded, queued or transcribed")
BUCKETS = [0.01 * 2**n for n in range(18)]
LATENCY = Histogram("prob_sparse_request_seconds", "Latency of admitted requests", buckets=BUCKETS)


@dataclass
class AdmissionMiddleware:
    """Starlette's own body limit is not used, since its response is not in OpenAI's shape."""

    app: ASGIApp
    api_key: str | None
    max_upload_bytes: int
    max_requests: int
    request_count: int = 0
    total_bytes: int = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_count(message: Message) -> None:
            if message["type"] == "http.response.start" and scope["method"] == "POST":
                RESPONSES.labels(message["status"]).inc()
            await send(message)

        headers = Headers(scope=scope)
        try:
            if scope["path"] != "/health":
                self._check_api_key(headers.get("authorization", ""))
            if scope["method"] != "POST":
                return await self.app(scope, receive, send)
            length = int(headers.get("content-length", 0))
            await self._run_upload(scope, receive, send_and_count, length)
        except HTTPException as error:
            await create_error_response(error)(scope, receive, send_and_count)

    def _check_api_key(self, header: str) -> None:
        scheme, _, key = header.encode("latin-1").partition(b" ")
        is_valid = hmac.compare_digest(key.strip(), (self.api_key or "").encode())
        if self.api_key and not (is_valid and scheme.lower() == b"bearer"):
            message = "the header `Authorization: Bearer KEY` is missing or has a wrong key"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    async def _run_upload(self, scope: Scope, receive: Receive, send: Send, length: int) -> None:
        received_bytes, reserved_bytes, has_more = 0, 0, True

        def reserve_bytes(size: int) -> None:
            nonlocal reserved_bytes
            total_bytes = self.total_bytes + size - reserved_bytes
            if size > self.max_upload_bytes:
                raise HTTPException(413, f"the upload is over {self.max_upload_bytes} bytes")
            if total_bytes > TOTAL_UPLOAD_RATIO * self.max_upload_bytes:
                raise HTTPException(429, "too many bytes are queued; retry later")
            self.total_bytes, reserved_bytes = total_bytes, size

        async def receive_within_limits() -> Message:
            nonlocal received_bytes, has_more
            try:
                timeout = UPLOAD_TIMEOUT_SECONDS if has_more else None
                message = await asyncio.wait_for(receive(), timeout)
            except asyncio.TimeoutError:
                raise HTTPException(408, f"the upload stalled for {timeout} s") from None
            received_bytes += len(message.get("body", b""))
            has_more = message.get("more_body", False)
            reserve_bytes(max(length, received_bytes))  # a chunked body declares no length
            return message

        if self.request_count >= self.max_requests:
            raise HTTPException(429, f"{self.max_requests} requests are queued; retry later")
        reserve_bytes(length)
        self.request_count += 1
        try:
            with ACTIVE.track_inprogress(), LATENCY.time():
                await self.app(scope, receive_within_limits, send)
        finally:
            self.request_count -= 1
            self.total_bytes -= reserved_bytes


def estimate_duration(file: BinaryIO, max_seconds: float) -> float:
    """Sum the durations of the packets, up to `max_seconds`. It is far quicker than decoding.

    A header's duration may be absent or wrong. Errors are left to the decoder, which explains them.
    """
    seconds, options = 0.0, {"protocol_whitelist": "none"}  # a playlist may open nothing
    with suppress(Exception), av.open(file, "r", options=options, **OPEN_OPTIONS) as container:
        for packet in container.demux(audio=0):
            seconds += (packet.duration or 0) * float(packet.time_base or 0)
            if seconds > max_seconds:
                break
    return seconds
