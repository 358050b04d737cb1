"""Time every row on every input, and report the results as a table and a plot."""

import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import torch
from torch import Tensor

from prob_sparse_conformer.common.checks import require
from prob_sparse_conformer.engine.encoder import resolve_precision
from prob_sparse_conformer.errors import ProbSparseError
from prob_sparse_conformer.evaluation import measure, report
from prob_sparse_conformer.evaluation.benchmark import counting, parts
from prob_sparse_conformer.evaluation.benchmark.encoders import (
    PLUGIN_ROWS,
    STOCK_ROWS,
    Size,
)
from prob_sparse_conformer.evaluation.benchmark.runtimes import (
    EXPORTED,
    GRAPH_ROWS,
    PEERS,
    Graphs,
    disable_triton,
    load_plugin_graph,
)

ROWS = (*STOCK_ROWS, *PEERS, *PLUGIN_ROWS, *EXPORTED)
COMPILED_ROWS = {"stock-compiled", "stock-graph"}
JOBS: dict[str, Callable[..., measure.Job]] = {
    "encoder": parts.create_inference_job,
    "attention": parts.create_attention_job,
    "training": parts.create_training_job,
}
# A peer is left out of longer inputs once a run takes this long, and this many times the best's.
SLOW_MS, SLOW_FACTOR = 1000, 3
OUT_OF_MEMORY = re.compile("MemoryError|out of memory|allocate|bad.alloc", re.IGNORECASE)


@dataclass(frozen=True)
class Row:
    """One line of the CSV. A row that did not run has only a note."""

    size: str
    part: str
    batch: int
    seconds: float
    contender: str
    dtype: str
    mixed_lengths: bool
    hardware: str
    torch: str
    precision: str = ""  # of our inference, where `auto` has been resolved
    median_ms: float | None = None
    lower_quartile_ms: float | None = None
    upper_quartile_ms: float | None = None
    runs: int = 0
    speedup: float | None = None  # over the faster stock row
    over_best_peer: float | None = None
    over_exact_bounded: float | None = None  # of a default row, at the same precision
    peak_mib: float | None = None
    first_call_ms: float | None = None  # includes packing, compiling and all else done once
    note: str = ""
    operations: int | None = None  # on meta tensors, which are counted and not timed
    operations_over_stock: float | None = None

    @property
    def input(self) -> str:
        return f"{self.batch} x {self.seconds:g} s"


