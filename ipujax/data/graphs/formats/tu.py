"""Graphs in the text format of TUDataset (Morris et al., 2020): one file for each array, ids from 1."""

import functools
from pathlib import Path
from typing import Any

import numpy as np

from ipujax.data.files import list_files
from ipujax.data.graphs import parts
from ipujax.data.graphs.dataset import TARGET_TASKS, Graphs
from ipujax.data.graphs.formats.numbers import read_numbers, row_error
from ipujax.data.graphs.options import ReadOptions
from ipujax.reading import DataError


def read_tu(adjacency: Path, options: ReadOptions) -> Graphs:
    """Read the data set whose `NAME_A.txt` is `adjacency`."""
    prefix = adjacency.name[: -len("A.txt")]
    files = {
        file.name[len(prefix) : -len(".txt")].lower(): file
        for file in list_files(adjacency.parent, (".txt",))
        if file.name.lower().startswith(prefix.lower()) and file != adjacency
    }

    def read(name: str, dtype: Any, rows: int, columns: int | None = None) -> np.ndarray | None:
        if (path := files.pop(name, None)) is None:
            return None
        return read_numbers(path, dtype, rows=rows, of=f"{name.split('_')[0]}s", columns=columns)

    def features(kind: str, rows: int) -> list[parts.Features]:
        found = []
        path = files.get(f"{kind}_labels", adjacency)
        if (labels := read(f"{kind}_labels", np.int32, rows)) is not None:
            found += [parts.one_hot(path, f"label_{i}", column) for i, column in enumerate(labels.T)]
        if (attributes := read(f"{kind}_attributes", np.float32, rows)) is not None:
            found.append(parts.numbered(attributes))
        return found

    if "graph_indicator" not in files:
        raise DataError(adjacency.parent, f"has no {prefix}graph_indicator.txt")
    node_graph = _node_graph(files.pop("graph_indicator"))
    graph_count = int(node_graph.max()) + 1
    senders, receivers = read_numbers(adjacency, np.int32, columns=2).T - 1
    parts.check_edges(senders, receivers, node_graph, functools.partial(row_error, adjacency), first_id=1)
    options.choose_split(adjacency.parent, [])

    task = options.task
    if task is None and "graph_labels" not in files:
        if "graph_attributes" in files:
            task = "regression"
        elif graph_count == 1:
            task = "node"
    task = task or "graph"
    rows = len(node_graph) if task in ("node", "link") else graph_count
    if task in TARGET_TASKS:
        name = "graph_attributes" if "graph_attributes" in files else "graph_labels"
        error = functools.partial(row_error, files.get(name, adjacency))
        if (values := read(name, np.float32, rows)) is not None:
            parts.target_task(task, values, error)
    else:
        classes = read(f"{task}_labels", np.int32, rows, columns=1)
        values = None if classes is None else classes[:, 0]
    nodes = features("node", len(node_graph))
    edges = features("edge", len(senders))
    options.unread.extend(file.name for name, file in files.items() if name != "readme")
    return Graphs(
        senders=senders,
        receivers=receivers,
        node_graph=node_graph,
        ids=tuple(str(i + 1) for i in range(rows)),
        **parts.feature_fields(len(node_graph), nodes, edges),
        **parts.label_fields(task, values, node_graph),
    )


def _node_graph(path: Path) -> np.ndarray:
    node_graph = read_numbers(path, np.int32, columns=1)[:, 0] - 1
    count = len(np.unique(node_graph))
    if (is_outside := (node_graph < 0) | (node_graph >= count)).any():
        row = is_outside.argmax()
        cause = f"names graph {node_graph[row] + 1}, but ids must run from 1 without a gap"
        raise row_error(path, row, cause)
    return node_graph
