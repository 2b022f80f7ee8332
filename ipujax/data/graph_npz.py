"""Graphs from a NumPy `.npz` file, under our array names or those of PyTorch Geometric.

Every array's header is read before any data, so a small file that would inflate to gigabytes, or one that
holds pickled objects, is refused at once.
"""

import math
import zipfile
import zlib
from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from ipujax.data import graph_parts as parts
from ipujax.data.files import MAX_ARRAY_BYTES, SPLIT_NAMES, check_array
from ipujax.data.graphs import Graphs, Task
from ipujax.reading import DataError, check_file

_SYNONYMS = {
    "features": ("x", "nodes", "node_features"),
    "atomic_numbers": ("z",),
    "positions": ("pos",),
    "senders": ("src", "sources"),
    "receivers": ("dst",),
    "edge_index": (),
    "edge_features": ("edge_attr",),
    "node_graph": ("batch",),
    "labels": ("y",),
    "targets": (),
}
_NAMES = {name: ours for ours, others in _SYNONYMS.items() for name in (ours, *others)} | {
    name + suffix: ours for name, ours in SPLIT_NAMES.items() for suffix in ("", "_mask", "_idx", "_index")
}


def _load(path: Path) -> dict[str, np.ndarray]:
    check_file(path, MAX_ARRAY_BYTES)
    try:
        with zipfile.ZipFile(path) as archive:
            members, total_bytes = {}, 0
            for member in archive.namelist():
                if (name := _NAMES.get(member.removesuffix(".npy").lower())) is None:
                    continue
                if members.setdefault(name, member) != member:
                    raise DataError(path, f"both {members[name]} and {member} would be {name!r}; keep one")
                with archive.open(member) as file:
                    is_old = npy.read_magic(file) == (1, 0)
                    shape, _, dtype = (npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0)(
                        file
                    )
                if dtype.hasobject:
                    raise DataError(
                        path, f"{name!r} holds pickled objects, which are never read; save plain arrays"
                    )
                # Narrow types are widened to four bytes once read.
                total_bytes += math.prod(max(n, 1) for n in shape) * max(dtype.itemsize, 4)
                check_array(path, f"{name!r}, of shape {shape}, with the arrays before it", total_bytes)
            if not members:
                raise DataError(
                    path, f"has no array of a graph, such as 'features'; it has {archive.namelist()[:8]}"
                )
            return {name: npy.read_array(archive.open(m), allow_pickle=False) for name, m in members.items()}
    except DataError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError) as error:
        raise DataError(path, f"is not a whole .npz file ({error})") from None


class _Arrays:
    """The arrays of a file, each checked as it is taken."""

    def __init__(self, path: Path) -> None:
        self.path, self.arrays = path, _load(path)

    def take(self, name: str, rows: int | None = None, *, index: bool = False) -> np.ndarray | None:
        if (array := self.arrays.get(name)) is None:
            return None
        is_label = name in ("labels", "targets")
        if array.ndim == 2 and array.shape[1] == 1 and (index or is_label):
            array = array[:, 0]
        if array.dtype.kind not in ("biufU" if name == "labels" else "biuf"):
            raise DataError(self.path, f"{name!r} must hold numbers, not {array.dtype}")
        if (
            not 1 <= array.ndim <= (1 if index else 2)
            or rows not in (None, len(array))
            or 0 in array.shape[1:]
        ):
            wanted = f"[{'n' if rows is None else rows}{'' if index else ', columns'}]"
            raise DataError(
                self.path, f"{name!r} has shape {list(array.shape)}, and must have shape {wanted}"
            )
        if array.dtype.kind == "f":
            bad = ~(abs(array) <= np.finfo(np.float32).max) & ~(np.isnan(array) & is_label)
            for place in np.argwhere(bad | (array != np.round(array)) if index else bad)[:1]:
                kind = "whole" if index else "finite"
                raise DataError(
                    self.path, f"{name}{place.tolist()} is {array[tuple(place)]}, not a {kind} number"
                )
        return array.astype(np.int64) if index and array.dtype.kind != "b" else array


