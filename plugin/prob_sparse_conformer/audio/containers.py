"""The decoding loop for files and live input: any container and codec that FFmpeg reads."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, groupby
from typing import Any

import av
import numpy as np

from prob_sparse_conformer.audio.damage import MIN_GAP_SECONDS, DamageMeter
from prob_sparse_conformer.audio.files import MAX_OGG_PAGE_BYTES, AudioFile
from prob_sparse_conformer.audio.resampling import resample_frames
from prob_sparse_conformer.common import progress
from prob_sparse_conformer.errors import InputError
from prob_sparse_conformer.standalone.sound import Sound, mix_down

MAX_HOURS = 10
MAX_MISSING_FRACTION = 0.1  # of a file's audio; more is an error
RESYNC_BYTES = 2**15  # after an error, a demuxer searches at least this far for the next packet


@dataclass
class TrackDecoder:
    """Decodes one audio track. `decode` resolves `track` and sets the two counts."""

    file: AudioFile
    track: int | None = None  # None selects the container's default track
    raw_rate: int | None = None  # the sample rate, if the file is raw 16-bit mono samples
    track_count: int = 0
    channel_count: int = 0

    def decode(self, sample_rate: int, channel: int | None, in_blocks: bool) -> Iterator[Sound]:
        """Yield consecutive parts of the mix or of `channel`; if `in_blocks`, of at most 1 s."""
        empty = np.zeros(0, np.float32)
        try:
            run: Any
            for frame_format, run in groupby(self._read_frames_and_gaps(), _get_frame_format):
                if frame_format is None:
                    yield Sound(empty, sample_rate, [(0, sum(run))])
                    continue
                blocks = resample_frames(run, sample_rate, keep_channels=channel is not None)
                for part in ([block] for block in blocks) if in_blocks else [blocks]:
                    yield Sound(mix_down(part, channel), sample_rate)
        except MemoryError:  # FFmpeg's is also an FFmpegError
            raise
        except (av.FFmpegError, ValueError) as error:
            raise self.file.make_error(getattr(error, "strerror", error)) from error
        yield Sound(empty, sample_rate, warnings=self._report_damage())

    def _read_frames_and_gaps(self) -> Iterator[av.AudioFrame | float]:
        is_live = self.file.origin is None
        self.size_ratio = 1 if is_live or self.raw_rate else self.file.get_declared_size_ratio()
        options = {}
        if self.raw_rate:
            self.file.demuxer, options["sample_rate"] = "s16le", str(round(self.raw_rate))
        if is_live or self.size_ratio < 1:
            options["ignore_length"] = "1"
        if is_live:  # a long analysis would delay the first words
            options["analyzeduration"] = "100000"
        self.next_offset: int | None = 0
        while (offset := self.next_offset) is not None:
            with self.file.open(offset, **options) as container:
                if container.format.name == "aac" and "fflags" not in options:
                    options["fflags"] = "+noparse"  # its parser reports wrong byte positions
                    continue
                stream = self._select_stream(container)
                if not offset:
                    self.meter = meter = DamageMeter(self.file, container, stream)
                for packet in self._demux(container, offset):
                    try:
                        frames = packet.decode() if packet.stream is stream else []
                    except av.FFmpegError:
                        meter.reject_packet(packet)
                        continue
                    meter.add_packet(packet)
                    for frame in frames:
                        if gap := meter.add_frame(frame):
                            yield gap
                        progress.report("reading", int(meter.decoded), int(meter.declared_end))
                        yield frame
                    require_within_limit(self.file.name, 0 if is_live else meter.decoded)

    def _select_stream(self, container: Any) -> Any:
        streams, name = container.streams.audio, self.file.name
        if not streams:
            raise InputError(f"{name} has no sound track")
        if self.size_ratio < 1 and container.format.name != "wav":
            raise InputError(f"the header of {name} declares fewer samples than the file contains")
        if self.track is None:
            is_default = [av.stream.Disposition.default in s.disposition for s in streams]
            self.track = int(np.argmax(is_default))
        if self.track not in range(len(streams)):
            raise InputError(f"{name} has no track {self.track!r}; its last is {len(streams) - 1}")
        if (codec := streams[self.track].codec_context) is None:
            raise self.file.make_error(f"FFmpeg has no decoder for its track {self.track}")
        self.track_count, self.channel_count = len(streams), max(self.channel_count, codec.channels)
        return streams[self.track]

    def _demux(self, container: Any, offset: int) -> Iterator[Any]:
        """Yield the packets of all streams, and resume after errors.

        FFmpeg fails where a chained Ogg file changes its parameters. That sets `next_offset`.
        """
        self.next_offset, position = None, 0
        for error_count in count(1):
            try:
                for packet in container.demux():
                    position = packet.pos or position
                    yield packet
                return
            except av.FFmpegError:
                start = offset + position + 1
                if (index := self.file.read(start, 3 * MAX_OGG_PAGE_BYTES).find(b"OggS\0\2")) >= 0:
                    self.next_offset = start + index
                    return
                self.meter.add_fault(2)
                if error_count > self.file.size // RESYNC_BYTES + 2:
                    return

    def _report_damage(self) -> list[str]:
        """Return the warnings. Raise if a file, but not a live source, lacks too much audio."""
        meter, name, is_live = self.meter, self.file.name, self.file.origin is None
        if not meter.decoded and (meter.rejected or meter.fault > 1 or self.size_ratio > 1):
            raise self.file.make_error("none of its audio can be decoded")
        end_loss = meter.measure_end(self.size_ratio)
        if (lost := meter.missing + end_loss) < MIN_GAP_SECONDS:
            return [f"{name} breaks off at {meter.played:.1f} s; any more is lost"] * (end_loss > 0)
        cause = "damaged" if meter.missing > end_loss else "cut off or damaged"
        message = f"{name} is {cause}: {lost:.1f} s of {meter.decoded + lost:.1f} s is missing"
        if lost > MAX_MISSING_FRACTION * (meter.decoded + lost) and not is_live:
            raise InputError(
                f"{message}, which is over {MAX_MISSING_FRACTION:.0%}; "
                "to transcribe the rest, convert the file with ffmpeg first"
            )
        return [message]


def require_within_limit(name: str, seconds: float) -> None:
    if seconds > MAX_HOURS * 3600:
        raise InputError(f"{name} is over the limit of {MAX_HOURS} hours; split the input")


def _get_frame_format(frame: av.AudioFrame | float) -> object:
    """None for a gap. A stream may change its format midway, but a resampler accepts only one."""
    if isinstance(frame, float):
        return None
    return frame.format.name, frame.layout.name, frame.sample_rate
