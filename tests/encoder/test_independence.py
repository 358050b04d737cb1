"""In eval, an utterance's output depends on that utterance and on nothing else."""

import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from attention_cases import sparse_options
from encoder_cases import FEATURES, POSITIONS, build_small_encoder
from prob_sparse_conformer.engine import cpu_runner
from prob_sparse_conformer.engine.cpu.int8 import Int8Linear


def encode_alone(encoder, features):
    return encoder(features[None], torch.tensor([len(features)]))[0][0]


@settings(max_examples=60)
@given(
    options=sparse_options,
    positions=st.sampled_from(list(POSITIONS.values())),
    input_layer=st.sampled_from(["conv2d", "linear", "conv2dpad", "conv2d6", "depthwise8"]),
    frames=st.lists(st.sampled_from([150, 0, 1, 6, 7, 12, 83, 301]), min_size=2, max_size=4),
    padding=st.sampled_from([0, 37]),
    padding_value=st.sampled_from([float("nan"), float("inf"), 1e6]),
)
def test_batch_and_padding_change_nothing(
    options, positions, input_layer, frames, padding, padding_value
):
    encoder = build_small_encoder(input_layer=input_layer, **positions, **asdict(options))
    utterances = [torch.randn(count, FEATURES) for count in frames]
    batch = torch.full((len(frames), max(frames) + padding, FEATURES), padding_value)
    for row, utterance in zip(batch, utterances, strict=True):
        row[: len(utterance)] = utterance

    batched, batched_lengths, _ = encoder(batch, torch.tensor(frames))  # as on a GPU
    with torch.no_grad():
        outputs, lengths, _ = encoder(batch, torch.tensor(frames))
        for output, length, utterance in zip(outputs, lengths, utterances, strict=True):
            assert torch.equal(output[:length], encode_alone(encoder, utterance))
            assert not output[length:].any()
    assert torch.equal(batched_lengths, lengths)
    torch.testing.assert_close(batched, outputs, atol=1e-4, rtol=0)


@torch.no_grad()
def test_earlier_calls_threads_and_the_random_state_change_nothing():
    for positions in POSITIONS.values():
        conf = {"selection": "random", "dense_below": 0, **positions}
        utterances = [torch.randn(frames, FEATURES) for frames in (2500, 90, 700)]
        expected = [
            encode_alone(build_small_encoder(**conf), utterance) for utterance in utterances
        ]

        encoder = build_small_encoder(**conf)
        state = torch.manual_seed(1).get_state()
        with ThreadPoolExecutor(3) as pool:
            actual = pool.map(torch.no_grad()(encode_alone), [encoder] * 9, utterances * 3)
        assert all(map(torch.equal, actual, expected * 3))
        assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_two_threads_give_a_batch_what_they_give_each_utterance(two_threads, mode):
    encoder, frames = build_small_encoder(dense_below=0), [300, 2000, 0, 310, 90]
    batch = torch.randn(len(frames), max(frames), FEATURES)
    with mode():
        outputs, lengths, _ = encoder(batch, torch.tensor(frames))
        for output, length, row, count in zip(outputs, lengths, batch, frames, strict=True):
            assert torch.equal(output[:length], encode_alone(encoder, row[:count]))


@torch.no_grad()
def test_hook_sees_the_batch_in_its_order(two_threads):
    encoder, seen = build_small_encoder(), []
    encoder.encoders[0].register_forward_hook(lambda _, __, output: seen.append(output.size(1)))
    _, lengths, _ = encoder(torch.randn(3, 90, FEATURES), torch.tensor([70, 90, 80]))
    assert seen == lengths.tolist()


@settings(max_examples=40)
@given(
    options=sparse_options,
    positions=st.sampled_from(list(POSITIONS.values())),
    frames=st.sampled_from([301, 83, 530]),
    attention_frames=st.sampled_from([7, 40]),
    tile_frames=st.sampled_from([3, 32]),
    has_onednn=st.booleans(),
    layers=st.fixed_dictionaries({"macaron_style": st.booleans(), "use_cnn_module": st.booleans()}),
)
def test_tiles_change_nothing_on_any_cpu(
    options, positions, frames, attention_frames, tile_frames, has_onednn, layers
):
    encoder = build_small_encoder(**layers, **positions, **asdict(options))
    features = torch.randn(frames, FEATURES)
    whole = encode_alone(encoder, features)
    with torch.no_grad(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.backends.mkldnn, "is_available", lambda: has_onednn)
        patch.setattr(cpu_runner, "ATTENTION_FRAMES", attention_frames)
        patch.setattr(cpu_runner, "LOCAL_FRAMES", tile_frames)
        torch.testing.assert_close(encode_alone(encoder, features), whole, atol=1e-4, rtol=0)


@torch.no_grad()
def test_bounded_context_hides_distant_audio():
    encoder = build_small_encoder(max_context=16, dense_below=0)
    features = torch.randn(1200, FEATURES)
    changed = torch.cat([features[:800], torch.randn(900, FEATURES)])
    before, after = encode_alone(encoder, features), encode_alone(encoder, changed)
    torch.testing.assert_close(before[:64], after[:64], atol=1e-5, rtol=0)


@pytest.mark.skipif(sys.platform != "linux", reason="it lists threads in /proc")
@torch.no_grad()
def test_kernel_with_few_tasks_leaves_pytorchs_threads_running(two_threads):
    linear, x = Int8Linear(torch.randn(128, 64), None), torch.randn(6, 64)
    expected = linear(x)
    torch.set_num_threads(4)
    torch.ones(10**6).sum()
    before = set(Path("/proc/self/task").iterdir())
    assert torch.equal(linear(x), expected)
    torch.ones(10**6).sum()
    assert set(Path("/proc/self/task").iterdir()) <= before


@pytest.mark.parametrize("returned", [{}, {"return_all_hs": True}])
@torch.no_grad()
def test_inplace_steps_preserve_the_input_and_the_intermediate_outputs(monkeypatch, returned):
    conf = {"input_layer": None, "scale_input": False, "final_norm": False, "max_context": 8}
    conf |= {"interctc_layer_idx": [1], "pool_frames": 4, "output_size": FEATURES}
    encoder = build_small_encoder(**conf)
    inputs = (torch.randn(1, 90, FEATURES), torch.tensor([90]))
    features, expected = inputs[0].clone(), encoder(*inputs, **returned)[0]
    monkeypatch.setattr(cpu_runner, "LOCAL_FRAMES", 5)
    monkeypatch.setattr(cpu_runner, "ATTENTION_FRAMES", 8)
    torch.testing.assert_close(encoder(*inputs, **returned)[0], expected, atol=1e-4, rtol=0)
    assert torch.equal(inputs[0], features)
