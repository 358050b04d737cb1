"""Audio from a pipe, which may be a complete file or an endless live source."""

import os
import threading
import time
from collections.abc import Iterator

from prob_sparse_conformer.audio.containers import TrackDecoder
from prob_sparse_conformer.audio.files import AudioFile
from prob_sparse_conformer.errors import InputError
from prob_sparse_conformer.standalone.sound import Sound

LIVE_AFTER_SECONDS = 2
MAX_BUFFER_BYTES = 2**26  # beyond this the writer blocks
HISTORY_BYTES = 2**24  # kept after they are read, so that headers and tags can be read again
MAX_CHUNK_SECONDS = 30


class Pipe(AudioFile):
    """A thread drains the pipe from the start, since a recorder that blocks drops samples."""

    def __init__(self, descriptor: int) -> None:
        super().__init__("standard input", None)
        self.buffer, self.buffer_offset = bytearray(), 0
        self.is_closed, self.condition = False, threading.Condition()
        self.deadline = time.monotonic() + LIVE_AFTER_SECONDS
        threading.Thread(target=self._drain, args=[descriptor], daemon=True).start()

    def _drain(self, descriptor: int) -> None:
        try:
            while block := os.read(descriptor, 2**16):
                with self.condition:
                    self.condition.wait_for(lambda: len(self.buffer) < MAX_BUFFER_BYTES)
                    if self.is_closed:
                        return
                    self.buffer += block
                    self.condition.notify_all()
        finally:
            self.close()

    def close(self) -> None:
        """Accept no more input. What has arrived can still be read."""
        with self.condition:
            self.is_closed = True
            self.condition.notify_all()

    def is_live(self) -> bool:
        """Whether it is still open at the deadline. An MP4 never is, as its index may come last."""
        with self.condition:
            self.condition.wait_for(lambda: self.is_closed, self.deadline - time.monotonic())
            return not self.is_closed and self.buffer[4:8] != b"ftyp"

    @property
    def size(self) -> int:
        return self.buffer_offset + len(self.buffer)

    def read(self, offset: int, count: int) -> bytes:
        """At most `count` bytes, as soon as there are enough for a signature."""
        with self.condition:
            self.condition.wait_for(lambda: self.is_closed or self.size >= offset + min(count, 8))
            start = max(0, offset - self.buffer_offset)
            block, excess = bytes(self.buffer[start : start + count]), max(0, start - HISTORY_BYTES)
            del self.buffer[:excess]
            self.buffer_offset += excess
            self.condition.notify_all()
        return block

    def read_all(self) -> bytes:
        return b"".join(iter(lambda: self.read_next(HISTORY_BYTES), b""))

    def read_chunks(
        self, sample_rate: int, raw_rate: int | None, channel: int | None, track: int | None
    ) -> Iterator[Sound]:
        """Yield the audio as it arrives. A reader that falls behind gets longer chunks."""
        if (is_raw := self.is_headerless()) and raw_rate is None:
            raise InputError(f"{self.name} has no header; for raw samples, give --sample-rate")
        decoder, parts = TrackDecoder(self, track, raw_rate if is_raw else None), []
        try:
            for part in decoder.decode(sample_rate, channel, in_blocks=True):
                parts.append(part)
                backlog = (self.size - self.cursor) * decoder.meter.decoded / self.cursor
                if backlog < 2 or len(parts) >= MAX_CHUNK_SECONDS:  # in seconds
                    chunk, parts = Sound.concatenate(parts), []
                    yield chunk
        finally:
            if parts:
                yield Sound.concatenate(parts)
