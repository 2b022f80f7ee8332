"""Deal out the entries of a sparse pattern to tiles.

Rows are cut into equal *bands*. A band's entries, taken column by column, are cut into equal *shares*, so
its columns are cut unevenly. A tile needs only the rows of the dense operand that its share has columns for.
"""

import functools
from typing import NamedTuple

import numpy as np

from ipujax.graph.pattern import Pattern
from ipujax.timing import Count, ceil_div


class Load(NamedTuple):
    """A load is the most entries and columns that any share has."""

    entries: Count
    columns: Count


class Deal(NamedTuple):
    """A deal is tables `[band, share, slot]`. An unfilled slot holds an index past the end."""

    entries: np.ndarray  # which of the pattern's
    rows: np.ndarray  # of each entry, within its band
    places: np.ndarray  # of each entry's column, among the share's
    ranks: np.ndarray  # of each entry, among those of its row in the share; 0 in an empty slot
    columns: np.ndarray  # the share's


class _Shares(NamedTuple):
    """Entries are numbered band by band, then column by column. A *cell* is a band's occupied column."""

    cells: np.ndarray  # `band * columns + column`, in order
    starts: np.ndarray  # `[band, share]`, as are the rest
    entries: np.ndarray
    first_cells: np.ndarray
    columns: np.ndarray


def load(pattern: Pattern, height: Count, shares: Count) -> Load:
    """Return the load for bands of so many rows. A search's arrays get a quick estimate of the columns."""
    if not np.ndim(height) and not np.ndim(shares):
        return _exact_load(pattern, int(height), int(shares))
    heights, which = np.unique(height, return_inverse=True)
    before = _entries_before(pattern)
    fullest = np.array([np.diff(before[:-1:rows], append=before[-1]).max() for rows in heights])
    entries = ceil_div(fullest[which], shares)
    columns = np.interp(height, *_band_columns(pattern)) / shares
    return Load(entries, np.minimum(entries, np.ceil(columns).astype(int) + np.where(shares > 1, 1, 0)))


@functools.lru_cache(2**4)
def deal(pattern: Pattern, height: int, shares: int) -> Deal:
    """Deal out a pattern's entries to so many shares of each band."""
    cut = _shares(pattern, height, shares)
    rows, columns = pattern.coordinates()
    cells = (rows // height).astype(np.int64) * pattern.shape[1] + columns
    order = cells.argsort(kind="stable")

    def runs(table: np.ndarray, starts: np.ndarray, lengths: np.ndarray, beyond: int) -> np.ndarray:
        slots = np.arange(lengths.max())
        taken = table.take(starts[..., None] + slots, mode="clip")
        return np.where(slots < lengths[..., None], taken, beyond).astype(np.int32)

    cell_numbers = runs(cut.cells.searchsorted(cells[order]), cut.starts, cut.entries, len(cut.cells))
    band_rows = runs(rows[order] % height, cut.starts, cut.entries, height)
    return Deal(
        entries=runs(order, cut.starts, cut.entries, pattern.entries),
        rows=band_rows,
        ranks=np.where(band_rows < height, _ranks(band_rows), 0),
        places=(cell_numbers - cut.first_cells[..., None]).astype(np.int32),
        columns=runs(cut.cells % pattern.shape[1], cut.first_cells, cut.columns, pattern.shape[1]),
    )


def _ranks(table: np.ndarray) -> np.ndarray:
    """Count the equal numbers that come before each, along the last axis."""
    order = table.argsort(kind="stable")
    slots = np.arange(table.shape[-1], dtype=np.int32)
    is_first = np.diff(np.take_along_axis(table, order, -1), prepend=-1) > 0
    ranks = slots - np.maximum.accumulate(np.where(is_first, slots, 0), -1)
    return np.take_along_axis(ranks, order.argsort(), -1)


@functools.lru_cache(2**8)
def _exact_load(pattern: Pattern, height: int, shares: int) -> Load:
    cut = _shares(pattern, height, shares)
    return Load(int(cut.entries.max()), int(cut.columns.max()))


def _shares(pattern: Pattern, height: int, shares: int) -> _Shares:
    counts = _in_bands(pattern.mask, height).sum(1, np.min_scalar_type(height))
    cells = np.flatnonzero(counts)
    cell_stops = counts.ravel()[cells].cumsum(dtype=int)
    totals = counts.sum(1, int)[:, None]
    bounds = totals.cumsum(0) - totals + totals * np.arange(shares + 1) // shares
    starts = bounds[:, :-1]
    entries = np.diff(bounds)
    first_cells = cell_stops.searchsorted(starts, "right")
    last_cells = cell_stops.searchsorted(starts + entries - 1, "right")
    return _Shares(
        cells, starts, entries, first_cells, np.where(entries > 0, last_cells - first_cells + 1, 0)
    )


def _in_bands(rows: np.ndarray, height: int) -> np.ndarray:
    return np.pad(rows, ((0, -len(rows) % height), (0, 0))).reshape(-1, height, rows.shape[1])


@functools.lru_cache(2**4)
def _entries_before(pattern: Pattern) -> np.ndarray:
    """Count the entries before each row, and before the end."""
    return np.append(0, np.bitwise_count(pattern.packed).sum(1, int).cumsum())


@functools.lru_cache(2**4)
def _band_columns(pattern: Pattern) -> tuple[list[int], list[int]]:
    """Return heights that double, and the most columns that a band of each occupies."""
    bands = [pattern.packed]
    while len(bands[-1]) > 1:
        bands.append(np.bitwise_or.reduce(_in_bands(bands[-1], 2), 1))
    return [2**level for level in range(len(bands))], [np.bitwise_count(b).sum(1, int).max() for b in bands]
