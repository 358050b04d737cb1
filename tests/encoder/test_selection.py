"""Which queries are active. Under the paper's rule, a lazy one shows by giving its own value."""

import pytest
import torch

from attention_cases import Case, compute_reference_output, compute_reference_selection
from encoder_cases import FEATURES, build_small_encoder
from prob_sparse_conformer.attention.backends.sdpa import SdpaBackend
from prob_sparse_conformer.attention.options import SparseOptions


def find_active_frames(x, **options):
    options = SparseOptions(**{"lazy": "value", "max_context": None, "dense_below": 0} | options)
    case = Case("latest", options, [len(x)], heads=1, head_width=x.size(1))
    module, _ = case.build()
    backend = SdpaBackend(case.create_metadata(len(x)))
    lazy = module.linear_out(module.linear_v(x))
    return (module(x[None], backend)[0] - lazy).abs().amax(1).gt(1e-5).nonzero()[:, 0].tolist()


@pytest.mark.parametrize("selection", ["kl", "random"])
@pytest.mark.parametrize(
    ("rate", "frames", "count"), [(0.55, 100, 55), (0.5, 301, 151), (0.01, 9, 1)]
)
def test_quota_is_the_rate_rounded_up(selection, rate, frames, count):
    torch.manual_seed(0)
    assert (
        len(find_active_frames(torch.randn(frames, 8), sparse_rate=rate, selection=selection))
        == count
    )


def test_tie_goes_to_the_earlier_query():
    torch.manual_seed(0)
    # With one sampled key, max minus mean is zero for every query.
    assert find_active_frames(torch.randn(40, 8), sparse_rate=0.1, sample_factor=0.01) == [
        0,
        1,
        2,
        3,
    ]


@pytest.mark.parametrize("share_layers", [1, 2, 4])
def test_layers_share_the_choice_of_the_first_in_their_group(share_layers):
    encoder = build_small_encoder(
        num_blocks=5, share_layers=share_layers, max_context=16, dense_below=0
    )
    calls = []
    for block in encoder.encoders:
        block.self_attn.register_forward_hook(lambda *call: calls.append(call))
    with torch.no_grad():
        encoder(torch.randn(1, 170, FEATURES), torch.tensor([170]))

    case = Case("legacy", encoder.options, [41], heads=2, head_width=12)
    assert len(calls) == 5
    for layer, (module, (x, _), output) in enumerate(calls):
        if layer % share_layers == 0:
            active = compute_reference_selection(module, x[0], case)
        expected = compute_reference_output(module, x[0], case, active)
        torch.testing.assert_close(output[0], expected, atol=1e-4, rtol=0)
