"""Find the fastest configurations that fit, from shapes alone.

The search chooses the micro-batch size, micro-batches, replicas, stages, shards, schedule, recomputation,
memory proportion and offload, and keeps the batch size. It replaces what a YAML file says about them, and
holds fixed any that you give as a flag. The exit code is 1 if nothing fits.

In MODULE:FUNCTION, the function takes no arguments and returns (loss_fn, optimizer, params, batch),
and then a key if the loss takes one.

With --inference it searches the batch too, for a goal within a limit on latency. A decoder's call is one
token for every sequence. A function then returns (fn, (params, batch)) or (fn, (params, state, batch)).
"""

import argparse
import functools

from ipujax.cli.common import Output, add_config_flags, add_target, require_destination, target_and_changes

EXAMPLE = """
ipujax tune bert-large --system bow-pod16 --batch-size 65536 --precision float16 --save tuned.yaml
ipujax tune configs/bert-base-pod16.yaml --micro-batch-size 16 --budget-seconds 60 --poptorch
ipujax tune my_model:build --smallest
ipujax tune bert-base --inference --system bow-pod4 --latency-seconds 0.005 --plot latency.html
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ipujax tune TARGET [options]"
    add = parser.add_argument
    add_target(parser, "whatever `ipujax estimate` takes")
    add("--save", metavar="FILE", help="save the fastest configuration as YAML")
    add("--smallest", action="store_true", help="find the fewest IPUs of the system's kind that fit")
    add("--allow-doubtful", action="store_true", help="let a plan win that may not fit real IPUs")
    add("--keep", type=int, default=3, metavar="N", help="configurations to show (default: 3)")
    add("--budget-seconds", type=float, metavar="X", help="search for at most this long")
    add("--poptorch", action="store_true", help="also show the fastest one's settings for real IPUs")
    add("--quiet", action="store_true", help="show no progress")
    add = parser.add_argument_group("inference").add_argument
    add("--inference", action="store_true", help="tune for serving, and not for training")
    add(
        "--goal",
        choices=("throughput", "latency", "ipus"),
        help="most samples/s (default), or least of these",
    )
    add("--latency-seconds", type=float, metavar="X", help="the longest that a call may take")
    add("--plot", metavar="FILE", help="save latency against throughput as an .html page")
    add_config_flags(parser)


def run(args: argparse.Namespace) -> Output:
    require_destination("--save", args.save)
    require_destination("--plot", args.plot)
    for name in ("smallest", "poptorch") if args.inference else ("goal", "latency_seconds", "plot"):
        if getattr(args, name) not in (None, False):
            needs = "does not go with" if args.inference else "needs"
            raise ValueError(f"--{name.replace('_', '-')} {needs} --inference")
    from ipujax.analysis.tuning import tune_config, tune_inference_config
    from ipujax.analysis.tuning.results import require_page

    if args.plot:
        require_page(args.plot)
    if args.inference:
        goal = args.goal or "throughput"
        search = functools.partial(tune_inference_config, goal=goal, latency_seconds=args.latency_seconds)
    else:
        search = functools.partial(tune_config, smallest=args.smallest)
    target, changes = target_and_changes(args)
    tuning = search(
        target,
        allow_doubtful=args.allow_doubtful,
        keep=args.keep,
        budget_seconds=args.budget_seconds,
        progress=not args.quiet,
        **changes,
    )
    text = str(tuning)
    if args.plot:
        tuning.plot(args.plot)
    if tuning.configurations and args.poptorch:
        text += f"\n\n# The fastest, in PopTorch\n{tuning.best.poptorch}"
    if tuning.configurations and args.save:
        tuning.best.save(args.save)
    return Output(text, tuning.to_dict(), 0 if tuning.configurations else 1)
