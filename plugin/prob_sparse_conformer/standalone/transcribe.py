"""Transcribe WAV files with the graphs in this directory. Needs numpy and onnxruntime.

From Python: `Recognizer().transcribe(samples)`, for mono float32 samples with full scale at 1.
"""

import argparse
import json
import logging
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnxruntime

from prob_sparse_conformer.standalone.arguments import DEFAULT_WEIGHT, add_hotword_arguments
from prob_sparse_conformer.standalone.cif import align_tokens
from prob_sparse_conformer.standalone.confirmation import (
    GREEDY_FACTOR,
    confirm_hotwords,
    relabel_token,
)
from prob_sparse_conformer.standalone.greedy import (
    LOOK_AHEAD,
    Choice,
    Hypothesis,
    NBest,
    Token,
    search_ctc,
    search_transducer,
    skip_prompt,
)
from prob_sparse_conformer.standalone.hotwords import Hotwords, compile_hotwords, validate_hotwords
from prob_sparse_conformer.standalone.pipeline import Pipeline
from prob_sparse_conformer.standalone.rows import format_error_row, format_row
from prob_sparse_conformer.standalone.segmentation import run_loudness_pass, segment_by_tokens
from prob_sparse_conformer.standalone.sound import Sound
from prob_sparse_conformer.standalone.spotting import spot_hotwords
from prob_sparse_conformer.standalone.text import read_pieces, to_text
from prob_sparse_conformer.standalone.vocabulary import Transcript, Vocabulary
from prob_sparse_conformer.standalone.wav import read_wav
from prob_sparse_conformer.standalone.windows import compute_windows, get_dynamic_window


class Booster:
    """Chooses the tokens of one utterance in turn, wherever the model emits one."""

    def __init__(self, hotwords: Hotwords, weight: float, blank: int) -> None:
        self.hotwords, self.weight, self.blank = hotwords, weight, blank
        self.state = np.zeros(1, np.int64)

    def select_label(self, logits: np.ndarray) -> tuple[int, float]:
        """The label to emit for `logits` [vocabulary], and its probability without the bonus."""
        tables = self.hotwords.tables
        scores = logits + GREEDY_FACTOR * self.weight * tables.compute_bonuses(self.state)[0]
        scores[self.blank] = -np.inf
        self.state = tables.advance(self.state, label := int(scores.argmax()))
        weights = np.exp(logits - logits.max())
        return label, float(weights[label] / weights.sum())

    def relabel(self, tokens: list[Token], logits: list[np.ndarray]) -> list[Token]:
        """Boost tokens that were predicted independently, each from its row of `logits`."""
        choices = zip(tokens, map(self.select_label, logits), strict=True)
        return self.confirm(tokens, [relabel_token(token, *choice) for token, choice in choices])

    def confirm(self, plain: list[Token], boosted: list[Token]) -> list[Token]:
        return confirm_hotwords(self.hotwords, self.weight, plain, boosted)


