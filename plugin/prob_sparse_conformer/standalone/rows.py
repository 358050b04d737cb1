"""A transcript as a row of JSONL."""

import json
import math

from prob_sparse_conformer.standalone.vocabulary import Transcript

TIME_DIGITS = 3


def format_error_row(key: str, error: str) -> str:
    return json.dumps({"key": key, "error": error}, ensure_ascii=False)


def format_row(key: str, transcript: Transcript, seconds: float, channel: int | None = None) -> str:
    """`seconds` is the recording's duration, which is infinite for a live source."""
    row: dict[str, object] = {"key": key}
    if channel is not None:
        row["channel"] = channel
    row["text"] = transcript.text
    row |= transcript.tags
    row["words"] = [
        {
            "word": word.text,
            "start": round(word.start, TIME_DIGITS),
            "end": round(word.end, TIME_DIGITS),
            "confidence": round(word.confidence, 2),
        }
        for word in transcript.words
    ]
    if math.isfinite(seconds):
        row["duration"] = round(seconds, TIME_DIGITS)
    if transcript.warnings:
        row["warnings"] = list(transcript.warnings)
    return json.dumps(row, ensure_ascii=False)
