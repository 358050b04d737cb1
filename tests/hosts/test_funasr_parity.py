"""The same calls on stock FunASR and on our encoder, with a real VAD and through funasr-server."""

import functools
import shutil
import socket
import threading

import numpy as np
import openai
import pytest
import soundfile
import torch
import uvicorn
import yaml
from funasr.bin._server_app import create_app

from converted_cases import auto_model
from funasr_cases import HYBRID, save_model, save_trained_transducer
from prob_sparse_conformer.audio.kaldi import read_table
from prob_sparse_conformer.conversion.convert import convert_model
from prob_sparse_conformer.errors import OptionError
from speech import RATE, SAMPLE, SAMPLE_TEXT, room_noise, say

EXACT = {"sparse_rate": 1.0, "max_context": None}
CLIP = say(0, 5)[0]
# The longer turn is first, because FunASR decodes a VAD model's segments in order of length.
TWO_TURNS = np.concatenate([say(0, 8)[0], room_noise(1), say(11, 15)[0]]).astype(np.float32)
PCM = (CLIP * 2**15).astype("<i2")
CALLS = {
    "plain": (CLIP, {}),
    "language": (CLIP, {"language": "en", "use_itn": True}),
    "unknown option": (CLIP, {"added_by_a_later_release": 1, "merge_vad": True}),
    "nbest": (CLIP, {"beam_size": 3, "nbest": 2, "penalty": 0.5, "maxlenratio": 0.5}),
    "CTC only": (CLIP, {"decoding_ctc_weight": 1.0, "beam_size": 2}),
    "batch": ([CLIP, CLIP], {"batch_size": 2, "beam_size": 2, "nbest": 2}),
    "keys": ([CLIP, CLIP], {"key": ["a", "b"]}),
    "one key": ([CLIP, CLIP], {"key": "a"}),
    "raw PCM": (b"RIFF" + PCM.tobytes(), {"input_format": "pcm_s16le"}),
    "no input": ([], {}),
}
VAD_CALLS = {
    "plain": (TWO_TURNS, {}),
    "nbest": (TWO_TURNS, {"beam_size": 2, "nbest": 2}),
    "beam": (TWO_TURNS, {"beam_size": 2, "batch_size": 1}),
    "VAD options": (
        TWO_TURNS,
        {"speech_noise_thres": 0.8, "dynamic_silence": True, "return_time_stamps": True},
    ),
    "VAD rate": (TWO_TURNS, {"silero_sampling_rate": 8000, "silero_min_silence_duration_ms": 50}),
    "sentences": (TWO_TURNS, {"sentence_timestamp": True}),
    "merged": (TWO_TURNS, {"merge_vad": True, "key": "call"}),
    "silence": ([np.zeros(RATE, np.float32), room_noise(1)], {}),
}


@pytest.fixture(scope="module")
def get_directory(tmp_path_factory):
    @functools.cache
    def get(model_type):
        directory = tmp_path_factory.mktemp(model_type)
        if model_type == "converted":
            convert_model(str(get("hybrid")), directory, "funasr", preset="exact")
        elif model_type == "hybrid":
            save_model(directory, HYBRID)
        else:
            save_trained_transducer(directory)
        return directory

    return get


@pytest.fixture(scope="module")
def get_model(get_directory):
    @functools.cache
    def get(model_type, is_sparse=True, vad_model=None):
        options = {"frontend_conf": {"dither": 0.0}, "vad_model": vad_model}
        options |= {} if model_type == "converted" else {"beam_size": 2}  # stock's 10 is slow
        if is_sparse:
            options |= {"encoder": "prob_sparse_conformer", "encoder_conf": EXACT}
        return auto_model(get_directory(model_type), **options)

    return get


def generate(auto, source, options):
    """The results, with FunASR's random keys made comparable."""
    auto.model.beam_search = None  # stock FunASR would reuse the search of its first call
    results = auto.generate(source, **options)
    return [result | {"key": result["key"].split("_key_")[0]} for result in results]


@pytest.mark.parametrize(("source", "options"), CALLS.values(), ids=CALLS)
def test_hybrid_gives_the_stock_results(get_model, source, options):
    expected = generate(get_model("hybrid", is_sparse=False), source, options)
    assert generate(get_model("hybrid"), source, options) == expected
    assert all(result["text"] for result in expected)


@pytest.mark.parametrize("name", ["plain", "language", "nbest", "keys"])
def test_transducer_gives_the_stock_results(get_model, name):
    expected = generate(get_model("transducer", is_sparse=False), *CALLS[name])
    assert generate(get_model("transducer"), *CALLS[name]) == expected
    assert all(result["text"] for result in expected)


@pytest.mark.parametrize("name", CALLS)
def test_converted_model_has_the_stock_keys_and_fields(get_model, name):
    source, options = CALLS[name]
    if name == "batch":  # a converted model's decoder does not depend on the batch size
        options = {"batch_size": 2}
    expected = generate(get_model("hybrid", is_sparse=False), source, options)
    actual = generate(get_model("converted"), source, options)
    assert [result["key"] for result in actual] == [result["key"] for result in expected]
    assert all(result.keys() == {"key", "text", "token"} and result["text"] for result in actual)


def test_converted_model_applies_length_limits(get_model):
    [result] = get_model("converted").generate(CLIP, beam_size=2, maxlenratio=-3)
    [unlimited] = get_model("converted").generate(CLIP, beam_size=2)
    assert len(result["token"]) <= 3 < len(unlimited["token"])


