"""Readers for plain text, and for texts or pairs of texts that have a class or a number each."""

import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from ipujax.data.files import (
    JSON_SUFFIXES,
    PLAIN_SUFFIXES,
    RECORD_SUFFIXES,
    TABLE_SUFFIXES,
    list_files,
    note,
    split_files,
    suffix_of,
)
from ipujax.data.tables import columns
from ipujax.data.tables.cells import column_key, looks_numeric, to_number
from ipujax.data.tables.columns import Wanted
from ipujax.data.tables.labels import class_indices, is_missing, sorted_classes, withheld_marks
from ipujax.data.tables.table import Table, read_table
from ipujax.data.text import conll, tagged
from ipujax.data.text.label_files import label_files, labels_of, line_table
from ipujax.data.tokenizers.tokenizer import Text
from ipujax.reading import DataError, PathLike, read_text

_SUFFIXES = (*PLAIN_SUFFIXES, *TABLE_SUFFIXES)


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """Texts or pairs of texts, with int32 `labels` that index `classes`, or None where there are none.

    For regression `labels` are float32 targets, and `classes` is the name of their column.
    """

    texts: list[Text]
    labels: np.ndarray | None
    classes: tuple[str, ...]

    def __len__(self) -> int:
        return len(self.texts)


class _Labelled(NamedTuple):
    table: Table
    texts: list[Text]
    label: str  #: the column


def text_task(
    path: PathLike,
    text_column: str | None = None,
    label_column: str | None = None,
    pair_column: str | None = None,
) -> Literal["mlm", "classification", "regression", "tagging", "span"]:
    """What a file or folder is for. Labels that are numbers with fractions mean regression."""
    wanted = Wanted(text_column, label_column, pair_column)
    sides = _label_files(path)
    file = split_files(path, (*_SUFFIXES, *conll.COLUMN_SUFFIXES), lambda f: f not in sides)["train"][0]
    if suffix_of(file) not in RECORD_SUFFIXES and conll.looks_like_columns(file):
        return "tagging"
    if suffix_of(file) in JSON_SUFFIXES and re.search(r'"(paragraphs|answers)"\s*:', read_text(file)):
        return "span"
    if labels_file := labels_of(file, sides):
        table = line_table(file, labels_file)
    elif suffix_of(file) in TABLE_SUFFIXES or label_column:
        table = read_table(file, wanted.names)
    else:
        return "mlm"
    if {"context", "question", "answers"} <= table.columns.keys() and suffix_of(file) in RECORD_SUFFIXES:
        return "span"
    if tagged.holds_sentences(table, text_column):
        return "tagging"
    if len(table.columns) == 1 and not (label_column or pair_column):
        return "mlm"
    try:
        label = columns.label_column(table, wanted, columns.text_columns(table, wanted))
    except DataError:  # `read_examples` says why
        return "classification"
    cells = [cell for cell in table.columns.get(label or "", ()) if not is_missing(cell)]
    # One word among the numbers must not turn measurements into thousands of classes.
    is_numeric = sum(map(looks_numeric, cells)) >= 0.9 * len(cells)
    return "regression" if is_numeric and any(to_number(cell) % 1 > 0 for cell in cells) else "classification"


def _label_files(path: PathLike) -> list[Path]:
    path = Path(path).expanduser()
    return label_files(path) if path.is_dir() else []


def _labels_beside(file: Path) -> Path | None:
    """For a file that was named alone."""
    named = list_files(file.parent, (file.suffix.lower(), ".label", ".labels")) if file.is_file() else []
    return labels_of(file, [other for other in named if "label" in other.name.lower()])


def read_documents(path: PathLike, text_column: str | None = None) -> dict[str, list[str]]:
    """The documents of each split: the paragraphs of plain text, or one column of a table."""
    wanted = Wanted(text_column, pairs=False)

    def documents(file: Path) -> list[str]:
        if text_column is not None or suffix_of(file) in TABLE_SUFFIXES:
            table = read_table(file, wanted.names)
            names = columns.text_columns(table, wanted)
            columns.note_unused(table, names, texts_only=True)
            return table.filled(names[0])
        if not (text := read_text(file).strip()):
            raise DataError(file, "has no text")
        return ["\n".join(map(str.strip, part.split("\n"))) for part in re.split(r"\n\s*\n", text)]

    sides = _label_files(path)
    if unread := sides or list(filter(None, [_labels_beside(Path(path).expanduser())])):
        note(
            path,
            f"a language model does not read the labels in {', '.join(file.name for file in unread[:10])}",
        )
    splits = split_files(path, _SUFFIXES, lambda file: file not in sides)
    return {name: [text for file in files for text in documents(file)] for name, files in splits.items()}


def read_examples(
    path: PathLike,
    text_column: str | None = None,
    label_column: str | None = None,
    *,
    labelled: bool = True,
    pair_column: str | None = None,
    pairs: bool | None = None,
    regression: bool = False,
) -> dict[str, Examples]:
    """The labelled texts of each split, in file order. All splits share the classes of `"train"`.

    Args:
        text_column, label_column, pair_column: columns are found by their usual names unless they are given.
        labelled: False, for prediction, reads no labels, and takes each line of plain text as an example.
        pairs: whether each text has a second half. By default the columns' names decide.
        regression: read the labels as numbers.
    """
    wanted = Wanted(text_column, label_column, pair_column, pairs)
    if not labelled:
        sides = _label_files(path)
        splits = split_files(path, _SUFFIXES, lambda file: file not in sides)
        return {
            name: Examples([text for file in files for text in _unlabelled(file, wanted)], None, ())
            for name, files in splits.items()
        }
    parts: dict[str, list[_Labelled]] = {}
    for split, table in _tables(path, wanted):
        first = parts["train"][0] if split != "train" else None
        if part := _labelled(table, wanted, first):
            parts.setdefault(split, []).append(part)
            wanted = wanted._replace(pairs=not isinstance(part.texts[0], str))
    return _with_targets(parts) if regression else _with_classes(parts, is_chosen=label_column is not None)


