"""`training_graphs`. Without a GPU, a replay runs the step again on its bucket's padded shape."""

import copy
import logging

import pytest
import torch
import torch.distributed as distributed
from torch import nn

from encoder_cases import POSITIONS, build_small_e_branchformer, build_small_encoder
from gpu_cases import SPARSE, make_batch
from prob_sparse_conformer.errors import OptionError

BATCHES = [(90, 30), (70, 70), (81, 11), (40,), (37,), (95, 50), (33,)]


def build_pair(device, build=build_small_encoder, **conf):
    """Equal encoders in training: one with graphs and one without."""
    conf = {"num_blocks": 2} | SPARSE | conf
    return [build(**conf, training_graphs=x).to(device).train() for x in (True, False)]


def compute_loss(encoder, features, lengths):
    output = encoder(features, lengths)[0]
    outputs = [output[0], output[1][0][1]] if isinstance(output, tuple) else [output]
    return sum(x.float().sin().mean() for x in outputs)


def count_graphs(encoder):
    return len(encoder._cache.training.graphs.graphs)


def assert_same_state(actual, expected):
    states = [[x.state_dict(), [w.grad for w in x.parameters()]] for x in (actual, expected)]
    torch.testing.assert_close(*states, atol=2e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("build", "conf"),
    [
        (build_small_encoder, POSITIONS["latest"] | {"input_layer": "depthwise8"}),
        (build_small_encoder, POSITIONS["legacy"] | {"interctc_layer_idx": [1]}),
        (build_small_encoder, POSITIONS["absolute"] | {"positionwise_layer_type": "conv1d"}),
        (build_small_e_branchformer, {"max_context": 8}),
    ],
)
def test_padded_steps_give_the_unpadded_gradients_and_statistics(gpu, build, conf):
    encoders = build_pair(gpu, build, **conf)
    optimizers = [torch.optim.SGD(encoder.parameters(), 0.01) for encoder in encoders]
    for step, lengths in enumerate(BATCHES):
        features, lengths = make_batch(*lengths)
        for encoder in encoders:
            compute_loss(encoder, features.to(gpu), lengths).backward()
        assert_same_state(*encoders)
        for optimizer in optimizers if step % 2 else ():  # gradients accumulate over two steps
            optimizer.step()
            optimizer.zero_grad()
    assert count_graphs(encoders[0]) == 2


def test_padded_batch_size_frozen_layers_and_input_gradients_match(gpu):
    encoders = build_pair(gpu)
    for encoder in encoders:
        encoder.encoders[0].eval().requires_grad_(False)
        encoder.encoders[1].conv_module.norm.momentum = None
    for _ in range(3):
        features, lengths = make_batch(*range(20, 37))
        inputs = [features.to(gpu, copy=True).requires_grad_() for _ in encoders]
        for encoder, x in zip(encoders, inputs, strict=True):
            compute_loss(encoder, x, lengths).backward()
        assert_same_state(*encoders)
        torch.testing.assert_close(inputs[0].grad, inputs[1].grad, atol=1e-7, rtol=1e-3)
    assert [key[0][:2] for key in encoders[0]._cache.training.graphs.graphs] == [(18, 64)]


def test_two_forward_passes_before_one_backward_pass_match(gpu):
    encoders, batches = build_pair(gpu), [make_batch(60, 30) for _ in range(2)]
    for encoder in encoders * 2:
        sum(compute_loss(encoder, x.to(gpu), lengths) for x, lengths in batches).backward()
    assert count_graphs(encoders[0]) == 1
    assert_same_state(*encoders)


def test_second_backward_pass_is_refused(gpu):
    (encoder, _), (features, lengths) = build_pair(gpu), make_batch(60)
    for _ in range(2):
        (loss := compute_loss(encoder, features.to(gpu), lengths)).backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="one backward pass for each forward pass"):
        loss.backward()


def test_each_replay_draws_new_dropout(gpu):
    (encoder, _), (features, lengths) = build_pair(gpu, dropout_rate=0.3), make_batch(60)
    losses = {compute_loss(encoder, features.to(gpu), lengths).item() for _ in range(4)}
    assert (len(losses), count_graphs(encoder)) == (4, 1)


def test_autocast_casts_the_current_weights(gpu):
    encoders, (features, lengths) = build_pair(gpu, selection="kl", sparse_rate=1.0), make_batch(60)
    for _ in range(3):
        gradients = []
        for encoder in encoders:
            encoder.embed.out.weight.data.neg_()
            with torch.autocast(gpu.type, torch.bfloat16):
                loss = compute_loss(encoder, features.to(gpu), lengths)
            parts = torch.autograd.grad(loss, list(encoder.parameters()))
            gradients.append(torch.cat([part.flatten() for part in parts]))
        assert (gradients[0] - gradients[1]).norm() < 0.03 * gradients[1].norm()
    assert [key[3] for key in encoders[0]._cache.training.graphs.graphs] == [torch.bfloat16]


def test_ddp_reduces_the_replayed_gradients(gpu, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    try:
        encoders, reductions = build_pair(gpu), []

        def reduce(_, bucket):
            reductions.append(future := torch.futures.Future())
            future.set_result(bucket.buffer())
            return future

        wrapped = nn.parallel.DistributedDataParallel(encoders[0])
        wrapped.register_comm_hook(None, reduce)
        for _ in range(3):
            features, lengths = make_batch(60, 30)
            for encoder in (wrapped, encoders[1]):
                compute_loss(encoder, features.to(gpu), lengths).backward()
            assert_same_state(*encoders)
        assert (len(reductions), count_graphs(encoders[0])) == (3, 1)
    finally:
        distributed.destroy_process_group()


def test_graphs_follow_new_weights_and_give_way_to_hooks(gpu, caplog):
    encoders, (features, lengths) = build_pair(gpu), make_batch(60)
    state = build_small_encoder(seed=1, num_blocks=2).to(gpu).state_dict()
    changes = [
        lambda encoder: None,
        lambda encoder: encoder.load_state_dict(copy.deepcopy(state), assign=True),
        lambda encoder: encoder.after_norm.register_forward_hook(lambda *args: 2 * args[2]),
    ]
    with caplog.at_level(logging.WARNING):
        for change in changes:
            for encoder in encoders:
                change(encoder)
                for _ in range(2):
                    compute_loss(encoder, features.to(gpu), lengths).backward()
            assert_same_state(*encoders)
    assert caplog.messages == ["training_graphs is off, since a layer is hooked or replaced"]


@pytest.mark.parametrize("name", ["stochastic_depth_rate", "layer_drop_rate"])
def test_options_that_skip_blocks_are_refused(name):
    with pytest.raises(OptionError, match=f"training_graphs.*false with {name}"):
        build_small_encoder(training_graphs=True, **{name: 0.1})
