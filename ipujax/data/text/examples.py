"""The reader for texts, or pairs of texts, that have a class, several classes, a number or no label."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ipujax.data.files import (
    PLAIN_SUFFIXES,
    TABLE_SUFFIXES,
    check_array,
    list_files,
    note,
    split_files,
    suffix_of,
)
from ipujax.data.tables import columns
from ipujax.data.tables.cells import column_key
from ipujax.data.tables.columns import Wanted
from ipujax.data.tables.label_sets import read_marks
from ipujax.data.tables.labels import (
    NO_LABEL_MARKS,
    class_indices,
    is_missing,
    sorted_classes,
    withheld_marks,
)
from ipujax.data.tables.table import Table, read_table
from ipujax.data.text.label_files import label_files, labels_of, line_table
from ipujax.data.text.plain_tables import TEXT_SUFFIXES, UNTYPED_SUFFIXES, is_table
from ipujax.data.tokenizers.tokenizer import Text
from ipujax.reading import DataError, PathLike, decoding, read_text


@dataclasses.dataclass(frozen=True, eq=False)
class Examples:
    """Texts or pairs of texts, with int32 `labels` that index `classes`, or None where there are none.

    For regression `labels` are float32 targets, and `classes` is the name of their column. With several
    labels for a text they are float32 `[texts, classes]`: 1 for yes, 0 for no, and NaN where it is not known.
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


def read_examples(
    path: PathLike,
    text_column: str | None = None,
    label_column: str | None = None,
    *,
    labelled: bool = True,
    pair_column: str | None = None,
    pairs: bool | None = None,
    regression: bool = False,
    multilabel: bool = False,
    classes: Sequence[str] | None = None,
    encoding: str | None = None,
) -> dict[str, Examples]:
    """Return the labelled texts of each split, in file order. All splits share the classes of `"train"`.

    Args:
        text_column, label_column, pair_column: columns are found by their usual names unless they are given.
        labelled: False, for prediction, reads no labels, and takes each line of plain text as an example.
            A blank line or cell gives an empty text.
        pairs: whether each text has a second half. By default the columns' names decide.
        regression: read the labels as numbers.
        multilabel: read any number of labels for each text, from lists or from columns of 0 and 1.
        classes: the classes to use in place of the training labels, such as those of a trained model.
    """
    wanted = Wanted(text_column, label_column, pair_column, pairs)
    with decoding(encoding):
        if not labelled:
            splits = split_files(path, TEXT_SUFFIXES, without=label_files(path))
            return {
                name: Examples([text for file in files for text in _unlabelled(file, wanted)], None, ())
                for name, files in splits.items()
            }
        if multilabel:
            return _with_label_sets(path, wanted)
        parts: dict[str, list[_Labelled]] = {}
        for split, table in _tables(path, wanted):
            first = parts["train"][0] if split != "train" else None
            if part := _labelled(table, wanted, first):
                parts.setdefault(split, []).append(part)
                wanted = wanted._replace(pairs=not isinstance(part.texts[0], str))
    if regression:
        return _with_targets(parts)
    return _with_classes(parts, classes, is_chosen=label_column is not None)


def read_pairs(
    path: PathLike,
    text_column: str | None = None,
    pair_column: str | None = None,
    *,
    encoding: str | None = None,
) -> dict[str, list[Text]]:
    """Return, for each split, pairs of texts that belong together. They have no labels."""
    wanted = Wanted(text_column, None, pair_column, pairs=True)
    splits: dict[str, list[Text]] = {}
    with decoding(encoding):
        for split, table in _tables(path, wanted):
            names = columns.text_columns(table, wanted)
            if (grade := columns.grade_column(table)) and grade not in names:
                raise table.header_error(
                    f"every pair is taken for a match, but {grade!r} grades them; keep only those that "
                    "match, and delete that column"
                )
            columns.note_unused(table, names)
            splits.setdefault(split, []).extend(_texts(*map(table.filled, names)))
    return splits


def _tables(path: PathLike, wanted: Wanted) -> Iterator[tuple[str, Table]]:
    """Yield each file's split and its table."""
    path = Path(path).expanduser()
    labels = label_files(path)
    candidates = list_files(path, TEXT_SUFFIXES) if path.is_dir() else [path]
    by_line = any(labels_of(file, labels) for file in candidates if suffix_of(file) in PLAIN_SUFFIXES)
    suffixes = PLAIN_SUFFIXES if by_line else _table_suffixes(candidates, wanted)
    unread = set(labels)
    for split, files in split_files(path, suffixes, without=labels).items():
        for file in files:
            labels_file = labels_of(file, labels) if by_line else None
            unread -= {labels_file}
            yield split, line_table(file, labels_file) if by_line else read_table(file, wanted.names)
    if names := sorted(file.name for file in unread):
        note(path, f"labels not read, since no plain text matches them: {', '.join(names[:10])}")


def _table_suffixes(files: Sequence[Path], wanted: Wanted) -> Sequence[str]:
    """Return the suffixes of a folder's tables. Plain text counts only if there are no others but JSON."""
    typed = {suffix_of(file) for file in files}.intersection(TABLE_SUFFIXES) - {".json"}
    untyped = (file for file in files if suffix_of(file) in UNTYPED_SUFFIXES)
    if not typed and any(is_table(file, wanted.names) for file in untyped):
        return TEXT_SUFFIXES
    return TABLE_SUFFIXES


def _texts(*halves: list[str]) -> list[Text]:
    return list(halves[0]) if len(halves) == 1 else list(zip(halves[0], halves[1]))


