"""A Paraformer's single pass: its predictor aligns the tokens, and its decoder labels them all."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from prob_sparse_conformer.decoding.base import (
    Decoder,
    EncodedBatch,
    SentenceDecoder,
    require_finite,
    rescore_tokens,
)
from prob_sparse_conformer.decoding.options import DecodingOptions, ScoreHook
from prob_sparse_conformer.standalone.cif import align_tokens
from prob_sparse_conformer.standalone.greedy import Hypothesis, NBest, Token


@dataclass(frozen=True)
class ParaformerDecoder(SentenceDecoder):
    """Gao et al., "Paraformer", Interspeech 2022, on the two functions below or their graphs."""

    predict_weights: Callable[[Tensor], Tensor]
    compute_logits: Callable[[Tensor, Tensor], Tensor]
    greedy: Decoder | None
    blank: int
    special: Collection[int]  # the start and end symbols

    @torch.inference_mode()
    def decode(self, batch: EncodedBatch, options: DecodingOptions) -> list[NBest]:
        return [
            [Hypothesis(self._decode_row(row, options.score_hook) if len(row) else [])]
            for row in batch.get_rows()
        ]

    def _decode_row(self, encoded: Tensor, hook: ScoreHook | None) -> list[Token]:
        shares, starts, ends = align_tokens(self.predict_weights(encoded).float().cpu().numpy())
        if not starts:
            return []
        logits = self.compute_logits(encoded, torch.from_numpy(shares).to(encoded) @ encoded)
        probabilities, labels = logits.softmax(1).max(1)
        require_finite(probabilities, "the decoder's output")
        candidates = enumerate(map(Token, labels.tolist(), starts, ends, probabilities.tolist()))
        tokens = {i: t for i, t in candidates if t.id != self.blank and t.id not in self.special}
        if hook is None:
            return list(tokens.values())
        return rescore_tokens(list(tokens.values()), logits[list(tokens)], self.blank, hook)


def predict_weights(predictor: Any, encoded: Tensor) -> Tensor:
    """Return what `align_tokens` takes, from a CIF predictor of FunASR's and `encoded` [T, D].

    The predictor's own `forward` may also loop over the frames, and run an LSTM that is unused.
    """
    hidden = predictor.cif_conv1d(predictor.pad(encoded.T[None]))[0].T
    hidden = hidden + encoded if type(predictor).__name__ == "CifPredictor" else hidden
    weights = predictor.cif_output(hidden.relu())[:, 0].sigmoid() * predictor.smooth_factor
    tail_weight = predictor.tail_threshold
    return F.pad((weights - predictor.noise_threshold).relu(), (0, 1), value=tail_weight)


def is_sanm_decoder(decoder: object) -> bool:
    """By its name, under which FunASR registers two copies of the class."""
    return type(decoder).__name__ == "ParaformerSANMDecoder"


def compute_logits(decoder: Any, encoded: Tensor, embeddings: Tensor) -> Tensor:
    """Return [N, vocabulary], from FunASR's decoder and the tokens' `embeddings` [N, D]."""
    memory, x = encoded[None], embeddings[None]
    if not is_sanm_decoder(decoder):
        lengths = [torch.tensor([y.size(1)], device=x.device) for y in (memory, x)]
        return decoder(memory, lengths[0], x, lengths[1])[0][0]
    for layer in (*decoder.decoders, *(decoder.decoders2 or ()), *decoder.decoders3):
        x = layer(x, None, memory, None)[0]  # with no masks, which an export could not trace
    return decoder.output_layer(decoder.after_norm(x))[0]


def run_decoder_probe(decoder: Any, encoded: Tensor) -> None:
    """Run every layer on `encoded` [T, D]. Some of its frames stand in for the embeddings."""
    compute_logits(decoder, encoded, encoded[::3])
