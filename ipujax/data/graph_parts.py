"""What the three graph readers share: features, labels and checks, from arrays to the fields of `Graphs`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ipujax.data.files import check_array
from ipujax.data.graphs import Task
from ipujax.reading import DataError

Features = tuple[np.ndarray, list[str]]  # float32 [rows, columns], and the name of each column

MAX_CATEGORIES = 4096


def one_hot(path: Path, name: str, values: np.ndarray) -> Features:
    """A column for each category, named `name=category`."""
    categories, index = np.unique(values, return_inverse=True)
    if len(categories) > MAX_CATEGORIES:
        raise DataError(
            path, f"{name!r} has {len(categories):,} categories, and the limit is {MAX_CATEGORIES:,}"
        )
    check_array(path, f"{name!r} as one-hot features", 4 * len(values) * len(categories))
    columns = np.zeros((len(values), len(categories)), np.float32)
    columns[np.arange(len(values)), index] = 1
    return columns, [f"{name}={category}" for category in categories]


def numbered(values: np.ndarray) -> Features:
    """Numeric columns that have no names of their own."""
    values = (values[:, None] if values.ndim == 1 else values).astype(np.float32, copy=False)
    return values, [str(i) for i in range(values.shape[1])]


def feature_fields(count: int, nodes: Sequence[Features], edges: Sequence[Features]) -> dict[str, Any]:
    """Features side by side. `count` nodes without any get a constant, and are told apart by structure."""
    nodes = nodes or [(np.ones((count, 1), np.float32), ["constant"])]
    return {
        "nodes": np.hstack([values for values, _ in nodes]) if len(nodes) > 1 else nodes[0][0],
        "node_features": tuple(name for _, names in nodes for name in names),
        "edges": np.hstack([values for values, _ in edges]) if edges else None,
        "edge_features": tuple(name for _, names in edges for name in names),
    }


def label_fields(task: Task, values: np.ndarray | None, node_graph: np.ndarray) -> dict[str, Any]:
    """Labels from an array of classes or targets, or none at all. NaN marks a missing one."""
    if values is None:
        values = np.full(len(node_graph) if task == "node" else node_graph.max() + 1, np.nan)
    if task == "regression":
        targets, names = numbered(values)
        return {"task": task, "labels": targets, "classes": tuple(names)}
    known = values == values
    classes, index = np.unique(values[known], return_inverse=True)
    labels = np.full(len(values), -1, np.int32)
    labels[known] = index
    names = classes.astype(np.int64) if classes.dtype.kind == "f" else classes
    return {"task": task, "labels": labels, "classes": tuple(map(str, names))}


def is_fractional(values: np.ndarray) -> bool:
    """Whether labels must be measurements rather than classes."""
    return values.dtype.kind == "f" and bool((abs(values - np.round(values)) > 0).any())


def check_edges(
    senders: np.ndarray,
    receivers: np.ndarray,
    node_graph: np.ndarray,
    error: Callable[[int, str], DataError],
    first_id: int = 0,
) -> None:
    """Every edge joins two nodes of one graph. `error` places a cause at an edge's row in its file."""
    count = len(node_graph)
    for ends in (senders, receivers):
        for row in np.flatnonzero((ends < 0) | (ends >= count))[:1]:
            known = f"the {count:,} nodes are numbered from {first_id}"
            raise error(row, f"the edge names node {int(ends[row]) + first_id}, but {known}")
    for row in np.flatnonzero(node_graph[senders] != node_graph[receivers])[:1]:
        raise error(row, "the edge joins nodes of two different graphs")
