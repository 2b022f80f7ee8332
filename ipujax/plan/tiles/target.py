"""What a program is planned for."""

from typing import NamedTuple

from ipujax.graph.ir import Site
from ipujax.graph.mesh import Axes, ipus_along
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
    pooled_replicas: int = 1  # that put their tiles together, as for an update
    collective_tiles: int = 0  # for hand-written tile code: how many tiles run what is planned for one
    mesh: Axes = ()  # each IPU of the program stands for these, which run it on their own shards

    @property
    def ipus(self) -> int:
        """Of one replica, counting a mesh as one."""
        return len(self.proportions)

    @property
    def mesh_ipus(self) -> int:
        return ipus_along(self.mesh)

    def pooled_ipus(self, site: Site) -> int:
        """How many IPUs put their tiles together for what runs on a site."""
        return len(site) * self.pooled_replicas

    def tiles(self, site: Site) -> int:
        return 1 if self.collective_tiles else self.system.tiles * self.pooled_ipus(site)

    def room(self, site: Site) -> Room:
        proportion = min([self.proportions[ipu] for ipu in site])
        return Room(self.system, self.tiles(site), int(proportion * self.system.tile_bytes))
