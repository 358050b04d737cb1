#!/usr/bin/env python3
"""Write a small corpus of synthetic Mandarin in AISHELL-1's layout, for run.sh --corpus.

It needs the espeak-ng program and this package's espnet extra. See docs/mandarin.md.
"""

import argparse
import io
import random
import shutil
import subprocess
from itertools import islice
from pathlib import Path

import numpy as np
import soundfile
import soxr
import yaml
from tqdm import tqdm

from prob_sparse_conformer.audio.corpora import AISHELL_TRANSCRIPT

GRAMMAR = yaml.safe_load(Path(__file__).with_name("synthetic_sentences.yaml").read_bytes())
SAMPLE_RATE = 16000
LANGUAGE = "cmn-latn-pinyin"  # plain `cmn` reads most characters as English words and digits
# Each speaker is one of espeak-ng's voice variants. As in AISHELL-1, no two splits share one.
VOICES = {
    "train": [
        *("m1", "m2", "m4", "m5", "m7", "m8", "f1", "f3", "f4"),
        *("klatt", "klatt2", "Annie", "linda", "steph", "Michael", "john"),
    ],
    "dev": ["m6", "f5"],
    "test": ["m3", "f2"],
}
MAX_SENTENCES = 20000  # well below the number that the patterns allow


def draw_sentences(count: int, rng: random.Random) -> list[str]:
    """Return distinct sentences in random order, with spaces between their words."""
    sentences: dict[str, str] = {}  # by their characters alone, which is what a model learns
    while len(sentences) < count:
        parts = rng.choice(GRAMMAR["patterns"]).split()
        words = [rng.choice(GRAMMAR["words"][part]) if part.isascii() else part for part in parts]
        sentence = " ".join(words)
        sentences[sentence.replace(" ", "")] = sentence
    # Patterns with few sentences run out early, so the order of drawing would skew the splits.
    return rng.sample(list(sentences.values()), count)


def apply_readings(sentence: str) -> str:
    return " ".join(GRAMMAR["readings"].get(word, word) for word in sentence.split())


def synthesise_speech(sentence: str, voice: str, rng: random.Random) -> np.ndarray:
    """Return the speech [samples] at a random pace, pitch and level, with faint noise."""
    pace, pitch = rng.randint(170, 220), rng.randint(35, 65)
    options = f"--stdout -b 1 -v {LANGUAGE}+{voice} -s {pace} -p {pitch}".split()
    wav = subprocess.check_output(["espeak-ng", *options], input=apply_readings(sentence).encode())
    samples, rate = soundfile.read(io.BytesIO(wav))
    samples = np.pad(soxr.resample(samples, rate, SAMPLE_RATE), (SAMPLE_RATE // 10, 0))
    samples *= rng.uniform(0.2, 0.8) / np.abs(samples).max()
    noise_level = samples.std() * 10 ** (-rng.uniform(25, 40) / 20)
    return samples + np.random.default_rng(rng.getrandbits(32)).normal(0, noise_level, len(samples))


def write_corpus(directory: Path, sizes: dict[str, int], seed: int) -> None:
    rng = random.Random(seed)
    sentences = iter(draw_sentences(sum(sizes.values()), rng))
    all_voices = [voice for voices in VOICES.values() for voice in voices]
    lines = []
    for split, voices in VOICES.items():
        chosen = list(islice(sentences, sizes[split]))
        for number, sentence in enumerate(tqdm(chosen, desc=split, disable=None)):
            voice = voices[number % len(voices)]
            speaker = f"S{all_voices.index(voice) + 1:04}"
            key = f"SYN000{speaker}W{number // len(voices) + 1:04}"
            path = directory / "wav" / split / speaker / f"{key}.wav"
            path.parent.mkdir(parents=True, exist_ok=True)
            soundfile.write(path, synthesise_speech(sentence, voice, rng), SAMPLE_RATE)
            lines.append(f"{key} {sentence}\n")
    # The transcript comes last, so that the recipe refuses an incomplete corpus.
    transcript = directory / AISHELL_TRANSCRIPT
    transcript.parent.mkdir()
    transcript.write_text("".join(sorted(lines)), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", metavar="DIR", type=Path, help="a new or empty directory")
    for split, size in {"train": 4000, "dev": 200, "test": 400}.items():
        parser.add_argument(
            f"--{split}", metavar="N", type=int, default=size, help=f"sentences (default: {size})"
        )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    sizes = {split: getattr(args, split) for split in VOICES}
    if min(sizes.values()) < 1 or sum(sizes.values()) > MAX_SENTENCES:
        parser.error(f"each split needs a sentence, and the maximum total is {MAX_SENTENCES}")
    if args.directory.exists() and (not args.directory.is_dir() or any(args.directory.iterdir())):
        parser.error(f"{args.directory} exists, and is not an empty directory")
    if not shutil.which("espeak-ng"):
        parser.error("espeak-ng is not installed. On Debian or Ubuntu: apt install espeak-ng")
    write_corpus(args.directory, sizes, args.seed)
    print(f"Wrote {sum(sizes.values())} utterances to {args.directory}")


if __name__ == "__main__":
    main()
