"""What must work on every release of either toolkit. CI also runs this file on the oldest."""

import json
import logging
import re
import shutil
from importlib.util import find_spec

import pytest
import soundfile
import torch
import yaml

from prob_sparse_conformer.audio.kaldi import read_table
from prob_sparse_conformer.cli import main
from prob_sparse_conformer.decoding.options import BEAM_SIZE
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.modeling.checkpoint import to_legacy_key
from prob_sparse_conformer.models.load import load_model
from speech import RATE, SAMPLE, SAMPLE_TEXT, TINY_MODELS, make_recording, say

espnet = pytest.mark.skipif(not find_spec("espnet2"), reason="ESPnet is not installed")
funasr = pytest.mark.skipif(not find_spec("funasr"), reason="FunASR is not installed")

ESPNET_MODELS = ("transducer-latest", "hybrid-legacy")
PARTS = ("frontend", "normalize", "encoder", "decoder", "model")
OFFLINE = {"disable_update": True, "disable_pbar": True, "device": "cpu", "ncpu": 1}
EXACT = {"sparse_rate": 1.0, "max_context": None}
QUERY = "encoder.encoders.0.self_attn.linear_q.weight"
JOINT_BIAS = "joint_network.lin_dec.bias"
ALWAYS_LOADED = {
    "",
    ".errors",
    ".hosts",
    ".hosts.hook",
    ".hosts.adapter",
    ".hosts.patching",
    ".models",
    ".models.registry",
}


@pytest.fixture(params=["encoder", "layer type"])
def integration(request):
    return request.param


def select_plugin(integration, config):
    """Change a stock config as a user would, with sparse attention from the first frame."""
    conf = config["encoder_conf"] | {"dense_below": 0}
    if integration == "encoder":
        return config | {"encoder": "prob_sparse_conformer", "encoder_conf": conf}
    return config | {"encoder_conf": conf | {"selfattention_layer_type": "prob_sparse"}}


def get_plugin_log_lines(caplog):
    return [line for line in caplog.messages if "Prob-sparse attention is in use" in line]


def run_transcribe(directory, capsys, *options):
    capsys.readouterr()
    assert main(["transcribe", str(SAMPLE), "--model", str(directory), *options]) == 0
    return capsys.readouterr().out.strip()


def write_espnet_model(directory, name, integration=None, **changed_weights):
    """Copy a tiny model. Its config loses the options that only the newest ESPnet has."""
    config = yaml.safe_load((TINY_MODELS / name / "config.yaml").read_text())
    config["preprocessor_conf"] = {}
    (directory / "config.yaml").write_text(
        yaml.safe_dump(select_plugin(integration, config) if integration else config)
    )
    weights = torch.load(TINY_MODELS / name / "model.pth", weights_only=True) | changed_weights
    torch.save({key: x for key, x in weights.items() if x is not None}, directory / "model.pth")
    return directory / "config.yaml", directory / "model.pth"


def write_funasr_model(directory, root, **changed_weights):
    """A tiny model's weights in a stock FunASR directory. FunASR's features garble its text."""
    saved = yaml.safe_load((TINY_MODELS / "hybrid-legacy/config.yaml").read_text())
    config = yaml.safe_load((root / "conf/funasr/train_hybrid.yaml").read_text())
    config |= {name: saved[name] for name in ("encoder_conf", "decoder_conf")}
    config["encoder"] = "ConformerEncoder"
    config["model_conf"] |= {"sos": None, "eos": None}
    config["frontend_conf"] |= {"dither": 0.0}
    config["tokenizer_conf"]["token_list"] = str(directory / "tokens.json")
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    (directory / "tokens.json").write_text(json.dumps(saved["token_list"]))
    weights = torch.load(TINY_MODELS / "hybrid-legacy/model.pth", weights_only=True)
    weights = {to_legacy_key(key): x for key, x in (weights | changed_weights).items()}
    torch.save(weights, directory / "model.pt")
    return config


