"""A `Rule` describes an operation as named factors, einsum fashion, with its kernel and its work.

A matmul has factors m, k and n; its operands have axes (m, k) and (k, n), and its result (m, n).
Cutting a factor cuts every axis that carries it, and each tile takes one block of each factor. The
planner and the runtime are written once against that description.

A kernel has two forms. `on_tile` sees one tile's blocks, and is what strict execution runs. `compute`
is its fast equivalent: it sees whole tensors, and keeps apart only what the split could change, such as
partial sums.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.graph.ir import Node, Shape
from ipujax.hardware import System
from ipujax.ops.rearranging import Storage
from ipujax.ops.tensor import Narrow, Tensor, Tile
from ipujax.timing import Count, Work, ceil_div

# The types that an IPU rounds to in its own way.
NARROW = frozenset(map(jnp.dtype, (jnp.float16, jnp.float8_e4m3fnuz, jnp.float8_e5m2fnuz)))


class Group(NamedTuple):
    """A group's factors cost alike, so that a search need only choose how many elements a tile takes."""

    factors: tuple[int, ...]
    grain: int = 1  # the kernel rounds a block up to a multiple of this
    serial: bool = False  # whether a tile may take several blocks in turn, to save memory


class Traffic(NamedTuple):
    """Traffic is what coupled blocks send each other."""

    tile_bytes: Count = 0  # that a tile receives in all
    rounds: Count = 0


@dataclass(frozen=True)
class Rule:
    """A rule says how an operation may be cut over tiles, and what one tile then computes and costs."""

    sizes: Shape
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]
    groups: tuple[Group, ...]  # the last takes the tiles that the others leave
    reduced: tuple[int, ...] = ()  # cutting these leaves partial results, which a reduction joins
    coupled: tuple[int, ...] = ()  # blocks along these need something of each other: a carry or a swap

    kernel: ClassVar[str] = "generic"  # operations with one kernel share its code
    coupling: ClassVar[str] = "permute"  # the exchange that coupled blocks make
    must_stay: ClassVar[bool] = False  # whether it runs where an operand lies whenever it can
    in_place: ClassVar[bool] = False  # whether a result may overwrite an operand that is not needed again

    def __init_subclass__(cls) -> None:
        cls.__hash__ = Rule.__hash__  # or `dataclass` would write another

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """The hash is cached, since every pass looks up what it knows of a superstep by its rule."""
        return hash(tuple(getattr(self, field.name) for field in fields(self)))

    @functools.cached_property
    def largest_elements(self) -> int:
        """The size of the largest operand or result."""
        return max(math.prod(tensor.shape) for tensor in (*self.operands, *self.results))

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        """Count one tile's work on `block[g]` elements of each group, which is cut in `cuts[g]`."""
        raise NotImplementedError

    def block_work(self, sizes: Sequence[Count], parallel: Sequence[Count], system: System) -> Work:
        """Count the same from each factor's size and cuts. Override this if the block's shape matters."""
        block = [elements(sizes, group.factors) for group in self.groups]
        return self.work(block, [elements(parallel, group.factors) for group in self.groups], system)

    def operand_bytes(self, operand: int, counts: Sequence[Count]) -> Count:
        """Return the size of an operand's block in the form that the kernel reads."""
        tensor = self.operands[operand]
        return tensor.block_elements(counts) * tensor.itemsize

    def preparation(self, moving: Collection[int], tiles: int) -> Work:
        """Count a tile's work before and after all its serial splits, if these operands must be brought."""
        return Work()

    def scratch_bytes(self, block: Sequence[Count]) -> Count:
        """Return the bytes that a tile needs while it computes, beside its operands and results."""
        return 0

    def reading(self, storages: Sequence[Storage]) -> "Rule":
        """Return the rule for operands that lie like this, or plainly if no storages are given."""
        return self

    def may_stay(self, operand: int) -> bool:
        """Return whether the operation may run where this operand already lies."""
        return True

    def coupling_kind(self, counts: Shape) -> str | None:
        """Return the exchange that blocks make among themselves under this cut, if any."""
        return self.coupling if any(counts[factor] > 1 for factor in self.coupled) else None

    def coupling_traffic(self, block: Sequence[Count], cuts: Sequence[Count]) -> Traffic:
        return Traffic()

    def variants(self) -> tuple["Rule", ...]:
        """Return the equivalent ways to run the operation."""
        return (self,)

    def flops(self) -> int:
        return 0

    def distinct_kernels(self, launches: float) -> float:
        """Return how many of its launches have code of their own, and are not a loop's repeats."""
        return launches

    def table_bytes(self, counts: Shape, serial_splits: Shape) -> int:
        """Return the size of the tables that are compiled into a tile's code."""
        return 0

    def partial_itemsize(self, result: int = 0) -> int:
        """Return the itemsize of a result as a tile computes it, before it is joined or narrowed."""
        return self.results[result].itemsize

    def shares_bus(self, operand: int, cuts: Sequence[Count]) -> Count:
        """Return whether neighbouring tiles want one block of an operand, and so get it at twice the rate."""
        return False

    def compute(self, node: Node, operands: Sequence[Any], counts: Shape, narrow: Narrow) -> list[Any]:
        """Return the results of all the tiles together, when each factor is cut in so many blocks."""
        return node.apply(*operands)

    def runs_on_tiles(self, node: Node) -> bool:
        """Return whether `on_tile` can run this node. If not, strict execution runs it whole."""
        return False

    def on_tile(self, node: Node, blocks: Sequence[Any], tile: Tile) -> list[Any]:
        """Return one tile's block of each result. If a factor is reduced, that is partial, and any pytree."""
        raise NotImplementedError

    def join(self, node: Node, partials: Any) -> Any:
        """Combine partial results, which are stacked on a leading axis in any order."""
        return partials.sum(0, partials.dtype)

    def finish(self, node: Node, partial: Any) -> jax.Array:
        """Return the result that a partial result stands for, once all are joined."""
        return partial.astype(node.outputs[0].dtype)


