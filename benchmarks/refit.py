"""Refit the shipped constants, set the range of a report, and redraw the figures of docs/accuracy.md.

    python benchmarks/refit.py FOLDER

FOLDER holds the four tables of single operations that docs/accuracy.md describes. They are others' data
files, so the repository does not carry them. The whole models are those of benchmarks/measurements.
"""

import argparse
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

from ipujax.analysis.bench import accuracy, table
from ipujax.analysis.validation.calibration import Calibration, calibrate
from ipujax.analysis.validation.cells import read_rows
from ipujax.analysis.validation.errors import Errors
from ipujax.analysis.validation.measurements import OPERATION_TABLES

ROOT = Path(__file__).parent.parent
SETTLED = 0.02  # new constants that move the times by more may also change which plans are fastest


def markdown(header: str, rows: Iterable[Iterable[object]]) -> str:
    columns = header.split(", ")
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [columns, ["---"] * len(columns), *rows])


def error_table(heading: str, found: Mapping[str, Errors]) -> str:
    rows = (
        (name, e.rows, *(f"{share:.1%}" for share in (e.cross_validated, e.fitted)), f"{e.worst:.0%}")
        for name, e in found.items()
    )
    return markdown(f"{heading}, Rows, Mean error when left out, When fitted, Worst when fitted", rows)


def rewrite_manual(found: Calibration) -> None:
    """Replace what stands between each `<!-- name -->` and the next `<!-- end -->`."""
    families = dict(sorted(found.family_errors.items(), key=lambda item: item[1].cross_validated or 0))
    parts = {
        "families": f"{found.headline}\n\n{error_table('Family', families)}",
        "tables": error_table("Table", {f"`{name}`": errors for name, errors in found.errors.items()}),
        "spreads": markdown("Time in, Spread", found.spreads.items()),
    }
    page = ROOT / "docs/accuracy.md"
    text = page.read_text("utf-8")
    for name, part in parts.items():
        start, end = f"<!-- {name} -->", "<!-- end -->"
        before, after = re.split(f"{start}.*?{end}", text, maxsplit=1, flags=re.DOTALL)
        text = f"{before}{start}\n{part}\n{end}{after}"
    page.write_text(text, "utf-8")


def redraw(found: Calibration) -> None:
    rows = [
        {
            "table": case.table,
            "measured_ms": 1e3 * case.seconds,
            "modeled_ms": 1e3 * case.seconds * ratio,
            "error_percent": 100 * (ratio - 1),
        }
        for case, _, ratio in found.predictions
        if case.table != "sparse_matmul"  # most of those are no times, but ratios to a modeled one
    ]
    table.draw(table.ResultTable("accuracy", "", rows, plot=accuracy.plot), ROOT / "docs/accuracy.png")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", metavar="FOLDER")
    folder = parser.parse_args().folder
    if missing := [name for name in OPERATION_TABLES if not read_rows([folder], name)]:
        parser.error(f"{folder} lacks {missing[0]}.csv, without which some constants would be guesses")
    found = calibrate(ROOT / "benchmarks/measurements", folder, progress=True)

    (ROOT / "ipujax/hardware/fitted.yaml").write_text(found.to_yaml(), "utf-8")
    spreads = ROOT / "ipujax/report/spreads.yaml"
    comment = spreads.read_text("utf-8").splitlines()[0]
    lines = (f"{name}: {value}" for name, value in found.spreads.items())
    spreads.write_text("\n".join([comment, *lines, ""]), "utf-8")
    rewrite_manual(found)
    redraw(found)

    print(found.headline)
    print(f"Runs that are said not to fit: {sum(errors.refused for errors in found.errors.values())}.")
    print(f"The new constants move modeled times by {found.moved:.1%} on average.")
    if found.moved > SETTLED:
        print("That may change the plans, so run this again.")


if __name__ == "__main__":
    main()
