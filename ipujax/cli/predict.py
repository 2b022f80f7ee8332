"""Use a trained or published model on new input.

It prints one line for each input, even a blank one. A masked LM fills in each [MASK], and a span model
needs a --context.
"""

import argparse
import csv
import io
import itertools
import re
import sys
from typing import Any

from ipujax.cli import float8
from ipujax.cli.common import Output, add_config_flags, config_changes, printable, require_destination

EXAMPLE = """
ipujax predict runs/intents --text "Where is my card?"
ipujax predict runs/intents messages.csv --json labels.json
ipujax predict runs/intents messages.csv --precision float8 --system c600
ipujax predict dslim/bert-base-NER --text "Trains from Bristol to Oslo"
ipujax predict cross-encoder/ms-marco-MiniLM-L6-v2 --text "Is tea hot?" --pair "Tea is served hot."
ipujax predict sentence-transformers/all-MiniLM-L6-v2 passages.txt --save vectors.npy
ipujax predict runs/cora graph.npz
ipujax predict runs/solubility --text "CC(=O)Nc1ccc(O)cc1"
ipujax predict runs/friends friendships.csv --links candidates.csv
"""
_KEYS = (
    "encoding",
    "text_column",
    "pair_column",
    "time_column",
    "source_column",
    "target_column",
    "smiles_column",
    "sequence_length",
    "fanout",
    "batch_size",
    "micro_batches",
    "replicas",
    "shards",
    "system",
    "execution",
    "stages",
    "schedule",
    "offload",
    "memory_proportion",
    "memory_margin",
)
_FOR_INFERENCE = {"schedule": ("grouped", "phased"), "offload": ("auto",)}
_FORMULA = re.compile(r"[=@]|[-+](?!\d*\.?\d+(e[-+]?\d+)?$)")  # to a spreadsheet; a signed number is none


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "directory",
        metavar="RUN",
        help="a run's directory, its export folder, or a Hugging Face name or folder",
    )
    parser.add_argument(
        "file", metavar="INPUT", nargs="?", help="a file or folder in a format that training reads"
    )
    parser.add_argument(
        "--text", action="append", help="a text, question or SMILES, in place of INPUT; may be repeated"
    )
    parser.add_argument(
        "--pair", action="append", help="a text's second half; one for each --text, or one of either for all"
    )
    parser.add_argument("--context", help="the passage that answers the questions")
    parser.add_argument(
        "--links", metavar="FILE", help="a table of the pairs of nodes to score (default: the graph's edges)"
    )
    parser.add_argument(
        "--save", metavar="FILE.npy", help="write embeddings as an array, with a row for each input"
    )
    parser.add_argument(
        "--precision",
        choices=("float32", "float16", "float8"),
        default=argparse.SUPPRESS,
        help="by default the model's own; float8 also shows its modeled gain and how the answers changed",
    )
    add_config_flags(parser, _KEYS)


def run(args: argparse.Namespace) -> Output:
    if (args.file is None) == (args.text is None) or (args.file and (args.context or args.pair)):
        raise ValueError("give either an INPUT file, or --text with any --pair or --context")
    inputs = args.file or _texts(args)
    changes = config_changes(args)
    is_float8 = changes.get("precision") == "float8"
    if is_float8:
        del changes["precision"]
    for key, choices in _FOR_INFERENCE.items():
        if changes.get(key) not in (None, *choices):
            raise ValueError(f"to predict, --{key} is {' or '.join(choices)}, not {changes[key]}")
    for key in ("encoding", "text_column", "pair_column", "smiles_column"):
        if args.text and changes.get(key):
            raise ValueError(f"--{key.replace('_', '-')} applies to an INPUT file, not to --text")
    if args.save and not args.save.endswith(".npy"):
        raise ValueError(f"--save must end in .npy, not {args.save!r}")
    require_destination("--save", args.save)

    from ipujax.train.inference.prediction import open_model
    from ipujax.train.relevance import refuse_unused_flags
    from ipujax.train.tasks.registry import task_of

    model = open_model(args.directory)
    refuse_unused_flags(model.config.replace(**changes), changes)
    if task_of(model.config).takes_word_lists and (args.context or args.pair):
        raise ValueError("this model tags the words of one text, and takes no --pair or --context")
    if args.save and model.config.task != "embedding":
        raise ValueError(
            f"--save writes embeddings, and this model's task is {model.config.task}; use --json"
        )
    request, further = model.read(inputs, links=args.links, **changes), {}
    if request and is_float8:
        answers, comparison = request.compared_in_float8()
        print(printable(float8.as_text(comparison)), file=sys.stderr)
        further["float8"] = float8.as_json(comparison)
    else:
        answers = request.answers() if request else []
    text = _saved(answers, args.save) if args.save else _as_table(answers)
    return Output(text, {"version": 1, "predictions": answers} | further)


def _saved(answers: list[dict[str, Any]], file: str) -> str:
    """Write the embeddings, with zeros for a blank input, and say so."""
    import numpy as np

    vectors = [answer["embedding"] or () for answer in answers]
    blank = [0.0] * max(map(len, vectors))
    np.save(file, np.array([vector or blank for vector in vectors], np.float32))
    return f"Saved an array of {len(vectors):,} x {len(blank):,} in {file}"


def _texts(args: argparse.Namespace) -> list[Any]:
    if args.context and args.pair:
        raise ValueError("give --pair or --context, not both")
    seconds = [args.context] if args.context else args.pair
    if not seconds:
        return args.text
    if len(seconds) == len(args.text):
        return list(zip(args.text, seconds))
    if 1 not in (len(args.text), len(seconds)):
        counts = f"{len(args.text)} --text and {len(seconds)} --pair"
        raise ValueError(f"there are {counts}; give as many of each, or one of either")
    return list(itertools.product(args.text, seconds))


def _as_table(answers: list[dict[str, Any]]) -> str:
    """Return tab-separated values that a CSV reader or a spreadsheet takes as the same rows of text."""
    text = io.StringIO()
    csv.writer(text, delimiter="\t", lineterminator="\n").writerows(map(_cell, x.values()) for x in answers)
    return text.getvalue().removesuffix("\n")


def _cell(value: Any) -> str:
    words = _words(value)
    return f"'{words}" if _FORMULA.match(words) else words


def _words(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, dict):
        return " ".join(f"{_words(name)}={_words(item)}" for name, item in value.items())
    if isinstance(value, list):
        items = list(map(_words, value))
        return (", " if any(" " in item for item in items) else " ").join(items)
    return f"{value:.6g}" if isinstance(value, float) else " ".join(str(value).split())
