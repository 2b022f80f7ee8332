"""Lay out a table for a terminal. Any package may use it."""

from collections.abc import Sequence
from typing import Any


def table(rows: Sequence[Sequence[Any]], align: str) -> str:
    """Lay out rows as text. `align` has a `<` or a `>` for each column."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells)]
    return "\n".join(
        "  ".join(f"{c:{a}{w}}" for c, a, w in zip(row, align, widths)).rstrip() for row in cells
    )
