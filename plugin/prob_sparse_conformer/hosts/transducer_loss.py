"""The transducer loss, which the ESPnet adapter provides where `warprnnt_pytorch` is absent.

ESPnet imports that package to build any transducer, even for decoding, and pip cannot install it.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchaudio.functional import rnnt_loss

REDUCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "mean": torch.mean,
    "sum": torch.sum,
    "none": torch.clone,
}


class RNNTLoss(nn.Module):
    """The negative log-likelihood of the labels, summed over all alignments (Graves, 2012).

    `fastemit_lambda` scales the gradient of each label emission by 1 + lambda (Yu et al., 2021)
    and leaves the value alone.
    """

    def __init__(self, blank: int = 0, reduction: str = "mean", fastemit_lambda: float = 0.0):
        super().__init__()
        if reduction not in REDUCTIONS:
            raise ValueError(f"reduction must be one of {', '.join(REDUCTIONS)}, not {reduction!r}")
        self.blank = blank
        self.reduction = reduction
        self.fastemit_lambda = fastemit_lambda

    def forward(self, acts: Tensor, labels: Tensor, act_lens: Tensor, label_lens: Tensor) -> Tensor:
        """acts [B, T, U + 1, V] are raw logits, labels is [B, U], and both lengths are [B]."""
        act_lens, label_lens = act_lens.to(acts.device), label_lens.to(acts.device)
        # An utterance with no frames has no alignment. It costs nothing, as in ESPnet's CTC.
        has_frames, act_lens = act_lens > 0, act_lens.clamp(min=1)
        # torchaudio takes no padding beyond the longest length.
        frame_count, label_count = int(act_lens.max()), int(label_lens.max())
        transitions = self._gather_log_probs(
            acts[:, :frame_count, : label_count + 1], labels[:, :label_count], label_lens
        )
        costs = has_frames * rnnt_loss(
            transitions,
            torch.ones(len(acts), label_count, dtype=torch.int32, device=acts.device),
            act_lens.int().contiguous(),
            label_lens.int().contiguous(),
            blank=0,
            reduction="none",
            fused_log_softmax=False,
        )
        return REDUCTIONS[self.reduction](costs)

    def _gather_log_probs(self, acts: Tensor, labels: Tensor, label_lens: Tensor) -> Tensor:
        """[B, T, U + 1, 2] in float32: the log-probabilities of the blank and of the next label."""
        next_labels = F.pad(labels.to(acts.device, torch.long), (0, 1))  # [B, U + 1]
        is_padding = torch.arange(next_labels.size(1), device=acts.device) >= label_lens[:, None]
        next_labels = next_labels.masked_fill(is_padding, self.blank)
        pairs = torch.stack([torch.full_like(next_labels, self.blank), next_labels], dim=-1)
        log_probs = acts.log_softmax(-1, dtype=torch.float32)
        transitions = log_probs.gather(-1, pairs[:, None].expand(-1, acts.size(1), -1, -1))
        if self.fastemit_lambda and transitions.requires_grad:
            scale = transitions.new_tensor([1, 1 + self.fastemit_lambda])
            transitions.register_hook(lambda gradient: gradient * scale)
        return transitions
