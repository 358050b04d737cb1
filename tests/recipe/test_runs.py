"""Complete runs, on ESPnet's own trainer and decoder."""

import csv
import os
import re
import shutil
import signal
import socket
import time

import pytest
import torch

from modelscope_server import PRIVATE, serve_modelscope
from prob_sparse_conformer.attention.options import PRESETS
from prob_sparse_conformer.audio.kaldi import read_table
from prob_sparse_conformer.models.load import load_model

pytestmark = pytest.mark.slow

# Each of these saves a job.
NO_STATISTICS = "model.normalize=utterance_mvn"
DECODE_ONE_SET = "data.valid=[test-clean]"


def make_overrides(*changes):
    return [word for change in changes for word in ("--override", change)]


def wait_for_success(run):
    output = run.communicate()[0]
    assert run.returncode == 0, output
    return output


def parse_last_rows(output, count):
    """Return the set and the system of the last rows in the table of the test sets."""
    table = output[output.index("| set") :].partition("\n\n")[0]
    return [[cell.strip() for cell in row.split("|")[1:3]] for row in table.splitlines()[-count:]]


def read_error_rates(exp):
    with (exp / "score/results.csv").open() as file:
        return {row[1]: float(row[2]) for row in list(csv.reader(file))[1:]}


def find_one(exp, pattern):
    (path,) = exp.glob(pattern)
    return path


def test_aishell_runs_every_stage_and_then_only_what_is_new(
    start_script, run_recipe, aishell_corpus, exp
):
    corpus = ["--corpus", aishell_corpus]
    output = run_recipe("aishell", *corpus)
    assert re.findall(r"stage (\d+)", output) == [str(number) for number in range(1, 11)]
    assert "CER %" in output
    assert parse_last_rows(output, 4) == [
        ["dev", "B0"],
        ["dev", "E1"],
        ["test", "B0"],
        ["test", "E1"],
    ]

    key = "encoder.encoders.0.self_attn.linear_q.weight"
    epochs = [torch.load(path)[key] for path in exp.glob("train/B0-*/?epoch.pth")]
    dense, sparse = (torch.load(exp / "models" / name / "model.pth")[key] for name in ("B0", "E1"))
    torch.testing.assert_close(dense, torch.stack(epochs).mean(0))
    assert 0 < (sparse - dense).norm() < 0.5 * dense.norm()  # fine-tuned, not from scratch

    done = set(exp.rglob("done"))
    rerun_output = wait_for_success(start_script("aishell", *corpus))
    assert parse_last_rows(rerun_output, 4) == parse_last_rows(output, 4)
    assert set(exp.rglob("done")) == done

    sweeps = ["--experiment", "rate-sweep,share-sweep", "--decoder", "ctc"]
    run_recipe("aishell", *corpus, *sweeps)
    points = {"E1", "E1@sparse_rate=0.25", "E1@share_layers=1", "E1@share_layers=2"}
    assert set(read_error_rates(exp)) == points
    assert {path.name for path in exp.glob("score/*.png")} == {
        "sparse_rate.png",
        "share_layers.png",
    }

    changed = run_recipe("aishell", "--stage", 7, *make_overrides("finetune.max_epoch=1"), status=1)
    assert "stage 6 (finetune) has not built E1 with these settings" in changed


def test_librispeech_packs_and_uploads_a_self_contained_model(
    run_recipe, librispeech_corpus, exp, tmp_path, monkeypatch
):
    options = ["--corpus", librispeech_corpus, "--experiment", "default-untuned"]
    options += make_overrides(NO_STATISTICS, DECODE_ONE_SET, "data.max_utterances=8")
    output = run_recipe("librispeech", *options)
    assert "WER %" in output
    assert parse_last_rows(output, 2) == [["test-clean", "B0"], ["test-clean", "B0@default"]]

    with serve_modelscope(monkeypatch, tmp_path) as hub:
        options += ["--stage", "upload", "--upload", "owner/name", "--allow-worse"]
        run_recipe("librispeech", *options)
    uploaded = hub.models["owner/name"]
    assert uploaded["Visibility"] == PRIVATE and "model.pt" in uploaded["files"]
    assert b"| test-clean | B0@default |" in uploaded["files"]["README.md"].replace(b"\\", b"")

    moved = shutil.move(exp / "models/B0@default", tmp_path / "moved")
    shutil.rmtree(exp)
    model = load_model(str(moved))
    assert model.encoder.options == PRESETS["default"].resolve(256)
    assert set(model.decoders) == {"transducer", "ctc", "beam"}
    assert "\u2581THE" in model.vocabulary.pieces


