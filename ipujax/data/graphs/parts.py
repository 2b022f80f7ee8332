"""What the graph readers share: features, labels and checks, from arrays to the fields of `Graphs`."""

import collections
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from ipujax.data.files import check_array
from ipujax.data.graphs.dataset import TARGET_TASKS, Task
from ipujax.reading import DataError

Features = tuple[Any, list[str]]  # float32 [rows, columns], dense or CSR, and the name of each column

MAX_CATEGORIES = 4096
NO_FEATURES = ("constant",)  # the `node_features` of nodes that have none
_LEAST_NAMES = 10  # fewer rows may all be of different classes


def sparse_one_hot(path: Path, name: str, values: np.ndarray) -> Features:
    """Return a sparse column for each category, named `name=category`."""
    categories, index = np.unique(values, return_inverse=True)
    if len(categories) > MAX_CATEGORIES:
        raise DataError(
            path, f"{name!r} has {len(categories):,} categories, and the limit is {MAX_CATEGORIES:,}"
        )
    starts = np.arange(len(values) + 1, dtype=np.int32)
    arrays = np.ones(len(values), np.float32), index.astype(np.int32), starts
    columns = sparse.csr_array(arrays, shape=(len(values), len(categories)))
    return columns, [f"{name}={category}" for category in categories]


def one_hot(path: Path, name: str, values: np.ndarray) -> Features:
    """Return the columns of `sparse_one_hot` as a dense array."""
    columns, names = sparse_one_hot(path, name, values)
    check_array(path, f"{name!r} as one-hot features", 4 * len(values) * len(names))
    return columns.toarray(), names


def numbered(values: Any) -> Features:
    """Name numeric columns by their numbers, from 0."""
    values = (values[:, None] if values.ndim == 1 else values).astype(np.float32, copy=False)
    return values, [str(i) for i in range(values.shape[1])]


def feature_fields(count: int, nodes: Sequence[Features], edges: Sequence[Features]) -> dict[str, Any]:
    """Return the fields of `Graphs` for these features. If there are none, `count` nodes get a constant."""
    nodes = nodes or [(np.ones((count, 1), np.float32), list(NO_FEATURES))]
    return {
        "nodes": _side_by_side([values for values, _ in nodes]),
        "node_features": tuple(name for _, names in nodes for name in names),
        "edges": _side_by_side([values for values, _ in edges]) if edges else None,
        "edge_features": tuple(name for _, names in edges for name in names),
    }


def _side_by_side(blocks: list[Any]) -> Any:
    if len(blocks) == 1:
        return blocks[0]
    if any(map(sparse.issparse, blocks)):
        return sparse.hstack([sparse.csr_array(block) for block in blocks], format="csr")
    return np.hstack(blocks)


def label_fields(task: Task, values: np.ndarray | None, node_graph: np.ndarray) -> dict[str, Any]:
    """Return the fields of `Graphs` for classes or targets, or for none. NaN marks a missing one."""
    if values is None:
        values = np.full(len(node_graph) if task in ("node", "link") else node_graph.max() + 1, np.nan)
    if task in TARGET_TASKS:
        targets, names = numbered(values)
        return {"task": task, "labels": targets, "classes": tuple(names)}
    known = values == values
    classes, index = np.unique(values[known], return_inverse=True)
    labels = np.full(len(values), -1, np.int32)
    labels[known] = index
    names = classes.astype(np.int64) if classes.dtype.kind == "f" else classes
    return {"task": task, "labels": labels, "classes": tuple(map(str, names))}


def target_task(task: Task | None, values: np.ndarray, error: Callable[[int, str], DataError]) -> Task:
    """Return the task for numbers of graphs. Unless it is given, several columns of 0 and 1 are labels."""
    if task is None:
        return "multilabel" if are_marks(values) else "regression"
    if task == "multilabel" and not _is_mark(values).all():
        row = np.argwhere(~_is_mark(values))[0, 0]
        raise error(int(row), "each label of task multilabel must be 1 or 0, or missing if it is not known")
    return task


def are_marks(values: np.ndarray) -> bool:
    """Return whether there are several columns, with nothing but 0, 1 and gaps."""
    return values.ndim == 2 and values.shape[1] > 1 and bool(_is_mark(values).all())


def _is_mark(values: np.ndarray) -> np.ndarray:
    return (values == 0) | (values == 1) | (values != values)


def is_fractional(values: np.ndarray) -> bool:
    """Return whether labels have fractions, and so must be measurements rather than classes."""
    return values.dtype.kind == "f" and bool((abs(values - np.round(values)) > 0).any())


def without_withheld(classes: np.ndarray) -> np.ndarray:
    """Replace -1, the usual mark for "no label", by NaN if the classes are numbered from 0."""
    if classes.dtype.kind in "if" and (classes == 0).any():
        return np.where(classes == -1, np.nan, classes)
    return classes


def are_names(labels: Iterable[str]) -> bool:
    """Return whether cells name their rows, since most of them are shared with no other row."""
    counts = collections.Counter(filter(None, labels))
    lone = sum(count == 1 for count in counts.values())
    return counts.total() >= _LEAST_NAMES and 2 * lone > counts.total()


def checked_splits(path: Path, members: dict[str, np.ndarray], count: int) -> dict[str, np.ndarray]:
    """Return the splits that are not empty. Refuse any that overlap or lie outside `count` labels."""
    splits: dict[str, np.ndarray] = {}
    for name in ("train", "val", "test"):
        if (indices := members.get(name)) is None or not len(indices):
            continue
        if len(outside := indices[(indices < 0) | (indices >= count)]):
            raise DataError(
                path, f"{name!r} holds {outside[0]}, but the {count:,} labels are numbered from 0"
            )
        indices = indices.astype(np.int32)
        for other, earlier in splits.items():
            if len(shared := indices[np.isin(indices, earlier)]):
                raise DataError(path, f"{shared[0]} is in both {other!r} and {name!r}")
        splits[name] = indices
    return splits


def require_train_split(path: Path, splits: dict[str, np.ndarray]) -> None:
    """Refuse splits that leave nothing to train on."""
    if splits and "train" not in splits:
        raise DataError(path, f"has a {next(iter(splits))} split but no train split")


def check_edges(
    senders: np.ndarray,
    receivers: np.ndarray,
    node_graph: np.ndarray,
    error: Callable[[np.integer, str], DataError],
    first_id: int = 0,
) -> None:
    """Refuse an edge that does not join two nodes of one graph. `error` places a cause at its row."""
    count = len(node_graph)
    for ends in (senders, receivers):
        if (is_outside := (ends < 0) | (ends >= count)).any():
            row = is_outside.argmax()
            known = f"the {count:,} nodes are numbered from {first_id}"
            raise error(row, f"the edge names node {int(ends[row]) + first_id}, but {known}")
    if node_graph.any() and (is_between := node_graph[senders] != node_graph[receivers]).any():
        raise error(is_between.argmax(), "the edge joins nodes of two different graphs")
