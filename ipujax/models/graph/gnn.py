"""GCN, GAT, GIN and GraphSAGE, for classifying nodes or whole graphs, and for predicting links.

Each maps a `GraphPack`, or a stack of them, to logits: `[..., nodes, outputs]` with `level="node"`, and
`[..., graphs, outputs]` with `level="graph"`. Messages go from sender to receiver, so an undirected graph
lists each edge both ways. The layers add a node's own features themselves; graphs need no self-loops.

The same parameters map `Neighbourhoods`, with a hop for each layer, to `[rows, outputs]` for their roots.
With `level="link"` each root gets `outputs` features, and the logits `[rows, roots - 1]` are the products of
a row's first root with each of the others, plus a learned offset.
"""

import dataclasses
from collections.abc import Callable
from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ipujax.data.graphs.dataset import GraphPack
from ipujax.data.graphs.neighbourhoods import Neighbourhoods
from ipujax.models.graph.messages import Topology, Trees, rows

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


class _GCNLayer(_Convolution):
    @nn.compact
    def __call__(self, x: jax.Array, graph: Graph, scale: jax.Array) -> jax.Array:
        def mix(x: jax.Array) -> jax.Array:
            return _sum_with_own(x * scale, graph) * graph.own(scale)

        return self.add_bias(self.project_mixed(x, graph, mix))


class _SAGELayer(_Convolution):
    @nn.compact
    def __call__(self, x: jax.Array, graph: Graph) -> jax.Array:
        others = self.project_mixed(x, graph, lambda x: graph.mean_incoming(graph.at_senders(x)))
        return self.add_bias(self.project(graph.own(x), self.features, "own_kernel") + others)


class _GATLayer(_Convolution):
    heads: int
    dropout: float

    @nn.compact
    def __call__(self, x: jax.Array, graph: Graph, train: bool) -> jax.Array:
        dropout = nn.Dropout(self.dropout, deterministic=not train)
        x = self.project(x, self.heads * self.features).reshape(len(x), self.heads, self.features)
        init = nn.initializers.normal(self.features**-0.5)
        vectors = self.param("attention", init, (2, self.heads, self.features), self.param_dtype)
        sending, receiving = ((x * vector[None]).sum(-1) for vector in vectors.astype(self.dtype))

        # A softmax over each node's incoming edges and itself. Its largest term is 1, so it needs no epsilon.
        receiving = graph.own(receiving)
        own = nn.leaky_relu(graph.own(sending) + receiving, 0.2)
        edge = nn.leaky_relu(graph.at_senders(sending) + graph.at_receivers(receiving), 0.2)
        peak = jnp.maximum(jax.lax.stop_gradient(own), graph.max_incoming(jax.lax.stop_gradient(edge)))
        own = jnp.exp(own - peak)
        edge = jnp.exp(jnp.where(graph.edge_mask[:, None], edge - graph.at_receivers(peak), 0))
        total = own + graph.sum_incoming(edge)

        x = dropout(x)
        kept = dropout(own)[..., None] * graph.own(x)
        x = kept + graph.sum_incoming(dropout(edge)[..., None] * graph.at_senders(x))
        return self.add_bias((x / total[..., None]).reshape(len(x), -1))


class _GINLayer(_Convolution):
    @nn.compact
    def __call__(self, x: jax.Array, graph: Graph) -> jax.Array:
        x = self.add_bias(self.project_mixed(x, graph, lambda x: _sum_with_own(x, graph)))
        # No normalisation. The paper's, over the batch, makes a graph's output depend on its pack; a layer
        # norm erases the size of the sum, which is how GIN counts neighbours.
        dense = nn.Dense(self.features, dtype=self.dtype, param_dtype=self.param_dtype, name="output")
        return nn.relu(dense(nn.relu(x)))