@dataclass
class Benchmark:
    size: Size
    names: Sequence[str]  # of the rows
    cache: Path
    device: torch.device
    dtype: str
    mixed_lengths: bool
    budget: float  # the seconds that each row runs for
    _encoders: dict[tuple[str, str], Any] = field(default_factory=dict)  # by row and its base

    def run(self, part: str, inputs: Sequence[tuple[int, float]]) -> Iterator[list[Row]]:
        """Yield the rows of each (batch, seconds)."""
        self._encoders.clear()
        names = [name for name in self.names if _has_part(name, part)]
        require("--parts", part, bool(names), f"encoder for the rows {' '.join(self.names)}")
        context = (
            self.dtype,
            self.mixed_lengths,
            measure.describe_hardware(self.device),
            torch.__version__,
        )
        slow: dict[str, Row] = {}
        for batch, seconds in inputs:
            if COMPILED_ROWS.intersection(names):
                torch.compiler.reset()  # after a few shapes it would stop compiling
            tensors, jobs, rows = self._create_input(part, batch, seconds), {}, {}
            for name in names:
                row = Row(self.size.name, part, batch, seconds, name, *context)
                if (last := slow.get(name)) and seconds > last.seconds:
                    factor = 1 / (last.over_best_peer or math.nan)
                    note = f"left out: {factor:.1f} times slower than the best peer at {last.input}"
                    rows[name] = replace(row, note=note)
                    continue
                try:
                    jobs[name], rows[name] = self._warm_up(row, tensors)
                except Exception as error:  # each runtime has its own kinds
                    if not (_is_peer(name) or isinstance(error, ProbSparseError)):
                        raise
                    rows[name] = replace(row, note=_describe_failure(error))
            if self.device.type == "meta":
                yield [_add_operation_ratio(row, rows.get("stock")) for row in rows.values()]
                continue
            has_several_pools = any(name in GRAPH_ROWS for name in jobs)
            times = measure.time_in_turns(jobs, self.device, self.budget, has_several_pools)
            rows |= {name: _add_times(rows[name], times) for name in times}
            slow |= {name: row for name, row in rows.items() if _is_slow_peer(row)}
            yield list(rows.values())

    def _create_input(self, part: str, batch: int, seconds: float) -> tuple[Tensor, Tensor]:
        frames, width = round(seconds * self.size.frames_per_second), self.size.features
        shortest = frames // 4 if self.mixed_lengths else frames
        lengths = torch.linspace(frames, shortest, batch).round().long()
        if part == "attention":
            sized_encoder = self.size.build_encoder("default")
            lengths, width = sized_encoder.embed.output_length(lengths), sized_encoder.output_size()
        values = torch.randn(batch, int(lengths.max()), width)
        if self.device.type != "meta":  # the stock encoder reads their values
            lengths = lengths.to(self.device)
        return values.to(self.device, getattr(torch, self.dtype)), lengths

    def _warm_up(self, row: Row, tensors: tuple[Tensor, Tensor]) -> tuple[measure.Job, Row]:
        """Make the row's job and run it. A peer starts from the faster of the stock attentions."""
        name, device = row.contender, self.device
        with nullcontext() if measure.is_accelerator(device) else measure.limit_to_free_memory():
            bases = self.size.peer_bases if name in PEERS else [name]
            bases = ["stock-sdpa"] if name in COMPILED_ROWS else bases
            jobs = {
                candidate: JOBS[row.part](self._get_encoder(row, candidate), *tensors)
                for candidate in bases
            }
            if name.startswith("no-triton"):
                jobs[name] = disable_triton(jobs[name])
            first = {base: measure.measure_ms(job, device) for base, job in jobs.items()}
        base = bases[0]
        if len(bases) > 1:
            base = min(bases, key=lambda candidate: measure.measure_ms(jobs[candidate], device))
        row = replace(row, first_call_ms=round(first[base], 2))
        if name in PLUGIN_ROWS and self.dtype == "float32" and row.part != "training":
            row = replace(row, precision=resolve_precision(device, PLUGIN_ROWS[name]))
        if device.type == "meta":
            operations, peak = counting.count_operations(jobs[base])
            row = replace(row, operations=operations, peak_mib=round(peak, 1), first_call_ms=None)
        elif name in PEERS:
            row = replace(row, note=f"from {base}")
        elif name not in EXPORTED:  # PyTorch cannot see what another runtime holds
            row = replace(
                row, peak_mib=round(measure.measure_peak_mib(jobs[base], device), 3) or None
            )
        return jobs[base], row

    def _get_encoder(self, row: Row, base: str) -> Any:
        name, graphs = row.contender, Graphs(self.size, self.cache)
        if (name, base) not in self._encoders:
            if name in PEERS:
                encoder: Any = PEERS[name](graphs, base, self.device)
            elif name in EXPORTED:
                encoder = load_plugin_graph(graphs, EXPORTED[name])
            else:
                build = (
                    self.size.build_one_block
                    if row.part == "attention"
                    else self.size.build_encoder
                )
                encoder = build(name).to(self.device)
            if self.dtype != "float32":
                encoder.to(getattr(torch, self.dtype))
            self._encoders[name, base] = encoder
        return self._encoders[name, base]


def _has_part(name: str, part: str) -> bool:
    if part == "training":
        return name in (*STOCK_ROWS, "stock-compiled", *PLUGIN_ROWS) and "triton" not in name
    return part == "encoder" or name in (*STOCK_ROWS, *PLUGIN_ROWS)


