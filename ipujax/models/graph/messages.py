"""Message passing over packs of graphs and over sampled trees, written once for every graph network.

Stacked packs are joined into one graph of disjoint parts, so that a layer is one plain gather and one plain
scatter however many packs there are. Masks are applied where values are summed, and nowhere else: padding
may hold any finite number, and reaches no real node or graph.

A layer reads all the nodes and gives values for the receivers. In a pack those are the same. In trees the
last hop receives nothing, so each layer has one hop less than the one before.

An edge of weight 2 counts as two edges, in every sum, mean and degree.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ipujax import skewed_indices
from ipujax.data.graphs.dataset import GraphPack
from ipujax.data.graphs.neighbourhoods import Neighbourhoods

_PADDING_SHARE = 0.1  # [assumed] of a pack for several graphs. All its padding names the first node or graph
_LEAST_WEIGHT = 1e-12  # that a mean divides by


def _masked(mask: jax.Array, x: jax.Array, fill: float = 0) -> jax.Array:
    return jnp.where(jnp.expand_dims(mask, range(mask.ndim, x.ndim)), x, fill)


def _weighted(weights: jax.Array | None, x: jax.Array) -> jax.Array:
    return x if weights is None else x * jnp.expand_dims(weights.astype(x.dtype), range(1, x.ndim))


class Topology(NamedTuple):
    """The indices and masks of all packs, numbered as one graph."""

    senders: jax.Array
    receivers: jax.Array
    edge_mask: jax.Array
    node_graph: jax.Array
    node_mask: jax.Array
    graphs: int
    skew: float  # the share of all indices that name one row
    edges: jax.Array | None = None  # the features of each edge
    weights: jax.Array | None = None

    @classmethod
    def of(cls, pack: GraphPack) -> Self:
        """Join one pack, or packs stacked on leading axes, into one graph."""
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
            _PADDING_SHARE / packs if graphs > 1 else 0,
            None if pack.edges is None else pack.edges.reshape(-1, pack.edges.shape[-1]),
            None if pack.weights is None else jnp.ravel(pack.weights),
        )

    @property
    def degrees(self) -> jax.Array:
        """The number of edges that end at each node, as float32 `[nodes, 1]`."""
        return self.sum_incoming(jnp.ones((len(self.senders), 1), jnp.float32))

    def next_layer(self) -> Self:
        """Return the graph that the next layer reads."""
        return self

    def own(self, x: jax.Array) -> jax.Array:
        """Select the receivers' values from those of all nodes."""
        return x

    def roots(self, x: jax.Array) -> jax.Array:
        """Select the values of the nodes that get an output."""
        return x

    def at_senders(self, x: jax.Array) -> jax.Array:
        """Gather each edge's sender from the values of all nodes."""
        with skewed_indices(self.skew):
            return x[self.senders]

    def at_receivers(self, x: jax.Array) -> jax.Array:
        """Gather each edge's receiver from the values of the receivers."""
        with skewed_indices(self.skew):
            return x[self.receivers]

    def mean_incoming(self, messages: jax.Array) -> jax.Array:
        """Average the messages on the edges that end at each node. A node with none gets 0."""
        total = self.sum_incoming(messages.astype(jnp.float32))
        least = 1 if self.weights is None else _LEAST_WEIGHT
        return (total / jnp.maximum(self.degrees, least)).astype(messages.dtype)

    def sum_incoming(self, messages: jax.Array) -> jax.Array:
        """Sum the messages on the edges that end at each node."""
        messages = _masked(self.edge_mask, _weighted(self.weights, messages))
        with skewed_indices(self.skew):
            return jax.ops.segment_sum(messages, self.receivers, len(self.node_mask))

    def max_incoming(self, messages: jax.Array) -> jax.Array:
        """Return the largest message that each node receives, or -inf if there is none."""
        messages = _masked(self.edge_mask, messages, -jnp.inf)
        with skewed_indices(self.skew):
            return jax.ops.segment_max(messages, self.receivers, len(self.node_mask))

    def sum_nodes(self, x: jax.Array) -> jax.Array:
        """Sum over the nodes of each graph."""
        with skewed_indices(self.skew):
            return jax.ops.segment_sum(_masked(self.node_mask, x), self.node_graph, self.graphs)

    def mean_nodes(self, x: jax.Array) -> jax.Array:
        """Average over the nodes of each graph, in float32, since float16 cannot count past 2,048."""
        count = self.sum_nodes(jnp.ones((len(x), 1), jnp.float32))
        return (self.sum_nodes(x.astype(jnp.float32)) / jnp.maximum(count, 1)).astype(x.dtype)


