"""The model class that FunASR builds for a directory that `convert` wrote."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, cast

import torch
from funasr.models.transformer.model import Transformer
from torch import nn
from torch.overrides import TorchFunctionMode

from prob_sparse_conformer.common.checks import is_number, require, require_choice
from prob_sparse_conformer.decoding import DECODERS
from prob_sparse_conformer.decoding.options import BEAM_SIZE, CTC_WEIGHT, DecodingOptions
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.hosts.funasr.batches import (
    Results,
    emit_result,
    read_batch,
    read_hotwords,
)
from prob_sparse_conformer.hosts.funasr.stock_models import LENGTH_RATIOS, create_hybrid_search
from prob_sparse_conformer.hosts.funasr.view import create_view, get_directory
from prob_sparse_conformer.models.funasr import build as funasr
from prob_sparse_conformer.models.model import Model
from prob_sparse_conformer.models.registry import LAYER_TYPE, get_encoder_names
from prob_sparse_conformer.pipeline.recognizer import Recognizer
from prob_sparse_conformer.pipeline.transcription import group_by_duration, show_progress_if_long
from prob_sparse_conformer.standalone.vocabulary import Transcript


class ProbSparseModel(Transformer):
    """FunASR's hybrid model, or a transducer, that decodes as `prob-sparse transcribe` does.

    `decoder` names the search, as on our command line. The decoder's network, which FunASR's own
    models call `decoder`, is named by `decoder_class`.
    """

    selfattention_layer_type = LAYER_TYPE  # marks the whole model as ours, so all keys are checked

    def __init__(self, decoder: str = "auto", **conf: Any) -> None:
        require_choice("decoder", decoder, DECODERS)
        require_choice("encoder", conf.get("encoder"), get_encoder_names())
        decoder_class = conf.get("decoder_class")
        self.is_transducer = decoder_class == "rnnt_decoder"
        is_fully_loaded = conf.get("init_param") is not None and not conf.get("excludes")
        with _SkipRandomInit() if is_fully_loaded else nullcontext():
            super().__init__(**conf, decoder=None if self.is_transducer else decoder_class)
        # The frontend stays in this dict. As an attribute, torch would move it to the GPU with the
        # model, while FunASR's data loader calls it on the CPU.
        self.conf = conf
        if self.is_transducer:
            self.decoder, self.joint_network = funasr.build_transducer(
                get_directory(conf), self.vocab_size, self.encoder.output_size()
            )
        self.view: Model | None = None

    def as_model(self) -> Model:
        self.view = self.view or create_view(self, self.conf)
        return self.view

    def forward(self, *batch: Any, **kwargs: Any) -> Any:
        if self.is_transducer:
            raise ModelError("FunASR cannot train a transducer; train in ESPnet, then convert")
        return super().forward(*batch, **kwargs)

    def _calc_att_loss(self, *batch: Any) -> Any:
        """FunASR calls this even for a model that has CTC alone."""
        return (None,) * 4 if self.decoder is None else super()._calc_att_loss(*batch)

    @torch.inference_mode()
    def inference(
        self, data_in: Any, data_lengths: Any = None, key: Any = None, **options: Any
    ) -> tuple[Results, dict[str, Any]]:
        """The results for a batch, and the statistics for FunASR's progress bar."""
        recognizer, results, seconds = self._create_recognizer(options), [], 0.0
        if options.get("data_type") == "fbank":
            transcripts = _transcribe_features(recognizer, data_in, data_lengths)
            for name, transcript in zip(key, transcripts, strict=True):
                results.append(self._emit(name, transcript, options))
            return results, {}
        for group in group_by_duration(read_batch(data_in, key, options), len(data_in)):
            with show_progress_if_long(group, not options.get("disable_pbar")):
                recognitions = recognizer.recognize([sound for _, sound in group])
            for (name, sound), recognition in zip(group, recognitions, strict=True):
                seconds += max(1, len(sound.samples)) / sound.sample_rate
                for rank, hypothesis in enumerate(recognition.hypotheses, start=1):
                    ranked = recognition._replace(hypotheses=[hypothesis])
                    results.append(
                        self._emit(name, recognizer.build_transcript(ranked), options, rank)
                    )
        return results, {"batch_data_time": seconds}

    def _create_recognizer(self, options: dict[str, Any]) -> Recognizer:
        model, decoder = self.as_model(), options.get("decoder", "auto")
        weight = options.get("decoding_ctc_weight", CTC_WEIGHT)
        require_choice("decoder", decoder, DECODERS)
        require("decoding_ctc_weight", weight, is_number(weight) and 0 <= weight <= 1, "in [0, 1]")
        beam_size, nbest = options.get("beam_size", BEAM_SIZE), options.get("nbest", 1)
        decoding = DecodingOptions(beam_size=beam_size, ctc_weight=weight, nbest=nbest)
        requests_beam = options.get("beam_size", 1) > 1 or nbest > 1
        if decoder == "auto" and requests_beam and "beam" in model.decoders:
            decoder = "beam"
        recognizer = model.recognizer(decoder, decoding).with_hotwords(
            read_hotwords(options), options.get("hotword_weight")
        )
        limits_length = any(map(options.get, ("penalty", *LENGTH_RATIOS)))
        if decoder == "beam" and limits_length and not self.is_transducer:
            search = create_hybrid_search(self, options, recognizer.options.score_hook)
            beam_decoder = cast(Any, recognizer.decoder)
            return replace(
                recognizer, decoder=replace(beam_decoder, create_search=lambda _: search)
            )
        return recognizer

    def _emit(
        self, key: str, transcript: Transcript, options: dict[str, Any], rank: int = 1
    ) -> dict[str, Any]:
        result: dict[str, Any] = {"key": key, "text": transcript.text, "token": transcript.tokens}
        if options.get("output_timestamp") or options.get("pred_timestamp"):
            words = transcript.words
            result["words"] = [word.text for word in words]
            result["timestamp"] = [[round(1000 * w.start), round(1000 * w.end)] for w in words]
        return emit_result(self, result, transcript.tokens, transcript.warnings, options, rank)


def _transcribe_features(recognizer: Recognizer, data_in: Any, length: Any) -> Iterator[Transcript]:
    """`data_in` is [frames, size] or [1, frames, size] with its `length`, or a list of those."""
    for features in data_in if isinstance(data_in, list | tuple) else [data_in]:
        frames = torch.as_tensor(features).flatten(end_dim=-2)
        yield recognizer.transcribe_features(frames if length is None else frames[: int(length)])


class _SkipRandomInit(TorchFunctionMode):
    """Drawing weights that a checkpoint will replace takes seconds, and doubles the memory."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return kwargs["tensor"] if func is nn.init.kaiming_uniform_ else func(*args, **kwargs or {})
