"""A table of pairs of nodes: a graph that has no table of nodes, or the links that a model is asked about."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from ipujax.data.files import note
from ipujax.data.graphs import parts
from ipujax.data.graphs.dataset import Graphs
from ipujax.data.graphs.formats.edge_lists import RECEIVER, SENDER
from ipujax.data.graphs.links import Links
from ipujax.data.graphs.request import Request, listed
from ipujax.data.graphs.times import read_times, time_column
from ipujax.data.tables.cells import column_key
from ipujax.data.tables.table import Table, read_table


def read_lone_edges(path: Path, request: Request) -> Graphs:
    """The nodes are those that the edges name, and have no features."""
    request.choose_split(path, [])
    table = read_table(path, (*SENDER, *RECEIVER))
    ids = sorted({name for end in _ends(table) for name in table.categories(end)})
    links = _links(table, ids, request.time_column)
    node_graph = np.zeros(len(ids), np.int32)
    return Graphs(
        senders=links.sources,
        receivers=links.targets,
        times=links.times,
        node_graph=node_graph,
        ids=tuple(ids),
        **parts.feature_fields(len(ids), [], []),
        **parts.label_fields("link", None, node_graph),
    )


def read_links(path: Path, graphs: Graphs, chosen_time: str | None) -> Links:
    """Pairs of the nodes of `graphs`, in the table's order. The time is optional."""
    table = read_table(path, (*SENDER, *RECEIVER))
    ids = graphs.ids or [str(node) for node in range(len(graphs.node_graph))]
    return _links(table, ids, table.find([column_key(chosen_time)]) if chosen_time else None)


def _ends(table: Table) -> tuple[str, str]:
    return table.require(SENDER), table.require(RECEIVER)


def _links(table: Table, ids: Sequence[str], chosen_time: str | None) -> Links:
    number_of = {name: number for number, name in enumerate(ids)}

    def numbers(column: str) -> np.ndarray:
        names = table.categories(column)
        found = np.array([number_of.get(name, -1) for name in names], np.int32)
        for row in np.flatnonzero(found < 0)[:1]:
            raise table.error(row, f"node {names[row][:40]!r} is not in the graph")
        return found

    source, target = _ends(table)
    time = time_column(table, chosen_time)
    if others := [name for name in table.columns if name not in (source, target, time)]:
        note(table.path, f"not read: {listed(others)}")
    return Links(numbers(source), numbers(target), read_times(table, time) if time else None)
