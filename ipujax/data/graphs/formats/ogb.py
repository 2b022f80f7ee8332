"""Graphs in a folder of the Open Graph Benchmark (Hu et al., 2020): `raw/*.csv.gz` and `split/NAME/*.csv.gz`.

Graphs lie one after another in every file, and each numbers its nodes from 0.
"""

import functools
from pathlib import Path

import numpy as np

from ipujax.data.files import SPLIT_NAMES, check_array, list_files, note
from ipujax.data.graphs import parts
from ipujax.data.graphs.dataset import TARGET_TASKS, Graphs, Task
from ipujax.data.graphs.formats.numbers import read_numbers, row_error
from ipujax.data.graphs.options import ReadOptions
from ipujax.reading import DataError

_SIGNS = ("num-node-list", "num-node-dict", "triplet-type-list")
_PER_NODE = ("node-feat", "node-label")
_GRAPH = ("edge", "edge-feat", "node-feat", "num-node-list", "num-edge-list")
_TIMES = ("edge_time", "edge_year")
# What the whole numbers of a molecule stand for, by `ogb.utils.features`. Each is the index of a category.
_ATOM = ("element", "chirality", "degree", "charge", "hydrogens", "radicals", "hybrid", "aromatic", "ring")
_BOND = ("bond", "stereo", "conjugated")


def _files(folder: Path) -> dict[str, Path]:
    """Return a folder's CSV files by their names without suffixes."""
    return {file.name.lower().split(".csv")[0]: file for file in list_files(folder, (".csv",))}


def is_ogb(raw: Path) -> bool:
    """Return whether a folder holds OGB's files, which have no header, and not node and edge tables."""
    files = _files(raw) if raw.is_dir() else {}
    is_packed = "edge" in files and files["edge"].suffix == ".gz"
    return any(name in files for name in _SIGNS) or (is_packed and any(name in files for name in _PER_NODE))


def read_ogb(raw: Path, options: ReadOptions) -> Graphs:
    """Read the data set whose `edge.csv.gz` is in the folder `raw`."""
    files = _files(raw)
    time = next((name for name in _TIMES if name in files), None) if options.task == "link" else None
    known = (*_GRAPH, time) if options.task == "link" else (*_GRAPH, "node-label", "graph-label")
    options.unread.extend(sorted(file.name for name, file in files.items() if name not in known))
    if "num-node-dict" in files or "triplet-type-list" in files:
        raise DataError(raw, "holds a graph with several types of node or edge, and only one type is read")
    for name in ("edge", "num-node-list", "num-edge-list"):
        if name not in files:
            raise DataError(raw, f"has no {name}.csv.gz")

    node_counts = _counts(files["num-node-list"], least=1)
    edge_counts = _counts(files["num-edge-list"], least=0, graphs=len(node_counts))
    node_graph = np.repeat(np.arange(len(node_counts), dtype=np.int32), node_counts)
    senders, receivers = _edges(files["edge"], node_counts, edge_counts)
    nodes, edges = _features(files, len(node_graph), len(senders))
    labels = parts.label_fields(*_labels(files, options, len(node_graph), len(node_counts)), node_graph)
    times = read_numbers(files[time], np.float64, rows=len(senders), of="edges", columns=1) if time else None
    return Graphs(
        senders=senders,
        receivers=receivers,
        times=None if times is None else times[:, 0],
        node_graph=node_graph,
        splits=_splits(raw, options, len(labels["labels"])),
        **parts.feature_fields(len(node_graph), nodes, edges),
        **labels,
    )


def _counts(path: Path, least: int, graphs: int | None = None) -> np.ndarray:
    counts = read_numbers(path, np.int32, rows=graphs, of="graphs", columns=1)[:, 0]
    if (is_too_low := counts < least).any():
        row = is_too_low.argmax()
        raise row_error(path, row, f"the count is {counts[row]}, and must be at least {least}")
    check_array(path, "what it counts", 4 * int(counts.sum(dtype=np.int64)))
    return counts


