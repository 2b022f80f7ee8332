"""Which task a file or folder of text is for."""

import contextlib
import re
from pathlib import Path
from typing import Literal

from ipujax.data.files import JSON_SUFFIXES, RECORD_SUFFIXES, split_files, suffix_of
from ipujax.data.tables import columns
from ipujax.data.tables.label_sets import holds_lists
from ipujax.data.tables.labels import are_measurements
from ipujax.data.tables.table import Table, read_table
from ipujax.data.text import conll, tagged
from ipujax.data.text.label_files import label_files, labels_of, line_table
from ipujax.data.text.plain_tables import TEXT_SUFFIXES, has_label_column, is_table
from ipujax.reading import DataError, PathLike, decoding, read_blocks

TextTask = Literal["mlm", "classification", "multilabel", "regression", "tagging", "span", "embedding"]

_SQUAD_KEY = re.compile(r'"(paragraphs|answers)"\s*:')


def text_task(
    path: PathLike,
    text_column: str | None = None,
    label_column: str | None = None,
    pair_column: str | None = None,
    *,
    encoding: str | None = None,
) -> TextTask:
    """Return the task that a file or folder is for.

    Labels mean regression if they are numbers that have fractions, or that hardly repeat. Lists, or several
    columns of 0 and 1, mean several labels for a text. Pairs without labels train an embedding.

    Raises:
        DataError: if the data could be for either of two tasks.
    """
    with decoding(encoding):
        return _task(path, columns.Wanted(text_column, label_column, pair_column))


def _task(path: PathLike, wanted: columns.Wanted) -> TextTask:
    labels = label_files(path) if Path(path).expanduser().is_dir() else []
    file = split_files(path, (*TEXT_SUFFIXES, *conll.COLUMN_SUFFIXES), without=labels)["train"][0]
    if suffix_of(file) not in RECORD_SUFFIXES and conll.looks_like_columns(file):
        return "tagging"
    if suffix_of(file) in JSON_SUFFIXES and any(map(_SQUAD_KEY.search, read_blocks(file, 2**22))):
        return "span"
    if labels_file := labels_of(file, labels):
        table = line_table(file, labels_file)
    elif wanted.label or is_table(file, wanted.names):
        table = read_table(file, wanted.names)
    elif has_label_column(file):
        raise DataError(
            file,
            "looks like a table with labels, but no header names its columns 'text' and 'label'; add one, "
            "or set text_column and label_column, or set task to mlm to train on it as plain text",
        )
    else:
        return "mlm"
    if {"context", "question", "answers"} <= table.columns.keys() and suffix_of(file) in RECORD_SUFFIXES:
        return "span"
    if tagged.holds_sentences(table, wanted.text):
        return "tagging"
    if len(table.columns) == 1 and not (wanted.label or wanted.pair):
        return "mlm"
    return _table_task(table, wanted)


def _table_task(table: Table, wanted: columns.Wanted) -> TextTask:
    with contextlib.suppress(DataError):
        texts = columns.text_columns(table, wanted)
        others = columns.unused_columns(table, texts)
        if texts[-1] == "positive":  # Its name says that it matches, so no other column need be a label.
            others = list(filter(columns.is_usual_label, others))
        if len(texts) == 2 and not (wanted.label or others):
            return "embedding"
    try:
        texts, (label, *further) = columns.label_set_columns(table, wanted)
    except DataError:  # `read_examples` says why
        return "classification"
    # Flags beside a column of another kind may only describe the text.
    if further and not wanted.label and columns.unused_columns(table, (*texts, label, *further)):
        return "classification"
    if further:
        return "multilabel"
    if holds_lists(table, label):
        words = [len(text.split()) for text in table.columns[texts[0]]]
        has_tags = max(words) > 2 and words == [cell.count(",") + 1 for cell in table.columns[label]]
        return "tagging" if has_tags else "multilabel"
    if are_measurements(table, label, is_named_as_classes=columns.is_usual_label(label)):
        return "regression"
    return "classification"
