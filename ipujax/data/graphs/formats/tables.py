"""Graphs from a folder of tables: one of nodes, one of edges and, for labels of whole graphs, one of graphs.

This module joins the tables by their ids. `columns` reads the labels and the features.
"""

from pathlib import Path
from typing import Any

import numpy as np

from ipujax.data.files import TABLE_SUFFIXES, list_files, listed, name_words
from ipujax.data.graphs import parts
from ipujax.data.graphs.dataset import Graphs
from ipujax.data.graphs.formats import columns
from ipujax.data.graphs.formats.edge_lists import RECEIVER, SENDER, plain_edges
from ipujax.data.graphs.formats.edge_tables import id_prefixes, read_edge_table
from ipujax.data.graphs.formats.pairs import own_links, read_ids
from ipujax.data.graphs.masks import table_splits
from ipujax.data.graphs.options import ReadOptions
from ipujax.data.graphs.times import read_times, time_column
from ipujax.data.tables.table import Table, read_table
from ipujax.reading import DataError

_ROLES = {
    **dict.fromkeys(("node", "nodes", "atoms", "vertices"), "nodes"),
    **dict.fromkeys(("edge", "edges", "edgelist", "bonds", "links"), "edges"),
    **dict.fromkeys(("graphs", "molecules"), "graphs"),
}
_NODE_ID = ("id", "node", "node_id", "atom", "atom_id", "atom_index")
_COUNTRY = ("NA",)  # A table that lists this as an id means Namibia or North America.


def table_role(file: Path) -> str | None:
    """Return "nodes", "edges" or "graphs", by the last such word in a file's name."""
    return next((_ROLES[word] for word in reversed(name_words(file)) if word in _ROLES), None)


def find_tables(folder: Path, options: ReadOptions) -> dict[str, Path]:
    """Return the file that has each role in a folder."""
    files: dict[str, Path] = {}
    for file in list_files(folder, TABLE_SUFFIXES):
        if (role := table_role(file)) is None:
            options.unread.append(file.name)
        elif files.setdefault(role, file) != file:
            raise DataError(folder, f"both {files[role].name} and {file.name} look like its {role}; keep one")
    return files


def _index(table: Table, keys: list[Any], what: str) -> dict[Any, int]:
    """Return the row of each key, and refuse a repeated one."""
    index: dict[Any, int] = {}
    for row, key in enumerate(keys):
        if index.setdefault(key, row) != row:
            raise table.error(row, f"this {what} is already on line {table.lines[index[key]]}")
    return index


def _look_up(table: Table, keys: list[Any], index: dict[Any, int], what: str, home: Table) -> np.ndarray:
    for row, key in enumerate(keys):
        if key not in index:
            name = f"{key[1]!r} of graph {key[0]!r}" if isinstance(key, tuple) else repr(key)
            raise table.error(row, f"{what} {name} is not in {home.path.name}")
    return np.array([index[key] for key in keys], np.int32)


