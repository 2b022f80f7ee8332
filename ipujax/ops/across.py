"""Define the collectives among IPUs: those that sharding adds, and those of a loss over its replicas."""

from typing import Any

import jax
import jax.numpy as jnp

from ipujax.graph.ir import Builtin, Node
from ipujax.graph.mesh import Axes

_COMBINERS = {"sum": jnp.sum, "max": jnp.max, "min": jnp.min}


def shard_index(axes: Axes) -> jax.Array:
    """Return this IPU's position along some axes of the mesh, in row-major order."""
    index = jnp.int32(0)
    for axis in axes:
        index = index * axis.size + jax.lax.axis_index(axis.bound_name)
    return index


def all_gather(x: Any, axes: Axes, dim: int) -> jax.Array:
    """Join every IPU's shard along a dimension."""
    for axis in reversed(axes):
        x = jax.lax.all_gather(x, axis.bound_name, axis=dim, tiled=True)
    return x


def _all_reduce(x: Any, axes: Axes, combine: str) -> jax.Array:
    """Gather and combine, since JAX 0.12.1 cannot lower `psum` under `vmap` inside an explicit mesh."""
    for axis in axes:
        x = _COMBINERS[combine](jax.lax.all_gather(x, axis.bound_name), 0).astype(x.dtype)
    return x


def _reduce_scatter(x: Any, axes: Axes, dim: int) -> jax.Array:
    for axis in axes:
        x = jax.lax.psum_scatter(x, axis.bound_name, scatter_dimension=dim, tiled=True)
    return x


def _all_to_all(x: Any, axes: Axes, split_dim: int, joined_dim: int) -> jax.Array:
    (axis,) = axes
    return jax.lax.all_to_all(x, axis.bound_name, split_dim, joined_dim, tiled=True)


def _permute(x: Any, axes: Axes, sources: tuple[int | None, ...]) -> jax.Array:
    """Fill in the missing pairs, since under `vmap` JAX's `ppermute` takes only whole permutations."""
    (axis,) = axes
    idle = (source for source in range(axis.size) if source not in sources)
    pairs = [(next(idle) if source is None else source, target) for target, source in enumerate(sources)]
    receives = jnp.array([source is not None for source in sources])[shard_index(axes)]
    return jnp.where(receives, jax.lax.ppermute(x, axis.bound_name, pairs), jnp.zeros_like(x))


SHARD_INDEX = Builtin("axis_index", shard_index)
ALL_GATHER = Builtin("all_gather", all_gather)
ALL_REDUCE = Builtin("all_reduce", _all_reduce)
ALL_TO_ALL = Builtin("all_to_all", _all_to_all)
PERMUTE = Builtin("permute", _permute)
REDUCE_SCATTER = Builtin("reduce_scatter", _reduce_scatter)


def adds_up(node: Node) -> bool:
    """Return whether a collective that sharding has added joins partial results."""
    return node.primitive in (ALL_REDUCE, REDUCE_SCATTER)
