"""`read_graphs` picks the reader for a path, then does what is the same for every format."""

import dataclasses
from collections.abc import Collection, Container, Sequence
from pathlib import Path
from typing import get_args

import numpy as np
from scipy.sparse import csr_array

from ipujax.data.files import (
    NOT_DATA,
    TABLE_SUFFIXES,
    check_array,
    list_files,
    listed,
    note,
    split_files,
    suffix_of,
)
from ipujax.data.graphs.dataset import Graphs, Task
from ipujax.data.graphs.formats.edge_tables import LIST_SUFFIXES, Ends
from ipujax.data.graphs.formats.npz import read_npz
from ipujax.data.graphs.formats.ogb import is_ogb, read_ogb
from ipujax.data.graphs.formats.pairs import read_lone_edges
from ipujax.data.graphs.formats.smiles import SMILES_SUFFIXES, has_smiles_features, read_smiles
from ipujax.data.graphs.formats.tables import find_tables, read_tables, table_role
from ipujax.data.graphs.formats.tu import read_tu
from ipujax.data.graphs.formats.xyz import XYZ_SUFFIXES, read_xyz
from ipujax.data.graphs.options import ReadOptions
from ipujax.data.graphs.parts import require_train_split
from ipujax.reading import DataError, PathLike, decoding

_MAX_ATOMS = 4096


def read_graphs(
    path: PathLike,
    label_column: str | None = None,
    *,
    task: Task | None = None,
    labelled: bool = True,
    directed: bool = False,
    cutoff: float = 6.0,
    split: int | str | None = None,
    sparse: bool = False,
    features: Collection[str] = (),
    known_ids: Container[str] = (),
    time_column: str | None = None,
    source_column: str | None = None,
    target_column: str | None = None,
    every_edge: bool = False,
    edge_features: bool = False,
    smiles_column: str | None = None,
    feature_columns: Sequence[str] = (),
    encoding: str | None = None,
) -> Graphs:
    """Read graphs from an `.npz` file, OGB's or TU's files, node and edge tables, SMILES, or XYZ files.

    Args:
        label_column: the column of the node or graph table that holds the labels. For graphs it may be
            several, with commas between.
        task: by default it follows from the labels: of nodes, of graphs, or fractional numbers for graphs.
            `"link"` reads no labels, keeps the edges as listed, and also takes a table of edges alone.
        labelled: False, for prediction, accepts files without labels; give the model's `task` with it.
        directed: keep edges as listed. Otherwise an edge that lacks its reverse is given one.
        cutoff: if the files have positions and no edges, atoms closer than this are joined.
        split: which of several splits to use: the number of a mask, from 0, or the name of OGB's folder. By
            default the first.
        sparse: where the files hold sparse node features, give them as a `scipy.sparse.csr_array`.
        features: the features that a model was trained on. Their columns stay features even if they look like
            masks or names, and other columns of text are left out.
        known_ids: ids that name a node even though they look like a missing value, such as `"NA"`.
        time_column: for links, the column of the edge table that holds the time, if its name is unusual.
        source_column, target_column: the columns of the edge table that hold the ends, if their names are
            unusual. Without a header, they are numbers from `"1"`.
        every_edge: for links, take each row for an edge, whatever its `label` and its `split` say.
        edge_features: for a table of edges alone, read its other columns as their features.
        smiles_column: the column that holds the molecules, if its name is unusual.
        feature_columns: the other columns of a table of molecules that their atoms get as features.
        encoding: the code page of tables that are not Unicode, such as `"cp1252"`.
    """
    if task not in (None, *get_args(Task)):
        raise ValueError(f"task must be one of {', '.join(get_args(Task))}, not {task!r}")
    if time_column is not None and task != "link":
        raise ValueError("time_column applies only to task link")
    path = Path(path).expanduser()
    options = ReadOptions(
        label_column=label_column,
        task=task,
        labelled=labelled,
        split=split,
        features=features,
        known_ids=known_ids,
        time_column=time_column,
        ends=Ends(source_column, target_column),
        every_edge=every_edge,
        edge_features=edge_features,
        smiles_column=smiles_column,
        feature_columns=feature_columns,
        cutoff=cutoff,
    )
    try:
        lone = _lone_edges(path, options) if task == "link" else None
        with decoding(encoding):
            graphs = read_lone_edges(lone, options) if lone else _read(path, options)
        if graphs.molecules is None and (smiles_column or feature_columns):
            raise DataError(path, "holds no SMILES or XYZ, so smiles_column and feature_columns cannot apply")
        if labelled and task != "link":
            _check_labels(path, graphs)
    except DataError as error:
        if not options.unread or error.line is not None:
            raise
        raise DataError(error.path, f"{error.cause}; not understood: {listed(options.unread)}") from None
    if options.unread:
        note(path, f"not read: {listed(options.unread)}")

    if isinstance(graphs.nodes, csr_array) and not sparse:
        size_bytes = 4 * len(graphs.node_graph) * len(graphs.node_features)
        check_array(path, "without sparse=True, the features", size_bytes)
        graphs = dataclasses.replace(graphs, nodes=graphs.nodes.toarray())
    if not len(graphs.senders) and graphs.positions is not None:
        return _join_neighbours(path, graphs, graphs.positions, cutoff)
    return graphs if directed or task == "link" else _both_ways(graphs)


