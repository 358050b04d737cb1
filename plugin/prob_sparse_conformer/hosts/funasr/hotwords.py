"""`hotword` for the models that keep FunASR's `inference`, which takes the argmax of its scores."""

import copy
from collections.abc import Iterable, Mapping
from types import SimpleNamespace
from typing import Any

from torch import Tensor

from prob_sparse_conformer.decoding.base import rescore_tokens
from prob_sparse_conformer.decoding.boosting import create_booster
from prob_sparse_conformer.hosts.funasr.batches import read_hotwords
from prob_sparse_conformer.models.funasr.build import build_vocabulary
from prob_sparse_conformer.standalone.greedy import Token

# SeACo and the contextual Paraformer have their own decoder for hotwords.
BOOSTED_MODELS = ("Paraformer", "BiCifParaformer", "SenseVoiceSmall")


def infer_with_hotwords(network: Any, args: tuple[Any, ...], options: Mapping[str, Any]) -> Any:
    """The network's own `inference`. With hotwords it runs on a copy whose scores are changed."""
    phrases = read_hotwords(options) if type(network).__name__ in BOOSTED_MODELS else None
    booster = None
    if phrases:
        vocabulary = build_vocabulary(options["tokenizer"], options)
        booster = create_booster(vocabulary, phrases, options.get("hotword_weight"))
    if booster is None:
        return type(network).inference(network, *args, **options)
    boosted, outputs = copy.copy(network), list[Tensor]()

    def encode(*inputs: Any) -> Any:
        outputs[:] = network.encoder(*inputs)  # the CTC head is not given the lengths
        return outputs

    def score_frames(encoded: Tensor) -> Tensor:
        scores = network.ctc.log_softmax(encoded)  # [B, T, vocabulary]
        for row, length in zip(scores, outputs[1].tolist(), strict=True):
            _promote_labels(
                row, enumerate(booster.spot_phrases([row[:length]], network.blank_id)[0])
            )
        return scores

    def score_tokens(*inputs: Any) -> tuple[Tensor, Tensor]:
        scores, lengths = network.cal_decoder_with_predictor(*inputs)
        for row, length in zip(scores, lengths.tolist(), strict=True):
            best = zip(*(x.tolist() for x in row[:length].exp().max(1)), strict=True)
            tokens = [Token(label, n, n + 1, value) for n, (value, label) in enumerate(best)]
            tokens = rescore_tokens(tokens, row[:length], network.blank_id, booster)
            _promote_labels(row, ((token.start, token.id) for token in tokens))
        return scores, lengths

    if hasattr(network, "predictor"):
        vars(boosted).update(cal_decoder_with_predictor=score_tokens)
    else:
        vars(boosted).update(encoder=encode, ctc=SimpleNamespace(log_softmax=score_frames))
    results, statistics = type(network).inference(boosted, *args, **options)
    vars(network).update({k: v for k, v in vars(boosted).items() if k == "writer"})  # output_dir's
    respell = booster.hotwords.respell_text
    return [result | {"text": respell(result["text"])[0]} for result in results], statistics


def _promote_labels(log_probs: Tensor, labels: Iterable[tuple[int, int]]) -> None:
    """`labels` has pairs of a row and a label. One that is not the best gets a probability of 1."""
    best = log_probs.argmax(1).tolist()
    for index, label in labels:
        if label != best[index]:
            log_probs[index, label] = 0
