"""Use a trained model on new input.

It prints one line for each input. A masked LM fills in each [MASK], and a span model needs a --context.
"""

import argparse
import csv
import io
import re
from pathlib import Path
from typing import Any

from ipujax.cli.common import Output, add_config_flags, config_changes
from ipujax.train.relevance import refuse_unused_flags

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
_FORMULA = re.compile(r"[=@]|[-+](?!\d*\.?\d+(e[-+]?\d+)?$)")  # to a spreadsheet; a signed number is none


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
    from ipujax.train.exports import read_export

    changes = config_changes(args)
    refuse_unused_flags(read_export(Path(args.directory).expanduser()).config.replace(**changes), changes)
    if args.text and changes.get("text_column"):
        raise ValueError("--text-column applies to an INPUT file, not to --text")
    inputs = args.file or ([(text, args.context) for text in args.text] if args.context else args.text)
    answers = predict(args.directory, inputs, **changes)
    return Output(_as_table(answers), {"version": 1, "predictions": answers})


def _as_table(answers: list[dict[str, Any]]) -> str:
    """Tab-separated values that a CSV reader or a spreadsheet takes as the same rows of plain text."""
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(map(_cell, x.values()) for x in answers)
    return text.getvalue().removesuffix("\n")


def _cell(value: Any) -> str:
    words = _words(value)
    return f"'{words}" if _FORMULA.match(words) else words


def _words(value: Any) -> str:
    if isinstance(value, dict):
        return " ".join(f"{_words(name)}={_words(item)}" for name, item in value.items())
    if isinstance(value, list):
        return " ".join(map(_words, value))
    return f"{value:.6g}" if isinstance(value, float) else " ".join(str(value).split())