def _read(path: Path, options: ReadOptions) -> Graphs:
    source = _locate(path)
    if source is None and (path / "raw").is_dir():  # where OGB and PyTorch Geometric keep their downloads
        return _read(path / "raw", options)
    if source is None:
        if (molecules := _read_molecules(path, options)) is None:
            raise _holds_no_graphs(path)
        return molecules
    if not source.is_dir() and suffix_of(source) in TABLE_SUFFIXES:
        return read_tables(source.parent, options)
    chosen = {"label": options.label_column, "time": options.time_column, **options.ends._asdict()}
    for role, column in chosen.items():
        if column is not None and options.labelled:
            raise DataError(source, f"has no columns, so {role}_column={column!r} cannot apply")
    if source.is_dir():
        return read_ogb(source, options)
    return read_npz(source, options) if source.suffix.lower() == ".npz" else read_tu(source, options)


def _read_molecules(path: Path, options: ReadOptions) -> Graphs | None:
    # Any text could be a list of SMILES, so a `.txt` file counts only if it is named and SMILES are expected.
    expects_smiles = options.smiles_column or has_smiles_features(options.features)
    plain = (".txt",) if expects_smiles and not path.is_dir() else ()
    for suffixes, read in ((XYZ_SUFFIXES, read_xyz), ((*SMILES_SUFFIXES, *plain), read_smiles)):
        if list_files(path, suffixes) if path.is_dir() else suffix_of(path) in suffixes:
            return read(split_files(path, suffixes), options)
    return None


def _check_labels(path: Path, graphs: Graphs) -> None:
    if not graphs.labelled.any():
        raise DataError(path, f"has no labels for the {graphs.task} task")
    require_train_split(path, graphs.splits)
    if graphs.splits and not graphs.labelled[graphs.splits["train"]].any():
        raise DataError(path, "has no label in its train split")


def _lone_edges(path: Path, options: ReadOptions) -> Path | None:
    """Return the table of edges that `path` is or holds, if no table of nodes goes with it."""
    if not path.exists() or is_ogb(folder := path if path.is_dir() else path.parent):
        return None
    tables = list_files(folder, TABLE_SUFFIXES)
    has_nodes = any(table_role(file) == "nodes" for file in tables)
    if path.is_dir():
        files = list_files(path, (".npz", *LIST_SUFFIXES, *TABLE_SUFFIXES))
        files = [file for file in files if not NOT_DATA.match(file.name)]
        if len(files) == 1 and _is_list(files[0]) and not (path / "raw").is_dir():
            return files[0]
        has_edges = any(table_role(file) == "edges" for file in tables)
        return find_tables(path, options)["edges"] if has_edges and not has_nodes else None
    is_alone = table_role(path) is None or (table_role(path) == "edges" and not has_nodes)
    return path if (path in tables or _is_list(path)) and is_alone else None


def _is_list(file: Path) -> bool:
    """Return whether a file is named as a list of edges is. `NAME_A.txt` is one part of TU's format."""
    if file.name.lower().endswith("_a.txt"):
        return not any(file.parent.glob("*_graph_indicator.txt"))
    return suffix_of(file) in LIST_SUFFIXES


def _locate(path: Path) -> Path | None:
    """Return the file that decides the format, or the folder of OGB's files. Molecules are not looked for."""
    if not path.exists():
        raise DataError(path, "no such file or folder")
    folder = path if path.is_dir() else path.parent
    if (path.is_dir() or suffix_of(path) == ".csv") and is_ogb(folder):
        return folder
    files = _candidates(path)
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
    # With no atoms or bonds beside it, `molecules.csv` is a table of SMILES.
    has_parts = found and {*map(table_role, list_files(folder, TABLE_SUFFIXES))} & {"nodes", "edges"}
    return found[0] if found and (has_parts or suffix_of(found[0]) not in TABLE_SUFFIXES) else None


def _candidates(path: Path) -> list[Path]:
    return list_files(path, (".npz", ".txt", *TABLE_SUFFIXES)) if path.is_dir() else [path]


def _holds_no_graphs(path: Path) -> DataError:
    forms = (
        "an .npz or .xyz file, a table with a column 'smiles' or a smiles_column, or a folder with "
        "raw/edge.csv.gz (OGB), NAME_A.txt (TU), or nodes.csv and edges.csv"
    )
    files = _candidates(path)
    others = f"; not understood: {listed([file.name for file in files])}" if files else ""
    hint = "A table of edges alone suits task link, and a knowledge graph task triples"
    return DataError(path, f"holds no graphs; give {forms}{others}. {hint}")


def _both_ways(graphs: Graphs) -> Graphs:
    """Add the reverse of each edge that lacks one."""
    senders, receivers = graphs.senders, graphs.receivers
    if not len(senders):
        return graphs
    count = len(graphs.node_graph)
    adjacency = csr_array((np.ones(len(senders), bool), (senders, receivers)), shape=(count, count))
    lone = ~np.asarray(adjacency[receivers, senders]).ravel()
    del adjacency
    edges, weights = (
        x if x is None else np.concatenate([x, x[lone]]) for x in (graphs.edges, graphs.weights)
    )
    return dataclasses.replace(
        graphs,
        senders=np.concatenate([senders, receivers[lone]]),
        receivers=np.concatenate([receivers, senders[lone]]),
        edges=edges,
        weights=weights,
    )


def _join_neighbours(path: Path, graphs: Graphs, positions: np.ndarray, cutoff: float) -> Graphs:
    """Join the atoms of each graph that are closer than `cutoff`."""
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
