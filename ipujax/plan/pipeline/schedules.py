"""When each slot of a pipeline works on which piece.

Training has a slot for each stage's forward pass, then one for each backward pass in reverse. Slot `k`
takes piece `i` at tick `k + i * period`, and stash depths and total time follow from that alone.
Phases swap the loops: slot `k` takes piece `i` at tick `k * pieces + i`, which takes as long as in sequence.
A continuous pipeline never drains: a piece starts its next call a tick after it has left this one.
"""

import functools
import math
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

SCHEDULES = "grouped", "interleaved", "sequential", "phased"


class Batching(NamedTuple):
    rows: int  # in one piece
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
        """That Graphcore's software takes for a pipeline. One piece of inference runs an IPU at a time."""
        if not self.overlaps_stages or (self.micro_batches == 1 and not self.training):
            return 1
        return 2 * stages - 1 if self.training and self.schedule == "grouped" else stages

    @property
    def update_shards(self) -> int:
        """Among how many replicas the update, and the optimizer's state, are shared out."""
        return self.replicas if self.shard_optimizer else 1


def divisors(number: int) -> list[int]:
    """Ascending: the counts of equal pieces that so many rows make."""
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


class Schedule(NamedTuple):
    stages: int
    slots: int
    period: int
    pieces: int
    is_phased: bool = False
    is_continuous: bool = False

    @staticmethod
    def of(batching: Batching, stages: int) -> "Schedule":
        # The last stage runs forward and backward in one slot, unless neighbours must alternate.
        alternates = batching.schedule == "interleaved" and stages > 1
        slots = 2 * stages - (not alternates) if batching.training else stages
        period = 1 + alternates if batching.overlaps_stages else slots
        return Schedule(
            stages=stages,
            slots=slots,
            period=period,
            pieces=batching.micro_batches,
            is_phased=batching.schedule == "phased",
            is_continuous=batching.schedule == "continuous",
        )

    @property
    def ticks(self) -> int:
        return (self.pieces - 1) * self.period + self.slots

    def backward_slot(self, stage: int) -> int:
        return self.slots - 1 - stage

    def stage(self, slot: int) -> int:
        return slot if slot < self.stages else self.slots - 1 - slot

    def depth(self, writer: int, reader: int) -> int:
        """How many pieces' copies of a value are alive between two slots."""
        if self.is_phased:
            return self.pieces
        return min((reader - writer) // self.period + 1, self.pieces)

    def phases(self) -> tuple[np.ndarray, np.ndarray]:
        """Which slots work in each kind of tick, `[phase, slot]`, and how many ticks are of that kind."""
        return _phases(self)


@functools.lru_cache(2**10)  # the splitter asks for each of its estimates
def _phases(schedule: Schedule) -> tuple[np.ndarray, np.ndarray]:
    if schedule.is_continuous and schedule.pieces > schedule.slots:
        return np.ones((1, schedule.slots), bool), np.array([float(schedule.pieces)])
    if schedule.is_continuous:
        piece = (np.arange(schedule.slots + 1)[:, None] - np.arange(schedule.slots)) % (schedule.slots + 1)
        return piece < schedule.pieces, np.ones(schedule.slots + 1)
    few = schedule._replace(pieces=min(schedule.pieces, schedule.slots // schedule.period + 3))
    piece, wait = np.divmod(np.arange(few.ticks)[:, None] - np.arange(schedule.slots), schedule.period)
    repeats = np.ones(few.ticks)
    full = slice(schedule.slots - 1, schedule.slots - 1 + schedule.period)  # the ticks of a full pipeline
    repeats[full] += schedule.pieces - few.pieces
    working, kinds = np.unique((wait == 0) & (piece >= 0) & (piece < few.pieces), axis=0, return_inverse=True)
    return working, np.bincount(kinds.ravel(), repeats)
