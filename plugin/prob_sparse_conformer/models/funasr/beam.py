"""FunASR's joint CTC and attention search, with each step's hypotheses scored together."""

import math

import torch
from funasr.models.transformer.search import BeamSearch, Hypothesis
from torch import Tensor


class BatchedBeamSearch(BeamSearch):
    """It uses the batch methods that FunASR's scorers have, and that its own search never calls."""

    # As in ESPnet, a hypothesis may end even where the decoder alone would not have ended it.
    ends_anywhere = True

    def init_hyp(self, x: Tensor) -> list[Hypothesis]:
        states = {name: scorer.batch_init_state(x) for name, scorer in self.scorers.items()}
        start = torch.tensor([self.sos], device=x.device)
        return [Hypothesis(start, 0.0, dict.fromkeys(states, 0.0), states)]

    def search(self, running_hyps: list[Hypothesis], x: Tensor) -> list[Hypothesis]:
        """Extend each hypothesis by every token, and keep the best. `x` is [frames, width]."""
        labels = torch.stack(
            [hypothesis.yseq for hypothesis in running_hyps]
        )  # [hypotheses, length]
        before = {
            name: [hypothesis.states[name] for hypothesis in running_hyps] for name in self.scorers
        }
        scores, scorer_scores, after = x.new_zeros(len(labels), self.n_vocab), {}, {}
        copies = x.expand(len(labels), -1, -1)
        for name, scorer in self.full_scorers.items():
            scorer_scores[name], after[name] = scorer.batch_score(labels, before[name], copies)
            scores += self.weights[name] * scorer_scores[name]
        candidates = scores.topk(self.pre_beam_size).indices if self.do_pre_beam else None
        for name, scorer in self.part_scorers.items():
            scorer_scores[name], after[name] = scorer.batch_score_partial(
                labels, candidates, before[name], x
            )
            scores += self.weights[name] * scorer_scores[name]
        if candidates is not None and not self.ends_anywhere:
            scores[:, self.eos].masked_fill_((candidates != self.eos).all(1), -math.inf)
        scores += scores.new_tensor([hypothesis.score for hypothesis in running_hyps])[:, None]

        best = scores.flatten().topk(self.beam_size)
        rows, tokens = best.indices // self.n_vocab, best.indices % self.n_vocab
        extended, hypotheses = torch.cat([labels[rows], tokens[:, None]], dim=1), []
        totals = best.values.tolist()
        added = {n: scorer_scores[n][rows, tokens].tolist() for n in scorer_scores}
        for index, (row, token) in enumerate(zip(rows.tolist(), tokens.tolist(), strict=True)):
            states = {
                name: scorer.select_state(after[name], row, token)
                for name, scorer in self.scorers.items()
            }
            parts = {
                name: running_hyps[row].scores[name] + added[name][index] for name in scorer_scores
            }
            hypotheses.append(Hypothesis(extended[index], totals[index], parts, states))
        return hypotheses


class StockBeamSearch(BatchedBeamSearch):
    """With the results of FunASR's own."""

    ends_anywhere = False
