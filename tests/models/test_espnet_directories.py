import shutil
from dataclasses import replace
from pathlib import Path

import jiwer
import numpy as np
import pytest
import torch
import yaml
from espnet2.main_funcs.pack_funcs import pack
from espnet3.utils.task_utils import save_espnet_config
from safetensors.torch import save_file

from espnet_cases import (
    BPE,
    CONFIG,
    EXPERIMENT,
    SPEECH,
    STATISTICS,
    WEIGHTS,
    save_recipe,
    stock_texts,
)
from prob_sparse_conformer.attention.options import PRESETS
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.models.load import load_model
from prob_sparse_conformer.standalone import segmentation
from speech import RATE, SAMPLE_TEXT, make_utterances, texts_of


@pytest.fixture(scope="module")
def trained_recipe(tmp_path_factory):
    return save_recipe(tmp_path_factory.mktemp("recipe"))


@pytest.fixture
def recipe(trained_recipe, tmp_path):
    return shutil.copytree(trained_recipe[0], tmp_path / "moved")


def edit_config(recipe, encoder_conf=None, **settings):
    config = yaml.safe_load((recipe / CONFIG).read_text()) | settings
    config["encoder_conf"] |= encoder_conf or {}
    (recipe / CONFIG).write_text(yaml.safe_dump(config))


def zip_recipe(recipe):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(recipe)
        pack({"asr_model_file": WEIGHTS}, {"asr_train_config": CONFIG}, "a.zip", [STATISTICS, BPE])
    return (recipe / "a.zip").rename(recipe.parent / "a.zip")


def unpack_zoo_archive(recipe):
    shutil.unpack_archive(zip_recipe(recipe), recipe.parent / "zoo")
    return recipe.parent / "zoo"


def make_espnet3_experiment(recipe):
    """Its own function saves the config, and its trainer keeps every average of checkpoints."""
    saved = yaml.safe_load((recipe / CONFIG).read_text())
    (recipe / "data/tokens.txt").write_text("".join(f"{token}\n" for token in saved["token_list"]))
    parts = ("encoder", "frontend", "normalize", "model")
    model = {key: saved[key] for part in parts for key in (part, f"{part}_conf")}
    model |= {"decoder": None, "token_list": "./data/tokens.txt"}
    tokenizer = {"vocab_size": 28, "model_type": "bpe", "save_path": "./data/bpe"}
    (directory := recipe / "exp/training").mkdir()
    task = "espnet3.systems.esp2_asr.task.ASRTask"
    save_espnet_config(task, {"task": task, "model": model, "tokenizer": tokenizer}, directory)
    (recipe / WEIGHTS).rename(directory / "valid.acc.ave_10best.pth")
    (directory / "valid.acc.ave_9best.pth").touch()
    shutil.rmtree(recipe / EXPERIMENT)
    return directory


def make_espnet3_bundle(recipe):
    """What `pack_model` writes. Importing it would need Lightning."""
    directory = make_espnet3_experiment(recipe)
    weights = torch.load(directory / "valid.acc.ave_10best.pth")
    torch.save({"state_dict": weights, "epoch": 3}, directory / "epoch3.ckpt")
    (directory / "valid.acc.ave_10best.pth").write_text("not the one that inference.yaml names")
    (recipe / "conf").mkdir()
    (recipe / "conf/inference.yaml").write_text("model:\n  asr_model_file: ${exp_dir}/epoch3.ckpt")
    confs = {f"{name}_config": f"conf/{name}.yaml" for name in ("training", "inference")}
    (recipe / "meta.yaml").write_text(yaml.safe_dump({"files": {}, "yaml_files": confs}))
    return recipe


def flatten_with_old_names(recipe):
    """Safetensors, no statistics, and a BPE path from another machine."""
    edit_config(recipe, bpemodel="/gone/data/bpe.model")
    weights = torch.load(recipe / WEIGHTS)
    old = {k.replace("embed.out.", "embed.out.0."): v.contiguous() for k, v in weights.items()}
    save_file(old, recipe / "model.safetensors")
    for path in (CONFIG, BPE):
        shutil.move(recipe / path, recipe)
    shutil.rmtree(recipe / "exp")
    return recipe


