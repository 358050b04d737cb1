"""Place decoded frames on a player's timeline, and measure the audio lost to damage.

Only a fault is damage: a packet that does not decode, skipped bytes, or a truncated file. Declared
durations and timestamp jumps measure that damage but prove none, since healthy files have both.
"""

from typing import Any

import av

from prob_sparse_conformer.audio.files import AudioFile

MIN_GAP_SECONDS = 0.1  # timestamps jitter by less, and a shorter loss contains no word
PADDING_SECONDS = 0.5  # a codec's priming and padding may count in a declared duration
CLOCK_RESET_SECONDS = 10  # FFmpeg's own threshold, for formats whose timestamps may restart
FAULT_DELAY_SECONDS = 3  # demuxers buffer, so a timestamp may jump this far from its fault
MAX_OVERHEAD_BYTES = 1024  # of a container's own headers between two packets
UNKNOWN_SECONDS = 0.001  # stands for a loss of unknown duration
UNTIMED_FORMATS = {"aac", "ac3", "eac3", "mp3"}
# For other formats FFmpeg estimates the duration, or passes on a placeholder.
DURATION_FORMATS = {"ape", "flac", "flv", "matroska", "mov", "nistsphere", "tta", "wv"}


class DamageMeter:
    """Follows the packets and frames of one audio stream. Times are in seconds."""

    def __init__(self, file: AudioFile, container: Any, stream: Any) -> None:
        self.file, self.format = file, container.format.name.partition(",")[0]
        self.may_restart = bool(container.format.flags & av.format.Flags.ts_discont.value)
        self.bit_rate = stream.codec_context.bit_rate or 0  # decoding changes it
        self.origin = (container.start_time or 0) / av.time_base  # the timestamp of second 0
        self.declared_end = (container.duration or 0) / av.time_base
        if stream.duration:  # in Matroska and FLV, only an estimate gives a stream a duration
            end = float(((stream.start_time or 0) + stream.duration) * stream.time_base)
            self.declared_end = 0 if self.format in ("flv", "matroska") else end
        self.played = self.decoded = self.missing = 0.0  # `played` includes the gaps
        self.rejected = 0.0  # what did not decode since the last frame
        self.fault = self.fault_time = 0.0  # the largest recent fault, and its time
        self.pause = self.pause_time = 0.0  # the last gap that no fault has explained
        self.offset = self.byte_count = 0  # the end and the total size of the valid packets
        self.last_packets: dict[int, Any] = {}  # by stream

    def add_fault(self, seconds: float) -> None:
        """`seconds` estimates the loss. A jump of up to four times that is attributed to it."""
        if seconds >= self.fault or self.played > self.fault_time + FAULT_DELAY_SECONDS:
            self.fault, self.fault_time = seconds, self.played

    def reject_packet(self, packet: Any) -> None:
        self.rejected += max(float((packet.duration or 0) * packet.time_base), UNKNOWN_SECONDS)
        self.add_fault(max(1, self._to_seconds(packet.size)))

    def add_packet(self, packet: Any) -> None:
        """Count a packet of any stream that was not rejected. An empty one flushes a decoder."""
        size = packet.size
        if not size or (self.format == "mp3" and memoryview(packet)[:3] == b"TAG"):
            return
        position = packet.pos or 0  # the packets of an Ogg page share one, and some have none
        if packet.is_corrupt:
            self.add_fault(1)
        if not self.decoded:  # tags and pictures come first, and a stream may start in mid-frame
            self.offset = position
        elif position > self.offset:
            self._skip_to(position)
        self.offset = max(self.offset, position) + size
        self.byte_count += size
        self.last_packets[packet.stream_index] = packet

    def _skip_to(self, position: int) -> None:
        if self.format in UNTIMED_FORMATS:  # skipped bytes are the only measure of a loss
            start = self.offset
            while self.offset < position and (end := self.file.skip_tag(self.offset)) > self.offset:
                self.offset = end
            seconds = self._to_seconds(max(0, position - self.offset), self.bit_rate)
            # FFmpeg discards the frame after a tag together with the tag.
            self.rejected = 0 if self.offset > start and seconds < PADDING_SECONDS else seconds
        elif position - self.offset > MAX_OVERHEAD_BYTES and self.format != "mov":  # MP4 seeks
            self.add_fault(0)
            if self.fault or self.format != "mpegts":  # it has padding, and flags its own losses
                self.add_fault(self._to_seconds(position - self.offset))
            if self.pause < 4 * self.fault and self.played < self.pause_time + FAULT_DELAY_SECONDS:
                self.missing, self.pause = self.missing + self.pause, 0.0

    def _to_seconds(self, byte_count: int, bit_rate: int = 0) -> float:
        return byte_count * (8 / bit_rate if bit_rate else self.decoded / max(1, self.byte_count))

    def add_frame(self, frame: av.AudioFrame) -> float:
        """Return the duration of the gap before `frame`, whether it is a pause or a loss."""
        if self.format in UNTIMED_FORMATS or frame.time is None:
            gap = lost = self.rejected if self.decoded else 0.0
        else:
            gap, lost = self._classify_jump(frame.time - self.origin - self.played)
        seconds = frame.samples / frame.sample_rate
        self.played, self.decoded = self.played + gap + seconds, self.decoded + seconds
        self.missing, self.rejected = self.missing + lost, 0.0
        return gap

    def _classify_jump(self, jump: float) -> tuple[float, float]:
        """Return the gap that a timestamp jump leaves, and how much of that gap is lost audio."""
        if -PADDING_SECONDS < jump <= MIN_GAP_SECONDS and not self.rejected:
            return 0.0, 0.0
        self.add_fault(0)  # expires an old fault
        if self.decoded and jump > 0 and (jump < 4 * self.fault or self.format == "flac"):
            return jump, jump  # FLAC numbers its frames, so it cannot pause
        if self.may_restart and (jump < 0 or (jump > CLOCK_RESET_SECONDS and self.format != "ogg")):
            self.origin, jump = self.origin + jump, 0.0
        if self.decoded and jump > self.rejected:
            self.pause, self.pause_time = jump - self.rejected, self.played + jump
        return max(0.0, jump), min(max(0.0, jump), self.rejected)

    def measure_end(self, size_ratio: float) -> float:
        """The duration lost after the last frame."""
        is_cut = self.fault > 1 and self.fault_time == self.played  # the audio ends at a fault
        if self.file.origin is None:  # a live source may be stopped at any byte
            return UNKNOWN_SECONDS * is_cut
        is_cut |= self.format == "ogg" and self.file.ends_inside_ogg_page()
        self.pause = 0.0  # an index may follow the last packet
        self._skip_to(self.file.size)
        packets = [] if self.format == "mp3" else self.last_packets.values()
        ends = [float(((p.pts or 0) + (p.duration or 0)) * p.time_base) for p in packets]
        shortfall = self.declared_end - max([self.origin + self.played, *ends])
        if self.format == "mp3":  # its duration is declared only if the file is too small for it
            capacity = self._to_seconds(self.file.size - self.file.skip_tag(0), self.bit_rate)
            if self.declared_end < capacity + PADDING_SECONDS:
                shortfall = min(shortfall, self.rejected)
            self.rejected = 0  # padding may follow the last frame
        elif self.format not in DURATION_FORMATS:
            shortfall = self.played * (size_ratio - 1)
        elif self.decoded and not (self.fault or size_ratio > 1 or self.format == "nistsphere"):
            shortfall = 0  # a part of a file may keep the header of the whole
        return max(
            shortfall * (shortfall > MIN_GAP_SECONDS), self.rejected, UNKNOWN_SECONDS * is_cut
        )
