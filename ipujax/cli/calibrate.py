"""Fit the timing model's constants to folders of times measured on real hardware.

docs/accuracy.md lists the tables that a folder may hold, and their columns. Each table is read from the first
folder that has it. In a clone of the repository, benchmarks/measurements holds published runs.
"""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ipujax.cli.common import Output
from ipujax.columns import table

if TYPE_CHECKING:
    from ipujax.analysis.validation.errors import Errors

EXAMPLE = """
ipujax calibrate measurements benchmarks/measurements --out my-bow.yaml
ipujax train bert --system my-bow.yaml
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folders", metavar="FOLDER", nargs="+", help="the measurements")
    parser.add_argument("--out", type=Path, metavar="FILE", help="write the constants to a new system file")


def run(args: argparse.Namespace) -> Output:
    from ipujax.analysis.validation.calibration import calibrate
    from ipujax.hardware import FITTED
    from ipujax.hardware.devices import A100
    from ipujax.report.trust import SPREADS

    if args.out and (args.out.exists() or not args.out.parent.is_dir()):
        raise ValueError(f"--out {args.out} must be a new file in a directory that exists")
    found = calibrate(*args.folders, progress=True)
    if args.out and not found.constants:
        raise ValueError("--out writes a system of IPUs, but these are measurements of an A100 only")
    if args.out:
        args.out.write_text(found.to_yaml(), "utf-8")
    blocks = (
        _constants("constant", found.constants, FITTED),
        _errors("table", found.errors),
        _errors("family of model", found.family_errors),
        str(found.headline or ""),
        _constants("spread of a range, for time in", found.spreads, SPREADS),
        _constants("constant of the A100", found.a100_constants, A100._asdict()),
        _errors("operation on the A100", found.a100_errors),
    )
    data: dict[str, Any] = {"version": 1, **found._asdict()}
    data["headline"] = found.headline and found.headline._asdict()
    del data["predictions"]
    for key in "errors", "family_errors", "a100_errors":
        data[key] = {name: errors._asdict() for name, errors in data[key].items()}
    return Output("\n\n".join(filter(None, blocks)), data)


def _constants(heading: str, fitted: Mapping[str, float], shipped: Mapping[str, float]) -> str:
    rows = [(name, value, shipped[name]) for name, value in fitted.items()]
    return table([(heading, "fitted", "shipped"), *rows], "<>>") if rows else ""


def _errors(heading: str, found: Mapping[str, "Errors"]) -> str:
    rows = []
    for name, errors in found.items():
        shares = errors.fitted, errors.cross_validated, errors.worst
        percents = ("-" if share is None else f"{share:.1%}" for share in shares)
        rows.append((name, errors.rows, *percents, errors.refused))
    header = heading, "rows", "mean error of modeled time", "when left out", "worst", "refused"
    return table([header, *rows], "<>>>>>") if rows else ""
