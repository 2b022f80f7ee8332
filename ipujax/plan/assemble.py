"""From a partition to a plan: the passes that every section takes, and then memory and time."""

import functools
import itertools
from collections.abc import Collection, Hashable, Sequence

import numpy as np

from ipujax.graph.ir import Placement, Value
from ipujax.plan.jobs.job import Job, Partition
from ipujax.plan.offload.contention import waits
from ipujax.plan.offload.copies import offload
from ipujax.plan.offload.groups import streamed_bytes
from ipujax.plan.pipeline.overlap import overlaps
from ipujax.plan.pipeline.tasks import Pipeline
from ipujax.plan.plan import Plan, Section
from ipujax.plan.ports import Argument, Gradient, Parameter, Port, Share, Stash
from ipujax.plan.sections import Holding, Role, SectionSpec
from ipujax.plan.tiles.exchanges import Level
from ipujax.plan.tiles.layout import Layout
from ipujax.plan.tiles.memory import Buffer, code_buffers, resident, tensor_buffers
from ipujax.plan.tiles.peaks import Memory
from ipujax.plan.tiles.program import Boundary, Program
from ipujax.plan.tiles.supersteps import transfer_program
from ipujax.plan.tiles.target import Target
from ipujax.plan.tiles.tiler import Tiler
from ipujax.plan.tiles.weight_stationary import weight_stationary_layouts
from ipujax.timing import Work

_UPDATE_PROPORTION = 0.15  # an update has no matmuls that would gain from more


def assemble(
    job: Job, partition: Partition, streamed: frozenset[Hashable], proportions: tuple[float, ...]
) -> Plan:
    """The one list of passes. `streamed` are the offload groups of Streaming Memory."""
    options = job.options
    streamed |= partition.streamed
    target = Target(
        system=options.system,
        proportions=proportions,
        partials=options.partials,
        replicas=job.batching.replicas,
        collective_tiles=job.collective_tiles,
        mesh=job.meshing.mesh,
    )
    ports = _Ports(Tiler(target), streamed, partition)
    programs = [ports.tile(spec) for spec in partition.specs]  # offload, fuse, split, exchange
    sections = _sections(partition, programs, target)
    counts, repeats = _timeline(sections, partition.pipeline)
    return Plan(
        options=options,
        sections=sections,
        memory=_memory(sections, ports, partition, target),
        counts=counts,
        repeats=repeats,
        proportions=proportions,
        stage_ipus=partition.stage_ipus,
        streamed_bytes=streamed_bytes(partition, streamed, job.batching.update_shards),
        pipeline=partition.pipeline,
        meshing=job.meshing,
        port_layouts=ports.layouts,
        streamed=streamed,
    )


def _tile(
    spec: SectionSpec, tiler: Tiler, streamed: Collection[Hashable], known: dict[Port, Layout]
) -> Program:
    """A section's passes. `known` are the layouts that its ports have already been given."""
    if spec.role is Role.TRANSFER:
        return transfer_program(spec.transfers, tiler.target)

    def channel(port: Port) -> Level | None:
        return Level.HOST if port.is_at_host else Level.STREAMING if port.offload_group in streamed else None

    loaded = {value: level for value, port in spec.reads.items() if (level := channel(port))}
    stored = {index: level for index, port in enumerate(spec.writes) if (level := channel(port))}
    # A step that waits for a norm is as large as the weight, and so has no more room on the chip.
    spilled = {value.shape for value in loaded if isinstance(spec.reads[value], Share)}
    graph = offload(spec.graph, loaded, stored, spilled)

    on_chip = {port: value for value, port in spec.reads.items() if value not in loaded}
    returns: dict[int, Value | Layout] = {}
    for index, port in enumerate(spec.writes):
        like = on_chip.get(port) or known.get(port) or on_chip.get(port.like or port)
        if like and index not in stored:
            returns[index] = like
    is_call = spec.role is Role.CALL
    boundary = Boundary(
        layouts={
            value: known.get(port) for port, value in on_chip.items() if port in known or not port.has_layout
        },
        returns=returns,
        donated=frozenset(
            v for v, port in spec.reads.items() if isinstance(port, Argument) and port.is_donated
        ),
        external_inputs=frozenset(() if is_call else graph.inputs),
        external_outputs=frozenset(() if is_call else range(len(graph.outputs))),
    )
    return tiler.program(graph, boundary)


