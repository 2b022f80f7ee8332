"""A table of edges as it is published, and the two columns that hold its ends.

Beside ordinary tables there are SNAP's lists, with comments, spaces and no header, and JODIE's tables, whose
last name stands for all the columns that follow it.
"""

import csv
import dataclasses
import itertools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from ipujax.data.files import RECORD_SUFFIXES, note, suffix_of
from ipujax.data.graphs.formats import jodie
from ipujax.data.graphs.formats.edge_lists import RECEIVER, SENDER
from ipujax.data.tables.cells import category, column_key, is_number, to_number
from ipujax.data.tables.table import Table, read_table, text_table
from ipujax.reading import DataError, read_text

LIST_SUFFIXES = (".txt", ".edges", ".edgelist")

_PAIRS = (
    *itertools.product(SENDER, (*RECEIVER, "tgt")),
    ("from_node_id", "to_node_id"),
    *((f"{stem}1", f"{stem}2") for stem in ("node", "node_", "id", "id_")),
)
_USER = re.compile(r"(user|customer|buyer|reviewer)(_?id)?")
_ITEM = re.compile(r"(item|movie|film|product|book|song|track|artist|business|game|article|asin|isbn)(_?id)?")
_SEPARATORS = ",;\t|"
_COMMENT = ("#", "%")
_REMARK = re.compile(r"[#%]+(\s|$)")  # a comment that cannot be an id, as a hashtag could
_HEAD_LINES = 11  # a header, and the title rows above it
_LEAST_COUNTED = 10  # fewer rows may count up by chance
_UNIX_TIMES = 5e8, 4e9  # from 1985 to 2096


class Ends(NamedTuple):
    """The columns that a user chose for the sources and for the targets. None stands for a usual name."""

    source: str | None = None
    target: str | None = None

    def among(self, names: Collection[str]) -> tuple[str, str] | None:
        """Return the two columns if `names` has both."""
        user, item = (next(filter(kind.fullmatch, names), "") for kind in (_USER, _ITEM))
        for usual in (*_PAIRS, (user, item)):
            source, target = (column_key(chosen) if chosen else name for chosen, name in zip(self, usual))
            if source != target and all(end and end in names for end in (source, target)):
                return source, target
        return None

    def require(self, table: Table) -> tuple[str, str]:
        """Return a table's two columns, or raise an error that says how to name them."""
        if found := self.among(table.columns):
            return found
        for chosen in self:
            table.find((), chosen)  # refuses a misspelt one
        usual = RECEIVER if self.source or table.find(SENDER) else SENDER
        raise table.header_error(
            f"no column named {' or '.join(usual)}. Set source_column and target_column to two different "
            "names, or to 1 and 2 if there is no header"
        )


USUAL_ENDS = Ends()


def id_prefixes(source: str, target: str) -> tuple[str, str]:
    """Return what to put before the ids of two columns, so that user 1 and item 1 are different nodes."""
    if _USER.fullmatch(source) and _ITEM.fullmatch(target):
        return "user:", "item:"
    if _ITEM.fullmatch(source) and _USER.fullmatch(target):
        return "item:", "user:"
    return "", ""


def read_edge_table(path: Path, chosen: Ends, time: str | None) -> tuple[Table, tuple[str, str]]:
    """Read a table of edges, and return it with its columns of sources and of targets."""
    table = read_table(path) if suffix_of(path) in RECORD_SUFFIXES else _from_text(path, chosen, time)
    return table, chosen.require(table)


def _from_text(path: Path, chosen: Ends, time: str | None) -> Table:
    """Find which form a text has, from its first lines, and read it."""
    text = read_text(path)
    comments = list(itertools.takewhile(lambda item: item[1].startswith(_COMMENT), numbered_lines(text)))
    rows = itertools.islice(numbered_lines(text), len(comments), None)
    head = list(itertools.islice(rows, _HEAD_LINES))
    if not head or head[0][1].startswith(("{", "[")):
        return text_table(path, text, ())
    is_numbered = any(end and end.isdecimal() for end in chosen)
    named = USUAL_ENDS if is_numbered else chosen  # what a header would show
    for (number, line), separator in itertools.product(comments[-_HEAD_LINES:] + head, _SEPARATORS):
        names = _keys(line, separator)
        # NumPy writes a table's header as a comment, and a spreadsheet may call its first column "#".
        if (ends := named.among(names)) and (not line.startswith(_COMMENT) or {*names} & {*SENDER}):
            return text_table(path, _from_header(text, number), ends)

    number, first = head[0]
    found = re.match(rf'(?:"[^"]*"|[^ {_SEPARATORS}]+) *([{_SEPARATORS}])', first)
    separator = found[1] if found else None
    cells = split_cells(first, separator)
    if named.among(names := _keys(first, separator)):
        return list_table(path, names, number, itertools.chain(head[1:], rows), separator)
    rows = itertools.chain(head, rows)
    above = _keys(comments[-1][1].lstrip("#% "), None) if comments else []
    if len(above) == len(cells) and not is_numbered and chosen.among(above):
        return list_table(path, above, number, rows, separator)
    if len(cells) > 1 and (is_numbered or all(category(cell).isdecimal() for cell in cells[:2])):
        for place, line in comments:
            fields = split_cells(line, separator)
            is_like_a_row = len(fields) == len(cells) and (is_numbered or is_number(fields[1]))
            if is_like_a_row and not _REMARK.match(line):
                raise DataError(path, "this could be a comment or an edge; add a header, or delete it", place)
        table = list_table(path, [str(place + 1) for place in range(len(cells))], number, rows, separator)
        is_bipartite = any(re.match(r"%\s*bip\b", line) for _, line in comments)  # as KONECT says it
        return _named(table, chosen, time, ("user", "item") if is_bipartite else ("source", "target"))
    return text_table(path, text, (*SENDER, *RECEIVER, *chosen))


