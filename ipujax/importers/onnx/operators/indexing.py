"""Gathers and scatters, which are also how graph networks pass messages."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.importers.onnx.operators.registry import Array, cast, choose, is_known, library, operator

_UPDATES = {"none": "set", "add": "add", "mul": "multiply", "max": "max", "min": "min", "sub": "subtract"}


@operator("Gather")
def gather(x: Array, indices: Array, *, axis: int = 0) -> Array:
    if is_known(indices) and not indices.ndim and not is_known(x):
        return jax.lax.index_in_dim(x, int(indices), axis % x.ndim, keepdims=False)
    return library(x, indices).take(x, indices, axis)


@operator("GatherElements")
def gather_elements(x: Array, indices: Array, *, axis: int = 0) -> Array:
    return library(x, indices).take_along_axis(x[_covered(indices, axis)], indices, axis)


def _covered(indices: Array, axis: int) -> tuple[slice, ...]:
    """Return the part of an array that indices along one axis reach. They may be shorter on the others."""
    return tuple(slice(None if i == axis % indices.ndim else size) for i, size in enumerate(indices.shape))


@operator("GatherND")
def gather_nd(x: Array, indices: Array, *, batch_dims: int = 0) -> Array:
    xp = library(x, indices)
    batch = xp.indices(indices.shape[:-1], sparse=True)[:batch_dims]
    return xp.asarray(x)[*batch, *xp.moveaxis(indices, -1, 0)]


@operator("ScatterElements", "Scatter", broadcast=("indices",))
def scatter_elements(
    x: Array, indices: Array, updates: Array, *, axis: int = 0, reduction: str = "none"
) -> Array:
    """Scatter along an axis. Indices that vary only along it, as a graph's edges do, move whole rows."""
    axis %= x.ndim
    indices = indices.reshape((1,) * (x.ndim - indices.ndim) + indices.shape)
    if indices.size == indices.shape[axis] == updates.shape[axis]:
        index: list[Any] = [slice(size) for size in updates.shape]
        index[axis] = indices.ravel()
    else:
        index = list(jnp.indices(updates.shape, sparse=True))
        index[axis] = indices
    return _update(x, tuple(index), updates, reduction)


@operator("ScatterND")
def scatter_nd(x: Array, indices: Array, updates: Array, *, reduction: str = "none") -> Array:
    return _update(x, tuple(jnp.moveaxis(indices, -1, 0)), updates, reduction)


def _update(x: Array, index: tuple[Any, ...], updates: Array, reduction: str) -> Array:
    return getattr(jnp.asarray(x).at[index], choose("reduction", reduction, _UPDATES))(updates)


@operator("OneHot", static=("depth",), fixed=("values",))
def one_hot(indices: Array, depth: Array, values: Array, *, axis: int = -1) -> Array:
    classes, indices = int(depth.item()), cast(indices, np.int64)
    is_hot = jax.nn.one_hot(
        jnp.where(indices < 0, indices + classes, indices), classes, dtype=bool, axis=axis
    )
    return jnp.where(is_hot, values[1], values[0])


@operator("NonZero", static=("x",))
def nonzero(x: Array) -> Array:
    return np.array(np.atleast_1d(x).nonzero(), np.int64)


@operator("Compress", static=("condition",))
def compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    return library(x).take(x, np.flatnonzero(condition), axis)


@operator("ReverseSequence")
def reverse_sequence(x: Array, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Array:
    """Reverse the first so many steps of each sequence."""
    steps = jnp.arange(x.shape[time_axis])

    def reverse(sequence: Array, length: Array) -> Array:
        return sequence[jnp.where(steps < length, length - 1 - steps, steps)]

    return jax.vmap(reverse, (batch_axis, 0), batch_axis)(x, lengths)
