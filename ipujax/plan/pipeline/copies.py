"""The copies of a pipeline's ticks, which every IPU waits for.

A tick has three parts: copies from and to the host, the tasks' own work, and all the copies between IPUs at
once (`addPipelineCycle` in graphcore/popart, willow/src/popx/popprograms.cpp). Copies that share a link
take turns on it, whichever way they go: [assumed] from a U-Net, whose skips cross one link both ways. I/O
tiles take the host's copies out of the tick.
"""

import collections
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from ipujax.hardware import System, topology
from ipujax.plan.pipeline.tasks import Pipeline
from ipujax.plan.tiles.program import Program, Superstep
from ipujax.timing import Work

_IO_TILE_SHARE = 0.9  # of an I/O tile that data may fill (graphcore/tensorflow, ipu/config.py)
_LATENCIES = "link_hops", "gateway_hops", "synced_machines"


def io_tile_bytes(system: System) -> float:
    """Count the bytes of one micro-batch's inputs and outputs that an IPU's I/O tiles can hold."""
    return _IO_TILE_SHARE * system.io_tiles * system.tile_bytes


def exposed_host_shares(pipeline: Pipeline, programs: Sequence[Program]) -> list[float]:
    """Find the share of each task's host copies that I/O tiles do not hide.

    In each call of the host, the first micro-batch must still arrive, and the last must leave.
    """
    options = pipeline.options
    host_bytes = collections.Counter[int]()
    for task, program in zip(pipeline.tasks, programs):
        host_bytes[task.ipu] += Work._make(program.work_by_ipu.sum(0)).host_bytes
    hidden = 1 / (options.micro_batches * options.device_iterations)
    return [hidden if host_bytes[task.ipu] <= io_tile_bytes(options.system) else 1 for task in pipeline.tasks]


def link_factors(pipeline: Pipeline, programs: Sequence[Program]) -> np.ndarray:
    """Find by what factor being made together multiplies each task's copies, as `[task, field of Work]`.

    An IPU's copies take as long as the busiest link that they cross, and pay the longest latency once.
    """
    factors = np.ones((len(programs), len(Work._fields)))
    for tasks in _simultaneous_tasks(pipeline):
        loads = collections.Counter[topology.Link]()
        sent = collections.defaultdict[int, list[Work]](list)
        crossed = collections.defaultdict[int, set[topology.Link]](set)
        for task in tasks:
            ipu = pipeline.tasks[task].ipu
            for step in link_copies(programs[task]):
                links = list(_links(pipeline, ipu, step.placement[0], programs[task].target.mesh_ipus))
                loads.update(dict.fromkeys(links, step.work.link_bytes))
                crossed[ipu].update(links)
                sent[ipu].append(step.work)
        for task in tasks:
            ipu = pipeline.tasks[task].ipu
            if not sent[ipu]:
                continue
            total = Work._make(np.sum(sent[ipu], 0))
            longest = Work._make(np.max(sent[ipu], 0))
            together = {name: getattr(longest, name) for name in _LATENCIES}
            together["link_bytes"] = max((loads[link] for link in crossed[ipu]), default=0)
            factors[task] = np.divide(
                total._replace(**together), total, np.ones(len(total)), where=np.array(total) > 0
            )
    return factors


def link_copies(program: Program) -> list[Superstep]:
    return [step for step in program.supersteps if step.is_link_copy]


def _simultaneous_tasks(pipeline: Pipeline) -> list[list[int]]:
    """Group the tasks that share a tick when the pipeline is full."""
    timetable = pipeline.timetable
    if not pipeline.options.scheduler.overlaps_stages or timetable.micro_batches == 1:
        return [[task] for task in range(timetable.tasks)]
    groups = collections.defaultdict(list)
    for number, overlapping in enumerate(timetable.overlapping_tasks()):
        for task in overlapping:
            groups[number, timetable.starts[task] % timetable.period].append(task)
    return list(groups.values())


def _links(pipeline: Pipeline, source: int, target: int, mesh_ipus: int) -> Iterator[topology.Link]:
    """Follow a copy. One that skips stages is handed on by each of them (PopART, transforms/pipeline.cpp)."""
    ipus = [task.ipu for task in pipeline.tasks[: pipeline.timetable.stages]]
    ends = itertools.product(*([s for s, ipu in enumerate(ipus) if ipu == end] for end in (source, target)))
    first, last = min(ends, key=lambda stages: abs(stages[0] - stages[1]))
    stages = range(first, last + 1) if first < last else range(first, last - 1, -1)
    for here, there in itertools.pairwise(ipus[stage] * mesh_ipus for stage in stages):
        yield from ((min(link), max(link)) for link in topology.route(pipeline.options.system, here, there))
