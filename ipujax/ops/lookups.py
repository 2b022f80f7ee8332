"""Describe what a gather or a scatter looks up, and one tile's part in it.

A tile looks at all its indices, and serves those in its rows.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ipujax.graph.ir import Node, Shape, Value
from ipujax.ops.rule import Rule
from ipujax.ops.tensor import Tensor, Tile

_Mode = jax.lax.GatherScatterMode


class Lookup(NamedTuple):
    """A lookup holds the dimension numbers of a gather or a scatter, under one set of names."""

    table: Value
    rows: Value  # a gather's result, or a scatter's updates
    windows: dict[int, int]  # for an axis of the table, the axis of the rows that slides along it
    row_axes: Sequence[int]  # the axes of the table of which a lookup takes one element
    indexed_axes: Sequence[int]  # the axis of the table that each column of the indices is for
    batching: dict[int, int]  # for a batch axis of the indices, that of the table

    @staticmethod
    def of(node: Node) -> "Lookup":
        """Decode a node's dimension numbers."""
        numbers = node.params["dimension_numbers"]
        table = node.inputs[0]
        if node.name == "gather":
            rows = node.outputs[0]
            window_axes = numbers.offset_dims
            row_axes = numbers.collapsed_slice_dims
            indexed_axes = numbers.start_index_map
            batch_axes = numbers.start_indices_batching_dims
        else:
            rows = node.inputs[2]
            window_axes = numbers.update_window_dims
            row_axes = numbers.inserted_window_dims
            indexed_axes = numbers.scatter_dims_to_operand_dims
            batch_axes = numbers.scatter_indices_batching_dims
        batching = dict(zip(batch_axes, numbers.operand_batching_dims))
        kept = (axis for axis in range(len(table.shape)) if axis not in (*row_axes, *batching.values()))
        return Lookup(table, rows, dict(zip(kept, window_axes)), row_axes, indexed_axes, batching)

    @staticmethod
    def of_window(table: Value, window: Value) -> "Lookup":
        """Describe a dynamic slice, or its update, as one lookup."""
        axes = range(len(table.shape))
        return Lookup(table, window, dict(zip(axes, axes)), (), axes, {})

    @property
    def window_shape(self) -> Shape:
        """Return the shape of the part of the table that one lookup takes."""
        axes = range(len(self.table.shape))
        return tuple(self.rows.shape[self.windows[axis]] if axis in self.windows else 1 for axis in axes)

    @property
    def lookup_axes(self) -> tuple[int, ...]:
        """Return the axes of the rows that come from the indices."""
        return tuple(axis for axis in range(len(self.rows.shape)) if axis not in self.windows.values())


class _Lookups:
    """This works out where each of a tile's lookups falls in its block of the table.

    The axes of the width are taken whole. The arrays here have the other axes of the rows.
    """

    def __init__(self, node: Node, table: Tensor, rows: Tensor, indices: jax.Array, tile: Tile) -> None:
        numbers = Lookup.of(node)
        self._rows = rows
        self._tile = tile
        width = {axis: along for axis, along in numbers.windows.items() if rows.axes[along] == axis}
        self.table_width = tuple(width)
        self.rows_width = tuple(width.values())
        self.axes = [axis for axis in range(len(rows.shape)) if axis not in self.rows_width]
        self.shape = tuple(rows.block_shape(tile.counts)[axis] for axis in self.axes)
        sliding = [self.axes.index(axis) for axis in numbers.windows.values() if axis in self.axes]
        indices = jnp.expand_dims(as_int32(indices), sliding)

        self.is_in_bounds = jnp.ones(self.shape, bool)  # the whole window, in the whole table
        self.is_here = jnp.ones(self.shape, bool)
        # A leading axis of one gives a table with nothing but width something to be indexed by.
        self.places = [jnp.zeros(self.shape, jnp.int32)]
        for axis, length in enumerate(table.block_shape(tile.counts)):
            along = numbers.windows.get(axis)
            last_start = table.shape[axis] - (1 if along is None else rows.shape[along])
            start = (
                indices[..., numbers.indexed_axes.index(axis)]
                if axis in numbers.indexed_axes
                else jnp.int32(0)
            )
            self.is_in_bounds &= (start >= 0) & (start <= last_start)
            if axis in width:
                continue
            if axis in numbers.batching.values():
                along = rows.axes.index(axis)
            offset = 0 if along is None else self.index(along)
            place = start.clip(0, max(last_start, 0)) + offset - tile.start(table, axis)
            self.is_here &= (place >= 0) & (place < length)
            self.places.append(jnp.broadcast_to(place, self.shape))

    def index(self, axis: int) -> jax.Array:
        """Return each lookup's index along an axis of all the rows."""
        return self._tile.indices(self._rows, axis).squeeze(self.rows_width)

    def is_real(self) -> jax.Array:
        """Return False for each lookup that only pads the block."""
        inside = (self.index(axis) < self._rows.shape[axis] for axis in self.axes)
        return functools.reduce(jnp.logical_and, inside, jnp.bool_(True))

    def number(self) -> jax.Array:
        """Return each lookup's number among those of all the tiles."""
        number = jnp.zeros(self.shape, jnp.int32)
        for axis in self.axes:
            number = number * self._rows.shape[axis] + self.index(axis)
        return number

    def across_width(self, array: jax.Array) -> jax.Array:
        return array.reshape(*array.shape, *(1,) * len(self.rows_width))


