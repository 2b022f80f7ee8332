"""Readers for plain text and for labelled text."""

import dataclasses
import re
from pathlib import Path
from typing import Literal

import numpy as np

from ipujax.data.cells import column_key, is_number
from ipujax.data.files import DataError, PathLike, read_text, split_files
from ipujax.data.tables import JSON_SUFFIXES, TABLE_SUFFIXES, Table, read_table, sorted_classes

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


def _table(file: Path, *chosen: str | None) -> Table:
    return read_table(file, (*_TEXT_COLUMNS, *_LABEL_COLUMNS, *chosen))


def text_task(path: PathLike) -> Literal["mlm", "classification", "span"]:
    """What a file or folder is for: plain text and one-column tables, wider tables, or SQuAD's JSON."""
    file = split_files(path, _SUFFIXES)["train"][0]
    if file.suffix.lower() not in TABLE_SUFFIXES:
        read_text(file)  # So that a missing or binary file is reported as such.
        return "mlm"
    if file.suffix.lower() in JSON_SUFFIXES and re.search(r'"(paragraphs|answers)"\s*:', read_text(file)):
        return "span"
    return "classification" if len(_table(file).columns) > 1 else "mlm"


def read_documents(path: PathLike, text_column: str | None = None) -> dict[str, list[str]]:
    """The documents of each split: the paragraphs of plain text, or one column of a table."""

    def documents(file: Path) -> list[str]:
        if text_column is not None or file.suffix.lower() in TABLE_SUFFIXES:
            table = _table(file, text_column)
            return table.filled(_text_column(table, text_column))
        if not (text := read_text(file).strip()):
            raise DataError(file, "has no text")
        return ["\n".join(map(str.strip, part.split("\n"))) for part in re.split(r"\n\s*\n", text)]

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
        columns = text_column, label_column
        return {
            name: Examples([text for file in files for text in _unlabelled(file, *columns)], None, ())
            for name, files in splits.items()
        }
    result: dict[str, Examples] = {}
    classes: tuple[str, ...] = ()
    for name, files in splits.items():
        tables = [_table(file, text_column, label_column) for file in files]
        parts = [(table, *_labelled(table, text_column, label_column)) for table in tables]
        classes = classes or sorted_classes(label for _, _, labels in parts for label in labels)
        if len(classes) < 2:
            raise DataError(
                files[0], f"every row has the label {parts[0][2][0]!r}; classification needs at least two"
            )
        indices = np.concatenate([table.class_indices(labels, classes) for table, _, labels in parts])
        result[name] = Examples([text for _, texts, _ in parts for text in texts], indices, classes)
    return result


def _text_column(table: Table, chosen: str | None, label: str | None = None) -> str:
    if name := table.find([name for name in _TEXT_COLUMNS if name != label], chosen):
        return name
    # Beside a known label column, the one column of words is the text. With no known name at all the file
    # may have no header, and a guess would lose its first row.
    label = label or table.find(_LABEL_COLUMNS)
    worded = [
        name for name, cells in table.columns.items() if name != label and not all(map(is_number, cells))
    ]
    if label and len(worded) == 1 and worded != ["id"]:
        return worded[0]
    raise table.header_error(
        "cannot tell which column is the text: name it 'text' in a header, or set text_column"
    )


def _labelled(table: Table, text_column: str | None, label_column: str | None) -> tuple[list[str], list[str]]:
    label = table.find(_LABEL_COLUMNS, label_column)
    text = _text_column(table, text_column, label)
    if label is None and len(others := table.columns.keys() - {text, "id"}) == 1:
        (label,) = others
    if label is None or label == text:
        raise table.header_error(
            "cannot tell which column is the label: name it 'label', or set label_column"
        )
    labels = table.categories(label)
    if label not in _LABEL_COLUMNS and label_column is None and len(set(labels)) > max(0.9 * len(labels), 20):
        raise table.header_error(f"{label!r} hardly repeats a value, so it is no label; set label_column")
    for row, cell in enumerate(labels):
        if cell.startswith(("[", "{")) and cell.endswith(("]", "}")) and "," in cell:
            raise table.error(row, f"the label {cell[:60]!r} is a list, and each text must have one class")
    return table.filled(text), labels


def _unlabelled(file: Path, text_column: str | None, label_column: str | None) -> list[str]:
    if text_column is None and file.suffix.lower() not in TABLE_SUFFIXES:
        if lines := [line.strip() for line in read_text(file).split("\n") if line.strip()]:
            return lines
        raise DataError(file, "has no text")
    table = _table(file, text_column, label_column)
    label = table.find([column_key(label_column)]) if label_column else None  # if present, it is not the text
    return table.filled(_text_column(table, text_column, label))
