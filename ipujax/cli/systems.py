"""List the built-in chips, machines and Pods, or show every field of one."""

import argparse
import dataclasses

from ipujax.cli.common import Output
from ipujax.columns import table

EXAMPLE = """
ipujax systems
ipujax systems bow-pod16 --json
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="SYSTEM", nargs="?", help="a name or a YAML file")


def run(args: argparse.Namespace) -> Output:
    from ipujax.hardware import PRESETS, system

    systems = {args.name: system(args.name)} if args.name else PRESETS
    fields = {name: dataclasses.asdict(s) for name, s in systems.items()}
    if args.name:
        text = table(list(fields[args.name].items()), "<<")
    else:
        rows = [
            (
                name,
                s.ipus,
                s.tiles,
                s.tile_bytes // 2**10,
                f"{s.ipus * s.tiles * s.tile_bytes / 2**20:,.0f}",
                f"{s.clock_hz / 1e9:.2f}",
            )
            for name, s in systems.items()
        ]
        text = table([("system", "IPUs", "tiles/IPU", "KiB/tile", "SRAM MiB", "GHz"), *rows], "<>>>>>")
    return Output(text, {"version": 1, "systems": fields})
