"""One round of message passing for each graph network, over packs and sampled trees alike.

Where the graph has `edges`, a projection of an edge's features is added to the message that crosses it.
"""

from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ipujax.models.graph.messages import Topology, Trees

Graph = Topology | Trees


def _sum_with_own(x: jax.Array, graph: Graph) -> jax.Array:
    return graph.own(x) + graph.sum_incoming(graph.at_senders(x))


class _Convolution(nn.Module):
    features: int
    dtype: DTypeLike
    param_dtype: DTypeLike

    @nn.nowrap
    def project(self, x: jax.Array, features: int, name: str = "kernel") -> jax.Array:
        weight = self.param(name, nn.initializers.glorot_uniform(), (x.shape[-1], features), self.param_dtype)
        return x @ weight.astype(self.dtype)

    @nn.nowrap
    def project_edges(self, edges: jax.Array, features: int) -> jax.Array:
        return self.project(edges.astype(self.dtype), features, "edge_kernel")

    @nn.nowrap
    def project_mixed(self, x: jax.Array, graph: Graph, mix: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """Project and `mix` the nodes, in whichever order is cheaper.

        A linear `mix` commutes with the product. In trees, mixing first leaves far fewer rows to multiply. In
        a pack, projecting first makes wide inputs narrow before they move.
        """
        if isinstance(graph, Trees):
            return self.project(mix(x), self.features)
        return mix(self.project(x, self.features))

    @nn.nowrap
    def add_bias(self, x: jax.Array) -> jax.Array:
        return (
            x + self.param("bias", nn.initializers.zeros, x.shape[1:], self.param_dtype).astype(x.dtype)[None]
        )


class GCNLayer(_Convolution):
    """This layer averages a node with its neighbours, weighted by the roots of their degrees."""

    @nn.compact
    def __call__(self, x: jax.Array, graph: Graph, scale: jax.Array) -> jax.Array:
        def mix(x: jax.Array) -> jax.Array:
            return _sum_with_own(x * scale, graph) * graph.own(scale)

        x = self.project_mixed(x, graph, mix)
        if graph.edges is not None:
            edges = graph.sum_incoming(graph.edges * graph.at_senders(scale)) * graph.own(scale)
            x += self.project_edges(edges, self.features)
        return self.add_bias(x)


class SAGELayer(_Convolution):
    """This layer adds a projection of a node to another of its neighbours' mean."""

    @nn.compact
    def __call__(self, x: jax.Array, graph: Graph) -> jax.Array:
        others = self.project_mixed(x, graph, lambda x: graph.mean_incoming(graph.at_senders(x)))
        if graph.edges is not None:
            others += self.project_edges(graph.mean_incoming(graph.edges), self.features)
        return self.add_bias(self.project(graph.own(x), self.features, "own_kernel") + others)


class GATLayer(_Convolution):
    """This layer weights a node and its neighbours by attention, in several heads."""

    heads: int
    dropout: float

    @nn.compact
    def __call__(self, x: jax.Array, graph: Graph, train: bool) -> jax.Array:
        dropout = nn.Dropout(self.dropout, deterministic=not train)
        x = self.project(x, self.heads * self.features).reshape(len(x), self.heads, self.features)
        init = nn.initializers.normal(self.features**-0.5)
        vectors = self.param("attention", init, (2, self.heads, self.features), self.param_dtype)
        sending, receiving = ((x * vector[None]).sum(-1) for vector in vectors.astype(self.dtype))
        sent, along = graph.at_senders(sending), None
        if graph.edges is not None:
            along = self.project_edges(graph.edges, self.heads * self.features).reshape(-1, *x.shape[1:])
            sent += (along * vectors[:1].astype(self.dtype)).sum(-1)

        # A softmax over each node's incoming edges and itself. Its largest term is 1, so it needs no epsilon.
        receiving = graph.own(receiving)
        own = nn.leaky_relu(graph.own(sending) + receiving, 0.2)
        edge = nn.leaky_relu(sent + graph.at_receivers(receiving), 0.2)
        if graph.weights is not None:
            edge = jnp.where(graph.weights[:, None] > 0, edge, -jnp.inf)
        peak = jnp.maximum(jax.lax.stop_gradient(own), graph.max_incoming(jax.lax.stop_gradient(edge)))
        own = jnp.exp(own - peak)
        edge = jnp.exp(jnp.where(graph.edge_mask[:, None], edge - graph.at_receivers(peak), 0))
        total = own + graph.sum_incoming(edge)

        x = dropout(x)
        kept = dropout(own)[..., None] * graph.own(x)
        messages = graph.at_senders(x) if along is None else graph.at_senders(x) + along
        x = kept + graph.sum_incoming(dropout(edge)[..., None] * messages)
        return self.add_bias((x / total[..., None]).reshape(len(x), -1))


class GINLayer(_Convolution):
    """This layer applies two dense layers to the sum of a node and its neighbours.

    With features of edges, each message passes a ReLU, as in GINE (Hu et al., 2020). A plain sum would not
    say which neighbour came with which edge.
    """

    @nn.compact
    def __call__(self, x: jax.Array, graph: Graph) -> jax.Array:
        if graph.edges is None:
            x = self.project_mixed(x, graph, lambda x: _sum_with_own(x, graph))
        else:
            x = self.project(x, self.features)
            messages = nn.relu(graph.at_senders(x) + self.project_edges(graph.edges, self.features))
            x = graph.own(x) + graph.sum_incoming(messages)
        x = self.add_bias(x)
        # No normalisation. The paper's, over the batch, makes a graph's output depend on its pack; a layer
        # norm erases the size of the sum, which is how GIN counts neighbours.
        dense = nn.Dense(self.features, dtype=self.dtype, param_dtype=self.param_dtype, name="output")
        return nn.relu(dense(nn.relu(x)))