LAYOUTS = {
    "recipe": lambda recipe: recipe,
    "experiment": lambda recipe: recipe / EXPERIMENT,
    "checkpoint": lambda recipe: recipe / WEIGHTS,
    "model zoo": unpack_zoo_archive,
    "model zoo, zipped": zip_recipe,
    "a zipped directory": lambda recipe: shutil.make_archive(
        recipe, "zip", recipe.parent, recipe.name
    ),
    "espnet3 experiment": make_espnet3_experiment,
    "espnet3 bundle": make_espnet3_bundle,
    "flat": flatten_with_old_names,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_espnets_encoder_output(recipe, trained_recipe, layout):
    recognizer = load_model(str(LAYOUTS[layout](recipe)), "exact").recognizer()
    torch.testing.assert_close(recognizer.encode([SPEECH])[0], trained_recipe[1], atol=1e-4, rtol=0)
    [text] = texts_of(recognizer, [SPEECH])
    assert text and "▁" not in text


def test_preset_and_settings_override_stored_options(recipe):
    def load_options(*arguments):
        return load_model(str(recipe), *arguments).encoder.options

    default = PRESETS["default"].resolve(256)
    assert load_options() == default
    edit_config(recipe, {"lazy": "value"}, encoder="prob_sparse_conformer")
    assert load_options() == replace(default, lazy="value")
    assert load_options(None, {"near_frames": 4}) == replace(default, lazy="value", near_frames=4)
    assert load_options("default", {"near_frames": 4}) == replace(default, near_frames=4)
    edit_config(recipe, {"selfattention_layer_type": "prob_sparse"}, encoder="conformer")
    assert load_options() == replace(default, lazy="value", share_layers=1)


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("encoder.encoders.1.self_attn.linear_q.weight", None),
        ("normalize.mean", None),
        ("ctc.ctc_lo.bias", None),
        ("ctc.ctc_lo.bias", torch.zeros(3)),
        ("encoder.encoders.2.norm_ff.weight", torch.zeros(16)),
    ],
)
def test_missing_reshaped_or_unexpected_key_is_named(recipe, key, value):
    weights = torch.load(recipe / WEIGHTS) | {key: value}
    torch.save({k: v for k, v in weights.items() if v is not None}, recipe / WEIGHTS)
    with pytest.raises(ModelError, match=f"{WEIGHTS.name} does not fit.*{key}"):
        load_model(str(recipe))


@pytest.mark.parametrize(
    ("path", "content", "message"),
    [
        (CONFIG, None, "has no config.yaml"),
        (CONFIG, b"a: [", "cannot read .*config.yaml"),
        (CONFIG, b"", "config.yaml holds no settings"),
        (BPE, None, "names data/bpe/bpe.model, which is missing"),
        (BPE, b"junk", "bpe.model"),
        (WEIGHTS, None, "1epoch.pth is damaged"),
        (WEIGHTS, b"PK\x03\x04 cut short", "ave.pth is damaged"),
        (WEIGHTS, b"version https://git-lfs.github.com/spec/v1", "ave.pth is not a checkpoint"),
    ],
)
def test_missing_or_damaged_file_is_named(recipe, path, content, message):
    (recipe / path).unlink()
    if content is not None:
        (recipe / path).write_bytes(content)
    with pytest.raises(ModelError, match=message):
        load_model(str(recipe))


def test_missing_or_ambiguous_checkpoint_raises(recipe):
    (recipe / WEIGHTS).rename(recipe / EXPERIMENT / "2epoch.pth")
    with pytest.raises(ModelError, match=r"name the model that you mean: .*1epoch.*2epoch"):
        load_model(str(recipe))
    for path in recipe.rglob("*.pth"):
        path.unlink()
    with pytest.raises(ModelError, match=r"has no weights.*model\.pth"):
        load_model(str(recipe))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"encoder": "branchformer"}, "encoder is branchformer; it must be one of: conformer"),
        ({"frontend": "mfcc"}, "cannot build `frontend: mfcc`.*sliding_window"),
        ({"preencoder": "linear"}, "cannot build `preencoder: linear`.*input_size"),
        ({"src_token_list": ["a"]}, "translates.*st_inference"),
        ({"token_list": ["<blank>", "<sop>"]}, "takes a prompt.*s2t_inference"),
        ({"frontend_conf": {"n_mel": 80}}, "n_mel"),
        ({"frontend_conf": {"n_mels": "80"}}, "frontend_conf.n_mels is the text '80'"),
        ({"model_conf": {"ctc_weight": "0.3"}}, "model_conf.ctc_weight is the text"),
        ({"model_conf": {"ctc_weight": None}}, "ctc_weight must be a number"),
        ({"speech_volume_normalize": "0.3"}, "speech_volume_normalize must be a number"),
        ({"encoder_conf": {"sparse_rate": "0.5"}}, "encoder_conf.sparse_rate is the text"),
        ({"frontend_conf": {"n_fft": [1]}}, "frontend_conf.n_fft must be a whole number"),
        ({"normalize_conf": [1]}, r"normalize_conf must hold settings .* not \[1\]"),
        ({"token_list": ["<blank>", False]}, "token 1 is False, not text"),
        ({"token_list": 28}, "has no token_list"),
    ],
)
def test_unsupported_setting_is_named(recipe, settings, message):
    edit_config(recipe, **settings)
    with pytest.raises(ModelError, match=message):
        load_model(str(recipe))