class Trees(NamedTuple):
    """Trees do for sampled neighbourhoods what `Topology` does for packs. Nodes lie hop after hop.

    A sum over the sampled edges is scaled up to the node's degree. It is then an unbiased estimate of the sum
    in the whole graph, and equal to it where the fan-out covers the degree.
    """

    hop_degrees: tuple[jax.Array, ...]
    edges: jax.Array | None = None  # the features of the edge from each node but a root
    weights: jax.Array | None = None
    weighted_degrees: tuple[jax.Array, ...] = ()

    @classmethod
    def of(cls, trees: Neighbourhoods) -> Self:
        """Join the trees of all rows."""
        edges = [hop.reshape(-1, hop.shape[-1]) for hop in trees.edges]
        return cls(
            tuple(map(jnp.ravel, trees.degrees)),
            jnp.concatenate(edges) if edges else None,
            jnp.concatenate([hop.ravel() for hop in trees.weights]) if trees.weights else None,
            tuple(map(jnp.ravel, trees.weighted_degrees)),
        )

    @property
    def degrees(self) -> jax.Array:
        return jnp.concatenate(self.weighted_degrees or self.hop_degrees).astype(jnp.float32)[:, None]

    @property
    def edge_mask(self) -> jax.Array:
        return jnp.concatenate([_filled(degrees, slots).ravel() for degrees, slots in self._hops()])

    def next_layer(self) -> "Trees":
        edges, weights = (None if x is None else self.own(x) for x in (self.edges, self.weights))
        return Trees(self.hop_degrees[:-1], edges, weights, self.weighted_degrees[:-1])

    def own(self, x: jax.Array) -> jax.Array:
        return x[: -len(self.hop_degrees[-1])]

    def roots(self, x: jax.Array) -> jax.Array:
        return x[: len(self.hop_degrees[0])]

    def at_senders(self, x: jax.Array) -> jax.Array:
        return x[len(self.hop_degrees[0]) :]

    def at_receivers(self, x: jax.Array) -> jax.Array:
        hops = zip(_cut(x, self.hop_degrees[:-1]), self._hops())
        return jnp.concatenate([jnp.repeat(values, slots, axis=0) for values, (_, slots) in hops])

    def mean_incoming(self, messages: jax.Array) -> jax.Array:
        if self.weights is None:
            return self._scaled_sums(messages, jnp.ones_like)
        total = self.sum_incoming(messages.astype(jnp.float32))
        weight = self.sum_incoming(jnp.ones((len(messages), 1), jnp.float32))
        return (total / jnp.maximum(weight, _LEAST_WEIGHT)).astype(messages.dtype)

    def sum_incoming(self, messages: jax.Array) -> jax.Array:
        return self._scaled_sums(_weighted(self.weights, messages), lambda degrees: degrees)

    def max_incoming(self, messages: jax.Array) -> jax.Array:
        return jnp.concatenate([hop.max(1) for hop in self._by_receiver(messages, -jnp.inf)])

    def _hops(self) -> list[tuple[jax.Array, int]]:
        """Return the degrees of each hop that receives, and its fan-out."""
        return [(near, len(far) // len(near)) for near, far in itertools.pairwise(self.hop_degrees)]

    def _by_receiver(self, messages: jax.Array, fill: float) -> Iterator[jax.Array]:
        for values, (degrees, slots) in zip(_cut(messages, self.hop_degrees[1:]), self._hops()):
            grouped = values.reshape(len(degrees), slots, *values.shape[1:])
            yield _masked(_filled(degrees, slots), grouped, fill)

    def _scaled_sums(self, messages: jax.Array, times: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """Return the mean of each receiver's messages, `times` a function of its degree."""
        sums = []
        for values, (degrees, slots) in zip(self._by_receiver(messages, 0), self._hops()):
            scale = (times(degrees) / jnp.clip(degrees, 1, slots)).astype(values.dtype)
            sums.append(values.sum(1) * jnp.expand_dims(scale, range(1, messages.ndim)))
        return jnp.concatenate(sums)


def _filled(degrees: jax.Array, slots: int) -> jax.Array:
    return jnp.arange(slots)[None] < degrees[:, None]


def _cut(x: jax.Array, hops: Sequence[jax.Array]) -> list[jax.Array]:
    bounds = itertools.accumulate(map(len, hops), initial=0)
    return [x[first:stop] for first, stop in itertools.pairwise(bounds)]


def rows(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """Flatten the features of any stack of packs into one matrix."""
    return jnp.asarray(x, dtype).reshape(-1, x.shape[-1])
