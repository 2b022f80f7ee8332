"""A pinned plan fixes where a second function finds its weights and state, as prefill needs."""

import collections
import dataclasses
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from ipujax.graph.ir import Placement, Value
from ipujax.graph.mesh import Sharding
from ipujax.plan.pipeline.tasks import Pipeline
from ipujax.plan.ports import Parameter, Port, State
from ipujax.plan.sections import Holding
from ipujax.plan.sharding.factor_graph import FactorGraph
from ipujax.plan.sharding.meshing import Meshing
from ipujax.plan.sharding.propagation import Propagation, spread_from
from ipujax.plan.stages.assignment import Dataflow
from ipujax.plan.tiles.layout import Layout
from ipujax.plan.tiles.program import Program


class PinnedPlan(NamedTuple):
    """This is what a second function must follow of a plan. Their tensors are matched by path."""

    pipeline: Pipeline
    meshing: Meshing
    layouts: Mapping[tuple[Port, Placement], Layout]
    streamed: frozenset[Hashable]
    programs: Sequence[Program]  # whose code stays on the tiles too

    def stage_starts(self, flow: Dataflow) -> list[int]:
        """Find the positions at which to cut the other function, so that each tensor keeps its stage."""
        parts = dict(zip(flow.top_level.graph.inputs, flow.top_level.parts))
        reads = [(use, weight) for weight, uses in flow.uses.items() for use in uses]
        reads += ((read, state) for state, read in flow.state_reads.items())
        readers = self._readers()
        starts: list[int] = []
        previous = 0
        for position, value in sorted(reads, key=lambda read: read[0]):
            own = parts[value].rows if value in parts else None
            stages = {
                s for rows, s in readers.get(_path(value), ()) if not (rows and own) or own.start in rows
            }
            if len(starts) not in stages and len(starts) + 1 in stages and previous < position:
                starts.append(position - int(flow.crossing_bytes[position:previous:-1].argmin()))
            previous = position if stages else previous
        if len(starts) + 1 != self.pipeline.timetable.stages:
            raise ValueError("like: the two functions do not use their weights and state in the same order")
        return starts

    def followed(self, factor_graph: FactorGraph) -> tuple[Meshing, Propagation]:
        """Give the other function's inputs this plan's mesh and shardings."""
        leaves = 1 + max((part.leaf for part in self.pipeline.parts), default=-1)
        numbers = {
            _path(self.pipeline.values[port]): port.leaf + (leaves if isinstance(port, State) else 0)
            for port in self._kept_ports()
        }
        inputs = factor_graph.graph.inputs
        known = {value: numbers[_path(value)] for value in inputs if _path(value) in numbers}
        wide = {value: self.meshing.wide_cuts[number] for value, number in known.items()}
        cuts = spread_from(
            factor_graph, wide, {value: self.meshing.inputs[n].cuts for value, n in known.items()}
        )
        meshing = dataclasses.replace(
            self.meshing,
            inputs=tuple(Sharding(value.shape, cuts.cuts(value)) for value in inputs),
            wide_cuts=tuple(wide.get(value, cuts.cuts(value)) for value in inputs),
        )
        return meshing, cuts

    def ports_in(self, other: Pipeline) -> tuple[list[tuple[Holding, Layout]], frozenset[Hashable]]:
        """Return the layouts and the streamed offload groups of the ports that another pipeline shares."""
        own = {self.pipeline.values[port].name: port for port in self._kept_ports()}
        layouts = {}
        streamed = set()
        for task in other.tasks:
            for port in (port for port in task.reads.values() if isinstance(port, Parameter | State)):
                value = other.values[port]
                if (same := own.get(value.name)) is None:
                    continue
                theirs = self.pipeline.values[same]
                if (theirs.shape, theirs.dtype) != (value.shape, value.dtype):
                    raise ValueError(f"like: {value.name} is {theirs!r} there, not {value!r}")
                if same.offload_group in self.streamed:
                    streamed.add(port.offload_group)
                elif (same, (task.ipu,)) in self.layouts:
                    layouts[Holding(port, value, (task.ipu,))] = self.layouts[same, (task.ipu,)]
                elif _path(value) in self._readers():
                    raise ValueError(f"like: {value.name} would have to move to IPU {task.ipu}")
        return list(layouts.items()), frozenset(streamed)

    def _kept_ports(self) -> list[Parameter | State]:
        ports = (port for port in self.pipeline.values if isinstance(port, Parameter | State))
        return [port for port in ports if self.pipeline.values[port].name.startswith(("params", "state"))]

    def _readers(self) -> dict[str, list[tuple[range | None, int]]]:
        """Map each path to the stages that read it, each with the rows that it has of a stack."""
        readers = collections.defaultdict(list)
        kept = set(self._kept_ports())
        for stage, task in enumerate(self.pipeline.tasks):
            for port in kept.intersection(task.reads.values()):
                rows = self.pipeline.parts[port.part].rows if isinstance(port, Parameter) else None
                readers[_path(self.pipeline.values[port])].append((rows, stage))
        return readers


def _path(value: Value) -> str:
    """Return a value's name without the rows of a stack."""
    return value.name.partition("[")[0]
