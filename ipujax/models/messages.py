"""Message passing over packs of graphs, written once for every graph network.

Stacked packs are joined into one graph of disjoint parts, so that a layer is one plain gather and one plain
scatter however many packs there are. Masks are applied where values are summed, and nowhere else: padding
may hold any finite number, and reaches no real node or graph.
"""

import math
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ipujax.data.graphs import GraphPack


def _masked(mask: jax.Array, x: jax.Array, fill: float = 0) -> jax.Array:
    return jnp.where(jnp.expand_dims(mask, range(1, x.ndim)), x, fill)


class Topology(NamedTuple):
    """The indices and masks of all packs, numbered as one graph."""

    senders: jax.Array
    receivers: jax.Array
    edge_mask: jax.Array
    node_graph: jax.Array
    node_mask: jax.Array
    graphs: int

    @classmethod
    def of(cls, pack: GraphPack) -> Self:
        """From one pack, or from packs stacked on leading axes."""
        *stack, nodes = pack.node_mask.shape
        packs, graphs = math.prod(stack), pack.graph_ids.shape[-1]

        def joined(index: jax.Array, stride: int) -> jax.Array:
            if packs == 1:
                return jnp.ravel(index)
            return jnp.ravel(index.reshape(packs, -1) + stride * jnp.arange(packs)[:, None])

        return cls(
            joined(pack.senders, nodes),
            joined(pack.receivers, nodes),
            jnp.ravel(pack.edge_mask),
            joined(pack.node_graph, graphs),
            jnp.ravel(pack.node_mask),
            packs * graphs,
        )

    def sum_incoming(self, messages: jax.Array) -> jax.Array:
        """For each node, the sum of the messages on the edges that end at it."""
        return jax.ops.segment_sum(_masked(self.edge_mask, messages), self.receivers, len(self.node_mask))

    def max_incoming(self, messages: jax.Array) -> jax.Array:
        """For each node, the largest message on the edges that end at it; -inf if there is none."""
        messages = _masked(self.edge_mask, messages, -jnp.inf)
        return jax.ops.segment_max(messages, self.receivers, len(self.node_mask))

    def sum_nodes(self, x: jax.Array) -> jax.Array:
        """For each graph, the sum over its nodes."""
        return jax.ops.segment_sum(_masked(self.node_mask, x), self.node_graph, self.graphs)

    def mean_nodes(self, x: jax.Array) -> jax.Array:
        """For each graph, the mean over its nodes. Summed in float32: float16 cannot count past 2,048."""
        count = self.sum_nodes(jnp.ones((len(x), 1), jnp.float32))
        return (self.sum_nodes(x.astype(jnp.float32)) / jnp.maximum(count, 1)).astype(x.dtype)


def rows(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """A feature array of any stack of packs as one matrix."""
    return jnp.asarray(x, dtype).reshape(-1, x.shape[-1])
