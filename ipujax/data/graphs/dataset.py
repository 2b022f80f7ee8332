"""A data set of graphs, and packs of them with fixed shapes.

An IPU program has static shapes, so graphs of varied size are laid side by side in packs with room for so
many nodes, edges and graphs. Masks mark what is real. A graph is never cut: what does not fit one pack goes
in another, and a graph larger than a whole pack is refused.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse

from ipujax.data.files import MAX_ARRAY_BYTES

Task = Literal["node", "link", "graph", "multilabel", "regression"]
TARGET_TASKS = ("multilabel", "regression")  #: each graph has a row of numbers, and not one class


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Graphs:
    """One or more graphs, with nodes numbered across them all.

    Attributes:
        task: `"node"` or `"graph"` classification, `"multilabel"` for several classes of each graph,
            `"regression"` of numbers for each graph, or `"link"` prediction, in which no node has a label.
        nodes: float32 features `[nodes, features]`; categories are one-hot. With `sparse=True`,
            `read_graphs` may give a `scipy.sparse.csr_array`.
        senders, receivers: int32 `[edges]`.
        node_graph: int32 `[nodes]`, the graph of each node, from 0.
        labels: int32 indices into `classes` for each node or graph, -1 where there is none; or float32
            targets `[graphs, targets]`, NaN where there is none. Those of `"multilabel"` are 1 or 0.
        classes: the name of each class, or of each target.
        splits: indices of nodes (for the node task) or graphs under `"train"`, `"val"` and `"test"`; empty
            if the files give none.
        edge_splits: for links, the indices of the edges in each split, if their table gives any.
        edges, positions: float32 `[edges, features]` and `[nodes, 3]`, or None.
        weights: float32 `[edges]`, or None. An edge of weight 2 counts as two. See `weighted`.
        molecules: for SMILES and XYZ files, a number for each graph, which is equal for the same molecule.
        times: for links, float64 `[edges]` if the files say when each edge was made, or None.
        dated: whether the files gave dates, so that `times` are seconds since 1970.
        node_features, edge_features: the name of each column of `nodes` and of `edges`.
        ids: the files' own id of each node or graph that `labels` has a row for; empty if they have none.
    """

    task: Task
    nodes: Any
    senders: np.ndarray
    receivers: np.ndarray
    node_graph: np.ndarray
    labels: np.ndarray
    classes: tuple[str, ...]
    splits: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    edges: np.ndarray | None = None
    positions: np.ndarray | None = None
    node_features: tuple[str, ...] = ()
    edge_features: tuple[str, ...] = ()
    ids: tuple[str, ...] = ()
    times: np.ndarray | None = None
    dated: bool = False
    edge_splits: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    weights: np.ndarray | None = None
    molecules: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.node_counts)

    @functools.cached_property
    def node_counts(self) -> np.ndarray:
        """The number of nodes in each graph."""
        return np.bincount(self.node_graph)

    @functools.cached_property
    def edge_counts(self) -> np.ndarray:
        """The number of edges in each graph."""
        return np.bincount(self.node_graph[self.senders], minlength=len(self))

    @functools.cached_property
    def node_ids(self) -> tuple[str, ...]:
        """The id of each node of a node or link task, which is its number if the files give none."""
        return self.ids or tuple(map(str, range(len(self.node_graph))))

    @property
    def has_targets(self) -> bool:
        """Whether each graph has a row of numbers, and not one class."""
        return self.task in TARGET_TASKS

    @functools.cached_property
    def labelled(self) -> np.ndarray:
        """Whether each node (for the node task) or graph has a label, or any of its targets."""
        return np.isfinite(self.labels).any(-1) if self.has_targets else self.labels >= 0

    @functools.cached_property
    def fully_labelled(self) -> np.ndarray:
        """Whether each node or graph has a label, or all of its targets."""
        return ~np.isnan(self.labels).any(-1) if self.has_targets else self.labelled

    @functools.cached_property
    def members(self) -> tuple[list[np.ndarray], list[np.ndarray]]:
        """The indices of the nodes of each graph, and those of its edges."""

        def grouped(owner: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
            return np.split(np.argsort(owner, kind="stable"), np.cumsum(counts)[:-1])

        edge_graph = self.node_graph[self.senders]
        return grouped(self.node_graph, self.node_counts), grouped(edge_graph, self.edge_counts)

    def feature_scale(self, nodes: np.ndarray | None = None) -> float:
        """Return the mean sum of the features of these nodes if they are sparse counts, as of words, else 1.

        One number serves every node, so that a count of 1 and a count of 9 stay as different as they were.
        """
        rows = self.nodes if nodes is None else self.nodes[nodes]
        values = rows.data if sparse.issparse(rows) else rows
        if np.count_nonzero(values) > rows.shape[0] * rows.shape[1] / 4:
            return 1.0
        is_counts = (values >= 0).all() and (values == np.round(values)).all()
        return max(float(values.sum(dtype=np.float64)) / rows.shape[0], 1.0) if is_counts else 1.0

    def normalized(self, scale: float | None = None) -> Self:
        """Divide the node features by `scale`, which by default is the training nodes' `feature_scale`."""
        if scale is None:
            scale = self.feature_scale(self.splits.get("train") if self.task == "node" else None)
        return self if scale == 1 else dataclasses.replace(self, nodes=self.nodes * np.float32(1 / scale))

    def weighted(self) -> Self:
        """Move the edge feature `weight` to `weights`, if there is one and none of its values is negative."""
        if self.edges is None or "weight" not in self.edge_features:
            return self
        place = self.edge_features.index("weight")
        if (self.edges[:, place] < 0).any():
            return self
        others = self.edge_features[:place] + self.edge_features[place + 1 :]
        edges = np.delete(self.edges, place, axis=1) if others else None
        return dataclasses.replace(self, edges=edges, edge_features=others, weights=self.edges[:, place])

    def unlabelled(self) -> Self:
        """Return the same graphs without their labels and classes."""
        missing = np.nan if self.has_targets else -1
        return dataclasses.replace(self, labels=np.full_like(self.labels, missing), classes=())

    def with_features(self, node_features: Sequence[str], edge_features: Sequence[str] = ()) -> Self:
        """Arrange the columns as a model was trained on them. New files need not show every category."""
        return dataclasses.replace(
            self,
            nodes=_align(self.nodes, self.node_features, node_features, "node"),
            edges=_align(self.edges, self.edge_features, edge_features, "edge"),
            node_features=tuple(node_features),
            edge_features=tuple(edge_features),
        )


