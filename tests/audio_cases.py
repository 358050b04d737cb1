"""Audio files of many formats, healthy and damaged, made from the sample."""

from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import soundfile

from speech import RATE, SAMPLE

SPEECH = soundfile.read(SAMPLE, dtype="float32")[0]


def encode(path, codec, rate=RATE, samples=SPEECH, layout="stereo", video=0, piped=None, **options):
    """Save `samples` in each channel, beside `video` seconds of video.

    `piped` names a format to write as to a pipe, where the header cannot be updated at the end.
    """
    with path.open("wb") as file:
        target = SimpleNamespace(write=file.write) if piped else path
        with av.open(target, "w", piped, options) as container:
            if video:
                video_stream = container.add_stream("mpeg4", rate=1, width=16, height=16)
            if codec:
                audio_stream = container.add_stream(codec, rate=rate, layout=layout)
                for first in range(0, len(samples), RATE):
                    second = np.stack(2 * [samples[first : first + RATE]])
                    frame = av.AudioFrame.from_ndarray(second, "fltp", "stereo")
                    frame.sample_rate, frame.pts = RATE, first
                    container.mux(audio_stream.encode(frame))
                container.mux(audio_stream.encode(None))
            for _ in range(video):
                container.mux(video_stream.encode(av.VideoFrame(16, 16, "yuv420p")))
            if video:
                container.mux(video_stream.encode(None))
    return path


def mux(path, *tracks, default=0, **options):
    """Each track maps the second at which a segment starts to its samples."""
    with av.open(path, "w", options=options) as container:
        streams = [container.add_stream("pcm_f32le", rate=RATE, layout="mono") for _ in tracks]
        streams[default].disposition = av.stream.Disposition.default.value
        for stream, segments in zip(streams, tracks, strict=True):
            for second, samples in segments.items():
                frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
                frame.sample_rate, frame.pts = RATE, second * RATE
                frame.time_base = Fraction(1, RATE)
                container.mux(stream.encode(frame))
    return path


def add_id3_picture(content):
    """Put an ID3v2.3 tag with a 64 KiB picture before the bytes of a file."""
    picture = b"\0image/jpeg\0\3\0" + np.random.default_rng(0).bytes(2**16)
    frame = b"APIC" + len(picture).to_bytes(4, "big") + b"\0\0" + picture
    return (
        b"ID3\3\0\0"
        + bytes(len(frame) >> shift & 127 for shift in (21, 14, 7, 0))
        + frame
        + content
    )


def zero_bytes(path, fraction):
    """Overwrite a fraction of the file with zeros, from two fifths of the way in."""
    data = bytearray(path.read_bytes())
    first, count = len(data) * 2 // 5, int(len(data) * fraction)
    data[first : first + count] = bytes(count)
    path.write_bytes(data)
    return path


def cut_off(path, fraction):
    """Remove a fraction of the file from its end."""
    data = path.read_bytes()
    path.write_bytes(data[: int(len(data) * (1 - fraction))])
    return path
