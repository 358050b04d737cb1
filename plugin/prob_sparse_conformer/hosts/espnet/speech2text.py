"""Run a `Speech2Text` that has our encoder through the pipeline, with ESPnet's call as the decoder.

It uses nothing that ESPnet 202412 lacks, except in `decode_batch`.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from espnet2.bin import asr_inference
from humanfriendly import parse_size
from torch import Tensor
from torch.utils._pytree import tree_map_only

from prob_sparse_conformer.audio import read_sound
from prob_sparse_conformer.decoding.base import require_finite
from prob_sparse_conformer.decoding.boosting import create_booster
from prob_sparse_conformer.models.espnet_searches import (
    copy_with_hook,
    decode_greedily,
    install_searches,
)
from prob_sparse_conformer.models.registry import has_bounded_context
from prob_sparse_conformer.standalone.greedy import Hypothesis, NBest
from prob_sparse_conformer.standalone.pipeline import UNFINISHED, Pipeline
from prob_sparse_conformer.standalone.segmentation import GreedyPass, segment_by_tokens
from prob_sparse_conformer.standalone.vocabulary import Vocabulary

Result = tuple[Any, ...]  # ESPnet's text, tokens, token ids and hypothesis
# What ESPnet returns for one utterance: its n-best results, and with intermediate CTC, a pair of
# those and each such layer's tokens.
Output = list[Result] | tuple[list[Result], dict[int, list[str]]]


def prepare_instance(speech2text: Any) -> None:
    """Only this instance changes."""
    speech2text._decode_single_sample = partial(_search_and_check, speech2text)
    if speech2text.dtype in ("float16", "bfloat16"):
        _restrict_half_precision_to_encoder(speech2text)
    install_searches(speech2text)


def accept_hotwords(decode: Callable[..., Any]) -> Callable[..., Any]:
    """Add the keywords `hotwords` and `hotword_weight`, which apply to a copy of the instance."""

    def boost_and_decode(stock: Any, speech2text: Any, *args: Any, **kwargs: Any) -> Any:
        model = speech2text.asr_model
        vocabulary = Vocabulary(model.token_list, "".join, model.blank_id, {model.sos, model.eos})
        phrases, weight = kwargs.pop("hotwords", None), kwargs.pop("hotword_weight", None)
        if booster := create_booster(vocabulary, phrases, weight):
            speech2text = copy_with_hook(speech2text, speech2text.transducer_head, booster)
            speech2text._decode_single_sample = partial(_search_and_check, speech2text)
            if (tokenizer := speech2text.tokenizer) is not None:
                respell = booster.hotwords.respell_text
                speech2text.tokenizer = SimpleNamespace(
                    tokens2text=lambda tokens: respell(tokenizer.tokens2text(tokens))[0]
                )
        return decode(stock, speech2text, *args, **kwargs)

    return boost_and_decode


@accept_hotwords
def decode_recording(stock: Callable[..., Any], speech2text: Any, speech: Any) -> Any:
    """`Speech2Text.__call__`, which passes a list on to `batch_decode`."""
    if isinstance(speech, list | tuple) or not _is_plain_audio(speech2text, speech):
        return stock(speech2text, speech)
    return _run_pipeline(speech2text, [speech], lambda batch: [stock(speech2text, batch[0])])[0]


@accept_hotwords
def decode_batch(
    stock: Callable[..., Any], speech2text: Any, speech: Any, speech_lengths: Any = None
) -> list[Output]:
    """`Speech2Text.batch_decode`."""
    rows = speech
    if not isinstance(speech, list | tuple):
        if speech_lengths is None:
            return stock(speech2text, speech)  # ESPnet raises the error
        rows = [row[:length] for row, length in zip(speech, speech_lengths, strict=True)]
    if not all(_is_plain_audio(speech2text, row) for row in rows):
        return stock(speech2text, speech, speech_lengths)
    stock_call = asr_inference.Speech2Text.__call__.__wrapped__
    can_batch = speech2text._can_batch_decode()

    def decode(batch: list[np.ndarray]) -> list[Output]:
        # On a CPU, our scorers on one utterance at a time are faster than ESPnet's on a batch.
        if can_batch and "forward" not in vars(speech2text.beam_search):
            return list(map(_check_results, stock(speech2text, batch)))
        return [stock_call(speech2text, waveform) for waveform in batch]

    outputs = _run_pipeline(speech2text, rows, decode)
    # ESPnet's batched search omits the tokens of intermediate CTC.
    return [_split_output(output)[0] for output in outputs] if can_batch else outputs


def _run_pipeline(
    speech2text: Any, sources: Sequence[Any], decode: Callable[[list[np.ndarray]], list[Output]]
) -> list[Output]:
    """`decode` is given at most as many segments at a time as there are `sources`."""

    def decode_segments(waveforms: list[np.ndarray]) -> list[NBest]:
        size = max(1, len(sources))
        batches = (waveforms[start : start + size] for start in range(0, len(waveforms), size))
        return [_to_hypotheses(output) for batch in batches for output in decode(batch)]

    conf = speech2text.asr_train_args.frontend_conf or {}
    rate = parse_size(str(conf.get("fs", 16000)))  # it may be "16k"
    segment = partial(segment_by_tokens, partial(_run_greedy_pass, speech2text), rate)
    pipeline = Pipeline(
        decode_segments,
        speech2text.asr_model.token_list,
        rate,
        segment=segment if _needs_segments(speech2text) else None,
    )
    outputs = []
    for recognition in pipeline.run([read_sound(source, rate) for source in sources]):
        for warning in recognition.warnings:  # ESPnet's results have no field for them
            warnings.warn(warning, stacklevel=5)
        outputs.append(_to_output(speech2text, recognition.hypotheses))
    return outputs


def _split_output(output: Output) -> tuple[list[Result], dict[int, list[str]]]:
    return output if isinstance(output, tuple) else (output, {})


def _to_hypotheses(output: Output) -> NBest:
    results, layer_tokens = _split_output(output)
    return [Hypothesis.from_ids(x[2], x[3].score, ((x, layer_tokens),)) for x in results]


def _to_output(speech2text: Any, hypotheses: NBest) -> Output:
    """What ESPnet would return if a recording's segments were one utterance."""
    results = [_to_result(speech2text, hypothesis) for hypothesis in hypotheses]
    if not (layers := getattr(speech2text.asr_model.encoder, "interctc_layer_idx", None)):
        return results
    segments = [layer_tokens for _, layer_tokens in hypotheses[0].sources]
    return results, {n: [token for x in segments for token in x.get(n, ())] for n in layers}


