"""Arrange a plan's work in time, as intervals in which every IPU waits for the slowest."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ipujax.hardware import topology
from ipujax.plan.jobs.job import Partition
from ipujax.plan.offload.contention import waits
from ipujax.plan.pipeline.copies import exposed_host_shares, link_copies, link_factors
from ipujax.plan.pipeline.tasks import Pipeline
from ipujax.plan.plan import Section
from ipujax.plan.sections import Role, SectionSpec
from ipujax.plan.tiles.program import Program
from ipujax.plan.tiles.target import Target
from ipujax.timing import Work, seconds_by_kind

_IS_HOST_COPY = np.isin(Work._fields, ["host_bytes"])
_IS_LINK_LATENCY = np.isin(Work._fields, ["link_hops", "gateway_hops", "synced_machines"])
_IS_LINK_TRAFFIC = np.isin(Work._fields, ["link_bytes", "collective_bytes"])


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
        if spec.role is Role.CALL:
            rows = _one_ipu_at_a_time(spec, own * factors)
        else:
            factors = factors * _waits_for_links(own, target)
            rows = [own * factors]
        sections.append(Section(spec, program, 1, factors, own * factors))
        intervals += ((row, 1.0) for row in rows)
    counts, repeats = zip(*intervals)
    return Timeline(tuple(sections), np.array(counts), np.array(repeats))


def _waits_for_links(counts: np.ndarray, target: Target) -> np.ndarray:
    """Find by what factor a replica's other IPUs multiply each one's use of the links, around an update.

    Each collective syncs them all, so those start one after another, as under PopART's default
    `AccumulateOuterFragmentSchedule` (include/popart/sessionoptions.hpp). Their bytes share the rails.
    """
    rails = max(1, topology.rails(target.system) // target.mesh_ipus)  # that one mesh leaves to the others
    waited = counts.sum(0) * np.select([_IS_LINK_LATENCY, _IS_LINK_TRAFFIC], [1, 1 / rails], 0)
    return np.maximum(1, np.divide(waited, counts, np.ones_like(counts), where=counts > 0))


def _task_sections(pipeline: Pipeline, programs: Sequence[Program], target: Target) -> list[Section]:
    programs = programs[: len(pipeline.tasks)]
    in_a_tick = np.sum([program.work_by_ipu for program in programs], 0)
    are_concurrent = pipeline.options.scheduler.overlaps_stages
    waiting = waits(in_a_tick, target.system, target.replicas, are_concurrent, target.mesh_ipus)
    host_shares = exposed_host_shares(pipeline, programs)
    sections = []
    for spec, program, host_share, linked in zip(
        pipeline.tasks, programs, host_shares, link_factors(pipeline, programs)
    ):
        factors = np.where(_IS_HOST_COPY, host_share, waiting)
        sent = np.zeros_like(waiting)
        for step in link_copies(program):
            sent[step.placement[0]] += step.work
        counts = (program.work_by_ipu - sent) * factors + sent * linked
        stalls = counts.sum(0) * _IS_HOST_COPY, sent.sum(0) * linked
        sections.append(
            Section(spec, program, pipeline.timetable.micro_batches, factors, counts, linked, stalls)
        )
    return sections


def _ticks(pipeline: Pipeline, tasks: Sequence[Section]) -> list[tuple[np.ndarray, float]]:
    """Give each kind of tick its work and its count. Every IPU waits for the slowest copies of each kind."""
    is_working, ticks = pipeline.timetable.tick_kinds()
    on_ipu = np.eye(len(tasks[0].counts))[[task.spec.ipu for task in tasks]]

    def by_ipu(by_task: Sequence[np.ndarray]) -> np.ndarray:
        return np.einsum("kt,ti,tf->kif", is_working, on_ipu, np.array(by_task), optimize=True)

    counts = by_ipu([task.counts.sum(0) - sum(task.stalls) for task in tasks])
    for stall in map(by_ipu, zip(*(task.stalls for task in tasks))):
        slowest = seconds_by_kind(stall, pipeline.options.system).sum(-1).argmax(1)
        counts[:, on_ipu.any(0)] += stall[np.arange(len(stall)), slowest, None]
    return list(zip(counts, ticks.tolist()))


def _one_ipu_at_a_time(spec: SectionSpec, counts: np.ndarray) -> list[np.ndarray]:
    in_turn = np.eye(len(counts))[:, :, None] * counts
    if any(port.is_at_host for port in spec.reads.values()):  # nothing prefetches a single call's input
        in_turn[0, 0] += Work(host_round_trips=1)
    return list(in_turn)
