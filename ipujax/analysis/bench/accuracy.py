"""Modeled against measured, from a folder of measurements of real IPUs.

The three timing tables are those that the constants are fitted to. Nothing is fitted to end_to_end.csv or
memory.csv, and every row of them that can be rebuilt is shown, whether or not the model agrees.
"""

import re
import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ipujax.analysis.bench.table import Row, Table, chosen, progress
from ipujax.analysis.validation import rebuilt
from ipujax.analysis.validation.measurements import read_cases
from ipujax.analysis.validation.rebuilt import Cells
from ipujax.data.tables import read_table
from ipujax.plan import Plan
from ipujax.plan.tiles.memory import FOREVER

_FITTED = "matmul", "gather_scatter", "transformers"
_RUNS = {"BERT-Large": rebuilt.packed_bert, "ResNet-50": rebuilt.resnet, "SchNet": rebuilt.schnet}
# Our figure for each metric of memory.csv, in that metric's unit.
_METRICS: dict[str, Callable[[Plan], float]] = {
    "bytes_on_failing_tile": lambda plan: int(plan.memory.peak_bytes.max()),
    "peak_live_per_ipu": lambda plan: float(plan.memory.peak_bytes[0].sum() / 1e9),
    "always_live_per_ipu": lambda plan: (
        sum(b.tiles * b.tile_bytes for b in plan.memory.buffers if b.start == 0 and b.stop == FOREVER) / 1e9
    ),
}


def run(folder: Path, parts: Sequence[str] = ()) -> list[Table]:
    """`parts` are the names of files without `.csv`; by default, all that the folder has."""
    wanted = chosen(parts, (*_FITTED, "end_to_end", "memory"))
    found = [name for name in wanted if (folder / f"{name}.csv").is_file()]
    if not found or (parts and found != wanted):
        missing = ", ".join(f"{name}.csv" for name in wanted if name not in found)
        raise ValueError(f"{folder} should hold measurements, but it has none of {missing}")
    cases = [case for case in read_cases(folder) if case.table in found] if set(found) & set(_FITTED) else []
    fitted = [_timed(c.table, c.label, True, c.seconds, c.plan()) for c in progress(cases, "timing tables")]
    unseen = _each_row(folder / "end_to_end.csv", _run) if "end_to_end" in found else []
    memory = _each_row(folder / "memory.csv", _memory) if "memory" in found else []
    times = fitted + unseen
    tables = [
        Table("accuracy", "Modeled against measured times", times, plot=_plot, printed=False),
        Table("accuracy-summary", "Error of modeled time against real IPUs", _summary(times), _SUMMARY_NOTE),
        Table("accuracy-unseen", "Runs that nothing was fitted to: one update", unseen),
        Table("accuracy-memory", "Modeled memory against real IPUs", memory, _MEMORY_NOTE),
    ]
    if not times and not memory:
        raise ValueError(f"{folder} has no row that can be rebuilt; docs/benchmarks.md says which can")
    return [table for table in tables if table.rows]


_SUMMARY_NOTE = (
    "`fitted` marks the kinds of table that calibration reads. A positive bias means that the model is too "
    "slow. `refused` counts rows that ran but are said not to fit."
)
_MEMORY_NOTE = (
    "A failing tile need not be the fullest, which is the one modeled. Rows of the vendor's estimator, of "
    "flash attention and of ResNeXt are not rebuilt."
)


def _each_row(path: Path, rebuild: Callable[[Cells], Row | None]) -> list[Row]:
    table, rows = read_table(path, ["value"]), []
    for index in progress(range(len(table.lines)), path.name):
        try:
            rows.append(rebuild({name: cells[index].strip() for name, cells in table.columns.items()}))
        except KeyError as error:
            raise table.error(index, f"{error} is missing, or is not a value that is known") from error
        except (ValueError, TypeError, IndexError, ZeroDivisionError) as error:
            raise table.error(index, f"this row cannot be rebuilt: {error}") from error
    return [row for row in rows if row]


