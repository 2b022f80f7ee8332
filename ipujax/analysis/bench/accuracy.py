"""Modeled against measured, from a folder of measurements of real IPUs.

Every row that can be rebuilt is shown, whether or not the model agrees. The shipped constants are fitted to
tables of these kinds, so `ipujax calibrate` has the errors to expect on other work.
"""

import statistics
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import ipujax
from ipujax.analysis.bench.table import ResultTable, Row, chosen, progress
from ipujax.analysis.validation import cells
from ipujax.analysis.validation.measurements import OPERATION_TABLES, TABLES, Case, read_cases
from ipujax.analysis.validation.model_runs import inference_run
from ipujax.analysis.validation.operations import chained_products
from ipujax.analysis.validation.transformer_runs import nanogpt
from ipujax.plan import Plan
from ipujax.plan.tiles.memory import FOREVER
from ipujax.transforms.trace_cache import shared_traces

# Our figure for each metric of memory.csv, in that metric's unit.
_METRICS: dict[str, Callable[[Plan], float]] = {
    "bytes_on_failing_tile": lambda plan: int(plan.memory.peak_bytes.max()),
    "peak_live_per_ipu": lambda plan: float(plan.memory.peak_bytes[0].sum() / 1e9),
    "always_live_per_ipu": lambda plan: (
        sum(b.tiles * b.tile_bytes for b in plan.memory.buffers if b.start == 0 and b.stop == FOREVER) / 1e9
    ),
}


def run(folder: Path, parts: Sequence[str] = ()) -> list[ResultTable]:
    """Compare the tables that `parts` names without `.csv`, or all that the folder has."""
    wanted = chosen(parts, (*TABLES, "memory", "verdicts"))
    present = {path.stem.lower() for path in folder.glob("*.[cC][sS][vV]")}
    missing = [name for name in wanted if name not in present]
    if missing == wanted or (parts and missing):
        names = ", ".join(f"{name}.csv" for name in missing)
        raise ValueError(f"{folder} should hold measurements, but it has none of {names}")
    cases = [case for name in wanted if name in TABLES for case in read_cases([folder], [name])]
    runs = progress(dict.fromkeys(case.run for case in cases), "timing tables")
    with shared_traces():
        modeled = {run: _modeled(run.plan()) for run in runs}
    times = [_timed(case, *modeled[case.run]) for case in cases]
    memory = []
    if "memory" in wanted:
        rows = progress(cells.read_rows([folder], "memory"), "memory")
        memory += filter(None, map(_memory, rows))
    if "verdicts" in wanted:
        memory += map(_verdict, progress(cells.read_rows([folder], "verdicts", "fits"), "verdicts"))
    if not times and not memory:
        raise ValueError(f"{folder} has no row that can be rebuilt; docs/accuracy.md says which can")
    models = [row for row, case in zip(times, cases) if case.is_model]
    tables = [
        ResultTable("accuracy", "Modeled against measured times", times, plot=plot, printed=False),
        ResultTable(
            "accuracy-summary",
            "Error of modeled time against real IPUs",
            _summary(times, "table"),
            _SUMMARY_NOTE,
        ),
        ResultTable("accuracy-families", "The same by family of model", _summary(models, "family")),
        ResultTable("accuracy-models", "Modeled against measured times of whole models", models),
        ResultTable("accuracy-memory", "Modeled memory against real IPUs", memory, _MEMORY_NOTE),
    ]
    return [table for table in tables if table.rows]


_SUMMARY_NOTE = (
    "Calibration reads tables of all these kinds; `ipujax calibrate` gives the errors on families that a "
    "fit has not seen. A positive bias means that the model is too slow. `refused` counts rows that are said "
    "not to fit."
)
_MEMORY_NOTE = (
    "A failing tile need not be the fullest, which is the one modeled. Rows of the vendor's estimator, of "
    "flash attention and of ResNeXt are not rebuilt."
)


