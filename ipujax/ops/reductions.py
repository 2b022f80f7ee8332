"""In a reduction each tile reduces its block, and an exchange joins the partial results."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.graph import compat
from ipujax.graph.ir import Builtin, Node, Shape
from ipujax.hardware import System
from ipujax.ops.dimensions import from_rule
from ipujax.ops.registry import register
from ipujax.ops.rule import (
    Group,
    Rule,
    accumulator_dtype,
    is_float,
    lanes,
    stacked,
    worker_slots,
)
from ipujax.ops.tensor import Narrow, Tensor, Tile, Types, types
from ipujax.timing import Count, Work, ceil_div

_SEARCHES = "argmax", "argmin"
_ROW_SLOTS = 12  # to start one contiguous row (PopLibs, popops/reduction/CycleEstimationFunctions.cpp)
_SETUP_SLOTS = 45  # for a worker to read its list of regions, unless they are such rows (the same)
_SCALAR_SLOTS = 7  # for an element of integer work
_SEARCH_SLOTS = 3  # for an element of a search for an index (PopLibs, popnn/popnnCycleEstimators.cpp)

# The tile's instructions add float16 in float32, so such a sum needs no wide copy of its operand.
WIDE_SUM = Builtin("reduce_sum", lambda x, axes, **_: jax.lax.reduce_sum(x.astype(jnp.float32), axes))
# They can also square each term as they add it (PopLibs' SQUARE_ADD).
SQUARE_SUM = Builtin("reduce_sum", lambda x, axes, **_: jax.lax.reduce_sum(_squares(x), axes))


def identity(name: str, dtype: Any) -> Any:
    """Return the element that changes no result of the reduction or cumulative operation of this name."""
    if name.endswith(("sum", "or")):
        return 0
    if name.endswith("prod"):
        return 1
    if name.endswith("and"):
        return np.array(-1).astype(dtype)
    lowest = not name.endswith("min")
    if dtype == jnp.bool_:
        return not lowest
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).min if lowest else jnp.iinfo(dtype).max
    infinity = np.array(np.inf).astype(dtype)
    highest = infinity if np.isinf(infinity) else jnp.finfo(dtype).max  # most float8 types have no infinity
    return -highest if lowest else highest


def column_slots(outputs: Count, depth: Count, itemsize: int, system: System) -> Count:
    """Count the slots to add `depth` rows of `outputs` (PopLibs, poplin/PerformanceEstimation.hpp)."""
    return (2 * depth + 6) * worker_slots(ceil_div(outputs, 2 * lanes(itemsize)), system)


@dataclass(frozen=True)
class Reduction(Rule):
    """This is the rule of a reduction, whose groups are the reduced axes and the others."""

    vectorised: bool = True
    scalar_slots: int = _SCALAR_SLOTS

    kernel: ClassVar[str] = "reduction"

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        length, outputs = block
        itemsize = self.operands[0].itemsize
        if not self.vectorised:
            slots = worker_slots(length * outputs, system) * self.scalar_slots
        elif len(self.sizes) - 1 in self.reduced:
            slots = worker_slots(outputs, system) * _ROW_SLOTS + outputs * ceil_div(length, lanes(itemsize))
        else:
            slots = system.workers * _SETUP_SLOTS + column_slots(outputs, length, itemsize, system)
        return Work(launches=1, reduce_slots=slots)

    def flops(self) -> int:
        return math.prod(self.sizes) if self.vectorised else 0

    def partial_itemsize(self, result: int = 0) -> int:
        return max(4, super().partial_itemsize(result))

    def runs_on_tiles(self, node: Node) -> bool:
        return len(node.outputs) == 1

    def on_tile(self, node: Node, blocks: Sequence[Any], tile: Tile) -> list[Any]:
        tensor = self.operands[0]
        node, blocks = _without_squaring(node, blocks)
        if node.name == "reduce":
            block, initial = blocks
            return node.apply(tile.filled(block, tensor, self.reduced, initial), initial)
        block = tile.filled(blocks[0], tensor, self.reduced, identity(node.name, blocks[0].dtype))
        if node.name not in _SEARCHES:
            return [_reduced(node, block.astype(accumulator_dtype(block.dtype)), self.reduced)]
        (axis,) = self.reduced
        extreme, index = _extreme(node, block, axis)
        return [(extreme, index + tile.start(tensor, axis))]

    def join(self, node: Node, partials: Any) -> Any:
        if node.name == "reduce":
            combine = jnp.vectorize(lambda *pair: compat.as_function(node.params["jaxpr"])(*pair)[0])
            return functools.reduce(combine, partials)
        if node.name not in _SEARCHES:
            return _reduced(_without_squaring(node, ())[0], partials, (0,))
        extremes, indices = partials
        extreme, _ = _extreme(node, extremes, 0)
        is_tied = (extremes == extreme) | (extremes != extremes)  # a NaN always wins
        return extreme, jnp.where(is_tied, indices, jnp.iinfo(indices.dtype).max).min(0)

    def finish(self, node: Node, partial: Any) -> jax.Array:
        return super().finish(node, partial[1] if node.name in _SEARCHES else partial)

    def compute(self, node: Node, operands: Sequence[Any], counts: Shape, narrow: Narrow) -> list[Any]:
        if all(counts[axis] == 1 for axis in self.reduced):
            return node.apply(*operands)
        node, operands = _without_squaring(node, operands)
        cuts = tuple(count if axis in self.reduced else 1 for axis, count in enumerate(counts))
        within = tuple(2 * axis + 1 for axis in self.reduced)
        remaining = [axis for axis in range(2 * len(cuts)) if axis not in within]
        across = tuple(remaining.index(2 * axis) for axis in self.reduced)
        shape = [size for axis, size in enumerate(operands[0].shape) if axis not in self.reduced]
        if node.name == "reduce":
            arrays, initial = operands[: len(node.outputs)], operands[len(node.outputs) :]
            arrays = [stacked(x, cuts, start) for x, start in zip(arrays, initial)]
            partials = node.apply(*arrays, *initial, dimensions=within)
            return [x.reshape(shape) for x in node.apply(*partials, *initial, dimensions=across)]
        blocks = stacked(operands[0], cuts, identity(node.name, operands[0].dtype))
        if node.name in _SEARCHES:
            return [_index_of_extreme(node, blocks, within[0]).reshape(shape)]
        partials = _reduced(node, blocks.astype(accumulator_dtype(blocks.dtype)), within)
        dtype = partials.dtype if node.primitive is WIDE_SUM else blocks.dtype
        return [_reduced(node, partials, across).reshape(shape).astype(dtype)]


def reduction(node: Node, system: System, partials: str) -> Rule:
    axes = tuple(node.params["dimensions" if node.name == "reduce" else "axes"])
    return _reduction(node.name, axes, node.inputs[0].dtype, types(node.inputs), types(node.outputs))


@functools.lru_cache(2**12)
def _reduction(name: str, axes: Shape, dtype: Any, operands: Types, results: Types) -> Reduction:
    sizes, _ = operands[0]
    every = tuple(range(len(sizes)))
    reduced = tuple(sorted(map(int, axes)))
    kept = tuple(axis for axis in every if axis not in reduced)
    return Reduction(
        sizes,
        tuple(Tensor(shape, itemsize, every if shape else ()) for shape, itemsize in operands),
        tuple(Tensor(shape, itemsize, kept) for shape, itemsize in results),
        (Group(reduced), Group(kept)),
        reduced,
        vectorised=is_float(dtype) and name.startswith("reduce_"),
        scalar_slots=_SEARCH_SLOTS if name in _SEARCHES else _SCALAR_SLOTS,
    )


def _squares(x: jax.Array) -> jax.Array:
    return jnp.square(x.astype(jnp.float32))


def _without_squaring(node: Node, operands: Sequence[Any]) -> tuple[Node, Sequence[Any]]:
    """Return a sum of squares as a plain sum, with its operands squared. Leave any other reduction alone."""
    if node.primitive is not SQUARE_SUM:
        return node, operands
    return node.replace(primitive=WIDE_SUM), list(map(_squares, operands))


def _reduced(node: Node, array: jax.Array, axes: Shape) -> jax.Array:
    (result,) = node.apply(array, axes=axes)
    if node.name in ("reduce_max", "reduce_min") and is_float(array.dtype):
        # XLA's CPU kernels lose NaNs on some shapes, and the blocks' shape is not the user's.
        return jnp.where(jnp.isnan(array).any(axes), jnp.nan, result)
    return result


def _extreme(node: Node, array: jax.Array, axis: int) -> tuple[jax.Array, jax.Array]:
    """Return the element that a search finds along an axis, and its index."""
    (index,) = node.apply(array, axes=(axis,))
    return jnp.take_along_axis(array, jnp.expand_dims(index, axis), axis).squeeze(axis), index


def _index_of_extreme(node: Node, blocks: jax.Array, within: int) -> jax.Array:
    """Find the index in the best block. The first among equals wins, so padding never does."""
    extremes, local = _extreme(node, blocks, within)
    (block,) = node.apply(extremes, axes=(within - 1,))
    block = jnp.expand_dims(block, within - 1)
    return block * blocks.shape[within] + jnp.take_along_axis(local, block, within - 1)


def summed_axes(node: Node) -> Shape:
    """Return the axes that a node adds its operand up along. Only a plain sum has any."""
    return (
        tuple(node.params["axes"]) if node.name == "reduce_sum" and node.primitive is not SQUARE_SUM else ()
    )


_register = functools.partial(register, rule=reduction, dimensions=from_rule, is_reduction=True)
_register("reduce_sum", joined_by="sum", rounds=True)
_register("reduce_prod", rounds=True)
_register("reduce_max reduce_or", joined_by="max", stays_narrow=True)
_register("reduce_min reduce_and", joined_by="min", stays_narrow=True)
_register("argmax argmin reduce reduce_xor")
