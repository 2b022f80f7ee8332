"""Emulate the devices of a mesh as nested `vmap`s, one for each axis, with two ways across such an axis.

A value that is the same all along an axis is not mapped over it, so it is computed and stored once.
JAX's own collectives would not do: under `vmap` they know neither groups nor partial permutations.
Constraints mark the dimension that holds the devices, so that a plan can give each its own IPU again.
"""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive

from ipujax.graph import compat
from ipujax.graph.constraints import Constraint, constrained
from ipujax.graph.mesh import Axis

Axes = Mapping[Hashable, int]  # sizes by name, with the major axis first


def on_each(axes: Axes, fn: Callable[[], list[Any]]) -> list[Any]:
    """Run `fn` on every device. They must all return the same."""
    for axis in reversed(long_axes(axes)):
        fn = jax.vmap(fn, axis_name=_vmap_name(axis), axis_size=axis.size, out_axes=None)
    return fn()


def count(axes: Axes) -> int:
    """Return the number of devices along these axes."""
    return math.prod(axes.values())


def gathered(x: Any, axes: Axes) -> jax.Array:
    """Return every device's `x`, one a row."""
    shape = jnp.shape(x)
    for axis in reversed(long_axes(axes)):
        x = _gather_p.bind(x, axis=axis)
    return jax.lax.reshape(x, (count(axes), *shape))


def own_row(rows: Any, axes: Axes) -> jax.Array:
    """Return this device's row, which undoes `gathered`. The rows must be the same on every device."""
    rows = jax.lax.reshape(rows, (*(axis.size for axis in long_axes(axes)), *rows.shape[1:]))
    for axis in long_axes(axes):
        rows = _own_row_p.bind(rows, axis=axis)
    return rows


def of_first(x: Any, axes: Axes) -> jax.Array:
    """Return the first device's `x`."""
    for axis in long_axes(axes):
        x = _of_first_p.bind(x, axis=axis)
    return x


def on_all(x: Any, axes: Axes) -> jax.Array:
    """Mark that every device has the whole of `x`."""
    return constrained(x, Constraint(((),) * jnp.ndim(x), long_axes(axes)))


def joined(x: Any, dim: int, axes: Axes) -> jax.Array:
    """Return every device's `x`, end to end along a dimension."""
    if count(axes) == 1:
        return x
    return jax.lax.collapse(jnp.moveaxis(gathered(x, axes), 0, dim), dim, dim + 2)


def own_block(x: Any, dim: int, axes: Axes) -> jax.Array:
    """Return this device's block along a dimension, which undoes `joined`."""
    if count(axes) == 1:
        return x
    return own_row(blocks_as_rows(x, dim, count(axes)), axes)


def blocks_as_rows(x: Any, dim: int, blocks: int) -> jax.Array:
    """Cut a dimension into equal blocks, and stack them on a new leading axis."""
    shape = (*x.shape[:dim], blocks, x.shape[dim] // blocks, *x.shape[dim + 1 :])
    return jnp.moveaxis(jax.lax.reshape(x, shape), dim, 0)


def long_axes(axes: Axes) -> tuple[Axis, ...]:
    """Return the axes that have more than one device."""
    return tuple(Axis(str(name), size) for name, size in axes.items() if size > 1)


def _vmap_name(axis: Axis) -> str:
    """Return the name of an axis's `vmap`. It differs from the mesh's, which a map outside may have bound."""
    return f"ipujax_devices_{axis.name}"


def _primitive(name: str, added_dims: int, across: Callable[..., tuple[Any, int | None]]) -> Primitive:
    """Make a primitive that adds or drops a leading dimension. `across` is its rule under its own `vmap`."""
    primitive = Primitive(name)

    def result_type(aval: Any, *, axis: Axis) -> Any:
        shape = (axis.size, *aval.shape) if added_dims > 0 else aval.shape[-added_dims:]
        return aval.update(shape=shape, sharding=aval.sharding.update(spec=jax.P()))

    def batch(mapped: Any, operands: Sequence[Any], dims: Sequence[Any], *, axis: Axis) -> Any:
        (x,), (dim,) = operands, dims
        if mapped.name == _vmap_name(axis):
            return across(x, dim, axis)
        bind = functools.partial(primitive.bind, axis=axis)
        if dim is None:
            return bind(x), None
        if dim == 0 and added_dims < 0:
            return bind(jnp.swapaxes(x, 0, 1)), 0
        return bind(x), dim + added_dims

    primitive.def_abstract_eval(result_type)
    compat.define_batching(primitive, batch)
    return primitive


def _by_device(rows: Any, axis: Axis) -> jax.Array:
    return constrained(rows, Constraint.on_rows(axis, rows.ndim))


def _gather(x: Any, dim: int | None, axis: Axis) -> tuple[Any, None]:
    if dim is None:
        return jax.lax.broadcast(x, (axis.size,)), None
    return _by_device(jnp.moveaxis(x, dim, 0), axis), None


def _own_row(rows: Any, dim: int | None, axis: Axis) -> tuple[Any, int]:
    if dim is not None:  # a branch that devices take differently maps all its operands, even shared ones
        rows = jax.lax.index_in_dim(rows, 0, dim, keepdims=False)
    return _by_device(rows, axis), 0


def _of_first(x: Any, dim: int | None, axis: Axis) -> tuple[Any, None]:
    return (x if dim is None else jax.lax.index_in_dim(x, 0, dim, keepdims=False)), None


_gather_p = _primitive("ipujax_gather", 1, _gather)
_own_row_p = _primitive("ipujax_own_row", -1, _own_row)
_of_first_p = _primitive("ipujax_of_first", 0, _of_first)
