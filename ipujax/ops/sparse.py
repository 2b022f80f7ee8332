"""Cut products with blocks in a fixed pattern as PopSparse's static mode does (arXiv:2303.16999).

The factors are the pattern's rows, the shares of a band's entries (see `dealing`) and the dense width. A
tile multiplies its share, and a reduction joins a band's partial sums.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.graph.block_sparse import multiplied, sampled
from ipujax.graph.ir import Node, Shape, Value
from ipujax.graph.pattern import Pattern
from ipujax.hardware import System
from ipujax.ops import dealing, rearranging
from ipujax.ops.matmul import (
    amp_mode,
    has_float16_partials,
    register_product,
)
from ipujax.ops.product_kernels import DEPTH, SCALAR_MAC_SLOTS, amp_units
from ipujax.ops.rearranging import Storage
from ipujax.ops.rule import Group, Rule, lanes, sum_in_chain, worker_slots
from ipujax.ops.tensor import Narrow, Tensor, Tile
from ipujax.timing import Count, Work, ceil_div, on_chip_cycles

_ROWS, _SHARES, _WIDTH = range(3)
_OFFSET_BYTES = 2  # PopSparse keeps a 16-bit offset for each entry, and a count for each row
_VECTOR_BYTES = 8
_PRODUCTS_PER_ROUNDING = DEPTH["float16"]
_LEAST_UNITS = 4  # of the matrix unit's, that a pass uses


def _cut(pattern: Pattern, counts: Sequence[Count]) -> tuple[Count, Count]:
    """Return the height of a band, and its shares. As along any factor, the last blocks may be empty."""
    rows, columns = pattern.shape
    return ceil_div(rows, counts[_ROWS]), ceil_div(columns, ceil_div(columns, counts[_SHARES]))


def _table(pattern: Pattern, counts: Shape, name: str, beyond: int) -> np.ndarray:
    """Return one of a deal's tables, for every block of the split."""
    table = getattr(dealing.deal(pattern, *_cut(pattern, counts)), name)
    empty = (0, counts[_ROWS] - table.shape[0]), (0, counts[_SHARES] - table.shape[1]), (0, 0)
    return np.pad(table, empty, constant_values=beyond)


class _Dealt(NamedTuple):
    """This picks each tile's blocks (`"entries"`), or its part of a dense operand (`"columns"`)."""

    pattern: Pattern
    name: str
    size: int
    factors: tuple[int, ...] = _ROWS, _SHARES

    def length(self, counts: Sequence[Count]) -> Count:
        return getattr(dealing.load(self.pattern, *_cut(self.pattern, counts)), self.name)

    def indices(self, counts: Shape) -> np.ndarray:
        return _table(self.pattern, counts, self.name, self.size).ravel()


