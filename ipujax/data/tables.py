"""CSV, TSV and JSON Lines as one kind of table: named columns of strings, each row with its line number.

A spreadsheet's export differs from the clean file in its separator, a title above the header, blank rows and
empty columns. The header is the first row as wide as the body; every row after it is kept or is an error.
"""

import collections
import csv
import dataclasses
import difflib
import itertools
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ipujax.data.files import DataError, json_values, read_text

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TABLE_SUFFIXES = (".csv", ".tsv", ".tab", *JSON_SUFFIXES)

_SEPARATORS = ",\t;|"
_SAMPLE_ROWS = 200
_MAX_TITLE_ROWS = 10
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


def column_key(name: str) -> str:
    """Names that differ in case, spaces, hyphens or underscores are the same column."""
    return re.sub(r"[\s_-]+", "_", re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", " ", name).strip(" #\"'")).casefold()


def is_number(cell: str) -> bool:
    """Whether a cell is a number, with a decimal point or a decimal comma."""
    return bool(_NUMBER.fullmatch(cell.replace(",", ".").replace("−", "-")))


def category(cell: str) -> str:
    """A label or id as it is compared: a spreadsheet or pandas may have turned 3 into 3.0."""
    return re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", cell)


@dataclasses.dataclass(frozen=True)
class Table:
    """Columns by `column_key`, and the line on which each row starts."""

    path: Path
    columns: dict[str, list[str]]
    lines: list[int]
    header_line: int

    def error(self, row: int, cause: str) -> DataError:
        return DataError(self.path, cause, self.lines[row])

    def find(self, usual: Sequence[str], chosen: str | None = None) -> str | None:
        """The column that was `chosen`, else the first of the `usual` names that the table has."""
        if chosen is None:
            return next((name for name in usual if name in self.columns), None)
        if (key := column_key(chosen)) in self.columns:
            return key
        close = difflib.get_close_matches(key, self.columns, n=1)
        raise self.no_column(f"no column {chosen!r}" + (f" (did you mean {close[0]!r}?)" if close else ""))

    def require(self, usual: Sequence[str]) -> str:
        """The first of the `usual` names that the table has."""
        if name := self.find(usual):
            return name
        raise self.no_column(f"no column named {' or '.join(usual)}")

    def no_column(self, cause: str) -> DataError:
        names = ", ".join(repr(name[:40]) for name in itertools.islice(self.columns, 12))
        return DataError(self.path, f"{cause}; the header has {names}", self.header_line)

    def filled(self, name: str) -> list[str]:
        """A column in which every row must have a value."""
        cells = self.columns[name]
        if "" in cells:
            raise self.error(cells.index(""), f"{name!r} is empty; fill it in or delete the row")
        return cells

    def numbers(self, name: str, *, allow_empty: bool = False) -> np.ndarray:
        """A column as float32, with NaN for an empty cell if that is allowed."""
        cells = self.columns[name] if allow_empty else self.filled(name)
        commas = [row for row, cell in enumerate(cells) if "," in cell]
        if commas and (
            any("." in cell for cell in cells)
            or all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cells[r]) for r in commas)
        ):
            cause = f"{name!r} is {cells[commas[0]]!r}, where the comma could mark decimals or thousands"
            raise self.error(commas[0], f"{cause}; write numbers like 1234.5")
        values = np.full(len(cells), np.nan)
        for row, cell in enumerate(cells):
            if is_number(cell):
                values[row] = float(cell.replace(",", ".").replace("−", "-"))
            if cell and not abs(values[row]) <= np.finfo(np.float32).max:
                raise self.error(row, f"{name!r} is {cell[:40]!r}, which is not a finite number like 1234.5")
        return values.astype(np.float32)


def read_table(path: Path) -> Table:
    """A delimited file with a header, JSON Lines, or a JSON list of objects."""
    text = read_text(path)
    is_json = path.suffix.lower() in JSON_SUFFIXES or re.match(r'\s*(\[\s*)?\{\s*"', text)
    table = _json_table(path, text) if is_json else _delimited_table(path, text)
    if not table.lines:
        raise DataError(path, "has no rows of data")
    return table


def _json_table(path: Path, text: str) -> Table:
    records = json_values(path, text)
    if len(records) == 1 and isinstance(records[0][1], list):
        records = [(records[0][0], record) for record in records[0][1]]
    columns: dict[str, list[str]] = {}
    keys: dict[str, str] = {}
    for row, (line, record) in enumerate(records):
        if not isinstance(record, dict):
            raise DataError(path, f'record {row + 1} must be an object like {{"text": ...}}', line)
        for name, value in record.items():
            key = keys.get(name) or keys.setdefault(name, column_key(name))
            if key not in columns:
                if (len(columns) + 1) * len(records) > 16 * len(text):
                    raise DataError(path, "the records do not share their keys, so they form no table", line)
                columns[key] = [""] * len(records)
            if columns[key][row]:
                raise DataError(path, f"two keys are both {key!r}", line)
            columns[key][row] = _json_cell(value)
    lines = [line for line, _ in records]
    return Table(path, columns, lines, lines[0] if lines else 1)


