"""Turn speech into text."""

import argparse
import math
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prob_sparse_conformer.cli import add_allow_pipes, make_count_parser, model_arguments, output
from prob_sparse_conformer.cli.output import SUBTITLES, SUFFIXES, Results
from prob_sparse_conformer.common import progress
from prob_sparse_conformer.common.checks import require_package
from prob_sparse_conformer.errors import InputError
from prob_sparse_conformer.models.hub import DEFAULT_MODEL, KNOWN_MODELS

if TYPE_CHECKING:
    from prob_sparse_conformer.audio.pipe import Pipe
    from prob_sparse_conformer.audio.recordings import Recording
    from prob_sparse_conformer.pipeline.recognizer import Recognizer

STDIN_KEY = "stdin"
MIN_FILES_TO_LOG = 10  # for fewer files, a progress bar is shown only on a terminal


def parse_channels(text: str) -> str | int:
    if text not in ("mix", "separate") and not text.isdecimal():
        raise argparse.ArgumentTypeError(f"give mix, separate or a number from 0, not {text}")
    return int(text) if text.isdecimal() else text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    text = "audio or video, a directory or a list; - is standard input, which may be live"
    add("audio", metavar="AUDIO", nargs="+", help=text)
    text = f"(default: {DEFAULT_MODEL}, {KNOWN_MODELS[DEFAULT_MODEL].summary})"
    add("--model", default=DEFAULT_MODEL, help=f"{model_arguments.MODEL_HELP} {text}")
    output.add_arguments(parser)
    text = "write DIR/PATH.EXT (DIR/ID.EXT for a list's ids), and skip recordings that are done"
    add("--output-dir", type=Path, metavar="DIR", help=text)
    text = "mix them (the default), transcribe each, or take channel N; the first is 0"
    add("--channels", type=parse_channels, default="mix", metavar="mix|separate|N", help=text)
    text = "the sound track to read, from 0 (default: the default one, or the first with sound)"
    add("--track", type=make_count_parser(0), metavar="N", help=text)
    text = "the rate of raw 16-bit mono samples, on standard input or in a .pcm file"
    add("--sample-rate", type=make_count_parser(1), metavar="HZ", help=text)
    text = "spread the recordings over the workers of this Dask scheduler, such as tcp://HOST:8786"
    add("--scheduler", metavar="ADDRESS", help=text)
    add_allow_pipes(parser)
    model_arguments.add_sparse_options(parser)
    model_arguments.add_run_options(parser)
    model_arguments.add_search_options(parser)


def run(args: argparse.Namespace) -> int:
    from prob_sparse_conformer.audio.recordings import is_list, list_recordings
    from prob_sparse_conformer.pipeline.output_directory import OutputDirectory

    writer, first = output.Writer(args), args.audio[0]
    writer.with_key = len(args.audio) > 1 or os.path.isdir(first) or is_list(Path(first))  # noqa: PTH112
    with redirect_stdout(sys.stderr):  # what the toolkits print must stay out of the results
        if "-" in args.audio:
            stream = _transcribe_stdin(args)
        else:
            recordings = list_recordings(list(map(Path, args.audio)), args.allow_pipes)
            if args.output_dir:
                directory = OutputDirectory(args.output_dir, [SUFFIXES[x] for x in args.format])
                recordings, writer.write_file = (
                    directory.select_pending(recordings),
                    directory.write,
                )
            writer.require_capacity(len(recordings))
            stream = _transcribe_files(recordings, args)
        return max(map(writer.write_results, stream), default=0)


def _transcribe_files(
    recordings: "Sequence[Recording]", args: argparse.Namespace
) -> Iterable[Results]:
    if all(recording.problem for recording in recordings):  # a typo should not cost a download
        from prob_sparse_conformer.pipeline.transcription import Failure

        return [[Failure(recording.key, str(recording.problem))] for recording in recordings]
    is_few = len(recordings) < (2 if sys.stderr.isatty() else MIN_FILES_TO_LOG)
    if args.scheduler:
        results = _transcribe_on_cluster(recordings, args)
    else:
        results = _transcribe_recordings(_load_recognizer(args), recordings, args)
    return progress.create_bar(results, total=len(recordings), unit="file", disable=is_few)


