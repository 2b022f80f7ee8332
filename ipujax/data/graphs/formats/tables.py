"""Graphs from a folder of tables: one of nodes, one of edges and, for labels of whole graphs, one of graphs.

A few column names have a meaning: ids, the ends of an edge, labels, splits and positions. Every other column
of the node and edge tables is a feature, numeric if its cells are numbers and one-hot if they are not.
Text that few rows share, such as an e-mail address, names its row and is no feature.
"""

import collections
import dataclasses
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import numpy as np

from ipujax.data.files import TABLE_SUFFIXES, list_files, name_words, note
from ipujax.data.graphs import parts
from ipujax.data.graphs.dataset import Graphs, Task
from ipujax.data.graphs.formats.edge_lists import RECEIVER, SENDER, plain_edges
from ipujax.data.graphs.formats.pairs import read_ids
from ipujax.data.graphs.masks import split_columns, table_splits
from ipujax.data.graphs.request import Request, listed
from ipujax.data.graphs.times import read_times, time_column
from ipujax.data.tables.cells import category, column_key, looks_numeric
from ipujax.data.tables.labels import class_indices, is_missing, sorted_classes
from ipujax.data.tables.table import Table, read_table
from ipujax.reading import DataError

_ROLES = {
    **dict.fromkeys(("node", "nodes", "atoms", "vertices"), "nodes"),
    **dict.fromkeys(("edge", "edges", "edgelist", "bonds", "links"), "edges"),
    **dict.fromkeys(("graphs", "molecules"), "graphs"),
}
_NODE_ID = ("id", "node", "node_id", "atom", "atom_id", "atom_index")
_GRAPH_ID = ("graph", "graph_id", "molecule", "molecule_id")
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
_COUNTRY = ("NA",)  # A table that lists this as an id means Namibia or North America.
_NUMBERED_CATEGORIES = ("atomic_number", "type", "z")


def table_role(file: Path) -> str | None:
    """Whether a file is the table of "nodes", "edges" or "graphs", by the last such word in its name."""
    return next((_ROLES[word] for word in reversed(name_words(file)) if word in _ROLES), None)


def find_tables(folder: Path, request: Request) -> dict[str, Path]:
    files: dict[str, Path] = {}
    for file in list_files(folder, TABLE_SUFFIXES):
        if file.suffix == ".gz" and file.with_suffix("").is_file():  # `gunzip -k` leaves both copies
            continue
        if (role := table_role(file)) is None:
            request.unread.append(file.name)
        elif files.setdefault(role, file) != file:
            raise DataError(folder, f"both {files[role].name} and {file.name} look like its {role}; keep one")
    return files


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


def _features(
    table: Table, request: Request, reserved: Collection[str | None], names: Collection[str] = ()
) -> list[parts.Features]:
    """Read the columns that are not `reserved`. Those in `names` are known to hold names."""
    found = []
    described = []
    for name, cells in sorted(table.columns.items()):
        if name in reserved or not any(cells):
            continue
        is_trained = name in request.feature_columns
        if name in (*_DESCRIPTIONS, *names) and not is_trained:
            described.append(name)
        elif name not in (*_NUMBERED_CATEGORIES, *request.one_hot_columns) and _is_numeric(cells):
            found.append((table.numbers(name)[:, None], [name]))
        elif max(map(len, cells)) > 100 or cells[0].startswith(("[", "{")):
            raise table.header_error(
                f"{name!r} holds lists or long text; give each feature a column of its own"
            )
        elif is_trained or (not request.features and _holds_categories(name, cells)):
            found.append(parts.one_hot(table.path, name, np.array(table.categories(name))))
        else:
            described.append(name)
    if described:
        note(table.path, f"not read, since they are names or descriptions: {listed(described)}")
    return found


def _holds_categories(name: str, cells: list[str]) -> bool:
    return name in _NUMBERED_CATEGORIES or not parts.are_names(cells)


