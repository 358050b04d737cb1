"""Recommend a system, by comparing each with the best dense model on the validation set."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from prob_sparse_conformer.evaluation import scoring
from prob_sparse_conformer.recipes.results import BASELINES, SetScores, format_difference

UNTRAINED_ERROR_PERCENT = 90  # at this error rate, a model has learnt almost nothing


@dataclass(frozen=True)
class Verdict:
    valid: SetScores
    max_loss: float  # in percentage points

    @cached_property
    def dense(self) -> str | None:
        """The baseline is the better of B0 and B1, since more training can help or harm."""
        names = sorted(name for name in BASELINES if name in self.valid.scores)
        return min(names, key=self._get_error_rate, default=None)

    @cached_property
    def losses(self) -> Mapping[str, scoring.Estimate]:
        names = [name for name in self.valid.scores if self.dense not in (None, name)]
        return {name: self.valid.compare(name, self.dense) for name in names}

    def is_clearly_worse(self, name: str) -> bool:
        loss = self.losses.get(name)
        return loss is not None and loss.value > self.max_loss and loss.low > 0

    @property
    def choice(self) -> str:
        """The most accurate sparse system within the limit, or else the dense one."""
        acceptable = [name for name, loss in self.losses.items() if loss.value <= self.max_loss]
        sparse = [name for name in acceptable if name not in BASELINES]
        fallback = self.dense or min(self.valid.scores, key=self._get_error_rate)
        return min(sparse, key=self._get_error_rate, default=fallback)

    def describe_system(self, name: str) -> str:
        """Return a sentence that compares system `name` with the `dense` one."""
        loss, dense = self.losses[name], self.dense
        if loss.high <= self.max_loss:
            phrase = f"loses at most {self.max_loss:g} points to {dense}"
        elif loss.low <= self.max_loss and not self.is_clearly_worse(name):
            advice = scoring.describe_speech_needed(loss, self.max_loss)
            return f"{name} against {dense} is inconclusive: {format_difference(loss)}; {advice}."
        elif not self.valid.is_transcribed:
            phrase = f"differs from {dense} by more than {self.max_loss:g} points"
        else:
            phrase = f"is clearly worse than {dense}"
        return f"{name} {phrase}: {format_difference(loss)}."

    def format_text(self) -> str:
        count = len(self.valid.scores[self.choice].lengths)
        lines = [self.describe_system(name) for name in self.losses]
        if self.losses and count < scoring.MIN_UTTERANCES:
            lines.append(f"A validation set of {count} utterances is too small to trust.")
        if not self.dense:
            lines.append("No dense model was trained, so none was compared; add --experiment B0.")
        if not self.valid.is_transcribed and self.losses:
            lines.append(
                "With no transcripts, any difference counts as a loss, even where both are wrong. "
                "The true loss can be far smaller; a dev directory with a text would measure it."
            )
        if self.valid.sparse_counts.get(self.choice) == 0:
            lines.append(
                f"No utterance was long enough for the sparse attention of {self.choice} to run; "
                "to judge it for longer audio, add --set dense_below=0."
            )
        if self._get_error_rate(self.choice) >= UNTRAINED_ERROR_PERCENT:
            lines.append("Use none of these: they have not learnt to recognise this speech.")
        else:
            lines.append(f"Use {self.choice}.")
        return "\n".join(lines)

    def _get_error_rate(self, name: str) -> float:
        return self.valid.scores[name].percent
