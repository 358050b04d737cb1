"""Faster steps for the searches of one `Speech2Text`. They give ESPnet's hypotheses and scores."""

import copy
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from espnet2.asr.transducer.beam_search_transducer import Hypothesis
from torch import Tensor, nn

from prob_sparse_conformer.decoding.attention import add_score_hook, run_joint_search
from prob_sparse_conformer.decoding.base import Decoder, EncodedBatch
from prob_sparse_conformer.decoding.ctc import CtcDecoder
from prob_sparse_conformer.decoding.options import DecodingOptions, ScoreHook
from prob_sparse_conformer.decoding.transducer import RecurrentTransducer, TransducerDecoder
from prob_sparse_conformer.decoding.transducer_beam import TransducerBeamSearch
from prob_sparse_conformer.engine.heads import Head, accelerate_linear
from prob_sparse_conformer.errors import OptionError
from prob_sparse_conformer.standalone.greedy import Token

DEFAULT_WINDOW_MARGIN = 100  # ESPnet's `ctc_window_margin`, an approximation that saves time


def install_searches(speech2text: Any) -> None:
    """Set `greedy_decoder`, which finds pauses, and on a CPU replace the searches' steps."""
    model, joint_search = speech2text.asr_model, speech2text.beam_search
    transducer, speech2text.greedy_decoder = _create_transducer_head(model), None
    speech2text.transducer_head = transducer
    if transducer is not None:
        speech2text.greedy_decoder = TransducerDecoder(
            transducer.get_inference_module, model.decoder.blank_id
        )
    elif model.ctc is not None:
        get_head = partial(getattr, model.ctc, "ctc_lo")
        speech2text.greedy_decoder = CtcDecoder(get_head, model.blank_id)
    if torch.device(speech2text.device).type != "cpu":
        return

    if model.ctc is not None:
        accelerate_linear(model.ctc.ctc_lo, model.encoder)
    if type(joint_search).__name__ == "BatchBeamSearch":
        joint_search.forward = partial(_search_jointly, joint_search)
        # Our scorer is exact and still faster. Any other margin keeps ESPnet's scorer.
        if getattr(joint_search.scorers.get("ctc"), "window_margin", 0) == DEFAULT_WINDOW_MARGIN:
            joint_search.scorers["ctc"].window_margin = 0
    if transducer is None or (search := speech2text.beam_search_transducer) is None:
        return
    if search.search_algorithm == search.greedy_search:
        search.search_algorithm = partial(_search_greedily, search, speech2text.greedy_decoder)
        search.takes_any_length = True
    elif search.search_algorithm == search.default_beam_search:
        search.search_algorithm = partial(search_with_beam, search, transducer)


def copy_with_hook(speech2text: Any, transducer: Head | None, hook: ScoreHook) -> Any:
    """A copy whose search applies `hook`, so that other calls are unaffected."""
    speech2text = copy.copy(speech2text)
    if (search := speech2text.beam_search_transducer) is None:
        speech2text.beam_search = add_score_hook(speech2text.beam_search, hook)
        return speech2text
    algorithm = getattr(search.search_algorithm, "func", search.search_algorithm)
    is_greedy = algorithm in (search.greedy_search, _search_greedily)
    is_default = algorithm in (search.default_beam_search, search_with_beam)
    if transducer is None or not (is_greedy or (is_default and _is_beam_supported(search))):
        raise OptionError("hotwords need an LSTM or GRU transducer's greedy or default search")
    speech2text.beam_search_transducer = search = copy.copy(search)
    if is_greedy:
        decoder = TransducerDecoder(transducer.get_inference_module, search.blank_id)
        search.search_algorithm = partial(_search_greedily, search, decoder, hook=hook)
    else:
        search.search_algorithm = partial(search_with_beam, search, transducer, hook=hook)
    return speech2text


def _create_transducer_head(model: Any) -> Head | None:
    """None if `model` has no transducer, or its predictor's layers are quantised or replaced."""
    if not model.use_transducer_decoder:
        return None
    embed, layers = model.decoder.embed, model.decoder.decoder
    if not all(type(layer) in (nn.LSTM, nn.GRU) for layer in layers):
        return None
    return Head(RecurrentTransducer(embed, layers, model.joint_network), model.encoder)


def decode_greedily(
    decoder: Decoder, encoded: Tensor, hook: ScoreHook | None = None
) -> list[Token]:
    """The tokens of one utterance [frames, width]."""
    [[best]] = decoder.decode(EncodedBatch(encoded[None], [len(encoded)]), DecodingOptions(hook))
    return best.tokens


def _search_jointly(search: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    is_supported = x.dim() == 2 and search.hyp_primer is None and not search.return_hs
    forward: Callable[..., Any] = run_joint_search if is_supported else type(search).forward
    return forward(search, x, *args, **kwargs)


def _search_greedily(
    search: Any, decoder: Decoder, encoded: Tensor, hook: ScoreHook | None = None
) -> list[Any]:
    """ESPnet's one hypothesis for [frames, width]. Its score sums its tokens' log-probabilities."""
    tokens = decode_greedily(decoder, encoded, hook)
    score = math.fsum(math.log(token.confidence) for token in tokens)
    return [Hypothesis(score, [search.blank_id, *(token.id for token in tokens)], None)]


def _is_beam_supported(search: Any) -> bool:
    can_scores_rise = search.score_norm_during or (search.use_lm and search.lm_weight < 0)
    return search.blank_id == 0 and not can_scores_rise


def search_with_beam(
    search: Any, transducer: Head, encoded: Tensor, hook: ScoreHook | None = None
) -> list[Any]:
    """ESPnet's n-best list for [frames, width]."""
    if not _is_beam_supported(search):
        return search.default_beam_search(encoded)
    hypotheses = transducer.create_search(
        TransducerBeamSearch,
        blank=0,
        beam_size=min(search.beam_size, search.vocab_size),
        score_norm=search.score_norm,
        language_model=partial(_score_with_lm, search) if search.use_lm else None,
        score_hook=hook,
    )(encoded)
    return [Hypothesis(*hypothesis, dec_state=None) for hypothesis in hypotheses[: search.nbest]]


def _score_with_lm(search: Any, tokens: tuple[int, ...], state: Any) -> tuple[Tensor, Any]:
    scores, state = search.lm.score(torch.tensor([search.sos, *tokens]), state, None)
    return search.lm_weight * scores, state
