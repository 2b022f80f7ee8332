"""DLRM (Naumov et al., 2019) on Criteo, with the compressed embeddings of graphcore-research/notebooks."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import ShapeDtypeStruct

from ipujax.analysis.validation.networks.layers import Network, Shapes

_NUMBERS, _CATEGORIES, _WIDTH = 13, 26, 128
# Criteo's larger tables are hashed down to 5,000 rows.
_HASHED_ROWS = (*[5000] * 15, 2209, 1543, 976, 155, 108, 63, 36, 14, 10, 4, 3)
_SHARED_ROWS, _PARTS, _PRIME = 312_500, 4, 1_000_000_007


class DLRM(Network):
    """DLRM with all its embeddings on every replica. For inference it returns the chance of a click."""

    title = "DLRM"
    optimizer = optax.sgd(1.0)

    @nn.nowrap
    def batch(self, samples: int) -> Shapes:
        return (
            ShapeDtypeStruct((samples, _NUMBERS), self.dtype),
            ShapeDtypeStruct((samples, _CATEGORIES), "int32"),
            ShapeDtypeStruct((samples, 1), self.dtype),
        )

    @nn.compact
    def __call__(self, numbers: jax.Array, categories: jax.Array, clicks: jax.Array) -> jax.Array:
        bottom = self._mlp(numbers, 512, 256, _WIDTH)
        vectors = jnp.hstack([bottom[:, None], self._embedded(categories)])
        products = jnp.einsum("bif,bjf->bij", vectors, vectors)
        pairs = products[:, *np.triu_indices(_CATEGORIES + 1, 1)]
        logits = self.dense(self._mlp(jnp.hstack([bottom, pairs]), 1024, 1024, 512, 256), 1)
        if self.row.text("task").lower() == "inference":
            return nn.sigmoid(logits)
        return optax.sigmoid_binary_cross_entropy(logits, clicks).mean()

    @nn.nowrap
    def _mlp(self, x: jax.Array, *widths: int) -> jax.Array:
        for width in widths:
            x = nn.relu(self.dense(x, width))
        return x

    @nn.nowrap
    def _embedded(self, categories: jax.Array) -> jax.Array:
        """Look up a table for each feature, or else piece each vector together from one shared table."""
        if self.row.choice("embeddings", ("hashed", "compositional")) == "hashed":
            tables = (self.weights(rows, _WIDTH) for rows in _HASHED_ROWS)
            return jnp.stack([table[column] for table, column in zip(tables, categories.T)], 1)
        salts = 7919 * np.arange(_CATEGORIES * _PARTS, dtype=np.int32).reshape(_CATEGORIES, _PARTS)
        rows = (categories[..., None] + salts) % _PRIME % _SHARED_ROWS
        return self.weights(_SHARED_ROWS, _WIDTH // _PARTS)[rows].reshape(*categories.shape, _WIDTH)
