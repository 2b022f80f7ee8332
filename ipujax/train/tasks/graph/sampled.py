"""The node task on sampled neighbourhoods. A row is one node's tree, drawn when its batch is wanted."""

import dataclasses
import functools
from typing import Any

import numpy as np
from scipy import sparse

from ipujax.data import Adjacency, Graphs, Neighbourhoods
from ipujax.data.graphs.neighbourhoods import mixed
from ipujax.train.tasks.datasets import LazyRows
from ipujax.train.tasks.graph.sets import GraphData


@dataclasses.dataclass(kw_only=True, eq=False)
class Sampled(GraphData):
    """A data set of sampled trees. `graphs.nodes` holds features, or each node's row of a learned table."""

    def lazy_rows(self, items: np.ndarray, rng: np.random.Generator, make: Any, *sources: Any) -> LazyRows:
        """Return rows that `make(seed, items)` draws when they are wanted, from the nodes and `sources`."""
        nodes = self.graphs.nodes
        features = (nodes.data, nodes.indices, nodes.indptr) if sparse.issparse(nodes) else (nodes,)
        return LazyRows(items, functools.partial(make, rng.integers(2**63)), (*features, *sources))


@dataclasses.dataclass(kw_only=True, eq=False)
class SampledNodes(Sampled):
    """A data set whose items are nodes, each of which is the root of one tree."""

    adjacency: Adjacency

    def rows(self, items: np.ndarray, rng: np.random.Generator) -> LazyRows:
        edges = self.adjacency.starts, self.adjacency.senders
        return self.lazy_rows(items, rng, self._sample, *edges, self.graphs.labels[items])

    def _sample(self, seed: int, items: np.ndarray) -> Neighbourhoods:
        fanout = self.config.need("fanout")
        trees = self.adjacency.sample(self.graphs.nodes, items[:, None], fanout, mixed(seed, items))
        return trees._replace(labels=self.graphs.labels[items], label_mask=np.ones(len(items), bool))

    def metrics(self, items: np.ndarray, rows: Any, outputs: dict[str, np.ndarray]) -> dict[str, float]:
        return {
            "loss": float(outputs["loss"].mean(dtype=np.float64)),
            "accuracy": float((outputs["label"] == self.graphs.labels[items]).mean()),
        }

    def answers(self, items: np.ndarray, rows: Any, outputs: dict[str, np.ndarray]) -> list[dict[str, Any]]:
        classes = self.names["classes"]
        found = zip(items.tolist(), outputs["label"].tolist(), outputs["probability"].tolist())
        return [
            {"id": self.id_of(item), "label": classes[label], "probability": probability}
            for item, label, probability in found
        ]


def sampled_nodes(graphs: Graphs, **fields: Any) -> SampledNodes:
    """Return the data set of the nodes of `graphs`, with these other `fields`."""
    adjacency = Adjacency.of(graphs.senders, graphs.receivers, len(graphs.node_graph))
    return SampledNodes(graphs=without_edges(graphs), adjacency=adjacency, **fields)


def without_edges(graphs: Graphs) -> Graphs:
    """Free the lists of edges, and lay the features out row by row so that no batch copies them all."""
    none = np.zeros(0, np.int32)
    nodes = graphs.nodes if sparse.issparse(graphs.nodes) else np.ascontiguousarray(graphs.nodes)
    return dataclasses.replace(graphs, nodes=nodes, senders=none, receivers=none)