class Recognizer:
    def __init__(self, directory: Path = Path(__file__).parent, decoder: str = "auto") -> None:
        self.model = model = SimpleNamespace(**json.loads((directory / "export.json").read_bytes()))
        if decoder not in ("auto", *model.decoders):
            raise ValueError(f"this model has no {decoder} decoder, only {model.decoders[0]}")
        self.decoder = model.decoders[0] if decoder == "auto" else decoder
        self.pieces = read_pieces(directory / "tokens.txt")
        join = partial(to_text, joiner=model.joiner, toolkit=model.toolkit)
        self.vocabulary = Vocabulary(self.pieces, join, model.blank, model.unspoken)
        self.features = load_graph(directory / "features.onnx")
        self.encoder = load_graph(directory / "encoder.onnx")
        if self.decoder == "paraformer":
            self.predictor = load_graph(directory / "predictor.onnx")
            self.paraformer = load_graph(directory / "decoder.onnx")
        elif self.decoder == "transducer":  # a step is too small to share among threads
            self.predictor = load_graph(directory / "predictor.onnx", threads=1)
            self.joint = load_graph(directory / "joint.onnx", threads=1)

    def transcribe(self, samples: np.ndarray, **options: Any) -> str:
        """The text of mono float32 `samples` [N], which are at `self.model.sample_rate`."""
        text, warnings = self.recognize(samples, **options)
        for warning in warnings:
            logging.getLogger(__name__).warning(warning)
        return text

    def recognize(self, samples: np.ndarray, **options: Any) -> tuple[str, list[str]]:
        """The text and its warnings, which `transcribe` logs."""
        transcript = self.create_transcript(samples, **options)
        return transcript.text, transcript.warnings

    def create_transcript(
        self,
        samples: np.ndarray,
        hotwords: Sequence[str] = (),
        hotword_weight: float = DEFAULT_WEIGHT,
    ) -> Transcript:
        """The text, its warnings, and its words with their times."""
        validate_hotwords(hotwords, hotword_weight)
        model, rate = self.model, self.model.sample_rate
        compiled = compile_hotwords(self.vocabulary, hotwords) if hotwords else None
        decode = partial(self.decode, hotwords=compiled, weight=hotword_weight)
        retry = decode if model.fills_gaps else None
        hop, segment = model.hop * model.stride, None
        if self.decoder == "paraformer" or model.prompt_frames:  # both know single sentences only
            segment = partial(segment_by_tokens, partial(run_loudness_pass, hop=hop), rate)
        pipeline = Pipeline(decode, self.pieces, rate, hop, segment, retry)
        [result] = pipeline.run([Sound(samples, rate)])
        transcript = self.vocabulary.transcript(result.hypotheses[0].tokens, pipeline.hop / rate)
        warnings = result.warnings + transcript.warnings
        if compiled is not None:
            transcript, warnings = (
                compiled.respell_transcript(transcript),
                compiled.warnings + warnings,
            )
        return replace(transcript, warnings=warnings)

    def decode(
        self, waveforms: list[np.ndarray], hotwords: Hotwords | None, weight: float
    ) -> list[NBest]:
        search = getattr(self, f"search_{self.decoder}")
        results = []
        for samples in waveforms:
            booster = Booster(hotwords, weight, self.model.blank) if hotwords else None
            tokens = search(samples, booster) if len(samples) >= self.model.min_samples else []
            results.append([Hypothesis(tokens)])
        return results

    def encode(self, samples: np.ndarray, output: str) -> Iterator[np.ndarray]:
        """One `output` of the encoder, [frames, width], a window at a time."""
        model = self.model
        [features] = self.features.run(None, {"samples": samples})
        geometry, context = (model.stride, model.min_frames), model.options["max_context"]
        max_frames = model.frames or get_dynamic_window(len(features), *geometry, context)
        for window in compute_windows(len(features), max_frames, *geometry):
            rows = features[window.features]
            padded = np.pad(rows, ((0, (model.frames or len(rows)) - len(rows)), (0, 0)))
            inputs = {"features": padded[None], "lengths": np.array([len(rows)], np.int64)}
            [values], [length] = self.encoder.run([output, "encoded_lengths"], inputs)
            if model.prompt_frames and window.features.start == 0:
                yield values[: model.prompt_frames]
            yield values[model.prompt_frames : length][window.kept]

    def search_ctc(self, samples: np.ndarray, booster: Booster | None) -> list[Token]:
        slices, blank = self.encode(samples, "ctc_logits"), self.model.blank
        if booster:
            labels, probabilities = spot_hotwords(booster.hotwords, booster.weight, slices, blank)
        else:
            best = zip(*map(find_best_labels, slices), strict=True)
            labels, probabilities = (np.concatenate(x).tolist() for x in best)
        tokens = search_ctc(labels, probabilities, blank)
        return skip_prompt(tokens, self.model.prompt_frames)

    def search_paraformer(self, samples: np.ndarray, booster: Booster | None) -> list[Token]:
        inputs = {"encoded": np.concatenate(list(self.encode(samples, "encoded")))}
        shares, starts, ends = align_tokens(*self.predictor.run(None, inputs))
        if not starts:
            return []
        [logits] = self.paraformer.run(None, inputs | {"embeddings": shares @ inputs["encoded"]})
        labels, probabilities = (x.tolist() for x in find_best_labels(logits))
        rows = np.flatnonzero(~np.isin(labels, [self.model.blank, *self.model.unspoken]))
        tokens = [Token(labels[i], starts[i], ends[i], probabilities[i]) for i in rows]
        return booster.relabel(tokens, list(logits[rows])) if booster else tokens

    def search_transducer(self, samples: np.ndarray, booster: Booster | None) -> list[Token]:
        encoded = np.concatenate(list(self.encode(samples, "encoded")))
        tokens = self.run_transducer(encoded, None)
        return booster.confirm(tokens, self.run_transducer(encoded, booster)) if booster else tokens

    def run_transducer(self, encoded: np.ndarray, booster: Booster | None) -> list[Token]:
        durations, size = self.model.durations, len(self.pieces)
        state = np.zeros([1, *self.predictor.get_inputs()[1].shape[1:]], np.float32)
        predicted = None

        def predict(labels: dict[int, int]) -> None:
            nonlocal predicted, state
            inputs = {"labels": np.array([labels[0]], np.int64), "state": state}
            predicted, state = self.predictor.run(None, inputs)

        def choose(frame: int) -> Iterator[Choice]:
            """The search stops reading at the first token, so the booster sees no later one."""
            ahead = encoded[None, frame : frame + (1 if durations else LOOK_AHEAD)]
            [[scores]] = self.joint.run(None, {"encoded": ahead, "predicted": predicted})
            labels, probabilities = (x.tolist() for x in find_best_labels(scores[:, :size]))
            for row, label, probability in zip(scores, labels, probabilities, strict=True):
                if booster and label != self.model.blank:
                    label, probability = booster.select_label(row[:size])
                yield label, probability, durations[row[size:].argmax()] if durations else 1

        predict({0: self.model.blank})
        return search_transducer(
            predict, lambda frames: [choose(frames[0])], [len(encoded)], self.model.blank
        )[0]


