"""A knowledge graph as rows of head, relation and tail, with or without a header."""

import collections
import dataclasses
import itertools
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ipujax.data.files import RECORD_SUFFIXES, TABLE_SUFFIXES, listed, note, split_files, suffix_of
from ipujax.data.graphs.formats.edge_lists import RECEIVER, SENDER
from ipujax.data.graphs.masks import named_splits, rows_by_split
from ipujax.data.tables.cells import column_key
from ipujax.data.tables.labels import is_missing, slips
from ipujax.data.tables.lists import SPACES, Line, first_lines, list_table
from ipujax.data.tables.table import Table, read_table, text_table
from ipujax.reading import DataError, PathLike, place, read_text

Columns = Sequence[str | None]  #: those that a user chose for the head, the relation and the tail

_HEADS = ("head", "subject", "head_id", "h", "s", *SENDER)
_RELATIONS = ("relation", "predicate", "relation_id", "relationship", "rel", "r", "p", "edge_type", "type")
_TAILS = ("tail", "object", "tail_id", "t", "o", *RECEIVER)
_ROLES = {"head": _HEADS, "relation": _RELATIONS, "tail": _TAILS}
_SEPARATORS = "\t;,|"  # in the order in which they are tried, since a name may hold a comma
_MOST_NOTES = 3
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
    for split, paths in files.items():
        for file in paths:
            table, columns = _read(file, chosen)
            has_splits = "split" in table.columns and len(files) == 1
            used = [*columns, "split"] if has_splits else columns
            if others := [name for name in table.columns if name and name not in used]:
                note(file, f"these columns are not read, and every row is taken as true: {listed(others)}")
            names = [table.categories(column) for column in columns]
            _note_slips(table, names[1])
            numbered = list(map(_numbered, names, (entities, relations, entities)))
            ids.append(np.stack(numbered, axis=1))
            splits.append(
                named_splits(table, "split", allow_empty=False)
                if has_splits
                else np.full(len(table.lines), split)
            )
    if marks := list(filter(is_missing, [*entities, *relations])):
        note(path, f"these are read as names, so delete their rows if they mean no value: {listed(marks)}")
    split_of = np.concatenate(splits)
    if "train" not in split_of:
        raise DataError(path, "no row's split is train")
    return Triples(list(entities), list(relations), np.concatenate(ids), rows_by_split(split_of))


def read_queries(path: Path, chosen: Columns) -> tuple[Table, list[str]]:
    """Read a table, and return it with its columns of heads and of relations. Any tails are not read."""
    return _read(path, chosen[:2])


def _numbered(names: list[str], known: dict[str, int]) -> np.ndarray:
    """Return the number of each name. A new one is added to the `known` ones."""
    return np.fromiter((known.setdefault(name, len(known)) for name in names), np.int32)


def _note_slips(table: Table, relations: list[str]) -> None:
    """Warn of relations that are spelt nearly alike. Published graphs do have such, so none is refused."""
    for name, cause in itertools.islice(slips(collections.Counter(relations)), _MOST_NOTES):
        line = table.lines[relations.index(name)]
        note(place(table.path, line), f"the relation {name[:60]!r} {cause} if they are the same")


def _read(path: Path, chosen: Columns) -> tuple[Table, list[str]]:
    """Return a table, with its column for each of the roles that `chosen` has."""
    table = read_table(path) if suffix_of(path) in RECORD_SUFFIXES else _from_text(path, chosen)
    return table, [
        table.find(usual, own) or table.require(usual) for usual, own in zip(_ROLES.values(), chosen)
    ]


def _from_text(path: Path, chosen: Columns) -> Table:
    text = read_text(path)
    _, head = first_lines(text, ("# ", "% "))
    wanted = [(column_key(own),) if own else usual for usual, own in zip(_ROLES.values(), chosen)]

    def is_header(line: Line, separator: str) -> bool:
        """Below the first line it takes every name, since `cup type object` is a triple."""
        keys = set(line.names(separator))
        found = [names for names in wanted if keys.intersection(names)]
        return len(found) >= (2 if line == head[0] else len(wanted))

    headers = [(line, separator) for line in head for separator in _SEPARATORS if is_header(line, separator)]
    if headers:
        _require_only_titles_above(path, head, *headers[0])
    if not head or headers or head[0].text.startswith(("{", "[")):
        return text_table(path, text, itertools.chain(*wanted))
    first = head[0]
    if is_header(first, SPACES):
        return list_table(path, text, first, SPACES)
    if any(chosen):
        return text_table(path, text, itertools.chain(*wanted))
    for separator in "\t" if "\t" in first.text else _SEPARATORS + SPACES:
        if len(chosen) <= (count := len(first.cells(separator))) <= len(_ROLES):
            return _checked(list_table(path, text, first, separator, [*_ROLES][:count]))
    roles = ", ".join([*_ROLES][: len(chosen)])
    cause = f"expected the fields {roles}; with others, add a header that names them"
    raise DataError(path, cause, first.number)


def _require_only_titles_above(path: Path, head: Sequence[Line], header: Line, separator: str) -> None:
    """Refuse a header below rows as full as itself, which would be skipped as a title."""
    above, width = head[: head.index(header)], len(header.cells(separator))
    if above and all(len(list(filter(None, line.cells(separator)))) == width for line in above):
        cause = "this looks like a header, but the rows above it look like triples; put the header first"
        raise DataError(path, cause, header.number)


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
