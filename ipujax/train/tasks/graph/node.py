"""Classification of nodes: in whole graphs or, given a `fanout`, from sampled neighbourhoods."""

import dataclasses
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ipujax import data
from ipujax.data import Adjacency, GraphPack, Graphs, Neighbourhoods
from ipujax.data.graphs.neighbourhoods import mixed
from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import (
    Answerable,
    Dataset,
    Fitted,
    LazyRows,
    Names,
    Outputs,
    Scored,
    Source,
    with_facts,
)
from ipujax.train.tasks.duplicates import same_nodes
from ipujax.train.tasks.graph.base import GraphData, GraphTask
from ipujax.train.tasks.graph.names import apply_names
from ipujax.train.tasks.graph.packed import PACK_KEYS, PackedGraphs, WholeGraphTask
from ipujax.train.tasks.graph.sampled import TABLE_KEYS, SampledTask, without_edges
from ipujax.train.tasks.holdout import Splits
from ipujax.train.tasks.registry import register
from ipujax.train.tasks.task import NewInput, Task


@dataclasses.dataclass(kw_only=True, eq=False)
class PackedNodes(PackedGraphs):
    """A data set whose items are the nodes of whole graphs."""

    def _packed_items(self, rows: GraphPack) -> tuple[np.ndarray, np.ndarray]:
        _, graphs = super()._packed_items(rows)
        return rows.node_mask, np.concatenate([self.graphs.members[0][graph] for graph in graphs])


@dataclasses.dataclass(kw_only=True, eq=False)
class SampledNodes(GraphData):
    """A data set whose items are nodes, each of which is the root of one tree."""

    adjacency: Adjacency

    def rows(self, items: np.ndarray, rng: np.random.Generator) -> LazyRows:
        edges = self.adjacency.starts, self.adjacency.senders, self.adjacency.edges, self.adjacency.weights
        return self.lazy_rows(items, rng, self._sample, *edges, self.graphs.labels[items])

    def _sample(self, seed: int, items: np.ndarray) -> Neighbourhoods:
        fanout = self.config.need("fanout")
        trees = self.adjacency.sample(self.graphs.nodes, items[:, None], fanout, mixed(seed, items))
        return trees._replace(labels=self.graphs.labels[items], label_mask=np.ones(len(items), bool))

    def scored(self, items: np.ndarray, rows: Any, outputs: Outputs) -> Scored:
        return self.labels_of(items), np.ones(len(items)), outputs

    def answers(self, items: np.ndarray, rows: Any, outputs: Outputs) -> list[dict[str, Any]]:
        return [
            {"id": self.id_of(item)} | found for item, found in zip(items.tolist(), self._results(outputs))
        ]


class _NodeTask(GraphTask):
    """What both ways to classify nodes share."""

    name = "node"
    defaults: ClassVar[dict[str, Any]] = dict(
        optimizer="adam", learning_rate=0.01, decay="constant", warmup=0.0, weight_decay=5e-4
    )

    def generated(self) -> Graphs:
        return data.community_graph()

    def groups(self, source: Source) -> np.ndarray | None:
        return same_nodes(source.items)

    def fit(self, source: Source, items: np.ndarray) -> Fitted:
        return Fitted(super().fit(source, items).names | {"feature_scale": source.items.feature_scale(items)})


@register
class NodeClassification(_NodeTask, WholeGraphTask):
    """The task `node`, on whole graphs."""

    keys = (*WholeGraphTask.keys, "class_weights", "fanout", *TABLE_KEYS)
    epochs = 200
    batch_size = 1
    dataset = PackedNodes

    def variant(self, config: RunConfig) -> Task:
        return self if config.fanout is None else SampledNodeClassification()

    def unused_keys(self, config: RunConfig) -> dict[str, str]:
        return dict.fromkeys(TABLE_KEYS, "a graph without fanout")

    def resolve(self, config: RunConfig) -> RunConfig:
        if config.data is None and config.pack_graphs == 1:  # an estimate for one whole graph
            config = config.with_defaults(batch_on_chip=True)
        return super().resolve(config)

    def prepare(self, source: Source, splits: Splits, fitted: Fitted) -> Dataset:
        if len(source.items) == 1:  # every step has the same batch
            source = dataclasses.replace(source, config=source.config.with_defaults(batch_on_chip=True))
        return super().prepare(source, splits, fitted)

    def for_prediction(self, config: RunConfig, names: Names) -> tuple[RunConfig, Names]:
        return super().for_prediction(config.replace(batch_on_chip=False), names)

    def label_shape(self, config: RunConfig) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((config.need("pack_nodes"),), jnp.int32)


class SampledNodeClassification(_NodeTask, SampledTask):
    """The task `node`, with a `fanout`."""

    keys = NodeClassification.keys

    def unused_keys(self, config: RunConfig) -> dict[str, str]:
        return super().unused_keys(config) | dict.fromkeys(PACK_KEYS, "sampled neighbourhoods")

    def resolve(self, config: RunConfig) -> RunConfig:
        return super().resolve(config.with_defaults(outputs=2) if config.data is None else config)

    def prepare(self, source: Source, splits: Splits, fitted: Fitted) -> Dataset:
        graphs = apply_names(source.items, fitted.names)
        source = dataclasses.replace(source, config=with_facts(source.config, outputs=len(graphs.classes)))
        config = self.shaped(source, graphs, fitted.names)
        return _sampled_nodes(graphs, config=config, splits=splits, names=fitted.names)

    def read_new(self, config: RunConfig, names: Names, source: NewInput) -> Answerable:
        config = self.within_host(self.resolve(config))
        graphs, notes = self.new_graphs(config, names, source)
        splits = {"new": np.arange(len(graphs.labels))}
        return _sampled_nodes(graphs, config=config, splits=splits, names=names, notes=notes)


def _sampled_nodes(graphs: Graphs, **fields: Any) -> SampledNodes:
    """Return the data set of the nodes of `graphs`, with these other `fields`."""
    nodes = len(graphs.node_graph)
    adjacency = Adjacency.of(
        graphs.senders, graphs.receivers, nodes, edges=graphs.edges, weights=graphs.weights
    )
    return SampledNodes(graphs=without_edges(graphs), adjacency=adjacency, **fields)
