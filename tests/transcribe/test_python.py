"""`prob_sparse_conformer.load`, the whole API for most programs."""

from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import numpy as np
import pytest
import soxr
import torch

import prob_sparse_conformer
from audio_cases import mux
from prob_sparse_conformer import Transcriber, Transcript, Word, load
from prob_sparse_conformer.errors import InputError, ModelError, OptionError
from speech import RATE, SAMPLE, SAMPLE_TEXT, TINY_MODELS, make_recording, make_utterances, say

MODEL = TINY_MODELS / "transducer-latest"


@pytest.fixture(scope="module")
def transcriber():
    return load(MODEL)


def test_one_recording_gives_one_transcript(transcriber):
    transcript = transcriber.transcribe(SAMPLE)
    assert isinstance(transcriber, Transcriber) and isinstance(transcript, Transcript)
    assert transcript.text == " ".join(word.text for word in transcript.words) == SAMPLE_TEXT
    assert all(isinstance(word, Word) and 0 < word.confidence <= 1 for word in transcript.words)


def test_list_of_mixed_sources_gives_a_list(transcriber):
    speech, content = say()[0], SAMPLE.read_bytes()
    arrays = [speech.astype(float), (speech * 2**15).astype(np.int16), torch.from_numpy(speech)]
    results = transcriber.transcribe((str(SAMPLE), content, BytesIO(content), *arrays))
    assert [result.text for result in results] == 6 * [SAMPLE_TEXT]
    assert transcriber.transcribe([]) == []


def test_sample_rate_applies_to_arrays_and_raw_bytes_only(transcriber):
    speech = soxr.resample(say()[0], RATE, 48000)
    sources = [np.stack([speech, speech]), (speech * 2**15).astype("<i2").tobytes(), SAMPLE]
    assert [result.text for result in transcriber.transcribe(sources, 48000)] == 3 * [SAMPLE_TEXT]


def test_samples_by_channels_array_is_one_recording(transcriber):
    stereo = np.stack(2 * [say()[0]], axis=1)
    assert transcriber.transcribe(stereo).text == SAMPLE_TEXT
    with pytest.raises(InputError, match="could be channels or recordings"):
        transcriber.transcribe(stereo.T)


def test_track_selects_a_sound_track(transcriber, tmp_path):
    path = mux(tmp_path / "a.mkv", {0: say(0, 11)[0]}, {0: say()[0]})
    assert transcriber.transcribe(path, track=1).text == SAMPLE_TEXT
    with pytest.raises(InputError, match="no track 1"):
        transcriber.transcribe(say()[0], track=1)


@pytest.mark.parametrize("decoder", ["ctc", "transducer"])
def test_noise_lowers_the_confidence(decoder):
    speech = say()[0]
    noisy = speech + np.random.normal(0, speech.std(), len(speech))
    results = load(MODEL, decoder=decoder).transcribe([speech, noisy])
    clear, unclear = (np.mean([word.confidence for word in result.words]) for result in results)
    assert 1 - unclear > 2 * (1 - clear)


@pytest.mark.parametrize(("model", "decoder"), [(MODEL, "auto"), ("hybrid-legacy", "beam")])
def test_concurrent_calls_match_sequential_calls(model, decoder):
    clips = make_utterances(7)[0] + [make_recording(20)[0]] * (decoder == "auto")
    shared = load(TINY_MODELS / model, decoder=decoder, dense_below=0)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(shared.transcribe, clips))
    assert results == [shared.transcribe(clip) for clip in clips]


def test_options_reach_the_encoder():
    options = load(MODEL, preset="exact", sparse_rate=0.5).model.encoder.options
    assert (options.sparse_rate, options.max_context) == (0.5, None)


def test_invalid_arguments_raise_specific_errors(transcriber):
    with pytest.raises(OptionError, match="did you mean sparse_rate"):
        load(MODEL, sparse_rat=0.5)
    with pytest.raises(ModelError, match="no transducer decoder"):
        load(TINY_MODELS / "hybrid-legacy", decoder="transducer")
    with pytest.raises(InputError, match=r"typo\.wav"):
        transcriber.transcribe([SAMPLE, "typo.wav"])
    with pytest.raises(AttributeError, match="laod"):
        _ = prob_sparse_conformer.laod