def _is_numeric(cells: list[str]) -> bool:
    """Decide by majority, so that one mistyped number is an error and does not make a column categorical."""
    counts = {cell: count for cell, count in collections.Counter(cells).items() if not is_missing(cell)}
    return 2 * sum(count for cell, count in counts.items() if looks_numeric(cell)) >= sum(counts.values())


def read_tables(folder: Path, request: Request) -> Graphs:
    """The graphs of one folder. `docs/files.md` lists the columns."""
    files = find_tables(folder, request)
    if "nodes" not in files:
        raise DataError(
            folder,
            "has no table of nodes, such as nodes.csv with columns id and label. Edges alone suit task link",
        )
    expected = (*_NODE_ID, *_GRAPH_ID, *SENDER, *RECEIVER, *_LABEL, request.label_column)
    nodes = read_table(files["nodes"], expected)
    graphs = read_table(files["graphs"], expected) if "graphs" in files else None
    edges = files.get("edges")
    count = len(nodes.lines)
    axes = ("x", "y", "z") if nodes.columns.keys() >= {"x", "y", "z"} else ()
    if edges is None and not axes:
        raise DataError(folder, "has no table of edges, such as edges.csv with columns source and target")

    graph_column = nodes.require(_GRAPH_ID) if graphs else nodes.find(_GRAPH_ID)
    owners = read_ids(nodes, graph_column, _COUNTRY) if graph_column else [""] * count
    graph_ids = (
        graphs.categories(graphs.require((*_GRAPH_ID, "id"))) if graphs else list(dict.fromkeys(owners))
    )
    node_graph = _look_up(
        nodes, owners, _index(graphs or nodes, graph_ids, "graph"), "graph", graphs or nodes
    )
    for row in np.flatnonzero(np.bincount(node_graph, minlength=len(graph_ids)) == 0)[:1]:
        raise (graphs or nodes).error(row, f"graph {graph_ids[row]!r} has no node in {nodes.path.name}")

    id_column = nodes.require(_NODE_ID) if edges else nodes.find(_NODE_ID)
    node_ids = (
        read_ids(nodes, id_column, _COUNTRY, request.known_ids)
        if id_column
        else [str(i) for i in range(count)]
    )
    senders = receivers = np.zeros(0, np.int32)
    edge_features = []
    times, dated = None, False
    if edges and not graph_column and not request.time_column and (plain := plain_edges(edges, node_ids)):
        senders, receivers, edge_features = plain
    elif edges:
        table = read_table(edges, expected)
        time = time_column(table, request.time_column) if request.task == "link" else None
        times, dated = read_times(table, time) if time else (None, False)
        senders, receivers, edge_features = _edges(table, nodes, node_ids, owners, time, request)
        parts.check_edges(senders, receivers, node_graph, table.error)

    task = request.task or (None if graphs else "node")
    owner = nodes if task == "node" else None if task == "link" else graphs
    if owner is None:
        request.choose_split(folder, [])
    label_columns = _label_columns(owner, request, task) if owner else []
    if owner and request.labelled and not any(any(owner.columns[name]) for name in label_columns):
        raise owner.header_error(f"has no labels, since {listed(label_columns)} is empty")
    if owner and label_columns:
        labels = _labels(owner, label_columns, task)
    else:
        labels = parts.label_fields(task or "graph", None, node_graph)
    reserved = {id_column, graph_column, *axes, *(label_columns if task == "node" else ())}
    reserved |= _split_columns(nodes) - request.feature_columns
    if task == "link":
        reserved |= _unused_by_links(nodes, request)
    # A few new nodes cannot show which column holds names. What the model was trained on does.
    names = _LABEL if request.features else _display_names(nodes, numbers_too=True)
    return Graphs(
        senders=senders,
        receivers=receivers,
        times=times,
        dated=dated,
        node_graph=node_graph,
        positions=np.stack([nodes.numbers(axis) for axis in axes], axis=1) if axes else None,
        splits=table_splits(owner, request) if owner else {},
        ids=tuple(node_ids if task in ("node", "link") else graph_ids),
        **parts.feature_fields(count, _features(nodes, request, reserved, names), edge_features),
        **labels,
    )


