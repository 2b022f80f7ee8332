"""A sharding says how a tensor is cut over a mesh of IPUs. Each IPU's part of it is a shard."""

import math
from typing import NamedTuple

Shape = tuple[int, ...]


class Axis(NamedTuple):
    """An axis of a mesh has a name and a number of IPUs."""

    name: str
    size: int

    @property
    def bound_name(self) -> str:
        """Return the emulator's name for the axis. A map outside may have bound the user's own."""
        return f"ipujax_{self.name}"


Axes = tuple[Axis, ...]  # the major one first


def ipus_along(axes: Axes) -> int:
    """Return the number of IPUs along these axes."""
    return math.prod(axis.size for axis in axes)


class DimSharding(NamedTuple):
    """A dimension is so many `units`, such as heads, which are dealt out in runs of equal length.

    If they do not divide, the last shards end in padding, which may hold anything.
    """

    axes: Axes
    units: int

    @staticmethod
    def of(axes: Axes, units: int) -> "DimSharding":
        """Return the sharding of so many units, which is the same for all counts that the IPUs divide."""
        return DimSharding(axes, units if units % ipus_along(axes) else ipus_along(axes))

    @property
    def is_padded(self) -> bool:
        """Return whether the units do not divide among the IPUs."""
        return self.units != ipus_along(self.axes)

    def length(self, size: int) -> int:
        """Return the length of one shard of a dimension of this size."""
        return size // self.units * -(-self.units // ipus_along(self.axes))


DimShardings = tuple[DimSharding | None, ...]  # of each dimension


class Sharding(NamedTuple):
    """A sharding says how each dimension of a tensor is cut, and along which axes it is a partial sum."""

    shape: Shape  # of the whole tensor
    cuts: DimShardings
    partial: Axes = ()  # along these, IPUs hold terms whose sum is the tensor

    @staticmethod
    def whole(shape: Shape) -> "Sharding":
        """Return the sharding in which every IPU has all of a tensor."""
        return Sharding(shape, (None,) * len(shape))

    @property
    def local_shape(self) -> Shape:
        """Return the shape of one shard."""
        return tuple(cut.length(size) if cut else size for size, cut in zip(self.shape, self.cuts))

    @property
    def axes(self) -> Axes:
        """Return the axes that cut the tensor."""
        return tuple(axis for cut in self.cuts if cut for axis in cut.axes)

    def with_cut(self, dim: int, cut: DimSharding | None) -> "Sharding":
        """Return the sharding with one dimension cut differently."""
        return self._replace(cuts=(*self.cuts[:dim], cut, *self.cuts[dim + 1 :]))

    def __str__(self) -> str:
        def named(axes: Axes) -> str:
            return "+".join(axis.name for axis in axes)

        dims = (f"{size}/{named(cut.axes)}" if cut else str(size) for size, cut in zip(self.shape, self.cuts))
        return f"[{','.join(dims)}]" + (f" summed over {named(self.partial)}" if self.partial else "")
