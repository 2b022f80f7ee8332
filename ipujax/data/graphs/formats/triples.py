"""A knowledge graph as rows of head, relation and tail, with or without a header."""

import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ipujax.data.files import RECORD_SUFFIXES, SPLIT_NAMES, TABLE_SUFFIXES, note, split_files, suffix_of
from ipujax.data.graphs.formats.edge_lists import RECEIVER, SENDER
from ipujax.data.graphs.formats.edge_tables import list_table, numbered_lines, split_cells
from ipujax.data.graphs.options import listed
from ipujax.data.tables.cells import column_key
from ipujax.data.tables.table import Table, read_table, text_table
from ipujax.reading import DataError, PathLike, read_text

Columns = Sequence[str | None]  #: those that a user chose for the head, the relation and the tail

_ROLES = {
    "head": ("head", "subject", "head_id", "h", "s", *SENDER),
    "relation": (
        "relation",
        "predicate",
        "relation_id",
        "relationship",
        "rel",
        "r",
        "p",
        "edge_type",
        "type",
    ),
    "tail": ("tail", "object", "tail_id", "t", "o", *RECEIVER),
}
_SEPARATORS = ("\t", ";", ",", "|", None)  # None is any whitespace
_HEAD_LINES = 11  # a header, and the title rows above it
_LEAST_ROWS = 20  # fewer say nothing of how often names repeat


@dataclasses.dataclass(frozen=True)
class Triples:
    """Each row of `ids` numbers a head, a relation and a tail, by their places among the names."""

    entities: Sequence[str]
    relations: Sequence[str]
    ids: np.ndarray
    splits: dict[str, np.ndarray]


def read_triples(path: PathLike, chosen: Columns = (None, None, None)) -> Triples:
    """Read a file, which may have a column `split`, or a folder with a file for each split."""
    entities: dict[str, int] = {}
    relations: dict[str, int] = {}
    ids, splits = [], []
    files = split_files(path, (".txt", *TABLE_SUFFIXES))
    for split, file in ((name, each) for name in files for each in files[name]):
        table, columns = _read(file, chosen)
        if others := [name for name in table.columns if name and name not in (*columns, "split")]:
            note(file, f"these columns are not read, and every row is taken as true: {listed(others)}")
        numbered = [
            np.fromiter((known.setdefault(name, len(known)) for name in table.categories(column)), np.int32)
            for column, known in zip(columns, (entities, relations, entities))
        ]
        ids.append(np.stack(numbered, axis=1))
        splits += (
            _own_splits(table) if "split" in table.columns and len(files) == 1 else [split] * len(ids[-1])
        )
    if "train" not in splits:
        raise DataError(path, "no row's split is train")
    of_rows = np.array(splits, object)
    rows = {name: np.flatnonzero(of_rows == name) for name in ("train", "val", "test") if name in splits}
    return Triples(list(entities), list(relations), np.concatenate(ids), rows)


def read_queries(path: Path, chosen: Columns) -> tuple[Table, list[str]]:
    """Read a table, and return it with its columns of heads and of relations. Any tails are not read."""
    return _read(path, chosen[:2])


def _own_splits(table: Table) -> list[str]:
    cells = table.filled("split")
    for row in (row for row, cell in enumerate(cells) if cell.lower() not in SPLIT_NAMES):
        raise table.error(row, f"'split' is {cells[row][:40]!r}, and must be train, val or test")
    return [SPLIT_NAMES[cell.lower()] for cell in cells]


def _read(path: Path, chosen: Columns) -> tuple[Table, list[str]]:
    """Return a table, with its column for each of the roles that `chosen` has."""
    table = read_table(path) if suffix_of(path) in RECORD_SUFFIXES else _from_text(path, chosen)
    return table, [
        table.find(usual, own) or table.require(usual) for usual, own in zip(_ROLES.values(), chosen)
    ]


def _from_text(path: Path, chosen: Columns) -> Table:
    text = read_text(path)
    lines = itertools.dropwhile(lambda item: item[1].startswith(("# ", "% ")), numbered_lines(text))
    head = list(itertools.islice(lines, _HEAD_LINES))
    wanted = [(column_key(own),) if own else usual for usual, own in zip(_ROLES.values(), chosen)]

    def is_header(line: str, separator: str | None) -> bool:
        """Below the first line it takes every name, since `cup type object` is a triple."""
        keys = {column_key(cell) for cell in split_cells(line, separator)}
        return sum(not keys.isdisjoint(names) for names in wanted) >= (
            2 if line == head[0][1] else len(wanted)
        )

    is_table = any(is_header(line, separator) for _, line in head for separator in _SEPARATORS[:-1])
    if not head or is_table or any(chosen) or head[0][1].startswith(("{", "[")):
        return text_table(path, text, itertools.chain(*wanted))
    number, first = head[0]
    if is_header(first, None):
        names = [column_key(cell) for cell in split_cells(first, None)]
        return list_table(path, names, number, itertools.chain(head[1:], lines), None)
    for separator in _SEPARATORS[:1] if "\t" in first else _SEPARATORS:
        if len(chosen) <= (count := len(split_cells(first, separator))) <= len(_ROLES):
            return _checked(
                list_table(path, [*_ROLES][:count], number, itertools.chain(head, lines), separator)
            )
    roles = ", ".join([*_ROLES][: len(chosen)])
    raise DataError(path, f"expected the fields {roles}; with others, add a header that names them", number)


def _checked(table: Table) -> Table:
    """Refuse a list that seems to have a header of unknown names, or its relations last."""
    if len(table.lines) < _LEAST_ROWS or "tail" not in table.columns:
        return table
    heads, relations, tails = (set(column[1:]) for column in table.columns.values())
    advice = "name the columns head, relation and tail in a header"
    if len(relations) > 2 * len(tails) and 2 * len(relations & heads) > len(relations):
        raise table.error(0, f"the second column looks like entities, and the third like relations; {advice}")
    first = [column[0] for column in table.columns.values()]
    if 4 * len(relations) < len(table.lines) and (heads | relations | tails).isdisjoint(first):
        raise table.error(0, f"this could be a header, since no other row has any of its names; {advice}")
    return table
