"""Either toolkit's batched CTC and attention search, run on two faster scorers of ours.

The scorers give the toolkits' scores at a fraction of the work. Each serves one search of one
utterance and holds the tensors of the latest step, so the state of a hypothesis is just its
parent's row in those tensors. In shapes, H counts hypotheses.
"""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from prob_sparse_conformer.attention.heads import split_heads
from prob_sparse_conformer.decoding.options import DecodingOptions, ScoreHook
from prob_sparse_conformer.errors import OptionError

LOG_ZERO = -1e10  # what the toolkits use for the log of 0
MIN_LOG_PROB = -700  # float64 can still hold its exponential

Rows = list[int]


def create_joint_search(
    search_class: Callable[..., Any],
    decoder: Any,
    ctc_scorer: Any,
    vocabulary_size: int,
    sentence_ends: tuple[int, int],
    options: DecodingOptions,
) -> Callable[[Tensor], Any]:
    """Either toolkit's `BeamSearch`, over its decoder and its CTC prefix scorer, if any."""
    ctc_weight = 0 if ctc_scorer is None else options.ctc_weight
    search = search_class(
        scorers={"decoder": decoder, "ctc": ctc_scorer},
        weights={"decoder": 1 - ctc_weight, "ctc": ctc_weight},
        beam_size=min(options.beam_size, vocabulary_size - 1),  # a blank would spoil its scores
        vocab_size=vocabulary_size,
        sos=sentence_ends[0],
        eos=sentence_ends[1],
        pre_beam_score_key="full",
    )
    return partial(run_joint_search, add_score_hook(search, options.score_hook))


def add_score_hook(search: Any, hook: ScoreHook | None) -> Any:
    """A copy of either toolkit's `BeamSearch` that has `hook` as one more scorer."""
    if hook is None:
        return search
    if not hasattr(search, "full_scorers"):
        raise OptionError("hotwords need the default beam search, not time_sync or Hugging Face's")
    search, scorer = copy.copy(search), HookScorer(hook, search.n_vocab)
    for table, value in (("scorers", scorer), ("full_scorers", scorer), ("weights", 1.0)):
        setattr(search, table, getattr(search, table) | {"hotwords": value})
    if "forward" in vars(search):  # it is bound to the original
        search.forward = partial(search.forward.func, search)
    return search