@pytest.mark.parametrize("model_type", ["hybrid", "converted"])
def test_features_give_the_result_of_their_audio(get_model, model_type):
    auto = get_model(model_type)
    features, lengths = auto.kwargs["frontend"](torch.tensor(CLIP)[None], [len(CLIP)])
    options = {"data_type": "fbank", "input_len": lengths}
    assert generate(auto, features, options) == generate(auto, CLIP, {})


@pytest.mark.parametrize("name", VAD_CALLS)
def test_hybrid_with_vad_gives_the_stock_results(get_model, name):
    expected = generate(get_model("hybrid", False, "silero-vad"), *VAD_CALLS[name])
    assert generate(get_model("hybrid", True, "silero-vad"), *VAD_CALLS[name]) == expected
    assert bool(expected[0]["text"]) == (name != "silence")


@pytest.mark.parametrize("name", VAD_CALLS)
def test_converted_model_with_vad_has_every_stock_field(get_model, name):
    expected = generate(get_model("hybrid", False, "silero-vad"), *VAD_CALLS[name])
    actual = generate(get_model("converted", True, "silero-vad"), *VAD_CALLS[name])
    warnings = [warning for result in actual for warning in result.pop("warnings", ())]
    assert all("vocabulary lacks" in warning for warning in warnings)  # random weights emit <unk>
    assert [result.keys() | {"token"} for result in expected] == [x.keys() for x in actual]
    assert bool(actual[0]["text"]) == (name != "silence")


@pytest.mark.parametrize("model_type", ["hybrid", "converted"])
def test_vad_with_an_nbest_beam_gives_the_best_text(get_model, model_type):
    """Stock FunASR returns empty text for this call."""
    auto, options = get_model(model_type, True, "silero-vad"), {"beam_size": 2, "batch_size": 1}
    [best] = generate(auto, TWO_TURNS, options)
    assert best["text"] and generate(auto, TWO_TURNS, options | {"nbest": 2}) == [best]


@pytest.mark.parametrize("model_type", ["hybrid", "transducer", "converted"])
def test_output_dir_with_vad_has_one_line_per_recording(get_model, model_type, tmp_path):
    auto, keys = get_model(model_type, True, "silero-vad"), ["call", "silence", "clip"]
    sources = [TWO_TURNS, np.zeros(RATE), CLIP]
    results = auto.generate(sources, key=keys, output_dir=str(tmp_path))
    texts, tokens = (read_table(tmp_path / "1best_recog" / name) for name in ("text", "token"))
    assert list(texts) == list(tokens) == keys
    assert list(map(bool, tokens.values())) == [True, False, True]
    assert list(texts.values()) == [result["text"].strip() for result in results]


def test_decoder_option_needs_a_converted_model(get_model):
    with pytest.raises(OptionError, match="decoder needs a converted model"):
        get_model("hybrid").generate(CLIP, decoder="ctc")


@pytest.fixture
def connect():
    """Starts funasr-server's app for a model directory on loopback, and returns a client."""
    servers = []

    def start(directory):
        listener = socket.create_server(("127.0.0.1", 0))
        app = create_app(device="cpu", model_path=str(directory))
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning"))
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        servers.append((server, thread))
        return openai.OpenAI(
            base_url=f"http://127.0.0.1:{listener.getsockname()[1]}/v1",
            api_key="unused",
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),  # ignores any proxy
        )

    yield start
    for server, thread in servers:
        server.should_exit = True
        thread.join()


def test_server_gives_the_stock_response(connect, get_directory, tmp_path):
    soundfile.write(path := tmp_path / "clip.wav", CLIP, RATE)
    request = {"model": "whisper-1", "language": "en", "response_format": "verbose_json"}
    responses = []
    for encoder, conf in (("ConformerEncoder", {}), ("prob_sparse_conformer", EXACT)):
        directory = shutil.copytree(get_directory("hybrid"), tmp_path / encoder)
        config = HYBRID | {"beam_size": 2, "ncpu": 1}
        config |= {"encoder": encoder, "encoder_conf": HYBRID["encoder_conf"] | conf}
        config["frontend_conf"] = config["frontend_conf"] | {"dither": 0.0}
        (directory / "config.yaml").write_text(yaml.safe_dump(config))
        responses.append(connect(directory).audio.transcriptions.create(file=path, **request))
    assert responses[0].text and responses[1] == responses[0]


def test_server_transcribes_with_a_converted_model(connect, tiny_models, tmp_path):
    convert_model(str(tiny_models / "transducer-latest"), tmp_path, "funasr")
    transcriptions = connect(tmp_path).audio.transcriptions
    assert transcriptions.create(model="custom", file=SAMPLE, language="en").text == SAMPLE_TEXT


@pytest.mark.parametrize(
    ("model_type", "batch_size"),
    [("hybrid", 1), ("hybrid", 2), ("transducer", 1), ("converted", 1)],
)
def test_hotword_steers_one_call(get_model, tmp_path, model_type, batch_size):
    def transcribe(**options):
        is_ctc = batch_size > 1 or model_type == "converted"
        options |= {"batch_size": batch_size, "hotword_weight": 7.5 if is_ctc else 3}
        return generate(get_model(model_type), CLIP, options)[0]["text"]

    phrase = "Glad" if model_type == "transducer" else "好气"
    (path := tmp_path / "hotwords.txt").write_text(f"{phrase}\n", encoding="utf-8")
    assert phrase in (text := transcribe(hotword=phrase))
    assert transcribe(hotword=str(path)) == text
    assert phrase not in transcribe()
