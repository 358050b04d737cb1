"""The checkpoint formats that trainers write, and a checkpoint that is replaced while in use."""

import shutil
import tempfile
from argparse import Namespace
from collections import OrderedDict
from dataclasses import replace

import pytest
import torch
import yaml
from espnet2.layers.create_adapter import create_adapter
from espnet2.tasks.asr import ASRTask
from espnet2.train.reporter import Reporter
from safetensors.torch import save_file

from espnet_cases import SPEECH, stock_texts
from prob_sparse_conformer import load
from prob_sparse_conformer.decoding.options import DecodingOptions
from prob_sparse_conformer.errors import ModelError
from prob_sparse_conformer.models.load import load_model
from speech import SAMPLE_TEXT, texts_of


@pytest.fixture
def directory(tiny_models, tmp_path):
    return shutil.copytree(tiny_models / "transducer-latest", tmp_path / "model")


def pop_weights(directory):
    weights = torch.load(directory / "model.pth")
    (directory / "model.pth").unlink()
    return {
        key: (x.float() if x.is_floating_point() else x).contiguous() for key, x in weights.items()
    }


def update_config(directory, **settings):
    config = yaml.safe_load((directory / "config.yaml").read_text()) | settings
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    return config


def transcribe_sample(path):
    return texts_of(load_model(str(path), "exact").recognizer(), [SPEECH])


@pytest.mark.parametrize(
    ("name", "has_temporary_directory"),
    [("model.safetensors", True), ("model.safetensors", False), ("model.pth", True)],
)
def test_overwriting_the_checkpoint_leaves_a_loaded_model_unchanged(
    directory, monkeypatch, name, has_temporary_directory
):
    weights, save = pop_weights(directory), save_file if "safetensors" in name else torch.save
    save(weights, directory / name)
    save({key: torch.zeros_like(x) for key, x in weights.items()}, directory.parent / name)
    with monkeypatch.context() as patch:
        if not has_temporary_directory:
            patch.setattr(tempfile, "tempdir", str(directory / "missing"))
        transcriber, model = load(directory), load_model(str(directory))
    shutil.copyfile(directory.parent / name, directory / name)  # in place, as `cp` writes
    assert transcriber.transcribe(SPEECH).text == SAMPLE_TEXT

    # Packing the weights again reads them all, and ESPnet's own search has a copy of the heads.
    model.encoder.options = replace(model.encoder.options, precision="int8")
    assert texts_of(model.recognizer("beam", DecodingOptions(beam_size=1)), [SPEECH]) == [
        SAMPLE_TEXT
    ]


def test_lora_checkpoint_gives_speech2texts_text(directory):
    adapter_conf = {"rank": 2, "alpha": 4, "target_modules": ["linear_q", "w_1", "lin_out"]}
    config = update_config(directory, use_adapter=True, adapter_conf=adapter_conf)
    model = ASRTask.build_model(Namespace(**config))
    model.load_state_dict(pop_weights(directory))
    create_adapter(model, "lora", adapter_conf)
    model.train()
    for key, weight in model.named_parameters():
        if key.endswith("lora_B"):
            torch.nn.init.normal_(weight, std=1.5)
    config_path, weights_path = directory / "config.yaml", directory / "model.pth"
    torch.save(model.eval().state_dict(), weights_path)  # the trainer saves after validation
    expected = stock_texts(config_path, weights_path, [SPEECH], beam_size=1)
    assert transcribe_sample(directory) == expected
    assert expected not in ([SAMPLE_TEXT], [""])


def test_houlsby_adapter_is_refused_by_name(directory):
    update_config(directory, use_adapter=True, adapter="houlsby")
    with pytest.raises(ModelError, match="adapter is houlsby"):
        load_model(str(directory))


@pytest.mark.parametrize(
    "template",
    ["model.{}.{}", "_orig_mod.{}.{}", "module._orig_mod.{}.{}", "model.{}._orig_mod.{}"],
)
def test_wrapper_prefixes_are_removed(directory, template):
    weights = {template.format(*key.split(".", 1)): x for key, x in pop_weights(directory).items()}
    torch.save({"state_dict": weights, "epoch": 3}, directory / "last.ckpt")
    assert transcribe_sample(directory) == [SAMPLE_TEXT]


def test_deepspeed_checkpoint_loads_by_its_path_and_by_its_experiment(directory):
    weights, reporter = pop_weights(directory), Reporter(epoch=1)
    with reporter.observe("valid") as epoch_reporter:
        epoch_reporter.register({"loss": torch.tensor(0.5)}, weight=2)
        epoch_reporter.register({"iter_time": 0.1})
        epoch_reporter.next()
    checkpoint = {
        "module": weights,
        "param_shapes": [OrderedDict((key, x.shape) for key, x in weights.items())],
        "sparse_tensor_module_names": set(),
        "reporter": reporter.state_dict(),
    }
    (path := directory / "checkpoint_3/3/mp_rank_00_model_states.pt").parent.mkdir(parents=True)
    torch.save(checkpoint, path)
    (directory / "valid.loss.ave.pth").symlink_to("3epoch.pth")  # the trainer leaves it dangling
    assert transcribe_sample(path) == transcribe_sample(directory) == [SAMPLE_TEXT]
