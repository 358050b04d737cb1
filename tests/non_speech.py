"""Synthetic noise, tones and music, each 10 s long and about as loud as quiet speech."""

import numpy as np
from scipy.signal import lfilter

from speech import RATE, room_noise

TIME = np.arange(10 * RATE) / RATE
HISS = room_noise(10)


def _make_melody(vibrato):
    """Plucked notes of 0.4 s with seven harmonics, in the range of a voice."""
    pitches = 130 * 2 ** (np.random.default_rng(0).integers(0, 19, 25) / 12)
    hertz = pitches[(TIME / 0.4).astype(int)] * (1 + vibrato * np.sin(2 * np.pi * 6 * TIME))
    phase = 2 * np.pi * np.cumsum(hertz) / RATE
    harmonics = sum(np.sin(number * phase) / number for number in range(1, 8))
    return 8e-3 * harmonics * np.exp(-6 * (TIME % 0.4)) + HISS


def _make_dtmf():
    """Three keys a second."""
    rng, keys = np.random.default_rng(0), (3 * TIME).astype(int)
    rows, columns = rng.choice([697, 770, 852, 941], 30), rng.choice([1209, 1336, 1477], 30)
    tones = np.sin(2 * np.pi * rows[keys] * TIME) + np.sin(2 * np.pi * columns[keys] * TIME)
    return 4e-3 * tones * (3 * TIME % 1 < 0.5) + HISS


NON_SPEECH = {
    "hiss": 3 * HISS,
    "rumble": lfilter([1], [1, -0.995], HISS),
    "hum": 2e-3 * np.sin(2 * np.pi * 120 * TIME) + HISS,
    "gusts": lfilter([1], [1, -0.95], HISS) * (2 + 1.9 * np.sin(2 * np.pi * 3 * TIME)),
    "typing": HISS * (1 + 20 * np.exp(-80 * (TIME % 0.2))),
    "melody": _make_melody(vibrato=0),
    "vibrato": _make_melody(vibrato=0.01),
    "dtmf": _make_dtmf(),
}
