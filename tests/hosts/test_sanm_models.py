"""Whole Paraformer, SeACo and SenseVoice models against stock FunASR."""

import functools
import json
import re

import numpy as np
import pytest
import torch
import yaml
from funasr.bin import train

from converted_cases import auto_model
from funasr_cases import PIECES
from prob_sparse_conformer import load
from prob_sparse_conformer.audio import Sound
from prob_sparse_conformer.engine import heads
from prob_sparse_conformer.engine.cpu.checked import CheckedLayer
from prob_sparse_conformer.evaluation.stock import build_stock_recognizer
from prob_sparse_conformer.models.load import load_model
from prob_sparse_conformer.standalone.rows import format_row
from sanm_cases import CONFIGS, PUNCTUATION, SPEAKER, save_model
from speech import RATE, SAMPLE, say

CLIP = say()[0]
FP32 = {"precision": "fp32"}


@pytest.fixture(scope="module")
def get_saved_model(tmp_path_factory):
    """A directory, and stock FunASR running it."""

    @functools.cache
    def save(name):
        directory = tmp_path_factory.mktemp(name)
        return directory, save_model(directory, CONFIGS[name])

    return save


def load_sparse(directory, name, **options):
    encoder = "prob_sparse_sense_voice" if name == "sense_voice" else "prob_sparse_sanm"
    return auto_model(directory, encoder=encoder, **options)


def generate_results(auto, source, **options):
    return [result | {"key": ""} for result in auto.generate(source, **options)]


def remove_tags(text):
    return " ".join(re.sub(r"<\|.*?\|>", "", text).split())


@pytest.mark.parametrize(
    ("name", "variants"),
    [
        ("paraformer", [{}, {"pred_timestamp": True}]),
        ("seaco", [{}, {"hotword": "你 好"}]),
        ("sense_voice", [{}, {"language": "zh"}, {"use_itn": True}, {"output_timestamp": True}]),
    ],
)
def test_auto_model_matches_stock_under_each_option(get_saved_model, name, variants):
    directory, stock = get_saved_model(name)
    auto = load_sparse(directory, name, encoder_conf=FP32)
    expected = [generate_results(stock, CLIP, **options) for options in variants]
    assert [generate_results(auto, CLIP, **options) for options in variants] == expected
    assert all(results != expected[0] for results in expected[1:])
    assert ("timestamp" in expected[0][0]) == (name == "seaco")


@pytest.mark.parametrize("name", CONFIGS)
def test_load_gives_the_stock_text(get_saved_model, name):
    directory, stock = get_saved_model(name)
    transcriber = load(directory, device="cpu", **FP32)
    transcript, empty, long = transcriber.transcribe([CLIP, CLIP[:100], np.tile(CLIP, 8)])
    expected = remove_tags(stock.generate(CLIP)[0]["text"])
    assert transcript.text.replace(" ", "") == expected.replace(" ", "") != empty.text == ""
    starts = [word.start for word in long.words]
    assert starts == sorted(starts) and 40 < long.words[-1].end <= 8 * len(CLIP) / RATE + 0.06
    decoder = next(iter(transcriber.model.decoders))
    [baseline] = build_stock_recognizer(transcriber.model, decoder, {}).transcribe(
        [Sound(CLIP, RATE)]
    )
    assert baseline.text.replace(" ", "") == expected.replace(" ", "")


def test_sense_voice_tags_are_fields_and_follow_the_language(get_saved_model):
    model = load_model(str(get_saved_model("sense_voice")[0]), "exact")
    for language, tag in (("zh", "zh"), ("auto", "en")):
        [transcript] = model.with_language(language).recognizer().transcribe(CLIP)
        assert transcript.tags == {"language": tag, "emotion": "HAPPY", "event": "Speech"}
        assert transcript.text and "<|" not in transcript.text
        assert json.loads(format_row("key", transcript, 1.0))["language"] == tag


@pytest.mark.parametrize("name", ["paraformer", "sense_voice"])
def test_padded_batch_gives_each_segment_its_own_result(get_saved_model, name):
    directory, stock = get_saved_model(name)
    segments = [CLIP[:RATE], CLIP, CLIP[RATE : 3 * RATE]]
    auto = load_sparse(directory, name, encoder_conf=FP32)
    assert generate_results(auto, segments, batch_size=3) == generate_results(stock, segments)


def test_vad_model_gives_the_stock_text_and_timestamps(get_saved_model):
    directory, options = get_saved_model("seaco")[0], {"vad_model": "silero-vad"}
    stock = auto_model(directory, frontend_conf={"dither": 0.0}, **options)
    auto = load_sparse(directory, "seaco", encoder_conf=FP32, **options)
    recording = np.concatenate([CLIP[: 2 * RATE], np.zeros(2 * RATE, np.float32), CLIP[:RATE]])
    [result] = generate_results(auto, recording)
    assert [result] == generate_results(stock, recording) and result["timestamp"][-1][0] > 4000


