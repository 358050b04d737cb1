"""Summarize an evaluation as a table, a verdict and output files."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from prob_sparse_conformer.attention.options import SparseOptions
from prob_sparse_conformer.engine.encoder import resolve_precision
from prob_sparse_conformer.evaluation import report
from prob_sparse_conformer.evaluation.run import MIN_ROUNDS, Evaluation
from prob_sparse_conformer.evaluation.scoring import (
    Estimate,
    HotwordCounts,
    Metric,
    compute_score,
    count_hotwords,
    describe_speech_needed,
    estimate_loss,
    estimate_ratio,
)
from prob_sparse_conformer.evaluation.settings import DENSE, STOCK, find_approximations

# Two identical settings can differ by this fraction for a whole run, which no interval would show.
TIMING_BIAS = 0.05


@dataclass(frozen=True)
class Row:
    setting: str
    errors: dict[Metric, float]  # in percent; the first is the metric that is compared
    real_time_factor: float
    peak_mib: float
    affected_counts: dict[str, int]  # by approximation, the utterances that it changed
    # The next three compare the row with the dense one.
    loss: Estimate | None = None
    affected_loss: Estimate | None = None  # on the utterances that the first approximation changed
    speedup: Estimate | None = None  # None if there were too few rounds to estimate the noise
    precision: str = ""  # of our encoder, where `auto` has been resolved
    edit_counts: dict[str, int] = field(default_factory=dict)  # of `metric`, by edit operation
    hotwords: HotwordCounts | None = None

    @property
    def metric(self) -> Metric:
        return next(iter(self.errors))

    @property
    def losses(self) -> list[Estimate]:
        """The estimates that must all be within the limit."""
        return [loss for loss in (self.loss, self.affected_loss) if loss]

    @property
    def is_speed_noise(self) -> bool:
        """Whether this row's speed-up over the dense one is within the timing noise."""
        return self.speedup is None or _intervals_overlap(self.speedup, Estimate(1, 1, 1))


def _intervals_overlap(one: Estimate, other: Estimate) -> bool:
    return max(one.low, other.low) <= (1 + TIMING_BIAS) * min(one.high, other.high)


def summarize_runs(
    evaluation: Evaluation,
    settings: Mapping[str, SparseOptions],
    metric: Metric,
    device: str = "cpu",
    hotwords: Sequence[str] = (),
) -> list[Row]:
    """Return a row for each run. `settings` has the options of those that use our encoder."""
    references = evaluation.references
    metrics: tuple[Metric, ...] = ("WER", "CER") if metric == "WER" else ("CER",)
    dense, rows = evaluation.runs.get(DENSE), []
    baseline = compute_score(references, dense.texts, metric) if dense else None
    for name, run in evaluation.runs.items():
        scores = {unit: compute_score(references, run.texts, unit) for unit in metrics}
        changed = find_approximations(settings[name], evaluation.frames) if name in settings else {}
        loss = affected_loss = speedup = None
        if dense and baseline and run is not dense:
            loss = estimate_loss(scores[metric], baseline)
            # Short utterances, on which attention is exact, would dilute the damage to long ones.
            if changed and (mask := next(iter(changed.values()))).any():
                affected_loss = estimate_loss(scores[metric], baseline, mask)
            if len(run.seconds) >= MIN_ROUNDS:
                speedup = estimate_ratio(np.array(dense.seconds), np.array(run.seconds))
        errors = {unit: result.percent for unit, result in scores.items()}
        factor = sum(run.seconds) / sum(evaluation.seconds)
        affected_counts = {method: int(flags.sum()) for method, flags in changed.items()}
        precision = (
            resolve_precision(torch.device(device), settings[name]) if name in settings else ""
        )
        compared = loss, affected_loss, speedup
        counts = scores[metric].edit_counts
        row = Row(name, errors, factor, run.peak_mib, affected_counts, *compared, precision, counts)
        if hotwords:
            row = replace(row, hotwords=count_hotwords(references, run.texts, hotwords))
        rows.append(row)
    return rows


def format_rows(rows: Sequence[Row]) -> str:
    return report.format_table([_format_cells(row) for row in rows])


def _format_cells(row: Row) -> dict[str, str]:
    loss, affected_loss = row.loss, row.affected_loss
    speedup = recall = ""
    if (hotwords := row.hotwords) is not None:
        spoken, recalled, _ = hotwords
        recall = f"{recalled}/{spoken}" + (f" ({recalled / spoken:.0%})" if spoken else "")
    if row.speedup:
        speedup = "in the noise" if row.is_speed_noise else f"{row.speedup.value:.2f}x"
    return {
        "setting": row.setting,
        "precision": row.precision,
        **{f"{metric} %": f"{percent:.2f}" for metric, percent in row.errors.items()},
        "sub/del/ins": "/".join(map(str, row.edit_counts.values())),
        "hotword recall": recall,
        "false alarms": str(hotwords.false_alarms) if hotwords else "",
        f"{row.metric} loss": f"{loss.value:+.2f}" if loss else "",
        "95% interval": f"{loss.low:+.2f} to {loss.high:+.2f}" if loss else "",
        "sparse on": str(row.affected_counts.get("sparse", "")),
        "bounded on": str(row.affected_counts.get("bounded", "")),
        "loss there": f"{affected_loss.value:+.2f}" if affected_loss else "",
        "RTF": f"{row.real_time_factor:.4f}",
        "speed-up": speedup,
        "peak MiB": f"{row.peak_mib:.1f}" if row.peak_mib else "",
    }


