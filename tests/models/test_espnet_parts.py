"""Models with parts that ESPnet builds for us, and its own searches."""

import re
from argparse import Namespace
from contextlib import suppress
from importlib.util import find_spec

import numpy as np
import pytest
import soundfile
import torch
import yaml
from espnet2.tasks.asr import ASRTask
from espnet2.tasks.lm import LMTask

from espnet_cases import BPE, CONFIG, SPEECH, STATISTICS, WEIGHTS, save_recipe, stock_texts
from prob_sparse_conformer.audio import Sound, read_sound
from prob_sparse_conformer.cli import main
from prob_sparse_conformer.decoding.options import DecodingOptions
from prob_sparse_conformer.errors import ModelError, OptionError
from prob_sparse_conformer.evaluation.decoding import get_search_options
from prob_sparse_conformer.evaluation.stock import build_stock_recognizer
from prob_sparse_conformer.models.load import load_model
from speech import RATE, texts_of

SHORT = SPEECH[: RATE + 4000]
TINY = {"linear_units": 16, "num_blocks": 1}
PLAIN = {"encoder_conf": TINY | {"output_size": 16}, "model_conf": {"ctc_weight": 1.0}}
ANY_FEATURES = {"normalize": "utterance_mvn", "normalize_conf": {}}
AROUND_THE_ENCODER = {
    "preencoder": {
        "preencoder": "linear",
        "preencoder_conf": {"input_size": 80, "output_size": 20},
    },
    "postencoder": {
        "postencoder": "length_adaptor",
        "postencoder_conf": {
            "length_adaptor_n_layers": 1,
            "input_layer": "linear",
            "output_size": 8,
        },
    },
    "sinc": {
        **{"frontend": "sliding_window", "preencoder": "sinc", "normalize": None},
    },
    "fused": ANY_FEATURES
    | {
        "frontend": "fused",
        "frontend_conf": {
            "frontends": [{"frontend_type": "default", "hop_length": 160}],
            "proj_dim": 20,
        },
    },
    "wpe": {"frontend_conf": {"frontend_conf": {"use_wpe": True, "wunits": 2, "wprojs": 2}}},
}


def save_plain_recipe(directory, **changes):
    """The config and the weights. The config's paths start at `directory`."""
    _, encoded = save_recipe(directory, **PLAIN | changes)
    return (directory / CONFIG, directory / WEIGHTS), encoded


def create_beam_recognizer(model, toolkit_options):
    return model.recognizer("beam", DecodingOptions(toolkit_options=toolkit_options))


@pytest.mark.parametrize("kind", AROUND_THE_ENCODER)
def test_frontends_and_pre_and_postencoders_match_espnet(tmp_path, kind):
    _, expected = save_plain_recipe(tmp_path, **AROUND_THE_ENCODER[kind])
    model = load_model(str(tmp_path), "exact")
    recognizer = model.recognizer()
    encoded, _, empty = recognizer.encode([SPEECH, SHORT, SPEECH[:100]])
    torch.testing.assert_close(encoded, expected, atol=1e-4, rtol=0)
    assert not len(empty)
    assert len(encoded) * model.frame_seconds == pytest.approx(len(SPEECH) / RATE, abs=0.15)
    stock = build_stock_recognizer(model, "ctc", {}).encode([SPEECH])
    torch.testing.assert_close(stock[0], expected, atol=1e-4, rtol=0)


def test_convert_and_export_name_the_unsupported_part(tmp_path, capsys):
    (model := tmp_path / "model").mkdir()
    save_plain_recipe(model, **AROUND_THE_ENCODER["preencoder"])
    for command in (["convert", "--to", "espnet"], ["export"]):
        assert main([*command, str(model), str(tmp_path / "out")]) == 1
        assert re.search(f"{command[0]} takes .* `preencoder: linear`", capsys.readouterr().err)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("changes", "ctc_weight", "decoder"),
    [
        ({"decoder": "transformer", "decoder_conf": TINY}, 0.0, "auto"),
        ({"decoder": "rnn", "decoder_conf": {"hidden_size": 8}}, 0.0, "auto"),
        ({"decoder": "rnn", "decoder_conf": {"hidden_size": 8}}, 0.5, "beam"),
        ({}, 1.0, "beam"),
    ],
    ids=["attention only", "rnn only", "rnn and ctc", "ctc only"],
)
def test_each_decoder_matches_speech2text(tmp_path, monkeypatch, changes, ctc_weight, decoder):
    files, _ = save_plain_recipe(tmp_path, **changes, model_conf={"ctc_weight": ctc_weight})
    monkeypatch.chdir(tmp_path)
    expected = stock_texts(*files, [SHORT], beam_size=10, ctc_weight=ctc_weight)
    assert texts_of(load_model(str(tmp_path), "exact").recognizer(decoder), [SHORT]) == expected


