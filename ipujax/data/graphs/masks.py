"""The splits in a table: a column that names each row's split, or a mask for each."""

import re
from collections.abc import Sequence

import numpy as np

from ipujax.data.files import SPLIT_NAMES
from ipujax.data.graphs.options import ReadOptions
from ipujax.data.tables.cells import FLAGS, is_number
from ipujax.data.tables.table import Table

_NAMING_COLUMNS = ("set", "subset", "mask", "partition")  # beside "split", these must show it by their cells
_MASK = re.compile(
    rf"(?P<before>is_|in_|mask_)?(?P<split>{'|'.join(SPLIT_NAMES)})(?P<after>_?masks?|_set)?_?(?P<number>\d*)"
)


def all_split_columns(table: Table) -> set[str]:
    """Return the columns that say which split a row is in."""
    return {name for names in _ways_to_split(table).values() for name in names}


def _ways_to_split(table: Table) -> dict[str, list[str]]:
    """Return the columns of each way to divide the rows, under the name by which `split` chooses it."""
    found = {name: [name] for name in ("split", *_NAMING_COLUMNS) if _names_splits(table, name)}
    matches = [match for name in table.columns if (match := _MASK.fullmatch(name))]
    masks = [match for match in matches if "mask" in match[0] or _holds_flags(table, match[0])]
    # Alone, a column such as "test" or "is_valid" is as likely a feature.
    splits = {SPLIT_NAMES[match["split"]] for match in masks}
    if "train" not in splits or (len(splits) == 1 and not any(match["before"] for match in masks)):
        masks = [match for match in masks if "mask" in match[0]]
    numbers = {match["number"] for match in masks}
    for number in sorted(numbers - {""}, key=int) or numbers:
        # A mask with no number serves every split.
        found[str(int(number or 0))] = [match[0] for match in masks if match["number"] in (number, "")]
    return found


def table_splits(table: Table, options: ReadOptions) -> dict[str, np.ndarray]:
    """Return the rows of each split."""
    choices = _ways_to_split(table)
    chosen = options.choose_split(table.path, list(choices))
    if not choices:
        return {}
    columns = list(choices.values())[chosen]
    are_masks = _MASK.fullmatch(columns[0])
    return rows_by_split(_from_masks(table, columns) if are_masks else named_splits(table, columns[0]))


def rows_by_split(split_of: np.ndarray) -> dict[str, np.ndarray]:
    """Return the rows of each split that has any, given the name of each row's split."""
    members = {name: np.flatnonzero(split_of == name).astype(np.int32) for name in ("train", "val", "test")}
    return {name: rows for name, rows in members.items() if len(rows)}


def link_rows(table: Table) -> np.ndarray | None:
    """Return the rows whose `label` says that they are links, or None if no column of flags says so."""
    if not any(table.columns.get("label", ())):
        return None
    cells = table.categories("label", allow_empty=True)
    filled = [cell for cell in cells if cell]
    others = [cell for cell in filled if cell.lower() not in FLAGS]
    are_classes = len(others) > len(filled) / 10 or any(map(is_number, others))  # A rare word is a slip.
    if are_classes:
        return None
    table.filled("label")
    rows = np.flatnonzero(_flags(table, "label"))
    if not len(rows):
        raise table.header_error("'label' says that no row is a link; rename it if it means something else")
    return rows


def _names_splits(table: Table, name: str) -> bool:
    if name not in table.columns:
        return False
    cells = {cell.lower() for cell in set(table.columns[name])} - {""}
    return name == "split" or (bool(cells) and cells <= SPLIT_NAMES.keys())


def _holds_flags(table: Table, name: str) -> bool:
    return {cell.lower() for cell in set(table.categories(name, allow_empty=True))} <= FLAGS.keys()


def _flags(table: Table, column: str) -> np.ndarray:
    flags = [FLAGS.get(cell.lower()) for cell in table.categories(column, allow_empty=True)]
    if None in flags:
        row = flags.index(None)
        cell = table.columns[column][row]
        raise table.error(row, f"{column!r} is {cell[:40]!r}, and must be true or false, or 1 or 0")
    return np.array(flags, bool)


def named_splits(table: Table, column: str, *, allow_empty: bool = True) -> np.ndarray:
    """Return the split that a column gives each row, or "" where it is empty."""
    cells = [cell.lower() for cell in (table.columns[column] if allow_empty else table.filled(column))]
    for row, cell in enumerate(cells):
        if cell and cell not in SPLIT_NAMES:
            raise table.error(row, f"the split is {cell[:40]!r}, and must be train, val or test")
    return np.array([SPLIT_NAMES.get(cell, "") for cell in cells], str)


def _from_masks(table: Table, columns: Sequence[str]) -> np.ndarray:
    named = np.full(len(table.lines), "", "U5")
    for column in columns:
        match = _MASK.fullmatch(column)
        assert match is not None
        split = SPLIT_NAMES[match["split"]]
        mask = _flags(table, column)
        if (is_in_both := mask & (named != "") & (named != split)).any():
            row = is_in_both.argmax()
            raise table.error(row, f"this row is in both the {named[row]} and the {split} split")
        named[mask] = split
    return named