def format_verdict(rows: Sequence[Row], max_loss: float) -> str:
    """Judge each setting by whether its interval is within `max_loss`, and name the fastest."""
    candidates = [row for row in rows if row.setting not in (DENSE, STOCK)]
    lines = []
    for method, remedy in (("sparse", ", or --set dense_below=0"), ("bounded", "")):
        if untested := [row for row in candidates if row.affected_counts.get(method) == 0]:
            candidates = [row for row in candidates if row not in untested]
            lines.append(
                f"Not judged, because no utterance was long enough for {method} attention to run: "
                f"{_join_names(untested)}. Use longer utterances{remedy}."
            )
    limit = f"{max_loss:g} {rows[0].metric} points of dense"
    approved = [row for row in candidates if all(loss.high <= max_loss for loss in row.losses)]
    rejected = [row for row in candidates if any(loss.low > max_loss for loss in row.losses)]
    if approved:
        lines += [f"Within {limit}: {_join_names(approved)}.", _describe_speed(approved)]
    if rejected == candidates != []:
        lines.append(f"No setting that ran is within {limit}.")
    elif rejected:
        lines.append(f"Not within {limit}: {_join_names(rejected)}.")
    for row in candidates:
        if row not in approved + rejected:
            loss = max(row.losses, key=lambda loss: loss.high)
            scope = "" if loss == row.loss else " where it ran"
            lines.append(
                f"Inconclusive: the loss of {row.setting}{scope} is between {loss.low:+.2f} and "
                f"{loss.high:+.2f}, and the limit is {max_loss:g}; "
                f"{describe_speech_needed(loss, max_loss)}."
            )
    return "\n".join(lines)


def _describe_speed(approved: Sequence[Row]) -> str:
    speedups = {row.setting: row.speedup for row in approved if row.speedup}
    if not speedups:
        return f"Speed was not judged: that takes at least {MIN_ROUNDS} utterances."
    faster = [row for row in approved if not row.is_speed_noise and speedups[row.setting].value > 1]
    if not faster:
        return "On this speech, no such setting is measurably faster than dense."
    best, *others = sorted(faster, key=lambda row: row.real_time_factor)
    gain = speedups[best.setting]
    line = f"Fastest: {best.setting}, {gain.value:.2f}x ({gain.low:.2f} to {gain.high:.2f})."
    ties = [row for row in others if _intervals_overlap(speedups[row.setting], gain)]
    return f"{line} As fast, within the noise: {_join_names(ties)}." if ties else line


def _join_names(rows: Sequence[Row]) -> str:
    return ", ".join(row.setting for row in rows)


def write_files(
    evaluation: Evaluation, rows: Sequence[Row], max_loss: float, directory: Path
) -> None:
    report.write_csv([_format_csv_row(row) for row in rows], directory / "results.csv")
    references = evaluation.references
    with (directory / "texts.jsonl").open("w", encoding="utf-8", errors="backslashreplace") as file:
        for index, utterance in enumerate(evaluation.utterances):
            texts = {name: run.texts[index] for name, run in evaluation.runs.items()}
            row = {"key": utterance.id, "reference": references[index], "texts": texts}
            if utterance.id in evaluation.warnings:
                row["warnings"] = evaluation.warnings[utterance.id]
            print(json.dumps(row, ensure_ascii=False), file=file)
        for key, reason in evaluation.skip_reasons.items():
            print(json.dumps({"key": key, "error": reason}, ensure_ascii=False), file=file)
    if len(rows) > 1:
        _plot_results(rows, max_loss, directory / "error_against_speed.png")


def _format_csv_row(row: Row) -> dict[str, object]:
    figures = {
        **{metric.lower(): percent for metric, percent in row.errors.items()},
        "loss": row.loss and row.loss.value,
        "loss_low": row.loss and row.loss.low,
        "loss_high": row.loss and row.loss.high,
        "real_time_factor": row.real_time_factor,
        "speedup": row.speedup and row.speedup.value,
        "peak_mib": row.peak_mib or None,
        "speedup_low": row.speedup and row.speedup.low,
        "speedup_high": row.speedup and row.speedup.high,
        "loss_there": row.affected_loss and row.affected_loss.value,
    }
    cells = {name: None if value is None else f"{value:.5g}" for name, value in figures.items()}
    counts = {f"{method}_on": row.affected_counts.get(method) for method in ("sparse", "bounded")}
    return {
        "setting": row.setting,
        **cells,
        **counts,
        "precision": row.precision,
        **row.edit_counts,
        **(row.hotwords._asdict() if row.hotwords else {}),
    }


def _plot_results(rows: Sequence[Row], max_loss: float, path: Path) -> None:
    """`rows` start with the dense one."""
    metric, curves = rows[0].metric, []
    dense = rows[0].errors[metric]
    for row in rows:
        bar = (dense + row.loss.low, dense + row.loss.high) if row.loss else None
        label = row.setting + (" (not judged)" if 0 in row.affected_counts.values() else "")
        point = [1 / row.real_time_factor], [row.errors[metric]]
        curves.append(report.Curve(label, *point, interval=bar))
    axes = {"xlabel": "seconds of speech a second", "ylabel": f"{metric} (%)"}
    panel = report.Panel(curves, {f"dense + {max_loss:g}": dense + max_loss}, axes)
    report.write_plot([[panel]], "Bars: the 95% interval of the difference from dense", path)