def get_spelled_text(auto_model):
    return "".join(auto_model.generate(str(SAMPLE))[0]["token"]).replace("<space>", " ")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("toolkit", "program"),
    [
        pytest.param(
            "espnet",
            "from espnet2.bin.asr_inference import Speech2Text\n"
            "Speech2Text('config.yaml', 'model.pth', beam_size=1)(speech)",
            marks=espnet,
        ),
        pytest.param(
            "funasr",
            "from funasr import AutoModel\n"
            f"AutoModel(model='.', beam_size=1, **{OFFLINE}).generate(speech)",
            marks=funasr,
        ),
    ],
    ids=["espnet", "funasr"],
)
def test_stock_program_imports_only_the_hook_and_its_adapter(
    toolkit, program, python, root, tmp_path
):
    if toolkit == "funasr":
        write_funasr_model(tmp_path, root)
    else:
        write_espnet_model(tmp_path, "hybrid-legacy")
    start = f"""import soundfile, sys
speech = soundfile.read({str(SAMPLE)!r}, {RATE}, dtype="float32")[0]"""
    end = f"""adapter = sys.modules["prob_sparse_conformer.hosts.{toolkit}.adapter"].adapter
assert not adapter.patch_errors, adapter.patch_errors
print(*(name for name in sys.modules if name.startswith("prob_sparse_conformer")))"""
    printed = python("-c", f"{start}\n{program}\n{end}", cwd=tmp_path).splitlines()[-1]
    loaded = {name.removeprefix("prob_sparse_conformer") for name in printed.split()}
    assert loaded == ALWAYS_LOADED | {f".hosts.{toolkit}", f".hosts.{toolkit}.adapter"}


@espnet
@pytest.mark.parametrize("name", ESPNET_MODELS)
def test_espnet_fine_tunes_and_decodes(integration, name, train_arguments, tmp_path, caplog):
    from espnet2.bin import asr_train
    from espnet2.bin.asr_inference import Speech2Text

    config_file, start = write_espnet_model(tmp_path, name, integration)
    saved = yaml.safe_load(config_file.read_text())
    keys = [*PARTS, *(f"{part}_conf" for part in PARTS), "joint_net_conf"]
    config = {key: saved[key] for key in keys if saved.get(key)}
    config |= {"optim": "adam", "optim_conf": {"lr": 1e-5}, "batch_type": "sorted"}
    with caplog.at_level(logging.INFO):
        asr_train.main(train_arguments(config, "--init_param", start))
    [line] = get_plugin_log_lines(caplog)
    assert "sparse_rate=0.125" in line and "dense_below=0" in line

    trained = tmp_path / "exp/1epoch.pth"
    before, after = (torch.load(path, weights_only=True)[QUERY] for path in (start, trained))
    assert 0 < (after - before).abs().max() < 1e-4
    speech, _ = say()
    sparse = Speech2Text(tmp_path / "exp/config.yaml", trained, beam_size=4)
    assert sparse(speech)[0][0].strip() == SAMPLE_TEXT
    stock = Speech2Text(write_espnet_model(tmp_path, name)[0], trained, beam_size=4)
    assert stock(speech)[0][0].strip() == SAMPLE_TEXT


@espnet
@pytest.mark.parametrize("name", ESPNET_MODELS)
def test_speech2text_loads_old_and_new_key_names(integration, name, tmp_path):
    from espnet2.bin.asr_inference import Speech2Text

    config_file, model_file = write_espnet_model(tmp_path, name, integration)
    weights = torch.load(model_file, weights_only=True)
    for rename in (str, to_legacy_key):
        torch.save({rename(key): value for key, value in weights.items()}, model_file)
        actual = Speech2Text(config_file, model_file, beam_size=4)(say()[0])
        assert actual[0][0].strip() == SAMPLE_TEXT


