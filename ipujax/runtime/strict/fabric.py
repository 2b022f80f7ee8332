"""Carry out exchanges from their records alone.

Each reads the tiles that its source names and writes those that its target names. It only moves
elements, so `receipts` can send numbers through the same functions, and see who sent what.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.graph.ir import OFF_CHIP, Node, Shape, Value, constant
from ipujax.ops.tensor import Halo
from ipujax.plan.tiles.cost import early_stages
from ipujax.plan.tiles.exchanges import Exchange, Footprint, Held, Kind, Level
from ipujax.plan.tiles.layout import Split
from ipujax.plan.tiles.program import Program
from ipujax.runtime.strict.stores import (
    Store,
    Undelivered,
    cut,
    is_stored,
    paste,
    positions,
    rows_at,
    split_addresses,
    take,
)

# Joins partial results that are stacked on the first axis. It is also told among how many tiles each
# stage so far has shared out the elements.
Join = Callable[[Any, Shape], Any]


class Inbox(NamedTuple):
    """An inbox holds a delivered operand: the kernel's block `i` has `blocks[rows[i]]`.

    So the copies of a multicast need only be made for the tiles that are computing.
    """

    blocks: Any
    rows: np.ndarray

    def delivered(self) -> jax.Array:
        return take(self.blocks, self.rows)


class Fabric:
    """The fabric carries out the exchanges of one program, over the stores of its values."""

    def __init__(self, program: Program, stores: Mapping[Value, Any]) -> None:
        self.program = program
        self.stores = stores
        self._read: dict[tuple[Value, Held], Any] = {}

    def read(self, value: Value, source: Held) -> Any:
        """Read a value from the tiles of the stored values behind it."""
        if (value, source) not in self._read:
            self._read[value, source] = self._assemble(value, source)
        return self._read[value, source]

    def _assemble(self, value: Value, source: Held) -> Any:
        if value.is_literal:
            return self.literal(value)
        if view := self.program.views.nodes.get(value):
            results = self.view(view, [self.read(operand, source) for operand in view.inputs])
            return results[view.outputs.index(value)]
        if value not in source.values:
            raise Undelivered(f"an exchange does not say where {value} is")
        held = self.stores[value]
        layout = source.layouts[source.values.index(value)]
        if isinstance(held, Store):
            return held.read(source.placement, layout)
        if is_stored(value) and (layout, source.placement) != (None, self.program.placements[value]):
            raise Undelivered(f"{value} is not on the tiles where an exchange looks for it")
        return held

    def literal(self, value: Value) -> Any:
        return constant(value)

    def view(self, node: Node, operands: list[Any]) -> list[Any]:
        return node.apply(*operands)

    def write(self, value: Value, array: Any, target: Held) -> Any:
        """Put a value on the tiles of its target."""
        (layout,) = target.layouts
        if layout is None or not is_stored(value):
            return array
        return Store.of(
            array, value.shape, target.placement, layout, self.program.target.tiles(target.placement)
        )

    def fetch(self, exchange: Exchange, split: Split, tiles: int) -> Inbox:
        """Bring an operand to the tiles that the exchange names. The kernel has `split`, and looks there."""
        source = exchange.held
        target = exchange.footprint
        addresses = split_addresses(target.split, tiles)
        blocks, rows = distributed(self.read(exchange.value, source), target)
        in_first_split = rows[addresses < tiles]
        is_shared = len(np.unique(in_first_split)) < len(in_first_split)
        crosses = tiles > 1 and bool(source.values)
        require_kind(exchange, Kind.MULTICAST if is_shared else Kind.ALL_TO_ALL, crosses)
        return Inbox(blocks, rows[rows_at(addresses, split_addresses(split, tiles))])

    def send(self, exchange: Exchange, computed: Any, split: Split, tiles: int, join: Join) -> Any:
        """Take a result from the tiles that the exchange names. The kernel has `split`, and left it there.

        What arrives has a leading axis of partial results, which each tile has still to join.
        """
        source = exchange.footprint
        target = exchange.held
        rows = rows_at(split_addresses(split, tiles), split_addresses(source.split, tiles))
        partials = jax.tree.map(lambda x: _by_block(take(x, rows), source), computed)
        depth, depth_in_time = jax.tree.leaves(partials)[0].shape[:2]
        is_joined = exchange.kind in (Kind.REDUCE_SCATTER, Kind.LOCAL) and depth * depth_in_time > 1
        require_kind(exchange, Kind.REDUCE_SCATTER if is_joined else Kind.ALL_TO_ALL, tiles > 1)
        if is_joined:
            sharing: Shape = ()
            for stage in early_stages(depth):
                sharing = *sharing, int(stage.holders)
                partials = _joined_in_groups(partials, int(stage.groups), sharing, join)
        else:  # if several tiles have a block, they have computed the same
            partials = jax.tree.map(lambda x: x[:1, :1], partials)

        def moved(blocks: jax.Array) -> Any:
            return self.write(exchange.value, _whole(blocks, source).reshape(exchange.value.shape), target)

        return jax.tree.map(lambda x: jax.vmap(moved)(x.reshape(-1, *x.shape[2:])), partials)


def require_kind(exchange: Exchange, kind: Kind, crosses: bool = True) -> None:
    """Stop unless an exchange is of the kind that can do what its two ends ask."""
    needed = kind if crosses else Kind.LOCAL, Level.TILES
    if any(isinstance(end, Held) and end.placement == OFF_CHIP for end in (exchange.source, exchange.target)):
        needed = (Kind.COPY, Level.STREAMING) if kind is not Kind.REDUCE_SCATTER else None
    if (exchange.kind, exchange.level) != needed:
        raise Undelivered(f"a {exchange.kind} by {exchange.level} cannot deliver {exchange.value}")


def distributed(array: Any, footprint: Footprint) -> Inbox:
    """Return a tensor as the blocks that a kernel's tiles work on."""
    return Inbox(_blocks(array, footprint), _block_numbers(footprint))


