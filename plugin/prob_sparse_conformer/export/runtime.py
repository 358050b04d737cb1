"""Recognise speech with an exported directory."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from prob_sparse_conformer.common import progress
from prob_sparse_conformer.decoding.ctc import (
    CtcDecoder,
    PromptedDecoder,
    collapse_labels,
    get_best_labels,
)
from prob_sparse_conformer.decoding.options import DEFAULT_OPTIONS, DecodingOptions
from prob_sparse_conformer.decoding.paraformer import ParaformerDecoder
from prob_sparse_conformer.decoding.transducer import TransducerDecoder
from prob_sparse_conformer.engine.limits import check_attention_cost
from prob_sparse_conformer.errors import OptionError
from prob_sparse_conformer.export.description import DECODER, ENCODER, PREDICTOR, read_description
from prob_sparse_conformer.export.frontend import load_frontend
from prob_sparse_conformer.export.sessions import EncoderSessions, ExportedTransducer, Session
from prob_sparse_conformer.models.load import choose_options
from prob_sparse_conformer.models.model import SpeechModel
from prob_sparse_conformer.pipeline.recognizer import Recognizer
from prob_sparse_conformer.standalone.greedy import Hypothesis, NBest
from prob_sparse_conformer.standalone.windows import compute_windows, get_dynamic_window


class ExportedModel(SpeechModel):
    """What `prob-sparse export` wrote. `preset` and `settings` may only repeat its options."""

    def __init__(
        self,
        directory: Path,
        preset: str | None = None,
        settings: Mapping[str, Any] | None = None,
        device: str = "cpu",
    ) -> None:
        self.description = read_description(directory)
        self.directory, self.options = directory, self.description.options
        requested = choose_options(self.options, preset, settings or {})
        if requested.resolve(self.description.auto_dense_below) not in (
            self.options,
            replace(self.options, precision=self.description.precision),
        ):
            raise OptionError(
                f"the options of {directory} are fixed in its graph; "
                "export the model again with that --preset or --set"
            )
        if device != "cpu":
            raise OptionError(f"an exported directory runs on the cpu, not on {device}")
        self.features, self.vocabulary = load_frontend(directory, self.description)
        self.sessions = EncoderSessions(directory / ENCODER)
        self.decoders = {
            name: create for name, create in DECODERS.items() if name in self.description.decoders
        }

    @property
    def subsampling(self) -> int:
        return self.description.stride

    @property
    def fills_gaps(self) -> bool:
        return self.description.fills_gaps

    def recognizer(
        self, decoder: str = "auto", options: DecodingOptions = DEFAULT_OPTIONS
    ) -> Recognizer:
        recognizer = super().recognizer(decoder, options)
        if not isinstance(recognizer.decoder, CtcDecoder):
            return recognizer
        encode = partial(self.encode, output="ctc_logits")  # the graph includes the CTC head
        if prompt_frames := self.description.prompt_frames:
            prompted = PromptedDecoder(recognizer.decoder, prompt_frames)
            return replace(recognizer, encoder=encode, decoder=prompted)
        return _CtcRecognizer(**vars(replace(recognizer, encoder=encode)))

    def encode(
        self,
        features: Tensor,
        lengths: Tensor,
        output: str = "encoded",
        reduce: Callable[[Tensor], Tensor] = lambda frames: frames,
    ) -> tuple[Tensor, Tensor]:
        """Features that are too long for the graph are given to it in overlapping windows."""
        stride, static = self.description.stride, self.description.frames
        prompt = self.description.prompt_frames  # the first window's are kept
        max_frames = static or self._get_max_frames(int(lengths.max()))
        encoded, is_long = [], not static and int(lengths.max()) > max_frames
        for row, length in zip(features, lengths.tolist(), strict=True):
            pieces: list[Tensor] = []
            for window in compute_windows(length, max_frames, stride, self.description.min_frames):
                progress.report("encoding", window.features.start, length)
                rows = row[None, window.features]
                count = rows.size(1)
                rows = F.pad(rows, (0, 0, 0, (static or max(count, 1)) - count))
                outputs = self.sessions.get_session(is_long)(rows, torch.tensor([count]))
                frames = reduce(outputs[output])[0, : outputs["encoded_lengths"] if count else 0]
                pieces = [*(pieces or [frames[:prompt]]), frames[prompt:][window.kept]]
            encoded.append(torch.cat(pieces))
        return pad_sequence(encoded, batch_first=True), torch.tensor([len(x) for x in encoded])

    def _get_max_frames(self, frames: int) -> int:
        stride, context = self.description.stride, self.options.max_context
        if context is None:  # each head's scores are held twice: ONNX copies where PyTorch views
            check_attention_cost(self.options, frames // stride, 2 * self.description.heads)
        return get_dynamic_window(frames, stride, self.description.min_frames, context)


class _CtcRecognizer(Recognizer):
    def decode(self, waveforms: Sequence[np.ndarray], options: DecodingOptions) -> list[NBest]:
        """An hour's logits are large, so only a hook gets more than each frame's best label."""
        if options.score_hook is not None:
            return super().decode(waveforms, options)
        encode: Any = self.encoder
        rows = replace(self, encoder=partial(encode, reduce=get_best_labels)).encode(waveforms)
        return [[Hypothesis(collapse_labels(row, self.vocabulary.blank))] for row in rows]


def _create_transducer_decoder(model: ExportedModel) -> TransducerDecoder:
    transducer = ExportedTransducer(model.directory)
    durations = model.description.durations
    return TransducerDecoder(lambda: transducer, model.vocabulary.blank, durations)


def _create_paraformer_decoder(model: ExportedModel) -> ParaformerDecoder:
    predictor, decoder = (Session(model.directory / name) for name in (PREDICTOR, DECODER))
    stages = lambda x: predictor(x)["weights"], lambda *inputs: decoder(*inputs)["logits"]
    return ParaformerDecoder(*stages, None, model.vocabulary.blank, model.vocabulary.special)


DECODERS: dict[str, Any] = {
    "transducer": _create_transducer_decoder,
    "paraformer": _create_paraformer_decoder,
    "ctc": lambda model: CtcDecoder(nn.Identity, model.vocabulary.blank),
}
