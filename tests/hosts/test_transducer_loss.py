from itertools import combinations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from prob_sparse_conformer.hosts.transducer_loss import RNNTLoss

VOCABULARY = 5


def compute_reference_loss(logits, labels, blank, fastemit_lambda):
    """The loss of one unpadded utterance, from each of its paths in turn."""
    log_probs = logits.double().log_softmax(-1)
    steps = len(logits) + len(labels)
    paths = []
    for emissions in combinations(range(steps - 1), len(labels)):  # a path ends on a blank
        frame = token = score = 0
        for step in range(steps):
            if step in emissions:
                emission = log_probs[frame, token, labels[token]]
                score = score + emission + fastemit_lambda * (emission - emission.detach())
                token += 1
            else:
                score = score + log_probs[frame, token, blank]
                frame += 1
        paths.append(score)
    return -torch.stack(paths).logsumexp(0)


def make_batch(sizes, blank=0, extra_padding=0):
    generator = torch.Generator().manual_seed(0)
    frames, tokens = torch.tensor(sizes, dtype=torch.int32).T
    shape = (len(sizes), frames.max() + extra_padding, tokens.max() + extra_padding + 1, VOCABULARY)
    logits = (3 * torch.randn(shape, generator=generator)).requires_grad_()
    labels = torch.randint(1, VOCABULARY, (shape[0], shape[2] - 1), generator=generator)
    labels = (labels + blank) % VOCABULARY
    labels[torch.arange(labels.size(1)) >= tokens[:, None]] = -1
    return logits, labels.int(), frames, tokens


@settings(max_examples=60)
@given(
    sizes=st.lists(st.tuples(st.integers(1, 4), st.integers(0, 3)), min_size=1, max_size=3),
    blank=st.integers(0, VOCABULARY - 1),
    extra_padding=st.integers(0, 2),
    fastemit_lambda=st.sampled_from([0.0, 0.25]),
)
def test_loss_and_gradient_match_the_sum_over_alignments(
    sizes, blank, extra_padding, fastemit_lambda
):
    logits, labels, frames, tokens = make_batch(sizes, blank, extra_padding)
    loss = RNNTLoss(blank=blank, reduction="none", fastemit_lambda=fastemit_lambda)
    costs = loss(logits, labels, frames, tokens)
    expected = torch.stack(
        [
            compute_reference_loss(
                logits[row, :t, : u + 1], labels[row, :u], blank, fastemit_lambda
            )
            for row, (t, u) in enumerate(sizes)
        ]
    )
    torch.testing.assert_close(costs, expected.float(), atol=1e-4, rtol=1e-5)
    gradients = [torch.autograd.grad(cost.sum(), logits) for cost in (costs, expected)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_loss_reduces_over_the_batch():
    batch = make_batch([(4, 2), (3, 3)])
    costs = RNNTLoss(reduction="none")(*batch)
    assert RNNTLoss()(*batch) == costs.mean()
    assert RNNTLoss(reduction="sum")(*batch) == costs.sum()
    with pytest.raises(ValueError, match="reduction must be one of mean, sum, none"):
        RNNTLoss(reduction="average")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_precision_sums_in_float32(dtype):
    logits, *rest = make_batch([(40, 12), (30, 9)])
    rounded = logits.detach().to(dtype).requires_grad_()
    with torch.autocast("cpu", dtype=dtype):
        loss = RNNTLoss()(rounded, *rest)
    torch.testing.assert_close(loss, RNNTLoss()(rounded.float(), *rest))
    loss.backward()
    assert rounded.grad.isfinite().all() and rounded.grad.any()


def test_empty_utterance_has_zero_loss():
    logits, *rest = make_batch([(4, 2), (0, 2)])
    costs = RNNTLoss(reduction="none")(logits, *rest)
    costs.sum().backward()
    assert costs[0] > 0 and costs[1] == 0
    assert not logits.grad[1].any()
