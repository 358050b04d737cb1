"""`transcribe --scheduler`, on a real scheduler and two worker processes on loopback."""

import os
import shlex
from pathlib import Path

import distributed
import pytest

from prob_sparse_conformer.audio.recordings import Recording
from prob_sparse_conformer.cli import main
from prob_sparse_conformer.pipeline import cluster as cluster_module
from prob_sparse_conformer.pipeline.cluster import transcribe_on_cluster
from prob_sparse_conformer.pipeline.transcription import Failure
from serve_cases import make_wav, wait_until
from speech import SAMPLE


@pytest.fixture(scope="module")
def cluster():
    # With the dashboard off, the scheduler still serves HTTP, by default on every interface.
    scheduler = {"dashboard": False, "dashboard_address": "127.0.0.1:0", "allowed_failures": 1}
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": scheduler}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster:
        yield cluster


@pytest.fixture
def transcribe(cluster, tiny_models, tmp_path, monkeypatch, capsys):
    """The model and the audio have relative paths, and the workers another directory."""
    monkeypatch.chdir(tmp_path)
    for index in range(12):
        Path(f"{index}.wav").write_bytes(make_wav(2, index))
    Path("wav.scp").write_text("".join(f"id{index} {index}.wav\n" for index in range(12)))
    model = os.path.relpath(tiny_models / "transducer-latest")

    def run(*arguments, is_local=False):
        scheduler = [] if is_local else ["--scheduler", cluster.scheduler_address]
        return main(["transcribe", "--model", model, *arguments, *scheduler]), *capsys.readouterr()

    return run


def read_outputs(directory):
    return {path.name: path.read_text() for path in Path(directory).glob("*.srt")}


def test_results_equal_those_of_one_machine(transcribe):
    Path("3.wav").write_bytes(b"not audio")
    Path("4.wav").write_bytes(SAMPLE.read_bytes()[:-9000])
    with Path("wav.scp").open("a") as file:
        file.write("piped cat 0.wav |\nfailing false |\nmissing missing.wav\n")
    Path("terms.txt").write_text("River\n河\n", encoding="utf-8")
    arguments = "wav.scp", "--format", "jsonl", "--allow-pipes", "--hotwords-file", "terms.txt"
    status, out, err = transcribe(*arguments)
    assert (status, out) == transcribe(*arguments, is_local=True)[:2]
    assert (status, out.count('"error"'), out.count('"warnings"')) == (1, 3, 1)
    assert ("River" in out, err.count("河")) == (True, 1)


def test_killed_worker_loses_nothing_and_a_rerun_resumes(transcribe):
    arguments = "wav.scp", "--format", "srt", "--allow-pipes", "--output-dir"
    assert transcribe(*arguments, "expected", is_local=True)[0] == 0
    # The parent of a piped command is the worker. Only the first `mkdir` succeeds.
    kill_once = f"mkdir {shlex.quote(str(Path('killed').absolute()))} && kill -9 $PPID"
    manifest = Path("wav.scp").read_text().replace(" 5.wav", f" {kill_once}; cat 5.wav |")
    Path("wav.scp").write_text(manifest)
    assert transcribe(*arguments, "actual")[0] == 0
    assert Path("killed").exists()
    assert read_outputs("actual") == read_outputs("expected")
    Path("actual/id7.srt").unlink()
    assert "Skipping 11 of 12" in transcribe(*arguments, "actual")[2]
    assert read_outputs("actual") == read_outputs("expected")


def test_missing_model_and_bad_address_are_reported(transcribe):
    Path("empty").mkdir()
    status, _, err = transcribe("wav.scp", "--model", "empty")
    assert (status, "config.yaml" in err) == (1, True)
    status, _, err = transcribe("wav.scp", "--scheduler", "unknown://127.0.0.1:1", is_local=True)
    assert (status, "cannot connect" in err) == (1, True)


def test_futures_are_bounded_and_each_worker_loads_once(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(cluster_module, "FUTURES_PER_THREAD", 3)

    def load(warn):
        (tmp_path / str(os.getpid())).touch(exist_ok=False)
        return lambda batch: [[Failure(item.key, "")] for item in batch]

    wait_until(lambda: len(cluster.scheduler.workers) == 2 and not cluster.scheduler.tasks)
    recordings = [Recording(str(index), Path(f"{index}.wav")) for index in range(10_000)]
    keys, task_counts = [], []
    for [result] in transcribe_on_cluster(cluster.scheduler_address, load, recordings, True, print):
        keys.append(result.key)
        task_counts.append(len(cluster.scheduler.tasks))
    assert keys == [item.key for item in recordings]
    assert max(task_counts) <= 12  # 6 futures, and as many whose release is on its way
    assert len(list(tmp_path.iterdir())) == 2


def test_recording_that_kills_every_worker_fails_alone():
    class Task:
        def __init__(self, batch):
            self.keys = [item.key for item in batch]

        def result(self):
            if "2" in self.keys:
                raise distributed.KilledWorker("task", None, 3)
            return [], self.keys

    batch = [Recording(str(index), Path()) for index in range(5)]
    results = list(cluster_module._get_results(Task(batch), batch, Task, print))
    [failure] = results.pop(2)
    assert (failure.key, results) == ("2", ["0", "1", "3", "4"])
