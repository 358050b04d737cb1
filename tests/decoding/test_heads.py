"""The heads run in the encoder's precision, and follow their weights."""

import copy
import pickle
from types import SimpleNamespace

import pytest
import torch
from espnet2.asr.decoder.transducer_decoder import TransducerDecoder
from espnet2.asr_transducer.joint_network import JointNetwork
from torch import nn

from prob_sparse_conformer.decoding.transducer import RecurrentTransducer
from prob_sparse_conformer.engine.heads import Head, accelerate_linear

SIZE, WIDTH = 1000, 300
# The relative error of each precision lies between these, which also shows that it ran.
ERRORS = {"fp32": (0, 1e-5), "bf16": (1e-4, 1e-2), "int8": (1e-3, 3e-2)}


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def make_encoder(precision):
    return SimpleNamespace(precision=precision)


def run_transducer(transducer, encoded):
    state = None
    for labels in torch.arange(12).view(4, 3):
        predicted, state = transducer.predict(labels, state)
    return state, transducer.join(transducer.project(encoded)[None], predicted[:, None])


@pytest.mark.parametrize("precision", ERRORS)
@pytest.mark.parametrize("rnn_type", ["lstm", "gru"])
@torch.no_grad()
def test_transducer_runs_in_the_encoders_precision(rnn_type, precision):
    predictor = TransducerDecoder(SIZE, rnn_type, 2, WIDTH)
    joint, encoded = JointNetwork(SIZE, WIDTH, WIDTH, WIDTH), torch.randn(5, WIDTH)
    transducer = RecurrentTransducer(predictor.embed, predictor.decoder, joint)
    packed = Head(transducer, make_encoder(precision)).get_inference_module()
    (min_error, max_error) = ERRORS[precision]
    for actual, expected in zip(
        run_transducer(packed, encoded), run_transducer(transducer, encoded), strict=True
    ):
        assert min_error <= relative_error(actual, expected) < max_error


@torch.no_grad()
def test_small_layer_stays_in_fp32():
    linear, x = nn.Linear(WIDTH, 40), torch.randn(5, WIDTH)
    assert torch.equal(Head(linear, make_encoder("int8")).get_inference_module()(x), linear(x))


@pytest.mark.parametrize(
    "change",
    [
        lambda linear: linear.weight.data.mul_(-2),
        lambda linear: linear.bias.numpy(force=True).fill(3),
        lambda linear: linear.load_state_dict(nn.Linear(WIDTH, SIZE).state_dict()),
        lambda linear: linear.load_state_dict(nn.Linear(WIDTH, SIZE).state_dict(), assign=True),
        lambda linear: linear.register_forward_hook(lambda _, __, output: 2 * output),
    ],
)
@pytest.mark.parametrize("is_in_place", [False, True])
@torch.no_grad()
def test_head_follows_its_layer(change, is_in_place):
    linear, x = nn.Linear(WIDTH, SIZE), torch.randn(5, WIDTH)
    plain, head = copy.deepcopy(linear), Head(linear, make_encoder("int8"))
    if is_in_place:
        accelerate_linear(linear, make_encoder("int8"))
    run = linear if is_in_place else lambda x: head.get_inference_module()(x)
    assert 1e-3 < relative_error(run(x), plain(x)) < 3e-2
    for layer in (linear, plain):
        torch.manual_seed(1)
        change(layer)
    assert relative_error(run(x), plain(x)) < 3e-2


@torch.no_grad()
def test_head_is_packed_once_for_each_precision():
    linear, x, encoder = nn.Linear(WIDTH, SIZE), torch.randn(5, WIDTH), make_encoder("int8")
    head = Head(linear, encoder)
    assert head.get_inference_module() is head.get_inference_module()
    encoder.precision = "fp32"
    assert relative_error(head.get_inference_module()(x), linear(x)) < 1e-5


def test_layer_that_is_packed_in_place_can_be_copied_cast_and_trained():
    linear, x = nn.Linear(WIDTH, SIZE), torch.randn(5, WIDTH)
    expected = linear(x)
    accelerate_linear(linear, make_encoder("int8"))
    with torch.no_grad():
        quantised = linear(x)
        copies = [copy.deepcopy(linear), pickle.loads(pickle.dumps(linear))]
        copies[0].bias += 1
        assert relative_error(copies[0](x), quantised + 1) < 1e-6 and torch.equal(
            copies[1](x), quantised
        )
        assert relative_error(copies[1].double()(x.double()), expected) < 1e-6
    assert list(linear.state_dict()) == ["weight", "bias"] and torch.equal(linear(x), expected)
    linear(x).sum().backward()
    assert linear.bias.grad.eq(len(x)).all()
