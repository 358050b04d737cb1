"""OpenVINO runs every graph of an export."""

import numpy as np
import pytest
import torch

from prob_sparse_conformer.export.sessions import Session
from prob_sparse_conformer.models.probes import compute_relative_error
from speech import SAMPLE_TEXT, make_recording, say
from standalone_cases import assert_script_agrees


@pytest.mark.slow
def test_openvino_matches_onnx_runtime(tiny_models, export_once):
    openvino = pytest.importorskip("openvino")
    directory = export_once(tiny_models / "transducer-latest").directory
    assert assert_script_agrees(directory, [say()[0]]) == [SAMPLE_TEXT]

    core, settings = openvino.Core(), {"INFERENCE_PRECISION_HINT": "f32"}
    graphs = {
        path.stem: core.compile_model(path, "CPU", settings) for path in directory.glob("*.onnx")
    }

    def run(name, *inputs):
        actual = graphs[name]([x.numpy() for x in inputs])
        outputs = Session(directory / f"{name}.onnx")(*inputs)
        for port, x in outputs.items():
            assert (
                compute_relative_error(torch.from_numpy(np.float32(actual[port])), x.float()) < 1e-3
            )
        return outputs

    for seconds in (3, 20, 1):  # exact attention and sparse, from graphs that are compiled once
        features = run("features", torch.from_numpy(make_recording(seconds)[0]))["features"]
        encoded = run("encoder", features[None], torch.tensor([len(features)]))["encoded"]
    state = torch.zeros(1, *Session(directory / "predictor.onnx").shapes["state"][1:])
    run("joint", encoded, run("predictor", torch.tensor([0]), state)["predicted"])
