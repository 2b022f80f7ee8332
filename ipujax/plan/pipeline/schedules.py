"""When each task of a pipeline works on which micro-batch.

Training has a task for each stage's forward pass, then one for each backward pass in reverse. Task `k`
takes micro-batch `i` at tick `k + i * period`, and stash depths and total time follow from that alone.
Phases swap the loops: task `k` takes micro-batch `i` at tick `k * micro_batches + i`.
A continuous pipeline never drains: a micro-batch starts its next call a tick after it has left this one.
"""

import functools
import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

SCHEDULES = "grouped", "interleaved", "sequential", "phased"


class Batching(NamedTuple):
    rows: int  # in one micro-batch
    micro_batches: int
    replicas: int
    training: bool
    schedule: str = "grouped"
    recompute: bool = False
    shard_optimizer: bool = True
    axis_name: Hashable | None = None  # of the replicas, in the loss

    @property
    def overlaps_stages(self) -> bool:
        return self.schedule not in ("sequential", "phased")

    def least_micro_batches(self, stages: int) -> int:
        """Return the fewest that Graphcore's software takes."""
        if not self.overlaps_stages or (self.micro_batches == 1 and not self.training):
            return 1
        return 2 * stages - 1 if self.training and self.schedule == "grouped" else stages

    @property
    def update_shards(self) -> int:
        """Among how many replicas the update, and the optimizer's state, are shared out."""
        return self.replicas if self.shard_optimizer else 1


def divisors(number: int) -> list[int]:
    """Ascending: the counts of equal micro-batches that so many rows make."""
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


class Schedule(NamedTuple):
    stages: int
    tasks: int
    period: int
    micro_batches: int
    is_phased: bool = False
    is_continuous: bool = False

    @staticmethod
    def of(batching: Batching, stages: int) -> "Schedule":
        # The last stage runs forward and backward in one task, unless neighbours must alternate.
        alternates = batching.schedule == "interleaved" and stages > 1
        tasks = 2 * stages - (not alternates) if batching.training else stages
        period = 1 + alternates if batching.overlaps_stages else tasks
        return Schedule(
            stages=stages,
            tasks=tasks,
            period=period,
            micro_batches=batching.micro_batches,
            is_phased=batching.schedule == "phased",
            is_continuous=batching.schedule == "continuous",
        )

    @property
    def ticks(self) -> int:
        return (self.micro_batches - 1) * self.period + self.tasks

    def backward_task(self, stage: int) -> int:
        return self.tasks - 1 - stage

    def stage(self, task: int) -> int:
        return task if task < self.stages else self.tasks - 1 - task

    def depth(self, writer: int, reader: int) -> int:
        """How many micro-batches' copies of a value are alive between two tasks."""
        if self.is_phased:
            return self.micro_batches
        return min((reader - writer) // self.period + 1, self.micro_batches)

    def phases(self) -> tuple[np.ndarray, np.ndarray]:
        """Which tasks work in each kind of tick, `[phase, task]`, and how many ticks are of that kind."""
        return _phases(self)


@functools.lru_cache(2**10)  # the splitter asks for each of its estimates
def _phases(schedule: Schedule) -> tuple[np.ndarray, np.ndarray]:
    if schedule.is_continuous and schedule.micro_batches > schedule.tasks:
        return np.ones((1, schedule.tasks), bool), np.array([float(schedule.micro_batches)])
    if schedule.is_continuous:
        micro_batch = (np.arange(schedule.tasks + 1)[:, None] - np.arange(schedule.tasks)) % (
            schedule.tasks + 1
        )
        return micro_batch < schedule.micro_batches, np.ones(schedule.tasks + 1)
    few = schedule._replace(micro_batches=min(schedule.micro_batches, schedule.tasks // schedule.period + 3))
    micro_batch, wait = np.divmod(np.arange(few.ticks)[:, None] - np.arange(schedule.tasks), schedule.period)
    repeats = np.ones(few.ticks)
    full = slice(schedule.tasks - 1, schedule.tasks - 1 + schedule.period)  # the ticks of a full pipeline
    repeats[full] += schedule.micro_batches - few.micro_batches
    working, kinds = np.unique(
        (wait == 0) & (micro_batch >= 0) & (micro_batch < few.micro_batches), axis=0, return_inverse=True
    )
    return working, np.bincount(kinds.ravel(), repeats)
