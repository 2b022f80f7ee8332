"""Show two saved reports side by side.

Each is a file from report.save("a.json") or `ipujax estimate --save a.json`, or a run's directory.
"""

import argparse

from ipujax.cli.common import Output, table

EXAMPLE = """
ipujax estimate bert --micro-batches 2 --save a.json
ipujax estimate bert --micro-batches 4 --save b.json
ipujax compare a.json b.json --save both.html
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", metavar="A", help="the report to start from")
    parser.add_argument("b", metavar="B", help="the report to compare with it")
    parser.add_argument("--save", metavar="FILE", help="also save both profiles as one .html page")


def run(args: argparse.Namespace) -> Output:
    from ipujax.report import comparison, files, page, text

    if args.save is not None and not args.save.lower().endswith(".html"):
        raise ValueError(f"--save must end in .html, not {args.save!r}; --json FILE saves the figures")
    reports = files.read(args.a), files.read(args.b)
    if args.save:
        files.write(args.save, page.render(reports, (args.a, args.b)))
    compared, rows = comparison.compare(*reports), []
    for heading, body in comparison.tables(compared).items():
        rows += [("",) * 4, (heading, *(("",) * 3 if rows else ("A", "B", "change")))]
        rows += ([text.printable([cell]) for cell in (f"  {label}", *cells)] for label, *cells in body)
    notes = (f"Note: {note}" for note in compared["notes"])
    opening = text.printable([f"A: {args.a}", f"B: {args.b}", comparison.headline(compared), *notes])
    return Output(f"{opening}\n{table(rows, '<>>>')}", compared)
