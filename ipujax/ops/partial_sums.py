"""Compute a matrix product as the tiles do, adding the partial sums of each block of the contraction."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.graph import accelerators
from ipujax.graph.ir import Node, Shape
from ipujax.ops.rule import accumulator_dtype, block_at, block_position, stacked, sum_in_chain
from ipujax.ops.tensor import Narrow, Tensor

_MOST_SUMS_AT_ONCE = 2**26  # on a GPU, where starting each trip of a loop takes longer than its product


class Operand(NamedTuple):
    """This describes an operand of a product: the roles of its axes, and the order in which it lies."""

    tensor: Tensor
    minor_axis: int | None  # behind any transposition
    inner: Sequence[int]
    batch: Sequence[int]

    @property
    def rank(self) -> int:
        return len(self.tensor.shape)

    @property
    def free(self) -> list[int]:
        return [axis for axis in range(self.rank) if axis not in (*self.inner, *self.batch)]

    @property
    def stored_order(self) -> list[int]:
        return sorted(range(self.rank), key=lambda axis: axis == self.minor_axis)

    @property
    def is_inner_last(self) -> bool:
        return self.rank - 1 in self.inner

    def matrices(self, stored: jax.Array, counts: Shape, position: Mapping[int, Any]) -> jax.Array:
        """Return one block of the `stored` array, as `[*batch, free, inner]` or `[*batch, inner, free]`."""
        tensor = self.tensor._replace(axes=tuple(self.tensor.axes[axis] for axis in self.stored_order))
        block = block_at(stored, tensor, counts, position).transpose(np.argsort(self.stored_order).tolist())
        sides = (self.free, self.inner) if self.is_inner_last else (self.inner, self.free)
        batch_shape = [block.shape[axis] for axis in self.batch]
        lengths = [math.prod(block.shape[axis] for axis in side) for side in sides]
        return block.transpose(*self.batch, *sides[0], *sides[1]).reshape(*batch_shape, *lengths)


class Product(NamedTuple):
    """This is all that `in_wide` knows of a product, so that equal ones are traced and lowered once."""

    primitive: Any
    params: tuple[tuple[str, Any], ...]
    context: Any
    left: Operand
    right: Operand
    shape: Shape  # of the result
    dtype: Any
    minor_axis: int | None  # the result's, where it is read
    counts: Shape


@functools.partial(jax.jit, static_argnums=0)
def in_wide(product: Product, *arrays: jax.Array) -> jax.Array:
    """Add up partial products in the accumulator's type.

    XLA folds transpositions and reshapes into a product, but not into a loop of them. So the loop reads
    operands as they are stored, and adds plain matrices that lie as the result will.
    """
    left, right, shape, counts = product.left, product.right, product.shape, product.counts
    node = Node(product.primitive, (), (), dict(product.params), context=product.context)
    batch = tuple(range(len(left.batch)))
    rows = range(len(batch), len(batch) + len(left.free))
    columns = range(rows.stop, len(shape))
    operands, order = (left, right), (*batch, *rows, *columns)
    if product.minor_axis in rows:
        operands, order = (right, left), (*batch, *columns, *rows)
        arrays = arrays[::-1]
    inner = tuple((len(batch) + 1 if operand.is_inner_last else len(batch),) for operand in operands)
    reduced = list(map(int, left.inner))  # the left operand's axes are the first factors
    as_stored = [array.transpose(each.stored_order) for each, array in zip(operands, arrays)]
    # Without the barrier, XLA cuts an operand's first block as soon as it can, and keeps it.
    stored = jax.lax.optimization_barrier(as_stored)

    def partial_sums(index: Any) -> jax.Array:
        """Return the partial sums of all the tiles that hold one block of the contraction."""
        position = block_position(index, reduced, counts)
        matrices = (each.matrices(array, counts, position) for each, array in zip(operands, stored))
        return node.apply(
            *matrices,
            dimension_numbers=(inner, (batch, batch)),
            preferred_element_type=accumulator_dtype(product.dtype),
        )[0]

    depth = math.prod(counts[factor] for factor in reduced)
    if accelerators.is_in_use() and depth * math.prod(shape) <= _MOST_SUMS_AT_ONCE:
        total = jax.vmap(partial_sums)(jnp.arange(depth, dtype=jnp.int32)).sum(0)
    else:
        total = sum_in_chain(partial_sums, depth)
    return total.reshape([shape[axis] for axis in order]).transpose(np.argsort(order).tolist())


def in_float16(node: Node, operands: Sequence[Any], depths: Shape, length: int, narrow: Narrow) -> jax.Array:
    """Multiply with each tile's sum rounded every `length` products, and add those sums in float32."""
    inner_axes, batch_axes = node.params["dimension_numbers"]

    def in_runs(x: jax.Array, inner: Sequence[int], batch: Sequence[int]) -> jax.Array:
        """Arrange an operand as `[tile, run, product, *batch, *free]`."""
        order = [*inner, *batch, *(axis for axis in range(x.ndim) if axis not in (*inner, *batch))]
        x, rank = x.astype(jnp.float32).transpose(order), len(inner)
        rest = x.shape[rank:]
        x = stacked(x.reshape(*x.shape[:rank], -1), (*depths, 1))
        x = x.transpose(*range(0, 2 * rank + 1, 2), *range(1, 2 * rank + 2, 2))
        x = x.reshape(math.prod(depths), -1, math.prod(rest))
        x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % length), (0, 0)))
        return x.reshape(len(x), -1, length, *rest)

    left, right = map(in_runs, operands, inner_axes, batch_axes)
    tiles, runs = left.shape[:2]
    batch = tuple(range(1, 1 + len(batch_axes[0])))

    def products(tile: Any, run: Any) -> jax.Array:
        return node.apply(
            left[tile, run],
            right[tile, run],
            dimension_numbers=(((0,), (0,)), (batch, batch)),
            precision=None,
            preferred_element_type=left.dtype,
        )[0]

    def on_tile(tile: Any) -> jax.Array:
        def add_run(run: Any, total: jax.Array) -> jax.Array:
            return narrow(total.astype(jnp.float32) + products(tile, run), tile * runs + run)

        start = jnp.zeros(jax.eval_shape(products, 0, 0).shape, jnp.float16)
        return jax.lax.fori_loop(0, runs, add_run, start).astype(jnp.float32)

    return sum_in_chain(on_tile, tiles)
