"""Report fit, memory and modeled time from shapes alone.

No data or weights are read, and nothing is compiled. The exit code is 1 if the model does not fit.
The step is one of training, or with --inference the forward pass. For a decoder that is one token, as
it is with --cache-length.

In MODULE:FUNCTION, the function takes no arguments and returns (fn, args) for one call of fn, or
(loss_fn, optimizer, params, batch) for a training step, and then a key if the loss takes one. Arrays
may be jax.ShapeDtypeStruct. --precision mixed puts the function under ipujax.autocast, and --precision
float16 also stores its parameters in float16.
"""

import argparse
from typing import Any

from ipujax.cli.common import Output, add_config_flags, add_target, require_destination, target_and_changes

EXAMPLE = """
ipujax estimate configs/bert-large-pod16.yaml
ipujax estimate google-bert/bert-base-uncased --system bow-pod4 --micro-batches 16 --precision float16
ipujax estimate sage --fanout 15,10 --node-features 128
ipujax estimate llama-7b --cache-length 256 --system bow-pod64 --precision float16
ipujax estimate model.onnx --inference --sizes tokens=128
ipujax estimate my_model:build --system gc200 --save report.html
"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "ipujax estimate TARGET [options]"
    add_target(
        parser,
        "a YAML configuration, a run's directory, a model such as bert-large, a Hugging Face model, an .onnx "
        "file, or MODULE:FUNCTION",
    )
    parser.add_argument("--inference", action="store_true", help="estimate the forward pass alone")
    parser.add_argument(
        "--save", metavar="FILE", help="also save the report, as .html, .json or .trace.json (for Perfetto)"
    )
    parser.add_argument(
        "--options",
        metavar="FILE",
        help="what `ipujax tune --save` wrote for a function or an imported model",
    )
    add_config_flags(parser)


def run(args: argparse.Namespace) -> Output:
    require_destination("--save", args.save)
    from ipujax.analysis.tuning.files import read_saved
    from ipujax.report.text import summary
    from ipujax.train.tasks.graph.fanouts import fanout_remedy

    target, changes = target_and_changes(args)
    options, tuned_for, is_for_serving = read_saved(args.options) if args.options else (None, {}, False)
    target = target.replace(**tuned_for | changes)
    report = target.report(args.inference or is_for_serving, options)
    if args.save:
        report.save(args.save)
    data: Any = report.to_dict()
    if not report.fits and target.run:
        remedy = fanout_remedy(target.run)
        data["advice"] = [remedy.wording()] if remedy else data["advice"]
    return Output(summary(data), data, 0 if report.fits else 1)
