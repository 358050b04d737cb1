"""The other tests rely on the tiny models to recognise the sample."""

import numpy as np
import pytest

from prob_sparse_conformer.models.load import load_model
from speech import make_recording, make_utterances, room_noise, say, texts_of


@pytest.mark.parametrize(
    ("name", "decoder"),
    [
        ("transducer-latest", "ctc"),
        ("transducer-latest", "transducer"),
        ("hybrid-legacy", "ctc"),
        ("hybrid-legacy", "beam"),
    ],
)
def test_each_search_gives_the_words_of_the_sample_its_parts_and_its_repeats(
    tiny_models, name, decoder
):
    waveform, text = say()
    cases = [say(), say(0, 11), say(11), (np.tile(waveform, 2), f"{text} {text}")]
    cases += [*zip(*make_utterances(4), strict=True), make_recording(12), (room_noise(3), "")]
    waveforms, texts = map(list, zip(*cases, strict=True))
    assert texts_of(load_model(str(tiny_models / name)).recognizer(decoder), waveforms) == texts
