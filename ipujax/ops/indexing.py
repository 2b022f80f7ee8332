"""Define the rules of gathers, scatters and dynamic slices.

Indices are unknown when planning, so the table's rows, their width and the lookups are cut as PopLibs
cuts them (popops/DynamicSlice.cpp): a tile scans its lookups and serves those in its rows, and a
reduction joins the results. Indices are taken to be uniform, unless `skewed_indices` says that some of
them name one row.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.graph.ir import Node, Shape, Value
from ipujax.graph.markers import SKEW_UNITS
from ipujax.hardware import System
from ipujax.ops.dimensions import covered_by_window
from ipujax.ops.lookups import Lookup, gather_on_tile, holds_numbers, joined_tables, scatter_on_tile
from ipujax.ops.reductions import column_slots
from ipujax.ops.registry import Dimensions, register, traits
from ipujax.ops.rule import Group, Rule, Traffic, elements, is_float, worker_slots
from ipujax.ops.tensor import Narrow, Tensor, Tile
from ipujax.timing import Count, Work, ceil_div

_ROUNDING_SCATTERS = {
    "scatter-add": jax.lax.scatter_add,
    "scatter-mul": jax.lax.scatter_mul,
    "scatter-sub": jax.lax.scatter_sub,
}
# Slots to look at an index, and to serve it beside its elements (PopLibs, popops/PerformanceEstimation.cpp).
_GATHER_SCAN_SLOTS, _SCATTER_SCAN_SLOTS = 8, 5
_GATHER_HIT_SLOTS, _SCATTER_HIT_SLOTS = 11, 3
_SUBWORD_SLOTS = 20  # for each element of a row that is no whole number of 4-byte words
_CAST_SLOTS = 1 / 2
_PIECE_BYTES = 2**15  # [assumed] of indices and rows, that a tile takes at once for a stationary table


@dataclass(frozen=True)
class Indexed(Rule):
    """An indexed rule's groups are independent tables, rows, lookups and the width of a row."""

    repeats: int = 0  # how many lookups name one row. They lie together, as padding does

    def hits(self, lookups: Count, share: Count) -> Count:
        """Return the most that fall in a share of the rows, among so many lookups."""
        repeats = np.minimum(lookups, self.repeats)
        return repeats + (lookups - repeats) * share


@dataclass(frozen=True)
class Gather(Indexed):
    """Each worker takes some of the tile's lookups."""

    kernel: ClassVar[str] = "gather"

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        tables, _, lookups, width = block
        words = ceil_div(width * self.results[0].itemsize, 4)
        scanned = worker_slots(tables * lookups, system)
        hits = worker_slots(tables * self.hits(lookups, 1 / cuts[1]), system)
        split = cuts[1] > 1
        return Work(
            gathers=1,
            split_gathers=1 * split,
            scan_slots=scanned * _GATHER_SCAN_SLOTS,
            indexed_slots=hits * (_GATHER_HIT_SLOTS + 2 * words),
            vector_slots=split * tables * lookups * words / 2,  # zeroing what other tiles serve
        )

    def runs_on_tiles(self, node: Node) -> bool:
        return holds_numbers(node)

    def on_tile(self, node: Node, blocks: Sequence[Any], tile: Tile) -> list[Any]:
        return [gather_on_tile(self, node, blocks, tile)]


