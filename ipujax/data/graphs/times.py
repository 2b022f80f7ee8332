"""When each edge was made: a column of numbers, or of dates in an order that cannot be mistaken."""

import datetime
from typing import Any

import numpy as np

from ipujax.data.graphs.dataset import Graphs
from ipujax.data.tables.cells import is_number
from ipujax.data.tables.table import Table

TIME_NAMES = ("time", "timestamp", "datetime", "date", "created_at", "ts", "t", "year")


def time_column(table: Table, chosen: str | None) -> str | None:
    """Return the column that was `chosen`, or else the only one with a usual name."""
    usual = [name for name in TIME_NAMES if name in table.columns]
    if chosen is None and len(usual) > 1:
        raise table.header_error(f"both {usual[0]!r} and {usual[1]!r} could be the time; set time_column")
    return table.find(usual, chosen)


def read_times(table: Table, column: str | None) -> tuple[Any, bool]:
    """Return the `times` and `dated` of `Graphs` from any column. A date without a zone is in UTC."""
    if column is None:
        return None, False
    cells = table.filled(column)
    if is_number(cells[0]):
        values = table.numbers(column, dtype=np.float64)
        if _mixes_years(values):
            row = int(np.argmax(_is_year(values) != _is_year(values[0])))
            raise table.error(row, f"{column!r} has both {cells[0]} and {cells[row]}; write all in one unit")
        return values, False
    seconds: dict[str, float] = {}
    for row, cell in enumerate(cells):
        if cell in seconds:
            continue
        try:
            moment = datetime.datetime.fromisoformat(cell.replace("/", "-"))
        except ValueError:
            forms = "write numbers, or dates with the year first, as in 2024-01-31 or 2024-01-31 09:30"
            raise table.error(
                row, f"{column!r} is {cell[:40]!r}, which is no certain time; {forms}"
            ) from None
        seconds[cell] = moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
    return np.array([seconds[cell] for cell in cells]), True


def read_comparable_times(table: Table, column: str, graphs: Graphs) -> np.ndarray:
    """Read times that will be compared with those of the graphs' edges, and so must be in their unit."""
    if graphs.times is None:
        raise table.error(0, "the links have times, but the graph's edges have none to compare them with")
    values, dated = read_times(table, column)
    if dated != graphs.dated or (not dated and _mixes_years(np.append(graphs.times, values))):
        theirs = "dates such as 2024-01-31" if graphs.dated else f"numbers such as {graphs.times[0]:.15g}"
        cause = f"{column!r} is {table.columns[column][0][:40]!r}, but the graph's times are {theirs}"
        raise table.error(0, f"{cause}; write both in the same way")
    return values


def _is_year(values: np.ndarray) -> np.ndarray:
    return (values >= 1000) & (values < 3000)


def _mixes_years(values: np.ndarray) -> bool:
    """Return whether some numbers are years and the rest timestamps, or dates written as 20240131."""
    is_year = _is_year(values)
    return bool(is_year.any() and not is_year.all() and (values[~is_year] >= 1e7).all())
