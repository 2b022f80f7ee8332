"""What training learns from the data besides the weights, and how it is applied to any graphs.

It is kept as `names`, a dictionary that the export stores:

    classes                        the name of each class or target
    node_features, edge_features   the name of each column; a one-hot column is "column=DIGEST"
    node_ids                       the digest of the id of each row of a learned table
    salt                           what the digests were made with
    mean, scale                    the mean and the deviation of each target
    feature_scale                  the number that all node features are divided by
    node_scales, edge_scales       the mean and the deviation of each column, if any is standardised
    weight_scale                   the number that the edges' weights are divided by, if they are used
    time_unit                      the usual wait between two instants of a stream of events
    normalized                     true if each node's features are divided by their own sum instead
    every_edge                     true if an edge table's own label and split are not read

An export may be given to others, so the cells of users' tables are in it only as digests. Those are enough
to recognise the same cells in a new file.
"""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from scipy import sparse

from ipujax.data import Graphs
from ipujax.data.files import listed
from ipujax.data.graphs.links import Links
from ipujax.data.graphs.parts import NO_FEATURES
from ipujax.train.tasks.datasets import Names

_FEATURES = ("node_features", "edge_features")
_Edges = TypeVar("_Edges", Graphs, Links)


def fit_names(graphs: Graphs, *, has_table: bool = False) -> Names:
    """Return the names of a new run's columns and classes. A task adds its scales to them."""
    names: Names = {key: getattr(graphs, key) for key in (*_FEATURES, "classes")}
    return concealed(names | {"node_ids": graphs.ids} if has_table else names)


def fit_scales(nodes: np.ndarray | None, edges: np.ndarray | None, weights: np.ndarray | None) -> Names:
    """Standardise the columns that reach beyond -1 and 1, such as years, and give weights a mean of 1."""
    scales: Names = {}
    for key, values in {"node_scales": nodes, "edge_scales": edges}.items():
        if values is not None and (is_wide := (abs(values) > 1).any(0)).any():
            mean, deviation = values.mean(0, dtype=np.float64), values.std(0, dtype=np.float64)
            shift = mean * is_wide
            scale = np.where(is_wide & (deviation > 0), deviation, 1)
            scales[key] = [shift.tolist(), scale.tolist()]
    if weights is not None:
        scales["weight_scale"] = float(weights.mean(dtype=np.float64)) if weights.any() else 1.0
    return scales


def scaled_edges(holder: _Edges, names: Names) -> _Edges:
    """Give the features and the weights of the edges a run's scales."""
    weights = None if holder.weights is None else holder.weights / np.float32(names["weight_scale"])
    edges = standardised(holder.edges, names.get("edge_scales"))
    return dataclasses.replace(holder, edges=edges, weights=weights)


def standardised(values: Any, scales: Sequence[Sequence[float]] | None) -> Any:
    """Apply the means and deviations of `fit_scales`, if there are any."""
    return values if scales is None else (values - np.float32(scales[0])) / np.float32(scales[1])


def apply_names(graphs: Graphs, names: Names) -> Graphs:
    """Give graphs the columns, scales and classes of a run. With a table, `nodes` holds each node's row."""
    graphs = graphs.with_features(*(_revealed(names, key, getattr(graphs, key)) for key in _FEATURES))
    if "node_ids" in names:
        nodes = _table_rows(graphs, names)
    elif names.get("normalized"):
        nodes = _over_row_sums(graphs.nodes)
    else:
        nodes = graphs.normalized(names.get("feature_scale", 1)).nodes
    classes = tuple(names.get("classes", ()))
    labels = _targets(graphs, names) if graphs.has_targets else _labels(graphs, classes)
    nodes = standardised(nodes, names.get("node_scales"))
    return dataclasses.replace(scaled_edges(graphs, names), nodes=nodes, labels=labels, classes=classes)


def needs_table(graphs: Graphs) -> bool:
    """Return whether the nodes have no features, so that sampling gives each a row of a learned table."""
    return graphs.node_features == NO_FEATURES