@functools.lru_cache(4)  # tightening the tasks' memory proportions does not change it
def _tile_update(
    spec: SectionSpec,
    target: Target,
    streamed: frozenset[Hashable],
    known: tuple[tuple[Port, Layout], ...],
) -> Program:
    return _tile(spec, Tiler(target), streamed, dict(known))


class _Ports:
    """Tiles the sections in order, so that each finds its inputs where an earlier one left them."""

    def __init__(self, tiler: Tiler, streamed: frozenset[Hashable], partition: Partition) -> None:
        self.tiler = tiler
        self.streamed = streamed
        self.pipeline = partition.pipeline
        self.is_phased = bool(self.pipeline and self.pipeline.schedule.is_phased)
        self.layouts: dict[tuple[Port, Placement], Layout] = {}
        self.buffers: dict[tuple[Port, Placement], Buffer] = {}
        weight_stationary: dict[tuple[Port, Placement], Layout] = {}
        for task in reversed(self.pipeline.tasks) if self.pipeline else ():  # the first to read one decides
            parameters = [value for value, port in task.reads.items() if isinstance(port, Parameter)]
            found = weight_stationary_layouts(task.graph, parameters, tiler.target)
            weight_stationary.update(
                ((task.reads[value], (task.ipu,)), layout) for value, layout in found.items()
            )
        values = self.pipeline.values if self.pipeline else {}
        for (port, placement), layout in partition.layouts.items():
            self._settle(Holding(port, values[port], placement), layout, tiler.target)
        for holding in (
            each for each in partition.parameters if (each.port, each.placement) not in self.layouts
        ):
            port, value, placement = holding
            if port.offload_group not in streamed:
                self._settle(
                    holding,
                    tiler.allocator.home(value, placement, weight_stationary.get((port, placement))),
                    tiler.target,
                )
            elif self.is_phased:
                self.layouts[port, placement] = tiler.allocator.home(
                    value, placement, weight_stationary.get((port, placement))
                )

    def tile(self, spec: SectionSpec) -> Program:
        inputs, outputs = list(spec.inputs()), list(spec.outputs())
        known = {
            port: layout
            for port, _, placement in (*inputs, *outputs)
            if (
                layout := self.layouts.get((port, placement))
                or self.layouts.get((port.like or port, placement))
            )
        }
        if spec.role is Role.UPDATE:
            target = self.tiler.target
            replicas = self.pipeline.batching.update_shards if self.pipeline else 1
            target = target._replace(
                pooled_replicas=replicas, proportions=(_UPDATE_PROPORTION,) * target.ipus
            )
            program = _tile_update(spec, target, self.streamed, tuple(known.items()))
        else:  # a phase finds its weights on the chip, and makes its own copies of activations
            program = _tile(spec, self.tiler, () if self.is_phased else self.streamed, known)

        makers = {value: step.nodes[-1] for step in program.supersteps for value in step.results}
        values = *spec.reads, *program.graph.outputs
        for holding, value in zip((*inputs, *outputs), values):
            port, _, placement = holding
            if (
                port.category
                and (port, placement) not in self.layouts
                and port.offload_group not in self.streamed
            ):
                layout = program.layouts.get(value) or self.tiler.allocator.home(value, placement)
                self._settle(holding, layout, program.target)
                if isinstance(port, Stash):
                    self.buffers[port, placement] = self.buffers[port, placement]._replace(
                        node=makers.get(value)
                    )
        return program

    def _settle(self, holding: Holding, layout: Layout, target: Target) -> None:
        """From now on a port has this layout, and room for it."""
        port, value, placement = holding
        copies = self.pipeline.depth(port) if self.pipeline else 1
        self.layouts[port, placement] = layout
        self.buffers[port, placement] = resident(
            port.category or "", value, placement, layout, copies, target.pooled_replicas
        )


