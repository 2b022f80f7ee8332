"""A table of pairs of nodes: a graph that has no table of nodes, or the links that a model is asked about."""

from collections.abc import Container, Sequence
from pathlib import Path

import numpy as np

from ipujax.data.files import note
from ipujax.data.graphs import parts
from ipujax.data.graphs.dataset import Graphs
from ipujax.data.graphs.formats.edge_lists import RECEIVER, SENDER
from ipujax.data.graphs.links import Links
from ipujax.data.graphs.options import ReadOptions, listed
from ipujax.data.graphs.times import read_comparable_times, read_times, time_column
from ipujax.data.tables.cells import column_key
from ipujax.data.tables.labels import is_missing
from ipujax.data.tables.table import Table, read_table

_NO_ID = ("None", "NAN", "NaT")  # Each could be a class, so `is_missing` lets them pass.


def read_ids(table: Table, column: str, *known: Container[str]) -> list[str]:
    """Read a column of ids. A mark for a missing value is refused, unless it is among the `known` ids."""
    ids = table.categories(column)
    for name in dict.fromkeys(ids):
        if (is_missing(name) or name in _NO_ID) and not any(name in each for each in known):
            cause = f"{column!r} is {name!r}, which marks a missing value; delete the row or rename the id"
            raise table.error(ids.index(name), cause)
    return ids


def read_lone_edges(path: Path, options: ReadOptions) -> Graphs:
    """Read a graph from its edges alone. The nodes are those that the edges name, and have no features."""
    options.choose_split(path, [])
    table = read_table(path, (*SENDER, *RECEIVER))
    ids = sorted({name for end in _ends(table) for name in read_ids(table, end, options.known_ids)})
    time = time_column(table, options.time_column)
    senders, receivers = _pairs(table, ids, time)
    times, dated = read_times(table, time) if time else (None, False)
    node_graph = np.zeros(len(ids), np.int32)
    return Graphs(
        senders=senders,
        receivers=receivers,
        times=times,
        dated=dated,
        node_graph=node_graph,
        ids=tuple(ids),
        **parts.feature_fields(len(ids), [], []),
        **parts.label_fields("link", None, node_graph),
    )


def read_links(path: Path, graphs: Graphs, chosen_time: str | None) -> Links:
    """Read pairs of the nodes of `graphs`, in the table's order. The time is optional."""
    table = read_table(path, (*SENDER, *RECEIVER))
    time = time_column(table, table.find([column_key(chosen_time)]) if chosen_time else None)
    sources, targets = _pairs(table, graphs.node_ids, time)
    return Links(sources, targets, read_comparable_times(table, time, graphs) if time else None)


def _ends(table: Table) -> tuple[str, str]:
    return table.require(SENDER), table.require(RECEIVER)


def _pairs(table: Table, ids: Sequence[str], time: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Return the two ends of each row as indices into `ids`, and note the columns that are not read."""
    number_of = {name: number for number, name in enumerate(ids)}

    def numbers(column: str) -> np.ndarray:
        names = table.categories(column)
        found = np.array([number_of.get(name, -1) for name in names], np.int32)
        for row in np.flatnonzero(found < 0)[:1]:
            raise table.error(row, f"node {names[row][:40]!r} is not in the graph")
        return found

    source, target = _ends(table)
    if others := [name for name in table.columns if name not in (source, target, time)]:
        note(table.path, f"not read: {listed(others)}")
    return numbers(source), numbers(target)
