"""Several labels for a row: a column of lists, or a column of flags for each label.

Either is read as marks, which are float32 `[rows, classes]`: 1 where a row has the label, 0 where it has
not, and NaN where that is not known.
"""

import ast
import contextlib
import json
import re
import statistics
from collections.abc import Sequence

import numpy as np

from ipujax.data.files import check_array
from ipujax.data.tables.cells import FLAGS, QUOTED, category, to_number
from ipujax.data.tables.labels import class_indices, is_missing, sorted_classes
from ipujax.data.tables.table import Table

Marks = tuple[np.ndarray, tuple[str, ...]]  #: with the name of each column

_QUOTED_ITEMS = re.compile(rf"(?:\s*+(?:{QUOTED.pattern})\s*+,?)++\s*")
_SPACED_NUMBERS = re.compile(r"(?:-?\d++(?:\.\d*+)?(?:\s++|$))++")
_NUMPY_SCALAR = re.compile(r"\bnp\.(?:[a-z]\w*+\(([^()]*+)\)|(True|False)_)")  # as in [np.int64(1), np.True_]
# "[spam]" may be the name of a class, so a list shows itself by a quote, a comma, numbers or emptiness.
_SURELY_LIST = re.compile(r"""[\[{](\s*+["'].*|[^,]*+,.*|\s*+\d[\d.]*+\s[\d\s.]*+|\s*+)[\]}]""", re.DOTALL)
_STRAY = re.compile(r"""^["'\[{]|^\((["']|\d+$|\)$)|["'\]}]$|\s["']""")
_TRUTH_VALUES = {"true": "1", "false": "0"}


def holds_lists(table: Table, name: str) -> bool:
    """Return whether a column has lists, as JSON, Python, NumPy or a database writes them."""
    return any(map(_SURELY_LIST.fullmatch, set(table.columns[name])))


def flag_share(table: Table, name: str) -> float:
    """Return the share of a column's values that say yes or no."""
    cells = [cell for cell in table.categories(name, allow_empty=True) if not is_missing(cell)]
    return sum(cell.lower() in FLAGS for cell in cells) / max(len(cells), 1)


def holds_label_sets(table: Table, names: Sequence[str]) -> bool:
    """Return whether these are one column of lists, or several of nothing but flags."""
    return holds_lists(table, names[0]) if len(names) == 1 else all(flag_share(table, x) == 1 for x in names)


def read_marks(table: Table, names: Sequence[str], like: Table | None = None) -> Marks:
    """Read one column of lists, or any number of columns of flags.

    A short table may have only the labels 0 and 1, so the one that it is `like` tells which they are.
    """
    has_lists = len(names) == 1 and flag_share(like or table, names[0]) < 1
    return _from_lists(table, names[0]) if has_lists else _from_flags(table, names)


def _from_flags(table: Table, names: Sequence[str]) -> Marks:
    marks = np.full((len(table.lines), len(names)), np.nan, np.float32)
    is_empty = np.zeros(marks.shape, bool)
    for column, name in enumerate(names):
        cells = table.categories(name, allow_empty=True)
        values = {cell: np.nan if is_missing(cell) else FLAGS.get(cell.lower()) for cell in set(cells)}
        if None in values.values():
            row = next(row for row, cell in enumerate(cells) if values[cell] is None)
            cause = f"{name!r} is {cells[row][:40]!r}, and must be 1 or 0, or empty if it is not known"
            raise table.error(row, cause)
        marks[:, column] = [values[cell] for cell in cells]
        is_empty[:, column] = [not cell for cell in cells]
    if (marks == 1).any() and not (marks == 0).any():  # People tick what applies, and leave the rest empty.
        marks[is_empty] = 0
    return marks, tuple(names)


