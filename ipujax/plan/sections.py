"""A section is a graph that runs as a unit: a call, a pipeline's task, the update, or some transfers."""

import enum
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ipujax.graph.ir import Graph, Placement, Value
from ipujax.plan.ports import Port
from ipujax.plan.tiles.exchanges import Exchange
from ipujax.plan.tiles.program import Program


class Role(enum.Enum):
    """A role says how often a section runs, and on which IPUs."""

    CALL = enum.auto()  # runs once, on one IPU at a time, and accounts for the memory of its own ports
    TASK = enum.auto()  # runs for each micro-batch, on one IPU, when the schedule says
    UPDATE = enum.auto()  # runs once, on all IPUs together; each replica takes a shard of every tensor
    TRANSFER = enum.auto()  # runs once, on all IPUs together, and only exchanges


class Holding(NamedTuple):
    """A holding is a port with the value that it holds and the IPUs that hold it."""

    port: Port
    value: Value
    placement: Placement


@dataclass(frozen=True, eq=False)
class SectionSpec:
    """A spec is a section that has its IPUs and its ports, and is not yet mapped to tiles."""

    name: str
    role: Role
    graph: Graph
    reads: Mapping[Value, Port]  # each input, then any constant that may be streamed
    writes: tuple[Port, ...]
    ipu: int = 0  # of a task
    before_task: int | None = None  # of a transfer between phases
    is_preloaded: bool = False  # of a phase: transfers bring its weights, and it copies its own activations
    transfers: tuple[Exchange, ...] = ()
    programs: dict[Hashable, Program] = field(default_factory=dict)  # see `SectionContext`

    def __str__(self) -> str:
        lines = [f"{self.name}:"]
        lines += (f"  {exchange.name} of {exchange.value.name}" for exchange in self.transfers)
        if not self.transfers:
            lines += f"  reads {list(self.reads.values())}", f"  writes {list(self.writes)}", str(self.graph)
        return "\n".join(lines)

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
