"""Tables that are published as lists: with comments, perhaps without a header, and perhaps between spaces.

Each reader tells the form of its list from the first lines. The rows are then split as any table's are.
"""

import csv
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ipujax.data.tables.cells import column_key
from ipujax.data.tables.delimited import (
    MAX_TITLE_ROWS,
    REPEATED_HEADER,
    SEPARATORS,
    Rows,
    header_keys,
    split_rows,
)
from ipujax.data.tables.table import Table
from ipujax.reading import DataError

SPACES = " "  #: as a separator, any run of whitespace
REMARK = re.compile(r"(?m)^ *[#%]+(?:[^\S\n].*)?$")  #: a comment that cannot be an id, as a hashtag could


class Line(NamedTuple):
    """A line of a file, numbered from 1."""

    number: int
    text: str

    def cells(self, separator: str) -> list[str]:
        """Return its cells, without the empty ones at its end."""
        text = " ".join(self.text.split()) if separator == SPACES else self.text.rstrip(f" \t{separator}")
        start = text[: csv.field_size_limit()]
        return [
            cell.strip() for cell in next(csv.reader([start], delimiter=separator, skipinitialspace=True))
        ]

    def names(self, separator: str) -> list[str]:
        """Return the keys of the columns that it would name as a header."""
        return list(map(column_key, self.cells(separator)))


def first_lines(text: str, comment_marks: tuple[str, ...]) -> tuple[list[Line], list[Line]]:
    """Return the comments at the top, and as many lines after them as a title and a header may take."""
    comments: list[Line] = []
    head: list[Line] = []
    for number, match in enumerate(re.finditer(r"(?m)^.*$", text), 1):
        line = Line(number, match[0].strip(" "))
        if not head and line.text.startswith(comment_marks):
            comments.append(line)
        elif line.text.strip(SPACES + SEPARATORS):
            head.append(line)
        if len(head) > MAX_TITLE_ROWS:
            break
    return comments, head


def starting_at(text: str, line_number: int) -> str:
    """Blank the text above a line, so that the others keep their numbers."""
    above = line_number - 1
    return "\n" * above + "".join(text.split("\n", above)[above:])


def list_table(path: Path, text: str, first: Line, separator: str, names: Sequence[str] = ()) -> Table:
    """Read a list from its `first` line on, less any comments. Without `names`, that line is its header."""
    header = [] if names else first.cells(separator)
    keys = header_keys(path, names or header, first.number)
    text = REMARK.sub("", starting_at(text, first.number if names else first.number + 1))
    if separator == SPACES:
        text = re.sub(r"[^\S\n ]", " ", text)

    def checked() -> Rows:
        for line, cells in split_rows(path, text, separator):
            while not cells[-1]:
                cells.pop()
            if len(cells) != len(keys):
                cause = f"line {first.number} has {len(keys)} fields, and this row has {len(cells)}"
                raise DataError(path, cause, line)
            if cells == header:
                raise DataError(path, REPEATED_HEADER, line)
            yield line, cells

    return Table.of_rows(path, keys, checked(), first.number, separator)