def _modeled(plan: Plan) -> tuple[float, float, float, str]:
    report = ipujax.Report(plan)
    return report.step_seconds, *report.step_seconds_range, report.verdict


def _timed(case: Case, seconds: float, low: float, high: float, verdict: str) -> Row:
    return {
        "table": case.table,
        "family": case.family,
        "case": case.label,
        "measured_ms": 1e3 * case.seconds,
        "modeled_ms": 1e3 * seconds,
        "error_percent": 100 * (seconds / case.seconds - 1),
        "in_range": low <= case.seconds <= high,
        "verdict": verdict,
    }


def _fit(label: str, ran: bool, plan: Plan) -> Row:
    return {
        "case": label,
        "ran_on_hardware": ran,
        "verdict": ipujax.Report(plan).verdict,
        "fullest_tile_percent": 100 * float(plan.memory.peak_bytes.max() / plan.system.tile_bytes),
        "metric": None,
        "measured": None,
        "modeled": None,
    }


def _verdict(row: cells.Row) -> Row:
    ran = row.choice("fits", ("yes", "no")) == "yes"
    label, run = inference_run(row)
    return _fit(label, ran, run.plan())


def _memory(row: cells.Row) -> Row | None:
    if row.text("kind") != "hardware":
        return None
    row = row.with_pairs("config_extra")
    model = row.text("model")
    if model.startswith("nanoGPT") and row.has("attention") and row.text("attention") == "standard":
        label, run = f"nanoGPT, length {row.count('seq_len')}", nanogpt(row)
    elif model in ("matmul", "two chained matmuls"):
        label, run = chained_products(row)
    else:
        return None
    plan = run.plan()
    found = _fit(label, row.choice("outcome", ("fits", "oom")) == "fits", plan)
    if metric := _METRICS.get(row.text("metric")):
        found["metric"] = f"{row.text('metric')} ({row.name('unit')})"
        found["measured"] = row.positive("value")
        found["modeled"] = float(metric(plan))
    return found


def _grouped(rows: list[Row], column: str) -> dict[str, list[Row]]:
    return {name: [r for r in rows if r[column] == name] for name in dict.fromkeys(r[column] for r in rows)}


def _summary(rows: list[Row], column: str) -> list[Row]:
    return [
        {
            column: name,
            "rows": len(own),
            "mean_error_percent": statistics.fmean(abs(row["error_percent"]) for row in own),
            "bias_percent": statistics.fmean(row["error_percent"] for row in own),
            "worst_percent": max((row["error_percent"] for row in own), key=abs),
            "in_range": sum(row["in_range"] for row in own),
            "doubtful": sum(row["verdict"] == "doubtful" for row in own),
            "refused": sum(row["verdict"] == "does not fit" for row in own),
        }
        for name, own in _grouped(rows, column).items()
    ]


def plot(figure: Any, rows: list[Row]) -> None:
    """Draw modeled against measured times. Any model looks close on that scale, so draw the errors too."""
    figure.set_size_inches(9, 4.2)
    times, ratios = figure.subplots(1, 2, sharex=True)
    for name, own in _grouped(rows, "table").items():
        marker = "." if name in OPERATION_TABLES else "x"
        measured, modeled = ([row[key] for row in own] for key in ("measured_ms", "modeled_ms"))
        times.loglog(measured, modeled, marker, label=name, alpha=0.7)
        ratios.semilogx(measured, [row["error_percent"] for row in own], marker, alpha=0.7)
    ends = [choose(row["measured_ms"] for row in rows) for choose in (min, max)]
    times.plot(ends, ends, color="black", linewidth=0.6)
    ratios.axhline(0, color="black", linewidth=0.6)
    times.set(xlabel="measured (ms)", ylabel="modeled (ms)")
    ratios.set(xlabel="measured (ms)", ylabel="error of modeled time (%)")
    times.legend(fontsize="small", loc="upper left")