def _sections(partition: Partition, programs: Sequence[Program], target: Target) -> tuple[Section, ...]:
    pipeline = partition.pipeline
    counts = [program.work_by_ipu for program in programs]
    in_a_tick = sum(own for own, each in zip(counts, partition.specs) if each.role is Role.TASK)
    overlapping = overlaps(pipeline, programs[: len(pipeline.tasks)], target.system) if pipeline else ()
    sections = []
    for spec, program, own in zip(partition.specs, programs, counts):
        runs, at_once, are_concurrent = 1, own, spec.role is not Role.CALL
        if pipeline and spec.role is Role.TASK:
            runs = pipeline.schedule.micro_batches
            at_once = in_a_tick
            are_concurrent = pipeline.batching.overlaps_stages
        factors = waits(np.asarray(at_once), target.system, target.replicas, are_concurrent, target.mesh_ipus)
        if spec.role is Role.TASK:
            factors = factors * overlapping[spec.ipu]
        sections.append(Section(spec, program, runs, factors, own * factors))
    return tuple(sections)


def _timeline(sections: Sequence[Section], pipeline: Pipeline | None) -> tuple[np.ndarray, np.ndarray]:
    """`Plan.counts` and `Plan.repeats`."""
    ipus = len(sections[0].counts)
    phases: list[np.ndarray] = []
    repeats: list[float] = []
    if pipeline:
        tasks = sections[: len(pipeline.tasks)]
        by_task = np.array([section.counts.sum(0) for section in tasks])  # with the copies that it sends
        on_ipu = np.eye(ipus)[[section.spec.ipu for section in tasks]]
        is_working, ticks = pipeline.schedule.phases()
        phases += list(np.einsum("ps,si,sf->pif", is_working, on_ipu, by_task, optimize=True))
        repeats += ticks.tolist()
    for section in sections:
        if section.spec.role is Role.CALL:  # one IPU at a time, so each has a phase to itself
            in_turn = np.eye(ipus)[:, :, None] * section.counts
            waits_for_host = any(port.is_at_host for port in section.spec.reads.values())
            in_turn[0, 0] += Work(host_round_trips=waits_for_host)  # nothing prefetches
            phases += list(in_turn)
        elif section.spec.role is not Role.TASK:
            phases.append(section.counts)
    return np.array(phases), np.array(repeats + [1.0] * (len(phases) - len(repeats)))


def _memory(sections: Sequence[Section], ports: _Ports, partition: Partition, target: Target) -> Memory:
    pipeline = partition.pipeline
    starts = list(itertools.accumulate((section.program.length for section in sections), initial=0))
    buffers = [
        _while_in_use(buffer, port, pipeline, starts) if pipeline and isinstance(port, Stash) else buffer
        for (port, _), buffer in ports.buffers.items()
    ]
    programs = *(section.program for section in sections), *partition.other_code
    buffers += code_buffers(programs, target.tiles((0,)))
    for section, start in zip(sections, starts):
        inputs = "arguments" if section.spec.role is Role.CALL else "activations"
        buffers += tensor_buffers(section.program, start, inputs)
        if ports.is_phased and section.spec.role is Role.TASK:
            buffers += _visitors(section, start)
    if target.collective_tiles:
        buffers = [buffer._replace(tiles=target.collective_tiles) for buffer in buffers]
    return Memory(buffers, target.ipus, target.system.tiles)


def _visitors(phase: Section, start: int) -> list[Buffer]:
    """The weights and gradients that are on the chip for the length of a phase."""
    spec, program, *_ = phase
    values = dict(zip(spec.writes, program.graph.outputs)) | {p: v for v, p in spec.reads.items()}
    buffers = (
        resident(port.category, value, (spec.ipu,), program.layouts[value])
        for port, value in values.items()
        if isinstance(port, Parameter | Gradient) and value in program.layouts
    )
    return [buffer._replace(start=start, stop=start + program.length) for buffer in buffers]


def _while_in_use(ring: Buffer, port: Stash, pipeline: Pipeline, starts: Sequence[int]) -> Buffer:
    """A ring is live until the update, unless only one micro-batch is in flight and needs it for a while."""
    schedule = pipeline.schedule
    writer, last_reader = (
        pipeline.spans[port] if schedule.period == schedule.tasks else (0, schedule.tasks - 1)
    )
    return ring._replace(start=starts[writer], stop=starts[last_reader + 1])
