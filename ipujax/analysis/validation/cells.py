"""One row of a table of measurements. A cell that cannot be read is an error that names its line."""

import dataclasses
import math
import re
import unicodedata
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec

import ipujax
from ipujax.data.files import list_files
from ipujax.data.tables.cells import to_number
from ipujax.data.tables.table import Table, read_table
from ipujax.reading import PathLike

T = TypeVar("T", bound=msgspec.Struct)


class Row(NamedTuple):
    table: Table
    row: int

    def error(self, column: str, expected: str) -> ValueError:
        return self.table.error(self.row, f"{column!r} is {self.text(column)[:80]!r}, not {expected}")

    def has(self, column: str) -> bool:
        """Return whether an optional column is there, and filled in."""
        return column in self.table.columns and bool(self.text(column))

    def text(self, column: str) -> str:
        return self.table.columns[self.table.require([column])][self.row].strip()

    def name(self, column: str) -> str:
        """Return text that will be printed, on one line."""
        name = " ".join(self.text(column).split())
        if not name or any(unicodedata.category(letter) == "Cc" for letter in name):
            raise self.error(column, "a name without control characters")
        return name

    def choice(self, column: str, allowed: Collection[str]) -> str:
        if (cell := self.text(column).lower()) not in allowed:
            raise self.error(column, f"one of {', '.join(allowed)}")
        return cell

    def positive(self, column: str) -> float:
        cell = self.text(column)
        if "," in cell:
            self.table.numbers(column, allow_empty=True)  # refuses a comma that could mark thousands
        if not 0 < to_number(cell) < math.inf:
            raise self.error(column, "a positive number like 1234.5")
        return to_number(cell)

    def proportions(self, column: str) -> float | tuple[float, ...]:
        """Return one share of a tile, or one for each IPU."""
        shares = list(map(to_number, self.text(column).split()))
        if not shares or not all(0 < share <= 1 for share in shares):
            raise self.error(column, "a share like 0.25, or one for each IPU with spaces between")
        return tuple(shares) if len(shares) > 1 else shares[0]

    def counts(self, column: str, least: int = 1) -> tuple[int, ...]:
        words = self.text(column).split()  # 2.000 may be two thousand
        numbers = [math.nan if re.search(r",|\.\d{3}$", word) else to_number(word) for word in words]
        if not numbers or not all(number.is_integer() and number >= least for number in numbers):
            raise self.error(column, f"a whole number from {least} up")
        return tuple(map(int, numbers))

    def count(self, column: str, least: int = 1) -> int:
        first, *more = self.counts(column, least)
        if more:
            raise self.error(column, "one number")
        return first

    def json(self, column: str, kind: Any) -> Any:
        try:
            return msgspec.json.decode(self.text(column), type=kind)
        except msgspec.DecodeError as error:
            raise self.error(column, f"the JSON that belongs there ({error})") from None

    def settings(self, defaults: T) -> T:
        """Return the `defaults`, changed by the JSON object in the optional column `settings`."""
        given = self.json("settings", dict) if self.has("settings") else {}
        try:
            return msgspec.convert(msgspec.structs.asdict(defaults) | given, type(defaults))
        except msgspec.ValidationError as error:
            raise self.error("settings", f"a JSON object of known settings ({error})") from None

    def with_pairs(self, column: str) -> "Row":
        """Return the row with a further column for each pair of a cell like `layers=4;hidden=100`."""
        pairs = (pair.partition("=") for pair in self.text(column).split(";"))
        columns = {key.strip(): [value] for key, _, value in pairs if value}
        columns |= {name: [cells[self.row]] for name, cells in self.table.columns.items()}
        return Row(dataclasses.replace(self.table, columns=columns, lines=[self.table.lines[self.row]]), 0)

    def system(self, **fields: int) -> ipujax.System:
        name = self.text("system") if "system" in self.table.columns else "bow"
        try:
            return ipujax.system(name, **fields)
        except ValueError as error:
            raise self.table.error(self.row, str(error)) from None


def read_rows(folders: Iterable[PathLike], name: str, needed: str = "value") -> list[Row]:
    """Return the rows of `name`.csv in the first folder that has it, or none."""
    paths = [path for folder in folders for path in list_files(Path(folder), [".csv"])]
    for path in paths:
        if path.stem.lower() == name:
            table = read_table(path, [needed])
            return [Row(table, index) for index in range(len(table.lines))]
    return []
