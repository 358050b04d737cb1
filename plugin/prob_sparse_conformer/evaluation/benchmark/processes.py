"""Time whole processes, ours beside stock ESPnet's. Reading their peak memory needs Linux."""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from pathlib import Path

import soundfile

from prob_sparse_conformer.attention.options import split_options
from prob_sparse_conformer.audio import read_audio
from prob_sparse_conformer.audio.corpora import Utterance, read_corpus
from prob_sparse_conformer.audio.kaldi import read_table, write_table
from prob_sparse_conformer.errors import ProbSparseError
from prob_sparse_conformer.evaluation.scoring import compute_score
from prob_sparse_conformer.models.registry import get_encoder_spec
from prob_sparse_conformer.storage.records import read_mapping, write_yaml

RATE = 16000
SHORT_FILE_COUNT = 1000
PLUGIN_COMMAND = "prob-sparse"
AUTO_MODEL = """
import json, sys
from funasr import AutoModel
model, wav_scp, decoder = sys.argv[1:]
auto = AutoModel(model=model, decoder=decoder, ncpu=2, disable_update=True)
for result in auto.generate(wav_scp):
    print(json.dumps(result))
"""
# The flag that names the model's config, in each of the ESPnet commands that a recipe runs.
CONFIG_FLAGS = ("--asr_train_config", "--config")
STEP_SECONDS = re.compile(
    r"epoch results.*?train_time=([\d.]+)"
)  # an epoch's mean, in ESPnet's log


@dataclass(frozen=True)
class Process:
    seconds: float
    peak_gib: float
    lines: list[tuple[float, str]]  # of its output, each with the second at which it came
    log: str


def run_process(command: Iterable[object], cwd: Path | None = None) -> Process:
    arguments = list(map(str, command))
    with tempfile.TemporaryFile("w+") as log:
        start = time.perf_counter()
        with subprocess.Popen(
            arguments, cwd=cwd, stdout=subprocess.PIPE, stderr=log, text=True
        ) as process:
            lines = [(time.perf_counter() - start, line) for line in process.stdout or ()]
            _, status, usage = os.wait4(process.pid, 0)
        log.seek(0)
        logged = log.read()
    if status:
        raise ProbSparseError(f"{shlex.join(arguments)} failed:\n{logged}")
    return Process(time.perf_counter() - start, usage.ru_maxrss / 2**20, lines, logged)


def time_programs(data: Path, model: Path, jobs: Iterable[tuple[str, str]]) -> Iterator[str]:
    """Yield a line of results for each program and input, as `bench programs --help` has them."""
    utterances = read_corpus(data.resolve()).utterances
    for program, kind in jobs:
        with tempfile.TemporaryDirectory() as scratch:
            references = _write_input(utterances, kind, directory := Path(scratch))
            process = run_process(_build_command(program, model, directory))
            line = f"{f'{program}:{kind}':<24}{process.seconds:7.1f} s{process.peak_gib:6.2f} GiB"
            if program.startswith("evaluate"):
                yield "".join([f"{line}\n", *(text for _, text in process.lines)])
                continue
            rows = [(at, json.loads(text)) for at, text in process.lines if text.startswith("{")]
            texts = {row["key"]: row["text"] for _, row in rows}
            texts = texts or read_table(directory / "1best_recog/text")
        wer = compute_score(
            list(references.values()), [texts[key] for key in references], "WER"
        ).percent
        line += f"  WER {wer:.2f} on {len(references)}"
        yield line + (f"  first text at {rows[0][0]:.1f} s" if rows else "")


