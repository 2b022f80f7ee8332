"""Run the passes that turn a job into a plan, in order.

To read what each pass gives, set the logger `ipujax.plan` to `logging.DEBUG`.
"""

from collections.abc import Hashable
from typing import NamedTuple

from ipujax.plan.jobs.job import Cuts, Job
from ipujax.plan.memory import allocate_memory
from ipujax.plan.offload.copies import insert_offload_copies
from ipujax.plan.offload.groups import streamed_bytes
from ipujax.plan.plan import Plan
from ipujax.plan.port_layouts import PortLayouts
from ipujax.plan.printing import shown
from ipujax.plan.tiles.mapping import fuse_graph, map_to_tiles
from ipujax.plan.tiles.simplify import simplify
from ipujax.plan.tiles.supersteps import transfer_program
from ipujax.plan.timeline import schedule_sections


class Decisions(NamedTuple):
    """The search in `fit` makes these decisions. With a job, they give exactly one plan."""

    cuts: Cuts | None  # None follows the function's markers
    unrolls_scans: bool = False
    streamed: frozenset[Hashable] = frozenset()  # the offload groups that live in Streaming Memory
    proportions: tuple[float, ...] = ()  # for each IPU; by default, those that the options start from


def run_passes(job: Job, decisions: Decisions) -> Plan:
    """Make the plan for some decisions. It may not fit, and it is not yet verified."""
    sharded = shown("shard", job.shard())
    staged = shown("assign stages", job.assign_stages(sharded, decisions.cuts, decisions.unrolls_scans))
    partition = shown("cut into sections", job.cut_into_sections(staged))

    job.require_meshes(partition.ipus)
    target = job.target(decisions.proportions or job.options.proportions(partition.ipus))
    ports = PortLayouts(partition, decisions.streamed | partition.streamed, target)
    programs = []
    for spec in partition.specs:
        context = ports.context_of(spec)
        if spec.transfers:
            program = transfer_program(spec.transfers, target)
        elif (program := context.earlier_program) is None:
            graph = shown("offload", insert_offload_copies(spec.graph, context.offloading))
            graph = shown("simplify", simplify(graph))
            fused = shown("fuse", fuse_graph(graph, context.boundary))
            program = shown("map to tiles", map_to_tiles(fused, context.mapper))
        ports.record(spec, context, program)
        programs.append(program)

    memory = shown("allocate memory", allocate_memory(partition, programs, ports.buffers, target))
    timeline = shown("schedule", schedule_sections(partition, programs, target))
    return Plan(
        options=job.options,
        sections=timeline.sections,
        counts=timeline.counts,
        repeats=timeline.repeats,
        memory=memory,
        proportions=target.proportions,
        stage_ipus=partition.stage_ipus,
        is_marked=decisions.cuts is None,
        pipeline=partition.pipeline,
        meshing=job.meshing,
        port_layouts=ports.layouts,
        streamed=ports.streamed,
        streamed_bytes=streamed_bytes(partition, ports.streamed, job.options.update_shards),
    )
