"""What the tasks share whose row is a few sampled trees, drawn when their batch is wanted."""

import dataclasses
from typing import Any

import numpy as np
from scipy import sparse

from ipujax.data import Graphs, Neighbourhoods
from ipujax.data.files import MAX_ARRAY_BYTES
from ipujax.train.config import RunConfig, nodes_by_hop
from ipujax.train.tasks.datasets import Names, Source, with_facts
from ipujax.train.tasks.graph.base import GraphTask
from ipujax.train.tasks.graph.names import needs_table
from ipujax.train.tasks.task import batch_arrays

TABLE_KEYS = ("table_nodes", "table_width")
_MOST_ROWS = 512
_USUAL_BATCH_BYTES = 2**26  # a default batch halves until its features take no more


class SampledTask(GraphTask):
    """A task on sampled neighbourhoods."""

    keys = (*GraphTask.keys, "fanout", *TABLE_KEYS)
    learns_table = True

    def roots(self, config: RunConfig) -> int:
        """Return the number of trees in a row."""
        return 1

    def unused_keys(self, config: RunConfig) -> dict[str, str]:
        unused = dict.fromkeys(TABLE_KEYS, "nodes that have features") if config.node_features else {}
        return unused | {"batch_on_chip": "sampled neighbourhoods"}

    def resolve(self, config: RunConfig) -> RunConfig:
        hops = len(config.need("fanout"))
        if config.layers not in (None, hops):
            raise ValueError(f"layers is {config.layers}, so fanout needs as many numbers, and it has {hops}")
        config = config.replace(batch_on_chip=None)  # no batch is like the last
        if config.has_table:  # L2 would wipe out the rows that a batch leaves alone
            config = config.with_defaults(table_width=32, optimizer="adamw", learning_rate=0.01)
        elif config.data is None:  # an estimate from the fan-out alone
            config = config.with_defaults(node_features=64)
        return super().resolve(config.with_defaults(layers=hops, decay="linear"))

    def usual_batch_size(self, config: RunConfig) -> int:
        rows = max(_USUAL_BATCH_BYTES // self._row_bytes(config), 1)
        return min(2 ** (rows.bit_length() - 1), _MOST_ROWS)

    def batch_shapes(self, config: RunConfig, rows: int) -> Any:
        ints, floats, flags = batch_arrays(rows)
        counts = nodes_by_hop(config.need("fanout"), self.roots(config))
        nodes = (ints(n) if config.has_table else floats(n, config.need("node_features")) for n in counts)
        trees = Neighbourhoods(tuple(nodes), tuple(map(ints, counts)), labels=ints(), label_mask=flags())
        if config.edge_features:
            trees = trees._replace(edges=tuple(floats(n, config.edge_features) for n in counts[1:]))
        if config.edge_weights:
            totals = tuple(map(floats, counts))
            trees = trees._replace(weights=totals[1:], weighted_degrees=totals)
        return trees

    def shaped(self, source: Source, graphs: Graphs, names: Names) -> RunConfig:
        """Resolve the configuration for sampling from these graphs, with enough epochs for the items."""
        config = source.config
        if not needs_table(graphs):
            config = with_facts(config, node_features=graphs.nodes.shape[1])
        elif config.node_features not in (None, 1):
            raise ValueError(
                f"node_features is {config.node_features}, but the data has none; set table_width"
            )
        else:
            rows = len(names["node_ids"]) or len(graphs.node_graph)
            config = with_facts(config.replace(node_features=None), table_nodes=rows)
        config = self.with_enough_epochs(config, len(source.splits["train"]))
        return self.within_host(self.resolve(config))

    def within_host(self, config: RunConfig) -> RunConfig:
        """Return the configuration, unless one batch would be too large for the host."""
        if (batch_bytes := config.need("batch_size") * self._row_bytes(config)) > MAX_ARRAY_BYTES:
            raise ValueError(
                f"the features of a sampled batch would take {batch_bytes:,} bytes, and the limit is "
                f"{MAX_ARRAY_BYTES:,}. Lower batch_size or fanout"
            )
        return config

    def _row_bytes(self, config: RunConfig) -> int:
        width = config.table_width if config.has_table else config.node_features
        nodes = sum(nodes_by_hop(config.need("fanout"), self.roots(config)))
        return 4 * nodes * ((width or 1) + (config.edge_features or 0))


def without_edges(graphs: Graphs) -> Graphs:
    """Free the lists of edges, and lay the features out row by row so that no batch copies them all."""
    none = np.zeros(0, np.int32)
    nodes = graphs.nodes if sparse.issparse(graphs.nodes) else np.ascontiguousarray(graphs.nodes)
    return dataclasses.replace(graphs, nodes=nodes, senders=none, receivers=none, edges=None, weights=None)
