import json

import numpy as np
import pytest
import torch
import yaml

from converted_cases import auto_model, generated_texts
from decoding_cases import ForceToken
from funasr_cases import HYBRID, PIECES, TRANSDUCER, save_model
from prob_sparse_conformer.audio import read_audio
from prob_sparse_conformer.conversion.convert import convert_model
from prob_sparse_conformer.decoding.options import DecodingOptions
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.models.load import load_model
from speech import RATE, SAMPLE, texts_of

SPEECH = read_audio(SAMPLE, RATE)[: 2 * RATE]


@torch.no_grad()
def encode_with_stock(stock):
    features = stock.kwargs["frontend"](torch.tensor(SPEECH)[None], torch.tensor([len(SPEECH)]))
    return stock.model.encode(*features)[0][0]


@pytest.mark.parametrize("config", [HYBRID, TRANSDUCER], ids=["hybrid", "transducer"])
def test_encoder_output_matches_funasr_without_dither(tmp_path, config):
    stock = save_model(tmp_path, config)
    recognizer = load_model(str(tmp_path), "exact").recognizer()
    first, second = (recognizer.encode([SPEECH])[0] for _ in range(2))
    torch.testing.assert_close(first, encode_with_stock(stock), atol=1e-4, rtol=0)
    assert torch.equal(first, second)
    assert len(first) * recognizer.frame_seconds == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize(("decoder", "batch_size"), [("ctc", 2), ("beam", 1)])
def test_text_matches_auto_model(tmp_path, decoder, batch_size):
    """FunASR picks its decoder by the batch size."""
    stock = save_model(tmp_path, HYBRID)
    expected = stock.generate([SPEECH] * batch_size, batch_size=batch_size)[0]["text"]
    assert expected
    assert texts_of(load_model(str(tmp_path), "exact").recognizer(decoder), [SPEECH]) == [expected]


@torch.no_grad()
def test_transducer_tokens_are_the_argmax_of_funasrs_modules(tmp_path):
    stock = save_model(tmp_path, TRANSDUCER)
    recognizer = load_model(str(tmp_path), "exact").recognizer()
    tokens = recognizer.decode([SPEECH], recognizer.options)[0][0].tokens
    assert tokens
    predicted = stock.model.decoder(torch.tensor([[0, *(token.id for token in tokens)]]), None)[0]
    for frame, encoded in enumerate(encode_with_stock(stock)):
        before = sum(token.start < frame for token in tokens)
        emitted = next((token.id for token in tokens if token.start == frame), 0)
        assert stock.model.joint_network(encoded, predicted[before]).argmax() == emitted


def test_configuration_json_names_the_files(tmp_path):
    save_model(tmp_path, HYBRID)
    expected = load_model(str(tmp_path)).recognizer().transcribe([SPEECH])
    for name in ("model.pt", "config.yaml", "am.mvn", "tokens.json"):
        (tmp_path / name).rename(tmp_path / f"my_{name}")
    named = {
        "init_param": "my_model.pt",
        "config": "my_config.yaml",
        "tokenizer_conf": {"token_list": "my_tokens.json"},
        "frontend_conf": {"cmvn_file": "my_am.mvn"},
    }
    (tmp_path / "configuration.json").write_text(json.dumps({"file_path_metas": named}))
    assert load_model(str(tmp_path)).recognizer().transcribe([SPEECH]) == expected

    for name in ("my_am.mvn", "my_tokens.json", "my_model.pt", "my_config.yaml"):
        (tmp_path / name).unlink()
        with pytest.raises(ModelError, match=name):
            load_model(str(tmp_path))


def test_sliced_stacked_features_match_the_frontend(tmp_path):
    save_model(tmp_path, HYBRID)
    features = load_model(str(tmp_path)).features
    for length in (10 * RATE, 22 * RATE + 500):
        samples = torch.tensor(np.resize(SPEECH, length))
        whole, _ = features.frontend(samples[None], torch.tensor([length]))
        torch.testing.assert_close(features(samples), whole[0])


def test_file_that_the_index_omits_is_not_read(tmp_path):
    save_model(tmp_path, HYBRID)
    named = {"init_param": "model.pt", "config": "config.yaml"}
    named["tokenizer_conf"] = {"token_list": "tokens.json"}
    (tmp_path / "configuration.json").write_text(json.dumps({"file_path_metas": named}))
    assert auto_model(tmp_path).kwargs["frontend"].cmvn is None
    assert load_model(str(tmp_path)).features.frontend.cmvn is None