def save_helper_model(directory, config):
    """An untrained punctuation or speaker model."""
    directory.mkdir()
    if "tokenizer" in config:
        (directory / "tokens.json").write_text(json.dumps(PIECES))
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    torch.save({}, directory / "model.pt")
    torch.save(auto_model(directory).model.state_dict(), directory / "model.pt")
    return str(directory)


def test_punctuation_and_speaker_models_give_the_stock_sentences(get_saved_model, tmp_path):
    directory, options = get_saved_model("seaco")[0], {"vad_model": "silero-vad"}
    options["punc_model"] = save_helper_model(tmp_path / "punctuation", PUNCTUATION)
    options["spk_model"] = save_helper_model(tmp_path / "speaker", SPEAKER)
    stock = auto_model(directory, frontend_conf={"dither": 0.0}, **options)
    auto = load_sparse(directory, "seaco", encoder_conf=FP32, **options)
    [result] = generate_results(auto, CLIP[: 2 * RATE])
    assert [result] == generate_results(stock, CLIP[: 2 * RATE])
    assert "spk" in result["sentence_info"][0]
    assert type(auto.punc_model.encoder) is type(stock.punc_model.encoder)


def test_sense_voice_training_step_gives_the_stock_loss_and_gradients(get_saved_model):
    directory = get_saved_model("sense_voice")[0]
    features, lengths, results = torch.randn(2, 30, 560), torch.tensor([30, 21]), []
    labels = torch.randint(3, 40, (2, 9))
    for auto in (auto_model(directory), load_sparse(directory, "sense_voice")):
        network = auto.model  # in eval mode, since the two draw their dropout differently
        network.textnorm_int_dict = dict.fromkeys(range(40), 15)  # its keys are the real tokens
        loss = network(features, lengths.clone(), labels, torch.tensor([9, 7]))[0]
        results.append([loss, *torch.autograd.grad(loss, list(network.parameters()))])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_trainer_fine_tunes_a_stock_checkpoint(get_saved_model, root, tmp_path, monkeypatch):
    monkeypatch.setattr(train, "SummaryWriter", lambda directory: None)  # FunASR never closes it
    directory, stock = get_saved_model("paraformer")
    row = {"key": "a", "source": str(SAMPLE), "source_len": 90, "target": "你 好", "target_len": 2}
    (tmp_path / "data.jsonl").write_text(json.dumps(row))
    config = yaml.safe_load((root / "conf/funasr/finetune.yaml").read_text())
    config["dataset_conf"]["num_workers"] = 0
    config["train_conf"] |= {"max_epoch": 1, "avg_nbest_model": 1}
    config |= {f"{part}_data_set_list": f"{tmp_path}/data.jsonl" for part in ("train", "valid")}
    config |= {"model": str(directory), "encoder": "prob_sparse_sanm", "output_dir": str(tmp_path)}
    config |= {"device": "cpu", "ncpu": 1, "disable_update": True}
    train.main(**train.download_model(is_training=True, **config))  # as its command line does
    before, after = stock.model.state_dict(), torch.load(tmp_path / "model.pt")["state_dict"]
    assert list(after) == list(before)
    key = "encoder.encoders0.0.self_attn.fsmn_block.weight"
    assert 0 < (after[key] - before[key]).abs().max() < 1e-4  # one small step, not a restart
    assert load(tmp_path, device="cpu").transcribe(CLIP).text


@pytest.mark.parametrize("name", ["paraformer", "sense_voice"])
def test_heads_run_in_checked_int8(get_saved_model, name, monkeypatch):
    monkeypatch.setattr(heads, "MIN_PACKED_WEIGHTS", 1)
    directory, int8 = get_saved_model(name)[0], {"precision": "int8"}
    auto, model = (
        load_sparse(directory, name, encoder_conf=int8),
        load_model(str(directory), None, int8),
    )
    auto.generate(CLIP), model.recognizer().transcribe(CLIP)
    torch.testing.assert_close(auto.model.encoder.probe_features, model.encoder.probe_features)
    module = auto.model.decoder if name == "paraformer" else auto.model.ctc.ctc_lo
    for head in (module.forward.args[0], *model._packed_heads.values()):
        with torch.no_grad():
            layers = list(head.get_inference_module().modules())
        errors = [layer.error for layer in layers if isinstance(layer, CheckedLayer)]
        assert len(errors) == sum(isinstance(x, torch.nn.Linear) for x in module.modules())
        assert min(errors) > 0


@pytest.mark.parametrize("name", ["paraformer", "sense_voice"])
def test_hotword_steers_a_model_that_has_none_of_its_own(get_saved_model, name):
    auto = load_sparse(get_saved_model(name)[0], name, encoder_conf=FP32)
    plain, phrases = auto.generate(CLIP)[0]["text"], ["气你"]
    if name == "sense_voice":  # its random weights allow only words near those that it writes
        word = max(remove_tags(plain).split(), key=len)
        phrases = [(word[:index] + word[index + 1 :]).title() for index in range(len(word))]
    weight = 7.5 if name == "sense_voice" else 3
    text = auto.generate(CLIP, hotword=phrases, hotword_weight=weight)[0]["text"]
    assert any(phrase in text and phrase not in plain for phrase in phrases)
    assert auto.generate(CLIP)[0]["text"] == plain
