"""Readers for plain text and for labelled text."""

import dataclasses
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from ipujax.data.files import DataError, PathLike, read_text, split_files
from ipujax.data.tables import JSON_SUFFIXES, TABLE_SUFFIXES, Table, category, is_number, read_table

_PLAIN_SUFFIXES = (".txt", ".text", ".md", ".rst")
_SUFFIXES = (*_PLAIN_SUFFIXES, *TABLE_SUFFIXES)
_TEXT_COLUMNS = ("text", "sentence", "utterance", "review", "content", "message", "query", "question", "body")
_LABEL_COLUMNS = ("label", "labels", "category", "class", "intent", "target", "sentiment", "topic")


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """Texts, with int32 `labels` that index `classes`, or None where the file has no labels."""

    texts: list[str]
    labels: np.ndarray | None
    classes: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.texts)


def sorted_classes(names: Iterable[str]) -> tuple[str, ...]:
    """The distinct names in an order that no file's row order affects: 2 before 10, if all are numbers."""
    distinct = sorted(set(names))
    if all(re.fullmatch(r"-?\d{1,18}", name) for name in distinct):
        distinct.sort(key=int)
    return tuple(distinct)


def text_task(path: PathLike) -> Literal["mlm", "classification", "span"]:
    """What a file or folder is for: plain text and one-column tables, wider tables, or SQuAD's JSON."""
    file = split_files(path, _SUFFIXES)["train"][0]
    if file.suffix.lower() not in TABLE_SUFFIXES:
        read_text(file)  # So that a missing or binary file is reported as such.
        return "mlm"
    if file.suffix.lower() in JSON_SUFFIXES and re.search(r'"(paragraphs|answers)"\s*:', read_text(file)):
        return "span"
    return "classification" if len(read_table(file).columns) > 1 else "mlm"


def read_documents(path: PathLike, text_column: str | None = None) -> dict[str, list[str]]:
    """The documents of each split: the paragraphs of plain text, or one column of a table."""

    def documents(file: Path) -> list[str]:
        if text_column is not None or file.suffix.lower() in TABLE_SUFFIXES:
            table = read_table(file)
            return table.filled(_text_column(table, text_column))
        if not (text := read_text(file).strip()):
            raise DataError(file, "has no text")
        return [part.strip() for part in re.split(r"\n\s*\n", text)]

    splits = split_files(path, _SUFFIXES)
    return {name: [text for file in files for text in documents(file)] for name, files in splits.items()}


def read_examples(
    path: PathLike, text_column: str | None = None, label_column: str | None = None, *, labelled: bool = True
) -> dict[str, Examples]:
    """The labelled texts of each split, in file order. All splits share the classes of `"train"`.

    Columns are found by their usual names unless they are given. With `labelled=False`, for prediction,
    labels are not read, and a plain text file has one example on each line.
    """
    splits = split_files(path, TABLE_SUFFIXES if labelled else _SUFFIXES)
    if not labelled:
        return {
            name: Examples([text for file in files for text in _unlabelled(file, text_column)], None, ())
            for name, files in splits.items()
        }
    result: dict[str, Examples] = {}
    classes: tuple[str, ...] = ()
    for name, files in splits.items():
        parts = [(table, *_labelled(table, text_column, label_column)) for table in map(read_table, files)]
        classes = classes or sorted_classes(label for _, _, labels in parts for label in labels)
        if len(classes) < 2:
            raise DataError(
                files[0], f"every row has the label {classes[0]!r}; classification needs at least two"
            )
        indices = np.concatenate([class_indices(table, labels, classes) for table, _, labels in parts])
        result[name] = Examples([text for _, texts, _ in parts for text in texts], indices, classes)
    return result


def class_indices(table: Table, labels: Sequence[str], classes: Sequence[str]) -> np.ndarray:
    """Each row's index in `classes`, or -1 for an empty label."""
    index = {name: i for i, name in enumerate(classes)} | {"": -1}
    spelling: dict[str, str] = {}
    for row, label in enumerate(labels):
        if label not in index:
            raise table.error(
                row, f"the label {label[:60]!r} is not among the training file's {len(classes)} classes"
            )
        # Single letters may well differ by case alone; "Spam" and "spam" are a slip.
        if len(label) > 1 and (first := spelling.setdefault(label.casefold(), label)) != label:
            raise table.error(
                row, f"the label {label!r} differs from {first!r} only in case; spell them alike"
            )
    return np.array([index[label] for label in labels], np.int32)


def _text_column(table: Table, chosen: str | None) -> str:
    if name := table.find(_TEXT_COLUMNS, chosen):
        return name
    others = [name for name in table.columns if name not in _LABEL_COLUMNS]
    # A lone column under an unknown name may have no header at all, and its first row would be lost.
    if len(others) == 1 < len(table.columns):
        return others[0]
    raise table.no_column(
        "cannot tell which column is the text: add a header naming it 'text', or set text_column"
    )


def _labelled(table: Table, text_column: str | None, label_column: str | None) -> tuple[list[str], list[str]]:
    label = table.find(_LABEL_COLUMNS, label_column)
    if label is not None and text_column is None and len(table.columns) == 2:
        (text_column,) = set(table.columns) - {label}
    text = _text_column(table, text_column)
    if label is None and len(table.columns) == 2:
        (label,) = set(table.columns) - {text}
    if label is None or label == text:
        raise table.no_column("cannot tell which column is the label: name it 'label', or set label_column")
    labels = [category(cell) for cell in table.filled(label)]
    if len(labels) > 20 and len(set(labels)) == len(labels) and label_column is None:
        kind = "numbers, not classes" if all(map(is_number, labels)) else "no label twice"
        raise table.no_column(f"{label!r} holds {kind}, so it is not the label; set label_column")
    return table.filled(text), labels


def _unlabelled(file: Path, text_column: str | None) -> list[str]:
    if text_column is None and file.suffix.lower() not in TABLE_SUFFIXES:
        if lines := [line.strip() for line in read_text(file).split("\n") if line.strip()]:
            return lines
        raise DataError(file, "has no text")
    table = read_table(file)
    return table.filled(_text_column(table, text_column))
