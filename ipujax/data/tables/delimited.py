"""Finding the table in a CSV or TSV file: its separator, its header, and its rows.

A spreadsheet's export differs from the clean file in its separator, a title above the header, blank rows and
empty columns. Only what stands above the header is passed over; every row below it is kept or is an error.
"""

import collections
import contextlib
import csv
import enum
import itertools
import re
import statistics
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

from ipujax.data.files import suffix_of
from ipujax.data.tables.cells import column_key, is_number
from ipujax.reading import DataError

SEPARATORS = "\t,;|"
MAX_TITLE_ROWS = 10
REPEATED_HEADER = "the header appears again, as when files are joined; delete it"

_SAMPLE_CHARS = 2**18
_SAMPLE_ROWS = 200
_UNCLOSED_QUOTE = re.compile(r'(?m)(?:^|\t)"(?!(?:[^"\t\n]|"")*+"(?:\t|$))')  # within one field of a TSV

Rows = Iterator[tuple[int, list[str]]]  # each with the line it starts on


def split_rows(path: Path, text: str, separator: str, keep_spaces: bool = False) -> Rows:
    """Yield the cells of each row that has any."""
    return _rows(path, text, separator, _is_quoted(path, text, separator), keep_spaces)


def header_keys(path: Path, header: Iterable[str], line: int) -> list[str]:
    """Return the key of each column, and refuse two that are alike."""
    names = [column_key(name) for name in header]
    for name, count in collections.Counter(names).items():
        if name and count > 1:
            raise DataError(path, f"the header has {count} columns named {name[:40]!r}", line)
    return names


def _is_quoted(path: Path, text: str, separator: str) -> bool:
    """Return whether quotes enclose fields. In many TSV files, such as GLUE's, they are only text."""
    if separator != "\t" or '"' not in text or not (unclosed := _UNCLOSED_QUOTE.search(text)):
        return True
    widths = {line.count("\t") + 1 for line in text.split("\n") if line.strip()}
    if len(widths) > 1 or widths == {1}:
        return True
    try:
        is_ambiguous = {len(row) for _, row in _rows(path, text, separator)} == widths
    except DataError:
        return False
    if is_ambiguous:
        cause = "this quote could be text, or could join the lines after it into one field; save as CSV"
        raise DataError(path, cause, text.count("\n", 0, unclosed.end()) + 1)
    return False


def _rows(path: Path, text: str, separator: str, quoted: bool = True, keep_spaces: bool = False) -> Rows:
    read_chars = 0  # of the row that is being read

    def lines() -> Iterator[str]:
        nonlocal read_chars
        for match in re.finditer(r".*\n|.+", text):
            read_chars += len(match[0])
            yield match[0]

    reader = csv.reader(
        lines(),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=not keep_spaces,
        strict=True,  # Or a stray quote would swallow the rows after it.
    )
    line = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, row if keep_spaces else cells
            line, read_chars = reader.line_num + 1, 0
    except csv.Error:
        cause = "a quote is never closed, or a field "
        if read_chars > csv.field_size_limit():
            cause += f"is over the limit of {csv.field_size_limit():,} characters"
        else:
            cause += 'goes on after its closing quote; write a quote inside a field as ""'
        raise DataError(path, cause, line) from None


def _sample(rows: Rows) -> list[list[str]]:
    """Return the first rows, as far as they parse."""
    sample = []
    with contextlib.suppress(DataError):
        for _, row in itertools.islice(rows, _SAMPLE_ROWS):
            sample.append(row)
    return sample


class _Evidence(enum.IntEnum):
    """Why a row may be the header, from the weakest reason to the strongest."""

    FIRST_ROW = 0
    WIDE = 1  # as full as the rows below it, which a title is not
    FIRST_WITH_A_NAME = 2
    WIDE_WITH_A_NAME = 3
    SEVERAL_NAMES = 4


def _find_header(rows: list[list[str]], expected: Collection[str]) -> tuple[tuple[_Evidence, float], int]:
    """Return a score by which to compare separators, and the index of the header among `rows`."""
    filled = [sum(map(bool, row)) for row in rows]
    usual = max(statistics.multimode(filled), default=0)
    guesses = [((_Evidence.FIRST_ROW, 0.0), 0)]
    has_wide_row = False
    for index, row in enumerate(rows[: MAX_TITLE_ROWS + 1]):
        names = {column_key(cell) for cell in row}.intersection(expected)
        body = range(index + 1, len(rows))
        alike = sum(len(rows[i]) == len(row) or filled[i] == filled[index] for i in body) / max(len(body), 1)
        if len(names) >= 2:
            return (_Evidence.SEVERAL_NAMES, alike), index
        least = usual if row[0] else usual - 1  # pandas leaves one header cell empty, above its index.
        if not has_wide_row and filled[index] >= max(least, 2) and alike >= 0.5:
            has_wide_row = True
            evidence = _Evidence.WIDE_WITH_A_NAME if names else _Evidence.WIDE
            guesses.append(((evidence, alike - index / 100), index))
        elif names and index == 0:
            guesses.append(((_Evidence.FIRST_WITH_A_NAME, 0.0), 0))
    return max(guesses)


def read_delimited(
    path: Path, text: str, expected: Collection[str], keep_spaces: bool = False
) -> tuple[str, int, list[str], Rows]:
    """Return the separator, the header's line, its keys and the rows. `expected` keys help to find it."""
    separators = ",;\t|" if suffix_of(path) == ".csv" else SEPARATORS
    if named := re.match(r'"?sep=([^" \n])"?[,;\t]*(?=\n)', text):  # Excel's own way to name the separator.
        separators, text = named[1], text[named.end() :]
    start = text[:_SAMPLE_CHARS]
    scores, header_rows = {}, {}
    for separator in separators:
        quotings = (True, False) if separator == "\t" else (True,)
        samples = (_sample(_rows(path, start, separator, quoted)) for quoted in quotings)
        scores[separator], header_rows[separator] = max(_find_header(rows, expected) for rows in samples)
    separator = max(scores, key=scores.__getitem__)
    is_spaced = f"{separator} " in start.lstrip().partition("\n")[0]  # then the spaces are only layout
    rows = split_rows(path, text, separator, keep_spaces and not is_spaced)
    header_line, header = next(itertools.islice(rows, header_rows[separator], None), (1, []))
    while header and not header[-1]:
        header.pop()
    names = header_keys(path, header, header_line)

    def checked() -> Rows:
        width, line, row = len(header), 0, [""]
        for line, row in rows:
            if len(row) < width or any(row[width:]):
                cause = f"the header on line {header_line} has {width} fields, and this row has {len(row)}"
                advice = f"; put quotes around a field that holds {separator!r}" if len(row) > width else ""
                raise DataError(path, cause + advice, line)
            if row[:width] == header and width > 1:
                raise DataError(path, REPEATED_HEADER, line)
            yield line, row
        rest = list(filter(None, row[1:]))
        if re.fullmatch(r"(?i)(grand )?totals?:?|sum:?", row[0]) and rest and all(map(is_number, rest)):
            raise DataError(
                path, "the last row looks like a sum; delete it, or move it up if it is data", line
            )

    return separator, header_line, names, checked()
