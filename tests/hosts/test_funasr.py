"""FunASR's own AutoModel and trainer, unmodified, on the YAMLs in conf/."""

import json
import string

import jiwer
import numpy as np
import pytest
import soundfile
import torch
import yaml
from funasr import AutoModel
from funasr.bin import train
from funasr.register import tables
from funasr.train_utils import trainer_ds

from prob_sparse_conformer.audio.kaldi import read_table
from prob_sparse_conformer.encoders.conformer import ProbSparseConformerEncoder
from prob_sparse_conformer.engine.drop_in import DropInAttention
from prob_sparse_conformer.errors import ModelError, OptionError
from speech import SAMPLE, make_utterances

TOKENS = ["<blank>", "<s>", "</s>", "<unk>", "<space>", "'", *string.ascii_uppercase]
OFFLINE = {"disable_update": True, "disable_pbar": True, "device": "cpu", "ncpu": 1}
INTEGRATIONS = {
    "encoder": {"encoder": "prob_sparse_conformer", "encoder_conf": {}},
    "layer type": {"encoder_conf": {"selfattention_layer_type": "prob_sparse"}},
}
BIAS = "encoder.encoders.1.self_attn.linear_q.bias"


def auto_model(directory, **overrides):
    return AutoModel(model=str(directory), **OFFLINE, **overrides)


def to_stock_config(config):
    plugin_keys = ("selfattention_layer_type", "dense_below")
    conf = {
        name: value for name, value in config["encoder_conf"].items() if name not in plugin_keys
    }
    return config | {"encoder": "ConformerEncoder", "encoder_conf": conf}


def get_loaded_keys(auto, weights):
    state = auto.model.state_dict()
    return {key for key in state if torch.equal(state[key], weights[key])}


@pytest.fixture(params=INTEGRATIONS.values(), ids=INTEGRATIONS)
def integration(request):
    return request.param


@pytest.fixture
def stock_config(tiny_config, tmp_path):
    (tmp_path / "tokens.json").write_text(json.dumps(TOKENS))
    config = to_stock_config(tiny_config("funasr/train_hybrid.yaml"))
    config["tokenizer_conf"]["token_list"] = str(tmp_path / "tokens.json")
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    return config


@pytest.fixture
def dense(stock_config):
    weights = AutoModel(**stock_config, **OFFLINE).model.state_dict()
    return {key: (torch.rand(value.shape) + 2).to(value.dtype) for key, value in weights.items()}


@pytest.fixture
def load(stock_config, tmp_path):
    def load(checkpoint, **overrides):
        torch.save(checkpoint, tmp_path / "model.pt")
        return auto_model(tmp_path, **overrides)

    return load


def rename_keys(weights, old, new):
    return {key.replace(old, new, 1): value for key, value in weights.items()}


@pytest.mark.parametrize("prefix", ["", "module."])
@pytest.mark.parametrize("projection", ["embed.out.0.", "embed.out."])
def test_auto_model_loads_either_toolkits_key_names(integration, load, dense, prefix, projection):
    weights = rename_keys(rename_keys(dense, "embed.out.0.", projection), "", prefix)
    assert get_loaded_keys(load({"state_dict": weights}, **integration), dense) == set(dense)


def test_load_state_dict_accepts_espnet_key_names(integration, load, dense):
    auto = load(dense, **integration)
    doubled = {key: 2 * value for key, value in dense.items()}
    auto.model.load_state_dict(rename_keys(doubled, "embed.out.0.", "embed.out."))
    assert get_loaded_keys(auto, doubled) == set(dense)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({BIAS: None}, f"missing keys {BIAS}"),
        ({BIAS: torch.zeros(9)}, rf"{BIAS} is \[9\], not \[16\]"),
        ({"encoder.encoders.2.norm_ff.bias": torch.zeros(16)}, "unexpected keys encoder.encod"),
    ],
)
def test_auto_model_reports_mismatched_keys(integration, load, dense, change, message):
    weights = {key: value for key, value in (dense | change).items() if value is not None}
    with pytest.raises(ModelError, match=message):
        load(weights, **integration)
    assert get_loaded_keys(load(weights), dense) >= set(dense) - {BIAS}  # stock stays lenient
    with_excludes = load(weights, excludes=",".join(change), **integration)
    assert get_loaded_keys(with_excludes, dense) == set(dense) - set(change)


def test_scope_map_renames_keys(integration, load, dense):
    weights = rename_keys(rename_keys(dense, "embed.out.0.", "embed.out."), "encoder.", "audio.")
    assert get_loaded_keys(load(weights, scope_map="audio.,encoder.", **integration), dense) == set(
        dense
    )


