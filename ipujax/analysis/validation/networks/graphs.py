"""SchNet and Cluster-GCN, as graphcore-research/hydronet-gnn and Graphcore's TensorFlow notebook ran them."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax import ShapeDtypeStruct

import ipujax
from ipujax.analysis.validation.networks.layers import Network, Shapes
from ipujax.data import GraphPack
from ipujax.models import SchNet

_ELEMENTS = 100
_CUTOFF = 6.0  # ångströms


class PackedSchNet(Network):
    """SchNet on packed molecules, whose neighbours the IPU finds. A sample is a micro-batch of packs."""

    title = "SchNet"
    optimizer = optax.adam(1e-3)

    @nn.nowrap
    def batch(self, samples: int) -> Shapes:
        atoms, molecules = self.row.count("nodes"), self.row.count("slots")
        return (
            ShapeDtypeStruct((samples, atoms), "int32"),
            ShapeDtypeStruct((samples, atoms, 3), self.row.choice("position_dtype", ("float16", "float32"))),
            ShapeDtypeStruct((samples, molecules), "int32"),
            ShapeDtypeStruct((samples, molecules), self.dtype),
        )

    @nn.compact
    def __call__(self, *batch: jax.Array) -> jax.Array:
        elements, positions, first_atoms, energies = (x.squeeze(0) for x in batch)
        atoms, neighbours = jnp.arange(len(elements)), self.row.count("neighbours")
        molecules = jnp.zeros_like(elements).at[first_atoms[1:]].set(1).cumsum()
        distances = jnp.linalg.norm(positions[:, None] - positions, axis=-1)
        is_pair = (molecules[:, None] == molecules) & (atoms[:, None] != atoms) & (distances < _CUTOFF)
        _, senders = jax.lax.top_k(jnp.where(is_pair, -distances, -_CUTOFF), neighbours)
        pack = GraphPack(
            nodes=jax.nn.one_hot(elements, _ELEMENTS),
            senders=senders.ravel(),
            receivers=atoms.repeat(neighbours),
            node_graph=molecules,
            node_mask=jnp.ones(len(atoms), bool),
            edge_mask=jnp.ones(senders.size, bool),
            graph_ids=first_atoms,
            labels=energies[:, None],
            label_mask=energies != 0,
            positions=positions,
        )
        sizes: dict[str, Any] = {name: self.row.count(name) for name in ("hidden", "layers", "gaussians")}
        predicted = SchNet(**sizes, cutoff=_CUTOFF, dtype=self.dtype, param_dtype=self.dtype)(pack)
        return optax.squared_error(predicted, pack.labels).sum() / pack.label_mask.sum()


class ClusterGCN(Network):
    """Cluster-GCN on a padded list of edges. One sample is a batch of clusters.

    The host has already joined each node's features to the mean of its neighbours'.
    """

    title = "Cluster-GCN"
    padding_share = 0.64  # of the published run's edges, which all name one node
    optimizer = optax.adam(1e-2)
    has_metrics = True

    @nn.nowrap
    def batch(self, samples: int) -> Shapes:
        nodes, edges = self.row.count("nodes"), self.row.count("edges")
        return (
            ShapeDtypeStruct((samples, nodes, 2 * 128), self.dtype),  # ogbn-arxiv has 128 features
            ShapeDtypeStruct((samples, edges, 2), "int32"),
            ShapeDtypeStruct((samples, edges), self.dtype),
            ShapeDtypeStruct((samples, nodes), "int32"),
        )

    @nn.compact
    def __call__(self, *batch: jax.Array) -> tuple[jax.Array, Any]:
        x, edges, weights, labels = (x.squeeze(0) for x in batch)
        nodes, targets, sources = len(x), edges[:, 0], edges[:, 1]
        weights *= jnp.reciprocal(jax.ops.segment_sum(weights, targets, nodes).clip(1))[targets]
        for _ in range(self.row.count("layers") - 1):
            x = self.dense(self.dropout(x, 0.4), self.row.count("hidden"), bias=False)
            x = nn.relu(self.layer_norm(x))
            with ipujax.skewed_indices(self.padding_share):
                x = jnp.hstack([jax.ops.segment_sum(weights[:, None] * x[sources], targets, nodes), x])
        logits = self.dense(self.dropout(x, 0.4), self.row.count("classes"), bias=False).astype(jnp.float32)
        is_labelled = labels >= 0
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels.clip(0))
        return losses.mean(where=is_labelled), _scores(logits, labels, is_labelled)


def _scores(logits: jax.Array, labels: jax.Array, is_labelled: jax.Array) -> dict[str, jax.Array]:
    """Return the accuracy and the counts behind an F1 score, which the run worked out on the IPU."""
    guesses, classes = nn.softmax(logits).argmax(-1), jnp.arange(logits.shape[-1])
    is_guessed = (guesses[:, None] == classes) & is_labelled[:, None]
    is_true = labels[:, None] == classes
    return {
        "accuracy": jnp.mean(guesses == labels, where=is_labelled),
        "hits": jnp.sum(is_guessed & is_true, 0, jnp.float32),
        "false alarms": jnp.sum(is_guessed & ~is_true, 0, jnp.float32),
        "misses": jnp.sum(~is_guessed & is_true, 0, jnp.float32),
    }
