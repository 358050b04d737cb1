"""An experiment directory that release 0.2.0 wrote is reused, with no new work.

stored/experiment.tar.xz is what 0.2.0 wrote for `egs/aishell/run.sh --size tiny` with
`ARGUMENTS`, on the `corpus` below. Its logs were removed, and the paths in wav.scp made relative.
"""

import shutil
import tarfile
from dataclasses import dataclass
from pathlib import Path

import pytest
import soundfile

from prob_sparse_conformer.attention.options import PRESETS, SparseOptions
from prob_sparse_conformer.models.load import load_model
from prob_sparse_conformer.recipes.training import serialize_options
from speech import RATE, SAMPLE

STORED = Path(__file__).parent / "stored"
ARGUMENTS = ["--config", STORED / "settings.yaml", "--experiment", "B0,default,default-untuned"]
STEPS = ("tokens", "statistics", "train", "finetune", "average", "decode")


@pytest.fixture
def corpus(tmp_path):
    root, lines = tmp_path / "data_aishell", []
    samples, _ = soundfile.read(SAMPLE, dtype="int16")
    for n, (split, text) in enumerate({"train": "老人", "dev": "老", "test": "人"}.items()):
        (speaker := root / "wav" / split / f"S{n}").mkdir(parents=True)
        soundfile.write(speaker / f"u{n}.wav", samples[n * 4000 :][:4000], RATE)
        lines.append(f"u{n} {text}\n")
    (root / "transcript").mkdir()
    (root / "transcript/aishell_transcript_v0.8.txt").write_text("".join(lines), encoding="utf-8")
    return root


def test_stored_experiment_repeats_no_step_and_keeps_its_results(run_recipe, corpus, exp):
    def get_modification_times():
        return {
            path: path.lstat().st_mtime_ns for step in STEPS for path in exp.glob(f"{step}/*/*")
        }

    with tarfile.open(STORED / "experiment.tar.xz") as archive:
        archive.extractall(exp, filter="data")
    before, results = get_modification_times(), (exp / "score/results.csv").read_text()
    assert load_model(str(exp / "models/default")).encoder.options.max_context == 256
    (exp / "score/results.csv").unlink()
    shutil.rmtree(exp / "models")  # they have no checksums, so packing would not overwrite them

    # From stage 3 on, the prepared data must be taken as it is.
    run_recipe("aishell", *ARGUMENTS, "--stage", "tokens", "--stop-stage", "score")
    # The corpus has moved, so it is prepared again. The same samples must give the same digests.
    output = run_recipe("aishell", *ARGUMENTS, "--corpus", corpus)
    assert get_modification_times() == before
    assert "sparse on" in output and " 0 / 1 |" in output  # too short for it to have run
    assert (exp / "score/results.csv").read_text() == results
    assert (exp / "models/default/results.csv").exists()


def test_new_option_at_its_default_changes_no_digest():
    @dataclass(frozen=True)
    class Later(SparseOptions):
        newer: str = "auto"

    current = serialize_options(PRESETS["default"])
    assert serialize_options(Later()) == current
    assert serialize_options(Later(newer="int8")) == current | {"newer": "int8"}