def _from_lists(table: Table, name: str) -> Marks:
    cells = table.columns[name]
    if holds_lists(table, name) or all(cell.startswith("[") for cell in cells if cell):
        lists = [None if is_missing(cell) else _items(table, row, cell) for row, cell in enumerate(cells)]
    else:
        lists = _between_separators(table, cells)
    known = [items for items in lists if items is not None]
    widths = [len(items) for items in known if {*items} <= {"0", "1"}]
    if max(widths, default=0) > 2 or (known and widths.count(2) == len(known)):
        return _from_vectors(table, lists, statistics.mode(widths))

    owners = [row for row, items in enumerate(lists) for _ in items or ()]
    labels = [label for items in known for label in items]
    classes = sorted_classes(labels)
    if _are_scores(known, classes):
        place = next(place for place, label in enumerate(labels) if label not in ("0", "1"))
        cause = f"the lists seem to have a score for each class, such as {labels[place]}; write only 0 and 1"
        raise table.error(owners[place], cause)
    check_array(table.path, f"{len(classes):,} labels for each row", 4 * len(cells) * len(classes))
    marks = np.zeros((len(cells), len(classes)), np.float32)
    marks[owners, class_indices(table, labels, classes, rows=owners)] = 1
    marks[[items is None for items in lists]] = np.nan
    return marks, classes


def _between_separators(table: Table, cells: list[str]) -> list[list[str]]:
    """Read labels without brackets. One that is others with another separator between them is a slip."""
    separator = next((mark for mark in "|;" if any(mark in cell for cell in cells)), ",")
    lists = [_parted(table, row, cell, separator) for row, cell in enumerate(cells)]
    labels = {label for items in lists for label in items}
    parts = {label: re.split(r"\s*[|;,]\s*", label) for label in labels}
    joined = {label for label in labels if len(parts[label]) > 1 and labels.issuperset(parts[label])}
    for row, items in enumerate(lists):
        if slipped := joined.intersection(items):
            cause = (
                f"{min(slipped)[:60]!r} is several labels, and other rows have {separator!r} between theirs"
            )
            raise table.error(row, cause)
    return lists


def _are_scores(lists: Sequence[list[str]], labels: Sequence[str]) -> bool:
    """Return whether lists of one length hold numbers from -1 to 1, such as probabilities."""
    lengths = set(map(len, lists))
    are_small = all(abs(to_number(label)) <= 1 for label in labels)
    return len(lengths) == 1 and max(lengths) > 1 and are_small


def _from_vectors(table: Table, lists: Sequence[list[str] | None], width: int) -> Marks:
    """Read lists that have a 0 or a 1 for every class. The classes are named by their places."""
    for row, items in enumerate(lists):
        if items is not None and (len(items) != width or not {*items} <= {"0", "1"}):
            raise table.error(
                row, f"other lists have a 0 or a 1 for each of {width} labels, and this has not"
            )
    vectors = [[np.nan] * width if items is None else list(map(float, items)) for items in lists]
    return np.array(vectors, np.float32), tuple(map(str, range(width)))


def _items(table: Table, row: int, cell: str) -> list[str]:
    """Return the labels in a list. A cell without brackets is one label."""
    if cell == "set()":  # Python's empty set
        return []
    if not (cell.startswith(("[", "{")) and cell.endswith(("]", "}"))):
        return _parted(table, row, cell, ",")
    inner = _NUMPY_SCALAR.sub(r"\1\2", cell[1:-1]).strip()
    if _QUOTED_ITEMS.fullmatch(inner):  # NumPy puts no commas between them
        with contextlib.suppress(ValueError, SyntaxError):
            return [category(label) for item in QUOTED.findall(inner) if (label := _unquoted(item).strip())]
    return [_TRUTH_VALUES.get(label.lower(), label) for label in _parted(table, row, inner, ",")]


def _unquoted(item: str) -> str:
    if "\\" not in item:
        return item[1:-1]
    return json.loads(item) if item.startswith('"') else ast.literal_eval(item)


def _parted(table: Table, row: int, text: str, separator: str) -> list[str]:
    if _SPACED_NUMBERS.fullmatch(text):
        return [re.sub(r"\.0*$", "", number) for number in text.split()]
    items = [item.strip() for item in text.split(separator)]
    if any(map(_STRAY.search, items)):
        raise table.error(row, f'the labels {text[:60]!r} are not a list like ["a", "b"]')
    return [category(item) for item in items if item]
