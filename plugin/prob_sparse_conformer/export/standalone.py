"""Make an export run without this package: write its script, and find its tokens' joiner."""

import random
from importlib.resources import files
from pathlib import Path

from prob_sparse_conformer import standalone
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.standalone.text import JOINERS, to_text
from prob_sparse_conformer.standalone.vocabulary import Vocabulary

SCRIPT = "transcribe.py"
PHRASE_PIECES, MIN_PHRASES = 4, 500


def write_script(directory: Path) -> None:
    """`transcribe.py`, and the rest of `standalone` in `portable/`, as export format 1 names it."""
    (modules := directory / "portable").mkdir()
    for source in files(standalone).iterdir():
        if source.name.endswith(".py"):
            code = source.read_bytes().replace(standalone.__name__.encode(), modules.name.encode())
            ((directory if source.name == SCRIPT else modules) / source.name).write_bytes(code)


def find_joiner(vocabulary: Vocabulary, toolkit: str) -> str:
    """The name of the joiner that best matches the model's tokenizer, on phrases of all its pieces.

    A tokenizer's class is not enough: its files and the toolkit's post-processing count too.
    """
    unspoken = {vocabulary.blank, *vocabulary.special}
    pieces = [piece for i, piece in enumerate(vocabulary.pieces) if i not in unspoken]
    rng, count = random.Random(0), max(len(pieces), MIN_PHRASES)
    phrases = [rng.choices(pieces, k=PHRASE_PIECES - 1) for _ in range(count)]
    phrases = [[*phrase, pieces[i % len(pieces)]] for i, phrase in enumerate(phrases)]
    # FunASR's releases disagree on an `@@` piece that no word continues, so complete each one.
    ending = [piece for piece in pieces if piece.isascii() and piece.isalpha()][-1:]
    phrases = [[x for p in phrase for x in [p, *ending * p.endswith("@@")]] for phrase in phrases]
    texts = [" ".join(vocabulary.join(phrase).split()) for phrase in phrases]
    matches = {
        name: sum(to_text(p, name, toolkit) == text for p, text in zip(phrases, texts, strict=True))
        for name in JOINERS
    }
    best = max(matches, key=matches.__getitem__)
    if matches[best] < 0.9 * count:  # FunASR's post-processing has rare special cases
        raise ModelError("nothing was written: an export cannot join pieces as this tokenizer does")
    return best
