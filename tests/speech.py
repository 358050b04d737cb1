"""Speech and text for the tests.

All but `read_test_clean` and `first_minutes` is made from the sample, which the tiny models know.
"""

import functools
import random
import re
import subprocess
import sys
from itertools import accumulate
from pathlib import Path

import numpy as np
import soundfile

from prob_sparse_conformer.audio import read_audio
from prob_sparse_conformer.audio.corpora import read_librispeech

RATE = 16000
COMMAND = "from prob_sparse_conformer.cli import main; main(sys.argv[1:])"
SAMPLE = Path(__file__).parents[1] / "samples/synthetic.wav"
SAMPLE_TEXT = (
    "THE OLD MAN WALKED DOWN TO THE RIVER IN THE MORNING "
    "AND HE WAS VERY GLAD TO SEE THE CHILDREN THERE"
)
# Of stock ESPnet's greedy CTC search on test-clean, for each model in the `shared` directory.
DENSE_WER = {"transducer-latest": 0.3658, "hybrid-legacy": 0.4245}
TINY_MODELS = Path(__file__).parent / "tiny_models"

# The second at which each word of the sample ends and the next begins, model-labelled from a
# spectrogram. The only pause, of 0.3 s, is shared between MORNING and AND.
WORD_ENDS = (
    *(0.13, 0.39, 0.67, 1.04, 1.36, 1.47, 1.58, 1.95, 2.08, 2.14, 2.76),
    *(3.01, 3.11, 3.30, 3.57, 3.96, 4.06, 4.30, 4.41, 4.91, 5.329),
)
WORDS = SAMPLE_TEXT.split()

# The phrases of the sample: the first word, the word after the last, and a translation.
PHRASES = (
    (0, 3, "老人"),
    (3, 5, "走下"),
    (5, 8, "到 河边"),
    (8, 11, "在 早晨"),
    (11, 16, "他 很 高兴"),
    (16, 21, "看见 孩子"),
)


@functools.cache
def _sample():
    return soundfile.read(SAMPLE, dtype="float32")[0]


def say(first=0, stop=None):
    """The waveform and transcript of `WORDS[first:stop]`; by default, of the whole sample."""
    edges = [round(seconds * RATE) for seconds in (0, *WORD_ENDS)]
    waveform = _sample()[edges[first] : edges[len(WORDS) if stop is None else stop]]
    return waveform.copy(), " ".join(WORDS[first:stop])


def room_noise(seconds, seed=0):
    """White noise at about the level of the sample's own pause."""
    return np.random.default_rng(seed).normal(0, 3e-4, round(seconds * RATE)).astype(np.float32)


def _draw_utterance(rng):
    """Two to six phrases in a row, with a short pause at each end."""
    count = rng.randint(2, len(PHRASES))
    phrases = PHRASES[rng.randint(0, len(PHRASES) - count) :][:count]
    speech, text = say(phrases[0][0], phrases[-1][1])
    before, after = (room_noise(rng.uniform(0.1, 0.3), rng.getrandbits(32)) for _ in range(2))
    waveform = np.concatenate([before, speech * rng.uniform(0.5, 1), after])
    return waveform, text, " ".join(chinese for _, _, chinese in phrases)


def make_utterances(count, seed=0):
    """The waveforms and transcripts of `count` different utterances, each of 1.5 to 6 s."""
    rng = random.Random(seed)
    drawn = [_draw_utterance(rng) for _ in range(count)]
    return [waveform for waveform, _, _ in drawn], [text for _, text, _ in drawn]


def make_recording(seconds, seed=0):
    """One waveform of whole utterances that is at least `seconds` long, and its transcript."""
    rng, waveforms, texts, length = random.Random(seed), [], [], 0
    while length < seconds * RATE:
        waveform, text, _ = _draw_utterance(rng)
        waveforms.append(waveform)
        texts.append(text)
        length += len(waveform)
    return np.concatenate(waveforms), " ".join(texts)


def write_librispeech(root):
    """Three splits in LibriSpeech's layout, with four utterances of each speaker."""
    rng = random.Random(1)
    splits = {
        "train-clean-5": (19, 26, 32, 40),
        "dev-clean": (84, 174),
        "test-clean": (61, 121, 237),
    }
    for split, speakers in splits.items():
        for speaker in speakers:
            chapter, lines = root / split / str(speaker) / "100", []
            chapter.mkdir(parents=True)
            for number in range(4):
                key, (waveform, text, _) = f"{speaker}-100-{number:04}", _draw_utterance(rng)
                soundfile.write(chapter / f"{key}.flac", waveform, RATE)
                lines.append(f"{key} {text}\n")
            (chapter / f"{speaker}-100.trans.txt").write_text("".join(lines))
    return root


def write_aishell(root):
    """AISHELL-1's layout, with four utterances of each speaker: English speech, Chinese text."""
    rng, lines = random.Random(2), []
    splits = {"train": (2, 3, 4, 5), "dev": (724, 725), "test": (764, 765)}
    for split, speakers in splits.items():
        for speaker in speakers:
            directory = root / "wav" / split / f"S{speaker:04}"
            directory.mkdir(parents=True)
            for number in range(121, 125):
                key = f"BAC009{directory.name}W{number:04}"
                (waveform, _, text) = _draw_utterance(rng)
                soundfile.write(directory / f"{key}.wav", waveform, RATE)
                lines.append(f"{key} {text}\n")
    (root / "transcript").mkdir()
    (root / "transcript/aishell_transcript_v0.8.txt").write_text("".join(lines), encoding="utf-8")
    return root


@functools.cache
def read_test_clean(shared, step=1):
    """The waveforms and transcripts of every `step`-th utterance. Callers must not change them."""
    chosen = read_librispeech(shared / "speech/LibriSpeech/test-clean").utterances[::step]
    return [read_audio(utterance.audio, RATE) for utterance in chosen], [
        utterance.text for utterance in chosen
    ]


def first_minutes(shared, minutes):
    """The waveforms and transcripts that fill them, starting again when test-clean runs out."""
    waveforms, references = (2 * items for items in read_test_clean(shared))
    count = sum(end < minutes * 60 * RATE for end in accumulate(map(len, waveforms))) + 1
    return waveforms[:count], references[:count]


def run_with_peak(script, *arguments):
    """A new process's stdout, its stderr and the most GiB that it held. It needs Linux."""
    script += "; print(open('/proc/self/status').read(), file=sys.stderr)"
    command = [sys.executable, "-c", f"import sys; {script}", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return done.stdout, done.stderr, int(re.search(r"VmHWM:\s*(\d+)", done.stderr)[1]) / 2**20


def texts_of(recognizer, waveforms):
    return [transcript.text for transcript in recognizer.transcribe(waveforms)]