@dataclass(frozen=True, kw_only=True)
class SparseMatmul(Rule):
    """This is the rule of a product whose left operand is square blocks in a fixed pattern."""

    pattern: Pattern
    side: int
    mode: str

    kernel: ClassVar[str] = "sparse_matmul"

    def may_stay(self, operand: int) -> bool:
        return False

    def preparation(self, moving: Collection[int], tiles: int) -> Work:
        """The kernels read a block's rows of a dense tensor side by side, so each is regrouped once."""
        work = Work(products=1)
        for tensor in (*self.operands, *self.results):
            if _WIDTH in tensor.axes:
                work = work.plus(rearranging.copies(tensor, Storage(None), 1, tiles))
        return work

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        width, rows, columns = block
        entries = dealing.load(self.pattern, rows, ceil_div(self.sizes[_SHARES], columns)).entries
        zeroing_slots = rows * self.side * width / lanes(self.partial_itemsize())
        work = Work(launches=2, vector_slots=zeroing_slots)
        by_elements = self._by_elements(entries, width, system)
        if self.mode == "scalar":
            return work.plus(by_elements)
        by_blocks = self._by_blocks(entries, width, system)
        on_amp = on_chip_cycles(by_blocks, system) < on_chip_cycles(by_elements, system)
        return work.plus(by_blocks.where(on_amp, by_elements))

    def _by_elements(self, entries: Count, width: Count, system: System) -> Work:
        """Count the kernel in which each element fetches its offset, then scales the dense row."""
        elements = worker_slots(entries * self.side**2, system)
        if self.mode == "scalar":
            return Work(vector_slots=elements * (1 + width * SCALAR_MAC_SLOTS))
        vectors = ceil_div(width, lanes(self.partial_itemsize()))
        return Work(vector_slots=elements, sparse_slots=elements * vectors)

    def _by_blocks(self, entries: Count, width: Count, system: System) -> Work:
        """Count the kernel that loads each block into the matrix unit, and streams the columns through."""
        depth = DEPTH[self.mode]
        units = min(amp_units(self.mode, system), ceil_div(self.side, _LEAST_UNITS) * _LEAST_UNITS)
        passes = entries * ceil_div(self.side, units) * ceil_div(self.side, depth)
        return Work(
            sparse_blocks=passes,
            load_slots=entries * self.side**2 * self.operands[0].itemsize / _VECTOR_BYTES,
            **{f"{self.mode}_macs": passes * worker_slots(width, system) * depth * units},
        )

    def table_bytes(self, counts: Shape, serial_splits: Shape) -> int:
        height, shares = _cut(self.pattern, counts)
        entries = dealing.load(self.pattern, height, shares).entries
        return (
            serial_splits[_ROWS] * serial_splits[_SHARES] * (entries + min(entries, height)) * _OFFSET_BYTES
        )

    def flops(self) -> int:
        return 0 if self.mode == "scalar" else 2 * self.pattern.entries * self.side**2 * self.sizes[_WIDTH]

    def partial_itemsize(self, result: int = 0) -> int:
        return 2 if self.mode == "float16" else max(4, self.results[0].itemsize)

    def runs_on_tiles(self, node: Node) -> bool:
        return True

    def on_tile(self, node: Node, blocks: Sequence[Any], tile: Tile) -> list[Any]:
        height, _ = _cut(self.pattern, tile.counts)
        entries, x = blocks
        rows, places = (_own(self.pattern, tile, name) for name in ("rows", "places"))
        if self.mode != "float16":
            return [multiplied(entries, x, rows, places, height)]
        ranks = _own(self.pattern, tile, "ranks")
        return [self._rounded_sums(entries, x, (rows, places, ranks), height, tile.counts, tile.narrow)]

    def compute(self, node: Node, operands: Sequence[Any], counts: Shape, narrow: Narrow) -> list[Any]:
        if self.mode != "float16":
            return node.apply(*operands)
        blocks, x = operands
        height = self.pattern.shape[0]
        deal = dealing.deal(self.pattern, *_cut(self.pattern, counts))
        rows, columns = (np.append(at, np.int32(height))[deal.entries] for at in self.pattern.coordinates())

        def partial_sums(share: Any) -> jax.Array:
            """Add up the products of all the tiles that have this share of their band."""
            tables = deal.entries, rows, columns, deal.ranks
            entries, *places = (jnp.asarray(table)[:, share].ravel() for table in tables)

            def own_narrow(total: jax.Array, run: Any) -> jax.Array:
                return narrow(total, run * counts[_SHARES] + share)

            own_blocks = jnp.take(blocks, entries, 0, mode="clip")
            return self._rounded_sums(own_blocks, x, places, height, counts, own_narrow)

        return [sum_in_chain(partial_sums, rows.shape[1]).astype(node.outputs[0].dtype)]

    def _rounded_sums(
        self, blocks: Any, x: Any, places: Sequence[Any], height: int, counts: Shape, narrow: Narrow
    ) -> jax.Array:
        """Sum each row, rounding every 16 products, or after each block if that has more."""
        rows, columns, ranks = places
        run_entries = max(1, _PRODUCTS_PER_ROUNDING // self.side)
        runs = int(dealing.deal(self.pattern, *_cut(self.pattern, counts)).ranks.max()) // run_entries + 1
        sums = multiplied(blocks, x, rows * runs + ranks // run_entries, columns, height * runs)
        sums = sums.reshape(height, runs, *sums.shape[1:])
        return _running_sum(lambda run: sums[:, run], runs, narrow)


@dataclass(frozen=True, kw_only=True)
class SampledMatmul(SparseMatmul):
    """This rule gives the gradient of the blocks. It does the same multiplications, and is priced alike."""

    kernel: ClassVar[str] = "sampled_matmul"

    def on_tile(self, node: Node, blocks: Sequence[Any], tile: Tile) -> list[Any]:
        dense = [tile.filled(block, tensor, self.reduced, 0) for block, tensor in zip(blocks, self.operands)]
        places = [_own(self.pattern, tile, name) for name in ("rows", "places")]
        return [
            _rounded_samples(dense, places, tile.narrow)
            if self.mode == "float16"
            else sampled(*dense, *places)
        ]

    def compute(self, node: Node, operands: Sequence[Any], counts: Shape, narrow: Narrow) -> list[Any]:
        if self.mode != "float16":
            return node.apply(*operands)
        cuts = counts[_WIDTH]
        padded = [jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % cuts))) for x in operands]

        def partial_sums(cut: Any) -> jax.Array:
            dense = [x.reshape(*x.shape[:2], cuts, -1)[:, :, cut] for x in padded]
            places = self.pattern.coordinates()
            return _rounded_samples(dense, places, lambda total, run: narrow(total, run * cuts + cut))

        return [sum_in_chain(partial_sums, cuts).astype(node.outputs[0].dtype)]


