"""Rewrite the primitives of `jax.experimental.sparse` as the gathers and scatters that they come to.

Their indices are known only when running, so no exchange can be planned around them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ipujax.graph.ir import Node

_OLDER_PRODUCTS = frozenset({"coo_matmat", "coo_matvec", "csr_matmat", "csr_matvec"})
PRODUCTS = _OLDER_PRODUCTS | {"bcoo_dot_general", "bcoo_dot_general_sampled", "bcsr_dot_general"}
# JAX implements these with its other primitives.
IMPLEMENTED = frozenset({
    "bcoo_extract", "bcoo_fromdense", "bcoo_sort_indices", "bcoo_spdot_general", "bcoo_sum_duplicates",
    "bcoo_todense", "bcoo_transpose", "bcsr_extract", "bcsr_fromdense", "bcsr_todense",
})  # fmt: skip
# A product takes its entries in runs, so that the rows which they select need not all be held at once.
_RUN_ELEMENTS = 2**24
_MOST_RUNS = 64


def opened(node: Node) -> Callable[..., Any] | None:
    """Return a function that replaces a primitive of JAX's sparse formats, or None for any other node."""
    if node.name in IMPLEMENTED:
        return functools.partial(node.primitive.impl, **node.params)
    if node.name in _OLDER_PRODUCTS:
        return functools.partial(_older_product, node)
    if node.name not in PRODUCTS:
        return None
    by_name = {"bcoo_dot_general": _product, "bcsr_dot_general": _compressed_product}
    return functools.partial(by_name.get(node.name, _sampled), node)


def _runs(entries: int, elements: int) -> list[slice]:
    """Cut entries that select so many elements in all into runs, to bound the memory that they take."""
    count = max(1, min(math.ceil(elements / _RUN_ELEMENTS), _MOST_RUNS, entries))
    length = math.ceil(entries / count)
    return [slice(run * length, (run + 1) * length) for run in range(count)]


def _rows(columns: jax.Array, row_starts: jax.Array) -> jax.Array:
    """Find each entry's row, which is the number of rows that have ended before it."""
    return jnp.zeros_like(columns, jnp.int32).at[row_starts[1:]].add(1, mode="drop").cumsum()


def _compressed_product(node: Node, data: Any, columns: Any, row_starts: Any, dense: Any) -> jax.Array:
    rows = jnp.vectorize(_rows, signature="(e),(r)->(e)")(columns, row_starts)
    return _indexed_product(node, data, [rows, columns], dense)


def _older_product(node: Node, data: Any, first: Any, second: Any, dense: Any) -> jax.Array:
    """Multiply by a `COO`, which gives rows and columns, or a `CSR`, which gives columns and row starts."""
    indices = [first, second] if node.name.startswith("coo") else [_rows(first, second), first]
    inner = 0 if node.params["transpose"] else 1
    params = {"dimension_numbers": (((inner,), (0,)), ((), ()))}
    return _indexed_product(node.replace(params=params), data, indices, dense)


def _product(node: Node, data: Any, indices: Any, dense: Any) -> jax.Array:
    if not indices.shape[-1]:  # no axis is sparse, so every entry falls on the same place
        numbers = node.params["dimension_numbers"]
        whole = jnp.broadcast_to(data.sum(indices.ndim - 2), node.params["lhs_spinfo"].shape)
        return jax.lax.dot_general(whole, dense, numbers, preferred_element_type=node.outputs[0].dtype)
    return _indexed_product(node, data, jnp.unstack(indices, axis=-1), dense)


def _indexed_product(node: Node, data: Any, indices: Sequence[Any], dense: Any) -> jax.Array:
    """Multiply by `data[*batch, entry, *block]`, with `indices[*batch, entry]` for each sparse axis."""
    (inner, dense_inner), (batch, dense_batch) = node.params["dimension_numbers"]
    result = node.outputs[0]
    rank = indices[0].ndim - 1
    batch_shape = node.params["lhs_spinfo"].shape[:rank] if rank else ()
    block = data.shape[rank + 1 :]
    dense = jnp.moveaxis(dense, (*dense_batch, *dense_inner), range(len(batch) + len(inner)))
    width = dense.shape[len(batch) + len(inner) :]
    kept = [*batch, *(axis for axis in range(rank + len(indices)) if axis not in (*batch, *inner))]
    entries = data.shape[rank]

    total = jnp.zeros(result.shape, result.dtype)
    if not data.size or not dense.size:
        return total
    for run in _runs(entries, entries * math.prod((*batch_shape, *block, *width))):
        values = data[(slice(None),) * rank + (run,)].astype(result.dtype)
        shape = *batch_shape, values.shape[rank]
        coordinates = [jax.lax.broadcasted_iota(jnp.int32, shape, axis) for axis in range(rank)]
        coordinates += [jnp.broadcast_to(index[..., run], shape) for index in indices]
        # A padding entry has indices past the end.
        rows = dense.at[tuple(coordinates[axis] for axis in (*batch, *inner))].get(mode="fill", fill_value=0)
        rows = jnp.expand_dims(rows.astype(result.dtype), range(-len(block) - len(width), -len(width)))
        products = jnp.expand_dims(values, range(-len(width), 0)) * rows
        products = jnp.broadcast_to(products, (*shape, *block, *width))
        if kept:
            total = total.at[tuple(coordinates[axis] for axis in kept)].add(products, mode="drop")
        else:
            total += products.sum(range(len(shape)), result.dtype)
    return total


def _sampled(node: Node, left: Any, right: Any, indices: Any) -> jax.Array:
    """Return the gradient of a matrix's values. JAX takes rows of two matrices, and anything else densely."""
    sample = functools.partial(node.primitive.impl, left, right, **node.params)
    (inner, _), (batch, _) = node.params["dimension_numbers"]
    if (left.ndim, right.ndim, len(inner), len(batch), indices.shape[1:]) != (2, 2, 1, 0, (2,)):
        return sample(indices)
    runs = _runs(len(indices), len(indices) * left.shape[inner[0]])
    return jnp.concatenate([sample(indices[run]) for run in runs])