def holds_numbers(node: Node) -> bool:
    """Return whether a table can be added up, as tiles do to join what they serve. Random keys cannot."""
    return not jnp.issubdtype(node.inputs[0].dtype, jax.dtypes.prng_key)


def gather_on_tile(rule: Rule, node: Node, blocks: Sequence[jax.Array], tile: Tile) -> jax.Array:
    """Return the rows that this tile has, and zeros for the others."""
    table, indices = blocks
    lookups = _Lookups(node, rule.operands[0], rule.results[0], indices, tile)
    table = _width_last(table, lookups.table_width)[None]
    rows = table.at[*lookups.places].get(mode="clip", wrap_negative_indices=False)
    zero = jnp.zeros((), table.dtype)
    rows = jnp.where(lookups.across_width(lookups.is_here), rows, zero)
    if node.params["mode"] == _Mode.FILL_OR_DROP:
        fill = jnp.where(
            tile.is_first(rule.reduced), jnp.asarray(node.params["fill_value"], table.dtype), zero
        )
        rows = jnp.where(lookups.across_width(lookups.is_in_bounds), rows, fill)
    return _width_back(rows, lookups.rows_width)


def scatter_on_tile(rule: Rule, node: Node, blocks: Sequence[jax.Array], tile: Tile) -> Any:
    """Return the table after this tile's updates. An overwritten one comes with each writer's number."""
    table, indices, updates = blocks
    lookups = _Lookups(node, rule.operands[0], rule.operands[2], indices, tile)
    is_served = lookups.is_here & lookups.is_real()
    if node.params["mode"] != _Mode.CLIP:
        is_served &= lookups.is_in_bounds
    places = jnp.where(is_served, 0, 1), *lookups.places[1:]  # the others fall off the leading axis

    if node.name in ("scatter-add", "scatter-sub", "scatter-mul"):  # the old table must count only once
        neutral = jnp.asarray(1 if node.name == "scatter-mul" else 0, table.dtype)
        table = jnp.where(tile.is_first(rule.reduced), table, neutral)
    table = _width_last(table, lookups.table_width)[None]
    options = {"mode": "drop", "wrap_negative_indices": False}
    method = {"scatter": "set", "scatter-sub": "subtract"}.get(node.name, node.name.removeprefix("scatter-"))
    table = getattr(table.at[*places], method)(_width_last(updates, lookups.rows_width), **options)
    if node.name != "scatter":
        return _width_back(table[0], lookups.table_width)
    writers = jnp.full(table.shape[: len(places)], -1, jnp.int32).at[*places].max(lookups.number(), **options)
    writers = jnp.broadcast_to(lookups.across_width(writers), table.shape)
    return _width_back(table[0], lookups.table_width), _width_back(writers[0], lookups.table_width)


def joined_tables(node: Node, partials: Any) -> Any:
    """Join the tables that tiles have updated, which are stacked on a leading axis."""
    if node.name == "scatter":  # the last writer wins
        tables, writers = partials
        last = writers.argmax(0, keepdims=True)
        return jnp.take_along_axis(tables, last, 0)[0], writers.max(0)
    if node.name == "scatter-mul":
        return partials.prod(0, partials.dtype)
    if node.name in ("scatter-min", "scatter-max"):
        return functools.reduce(jnp.minimum if node.name == "scatter-min" else jnp.maximum, partials)
    return partials.sum(0, partials.dtype)


def as_int32(indices: jax.Array) -> jax.Array:
    """Narrow indices, so that one that is too wide stays out of bounds."""
    own, wanted = jnp.iinfo(indices.dtype), jnp.iinfo(jnp.int32)
    if own.max > wanted.max:
        indices = indices.clip(max(own.min, wanted.min), wanted.max)
    return indices.astype(jnp.int32)


def _width_last(block: jax.Array, width: Sequence[int]) -> jax.Array:
    return jnp.moveaxis(block, width, range(-len(width), 0))


def _width_back(block: jax.Array, width: Sequence[int]) -> jax.Array:
    return jnp.moveaxis(block, range(-len(width), 0), width)
