"""Exported directories on real speech."""

import re
import sys

import jiwer
import numpy as np
import pytest
import soundfile

from prob_sparse_conformer.export.runtime import ExportedModel
from prob_sparse_conformer.models.load import load_model
from speech import COMMAND, DENSE_WER, RATE, read_test_clean, run_with_peak, texts_of

pytestmark = pytest.mark.slow

ALWAYS_SPARSE = ("--set", "dense_below=0")
NPU = ("--npu", "--frames", "1000")
# Each trace takes a minute, so each model gets one of the two settings.
EXPORTS = [("transducer-latest", ()), ("hybrid-legacy", ALWAYS_SPARSE)]


@pytest.fixture(scope="module")
def test_clean(shared):
    return read_test_clean(shared)


def test_int8_wer_is_within_four_percent_of_dense(shared, export_once, test_clean):
    """The other model meets the same limit in the test of a long recording."""
    (waveforms, references), name = test_clean, "transducer-latest"
    directory = export_once(shared / "models" / name, "--int8").directory
    texts = texts_of(ExportedModel(directory).recognizer("ctc"), waveforms)
    assert jiwer.wer(references, texts) <= 1.04 * DENSE_WER[name]


@pytest.mark.parametrize(("name", "setting"), EXPORTS)
def test_fp32_text_matches_pytorch(shared, export_once, test_clean, name, setting):
    waveforms = test_clean[0][::10]
    onnx = ExportedModel(export_once(shared / "models" / name, *setting).directory)
    model = load_model(
        str(shared / "models" / name),
        None,
        {"dense_below": onnx.options.dense_below, "precision": "fp32"},
    )
    assert texts_of(onnx.recognizer(), waveforms) == texts_of(model.recognizer(), waveforms)


def test_static_graph_survives_8_bits(shared, export_once):
    stdout = export_once(shared / "models/transducer-latest", *NPU).stdout
    assert float(re.search(r"simulated 8-bit encoder ([^,\s]+)", stdout)[1]) < 0.1


def test_static_graph_transcribes_long_audio_in_windows(shared, export_once, test_clean):
    waveforms, references = (part[:40] for part in test_clean)
    static = ExportedModel(export_once(shared / "models/transducer-latest", *NPU).directory)
    [transcript] = static.recognizer("ctc").transcribe([np.concatenate(waveforms)])
    dense = load_model(str(shared / "models/transducer-latest"), "exact").recognizer("ctc")
    wer = jiwer.wer(" ".join(references), transcript.text)
    assert wer <= 1.05 * jiwer.wer(references, texts_of(dense, waveforms))
    assert transcript.words[-1].end == pytest.approx(sum(map(len, waveforms)) / RATE, abs=1.5)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_long_recording_keeps_its_wer_in_bounded_memory(shared, export_once, test_clean, tmp_path):
    (waveforms, references), name = test_clean, "hybrid-legacy"
    soundfile.write(tmp_path / "talk.wav", np.concatenate(waveforms), RATE)
    directory = export_once(shared / "models" / name, "--int8", *ALWAYS_SPARSE).directory
    arguments = [tmp_path / "talk.wav", "--model", directory]
    text, _, peak = run_with_peak(COMMAND, "transcribe", *arguments)
    assert jiwer.wer(" ".join(references), text.strip()) <= 1.04 * DENSE_WER[name]
    assert peak < 2
