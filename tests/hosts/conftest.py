import os
import string
import subprocess
import sys
from pathlib import Path

import pytest
import soundfile
import torch
import yaml

from speech import RATE, say

ROOT = Path(__file__).parents[2]
TOKENS = ["<blank>", "<unk>", "<space>", "'", *string.ascii_uppercase, "<sos/eos>"]
TINY = {"attention_heads": 2, "linear_units": 16, "num_blocks": 2}


@pytest.fixture(autouse=True)
def keep_torch_settings():
    """The toolkits' entry points change these for the whole process."""
    threads = torch.get_num_threads()
    with torch.random.fork_rng():
        yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def tiny_config():
    """Reads a YAML of conf/, and shrinks its model so that it trains quickly."""

    def read(name):
        config = yaml.safe_load((ROOT / "conf" / name).read_text())
        config["encoder_conf"].update(TINY, output_size=16, dense_below=0)
        if config["decoder"] == "transducer":
            config["decoder_conf"]["hidden_size"] = 16
            config["joint_net_conf"]["joint_space_size"] = 16
        else:
            config["decoder_conf"].update(TINY, num_blocks=1)
        return config

    return read


@pytest.fixture(scope="session")
def utterances(tmp_path_factory):
    """Three short utterances that the tiny models know, as (key, path, transcript)."""
    directory, rows = tmp_path_factory.mktemp("utterances"), []
    for number, (waveform, text) in enumerate([say(0, 11), say(11), say(0, 8)]):
        soundfile.write(directory / f"clip{number}.wav", waveform, RATE)
        rows.append((f"clip{number}", str(directory / f"clip{number}.wav"), text))
    return rows


@pytest.fixture(scope="session")
def python():
    """Runs a new interpreter, which must succeed, and returns what it printed."""

    def run(*arguments, cwd=None, **environment):
        if "PYTHONPATH" in environment and os.environ.get("PYTHONPATH"):
            environment["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
        result = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=cwd,
            env=os.environ | environment,
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stderr[-4000:]
        return result.stdout.strip()

    return run


@pytest.fixture
def train_arguments(tmp_path, utterances):
    """Makes the command line on which ESPnet trains a config for one epoch."""
    (tmp_path / "wav.scp").write_text("".join(f"{key} {path}\n" for key, path, _ in utterances))
    (tmp_path / "text").write_text("".join(f"{key} {text}\n" for key, _, text in utterances))
    (tmp_path / "shape").write_text("".join(f"{key} 32000\n" for key, *_ in utterances))
    (tmp_path / "tokens").write_text("\n".join(TOKENS))

    def arguments(config, *extra_arguments):
        (tmp_path / "train.yaml").write_text(yaml.safe_dump(config))
        command = ["--config", tmp_path / "train.yaml", "--output_dir", tmp_path / "exp"]
        command += ["--token_list", tmp_path / "tokens", "--token_type", "char", "--max_epoch", 1]
        command += ["--accum_grad", 1, "--num_workers", 0, "--num_att_plot", 0]
        command += ["--use_tensorboard", "false", "--use_matplotlib", "false"]
        for part in ("train", "valid"):
            command += [f"--{part}_data_path_and_name_and_type", f"{tmp_path}/wav.scp,speech,sound"]
            command += [f"--{part}_data_path_and_name_and_type", f"{tmp_path}/text,text,text"]
            command += [f"--{part}_shape_file", tmp_path / "shape"]
        return [str(word) for word in (*command, *extra_arguments)]

    return arguments