def stacked(array: jax.Array, counts: Shape, fill: Any = 0) -> jax.Array:
    """Part each axis in two: which block, and where in the block. The last block is padded with `fill`."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        data = stacked(jax.random.key_data(array), (*counts, 1)).squeeze(-2)
        return jax.random.wrap_key_data(data, impl=jax.random.key_impl(array))
    block = tuple(map(ceil_div, array.shape, counts))
    padding = [(0, count * length - size, 0) for count, length, size in zip(counts, block, array.shape)]
    if any(after for _, after, _ in padding):
        array = jax.lax.pad(array, jnp.asarray(fill, array.dtype), padding)
    return array.reshape([n for pair in zip(counts, block) for n in pair])


def block_position(index: Any, factors: Sequence[int], counts: Shape) -> dict[int, Any]:
    """Locate block number `index`, in row-major order. Each division costs XLA a kernel to compile."""
    first, *others = (factor for factor in factors if counts[factor] > 1)
    position = {}
    for factor in reversed(others):
        position[factor] = jax.lax.rem(index, np.int32(counts[factor]))
        index = jax.lax.div(index, np.int32(counts[factor]))
    return position | {first: index}


def block_at(array: jax.Array, tensor: Tensor, counts: Shape, position: Mapping[int, Any]) -> jax.Array:
    """Return the blocks of an unpadded array that lie at this position along some factors.

    A last block that would overhang is taken from further back, with zeros over what is not its own.
    That costs less than padding the whole array.
    """
    for axis, factor in enumerate(tensor.axes):
        if factor is not None and factor in position and counts[factor] > 1:
            length = array.shape[axis]
            size = ceil_div(length, counts[factor])
            start = position[factor] * size
            array = jax.lax.dynamic_slice_in_dim(array, start, size, axis, allow_negative_indices=False)
            if size * counts[factor] > length:
                is_own = jax.lax.broadcasted_iota(jnp.int32, array.shape, axis) >= start + size - length
                array = jax.lax.select(is_own, array, jnp.zeros_like(array))
    return array


def sum_in_chain(partial: Callable[[Any], jax.Array], count: int) -> jax.Array:
    """Add `partial(0) + partial(1) + ...` in a loop, which XLA compiles and runs faster than unrolled."""
    if count == 1:
        return partial(0)
    partial = jax.jit(partial, inline=True)  # traced once for both its uses
    first = partial(jnp.int32(0))
    return jax.lax.fori_loop(jnp.int32(1), jnp.int32(count), lambda i, total: total + partial(i), first)


def accumulator_dtype(dtype: Any) -> Any:
    """Return the type in which sums are kept: float32 for narrow floats, as on the IPU."""
    return jnp.dtype(jnp.float32) if is_float(dtype) and dtype.itemsize < 4 else dtype


@functools.cache
def is_float(dtype: Any) -> bool:
    """Return whether a dtype is a real floating-point type."""
    return jnp.issubdtype(dtype, jnp.floating)


def lanes(itemsize: int) -> int:
    """Return how many elements fill one 64-bit vector."""
    return min(max(8 // max(itemsize, 1), 1), 4)


def worker_slots(vectors: Count, system: System) -> Count:
    """Round vectors up to a multiple of the workers, since a tile is as slow as its busiest one."""
    return ceil_div(vectors, system.workers) * system.workers


def worker_segments(rows: Count, system: System) -> Count:
    """Return how many pieces of rows the busiest worker gets, when all take equal shares of the elements."""
    is_even = (rows % system.workers == 0) | (system.workers % rows == 0)
    return ceil_div(rows, system.workers) + np.logical_not(is_even)


def elements(sizes: Sequence[Count], factors: Sequence[int]) -> int:
    """Multiply the sizes of some factors."""
    return math.prod(map(sizes.__getitem__, factors))


def total_itemsize(tensors: Sequence[Tensor]) -> int:
    """Add up the bytes of one element of each tensor."""
    return sum(tensor.itemsize for tensor in tensors)
