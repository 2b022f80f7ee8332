"""Lay the buffers of a plan's ports, programs and code on one axis of supersteps."""

import itertools
from collections.abc import Mapping, Sequence

from ipujax.plan.jobs.job import Partition
from ipujax.plan.pipeline.tasks import Pipeline
from ipujax.plan.port_layouts import PlacedPort
from ipujax.plan.ports import Gradient, Parameter, Stash
from ipujax.plan.sections import Role, SectionSpec
from ipujax.plan.tiles.memory import Buffer, code_buffers, resident, tensor_buffers
from ipujax.plan.tiles.peaks import Memory
from ipujax.plan.tiles.program import Program
from ipujax.plan.tiles.target import Target


def allocate_memory(
    partition: Partition, programs: Sequence[Program], ports: Mapping[PlacedPort, Buffer], target: Target
) -> Memory:
    """Collect the buffers of one replica. Supersteps are numbered through the sections in order."""
    starts = list(itertools.accumulate((program.length for program in programs), initial=0))
    buffers = []
    for (port, _), buffer in ports.items():
        if partition.pipeline and isinstance(port, Stash):
            first, last = _tasks_beside(port, partition.pipeline)
            buffer = buffer._replace(start=starts[first], stop=starts[last + 1])
        buffers.append(buffer)
    buffers += code_buffers((*programs, *partition.other_code), target.tiles((0,)))
    for spec, program, start in zip(partition.specs, programs, starts):
        buffers += tensor_buffers(program, start, "arguments" if spec.role is Role.CALL else "activations")
        if spec.is_preloaded:
            buffers += _preloaded_buffers(spec, program, start)
    if target.collective_tiles:
        buffers = [buffer._replace(tiles=target.collective_tiles) for buffer in buffers]
    return Memory(buffers, target.ipus, target.system.tiles)


def _tasks_beside(stash: Stash, pipeline: Pipeline) -> tuple[int, int]:
    """Return the first and the last task during which a stash holds anything."""
    if pipeline.options.scheduler.overlaps_stages:
        return 0, pipeline.timetable.tasks - 1
    return pipeline.spans[stash]


def _preloaded_buffers(spec: SectionSpec, program: Program, start: int) -> list[Buffer]:
    """Hold the weights and the gradients that are on the chip for the length of a phase."""
    values = dict(zip(spec.writes, program.graph.outputs))
    values.update((port, value) for value, port in spec.reads.items())
    buffers = (
        resident(port.category, value, (spec.ipu,), program.layouts[value])
        for port, value in values.items()
        if isinstance(port, Parameter | Gradient) and value in program.layouts
    )
    return [buffer._replace(start=start, stop=start + program.length) for buffer in buffers]