def load_graph(path: Path, threads: int = 0) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads  # 0 is one for each core
    options.enable_mem_pattern = False  # with free sizes it only doubles the buffers
    options.add_session_config_entry("session.force_spinning_stop", "1")  # another graph is next
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def find_best_labels(scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Scores [frames, vocabulary] -> each frame's best label, and its probability."""
    probabilities = 1 / np.exp(scores - scores.max(1, keepdims=True)).sum(1)
    if not np.isfinite(probabilities).all():
        raise ValueError("the scores are NaN or infinite: the samples or the graphs are damaged")
    return scores.argmax(1), probabilities


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("audio", nargs="+", metavar="AUDIO.wav")
    parser.add_argument(
        "--decoder", choices=["auto", "ctc", "transducer", "paraformer"], default="auto"
    )
    text = "a line of text (the default), or a JSON row with word times and confidences"
    parser.add_argument("--format", choices=["text", "jsonl"], default="text", help=text)
    add_hotword_arguments(parser)
    args, status = parser.parse_args(), 0
    try:
        validate_hotwords(args.hotwords, args.hotword_weight)
        recognizer = Recognizer(Path(__file__).resolve().parent, args.decoder)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    rate, stems = recognizer.model.sample_rate, [Path(path).stem for path in args.audio]
    keys = stems if len(set(stems)) == len(stems) else args.audio
    for key, path in zip(keys, args.audio, strict=True):
        try:
            samples = read_wav(path, rate)
            result = recognizer.create_transcript(samples, args.hotwords, args.hotword_weight)
            sys.stderr.writelines(f"{path}: warning: {warning}\n" for warning in result.warnings)
            text, row = result.text, format_row(key, result, len(samples) / rate)
        except (OSError, ValueError, MemoryError) as error:
            print(f"{path}: {error}", file=sys.stderr)
            # The empty line keeps the output aligned with the arguments.
            text, row, status = "", format_error_row(key, f"{path}: {error}"), 1
        line = row if args.format == "jsonl" else text
        sys.stdout.buffer.write(
            f"{line}\n".encode(errors="backslashreplace")
        )  # UTF-8 in any locale
        sys.stdout.flush()
    return status


if __name__ == "__main__":
    sys.exit(main())
