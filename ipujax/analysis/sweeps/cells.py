"""Word a sweep's values and figures, alike in the terminal and on the page."""

import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ipujax.report.text import printable
from ipujax.report.units import duration, per_second

ENERGY_NOTE = "Energy is a rough estimate: the published power of the IPUs in use, for the time of a step."


class Figure(NamedTuple):
    """This is one of the numbers in a row."""

    key: str
    heading: str
    wording: Callable[[Any], str]
    title: str | None = None  # of its plot, if it has one

    def cell(self, row: Mapping[str, Any]) -> str:
        """Word this figure of a row, which may lack it."""
        return "-" if row[self.key] is None else self.wording(row[self.key])


FIGURES = (
    Figure("ipus", "IPUs", str),
    Figure("step_seconds", "step", duration, "Modeled seconds for a step"),
    Figure("samples_per_second", "samples/s", per_second, "Modeled samples/s"),
    Figure("joules", "joules", per_second, "Joules for a step, a rough estimate"),
)


def shown(value: Any) -> str:
    """Put any value on one line, with whatever could act on a terminal spelled out."""
    if isinstance(value, float) and float(f"{value:g}") == value:
        return f"{value:g}"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return printable([" ".join(text.split())])


def label(point: Mapping[str, Any]) -> str:
    """Name a point, as in `batch_size=8, system=bow`."""
    return ", ".join(f"{shown(key)}={shown(value)}" for key, value in point.items())
