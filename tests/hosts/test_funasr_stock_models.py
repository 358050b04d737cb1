"""FunASR's own model classes, with our encoder, on our way through a recording."""

import functools

import numpy as np
import pytest

from audio_cases import cut_off, encode
from converted_cases import auto_model
from funasr_cases import HYBRID, TRANSDUCER, save_model
from prob_sparse_conformer.audio import Sound
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.standalone.preprocessing import preprocess_audio
from speech import RATE, say

CLIP = say(0, 5)[0]
CONFIGS = {"hybrid": HYBRID, "transducer": TRANSDUCER}


@pytest.fixture(scope="module")
def get_saved_model(tmp_path_factory):
    """A directory, and stock FunASR running it."""

    @functools.cache
    def save(model_type):
        directory = tmp_path_factory.mktemp(model_type)
        return directory, save_model(directory, CONFIGS[model_type])

    return save


def load_sparse(directory, **options):
    return auto_model(directory, encoder="prob_sparse_conformer", **options)


def generate_tokens(auto, source, **options):
    return [result["token"] for result in auto.generate(source, **options)]


def record_encoder_inputs(auto):
    """A list that gets the encoder's input in each later call."""
    encoder_inputs = []
    auto.model.encoder.register_forward_pre_hook(lambda _, inputs: encoder_inputs.append(inputs[0]))
    return encoder_inputs


@pytest.mark.parametrize("model_type", CONFIGS)
def test_results_match_stock_on_preprocessed_samples(get_saved_model, model_type):
    directory, stock = get_saved_model(model_type)
    auto = load_sparse(directory)
    muted = np.concatenate([CLIP, np.zeros(60 * RATE, np.float32), CLIP])
    features, stock_features = record_encoder_inputs(auto), record_encoder_inputs(stock)
    expected = generate_tokens(stock, [CLIP, preprocess_audio(Sound(muted, RATE)).samples])
    actual = generate_tokens(auto, [CLIP, muted, muted[len(CLIP) : -len(CLIP)]])
    assert actual == [*expected, []]
    assert [a.equal(b) for a, b in zip(features, stock_features, strict=True)] == [True, True]


def test_transducer_accepts_any_batch_size(get_saved_model):
    auto = load_sparse(get_saved_model("transducer")[0])
    assert generate_tokens(auto, [CLIP, CLIP[:RATE]], batch_size=2) == generate_tokens(
        auto, [CLIP, CLIP[:RATE]]
    )


def test_beam_options_take_effect_in_every_call(get_saved_model):
    auto = load_sparse(get_saved_model("hybrid")[0])
    assert len(generate_tokens(auto, CLIP, beam_size=2)) == 1
    assert len(generate_tokens(auto, CLIP, beam_size=3, nbest=3)) == 3


def test_dither_is_added_only_on_request(get_saved_model):
    for conf, dither in (({}, 0), ({"dither": 1.0}, 1)):
        auto = load_sparse(get_saved_model("transducer")[0], frontend_conf=conf)
        encoder_inputs = record_encoder_inputs(auto)
        auto.generate([CLIP, CLIP])
        assert encoder_inputs[0].equal(encoder_inputs[1]) == (not dither)


def test_truncated_bytes_give_warnings(get_saved_model, tmp_path):
    auto = load_sparse(get_saved_model("transducer")[0])
    path = cut_off(encode(tmp_path / "cut.aiff", "pcm_s16be", samples=np.tile(CLIP, 8)), 0.08)
    [by_path], [by_bytes] = auto.generate(path), auto.generate(path.read_bytes())
    assert by_path["token"] == by_bytes["token"] and by_path["warnings"] and by_bytes["warnings"]


@pytest.mark.parametrize("model_type", CONFIGS)
def test_nan_in_the_encoder_is_an_error(get_saved_model, model_type):
    auto = load_sparse(get_saved_model(model_type)[0])
    auto.model.encoder.after_norm.weight.data[0] = np.nan
    with pytest.raises(ModelError, match="NaN"):
        auto.generate(CLIP)