def gathered(inbox: Inbox, footprint: Footprint) -> jax.Array:
    """Join a kernel's blocks into a tensor, for an operation that runs whole."""
    _, firsts = np.unique(_block_numbers(footprint), return_index=True)
    return _whole(take(inbox.blocks, inbox.rows[firsts]), footprint)


def _block_numbers(footprint: Footprint) -> np.ndarray:
    """Return which of `_blocks` each of a kernel's blocks works on."""
    counts = footprint.split.counts
    tensor = footprint.tensor
    grid = positions(counts)
    numbers = np.zeros(grid.shape[1], int)
    for factor in tensor.picking_factors:
        numbers = numbers * counts[factor] + grid[factor]
    for axis, factor in enumerate(tensor.axes):
        halo = tensor.halo(axis)
        for each in (factor, halo.window_factor if halo else None):
            if each is not None:
                numbers = numbers * counts[each] + grid[each]
    return numbers


def _blocks(array: Any, footprint: Footprint) -> jax.Array:
    """Return each different block that some tile wants, with its halos, as `[block, *its shape]`."""
    counts = footprint.split.counts
    tensor = footprint.tensor
    array = jnp.reshape(array, tensor.shape)
    if tensor.picks:
        array = jnp.take(array, tensor.picks.indices(counts), 0, mode="fill", fill_value=0)
    cuts = list(tensor.counts(counts))
    for axis, halo in enumerate(tensor.halos):
        if halo:
            array = _with_halos(array, axis, halo, cuts[axis], halo.window_cuts(counts))
            cuts[axis] *= halo.window_cuts(counts)
    return cut(array, tuple(cuts))


def _with_halos(array: jax.Array, axis: int, halo: Halo, cuts: int, window_cuts: int) -> jax.Array:
    """Lay out an axis as its overlapping blocks end to end, with zeros where the value has no element."""
    block, window_block = positions((cuts, window_cuts))
    starts = halo.start(cuts, block, window_cuts, window_block)
    index, between = np.divmod(
        (starts[:, None] + np.arange(halo.reach(cuts, window_cuts))).ravel(), halo.dilation
    )
    is_real = (index >= 0) & (index < array.shape[axis]) & (between == 0)
    return jnp.take(array, np.where(is_real, index, array.shape[axis]), axis, mode="fill", fill_value=0)


def _whole(blocks: jax.Array, footprint: Footprint) -> jax.Array:
    """Undo `_blocks`, if the blocks do not overlap."""
    counts = footprint.split.counts
    tensor = footprint.tensor
    if blocks.shape[1:] != tensor.block_shape(counts):
        raise Undelivered(f"blocks of shape {blocks.shape[1:]} are sent as if {tensor.block_shape(counts)}")
    if tensor.picks:
        indices = tensor.picks.indices(counts)
        picked = paste(blocks, (len(indices), *tensor.shape[1:]), tensor.counts(counts))
        return take(picked, indices.argsort()[: tensor.shape[0]])
    starts = tuple(halo.padding if halo else 0 for halo in tensor.halos)
    return paste(blocks, tensor.shape, tensor.counts(counts), starts)


def _by_block(computed: jax.Array, footprint: Footprint) -> jax.Array:
    """Arrange partial results as `[tile that has a part, serial split, block of the result, *its shape]`."""
    split, tensor = footprint
    grid: Shape = tuple(count for pair in zip(split.serial_splits, split.parallel) for count in pair)
    own = [factor for factor in (*tensor.picking_factors, *tensor.axes) if factor is not None]
    others = [factor for factor in range(len(split.serial_splits)) if factor not in own]
    order = [2 * f + 1 for f in others] + [2 * f for f in others] + [2 * f + i for f in own for i in (0, 1)]
    block = computed.shape[1:]
    arranged = computed.reshape(*grid, *block).transpose(*order, *range(len(grid), len(grid) + len(block)))
    depths = (
        math.prod(counts[factor] for factor in others) for counts in (split.parallel, split.serial_splits)
    )
    return arranged.reshape(*depths, math.prod(tensor.counts(split.counts)), *block)


def _joined_in_groups(partials: Any, groups: int, sharing: Shape, join: Join) -> Any:
    """Run an early stage of a reduction. Tile `i` is in group `i % groups`, so some groups have one more."""
    holders = sharing[-1]
    larger = len(jax.tree.leaves(partials)[0]) - groups * holders
    even = jax.tree.map(lambda x: x[: groups * holders].reshape(holders, groups, *x.shape[1:]), partials)
    if not larger:
        return join(even, sharing)
    with_more = jax.tree.map(lambda x, y: jnp.concatenate([x[:, :larger], y[None, -larger:]]), even, partials)
    without = jax.tree.map(lambda x: x[:, larger:], even)
    return jax.tree.map(lambda *x: jnp.concatenate(x), join(with_more, sharing), join(without, sharing))