def _timed(table: str, case: str, fitted: bool, measured_seconds: float, plan: Plan) -> Row:
    return {
        "table": table,
        "case": case,
        "fitted": fitted,
        "measured_ms": 1e3 * measured_seconds,
        "modeled_ms": 1e3 * plan.step_seconds(),
        "error_percent": 100 * (plan.step_seconds() / measured_seconds - 1),
        "fits": plan.fits,
    }


def _run(cells: Cells) -> Row | None:
    model = next((name for name in _RUNS if cells["model"].startswith(name)), None)
    if model is None:
        return None
    if not float(cells["value"]) > 0:
        raise ValueError(f"'value' is {cells['value']!r}, not a positive number of samples a second")
    if not (found := _RUNS[model](cells)):
        return None
    report, samples = found
    batch = " x ".join(cells[name] for name in ("micro_batch", "grad_accum", "replicas"))
    label = f"{cells['id']} {cells['chip']}, {batch}"
    return _timed(model, label, False, samples / float(cells["value"]), report.plan)


def _memory(cells: Cells) -> Row | None:
    if cells["kind"] != "hardware":
        return None
    extras = rebuilt.extras(cells)
    if cells["model"].startswith("nanoGPT") and extras.get("attention") == "standard":
        label, report = f"nanoGPT, length {cells['seq_len']}", rebuilt.nanogpt(cells)
    elif cells["model"] in ("matmul", "two chained matmuls"):
        listed = re.findall(r"\[(\d+),(\d+)\]", cells["config_extra"])
        pairs = listed or [(extras["m"], extras["k"]), (extras["k"], extras["n"])]
        label = f"{cells['precision']} {' @ '.join(map('x'.join, pairs))}"
        report = rebuilt.matmuls(cells, [tuple(map(int, pair)) for pair in pairs])
    else:
        return None
    metric = _METRICS.get(cells["metric"])
    return {
        "case": label,
        "ran_on_hardware": {"fits": True, "oom": False}[cells["outcome"]],
        "modeled_to_fit": report.fits,
        "fullest_tile_percent": 100 * float(report.peak_bytes.max() / report.plan.system.tile_bytes),
        "metric": f"{cells['metric']} ({cells['unit']})" if metric else None,
        "measured": float(cells["value"]) if metric else None,
        "modeled": float(metric(report.plan)) if metric else None,
    }


def _by_table(rows: list[Row]) -> dict[str, list[Row]]:
    return {name: [r for r in rows if r["table"] == name] for name in dict.fromkeys(r["table"] for r in rows)}


def _summary(rows: list[Row]) -> list[Row]:
    return [
        {
            "table": name,
            "fitted": own[0]["fitted"],
            "rows": len(own),
            "mean_error_percent": statistics.fmean(abs(row["error_percent"]) for row in own),
            "bias_percent": statistics.fmean(row["error_percent"] for row in own),
            "worst_percent": max((row["error_percent"] for row in own), key=abs),
            "refused": sum(not row["fits"] for row in own),
        }
        for name, own in _by_table(rows).items()
    ]


def _plot(figure: Any, rows: list[Row]) -> None:
    """Over seven decades any model looks close to the diagonal, so the ratio has a panel of its own."""
    figure.set_size_inches(9, 4.2)
    times, ratios = figure.subplots(1, 2, sharex=True)
    for name, own in _by_table(rows).items():
        measured, modeled = ([row[key] for row in own] for key in ("measured_ms", "modeled_ms"))
        style, label = (".", name) if own[0]["fitted"] else ("x", f"{name}, not fitted")
        times.loglog(measured, modeled, style, label=label, alpha=0.7)
        ratios.semilogx(measured, [row["error_percent"] for row in own], style, alpha=0.7)
    ends = [choose(row["measured_ms"] for row in rows) for choose in (min, max)]
    times.plot(ends, ends, color="black", linewidth=0.6)
    ratios.axhline(0, color="black", linewidth=0.6)
    times.set(xlabel="measured (ms)", ylabel="modeled (ms)")
    ratios.set(xlabel="measured (ms)", ylabel="error of modeled time (%)")
    times.legend()
