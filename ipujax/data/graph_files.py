"""`read_graphs`: picks the reader for a path, then does what is the same for every format."""

import dataclasses
from pathlib import Path
from typing import get_args

import numpy as np

from ipujax.data.files import TABLE_SUFFIXES, check_array, list_files, suffix_of
from ipujax.data.graph_npz import read_npz
from ipujax.data.graph_tables import read_tables, table_role
from ipujax.data.graph_tu import read_tu
from ipujax.data.graphs import Graphs, Task
from ipujax.reading import DataError, PathLike

_MAX_ATOMS = 4096


def read_graphs(
    path: PathLike,
    label_column: str | None = None,
    *,
    task: Task | None = None,
    labelled: bool = True,
    directed: bool = False,
    cutoff: float = 6.0,
) -> Graphs:
    """Graphs from an `.npz` file, a folder of TU text files, or a folder of edge and node tables.

    Args:
        label_column: the column of the node or graph table that holds the labels.
        task: by default it follows from the labels: of nodes, of graphs, or fractional numbers for graphs.
        labelled: False, for prediction, accepts files without labels; give the model's `task` with it.
        directed: keep edges as listed. Otherwise an edge that lacks its reverse is given one.
        cutoff: if the files have positions and no edges, atoms closer than this are joined.
    """
    if task not in (None, *get_args(Task)):
        raise ValueError(f"task must be one of {', '.join(get_args(Task))}, not {task!r}")
    path = Path(path).expanduser()
    source = _locate(path)
    if suffix_of(source) in TABLE_SUFFIXES:
        graphs = read_tables(source.parent, label_column, task)
    elif label_column is not None:
        raise DataError(source, f"has no columns, so label_column={label_column!r} cannot apply")
    else:
        graphs = read_npz(source, task) if source.suffix.lower() == ".npz" else read_tu(source, task)

    if labelled and not graphs.labelled.any():
        raise DataError(path, f"has no labels for the {graphs.task} task")
    if labelled and graphs.splits and "train" not in graphs.splits:
        raise DataError(path, f"has a {next(iter(graphs.splits))} split but no train split")
    if labelled and graphs.splits and not graphs.labelled[graphs.splits["train"]].any():
        raise DataError(path, "has no label in its train split")
    if not len(graphs.senders) and graphs.positions is not None:
        return _join_neighbours(path, graphs, graphs.positions, cutoff)
    return graphs if directed else _both_ways(graphs)


def _locate(path: Path) -> Path:
    """The file that decides the format."""
    if not path.exists():
        raise DataError(path, "no such file or folder")
    files = list_files(path, (".npz", ".txt", *TABLE_SUFFIXES)) if path.is_dir() else [path]
    found = [
        file
        for file in files
        if file.suffix.lower() == ".npz"
        or file.name.lower().endswith("_a.txt")
        or (suffix_of(file) in TABLE_SUFFIXES and table_role(file) == "nodes")
    ]
    if len(found) > 1:
        raise DataError(
            path, f"holds several data sets ({', '.join(file.name for file in found[:5])}); name one"
        )
    found = found or [file for file in files if suffix_of(file) in TABLE_SUFFIXES and table_role(file)]
    if not found:
        forms = "an .npz file, a folder with NAME_A.txt (TU format), or a folder with nodes.csv and edges.csv"
        raise DataError(path, f"holds no graphs; give {forms}")
    return found[0]


def _both_ways(graphs: Graphs) -> Graphs:
    senders, receivers, count = graphs.senders, graphs.receivers, np.int64(len(graphs.nodes))
    lone = ~np.isin(receivers * count + senders, senders * count + receivers)
    return dataclasses.replace(
        graphs,
        senders=np.concatenate([senders, receivers[lone]]),
        receivers=np.concatenate([receivers, senders[lone]]),
        edges=None if graphs.edges is None else np.concatenate([graphs.edges, graphs.edges[lone]]),
    )


def _join_neighbours(path: Path, graphs: Graphs, positions: np.ndarray, cutoff: float) -> Graphs:
    if (largest := graphs.node_counts.max()) > _MAX_ATOMS:
        raise DataError(
            path, f"a graph has {largest:,} nodes; above {_MAX_ATOMS:,} the files must list its edges"
        )
    pairs, size_bytes = [], 0
    for atoms in graphs.members[0]:
        near = np.linalg.norm(positions[atoms, None] - positions[atoms], axis=-1) < cutoff
        np.fill_diagonal(near, False)
        pairs.append(atoms[np.argwhere(near)].astype(np.int32))
        check_array(path, "the edges within the cutoff", size_bytes := size_bytes + pairs[-1].nbytes)
    senders, receivers = np.concatenate(pairs).T
    return dataclasses.replace(graphs, senders=senders, receivers=receivers)
