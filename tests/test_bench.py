import csv
import logging
import os
import re
import sys
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from parakeet_cases import save_tiny_tdt
from prob_sparse_conformer.cli import main
from prob_sparse_conformer.evaluation import measure
from prob_sparse_conformer.evaluation.benchmark.encoders import EspnetSize, ParakeetSize
from prob_sparse_conformer.evaluation.benchmark.runtimes import PEERS, Graphs
from prob_sparse_conformer.models.load import load_model

CPU = torch.device("cpu")
OPENVINO = ["stock-openvino"] if find_spec("openvino") else []  # it is not a dependency


def test_bench_writes_every_row_and_a_plot(tmp_path, capsys):
    arguments = "--seconds 0.5 2x0.5 --parts encoder attention training --blocks 1 --budget 0"
    assert main(["bench", *arguments.split(), "--out", str(tmp_path)]) == 0

    rows = list(csv.DictReader((tmp_path / "bench.csv").read_text().splitlines()))
    names = ["stock", "stock-sdpa", "exact", "exact-bounded", "paper", "default"]
    assert [row["contender"] for row in rows] == names * 6
    assert all(float(row["median_ms"]) > 0 and float(row["peak_mib"]) > 0 for row in rows)
    assert max(float(row["speedup"]) for row in rows[:2]) == 1
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")
    assert "training, 2 x 0.5 s" in capsys.readouterr().out


