"""The one writer of tables, CSV files and plots, for `evaluate`, `bench` and the recipes."""

import csv
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tabulate import tabulate

NOTE = "note"  # the title of a last column of text, which is left-aligned
MARKERS = "osD^v<>"  # matplotlib has ten colours, so every ten curves take the next marker


def format_table(rows: Sequence[Mapping[str, str]], labels: int = 1, style: str = "plain") -> str:
    """Align `rows`, which are cells by column title, and omit any empty column.

    The first `labels` columns are left-aligned, and the rest right-aligned. `style` is a
    table format of tabulate.
    """
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    cells = [[row[title] for title in titles] for row in rows]
    sides = ["left" if n < labels or title == NOTE else "right" for n, title in enumerate(titles)]
    if style == "plain":  # tabulate pads a header, which would make a wide table wider
        cells, titles = [titles, *cells], []
    return tabulate(cells, titles, style, disable_numparse=True, colalign=sides)


def write_csv(rows: Sequence[Mapping[str, object]], path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


@dataclass(frozen=True)
class Curve:
    label: str
    x: Sequence[Any]  # numbers, or the names of categories
    y: Sequence[float]
    is_dashed: bool = False
    interval: tuple[float, float] | None = None  # the ends of a vertical bar at each point


@dataclass(frozen=True)
class Panel:
    curves: Sequence[Curve]
    levels: Mapping[str, float]  # dashed horizontal lines, by label
    axes: Mapping[str, Any]  # for matplotlib's `Axes.set`: the title, labels, scales and ticks


def write_plot(grid: Sequence[Sequence[Panel]], title: str, path: Path) -> None:
    """Draw `grid`, which is rows of panels, with the legend of the first panel."""
    from matplotlib.figure import Figure

    legend_height = 0.22 * (len(grid[0][0].curves) + len(grid[0][0].levels))
    size = 4 + 4.5 * len(grid[0]), max(1 + 3.4 * len(grid), legend_height + 0.5)
    figure = Figure(figsize=size, layout="constrained")
    all_axes = figure.subplots(len(grid), len(grid[0]), squeeze=False).flat
    for axes, panel in zip(all_axes, (panel for row in grid for panel in row), strict=True):
        _draw_panel(panel, axes)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside right center")
    figure.suptitle(title, fontsize="medium")
    figure.savefig(path, dpi=100)


def _draw_panel(panel: Panel, axes: Any) -> None:
    from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

    for index, curve in enumerate(panel.curves):
        style = MARKERS[index // 10] + ("--" if curve.is_dashed else "-")
        [line] = axes.plot(curve.x, curve.y, style, label=curve.label)
        if curve.interval:
            axes.vlines(curve.x, *curve.interval, line.get_color())
    for index, (label, level) in enumerate(panel.levels.items()):
        axes.axhline(level, color=f"C{index}", linestyle="--", label=label)
    axes.set(**panel.axes)
    axes.grid(alpha=0.3)
    if axes.get_yscale() == "log":
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
        axes.yaxis.set_minor_formatter(NullFormatter())
