"""Matrix products on the tile's matrix unit (AMP).

The cycle counts follow PopLibs' estimator (poplin/PerformanceEstimation.hpp): the supervisor loads a
block of weights, then the workers stream rows through it.
"""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np

from ipujax.graph.ir import Node, Shape, Value
from ipujax.hardware import System
from ipujax.ops import partial_sums, rearranging
from ipujax.ops.dimensions import from_rule
from ipujax.ops.rearranging import Origin, Storage
from ipujax.ops.registry import register
from ipujax.ops.rule import (
    NARROW,
    Group,
    Rule,
    accumulator_dtype,
    elements,
    is_float,
    lanes,
    worker_slots,
)
from ipujax.ops.tensor import Narrow, Tensor, Tile, Types, types
from ipujax.timing import Count, Work, ceil_div

DEPTH = {"float32": 8, "mixed": 16, "float16": 16, "float8": 32, "scalar": 1}  # inputs of a block
_DOT_PRODUCT_SLOTS = 9  # to start one dot product outside the matrix unit
SCALAR_MAC_SLOTS = 7
_FLOAT8_BLOCK_SLOTS = 161  # more than the float16 kernel takes over a block
_WIDENING_SLOTS = 0.5  # [assumed] for a float8 element, on a chip without the unit


def amp_mode(dtype: Any, result_dtype: Any, partials: str, system: System) -> str:
    """Which of the chip's matmul rates applies."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return "scalar"
    if not is_float(dtype) or dtype.itemsize >= 4:
        return "float32"
    if dtype.itemsize == 1 and system.has_float8:
        return "float8"
    return "float16" if has_float16_partials(result_dtype, partials) else "mixed"


def has_float16_partials(result_dtype: Any, partials: str) -> bool:
    return partials == "float16" and result_dtype in NARROW


def products_per_rounding(mode: str, result_dtype: Any, partials: str) -> int:
    """Float16 partial sums are stored, and so rounded, once a block. 0 if they are kept in float32."""
    return (
        DEPTH[mode] if mode in ("float16", "float8") and has_float16_partials(result_dtype, partials) else 0
    )


def amp_groups(mode: str, system: System, *factors: Sequence[int]) -> tuple[Group, ...]:
    """The groups of a product, from its batch, contracted, column and row factors."""
    batch, inner, columns, rows = map(tuple, factors)
    grains = DEPTH[mode], amp_units(mode, system), system.workers
    return Group(batch, serial=True), *(
        Group(f, grain, True) for f, grain in zip((inner, columns, rows), grains)
    )


@dataclass(frozen=True)
class Matmul(Rule):
    mode: str = "float32"
    products_per_rounding: int = 0
    streamed: int = 0  # the operand whose rows stream past the other
    storages: tuple[Storage, ...] = ()
    result_minor_axis: int | None = None  # if a transposition follows, which `compute` then saves

    kernel: ClassVar[str] = "matmul"

    def variants(self) -> tuple[Rule, ...]:
        batch, inner, columns, rows = self.groups
        swapped = batch, inner, columns._replace(factors=rows.factors), rows._replace(factors=columns.factors)
        return self, dataclasses.replace(self, groups=swapped, streamed=1 - self.streamed)

    def reading(self, storages: Sequence[Storage]) -> Rule:
        return _with_storages(self, tuple(storages))

    def may_stay(self, operand: int) -> bool:
        """Weights and caches can, as the operand that the matrix unit holds."""
        return operand != self.streamed and self._storages[operand].origin is not Origin.COMPUTED

    def preparation(self, moving: Collection[int], tiles: int) -> Work:
        batch = elements(self.sizes, self.groups[0].factors)
        passes = self._transposing_passes()
        for place in self._padded_tensors():
            passes[place] += place in moving or place == len(self.operands)  # one that stays lies padded
        work = Work(products=int(not self._has_vector))
        for place, (tensor, storage) in enumerate(zip((*self.operands, *self.results), self._storages)):
            is_regrouped = storage.origin is not Origin.ARGUMENT and not self._has_vector
            passes[place] += is_regrouped and batch > 1
            work = work.plus(rearranging.copies(tensor, storage, passes[place], tiles))
            work = work.plus(Work(rearrangements=int(is_regrouped and place < len(self.operands))))
        return work

    def ragged_sizes(self) -> list[int]:
        """The counts of channels that must be padded."""
        return [self._channels(group) for group in self.groups[1:3] if self._is_ragged(group)]

    def _padded_tensors(self) -> list[int]:
        """Counting the result after the operands."""
        pads_inner, pads_columns = map(self._is_ragged, self.groups[1:3])
        pads = {self.streamed: pads_inner, 1 - self.streamed: pads_inner or pads_columns, 2: pads_columns}
        return [place for place, is_padded in pads.items() if is_padded]

    def _is_ragged(self, group: Group) -> bool:
        return not self._has_vector and self._channels(group) % group.grain > 0

    def _channels(self, group: Group) -> int:
        return elements(self.sizes, group.factors)

    @property
    def _has_vector(self) -> bool:
        """A vector has only one order, and meets the other operand's rows where they lie."""
        return any(elements(self.sizes, group.factors) == 1 for group in self.groups[2:])

    @property
    def _storages(self) -> tuple[Storage, ...]:
        """Of the operands, then of the result."""
        operands = self.storages or (Storage.plain(tensor.shape) for tensor in self.operands)
        return *operands, Storage.plain(self.results[0].shape)

    def _transposing_passes(self) -> list[float]:
        """For each tensor. If both operands run along the contraction, the smaller turns. If neither does,
        as in a weight's gradient, PopLibs rearranges both.

        Against a vector, a matrix must run along it, unless it is an argument and so may lie either way.
        """
        _, inner, columns, rows = self.groups
        sides = {
            self.streamed: elements(self.sizes, rows.factors),
            1 - self.streamed: elements(self.sizes, columns.factors),
        }
        across = [
            place
            for place, (tensor, storage) in enumerate(zip(self.operands, self._storages))
            if storage.minor_axis is None or tensor.axes[storage.minor_axis] not in inner.factors
        ]
        if self._has_vector:
            turning = [p for p in across if sides[p] > 1 and self._storages[p].origin is not Origin.ARGUMENT]
        else:
            turning = {0: [min(sides, key=sides.__getitem__)], 1: [], 2: across}[len(across)]
        passes = [0.0] * 3
        for place in turning:
            depth = elements(self.sizes, inner.factors)
            passes[place] = rearranging.transposing_passes(self.operands[place], depth, sides[place])
        return passes

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        batch, inner, columns, rows = block
        itemsize = max(operand.itemsize for operand in self.operands)
        mac_slots = SCALAR_MAC_SLOTS if self.mode == "scalar" else 1 / lanes(itemsize)
        plain_slots = worker_slots(batch * columns * rows, system) * (inner * mac_slots + _DOT_PRODUCT_SLOTS)
        if self.mode == "scalar":
            return Work(launches=1, vector_slots=plain_slots)

        depth, units = DEPTH[self.mode], amp_units(self.mode, system)
        passes = batch * ceil_div(columns, units)
        blocks = passes * ceil_div(inner, depth) * max(1, itemsize // 4) ** 2
        is_widened = itemsize == 1 and self.mode != "float8"
        widening_slots = batch * inner * (columns + rows) * _WIDENING_SLOTS if is_widened else 0
        rows = worker_slots(rows, system)
        macs = blocks * rows * depth * units
        load_slots = 4 * units + (_FLOAT8_BLOCK_SLOTS if self.mode == "float8" else 0)
        is_float32 = self.mode == "float32"
        block_cycles = system.amp_block_cycles + load_slots + is_float32 * system.float32_block_cycles
        # Thin products, such as a batch of dot products, do better without the matrix unit.
        rate = getattr(system, f"{self.mode}_macs_per_cycle")
        on_amp = macs / rate + blocks * block_cycles < plain_slots
        zeroing_slots = passes * rows * units / 2 if is_float32 else 0
        return Work(
            launches=1,
            amp_blocks=on_amp * blocks,
            float32_blocks=on_amp * blocks if is_float32 else 0,
            load_slots=on_amp * (blocks * load_slots + zeroing_slots),
            vector_slots=np.logical_not(on_amp) * plain_slots + widening_slots,
            **{f"{self.mode}_macs": on_amp * macs},
        )

    def flops(self) -> int:
        return 0 if self.mode == "scalar" else 2 * math.prod(self.sizes)

    def partial_itemsize(self, result: int = 0) -> int:
        return 2 if self.mode in ("float16", "float8") else max(4, self.results[0].itemsize)

    def shares_bus(self, operand: int, cuts: Sequence[Count]) -> Count:
        return cuts[2] % 2 == 0 if operand == self.streamed else False

    def runs_on_tiles(self, node: Node) -> bool:
        return True

    def on_tile(self, node: Node, blocks: Sequence[Any], tile: Tile) -> list[Any]:
        blocks = [tile.filled(block, tensor, self.reduced, 0) for block, tensor in zip(blocks, self.operands)]
        partial = Value(self.results[0].block_shape(tile.counts), accumulator_dtype(node.outputs[0].dtype))
        uncut = (1,) * len(self.sizes)
        return self.compute(node.replace(outputs=(partial,)), blocks, uncut, tile.narrow)

    def compute(self, node: Node, operands: Sequence[Any], counts: Shape, narrow: Narrow) -> list[Any]:
        dtype = node.outputs[0].dtype
        depths = tuple(counts[factor] for factor in self.reduced)
        if length := self.products_per_rounding:
            return [partial_sums.in_float16(node, operands, depths, length, narrow).astype(dtype)]
        if math.prod(depths) == 1:
            return node.apply(*operands, preferred_element_type=dtype)
        minor_axes = (storage.minor_axis for storage in self._storages)
        inner_axes, batch_axes = node.params["dimension_numbers"]
        left, right = map(partial_sums.Operand, operands, self.operands, minor_axes, inner_axes, batch_axes)
        return [partial_sums.in_wide(node, left, right, counts, self.result_minor_axis).astype(dtype)]


@functools.lru_cache(2**12)
def _with_storages(rule: Matmul, storages: tuple[Storage, ...]) -> Matmul:
    return dataclasses.replace(rule, storages=storages)


def dot_general(node: Node, system: System, partials: str) -> Rule:
    widest = max(node.inputs, key=lambda value: value.itemsize)
    result_dtype = node.outputs[0].dtype
    mode = amp_mode(widest.dtype, result_dtype, partials, system)
    length = products_per_rounding(mode, result_dtype, partials)
    tensors = types((*node.inputs, *node.outputs))
    return _product(tensors, node.params["dimension_numbers"], mode, length, system)


@functools.lru_cache(2**12)
def _product(tensors: Types, numbers: Any, mode: str, products_per_rounding: int, system: System) -> Matmul:
    (left, left_itemsize), (right, right_itemsize), result = tensors
    (left_inner, right_inner), (left_batch, right_batch) = numbers
    rank = len(left)
    shared = dict(zip((*right_inner, *right_batch), (*left_inner, *left_batch)))
    free = [axis for axis in range(len(right)) if axis not in shared]
    columns = range(rank, rank + len(free))
    right_axes = tuple((shared | dict(zip(free, columns)))[axis] for axis in range(len(right)))
    rows = [axis for axis in range(rank) if axis not in (*left_inner, *left_batch)]
    sizes = (*left, *(right[axis] for axis in free))
    groups = amp_groups(mode, system, left_batch, left_inner, columns, rows)
    if min(elements(sizes, rows), elements(sizes, columns)) == 1:  # each worker takes whole dot products
        groups = *groups[:2], groups[2]._replace(grain=system.workers), groups[3]
    return Matmul(
        sizes,
        (Tensor(left, left_itemsize, tuple(range(rank))), Tensor(right, right_itemsize, right_axes)),
        (Tensor(*result, (*left_batch, *rows, *columns)),),
        groups,
        reduced=tuple(map(int, left_inner)),
        mode=mode,
        products_per_rounding=products_per_rounding,
    )


def amp_units(mode: str, system: System) -> int:
    return {"mixed": min(8, system.amp_units), "scalar": 1}.get(mode, system.amp_units)


def register_product(name: str, **fields: Any) -> None:
    """Register a product of two operands, either of which may be a weight."""
    register(name, is_product=True, weight_operands=(0, 1), rounds=True, **fields)


def contracted_axes(node: Node) -> Sequence[Sequence[int]]:
    """Return the axes that a plain matrix product sums over, for each operand. Other nodes have none."""
    return node.params["dimension_numbers"][0] if node.name == "dot_general" else ()


register_product("dot_general", rule=dot_general, dimensions=from_rule, joined_by="sum")
