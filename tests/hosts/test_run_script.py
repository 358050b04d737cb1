"""run.py and constraints.txt. A script that logs its arguments replaces uv."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tomllib
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name


@pytest.fixture
def checkout(root, tmp_path):
    for name in ("run.py", "pyproject.toml", "constraints.txt"):
        shutil.copy(root / name, tmp_path)
    (tools := tmp_path / "build/uv/bin").mkdir(parents=True)
    (tools / "uv").write_text('#!/bin/sh\necho "uv $*"\nexit "${UV_STATUS:-0}"\n')
    (tools / "uv").chmod(0o755)
    (tmp_path / ".venv").mkdir()
    (tmp_path / ".venv/pyvenv.cfg").touch()
    return tmp_path


def run_script(checkout, **environment):
    """Return stderr, which has the output of the install's steps."""
    command = [sys.executable, checkout / "run.py", "uv", "--version"]
    environment = {"PATH": str(checkout)} | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True).stderr


def test_constraints_pin_every_requirement_within_its_range(root):
    lines = (root / "constraints.txt").read_text().splitlines()
    pins = [re.fullmatch(r"([\w.-]+)==([\w.]+)", line) for line in lines if line[0] != "#"]
    assert all(pins)  # no URL, marker or local version such as +cpu
    versions = dict(pin.groups() for pin in pins)
    config = tomllib.loads((root / "pyproject.toml").read_text())
    project = config["project"]
    groups = [project["dependencies"], config["dependency-groups"]["dev"], ["uv"]]
    groups += project["optional-dependencies"].values()
    for requirement in (Requirement(line) for group in groups for line in group):
        is_active = requirement.marker is None or requirement.marker.evaluate()
        if is_active and (name := canonicalize_name(requirement.name)) != project["name"]:
            is_pinned = name in versions and versions[name] in requirement.specifier
            assert is_pinned, f"{requirement}: run python3 run.py --update-constraints"


@pytest.mark.parametrize("name", ["constraints.txt", "pyproject.toml"])
def test_run_script_installs_until_success_and_again_after_a_change(checkout, name):
    assert "this step failed" in run_script(checkout, UV_STATUS="1")
    assert "--constraints constraints.txt" in run_script(checkout)
    assert "uv pip install" not in run_script(checkout)
    (checkout / name).write_text("# changed")
    assert "uv pip install" in run_script(checkout)


def test_run_script_mentions_cuda_before_a_first_download_without_a_gpu(checkout):
    def mentions_cuda(**environment):
        output = run_script(checkout, UV_STATUS="1", **environment)
        return "UV_TORCH_BACKEND=cpu" in output.partition("uv pip install")[0]

    assert mentions_cuda() != Path("/dev/nvidiactl").exists()
    assert not mentions_cuda(UV_TORCH_BACKEND="cpu")
    (checkout / "gpu").mkdir()
    (checkout / "gpu/nvidia-smi").touch(mode=0o755)
    assert not mentions_cuda(PATH=os.fspath(checkout / "gpu"))
    (checkout / ".venv/lib/python3.13/site-packages/torch").mkdir(parents=True)
    assert not mentions_cuda()