@pytest.mark.parametrize(
    "extra_options", [{}, {"transducer_conf": {"search_type": "maes"}}], ids=str
)
def test_transducer_beam_search_matches_speech2text(tiny_models, extra_options):
    directory = tiny_models / "transducer-latest"
    expected = stock_texts(
        directory / "config.yaml", directory / "model.pth", [SPEECH], beam_size=3, **extra_options
    )
    model = load_model(str(directory), "exact")
    assert (
        texts_of(create_beam_recognizer(model, {"beam_size": 3, **extra_options}), [SPEECH])
        == expected
    )


def test_attention_only_model_is_segmented_by_signal_level(tmp_path):
    save_plain_recipe(
        tmp_path, decoder="transformer", decoder_conf=TINY, model_conf={"ctc_weight": 0.0}
    )
    recognizer = load_model(str(tmp_path)).recognizer()
    pause = np.random.default_rng(0).normal(0, 1e-3, RATE // 2).astype(np.float32)
    recording = recognizer.segment(read_sound(np.tile(np.append(SPEECH, pause), 10), RATE))
    assert len(recording.segments) > 3
    samples = recording.audio.samples
    for segment in recording.segments[1:]:
        assert samples[segment.start - 800 : segment.start + 800].std() < 0.1 * samples.std()


def test_model_with_input_size_takes_features_and_refuses_audio(tmp_path):
    save_plain_recipe(tmp_path)
    recognizer = load_model(str(tmp_path)).recognizer()
    [[expected]] = recognizer.decode([SPEECH], recognizer.options)
    frames = recognizer.features.frontend(torch.tensor(SPEECH)[None], [len(SPEECH)])[0][0]
    update_config(tmp_path, input_size=80)
    recognizer = load_model(str(tmp_path)).recognizer()
    text = recognizer.transcribe_features(frames.numpy()).text
    assert text and text == recognizer.vocabulary.transcript(expected.tokens, 1).text
    with pytest.raises(ModelError, match=r"sets input_size.*transcribe_features"):
        recognizer.transcribe(SPEECH)


def update_config(directory, **settings):
    config = yaml.safe_load((directory / CONFIG).read_text())
    (directory / CONFIG).write_text(yaml.safe_dump(config | settings))


def test_remote_code_in_a_model_directory_is_not_executed(tmp_path, monkeypatch):
    save_plain_recipe(tmp_path)
    monkeypatch.setattr("builtins.input", lambda *_: "y")  # a user who agrees to anything
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (inner := tmp_path / "inner").mkdir()
    (tmp_path / "own.py").rename(inner / "own.py")
    classes = '{"AutoConfig": "own.Config", "AutoModel": "own.Model"}'
    (inner / "config.json").write_text(f'{{"model_type": "own", "auto_map": {classes}}}')
    update_config(tmp_path, frontend="huggingface", frontend_conf={"model": str(inner)})
    with pytest.raises(ModelError, match="custom code"):
        load_model(str(tmp_path))
    upstream = {"upstream": "hubert_local", "path_or_url": "own.pt"}
    update_config(tmp_path, frontend="s3prl", frontend_conf={"frontend_conf": upstream})
    with pytest.raises(ModelError, match="path_or_url could make a library run code"):
        load_model(str(tmp_path))
    assert not (tmp_path / "ran").exists()


def save_language_model(directory, tokens):
    config = {"token_list": tokens, "lm": "seq_rnn", "lm_conf": {"unit": 8, "nlayers": 1}}
    config |= {"model_conf": {}, "init": None}
    directory.mkdir()
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    torch.save(
        LMTask.build_model(Namespace(**config)).state_dict(), directory / "valid.loss.ave.pth"
    )
    return directory


def test_decode_config_and_language_model_match_speech2text(tiny_models, tmp_path, capsys):
    directory = tiny_models / "hybrid-legacy"
    model = load_model(str(directory), "exact")
    lm = save_language_model(tmp_path / "lm", list(model.vocabulary.pieces))
    (config := tmp_path / "decode.yaml").write_text(
        "{beam_size: 9, ctc_weight: 0.2, batch_size: 1}"
    )
    options = get_search_options(config, 2, lm, 8.0)
    assert options["beam_size"] == 2
    files = directory / "config.yaml", directory / "model.pth"
    expected = stock_texts(*files, [SPEECH], **options)
    assert expected != stock_texts(*files, [SPEECH], **options | {"lm_weight": 0.0})
    assert texts_of(create_beam_recognizer(model, options), [SPEECH]) == expected
    stock = build_stock_recognizer(model, "beam", options)
    assert texts_of(stock, [Sound(SPEECH, RATE)]) == expected
    soundfile.write(path := tmp_path / "clip.wav", SPEECH, RATE, "FLOAT")
    arguments = [path, "--model", directory, "--preset", "exact", "--decode-config", config]
    arguments += ["--beam-size", 2, "--lm", lm, "--lm-weight", 8]
    capsys.readouterr()
    assert main(["transcribe", *map(str, arguments)]) == 0
    assert capsys.readouterr().out.splitlines() == expected

    other = save_language_model(tmp_path / "other", list(model.vocabulary.pieces)[::-1])
    with pytest.raises(ModelError, match="other tokens"):
        create_beam_recognizer(model, get_search_options(None, None, other, None))
    with pytest.raises(OptionError, match="did you mean beam_size"):
        create_beam_recognizer(model, {"beam-size": 2})


def shrink_config(config, directory):
    """A published config with small layers, few tokens, and files that are in `directory`."""
    config["encoder_conf"] |= {"output_size": 16, "linear_units": 16, "num_blocks": 2}
    config["encoder_conf"] |= {"attention_heads": 2}
    if config["encoder_conf"].get("interctc_layer_idx"):
        config["encoder_conf"]["interctc_layer_idx"] = [1]
    if isinstance(config["encoder_conf"].get("stochastic_depth_rate"), list):
        config["encoder_conf"]["stochastic_depth_rate"] = config["encoder_conf"][
            "stochastic_depth_rate"
        ][-2:]
    if config["decoder"] == "transformer":
        config["decoder_conf"] |= TINY | {"attention_heads": 2}
    config["token_list"] = config["token_list"][:40] + config["token_list"][40:][-1:]
    config["bpemodel"] = str(directory / BPE)
    if config["normalize"] == "global_mvn":
        size = config["input_size"] or 80
        np.savez(directory / STATISTICS, count=1, sum=np.zeros(size), sum_square=np.ones(size))
        config["normalize_conf"]["stats_file"] = str(directory / STATISTICS)
    if config["frontend"]:
        config["frontend_conf"]["fs"] = 16000
    return config | {"init": None, "specaug": None}


def test_each_published_config_decodes_or_names_its_missing_package(shared, tmp_path):
    save_plain_recipe(tmp_path)
    paths, refused = sorted(shared.glob("published-configs/*.yaml")), {}
    if not paths:
        pytest.skip("the data directory has no published-configs, with models' config.yaml files")
    for path in paths:
        config = shrink_config(yaml.load(path.read_bytes(), yaml.CSafeLoader), tmp_path)
        (tmp_path / CONFIG).write_text(yaml.safe_dump(config))
        (tmp_path / WEIGHTS).write_bytes(b"")  # what ESPnet cannot build is refused before this
        # A hybrid's CTC head runs without the packages that its decoder needs.
        for changes in ({"decoder": None, "model_conf": {"ctc_weight": 1.0}}, {}):
            with suppress(ImportError, TypeError):
                stock = ASRTask.build_model(Namespace(**config | changes))
                torch.save(stock.state_dict(), tmp_path / WEIGHTS)
        try:
            recognizer = load_model(str(tmp_path)).recognizer()
        except ModelError as error:
            refused[path.name] = str(error)
            continue
        if config["input_size"]:
            transcript = recognizer.transcribe_features(torch.randn(100, config["input_size"]))
        else:
            [transcript] = recognizer.transcribe(SHORT)
        assert isinstance(transcript.text, str)
    assert len(refused) < len(paths)
    for name, message in refused.items():
        missing_package = re.search(r"needs the package (\w+)", message)
        assert (
            not find_spec(missing_package[1])
            if missing_package
            else "takes a transcript" in message
        ), name