@dataclass(frozen=True)
class Scatter(Indexed):
    """Each worker owns some of the tile's rows, and scans all its indices.

    If several tiles add to one row, they do so in float32, and updates are cast before they are sent.
    """

    adds: bool = False

    kernel: ClassVar[str] = "scatter"
    in_place: ClassVar[bool] = True

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        tables, rows, lookups, width = block
        itemsize = self._summing_itemsize(cuts[2])
        row_bytes = width * itemsize
        adding_slots = np.where(row_bytes % 4 > 0, _SUBWORD_SLOTS * width, 3 * row_bytes / 4)
        own_share = ceil_div(rows, system.workers) / (rows * cuts[1])
        hits = tables * self.hits(lookups, own_share) * system.workers
        is_cast = itemsize > self.results[0].itemsize
        cast_elements = tables * width * (lookups / cuts[1] + 2 * rows / cuts[2])
        return Work(
            scatters=1,
            scan_slots=tables * lookups * system.workers * _SCATTER_SCAN_SLOTS,
            indexed_slots=hits * (_SCATTER_HIT_SLOTS + adding_slots),
            scattered_words=tables * rows * row_bytes / 4,
            launches=np.where(is_cast, 2, 0),
            vector_slots=np.where(is_cast, cast_elements * _CAST_SLOTS, 0),
        )

    def operand_bytes(self, operand: int, counts: Sequence[Count]) -> Count:
        if operand != 2 or not self.reduced:
            return super().operand_bytes(operand, counts)
        itemsize = self._summing_itemsize(elements(counts, self.reduced))
        return self.operands[operand].block_elements(counts) * itemsize

    def partial_itemsize(self, result: int = 0) -> int:
        itemsize = super().partial_itemsize(result)
        return max(itemsize, 4) if self.adds and self.reduced else itemsize

    def _summing_itemsize(self, lookup_cuts: Count) -> Count:
        return np.where(lookup_cuts > 1, self.partial_itemsize(), self.results[0].itemsize)

    def flops(self) -> int:
        return math.prod(self.operands[2].shape) if self.adds else 0

    def runs_on_tiles(self, node: Node) -> bool:
        return holds_numbers(node) and not has_own_combiner(node)

    def on_tile(self, node: Node, blocks: Sequence[Any], tile: Tile) -> list[Any]:
        return [scatter_on_tile(self, node, blocks, tile)]

    def join(self, node: Node, partials: Any) -> Any:
        return joined_tables(node, partials)

    def finish(self, node: Node, partial: Any) -> jax.Array:
        return partial[0] if node.name == "scatter" else partial

    def compute(self, node: Node, operands: Sequence[Any], counts: Shape, narrow: Narrow) -> list[Any]:
        if operands[0].dtype == node.inputs[0].dtype:
            return node.apply(*operands)
        # The runtime has widened float16, which the node's own combiner would not accept.
        keys = "dimension_numbers", "indices_are_sorted", "unique_indices", "mode"
        return [_ROUNDING_SCATTERS[node.name](*operands, **{key: node.params[key] for key in keys})]


@dataclass(frozen=True)
class Slice(Scatter):
    """A slice takes one window at one start. The table stays put, and only the window is exchanged.

    Groups: the axes that the window moves along, and those that it covers.
    """

    window_elements: int = 0  # along the first

    coupling: ClassVar[str] = "all_to_all"
    must_stay: ClassVar[bool] = True

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        return Work(launches=1, vector_slots=self._window_bytes(block) / 4)

    def coupling_kind(self, counts: Shape) -> str | None:
        return None if self._writes_one_row else super().coupling_kind(counts)

    def coupling_traffic(self, block: Sequence[Count], cuts: Sequence[Count]) -> Traffic:
        is_cut = (cuts[0] * cuts[1] > 1) & (not self._writes_one_row)
        rounds = np.where(is_cut, 1, 0)
        return Traffic(rounds * self._window_bytes(block), rounds)

    def runs_on_tiles(self, node: Node) -> bool:
        return False

    @property
    def _writes_one_row(self) -> bool:
        """Whether it writes one row, which every tile that might take it is then brought as an operand."""
        return self.window_elements == 1 and self.results[0] == self.operands[0]

    def _window_bytes(self, block: Sequence[Count]) -> Count:
        return np.minimum(block[0], self.window_elements) * block[1] * self.results[0].itemsize