def _align(values: Any, have: Sequence[str], want: Sequence[str], what: str) -> Any:
    if list(have) == list(want):
        return values
    # A one-hot column is named "column=category". Absent categories are zeros; absent columns are an error.
    columns = {name.partition("=")[0] for name in have}
    wanted_columns = dict.fromkeys(name.partition("=")[0] for name in want)
    place = {name: i for i, name in enumerate(want)}
    unknown = [name for name in have if name not in place]
    missing = [name for name in wanted_columns if name not in columns]
    if unknown or missing or values is None:
        problem = f"was not trained on {unknown[:5]}" if unknown else f"also needs {missing[:5]}"
        raise ValueError(f"these graphs have {len(have)} {what} features, but the model {problem}")
    places = np.array([place[name] for name in have])
    if sparse.issparse(values):
        arrays = values.data, places[values.indices], values.indptr
        return sparse.csr_array(arrays, shape=(values.shape[0], len(want)))
    aligned = np.zeros((len(values), len(want)), np.float32)
    aligned[:, places] = values
    return aligned


class PackTooLarge(ValueError):
    """Sparse features would not fit the host as a dense pack."""


class PackSize(NamedTuple):
    """The most nodes, edges and graphs that one pack holds."""

    nodes: int
    edges: int
    graphs: int


class GraphPack(NamedTuple):
    """Graphs side by side in fixed shapes: a pytree of arrays, each with a leading axis when stacked."""

    nodes: Any  #: float32 `[nodes, features]`
    senders: Any  #: int32 `[edges]`, indices within the pack
    receivers: Any  #: int32 `[edges]`
    node_graph: Any  #: int32 `[nodes]`, the place in the pack of each node's graph
    node_mask: Any  #: bool `[nodes]`, false for padding
    edge_mask: Any  #: bool `[edges]`
    graph_ids: Any  #: int32 `[graphs]`, the data set's index of the graph in each place, or -1
    labels: Any  #: int32 `[nodes]` or `[graphs]`, or float32 `[graphs, targets]`; 0 where not scored
    label_mask: Any  #: bool `[nodes]` or `[graphs]`, true for the labels to score
    edges: Any = None  #: float32 `[edges, features]`, or None
    positions: Any = None  #: float32 `[nodes, 3]`, or None
    weights: Any = None  #: float32 `[edges]`, or None

    @property
    def target_mask(self) -> Any:
        """The targets that are scored, as bool `[graphs, targets]`."""
        return self.label_mask[..., None] & (self.labels == self.labels)


def pack_size(graphs: Graphs, graphs_per_pack: int = 1) -> PackSize:
    """Return a size that holds `graphs_per_pack` graphs in nearly any draw, and the largest graph."""
    if graphs_per_pack < 1:
        raise ValueError(f"graphs_per_pack must be at least 1, not {graphs_per_pack}")
    n = min(graphs_per_pack, len(graphs))

    def capacity(counts: np.ndarray) -> int:
        likely = int(np.ceil(n * counts.mean() + 3 * np.sqrt(n) * counts.std()))
        return max(min(likely, int(np.sort(counts)[-n:].sum())), int(counts.max()), 1)

    return PackSize(capacity(graphs.node_counts), capacity(graphs.edge_counts), n)


