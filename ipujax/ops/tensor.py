"""A `Tensor` says how an operand or a result is cut with its factors. A `Tile` has one block of each."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.graph.ir import Shape, Value
from ipujax.timing import Count, ceil_div

Narrow = Callable[[jax.Array, Any], jax.Array]  # rounds to float16, afresh for each second argument
Types = tuple[tuple[Shape, int], ...]  # each tensor's shape and itemsize


def types(values: Sequence[Value]) -> Types:
    """Return the values' shapes and itemsizes, as a key under which equal operations share one rule."""
    return tuple([(value.shape, value.itemsize) for value in values])


class Halo(NamedTuple):
    """A halo describes an axis that a window slides along, so that neighbouring tiles' blocks overlap.

    Position `p` reads element `p * stride + w * gap - padding` for each `w` in the window. Elements are
    counted after `dilation - 1` zeros have been put between them.
    """

    positions: int
    stride: int
    window: int
    padding: int
    gap: int = 1
    dilation: int = 1
    window_factor: int | None = None  # if the window is cut too

    def window_cuts(self, counts: Sequence[Count]) -> Count:
        return 1 if self.window_factor is None else counts[self.window_factor]

    def reach(self, cuts: Count, window_cuts: Count) -> Count:
        """Return the length that one block of positions reads through one block of the window."""
        last_position = ceil_div(self.positions, cuts) - 1
        last_in_window = ceil_div(self.window, window_cuts) - 1
        return last_position * self.stride + last_in_window * self.gap + 1

    def start(self, cuts: int, block: Any, window_cuts: int, window_block: Any) -> Any:
        first_position = block * ceil_div(self.positions, cuts)
        first_in_window = window_block * ceil_div(self.window, window_cuts)
        return first_position * self.stride + first_in_window * self.gap - self.padding


class Picks(Protocol):
    """Along a first axis with picks, each block has its own choice of elements, fixed when planning."""

    @property
    def factors(self) -> tuple[int, ...]:
        """Return the factors for each of whose blocks there is a choice."""
        ...

    def length(self, counts: Sequence[Count]) -> Count:
        """Return the length of the longest choice."""
        ...

    def indices(self, counts: Shape) -> np.ndarray:
        """Return the choices end to end, each padded with indices past the end of the axis."""
        ...


class Tensor(NamedTuple):
    """A tensor gives each axis a factor. Its methods take `counts`, the blocks along each factor."""

    shape: Shape
    itemsize: int
    axes: tuple[int | None, ...]  # the factor of each axis; None is never cut
    halos: tuple[Halo | None, ...] = ()  # of each axis, if any has one
    is_reshaped: bool = False  # whether an axis of the value was parted in two, to give each a factor
    picks: Picks | None = None

    @staticmethod
    def of(value: Value, axes: Sequence[int | None] | None = None) -> "Tensor":
        factors = (None,) * len(value.shape) if axes is None else tuple(axes)
        return Tensor(value.shape, value.itemsize, factors)

    @property
    def is_plain(self) -> bool:
        """Return whether its blocks are those of some layout of the value."""
        return not self.halos and not self.is_reshaped and not self.picks

    @property
    def picking_factors(self) -> tuple[int, ...]:
        return self.picks.factors if self.picks else ()

    @property
    def factors(self) -> set[int]:
        windows = (halo.window_factor for halo in self.halos if halo)
        return {factor for factor in (*self.picking_factors, *self.axes, *windows) if factor is not None}

    def halo(self, axis: int) -> Halo | None:
        return self.halos[axis] if self.halos else None

    def counts(self, counts: Sequence[Count]) -> Shape:
        """Return the number of blocks along each axis."""
        cuts = tuple(1 if factor is None else counts[factor] for factor in self.axes)
        return (math.prod(counts[factor] for factor in self.picks.factors), *cuts[1:]) if self.picks else cuts

    def block_shape(self, counts: Sequence[Count]) -> Shape:
        cuts = self.counts(counts)
        if self.picks:
            return self.picks.length(counts), *map(ceil_div, self.shape[1:], cuts[1:])
        if not self.halos:
            return tuple(map(ceil_div, self.shape, cuts))
        return tuple(
            halo.reach(cut, halo.window_cuts(counts)) if halo else ceil_div(size, cut)
            for size, cut, halo in zip(self.shape, cuts, self.halos)
        )

    def block_elements(self, counts: Sequence[Count]) -> Count:
        """Count the elements that a block stores: not a dilation's zeros, nor padding past the axis."""
        block = self.block_shape(counts)
        if not self.halos:
            return math.prod(block)
        return math.prod(
            np.minimum(ceil_div(length, halo.dilation), size) if halo else length
            for length, size, halo in zip(block, self.shape, self.halos)
        )


class Tile(NamedTuple):
    """A tile is what a kernel knows of where its blocks lie."""

    counts: Shape
    position: Sequence[Any]  # which block it has along each factor
    narrow: Narrow

    def start(self, tensor: Tensor, axis: int) -> Any:
        """Return the index, in the whole tensor, of the block's first element along an axis."""
        factor = tensor.axes[axis]
        cuts = tensor.counts(self.counts)[axis]
        block = 0 if factor is None else self.position[factor]
        if halo := tensor.halo(axis):
            window_block = 0 if halo.window_factor is None else self.position[halo.window_factor]
            return halo.start(cuts, block, halo.window_cuts(self.counts), window_block)
        return block * ceil_div(tensor.shape[axis], cuts)

    def indices(self, tensor: Tensor, axis: int) -> jax.Array:
        """Return each element's index along an axis, in a shape that broadcasts to the block's."""
        block = tensor.block_shape(self.counts)
        shape = [length if other == axis else 1 for other, length in enumerate(block)]
        return jax.lax.broadcasted_iota(jnp.int32, shape, axis) + self.start(tensor, axis)

    def is_real(self, tensor: Tensor, axis: int) -> Any:
        """Return False where the block is padded along an axis."""
        size = tensor.shape[axis]
        if halo := tensor.halo(axis):
            index, between = jnp.divmod(self.indices(tensor, axis), halo.dilation)
            return (index >= 0) & (index < size) & (between == 0)
        if size % tensor.counts(self.counts)[axis] == 0:
            return True
        return self.indices(tensor, axis) < size

    def filled(self, block: jax.Array, tensor: Tensor, factors: Sequence[int], fill: Any) -> jax.Array:
        """Return a block with `fill` in its padding along these factors, where anything may lie."""
        for axis, factor in enumerate(tensor.axes):
            if factor in factors and (is_real := self.is_real(tensor, axis)) is not True:
                block = jnp.where(is_real, block, jnp.asarray(fill, block.dtype))
        return block

    def is_first(self, factors: Sequence[int]) -> Any:
        """Return whether the tile has the first block along all these factors."""
        return sum(self.position[factor] for factor in factors) == 0
