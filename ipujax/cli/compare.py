"""Show two saved reports, or two sweeps, side by side.

A report is a file from report.save("a.json") or `ipujax estimate --save a.json`, or a run's directory.
A sweep is a file from `ipujax sweep --save a.json`.
"""

import argparse
import math
from typing import TYPE_CHECKING, Any, NamedTuple

from ipujax.cli.common import Output
from ipujax.columns import table

if TYPE_CHECKING:
    from ipujax.analysis.sweeps.results import Sweep
    from ipujax.report.schema import Document

EXAMPLE = """
ipujax estimate bert --micro-batches 4 --save before.json
ipujax estimate bert --micro-batches 2 --save after.json
ipujax compare before.json after.json --save both.html
ipujax compare before.json after.json --max-slowdown 2
"""


class _Compared(NamedTuple):
    text: str
    data: dict[str, Any]
    regressions: list[str]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the report or sweep to start from")
    parser.add_argument("b", metavar="B", help="the one to compare with it")
    parser.add_argument("--save", metavar="FILE", help="also save two reports' profiles as one .html page")
    parser.add_argument(
        "--max-slowdown",
        type=percent,
        metavar="PERCENT",
        help="exit with 1 if B is slower by more than this, or has a worse verdict",
    )


def percent(text: str) -> float:
    """Parse `2` or `2%`. Argparse names this function if it cannot."""
    if not 0 <= (number := float(text.removesuffix("%"))) < math.inf:
        raise argparse.ArgumentTypeError(f"expected a percentage of at least 0, not {text!r}")
    return number


def run(args: argparse.Namespace) -> Output:
    from ipujax.analysis.sweeps.results import FORMAT, Sweep
    from ipujax.report import files, text

    if args.save is not None and not args.save.lower().endswith(".html"):
        raise ValueError(f"--save must end in .html, not {args.save!r}; --json FILE saves the figures")
    a, b = (
        Sweep.from_dict(found, path)
        if isinstance(found, dict) and found.get("format") == FORMAT
        else files.checked(path, found)
        for path, found in map(files.parse, (args.a, args.b))
    )
    if isinstance(a, Sweep) and isinstance(b, Sweep):
        compared = _of_sweeps(a, b, args)
    elif isinstance(a, Sweep) or isinstance(b, Sweep):
        raise ValueError(f"of {args.a} and {args.b}, one is a sweep and one a report; give two of a kind")
    else:
        compared = _of_reports(a, b, args)
    lines = [text.printable([f"A: {args.a}", f"B: {args.b}"]), compared.text]
    if args.max_slowdown is None:
        return Output("\n".join(lines), compared.data)
    passed = f"Passed: B is at most {args.max_slowdown:g}% slower, and has no worse verdict"
    lines += ["", *([f"FAILED: {cause}" for cause in compared.regressions] or [passed])]
    data = compared.data | {"regressions": compared.regressions}
    return Output("\n".join(lines), data, 1 if compared.regressions else 0)


def _of_reports(a: "Document", b: "Document", args: argparse.Namespace) -> _Compared:
    from ipujax.report import comparison, page, text
    from ipujax.writing import write_users_file

    if args.save:
        write_users_file(args.save, page.render((a, b), (args.a, args.b)))
    compared, rows = comparison.compare(a, b), []
    for heading, body in comparison.tables(compared).items():
        rows += [("",) * 4, (heading, *(("",) * 3 if rows else ("A", "B", "change")))]
        rows += ([text.printable([cell]) for cell in (f"  {label}", *cells)] for label, *cells in body)
    opening = text.printable([comparison.headline(compared), *(f"Note: {x}" for x in compared["notes"])])
    cause = comparison.regression(compared["totals"], args.max_slowdown or 0)
    return _Compared(f"{opening}\n{table(rows, '<>>>')}", compared, [cause] if cause else [])


def _of_sweeps(a: "Sweep", b: "Sweep", args: argparse.Namespace) -> _Compared:
    from ipujax.analysis.sweeps.comparison import compare_sweeps, comparison_table, sweep_regressions

    if args.save:
        raise ValueError("--save shows the profiles of two reports, and a sweep has none; use --json FILE")
    compared = compare_sweeps(a, b)
    return _Compared(
        comparison_table(compared), compared, sweep_regressions(compared, args.max_slowdown or 0)
    )
