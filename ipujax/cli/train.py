"""Train BERT, a decoder or a graph network on virtual IPUs.

Every key of a YAML configuration is also a flag, and flags win. With no --data, a built-in data set is used.
Ctrl-C saves a checkpoint.
"""

import argparse
import sys
import traceback
from collections.abc import Collection
from pathlib import Path
from typing import Any

from ipujax.cli.common import Output, add_config_flags, config_changes, require_destination
from ipujax.columns import table
from ipujax.train import RunConfig

EXAMPLE = """
ipujax train bert
ipujax train gnn --model gat --data cora.npz --out runs/cora
ipujax train gnn --model sage --data ogbn_arxiv --fanout 15,10
ipujax train gnn --task link --data friendships.csv --out runs/friends
ipujax train bert --pretrained google/bert_uncased_L-2_H-128_A-2 --data reviews.csv --epochs 2
ipujax train distilbert/distilgpt2 --data letters.txt --system bow-pod4 --shards 4 --micro-batches 8
ipujax train run.yaml --system bow-pod4 --micro-batches 8
ipujax train runs/cora --resume
ipujax train gnn --model gin --precision float16 --check-numerics --page numerics.html
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ipujax train TARGET [options]"
    parser.add_argument(
        "target", metavar="TARGET", help="bert, decoder, gnn, a YAML configuration, or a run's directory"
    )
    parser.add_argument("--out", metavar="DIR", help="the run's directory (default: a new one in runs/)")
    parser.add_argument("--resume", action="store_true", help="go on from the last sound checkpoint")
    parser.add_argument("--overwrite", action="store_true", help="replace the run in --out")
    parser.add_argument("--quiet", action="store_true", help="show no progress")
    parser.add_argument(
        "--check-numerics", action="store_true", help="say what overflows in the first step, and do not train"
    )
    parser.add_argument(
        "--page", metavar="FILE", help="with --check-numerics, also save its findings as .html"
    )
    add_config_flags(parser)
    group = parser.add_argument_group("several processes", "Run the same command in each; they share --out.")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    group.add_argument("--processes", type=int, metavar="N", help="how many there are")
    group.add_argument("--process-id", type=int, metavar="N", help="which this is, from 0")


def run(args: argparse.Namespace) -> Output:
    changes = config_changes(args)
    config = RunConfig.named(args.target).replace(**changes)
    if args.check_numerics:
        return _check_numerics(args, config, changes)
    if args.page:
        raise ValueError("--page needs --check-numerics")
    out = args.out or (args.target if args.resume and Path(args.target).is_dir() else None)
    if args.resume and not out:
        raise ValueError(f"{args.target} is not a run's directory to resume; name one, or give --out")
    cluster = args.coordinator, args.processes, args.process_id
    if 0 < cluster.count(None) < 3:
        raise ValueError("--coordinator, --processes and --process-id go together")

    from ipujax.train import join_processes, train

    sys.unraisablehook = _unless_abandoned_write
    if args.coordinator:
        join_processes(*cluster)
    result = train(
        config, out, resume=args.resume, overwrite=args.overwrite, progress=not args.quiet, flags=changes
    )
    if args.process_id:
        return Output("", None)
    numbers = {name: value for name, value in result.metrics.items() if isinstance(value, int | float)}
    rows = [(name, f"{value:,.0f}" if value >= 1000 else f"{value:.4g}") for name, value in numbers.items()]
    return Output(f"{result.report}\n\n{table(rows, '<>')}\n\nSaved in {result.directory}", result.to_dict())


def _check_numerics(args: argparse.Namespace, config: RunConfig, flags: Collection[str]) -> Output:
    if args.resume or args.coordinator:
        raise ValueError(
            "--check-numerics looks at a first step in one process; drop --resume and --coordinator"
        )
    if args.page and not args.page.lower().endswith(".html"):
        raise ValueError(f"--page must end in .html, not {args.page!r}")
    require_destination("--page", args.page)
    from ipujax.train import check_numerics

    found = check_numerics(config, flags=flags)
    if args.page:
        found.save(args.page)
    return Output(str(found), found.to_dict(), 1 if found.first_failure else 0)


def _unless_abandoned_write(unraisable: Any) -> None:
    """Hide the traceback that each write still under way would print when a save fails."""
    modules = [frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(unraisable.exc_traceback)]
    # Such a write reports to an event loop that has closed, and the loop itself raises.
    if unraisable.exc_type is not RuntimeError or modules[-1:] != ["asyncio.base_events"]:
        sys.__unraisablehook__(unraisable)
