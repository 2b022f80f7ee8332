"""Fit the timing model's constants to a folder of times measured on real IPUs.

The folder holds any of matmul.csv, gather_scatter.csv and transformers.csv (see docs/accuracy.md).
"""

import argparse
from pathlib import Path

from ipujax.cli.common import Output, table

EXAMPLE = """
ipujax calibrate measurements --out my-bow.yaml
ipujax train bert --system my-bow.yaml
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="FOLDER", help="the measurements")
    parser.add_argument("--out", type=Path, metavar="FILE", help="write the constants to a new system file")


def run(args: argparse.Namespace) -> Output:
    from ipujax.analysis.validation.calibration import calibrate
    from ipujax.hardware import FITTED

    if args.out and (args.out.exists() or not args.out.parent.is_dir()):
        raise ValueError(f"--out {args.out} must be a new file in a directory that exists")
    found = calibrate(args.folder, progress=True)
    if args.out:
        args.out.write_text(found.to_yaml(), "utf-8")
    constants = [(name, value, FITTED[name]) for name, value in found.constants.items()]
    errors = [
        (
            name,
            e.rows,
            *("-" if x is None else f"{x:.1%}" for x in (e.fitted, e.cross_validated, e.worst)),
            e.refused,
        )
        for name, e in found.errors.items()
    ]
    text = (
        table([("constant", "fitted", "shipped"), *constants], "<>>") + "\n\nModeled against measured time:\n"
    )
    text += table([("table", "rows", "mean error", "cross-validated", "worst", "refused"), *errors], "<>>>>>")
    data = {
        "version": 1,
        "constants": found.constants,
        "errors": {k: e._asdict() for k, e in found.errors.items()},
    }
    return Output(text, data)
