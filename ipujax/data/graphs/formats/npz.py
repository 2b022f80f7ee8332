"""Graphs from a NumPy `.npz` file: lists of edges or an adjacency matrix, with one split or several."""

from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

from ipujax.data.files import check_array
from ipujax.data.graphs import parts
from ipujax.data.graphs.dataset import TARGET_TASKS, Graphs, Task
from ipujax.data.graphs.formats.arrays import Arrays
from ipujax.data.graphs.options import ReadOptions
from ipujax.reading import DataError

_NODE_BYTES = 32  # of the arrays that even a node without features has


def read_npz(path: Path, options: ReadOptions) -> Graphs:
    """Read the graphs of one file. The manual lists its arrays."""
    file = Arrays(path, options.unread, links=options.task == "link")
    adjacency = file.matrix("adj")
    attributes = file.matrix("attr")
    count = _node_count(file, adjacency, attributes, options.task)
    graph_of = file.take("node_graph", count, index=True)
    node_graph = np.zeros(count, np.int32)
    if graph_of is not None:
        node_graph = np.unique(graph_of, return_inverse=True)[1].astype(np.int32)
    positions = file.take("positions", count)
    if positions is not None and positions.shape[1:] != (3,):
        raise file.shape_error("positions", f"[{count}, 3]")

    edges: list[parts.Features] = []
    if adjacency is None:
        senders, receivers = _listed_edges(file, optional=positions is not None)
    else:
        senders = np.repeat(np.arange(count, dtype=np.int32), np.diff(adjacency.indptr))
        receivers = adjacency.indices
        if (adjacency.data != 1).any():
            edges.append((adjacency.data[:, None], ["weight"]))
    parts.check_edges(
        senders, receivers, node_graph, lambda row, cause: DataError(path, f"edge {row}: {cause}")
    )
    if (values := file.take("edge_features", len(senders))) is not None:
        edges.append(parts.numbered(values))

    features = file.take("features", count) if attributes is None else attributes
    nodes = [] if features is None else [parts.numbered(features)]
    if (elements := file.take("atomic_numbers", count, index=True)) is not None:
        nodes.append(parts.one_hot(path, "atomic_number", elements))
    labels = _label_fields(file, options, node_graph)
    dated = "times" in file.arrays and file.arrays["times"].dtype.kind == "M"
    return Graphs(
        senders=senders.astype(np.int32),
        receivers=receivers.astype(np.int32),
        weights=_weights(file, len(senders), options),
        times=_times(file, len(senders), adjacency),
        dated=dated,
        node_graph=node_graph,
        positions=None if positions is None else positions.astype(np.float32),
        splits=_splits(file, options, len(labels["labels"])),
        ids=file.names("node_names", count) if labels["task"] in ("node", "link") else (),
        **parts.feature_fields(count, nodes, edges),
        **labels,
    )


def _node_count(file: Arrays, adjacency: Any, attributes: Any, task: Task | None) -> int:
    per_node = (file.take(name) for name in ("features", "atomic_numbers", "positions", "node_graph"))
    first = next((array for array in (attributes, adjacency, *per_node) if array is not None), None)
    first = file.take("labels") if first is None else first
    if first is None and task == "link":
        count = 1 + max(int(ends.max(initial=0)) for ends in _listed_edges(file, optional=False))
        check_array(file.path, f"the nodes up to number {count - 1:,}", _NODE_BYTES * count)
        return count
    if first is None or not (count := first.shape[0]):
        raise DataError(file.path, "has no nodes: it needs an array 'features' of shape [nodes, columns]")
    if adjacency is not None and adjacency.shape != (count, count):
        shape = [int(size) for size in adjacency.shape]
        raise DataError(file.path, f"'adj_shape' is {shape}, and must be [{count}, {count}] for its nodes")
    return count


def _listed_edges(file: Arrays, optional: bool) -> tuple[np.ndarray, np.ndarray]:
    # Either array may be transposed. Its name decides only where there are two edges.
    for name, axis, wanted in (("edge_index", 0, "[2, edges]"), ("edges", 1, "[edges, 2]")):
        if (pairs := file.take(name)) is not None:
            if pairs.ndim != 2 or 2 not in pairs.shape:
                raise file.shape_error(name, wanted)
            ends = np.moveaxis(pairs, axis if pairs.shape[axis] == 2 else 1 - axis, 0)
            file.arrays["senders"], file.arrays["receivers"] = ends
    senders = file.take("senders", index=True)
    receivers = file.take("receivers", None if senders is None else len(senders), index=True)
    if senders is None and receivers is None and optional:
        return np.zeros(0, int), np.zeros(0, int)
    if senders is None or receivers is None:
        forms = "'senders' and 'receivers', 'edge_index', 'edges', or the CSR arrays 'adj_data' and so on"
        raise DataError(file.path, f"has no edges: it needs {forms}")
    return _as_integers(senders), _as_integers(receivers)


def _weights(file: Arrays, edges: int, options: ReadOptions) -> np.ndarray | None:
    """Return the weights of a list of edges. Any but one for each, and from 0 upwards, are left unread."""
    if (weights := file.take("edge_weight")) is None:
        return None
    if "senders" in file.arrays and weights.size == edges and (weights >= 0).all():
        return weights.astype(np.float32).ravel()
    options.unread.append("edge_weight")
    return None


