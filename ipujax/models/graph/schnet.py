"""SchNet (Schütt et al., 2018): continuous-filter convolutions that predict a property of a molecule.

An edge's filter is a function of its length, spread over Gaussians, and of its features if it has any. With
no positions the features alone are used, so bond graphs work as well as geometries.
"""

import functools
import math
from typing import TYPE_CHECKING

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from ipujax.data.graphs.dataset import GraphPack
from ipujax.models.graph.messages import Topology, rows
from ipujax.models.registry import Family, register

if TYPE_CHECKING:
    from ipujax.train import RunConfig


def _shifted_softplus(x: jax.Array) -> jax.Array:
    return nn.softplus(x) - math.log(2)


class _Interaction(nn.Module):
    dtype: DTypeLike
    param_dtype: DTypeLike

    @nn.compact
    def __call__(
        self, x: jax.Array, graph: Topology, edges: jax.Array, envelope: jax.Array | float
    ) -> jax.Array:
        dense = functools.partial(nn.Dense, x.shape[-1], dtype=self.dtype, param_dtype=self.param_dtype)
        filters = dense(name="filter_out")(_shifted_softplus(dense(name="filter_in")(edges))) * envelope
        messages = dense(use_bias=False, name="message")(x)[graph.senders] * filters
        update = _shifted_softplus(dense(name="update_in")(graph.sum_incoming(messages)))
        return x + dense(name="update_out")(update)


class SchNet(nn.Module):
    """SchNet maps a `GraphPack`, or a stack of them, to sums over atoms, `[..., graphs, outputs]`.

    `cutoff` is in the unit of the positions, usually ångströms. Longer edges carry no message.
    """

    outputs: int = 1
    hidden: int = 100
    layers: int = 4
    gaussians: int = 25
    cutoff: float = 6.0
    dtype: DTypeLike = "float32"
    param_dtype: DTypeLike = "float32"

    @nn.compact
    def __call__(self, pack: GraphPack, train: bool = False) -> jax.Array:
        del train  # SchNet has no dropout.
        dense = functools.partial(nn.Dense, dtype=self.dtype, param_dtype=self.param_dtype)
        graph = Topology.of(pack)
        edges, envelope = self._describe_edges(pack, graph)
        x = dense(self.hidden, use_bias=False, name="embedding")(rows(pack.nodes, self.dtype))
        for i in range(self.layers):
            x = _Interaction(self.dtype, self.param_dtype, name=f"layer_{i}")(x, graph, edges, envelope)
        x = _shifted_softplus(dense(max(self.hidden // 2, 1), name="head_in")(x))
        per_graph = graph.sum_nodes(dense(self.outputs, name="head_out")(x))
        return per_graph.reshape(*pack.graph_ids.shape, self.outputs)

    def _describe_edges(self, pack: GraphPack, graph: Topology) -> tuple[jax.Array, jax.Array | float]:
        """Return the input of the filters, and a weight that falls smoothly to zero at the cutoff."""
        features = [] if pack.edges is None else [rows(pack.edges, self.dtype)]
        if pack.positions is None:
            if not features:
                raise ValueError(
                    "SchNet needs node positions or edge features, and these graphs have neither"
                )
            return features[0], 1.0
        # Geometry stays in float32: a distance is a small difference of larger coordinates.
        positions = rows(pack.positions, jnp.float32)
        squared = jnp.square(positions[graph.senders] - positions[graph.receivers]).sum(-1, keepdims=True)
        # The floor keeps forces, the gradient by position, finite on padding edges of length 0.
        distance = jnp.sqrt(jnp.maximum(squared, 1e-12))
        spacing = self.cutoff / max(self.gaussians - 1, 1)
        basis = jnp.exp(
            -0.5 * jnp.square(distance / spacing - jnp.arange(self.gaussians, dtype=jnp.float32)[None])
        )
        envelope = 0.5 + 0.5 * jnp.cos(jnp.pi * jnp.minimum(distance / self.cutoff, 1))
        return jnp.concatenate([basis.astype(self.dtype), *features], axis=-1), envelope.astype(self.dtype)


class _SchNetFamily(Family):
    def build(self, config: "RunConfig") -> nn.Module:
        return SchNet(
            config.need("outputs"), config.need("hidden"), config.need("layers"), dtype=self.dtype(config)
        )


register(
    _SchNetFamily(
        name="SchNet",
        inputs="graph",
        tasks=("regression", "graph", "multilabel"),
        presets={"schnet": dict(layers=4, hidden=100, edge_features=0, positions=True)},
    )
)