def run_joint_search(search: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """What `search(x)` gives for one utterance [frames, width]. `search` is left as it is."""
    fast_scorers: dict[str, Scorer] = {}
    if DecoderScorer.supports(decoder := search.scorers.get("decoder")):
        fast_scorers["decoder"] = DecoderScorer(decoder)
    # Ours scores every frame, so it cannot stand in for ESPnet's if that is given a window.
    if (ctc := search.scorers.get("ctc")) and not getattr(ctc, "window_margin", 0):
        fast_scorers["ctc"] = CtcPrefixScorer(ctc.ctc, ctc.eos)
    search = copy.copy(search)
    for table in ("scorers", "full_scorers", "part_scorers"):
        scorers = getattr(search, table)
        setattr(search, table, {name: fast_scorers.get(name, scorers[name]) for name in scorers})
    return type(search).forward(search, x, *args, **kwargs)


class Scorer:
    def select_state(self, rows: Rows, row: int, token: int | None = None) -> int:
        return rows[row]

    def final_score(self, row: int) -> float:
        return 0.0


class HookScorer(Scorer):
    """A hypothesis's state is the hook's before its last token, or None at the start."""

    def __init__(self, hook: ScoreHook, vocabulary_size: int) -> None:
        self.hook, self.vocabulary_size = hook, vocabulary_size

    def init_state(self, _: Tensor) -> None:
        return None

    batch_init_state = init_state

    def batch_score(self, labels: Tensor, parents: list[Any], x: Tensor) -> tuple[Tensor, Rows]:
        states = labels.new_zeros(len(labels))
        if parents[0] is not None:
            states = self.hook.advance(labels.new_tensor(parents), labels[:, -1])
        zeros = x.new_zeros(len(labels), 1, self.vocabulary_size)
        return self.hook.rescore(zeros, states)[:, 0], states.tolist()

    def score(self, labels: Tensor, parent: int | None, x: Tensor) -> tuple[Tensor, int]:
        [scores], [state] = self.batch_score(labels[None], [parent], x)
        return scores, state


class CtcPrefixScorer(Scorer):
    """Watanabe et al., "Hybrid CTC/Attention Architecture", 2017, with no loop over frames.

    The recursion is linear, so it is a cumulative sum; and only the hypotheses that survive need
    it. That takes float64, and so runs on the CPU. Frames count from -1, before the first.
    """

    def __init__(self, ctc: Any, eos: int, blank: int = 0) -> None:
        self.ctc, self.eos, self.blank = ctc, eos, blank

    def batch_init_state(self, encoded: Tensor) -> int:
        scores = self.ctc.log_softmax(encoded[None])[0].T.cpu().double()
        self.emitted = scores.clamp(min=MIN_LOG_PROB).contiguous()  # [vocabulary, frames]
        self.silence = F.pad(self.emitted[self.blank].cumsum(0), (1, 0))  # [1 + frames]
        # The log-probability [H, 1 + frames] of each prefix so far: on a blank, and on anything.
        self.on_blank = self.on_any = self.silence[None]
        return 0

    def batch_score_partial(
        self, labels: Tensor, candidates: Tensor | None, parents: Rows, encoded: Tensor
    ) -> tuple[Tensor, Rows]:
        """What each next token adds [H, vocabulary] to `labels` [H, length].

        Besides the end symbol, only `candidates` [H, S] are scored; None means all.
        """
        labels, rows = labels.cpu(), torch.tensor(parents)
        last = labels[:, -1:]
        before: Tensor | float = 0.0
        if labels.size(1) > 1:
            before = self.prefixes[rows].gather(1, last)
            self._extend(rows, last[:, 0], is_repeat=last == labels[:, -2:-1])

        peak = self.on_any[:, :-1].amax(1, keepdim=True)
        ready = (self.on_any[:, :-1] - peak).exp()  # [H, frames]
        if candidates is None:
            prefixes = (ready @ self.emitted.exp().T).log() + peak
        else:
            candidates = candidates.cpu()
            chosen = (self.emitted[candidates].exp() @ ready[..., None])[..., 0].log() + peak
            prefixes = chosen.new_full((len(rows), len(self.emitted)), LOG_ZERO)
            prefixes.scatter_(1, candidates, chosen)
        # The same token again needs a blank in between, which can only lower its score.
        repeated = (self.on_blank[:, :-1] + self.emitted[last[:, 0]]).logsumexp(1, keepdim=True)
        prefixes.scatter_reduce_(1, last, repeated, "amin")
        prefixes[:, self.eos], prefixes[:, self.blank] = self.on_any[:, -1], LOG_ZERO
        self.prefixes: Tensor = prefixes.clamp_(min=LOG_ZERO)
        return (prefixes - before).clamp(max=0).to(encoded), list(range(len(rows)))

    def _extend(self, rows: Tensor, tokens: Tensor, is_repeat: Tensor) -> None:
        ready = torch.where(is_repeat, self.on_blank[rows], self.on_any[rows])
        on_token = _solve_recursion(ready, F.pad(self.emitted[tokens].cumsum(1), (1, 0)))
        self.on_blank = _solve_recursion(on_token, self.silence[None])
        self.on_any = torch.logaddexp(on_token, self.on_blank)


def _solve_recursion(entering: Tensor, totals: Tensor) -> Tensor:
    """Solve y[t] = (y[t - 1] + entering[t - 1]) * p[t] in logs; `totals` sums log p up to t."""
    sums = (entering - totals)[:, :-1].logcumsumexp(1)
    return F.pad(sums + totals[:, 1:], (1, 0), value=LOG_ZERO)


class DecoderScorer(Scorer):
    """Either toolkit's `TransformerDecoder`, projecting each frame and each token only once.

    Hypotheses share most of their tokens, so all attend to one tree of keys, each to its branch.
    """

    def __init__(self, decoder: Any) -> None:
        self.decoder = decoder

    @staticmethod
    def supports(decoder: Any) -> bool:
        return type(decoder).__name__ == "TransformerDecoder" and all(
            layer.normalize_before and not layer.concat_after for layer in decoder.decoders
        )

    def batch_init_state(self, encoded: Tensor) -> int:
        layers = self.decoder.decoders
        self.frames = [_project(layer.src_attn, encoded[None]).contiguous() for layer in layers]
        self.tree = [memory[:, :, :0] for memory in self.frames]  # each [2, heads, nodes, d]
        self.branches = encoded.new_zeros(1, 0, dtype=torch.bool)  # [H, nodes]
        return 0

    def batch_score(self, labels: Tensor, parents: Rows, _: Tensor) -> tuple[Tensor, Rows]:
        """Log-probabilities [H, vocabulary] of the token after `labels` [H, length]."""
        branches = self.branches[parents]
        live = branches.any(0).nonzero()[:, 0]
        tips = torch.eye(len(parents), dtype=torch.bool, device=labels.device)
        self.branches = torch.cat([branches[:, live], tips], dim=1)
        x = self.decoder.embed(labels)[None, :, -1]  # [1, H, D]
        for index, layer in enumerate(self.decoder.decoders):
            normed = layer.norm1(x)
            nodes = [self.tree[index].index_select(2, live), _project(layer.self_attn, normed)]
            self.tree[index] = tree = torch.cat(nodes, dim=2)
            x = x + _attend(layer.self_attn, normed, tree, self.branches)
            x = x + _attend(layer.src_attn, layer.norm2(x), self.frames[index])
            x = x + layer.feed_forward(layer.norm3(x))
        scores = self.decoder.output_layer(self.decoder.after_norm(x[0])).log_softmax(1)
        return scores, list(range(len(parents)))


def _project(attention: Any, x: Tensor) -> Tensor:
    """The keys and values [2, heads, n, d] of `x` [1, n, D]."""
    key = split_heads(attention.linear_k(x), attention.h)
    key = attention.k_norm(key) if hasattr(attention, "k_norm") else key  # ESPnet's qk_norm
    return torch.cat([key, split_heads(attention.linear_v(x), attention.h)])


def _attend(attention: Any, x: Tensor, memory: Tensor, visible: Tensor | None = None) -> Tensor:
    query = split_heads(attention.linear_q(x), attention.h)
    query = attention.q_norm(query) if hasattr(attention, "q_norm") else query
    output = F.scaled_dot_product_attention(query, memory[:1], memory[1:], visible)
    return attention.linear_out(output.transpose(1, 2).flatten(2))
