"""Time `load()`'s path from samples to words with times, on Parakeet TDT's shape."""

import subprocess
import sys
import time
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

from prob_sparse_conformer.audio import read_audio
from prob_sparse_conformer.decoding.base import Decoder, EncodedBatch
from prob_sparse_conformer.decoding.batched_search import collect_tokens
from prob_sparse_conformer.decoding.options import DecodingOptions
from prob_sparse_conformer.evaluation.measure import describe_hardware, time_in_turns
from prob_sparse_conformer.features.batched import BatchedFeatures
from prob_sparse_conformer.features.log_mel import ParakeetLogMel
from prob_sparse_conformer.features.pipeline import Features
from prob_sparse_conformer.models import parakeet
from prob_sparse_conformer.models.load import read_directory
from prob_sparse_conformer.models.model import SpeechModel
from prob_sparse_conformer.models.probes import PROBE
from prob_sparse_conformer.standalone.greedy import Hypothesis, NBest
from prob_sparse_conformer.standalone.text import join_marked
from prob_sparse_conformer.standalone.vocabulary import Vocabulary
from prob_sparse_conformer.storage.records import write_json
from prob_sparse_conformer.transcriber import Transcriber, load

RATE, CLIP_SECONDS, BLANK = 16_000, 10, 8192
GROUP_UTTERANCES = 128  # about as many as a GPU takes at once
PIECES = [*("▁" * (index % 2) + f"{index % 4096:x}" for index in range(BLANK)), "<blank>"]
ENCODER = {
    **{"hidden_size": 1024, "num_attention_heads": 8, "intermediate_size": 4096},
    **{"conv_kernel_size": 9, "subsampling_conv_channels": 256, "scale_input": False},
}
COLD_START = "import sys, prob_sparse_conformer as p; p.load(sys.argv[1], device=sys.argv[2])"
COLD_START += ".transcribe(sys.argv[3])"


def time_pipeline(device: torch.device, minutes: float, blocks: int) -> Iterator[str]:
    """The host's own work, and on any other device than the CPU, the whole path."""
    utterances = make_utterances(minutes)
    seconds = sum(map(len, utterances)) / RATE
    yield f"{describe_hardware(device)}; {len(utterances)} utterances, {seconds / 60:.0f} minutes"
    yield f"host: {1e6 * measure_host_seconds(utterances) / seconds:.1f} µs a second of audio"
    if device.type == "cpu":
        return
    with TemporaryDirectory() as directory:
        write_random_parakeet(Path(directory), blocks, device)
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-c", COLD_START, directory, str(device), PROBE], check=True
        )
        yield f"cold start: {time.perf_counter() - start:.1f} s for a whole process"
        transcriber = load(directory, device=str(device))
        clip = np.resize(utterances[0], CLIP_SECONDS * RATE)
        yield f"one clip of {CLIP_SECONDS} s: {measure_median_ms(transcriber, clip):.1f} ms"
        speed = 1000 * seconds / measure_median_ms(transcriber, utterances)
        yield f"all utterances: {speed:,.0f} times real time"


def make_utterances(minutes: float) -> list[np.ndarray]:
    """The sample of speech, repeated to lengths like test-clean's: 7.4 s on average."""
    speech, rng = read_audio(PROBE, RATE), np.random.default_rng(0)
    seconds = (1.3 + rng.gamma(1.4, 4.4, round(60 * minutes / 7.4) or 1)).clip(max=35)
    return [np.resize(speech, round(length * RATE)) for length in seconds]


def measure_median_ms(transcriber: Transcriber, audio: Any) -> float:
    job = partial(transcriber.transcribe, audio)
    for _ in range(3):  # graphs are recorded for the shapes that recur
        job()
    return median(time_in_turns({"": job}, transcriber.recognizer.device, 2)[""])


