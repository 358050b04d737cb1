"""Audio files in memory, and polling, for the tests of the server and the cluster."""

import time
from io import BytesIO

import soundfile

from speech import RATE, make_recording


def encode_audio(samples, rate=RATE, file_format="WAV"):
    soundfile.write(buffer := BytesIO(), samples, rate, format=file_format)
    return buffer.getvalue()


def make_wav(seconds, seed=0):
    return encode_audio(make_recording(seconds, seed)[0])


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was false for {timeout} s"
        time.sleep(0.01)
