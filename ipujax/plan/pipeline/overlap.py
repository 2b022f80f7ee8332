"""The copies of a pipeline that cost less than their sum, because they are made at the same time."""

import collections
from collections.abc import Sequence

import numpy as np

from ipujax.hardware import System
from ipujax.plan.pipeline.tasks import Pipeline
from ipujax.plan.tiles.program import Program
from ipujax.timing import Work

_IO_TILE_SHARE = 0.9  # of an I/O tile that data may fill (graphcore/tensorflow, ipu/config.py)


def overlaps(pipeline: Pipeline, tasks: Sequence[Program], system: System) -> np.ndarray:
    """By what factor overlap multiplies the work of each IPU's tasks: `[IPU, field of Work]`."""
    works = np.array([program.work_by_ipu for program in tasks])
    counts = works.sum(0)
    of_tasks = np.zeros_like(counts)  # a copy is sited where it arrives, but the task that sends it pays
    np.add.at(of_tasks, [task.ipu for task in pipeline.tasks], works.sum(1))
    factors = np.ones_like(counts)
    if pipeline.options.scheduler.overlaps_stages and pipeline.timetable.period == 1:
        for (ipu, field), by_target in _sent(pipeline, tasks).items():
            # A tick's copies are made together, so only those to one IPU wait for each other.
            column = Work._fields.index(field)
            hidden = by_target.total() - max(by_target.values())
            factors[ipu, column] = 1 - hidden / (of_tasks[ipu, column] or 1)
    host = Work._fields.index("host_bytes")
    # The first micro-batch must still arrive, and the last must leave.
    factors[counts[:, host] <= io_tile_bytes(system), host] = 1 / pipeline.timetable.micro_batches
    return factors


def io_tile_bytes(system: System) -> float:
    """The most of one micro-batch's inputs and outputs that an IPU's I/O tiles can hold."""
    return _IO_TILE_SHARE * system.io_tiles * system.tile_bytes


def _sent(pipeline: Pipeline, tasks: Sequence[Program]) -> dict[tuple[int, str], collections.Counter[object]]:
    """The bytes and the hops of what each IPU's tasks send over the links, by where it goes."""
    sent: dict[tuple[int, str], collections.Counter[object]] = collections.defaultdict(collections.Counter)
    for task, program in zip(pipeline.tasks, tasks):
        for step, runs in program.walk():
            if step.is_link_copy and step.work.link_bytes and runs:
                target = step.exchanges[0].memories[1].placement
                sent[task.ipu, "link_bytes"][target] += runs * step.work.link_bytes
                sent[task.ipu, "link_hops"][target] += runs * step.work.link_hops
    return sent
