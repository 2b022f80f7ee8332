"""Estimate every combination of some settings, as one table.

A key is one of a configuration, such as batch_size, or system.FIELD for a field that `ipujax systems bow`
lists. The last key changes fastest. A value with commas of its own goes in brackets, as in YAML.

A point that fails is a row with its cause, and the exit code is 1 only if all fail. Ctrl-C prints and saves
the rows so far.
"""

import argparse
from typing import Any

from ipujax.cli.common import Output, add_config_flags, add_target, config_changes, require_destination
from ipujax.reading import parse_yaml

EXAMPLE = """
ipujax sweep bert-base --over batch_size=8,16,32 --over system=gc200,bow --save grid.html
ipujax sweep my_model:build --over system.tile_bytes=319488,638976 --save grid.csv
ipujax sweep bert-base --system bow-pod4 --micro-batches 8 --over 'stages=[layer_6],[layer_4,layer_8]'
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ipujax sweep TARGET --over KEY=A,B ... [options]"
    add = parser.add_argument
    add_target(parser, "whatever `ipujax estimate` takes")
    add("--over", action="append", required=True, metavar="KEY=A,B", help="a key and its values; repeatable")
    add("--inference", action="store_true", help="estimate the forward pass alone")
    add("--save", metavar="FILE", help="also save the table, as .csv, .json or an .html page of plots")
    add("--workers", type=int, metavar="N", help="processes to use (default: one for each core)")
    add("--quiet", action="store_true", help="show no progress")
    add_config_flags(parser)


def run(args: argparse.Namespace) -> Output:
    from ipujax.analysis.sweeps.grid import points_of

    require_destination("--save", args.save)
    over = _grid(args.over)
    points_of(over)  # refuses a bad grid before JAX is imported
    from ipujax.analysis.sweeps.entry import sweep
    from ipujax.analysis.sweeps.results import table_suffix

    if args.save is not None:
        table_suffix(args.save)
    found = sweep(
        args.target,
        over,
        inference=args.inference,
        sizes=args.sizes,
        workers=args.workers,
        progress=not args.quiet,
        **config_changes(args),
    )
    if not found.rows:  # an empty table must not replace an earlier one
        raise KeyboardInterrupt
    if args.save:
        found.save(args.save)
    status = 1 if all(row["error"] for row in found.rows) else 0
    return Output(str(found), found.to_dict(), 130 if found.missing else status)


def _grid(arguments: list[str]) -> dict[str, list[Any]]:
    over = {}
    for argument in arguments:
        name, equals, values = argument.partition("=")
        key = name.strip().replace("-", "_")
        if not equals:
            raise ValueError(f"--over takes a key and its values, as in batch_size=8,16, not {argument!r}")
        if key in over:
            raise ValueError(f"--over names {key} twice; list all its values at once")
        over[key] = parse_yaml(f"[{values}]", f"--over {key}")
    return over
