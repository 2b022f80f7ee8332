"""Find the fastest configurations that fit, from shapes alone.

The search chooses the micro-batch size, micro-batches, replicas, stages, shards, schedule, recomputation,
memory proportion and offload, and keeps the batch size. It replaces what a YAML file says about them, and
holds fixed any that you give as a flag. The exit code is 1 if nothing fits.

In MODULE:FUNCTION, the function takes no arguments and returns (loss_fn, optimizer, params, batch),
and then a key if the loss takes one.
"""

import argparse

from ipujax.cli.common import Output, add_config_flags, changes_for_target, require_destination

EXAMPLE = """
ipujax tune bert-large --system bow-pod16 --batch-size 65536 --precision float16 --save tuned.yaml
ipujax tune configs/bert-base-pod16.yaml --micro-batch-size 16 --budget-seconds 60 --poptorch
ipujax tune my_model:build --smallest
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ipujax tune TARGET [options]"
    add = parser.add_argument
    add("target", metavar="TARGET", help="whatever `ipujax estimate` takes, if it trains")
    add("--save", metavar="FILE", help="save the fastest configuration as YAML")
    add("--smallest", action="store_true", help="find the fewest IPUs of the system's kind that fit")
    add("--keep", type=int, default=3, metavar="N", help="configurations to show (default: 3)")
    add("--budget-seconds", type=float, metavar="X", help="search for at most this long")
    add("--poptorch", action="store_true", help="also show the fastest one's settings for real IPUs")
    add("--quiet", action="store_true", help="show no progress")
    add_config_flags(parser)


def run(args: argparse.Namespace) -> Output:
    require_destination("--save", args.save)
    from ipujax.analysis.tuning import tune_config

    tuning = tune_config(
        args.target,
        smallest=args.smallest,
        keep=args.keep,
        budget_seconds=args.budget_seconds,
        progress=not args.quiet,
        **changes_for_target(args),
    )
    text = str(tuning)
    if tuning.configurations and args.poptorch:
        text += f"\n\n# The fastest, in PopTorch\n{tuning.best.poptorch}"
    if tuning.configurations and args.save:
        tuning.best.save(args.save)
    return Output(text, tuning.to_dict(), 0 if tuning.configurations else 1)