def read_npz(path: Path, task: Task | None) -> Graphs:
    """The graphs of one file. `docs/files.md` lists its arrays."""
    file = _Arrays(path)
    per_node = (
        file.take(name) for name in ("features", "atomic_numbers", "positions", "node_graph", "labels")
    )
    if not (count := next((len(array) for array in per_node if array is not None), 0)):
        raise DataError(path, "has no nodes: it needs an array 'features' of shape [nodes, columns]")
    graph_of = file.take("node_graph", count, index=True)
    node_graph = np.zeros(count, int) if graph_of is None else np.unique(graph_of, return_inverse=True)[1]
    positions = file.take("positions", count)
    if positions is not None and positions.shape[1:] != (3,):
        raise DataError(
            path, f"'positions' has shape {list(positions.shape)}, and must have shape [{count}, 3]"
        )
    senders, receivers = _edges(file, optional=positions is not None)
    parts.check_edges(
        senders, receivers, node_graph, lambda row, cause: DataError(path, f"edge {row}: {cause}")
    )

    nodes = [] if (x := file.take("features", count)) is None else [parts.numbered(x)]
    if (elements := file.take("atomic_numbers", count, index=True)) is not None:
        nodes.append(parts.one_hot(path, "atomic_number", elements))
    edges = [] if (x := file.take("edge_features", len(senders))) is None else [parts.numbered(x)]
    task, values = _labels(file, task, count, node_graph.max() + 1)
    labels = parts.label_fields(task, values, node_graph)
    return Graphs(
        senders=senders.astype(np.int32),
        receivers=receivers.astype(np.int32),
        node_graph=node_graph.astype(np.int32),
        positions=None if positions is None else positions.astype(np.float32),
        splits=_splits(file, len(labels["labels"])),
        **parts.feature_fields(count, nodes, edges),
        **labels,
    )


def _edges(file: _Arrays, optional: bool) -> tuple[np.ndarray, np.ndarray]:
    if (pairs := file.take("edge_index")) is not None:
        if pairs.ndim != 2 or 2 not in pairs.shape:
            raise DataError(
                file.path, f"'edge_index' has shape {list(pairs.shape)}, and must have shape [2, edges]"
            )
        file.arrays["senders"], file.arrays["receivers"] = pairs if len(pairs) == 2 else pairs.T
    senders = file.take("senders", index=True)
    receivers = file.take("receivers", None if senders is None else len(senders), index=True)
    if senders is None and receivers is None and optional:
        return np.zeros(0, int), np.zeros(0, int)
    if senders is None or receivers is None:
        raise DataError(file.path, "has no edges: it needs 'senders' and 'receivers', or 'edge_index'")
    return senders.astype(np.int64), receivers.astype(np.int64)


def _labels(file: _Arrays, task: Task | None, nodes: int, graphs: int) -> tuple[Task, np.ndarray | None]:
    name = "targets" if "targets" in file.arrays and task in (None, "regression") else "labels"
    if (values := file.take(name)) is None:
        return task or ("graph" if graphs > 1 else "node"), None
    is_measured = name == "targets" or parts.is_fractional(values)
    if task is None:
        task = "regression" if is_measured else "graph" if len(values) == graphs else "node"
    if len(values) != (nodes if task == "node" else graphs):
        sizes = f"{len(values):,} rows, for {nodes:,} nodes in {graphs:,} graphs"
        each = "node" if task == "node" else "graph"
        raise DataError(file.path, f"{name!r} has {sizes}; the {task} task needs one for each {each}")
    if task == "regression":
        if values.dtype.kind == "U":
            raise DataError(file.path, "'labels' holds text, and regression needs numbers")
        return task, values
    if is_measured or values.ndim != 1:
        raise DataError(
            file.path, "'labels' must be one class for each row: whole numbers or text, not one-hot"
        )
    # -1 is the usual mark for "no label", except in the two classes -1 and 1.
    if values.dtype.kind in "if" and (values == 0).any():
        values = np.where(values == -1, np.nan, values)
    return task, values


def _splits(file: _Arrays, count: int) -> dict[str, np.ndarray]:
    splits: dict[str, np.ndarray] = {}
    for name in ("train", "val", "test"):
        if (members := file.take(name, index=True)) is None:
            continue
        if members.dtype.kind == "b" or (len(members) == count > 2 and np.isin(members, (0, 1)).all()):
            if len(members) != count:
                raise DataError(
                    file.path, f"the mask {name!r} has {len(members):,} entries for {count:,} labels"
                )
            members = np.flatnonzero(members)
        for value in members[(members < 0) | (members >= count)][:1]:
            raise DataError(
                file.path, f"{name!r} holds {value}, but the {count:,} labels are numbered from 0"
            )
        for other, earlier in splits.items():
            for value in np.intersect1d(members, earlier)[:1]:
                raise DataError(file.path, f"{value} is in both {other!r} and {name!r}")
        if len(members):
            splits[name] = members.astype(np.int32)
    return splits
