"""Score and compare the systems, and write tables, CSV files and a plot of each sweep."""

import csv
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from prob_sparse_conformer.attention.options import MIN_DENSE_BELOW
from prob_sparse_conformer.evaluation import report
from prob_sparse_conformer.evaluation.scoring import Estimate, Metric, compute_score, estimate_loss
from prob_sparse_conformer.evaluation.settings import find_approximations
from prob_sparse_conformer.recipes.experiments import System

Texts = Mapping[str, str]  # by utterance id
BASELINES = ("B1", "B0")  # B1 is preferred: it has had as many steps as a fine-tuned model
COMPARISONS = {
    ("E1", "B1"): "sparse or dense, after the same training",
    ("E1", "E2"): "chosen queries or random ones",
    ("E1", "E0"): "fine-tuned or trained from scratch",
    ("B1", "B0"): "further training alone",
    ("default", "B1"): "our rule or dense, after the same training",
    ("taught", "E1"): "a teacher or transcripts",
    ("default-taught", "default"): "a teacher or transcripts",
}


class SetScores:
    """The scores of several systems on one set of utterances."""

    def __init__(
        self,
        name: str,
        hypotheses: Mapping[System, Texts],
        references: Texts,
        frames: Sequence[int],
        metric: Metric,
        is_transcribed: bool = True,
        auto_dense_below: int = MIN_DENSE_BELOW,
    ):
        """`frames` are the utterances' lengths. Without transcripts, B0 gave the `references`."""
        self.label = name if is_transcribed else f"{name} (against B0's text)"
        self.metric, self.is_transcribed = metric, is_transcribed
        expected = list(references.values())
        self.scores = {
            system.name: compute_score(expected, [texts[key] for key in references], metric)
            for system, texts in hypotheses.items()
        }
        self.baseline = next((name for name in BASELINES if name in self.scores), None)
        options = {x.name: x.options.resolve(auto_dense_below) for x in hypotheses}
        flags = {name: find_approximations(x, frames).get("sparse") for name, x in options.items()}
        # How many utterances were long enough for sparse attention to run.
        self.sparse_counts = {name: int(on.sum()) for name, on in flags.items() if on is not None}
        self.compare = cache(self._compare_systems)  # each comparison runs a bootstrap

    def _compare_systems(self, name: str, other: str) -> Estimate:
        return estimate_loss(self.scores[name], self.scores[other])

    def make_table_row(self, name: str) -> dict[str, str]:
        scores, count = self.scores[name], self.sparse_counts.get(name)
        gap = self.compare(name, self.baseline) if self.baseline not in (None, name) else None
        return {
            "set": self.label,
            "system": name,
            f"{self.metric} %": f"{scores.percent:.2f}",
            "errors": f"{scores.errors.sum()} / {scores.lengths.sum()}",
            "sub/del/ins": "/".join(map(str, scores.edit_counts.values())),
            f"from {self.baseline} (95% interval)": format_difference(gap) if gap else "",
            "sparse on": "" if count is None else f"{count} / {len(scores.lengths)}",
        }

    def make_csv_row(self, name: str, other: str | None) -> dict[str, object]:
        gap = self.compare(name, other) if other and other != name else None
        return {
            "set": self.label,
            "system": name,
            self.metric: f"{self.scores[name].percent:.2f}",
            "baseline": gap and other,
            "difference": gap and f"{gap.value:.2f}",
            "low": gap and f"{gap.low:.2f}",
            "high": gap and f"{gap.high:.2f}",
        }


def format_difference(gap: Estimate) -> str:
    return f"{gap.value:+.2f} ({gap.low:+.2f}, {gap.high:+.2f})"


@dataclass(frozen=True)
class Results:
    systems: Sequence[System]
    tests: Sequence[SetScores]
    valid: SetScores | None  # the points of a sweep are not decoded on it

    def format_tables(self) -> str:
        """Return Markdown that also reads well in a terminal."""
        rows = [test.make_table_row(name) for test in self.tests for name in test.scores]
        comparisons = [
            {
                "set": test.label,
                "comparison": f"{name} - {other}",
                "difference (95% interval)": format_difference(test.compare(name, other)),
                report.NOTE: meaning,
            }
            for test in self.tests
            for name, other, meaning in self._list_comparisons()
        ]
        valid = list(map(self.valid.make_table_row, self.valid.scores)) if self.valid else []
        tables = filter(None, (rows, comparisons, valid))
        parts = [report.format_table(table, labels=2, style="github") for table in tables]
        if not all(x.is_transcribed for x in (*self.tests, self.valid) if x):
            parts.append(
                "A set with no transcripts is scored against the dense model's own text. "
                "Its figures show disagreement with B0, and not accuracy."
            )
        return "\n\n".join(parts)

    def write_files(self, directory: Path, summary: str) -> None:
        directory.mkdir(exist_ok=True)
        (directory / "results.md").write_text(f"{summary}\n", encoding="utf-8")
        self.write_csv(directory / "results.csv", [system.name for system in self.systems])
        pairs, valid = list(self._list_comparisons()), self.valid
        comparisons = [test.make_csv_row(a, b) for test in self.tests for a, b, _ in pairs]
        validation = [valid.make_csv_row(x, valid.baseline) for x in valid.scores] if valid else []
        for name, rows in (("comparisons", comparisons), ("validation", validation)):
            (directory / f"{name}.csv").unlink(missing_ok=True)  # an earlier run's
            if rows:
                report.write_csv(rows, directory / f"{name}.csv")
        for option in {system.swept_option for system in self.systems if system.swept_option}:
            self._plot_sweep(option, directory / f"{option}.png")

    def write_csv(self, path: Path, names: Collection[str]) -> None:
        """Write the rows of the systems with these `names`, and of the baseline."""
        rows = [
            test.make_csv_row(name, test.baseline)
            for test in self.tests
            for name in test.scores
            if name in (*names, test.baseline)
        ]
        report.write_csv(rows, path)

    def matches_csv(self, path: Path, name: str) -> bool:
        """Whether a file from `write_csv` has this system's error rates."""
        if not path.is_file():
            return False
        with path.open(encoding="utf-8", newline="") as file:
            written = [row[:3] for row in csv.reader(file)]
        expected = (list(test.make_csv_row(name, None).values())[:3] for test in self.tests)
        return all(row in written for row in expected)

    def _list_comparisons(self) -> Iterator[tuple[str, str, str]]:
        """Yield the names of each pair that was run, with any suffix that `--set` gave them."""
        names = {
            re.split("[+@]", system.name)[0]: system.name
            for system in self.systems
            if not system.swept_option and not system.name.startswith("B0@")
        }
        for (first, second), meaning in COMPARISONS.items():
            if first in names and second in names:
                yield names[first], names[second], meaning

    def _plot_sweep(self, option: str, path: Path) -> None:
        swept = (system for system in self.systems if system.swept_option == option)
        names = dict(sorted((getattr(system.options, option), system.name) for system in swept))
        curves, levels = [], {}
        for test in self.tests:
            rates = [test.scores[name].percent for name in names.values()]
            curves.append(report.Curve(test.label, list(names), rates))
            if base := test.baseline:
                levels[f"{test.label}, {base}"] = test.scores[base].percent
        axes = {"xlabel": option, "ylabel": f"{self.tests[0].metric} (%)", "xticks": list(names)}
        title = min(names.values(), key=len)
        report.write_plot([[report.Panel(curves, levels, axes)]], title, path)
