"""What the columns of a table of nodes, edges or graphs are for: labels, features, or neither.

A column that has no meaning of its own is a feature, numeric if its cells are numbers and one-hot if they are
not. Text that few rows share, such as an e-mail address, names its row and is no feature.
"""

import collections
import dataclasses
import re
from collections.abc import Collection
from typing import Any

import numpy as np

from ipujax.data.files import listed, note
from ipujax.data.graphs import parts
from ipujax.data.graphs.dataset import Task
from ipujax.data.graphs.masks import all_split_columns
from ipujax.data.graphs.options import ReadOptions
from ipujax.data.tables.cells import category, column_key, looks_numeric
from ipujax.data.tables.label_sets import holds_label_sets, read_marks
from ipujax.data.tables.labels import class_indices, is_missing, sorted_classes
from ipujax.data.tables.table import Table

GRAPH_ID = ("graph", "graph_id", "molecule", "molecule_id")
LABEL = ("label", "class", "category", "target")
_REMARKS = ("description", "note", "notes", "comment", "comments", "remarks")
_DESCRIPTIONS = ("split", "name", "title", "smiles", *_REMARKS)
_NUMBERED_CATEGORIES = ("atomic_number", "type", "z")


def read_node_features(nodes: Table, options: ReadOptions, reserved: set[str | None]) -> list[parts.Features]:
    """Read the columns of a node table that are not `reserved`, and hold no splits, labels or names."""
    reserved = reserved | (all_split_columns(nodes) - options.trained_columns)
    if options.task == "link":
        reserved |= _unused_by_links(nodes, options)
    # A few new nodes cannot show which column holds names. What the model was trained on does.
    names = LABEL if options.features else _display_names(nodes, numbers_too=True)
    return read_features(nodes, options, reserved, names)


def read_features(
    table: Table, options: ReadOptions, reserved: Collection[str | None], names: Collection[str] = ()
) -> list[parts.Features]:
    """Read the columns that are not `reserved`. Those in `names` are known to hold names."""
    found = []
    described = []
    for name, cells in sorted(table.columns.items()):
        if name in reserved or not any(cells):
            continue
        is_trained = name in options.trained_columns
        if name in (*_DESCRIPTIONS, *names) and not is_trained:
            described.append(name)
        elif _is_measured(table, name, options):
            found.append(read_feature(table, name, options))
        elif max(map(len, cells)) > 100 or cells[0].startswith(("[", "{")):
            raise table.header_error(
                f"{name!r} holds lists or long text; give each feature a column of its own"
            )
        elif is_trained or (not options.features and _holds_categories(name, cells)):
            found.append(read_feature(table, name, options))
        else:
            described.append(name)
    if described:
        note(table.path, f"not read, since they are names or descriptions: {listed(described)}")
    return found


def read_feature(table: Table, name: str, options: ReadOptions) -> parts.Features:
    """Read one column as a number if it holds numbers, and else as one-hot categories."""
    if _is_measured(table, name, options):
        return table.numbers(name)[:, None], [name]
    return parts.one_hot(table.path, name, np.array(table.categories(name)))


def _is_measured(table: Table, name: str, options: ReadOptions) -> bool:
    return name not in (*_NUMBERED_CATEGORIES, *options.one_hot_columns) and _is_numeric(table.columns[name])


def could_be_labels(cells: list[str]) -> bool:
    """Return whether a column holds numbers or classes, and not names."""
    return _is_numeric(cells) or not parts.are_names(cells)


def _holds_categories(name: str, cells: list[str]) -> bool:
    return name in _NUMBERED_CATEGORIES or not parts.are_names(cells)


def _is_numeric(cells: list[str]) -> bool:
    """Decide by majority, so that one mistyped number is an error and does not make a column categorical."""
    counts = {cell: count for cell, count in collections.Counter(cells).items() if not is_missing(cell)}
    numbers = sum(count for cell, count in counts.items() if looks_numeric(cell))
    return numbers > 0 and 2 * numbers >= sum(counts.values())


