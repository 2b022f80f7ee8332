"""Arrange a plan's work in time, as intervals in which every IPU waits for the slowest."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ipujax.plan.jobs.job import Partition
from ipujax.plan.offload.contention import waits
from ipujax.plan.pipeline.overlap import overlaps
from ipujax.plan.pipeline.tasks import Pipeline
from ipujax.plan.plan import Section
from ipujax.plan.sections import Role, SectionSpec
from ipujax.plan.tiles.program import Program
from ipujax.plan.tiles.target import Target
from ipujax.timing import Work, seconds_by_kind


class Timeline(NamedTuple):
    sections: tuple[Section, ...]
    counts: np.ndarray  # [interval, IPU of a replica, field of Work]
    repeats: np.ndarray  # of each interval

    def __str__(self) -> str:
        seconds = seconds_by_kind(self.counts, self.sections[0].program.target.system).sum(-1)
        rows = (", ".join(f"{1e6 * each:.1f}" for each in by_ipu) for by_ipu in seconds)
        return "\n".join(
            f"{count:g} times, microseconds by IPU: {row}" for count, row in zip(self.repeats, rows)
        )


def schedule_sections(partition: Partition, programs: Sequence[Program], target: Target) -> Timeline:
    """Run the tasks by their timetable, and then each other section once."""
    pipeline = partition.pipeline
    sections = _task_sections(pipeline, programs, target) if pipeline else []
    intervals = _ticks(pipeline, sections) if pipeline else []
    for spec, program in zip(partition.specs[len(sections) :], programs[len(sections) :]):
        own = program.work_by_ipu
        factors = waits(own, target.system, target.replicas, spec.role is not Role.CALL, target.mesh_ipus)
        sections.append(Section(spec, program, 1, factors, own * factors))
        rows = _one_ipu_at_a_time(spec, own * factors) if spec.role is Role.CALL else [own * factors]
        intervals += ((row, 1.0) for row in rows)
    counts, repeats = zip(*intervals)
    return Timeline(tuple(sections), np.array(counts), np.array(repeats))


def _task_sections(pipeline: Pipeline, programs: Sequence[Program], target: Target) -> list[Section]:
    programs = programs[: len(pipeline.tasks)]
    in_a_tick = np.sum([program.work_by_ipu for program in programs], 0)
    are_concurrent = pipeline.options.scheduler.overlaps_stages
    waiting = waits(in_a_tick, target.system, target.replicas, are_concurrent, target.mesh_ipus)
    overlapping = overlaps(pipeline, programs, target.system)
    sections = []
    for spec, program in zip(pipeline.tasks, programs):
        factors = waiting * overlapping[spec.ipu]
        runs = pipeline.timetable.micro_batches
        sections.append(Section(spec, program, runs, factors, program.work_by_ipu * factors))
    return sections


def _ticks(pipeline: Pipeline, tasks: Sequence[Section]) -> list[tuple[np.ndarray, float]]:
    """Give each kind of tick its work and its count. A task's IPU pays for the copies that it sends."""
    by_task = np.array([task.counts.sum(0) for task in tasks])
    on_ipu = np.eye(len(tasks[0].counts))[[task.spec.ipu for task in tasks]]
    is_working, ticks = pipeline.timetable.tick_kinds()
    return list(zip(np.einsum("kt,ti,tf->kif", is_working, on_ipu, by_task, optimize=True), ticks.tolist()))


def _one_ipu_at_a_time(spec: SectionSpec, counts: np.ndarray) -> list[np.ndarray]:
    in_turn = np.eye(len(counts))[:, :, None] * counts
    if any(port.is_at_host for port in spec.reads.values()):  # nothing prefetches a single call's input
        in_turn[0, 0] += Work(host_round_trips=1)
    return list(in_turn)