def numbered_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield each line that has a field, with its number."""
    for number, match in enumerate(re.finditer(r"(?m)^.*$", text), 1):
        if match[0].strip(f" {_SEPARATORS}"):
            yield number, match[0].strip(" ")


def split_cells(line: str, separator: str | None) -> list[str]:
    """Split a line at a separator, or at any whitespace. Empty cells at its end are dropped."""
    line = line.rstrip(f" \t{separator or ''}")
    if '"' in line and len(line) <= csv.field_size_limit():
        cells = next(csv.reader([line], delimiter=separator or " ", skipinitialspace=True))
    else:
        cells = line.split(separator)
    return [cell.strip() for cell in cells]


def _keys(line: str, separator: str | None) -> list[str]:
    return [column_key(cell) for cell in split_cells(line, separator)]


def _from_header(text: str, number: int) -> str:
    """Blank the lines above the header, and give each of JODIE's features a name of its own."""
    header, _, body = text.split("\n", number - 1)[-1].partition("\n")
    if jodie.FEATURES in header:
        separator = max(_SEPARATORS, key=header.count)
        _, row = next(numbered_lines(body), (0, ""))
        count = len(split_cells(row, separator)) - len(split_cells(header, separator)) + 1
        features = separator.join(itertools.islice(jodie.feature_names(), max(count, 0)))
        header = re.sub(f'"?{jodie.FEATURES}"?', features, header)
    return "\n" * (number - 1) + f"{header}\n{body}"


def list_table(
    path: Path, names: list[str], first_line: int, rows: Iterator[tuple[int, str]], separator: str | None
) -> Table:
    """Read the rows of a list, which may have comments among them."""
    table = Table(path, {name: [] for name in names}, [], first_line, separator)
    if len(table.columns) < len(names):
        raise DataError(path, "two columns have one name; add a header such as source target", first_line)
    seen: dict[str, str] = {}  # Ids repeat, and each is stored once.
    for number, line in rows:
        if _REMARK.match(line):
            continue
        if len(cells := split_cells(line, separator)) != len(names):
            cause = f"line {first_line} has {len(names)} fields, and this row has {len(cells)}"
            raise DataError(path, cause, number)
        table.lines.append(number)
        for column, cell in zip(table.columns.values(), cells):
            column.append(seen.setdefault(cell, cell))
    if not table.lines:
        raise DataError(path, "has no rows of data")
    return table


def _counts_rows(cells: list[str]) -> bool:
    start = 0 if cells[0] == "0" else 1
    return len(cells) >= _LEAST_COUNTED and all(cell == str(row) for row, cell in enumerate(cells, start))


def _named(table: Table, chosen: Ends, time: str | None, ends: tuple[str, str]) -> Table:
    """Name the ends of a list whose columns have only numbers, and a column of Unix times if it has one."""
    if not any(chosen) and len(table.columns) > 2 and _counts_rows(table.columns["1"]):
        cause = "the first column could be the sources or the rows' numbers"
        raise table.error(0, f"{cause}; set source_column and target_column, counting from 1")
    names = {place: end for place, end, own in zip("12", ends, chosen) if not own and place not in chosen}
    earliest, latest = _UNIX_TIMES
    others = [] if time else [name for name in table.columns if name not in (*names, *chosen)]
    times = [name for name in others if all(earliest <= to_number(x) < latest for x in table.columns[name])]
    if len(times) == 1:
        names[times[0]] = "time"
    if others:
        which = f"column {times[0]} is" if len(times) == 1 else "unless time_column is set, none is"
        note(table.path, f"has no header, so its columns are numbered from 1, and {which} taken for the time")
    return dataclasses.replace(table, columns={names.get(key, key): x for key, x in table.columns.items()})