def _own(pattern: Pattern, tile: Tile, name: str) -> jax.Array:
    """Return a tile's row of a table, which is part of its code."""
    height, _ = _cut(pattern, tile.counts)
    table = _table(pattern, tile.counts, name, height)
    return jnp.asarray(table)[tile.position[_ROWS], tile.position[_SHARES]]


def _rounded_samples(dense: Sequence[Any], places: Sequence[Any], narrow: Narrow) -> jax.Array:
    runs = ceil_div(dense[0].shape[2], _PRODUCTS_PER_ROUNDING)
    padded = (jnp.pad(x, ((0, 0), (0, 0), (0, -x.shape[2] % _PRODUCTS_PER_ROUNDING))) for x in dense)
    y, x = (x.reshape(*x.shape[:2], runs, _PRODUCTS_PER_ROUNDING) for x in padded)
    return _running_sum(lambda run: sampled(y[:, :, run], x[:, :, run], *places), runs, narrow)


def _running_sum(term: Callable[[Any], jax.Array], count: int, narrow: Narrow) -> jax.Array:
    """Return, in float32, a sum that was kept in float16."""
    start = jnp.zeros(jax.eval_shape(term, 0).shape, jnp.float16)
    return jax.lax.fori_loop(0, count, lambda run, total: narrow(total + term(run), run), start).astype(
        jnp.float32
    )


def sparse_matmul(node: Node, system: System, partials: str) -> Rule:
    """Return the rule of a sparse matrix times a dense one."""
    blocks, x, y = _tensors(node.params["pattern"], node.inputs[0], node.inputs[1], node.outputs[0])
    return SparseMatmul(
        operands=(blocks, x), results=(y,), reduced=(_SHARES,), **_fields(node, system, partials)
    )


def sampled_matmul(node: Node, system: System, partials: str) -> Rule:
    """Return the rule of a dense product that is only wanted at a pattern's blocks."""
    blocks, x, y = _tensors(node.params["pattern"], node.outputs[0], node.inputs[1], node.inputs[0])
    return SampledMatmul(
        operands=(y, x), results=(blocks,), reduced=(_WIDTH,), **_fields(node, system, partials)
    )


def _tensors(pattern: Pattern, blocks: Value, x: Value, y: Value) -> tuple[Tensor, Tensor, Tensor]:
    return (
        Tensor.of(blocks)._replace(picks=_Dealt(pattern, "entries", pattern.entries)),
        Tensor.of(x, (None, None, _WIDTH))._replace(picks=_Dealt(pattern, "columns", pattern.shape[1])),
        Tensor.of(y, (_ROWS, None, _WIDTH)),
    )


def _fields(node: Node, system: System, partials: str) -> dict[str, Any]:
    x = node.inputs[1]
    _, side, width = x.shape
    mode = amp_mode(x.dtype, x.dtype, partials, system)
    if mode == "float8":  # PopSparse has no kernel for it
        mode = "float16" if has_float16_partials(x.dtype, partials) else "mixed"
    return {
        "sizes": (*node.params["pattern"].shape, width),
        "groups": (
            Group((_WIDTH,), lanes(x.itemsize), serial=True),
            Group((_ROWS,), serial=True),
            Group((_SHARES,)),
        ),
        "pattern": node.params["pattern"],
        "side": side,
        "mode": mode,
    }


# A pattern is for a whole matrix, so neither is sharded.
register_product("sparse_matmul", rule=sparse_matmul)
register_product("sampled_matmul", rule=sampled_matmul)
