"""Attention with a global prompt, against the reference."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attention_cases import cases, compute_reference_output
from prob_sparse_conformer.attention.backends import sdpa
from prob_sparse_conformer.attention.backends.choice import create_batched_backend


@settings(max_examples=60)
@given(cases(), st.sampled_from([1, 2**29]))
def test_global_prompt_matches_the_reference(case, bias_bytes):
    lengths = [length + 3 for length in case.lengths]
    case = replace(case, kind="absolute", lengths=lengths, prompt_frames=4)
    module, x = case.build()
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(sdpa, "MAX_BIAS_BYTES", bias_bytes)
        output = module(x, create_batched_backend(case.create_metadata(x.size(1))))
        for row, length in enumerate(lengths):
            expected = compute_reference_output(module, x[row, :length], case)
            torch.testing.assert_close(output[row, :length], expected, atol=1e-4, rtol=1e-4)