def _tables(path: PathLike, wanted: Wanted) -> Iterator[tuple[str, Table]]:
    path = Path(path).expanduser()
    sides = _label_files(path) or list(filter(None, [_labels_beside(path)]))
    candidates = list_files(path, PLAIN_SUFFIXES) if path.is_dir() else [path]
    by_line = any(labels_of(file, sides) for file in candidates if suffix_of(file) in PLAIN_SUFFIXES)
    suffixes = PLAIN_SUFFIXES if by_line else TABLE_SUFFIXES
    unread = set(sides)
    for split, files in split_files(path, suffixes, lambda file: file not in sides).items():
        for file in files:
            labels_file = labels_of(file, sides) if by_line else None
            unread -= {labels_file}
            yield split, line_table(file, labels_file) if by_line else read_table(file, wanted.names)
    if names := sorted(file.name for file in unread):
        note(path, f"labels not read, since no plain text matches them: {', '.join(names[:10])}")


def _texts(table: Table, names: tuple[str, ...]) -> list[Text]:
    if len(names) == 1:
        return list(table.filled(names[0]))
    return list(zip(table.filled(names[0]), table.filled(names[1])))


def _labelled(table: Table, wanted: Wanted, training: _Labelled | None) -> _Labelled | None:
    """None for a file beside the `training` one that has no labels."""
    names = columns.text_columns(table, wanted)
    if training is None:
        label = columns.label_column(table, wanted, names)
        if label is None:
            raise columns.no_label_error(table)
    else:
        usual = [] if wanted.label else filter(columns.is_usual_label, table.columns)
        label = table.find([training.label, *usual])
        if label is None or all(map(is_missing, table.columns[label])):
            note(table.path, f"has no labels in a column {training.label!r}, so it is not scored")
            return None
    columns.note_unused(table, (*names, label))
    return _Labelled(table, _texts(table, names), label)


def _with_targets(parts: dict[str, list[_Labelled]]) -> dict[str, Examples]:
    name = parts["train"][0].label
    splits = {}
    for split, members in parts.items():
        targets = np.concatenate([part.table.numbers(part.label) for part in members])
        if split != "train" and len(targets) > 1 and (targets == -1).all():
            note(members[0].table.path, f"every {name!r} is -1, which means withheld, so it is not scored")
        else:
            splits[split] = Examples([text for part in members for text in part.texts], targets, (name,))
    return splits


def _with_classes(parts: dict[str, list[_Labelled]], is_chosen: bool) -> dict[str, Examples]:
    cells = {split: [_class_cells(part, is_chosen) for part in members] for split, members in parts.items()}
    training = [label for labels in cells["train"] for label in labels]
    marks = withheld_marks(training)
    classes = sorted_classes(label for label in training if label not in marks)
    path = parts["train"][0].table.path
    if len(classes) < 2:
        label = next(iter(classes), training[0])
        raise DataError(path, f"every row has the label {label!r}; classification needs at least two")
    if classes == ("-1", "0", "1"):
        note(path, "the label -1 is common, so it is read as a class; delete its rows if it means no label")

    splits = {}
    for split, members in parts.items():
        texts, indices = [], []
        for part, labels in zip(members, cells[split]):
            found = class_indices(part.table, ["" if label in marks else label for label in labels], classes)
            if withheld := int((found < 0).sum()):
                mark = labels[int(found.argmin())]
                rows = f"{withheld:,} of {len(labels):,} rows are left out"
                note(part.table.path, f"{rows}: the label {mark} means that they have none")
            texts += [text for text, index in zip(part.texts, found) if index >= 0]
            indices.append(found[found >= 0])
        if texts:
            splits[split] = Examples(texts, np.concatenate(indices), classes)
    return splits


def _class_cells(part: _Labelled, is_chosen: bool) -> list[str]:
    table, name = part.table, part.label
    labels = table.categories(name)
    if not (is_chosen or columns.is_usual_label(name)) and len(set(labels)) > max(0.9 * len(labels), 20):
        raise table.header_error(f"{name!r} hardly repeats a value, so it is no label; set label_column")
    for row, cell in enumerate(labels):
        if cell.startswith(("[", "{")) and cell.endswith(("]", "}")) and "," in cell:
            raise table.error(row, f"the label {cell[:60]!r} is a list, and each text must have one class")
    return labels


def _unlabelled(file: Path, wanted: Wanted) -> list[Text]:
    if not (wanted.text or wanted.pair) and suffix_of(file) not in TABLE_SUFFIXES:
        if wanted.pairs:
            raise DataError(
                file, "plain text has one text on each line, and pairs need a table of two columns"
            )
        if lines := [line.strip() for line in read_text(file).split("\n") if line.strip()]:
            return list(lines)
        raise DataError(file, "has no text")
    table = read_table(file, wanted.names)
    names = columns.text_columns(table, wanted)
    columns.note_unused(table, (*names, wanted.label and column_key(wanted.label)), texts_only=True)
    return _texts(table, names)