def measure_host_seconds(utterances: list[np.ndarray]) -> float:
    """The median time of one thread, if a GPU's operations cost nothing."""
    recognizer, times = _HostOnlyModel().recognizer(), []
    for _ in range(6):
        start = time.thread_time()
        for first in range(0, len(utterances), GROUP_UTTERANCES):
            recognizer.transcribe(utterances[first : first + GROUP_UTTERANCES])
        times.append(time.thread_time() - start)
    return median(times[1:])


def write_random_parakeet(directory: Path, blocks: int, device: torch.device) -> None:
    """Its joint emits a confident token every 2 or 3 frames, so 5 a second, as for read speech."""
    config = {"model_type": "parakeet_tdt", "blank_token_id": BLANK, "durations": [0, 1, 2, 3, 4]}
    config |= {"decoder_hidden_size": 640, "num_decoder_layers": 2}
    config["encoder_config"] = ENCODER | {"num_hidden_layers": blocks}
    write_json(config, directory / "config.json")
    write_json({"feature_size": 128}, directory / "preprocessor_config.json")
    vocabulary = [{"id": index, "content": piece} for index, piece in enumerate(PIECES)]
    write_json({"added_tokens": vocabulary, "model": {"vocab": {}}}, directory / "tokenizer.json")
    (directory / "model.safetensors").touch()

    weights, generator = {}, torch.Generator(device).manual_seed(0)
    for key, x in parakeet.build_model(read_directory(directory)).network.state_dict().items():
        if x.dim() > 1:
            values = torch.randn(x.shape, device=device, generator=generator) * x[0].numel() ** -0.5
        else:
            values = torch.full(x.shape, float(key.endswith(("weight", "var"))), dtype=x.dtype)
        weights[key.replace("embed.conv", "subsampling.layers")] = values.cpu()
    weights["joint_network.lin_out.weight"] *= 200
    weights["joint_network.lin_out.bias"][[BLANK, -5, -4, -1]] = -1e4
    save_file(weights, directory / "model.safetensors")


class _HostOnlyModel(SpeechModel):
    """A TDT on a GPU whose features, encoder and search take no time. All else is the real path."""

    subsampling, fills_gaps, device = 8, True, torch.device("meta")

    def __init__(self) -> None:
        frontend = ParakeetLogMel()
        self.features = Features(frontend, None, RATE, frontend.hop, frontend.size)
        self.features.batched[self.device] = _StagingOnlyFeatures(frontend, None, self.device)
        self.vocabulary = Vocabulary(PIECES, join_marked, BLANK)
        self.decoders = {"transducer": lambda _: _TraceOnlyDecoder()}

    def encode(self, features: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        return features, (lengths + 7) // 8


class _StagingOnlyFeatures(BatchedFeatures):
    buffer = torch.empty(0)

    def allocate_buffer(self, row_count: int, width: int) -> Tensor:
        """Like pinned memory, it is reused, so it has no page faults."""
        if len(self.buffer) < row_count * width:
            self.buffer = torch.empty(row_count * width)
        return self.buffer[: row_count * width].view(row_count, width)

    def compute(self, staged: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        return torch.zeros(len(staged), 1, 1), lengths


class _TraceOnlyDecoder(Decoder):
    def decode(self, batch: EncodedBatch, options: DecodingOptions) -> list[NBest]:
        results = collect_tokens(_make_trace(*batch.lengths), np.zeros_like(batch.lengths), BLANK)
        return [[Hypothesis(tokens)] for tokens in results]


@cache
def _make_trace(*lengths: int) -> np.ndarray:
    """What a search would read from the GPU: a token every 2.5 frames."""
    rng, rows = np.random.default_rng(0), (np.arange(0, max(lengths) + 3, 2.5) // 1)[:, None]
    starts, ends = np.minimum(rows[:-1], lengths), np.minimum(rows[1:], lengths)
    labels = np.where(starts < ends, rng.integers(BLANK, size=starts.shape), BLANK)
    return np.stack([labels, starts, ends, np.full_like(ends, 0.95)], 2, dtype=np.float32)