SANM = {"output_size": 16, "sanm_shfit": 0, "selfattention_layer_type": "sanm"}
OLD = {"model": "asr", "encoder": "conformer", "frontend": "wav_frontend", "token_list": ["a"]}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (
            HYBRID | {"model": "Paraformer", "encoder_conf": SANM},
            "SANM.* `encoder: prob_sparse_sanm`",
        ),
        (
            HYBRID | {"model": "SenseVoiceSmall", "encoder_conf": SANM | {"tp_blocks": 2}},
            "SenseVoiceSmall model .* `encoder: prob_sparse_sense_voice`",
        ),
        (HYBRID | {"model": "ParaformerStreaming"}, "ParaformerStreaming model, and streaming"),
        (OLD, r"FunASR 0\.x\. Download a revision"),
        (HYBRID | {"encoder_conf": [1]}, "encoder_conf must hold settings"),
    ],
)
def test_unsupported_architecture_is_refused_by_name(tmp_path, config, message):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    (tmp_path / ("model.pb" if config is OLD else "model.pt")).touch()
    if config is OLD:
        (tmp_path / "configuration.json").write_text('{"model": {"am_model_name": "model.pb"}}')
    with pytest.raises(ModelError, match=message):
        load_model(str(tmp_path))
    with pytest.raises(ModelError, match=message):
        auto_model(tmp_path, encoder="prob_sparse_conformer")


@pytest.mark.parametrize(
    ("decoder", "predictor", "ctc_weight"),
    [("ParaformerSANDecoder", "CifPredictor", 0.3), ("ParaformerSANMDecoder", "CifPredictorV2", 0)],
)
def test_conformer_paraformer_matches_auto_model(tmp_path, decoder, predictor, ctc_weight):
    config = HYBRID | {"model": "Paraformer", "model_conf": {"ctc_weight": ctc_weight}}
    config |= {"decoder": decoder, "predictor": predictor}
    config["decoder_conf"] = HYBRID["decoder_conf"] | (
        {"att_layer_num": 1} if not ctc_weight else {}
    )
    config["predictor_conf"] = {"idim": 16, "l_order": 1, "r_order": 1, "tail_threshold": 0.45}
    expected = generated_texts(save_model(tmp_path, config), SPEECH)
    assert all(expected)
    plugin_model = auto_model(
        tmp_path, encoder="prob_sparse_conformer", frontend_conf={"dither": 0.0}
    )
    assert generated_texts(plugin_model, SPEECH) == expected
    model = load_model(str(tmp_path), "exact")
    assert texts_of(model.recognizer(), [SPEECH]) == expected
    [long] = model.recognizer().transcribe(np.tile(SPEECH, 22))
    starts = [word.start for word in long.words]
    assert starts == sorted(starts) and 40 < long.words[-1].end <= 44.1
    hooked = DecodingOptions(score_hook=ForceToken(PIECES.index("好")))
    assert set(model.recognizer().transcribe(SPEECH, hooked)[0].text) == {"好"}
    with pytest.raises(ModelError, match=r"convert takes .* a Paraformer's decoder"):
        model.require_convertible("convert")


def test_attention_only_model_matches_auto_model(tmp_path):
    options = {"beam_size": 3, "decoding_ctc_weight": 0.0}
    stock = save_model(tmp_path, HYBRID | {"model_conf": {"ctc_weight": 0.0}})
    expected = stock.generate(SPEECH, **options)[0]["text"]
    model = load_model(str(tmp_path), "exact")
    recognizer = model.recognizer("beam", DecodingOptions(toolkit_options=options))
    assert texts_of(recognizer, [SPEECH]) == [expected]


def test_convert_keeps_the_attention_decoders_start_and_end_symbols(tmp_path):
    (source := tmp_path / "source").mkdir()
    expected = generated_texts(save_model(source, HYBRID), SPEECH)
    convert_model(str(source), tmp_path / "converted", "funasr", "exact")
    model = load_model(str(tmp_path / "converted"))
    assert model.sentence_ends == (1, 2)
    assert texts_of(model.recognizer("beam"), [SPEECH]) == expected


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("tokens.json", "[1]", "token 0 is 1"),
        ("tokens.json", "{}", "no token_list"),
        ("am.mvn", "", "must hold 560 shifts"),
        ("am.mvn", "\n", "no blank line"),
    ],
)
def test_file_with_invalid_content_is_named(tmp_path, name, text, message):
    save_model(tmp_path, HYBRID)
    (tmp_path / name).write_text(text)
    with pytest.raises(ModelError, match=rf"{name}.*{message}"):
        load_model(str(tmp_path))
