"""When each edge was made: a column of numbers, or of dates in an order that cannot be mistaken."""

import datetime

import numpy as np

from ipujax.data.tables.cells import is_number
from ipujax.data.tables.table import Table

TIME_NAMES = ("time", "timestamp", "datetime", "date", "created_at", "ts", "t", "year")


def time_column(table: Table, chosen: str | None) -> str | None:
    """The column that was `chosen`, or else the only one with a usual name."""
    usual = [name for name in TIME_NAMES if name in table.columns]
    if chosen is None and len(usual) > 1:
        raise table.header_error(f"both {usual[0]!r} and {usual[1]!r} could be the time; set time_column")
    return table.find(usual, chosen)


def read_times(table: Table, column: str) -> np.ndarray:
    """float64. Dates become seconds since 1970, and one without a zone is taken as UTC."""
    cells = table.filled(column)
    if is_number(cells[0]):
        return table.numbers(column, dtype=np.float64)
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
    return np.array([seconds[cell] for cell in cells])
