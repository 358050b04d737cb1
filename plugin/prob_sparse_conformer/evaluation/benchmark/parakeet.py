"""Time Parakeet TDT from samples to text: in transformers, in ONNX Runtime (int8) and in ours."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import ParakeetFeatureExtractor, ParakeetForTDT

from prob_sparse_conformer.evaluation.benchmark.encoders import ParakeetSize
from prob_sparse_conformer.evaluation.benchmark.libraries import (
    CPU,
    format_comparison,
    list_audio_files,
    read_joined,
)
from prob_sparse_conformer.evaluation.benchmark.processes import RATE
from prob_sparse_conformer.evaluation.benchmark.runtimes import (
    Graphs,
    create_onnx_session,
    load_in_onnx_runtime,
)
from prob_sparse_conformer.evaluation.measure import time_in_turns
from prob_sparse_conformer.evaluation.scoring import compute_score
from prob_sparse_conformer.models.load import load_model
from prob_sparse_conformer.models.model import Model

Search = Callable[[Tensor], list[int]]  # features [1, frames, F] -> token ids


@torch.no_grad()
def time_parakeet(data: Path, lengths: Iterable[int], name: str, cache: Path) -> Iterator[str]:
    """Yield the times for each length in seconds, and how far the three texts agree."""
    samples, model = read_joined(list_audio_files(data)), load_model(name, frozen=True)
    if model.directory.toolkit != "parakeet" or not model.directory.durations:
        raise model.directory.make_error(
            "this benchmark needs a Parakeet TDT as transformers stores it"
        )
    stock: Any = ParakeetForTDT.from_pretrained(model.directory.root, dtype=torch.float32)
    recognizer = model.recognizer()
    jobs: dict[str, Callable[[np.ndarray], str]] = {
        "transformers": _create_transcriber(model, partial(_generate, stock)),
        "ONNX Runtime int8": _create_transcriber(model, _OnnxSearch(stock, cache)),
        "ours": lambda speech: recognizer.transcribe([speech])[0].text,
    }
    for seconds in lengths:
        speech = samples[: seconds * RATE]
        expected, *texts = (job(speech) for job in jobs.values())  # which also warms them up
        runs = {name: partial(job, speech) for name, job in jobs.items()}
        times = time_in_turns(runs, CPU, 2, has_several_pools=True)
        medians = {name: median(samples_ms) / 1000 for name, samples_ms in times.items()}
        errors = [str(compute_score([expected], [text], "WER").errors[0]) for text in texts]
        yield format_comparison(f"{len(speech) / RATE:.0f} s", medians)
        yield f"  of transformers' {len(expected.split())} words, {' and '.join(errors)} differ"


def _create_transcriber(model: Model, search: Search) -> Callable[[np.ndarray], str]:
    extractor = ParakeetFeatureExtractor(**model.directory.get_section("frontend_conf"))
    vocabulary = model.vocabulary

    def transcribe_speech(speech: np.ndarray) -> str:
        inputs = extractor(speech, sampling_rate=RATE, return_tensors="pt")
        ids = search(inputs.input_features[:, : int(inputs.attention_mask.sum())])
        return vocabulary.join([vocabulary.pieces[i] for i in ids if i not in vocabulary.special])

    return transcribe_speech


def _generate(stock: Any, features: Tensor) -> list[int]:
    size, durations = stock.config.vocab_size, len(stock.config.durations)
    steps = stock.generate(
        input_features=features,
        decoder_start_token_id=stock.config.blank_token_id,
        suppress_tokens=list(range(size, size + durations)),
        max_new_tokens=features.size(1),
    )
    return steps.sequences[0].tolist()


class _OnnxSearch:
    """The usual deployment: three quantised graphs, and a greedy loop in NumPy."""

    def __init__(self, stock: Any, cache: Path) -> None:
        self.config, width = stock.config, stock.config.decoder_hidden_size
        self.state = torch.zeros(stock.config.num_decoder_layers, 1, width)
        graphs = Graphs(ParakeetSize.from_model(stock), cache)
        self.encode = load_in_onnx_runtime(graphs, "stock-sdpa", CPU)

        def create_session(step: nn.Module, **example: Tensor) -> Any:
            path = graphs.trace_module(
                type(step).__name__.strip("_").lower(), lambda: step, example
            )
            return create_onnx_session(graphs.quantize_graph(path, ["MatMul", "LSTM"]))

        label, encoded = torch.tensor([[0]]), torch.zeros(1, stock.encoder.config.hidden_size)
        self.predictor = create_session(
            _Predictor(stock), label=label, h=self.state, c=self.state + 1
        )
        self.joint = create_session(_Joint(stock), encoded=encoded, predicted=torch.zeros(1, width))

    def __call__(self, features: Tensor) -> list[int]:
        [encoded] = self.encode(features, torch.tensor([features.size(1)]))
        blank, size = self.config.blank_token_id, self.config.vocab_size
        ids, frame, repeat_count = [], 0, 0
        h = c = self.state.numpy()
        predicted, h, c = self.predictor.run(None, {"label": [[blank]], "h": h, "c": c})
        while frame < encoded.shape[1]:
            [[scores]] = self.joint.run(
                None, {"encoded": encoded[:, frame], "predicted": predicted}
            )
            label, step = scores[:size].argmax(), self.config.durations[scores[size:].argmax()]
            if label != blank:
                ids.append(label)
                predicted, h, c = self.predictor.run(None, {"label": [[label]], "h": h, "c": c})
            step = step or int(
                label == blank or repeat_count + 1 == self.config.max_symbols_per_step
            )
            frame, repeat_count = frame + step, 0 if step else repeat_count + 1
        return ids


class _Predictor(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.parts = stock.decoder

    def forward(self, label: Tensor, h: Tensor, c: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        output, (h, c) = self.parts.lstm(self.parts.embedding(label), (h, c))
        return self.parts.decoder_projector(output)[0], h, c


class _Joint(nn.Module):
    def __init__(self, stock: Any) -> None:
        super().__init__()
        self.project, self.joint = stock.encoder_projector, stock.joint

    def forward(self, encoded: Tensor, predicted: Tensor) -> Tensor:
        """With three axes the layers export as MatMul, which is what gets quantised."""
        return self.joint(predicted[None], self.project(encoded[None]))[0]
