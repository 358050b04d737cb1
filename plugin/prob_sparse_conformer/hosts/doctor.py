"""Diagnose the known faults of an installation beside ESPnet or FunASR."""

import subprocess
import sys
from collections.abc import Iterator
from enum import Enum
from importlib import metadata
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.version import Version

from prob_sparse_conformer.hosts import hook

DISTRIBUTION = "prob-sparse-conformer"
TOOLKITS = ("espnet", "funasr")
# The minimum versions of these guide a new installation. Older versions may still work.
ADVISORY_REQUIREMENTS = ("modelscope", "modelscope-hub")

# Each probe runs in a new interpreter, as the user's job will, and exits with an error on a fault.
HOOK_PROBE = """
import sys
sys.exit("prob_sparse_conformer.hosts.hook" not in sys.modules)
"""
KERNEL_PROBE = """
import sys
import torch
from prob_sparse_conformer import ProbSparseConformerEncoder
torch.manual_seed(0)
sizes = {"output_size": 64, "attention_heads": 2, "linear_units": 64, "num_blocks": 1}
encoder = ProbSparseConformerEncoder(80, **sizes, dense_below=0).eval()
inputs = torch.randn(1, 800, 80), torch.tensor([800])
expected = encoder(*inputs)[0]  # with gradients enabled, no kernel runs
with torch.no_grad():
    error = (encoder(*inputs)[0] - expected).norm() / expected.norm()
if not error < 0.1:  # int8 is within a few percent
    sys.exit(f"their output differs from PyTorch's by {error:.0%}")
print(encoder.precision)
"""
TOOLKIT_PROBES = {
    "espnet": """
import prob_sparse_conformer
prob_sparse_conformer.register()
from espnet2.tasks.asr import encoder_choices
encoder_choices.get_class("prob_sparse_conformer")(80, num_blocks=1)
import prob_sparse_conformer.hosts.transducer_loss
""",
    "funasr": """
import prob_sparse_conformer
prob_sparse_conformer.register()
import funasr
from funasr.register import tables
if "Conformer" not in tables.model_classes:
    import funasr.models.conformer.model  # FunASR has hidden this import's error
from funasr import AutoModel
tables.encoder_classes["prob_sparse_conformer"](80, num_blocks=1)
""",
}


class Status(Enum):
    OK = "ok"
    NOTE = "note"
    PROBLEM = "PROBLEM"


class Finding(NamedTuple):
    status: Status
    text: str
    fix: str = ""


def run_checks() -> Iterator[Finding]:
    yield check_hook()
    yield from check_versions()
    torch_findings = list(check_torch())
    yield from torch_findings
    is_torch_ok = all(finding.status is Status.OK for finding in torch_findings)
    if is_torch_ok:
        yield check_kernels()
    for toolkit in TOOLKITS:
        if not get_installed_version(toolkit):
            yield Finding(Status.NOTE, f"{toolkit} is not installed", suggest_install(toolkit))
        elif is_torch_ok:  # or else the toolkit would only fail in the same way
            yield check_toolkit(toolkit)


def check_hook() -> Finding:
    if hook.is_switched_off():
        return Finding(Status.PROBLEM, "the import hook is disabled", f"unset {hook.SWITCH}")
    if get_probe_error(HOOK_PROBE):
        return Finding(
            Status.PROBLEM,
            "Python does not read prob_sparse_conformer.pth, so the toolkits do not know the "
            "encoder (as after pip install --target, or on PYTHONPATH)",
            "install the package into the environment, or call prob_sparse_conformer.register()",
        )
    return Finding(Status.OK, "the import hook loads at start-up")


def check_versions() -> Iterator[Finding]:
    """Compare the installed versions with our requirements, for the installed toolkits."""
    if not get_installed_version(DISTRIBUTION):
        return
    extras = ["", *filter(get_installed_version, TOOLKITS)]
    requirements = {
        requirement.name + str(requirement.specifier): requirement
        for requirement in map(Requirement, metadata.requires(DISTRIBUTION) or ())
        if not requirement.marker or any(requirement.marker.evaluate({"extra": e}) for e in extras)
    }
    for specifier, requirement in requirements.items():
        name, version = requirement.name, get_installed_version(requirement.name)
        fix = suggest_install(name) if name in TOOLKITS else f"pip install '{specifier}'"
        status = Status.NOTE if name in ADVISORY_REQUIREMENTS else Status.PROBLEM
        if version is None:
            yield Finding(status, f"{name} is not installed", fix)
        elif not requirement.specifier.contains(version, prereleases=True):
            yield Finding(status, f"{name} is {version}, but should be {specifier}", fix)
        elif name == "numba" and Version(version).is_prerelease:
            fix = f"pip install --force-reinstall '{specifier}'"
            yield Finding(Status.NOTE, f"numba {version} is a pre-release", fix)


def check_torch() -> Iterator[Finding]:
    """torchaudio fails to load beside another build of torch, which breaks both toolkits."""
    for name in filter(get_installed_version, ("torch", "torchaudio")):
        if failure := get_probe_error(f"import {name}"):
            fix = (
                "install torch and torchaudio together, of one release and both CPU or both CUDA: "
                "pip install --force-reinstall torch torchaudio"
            )
            yield Finding(Status.PROBLEM, f"{name} does not load: {failure}", fix)
            return
        yield Finding(Status.OK, f"{name} {get_installed_version(name)} loads")


def check_kernels() -> Finding:
    result = run_probe(KERNEL_PROBE)
    if result.returncode:
        fix = "unset any NUMBA_ variables; if that does not help, reinstall numba and this package"
        return Finding(Status.PROBLEM, f"the CPU kernels fail: {get_last_error(result)}", fix)
    precision = result.stdout.split()[-1]
    return Finding(Status.OK, f"the CPU kernels run, and precision auto is {precision} here")


def check_toolkit(toolkit: str) -> Finding:
    title = f"{toolkit} {get_installed_version(toolkit)}"
    if failure := get_probe_error(TOOLKIT_PROBES[toolkit]):
        return Finding(
            Status.PROBLEM, f"{title} does not work: {failure}", suggest_install(toolkit)
        )
    return Finding(Status.OK, f"{title} builds the encoder")


def suggest_install(toolkit: str) -> str:
    command = f"pip install '{DISTRIBUTION}[{toolkit}]'"
    if toolkit == "espnet" and sys.version_info[:2] not in ((3, 12), (3, 13)):
        return f"the newest ESPnet needs Python 3.12 or 3.13; in such an environment, {command}"
    return command


def get_installed_version(distribution: str) -> str | None:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def get_probe_error(probe: str) -> str | None:
    """Return the last line of the probe's error, or None if it succeeded."""
    result = run_probe(probe)
    return get_last_error(result) if result.returncode else None


def run_probe(probe: str) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-c", probe]
    return subprocess.run(command, capture_output=True, text=True, errors="replace")


def get_last_error(result: subprocess.CompletedProcess[str]) -> str:
    return result.stderr.strip().rpartition("\n")[2] or f"exit status {result.returncode}"
