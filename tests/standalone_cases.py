"""Run an export's own script, in a Python that has no packages but numpy and onnxruntime."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
import soundfile

from prob_sparse_conformer.export.runtime import ExportedModel
from speech import RATE


def run_script(directory, *arguments):
    with TemporaryDirectory() as packages:
        for package in (np, onnxruntime):
            home = Path(package.__file__).parent
            Path(packages, home.name).symlink_to(home)
        script = directory / "transcribe.py"
        command = [sys.executable, "-S", script, *arguments]  # no site-packages
        environment = os.environ | {"PYTHONPATH": packages}
        return subprocess.run(command, env=environment, capture_output=True, encoding="utf-8")


def assert_script_agrees(directory, waveforms, decoder="auto"):
    """The script gives the texts and warnings of `prob-sparse transcribe`. Returns the texts."""
    with TemporaryDirectory() as temporary:
        paths = [f"{temporary}/{number}.wav" for number in range(len(waveforms))]
        for path, samples in zip(paths, waveforms, strict=True):
            soundfile.write(path, samples, RATE)
        result = run_script(directory, *paths, "--decoder", decoder)
        transcripts = ExportedModel(directory).recognizer(decoder).transcribe(paths)
    texts = [transcript.text for transcript in transcripts]
    warnings = [
        f"{path}: warning: {warning}"
        for path, transcript in zip(paths, transcripts, strict=True)
        for warning in transcript.warnings
    ]
    assert (result.returncode, result.stderr.splitlines()) == (0, warnings)
    assert result.stdout.splitlines() == texts
    return texts