@espnet
@pytest.mark.slow
def test_inference_command_segments_as_speech2text_does(python, tmp_path):
    from espnet2.bin.asr_inference import Speech2Text

    config_file, model_file = write_espnet_model(tmp_path, "hybrid-legacy", "encoder")
    speech, text = make_recording(45)
    soundfile.write(tmp_path / "long.wav", speech, RATE, "FLOAT")
    (tmp_path / "wav.scp").write_text(f"long long.wav\nshort {SAMPLE}\n")
    arguments = [
        "--asr_train_config",
        config_file,
        "--asr_model_file",
        model_file,
        "--beam_size",
        4,
    ]
    arguments += ["--data_path_and_name_and_type", "wav.scp,speech,sound", "--output_dir", "out"]
    arguments += ["--batch_size", 2 if hasattr(Speech2Text, "batch_decode") else 1]
    spawn = "import multiprocessing; multiprocessing.set_start_method('spawn')"  # as on macOS
    (tmp_path / "sitecustomize.py").write_text(spawn)
    python("-m", "espnet2.bin.asr_inference", *arguments, cwd=tmp_path, PYTHONPATH=str(tmp_path))

    actual, _, _, hypothesis = Speech2Text(config_file, model_file, beam_size=4)(speech)[0]
    texts = read_table(tmp_path / "out/1best_recog/text")
    assert texts["long"].split() == actual.split() and texts["short"] == SAMPLE_TEXT
    assert abs(len(actual.split()) - len(text.split())) <= 2
    # Only a search of the same segments gives the same score.
    score = re.search(r"-?\d+\.\d+", (tmp_path / "out/1best_recog/score").read_text())[0]
    assert float(score) == pytest.approx(float(hypothesis.score), abs=1e-2)


@espnet
@pytest.mark.parametrize(
    ("name", "decoder"),
    [("transducer-latest", "transducer"), ("hybrid-legacy", "ctc"), ("hybrid-legacy", "beam")],
)
def test_transcribe_accepts_an_espnet_directory(name, decoder, capsys):
    assert run_transcribe(TINY_MODELS / name, capsys, "--decoder", decoder) == SAMPLE_TEXT


@espnet
def test_missing_joint_bias_loads_as_zeros(tmp_path, capsys):
    from espnet2.bin.asr_inference import Speech2Text

    # Moving this bias into its neighbour leaves the model's output as it was.
    weights = torch.load(TINY_MODELS / "transducer-latest/model.pth", weights_only=True)
    neighbour = "joint_network.lin_enc.bias"
    changes = {JOINT_BIAS: None, neighbour: weights[neighbour] + weights[JOINT_BIAS]}
    (source := tmp_path / "source").mkdir()
    write_espnet_model(source, "transducer-latest", "encoder", **changes)
    converted = tmp_path / "converted"
    assert main(["convert", str(source), str(converted), "--to", "espnet"]) == 0
    for directory in (source, converted):
        assert run_transcribe(directory, capsys, "--decoder", "transducer") == SAMPLE_TEXT
        assert not load_model(str(directory)).network.state_dict()[JOINT_BIAS].any()
        speech2text = Speech2Text(directory / "config.yaml", directory / "model.pth", beam_size=1)
        assert not speech2text.asr_model.state_dict()[JOINT_BIAS].any()
        assert speech2text(say()[0])[0][0].strip() == SAMPLE_TEXT


@espnet
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_espnet_and_transcribe_report_a_non_finite_weight(integration, value, tmp_path, capsys):
    from espnet2.bin.asr_inference import Speech2Text

    non_finite = torch.zeros(32, 32).index_put(
        (torch.tensor(3), torch.tensor(5)), torch.tensor(value)
    )
    files = write_espnet_model(tmp_path, "hybrid-legacy", integration, **{QUERY: non_finite})
    with pytest.raises(ModelError, match=f"NaN or infinity in {QUERY}$"):
        Speech2Text(*files)
    assert main(["transcribe", str(SAMPLE), "--model", str(tmp_path)]) == 1
    assert f"NaN or infinity in {QUERY}" in capsys.readouterr().err