def _write_input(utterances: list[Utterance], kind: str, directory: Path) -> dict[str, str]:
    """Write a Kaldi-style directory, and return its transcripts by id."""
    if kind in ("one", "all"):
        chosen = utterances[:1] if kind == "one" else utterances
    elif kind == "short":
        by_duration = sorted(utterances, key=lambda x: soundfile.info(x.audio).duration)
        shortest = islice(cycle(by_duration[: len(utterances) // 10 + 1]), SHORT_FILE_COUNT)
        chosen = [replace(x, id=f"{number:06}") for number, x in enumerate(shortest)]
    elif kind == "mp3":
        chosen = [
            replace(_join_utterances([x], directory / f"{number}.mp3"), id=x.id)
            for number, x in enumerate(utterances)
        ]
    else:
        chosen = list(_take_minutes(utterances, float(kind.removesuffix("cut"))))
        chosen = (
            chosen
            if kind.endswith("cut")
            else [_join_utterances(chosen, directory / "joined.flac")]
        )
    write_table(directory / "wav.scp", {utterance.id: utterance.audio for utterance in chosen})
    write_table(directory / "text", texts := {utterance.id: utterance.text for utterance in chosen})
    return texts


def _take_minutes(utterances: list[Utterance], minutes: float) -> Iterator[Utterance]:
    seconds = 0.0
    for number, utterance in enumerate(cycle(utterances)):
        if seconds >= 60 * minutes:
            return
        seconds += soundfile.info(utterance.audio).duration
        yield replace(utterance, id=f"{number:06}")


def _join_utterances(utterances: list[Utterance], path: Path) -> Utterance:
    with soundfile.SoundFile(path, "w", RATE, channels=1) as file:
        for utterance in utterances:
            file.write(read_audio(utterance.audio, RATE))
    return Utterance("joined", path, "", " ".join(utterance.text for utterance in utterances))


def _build_command(name: str, model: Path, directory: Path) -> list[object]:
    program, decoder = name.removesuffix("-beam"), "beam" if name.endswith("-beam") else "auto"
    if program == "evaluate":
        return [
            PLUGIN_COMMAND,
            "evaluate",
            directory,
            "--model",
            model,
            "--decoder",
            decoder,
            "--stock",
        ]
    if program == "automodel":
        return [sys.executable, "-c", AUTO_MODEL, model, directory / "wav.scp", decoder]
    if program in ("transcribe", "dense"):
        options = ["--model", model, "--format", "jsonl", "--decoder", decoder]
        options += ["--preset", "exact"] if program == "dense" else []
        return [PLUGIN_COMMAND, "transcribe", directory / "wav.scp", *options]
    config = read_mapping(model / "config.yaml")
    family = get_encoder_spec(config)
    config["encoder"] = family.name if program == "plugin" else family.stock_name
    if program == "espnet-sdpa":
        config["encoder_conf"]["use_sdpa"] = True
    write_yaml(config, directory / "config.yaml")
    return [
        *(sys.executable, "-m", "espnet2.bin.asr_inference", "--log_level", "ERROR"),
        *("--asr_train_config", directory / "config.yaml", "--asr_model_file", model / "model.pth"),
        *("--data_path_and_name_and_type", f"{directory}/wav.scp,speech,sound"),
        *("--output_dir", directory, "--beam_size", 10 if decoder == "beam" else 1),
    ]


def time_recipe(arguments: Sequence[object], stages: Iterable[str]) -> Iterator[str]:
    """Yield the time of each stage of `prob-sparse train ARGUMENTS`, run as its own process.

    Where a stage runs ESPnet's commands, they are run again with the stock encoder.
    """
    with tempfile.TemporaryDirectory() as scratch:
        exp = Path(scratch)
        for stage in stages:
            only = ["--exp", exp, "--stage", stage, "--stop-stage", stage]
            stage_seconds = run_process([PLUGIN_COMMAND, "train", *arguments, *only]).seconds
            logs = [log.read_text() for log in sorted((exp / stage).rglob("*.log"))]
            stock = [_run_as_stock(log, exp) for log in logs]
            total = sum(process.seconds for process in stock)
            yield f"{stage:<12}{stage_seconds:7.1f} s" + (
                f"   stock {total:7.1f} s" if stock else ""
            )
            for log, process in zip(logs, stock, strict=True):
                if steps := STEP_SECONDS.findall(log):
                    plugin_seconds = float(steps[-1])
                    stock_seconds = float(STEP_SECONDS.findall(process.log)[-1])
                    yield f"{'  a step':<12}{plugin_seconds:7.2f} s   stock {stock_seconds:7.2f} s"


def _run_as_stock(log: str, exp: Path) -> Process:
    """The first line of a job's log is its command, `python -m MODULE ...`."""
    command = shlex.split(log.partition("\n")[0].removeprefix("# "))
    config_index = 1 + command.index(next(flag for flag in CONFIG_FLAGS if flag in command))
    config = read_mapping(exp / command[config_index])
    config["encoder"] = get_encoder_spec(config).stock_name
    config["encoder_conf"] = split_options(config["encoder_conf"])[1]
    if command[2].endswith("recipes.trainer"):
        command[2] = "espnet2.bin.asr_train"
    with tempfile.TemporaryDirectory() as scratch:
        command[config_index] = f"{scratch}/config.yaml"
        write_yaml(config, Path(command[config_index]))
        return run_process([*command, "--output_dir", scratch], exp)