def _labelled(table: Table, wanted: Wanted, training: _Labelled | None) -> _Labelled | None:
    """Return a table's texts and labels, or None for one beside the `training` table that has no labels."""
    names = columns.text_columns(table, wanted)
    if training is None:
        label = columns.label_column(table, wanted, names)
        if label is None:
            raise columns.no_label_error(table)
    else:
        usual = [] if wanted.label else filter(columns.is_usual_label, table.columns)
        label = table.find([training.label, *usual])
        if label is None or _are_withheld(table.categories(label, allow_empty=True)):
            note(table.path, f"has no labels in a column {training.label!r}, so it is not scored")
            return None
    columns.note_unused(table, (*names, label))
    return _Labelled(table, _texts(*map(table.filled, names)), label)


def _are_withheld(labels: list[str]) -> bool:
    """Return whether a test file hides its labels, which it may do with -1 even where that is a class."""
    return all(map(is_missing, labels)) or (len(labels) > 1 and {*labels} == {"-1"})


def _with_targets(parts: dict[str, list[_Labelled]]) -> dict[str, Examples]:
    name = parts["train"][0].label
    splits = {}
    for split, members in parts.items():
        targets = np.concatenate([part.table.numbers(part.label) for part in members])
        splits[split] = Examples([text for part in members for text in part.texts], targets, (name,))
    return splits


def _with_label_sets(path: PathLike, wanted: Wanted) -> dict[str, Examples]:
    """Read the files with the columns of the first. The classes are those of all splits."""
    parts: dict[str, list[Examples]] = {}
    names = labels = ()
    first = None
    for split, table in _tables(path, wanted):
        if not labels:
            first = table
            names, labels = columns.label_set_columns(table, wanted)
        if split != "train" and all(is_missing(x) for name in labels for x in table.columns.get(name, ())):
            note(table.path, f"has no labels in a column {labels[0]!r}, so it is not scored")
            continue
        columns.note_unused(table, [table.named(name) for name in (*names, *labels)])
        marks, classes = read_marks(table, labels, like=first)
        if classes and (is_unknown := np.isnan(marks).all(1)).any():
            none = "[]" if len(labels) == 1 else "0 in each column"
            cause = f"the labels are missing; write {none} if there are none, or delete the row"
            raise table.error(is_unknown.argmax(), cause)
        parts.setdefault(split, []).append(Examples(_texts(*map(table.filled, names)), marks, classes))
    if not any(np.any(part.labels == 1) for part in parts["train"]):
        raise DataError(path, "no training text has any label")
    found = (name for members in parts.values() for part in members for name in part.classes)
    classes = labels if len(labels) > 1 else sorted_classes(found)
    return {split: _joined(path, members, classes) for split, members in parts.items()}


def _joined(path: PathLike, parts: list[Examples], classes: tuple[str, ...]) -> Examples:
    """Join marked texts. Those of a file that never names a class do not have it."""
    texts = [text for part in parts for text in part.texts]
    place = {name: i for i, name in enumerate(classes)}
    check_array(Path(path), f"{len(classes):,} labels for each text", 4 * len(texts) * len(classes))
    marks = np.zeros((len(texts), len(classes)), np.float32)
    for part, rows in zip(parts, np.split(marks, np.cumsum([len(part) for part in parts]))):
        rows[:, [place[name] for name in part.classes]] = part.labels
    return Examples(texts, marks, classes)


def _with_classes(
    parts: dict[str, list[_Labelled]], given: Sequence[str] | None, is_chosen: bool
) -> dict[str, Examples]:
    cells = {split: [_class_cells(part, is_chosen) for part in members] for split, members in parts.items()}
    training = [label for labels in cells["train"] for label in labels]
    classes = tuple(given or sorted_classes(set(training) - withheld_marks(training)))
    marks = {*NO_LABEL_MARKS} - {*classes}
    path = parts["train"][0].table.path
    if len(classes) < 2:
        label = next(iter(classes), training[0])
        raise DataError(path, f"every row has the label {label!r}; classification needs at least two")
    is_scale = len(classes) == 2 or "-2" in classes
    for mark in NO_LABEL_MARKS:
        if mark in classes and not is_scale:
            advice = "delete its rows if it means no label"
            note(path, f"the label {mark} is common, so it is read as a class; {advice}")

    splits = {}
    for split, members in parts.items():
        texts, indices = [], []
        for part, labels in zip(members, cells[split]):
            known = ["" if label in marks else label for label in labels]
            found = class_indices(part.table, known, classes, are_given=bool(given))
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
            raise table.error(
                row, f"the label {cell[:60]!r} is a list; for several labels, set task to multilabel"
            )
    return labels


def _unlabelled(file: Path, wanted: Wanted) -> list[Text]:
    """Return a text for every line or row, the blank ones too, so that answers stand beside their texts."""
    if not (wanted.text or wanted.pair or is_table(file, wanted.names)):
        if wanted.pairs:
            raise DataError(
                file, "plain text has one text on each line, and pairs need a table of two columns"
            )
        if not (text := read_text(file)).strip():
            raise DataError(file, "has no text")
        return [line.strip() for line in text.removesuffix("\n").split("\n")]
    table = read_table(file, wanted.names)
    names = columns.text_columns(table, wanted)
    columns.note_unused(table, (*names, wanted.label and column_key(wanted.label)), texts_only=True)
    return _texts(*(table.columns[name] for name in names))
