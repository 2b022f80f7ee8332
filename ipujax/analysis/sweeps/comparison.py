"""Find what changed between two sweeps, point by point."""

from typing import Any

from ipujax.analysis.sweeps.cells import label
from ipujax.analysis.sweeps.grid import identity
from ipujax.analysis.sweeps.results import Row, Sweep
from ipujax.columns import table
from ipujax.report.comparison import regression, slowdown_percent
from ipujax.report.units import duration

_PAIRED = "verdict", "step_seconds", "samples_per_second", "joules", "error"


def compare_sweeps(a: Sweep, b: Sweep) -> dict[str, Any]:
    """Return versioned data in which each figure is a pair, with None where a sweep has no such thing."""
    before, after = ({identity(each.point(row)): row for row in each.rows} for each in (a, b))
    if before.keys().isdisjoint(after):
        raise ValueError(
            f"the sweeps share no point: A is over {', '.join(a.keys)}, and B over {', '.join(b.keys)}"
        )
    rows = []
    for name, row in (before | after).items():
        pairs = {key: [side.get(name, {}).get(key) for side in (before, after)] for key in _PAIRED}
        slowdown = slowdown_percent(pairs) if all(pairs["verdict"]) else None
        rows.append({"point": a.point(row), **pairs, "slowdown_percent": slowdown})
    return {"format": "ipujax-sweep-comparison", "version": 1, "times": "modeled", "rows": rows}


def sweep_regressions(compared: dict[str, Any], most_percent: float) -> list[str]:
    """Say where B is worse than A. A point that A estimated, and B did not, is worse."""
    causes = []
    for row in compared["rows"]:
        before, after = row["verdict"]
        if before and (cause := regression(row, most_percent) if after else "B has no estimate"):
            causes.append(f"at {label(row['point'])}, {cause}")
    return causes


def comparison_table(compared: dict[str, Any]) -> str:
    """Lay out a comparison as text."""
    cells = [["point", "A", "step", "B", "step", "slowdown"]]
    for row in compared["rows"]:
        slowdown = "-" if row["slowdown_percent"] is None else f"{row['slowdown_percent']:+.1f}%"
        cells.append([label(row["point"]), *_side(row, 0), *_side(row, 1), slowdown])
    return f"{table(cells, '<<><>>')}\nNote: Times are modeled."


def _side(row: Row, side: int) -> tuple[str, str]:
    if verdict := row["verdict"][side]:
        return verdict, duration(row["step_seconds"][side])
    return "failed" if row["error"][side] else "absent", "-"
