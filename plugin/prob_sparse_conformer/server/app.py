"""The HTTP routes."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import FastAPI, Form, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, Counter, generate_latest
from starlette.exceptions import HTTPException

from prob_sparse_conformer.pipeline.transcription import Success
from prob_sparse_conformer.server import protocol
from prob_sparse_conformer.server.admission import AdmissionMiddleware, estimate_duration
from prob_sparse_conformer.server.scheduler import Event, Job, Scheduler

AUDIO_SECONDS = Counter("prob_sparse_audio_seconds", "Duration of the transcribed audio")


def create_app(
    scheduler: Scheduler, model_name: str, api_key: str | None, max_bytes: int, max_requests: int
) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(AdmissionMiddleware, api_key, max_bytes, max_requests)
    model = {"id": model_name, "object": "model", "created": int(time.time()), "owned_by": "user"}

    @app.exception_handler(HTTPException)
    async def handle_http_error(_: Request, error: HTTPException) -> Response:
        return protocol.create_error_response(error)

    @app.exception_handler(RequestValidationError)
    async def handle_invalid_form(_: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        name = str(first["loc"][:2][-1])
        return protocol.create_error_response(HTTPException(400, f"{name}: {first['msg']}"), name)

    @app.get("/health")
    async def check_health() -> dict[str, str]:
        if not scheduler.is_ready:
            raise HTTPException(503, "the model is loading; retry later")
        return {"status": "ready"}

    @app.get("/metrics")
    async def get_metrics() -> Response:
        return Response(generate_latest(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def list_models() -> dict[str, Any]:
        return {"object": "list", "data": [model]}

    @app.post("/v1/audio/transcriptions")
    async def create_transcription(
        request: Request, form: Annotated[protocol.TranscriptionForm, Form()]
    ) -> Response:
        await check_health()
        options, warnings = form.parse_options()
        file, max_seconds = form.file.file, scheduler.level_seconds[-1]
        seconds = await run_in_threadpool(estimate_duration, file, max_seconds)
        events: asyncio.Queue[Event] = asyncio.Queue()
        call_soon = asyncio.get_running_loop().call_soon_threadsafe
        job = Job(file, seconds, options, form.stream, lambda x: call_soon(events.put_nowait, x))
        scheduler.submit_job(job)

        async def cancel_on_disconnect() -> None:
            try:
                await request.receive()  # it also returns when the response is complete
            finally:
                scheduler.cancel_job(job)
                events.put_nowait(HTTPException(499, "the client disconnected"))

        async def receive_event() -> Event:
            if isinstance(event := await events.get(), Success):
                AUDIO_SECONDS.inc(event.seconds)
                warnings.extend(event.transcript.warnings)
            return event

        async def stream_events(event: Event) -> AsyncIterator[str]:
            sent_length = 0
            while not isinstance(event, HTTPException):
                text = event if isinstance(event, str) else event.transcript.text
                if delta := text[sent_length:]:
                    yield protocol.format_event(type="transcript.text.delta", delta=delta)
                if isinstance(event, Success):
                    fields = {"text": text, "warnings": warnings}
                    yield protocol.format_event(type="transcript.text.done", **fields)
                    return
                sent_length, event = sent_length + len(delta), await receive_event()
            yield protocol.format_event(error=protocol.format_error(event))

        request.state.watcher = asyncio.create_task(cancel_on_disconnect())
        if isinstance(event := await receive_event(), HTTPException):
            return protocol.create_error_response(event)
        if isinstance(event, Success) and not form.stream:
            arguments = event, form, options.language, warnings
            return await run_in_threadpool(protocol.create_response, *arguments)
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # for proxies
        return StreamingResponse(stream_events(event), 200, headers, "text/event-stream")

    return app
