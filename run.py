"""Run a command in this checkout's own environment, and install that first if necessary.

    python3 run.py prob-sparse transcribe samples/synthetic.wav
    python3 run.py pytest -n 2 --dist loadfile -m "not slow"
    python3 run.py --update-constraints

It needs only Python 3.8 or later and pip. It installs uv into build/uv, and uv installs this
package, both toolkits and the test tools into .venv, at the versions in constraints.txt. The
environment has Python 3.13, the newest that ESPnet supports, which uv finds or downloads.
With UV_TORCH_BACKEND=cpu, PyTorch comes without CUDA.

--update-constraints rewrites constraints.txt with the latest versions that pyproject.toml allows.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
TOOLS, VENV = ROOT / "build/uv", ROOT / ".venv"
UV = str(TOOLS / "bin/uv")
CONSTRAINTS = "constraints.txt"  # relative, since uv splits this argument at spaces
OLDEST_PYTHON, PYTHON = "3.12", "3.13"  # the range that ESPnet supports
# The versions of the last two must follow the CUDA release that UV_TORCH_BACKEND selects.
UNPINNED = ("prob-sparse-conformer", "cuda-bindings", "cuda-toolkit")
CUDA_NOTICE = """\
run.py: this machine has no NVIDIA GPU, but about 4 GB of the install is CUDA, for PyTorch.
To skip CUDA, press Ctrl-C and run the command again with UV_TORCH_BACKEND=cpu in front of it.
"""


def run_step(*command, stdin=None, **environment):
    """Send the step's output to stderr, which leaves stdout to the user's own command."""
    environment = dict(os.environ, **environment)
    step = subprocess.run(command, cwd=ROOT, env=environment, input=stdin, stdout=sys.stderr)
    if step.returncode:
        sys.exit(f"run.py: this step failed: {' '.join(map(str, command))}")


def install_uv():
    if not shutil.which(UV):
        options = ["--quiet", "--upgrade", "--target", TOOLS, "--constraint", CONSTRAINTS]
        run_step(sys.executable, "-m", "pip", "install", *options, "uv")


def would_download_unused_cuda():
    has_gpu = shutil.which("nvidia-smi") or Path("/dev/nvidiactl").exists()
    has_torch = any(VENV.glob("lib/*/site-packages/torch"))
    has_backend = os.environ.get("UV_TORCH_BACKEND")
    return sys.platform == "linux" and not (has_gpu or has_torch or has_backend)


def install_environment():
    if would_download_unused_cuda():
        print(CUDA_NOTICE, file=sys.stderr)
    install_uv()
    if not (VENV / "pyvenv.cfg").is_file():
        is_supported = "{}.{}".format(*sys.version_info) in (OLDEST_PYTHON, PYTHON)
        python = sys.executable if is_supported else PYTHON
        # pyenv lets uv see an installed Python only while that version is selected.
        run_step(UV, "venv", "--python", python, VENV, PYENV_VERSION=PYTHON)

    requirements = (ROOT / "pyproject.toml").read_bytes() + (ROOT / CONSTRAINTS).read_bytes()
    stamp = VENV / "installed-requirements"
    if stamp.is_file() and stamp.read_bytes() == requirements:
        return
    options = ["--constraints", CONSTRAINTS, "--build-constraints", CONSTRAINTS]
    if sys.dont_write_bytecode:  # Python would otherwise recompile every import at every start
        options.append("--compile-bytecode")
    run_step(UV, "pip", "install", "--python", VENV, *options, "--editable", ".", "--group", "dev")
    stamp.write_bytes(requirements)  # last, so that the next run completes an interrupted install


def update_constraints():
    install_uv()
    options = ["--quiet", "--upgrade", "--no-annotate", "--output-file", CONSTRAINTS]
    options += ["--python-version", OLDEST_PYTHON, "--python-platform", "linux"]
    options += ["--custom-compile-command", "python3 run.py --update-constraints"]
    options += [f"--no-emit-package={name}" for name in UNPINNED]
    # A backend would add local versions such as +cpu, which exclude every other build of PyTorch.
    os.environ.pop("UV_TORCH_BACKEND", None)
    run_step(UV, "pip", "compile", *options, "--group", "dev", "-", stdin=b"-e .\nuv\n")


def main(command):
    if command == ["--update-constraints"]:
        return update_constraints()
    if not command or command[0].startswith("-"):
        sys.exit(__doc__)
    install_environment()
    path = os.pathsep.join(
        [str(VENV / "bin"), str(TOOLS / "bin"), os.environ.get("PATH", os.defpath)]
    )
    program = shutil.which(command[0], path=path) or sys.exit(f"run.py: no command {command[0]}")
    os.execve(program, command, dict(os.environ, PATH=path, VIRTUAL_ENV=str(VENV)))


if __name__ == "__main__":
    try:
        main(sys.argv[1:])
    except KeyboardInterrupt:
        sys.exit(130)