@pytest.mark.parametrize("has_index", [False, True])
def test_directory_without_weights_is_an_error(integration, has_index, stock_config, tmp_path):
    if has_index:
        files = {"config": "config.yaml", "init_param": "model.pt"}
        (tmp_path / "configuration.json").write_text(json.dumps({"file_path_metas": files}))
    with pytest.raises(ModelError, match=r"has no weights.*model\.pt"):
        auto_model(tmp_path, **integration)


def test_nonexistent_init_param_is_an_error(integration, load, dense):
    with pytest.raises(ModelError, match=r"best\.pt does not exist"):
        load(dense, init_param="best.pt", **integration)


@pytest.mark.parametrize(
    "request_",
    [
        {"selfattention_layer_type": "prob_sparse"},
        {"encoder": "prob_sparse_conformer", "sparse_rate": 0.5},
    ],
)
def test_plugin_options_outside_encoder_conf_are_rejected(request_, load, dense):
    with pytest.raises(OptionError, match="move that into encoder_conf"):
        load(dense, **request_)


def test_third_party_encoder_cannot_ignore_the_layer_type(stock_config, monkeypatch):
    def ignore_options(input_size, **conf):
        return tables.encoder_classes["ConformerEncoder"](input_size, 16, num_blocks=1)

    monkeypatch.setitem(tables.encoder_classes, "Lenient", ignore_options)
    with pytest.raises(OptionError, match="does not support prob-sparse attention"):
        AutoModel(**stock_config | INTEGRATIONS["layer type"] | {"encoder": "Lenient"}, **OFFLINE)


@pytest.fixture(scope="module")
def trained_directory(tiny_models, root, tmp_path_factory):
    """An ESPnet model's weights in a FunASR directory. Its features are close enough for words."""
    directory, model = tmp_path_factory.mktemp("funasr"), tiny_models / "hybrid-legacy"
    saved = yaml.safe_load((model / "config.yaml").read_text())
    config = yaml.safe_load((root / "conf/funasr/train_hybrid.yaml").read_text())
    config |= {name: saved[name] for name in ("encoder_conf", "decoder_conf")}
    config["model_conf"] |= {"sos": None, "eos": None}
    (directory / "config.yaml").write_text(yaml.safe_dump(to_stock_config(config)))
    (directory / "tokens.json").write_text(json.dumps(saved["token_list"]))
    weights = torch.load(model / "model.pth")
    torch.save(rename_keys(weights, "embed.out.", "embed.out.0."), directory / "model.pt")
    return directory


def test_exact_auto_model_matches_stock(trained_directory, utterances):
    def recognize(encoder="ConformerEncoder", **conf):
        auto = auto_model(trained_directory, encoder=encoder, encoder_conf=conf, beam_size=2)
        return auto.model.encoder, auto.generate(utterances[0][1])[0]["token"]

    exact = {"sparse_rate": 1.0, "max_context": None}
    _, expected = recognize()
    assert len(expected) > 3
    encoder, tokens = recognize("prob_sparse_conformer", **exact)
    assert isinstance(encoder, ProbSparseConformerEncoder) and tokens == expected
    encoder, tokens = recognize(selfattention_layer_type="prob_sparse", **exact)
    assert isinstance(encoder.encoders[-1].self_attn, DropInAttention) and tokens == expected


def test_stock_hybrid_segments_a_long_recording(trained_directory, tmp_path):
    waveforms, references = make_utterances(14)
    options = {"frontend_conf": {"dither": 0.0}, "beam_size": 2}
    # On these features the model is so unsure that rounding moves its WER more than the cuts do.
    options["encoder_conf"] = {"precision": "fp32"}
    auto = auto_model(trained_directory, encoder="prob_sparse_conformer", **options)
    soundfile.write(tmp_path / "long.wav", np.concatenate(waveforms), 16000)
    files = [str(SAMPLE), str(tmp_path / "long.wav")]
    short, long = auto.generate(files, output_dir=str(tmp_path))
    per_utterance = [result["token"] for result in auto.generate(list(waveforms))]

    def compute_wer(*results):
        text = " ".join("".join(tokens).replace("<space>", " ") for tokens in results)
        return jiwer.wer(" ".join(references), text)

    assert long["key"] == "long" and compute_wer(long["token"]) <= 1.05 * compute_wer(
        *per_utterance
    )
    written = read_table(tmp_path / "1best_recog/text")
    assert written == {"synthetic": short["text"], "long": long["text"]}


