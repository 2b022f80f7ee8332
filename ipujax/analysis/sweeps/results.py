"""A `Sweep` is one table of estimates, which is printed, saved and read back."""

import collections
import csv
import dataclasses
import io
import json
import os
from pathlib import Path
from typing import Any, Self

import msgspec

from ipujax.analysis.sweeps import page
from ipujax.analysis.sweeps.cells import ENERGY_NOTE, FIGURES, shown
from ipujax.analysis.sweeps.grid import Point
from ipujax.columns import table
from ipujax.report import Report
from ipujax.report.schema import Amount, Count, Verdict
from ipujax.writing import write_users_file

FORMAT, VERSION = "ipujax-sweep", 1
_SUFFIXES = ".csv", ".json", ".html"

Row = dict[str, Any]  # a point, and the fields of its `Outcome`


class Outcome(msgspec.Struct):
    """A point has either a verdict with its figures, or an error."""

    verdict: Verdict | None = None
    ipus: Count | None = None
    step_seconds: Amount | None = None
    samples_per_second: Amount | None = None
    joules: Amount | None = None
    error: str | None = None
    notes: list[str] = []

    def __post_init__(self) -> None:
        if self.error is None and (self.verdict is None or self.step_seconds is None):
            raise ValueError("a row must have an `error`, or else a `verdict` and `step_seconds`")

    @classmethod
    def reported(cls, report: Report) -> Self:
        """Take the figures of a report."""
        figures = report.plan.ipus, report.step_seconds, report.samples_per_second, report.joules
        return cls(report.verdict, *figures, notes=list(report.notes))

    @classmethod
    def failed(cls, error: BaseException) -> Self:
        """Record a cause. A `ValueError` is a refusal that explains itself, and any other is named."""
        is_refusal = isinstance(error, ValueError) and str(error)
        return cls(error=str(error) if is_refusal else f"{type(error).__name__}: {error}")


def row_of(point: Point, outcome: Outcome) -> Row:
    """Join a point and its outcome."""
    return point | msgspec.structs.asdict(outcome)


@dataclasses.dataclass(frozen=True, repr=False)
class Sweep:
    """A sweep has a row for each point of a grid. All its times are modeled."""

    target: str
    keys: list[str]
    rows: list[Row]
    missing: Count = 0  #: the number of points that an interrupt left without a row

    @classmethod
    def from_dict(cls, data: dict[str, Any], source: str | os.PathLike[str]) -> Self:
        """Make a sweep from what `to_dict` gave. Errors name the `source`."""
        if (version := data.get("version")) != VERSION:
            raise ValueError(f"{source} is a sweep of version {version}, but this ipujax reads {VERSION}")
        try:
            found = msgspec.convert(data, cls)
            rows = [row_of(found.point(row), msgspec.convert(row, Outcome)) for row in found.rows]
        except (msgspec.ValidationError, KeyError) as error:
            cause = f"a row lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{source} is a damaged sweep: {cause}. Save it again") from None
        return dataclasses.replace(found, rows=rows)

    def point(self, row: Row) -> Point:
        """Return the part of a row that was swept over."""
        return {key: row[key] for key in self.keys}

    def to_dict(self) -> dict[str, Any]:
        """Return versioned JSON data."""
        header = {"format": FORMAT, "version": VERSION, "times": "modeled", "energy": "a rough estimate"}
        return header | dataclasses.asdict(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the table (`.csv`), its data (`.json`), or a page of plots that works offline (`.html`)."""
        suffix = table_suffix(path)
        if suffix == ".csv":
            write_users_file(path, self._csv())
        elif suffix == ".json":
            write_users_file(path, json.dumps(self.to_dict()) + "\n")
        else:
            write_users_file(
                path, page.render(self.target, self.keys, self.rows, self._cells(), self._notes())
            )

    def __repr__(self) -> str:
        align = "<" * len(self.keys) + "<" + ">" * len(FIGURES) + "<"
        return "\n".join([table(self._cells(), align), *(f"Note: {note}" for note in self._notes())])

    def _cells(self) -> list[list[str]]:
        """Return the table as people read it, with its headings."""
        has_errors = any(row["error"] for row in self.rows)
        headings = [*self.keys, "verdict", *(figure.heading for figure in FIGURES)]
        cells = [[*headings, "error" if has_errors else ""]]
        for row in self.rows:
            point = map(shown, self.point(row).values())
            figures = (figure.cell(row) for figure in FIGURES)
            cells.append([*point, row["verdict"] or "failed", *figures, shown(row["error"] or "")])
        return cells

    def _notes(self) -> list[str]:
        """Return the notes of the points' reports, and how to read the table."""
        estimated = [row for row in self.rows if row["error"] is None]
        counts = collections.Counter(note for row in estimated for note in row["notes"])
        notes = [shown(note) for note, count in counts.items() if count == len(estimated)]
        if len(notes) < len(counts):
            notes.append("Some points have notes of their own, which the JSON gives.")
        if self.missing:
            notes.append(f"The sweep was interrupted, and lacks {self.missing:,} of its points.")
        return [
            *notes,
            "Times are modeled. Where a point does not fit, they assume enough memory.",
            ENERGY_NOTE,
        ]

    def _csv(self) -> str:
        columns = [*self.keys, "verdict", *(figure.key for figure in FIGURES), "error"]
        text = io.StringIO()
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(columns)
        writer.writerows([_csv_cell(row[column]) for column in columns] for row in self.rows)
        return text.getvalue()


def table_suffix(path: str | os.PathLike[str]) -> str:
    """Return the suffix of a file to save, and refuse one that a sweep cannot write."""
    if (suffix := Path(path).suffix.lower()) not in _SUFFIXES:
        raise ValueError(f"a sweep is saved as .csv, .json or .html, not as {os.fspath(path)!r}")
    return suffix


def _csv_cell(value: Any) -> Any:
    """Keep a number whole, and keep a spreadsheet from running text as a formula."""
    if value is None or type(value) in (int, float):
        return value
    text = shown(value)
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
