"""From tokens to text: the list of pieces, each tokenizer's joiner, and warnings about words."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from prob_sparse_conformer.standalone.greedy import Token

UNSPACED = "\u3040-\u30ff\u3400-\u9fff"  # kana and Chinese
STRAY_SPACE = re.compile(rf"(?<=[{UNSPACED}]) (?=[{UNSPACED}])")
SENTENCEPIECE_MARKS = {"<unk>": " \u2047 ", "<s>": "", "</s>": ""}
BYTES = re.compile("(?:<0x[0-9A-F]{2}>)+")
FUNASR_MARKS = ("<unk>", "<s>", "</s>", "<OOV>")
FUNASR_UNSPACED = re.compile("[\u4e00-\u9fff0-9@]+")
SPELT_OUT = re.compile("\t[A-Za-z](?:\t \t[A-Za-z](?=\t))+")  # among parts between tabs
# Parakeet's vocabulary lacks the Greek final sigma, and the model emits `<unk>` in its place.
BEFORE_FINAL_SIGMA = re.compile("[\u0386-\u03ce]$")
TAG = re.compile(r"<\|(.+)\|>")
TAG_VALUES = {  # SenseVoice's
    "language": re.compile("(?!withitn|woitn)[a-z/]+"),
    "emotion": re.compile("HAPPY|SAD|ANGRY|NEUTRAL|FEARFUL|DISGUSTED|SURPRISED|OTHER|EMO_UNKNOWN"),
    "event": re.compile(r"BGM|GBG|[A-Z][a-z]\w+"),
}
UNKNOWN_TOKEN = "a character that the model's vocabulary lacks is missing from the text"
WARNING_MERGE_SECONDS = 3


class SpeechWarning(NamedTuple):
    """Why the text may be wrong or incomplete from `start` to `end`, in seconds."""

    message: str
    start: float
    end: float


def format_warnings(warnings: Iterable[SpeechWarning]) -> list[str]:
    """One line for each message, with its time ranges. Adjacent ranges are merged."""
    ranges: dict[str, list[tuple[float, float]]] = {}
    for message, start, end in warnings:
        times = ranges.setdefault(message, [])
        if times and start - times[-1][1] <= WARNING_MERGE_SECONDS:
            start = times.pop()[0]
        times.append((start, end))
    return [
        f"{message} ({', '.join(f'{start:.1f} to {end:.1f} s' for start, end in times)})"
        for message, times in ranges.items()
    ]


def spell_tokens(
    tokens: Sequence[Token],
    pieces: Sequence[str],
    special: Collection[int],
    join: Callable[[list[str]], str],
    frame_seconds: float,
) -> tuple[Sequence[Token], list[str], list[SpeechWarning]]:
    """The tokens to write, their pieces, and a warning for each `<unk>` that is omitted."""
    ids = [token.id for token in tokens]
    padded = ["", *[pieces[token_id] for token_id in ids], ""]
    if "<unk>" not in padded and not any(map(special.__contains__, ids)):
        return tokens, padded[1:-1], []
    spelled, warnings = [], []
    for token, before, piece, after in zip(tokens, padded, padded[1:], padded[2:], strict=False):
        if piece == "<unk>" and (token.id in special or not join([piece]).strip()):
            if BEFORE_FINAL_SIGMA.search(before) and not after[:1].isalpha():
                spelled.append((token, "ς"))
                continue
            start, end = token.start * frame_seconds, token.end * frame_seconds
            warnings.append(SpeechWarning(UNKNOWN_TOKEN, start, end))
        if token.id not in special:
            spelled.append((token, piece))
    return [token for token, _ in spelled], [piece for _, piece in spelled], warnings


def read_tags(unspoken_pieces: Iterable[str]) -> dict[str, str]:
    """Each kind of tag's most frequent value, since every segment of a recording has its own."""
    counts = Counter(match[1] for match in map(TAG.fullmatch, unspoken_pieces) if match)
    values = {kind: list(filter(regex.fullmatch, counts)) for kind, regex in TAG_VALUES.items()}
    return {kind: max(names, key=counts.__getitem__) for kind, names in values.items() if names}


def write_pieces(pieces: Iterable[str], path: Path) -> None:
    """One line for each piece, in order: the piece, a space and its id."""
    lines = (piece.replace("\n", " ") + f" {index}\n" for index, piece in enumerate(pieces))
    path.write_bytes("".join(lines).encode())


def read_pieces(path: Path) -> list[str]:
    return [line.rpartition(" ")[0] for line in path.read_bytes().decode().split("\n") if line]


def tidy_spaces(text: str) -> str:
    """Single spaces between words, and none between Chinese characters."""
    return STRAY_SPACE.sub("", " ".join(text.split()))


def join_marked(pieces: Iterable[str]) -> str:
    """The pieces carry their own marks for spaces."""
    return "".join(pieces).replace("<space>", " ").replace("▁", " ")


def join_sentencepiece(pieces: Iterable[str]) -> str:
    """A character that the vocabulary lacks is a question mark, or a piece for each byte."""
    text = "".join(SENTENCEPIECE_MARKS.get(piece, piece) for piece in pieces).replace("▁", " ")
    return BYTES.sub(
        lambda run: bytes.fromhex(re.sub("<0x|>", "", run[0])).decode(errors="replace"), text
    )


def join_subwords(pieces: Iterable[str]) -> str:
    """Each piece ends a word, unless it ends in `@@`."""
    return " ".join(pieces).replace("@@ ", "").removesuffix("@@")


def join_funasr(pieces: Iterable[str]) -> str:
    """FunASR's mix of Chinese and `@@` pieces. Letters that are spelt out become an acronym."""
    parts, stem = [""], ""
    for piece in (piece for piece in pieces if piece not in FUNASR_MARKS):
        if "@@" in piece:
            stem += piece.replace("@@", "")
            continue
        if piece.replace("'", "a").isalpha() and not FUNASR_UNSPACED.search(piece):
            parts += [stem + piece, " "]
        elif stem:
            parts += [stem, piece]
        else:
            parts[len(parts) - (parts[-1] == " ") :] = [piece]  # it replaces a word's space
        stem = ""
    text = SPELT_OUT.sub(lambda run: run[0].replace(" ", "").upper(), "\t".join([*parts, stem, ""]))
    return text.replace("\t", "")


JOINERS: dict[str, Callable[[list[str]], str]] = {
    "marked": join_marked,
    "sentencepiece": join_sentencepiece,
    "words": " ".join,
    "subwords": join_subwords,
    "funasr": join_funasr,
}


def to_text(pieces: list[str], joiner: str, toolkit: str) -> str:
    text = JOINERS[joiner](pieces)
    return tidy_spaces(text) if toolkit == "funasr" else " ".join(text.split())