class _Network(nn.Module):
    """The four networks share their options, and the way from batches to rows and back."""

    outputs: int
    level: Literal["node", "graph", "link"] = "node"
    hidden: int = 16
    layers: int = 2
    dropout: float = 0.5
    dtype: DTypeLike = "float32"
    param_dtype: DTypeLike = "float32"
    _: dataclasses.KW_ONLY
    table: tuple[int, int] | None = None  #: the shape of learned features, whose rows `Neighbourhoods` name
    directed: bool = False  #: whether a link may score otherwise than its reverse

    def __post_init__(self) -> None:
        if self.level not in ("node", "graph", "link"):
            raise ValueError(f"level must be 'node', 'graph' or 'link', not {self.level!r}")
        if min(self.outputs, self.hidden, self.layers) < 1:
            sizes = f"{self.outputs}, {self.hidden} and {self.layers}"
            raise ValueError(f"outputs, hidden and layers must be positive, not {sizes}")
        super().__post_init__()

    @nn.compact
    def __call__(self, pack: GraphPack | Neighbourhoods, train: bool = False) -> jax.Array:
        if isinstance(pack, Neighbourhoods):
            return self.sampled_logits(pack, train)
        if self.level == "link" or self.table:
            raise ValueError("links and a learned table need Neighbourhoods, not a GraphPack")
        logits = self.logits(rows(pack.nodes, self.dtype), Topology.of(pack), train)
        return logits.reshape(*pack.node_mask.shape[:-1], -1, self.outputs)

    @nn.nowrap
    def sampled_logits(self, trees: Neighbourhoods, train: bool) -> jax.Array:
        """Return the logits of each row's root, or of its links."""
        if self.level == "graph":
            raise ValueError("level 'graph' needs whole graphs in a GraphPack, not Neighbourhoods")
        if len(trees.nodes) != self.layers + 1:
            raise ValueError(f"{self.layers} layers need as many hops, not {len(trees.nodes) - 1}")
        if self.table:
            init = nn.initializers.normal(self.table[1] ** -0.5)
            table = self.param("table", init, self.table, self.param_dtype)
            x = jnp.asarray(table)[jnp.concatenate([hop.ravel() for hop in trees.nodes])].astype(self.dtype)
        else:
            x = jnp.concatenate([rows(hop, self.dtype) for hop in trees.nodes])
        x = self.logits(x, Trees(tuple(jnp.ravel(hop) for hop in trees.degrees)), train)
        if self.level == "node":
            return x
        x = x.reshape(*trees.degrees[0].shape, self.outputs)
        first = x[:, :1]
        if self.directed:
            first = nn.Dense(self.outputs, dtype=self.dtype, param_dtype=self.param_dtype, name="source")(
                first
            )
        # Unrelated nodes have a product near 0, and their odds of a link are below even.
        offset = self.param("offset", nn.initializers.constant(-1), (1,), self.param_dtype)
        return (first.astype(jnp.float32) * x[:, 1:]).sum(-1) + offset[None]

    @nn.nowrap
    def logits(self, x: jax.Array, graph: Graph, train: bool) -> jax.Array:
        """Apply the layers to the features `x` of all nodes."""
        raise NotImplementedError

    @nn.nowrap
    def is_output(self, layer: int) -> bool:
        """Return whether a layer gives the logits, as the last one does unless graphs are classified."""
        return self.level != "graph" and layer == self.layers - 1

    @nn.nowrap
    def drop(self, x: jax.Array, train: bool) -> jax.Array:
        return nn.Dropout(self.dropout, deterministic=not train)(x)

    @nn.nowrap
    def read_out(self, x: jax.Array, graph: Graph, train: bool) -> jax.Array:
        """Return the last layer's values, or for graphs apply a head to the mean of their nodes."""
        if self.level == "graph" and isinstance(graph, Topology):
            return self.head(graph.mean_nodes(x), train)
        return x

    @nn.nowrap
    def head(self, x: jax.Array, train: bool) -> jax.Array:
        dense = nn.Dense(self.outputs, dtype=self.dtype, param_dtype=self.param_dtype, name="head")
        return dense(self.drop(x, train))


class GCN(_Network):
    """Graph convolutional network (Kipf and Welling, 2017). A graph is read out by the mean of its nodes."""

    @nn.nowrap
    def logits(self, x: jax.Array, graph: Graph, train: bool) -> jax.Array:
        scale = jax.lax.rsqrt(1 + graph.degrees).astype(self.dtype)
        for i in range(self.layers):
            features = self.outputs if self.is_output(i) else self.hidden
            layer = _GCNLayer(features, self.dtype, self.param_dtype, name=f"layer_{i}")
            x = layer(self.drop(x, train) if self.level != "graph" else x, graph, scale)
            x = x if self.is_output(i) else nn.relu(x)
            scale = graph.own(scale)
            graph = graph.next_layer()
        return self.read_out(x, graph, train)


class GraphSAGE(_Network):
    """GraphSAGE (Hamilton, Ying and Leskovec, 2017) with the mean aggregator. A node's own features and its
    neighbours' have separate weights. Outputs are not normalised."""

    hidden: int = 64

    @nn.nowrap
    def logits(self, x: jax.Array, graph: Graph, train: bool) -> jax.Array:
        for i in range(self.layers):
            features = self.outputs if self.is_output(i) else self.hidden
            x = _SAGELayer(features, self.dtype, self.param_dtype, name=f"layer_{i}")(x, graph)
            x = x if self.is_output(i) else self.drop(nn.relu(x), train and self.level != "graph")
            graph = graph.next_layer()
        return self.read_out(x, graph, train)


class GAT(_Network):
    """Graph attention network (Veličković et al., 2018), with `heads` heads of `hidden` features each."""

    hidden: int = 8
    dropout: float = 0.6
    heads: int = 8

    @nn.nowrap
    def logits(self, x: jax.Array, graph: Graph, train: bool) -> jax.Array:
        # Dropping a node's few one-hot features would change what molecule it is in.
        drop_inside = train and self.level != "graph"
        for i in range(self.layers):
            features, heads = (self.outputs, 1) if self.is_output(i) else (self.hidden, self.heads)
            layer = _GATLayer(features, self.dtype, self.param_dtype, heads, self.dropout, name=f"layer_{i}")
            x = layer(self.drop(x, drop_inside), graph, drop_inside)
            x = x if self.is_output(i) else nn.elu(x)
            graph = graph.next_layer()
        return self.read_out(x, graph, train)


class GIN(_Network):
    """Graph isomorphism network (Xu et al., 2019). The head sees every layer, summed over a graph's nodes."""

    hidden: int = 32
    layers: int = 4
    dropout: float = 0.0

    @nn.nowrap
    def logits(self, x: jax.Array, graph: Graph, train: bool) -> jax.Array:
        states = []
        for i in range(self.layers):
            x = _GINLayer(self.hidden, self.dtype, self.param_dtype, name=f"layer_{i}")(x, graph)
            states.append(graph.roots(x))
            graph = graph.next_layer()
        x = jnp.concatenate(states, axis=-1)
        if self.level == "graph" and isinstance(graph, Topology):
            x = graph.sum_nodes(x)
        return self.head(x, train)
