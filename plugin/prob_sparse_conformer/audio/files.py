"""Byte-level access to an audio file, for the header fields that FFmpeg does not expose."""

import re
from contextlib import suppress
from dataclasses import dataclass
from io import BytesIO
from itertools import islice
from pathlib import Path
from types import SimpleNamespace
from typing import Any, Literal

import av
from av.container import InputContainer

from prob_sparse_conformer.errors import InputError

# Before release 19, which needs Python 3.12, PyAV rejects a file whose tags are not UTF-8.
OPEN_OPTIONS: Any = {"metadata_errors": "ignore"} if int(av.__version__.split(".")[0]) < 19 else {}
SIGNATURE = re.compile(
    rb"RIF[FX]|RF64|BW64|riff|FORM|fLaC|OggS|ID3[\x02-\x04]|\x1aE\xdf\xa3|NIST_1A|caff|\.snd|#!AMR|"
    rb"wvpk|MAC |TTA1|FLV\x01|\.RMF|0&\xb2u|\x06\x0e\+4|nut/|\.SoX|....(ftyp|moov|mdat|wide)",
    re.DOTALL,
)
STREAM_FORMATS = "mp3,aac,loas,ac3,eac3,dts,mpeg,mpegts"  # no signature; may start at any byte
TAG = re.compile(rb"ID3[\x02-\x04]\0.(?P<id3>[\0-\x7f]{4})|APETAGEX....(?P<ape>....)", re.DOTALL)
SIZE_FIELDS: dict[bytes, Literal["big", "little"]] = {  # the size of what follows the match
    rb"RF64.{24}(.{8}).*?data....": "little",
    rb"RIFF(....)(?=AVI )": "little",
    rb"riff.{12}(.{8})": "little",  # Wave64
    rb"0&\xb2u.*?\xa1\xdc\xab\x8c.{36}(.{8})": "little",  # ASF
    rb"\x1aE\xdf\xa3.*?\x18S\x80g\x01(.{7})": "big",  # Matroska
    rb"caff.*?data(.{8})": "big",
    rb"\.snd....(....)": "big",  # AU
}
MAX_OGG_PAGE_BYTES = 65307


@dataclass
class AudioFile:
    name: str  # for messages
    origin: str | bytes | None  # an absolute path, the whole content, or None for a live pipe
    demuxer: str | None = None  # if known; FFmpeg's probe needs seconds of a stream
    cursor: int = 0  # the offset of `read_next`

    @property
    def size(self) -> int:
        origin = self.origin or b""
        return len(origin) if isinstance(origin, bytes) else Path(origin).stat().st_size

    def read(self, offset: int, count: int) -> bytes:
        origin = self.origin or b""
        with BytesIO(origin) if isinstance(origin, bytes) else Path(origin).open("rb") as file:
            file.seek(offset)
            return file.read(count)

    def read_next(self, count: int) -> bytes:
        block = self.read(self.cursor, count)
        self.cursor += len(block)
        return block

    def open(self, offset: int, **options: str) -> InputContainer:
        """Only a playlist on disk may refer to other files, and none may refer to a URL."""
        source: Any = BytesIO(self.origin) if isinstance(self.origin, bytes) else self.origin
        if offset or source is None:
            source, self.cursor = SimpleNamespace(read=self.read_next), offset
        options["protocol_whitelist"] = "file,crypto" if isinstance(source, str) else "none"
        return av.open(source, "r", self.demuxer, options, **OPEN_OPTIONS)

    def is_headerless(self) -> bool:
        """Whether the bytes are in no known format, and so may be raw samples. Sets `demuxer`."""
        if SIGNATURE.match(self.read(0, 8)):
            return False
        options = {"format_whitelist": STREAM_FORMATS, "formatprobesize": "16384"}
        with suppress(av.FFmpegError, ValueError, IndexError), self.open(0, **options) as container:
            packets = list(islice(container.demux(audio=0), 8))[-5:]  # skips a partial frame
            if [frame for packet in packets for frame in packet.decode()]:
                self.demuxer = container.format.name
        return self.demuxer is None

    def get_declared_size_ratio(self) -> float:
        """The data size in the header, divided by the actual size.

        It is above 1 for a truncated file, below 1 if samples follow the declared end (a recorder
        stopped before it updated the header), and 1 if the header declares no size.
        """
        head, start, declared = self.read(0, 8192), 12, 0
        order: Literal["big", "little"] = "big" if head[:4] in (b"RIFX", b"FORM") else "little"
        has_chunks = head[8:12] in (b"WAVE", b"AIFF", b"AIFC")
        while has_chunks and (chunk := self.read(start, 8)):
            start, declared = start + 8, int.from_bytes(chunk[4:], order)
            if chunk[:4] in (b"data", b"SSND"):
                break
            start += declared + declared % 2
        for pattern, field_order in SIZE_FIELDS.items():
            if field := re.match(pattern, head, re.DOTALL):
                start, declared = field.end(), int.from_bytes(field[1], field_order)
        actual = max(1, self.size - start)
        if declared > actual:  # a writer to a pipe declares about the largest size that fits
            is_valid = not any(0 <= 2**bits - declared <= 2**25 for bits in (31, 32, 56, 63, 64))
            return declared / actual if is_valid else 1
        rest = self.read(start + declared, 9).removeprefix(b"\0")  # a byte may pad a chunk
        fits = int.from_bytes(rest[4:8], order) <= actual - declared
        is_chunk = fits and re.match(rb"(?!RIFF)[\w ]{4}", rest)
        is_trailer = is_chunk or len(rest) < 8 or re.match(rb"ID3|TAG|APETAGEX|LIST", rest)
        return declared / actual if has_chunks and not is_trailer else 1

    def skip_tag(self, offset: int) -> int:
        """The end of a tag that starts near `offset`, as between concatenated MP3s, or `offset`."""
        if not (tag := TAG.search(head := self.read(offset, 256))):
            return offset + 128 * head.startswith(b"TAG")
        if tag["ape"]:
            return offset + tag.start() + 32 + int.from_bytes(tag["ape"], "little")
        return offset + tag.end() + sum(byte << 7 * i for i, byte in enumerate(tag["id3"][::-1]))

    def ends_inside_ogg_page(self) -> bool:
        tail = self.read(max(0, self.size - MAX_OGG_PAGE_BYTES), MAX_OGG_PAGE_BYTES)
        page = tail[tail.rfind(b"OggS") :]
        header_size = 27 + sum(page[26:27])
        return len(page) < header_size + sum(page[27:header_size])

    def make_error(self, reason: object) -> InputError:
        """The error for a file that FFmpeg cannot read, with a more specific reason if known."""
        head, is_invalid = self.read(0, 1024), "Invalid data" in str(reason)
        if not head:
            reason = "it is empty"
        elif head.startswith(b"NIST_1A") and b"shorten" in head:
            reason = "it is a shorten-coded SPHERE file; convert it with `sph2pipe -f wav`"
        elif self.name.lower().endswith(".ark"):
            reason = "it is a Kaldi archive; name the wav.scp that lists its entries"
        elif self.name.lower().endswith((".pcm", ".raw")):
            reason = "raw samples have no header; give their sample rate, or save them as WAV"
        elif is_invalid and isinstance(self.origin, bytes) and self.is_headerless():
            reason = "it has no header that FFmpeg knows; for raw samples, give their sample rate"
        elif is_invalid and head[4:8] == b"ftyp":
            reason = "its MP4 index is missing or damaged, as when a file is cut off"
        return InputError(f"cannot read {self.name} as audio: {reason}")