def _transcribe_on_cluster(
    recordings: "Sequence[Recording]", args: argparse.Namespace
) -> Iterator[Results]:
    require_package("distributed", "dask", "--scheduler")
    from prob_sparse_conformer.pipeline.cluster import transcribe_on_cluster

    model_arguments.resolve_search(args)  # so that a bad argument does not wait for a worker
    # A worker has another working directory. A hub id stays as it is.
    fields = {k: x.absolute() if isinstance(x, Path) else x for k, x in vars(args).items()}
    if (model := Path(args.model)).exists():
        fields["model"] = str(model.absolute())
    worker_args = argparse.Namespace(**fields | {"audio": None})

    def load(warn: Callable[[str], object]) -> Any:
        return partial(
            _transcribe_recordings, _load_recognizer(worker_args, warn), args=worker_args
        )

    in_order = not args.output_dir
    return transcribe_on_cluster(args.scheduler, load, recordings, in_order, output.print_warning)


def _load_recognizer(
    args: argparse.Namespace, warn: Callable[[str], object] = output.print_warning
) -> "Recognizer":
    decoder, search = model_arguments.resolve_search(args)
    model = model_arguments.load_runnable(args)
    from prob_sparse_conformer.decoding.options import DecodingOptions

    recognizer = model.recognizer(decoder, DecodingOptions(toolkit_options=search))
    return recognizer.with_hotwords(args.hotwords, args.hotword_weight, warn)


def _transcribe_recordings(
    recognizer: "Recognizer",
    recordings: "Sequence[Recording]",
    args: argparse.Namespace,
    content: bytes | None = None,
) -> Iterator[Results]:
    """`content` stands in for the recording's file."""
    from prob_sparse_conformer.audio import read_channels
    from prob_sparse_conformer.pipeline.transcription import transcribe_recordings

    read = partial(
        read_channels, source_rate=args.sample_rate, channels=args.channels, track=args.track
    )
    results = transcribe_recordings(
        recognizer,
        recordings,
        show_progress=True,
        read=read if content is None else lambda _, rate: read(content, rate),
    )
    if args.channels != "separate":
        return ([result] for result in results)  # grouping would wait for the next result
    return (list(group) for _, group in groupby(results, lambda result: result.key))


def _transcribe_stdin(args: argparse.Namespace) -> Iterable[Results]:
    if len(args.audio) > 1 or args.output_dir or args.scheduler:
        raise InputError(
            "standard input cannot go with other recordings, --output-dir or --scheduler"
        )
    if sys.stdin.isatty():
        raise InputError("standard input is a terminal; pipe audio into the command")
    from prob_sparse_conformer.audio.pipe import Pipe
    from prob_sparse_conformer.audio.recordings import Recording

    pipe = Pipe(sys.stdin.fileno())
    recognizer = _load_recognizer(args)
    if sys.stdin.seekable() or not pipe.is_live():
        return _transcribe_recordings(
            recognizer, [Recording(STDIN_KEY, Path("-"))], args, pipe.read_all()
        )
    if args.channels == "separate":
        raise InputError("--channels separate needs a whole file; from a live source, pick one")
    return _transcribe_live(recognizer, pipe, args)


def _transcribe_live(
    recognizer: "Recognizer", pipe: "Pipe", args: argparse.Namespace
) -> Iterator[Results]:
    from prob_sparse_conformer.pipeline.live import transcribe_live
    from prob_sparse_conformer.pipeline.transcription import Success
    from prob_sparse_conformer.standalone.vocabulary import Transcript

    channel = None if args.channels == "mix" else args.channels
    chunks = pipe.read_chunks(recognizer.sample_rate, args.sample_rate, channel, args.track)
    parts = []
    with _close_on_signal(pipe):
        try:
            for part in transcribe_live(recognizer, chunks):
                if args.format[0] in SUBTITLES:
                    parts.append(part)
                else:
                    yield [Success(STDIN_KEY, part, seconds=math.inf)]
        finally:  # also after an error
            if args.format[0] in SUBTITLES:
                yield [Success(STDIN_KEY, Transcript.joined(parts), seconds=math.inf)]


@contextmanager
def _close_on_signal(pipe: "Pipe") -> Iterator[None]:
    """The first signal only ends the input, so that the last words are written before the exit."""
    received = []

    def close_pipe(number: int, _: object) -> None:
        received.append(number)
        signal.signal(number, previous_handlers[number])
        pipe.close()

    numbers = [signal.SIGINT, signal.SIGTERM]
    if os.name == "posix" and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # not under nohup
        numbers.append(signal.SIGHUP)
    previous_handlers: dict[int, Any] = {n: signal.signal(n, close_pipe) for n in numbers}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
    if received:
        raise SystemExit(128 + received[0])
