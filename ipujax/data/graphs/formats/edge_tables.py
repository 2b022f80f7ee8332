"""A table of edges as it is published, and the two columns that hold its ends.

Beside ordinary tables there are SNAP's lists, with comments, spaces and no header, and JODIE's tables, whose
last name stands for all the columns that follow it.
"""

import dataclasses
import itertools
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from ipujax.data.files import RECORD_SUFFIXES, note, suffix_of
from ipujax.data.graphs.formats import jodie
from ipujax.data.graphs.formats.edge_lists import RECEIVER, SENDER
from ipujax.data.tables.cells import category, column_key, is_number, to_number
from ipujax.data.tables.delimited import MAX_TITLE_ROWS, SEPARATORS
from ipujax.data.tables.lists import REMARK, SPACES, Line, first_lines, list_table, starting_at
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
_COMMENT = ("#", "%")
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
        for chosen in filter(None, self):
            table.named(chosen)  # refuses a misspelt one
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
    comments, head = first_lines(text, _COMMENT)
    if not head or head[0].text.startswith(("{", "[")):
        return text_table(path, text, ())
    is_numbered = any(end and end.isdecimal() for end in chosen)
    named = USUAL_ENDS if is_numbered else chosen  # what a header would show
    first = head[0]
    found = re.match(rf'(?:"[^"]*"|[^ {SEPARATORS}]+) *([{SEPARATORS}])', first.text)
    separator = found[1] if found else SPACES
    cells = first.cells(separator)
    starts_with_edge = len(cells) > 1 and all(category(cell).isdecimal() for cell in cells[:2])
    # The lines above a header are passed over as its title, so none may be an edge.
    headers = comments[-MAX_TITLE_ROWS - 1 :] + (head[:1] if starts_with_edge else head)
    for line, mark in itertools.product(headers, SEPARATORS):
        names = line.names(mark)
        # NumPy writes a table's header as a comment, and a spreadsheet may call its first column "#".
        if (ends := named.among(names)) and (not line.text.startswith(_COMMENT) or {*names} & {*SENDER}):
            return text_table(path, _from_header(text, line, mark), ends)

    if named.among(first.names(separator)):
        return list_table(path, text, first, separator)
    above = [column_key(word) for word in comments[-1].text.lstrip("#% ").split()] if comments else []
    if len(above) == len(cells) and not is_numbered and chosen.among(above):
        return list_table(path, text, first, separator, above)
    if not (starts_with_edge or (is_numbered and len(cells) > 1)):
        return text_table(path, text, (*SENDER, *RECEIVER, *chosen))

    for line in comments:
        fields = line.cells(separator)
        is_like_a_row = len(fields) == len(cells) and (is_numbered or is_number(fields[1]))
        if is_like_a_row and not REMARK.match(line.text):
            cause = "this could be a comment or an edge; add a header, or delete it"
            raise DataError(path, cause, line.number)
    table = list_table(path, text, first, separator, [str(place + 1) for place in range(len(cells))])
    if starts_with_edge:
        _refuse_headers(table)
    is_bipartite = any(re.match(r"%\s*bip\b", line.text) for line in comments)  # as KONECT says it
    return _named(table, chosen, time, ("user", "item") if is_bipartite else ("source", "target"))


def _from_header(text: str, header: Line, separator: str) -> str:
    """Blank the lines above the header, and give each of JODIE's features a name of its own."""
    *names, last = header.names(separator)
    if last != jodie.FEATURES:
        return starting_at(text, header.number)
    body = starting_at(text, header.number + 1)
    _, rows = first_lines(body, ())
    width = len(rows[0].cells(separator)) if rows else 0
    names += itertools.islice(jodie.feature_names(), max(width - len(names), 0))
    return "\n" * (header.number - 1) + separator.join(names) + body[header.number - 1 :]


def _refuse_headers(table: Table) -> None:
    """Refuse a header among the rows of a list whose ids are numbers."""
    for row, first in enumerate(table.columns["1"]):
        if first[:1].isalpha() and USUAL_ENDS.among([column_key(x[row]) for x in table.columns.values()]):
            raise table.error(row, "this header is below some edges; move it to the top, or delete it")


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