def _unused_by_links(nodes: Table, options: ReadOptions) -> set[str]:
    """Return the columns of the nodes' labels and splits, which are no features for links either."""
    if options.labelled and options.label_column is not None:
        nodes.named(options.label_column)  # refuses a misspelt one
    labels = label_columns(nodes, dataclasses.replace(options, labelled=False), "node")
    unused = {*labels, *all_split_columns(nodes)} - options.trained_columns
    options.unread.extend(sorted(unused))
    return unused


def _display_names(table: Table, numbers_too: bool) -> list[str]:
    """Return `label` if it is Gephi's, which holds the text shown on a node: its name, or its id again."""
    cells = table.columns.get("label", [])
    is_named = parts.are_names(cells) and not _fractions(cells)
    return ["label"] if is_named and (numbers_too or not _is_numeric(cells)) else []


def label_columns(table: Table, options: ReadOptions, task: Task | None) -> list[str]:
    """Return the column of labels. If a table of graphs has none, its other columns serve."""
    chosen = options.label_column
    if chosen is not None and (options.labelled or column_key(chosen) in table.columns):
        return table.chosen(chosen)
    if chosen is not None:
        return []
    names = _display_names(table, numbers_too=task == "node")
    trained = options.trained_columns if task == "node" else ()
    usual = LABEL if task == "node" else (*LABEL, "labels")
    if column := table.find([name for name in usual if name not in (*names, *trained)]):
        return [column]
    taken = {*GRAPH_ID, "id", *_DESCRIPTIONS, *names, *all_split_columns(table)}
    others = [] if task == "node" else [name for name in table.columns if name not in taken]
    others = [name for name in others if could_be_labels(table.columns[name])]
    if not others and options.labelled:
        cause = "has no labels: name their column 'label', or set label_column"
        if names:
            cause = "'label' holds names and not classes, since most appear only once; set label_column"
        raise table.header_error(cause)
    numeric = [name for name in others if _is_numeric(table.columns[name])]
    if numeric:
        options.unread.extend(name for name in others if name not in numeric)
    return numeric or others


def _fractions(cells: list[str]) -> list[int]:
    """Return the rows of a numeric column that hold no whole number."""
    if not _is_numeric(cells):
        return []
    fractions = {cell for cell in set(cells) if re.search(r"\d[.,]\d|^-?\.\d|\de-", category(cell))}
    return [row for row, cell in enumerate(cells) if cell in fractions]


def read_labels(table: Table, columns: list[str], task: Task | None) -> dict[str, Any]:
    """Return the label fields of `Graphs`. Several columns, or fractions, are targets for regression.

    Lists, or several columns of 0 and 1, give each graph several labels.
    """
    if task == "multilabel" or (task is None and holds_label_sets(table, columns)):
        marks, classes = read_marks(table, columns)
        return {"task": "multilabel", "labels": marks, "classes": classes}
    cells = table.categories(columns[0], allow_empty=True)
    is_numeric = _is_numeric(cells)
    fractions = _fractions(cells)
    if task == "regression" or (task is None and is_numeric and (fractions or len(columns) > 1)):
        known = {name: ["" if is_missing(cell) else cell for cell in table.columns[name]] for name in columns}
        table = dataclasses.replace(table, columns=known)
        targets = np.stack([table.numbers(name, allow_empty=True) for name in columns], axis=1)
        return {"task": "regression", "labels": targets, "classes": tuple(columns)}
    if len(columns) > 1:
        raise table.header_error(
            "cannot tell which column is the label: name it 'label', or set label_column"
        )
    if fractions:
        raise table.error(fractions[0], f"the label {cells[fractions[0]]!r} is a measurement, not a class")
    classes = sorted_classes(cells)
    return {"task": task or "graph", "labels": class_indices(table, cells, classes), "classes": classes}