def read_tables(folder: Path, options: ReadOptions) -> Graphs:
    """Read the graphs of one folder. The manual lists the columns."""
    files = find_tables(folder, options)
    if "nodes" not in files:
        raise DataError(
            folder,
            "has no table of nodes, such as nodes.csv with columns id and label. Edges alone suit task link",
        )
    expected = (*_NODE_ID, *columns.GRAPH_ID, *SENDER, *RECEIVER, *columns.LABEL, options.label_column)
    nodes = read_table(files["nodes"], expected)
    graphs = read_table(files["graphs"], expected) if "graphs" in files else None
    edges = files.get("edges")
    count = len(nodes.lines)
    axes = ("x", "y", "z") if nodes.columns.keys() >= {"x", "y", "z"} else ()
    if edges is None and not axes:
        raise DataError(folder, "has no table of edges, such as edges.csv with columns source and target")

    graph_column = nodes.require(columns.GRAPH_ID) if graphs else nodes.find(columns.GRAPH_ID)
    owners = read_ids(nodes, graph_column, _COUNTRY) if graph_column else [""] * count
    graph_ids, node_graph = _graph_of_each_node(nodes, graphs, owners)
    if id_column := nodes.require(_NODE_ID) if edges else nodes.find(_NODE_ID):
        node_ids = read_ids(nodes, id_column, _COUNTRY, options.known_ids)
    else:
        node_ids = [str(node) for node in range(count)]

    senders = receivers = np.zeros(0, np.int32)
    edge_features = []
    times, dated = None, False
    edge_splits = {}
    is_usual = not (graph_column or options.time_column or any(options.ends))
    if edges and is_usual and (plain := plain_edges(edges, node_ids)):
        senders, receivers, edge_features = plain
    elif edges:
        if graph_column:  # Without a header, the first column could be the graph.
            table = read_table(edges, (*expected, *options.ends))
            ends = options.ends.require(table)
        else:
            table, ends = read_edge_table(edges, options.ends, options.time_column)
        if options.task == "link":
            table, edge_splits = own_links(table, options)
        time = time_column(table, options.time_column) if options.task == "link" else None
        times, dated = read_times(table, time)
        senders, receivers, edge_features = _edges(table, ends, nodes, node_ids, owners, time, options)
        parts.check_edges(senders, receivers, node_graph, table.error)

    task = options.task or (None if graphs else "node")
    labelled = None  # the table with labels and splits
    if task != "link":
        labelled = nodes if task == "node" else graphs
    if labelled is None and not edge_splits:
        options.choose_split(folder, [])
    label_columns = columns.label_columns(labelled, options, task) if labelled else []
    if labelled and label_columns:
        if options.labelled and not any(any(labelled.columns[name]) for name in label_columns):
            raise labelled.header_error(f"has no labels, since {listed(label_columns)} is empty")
        labels = columns.read_labels(labelled, label_columns, task)
    else:
        labels = parts.label_fields(task or "graph", None, node_graph)
    reserved = {id_column, graph_column, *axes, *(label_columns if task == "node" else ())}
    return Graphs(
        senders=senders,
        receivers=receivers,
        times=times,
        dated=dated,
        edge_splits=edge_splits,
        node_graph=node_graph,
        positions=np.stack([nodes.numbers(axis) for axis in axes], axis=1) if axes else None,
        splits=table_splits(labelled, options) if labelled else {},
        ids=tuple(node_ids if task in ("node", "link") else graph_ids),
        **parts.feature_fields(count, columns.read_node_features(nodes, options, reserved), edge_features),
        **labels,
    )


def _graph_of_each_node(
    nodes: Table, graphs: Table | None, owners: list[str]
) -> tuple[list[str], np.ndarray]:
    """Return the ids of the graphs, and the index among them of each node's owner."""
    home = graphs or nodes
    ids = graphs.categories(graphs.require((*columns.GRAPH_ID, "id"))) if graphs else [*dict.fromkeys(owners)]
    node_graph = _look_up(nodes, owners, _index(home, ids, "graph"), "graph", home)
    if not (node_counts := np.bincount(node_graph, minlength=len(ids))).all():
        row = node_counts.argmin()
        raise home.error(row, f"graph {ids[row]!r} has no node in {nodes.path.name}")
    return ids, node_graph


def _edges(
    edges: Table,
    ends: tuple[str, str],
    nodes: Table,
    node_ids: list[str],
    owners: list[str],
    time: str | None,
    options: ReadOptions,
) -> tuple[np.ndarray, np.ndarray, list[parts.Features]]:
    """Return the two ends of each edge as rows of `nodes`, and the edges' features."""
    if any(id_prefixes(*ends)) and (shared := {*edges.categories(ends[0])} & {*edges.categories(ends[1])}):
        cause = f"{min(shared)[:40]!r} is both a user and an item, which {nodes.path.name} cannot tell apart"
        raise edges.header_error(f"{cause}; give them different ids")
    # Where edges name their graph, each graph may number its nodes afresh.
    graph_column = edges.find(columns.GRAPH_ID) if owners[0] else None
    index = _index(nodes, list(zip(owners, node_ids)) if graph_column else node_ids, "node id")
    keys = (edges.categories(end) for end in ends)
    if graph_column:
        keys = (list(zip(edges.categories(graph_column), ids)) for ids in keys)
    senders, receivers = (_look_up(edges, ids, index, "node", nodes) for ids in keys)
    return senders, receivers, columns.read_features(edges, options, (*ends, *columns.GRAPH_ID, "id", time))
