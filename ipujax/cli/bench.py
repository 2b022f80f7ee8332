"""Run a benchmark: print its tables, and write them as CSV with plots.

Every time is modeled unless its column says measured, and the RDU's model is not calibrated. Only `emulator`
times anything on this machine. Plots need Matplotlib: pip install 'ipujax[bench]'.
"""

import argparse
import textwrap
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ipujax.analysis.bench import BENCHMARKS
from ipujax.cli.common import Output
from ipujax.columns import table

if TYPE_CHECKING:
    from ipujax.analysis.bench.table import ResultTable

_PUBLISHED = Path("benchmarks/measurements")

EXAMPLE = """
ipujax bench residency
ipujax bench emulator bert-tiles planning
ipujax bench accuracy --out results
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = f"{__doc__}\n{table([('', *pair) for pair in BENCHMARKS.items()], '<<<')}"
    parser.add_argument("name", metavar="NAME", choices=BENCHMARKS, help="one of the benchmarks above")
    parser.add_argument(
        "parts", metavar="PART", nargs="*", help="only these parts of it; a wrong name lists them"
    )
    parser.add_argument(
        "--measurements",
        metavar="FOLDER",
        help=f"tables of measurements, for accuracy (default: {_PUBLISHED})",
    )
    parser.add_argument(
        "--out", metavar="FOLDER", default="results", help="where CSV files and plots go (default: results)"
    )


def run(args: argparse.Namespace) -> Output:
    from ipujax.analysis.bench.table import save

    if args.name == "accuracy" and not args.measurements:
        if not _PUBLISHED.is_dir():
            raise ValueError(
                "accuracy needs --measurements FOLDER, with measurements of real IPUs. Or run it from the "
                f"root of a clone of ipujax, whose {_PUBLISHED} holds published ones"
            )
        args.measurements = _PUBLISHED
    if args.name != "accuracy" and args.measurements:
        raise ValueError(f"--measurements applies to accuracy, not to {args.name}")
    Path(args.out).mkdir(parents=True, exist_ok=True)  # a bad folder fails now, not after minutes of work
    benchmark = import_module(f"ipujax.analysis.bench.{args.name.replace('-', '_')}")
    folders = [Path(args.measurements)] if args.measurements else []
    tables = benchmark.run(*folders, args.parts)
    written = f"Wrote {', '.join(map(str, save(tables, Path(args.out))))}"
    data = {t.name: {"title": t.title, "note": t.note, "rows": t.rows} for t in tables}
    text = "\n\n".join([*(_text(t) for t in tables if t.printed), written])
    return Output(text, {"version": 1, "tables": data})


def _text(result: "ResultTable") -> str:
    names = list(result.rows[0])
    align = "".join("<" if any(isinstance(row[n], str) for row in result.rows) else ">" for n in names)
    body = table([names, *(list(map(_cell, row.values())) for row in result.rows)], align)
    return "\n".join([result.title, body, *textwrap.wrap(result.note, 110)])


def _cell(value: Any) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:#.3g}"
    if isinstance(value, int):
        return f"{value:,}"
    return "-" if value is None else value
