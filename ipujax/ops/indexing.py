"""Gathers, scatters and dynamic slices.

Indices are unknown when planning, so the table's rows, their width and the lookups are cut as PopLibs
cuts them (popops/DynamicSlice.cpp): a tile scans its lookups and serves those in its rows, and a
reduction joins the results. Indices are taken to be uniform.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax

from ipujax.graph.ir import Node, Shape, Value
from ipujax.hardware import System
from ipujax.ops.rule import Group, Narrow, Rule, Tensor, is_float, worker_slots
from ipujax.timing import Count, Work, ceil_div

SCATTERS = ("scatter", "scatter-add", "scatter-max", "scatter-min", "scatter-mul", "scatter-sub")
_ROUNDING_SCATTERS = {
    "scatter-add": jax.lax.scatter_add,
    "scatter-mul": jax.lax.scatter_mul,
    "scatter-sub": jax.lax.scatter_sub,
}
# Slots to serve one lookup, beside its elements (PopLibs, popops/PerformanceEstimation.cpp).
_GATHER_HIT_SLOTS, _SCATTER_HIT_SLOTS = 11, 3


@dataclass(frozen=True)
class Gather(Rule):
    """Groups: independent tables, rows, lookups, row width."""

    kernel: ClassVar[str] = "gather"
    on_mosaics: ClassVar[bool] = False

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        tables, _, lookups, width = block
        words = ceil_div(width * self.results[0].itemsize, 4)
        scanned = worker_slots(tables * lookups, system)
        hits = worker_slots(ceil_div(tables * lookups, cuts[1]), system)
        split = cuts[1] > 1
        return Work(
            gathers=1,
            split_gathers=1 * split,
            scanned_indices=scanned,
            indexed_slots=hits * (_GATHER_HIT_SLOTS + 2 * words),
            vector_slots=split * tables * lookups * words / 2,  # zeroing what other tiles serve
        )


@dataclass(frozen=True)
class Scatter(Rule):
    """Groups as for `Gather`. Each worker owns some of the tile's rows, and scans all its indices."""

    adds: bool = False

    kernel: ClassVar[str] = "scatter"
    in_place: ClassVar[bool] = True
    on_mosaics: ClassVar[bool] = False

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        tables, rows, lookups, width = block
        itemsize = self.results[0].itemsize
        words = ceil_div(width * itemsize, 4)
        hits = tables * lookups / cuts[1] * worker_slots(rows, system) / rows
        return Work(
            scatters=1,
            scanned_indices=tables * lookups * system.workers,
            indexed_slots=hits * (_SCATTER_HIT_SLOTS + 3 * words),
            scattered_words=tables * rows * width * itemsize / 4,
        )

    def flops(self) -> int:
        return math.prod(self.operands[2].shape) if self.adds else 0

    def compute(self, node: Node, operands: Sequence[Any], counts: Shape, narrow: Narrow) -> list[Any]:
        if operands[0].dtype == node.inputs[0].dtype:
            return node.apply(*operands)
        # The runtime has widened float16, which the node's own combiner would not accept.
        keys = "dimension_numbers", "indices_are_sorted", "unique_indices", "mode"
        return [_ROUNDING_SCATTERS[node.name](*operands, **{key: node.params[key] for key in keys})]


def rounds(node: Node) -> bool:
    return node.name in _ROUNDING_SCATTERS


def gather(node: Node, system: System, partials: str) -> Rule:
    (table, indices), numbers = node.inputs, node.params["dimension_numbers"]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    batching = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims))
    factors = _Factors(table, node.outputs[0], numbers.offset_dims, dropped, batching)
    operands = factors.table, Tensor.of(indices, (*factors.index_axes, None))
    return Gather(factors.sizes, operands, (factors.rows,), factors.groups, factors.groups[1].factors)


def scatter(node: Node, system: System, partials: str) -> Rule:
    (table, indices, updates), numbers = node.inputs, node.params["dimension_numbers"]
    dropped = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    batching = dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims))
    factors = _Factors(table, updates, numbers.update_window_dims, dropped, batching)
    operands = factors.table, Tensor.of(indices, (*factors.index_axes, None)), factors.rows
    adds = rounds(node) and is_float(table.dtype)
    return Scatter(
        factors.sizes, operands, (factors.table,), factors.groups, factors.groups[2].factors, adds=adds
    )


def dynamic_slice(node: Node, system: System, partials: str) -> Rule:
    table, *starts = node.inputs
    factors = _Factors(table, node.outputs[0], range(len(table.shape)), (), {})
    operands = factors.table, *map(Tensor.of, starts)
    return Gather(factors.sizes, operands, (factors.rows,), factors.groups, factors.groups[1].factors)


def dynamic_update_slice(node: Node, system: System, partials: str) -> Rule:
    table, update, *starts = node.inputs
    factors = _Factors(table, update, range(len(table.shape)), (), {})
    operands = factors.table, factors.rows, *map(Tensor.of, starts)
    return Scatter(factors.sizes, operands, (factors.table,), factors.groups, factors.groups[2].factors)


class _Factors:
    """Names the axes of a table and of the rows taken from it, or put into it.

    The table's axes are the first factors. A window that covers an axis is its width; each element
    of a shorter window is a lookup of its own.
    """

    def __init__(
        self,
        table: Value,
        rows: Value,
        window_axes: Sequence[int],
        dropped: Sequence[int],
        batching: dict[int, int],
    ) -> None:
        sizes, width, axes = list(table.shape), [], []
        self.index_axes: list[int] = []
        windowed = (axis for axis in range(len(table.shape)) if axis not in dropped)
        for axis, size in enumerate(rows.shape):
            if axis in window_axes:
                factor = next(windowed)
                if size == table.shape[factor]:
                    width.append(factor)
                else:
                    factor = len(sizes)
            else:
                factor = batching.get(len(self.index_axes), len(sizes))
                self.index_axes.append(factor)
            if factor == len(sizes):
                sizes.append(size)
            axes.append(factor)
        tables = tuple(batching.values())
        indexed = tuple(axis for axis in range(len(table.shape)) if axis not in (*width, *tables))
        lookups = tuple(range(len(table.shape), len(sizes)))
        self.sizes = tuple(sizes)
        self.table, self.rows = Tensor.of(table, range(len(table.shape))), Tensor.of(rows, axes)
        self.groups = Group(tables), Group(indexed), Group(lookups, serial=True), Group(tuple(width))
