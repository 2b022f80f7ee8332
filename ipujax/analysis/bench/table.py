"""Every benchmark gives `ResultTable`s, which are saved as CSV files and plots."""

import csv
import warnings
from collections.abc import Callable, Collection, Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tqdm import tqdm

Row = dict[str, Any]
T = TypeVar("T")


class ResultTable(NamedTuple):
    """This is one table of a benchmark, with its title and any plot."""

    name: str  # of its files
    title: str  # says whether the figures are modeled or measured
    rows: list[Row]  # with equal keys, which carry the units; None where there is no figure
    note: str = ""
    plot: Callable[[Any, list[Row]], None] | None = None  # draws the rows on a Matplotlib figure
    printed: bool = True  # false for hundreds of rows that another table sums up


def save(tables: Sequence[ResultTable], folder: Path) -> list[Path]:
    """Write `NAME.csv` for each table, and `NAME.png` for those with a plot. Returns the files."""
    folder.mkdir(parents=True, exist_ok=True)
    paths = []
    for table in tables:
        paths.append(folder / f"{table.name}.csv")
        with paths[-1].open("w", newline="", encoding="utf-8") as file:
            writer = csv.DictWriter(file, list(table.rows[0]))
            writer.writeheader()
            writer.writerows(table.rows)
    plotted = [table for table in tables if table.plot]
    if plotted and not find_spec("matplotlib"):
        warnings.warn("plots need Matplotlib: pip install 'ipujax[bench]'", stacklevel=2)
        return paths
    return paths + [draw(table, folder / f"{table.name}.png") for table in plotted]


def draw(table: ResultTable, path: Path) -> Path:
    """Save a table's plot as an image."""
    from matplotlib.figure import Figure  # not pyplot, which would choose a display

    assert table.plot is not None
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    table.plot(figure, table.rows)
    figure.savefig(path, dpi=100)
    return path


def chosen(parts: Sequence[str], known: Collection[str]) -> list[str]:
    """Return the parts of a benchmark that were asked for, or all of them."""
    if unknown := [part for part in parts if part not in known]:
        raise ValueError(f"this benchmark has no part {unknown[0]!r}; its parts are {', '.join(known)}")
    return list(dict.fromkeys(parts or known))


def progress(items: Iterable[T], label: str) -> Iterable[T]:
    """Show a bar on a terminal, and nothing elsewhere."""
    return tqdm(items, label, leave=False, disable=None)
