"""Graphs from a folder of tables: one of nodes, one of edges and, for labels of whole graphs, one of graphs.

A few column names have a meaning: ids, the ends of an edge, labels, splits and positions. Every other column
of the node and edge tables is a feature, numeric if its cells are numbers and one-hot if they are not.
"""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from ipujax.data import graph_parts as parts
from ipujax.data.cells import looks_numeric
from ipujax.data.files import SPLIT_NAMES, TABLE_SUFFIXES, list_files
from ipujax.data.graphs import Graphs, Task
from ipujax.data.labels import class_indices, sorted_classes
from ipujax.data.tables import Table, read_table
from ipujax.reading import DataError

_ROLES = {
    **dict.fromkeys(("node", "nodes", "atoms", "vertices"), "nodes"),
    **dict.fromkeys(("edge", "edges", "edgelist", "bonds", "links"), "edges"),
    **dict.fromkeys(("graphs", "molecules"), "graphs"),
}
_NODE_ID = ("id", "node", "node_id", "atom", "atom_id", "atom_index")
_GRAPH_ID = ("graph", "graph_id", "molecule", "molecule_id")
_SENDER = ("source", "src", "from", "sender", "source_id")
_RECEIVER = ("target", "dst", "to", "receiver", "target_id", "destination")
_LABEL = ("label", "class", "category", "target")
_DESCRIPTIONS = (
    "split",
    "name",
    "title",
    "smiles",
    "description",
    "note",
    "notes",
    "comment",
    "comments",
    "remarks",
)
_NUMBERED_CATEGORIES = ("atomic_number", "type", "z")


def table_role(file: Path) -> str | None:
    """Whether a file is the table of "nodes", "edges" or "graphs", by the last such word in its name."""
    words = re.findall("[a-z]+", file.stem.lower())
    return next((_ROLES[word] for word in reversed(words) if word in _ROLES), None)


def _find_tables(folder: Path, label_column: str | None) -> dict[str, Table]:
    files: dict[str, Path] = {}
    for file in list_files(folder, TABLE_SUFFIXES):
        if (role := table_role(file)) and files.setdefault(role, file) != file:
            raise DataError(folder, f"both {files[role].name} and {file.name} look like its {role}; keep one")
    expected = (*_NODE_ID, *_GRAPH_ID, *_SENDER, *_RECEIVER, *_LABEL, label_column)
    return {role: read_table(file, expected) for role, file in files.items()}


def _index(table: Table, keys: list[Any], what: str) -> dict[Any, int]:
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


def _features(table: Table, reserved: Collection[str | None]) -> list[parts.Features]:
    found = []
    for name, cells in sorted(table.columns.items()):
        if name in reserved or name in _DESCRIPTIONS or not any(cells):
            continue
        if name not in _NUMBERED_CATEGORIES and _is_numeric(cells):
            found.append((table.numbers(name)[:, None], [name]))
        elif max(map(len, cells)) > 100 or cells[0].startswith(("[", "{")):
            raise table.header_error(
                f"{name!r} holds lists or long text; give each feature a column of its own"
            )
        else:
            found.append(parts.one_hot(table.path, name, np.array(table.categories(name))))
    return found


def _is_numeric(cells: list[str]) -> bool:
    """By majority, so that one mistyped number is an error and does not turn its column into categories."""
    return 2 * sum(map(looks_numeric, cells)) >= sum(map(bool, cells))


