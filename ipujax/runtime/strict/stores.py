"""Stores hold the tiles' blocks. A block is found by the number of its tile, and in no other way."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.graph.ir import Placement, Shape, Value
from ipujax.ops.rule import stacked
from ipujax.plan.tiles.layout import Layout, Split, block_shape
from ipujax.plan.tiles.program import Program


class Undelivered(RuntimeError):
    """A tile lacks a block that it needs. That is a fault of the plan, never of the user's."""


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["blocks"],
    meta_fields=["shape", "placement", "layout", "tiles"],
)
@dataclasses.dataclass(frozen=True)
class Store:
    """A store is a value on the chip. Tile `addresses[i]` has `blocks[i]`, whose padding may be anything."""

    blocks: Any  # [tile, *block]
    shape: Shape
    placement: Placement
    layout: Layout
    tiles: int  # of the placement

    def __post_init__(self) -> None:
        if len(np.unique(self.addresses)) < len(self.addresses):
            raise Undelivered(f"the layout {self.layout!r} puts several blocks on one tile")

    @staticmethod
    def of(array: Any, shape: Shape, placement: Placement, layout: Layout, tiles: int) -> "Store":
        return Store(cut(array, layout.counts), shape, placement, layout, tiles)

    @property
    def addresses(self) -> np.ndarray:
        return layout_addresses(self.layout, self.tiles)

    def on(self, placement: Placement, addresses: np.ndarray, block: Shape) -> jax.Array:
        """Return the block that each of these tiles holds."""
        if placement != self.placement or self.blocks.shape[1:] != block:
            raise Undelivered(f"IPU {placement} holds no blocks of shape {block} of this value")
        return take(self.blocks, rows_at(self.addresses, addresses))

    def viewed(self, shape: Shape, axes: Sequence[int | None]) -> "Store":
        """Return it with each block's axes in this order. A None stands for a whole axis of a reshape."""
        if any(count > 1 and axis not in axes for axis, count in enumerate(self.layout.counts)):
            raise Undelivered(f"no tile can reshape a value in the layout {self.layout!r} to {shape}")
        kept = [1 + axis for axis in axes if axis is not None]
        blocks = self.blocks.transpose(0, *kept) if len(kept) == len(self.shape) else self.blocks
        block = [size if axis is None else self.blocks.shape[1 + axis] for size, axis in zip(shape, axes)]
        blocks = blocks.reshape(len(blocks), *block)
        counts = tuple(1 if axis is None else self.layout.counts[axis] for axis in axes)
        strides = tuple(0 if axis is None else self.layout.strides[axis] for axis in axes)
        layout = Layout(counts, strides, self.layout.first)
        rows = rows_at(self.addresses, layout_addresses(layout, self.tiles))
        return Store(take(blocks, rows), shape, self.placement, layout, self.tiles)

    def read(self, placement: Placement, layout: Layout | None) -> jax.Array:
        """Return the value, for a reader who believes that it lies in this layout."""
        if layout is None or len(layout.counts) != len(self.shape) or min(layout.counts, default=1) < 1:
            raise Undelivered(f"a value in the layout {self.layout!r} is read as if in {layout!r}")
        addresses = layout_addresses(layout, self.tiles)
        return paste(
            self.on(placement, addresses, block_shape(self.shape, layout.counts)), self.shape, layout.counts
        )


def is_stored(value: Value) -> bool:
    """Return whether a value lies on tiles. Tokens and empty arrays do not."""
    return value.size > 0 and not value.opaque


def loaded(program: Program, value: Value, given: Any) -> Any:
    """Put an array on the tiles as the host would. It stays whole if the plan gives it no layout."""
    layout = program.layouts.get(value)
    if layout is None or isinstance(given, Store) or not is_stored(value):
        return given
    placement = program.placements[value]
    return Store.of(given, value.shape, placement, layout, program.target.tiles(placement))


def unloaded(held: Any) -> Any:
    """Read a store as the host would. Anything else is already whole."""
    return held.read(held.placement, held.layout) if isinstance(held, Store) else held


def positions(counts: Shape) -> np.ndarray:
    """Return where each block of a grid lies, in row-major order, as `[axis, block]`."""
    return np.indices(counts, np.int32).reshape(len(counts), math.prod(counts))


@functools.lru_cache(2**12)
def layout_addresses(layout: Layout, tiles: int) -> np.ndarray:
    """Return the tile of each of a layout's blocks, in row-major order."""
    return _tile_numbers(positions(layout.counts), layout.strides, layout.first, tiles)


@functools.lru_cache(2**12)
def split_addresses(split: Split, tiles: int) -> np.ndarray:
    """Return `serial split * tiles + tile` for each of a kernel's blocks, in row-major order."""
    serial_splits, grid = np.divmod(positions(split.counts), np.array(split.parallel, int)[:, None])
    serial = np.ravel_multi_index(tuple(serial_splits), split.serial_splits) if split.serial_splits else 0
    addresses = serial * tiles + _tile_numbers(grid, split.strides, split.first, tiles)
    if len(np.unique(addresses)) < len(addresses):
        raise Undelivered(f"the split {split!r} gives one tile several blocks at once")
    return addresses


def _tile_numbers(grid: np.ndarray, strides: Sequence[int], first: int, tiles: int) -> np.ndarray:
    """Number a run of tiles. It may wrap around the chip, but no more than once."""
    offsets = np.array(strides, int) @ grid
    if not 0 <= first < tiles or offsets.max() >= tiles:
        raise Undelivered(f"blocks from tile {first}, at strides of {strides}, run off a chip of {tiles}")
    return (first + offsets) % tiles


def rows_at(held: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Find each `wanted` address among those `held`. A block that nobody takes is a fault too."""
    order = held.argsort()
    rows = order[held.searchsorted(wanted, sorter=order).clip(max=len(held) - 1)]
    if (missing := wanted[held[rows] != wanted]).size:
        raise Undelivered(f"nothing was put at the address {missing[0]}")
    if len(held) != len(wanted):
        raise Undelivered(f"{len(held)} blocks were put where {len(wanted)} are taken")
    return rows


def take(blocks: Any, rows: Any) -> jax.Array:
    """Return `blocks[rows]`, with no copy if the rows are known to be all of them in order."""
    if isinstance(rows, np.ndarray) and np.array_equal(rows, np.arange(len(blocks))):
        return blocks
    if len(blocks) == 1:
        return jnp.broadcast_to(blocks, (len(rows), *blocks.shape[1:]))
    return jnp.asarray(blocks).at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)


def cut(array: Any, counts: Shape) -> jax.Array:
    """Cut an array into `[block, *its shape]` in row-major order, padded with zeros."""
    rank = len(counts)
    grid = stacked(jnp.asarray(array), counts)
    blocks = grid.transpose(*range(0, 2 * rank, 2), *range(1, 2 * rank, 2))
    return blocks.reshape(math.prod(counts), *blocks.shape[rank:])


def paste(blocks: jax.Array, shape: Shape, counts: Shape, starts: Shape | None = None) -> jax.Array:
    """Undo `cut`. With `starts`, the array begins so far into the first block."""
    rank = len(shape)
    grid = blocks.reshape((*counts, *blocks.shape[1:]))
    padded = grid.transpose([axis + half for axis in range(rank) for half in (0, rank)])
    padded = padded.reshape([count * size for count, size in zip(counts, blocks.shape[1:])])
    starts = starts or (0,) * rank
    if padded.shape == shape:
        return padded
    return jax.lax.slice(padded, starts, [start + size for start, size in zip(starts, shape)])