def _edges(path: Path, node_counts: np.ndarray, edge_counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    pairs = read_numbers(path, np.int32, rows=int(edge_counts.sum()), of="edges in num-edge-list", columns=2)
    sizes = np.repeat(node_counts, edge_counts)
    if len(outside := np.argwhere((pairs < 0) | (pairs >= sizes[:, None]))):
        row, end = outside[0]
        known = f"the {sizes[row]:,} nodes of its graph are numbered from 0"
        raise row_error(path, row, f"the edge names node {pairs[row, end]}, but {known}")
    starts = np.repeat(np.cumsum(node_counts, dtype=np.int32) - node_counts, edge_counts)
    return pairs[:, 0] + starts, pairs[:, 1] + starts


def _features(
    files: dict[str, Path], node_count: int, edge_count: int
) -> tuple[list[parts.Features], list[parts.Features]]:
    def read(kind: str, rows: int) -> np.ndarray | None:
        path = files.get(f"{kind}-feat")
        return read_numbers(path, np.float32, rows=rows, of=f"{kind}s") if path and rows else None

    nodes = read("node", node_count)
    edges = read("edge", edge_count)
    if nodes is not None and edges is not None and _are_indices(nodes, _ATOM) and _are_indices(edges, _BOND):
        atoms = zip(_ATOM, nodes.T.astype(np.int32))
        bonds = zip(_BOND, edges.T.astype(np.int32))
        return (
            [parts.sparse_one_hot(files["node-feat"], name, column) for name, column in atoms],
            [parts.one_hot(files["edge-feat"], name, column) for name, column in bonds],
        )
    return [] if nodes is None else [parts.numbered(nodes)], [] if edges is None else [parts.numbered(edges)]


def _are_indices(values: np.ndarray, names: tuple[str, ...]) -> bool:
    return values.shape[1] == len(names) and values.min() >= 0 and not parts.is_fractional(values)


def _labels(
    files: dict[str, Path], options: ReadOptions, nodes: int, graphs: int
) -> tuple[Task, np.ndarray | None]:
    task = options.task
    if task == "link":
        return task, None
    if task is None and "graph-label" not in files and ("node-label" in files or graphs == 1):
        task = "node"
    kind, other = ("node", "graph") if task == "node" else ("graph", "node")
    if f"{other}-label" in files:
        options.unread.append(files[f"{other}-label"].name)
    if (path := files.get(f"{kind}-label")) is None:
        return task or "graph", None
    values = read_numbers(
        path, np.float64, rows=nodes if task == "node" else graphs, of=f"{kind}s", gaps=True
    )
    while values.shape[1] > 1 and np.isnan(values[:, -1]).all():
        note(path, f"column {values.shape[1]} is empty, and is not read")
        values = values[:, :-1]
    is_measured = parts.is_fractional(values)
    if task in TARGET_TASKS or (task is None and (is_measured or values.shape[1] > 1)):
        found = parts.target_task(task, values, functools.partial(row_error, path))
        if task is None and found == "regression" and not is_measured:
            note(path, f"its {values.shape[1]} columns of whole numbers are read as targets for regression")
        return found, values
    if is_measured or values.shape[1] > 1:
        what = "fractions" if is_measured else f"{values.shape[1]} labels on a line"
        raise DataError(path, f"has {what}, and the {kind} task needs one class for each {kind}")
    return task or "graph", parts.without_withheld(values[:, 0])


def _splits(raw: Path, options: ReadOptions, count: int) -> dict[str, np.ndarray]:
    root = raw.resolve().parent if raw.resolve().name == "raw" else raw
    if options.task == "link":
        options.unread.extend(folder.name for folder in root.glob("split"))
        options.choose_split(root, [])
        return {}
    folders = sorted(path for path in root.glob("split/[!.]*") if path.is_dir())
    if not folders and (root / "split").is_dir():
        folders = [root / "split"]
    chosen = options.choose_split(root, [folder.name for folder in folders])
    if not folders:
        return {}
    folder = folders[chosen]
    members = {}
    for name, file in _files(folder).items():
        if name in SPLIT_NAMES:
            members[SPLIT_NAMES[name]] = read_numbers(file, np.int32, columns=1)[:, 0]
        else:
            options.unread.append(file.name)
    pickles = [file.name for file in list_files(folder, (".pt",))]
    options.unread.extend(pickles)
    if pickles and not members and options.labelled:
        raise DataError(
            folder, "holds pickles, which are never read; save the indices as train.csv and so on"
        )
    return parts.checked_splits(folder, members, count)
