"""The recogniser, `AutoModel`, `Speech2Text` and an export all run the same pipeline."""

import functools
import io
from dataclasses import replace
from pathlib import Path

import jiwer
import numpy as np
import pytest
import soundfile
import torch
from espnet2.bin.asr_inference import Speech2Text
from scipy.signal import resample_poly

from audio_cases import cut_off, encode
from converted_cases import auto_model, generated_texts
from decoding_cases import ForceToken
from prob_sparse_conformer.conversion.convert import convert_model
from prob_sparse_conformer.decoding.options import DecodingOptions
from prob_sparse_conformer.errors import InputError, ModelError
from prob_sparse_conformer.export.runtime import ExportedModel
from prob_sparse_conformer.models.load import load_model
from speech import RATE, SAMPLE, SAMPLE_TEXT, make_recording, room_noise, say, texts_of

SPEECH = say()[0]
TWICE = f"{SAMPLE_TEXT} {SAMPLE_TEXT}"


def surround_with_speech(middle):
    return np.concatenate([SPEECH, middle, SPEECH]).astype(np.float32)


def encode_bytes(samples, rate=RATE, **format_options):
    soundfile.write(file := io.BytesIO(), samples, rate, **{"format": "WAV"} | format_options)
    return file.getvalue()


def add_spike(samples):
    return np.where(np.arange(len(samples)) == 30_000, 1e5, samples)


MUTED = surround_with_speech(np.zeros(30 * RATE))
RECORDINGS = {
    "zeros": (MUTED, TWICE),
    "a constant": (surround_with_speech(np.full(30 * RATE, 0.01)), TWICE),
    "dither": (
        surround_with_speech(np.random.default_rng(0).integers(-1, 2, 30 * RATE) / 2**15),
        TWICE,
    ),
    "A-law": (encode_bytes(MUTED, subtype="ALAW"), TWICE),
    "a quiet speaker": (surround_with_speech(SPEECH / 32), f"{TWICE} {SAMPLE_TEXT}"),
    "room noise": (np.append(SPEECH, room_noise(5)), SAMPLE_TEXT),
    "a spike": (encode_bytes(add_spike(SPEECH), subtype="FLOAT"), SAMPLE_TEXT),
    "one channel": (SPEECH[None], SAMPLE_TEXT),
    "two channels": (torch.tensor(np.stack([SPEECH, SPEECH])), SAMPLE_TEXT),
    "a path": (SAMPLE, SAMPLE_TEXT),
    "silence": (np.zeros(RATE), ""),
}


@pytest.fixture(scope="module")
def get_converted(tiny_models, tmp_path_factory):
    @functools.cache
    def convert(name, toolkit):
        destination = tmp_path_factory.mktemp(toolkit) / name
        convert_model(str(tiny_models / name), destination, toolkit)
        return destination

    return convert


@pytest.fixture(scope="module")
def auto(get_converted):
    return auto_model(get_converted("transducer-latest", "funasr"))


def build_interfaces(get_converted, name, decoder, beam_size):
    """Three functions from a recording to its text, and the weights behind each."""
    espnet = get_converted(name, "espnet")
    model = load_model(str(espnet))
    auto = auto_model(get_converted(name, "funasr"), decoder=decoder)
    speech2text = Speech2Text(espnet / "config.yaml", espnet / "model.pth", beam_size=beam_size)
    return {
        (lambda source: model.recognizer(decoder).transcribe([source])[0].text): model.network,
        (lambda source: auto.generate(source)[0]["text"]): auto.model,
        (lambda source: " ".join(speech2text(source)[0][0].split())): speech2text.asr_model,
    }


@pytest.fixture(scope="module")
def interfaces(get_converted):
    return build_interfaces(get_converted, "transducer-latest", "transducer", 1)


@pytest.mark.parametrize(("source", "text"), RECORDINGS.values(), ids=RECORDINGS)
def test_interfaces_agree_on_each_recording(interfaces, source, text):
    [actual] = {recognize(source) for recognize in interfaces}
    assert actual == text


def test_beam_searches_agree_on_a_long_recording(get_converted):
    speech, text = make_recording(41)
    speech = np.insert(speech, len(say(0, 11)[0]), np.zeros(60 * RATE))
    [actual] = {
        recognize(speech)
        for recognize in build_interfaces(get_converted, "hybrid-legacy", "beam", 10)
    }
    assert jiwer.wer(text, actual) < 0.2


