"""Decide where each port lies, so that a section finds its inputs where an earlier one left them."""

from collections.abc import Hashable, Mapping
from typing import NamedTuple

from ipujax.graph.ir import Placement, Value
from ipujax.plan.jobs.job import Partition
from ipujax.plan.offload.copies import Offloading
from ipujax.plan.ports import Argument, Parameter, Port, Share, Stash
from ipujax.plan.sections import Holding, Role, SectionSpec
from ipujax.plan.tiles.exchanges import Level
from ipujax.plan.tiles.layout import Layout
from ipujax.plan.tiles.mapping import TileMapper
from ipujax.plan.tiles.memory import Buffer, resident
from ipujax.plan.tiles.program import Boundary, Program
from ipujax.plan.tiles.target import Target
from ipujax.plan.tiles.weight_stationary import weight_stationary_layouts

_UPDATE_PROPORTION = 0.15  # an update has no matmuls that would gain from more

PlacedPort = tuple[Port, Placement]


class SectionContext(NamedTuple):
    """A context holds all that the rest of a plan has decided for one section."""

    offloading: Offloading
    boundary: Boundary
    mapper: TileMapper
    # An update has a mapper of its own, so plans of one search that give it the same key share its program.
    key: Hashable = None
    earlier_program: Program | None = None


class PortLayouts:
    """This holds the ports' layouts and buffers. The first section to use a port decides its layout."""

    def __init__(self, partition: Partition, streamed: frozenset[Hashable], target: Target) -> None:
        self.streamed = streamed
        self.layouts: dict[PlacedPort, Layout] = {}
        self.buffers: dict[PlacedPort, Buffer] = {}
        self._pipeline = partition.pipeline
        self._mapper = TileMapper(target)
        for holding, layout in partition.pinned_layouts:
            self._settle(holding, layout, target)
        self._lay_out_parameters(partition)

    def _lay_out_parameters(self, partition: Partition) -> None:
        target = self._mapper.target
        stationary: dict[PlacedPort, Layout] = {}
        tasks = [spec for spec in partition.specs if spec.role is Role.TASK]
        for task in reversed(tasks):  # so that the first to read a parameter decides
            parameters = [value for value, port in task.reads.items() if isinstance(port, Parameter)]
            for value, layout in weight_stationary_layouts(task.graph, parameters, target).items():
                stationary[task.reads[value], (task.ipu,)] = layout
        is_preloaded = any(task.is_preloaded for task in tasks)
        for holding in partition.parameters:
            port, value, placement = holding
            is_resident = port.offload_group not in self.streamed
            if (port, placement) in self.layouts or not (is_resident or is_preloaded):
                continue
            layout = self._mapper.allocator.home(value, placement, stationary.get((port, placement)))
            self.layouts[port, placement] = layout
            if is_resident:
                self._settle(holding, layout, target)

    def context_of(self, spec: SectionSpec) -> SectionContext:
        known = {}
        for port, _, placement in (*spec.inputs(), *spec.outputs()):
            layout = self.layouts.get((port, placement)) or self.layouts.get((port.like or port, placement))
            if layout:
                known[port] = layout
        offloading = self._offloading(spec)
        boundary = _boundary(spec, offloading, known)
        if spec.role is not Role.UPDATE or self._pipeline is None:
            return SectionContext(offloading, boundary, self._mapper)
        target = self._mapper.target._replace(
            pooled_replicas=self._pipeline.options.update_shards,
            proportions=(_UPDATE_PROPORTION,) * self._mapper.target.ipus,
        )
        key = target, self.streamed, tuple(known.items())
        return SectionContext(offloading, boundary, TileMapper(target), key, spec.programs.get(key))

    def _offloading(self, spec: SectionSpec) -> Offloading:
        def level(port: Port) -> Level | None:
            if port.is_at_host:
                return Level.HOST
            return Level.STREAMING if port.offload_group in self.streamed and not spec.is_preloaded else None

        inputs = {value: found for value, port in spec.reads.items() if (found := level(port))}
        outputs = {index: found for index, port in enumerate(spec.writes) if (found := level(port))}
        # A step that waits for a norm is as large as the weight, and so fits on the chip no better.
        spilled = {value.shape for value in inputs if isinstance(spec.reads[value], Share)}
        return Offloading(inputs, outputs, spilled)

    def record(self, spec: SectionSpec, context: SectionContext, program: Program) -> None:
        """Adopt the layouts that a program has chosen for ports that had none."""
        if context.key is not None:
            spec.programs[context.key] = program
        makers = {value: step.nodes[-1] for step in program.supersteps for value in step.results}
        for holding, value in zip((*spec.inputs(), *spec.outputs()), (*spec.reads, *program.graph.outputs)):
            port, _, placement = holding
            if not port.category or (port, placement) in self.layouts or port.offload_group in self.streamed:
                continue
            layout = program.layouts.get(value) or self._mapper.allocator.home(value, placement)
            self._settle(holding, layout, program.target)
            if isinstance(port, Stash):
                self.buffers[port, placement] = self.buffers[port, placement]._replace(node=makers.get(value))

    def _settle(self, holding: Holding, layout: Layout, target: Target) -> None:
        """Give a port this layout from now on, and a buffer."""
        port, value, placement = holding
        copies = self._pipeline.depth(port) if self._pipeline else 1
        self.layouts[port, placement] = layout
        self.buffers[port, placement] = resident(
            port.category or "", value, placement, layout, copies, target.pooled_replicas
        )


def _boundary(spec: SectionSpec, offloading: Offloading, known: Mapping[Port, Layout]) -> Boundary:
    on_chip = {port: value for value, port in spec.reads.items() if value not in offloading.inputs}
    returns: dict[int, Value | Layout] = {}
    for index, port in enumerate(spec.writes):
        like = on_chip.get(port) or known.get(port) or on_chip.get(port.like or port)
        if like and index not in offloading.outputs:
            returns[index] = like
    layouts = {
        value: known.get(port) for port, value in on_chip.items() if port in known or not port.has_layout
    }
    donated = (value for value, port in spec.reads.items() if isinstance(port, Argument) and port.is_donated)
    boundary = Boundary(layouts, returns, frozenset(donated))
    if spec.role is Role.CALL:
        return boundary
    return boundary._replace(
        external_inputs=frozenset(spec.graph.inputs), external_outputs=frozenset(range(len(spec.writes)))
    )