@pytest.mark.slow
def test_bench_takes_the_options_of_a_gpu_run_and_needs_no_matplotlib(tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    arguments = "--seconds 2x0.3 --blocks 1 --budget 0 --dtype bfloat16 --mixed-lengths --compiled"
    assert main(["bench", *arguments.split(), "--out", str(tmp_path)]) == 0

    assert [path.name for path in tmp_path.iterdir()] == ["bench.csv"]
    rows = list(csv.DictReader((tmp_path / "bench.csv").read_text().splitlines()))
    assert {(row["dtype"], row["mixed_lengths"]) for row in rows} == {("bfloat16", "True")}
    (compiled,) = (row for row in rows if row["contender"] == "stock-compiled")
    assert float(compiled["first_call_ms"]) > 0


def test_on_meta_tensors_bench_counts_operations(tmp_path):
    arguments = "--device meta --seconds 30 --parts encoder training"
    rows = run_bench(tmp_path, f"{arguments} --rows stock default-bf16 layer-type stock-graph")
    replayed = rows.pop([row["contender"] for row in rows].index("stock-graph"))
    assert replayed["note"] == "not run: a CUDA graph needs an NVIDIA GPU"
    assert [row["contender"] for row in rows] == ["stock", "layer-type", "default-bf16"] * 2
    assert not any(row["median_ms"] for row in rows)
    stock, plugin_row = (int(row["operations"]) for row in rows[:2])
    assert float(rows[1]["operations_over_stock"]) == pytest.approx(plugin_row / stock, abs=0.001)


def run_bench(out, arguments):
    line = f"bench --blocks 1 --budget 0 {arguments}"
    assert main([*line.split(), "--out", str(out)]) == 0
    return list(csv.DictReader((out / "bench.csv").read_text().splitlines()))


def test_bench_compares_with_the_fastest_peer_and_caches_graphs(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "openvino", None)
    arguments = "--seconds 0.5 --peers --rows exact-bounded default --skip stock-compiled onnx-int8"
    rows = {row["contender"]: row for row in run_bench(tmp_path, arguments)}
    assert rows.pop("stock-openvino")["note"] == "not run: openvino is not installed"
    ms = {name: float(row["median_ms"]) for name, row in rows.items()}
    best = min(ms["stock-autocast"], ms["stock-onnx-int8"])
    for column, other in {
        "over_best_peer": best,
        "over_exact_bounded": ms["exact-bounded"],
    }.items():
        assert float(rows["default"][column]) == pytest.approx(other / ms["default"], rel=0.02)
    assert "exporting" in capsys.readouterr().err
    run_bench(tmp_path, arguments)
    assert "exporting" not in capsys.readouterr().err


@pytest.fixture(scope="module", params=["paper", "e-branchformer", "parakeet"])
def graphs(request, tmp_path_factory):
    """One block of each size, whose rows share one exported graph."""
    create = ParakeetSize if request.param == "parakeet" else partial(EspnetSize, request.param)
    return Graphs(create(1, "latest"), tmp_path_factory.mktemp("graphs"))


@pytest.mark.slow
@pytest.mark.parametrize("row", ["exact", "stock-autocast", "stock-onnx-int8", *OPENVINO])
@torch.no_grad()
def test_every_row_computes_the_stock_output(graphs, row):
    size, inputs = graphs.size, (torch.randn(1, 333, 80), torch.tensor([333]))
    encoder = PEERS[row](graphs, "stock-sdpa", CPU) if row in PEERS else size.build_encoder(row)
    expected, actual = size.build_encoder("stock")(*inputs)[0], torch.as_tensor(encoder(*inputs)[0])
    assert (actual - expected).norm() < (0.05 if row in PEERS else 1e-4) * expected.norm()


def test_default_row_is_compared_with_exact_bounded_at_the_same_precision(tmp_path):
    arguments = "--seconds 1 --precisions --rows exact-bounded-bf16"
    rows = run_bench(tmp_path, arguments)
    assert [row["precision"] for row in rows] == ["bf16", "fp32", "bf16", "int8"] * 2
    compared = [row["contender"] for row in rows if row["over_exact_bounded"]]
    assert compared == ["default-bf16"] * 2


def test_slow_peer_is_skipped_on_longer_inputs(tmp_path, monkeypatch):
    def time_in_turns(jobs, *_):
        return {name: [{"stock": 4000, "default": 9000}.get(name, 1000)] * 3 for name in jobs}

    monkeypatch.setattr(measure, "time_in_turns", time_in_turns)
    arguments = "--seconds 0.2 0.3 0.1 --parts encoder --rows stock stock-autocast default"
    rows = run_bench(tmp_path, arguments)
    assert [row["runs"] for row in rows] == list("333033333")
    assert rows[3]["note"] == "left out: 4.0 times slower than the best peer at 1 x 0.2 s"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says how much memory is free")
def test_peer_out_of_memory_is_reported_in_its_row(tmp_path, monkeypatch):
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def reserve_too_much(*_):  # it writes to none, so without a limit Linux would grant it all
        return [torch.empty(memory // 4, dtype=torch.uint8) for _ in range(5)]

    monkeypatch.setitem(PEERS, "stock-autocast", lambda *_: reserve_too_much)
    peer, plugin_row = run_bench(
        tmp_path, "--seconds 0.2 --parts encoder --rows stock-autocast default"
    )
    assert (peer["note"], peer["median_ms"]) == ("not run: out of memory", "")
    assert float(plugin_row["median_ms"]) > 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--rows defualt", "did you mean default"),
        ("--rows exact --skip exact", "fewer than all the rows"),
        ("--peers --dtype bfloat16", "--dtype, for stock-onnx-int8, must be float32"),
        ("--size parakeet --positions legacy", "must be latest"),
    ],
)
def test_bad_choice_of_rows_is_refused(arguments, message, tmp_path, capsys):
    assert main(["bench", *arguments.split(), "--out", str(tmp_path)]) == 1
    assert message in capsys.readouterr().err


@pytest.fixture
def bench(librispeech_corpus, capsys, monkeypatch):
    """Runs one of the benchmarks on speech, and returns the lines that it printed."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)

    def run(name, *arguments):
        assert main(["bench", name, *map(str, (librispeech_corpus, *arguments))]) == 0
        return capsys.readouterr().out.splitlines()

    return run


@pytest.mark.slow
def test_programs_are_timed_and_scored(bench, tiny_models):
    jobs = "transcribe:all", "espnet:0.2"
    plugin_row, stock = bench("programs", tiny_models / "transducer-latest", *jobs)
    assert plugin_row.startswith("transcribe:all") and "WER 0.00 on 12  first text at" in plugin_row
    assert stock.startswith("espnet:0.2") and stock.endswith("WER 0.00 on 1")


@pytest.mark.slow
def test_speech2text_is_timed_with_either_encoder(bench, tiny_models):
    greedy, beam = bench("speech2text", tiny_models / "transducer-latest")
    logging.disable(logging.NOTSET)
    assert "beam_size 1: stock" in greedy and "beam_size 10: stock" in beam and "ours" in beam


def test_auto_model_is_not_timed_on_a_transducer(tiny_models, tmp_path, capsys):
    assert main(["bench", "auto-model", str(tmp_path), str(tiny_models / "transducer-latest")])
    assert "needs an ESPnet model with `decoder: transformer`" in capsys.readouterr().err


@pytest.mark.parametrize("job", ["transcribe", "whisper:all", "transcribe:0", "dense:some"])
def test_bad_job_is_refused(job, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "programs", "data", "model", job])
    assert f"{job} is not a job" in capsys.readouterr().err


def test_timing_on_an_accelerator_synchronizes_and_names_it(monkeypatch):
    calls, device = [], torch.device("mps")
    monkeypatch.setattr(torch.accelerator, "synchronize", calls.append)
    measure.measure_ms(partial(calls.append, "job"), device)
    assert calls == ["job", device]
    assert measure.describe_hardware(device).startswith("mps on ")


def test_peak_memory_is_the_maximum_of_live_allocations():
    def job():
        kept = torch.empty(2**18)
        for _ in range(3):
            torch.empty(2**19)
        return kept

    assert measure.measure_peak_mib(job, CPU) == 3


@pytest.mark.slow
def test_parakeet_is_timed_from_samples_to_text_three_ways(
    tmp_path, librispeech_corpus, capsys, monkeypatch
):
    # On some processors the default precision is int8, which changes a random model's words.
    exact = partial(load_model, preset="exact")
    monkeypatch.setattr("prob_sparse_conformer.evaluation.benchmark.parakeet.load_model", exact)
    save_tiny_tdt(tmp_path / "tdt")
    arguments = ["parakeet", librispeech_corpus / "test-clean", 3, "--model", tmp_path / "tdt"]
    assert main(["bench", "--out", str(tmp_path), *map(str, arguments)]) == 0
    times, agreement = capsys.readouterr().out.splitlines()
    timed = re.findall(r"(\w[\w ]+) [\d.]+ s \([\d.]+x\)", times)
    assert timed == ["transformers", "ONNX Runtime int8", "ours"]
    word_count, _, plugin_errors = map(int, re.findall(r"\d+", agreement))
    assert word_count > 0 and plugin_errors == 0
    assert len(list(tmp_path.glob("graphs/*-int8-*"))) == 3