def concealed(names: Names) -> Names:
    """Replace the categories and the ids in `names` by digests, unless that has been done."""
    if "salt" in names:
        return names
    # The salt follows from the data, so that the same run always writes the same export.
    cells = [names.get(key) for key in (*_FEATURES, "node_ids")]
    salt = hashlib.sha256(json.dumps(cells).encode()).hexdigest()[:32]
    hidden = {key: [_concealed_feature(name, salt) for name in names[key]] for key in _FEATURES}
    if "node_ids" in names:
        hidden["node_ids"] = [_digest(name, salt) for name in names["node_ids"]]
    return names | hidden | {"salt": salt}


class TableIds:
    """The ids of the nodes that have a row in a run's learned table."""

    def __init__(self, names: Names) -> None:
        self._names = names

    def __contains__(self, name: object) -> bool:
        return _digest(str(name), self._names["salt"]) in self._names.get("node_ids", ())


def _digest(cell: str, salt: str) -> str:
    return hashlib.sha256((salt + cell).encode(errors="surrogatepass")).hexdigest()[:20]


def _concealed_feature(name: str, salt: str) -> str:
    column, is_one_hot, _ = name.partition("=")
    return f"{column}={_digest(name, salt)}" if is_one_hot else name


def _revealed(names: Names, key: str, found: Sequence[str]) -> list[str]:
    """Return a run's features, with their own names for those that are `found` in the new graphs."""
    by_digest = {_concealed_feature(name, names["salt"]): name for name in found}
    return [by_digest.get(name) or name for name in names[key]]


def _table_rows(graphs: Graphs, names: Names) -> np.ndarray:
    """Return each node's row. New files may list the nodes in another order, or only some of them."""
    if not names["node_ids"]:  # Training's nodes had only numbers, which are their rows.
        if not graphs.ids:
            return np.arange(len(graphs.node_graph), dtype=np.int32)
        rows = [int(name) if name.isdecimal() and len(name) < 10 else None for name in graphs.ids]
    else:
        row_of = {digest: row for row, digest in enumerate(names["node_ids"])}
        rows = [row_of.get(_digest(name, names["salt"])) for name in graphs.node_ids]
    refuse_unknown_nodes([name for name, row in zip(graphs.node_ids, rows) if row is None])
    return np.array(rows, np.int32)


def refuse_unknown_nodes(ids: Sequence[str]) -> None:
    """Raise an error that names these nodes, if there are any."""
    if ids:
        raise ValueError(f"the model learned a row for each node in training, and has none for {listed(ids)}")


def _over_row_sums(counts: Any) -> Any:
    totals = np.maximum(counts.sum(1), 1)
    if not sparse.issparse(counts):
        return counts / totals[:, None]
    values = counts.data / np.repeat(totals, np.diff(counts.indptr))
    return sparse.csr_array((values, counts.indices, counts.indptr), shape=counts.shape)


def _targets(graphs: Graphs, names: Names) -> np.ndarray:
    """Return the run's targets, standardised if it has scales. One that the graphs lack is NaN."""
    columns = dict(zip(graphs.classes, graphs.labels.T))
    missing = np.full(len(graphs.labels), np.nan)
    targets = np.stack([columns.get(name, missing) for name in names["classes"]], axis=1)
    return ((targets - np.array(names.get("mean", 0))) / np.array(names.get("scale", 1))).astype(np.float32)


def _labels(graphs: Graphs, classes: tuple[str, ...]) -> np.ndarray:
    """Return the labels as indices into the run's classes."""
    if graphs.classes == classes:
        return graphs.labels
    index = {name: number for number, name in enumerate(classes)}
    if unknown := [name for name in graphs.classes if name not in index]:
        raise ValueError(f"the model was not trained on the class {listed(unknown)}")
    return np.array([*(index[name] for name in graphs.classes), -1], np.int32)[graphs.labels]
