"""`export.json`, which marks a directory as an export and holds its settings for decoding."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from prob_sparse_conformer.attention.options import MIN_DENSE_BELOW, SparseOptions
from prob_sparse_conformer.storage.index import open_index, write_index

DESCRIPTION = "export.json"
FORMAT_VERSION = 1
ENCODER, PREDICTOR, JOINT = "encoder.onnx", "predictor.onnx", "joint.onnx"
DECODER, FEATURES, PIECES = "decoder.onnx", "features.onnx", "tokens.txt"


@dataclass(frozen=True)
class Description:
    options: SparseOptions
    precision: str  # fp32 or int8
    frames: int | None  # of features, in a static graph
    stride: int  # frames of features from one encoder frame to the next
    min_frames: int  # frames of features that give one encoder frame
    heads: int
    decoders: list[str]
    blank: int
    unspoken: list[int]  # tokens that are left out of the text
    toolkit: Any  # whose frontend and tokenizer `config` describes
    config: dict[str, Any]
    files: list[str]
    durations: Sequence[int] = ()  # of a token-and-duration transducer
    # An older export has no graph of its features, and none of these.
    sample_rate: int = 0
    hop: int = 0  # samples from one frame of features to the next
    min_samples: int = 0  # fewer give no text
    joiner: str = ""  # a key of `standalone.text.JOINERS`
    fills_gaps: bool = False
    auto_dense_below: int = MIN_DENSE_BELOW  # what `auto` means for the source model
    prompt_frames: int = 0  # SenseVoice's graph writes these, for its tags, before the audio's

    def write(self, directory: Path) -> None:
        write_index(asdict(self), directory / DESCRIPTION, FORMAT_VERSION)


def is_exported(directory: Path) -> bool:
    return (directory / DESCRIPTION).is_file()


def read_description(directory: Path) -> Description:
    """Raise `ModelError` if a file is missing or the format version is unknown."""
    with open_index(directory / DESCRIPTION, FORMAT_VERSION) as content:
        content["options"] = SparseOptions(**content["options"])
        return Description(**content)