def test_model_inference_can_be_called_directly(trained_directory):
    auto = auto_model(
        trained_directory, encoder="prob_sparse_conformer", frontend_conf={"dither": 0}
    )
    expected = auto.generate(str(SAMPLE))
    with torch.no_grad():
        assert auto.model.inference(str(SAMPLE), None, ["synthetic"], **auto.kwargs)[0] == expected
        assert auto.model.inference(str(SAMPLE), key=["synthetic"], **auto.kwargs)[0] == expected


@pytest.mark.parametrize("batch_size", [1, 2])
def test_five_frame_clip_gives_empty_text(batch_size, trained_directory, utterances):
    speech, _ = soundfile.read(utterances[0][1], dtype="float32")
    auto = auto_model(trained_directory, encoder="prob_sparse_conformer", beam_size=2)
    short, full = auto.generate([speech[8000:9100], speech], batch_size=batch_size)
    assert short["text"] == "" and full["text"]


@pytest.fixture
def training(stock_config, utterances, tmp_path):
    """What a run needs beside its YAML."""
    rows = [
        {"key": key, "source": path, "source_len": 200, "target": text, "target_len": len(text)}
        for key, path, text in utterances
    ]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))

    def complete(config, epochs):
        config["tokenizer_conf"] = stock_config["tokenizer_conf"]
        config["dataset_conf"]["num_workers"] = 0
        config["train_conf"] |= {"max_epoch": epochs, "accum_grad": 1, "avg_nbest_model": 1}
        lists = {f"{part}_data_set_list": f"{tmp_path}/data.jsonl" for part in ("train", "valid")}
        return config | lists | OFFLINE | {"output_dir": str(tmp_path / "exp")}

    return complete


@pytest.mark.slow
def test_subprocess_fine_tuning_saves_a_stock_checkpoint(
    training, tiny_config, stock_config, python, tmp_path
):
    stock = AutoModel(**stock_config, **OFFLINE).model
    torch.save(stock.state_dict(), tmp_path / "dense.pt")
    config = training(tiny_config("funasr/train_hybrid.yaml"), epochs=1)
    config["init_param"] = str(tmp_path / "dense.pt")
    config["encoder_conf"] |= {"interctc_layer_idx": [1]}
    (tmp_path / "train.yaml").write_text(yaml.safe_dump(config))
    arguments = ["--config-path", tmp_path, "--config-name", "train.yaml"]
    python("-m", "funasr.bin.train", *arguments, cwd=tmp_path)

    weights = torch.load(tmp_path / "exp/model.pt")["state_dict"]
    assert not torch.equal(weights[BIAS], stock.state_dict()[BIAS])
    stock.load_state_dict(weights, strict=True)
    auto = auto_model(tmp_path / "exp")
    assert isinstance(auto.model.encoder, ProbSparseConformerEncoder)
    assert get_loaded_keys(auto, weights) == set(weights)


@pytest.mark.parametrize("name", ["train_hybrid", "train_layer_type"])
def test_dense_run_resumes_sparse(name, training, tiny_config, tmp_path, monkeypatch):
    # FunASR never closes its TensorBoard log, which would then print errors as pytest exits.
    monkeypatch.setattr(train, "SummaryWriter", lambda directory: None)
    config, checkpoint = tiny_config(f"funasr/{name}.yaml"), tmp_path / "exp/model.pt"
    train.main(**training(to_stock_config(config), epochs=1))
    before = torch.load(checkpoint)["state_dict"]
    train.main(**training(config, epochs=2))
    after = torch.load(checkpoint)["state_dict"]
    assert list(after) == list(before)
    for key in (BIAS, "encoder.embed.out.0.weight"):
        assert 0 < (after[key] - before[key]).abs().max() < 1e-4  # one small step, not a restart

    config["encoder_conf"]["num_blocks"] = 3
    with pytest.raises(ModelError, match=r"missing keys encoder\.encoders\.2\."):
        train.main(**training(config, epochs=3))


def test_deepspeed_trainer_checks_the_resumed_checkpoint(integration, load, dense, tmp_path):
    model = load(dense, **integration).model
    del dense[BIAS]
    torch.save({"state_dict": rename_keys(dense, "", "module.")}, tmp_path / "model.pt")
    trainer = trainer_ds.Trainer(output_dir=str(tmp_path))
    with trainer.writer, pytest.raises(ModelError, match=f"missing keys {BIAS}$"):
        trainer.resume_checkpoint(model=model)