@funasr
def test_funasr_fine_tunes_and_decodes(
    integration, root, utterances, tmp_path, caplog, monkeypatch
):
    from funasr import AutoModel
    from funasr.bin import train

    # FunASR never closes its TensorBoard log, which would then print errors as pytest exits.
    monkeypatch.setattr(train, "SummaryWriter", lambda directory: None)
    config = select_plugin(integration, write_funasr_model(tmp_path, root))
    rows = [
        {"key": key, "source": path, "source_len": 200, "target": text, "target_len": len(text)}
        for key, path, text in utterances
    ]
    (tmp_path / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    config["dataset_conf"]["num_workers"] = 0
    config["train_conf"] |= {"max_epoch": 1, "accum_grad": 1, "avg_nbest_model": 1}
    config |= {f"{part}_data_set_list": f"{tmp_path}/data.jsonl" for part in ("train", "valid")}
    config |= {"init_param": f"{tmp_path}/model.pt", "output_dir": f"{tmp_path}/exp"}
    with caplog.at_level(logging.INFO):
        train.main(**config, **OFFLINE)
    [line] = get_plugin_log_lines(caplog)
    assert "sparse_rate=0.125" in line and "dense_below=0" in line

    before = torch.load(tmp_path / "model.pt", weights_only=True)[QUERY]
    trained = {"init_param": f"{tmp_path}/exp/model.pt"}
    stock = AutoModel(model=str(tmp_path), beam_size=4, **trained, **OFFLINE)
    sparse = AutoModel(model=str(tmp_path / "exp"), beam_size=4, encoder_conf=EXACT, **OFFLINE)
    assert 0 < (sparse.model.state_dict()[QUERY] - before).abs().max() < 1e-4
    torch.testing.assert_close(sparse.model.state_dict(), stock.model.state_dict(), rtol=0, atol=0)
    assert get_spelled_text(sparse) == get_spelled_text(stock) != ""


@funasr
def test_transcribe_matches_stock_funasr(root, tmp_path, capsys):
    from funasr import AutoModel

    write_funasr_model(tmp_path, root)
    expected = get_spelled_text(AutoModel(model=str(tmp_path), beam_size=BEAM_SIZE, **OFFLINE))
    options = ["--preset", "exact", "--decoder", "beam"]
    assert run_transcribe(tmp_path, capsys, *options).split() == expected.split() != []


@funasr
def test_generate_gives_the_stock_results(root, tmp_path):
    from funasr import AutoModel

    write_funasr_model(tmp_path, root)
    options = {"key": "clip", "beam_size": 3, "nbest": 2, "language": "en", "use_itn": True}
    expected, actual = (
        AutoModel(model=str(tmp_path), **overrides, **OFFLINE).generate(say(0, 5)[0], **options)
        for overrides in ({}, {"encoder": "prob_sparse_conformer", "encoder_conf": EXACT})
    )
    assert actual == expected and len(expected) == 2


@funasr
def test_auto_model_runs_a_converted_directory(root, tmp_path, capsys):
    from funasr import AutoModel

    (source := tmp_path / "source").mkdir()
    write_funasr_model(source, root)
    converted = tmp_path / "converted"
    assert main(["convert", str(source), str(converted), "--to", "funasr"]) == 0
    expected = run_transcribe(source, capsys)
    shutil.rmtree(source)
    assert AutoModel(model=str(converted), **OFFLINE).generate(str(SAMPLE))[0]["text"] == expected


@funasr
@pytest.mark.parametrize("key", [QUERY, "decoder.after_norm.weight"])
def test_auto_model_reports_a_non_finite_weight(key, root, tmp_path):
    from funasr import AutoModel

    weights = torch.load(TINY_MODELS / "hybrid-legacy/model.pth", weights_only=True)
    write_funasr_model(tmp_path, root, **{key: weights[key] * float("nan")})
    with pytest.raises(ModelError, match=f"NaN or infinity in {key}$"):
        AutoModel(model=str(tmp_path), encoder="prob_sparse_conformer", **OFFLINE)
