"""CSV, TSV, JSON Lines and Parquet as one kind of table: named columns of strings, and each row's line."""

import dataclasses
import difflib
import json
import re
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from ipujax.data.files import JSON_SUFFIXES, listed, suffix_of
from ipujax.data.tables.cells import category, column_key, is_number, to_number
from ipujax.data.tables.delimited import Rows, read_delimited
from ipujax.data.tables.records import json_lines, json_values, parquet_records, starts_as_records
from ipujax.reading import MAX_FILE_BYTES, DataError, read_sample, read_text


@dataclasses.dataclass(frozen=True)
class Table:
    """A table has its columns by `column_key`, and the line on which each row starts."""

    path: Path
    columns: dict[str, list[str]]
    lines: list[int]
    header_line: int
    separator: str | None = None

    @classmethod
    def of_rows(cls, path: Path, names: Sequence[str], rows: Rows, header_line: int, separator: str) -> Self:
        """Gather rows of cells. A column without a name is left out."""
        table = cls(path, {name: [] for name in names if name}, [], header_line, separator)
        seen: dict[str, str] = {}  # Labels and ids repeat, and each is stored once.
        for line, row in rows:
            table.lines.append(line)
            for name, cell in zip(names, row):
                if name:
                    is_name = len(cell) < 32 or (cell.isascii() and " " not in cell)
                    table.columns[name].append(seen.setdefault(cell, cell) if is_name else cell)
        if not table.lines:
            raise DataError(path, "has no rows of data")
        return table

    def without(self, names: Container[str]) -> Self:
        """Return the table less these columns."""
        kept = {name: cells for name, cells in self.columns.items() if name not in names}
        return dataclasses.replace(self, columns=kept)

    def error(self, row: int | np.integer, cause: str) -> DataError:
        """Return an error that points at a row."""
        return DataError(self.path, cause, self.lines[row])

    def header_error(self, cause: str) -> DataError:
        """Return an error that points at the header, and lists the columns."""
        return DataError(self.path, f"{cause}; the header has {listed([*self.columns])}", self.header_line)

    def find(self, usual: Sequence[str], chosen: str | None = None) -> str | None:
        """Return the column that was `chosen`, or else the first of the `usual` names that is there."""
        if chosen is not None:
            return self.named(chosen)
        return next((name for name in usual if name in self.columns), None)

    def named(self, chosen: str) -> str:
        """Return the key of the column that a user named, or raise an error that suggests another."""
        if (key := column_key(chosen)) in self.columns:
            return key
        close = difflib.get_close_matches(key, self.columns, n=1)
        raise self.header_error(f"no column {chosen!r}" + (f" (did you mean {close[0]!r}?)" if close else ""))

    def chosen(self, names: str) -> list[str]:
        """Return the column that the user named, or the several with commas between. All must be there."""
        each = [names] if column_key(names) in self.columns else names.split(",")
        return list(dict.fromkeys(map(self.named, each)))

    def require(self, usual: Sequence[str]) -> str:
        """Return the first of the `usual` names that the table has, or raise an error."""
        if name := self.find(usual):
            return name
        raise self.header_error(f"no column named {' or '.join(usual)}")

    def filled(self, name: str) -> list[str]:
        """Return a column in which every row must have a value."""
        cells = self.columns[name]
        if "" in cells:
            raise self.error(cells.index(""), f"{name!r} is empty; fill it in or delete the row")
        return cells

    def categories(self, name: str, *, allow_empty: bool = False) -> list[str]:
        """Return a column of labels or ids, in the form in which they are compared."""
        cells = self.columns[name] if allow_empty else self.filled(name)
        forms = {cell: category(cell) for cell in set(cells)}
        return [forms[cell] for cell in cells]

    def numbers(self, name: str, *, allow_empty: bool = False, dtype: Any = np.float32) -> np.ndarray:
        """Return a column of numbers, with NaN for an empty cell if that is allowed."""
        cells = self.columns[name] if allow_empty else self.filled(name)
        commas = [row for row, cell in enumerate(cells) if "," in cell and is_number(cell)]
        could_be_thousands = all(re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", cells[row]) for row in commas)
        if commas and (could_be_thousands or any("." in cell and is_number(cell) for cell in cells)):
            cause = f"{name!r} is {cells[commas[0]]!r}, where the comma could mark decimals or thousands"
            raise self.error(commas[0], f"{cause}; write numbers like 1234.5")
        # Spreadsheets save with semicolons where the comma marks decimals, and there a point marks thousands.
        points = [row for row, cell in enumerate(cells) if "." in cell] if self.separator == ";" else []
        if points and all(re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", cells[row]) for row in points):
            cause = f"{name!r} is {cells[points[0]]!r}, where the point could mark decimals or thousands"
            raise self.error(
                points[0], f"{cause}; write thousands as 1234, or save with commas as separators"
            )
        values = np.fromiter(map(to_number, cells), float, len(cells))
        for row in np.flatnonzero(~(abs(values) <= np.finfo(np.float32).max)).tolist():
            if cells[row]:
                cause = f"{name!r} is {cells[row][:40]!r}, which is not a finite number written like 1234.5"
                raise self.error(row, cause)
        return values.astype(dtype)


def read_table(path: Path, expected: Iterable[str | None] = (), *, keep_spaces: bool = False) -> Table:
    """Read a delimited file, Parquet, JSON Lines or a JSON list.

    `expected` names help to find the header. Cells lose the whitespace around them, unless `keep_spaces`.
    """
    if suffix_of(path) == ".parquet":
        return _record_table(path, parquet_records(path), MAX_FILE_BYTES, keep_spaces)
    if suffix_of(path) in JSON_SUFFIXES and read_sample(path).startswith('{"'):
        return _record_table(path, *json_lines(path), keep_spaces)
    return text_table(path, read_text(path), expected, keep_spaces=keep_spaces)


def text_table(path: Path, text: str, expected: Iterable[str | None], *, keep_spaces: bool = False) -> Table:
    """Do as `read_table` does, given the file's text."""
    if starts_as_records(text) or suffix_of(path) in JSON_SUFFIXES:
        return _record_table(path, _json_records(path, text), len(text), keep_spaces)
    keys = {column_key(name) for name in expected if name}
    separator, header_line, names, rows = read_delimited(path, text, keys, keep_spaces)
    return Table.of_rows(path, names, rows, header_line, separator)


def _json_records(path: Path, text: str) -> list[tuple[int, Any]]:
    records = json_values(path, text)
    if len(records) == 1 and isinstance(records[0][1], list):
        # Read again without its brackets, for the line of each record.
        return json_values(path, text.replace("[", " ", 1).rpartition("]")[0])
    return records


def _record_table(path: Path, records: list[tuple[int, Any]], most_cells: int, keep_spaces: bool) -> Table:
    if not records:
        raise DataError(path, "has no rows of data")
    columns: dict[str, list[str]] = {}
    keys: dict[str, str] = {}
    for row, (line, record) in enumerate(records):
        if not isinstance(record, dict):
            raise DataError(path, f'record {row + 1} must be an object like {{"text": ...}}', line)
        for name, value in record.items():
            key = keys.get(name) or keys.setdefault(name, column_key(name))
            if key not in columns:
                if len(columns) * len(records) > most_cells:
                    raise DataError(path, "the records do not share their keys, so they form no table", line)
                columns[key] = [""] * len(records)
            if columns[key][row]:
                raise DataError(path, f"two keys are both {key!r}", line)
            columns[key][row] = _json_cell(value, keep_spaces)
    lines = [line for line, _ in records]
    return Table(path, columns, lines, lines[0])


def _json_cell(value: Any, keep_spaces: bool) -> str:
    if isinstance(value, str):
        return value if keep_spaces else value.strip()
    is_missing = value is None or value != value  # pandas writes NaN
    return "" if is_missing else json.dumps(value, ensure_ascii=False, default=str)
