"""What a program is planned for."""

from typing import NamedTuple

from ipujax.graph.ir import Site
from ipujax.hardware import System


class Room(NamedTuple):
    """What one operation may use."""

    system: System
    tiles: int
    temporary_bytes: int


class Target(NamedTuple):
    system: System
    proportions: tuple[float, ...]  # of a tile, for one operation's temporaries, on each IPU of a replica
    partials: str = "float32"
    replicas: int = 1
    shards: int = 1  # replicas that share out each tensor
    collective_tiles: int = 0  # for hand-written tile code: how many tiles run what is planned for one

    @property
    def ipus(self) -> int:
        """Of one replica."""
        return len(self.proportions)

    def pooled_ipus(self, site: Site) -> int:
        """How many IPUs put their tiles together for what runs on a site."""
        return len(site) * self.shards

    def tiles(self, site: Site) -> int:
        return 1 if self.collective_tiles else self.system.tiles * self.pooled_ipus(site)

    def room(self, site: Site) -> Room:
        proportion = min(self.proportions[ipu] for ipu in site)
        return Room(self.system, self.tiles(site), int(proportion * self.system.tile_bytes))
