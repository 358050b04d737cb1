"""Run FunASR's own hybrid and transducer models, when they have our encoder, through the pipeline.

They keep FunASR's features, choice of search and result format. Only the search's steps are ours.
"""

import copy
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
from funasr.models.transducer.rnnt_decoder import RNNTDecoder
from funasr.models.transformer.model import Transformer
from funasr.utils.load_utils import extract_fbank
from funasr.utils.postprocess_utils import sentence_postprocess

from prob_sparse_conformer.decoding.attention import add_score_hook, run_joint_search
from prob_sparse_conformer.decoding.base import Decoder, EncodedBatch, require_finite
from prob_sparse_conformer.decoding.beam import BeamDecoder, BeamSearch
from prob_sparse_conformer.decoding.boosting import create_booster
from prob_sparse_conformer.decoding.ctc import CtcDecoder
from prob_sparse_conformer.decoding.options import DecodingOptions, ScoreHook
from prob_sparse_conformer.decoding.transducer import RecurrentTransducer
from prob_sparse_conformer.decoding.transducer_beam import TransducerBeamSearch
from prob_sparse_conformer.engine.heads import Head, accelerate_linear
from prob_sparse_conformer.errors import OptionError
from prob_sparse_conformer.features.pipeline import MIN_INPUT_SECONDS
from prob_sparse_conformer.hosts.funasr.batches import (
    Results,
    emit_result,
    read_batch,
    read_hotwords,
)
from prob_sparse_conformer.hosts.funasr.view import create_view
from prob_sparse_conformer.models.funasr.beam import StockBeamSearch
from prob_sparse_conformer.models.funasr.build import FRONTENDS
from prob_sparse_conformer.models.registry import has_bounded_context
from prob_sparse_conformer.standalone.greedy import Hypothesis, NBest
from prob_sparse_conformer.standalone.pipeline import Pipeline, Segmenter
from prob_sparse_conformer.standalone.segmentation import segment_by_tokens
from prob_sparse_conformer.standalone.vocabulary import Vocabulary

LENGTH_RATIOS = ("maxlenratio", "minlenratio")
SUPPORTED_MODULES = [f"funasr.models.{name}.model" for name in ("transformer", "transducer")]


def is_supported(network: Any) -> bool:
    """Whether it has the `inference` of FunASR's hybrid or transducer model."""
    inference = getattr(type(network), "inference", None)
    return getattr(inference, "__module__", None) in SUPPORTED_MODULES


def create_hybrid_search(
    network: Any, options: Mapping[str, Any], hook: ScoreHook | None
) -> BeamSearch:
    """FunASR's CTC and attention search under `generate`'s `options`, on our faster scorers."""
    search = _init_beam_search(network, options)
    decoder_name = type(search.scorers.get("decoder")).__name__
    if network.ctc is not None and decoder_name == "TransformerDecoder":
        settings = search.scorers, search.weights, search.beam_size, search.n_vocab
        batched_search = StockBeamSearch(
            *settings, search.sos, search.eos, pre_beam_score_key=search.pre_beam_score_key
        )
        search = partial(run_joint_search, add_score_hook(batched_search, hook))
    else:
        search = add_score_hook(search, hook)
    return partial(search, **{name: options.get(name, 0.0) for name in LENGTH_RATIOS})


def _init_beam_search(network: Any, options: Mapping[str, Any]) -> Any:
    """FunASR stores its search on the network and never rebuilds it, so give it a copy."""
    network = copy.copy(network)
    network._modules = dict(network._modules)
    network.init_beam_search(**options)
    return network.beam_search