def _to_result(speech2text: Any, joined: Hypothesis) -> Result:
    if len(joined.sources) == 1:
        return joined.sources[0][0]
    model, ids = speech2text.asr_model, [token.id for token in joined.tokens]
    if model.use_transducer_decoder:
        hypothesis = asr_inference.TransHypothesis(joined.score, [model.blank_id, *ids], None)
    else:
        parts = [result[3].scores for result, _ in joined.sources]
        scores = {name: sum(part[name] for part in parts) for name in next(iter(parts), ())}
        labels = torch.tensor([model.sos, *ids, model.eos])
        hypothesis = asr_inference.Hypothesis(labels, joined.score, scores)
    tokens, tokenizer = speech2text.converter.ids2tokens(ids), speech2text.tokenizer
    return None if tokenizer is None else tokenizer.tokens2text(tokens), tokens, ids, hypothesis


def _search_and_check(speech2text: Any, enc: Tensor) -> list[Result]:
    require_finite(enc, "the encoder's output")
    return _check_results(type(speech2text)._decode_single_sample(speech2text, enc), len(enc))


def _check_results(results: list[Result], frame_count: float = math.inf) -> list[Result]:
    for _, _, token_ids, hypothesis in results[:1]:
        require_finite(float(hypothesis.score), "the decoder's output")
        if len(token_ids) >= frame_count:  # ESPnet truncates a hypothesis at that length
            warnings.warn(UNFINISHED, stacklevel=2)
    return results


def _is_plain_audio(speech2text: Any, speech: Any) -> bool:
    """Features, and the [samples, channels] that ESPnet can enhance, bypass the pipeline."""
    frontend, shape = speech2text.asr_model.frontend, tuple(getattr(speech, "shape", ()))
    if frontend is None or speech2text.enh_s2t_task or speech2text.multi_asr:
        return False
    enhancer = getattr(frontend, "frontend", None)
    enhances = any(getattr(enhancer, name, False) for name in ("use_wpe", "use_beamformer"))
    return not (enhances and len(shape) == 2 and shape[0] > shape[1] > 1)


def _needs_segments(speech2text: Any) -> bool:
    """Whether the search needs a long recording segmented, and the model can find its pauses."""
    model = speech2text.asr_model
    return (
        has_bounded_context(model)
        and hasattr(model.frontend, "logmel")
        and not hasattr(speech2text.beam_search_transducer, "takes_any_length")
        and not speech2text.hugging_face_model
        and speech2text.maxlenratio >= 0  # a negative one counts the whole recording's tokens
        and getattr(speech2text.beam_search, "hyp_primer", None) is None
        and speech2text.greedy_decoder is not None
    )


@torch.no_grad()
def _run_greedy_pass(speech2text: Any, samples: np.ndarray) -> GreedyPass:
    model, device = speech2text.asr_model, speech2text.device
    speech = torch.from_numpy(samples).to(device, getattr(torch, speech2text.dtype))
    encoded, _ = model.encode(speech[None], torch.tensor([len(speech)], device=device))
    encoded = (encoded[0] if isinstance(encoded, tuple) else encoded)[0]  # [frames, width]
    hop = model.frontend.hop_length * model.encoder.subsampling
    hop *= round(len(samples) / (hop * len(encoded)))  # a post-encoder may subsample further
    space = model.token_list.index("<space>") if "<space>" in model.token_list else None
    return GreedyPass(
        decode_greedily(speech2text.greedy_decoder, encoded), space, len(encoded), hop
    )


def _restrict_half_precision_to_encoder(speech2text: Any) -> None:
    """Half precision holds neither a quiet frame's power nor the searches' log of zero, -1e10."""
    dtype, encoder = getattr(torch, speech2text.dtype), speech2text.asr_model.encoder
    for module in filter(None, (speech2text.asr_model, speech2text.beam_search)):
        module.float()
    speech2text.dtype = "float32"
    encoder.forward = partial(_encode_in_half, encoder, dtype)


def _encode_in_half(encoder: Any, dtype: torch.dtype, xs_pad: Tensor, *args: Any, **kw: Any) -> Any:
    with torch.autocast(xs_pad.device.type, dtype):
        outputs = type(encoder).forward(encoder, xs_pad, *args, **kw)
    return tree_map_only(Tensor, lambda x: x.float() if x.dtype == dtype else x, outputs)
