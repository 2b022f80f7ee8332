"""A target describes what a program is planned for."""

from typing import NamedTuple

from ipujax.graph.ir import Placement
from ipujax.graph.mesh import Axes, ipus_along
from ipujax.hardware import System


class Budget(NamedTuple):
    """A budget holds what one operation may use."""

    system: System
    tiles: int
    temporary_bytes: int


class Target(NamedTuple):
    """A target is the IPUs of one replica, with the options that bear on mapping to tiles."""

    system: System
    proportions: tuple[float, ...]  # of a tile, for one operation's temporaries, on each IPU of a replica
    partials: str = "float32"
    replicas: int = 1
    pooled_replicas: int = 1  # that put their tiles together, as for an update
    collective_tiles: int = 0  # for hand-written tile code: how many tiles run what is planned for one
    device_iterations: int = 1  # the steps that share one call of the host
    mesh: Axes = ()  # each IPU of the program stands for these, which run it on their own shards

    @property
    def ipus(self) -> int:
        """The number of IPUs in one replica, counting a mesh as one."""
        return len(self.proportions)

    @property
    def mesh_ipus(self) -> int:
        return ipus_along(self.mesh)

    @property
    def spanned_ipus(self) -> int:
        """The number of IPUs that run a program together, and so sync with each other."""
        return self.ipus * self.mesh_ipus * self.pooled_replicas

    def pooled_ipus(self, placement: Placement) -> int:
        """Count the IPUs that put their tiles together for what runs on a placement."""
        return len(placement) * self.pooled_replicas

    def tiles(self, placement: Placement) -> int:
        return 1 if self.collective_tiles else self.system.tiles * self.pooled_ipus(placement)

    def budget(self, placement: Placement) -> Budget:
        proportion = min([self.proportions[ipu] for ipu in placement])
        return Budget(self.system, self.tiles(placement), int(proportion * self.system.tile_bytes))