def test_numeric_strings_that_the_toolkits_accept_are_parsed(recipe):
    edit_config(recipe, {"sparse_rate": "5e-1"}, frontend_conf={"fs": "16000"})
    model = load_model(str(recipe))
    assert (model.encoder.options.sparse_rate, model.features.sample_rate) == (0.5, 16000)


def test_damaged_archive_is_named(recipe):
    archive = zip_recipe(recipe)
    archive.write_bytes(archive.read_bytes()[:1000])
    with pytest.raises(ModelError, match=r"cannot unpack .*a\.zip"):
        load_model(str(archive))


def test_pickle_and_yaml_payloads_are_not_executed(recipe):
    class MakesAFile:
        def __reduce__(self):
            return Path.touch, (recipe / "ran",)

    torch.save({"weight": MakesAFile()}, recipe / WEIGHTS)
    with pytest.raises(ModelError, match="could run code"):
        load_model(str(recipe))
    (recipe / CONFIG).write_text(f"a: !!python/object/apply:os.mkdir ['{recipe}/ran']")
    with pytest.raises(ModelError, match="cannot read"):
        load_model(str(recipe))
    assert not (recipe / "ran").exists()


def test_sliced_features_match_the_frontend(recipe):
    features = load_model(str(recipe)).features
    for length in (20 * RATE, 20 * RATE + 77, 35 * RATE):
        samples = torch.tensor(np.resize(SPEECH, length))
        whole, _ = features.normalize(*features.frontend(samples[None], torch.tensor([length])))
        torch.testing.assert_close(features(samples), whole[0])


def test_features_of_an_hour_fit_in_memory(recipe):
    """ESPnet's own frontend and normalisation ask for over 100 GB."""
    features = load_model(str(recipe)).features
    assert features(torch.zeros(3600 * RATE)).shape == (3600 * RATE // 128 + 1, 80)


def test_transducer_text_matches_speech2text(tiny_models):
    directory, (waveforms, _) = tiny_models / "transducer-latest", make_utterances(4)
    expected = stock_texts(
        directory / "config.yaml", directory / "model.pth", waveforms, beam_size=1
    )
    assert texts_of(load_model(str(directory), "exact").recognizer(), waveforms) == expected


def test_beam_text_matches_speech2text(tiny_models):
    directory, waveforms = tiny_models / "hybrid-legacy", [SPEECH[: 3 * RATE]]
    expected = stock_texts(
        directory / "config.yaml", directory / "model.pth", waveforms, beam_size=10
    )
    assert texts_of(load_model(str(directory), "exact").recognizer("beam"), waveforms) == expected


@pytest.mark.parametrize(
    ("name", "decoder"),
    [("transducer-latest", "transducer"), ("transducer-latest", "ctc"), ("hybrid-legacy", "beam")],
)
def test_word_times_follow_the_speech_across_cuts(tiny_models, monkeypatch, name, decoder):
    monkeypatch.setattr(segmentation, "WHOLE_SECONDS", 12)
    monkeypatch.setattr(segmentation, "SEGMENT_SECONDS", 8)
    pause = np.random.default_rng(0).normal(0, 1e-3, 2 * RATE).astype(np.float32)
    recognizer = load_model(str(tiny_models / name)).recognizer(decoder)
    [transcript] = recognizer.transcribe([np.concatenate([SPEECH, pause, SPEECH])])
    seconds = len(SPEECH) / RATE
    for start in (0, seconds + 2):
        words = [w for w in transcript.words if start <= w.start < w.end <= start + seconds + 0.3]
        assert jiwer.cer(SAMPLE_TEXT, " ".join(word.text for word in words)) < 0.25
        assert words[0].start < start + 0.5 and words[-1].end > start + seconds - 0.7


def test_speech_volume_normalize_scales_as_asr_inference_does(recipe):
    from espnet2.train.preprocessor import CommonPreprocessor

    preprocess = CommonPreprocessor(train=False, speech_volume_normalize=0.3)
    scaled = torch.from_numpy(preprocess("key", {"speech": SPEECH})["speech"])
    expected = load_model(str(recipe)).features(scaled)
    edit_config(recipe, speech_volume_normalize=0.3)
    actual = load_model(str(recipe)).features(torch.from_numpy(SPEECH))
    torch.testing.assert_close(actual, expected, atol=0.01, rtol=0)