@dataclass(frozen=True)
class Stationary(Rule):
    """This reads or overwrites whole rows of a table that stays put. No other row is touched.

    The indices ascend, so a tile finds its own by bisection (PopLibs, popops/codelets/MultiSlice.cpp and
    MultiUpdate.cpp). Exchanges are fixed when planning, so it still receives all of them, and exchanges its
    columns of all their rows, a piece at a time. Groups: the table's rows, and its width.
    """

    lookups: int = 0

    kernel: ClassVar[str] = "gather"
    coupling: ClassVar[str] = "all_to_all"
    must_stay: ClassVar[bool] = True

    @classmethod
    def of(cls, node: Node) -> Rule:
        table, indices, *rows = node.inputs
        return cls(
            sizes=table.shape,
            operands=(
                Tensor.of(table, (0, 1)),
                Tensor.of(indices, (0, None)),
                *(Tensor.of(x, (0, 1)) for x in rows),
            ),
            results=(Tensor.of(node.outputs[0], (0, 1)),),
            groups=(Group((0,)), Group((1,), max(8 // table.itemsize, 1))),
            coupled=(0,),
            lookups=indices.size,
        )

    @functools.cached_property
    def largest_elements(self) -> int:
        """The table counts as the largest tensor, even if a shard has fewer rows than are looked up."""
        return math.prod(self.sizes)

    def may_stay(self, operand: int) -> bool:
        return operand == 0

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        itemsize, hits = self.results[0].itemsize, ceil_div(self.lookups, cuts[0])
        words, split = ceil_div(block[1] * itemsize, 4), cuts[0] > 1
        return Work(
            launches=self._pieces(block),
            gathers=1,
            split_gathers=1 * split,
            indexed_slots=worker_slots(hits, system) * (_GATHER_HIT_SLOTS + 2 * words),
            vector_slots=split * self.lookups * words / 2,  # zeroing what other tiles serve
            reduce_slots=split * column_slots(hits * block[1], cuts[0], itemsize, system),
        )

    def coupling_traffic(self, block: Sequence[Count], cuts: Sequence[Count]) -> Traffic:
        split = cuts[0] > 1
        return Traffic(split * self._all_bytes(block), split * self._pieces(block))

    def scratch_bytes(self, block: Sequence[Count]) -> Count:
        return np.minimum(self._all_bytes(block), _PIECE_BYTES)

    def distinct_kernels(self, launches: float) -> float:
        return 1

    def _all_bytes(self, block: Sequence[Count]) -> Count:
        return self.lookups * (4 + block[1] * self.results[0].itemsize)

    def _pieces(self, block: Sequence[Count]) -> Count:
        return ceil_div(self._all_bytes(block), _PIECE_BYTES)


@dataclass(frozen=True)
class StationaryScatter(Stationary):
    """Each worker owns some of the tile's rows, and scans the indices that fall in the tile."""

    kernel: ClassVar[str] = "scatter"
    in_place: ClassVar[bool] = True

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        hits, words = ceil_div(self.lookups, cuts[0]), ceil_div(block[1] * self.results[0].itemsize, 4)
        return Work(
            launches=self._pieces(block),
            scatters=1,
            scan_slots=hits * system.workers * _SCATTER_SCAN_SLOTS,
            indexed_slots=worker_slots(hits, system) * (_SCATTER_HIT_SLOTS + 2 * words),
            scattered_words=hits * words,
        )


def has_own_combiner(node: Node) -> bool:
    """Return whether a node is a scatter that applies a function of the user's."""
    return node.name == "scatter" and node.params["update_jaxpr"] is not None


def row_starts(node: Node) -> Sequence[Value] | None:
    """Return the starts of a dynamic slice or its update, if its window is one whole row of the table."""
    if node.name not in ("dynamic_slice", "dynamic_update_slice"):
        return None
    table, *others = node.inputs
    window = others.pop(0) if traits(node).is_update else node.outputs[0]
    return others if window.shape == (1, *table.shape[1:]) else None


def is_indexed(node: Node) -> bool:
    """Return whether a node is a gather or a scatter, which `Lookup.of` describes."""
    return traits(node).rule in (gather, scatter)


def gather(node: Node, system: System, partials: str) -> Rule:
    """Return the rule of a gather."""
    if node.scope.stationary:
        return Stationary.of(node)
    factors = _Factors(Lookup.of(node), node.scope.skew)
    return factors.reading(Tensor.of(node.inputs[1], (*factors.index_axes, None)))


def scatter(node: Node, system: System, partials: str) -> Rule:
    """Return the rule of a scatter, which may add its updates."""
    if node.scope.stationary:
        return StationaryScatter.of(node)
    factors = _Factors(Lookup.of(node), node.scope.skew)
    operands = Tensor.of(node.inputs[1], (*factors.index_axes, None)), factors.rows
    return factors.writing(*operands, adds=traits(node).rounds and is_float(node.inputs[0].dtype))


def dynamic_slice(node: Node, system: System, partials: str) -> Rule:
    """Return the rule that reads one window of a table."""
    table, *starts = node.inputs
    return _Factors(Lookup.of_window(table, node.outputs[0])).reading(*map(Tensor.of, starts))


def dynamic_update_slice(node: Node, system: System, partials: str) -> Rule:
    """Return the rule that writes one window of a table."""
    table, update, *starts = node.inputs
    factors = _Factors(Lookup.of_window(table, update))
    return factors.writing(factors.rows, *map(Tensor.of, starts))


class _Factors:
    """This names the axes of a table and of the rows taken from it, or put into it.

    The table's axes are the first factors. A window that covers an axis is its width. With several
    starts, each element of a shorter window is a lookup of its own.
    """

    def __init__(self, lookup: Lookup, skew: int = 0) -> None:
        table, rows, batching = lookup.table, lookup.rows, lookup.batching
        window_axes = lookup.windows.values()
        sizes, width, axes = list(table.shape), [], []
        self.index_axes: list[int | None] = []
        self.has_one_start = all(size == 1 for axis, size in enumerate(rows.shape) if axis not in window_axes)
        windowed = iter(lookup.windows)
        for axis, size in enumerate(rows.shape):
            factor = next(windowed) if axis in window_axes else batching.get(len(self.index_axes))
            if self.has_one_start:
                factor = factor if size > 1 else None
            elif factor is None or size < table.shape[factor]:
                factor = len(sizes)
                sizes.append(size)
            elif axis in window_axes:
                width.append(factor)
            axes.append(factor)
            if axis not in window_axes:
                self.index_axes.append(factor)
        tables, every = tuple(batching.values()), tuple(range(len(table.shape)))
        self.indexed = tuple(axis for axis in every if axis not in (*width, *tables))
        self.lookups = tuple(range(len(every), len(sizes)))
        self.sizes, self.table, self.rows = tuple(sizes), Tensor.of(table, every), Tensor.of(rows, axes)
        self.repeats = elements(sizes, self.lookups) * skew // SKEW_UNITS
        self.groups = (
            Group(tables),
            Group(self.indexed),
            Group(self.lookups, serial=True),
            Group(tuple(width), max(8 // table.itemsize, 1)),
        )

    def reading(self, *others: Tensor) -> Rule:
        if self.has_one_start:
            return self._slice(others, self.rows, adds=False)
        return Gather(
            self.sizes, (self.table, *others), (self.rows,), self.groups, self.indexed, repeats=self.repeats
        )

    def writing(self, *others: Tensor, adds: bool = False) -> Rule:
        if self.has_one_start:
            return self._slice(others, self.table, adds)
        return Scatter(
            self.sizes,
            (self.table, *others),
            (self.table,),
            self.groups,
            self.lookups,
            repeats=self.repeats,
            adds=adds,
        )

    def _slice(self, others: Sequence[Tensor], result: Tensor, adds: bool) -> Rule:
        every = tuple(range(len(self.sizes)))
        covered = tuple(
            f for f, size in zip(self.rows.axes, self.rows.shape) if f is not None and size == self.sizes[f]
        )
        return Slice(
            sizes=self.sizes,
            operands=(self.table, *others),
            results=(result,),
            groups=(Group(tuple(f for f in every if f not in covered)), Group(covered)),
            coupled=every,
            adds=adds,
            window_elements=math.prod(self.rows.shape) // elements(self.sizes, covered),
        )


def _dimensions(node: Node, system: System) -> Dimensions:
    """Return the dimensions that can be sharded: first the table's, and then the lookups."""
    operation = traits(node)
    lookup = Lookup.of(node)
    table, indices = node.inputs[:2]
    rank = len(table.shape)
    can_be_summed = operation.joined_by is not None and jnp.issubdtype(table.dtype, jnp.number)

    cuts_lookups = operation.is_lookup or can_be_summed
    lookups = [rank + dim if cuts_lookups else None for dim in range(len(indices.shape) - 1)]
    of_indices = [lookup.batching.get(dim, factor) for dim, factor in enumerate(lookups)]
    factors = dict(zip(lookup.lookup_axes, of_indices))
    for dim, along in lookup.windows.items():
        factors[along] = dim if lookup.rows.shape[along] == table.shape[dim] else None
    of_rows = tuple(factors[dim] for dim in range(len(factors)))
    cuts_rows = operation.is_update or can_be_summed
    chosen = set(lookup.row_axes).intersection(lookup.indexed_axes) if cuts_rows else ()
    of_table = tuple(dim if dim in chosen or dim in of_rows else None for dim in range(rank))
    if operation.is_lookup:
        return Dimensions((of_table, (*of_indices, None)), (of_rows,), chosen)
    reduced = [factor for factor in of_indices if factor is not None and factor >= rank]
    return Dimensions((of_table, (*of_indices, None), of_rows), (of_table,), reduced)


_lookup = functools.partial(register, is_lookup=True, selects=True)
_lookup("gather", rule=gather, dimensions=_dimensions, joined_by="sum", weight_operands=(0,))
_lookup("dynamic_slice", rule=dynamic_slice, dimensions=covered_by_window)
_scatter = functools.partial(register, rule=scatter, dimensions=_dimensions, is_update=True)
_scatter("scatter-add", joined_by="sum", rounds=True, is_linear=True)
_scatter("scatter-mul scatter-sub", rounds=True)
_scatter("scatter scatter-max scatter-min")
register("dynamic_update_slice", rule=dynamic_update_slice, dimensions=covered_by_window, is_update=True)