def _edges(
    edges: Table, nodes: Table, node_ids: list[str], owners: list[str], time: str | None, request: Request
) -> tuple[np.ndarray, np.ndarray, list[parts.Features]]:
    ends = edges.require(SENDER), edges.require(RECEIVER)
    # Where edges name their graph, each graph may number its nodes afresh.
    graph_column = edges.find(_GRAPH_ID) if owners[0] else None
    index = _index(nodes, list(zip(owners, node_ids)) if graph_column else node_ids, "node id")
    keys = (edges.categories(end) for end in ends)
    if graph_column:
        keys = (list(zip(edges.categories(graph_column), ids)) for ids in keys)
    senders, receivers = (_look_up(edges, ids, index, "node", nodes) for ids in keys)
    return senders, receivers, _features(edges, request, (*ends, *_GRAPH_ID, "id", time))


def _unused_by_links(nodes: Table, request: Request) -> set[str]:
    """The nodes' labels and splits, which are no features either."""
    if request.labelled:
        nodes.find((), request.label_column)  # refuses a misspelt one
    labels = _label_columns(nodes, dataclasses.replace(request, labelled=False), "node")
    unused = {*labels, *_split_columns(nodes)} - request.feature_columns
    request.unread.extend(sorted(unused))
    return unused


def _split_columns(table: Table) -> set[str]:
    return {name for names in split_columns(table).values() for name in names}


def _display_names(table: Table, numbers_too: bool) -> list[str]:
    """Gephi's `Label` is the text shown on a node: its name, or its id again."""
    cells = table.columns.get("label", [])
    is_named = parts.are_names(cells) and not _fractions(cells)
    return ["label"] if is_named and (numbers_too or not _is_numeric(cells)) else []


def _label_columns(table: Table, request: Request, task: Task | None) -> list[str]:
    """Without a label column, a graph table's other columns serve."""
    chosen = request.label_column
    if chosen is not None and (request.labelled or column_key(chosen) in table.columns):
        return [table.find((), chosen) or chosen]
    if chosen is not None:
        return []
    names = _display_names(table, numbers_too=task == "node")
    trained = request.feature_columns if task == "node" else ()
    if column := table.find([name for name in _LABEL if name not in (*names, *trained)]):
        return [column]
    taken = {*_GRAPH_ID, "id", *_DESCRIPTIONS, *names, *_split_columns(table)}
    others = [] if task == "node" else [name for name in table.columns if name not in taken]
    if not others and request.labelled:
        cause = "has no labels: name their column 'label', or set label_column"
        if names:
            cause = "'label' holds names and not classes, since most appear only once; set label_column"
        raise table.header_error(cause)
    numeric = [name for name in others if any(table.columns[name]) and _is_numeric(table.columns[name])]
    if numeric:
        request.unread.extend(name for name in others if name not in numeric)
    return numeric or others


def _fractions(cells: list[str]) -> list[int]:
    """The rows of a numeric column that hold no whole number."""
    if not _is_numeric(cells):
        return []
    fractions = {cell for cell in set(cells) if re.search(r"\d[.,]\d|^-?\.\d|\de-", category(cell))}
    return [row for row, cell in enumerate(cells) if cell in fractions]


def _labels(table: Table, columns: list[str], task: Task | None) -> dict[str, Any]:
    """Several columns, or fractions, are targets."""
    cells = table.categories(columns[0], allow_empty=True)
    is_numeric = _is_numeric(cells)
    fractions = _fractions(cells)
    if task == "regression" or (task is None and is_numeric and (fractions or len(columns) > 1)):
        known = {name: ["" if is_missing(cell) else cell for cell in table.columns[name]] for name in columns}
        table = dataclasses.replace(table, columns=known)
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
