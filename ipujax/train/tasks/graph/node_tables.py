"""Sampled nodes that have no features get a learned table, with a row for each."""

import dataclasses
from typing import Any

import numpy as np

from ipujax.data import Graphs
from ipujax.data.graphs.parts import NO_FEATURES
from ipujax.data.graphs.request import listed
from ipujax.train.config import RunConfig


def needs_table(graphs: Graphs) -> bool:
    return graphs.node_features == NO_FEATURES


def with_own_rows(graphs: Graphs) -> Graphs:
    return dataclasses.replace(graphs, nodes=np.arange(len(graphs.node_graph), dtype=np.int32))


def with_trained_rows(graphs: Graphs, config: RunConfig, names: dict[str, Any]) -> Graphs:
    """New files may list the nodes in another order, or only some of them."""
    known = names["node_ids"] or map(str, range(config.need("table_nodes")))
    row_of = {name: row for row, name in enumerate(known)}
    ids = graphs.ids or list(map(str, range(len(graphs.node_graph))))
    if unknown := [name for name in ids if name not in row_of]:
        raise ValueError(
            f"the model learned a row for each node in training, and has none for {listed(unknown)}"
        )
    return dataclasses.replace(graphs, nodes=np.array([row_of[name] for name in ids], np.int32))
