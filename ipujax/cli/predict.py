"""Use a trained model on new input.

It prints one line for each input. A masked LM fills in each [MASK], and a span model needs a --context.
"""

import argparse
from typing import Any

from ipujax.cli.common import Output, add_config_flags, config_changes

EXAMPLE = """
ipujax predict runs/intents --text "Where is my card?"
ipujax predict runs/intents messages.csv --json labels.json
ipujax predict runs/cora graph.npz
"""
_KEYS = (
    "text_column",
    "sequence_length",
    "batch_size",
    "micro_batches",
    "replicas",
    "system",
    "execution",
    "stages",
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directory", metavar="RUN", help="a run's directory, or its export folder")
    parser.add_argument(
        "file", metavar="INPUT", nargs="?", help="a file or folder in a format that training reads"
    )
    parser.add_argument(
        "--text", action="append", help="a text or question, in place of INPUT; may be repeated"
    )
    parser.add_argument("--context", help="the passage that answers the questions")
    add_config_flags(parser, _KEYS)


def run(args: argparse.Namespace) -> Output:
    if (args.file is None) == (args.text is None) or (args.file and args.context):
        raise ValueError("give either an INPUT file, or --text with any --context")

    from ipujax.train import predict

    inputs = args.file or ([(text, args.context) for text in args.text] if args.context else args.text)
    answers = predict(args.directory, inputs, **config_changes(args))
    lines = ("\t".join(map(_cell, answer.values())) for answer in answers)
    return Output("\n".join(lines), {"version": 1, "predictions": answers})


def _cell(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(f"{name}={_cell(item)}" for name, item in value.items())
    if isinstance(value, list):
        return " ".join(map(_cell, value))
    return f"{value:.6g}" if isinstance(value, float) else " ".join(str(value).split())
