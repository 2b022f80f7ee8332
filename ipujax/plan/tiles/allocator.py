"""Allocate tiles round the chip, so that small tensors and their kernels do not pile up."""

import collections

from ipujax.graph.ir import Placement, Value
from ipujax.plan.tiles.layout import Layout, spread
from ipujax.plan.tiles.target import Target

_NEARLY_ALL = 0.9  # of the tiles: such layouts all start at tile 0, so that they line up


class TileAllocator:
    """This chooses where each layout starts, going round the tiles of each placement."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.next_tile: dict[Placement, int] = collections.defaultdict(int)

    def first_tile(self, placement: Placement, used: int) -> int:
        tiles = self._target.tiles(placement)
        if used >= _NEARLY_ALL * tiles:
            return 0
        first = self.next_tile[placement]
        self.next_tile[placement] = (first + used) % tiles
        return first

    def home(self, value: Value, placement: Placement, layout: Layout | None = None) -> Layout:
        """Give a layout the next free tiles. By default it spreads the value as thinly as is worthwhile."""
        layout = layout or self._spread(value, placement)
        return layout.from_tile(self.first_tile(placement, layout.tiles))

    def beside(self, value: Value, placement: Placement, other: Layout) -> Layout:
        """Spread a value from the first tile of another layout, without advancing the allocator."""
        return self._spread(value, placement).shifted(other.first, self._target.tiles(placement))

    def _spread(self, value: Value, placement: Placement) -> Layout:
        return spread(value.shape, 0 if value.opaque else value.itemsize, self._target.tiles(placement))
