"""Progress bars on stderr. Library code reports its stages, which show only if a caller listens."""

import io
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, redirect_stderr
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

if TYPE_CHECKING:
    from tqdm import tqdm

Item = TypeVar("Item")
Listener = Callable[[str, int, int], None]  # a stage, and how much of its total is done

LOG_SECONDS = 10  # between updates, if stderr is not a terminal
CONTROL_CODE = re.compile(r"\x1b\[[\d;]*[A-Za-z]|\r")

_listener: ContextVar[Listener | None] = ContextVar("stage", default=None)
preemption_handler: ContextVar[Callable[[], None] | None] = ContextVar("preempt", default=None)


class LogStream(io.TextIOBase):
    """Wraps a `stream` that is not a terminal. Each state of a bar becomes a plain line."""

    def __init__(self, stream: TextIO, interval_seconds: float = 0) -> None:
        self.stream, self.interval_seconds, self.next_time = stream, interval_seconds, 0.0

    def write(self, text: str) -> int:
        line, now = CONTROL_CODE.sub("", text).strip(), time.monotonic()
        if line and (now >= self.next_time or "\r" not in text):
            print(line, file=self.stream, flush=True)
            self.next_time = now + self.interval_seconds
        return len(text)


def redirect_bars_to_log() -> AbstractContextManager[object]:
    """Keep another library from redrawing its bars in a log file as on a terminal."""
    log: Any = LogStream(sys.stderr, LOG_SECONDS)
    return nullcontext() if sys.stderr.isatty() else redirect_stderr(log)


def write_text(text: str, stream: TextIO) -> None:
    """On a terminal, any bar is cleared first and redrawn after."""
    from tqdm import tqdm

    with tqdm.external_write_mode():
        stream.write(text)


def create_bar(items: Iterable[Item] = (), **options: Any) -> "tqdm[Item]":
    from tqdm import tqdm

    if not sys.stderr.isatty():
        options |= {"file": LogStream(sys.stderr), "mininterval": LOG_SECONDS, "ncols": 0}
    return tqdm(items, **options)


def allow_preemption() -> None:
    """Let a server run a shorter request on this thread, or raise to cancel the current one.

    The caller must hold no lock, and have no data in a buffer that other calls share.
    """
    if handler := preemption_handler.get():
        handler()


def report(stage: str, done: int, total: int) -> None:
    allow_preemption()
    if listener := _listener.get():
        listener(stage, done, total)


def track_steps(stage: str, items: Sequence[Item]) -> Iterator[Item]:
    for done, item in enumerate(items):
        report(stage, done, len(items))
        yield item


@contextmanager
def report_to(listener: Listener | None) -> Iterator[None]:
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def show_stages(label: str) -> Iterator[None]:
    """Show one bar, which restarts for each stage that is reported within the block."""
    current = None

    def update_bar(stage: str, done: int, total: int) -> None:
        nonlocal current
        if stage != current:
            current = stage
            bar.set_description_str(f"{label}: {stage}", refresh=False)
            bar.reset(total)
        bar.update(done - bar.n)

    bar_format = "{l_bar}{bar}| {elapsed}<{remaining}"
    bar: tqdm[None] = create_bar(
        desc=label, total=1, bar_format=bar_format, leave=False, miniters=1
    )
    with bar, report_to(update_bar):
        yield
