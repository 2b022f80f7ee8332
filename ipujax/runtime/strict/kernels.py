"""Compute on the tiles: a rule's `on_tile` is mapped over the blocks that have been delivered."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipujax import ops
from ipujax.graph import accelerators
from ipujax.graph.ir import Node, Shape, Value, constant
from ipujax.ops import pointwise
from ipujax.ops.tensor import Tensor, Tile
from ipujax.plan.tiles.exchanges import Footprint
from ipujax.plan.tiles.layout import Layout, block_shape
from ipujax.plan.tiles.program import Superstep
from ipujax.runtime.rounding import Rounding, whole_shape, widened
from ipujax.runtime.strict.fabric import Inbox, distributed, gathered
from ipujax.runtime.strict.stores import is_stored, positions, take

_CACHE_BYTES = 2**22  # of operands: running so many tiles at once keeps their copies in the host's cache


class TileKernel:
    """This runs a superstep's kernel. An operand is an `Inbox`, or what every tile knows, as a literal."""

    def __init__(self, step: Superstep, rule: ops.Rule, rounding: Rounding) -> None:
        self.step = step
        self.rule = rule
        self.node = step.nodes[0]
        self.rounding = rounding
        self.is_on_tiles = rule.runs_on_tiles(self.node)
        self._from_finite: Any = False  # known only in a watched run

    def run(self, operands: Sequence[Any]) -> list[Any]:
        """Return each result as `[block of the split, *its shape]`. It is not yet joined or finished."""
        if isinstance(self.rule, pointwise.Pointwise):
            return self._chain(operands)
        if not self.is_on_tiles:
            return self._whole(operands)
        if self.rounding.watch and self.rounding.applies_to(self.node):
            self._from_finite = jnp.stack([jnp.isfinite(x).all() for x in self._gathered(operands)]).all()
        return self._on_tiles(operands)

    def join(self, partials: Any, sharing: Shape) -> Any:
        joined = self.rule.join(self._widened_node, partials)
        if not self._guards_overflow:
            return joined
        return self.rounding.without_infinity(joined, jnp.isfinite(partials).all(0))

    def finish(self, value: Value, partial: Any, layout: Layout) -> jax.Array:
        """Make a result from its joined blocks, which lie in this layout."""
        if not self.is_on_tiles:
            return partial
        if not self.rounding.applies_to(self.node) or value is not self.node.outputs[0]:
            return accelerators.rounded(self.rule.finish(self.node.replace(outputs=(value,)), partial))
        wide = self.rule.finish(self._widened_node, partial)
        starts = _first_indices(value, layout.counts)
        narrowed = self.rounding.narrow_result(self.node, wide, self._from_finite, starts)
        self._in_blocks(layout.counts).mark(self.node, wide, narrowed, self._from_finite)
        return narrowed

    def _in_blocks(self, counts: Shape) -> Rounding:
        return self.rounding.watching(lambda watch: watch.in_blocks(counts))

    def _gathered(self, operands: Sequence[Any]) -> list[Any]:
        return [
            gathered(operand, Footprint(self.step.split, tensor)) if isinstance(operand, Inbox) else operand
            for operand, tensor in zip(operands, self.rule.operands)
        ]

    @functools.cached_property
    def _widened_node(self) -> Node:
        return widened(self.node, ())[0] if self.rounding.applies_to(self.node) else self.node

    @property
    def _guards_overflow(self) -> bool:
        """Whether each tile replaces its own infinities. A watch must see them first."""
        rounding = self.rounding
        return rounding.overflow != "inf" and rounding.watch is None and rounding.applies_to(self.node)

    def _on_tiles(self, operands: Sequence[Any]) -> list[Any]:
        """Run the tiles in waves. A tile's serial splits are independent, so they may share a wave."""
        counts = self.step.split.counts
        inboxes = {index: inbox for index, inbox in enumerate(operands) if isinstance(inbox, Inbox)}

        def on_tile(number: jax.Array, position: Sequence[jax.Array], delivered: dict[int, Any]) -> list[Any]:
            blocks = [delivered.get(index, operand) for index, operand in enumerate(operands)]
            return self._on_tile(number, position, blocks)

        def wave(numbers: Any, grid_positions: Any, rows: dict[int, Any]) -> list[Any]:
            delivered = {index: take(inboxes[index].blocks, rows[index]) for index in inboxes}
            return jax.vmap(on_tile)(numbers, grid_positions, delivered)

        total = math.prod(counts)
        rows = {index: inbox.rows for index, inbox in inboxes.items()}
        work = np.arange(total, dtype=np.int32), list(positions(counts)), rows
        tile_bytes = sum(
            math.prod(blocks.shape[1:]) * blocks.dtype.itemsize for blocks, _ in inboxes.values()
        )
        width = _largest_divisor(total, max(1, _CACHE_BYTES // max(tile_bytes, 1)))
        if width == total:
            return wave(*work)
        results = jax.lax.map(lambda some: wave(*some), jax.tree.map(lambda x: x.reshape(-1, width), work))
        return jax.tree.map(lambda x: x.reshape(total, *x.shape[2:]), results)

    def _on_tile(self, number: jax.Array, position: Sequence[jax.Array], blocks: Sequence[Any]) -> list[Any]:
        tile = Tile(self.step.split.counts, position, self.rounding.of_partial_sums(self.node, number))
        if not self.rounding.applies_to(self.node):
            return self.rule.on_tile(self.node, blocks, tile)
        first, *others = self.rule.on_tile(*widened(self.node, blocks), tile)
        if self._guards_overflow:
            factors = range(len(tile.counts))
            real = (
                tile.filled(block, tensor, factors, 0) for block, tensor in zip(blocks, self.rule.operands)
            )
            from_finite = jnp.stack([jnp.isfinite(block).all() for block in real]).all()
            first = self.rounding.without_infinity(first, from_finite)
        return [first, *others]

    def _whole(self, operands: Sequence[Any]) -> list[Any]:
        """Run an operation whole. Its blocks still arrive and leave by their exchanges."""
        split = self.step.split
        rule = self.rule
        narrow = self.rounding.of_partial_sums(self.node)
        compute = functools.partial(rule.compute, counts=(1,) * len(rule.sizes), narrow=narrow)
        results = self.rounding.apply(self.node, self._gathered(operands), compute)
        return [
            distributed(array, Footprint(split, tensor)).delivered() if is_stored(value) else array
            for array, value, tensor in zip(results, self.step.results, rule.results)
        ]

    def _chain(self, operands: Sequence[Any]) -> list[Any]:
        """Run elementwise work, which treats the axis of tiles like any other and needs no map."""
        split = self.step.split
        sizes = self.rule.sizes
        shape = math.prod(split.counts), *block_shape(sizes, split.counts)
        tensors = dict(zip(self.step.operands, self.rule.operands))
        every_axis = Tensor(sizes, 0, tuple(range(len(sizes))))
        registers = {value: inbox.delivered() for value, inbox in zip(self.step.operands, operands)}

        def read(value: Value) -> Any:
            if value.is_literal:
                return constant(value)
            return jnp.expand_dims(registers[value], range(1 + len(value.shape), len(shape)))

        for node in self.step.nodes:
            operation = ops.traits(node)
            if operation.is_positional and not operation.is_random:
                results = [_iota(node, shape, split.counts)]
            elif operation.is_random:  # a generator knows only whole tensors
                (key,) = node.inputs
                own_keys = Inbox(registers[key], np.arange(shape[0]))
                keys = gathered(own_keys, Footprint(split, tensors.get(key, every_axis)))
                results = [distributed(node.apply(keys)[0], Footprint(split, every_axis)).delivered()]
            else:
                compute = functools.partial(pointwise.apply_in_chain, shape=shape)
                is_stochastic = self.rounding.is_stochastic(node)
                starts = _first_indices(node.outputs[0], split.counts) if is_stochastic else 0
                results = self._in_blocks(split.counts).apply(
                    node, list(map(read, node.inputs)), compute, starts
                )
            registers.update(zip(node.outputs, results))
        return [registers[value] for value in self.step.results]


def _iota(node: Node, shape: Shape, counts: Shape) -> jax.Array:
    axis = node.params["dimension"]
    starts = positions(counts)[axis].reshape(-1, *(1,) * len(counts)) * shape[1 + axis]
    indices = jax.lax.broadcasted_iota(jnp.int32, shape, 1 + axis) + starts
    return indices.astype(node.outputs[0].dtype)


def _first_indices(value: Value, counts: Shape) -> np.ndarray:
    """Return the flat index of each block's first element, with axes to broadcast over the block."""
    shape = whole_shape(value)
    block = block_shape(value.shape, counts)
    steps = [size * math.prod(shape[axis + 1 :]) for axis, size in enumerate(block)]
    starts = (np.array(steps, np.int64) @ positions(counts)).astype(np.uint32)
    return starts.reshape(-1, *(1,) * len(shape))


def _largest_divisor(count: int, most: int) -> int:
    return next(divisor for divisor in range(min(count, most), 0, -1) if count % divisor == 0)