def _times(file: Arrays, edges: int, adjacency: Any) -> np.ndarray | None:
    if (times := file.arrays.get("times")) is None:
        return None
    if adjacency is not None:
        raise DataError(file.path, "has 'times', which need a list of edges and not the matrix 'adj'")
    if times.dtype.kind == "M":
        file.arrays["times"] = (times - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    times = file.take("times", edges)
    if times is None or times.size != edges:
        raise file.shape_error("times", f"[{edges}]")
    return times.astype(np.float64).ravel()


def _as_integers(ends: np.ndarray) -> np.ndarray:
    return ends if ends.dtype.kind == "i" else ends.astype(np.int64)


def _label_fields(file: Arrays, options: ReadOptions, node_graph: np.ndarray) -> dict[str, Any]:
    if (matrix := file.matrix("labels")) is not None:
        file.arrays["labels"] = _marked_classes(file.path, matrix)
    task, values = _labels(file, options.task, len(node_graph), node_graph.max() + 1)
    is_text = values is not None and values.dtype.kind == "U"
    if values is not None and is_text and options.labelled and parts.are_names(values):
        raise DataError(file.path, "'labels' holds names and not classes: most of them appear only once")
    fields = parts.label_fields(task, values, node_graph)
    if task != "regression" and not is_text and (names := file.names("class_names")):
        by_number = {str(number): name for number, name in enumerate(names)}
        if unnamed := set(fields["classes"]) - by_number.keys():
            cause = f"'labels' holds {min(unnamed)}, but 'class_names' has {len(names)} names"
            raise DataError(file.path, cause)
        fields["classes"] = tuple(by_number[number] for number in fields["classes"])
    return fields


def _marked_classes(path: Path, matrix: sparse.csr_array) -> np.ndarray:
    """Return the column that each row marks, or NaN."""
    marks = np.diff(matrix.indptr)
    if (has_several := marks > 1).any():
        row = has_several.argmax()
        raise DataError(path, f"row {row} of the matrix 'labels' has {marks[row]} classes, and may have one")
    classes = np.full(len(marks), np.nan)
    classes[marks == 1] = matrix.indices
    return classes


def _are_label_sets(values: np.ndarray, graphs: int) -> bool:
    """Return whether each graph has a row of 0 and 1 that is not simply its one class."""
    if values.ndim != 2 or len(values) != graphs or values.dtype.kind == "U":
        return False
    return parts.are_marks(values) and not (values.sum(1) == 1).all()


def _labels(file: Arrays, task: Task | None, nodes: int, graphs: int) -> tuple[Task, Any]:
    name = "targets" if "targets" in file.arrays and task in (None, *TARGET_TASKS) else "labels"
    if (values := file.take(name)) is None:
        return task or ("graph" if graphs > 1 else "node"), None
    # Several columns with gaps are assays: one-hot classes have none.
    has_gaps = values.ndim == 2 and values.dtype.kind == "f" and np.isnan(values).any()
    is_measured = name == "targets" or has_gaps or parts.is_fractional(values)
    if task is None:
        if name == "labels" and _are_label_sets(values, graphs):
            task = "multilabel"
        elif is_measured:
            task = "regression"
        else:
            task = "graph" if len(values) == graphs else "node"
    if len(values) != (nodes if task == "node" else graphs):
        sizes = f"{len(values):,} rows, for {nodes:,} nodes in {graphs:,} graphs"
        each = "node" if task == "node" else "graph"
        raise DataError(file.path, f"{name!r} has {sizes}; the {task} task needs one for each {each}")
    if task in TARGET_TASKS:
        if values.dtype.kind == "U":
            raise DataError(file.path, f"'labels' holds text, and {task} needs numbers")
        parts.target_task(task, values, lambda row, cause: DataError(file.path, f"graph {row}: {cause}"))
        return task, values
    if is_measured or values.ndim != 1:
        raise DataError(
            file.path, "'labels' must be one class for each row: whole numbers or text, not one-hot"
        )
    return task, parts.without_withheld(values)


def _splits(file: Arrays, options: ReadOptions, count: int) -> dict[str, np.ndarray]:
    choices = {name: _choices(file, name, count) for name in ("train", "val", "test") if name in file.arrays}
    most = max(map(len, choices.values()), default=0)
    chosen = options.choose_split(file.path, [str(number) for number in range(most)])
    members = {}
    for name, rows in choices.items():
        if len(rows) not in (1, most):  # one test mask may serve every split
            raise DataError(file.path, f"has {most} splits, but {name!r} is given for {len(rows)}")
        file.arrays[name] = rows[chosen if len(rows) > 1 else 0]
        members[name] = _members(file, name, count)
    return parts.checked_splits(file.path, members, count)


def _choices(file: Arrays, name: str, count: int) -> np.ndarray:
    """Return a row for each split. Several masks are published both as rows and as columns."""
    array = file.arrays[name]
    if array.ndim != 2 or not array.size:
        return array[None]
    is_by_column = array.shape[1] == 1 or (array.shape[0] == count and array.shape[1] != count)
    return array.T if is_by_column else array


def _members(file: Arrays, name: str, count: int) -> np.ndarray:
    members = file.take(name, index=True)
    assert members is not None
    if members.dtype.kind == "b" or (len(members) == count > 2 and np.isin(members, (0, 1)).all()):
        if len(members) != count:
            raise DataError(file.path, f"the mask {name!r} has {len(members):,} entries for {count:,} labels")
        return np.flatnonzero(members)
    return members
