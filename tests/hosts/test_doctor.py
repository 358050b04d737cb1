import sys

import pytest

from prob_sparse_conformer import ProbSparseConformerEncoder
from prob_sparse_conformer.cli import main
from prob_sparse_conformer.hosts import doctor


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A directory whose packages hide the installed ones, here and in the doctor's probes."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    return tmp_path


def add_distribution(site, name, version):
    directory = site / f"{name}-{version}.dist-info"
    directory.mkdir()
    (directory / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


@pytest.mark.slow
def test_doctor_passes_on_this_installation(capsys):
    assert main(["doctor"]) == 0
    printed = capsys.readouterr().out
    assert printed.count("builds the encoder") == 2
    assert f"precision auto is {ProbSparseConformerEncoder(80, num_blocks=1).precision} " in printed


@pytest.mark.slow
def test_doctor_reports_kernels_that_cannot_compile(monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    finding = doctor.check_kernels()
    assert finding.status is doctor.Status.PROBLEM and "NUMBA_DISABLE_JIT" in finding.text


@pytest.mark.parametrize(
    ("name", "version", "fix"),
    [
        ("typeguard", "4.8.0", "pip install 'typeguard!=4.8.0'"),
        ("espnet", "202402", "prob-sparse-conformer[espnet]"),
        ("numba", "0.63.0", "pip install 'numba"),
        ("numba", "0.68.0b1", "--force-reinstall 'numba"),
    ],
)
def test_doctor_reports_an_unsupported_version(site, name, version, fix):
    add_distribution(site, name, version)
    (finding,) = doctor.check_versions()
    assert name in finding.text and version in finding.text and fix in finding.fix


def test_doctor_only_notes_an_older_modelscope(site):
    add_distribution(site, "modelscope", "1.20.0")
    assert [finding.status for finding in doctor.check_versions()] == [doctor.Status.NOTE]


def test_doctor_reports_a_mismatched_torchaudio(site, capsys):
    (site / "torchaudio.py").write_text("raise OSError('libcudart.so.13: cannot open')")
    assert main(["doctor"]) == 1
    report = capsys.readouterr().out
    assert "PROBLEM torchaudio does not load: OSError: libcudart.so.13" in report
    assert "fix: install torch and torchaudio together" in report


def test_doctor_reports_a_disabled_hook(monkeypatch):
    monkeypatch.setenv("PROB_SPARSE_HOOK", "0")
    assert doctor.check_hook().fix == "unset PROB_SPARSE_HOOK"


def test_doctor_reports_an_unread_pth_file(python, tmp_path, monkeypatch):
    python("-m", "venv", "--without-pip", tmp_path)
    monkeypatch.setattr(sys, "executable", str(tmp_path / "bin/python"))
    assert "register()" in doctor.check_hook().fix
