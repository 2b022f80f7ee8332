"""GCN, GAT and GIN, for classifying nodes or whole graphs.

Each maps a `GraphPack`, or a stack of them, to logits: `[..., nodes, outputs]` with `level="node"`, and
`[..., graphs, outputs]` with `level="graph"`. Messages go from sender to receiver, so an undirected graph
lists each edge both ways. The layers add a node's own features themselves; graphs need no self-loops.
"""

from typing import Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ipujax.data.graphs import GraphPack
from ipujax.models.messages import Topology, rows


class _Convolution(nn.Module):
    features: int
    dtype: DTypeLike
    param_dtype: DTypeLike

    @nn.nowrap
    def project(self, x: jax.Array, features: int) -> jax.Array:
        weight = self.param(
            "kernel", nn.initializers.glorot_uniform(), (x.shape[-1], features), self.param_dtype
        )
        return x @ weight.astype(self.dtype)

    @nn.nowrap
    def add_bias(self, x: jax.Array) -> jax.Array:
        return (
            x + self.param("bias", nn.initializers.zeros, x.shape[1:], self.param_dtype).astype(x.dtype)[None]
        )


class _GCNLayer(_Convolution):
    @nn.compact
    def __call__(self, x: jax.Array, graph: Topology, scale: jax.Array) -> jax.Array:
        x = self.project(x, self.features) * scale
        return self.add_bias((x + graph.sum_incoming(x[graph.senders])) * scale)


class _GATLayer(_Convolution):
    heads: int
    dropout: float

    @nn.compact
    def __call__(self, x: jax.Array, graph: Topology, train: bool) -> jax.Array:
        dropout = nn.Dropout(self.dropout, deterministic=not train)
        x = self.project(x, self.heads * self.features).reshape(len(x), self.heads, self.features)
        init = nn.initializers.normal(self.features**-0.5)
        vectors = self.param("attention", init, (2, self.heads, self.features), self.param_dtype)
        sending, receiving = ((x * vector[None]).sum(-1) for vector in vectors.astype(self.dtype))

        # A softmax over each node's incoming edges and itself. Its largest term is 1, so it needs no epsilon.
        own = nn.leaky_relu(sending + receiving, 0.2)
        edge = nn.leaky_relu(sending[graph.senders] + receiving[graph.receivers], 0.2)
        peak = jnp.maximum(jax.lax.stop_gradient(own), graph.max_incoming(jax.lax.stop_gradient(edge)))
        own = jnp.exp(own - peak)
        edge = jnp.exp(jnp.where(graph.edge_mask[:, None], edge - peak[graph.receivers], 0))
        total = own + graph.sum_incoming(edge)

        x = dropout(x)
        x = dropout(own)[..., None] * x + graph.sum_incoming(dropout(edge)[..., None] * x[graph.senders])
        return self.add_bias((x / total[..., None]).reshape(len(x), -1))


class _GINLayer(_Convolution):
    @nn.compact
    def __call__(self, x: jax.Array, graph: Topology) -> jax.Array:
        # The perceptron's first product commutes with the sum, and makes wide inputs narrow before they move.
        x = self.project(x, self.features)
        x = self.add_bias(x + graph.sum_incoming(x[graph.senders]))
        # No normalisation. The paper's, over the batch, makes a graph's output depend on its pack; a layer
        # norm erases the size of the sum, which is how GIN counts neighbours.
        dense = nn.Dense(self.features, dtype=self.dtype, param_dtype=self.param_dtype, name="output")
        return nn.relu(dense(nn.relu(x)))


class _Network(nn.Module):
    """What the three share: their options, and the way from packs to rows and back."""

    outputs: int
    level: Literal["node", "graph"] = "node"
    hidden: int = 16
    layers: int = 2
    dropout: float = 0.5
    dtype: DTypeLike = "float32"
    param_dtype: DTypeLike = "float32"

    def __post_init__(self) -> None:
        if self.level not in ("node", "graph"):
            raise ValueError(f"level must be 'node' or 'graph', not {self.level!r}")
        if min(self.outputs, self.hidden, self.layers) < 1:
            sizes = f"{self.outputs}, {self.hidden} and {self.layers}"
            raise ValueError(f"outputs, hidden and layers must be positive, not {sizes}")
        super().__post_init__()

    @nn.compact
    def __call__(self, pack: GraphPack, train: bool = False) -> jax.Array:
        logits = self.logits(rows(pack.nodes, self.dtype), Topology.of(pack), train)
        return logits.reshape(*pack.node_mask.shape[:-1], -1, self.outputs)

    @nn.nowrap
    def logits(self, x: jax.Array, graph: Topology, train: bool) -> jax.Array:
        raise NotImplementedError

    @nn.nowrap
    def is_output(self, layer: int) -> bool:
        """Whether a layer gives the logits itself, as the last one does when nodes are classified."""
        return self.level == "node" and layer == self.layers - 1

    @nn.nowrap
    def drop(self, x: jax.Array, train: bool) -> jax.Array:
        return nn.Dropout(self.dropout, deterministic=not train)(x)

    @nn.nowrap
    def head(self, x: jax.Array, train: bool) -> jax.Array:
        dense = nn.Dense(self.outputs, dtype=self.dtype, param_dtype=self.param_dtype, name="head")
        return dense(self.drop(x, train))


class GCN(_Network):
    """Graph convolutional network (Kipf and Welling, 2017). A graph is read out by the mean of its nodes."""

    @nn.nowrap
    def logits(self, x: jax.Array, graph: Topology, train: bool) -> jax.Array:
        degree = 1 + graph.sum_incoming(jnp.ones((len(graph.senders), 1), jnp.float32))
        scale = jax.lax.rsqrt(degree).astype(self.dtype)
        for i in range(self.layers):
            features = self.outputs if self.is_output(i) else self.hidden
            layer = _GCNLayer(features, self.dtype, self.param_dtype, name=f"layer_{i}")
            x = layer(self.drop(x, train) if self.level == "node" else x, graph, scale)
            x = x if self.is_output(i) else nn.relu(x)
        return x if self.level == "node" else self.head(graph.mean_nodes(x), train)


class GAT(_Network):
    """Graph attention network (Veličković et al., 2018), with `heads` heads of `hidden` features each."""

    hidden: int = 8
    dropout: float = 0.6
    heads: int = 8

    @nn.nowrap
    def logits(self, x: jax.Array, graph: Topology, train: bool) -> jax.Array:
        # Dropping a node's few one-hot features would change what molecule it is in.
        drop_inside = train and self.level == "node"
        for i in range(self.layers):
            features, heads = (self.outputs, 1) if self.is_output(i) else (self.hidden, self.heads)
            layer = _GATLayer(features, self.dtype, self.param_dtype, heads, self.dropout, name=f"layer_{i}")
            x = layer(self.drop(x, drop_inside), graph, drop_inside)
            x = x if self.is_output(i) else nn.elu(x)
        return x if self.level == "node" else self.head(graph.mean_nodes(x), train)


class GIN(_Network):
    """Graph isomorphism network (Xu et al., 2019). The head sees every layer, summed over a graph's nodes."""

    hidden: int = 32
    layers: int = 4
    dropout: float = 0.0

    @nn.nowrap
    def logits(self, x: jax.Array, graph: Topology, train: bool) -> jax.Array:
        states = []
        for i in range(self.layers):
            x = _GINLayer(self.hidden, self.dtype, self.param_dtype, name=f"layer_{i}")(x, graph)
            states.append(x)
        x = jnp.concatenate(states, axis=-1)
        return self.head(x if self.level == "node" else graph.sum_nodes(x), train)