def test_export_runs_the_same_preprocessing():
    recognizer = ExportedModel(Path(__file__).parents[1] / "stored/export-fp32").recognizer()
    expected, actual = texts_of(recognizer, [SPEECH, RECORDINGS["two channels"][0]])
    assert expected == actual != ""
    short, long = recognizer.transcribe([surround_with_speech(np.zeros(10 * RATE)), MUTED])
    assert short.text == long.text
    assert long.words[-1].end == pytest.approx(short.words[-1].end + 20, abs=0.1)


def test_exported_ctc_gives_a_score_hook_the_whole_vocabulary():
    recognizer = ExportedModel(Path(__file__).parents[1] / "stored/export-int8").recognizer("ctc")
    [[plain]] = recognizer.decode([SPEECH], DecodingOptions())
    [[hooked]] = recognizer.decode([SPEECH], DecodingOptions(score_hook=ForceToken(5)))
    assert {token.id for token in plain.tokens} - {5}
    assert [token[:3] for token in hooked.tokens] == [(5, t.start, t.end) for t in plain.tokens]


def test_nan_sample_raises_input_error(interfaces):
    for recognize in interfaces:
        with pytest.raises(InputError, match="NaN"):
            recognize(np.append(SPEECH, np.nan))


@pytest.mark.parametrize(
    ("name", "decoder", "beam_size", "weight"),
    [
        ("transducer-latest", "transducer", 1, "encoder.after_norm.weight"),
        ("transducer-latest", "transducer", 1, "joint_network.lin_out.weight"),
        ("hybrid-legacy", "beam", 2, "ctc.ctc_lo.weight"),
        ("hybrid-legacy", "beam", 2, "decoder.output_layer.weight"),
    ],
)
def test_nan_weight_raises_model_error(get_converted, name, decoder, beam_size, weight):
    for recognize, network in build_interfaces(get_converted, name, decoder, beam_size).items():
        network.get_parameter(weight).data.view(-1)[0] = np.nan
        with pytest.raises(ModelError, match="NaN"):
            recognize(SPEECH[:RATE])


def test_single_source_needs_no_list_unless_its_shape_is_ambiguous(tiny_models):
    recognizer = load_model(str(tiny_models / "hybrid-legacy")).recognizer()
    for source in (SPEECH, SPEECH[None], str(SAMPLE), SAMPLE.read_bytes()):
        assert texts_of(recognizer, source) == [SAMPLE_TEXT]
    with pytest.raises(InputError, match="could be channels or recordings"):
        recognizer.transcribe(np.stack([SPEECH, SPEECH]))


def test_unfinished_beam_search_adds_a_warning(tiny_models):
    recognizer = load_model(str(tiny_models / "hybrid-legacy")).recognizer("beam")
    assert recognizer.transcribe([SPEECH])[0].warnings == []
    decoder = replace(recognizer.decoder, create_search=lambda options: lambda encoded: [])
    [transcript] = replace(recognizer, decoder=decoder).transcribe([SPEECH])
    assert transcript.text == SAMPLE_TEXT and "ended unfinished" in transcript.warnings[0]


def test_each_interface_reports_truncated_input(auto, get_converted, tmp_path):
    path = tmp_path / "cut.wav"
    path.write_bytes(encode_bytes(np.tile(SPEECH, 3)))
    cut_off(path, 0.05)
    espnet = get_converted("transducer-latest", "espnet")
    [warning] = load_model(str(espnet)).recognizer().transcribe([path])[0].warnings
    assert auto.generate(path)[0]["warnings"] == [warning]
    with pytest.warns(UserWarning) as caught:
        Speech2Text(espnet / "config.yaml", espnet / "model.pth", beam_size=1)(path)
    assert warning in [str(record.message) for record in caught]


def test_auto_model_gives_the_same_text_for_bytes_and_path(auto, tmp_path):
    soundfile.write(tmp_path / "a.aiff", SPEECH, RATE)
    soundfile.write(tmp_path / "a.wav", resample_poly(SPEECH, 1, 2), 8000)
    encode(tmp_path / "a.m4a", "aac")  # its index comes last
    for path in tmp_path.iterdir():
        [text] = generated_texts(auto, path)
        assert text and generated_texts(auto, path.read_bytes(), fs=8000) == [text]


@pytest.mark.parametrize("vad_model", [None, "silero-vad"])
def test_auto_model_timestamps_include_muted_spans(get_converted, vad_model):
    auto = auto_model(get_converted("transducer-latest", "funasr"), vad_model=vad_model)
    [result] = auto.generate(MUTED, pred_timestamp=True)
    assert result["words"] == result["text"].split()
    assert result["timestamp"][-1][1] == pytest.approx(1000 * len(MUTED) / RATE, abs=700)
