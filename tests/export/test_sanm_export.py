"""Exports of Paraformer and SenseVoice give the text of the models that they came from."""

import numpy as np
import pytest

from prob_sparse_conformer.errors import OptionError
from prob_sparse_conformer.export.runtime import ExportedModel
from prob_sparse_conformer.export.write import export_model
from prob_sparse_conformer.models.load import load_model
from sanm_cases import ENCODER, SEACO, SENSE_VOICE, save_model
from speech import say
from standalone_cases import assert_script_agrees

CLIP = say()[0]
WAVEFORMS = [CLIP, CLIP[:100], np.tile(CLIP, 8)]  # the last is segmented
ONE_BLOCK = {"encoder_conf": ENCODER | {"num_blocks": 1}}


def export_saved_model(root, config, preset=None, **options):
    (source := root / "source").mkdir()
    save_model(source, config | ONE_BLOCK)
    model = load_model(str(source), preset, {"precision": "fp32"})
    return model, export_model(model, root / "export", **options)


def assert_same_transcripts(model, directory, waveforms):
    expected = model.recognizer().transcribe(waveforms)
    assert ExportedModel(directory).recognizer().transcribe(waveforms) == expected
    assert expected[0].text


@pytest.mark.slow
def test_sense_voice_export_keeps_its_text_and_tags(tmp_path):
    model, _ = export_saved_model(tmp_path, SENSE_VOICE | {"language": "zh"})
    assert_same_transcripts(model, tmp_path / "export", WAVEFORMS)
    assert_script_agrees(tmp_path / "export", WAVEFORMS)
    model.encoder.options = load_model(str(tmp_path / "source"), "paper").encoder.options
    with pytest.raises(OptionError, match="exact attention"):
        export_model(model, tmp_path / "sparse")


@pytest.mark.slow
def test_sense_voice_static_graph_has_no_where(tmp_path):
    model, report = export_saved_model(tmp_path, SENSE_VOICE, frames=100)
    assert "Softmax" in report.operators and "Where" not in report.operators
    assert_same_transcripts(model, tmp_path / "export", WAVEFORMS[:2])
    assert_script_agrees(tmp_path / "export", [np.tile(CLIP, 2)])  # in several windows


@pytest.mark.slow
def test_paraformer_export_has_its_predictor_and_decoder(tmp_path):
    _, report = export_saved_model(tmp_path, SEACO, "exact", int8=True)
    assert report.errors["fp32 predictor"] < 1e-5 and report.errors["fp32 decoder"] < 1e-5
    assert 1e-4 < report.errors["int8 decoder"] < 0.05
    text, empty_text, long_text = assert_script_agrees(tmp_path / "export", WAVEFORMS)
    assert len(long_text) > 4 * len(text) > len(empty_text) == 0
