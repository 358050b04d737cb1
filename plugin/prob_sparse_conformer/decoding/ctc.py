"""Greedy CTC decoding."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from prob_sparse_conformer.decoding.base import (
    Decoder,
    EncodedBatch,
    SentenceDecoder,
    require_finite,
    rescore_tokens,
)
from prob_sparse_conformer.decoding.boosting import PhraseBooster
from prob_sparse_conformer.decoding.options import DecodingOptions
from prob_sparse_conformer.standalone.greedy import (
    Hypothesis,
    NBest,
    Token,
    search_ctc,
    skip_prompt,
)

SLICE_FRAMES = 4096  # an hour's logits over a large vocabulary would take gigabytes


@dataclass(frozen=True)
class CtcDecoder(Decoder):
    get_head: Callable[[], Callable[[Tensor], Tensor]]  # [frames, D] -> logits [frames, vocabulary]
    blank: int

    @torch.inference_mode()
    def decode(self, batch: EncodedBatch, options: DecodingOptions) -> list[NBest]:
        head, results = self.get_head(), []
        slices = [get_best_labels(head(frames)) for frames in batch.pack().split(SLICE_FRAMES)]
        best_labels = torch.cat(slices).cpu().split(batch.lengths)
        for index, labels in enumerate(best_labels):
            tokens = collapse_labels(labels, self.blank)
            if tokens and isinstance(hook := options.score_hook, PhraseBooster):
                frames = batch.frames[index, : len(labels)].split(SLICE_FRAMES)
                tokens = search_ctc(*hook.spot_phrases(map(head, frames), self.blank), self.blank)
            elif tokens and options.score_hook is not None:
                logits = head(batch.frames[index, [token.start for token in tokens]])
                tokens = rescore_tokens(tokens, logits, self.blank, options.score_hook)
            results.append([Hypothesis(tokens)])
        return results


@dataclass(frozen=True)
class PromptedDecoder(SentenceDecoder):
    """SenseVoice's: `ctc` on frames that start with a prompt's, which give the tags."""

    ctc: Decoder
    prompt_frames: int
    greedy = None  # a pass over a whole recording would double the cost

    def decode(self, batch: EncodedBatch, options: DecodingOptions) -> list[NBest]:
        results = self.ctc.decode(batch, options)
        return [[Hypothesis(skip_prompt(best.tokens, self.prompt_frames))] for [best] in results]


def get_best_labels(logits: Tensor) -> Tensor:
    """Logits [..., vocabulary] -> each frame's best label and its probability, [..., 2]."""
    probabilities, labels = logits.softmax(-1, torch.float32).max(-1)
    return torch.stack([labels.float(), probabilities], dim=-1)


def collapse_labels(best_labels: Tensor, blank: int) -> list[Token]:
    """The tokens of one utterance's `best_labels` [frames, 2]."""
    labels, probabilities = best_labels.numpy().T
    require_finite(float(probabilities.sum()), "the CTC head's output")
    return search_ctc(labels.astype(int).tolist(), probabilities.tolist(), blank)