def pack_graphs(
    graphs: Graphs,
    size: PackSize | None = None,
    indices: ArrayLike | None = None,
    *,
    multiple: int = 1,
    partly_labelled: bool = True,
) -> GraphPack:
    """Pack the graphs in order, and stack as many packs as that takes on a leading axis.

    Args:
        size: the size of a pack. By default one pack has room for all the graphs.
        indices: a split, or any part or shuffle of one; by default everything. These are the graphs to pack
            or, for the node task, the nodes to score, whose graphs are packed whole.
        multiple: empty packs are added until their number is a multiple of this, such as the replicas.
        partly_labelled: whether to score graphs that lack some of their targets. Those stay NaN in
            `labels`, and are false in `target_mask`.
    """
    if graphs.task == "link":
        raise ValueError("links are sampled, not packed: see Adjacency.sample")
    size = pack_size(graphs, len(graphs)) if size is None else PackSize(*size)
    if min(*size, multiple) < 1:
        raise ValueError(f"size and multiple must be positive, not {size} and {multiple}")
    if sparse.issparse(graphs.nodes) and 4 * size.nodes * graphs.nodes.shape[1] > MAX_ARRAY_BYTES:
        held = f"{size.nodes:,} nodes of {graphs.nodes.shape[1]:,} features"
        raise PackTooLarge(
            f"a pack is dense, and one of {held} is over the limit of {MAX_ARRAY_BYTES:,} bytes"
        )
    count = len(graphs.labels)
    chosen = np.arange(count) if indices is None else np.asarray(indices)
    if chosen.ndim != 1 or chosen.dtype.kind not in "iu" or ((chosen < 0) | (chosen >= count)).any():
        raise ValueError(f"indices must be a list of integers from 0 to {count - 1}")
    scored = np.zeros(count, bool)
    scored[chosen] = (graphs.labelled if partly_labelled else graphs.fully_labelled)[chosen]
    order = (
        list(dict.fromkeys(graphs.node_graph[chosen].tolist())) if graphs.task == "node" else chosen.tolist()
    )
    groups = _group(graphs, order, size)
    groups += [[] for _ in range(-len(groups) % multiple)]
    packs = [_fill(graphs, group, size, scored) for group in groups]
    return GraphPack(*(None if field[0] is None else np.stack(field) for field in zip(*packs)))


def _group(graphs: Graphs, order: list[int], size: PackSize) -> list[list[int]]:
    """Group graphs by next fit. It keeps their order, whether that is a shuffle or the file's."""
    groups: list[list[int]] = [[]]
    used = np.zeros(3, int)
    for graph in order:
        need = np.array([graphs.node_counts[graph], graphs.edge_counts[graph], 1])
        for name, needed, capacity in zip(size._fields, need, size):
            if needed > capacity:
                raise ValueError(f"graph {graph} has {needed} {name}, but a pack has room for {capacity}")
        if (used + need > size).any():
            groups.append([])
            used[:] = 0
        groups[-1].append(graph)
        used += need
    return groups


def _fill(graphs: Graphs, group: list[int], size: PackSize, scored: np.ndarray) -> GraphPack:
    """Return one pack of the graphs in `group`."""

    def padded(values: np.ndarray, length: int, fill: int = 0) -> np.ndarray:
        result = np.full((length, *values.shape[1:]), fill, values.dtype)
        result[: len(values)] = values
        return result

    def local(ends: np.ndarray) -> np.ndarray:
        """Number one end of every edge within the pack."""
        parts = [start + np.searchsorted(nodes_of[g], ends[edges_of[g]]) for g, start in zip(group, starts)]
        return padded(np.concatenate([none, *parts], dtype=np.int32), size.edges)

    nodes_of, edges_of = graphs.members
    none, members = np.zeros(0, np.int32), np.array(group, np.int32)
    nodes = np.concatenate([none, *(nodes_of[g] for g in group)])
    edges = np.concatenate([none, *(edges_of[g] for g in group)])
    counts = graphs.node_counts[members]
    starts = np.cumsum(counts) - counts
    owners, capacity = (nodes, size.nodes) if graphs.task == "node" else (members, size.graphs)
    labels = graphs.labels[owners]
    labels[~scored[owners]] = 0
    features = graphs.nodes[nodes]
    return GraphPack(
        nodes=padded(features.toarray() if sparse.issparse(features) else features, size.nodes),
        senders=local(graphs.senders),
        receivers=local(graphs.receivers),
        node_graph=padded(np.repeat(np.arange(len(group), dtype=np.int32), counts), size.nodes),
        node_mask=np.arange(size.nodes) < len(nodes),
        edge_mask=np.arange(size.edges) < len(edges),
        graph_ids=padded(members, size.graphs, -1),
        labels=padded(labels, capacity),
        label_mask=padded(scored[owners], capacity),
        edges=None if graphs.edges is None else padded(graphs.edges[edges], size.edges),
        positions=None if graphs.positions is None else padded(graphs.positions[nodes], size.nodes),
        weights=None if graphs.weights is None else padded(graphs.weights[edges], size.edges),
    )