def _json_cell(value: Any) -> str:
    if isinstance(value, str):
        return value.strip()
    return "" if value is None else json.dumps(value, ensure_ascii=False)


def _rows(path: Path, text: str, separator: str, quoted: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not blank, with the line it starts on."""
    reader = csv.reader(
        (match[0] for match in re.finditer(r".*\n|.+", text)),
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=True,
        strict=True,
    )
    line = 1
    try:
        for row in reader:
            if any(cells := [cell.strip() for cell in row]):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            cause = f"a quote is never closed, or a field is over the limit of {csv.field_size_limit():,} characters"
        elif "end of data" in str(error):
            cause = "a quote is never closed"
        else:
            cause = 'a quoted field goes on after its closing quote; write a quote inside one as ""'
        raise DataError(path, cause, line) from None


def _sample(path: Path, text: str, separator: str) -> list[list[str]]:
    """The first rows under one separator, as far as they parse."""
    rows = []
    try:
        for _, row in itertools.islice(
            _rows(path, text, separator, _is_quoted(text, separator)), _SAMPLE_ROWS
        ):
            rows.append(row)
    except DataError:
        pass
    return rows


def _is_quoted(text: str, separator: str) -> bool:
    """Many TSV files, GLUE's among them, use no quoting: a field may begin with a quote that means nothing."""
    if separator != "\t":
        return True
    widths = {line.count("\t") for line in text.split("\n") if line.strip()}
    stray = re.search(r'(?m)(?:^|\t)"(?!(?:[^"\t\n]|"")*+"(?:\t|$))', text)
    return not (stray and len(widths) == 1 and widths != {0})


def _find_header(rows: list[list[str]]) -> tuple[int, float]:
    """The index of the header among the first rows, and the share of later rows that are as wide."""

    def filled(row: list[str]) -> int:
        return sum(map(bool, row))

    def agreement(index: int) -> float:
        body = rows[index + 1 :]
        return sum(len(row) == len(rows[index]) or filled(row) == filled(rows[index]) for row in body) / max(
            len(body), 1
        )

    usual = collections.Counter(map(filled, rows)).most_common(1)[0][0] if rows else 0
    for index, row in enumerate(rows[: _MAX_TITLE_ROWS + 1]):
        # A title fills fewer cells than the body. pandas leaves one header cell empty, above its index.
        wide = filled(row) >= max(usual - (not row[0]), 2)
        if wide and not (row[0].startswith("# ") and agreement(index) < 1) and not row[0].endswith(":"):
            return index, agreement(index)
    return 0, -1.0


def _delimited_table(path: Path, text: str) -> Table:
    if hint := re.match(r'"?sep=(.)"?[,;\t]*(?=\n)', text):  # Excel's own way to name the separator.
        separators, text = hint[1], text[hint.end() :]
    else:
        separators = _SEPARATORS if path.suffix.lower() == ".csv" else "\t,;|"
    found = {separator: _find_header(_sample(path, text, separator)) for separator in separators}
    separator = max(found, key=lambda s: found[s][1] - found[s][0] / 100)
    rows = _rows(path, text, separator, _is_quoted(text, separator))
    header_line, header = next(itertools.islice(rows, found[separator][0], None), (1, []))
    names = [column_key(name) for name in header]
    for name, count in collections.Counter(names).items():
        if name and count > 1:
            raise DataError(path, f"the header has {count} columns named {name[:40]!r}", header_line)

    width = max((i + 1 for i, name in enumerate(names) if name), default=0)
    columns: dict[str, list[str]] = {name: [] for name in names if name}
    lines, shared = [], {}
    for line, row in rows:
        if len(row) < width or any(row[width:]):
            hint = f"; put quotes around a field that holds {separator!r}" if len(row) > width else ""
            raise DataError(
                path,
                f"the row has {len(row)} fields, and the header on line {header_line} has {width}{hint}",
                line,
            )
        if row[:width] == header[:width]:
            raise DataError(
                path, "the header appears again, as when files are joined; delete this line", line
            )
        for name, cell in zip(names, row):
            if name:
                columns[name].append(shared.setdefault(cell, cell) if len(cell) < 32 else cell)
        lines.append(line)
    return Table(path, columns, lines, header_line)
