"""The devices of a mesh as nested `vmap`s, one for each axis, and the two ways across such an axis.

A value that is the same all along an axis is not mapped over it, so it is computed and stored once.
JAX's own collectives would not do: under `vmap` they know neither groups nor partial permutations.
"""

import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching

Axes = Mapping[Hashable, int]  # sizes by name, with the major axis first


def on_each(axes: Axes, fn: Callable[[], list[Any]]) -> list[Any]:
    """Run `fn` on every device. They must all return the same."""
    for name, size in reversed(_long(axes)):
        fn = jax.vmap(fn, axis_name=name, axis_size=size, out_axes=None)
    return fn()


def count(axes: Axes) -> int:
    return math.prod(axes.values())


def gathered(x: Any, axes: Axes) -> jax.Array:
    """Every device's `x`, one a row."""
    shape = jnp.shape(x)
    for name, size in reversed(_long(axes)):
        x = _gather_p.bind(x, name=name, size=size)
    return jax.lax.reshape(x, (count(axes), *shape))


def own_row(rows: Any, axes: Axes) -> jax.Array:
    """Undoes `gathered`. The rows must be the same on every device."""
    rows = jax.lax.reshape(rows, (*(size for _, size in _long(axes)), *rows.shape[1:]))
    for name, size in _long(axes):
        rows = _own_row_p.bind(rows, name=name, size=size)
    return rows


def of_first(x: Any, axes: Axes) -> jax.Array:
    """The first device's `x`."""
    for name, size in _long(axes):
        x = _of_first_p.bind(x, name=name, size=size)
    return x


def joined(x: Any, dim: int, axes: Axes) -> jax.Array:
    """Every device's `x`, end to end along a dimension."""
    if count(axes) == 1:
        return x
    return jax.lax.collapse(jnp.moveaxis(gathered(x, axes), 0, dim), dim, dim + 2)


def own_block(x: Any, dim: int, axes: Axes) -> jax.Array:
    """Undoes `joined`."""
    if count(axes) == 1:
        return x
    return own_row(blocks_as_rows(x, dim, count(axes)), axes)


def blocks_as_rows(x: Any, dim: int, blocks: int) -> jax.Array:
    shape = (*x.shape[:dim], blocks, x.shape[dim] // blocks, *x.shape[dim + 1 :])
    return jnp.moveaxis(jax.lax.reshape(x, shape), dim, 0)


def _long(axes: Axes) -> list[tuple[Hashable, int]]:
    """The `vmap`s of these axes. Their names differ from the mesh's, which a map outside may have bound."""
    return [(f"ipujax_{name!r}", size) for name, size in axes.items() if size > 1]


def _primitive(name: str, added_dims: int, across: Callable[..., tuple[Any, int | None]]) -> Primitive:
    """One that adds or drops a leading dimension. `across(x, dim, size)` is its rule for its own `vmap`."""
    primitive = Primitive(name)

    def result_type(aval: Any, *, name: Hashable, size: int) -> Any:
        shape = (size, *aval.shape) if added_dims > 0 else aval.shape[-added_dims:]
        return aval.update(shape=shape, sharding=aval.sharding.update(spec=jax.P()))

    def batch(axis: Any, operands: Sequence[Any], dims: Sequence[Any], *, name: Hashable, size: int) -> Any:
        (x,), (dim,) = operands, dims
        if axis.name == name:
            return across(x, dim, size)
        bind = functools.partial(primitive.bind, name=name, size=size)
        if dim is None:
            return bind(x), None
        if dim == 0 and added_dims < 0:
            return bind(jnp.swapaxes(x, 0, 1)), 0
        return bind(x), dim + added_dims

    primitive.def_abstract_eval(result_type)
    batching.fancy_primitive_batchers[primitive] = batch
    return primitive


def _gather(x: Any, dim: int | None, size: int) -> tuple[Any, None]:
    return (jax.lax.broadcast(x, (size,)) if dim is None else jnp.moveaxis(x, dim, 0)), None


def _own_row(rows: Any, dim: int | None, size: int) -> tuple[Any, int]:
    if dim is None:
        return rows, 0
    # A branch that devices take differently maps all its operands, even those that they share.
    return jax.lax.index_in_dim(rows, 0, dim, keepdims=False), 0


def _of_first(x: Any, dim: int | None, size: int) -> tuple[Any, None]:
    return (x if dim is None else jax.lax.index_in_dim(x, 0, dim, keepdims=False)), None


_gather_p = _primitive("ipujax_gather", 1, _gather)
_own_row_p = _primitive("ipujax_own_row", -1, _own_row)
_of_first_p = _primitive("ipujax_of_first", 0, _of_first)
