"""Telling a table from prose in a file that is named as plain text."""

import csv
import itertools
import re
import statistics
from collections.abc import Collection, Iterable
from pathlib import Path

from ipujax.data.files import PLAIN_SUFFIXES, TABLE_SUFFIXES, suffix_of
from ipujax.data.tables.cells import column_key
from ipujax.data.tables.delimited import MAX_TITLE_ROWS, SEPARATORS
from ipujax.data.tables.records import starts_as_records
from ipujax.reading import read_sample

#: A suffix such as that of CoNLL's `eng.testa` gives the split, and says nothing of the format.
UNTYPED_SUFFIXES = (*PLAIN_SUFFIXES, ".train", ".dev", ".valid", ".val", ".test", ".testa", ".testb")
TEXT_SUFFIXES = (*UNTYPED_SUFFIXES, *TABLE_SUFFIXES)

_ALIKE_SHARE = 0.8  # so that a table with a few broken rows is refused, and not taken for prose
_ROWS_FOR_EACH_LABEL = 3


def is_table(file: Path, names: Iterable[str | None]) -> bool:
    """Return whether a file is a table by its suffix, or by a header or records with one of `names`."""
    if suffix_of(file) in TABLE_SUFFIXES:
        return True
    sample = read_sample(file)
    keys = {column_key(name) for name in names if name}
    if starts_as_records(sample):
        return any(column_key(key) in keys for key in re.findall(r'"([^"\n]*)"\s*:', sample))
    return any(_is_header(row, keys) for rows in _even_rows(sample) for row in rows[: MAX_TITLE_ROWS + 1])


def has_label_column(file: Path) -> bool:
    """Return whether each line starts or ends with one of a few labels, set off by a separator."""
    for rows in _even_rows(read_sample(file)):
        distinct_rows = len(set(map(tuple, rows)))
        for cells in ([row[0] for row in rows], [row[-1] for row in rows]):
            are_words = all(re.fullmatch(r"[-+\w.]*\w", cell) for cell in cells[1:])
            if are_words and 2 <= len(set(cells)) <= distinct_rows / _ROWS_FOR_EACH_LABEL:
                return True
    return False


def _even_rows(sample: str) -> Iterable[list[list[str]]]:
    """Yield the rows for each way of parsing that gives most lines the same number of cells."""
    lines = [line for line in sample.split("\n") if line.strip()]
    if not lines:
        return
    for separator, quoting in itertools.product(SEPARATORS, (csv.QUOTE_NONE, csv.QUOTE_MINIMAL)):
        rows = list(csv.reader(lines, delimiter=separator, quoting=quoting, skipinitialspace=True))
        widths = [len(row) for row in rows]
        width = statistics.mode(widths)
        title_rows = min(widths.index(width), MAX_TITLE_ROWS)
        if width > 1 and widths.count(width) >= max(_ALIKE_SHARE * (len(rows) - title_rows), 2):
            yield [[cell.strip() for cell in row] for row in rows if len(row) == width]


def _is_header(row: list[str], keys: Collection[str]) -> bool:
    """Return whether a row holds only short names, among them one of `keys`."""
    are_names = all(len(cell.split()) <= 3 and not cell.endswith((".", "?", "!")) for cell in row)
    return are_names and len(set(row) - {""}) > 1 and any(column_key(cell) in keys for cell in row)
