"""A score hook for the tests of any decoder."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ForceToken:
    """Replaces every token that the model emits with `label`."""

    label: int

    def rescore(self, log_probs, states):
        log_probs[..., self.label] = 1
        return log_probs

    def advance(self, states, labels):
        return states