def read_tables(folder: Path, label_column: str | None, task: Task | None) -> Graphs:
    """The graphs of one folder. `docs/files.md` lists the columns."""
    tables = _find_tables(folder, label_column)
    if (nodes := tables.get("nodes")) is None:
        raise DataError(folder, "has no table of nodes, such as nodes.csv with columns id and label")
    edges, graphs, count = tables.get("edges"), tables.get("graphs"), len(nodes.lines)
    axes = ("x", "y", "z") if nodes.columns.keys() >= {"x", "y", "z"} else ()
    if edges is None and not axes:
        raise DataError(folder, "has no table of edges, such as edges.csv with columns source and target")

    graph_column = nodes.require(_GRAPH_ID) if graphs else nodes.find(_GRAPH_ID)
    owners = nodes.categories(graph_column) if graph_column else [""] * count
    graph_ids = (
        graphs.categories(graphs.require((*_GRAPH_ID, "id"))) if graphs else list(dict.fromkeys(owners))
    )
    node_graph = _look_up(
        nodes, owners, _index(graphs or nodes, graph_ids, "graph"), "graph", graphs or nodes
    )
    for row in np.flatnonzero(np.bincount(node_graph, minlength=len(graph_ids)) == 0)[:1]:
        raise (graphs or nodes).error(row, f"graph {graph_ids[row]!r} has no node in {nodes.path.name}")

    id_column = nodes.require(_NODE_ID) if edges else nodes.find(_NODE_ID)
    node_ids = nodes.categories(id_column) if id_column else [str(i) for i in range(count)]
    senders = receivers = np.zeros(0, np.int32)
    edge_features = []
    if edges:
        senders, receivers, edge_features = _edges(edges, nodes, node_ids, owners)
        parts.check_edges(senders, receivers, node_graph, edges.error)

    task = task or (None if graphs else "node")
    owner = nodes if task == "node" else graphs
    labels = _labels(owner, label_column, task) if owner else None
    labels = labels or parts.label_fields(task or "graph", None, node_graph)
    node_label = nodes.find(_LABEL, label_column) if task == "node" else None
    return Graphs(
        senders=senders,
        receivers=receivers,
        node_graph=node_graph,
        positions=np.stack([nodes.numbers(axis) for axis in axes], axis=1) if axes else None,
        splits=_splits(owner) if owner else {},
        ids=tuple(node_ids if task == "node" else graph_ids),
        **parts.feature_fields(
            count, _features(nodes, (id_column, graph_column, node_label, *axes)), edge_features
        ),
        **labels,
    )


def _edges(
    edges: Table, nodes: Table, node_ids: list[str], owners: list[str]
) -> tuple[np.ndarray, np.ndarray, list[parts.Features]]:
    ends = edges.require(_SENDER), edges.require(_RECEIVER)
    # Where edges name their graph, each graph may number its nodes afresh.
    graph_column = edges.find(_GRAPH_ID) if owners[0] else None
    index = _index(nodes, list(zip(owners, node_ids)) if graph_column else node_ids, "node id")
    keys = (edges.categories(end) for end in ends)
    if graph_column:
        keys = (list(zip(edges.categories(graph_column), ids)) for ids in keys)
    senders, receivers = (_look_up(edges, ids, index, "node", nodes) for ids in keys)
    return senders, receivers, _features(edges, (*ends, *_GRAPH_ID, "id"))


def _labels(table: Table, chosen: str | None, task: Task | None) -> dict[str, Any] | None:
    """Without a label column, a graph table's other columns serve. Several, or fractions, are targets."""
    others = [name for name in table.columns if name not in (*_GRAPH_ID, "id", *_DESCRIPTIONS)]
    if column := table.find(_LABEL, chosen):
        columns = [column]
    elif task == "node" or not others:
        return None
    else:
        columns = [
            name for name in others if any(table.columns[name]) and _is_numeric(table.columns[name])
        ] or others
    cells = table.categories(columns[0], allow_empty=True)
    is_numeric = _is_numeric(cells)
    fractions = [
        row for row, cell in enumerate(cells) if is_numeric and re.search(r"\d[.,]\d|^-?\.\d|\de-", cell)
    ]
    if task == "regression" or (task is None and is_numeric and (fractions or len(columns) > 1)):
        targets = np.stack([table.numbers(name, allow_empty=True) for name in columns], axis=1)
        return {"task": "regression", "labels": targets, "classes": tuple(columns)}
    if len(columns) > 1:
        raise table.header_error(
            "cannot tell which column is the label: name it 'label', or set label_column"
        )
    if fractions:
        raise table.error(fractions[0], f"the label {cells[fractions[0]]!r} is a measurement, not a class")
    classes = sorted_classes(cells)
    return {"task": task or "graph", "labels": class_indices(table, cells, classes), "classes": classes}


def _splits(table: Table) -> dict[str, np.ndarray]:
    cells = [cell.lower() for cell in table.columns.get("split", ())]
    for row, cell in enumerate(cells):
        if cell and cell not in SPLIT_NAMES:
            raise table.error(row, f"the split is {cell[:40]!r}, and must be train, val, test or empty")
    named = np.array([SPLIT_NAMES.get(cell, "") for cell in cells], str)
    members = {name: np.flatnonzero(named == name).astype(np.int32) for name in ("train", "val", "test")}
    return {name: rows for name, rows in members.items() if len(rows)}
