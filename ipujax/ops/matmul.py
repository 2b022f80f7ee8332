"""Matrix products on the tile's matrix unit (AMP).

The cycle counts follow PopLibs' estimator (poplin/PerformanceEstimation.hpp): the supervisor loads a
block of weights, then the workers stream rows through it.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.graph.ir import Node, Shape, Value
from ipujax.hardware import System
from ipujax.ops.rule import (
    Group,
    Rule,
    accumulator_dtype,
    block_at,
    elements,
    is_float,
    lanes,
    stacked,
    sum_in_chain,
    worker_slots,
)
from ipujax.ops.tensor import Narrow, Tensor, Tile
from ipujax.timing import Count, Work, ceil_div

PRODUCTS_PER_ROUNDING = 16  # float16 partial sums are stored, and so rounded, once a block
_DEPTH = {"float32": 8, "mixed": 16, "float16": 16, "float8": 32, "scalar": 1}  # inputs of a block
_DOT_PRODUCT_SLOTS = 9  # to start one dot product outside the matrix unit
_SCALAR_MAC_SLOTS = 7


def amp_mode(dtype: Any, result_dtype: Any, partials: str) -> str:
    """Which of the chip's matmul rates applies."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return "scalar"
    if not is_float(dtype) or dtype.itemsize >= 4:
        return "float32"
    if dtype.itemsize == 1:
        return "float8"
    return "float16" if partials == "float16" and result_dtype == jnp.float16 else "mixed"


def amp_groups(mode: str, system: System, *factors: Sequence[int]) -> tuple[Group, ...]:
    """The groups of a product, from its batch, contracted, column and row factors."""
    batch, inner, columns, rows = map(tuple, factors)
    grains = _DEPTH[mode], _units(mode, system), system.workers
    return Group(batch, serial=True), *(
        Group(f, grain, True) for f, grain in zip((inner, columns, rows), grains)
    )


