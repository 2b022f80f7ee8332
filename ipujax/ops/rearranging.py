"""Count the copies around a product, which put its tensors in the order that the matrix unit reads.

They follow PopLibs (`addTransformCycleEstimate` in poplin/ConvModel.cpp, and popops/Rearrange.cpp). Each
reason for a copy is one pass over a tile's share of a tensor:

- **regrouping:** the matrices of a batched product, such as attention's heads, lie interleaved;
- **transposing:** one operand must run along the contracted axis, and the other across it;
- **padding:** a count of channels is not a multiple of the kernel's grain.
"""

import enum
import math
from typing import NamedTuple

from ipujax.ops.tensor import Tensor
from ipujax.timing import Work

_VECTOR_BYTES = 8
_RAGGED_FACTOR = 1.67 / 1.25  # for rows that are no whole number of vectors
_SLOW_TRANSPOSITION_FACTOR = 2.5 / 1.25  # further, unless both sides are multiples of the next
_TRANSPOSITION_GRAIN = 4


class Origin(enum.Enum):
    """An origin says who decided how an operand lies, and so whether it must be rearranged."""

    ARGUMENT = enum.auto()  # its user may lay it out for the product that reads it
    KEPT = enum.auto()  # carried by a loop or updated in place, such as a cache
    COMPUTED = enum.auto()


class Storage(NamedTuple):
    """A storage says how an operand lies before a kernel reads it, behind any views."""

    minor_axis: int | None  # along which neighbouring elements lie
    origin: Origin = Origin.COMPUTED

    @staticmethod
    def plain(shape: tuple[int, ...], origin: Origin = Origin.COMPUTED) -> "Storage":
        return Storage(max((axis for axis, size in enumerate(shape) if size > 1), default=None), origin)


def copies(tensor: Tensor, storage: Storage, passes: float, tiles: int) -> Work:
    """Count so many passes over a tensor that is spread over the tiles."""
    row_bytes = (
        _VECTOR_BYTES if storage.minor_axis is None else tensor.shape[storage.minor_axis] * tensor.itemsize
    )
    share = math.prod(tensor.shape) / tiles
    return Work(
        rearranged_elements=passes * share * (_RAGGED_FACTOR if row_bytes % _VECTOR_BYTES else 1),
        rearranged_bytes=share * tensor.itemsize if passes else 0,
    )


def transposing_passes(tensor: Tensor, *sides: int) -> float:
    """Return the cost of transposing a tensor, in passes of the fast kernel."""
    is_fast = tensor.itemsize >= 4 or all(side % _TRANSPOSITION_GRAIN == 0 for side in sides)
    return 1 if is_fast else 1 + _SLOW_TRANSPOSITION_FACTOR
