"""The output of `transcribe` and `render`: its arguments, and the writing of results."""

import argparse
import io
import sys
from collections.abc import Callable, Sequence
from typing import Any

from prob_sparse_conformer.common import progress
from prob_sparse_conformer.errors import InputError, OptionError, ProbSparseError
from prob_sparse_conformer.pipeline.cue_timing import DEFAULT_STYLE, SubtitleStyle

Results = Sequence[Any]  # of one recording: a `Success` or a `Failure`, or one for each channel

SUFFIXES = {"text": ".txt", "jsonl": ".jsonl", "srt": ".srt", "vtt": ".vtt"}  # by format
SUBTITLES = {"srt", "vtt"}


def parse_formats(text: str) -> list[str]:
    if not SUFFIXES.keys() >= set(names := [name.strip() for name in text.split(",")]):
        raise argparse.ArgumentTypeError(f"choose from {', '.join(SUFFIXES)}, not {text!r}")
    return list(dict.fromkeys(names))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "text (the default), jsonl with word times, srt or vtt; several need --output-dir"
    parser.add_argument("--format", type=parse_formats, default="text", metavar="A,B", help=text)
    group = parser.add_argument_group("subtitles")
    for name, metavar, text in (
        ("max_line_width", "COLUMNS", "of each of a cue's two lines"),
        ("max_chars_per_second", "N", "the reading speed, where the pauses allow it"),
        ("min_gap", "SECONDS", "between two cues"),
    ):
        default, flag = getattr(DEFAULT_STYLE, name), f"--{name.replace('_', '-')}"
        text += " (default: %(default)g)"
        group.add_argument(flag, type=type(default), default=default, metavar=metavar, help=text)


def print_warning(message: str) -> None:
    progress.write_text(f"prob-sparse: warning: {message}\n", sys.stderr)


class Writer:
    """Writes to the stdout that it was created under, unless `write_file` is set."""

    write_file: Callable[[str, str, str], None] | None = None  # takes a key, a suffix and the text
    with_key = False  # whether a line of text on stdout starts with its key

    def __init__(self, args: argparse.Namespace) -> None:
        self.formats, self.stdout = args.format, sys.stdout
        self.style = SubtitleStyle(args.max_line_width, args.max_chars_per_second, args.min_gap)
        if len(self.formats) > 1 and not args.output_dir:
            raise OptionError("several formats need --output-dir")
        if isinstance(self.stdout, io.TextIOWrapper):  # UTF-8 in any locale, and with no delay
            self.stdout.reconfigure(
                encoding="utf-8", errors="backslashreplace", line_buffering=True
            )

    def require_capacity(self, recording_count: int) -> None:
        if recording_count > 1 and self.write_file is None and self.formats[0] in SUBTITLES:
            raise InputError(
                f"subtitles are for one recording at a time, not {recording_count}; "
                "give --output-dir"
            )

    def write_results(self, results: Results) -> int:
        """Write a recording's results, or report its error. Returns the exit status."""
        from prob_sparse_conformer.pipeline.formats import format_json_row, render_results
        from prob_sparse_conformer.pipeline.transcription import Failure

        key = results[0].key
        if failure := next((result for result in results if isinstance(result, Failure)), None):
            progress.write_text(f"prob-sparse: error: {failure.error}\n", sys.stderr)
            if self.formats == ["jsonl"] and self.write_file is None:
                progress.write_text(f"{format_json_row(failure)}\n", self.stdout)
            return 1
        for warning in dict.fromkeys(x for result in results for x in result.transcript.warnings):
            print_warning(f"{key}: {warning}")
        if self.write_file is None:
            text = render_results(results, self.formats[0], self.with_key, self.style)
            progress.write_text(text, self.stdout)
            return 0
        try:
            for form in self.formats:
                self.write_file(
                    key, SUFFIXES[form], render_results(results, form, style=self.style)
                )
        except (ProbSparseError, OSError) as error:
            return self.write_results([Failure(key, str(error))])
        return 0
