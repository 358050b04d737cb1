"""The graphs' attention and input layer, run in PyTorch, which allows many more cases."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attention_cases import cases, compute_reference_output
from encoder_cases import FEATURES, build_small_encoder
from prob_sparse_conformer.attention.backends.npu import NpuBackend
from prob_sparse_conformer.attention.backends.onnx import OnnxBackend
from prob_sparse_conformer.export.graphs import embed_in_slices
from prob_sparse_conformer.modeling.config import CHOICES


def choose(condition, if_true, if_false, operands, shape):
    output = (if_true if condition else if_false)(*operands)
    assert output.shape == shape
    return output


def scan(step, inputs, results, weights):
    output = torch.stack([step(*row) for row in zip(*inputs, strict=True)])
    assert list(output.shape[1:]) == results[0].shape
    return [output]


@settings(max_examples=200)
@given(cases(), st.sampled_from([0, 20, 50]))
@torch.no_grad()
def test_attention_on_one_utterance_matches_the_reference(case, dense_below):
    case = replace(case, options=replace(case.options, dense_below=dense_below))
    module, x = case.build()
    length = case.lengths[0]
    backend = OnnxBackend(case.create_metadata(length, 1), choose)
    expected = compute_reference_output(module, x[0, :length], case)
    torch.testing.assert_close(module(x[:1, :length], backend)[0], expected, atol=1e-4, rtol=1e-4)


@settings(max_examples=100)
@given(cases())
@torch.no_grad()
def test_masked_attention_matches_the_reference(case):
    module, x = case.build()
    output = module(x, NpuBackend(case.create_metadata(x.size(1))))
    for row, length in enumerate(case.lengths):
        expected = compute_reference_output(module, x[row, :length], case)
        torch.testing.assert_close(output[row, :length], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layer", [name for name in CHOICES["input_layer"] if name])
@pytest.mark.parametrize("frames", [15, 128, 131, 256, 257, 263, 264, 265, 700])
@torch.no_grad()
def test_slices_give_the_whole_input_layer_s_output_and_read_no_padding(layer, frames):
    embed = build_small_encoder(input_layer=layer, subsampling_channels=4, num_blocks=1).embed
    features, lengths = torch.randn(1, frames + 9, FEATURES), torch.tensor([frames])
    features[:, frames:] = torch.nan
    actual = embed_in_slices(SimpleNamespace(scan=scan), embed, features, lengths)
    torch.testing.assert_close(actual, embed(features[:, :frames], lengths))
