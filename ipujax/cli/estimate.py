"""Report fit, memory and modeled time from shapes alone.

No data or weights are read, and nothing is compiled. The exit code is 1 if the model does not fit.
The step is one of training, or with --cache-length one token of a decoder's generation.

In MODULE:FUNCTION, the function takes no arguments and returns (fn, args) for one call of fn, or
(loss_fn, optimizer, params, batch) for a training step, and then a key if the loss takes one. Arrays
may be jax.ShapeDtypeStruct. --precision mixed puts the function under ipujax.autocast, and --precision
float16 also stores its parameters in float16.
"""

import argparse
from typing import Any

from ipujax.cli.common import Output, add_config_flags, changes_for_target, require_destination

EXAMPLE = """
ipujax estimate configs/bert-large-pod16.yaml
ipujax estimate google-bert/bert-base-uncased --system bow-pod4 --micro-batches 16 --precision float16
ipujax estimate sage --fanout 15,10 --node-features 128
ipujax estimate llama-7b --cache-length 256 --system bow-pod64 --precision float16
ipujax estimate my_model:build --system gc200 --save report.html
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ipujax estimate TARGET [options]"
    parser.add_argument(
        "target",
        metavar="TARGET",
        help="a YAML configuration, a run's directory, a model such as bert-large, a Hugging Face model, "
        "or MODULE:FUNCTION",
    )
    parser.add_argument(
        "--save", metavar="FILE", help="also save the report, as .html, .json or .trace.json (for Perfetto)"
    )
    parser.add_argument("--options", metavar="FILE", help="what `ipujax tune MODULE:FUNCTION --save` wrote")
    add_config_flags(parser)


def run(args: argparse.Namespace) -> Output:
    require_destination("--save", args.save)
    from ipujax.analysis.tuning.files import read_saved
    from ipujax.report.text import summary
    from ipujax.train import RunConfig, estimate
    from ipujax.train.estimates import names_function
    from ipujax.train.tasks.graph.fanouts import fanout_remedy

    changes = changes_for_target(args)
    options, tuned_for = read_saved(args.options) if args.options else (None, {})
    changes = tuned_for | changes
    report = estimate(args.target, options=options, **changes)
    if args.save:
        report.save(args.save)
    data: Any = report.to_dict()
    if not report.fits and not names_function(args.target):
        remedy = fanout_remedy(RunConfig.named(args.target).replace(**changes))
        data["advice"] = [remedy.wording()] if remedy else data["advice"]
    return Output(summary(data), data, 0 if report.fits else 1)
