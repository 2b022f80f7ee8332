"""What partitioning gives: sections that have their IPUs and their ports, and are not yet tiled."""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ipujax.graph.ir import Graph, Site, Value
from ipujax.plan.ports import Port
from ipujax.plan.tiles.exchanges import Exchange


class Role(enum.Enum):
    CALL = enum.auto()  # runs once, on one IPU at a time, and accounts for the room of its own ports
    SLOT = enum.auto()  # runs for each piece, on one IPU, when the schedule says
    UPDATE = enum.auto()  # runs once, on all IPUs together; each replica takes a shard of every tensor
    TRANSFER = enum.auto()  # runs once, on all IPUs together, and only exchanges


class Holding(NamedTuple):
    port: Port
    value: Value
    site: Site


@dataclass(frozen=True, eq=False)
class Blueprint:
    name: str
    role: Role
    graph: Graph
    reads: Mapping[Value, Port]  # each input, then any constant that may be streamed
    writes: tuple[Port, ...]
    ipu: int = 0  # of a slot
    before_slot: int | None = None  # of a transfer between phases
    transfers: tuple[Exchange, ...] = ()

    def inputs(self) -> Iterator[Holding]:
        return (Holding(port, value, self.graph.site(value)) for value, port in self.reads.items())

    def outputs(self) -> Iterator[Holding]:
        sites = self.graph.sites
        if not sites.keys() >= set(self.graph.outputs):
            sites = {value: node.site for node in self.graph.nodes for value in node.outputs} | dict(sites)
        unplaced = (self.ipu,)  # a constant
        for value, port in zip(self.graph.outputs, self.writes, strict=True):
            yield Holding(port, value, sites.get(value, unplaced))
