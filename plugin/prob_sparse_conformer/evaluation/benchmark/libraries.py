"""Time our models beside the toolkits' own, with all of them loaded and taking turns."""

import logging
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prob_sparse_conformer.audio import read_audio
from prob_sparse_conformer.audio.corpora import read_corpus
from prob_sparse_conformer.decoding.options import BEAM_SIZE
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.evaluation.benchmark.processes import PLUGIN_COMMAND, RATE, run_process
from prob_sparse_conformer.evaluation.measure import measure_ms
from prob_sparse_conformer.modeling.checkpoint import to_legacy_key
from prob_sparse_conformer.models.registry import CONFORMER
from prob_sparse_conformer.storage.records import read_mapping, write_json, write_yaml

CPU = torch.device("cpu")
OFFLINE = {"disable_update": True, "disable_pbar": True, "device": "cpu", "ncpu": 2}
# Stock FunASR cannot compute ESPnet's features, so every contender gets FunASR's `WavFrontend`.
STOCK_FUNASR = {
    "model": "Conformer",
    "model_conf": {"sos": None, "eos": None},
    "encoder": "ConformerEncoder",
    "decoder": "TransformerDecoder",
    "frontend": "WavFrontend",
    "frontend_conf": {"dither": 0.0},
    "normalize": "UtteranceMVN",
    "normalize_conf": {},
    "tokenizer": "CharTokenizer",
    "tokenizer_conf": {},
}


def time_auto_model(data: Path, hybrid: Path) -> Iterator[str]:
    """Yield the times of `convert` and `AutoModel.generate`, on an ESPnet hybrid's weights."""
    if (kind := read_mapping(hybrid / "config.yaml").get("decoder")) != "transformer":
        raise ModelError(
            f"bench auto-model needs an ESPnet model with `decoder: transformer`, and {hybrid} "
            f"has {kind or 'none'}"
        )
    from funasr import AutoModel

    logging.disable(logging.WARNING)  # FunASR logs every search
    files = [str(file) for file in list_audio_files(data)[1::5]]
    with tempfile.TemporaryDirectory() as scratch:
        dense, sparse = Path(scratch, "stock"), Path(scratch, "converted")
        _write_stock_directory(hybrid, dense)
        load = f"from funasr import AutoModel; AutoModel(model={str(dense)!r}, **{OFFLINE})"
        yield f"A process that loads it: {run_process([sys.executable, '-c', load]).seconds:.1f} s"
        convert = [PLUGIN_COMMAND, "convert", dense, sparse, "--to", "funasr"]
        yield f"convert: {run_process(convert).seconds:.1f} s"
        models = {
            "stock": AutoModel(model=str(dense), **OFFLINE),
            "one line": AutoModel(model=str(dense), encoder=CONFORMER.name, **OFFLINE),
            "converted": AutoModel(model=str(sparse), **OFFLINE),
        }
    long = read_joined(files)[: 120 * RATE]
    for model in models.values():
        model.generate(long[:RATE])
    # Stock FunASR runs beam search at a batch size of 1, and CTC greedy search above it.
    jobs: list[tuple[str, list[Any], str, int]] = [
        (f"{len(files[::2])} utterances, a call each, CTC", files[::2], "ctc", 2),
        (f"{len(files[1::2])} others in one call, CTC, batches of 4", [files[1::2]], "ctc", 4),
        (f"{len(long) / RATE:.0f} s as one recording, CTC", [long], "ctc", 2),
        (f"{len(files[::6])} utterances, a call each, beam", files[::6], "beam", 1),
    ]
    for title, calls, decoder, batch_size in jobs:
        run = {name: partial(item.generate, batch_size=batch_size) for name, item in models.items()}
        run["converted"] = partial(run["converted"], decoder=decoder)
        yield format_comparison(title, _sum_seconds_in_turns(run, calls))


def time_speech2text(data: Path, model: Path) -> Iterator[str]:
    """Yield the times of ESPnet's `Speech2Text` on utterances in memory, a call each."""
    from espnet2.bin.asr_inference import Speech2Text

    logging.disable(logging.WARNING)
    speech = [read_audio(file, RATE) for file in list_audio_files(data)[2::5]]
    load = partial(Speech2Text, model / "config.yaml", model / "model.pth")
    for beam_size, calls in ((1, speech), (BEAM_SIZE, speech[::6])):
        models = {
            "stock": load(beam_size=beam_size),
            "ours": load(beam_size=beam_size, encoder=CONFORMER.name),
        }
        for item in models.values():
            item(speech[0][:RATE])
        title = f"{len(calls)} utterances, a call each, beam_size {beam_size}"
        yield format_comparison(title, _sum_seconds_in_turns(models, calls))


def _sum_seconds_in_turns(
    programs: Mapping[str, Callable[[Any], object]], calls: Iterable[object]
) -> dict[str, float]:
    """Each program's total time. It gets each input once, so that no cache has seen its length."""
    seconds = dict.fromkeys(programs, 0.0)
    for call, (name, program) in product(calls, programs.items()):
        seconds[name] += measure_ms(partial(program, call), CPU) / 1000
    return seconds


def _write_stock_directory(source: Path, directory: Path) -> None:
    saved = read_mapping(source / "config.yaml")
    directory.mkdir()
    confs = {name: saved[name] for name in ("encoder_conf", "decoder_conf")}
    write_yaml(STOCK_FUNASR | confs, directory / "config.yaml")
    write_json(saved["token_list"], directory / "tokens.json")
    weights = torch.load(source / "model.pth")
    torch.save(
        {to_legacy_key(key): value for key, value in weights.items()}, directory / "model.pt"
    )


def list_audio_files(data: Path) -> list[Path]:
    return sorted(item.audio for item in read_corpus(data).utterances)


def read_joined(files: Iterable[Path | str]) -> np.ndarray:
    return np.concatenate([read_audio(file, RATE) for file in files])


def format_comparison(title: str, seconds: dict[str, float]) -> str:
    """Each contender's time, and its speed-up over the first."""
    first = next(iter(seconds.values()))
    cells = (
        f"{name} {elapsed:.3f} s ({first / elapsed:.1f}x)" for name, elapsed in seconds.items()
    )
    return f"{title}: {', '.join(cells)}"
