import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

from forked_job import CAN_FORK, ForkedJob
from prob_sparse_conformer.cli import main
from prob_sparse_conformer.recipes import workspace

ROOT = Path(__file__).parents[2]


@pytest.fixture
def egs():
    return ROOT / "egs"


@pytest.fixture
def exp(tmp_path):
    """ESPnet splits paths at each of these characters."""
    return tmp_path / "my exp, 1:2"


@pytest.fixture
def aishell(aishell_corpus, tmp_path):
    """A copy of the corpus that a test may change."""
    return shutil.copytree(aishell_corpus, tmp_path / "my corpus/data_aishell")


@pytest.fixture
def run_recipe(egs, exp, capsys):
    """Run a tiny recipe in this process, check its status, and return its output.

    With `fork`, its jobs are forks of this process, and not new interpreters.
    """

    def run(name, *arguments, status=0, fork=True):
        command = ["train", egs / name, "--exp", exp, "--size", "tiny", "--ngpu", 0, "--nj", 1]
        with pytest.MonkeyPatch.context() as patch:
            if fork and CAN_FORK:
                patch.setattr(workspace, "subprocess", SimpleNamespace(Popen=ForkedJob, DEVNULL=0))
            actual = main([str(word) for word in (*command, *arguments)])
        output = "".join(capsys.readouterr())
        assert actual == status, output
        return output

    return run


@pytest.fixture
def start_script(egs, exp, tmp_path):
    """Start a `run.sh` as a user would, from some other directory."""
    runs = []

    def start(name, *arguments, **environment):
        command = [
            egs / name / "run.sh",
            "--exp",
            exp.name,
            "--size",
            "tiny",
            "--nj",
            1,
            *arguments,
        ]
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        run = subprocess.Popen(
            [str(word) for word in command],
            cwd=tmp_path,
            env=os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""} | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        runs.append(run)
        return run

    yield start
    for run in runs:
        run.terminate()
        run.wait()
        run.stdout.close()
