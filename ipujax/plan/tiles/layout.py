"""A layout says where the blocks of a tensor lie, and a split says the same of an operation."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ipujax.graph.ir import Shape, Value
from ipujax.ops.tensor import Tensor
from ipujax.timing import ceil_div

_LEAST_BLOCK_BYTES = 128  # PopLibs does not spread a tensor more thinly (poputil/TileMapping.cpp)
_ROW_OVERHEAD_ELEMENTS = 4  # a block of few long rows is cheaper to handle than one of many short ones


class Layout(NamedTuple):
    """Block `(i, j, ...)` lies on tile `first + i * strides[0] + j * strides[1] + ...`, wrapping around."""

    counts: Shape
    strides: Shape  # 0 along an axis that is not cut, so that equal placements compare equal
    first: int = 0

    @property
    def tiles(self) -> int:
        return math.prod(self.counts)

    def from_tile(self, first: int) -> "Layout":
        return self if first == self.first else Layout(self.counts, self.strides, first)

    def shifted(self, by_tiles: int, tiles: int) -> "Layout":
        """Move the layout further round a chip of so many `tiles`."""
        return self.from_tile((self.first + by_tiles) % tiles)

    def viewed(self, axes: Sequence[int | None]) -> "Layout":
        """Return the layout of a view, each of whose axes is one of these or a new one of a single block."""
        counts = tuple(1 if axis is None else self.counts[axis] for axis in axes)
        return Layout(counts, tuple(0 if axis is None else self.strides[axis] for axis in axes), self.first)

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.counts)) or 1}@{self.first}"


class Split(NamedTuple):
    """A split cuts each factor over `parallel` tiles, each of which takes `serial_splits` blocks in turn.

    Along a factor, block `i` is serial split `i // parallel` of tile `i % parallel`. The tiles are then
    numbered as a layout's are.
    """

    parallel: Shape
    serial_splits: Shape
    strides: Shape
    first: int = 0

    @staticmethod
    def everywhere(tiles: int) -> "Split":
        """Return the split of a superstep that runs on all the tiles, and has no factors to cut."""
        return Split((tiles,), (1,), row_major((tiles,)))

    @property
    def counts(self) -> Shape:
        """The blocks along each factor."""
        return tuple(map(operator.mul, self.parallel, self.serial_splits))

    @property
    def tiles(self) -> int:
        return math.prod(self.parallel)

    @property
    def serial(self) -> int:
        """The number of blocks that each tile computes, one after another."""
        return math.prod(self.serial_splits)

    def from_tile(self, first: int) -> "Split":
        return self if first == self.first else Split(self.parallel, self.serial_splits, self.strides, first)

    def layout(self, tensor: Tensor) -> Layout | None:
        """Return where the tiles need a tensor, or None if several need one block or one needs several."""
        counts = tensor.counts(self.parallel)
        if not tensor.is_plain or self.serial > 1 or math.prod(counts) != self.tiles:
            return None
        return Layout(counts, tuple(0 if f is None else self.strides[f] for f in tensor.axes), self.first)


def row_major(counts: Shape) -> Shape:
    """Return the strides that number blocks row by row. An axis that is not cut has a stride of 0."""
    return tuple(math.prod(counts[axis + 1 :]) if count > 1 else 0 for axis, count in enumerate(counts))


def block_shape(shape: Shape, counts: Shape) -> Shape:
    """Return the shape of a block. Blocks are equal, since the last along an axis is padded."""
    return tuple(map(ceil_div, shape, counts))


@functools.lru_cache(2**16)
def block_elements(shape: Shape, counts: Shape) -> int:
    """Count the elements of one block of a shape that is cut into `counts` blocks."""
    return math.prod(block_shape(shape, counts))


def block_bytes(value: Value, counts: Shape) -> int:
    """Count the bytes of one block of a value that is cut into `counts` blocks."""
    return block_elements(value.shape, counts) * value.itemsize


@functools.lru_cache(2**14)
def spread(shape: Shape, itemsize: int, tiles: int) -> Layout:
    """Return the layout with the smallest blocks, from tile 0."""
    most = min(tiles, ceil_div(math.prod(shape) * itemsize, _LEAST_BLOCK_BYTES))
    counts = tuple(cuttings(shape, most).counts[-1].tolist()) if most > 1 else (1,) * len(shape)
    return Layout(counts, row_major(counts))


class Cuttings(NamedTuple):
    """Cuttings are ways to cut a shape, from the fewest blocks to the most."""

    blocks: np.ndarray
    elements: np.ndarray  # in a block
    counts: np.ndarray  # [way, axis]

    def take(self, ways: np.ndarray) -> "Cuttings":
        return Cuttings(self.blocks[ways], self.elements[ways], self.counts[ways])

    def best_within(self, blocks: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.blocks, blocks, "right") - 1


@functools.lru_cache(2**12)
def cuttings(shape: Shape, most_blocks: int) -> Cuttings:
    """List every way to cut a shape that no way with fewer blocks beats."""
    if not shape:
        return Cuttings(np.ones(1, int), np.ones(1, int), np.ones((1, 0), int))
    return _extended(shape, most_blocks, _ROW_OVERHEAD_ELEMENTS if len(shape) > 1 else 0)


@functools.lru_cache(2**12)
def _extended(shape: Shape, most_blocks: int, overhead: int) -> Cuttings:
    """Extend each cutting of all axes but the last by every useful count for the last."""
    *leading, size = shape
    before = _extended(tuple(leading), most_blocks, 0) if leading else cuttings((), 1)
    options = _useful_counts(size, most_blocks)
    ways, picks = np.nonzero(before.blocks[:, None] * options <= most_blocks)
    last = options[picks]
    blocks, row = before.blocks[ways] * last, ceil_div(size, last)
    score = before.elements[ways] * (row + overhead)
    order = np.lexsort((last, score, blocks))
    kept = order[records(score[order])]
    counts = np.column_stack([before.counts[ways[kept]], last[kept]])
    return Cuttings(blocks[kept], before.elements[ways[kept]] * row[kept], counts)


def records(costs: np.ndarray) -> np.ndarray:
    """Mark each cost that is less than all before it."""
    is_record = np.ones(len(costs), bool)
    is_record[1:] = costs[1:] < np.minimum.accumulate(costs[:-1])
    return is_record


@functools.lru_cache(2**12)
def _useful_counts(size: int, most: int) -> np.ndarray:
    """List the fewest blocks for each block size. Large counts are sampled about 1% apart."""
    top = min(size, most)
    sampled = np.geomspace(1, top, int(100 * math.log(top)) + 1).astype(int)
    round_ones = np.concatenate([most // np.arange(1, 65), size // 2 ** np.arange(24), 2 ** np.arange(24)])
    counts = np.concatenate([np.arange(1, 129), sampled, round_ones]).clip(1, top)
    return np.unique(ceil_div(size, ceil_div(size, counts)))
