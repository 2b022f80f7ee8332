"""Deal out first tiles in turn, so that small tensors and their kernels do not pile up."""

import collections

from ipujax.graph.ir import Site, Value
from ipujax.plan.tiles.layout import Layout, spread
from ipujax.plan.tiles.target import Target

_NEARLY_ALL = 0.9  # of the tiles: such layouts all start at tile 0, so that they line up


class Dealer:
    def __init__(self, target: Target) -> None:
        self._target = target
        self.next_tile: dict[Site, int] = collections.defaultdict(int)

    def first_tile(self, site: Site, used: int) -> int:
        tiles = self._target.tiles(site)
        if used >= _NEARLY_ALL * tiles:
            return 0
        first = self.next_tile[site]
        self.next_tile[site] = (first + used) % tiles
        return first

    def home(self, value: Value, site: Site, layout: Layout | None = None) -> Layout:
        """A fresh place for a layout: by default one that spreads the value as thinly as is worthwhile."""
        layout = layout or self._spread(value, site)
        return layout.from_tile(self.first_tile(site, layout.tiles))

    def beside(self, value: Value, site: Site, other: Layout) -> Layout:
        """A place that starts where another does, and so takes no turn."""
        return self._spread(value, site).shifted(other.first, self._target.tiles(site))

    def _spread(self, value: Value, site: Site) -> Layout:
        return spread(value.shape, 0 if value.opaque else value.itemsize, self._target.tiles(site))