def _add_operation_ratio(row: Row, stock: Row | None) -> Row:
    if not (row.operations and stock and stock.operations):
        return row
    return replace(row, operations_over_stock=round(row.operations / stock.operations, 3))


def _is_peer(name: str) -> bool:
    return name in STOCK_ROWS or name in PEERS


def _is_slow_peer(row: Row) -> bool:
    is_slow = (row.median_ms or 0) > SLOW_MS and (row.over_best_peer or 1) * SLOW_FACTOR < 1
    return is_slow and _is_peer(row.contender)


def _describe_failure(error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError):
        return f"not run: {error.name} is not installed"
    if OUT_OF_MEMORY.search(repr(error)):
        return "not run: out of memory"
    return "not run: " + str(error).strip().partition("\n")[0]


def _add_times(row: Row, times: Mapping[str, Sequence[float]]) -> Row:
    name, runs = row.contender, times[row.contender]

    def compute_speedup(*others: str) -> float | None:
        medians = [median(times[other]) for other in others if other in times]
        return round(min(medians) / median(runs), 3) if medians else None

    dense_name = name.replace("default", "exact-bounded")
    lower, middle, upper = (round(ms, 2) for ms in quantiles(runs, method="inclusive"))
    return replace(
        row,
        median_ms=middle,
        lower_quartile_ms=lower,
        upper_quartile_ms=upper,
        runs=len(runs),
        speedup=compute_speedup(*STOCK_ROWS),
        over_best_peer=compute_speedup(*STOCK_ROWS, *PEERS) if times.keys() & PEERS else None,
        over_exact_bounded=compute_speedup(dense_name) if dense_name != name else None,
    )


def format_rows(rows: Sequence[Row]) -> str:
    """`rows` are those of one part and input."""

    def format_cell(value: float | None, layout: str) -> str:
        return "" if value is None else layout.format(value)

    cells = [
        {
            f"{row.part}, {row.input}": row.contender,
            "precision": row.precision,
            "ms": format_cell(row.median_ms, "{:.1f}"),
            "over stock": format_cell(row.speedup, "{:.2f}x"),
            "over best peer": format_cell(row.over_best_peer, "{:.2f}x"),
            "over exact-bounded": format_cell(row.over_exact_bounded, "{:.2f}x"),
            "operations": format_cell(row.operations, "{}"),
            "of stock's": format_cell(row.operations_over_stock, "{:.2f}"),
            "peak MiB": format_cell(row.peak_mib, "{:.1f}"),
            "first ms": format_cell(row.first_call_ms, "{:.0f}"),
            report.NOTE: row.note,
        }
        for row in rows
    ]
    return report.format_table(cells)


def plot_rows(rows: Sequence[Row], path: Path) -> None:
    def create_panel(part: str, column: str, title: str) -> report.Panel:
        curves = []
        for name in dict.fromkeys(row.contender for row in rows):
            curve_rows = [row for row in rows if (row.part, row.contender) == (part, name)]
            values = [getattr(row, column) or math.nan for row in curve_rows]
            curves.append(
                report.Curve(name, [row.input for row in curve_rows], values, _is_peer(name))
            )
        scale = "log" if any(getattr(row, column) for row in rows if row.part == part) else "linear"
        return report.Panel(curves, {}, {"title": f"{part}: {title}", "yscale": scale})

    def create_speed_panel(part: str) -> report.Panel:
        if any(row.operations for row in rows):
            return create_panel(part, "operations", "operations")
        if any(row.over_best_peer for row in rows if row.part == part):
            return create_panel(part, "over_best_peer", "times as fast as the best peer")
        return create_panel(part, "speedup", "times as fast as the faster stock")

    timed = dict.fromkeys(row.part for row in rows)
    grid = [
        [create_speed_panel(part), create_panel(part, "peak_mib", "peak activations (MiB)")]
        for part in timed
    ]
    report.write_plot(grid, f"{rows[0].size}: {rows[0].hardware}, torch {rows[0].torch}", path)
