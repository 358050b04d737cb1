"""The input and output of a model's `inference`: recordings with keys, and tables of results."""

import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from funasr.download.file import download_from_url
from funasr.utils.datadir_writer import DatadirWriter

from prob_sparse_conformer.audio import Sound, read_sound
from prob_sparse_conformer.audio.manifests import URL_SCHEMES
from prob_sparse_conformer.audio.recordings import is_list, read_list, read_recordings
from prob_sparse_conformer.errors import InputError
from prob_sparse_conformer.standalone.arguments import read_phrases

RAW_RATE = 16000  # FunASR's rate for arrays and raw PCM, unless `fs` is given
# With a VAD model, `generate` passes a list under this option, to collect the segments' warnings.
SEGMENT_WARNINGS = "prob_sparse_warnings"
# A segment's result then has its tokens under this key, and FunASR concatenates them in order.
SEGMENT_TOKENS = "prob_sparse_tokens"

Results = list[dict[str, Any]]


@dataclass(frozen=True)
class LazyRecording:
    """A placeholder for the next recording of a list. FunASR passes it on without reading it."""

    sounds: Iterator[tuple[str, Sound | InputError]]  # shared by the whole list


def list_inputs(source: Any, options: Mapping[str, Any]) -> list[LazyRecording]:
    """An entry for each recording in `generate`'s input. They must be read in order."""
    read, key = partial(_read_source, options=options), options.get("key")
    if _is_path(source) and is_list(Path(source)):
        recordings = read_list(Path(_download(source)))
        sounds = read_recordings(recordings, lambda name: [read(name)])
        return [LazyRecording(sounds)] * len(recordings)
    sources = source if isinstance(source, list | tuple) else [source]
    if isinstance(key, str):  # as in FunASR, a path in a list keeps its own name
        keys = [_make_key(x) if _is_path(x) and x is not source else key for x in sources]
    else:
        keys = key or list(map(_make_key, sources))
    if len(keys) != len(sources):
        raise InputError(f"key names {len(keys)} recordings, but the input has {len(sources)}")
    return [LazyRecording(zip(keys, map(read, sources), strict=True))] * len(sources)


def read_batch(
    batch: Sequence[Any], keys: Sequence[str], options: Mapping[str, Any]
) -> Iterator[tuple[str, Sound]]:
    """Each recording with its key. A VAD model's segments come as arrays, with FunASR's keys."""
    for source, key in zip(batch, keys, strict=True):
        is_lazy = isinstance(source, LazyRecording)
        key, sound = next(source.sounds) if is_lazy else (key, _read_source(source, options))
        if isinstance(sound, InputError):
            raise sound
        yield key, sound


def _read_source(source: Any, options: Mapping[str, Any]) -> Sound:
    if isinstance(source, bytes) and options.get("input_format") == "pcm_s16le":
        source = np.frombuffer(source, "<i2")
    return read_sound(_download(source), options["frontend"].fs, options.get("fs", RAW_RATE))


def read_hotwords(options: Mapping[str, Any]) -> Any:
    """FunASR's `hotword`: words between spaces, or a .txt file's path or URL. A list works too."""
    if not _is_path(hotword := options.get("hotword")):
        return hotword
    is_file = not isinstance(hotword, str) or hotword.endswith(".txt")
    return read_phrases(_download(hotword)) if is_file else str(hotword).split()


def _download(source: Any) -> Any:
    is_url = isinstance(source, str) and source.startswith(URL_SCHEMES)
    return download_from_url(source) if is_url else source


def _is_path(source: Any) -> bool:
    return isinstance(source, str | os.PathLike)


def _make_key(source: Any) -> str:
    """As FunASR names a recording."""
    return Path(source).stem if _is_path(source) else f"rand_key_{secrets.token_hex(7)}"


def emit_result(
    network: Any,
    result: dict[str, Any],
    tokens: Sequence[str],
    warnings: Sequence[str],
    options: Mapping[str, Any],
    rank: int = 1,
) -> dict[str, Any]:
    """Write `result` to any `output_dir`, and return it, with `warnings` only if there are some."""
    if SEGMENT_WARNINGS in options:  # `generate` emits the whole recording's result
        options[SEGMENT_WARNINGS].extend(f"in one VAD segment, {line}" for line in warnings)
        return result | {SEGMENT_TOKENS: list(tokens)}
    if (directory := options.get("output_dir")) is not None:
        # The files stay open on the network, as FunASR's models keep them.
        previous = getattr(network, "writer", None)
        writers = vars(network).setdefault("writers", {previous.path: previous} if previous else {})
        network.writer = writers.setdefault(Path(str(directory)), DatadirWriter(str(directory)))
        rows = {name: text for name, text in result.items() if name.startswith("text")}
        for name, text in (rows | {"token": " ".join(tokens)}).items():
            network.writer[f"{rank}best_recog"][name][result["key"]] = text
    return result | {"warnings": list(warnings)} if warnings else result
