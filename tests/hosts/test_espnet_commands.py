"""ESPnet's own trainer and decoder, unmodified, on the YAMLs in conf/."""

import pytest
import soundfile
import torch
import yaml
from espnet2.bin import asr_inference, asr_train
from espnet2.bin.asr_inference import Speech2Text
from espnet2.tasks.asr import ASRTask, encoder_choices

from prob_sparse_conformer.encoders.conformer import ProbSparseConformerEncoder
from prob_sparse_conformer.engine.drop_in import DropInAttention
from prob_sparse_conformer.errors import ModelError

EXACT = {"sparse_rate": 1.0, "max_context": None}


def run_inference(directory, config, weights, *extra_arguments):
    arguments = ["--asr_train_config", config, "--asr_model_file", weights, "--num_workers", 0]
    arguments += ["--data_path_and_name_and_type", f"{directory}/wav.scp,speech,sound"]
    asr_inference.main(
        [str(word) for word in (*arguments, "--output_dir", directory / "out", *extra_arguments)]
    )
    lines = (directory / "out/1best_recog/text").read_text().splitlines()
    return {line.partition(" ")[0]: line.partition(" ")[2].strip() for line in lines}


def write_edited_config(model, directory, encoder, **encoder_conf):
    config = yaml.safe_load((model / "config.yaml").read_text())
    config["encoder"] = encoder
    config["encoder_conf"].update(encoder_conf)
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    return directory / "config.yaml"


def to_stock_config(config):
    plugin_keys = ("selfattention_layer_type", "dense_below")
    conf = {
        name: value for name, value in config["encoder_conf"].items() if name not in plugin_keys
    }
    return config | {"encoder": "conformer", "encoder_conf": conf}


@pytest.mark.slow
def test_transducer_trains_in_a_subprocess_and_decodes(
    train_arguments, tiny_config, python, root, tmp_path, utterances
):
    config = tiny_config("espnet/train_transducer.yaml")
    arguments = train_arguments(config, "--use_tensorboard", "true")  # as it is by default
    python("-m", "espnet2.bin.asr_train", *arguments, cwd=tmp_path)
    exp = tmp_path / "exp"
    assert yaml.safe_load((exp / "config.yaml").read_text())["encoder"] == "prob_sparse_conformer"
    search = ["--config", root / "conf/espnet/decode_transducer.yaml"]
    texts = run_inference(tmp_path, exp / "config.yaml", exp / "1epoch.pth", *search)
    assert set(texts) == {key for key, *_ in utterances}


@pytest.mark.parametrize("name", ["train_hybrid", "train_layer_type"])
def test_dense_run_resumes_sparse_and_plots_attention(
    name, train_arguments, tiny_config, root, tmp_path, utterances
):
    config, exp = tiny_config(f"espnet/{name}.yaml"), tmp_path / "exp"
    asr_train.main(train_arguments(to_stock_config(config)))
    before = torch.load(exp / "1epoch.pth")
    plots = ["--num_att_plot", 1, "--use_matplotlib", "true"] if name == "train_layer_type" else []
    asr_train.main(train_arguments(config, "--resume", "true", "--max_epoch", 2, *plots))

    after = torch.load(exp / "2epoch.pth")
    assert list(after) == list(before)
    query = "encoder.encoders.0.self_attn.linear_q.weight"
    assert 0 < (after[query] - before[query]).abs().max() < 1e-4  # one small step, not a restart
    assert bool(list(exp.glob("att_ws/*/decoder*.png"))) == bool(plots)
    search = ["--config", root / "conf/espnet/decode_hybrid.yaml", "--maxlenratio", -3]
    assert len(run_inference(tmp_path, exp / "config.yaml", exp / "2epoch.pth", *search)) == 3


def test_trainer_rejects_a_mismatched_checkpoint(train_arguments, tiny_config, tiny_models):
    config = tiny_config("espnet/train_hybrid.yaml")
    with pytest.raises(ModelError, match=r"unexpected keys encoder\.encoders\.2\."):
        asr_train.main(
            train_arguments(config, "--init_param", tiny_models / "hybrid-legacy/model.pth")
        )


@pytest.mark.parametrize("encoder", ["prob_sparse_conformer", "conformer"])
def test_default_config_builds_the_encoder(encoder, monkeypatch):
    monkeypatch.setattr("sys.argv", ["asr_train", "--encoder", encoder])
    config = ASRTask.get_default_config()
    assert encoder_choices.get_class(encoder)(80, **config["encoder_conf"]).output_size() == 256


@pytest.mark.parametrize(
    ("name", "search"), [("transducer-latest", {}), ("hybrid-legacy", {"ctc_weight": 1.0})]
)
def test_exact_speech2text_matches_stock(name, search, tiny_models, utterances, tmp_path):
    model = tiny_models / name
    speech, _ = soundfile.read(utterances[0][1], dtype="float32")

    def recognize(encoder, **conf):
        config = write_edited_config(model, tmp_path, encoder, **conf)
        speech2text = Speech2Text(config, model / "model.pth", beam_size=1, **search)
        return speech2text.asr_model.encoder, speech2text(speech)[0][0]

    _, expected = recognize("conformer")
    assert expected.strip()
    encoder, text = recognize("prob_sparse_conformer", **EXACT)
    assert isinstance(encoder, ProbSparseConformerEncoder) and text == expected
    encoder, text = recognize("conformer", selfattention_layer_type="prob_sparse", **EXACT)
    assert isinstance(encoder.encoders[-1].self_attn, DropInAttention) and text == expected


@pytest.mark.parametrize("batch_size", [1, 2])
def test_five_frame_clip_gives_empty_text(batch_size, tiny_models, utterances, tmp_path):
    model = tiny_models / "hybrid-legacy"
    speech, rate = soundfile.read(utterances[0][1])
    soundfile.write(tmp_path / "short.wav", speech[8000:8700], rate)
    (tmp_path / "wav.scp").write_text(f"short {tmp_path}/short.wav\nwhole {utterances[0][1]}\n")
    config = write_edited_config(model, tmp_path, "prob_sparse_conformer")
    search = ["--beam_size", 2, "--batch_size", batch_size]
    texts = run_inference(tmp_path, config, model / "model.pth", *search)
    assert texts["short"] == "" and texts["whole"]
