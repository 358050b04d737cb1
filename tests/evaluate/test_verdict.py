"""What `evaluate` may conclude from its figures."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from prob_sparse_conformer import ProbSparseConformerEncoder
from prob_sparse_conformer.attention.options import PRESETS
from prob_sparse_conformer.audio.corpora import Utterance
from prob_sparse_conformer.evaluation.results import (
    Row,
    format_rows,
    format_verdict,
    summarize_runs,
)
from prob_sparse_conformer.evaluation.run import Evaluation, Run
from prob_sparse_conformer.evaluation.scoring import Estimate
from prob_sparse_conformer.evaluation.settings import find_approximations

DENSE = Row("dense", {"WER": 10}, 1, 1, {})


def row(name, loss, speedup):
    gain = Estimate(speedup, speedup - 0.02, speedup + 0.02)
    return Row(name, {"WER": 10}, 1 / speedup, 1, {"sparse": 9}, *2 * [Estimate(*loss)], gain)


def test_verdict_is_the_fastest_within_the_limit():
    rows = [DENSE, row("slow", (0.1, 0.05, 0.2), 0.9), row("fast", (1, 0.6, 2), 2)]
    assert format_verdict(rows, 2).splitlines() == [
        "Within 2 WER points of dense: slow, fast.",
        "Fastest: fast, 2.00x (1.98 to 2.02).",
    ]
    assert "Inconclusive: the loss of fast is between +0.60 and +2.00" in format_verdict(rows, 1)
    assert format_verdict(rows, 0.5).endswith("Not within 0.5 WER points of dense: fast.")
    assert "dense: slow.\nOn this speech, no such setting is measurably" in format_verdict(
        rows, 0.5
    )
    assert format_verdict(rows, 0).startswith("No setting")


@pytest.mark.parametrize(
    ("loss", "factor", "assumed"),
    [
        ((0.41, -3, 4), 49, 0),
        ((0.7, -3, 4), 49, 0),
        ((0.4, 0.2, 0.6), 4, 0.4),
        ((2.5, -1.5, 6.5), 4, 2.5),
    ],
)
def test_interval_around_the_limit_is_inconclusive(loss, factor, assumed):
    [line] = format_verdict([DENSE, row("sparse", loss, 2)], 0.5).splitlines()
    assert line.startswith("Inconclusive")
    assert line.endswith(f"{factor} times as much speech would settle it if the loss is {assumed}.")


def test_uncertain_loss_where_a_setting_ran_is_inconclusive():
    sparse = replace(row("sparse", (0.1, 0, 0.3), 2), affected_loss=Estimate(1, -2, 4))
    assert format_verdict([DENSE, sparse], 0.5).startswith(
        "Inconclusive: the loss of sparse where it ran"
    )


def test_verdict_lists_settings_with_overlapping_speedups():
    rows = [DENSE, *(row(name, (0, 0, 0), x) for name, x in {"a": 2, "b": 1.95, "c": 1.5}.items())]
    assert format_verdict(rows, 1).endswith(
        "a, 2.00x (1.98 to 2.02). As fast, within the noise: b."
    )


@pytest.mark.parametrize(
    ("dense_seconds", "message", "cell"),
    [
        ([3.2] + [1] * 9, "no such setting is measurably faster", "in the noise"),
        ([1.03] * 10, "no such setting is measurably faster", "in the noise"),
        ([1.2, 1.24] * 5, "Fastest: sparse, 1.22x", "1.22x"),
        ([2] * 9, "Speed was not judged", "RTF"),
    ],
)
def test_speedup_within_timing_noise_is_not_reported(dense_seconds, message, cell):
    count = len(dense_seconds)
    runs = {"dense": Run(["A"] * count, dense_seconds), "sparse": Run(["A"] * count, [1] * count)}
    utterances = [Utterance("id", None, "speaker", "A")] * count
    evaluation = Evaluation(runs, {}, {}, utterances, [40] * count, [1000] * count)
    rows = summarize_runs(evaluation, {"sparse": PRESETS["default"].resolve(256)}, "WER")
    assert message in format_verdict(rows, 0.5) and cell in format_rows(rows)
    assert ("x " in format_rows(rows) + " ") == cell.endswith("x")


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"dense_below": 0},
        {"dense_below": 0, "lazy": "value", "max_context": None},
        {"dense_below": 0, "near_frames": 200, "max_context": None},
        {"dense_below": 0, "pool_frames": 1, "max_context": None},
        {"dense_below": 0, "max_context": 32},
        {"sparse_rate": 1},
    ],
)
def test_approximation_is_counted_exactly_where_it_changes_the_output(changes):
    options = replace(PRESETS["default"], precision="fp32", **changes).resolve(256)
    shape = {"output_size": 16, "linear_units": 16, "num_blocks": 1, "rel_pos_type": "latest"}
    encoder = ProbSparseConformerEncoder(8, input_layer="linear", **shape).eval()

    @torch.no_grad()
    def differs(frames):
        features, outputs = 3 * torch.randn(1, frames, 8), []
        for encoder.options in (options, PRESETS["exact"]):
            outputs.append(encoder(features, torch.tensor([frames]))[0])
        return not torch.allclose(*outputs, atol=1e-5, rtol=0)

    lengths = [1, 2, 64, 65, 96, 97, 98, 255, 256, 257, 258, 384, 385]
    counted = np.any(
        [[False] * len(lengths), *find_approximations(options, lengths).values()], axis=0
    )
    assert counted.tolist() == [differs(frames) for frames in lengths]