@dataclass(frozen=True)
class Matmul(Rule):
    mode: str = "float32"
    streamed: int = 0  # the operand whose rows stream past the other
    transposed_elements: int = 0  # of operands that are not contracted along their natural axis

    kernel: ClassVar[str] = "matmul"
    stays: ClassVar[bool] = False
    on_mosaics: ClassVar[bool] = False

    def variants(self) -> tuple[Rule, ...]:
        batch, inner, columns, rows = self.groups
        swapped = batch, inner, columns._replace(factors=rows.factors), rows._replace(factors=columns.factors)
        return self, dataclasses.replace(self, groups=swapped, streamed=1 - self.streamed)

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        batch, inner, columns, rows = block
        itemsize = max(operand.itemsize for operand in self.operands)
        mac_slots = _SCALAR_MAC_SLOTS if self.mode == "scalar" else 1 / lanes(itemsize)
        plain_slots = worker_slots(batch * columns * rows, system) * (inner * mac_slots + _DOT_PRODUCT_SLOTS)
        rearranged = self.transposed_elements / math.prod(cuts)
        if self.mode == "scalar":
            return Work(launches=1, vector_slots=plain_slots, rearranged_elements=rearranged)

        depth, units = _DEPTH[self.mode], _units(self.mode, system)
        passes = batch * ceil_div(columns, units)
        blocks = passes * ceil_div(inner, depth) * max(1, itemsize // 4) ** 2
        rows = worker_slots(rows, system)
        macs = blocks * rows * depth * units
        # Thin products, such as a batch of dot products, do better without the matrix unit.
        rate = getattr(system, f"{self.mode}_macs_per_cycle")
        on_amp = macs / rate + blocks * (system.amp_block_cycles + 4 * units) < plain_slots
        # The float32 kernel zeroes its partial sums, and takes longer over each block.
        extra_slots = passes * rows * units / 2 + blocks * 18 if self.mode == "float32" else 0
        return Work(
            launches=1,
            amp_blocks=on_amp * blocks,
            load_slots=on_amp * (blocks * 4 * units + extra_slots),
            vector_slots=np.logical_not(on_amp) * plain_slots,
            rearranged_elements=rearranged,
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
        return self.compute(node._replace(outputs=(partial,)), blocks, uncut, tile.narrow)

    def compute(self, node: Node, operands: Sequence[Any], counts: Shape, narrow: Narrow) -> list[Any]:
        dtype = node.outputs[0].dtype
        depths = tuple(counts[factor] for factor in self.reduced)
        if self.mode == "float16":
            return [_with_float16_partials(node, operands, depths, narrow).astype(dtype)]
        if math.prod(depths) == 1:
            return node.apply(*operands, preferred_element_type=dtype)

        def partial_sums(index: Any) -> jax.Array:
            """Those of all the tiles that hold one block of the contraction."""
            position = {
                factor: jax.lax.rem(
                    jax.lax.div(index, np.int32(math.prod(depths[i + 1 :]))), np.int32(depths[i])
                )
                for i, factor in enumerate(self.reduced)
            }
            blocks = (block_at(x, tensor, counts, position) for x, tensor in zip(operands, self.operands))
            return node.apply(*blocks, preferred_element_type=accumulator_dtype(dtype))[0]

        return [sum_in_chain(partial_sums, math.prod(depths)).astype(dtype)]


def dot_general(node: Node, system: System, partials: str) -> Rule:
    left, right = node.inputs
    (left_inner, right_inner), (left_batch, right_batch) = node.params["dimension_numbers"]
    rank = len(left.shape)
    shared = dict(zip((*right_inner, *right_batch), (*left_inner, *left_batch)))
    free = [axis for axis in range(len(right.shape)) if axis not in shared]
    columns = range(rank, rank + len(free))
    right_axes = [(shared | dict(zip(free, columns)))[axis] for axis in range(len(right.shape))]
    rows = [axis for axis in range(rank) if axis not in (*left_inner, *left_batch)]
    sizes = (*left.shape, *(right.shape[axis] for axis in free))
    mode = amp_mode(max(left, right, key=lambda value: value.itemsize).dtype, node.outputs[0].dtype, partials)
    # The natural layouts are [rows, inner] and [inner, columns].
    transposed = left.size * (rank - 1 in rows and elements(sizes, rows) > 1)
    transposed += right.size * (len(right.shape) - 1 in right_inner and elements(sizes, columns) > 1)
    return Matmul(
        sizes,
        (Tensor.of(left, range(rank)), Tensor.of(right, right_axes)),
        (Tensor.of(node.outputs[0], (*left_batch, *rows, *columns)),),
        amp_groups(mode, system, left_batch, left_inner, columns, rows),
        reduced=tuple(map(int, left_inner)),
        mode=mode,
        transposed_elements=transposed,
    )


def _units(mode: str, system: System) -> int:
    return {"mixed": min(8, system.amp_units), "scalar": 1}.get(mode, system.amp_units)


def _with_float16_partials(node: Node, operands: Sequence[Any], depths: Shape, narrow: Narrow) -> jax.Array:
    """Each tile rounds its running sum every 16 products; the tiles' sums are then added in float32."""
    inner_axes, batch_axes = node.params["dimension_numbers"]

    def in_runs(x: jax.Array, inner: Sequence[int], batch: Sequence[int]) -> jax.Array:
        """[tile, run, product, *batch, *free]"""
        order = [*inner, *batch, *(axis for axis in range(x.ndim) if axis not in (*inner, *batch))]
        x, rank = x.astype(jnp.float32).transpose(order), len(inner)
        rest = x.shape[rank:]
        x = jnp.pad(x, [(0, -size % depth) for size, depth in zip(x.shape, depths)] + [(0, 0)] * len(rest))
        x = stacked(x.reshape(*x.shape[:rank], -1), (*depths, 1))
        x = x.transpose(*range(0, 2 * rank + 1, 2), *range(1, 2 * rank + 2, 2))
        x = x.reshape(math.prod(depths), -1, math.prod(rest))
        x = jnp.pad(x, ((0, 0), (0, -x.shape[1] % PRODUCTS_PER_ROUNDING), (0, 0)))
        return x.reshape(len(x), -1, PRODUCTS_PER_ROUNDING, *rest)

    left, right = map(in_runs, operands, inner_axes, batch_axes)
    tiles, runs = left.shape[:2]
    batch = tuple(range(1, 1 + len(batch_axes[0])))

    def products(tile: Any, run: Any) -> jax.Array:
        return jax.lax.dot_general(left[tile, run], right[tile, run], (((0,), (0,)), (batch, batch)))

    def on_tile(tile: Any) -> jax.Array:
        def add_run(run: Any, total: jax.Array) -> jax.Array:
            return narrow(total.astype(jnp.float32) + products(tile, run), tile * runs + run)

        start = jnp.zeros(jax.eval_shape(products, 0, 0).shape, jnp.float16)
        return jax.lax.fori_loop(0, runs, add_run, start).astype(jnp.float32)

    return sum_in_chain(on_tile, tiles)
