"""The toy encoder of docs/architecture.md works everywhere, with one registry entry."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from prob_sparse_conformer.engine import cpu_runner

GUIDE = (Path(__file__).parents[2] / "docs/architecture.md").read_text(encoding="utf-8")
TOY_MODULE = GUIDE.partition("```python\n")[2].partition("```")[0]

# It runs in a new process, since the hook reads the registry when a toolkit is first imported.
PROGRAM = """
import json, os, pickle, sys
from pathlib import Path

from prob_sparse_conformer.models.registry import ENCODER_SPECS, EncoderSpec

ENCODER_SPECS.append(EncoderSpec("Toy", "toy", "ToyEncoder", "toy_encoder:ToyEncoder"))
assert "torch" not in sys.modules

from espnet2.bin.asr_inference import Speech2Text

import espnet_cases, funasr_cases
from converted_cases import auto_model
from prob_sparse_conformer import load

conf = {"output_size": 16, "num_blocks": 2, "branch_scale": 3.0, "precision": "fp32"}
toy, speech = {"encoder": "prob_sparse_toy", "encoder_conf": conf}, espnet_cases.SPEECH[:24_000]
espnet, funasr = (Path(sys.argv[1], name) for name in ("espnet", "funasr"))
espnet.mkdir(), funasr.mkdir()
espnet_cases.save_recipe(espnet, **toy, model_conf={"ctc_weight": 1.0})
funasr_cases.save_model(funasr, funasr_cases.HYBRID | toy | {"frontend_conf": {}})

os.chdir(espnet)
speech2text = Speech2Text(espnet_cases.CONFIG, espnet_cases.WEIGHTS, beam_size=10, ctc_weight=1.0)
auto = auto_model(funasr)
models = {
    "espnet": (speech2text.asr_model, speech2text(speech)[0][0], load(espnet, decoder="beam")),
    "funasr": (auto.model, auto.generate(speech)[0]["text"], load(funasr, decoder="beam")),
}
results = {
    name: {
        "block": type(pickle.loads(pickle.dumps(network.encoder)).encoders[0]).__name__,
        "toolkit_text": " ".join(text.split()),
        "load_text": transcriber.transcribe(speech).text,
    }
    for name, (network, text, transcriber) in models.items()
}
Path(sys.argv[1], "results.json").write_text(json.dumps(results))
"""


@pytest.mark.slow
def test_one_entry_adds_an_encoder_to_espnet_funasr_and_load(tmp_path, monkeypatch):
    (tmp_path / "toy_encoder.py").write_text(TOY_MODULE)
    for directory in (Path(__file__).parents[1], tmp_path):
        monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)
    subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], check=True)
    results = json.loads((tmp_path / "results.json").read_text())
    for toolkit in ("espnet", "funasr"):
        assert results[toolkit]["block"] == "ToyBlock"
        assert results[toolkit]["toolkit_text"] == results[toolkit]["load_text"] != ""


def test_documented_encoder_runs_in_int8_and_in_tiles(tmp_path, monkeypatch):
    (tmp_path / "toy_encoder.py").write_text(TOY_MODULE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(cpu_runner, "ATTENTION_FRAMES", 300)
    monkeypatch.setattr(cpu_runner, "LOCAL_FRAMES", 100)
    from toy_encoder import ToyEncoder

    encoder = ToyEncoder(20, output_size=64, num_blocks=2, precision="int8").eval()
    inputs = torch.randn(1, 4000, 20), torch.tensor([4000])
    expected = encoder(*inputs)[0]  # with gradients, it runs whole and in fp32
    with torch.no_grad():
        actual = encoder(*inputs)[0]
    assert 1e-4 < (actual - expected).norm() / expected.norm() < 0.05
