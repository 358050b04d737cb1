"""The requests, responses, events and errors of OpenAI's transcription API."""

import json
import math
import re
import zlib
from statistics import fmean
from typing import Any, Literal, NamedTuple

from fastapi import UploadFile
from fastapi.responses import JSONResponse, PlainTextResponse, Response
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from prob_sparse_conformer.pipeline.formats import render_results, split_sentences
from prob_sparse_conformer.pipeline.transcription import Success
from prob_sparse_conformer.standalone.vocabulary import WORD, Transcript

MAX_TEXT_CHARACTERS = 100_000  # of `prompt`, `hotwords` or `keywords`
MAX_TERM_WORDS = 4  # a longer part of a prompt is prose
MAX_HEADER_CHARACTERS = 3000  # nginx refuses a response with over 4 KiB of headers
TERM_SEPARATOR = re.compile(r"[,;\r\n\u3001\ufeff\uff0c\uff1b]")
SENTENCE_END = re.compile(r"[?!\u2026\u3002\uff01\uff1f]|\w{3}\.(\s|$)")
ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class CallOptions(NamedTuple):
    """Requests share a batch only if these are equal."""

    hotwords: tuple[str, ...] = ()
    hotword_weight: float | None = None
    language: str | None = None


class TranscriptionForm(BaseModel, extra="allow"):
    file: UploadFile
    model: str = ""  # any name is accepted, since many clients always send whisper-1
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    granularities: list[Literal["word", "segment"]] = Field([], alias="timestamp_granularities[]")
    stream: bool = False
    temperature: float = 0
    language: str = ""
    languages: list[str] = Field([], alias="languages[]")
    prompt: str = Field("", max_length=MAX_TEXT_CHARACTERS)
    keywords: list[str] = Field([], alias="keywords[]")
    hotwords: list[str] = []
    hotword_list: list[str] = Field([], alias="hotwords[]")  # how the Python client sends a list
    hotword_weight: float | None = None

    def parse_options(self) -> tuple[CallOptions, list[str]]:
        """Return the options, and a warning for each field that has no effect."""
        if self.stream and self.response_format not in ("json", "text"):
            raise HTTPException(400, "stream=true needs response_format json or text")
        hotwords = ",".join(self.keywords + self.hotwords + self.hotword_list)
        if len(hotwords) > MAX_TEXT_CHARACTERS:
            raise HTTPException(413, f"the hotwords are over {MAX_TEXT_CHARACTERS} characters")
        unused = [*(self.model_extra or ()), *["temperature"] * bool(self.temperature)]
        warnings = [f"{name} is not supported, and was ignored" for name in unused]
        if not is_term_list(prompt := self.prompt):
            warnings.append("prompt was ignored, since it is not a comma-separated list of terms")
            prompt = ""
        terms = split_terms(hotwords) + split_terms(prompt.strip().removesuffix("."))
        language = self.language or (self.languages[0] if len(self.languages) == 1 else None)
        return CallOptions(tuple(terms), self.hotword_weight, language), warnings


def split_terms(text: str) -> list[str]:
    return [term.strip() for term in TERM_SEPARATOR.split(text) if term.strip()]


def is_term_list(prompt: str) -> bool:
    """Clients also send the previous sentence, and boosting that would insert its words."""
    terms = split_terms(prompt)
    if len(terms) > 2:
        terms[-1] = terms[-1].removesuffix(".")
    # In a script without spaces, a word has about two of `WORD`'s matches, or 15 code points.
    counts = (max(len(x.split()), len(WORD.findall(x)) / 2, len(x) / 15) for x in terms)
    return max(counts, default=0) <= MAX_TERM_WORDS and not any(map(SENTENCE_END.search, terms))


def create_response(
    result: Success, form: TranscriptionForm, language: str | None, warnings: list[str]
) -> Response:
    transcript = result.transcript
    if form.response_format in ("text", "srt", "vtt"):
        media_type = "text/vtt" if form.response_format == "vtt" else "text/plain"
        text = render_results([result], form.response_format)
        return PlainTextResponse(text, 200, _create_warning_header(warnings), media_type)
    usage = {"type": "duration", "seconds": round(result.seconds, 3)}
    body: dict[str, Any] = {"text": transcript.text, "usage": usage, "warnings": warnings}
    if form.response_format == "verbose_json":
        sentences = split_sentences(transcript)
        language = transcript.tags.get("language") or language or "unknown"
        body |= {"task": "transcribe", "language": language}
        body["duration"] = usage["seconds"]
        body["segments"] = [_format_segment(*item) for item in enumerate(sentences)]
        if "word" in form.granularities:
            body["words"] = [
                {"word": word.text, "start": round(word.start, 3), "end": round(word.end, 3)}
                for word in transcript.words
            ]
    return JSONResponse(body)


def _format_segment(index: int, sentence: Transcript) -> dict[str, Any]:
    words, encoded = sentence.words, sentence.text.encode()
    return {
        "id": index,
        "start": round(words[0].start, 3),
        "end": round(words[-1].end, 3),
        "text": sentence.text,
        "avg_logprob": fmean(math.log(max(word.confidence, 1e-9)) for word in words),
        "compression_ratio": len(encoded) / len(zlib.compress(encoded)),
        # Clients require these fields of Whisper's, which have no counterpart here.
        **{"seek": 0, "tokens": [], "temperature": 0.0, "no_speech_prob": 0.0},
    }


def _create_warning_header(warnings: list[str]) -> dict[str, str]:
    """JSON in ASCII, so that no text can end the header."""
    count = len(warnings)
    while len(value := json.dumps(warnings[:count])) > MAX_HEADER_CHARACTERS:
        count //= 2
    if count < len(warnings):
        value = json.dumps(
            [*warnings[:count], f"{len(warnings) - count} more; use json to see all"]
        )
    return {"X-Warnings": value} if warnings else {}


def format_event(**fields: Any) -> str:
    return f"data: {json.dumps(fields)}\n\n"


def format_error(error: HTTPException, param: str | None = None) -> dict[str, Any]:
    default = "server_error" if error.status_code >= 500 else "invalid_request_error"
    error_type = ERROR_TYPES.get(error.status_code, default)
    return {"message": error.detail, "type": error_type, "param": param, "code": None}


def create_error_response(error: HTTPException, param: str | None = None) -> Response:
    headers = {"Retry-After": "1"} if error.status_code in (429, 503) else error.headers
    return JSONResponse({"error": format_error(error, param)}, error.status_code, headers)