class StockInference:
    """The replacement for one network's `inference`. It keeps no options between calls."""

    def __init__(self, network: Any, keeps_dither: bool) -> None:
        self.network, self.keeps_dither = network, keeps_dither
        self.is_hybrid = type(network).inference is Transformer.inference
        self.transducer = None
        if isinstance(predictor := network.decoder, RNNTDecoder):
            layers = RecurrentTransducer(predictor.embed, predictor.rnn, network.joint_network)
            self.transducer = Head(layers, network.encoder)

    def __call__(
        self, data_in: Any, data_lengths: Any = None, key: Any = None, **options: Any
    ) -> tuple[Results, dict[str, Any]]:
        """The results for a batch, and the statistics for FunASR's progress bar."""
        network, frontend = self.network, copy.copy(options["frontend"])
        options["frontend"] = frontend
        if hasattr(frontend, "dither") and not self.keeps_dither:
            frontend.dither = 0.0  # or the text would vary from call to call
        if options.get("data_type") not in (None, "sound"):
            return type(network).inference(network, data_in, data_lengths, key, **options)
        if network.ctc is not None:  # only now, since FunASR's trainer builds an `AutoModel` too
            accelerate_linear(network.ctc.ctc_lo, network.encoder)

        pieces = options.get("token_list") or ()
        vocabulary = Vocabulary(pieces, "".join, network.blank_id, {network.sos, network.eos})
        booster = create_booster(vocabulary, read_hotwords(options), options.get("hotword_weight"))
        options["score_hook"] = booster

        # FunASR decodes a batch, and a VAD model's segments, by CTC greedy search.
        can_batch = hasattr(network, "inference_batch_ctc") and network.ctc is not None
        is_greedy = can_batch and options.get("batch_size", 1) > 1
        pipeline = Pipeline(
            partial(self.decode_greedily if is_greedy else self.decode_with_beam, options),
            pieces,
            frontend.fs,
            segment=None if is_greedy else self.create_segmenter(options),
        )
        batch = data_in if isinstance(data_in, list) else [data_in]
        keys, sounds = zip(*read_batch(batch, key, options), strict=True)
        results = []
        for name, (hypotheses, warnings, _) in zip(keys, pipeline.run(sounds), strict=True):
            for rank, hypothesis in enumerate(hypotheses, start=1):
                result = {"key": name} | self.format_text(hypothesis, options["tokenizer"])
                for field in ("text", "text_postprocessed"):
                    if booster and field in result:
                        result[field] = booster.hotwords.respell_text(result[field])[0]
                tokens = result.pop("token") if is_greedy else result["token"]
                results.append(emit_result(network, result, tokens, warnings, options, rank))
        sample_count = sum(len(sound.samples) for sound in sounds)
        return results, {"batch_data_time": max(1, sample_count) / frontend.fs}

    def format_text(self, hypothesis: Hypothesis, tokenizer: Any) -> dict[str, Any]:
        tokens = tokenizer.ids2tokens([token.id for token in hypothesis.tokens])
        text = sentence_postprocess(tokens)[0]
        if self.is_hybrid:
            return {"token": tokens, "text": text}
        return {"token": tokens, "text": tokenizer.tokens2text(tokens), "text_postprocessed": text}

    def decode_greedily(self, options: Mapping[str, Any], batch: list[np.ndarray]) -> list[NBest]:
        decoder = CtcDecoder(lambda: self.network.ctc.ctc_lo, self.network.blank_id)
        return self.decode(decoder, DecodingOptions(options["score_hook"]), options, batch)

    def decode_with_beam(self, options: Mapping[str, Any], batch: list[np.ndarray]) -> list[NBest]:
        """Each is encoded alone, as in FunASR, since padding changes the layer type's output."""
        network = self.network
        if self.is_hybrid:
            search = create_hybrid_search(network, options, options["score_hook"])
            nbest = int(options.get("nbest", 1))
        else:
            search, nbest = self.create_transducer_search(options), 1
        decoder = BeamDecoder(lambda _: search, None, {network.blank_id, network.sos, network.eos})
        decoding = DecodingOptions(nbest=nbest)
        results = [self.decode(decoder, decoding, options, [waveform])[0] for waveform in batch]
        # As in FunASR, any hypothesis is a result. Only a search that returns none gets a warning.
        return [[x._replace(is_finished=True) if x.tokens else x for x in row] for row in results]

    def decode(
        self,
        decoder: Decoder,
        decoding: DecodingOptions,
        options: Mapping[str, Any],
        waveforms: list[np.ndarray],
    ) -> list[NBest]:
        frontend, device = options["frontend"], options["device"]
        batch = {i: x for i, x in enumerate(waveforms) if len(x) >= MIN_INPUT_SECONDS * frontend.fs}
        results: dict[int, NBest] = {}
        if batch:
            features, lengths = extract_fbank(list(batch.values()), frontend=frontend)
            encoded, lengths = self.network.encode(features.to(device), lengths.to(device))
            encoded = encoded[0] if isinstance(encoded, tuple) else encoded
            require_finite(encoded, "the encoder's output")
            hypotheses = decoder.decode(EncodedBatch(encoded, lengths.tolist()), decoding)
            results.update(zip(batch, hypotheses, strict=True))
        return [results.get(index, [Hypothesis([])]) for index in range(len(waveforms))]

    def create_transducer_search(self, options: Mapping[str, Any]) -> BeamSearch:
        search = _init_beam_search(self.network, options)
        if self.transducer is not None:
            search.search_algorithm = self.transducer.create_search(
                TransducerBeamSearch,
                blank=0,
                beam_size=search.beam_size,
                score_norm=search.score_norm,
                score_hook=options["score_hook"],
            )
        elif options["score_hook"] is not None:
            raise OptionError("hotword needs a transducer whose predictor is rnnt_decoder")
        return search

    def create_segmenter(self, options: Mapping[str, Any]) -> Segmenter | None:
        """None unless the search needs segments and the model can find a recording's pauses."""
        if not (
            self.is_hybrid
            and options.get("maxlenratio", 0) >= 0  # a negative one counts a recording's tokens
            and self.network.ctc is not None
            and has_bounded_context(self.network)
            and type(options["frontend"]) in FRONTENDS.values()
        ):
            return None
        return partial(
            segment_by_tokens,
            lambda x: create_view(self.network, options).recognizer("ctc").run_greedy_pass(x),
            options["frontend"].fs,
        )
