"""The scripts in egs/ find `prob-sparse` when no environment is activated."""

import shutil
import subprocess
import sys

import pytest

from prob_sparse_conformer.cli.recipes import copy_recipes


@pytest.fixture
def run(tmp_path):
    """Run a script with only the tools that it needs on PATH."""
    (tools := tmp_path / "bin").mkdir()
    for name in ("bash", "dirname", "readlink", "mktemp", "rm"):
        (tools / name).symlink_to(shutil.which(name))
    (tools / "python3").symlink_to(sys.executable)

    def run(*command):
        result = subprocess.run(command, env={"PATH": str(tools)}, cwd=tools, capture_output=True)
        return result.returncode, (result.stdout + result.stderr).decode()

    return run


def test_copied_scripts_use_the_environment_that_copied_them(run, tmp_path):
    copy_recipes(project := tmp_path / "my project")
    for name in ("aishell", "librispeech", "custom"):
        status, output = run(project / "egs" / name / "run.sh", "--help")
        assert status == 0 and "usage: prob-sparse train" in output

    (project / "egs/.commands").unlink()  # as on another machine
    (project / "run.py").write_text("print('a script of the user')")
    status, output = run(project / "egs/custom/run.sh", "--help")
    assert status == 127 and output.startswith("prob-sparse is not on PATH")


def test_checkout_scripts_delegate_to_run_py(run, egs, tmp_path):
    checkout = tmp_path / "my checkout"
    shutil.copytree(egs, checkout / "egs", ignore=shutil.ignore_patterns("exp", ".commands"))
    (checkout / "plugin/prob_sparse_conformer").mkdir(parents=True)
    (checkout / "run.py").write_text("import sys; print(sys.argv[1:])")  # the real one installs
    command = ["prob-sparse", "train", str(checkout / "egs/custom"), "--corpus", "a $b"]
    assert run(checkout / "egs/custom/run.sh", *command[3:]) == (0, f"{command}\n")
    status, output = run(checkout / "egs/upload.sh", "model", "owner/name")
    assert status == 0 and "'convert', 'model'" in output and "'owner/name']" in output
