"""From the states of a row's tokens to one vector for each sequence in it.

Each way gives `[rows, hidden]`, or `[rows, n, hidden]` if the batch has `starts` `[rows, n]`.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from ipujax.models.text.transformer import Batch


def select(x: jax.Array, places: jax.Array) -> jax.Array:
    """Return the entries of `x` `[rows, length, ...]` at `places` `[rows, n]`, as one lookup."""
    rows, length, *rest = x.shape
    return x.reshape(-1, *rest)[places + length * jnp.arange(rows)[:, None]]


def first_tokens(x: jax.Array, batch: Batch) -> jax.Array:
    """Return the state of each sequence's first token."""
    return select(x, batch["starts"]) if "starts" in batch else x[:, 0]


def _members(batch: Batch) -> jax.Array:
    """Return which of a row's tokens belong to each sequence, on the last axis. Each has at least one."""
    segments = batch["segments"] if "segments" in batch else jnp.ones_like(batch["tokens"])
    firsts = first_tokens(segments, batch)[..., None]
    return firsts == (segments[:, None] if "starts" in batch else segments)


def _weighted(x: jax.Array, weights: jax.Array, power: float = 1) -> jax.Array:
    """Return the weighted sum over a power of the weights' total. Dividing first keeps float16 in range."""
    shares = weights / weights.sum(-1, keepdims=True) ** power
    return jnp.einsum("b...s,bsh->b...h", shares.astype(x.dtype), x)


def _last_tokens(x: jax.Array, batch: Batch) -> jax.Array:
    members = _members(batch)
    return _weighted(x, members & (members.cumsum(-1) == members.sum(-1, keepdims=True)))


def _largest(x: jax.Array, batch: Batch) -> jax.Array:
    states = x[:, None] if "starts" in batch else x
    return jnp.where(_members(batch)[..., None], states, jnp.finfo(x.dtype).min).max(-2)


#: The ways, by their names in sentence-transformers.
POOLINGS: dict[str, Callable[[jax.Array, Batch], jax.Array]] = {
    "cls": first_tokens,
    "max": _largest,
    "mean": lambda x, batch: _weighted(x, _members(batch)),
    "mean_sqrt_len_tokens": lambda x, batch: _weighted(x, _members(batch), power=0.5),
    "weightedmean": lambda x, batch: _weighted(x, _members(batch) * _members(batch).cumsum(-1)),
    "lasttoken": _last_tokens,
}


def unit_length(x: jax.Array) -> jax.Array:
    """Scale vectors to length 1, in float32. One of zeros stays so."""
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.maximum(jnp.square(x).sum(-1, keepdims=True), 1e-24))
