"""What the tasks share whose row is a pack of whole graphs."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipujax import data
from ipujax.data import GraphPack, Graphs, PackSize
from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import (
    Answerable,
    Dataset,
    Fitted,
    Names,
    Outputs,
    Scored,
    Source,
    with_facts,
)
from ipujax.train.tasks.duplicates import same_graphs
from ipujax.train.tasks.graph.base import GraphData, GraphTask
from ipujax.train.tasks.graph.names import apply_names
from ipujax.train.tasks.holdout import Splits
from ipujax.train.tasks.registry import task_of
from ipujax.train.tasks.task import NewInput, batch_arrays

MOLECULE_KEYS = ("smiles_column", "feature_columns")
PACK_KEYS = ("pack_graphs", "pack_nodes", "pack_edges")
_GRAPHS_PER_PACK = 8


@dataclasses.dataclass(kw_only=True, eq=False)
class PackedGraphs(GraphData):
    """A row is a pack of whole graphs, and each epoch packs afresh."""

    def rows(self, items: np.ndarray, rng: np.random.Generator) -> Any:
        config = self.config
        size = PackSize(config.need("pack_nodes"), config.need("pack_edges"), config.need("pack_graphs"))
        return data.pack_graphs(self.graphs, size, items)

    def scored(self, items: np.ndarray, rows: Any, outputs: Outputs) -> Scored:
        return *task_of(self.config).targets(rows), outputs

    def answers(self, items: np.ndarray, rows: Any, outputs: Outputs) -> list[dict[str, Any]]:
        is_item, packed = self._packed_items(rows)
        by_item = dict(zip(packed.tolist(), self._results({name: x[is_item] for name, x in outputs.items()})))
        return [{"id": self.id_of(item)} | by_item[item] for item in items.tolist()]

    def _packed_items(self, rows: GraphPack) -> tuple[np.ndarray, np.ndarray]:
        """Return which places of the outputs are not padding, and the item at each of those."""
        return rows.graph_ids >= 0, rows.graph_ids[rows.graph_ids >= 0]


class WholeGraphTask(GraphTask):
    """A task on whole graphs. As it stands, each graph has a class."""

    keys = (*GraphTask.keys, "outputs", "split", *PACK_KEYS)
    batch_size = 4
    dataset: type[PackedGraphs] = PackedGraphs

    def label_shape(self, config: RunConfig) -> jax.ShapeDtypeStruct:
        """Return the shape of the labels in one pack."""
        return jax.ShapeDtypeStruct((config.need("pack_graphs"),), jnp.int32)

    def batch_shapes(self, config: RunConfig, rows: int) -> Any:
        ints, floats, flags = batch_arrays(rows)
        nodes, edges, graphs = (config.need(f"pack_{name}") for name in ("nodes", "edges", "graphs"))
        features, labels = config.need("node_features"), self.label_shape(config)
        return GraphPack(
            nodes=floats(nodes, features),
            senders=ints(edges),
            receivers=ints(edges),
            node_graph=ints(nodes),
            node_mask=flags(nodes),
            edge_mask=flags(edges),
            graph_ids=ints(graphs),
            labels=labels.update(shape=(rows, *labels.shape)),
            label_mask=flags(labels.shape[0]),
            edges=floats(edges, config.edge_features) if config.edge_features else None,
            positions=floats(nodes, 3) if config.positions else None,
            weights=floats(edges) if config.edge_weights else None,
        )

    def groups(self, source: Source) -> np.ndarray | None:
        return same_graphs(source.items) if source.items.molecules is None else source.items.molecules

    def prepare(self, source: Source, splits: Splits, fitted: Fitted) -> Dataset:
        graphs = apply_names(source.items, fitted.names)
        config = with_facts(source.config, outputs=len(graphs.classes), node_features=graphs.nodes.shape[1])
        config = self.resolve(_with_pack_size(config, graphs))
        return self.dataset(config=config, splits=splits, names=fitted.names, graphs=graphs)

    def read_new(self, config: RunConfig, names: Names, source: NewInput) -> Answerable:
        config = self.resolve(config)
        graphs, notes = self.new_graphs(config, names, source)
        config = _with_pack_size(config.replace(pack_nodes=None, pack_edges=None), graphs)
        splits = {"new": np.arange(len(graphs.labels))}
        return self.dataset(config=config, splits=splits, names=names, notes=notes, graphs=graphs)


def _with_pack_size(config: RunConfig, graphs: Graphs) -> RunConfig:
    size = data.pack_size(graphs, config.pack_graphs or _GRAPHS_PER_PACK)
    config = config.with_defaults(pack_nodes=size.nodes, pack_edges=size.edges, pack_graphs=size.graphs)
    for key, counts in {"pack_nodes": graphs.node_counts, "pack_edges": graphs.edge_counts}.items():
        if counts.max() > config.need(key):
            raise ValueError(f"{key} is {config.need(key)}, but graph {counts.argmax()} needs {counts.max()}")
    return config
