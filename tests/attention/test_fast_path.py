"""The batched backends and the CPU backend against the reference."""

import pytest
import torch
from hypothesis import example, given, note, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from attention_cases import Case, cases, compute_reference_output
from prob_sparse_conformer.attention.backends import cpu, sdpa
from prob_sparse_conformer.attention.backends.choice import create_batched_backend
from prob_sparse_conformer.attention.backends.gathered import GatheredBackend
from prob_sparse_conformer.attention.backends.sdpa import SdpaBackend
from prob_sparse_conformer.attention.options import PRESETS, SparseOptions
from prob_sparse_conformer.engine import cpu_runner


@settings(max_examples=80)
@given(cases(), st.sampled_from([1, 2**29]))
@example(Case("legacy", SparseOptions(dense_below=256), [403, 70], 1, 4), 2**29)
@example(Case("latest", SparseOptions(dense_below=256), [781, 70], 1, 2), 2**21)
def test_padded_batch_matches_the_reference_with_its_gradients(case, bias_bytes):
    module, x = case.build()
    inputs = [x.requires_grad_(), *module.parameters()]
    expected = torch.cat(
        [
            compute_reference_output(module, x[row, :length], case)
            for row, length in enumerate(case.lengths)
        ]
    )
    direction = torch.randn_like(expected)
    expected_gradients = torch.autograd.grad(expected, inputs, direction, materialize_grads=True)

    for create_backend in SdpaBackend, GatheredBackend:
        note(create_backend.__name__)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(sdpa, "MAX_BIAS_BYTES", bias_bytes)
            output = module(x, create_backend(case.create_metadata(x.size(1))))
        actual = torch.cat([output[row, :length] for row, length in enumerate(case.lengths)])
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
        assert output.isfinite().all()
        gradients = torch.autograd.grad(actual, inputs, direction, materialize_grads=True)
        torch.testing.assert_close(gradients, expected_gradients, atol=1e-4, rtol=1e-4)


@settings(max_examples=250)
@given(cases(), st.sampled_from([7, 1024]), st.sampled_from([3, 1024]))
@example(Case("latest", SparseOptions(), [531], 1, 8), 300, 128)
@example(Case("legacy", SparseOptions(), [531], 1, 8), 1024, 1024)
@example(
    Case("latest", SparseOptions(0.05, pool_frames=80, near_frames=0), [395], 1, 64), 1024, 1024
)
@example(Case("legacy", PRESETS["paper"], [301], 2, 4, legacy_origin=200), 1024, 128)
def test_utterance_alone_matches_the_reference(case, tile_frames, task_frames):
    module, x = case.build()
    x = x[:1, : case.lengths[0]]
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_runner, "ATTENTION_FRAMES", tile_frames)
        patch.setattr(cpu, "TASK_FRAMES", task_frames)
        context = cpu_runner.TiledContext(cpu.CpuBackend(case.create_metadata(x.size(1), 1)))
        actual = context.apply_attention(module, context.clone_if_inplace(x), inplace=True)
        expected = compute_reference_output(module, x[0], case)
    torch.testing.assert_close(actual[0], expected, atol=1e-4, rtol=1e-4)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_mkldnn:
            element_count = result.untyped_storage().nbytes() // result.element_size()
            self.elements = max(self.elements, element_count)
        return result


@pytest.mark.parametrize("create_backend", [create_batched_backend, cpu.CpuBackend])
@pytest.mark.parametrize("kind", ["latest", "legacy", "absolute"])
@pytest.mark.parametrize(
    ("options", "scores_per_frame"),
    [
        (SparseOptions(), 300),  # a full row within the context has 640 keys
        (SparseOptions(sparse_rate=0.05, max_context=None, pool_frames=32), 500),
    ],
)
def test_no_lazy_query_gets_a_full_row(options, scores_per_frame, kind, create_backend):
    case = Case(kind, options, [4000], heads=1, head_width=4)
    module, x = case.build()
    backend = create_backend(case.create_metadata(4000))
    with torch.no_grad(), LargestTensor() as largest:
        module(x, backend)
    assert largest.elements < 4000 * scores_per_frame