def test_sparse_training_resumes_after_sigkill_and_converges(
    start_script, run_recipe, aishell_corpus, exp
):
    options = ["--corpus", aishell_corpus, "--experiment", "E0"]
    options += make_overrides(NO_STATISTICS, "data.max_utterances=3", "data.speeds=[1.0]")
    options += make_overrides("data.valid=[train]", "data.test=[train]", "average.best_epochs=1")
    options += make_overrides(
        "train.specaug=null", "train.num_iters_per_epoch=40", "train.max_epoch=5"
    )
    # An overfitted model has diffuse alignments, so the search must sum over them.
    options += make_overrides("decode.beam_size=4", "decode.transducer_conf.search_type=alsd")
    run = start_script("aishell", *options)
    while not any(exp.glob("train/*/latest.pth")):
        assert run.poll() is None, run.stdout.read()
        time.sleep(0.05)
    os.killpg(run.pid, signal.SIGKILL)
    assert not any(exp.glob("train/*/done"))

    run_recipe("aishell", *options)
    log = find_one(exp, "train/*/train.log").read_text()
    assert "was resumed" in log and log.count("1/5epoch started") == 1
    assert load_model(str(exp / "models/E0")).encoder.options == PRESETS["paper"]
    assert read_error_rates(exp)["E0"] < 5


def test_two_nodes_train_a_hybrid_model_together(
    start_script, run_recipe, egs, aishell_corpus, exp
):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        master = f"127.0.0.1:{probe.getsockname()[1]}"
    options = ["--corpus", aishell_corpus, "--experiment", "E0"]
    options += ["--config", egs.parent / "conf/recipes/hybrid.yaml"]
    options += make_overrides(
        NO_STATISTICS, "data.max_utterances=4", "model.decoder_conf.num_blocks=1"
    )
    slurm = {"SLURM_STEP_NUM_NODES": "2", "SLURM_NODEID": "1", "SLURM_LOCALID": "0"}
    both = [*options, "--master", master, "--stop-stage", "train"]
    runs = [
        start_script("aishell", *both, "--num-nodes", 2, "--node-rank", 0, GLOO_SOCKET_IFNAME="lo"),
        start_script("aishell", *both, GLOO_SOCKET_IFNAME="lo", **slurm),
    ]
    for run in runs:
        wait_for_success(run)
    assert re.search(
        r":0/2\].* 3epoch results.*loss_att", find_one(exp, "train/*/train.log").read_text()
    )

    run_recipe("aishell", *options, "--stage", "average", "--decoder", "ctc")
    assert set(load_model(str(exp / "models/E0")).decoders) == {"ctc", "beam"}


def test_initial_model_is_fine_tuned_and_decoded_in_shards(
    run_recipe, tiny_models, librispeech_corpus, exp, tmp_path
):
    model = shutil.copytree(tiny_models / "transducer-latest", tmp_path / "initial")
    (model / "LICENSE").write_text("My terms")
    options = ["--corpus", librispeech_corpus, "--init", model]
    options += make_overrides("data.max_utterances=3", "data.speeds=[1.0]", "finetune.max_epoch=1")
    options += make_overrides("finetune.optim_conf.lr=1e-5", DECODE_ONE_SET)

    run_recipe("librispeech", *options, "--experiment", "B0", "--nj", 2, fork=False)
    assert len(list(exp.glob("decode/B0-*/shards/*/decode.log"))) == 2
    texts = find_one(exp, "decode/B0-*/text")
    run_recipe("librispeech", *options, "--preset", "default", "--decoder", "transducer")
    assert [read_table(path) for path in exp.glob("decode/B0-*/text")] == 2 * [read_table(texts)]
    rates = read_error_rates(exp)
    assert rates["B0"] < 5 and abs(rates["default"] - rates["B0"]) < 10
    assert not (exp / "train").exists()
    assert (exp / "models/default/LICENSE").read_text() == "My terms"

    # A kill after every shard had finished: under another --nj, none is decoded again.
    texts.with_name("done").unlink()
    run_recipe("librispeech", *options, "--experiment", "B0", "--nj", 3, "--stop-stage", "decode")
    assert len(list(texts.parent.glob("shards/*"))) == 2
