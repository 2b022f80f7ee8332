"""What partitioning gives: sections that have their IPUs and their ports, and are not yet tiled."""

import enum
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ipujax.graph.ir import Graph, Placement, Value
from ipujax.plan.ports import Port
from ipujax.plan.tiles.exchanges import Exchange


class Role(enum.Enum):
    CALL = enum.auto()  # runs once, on one IPU at a time, and accounts for the room of its own ports
    TASK = enum.auto()  # runs for each micro-batch, on one IPU, when the schedule says
    UPDATE = enum.auto()  # runs once, on all IPUs together; each replica takes a shard of every tensor
    TRANSFER = enum.auto()  # runs once, on all IPUs together, and only exchanges


class Holding(NamedTuple):
    port: Port
    value: Value
    placement: Placement


@dataclass(frozen=True, eq=False)
class SectionSpec:
    name: str
    role: Role
    graph: Graph
    reads: Mapping[Value, Port]  # each input, then any constant that may be streamed
    writes: tuple[Port, ...]
    ipu: int = 0  # of a task
    before_task: int | None = None  # of a transfer between phases
    transfers: tuple[Exchange, ...] = ()

    def inputs(self) -> Iterator[Holding]:
        return (Holding(port, value, self.graph.placement(value)) for value, port in self.reads.items())

    def outputs(self) -> Iterator[Holding]:
        placements = self.graph.placements
        if not placements.keys() >= set(self.graph.outputs):
            placements = {
                value: node.placement for node in self.graph.nodes for value in node.outputs
            } | dict(placements)
        unplaced = (self.ipu,)  # a constant
        for value, port in zip(self.graph.outputs, self.writes, strict=True):
            yield Holding(port, value, placements.get(value, unplaced))
