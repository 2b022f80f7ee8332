"""Pipeline schedules, as data.

A task is one stage's forward or backward pass. A schedule gives the tick at which each task takes its first
micro-batch, and the period after which it takes the next. The splitter, the runtime, the timing model and the
report all read the resulting `Timetable`, and none of them knows a schedule by its name. Everything is found
in closed form, so the cost of planning does not grow with the number of micro-batches.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ipujax.plugins import load_plugins


class Starts(NamedTuple):
    """The tick at which each stage's passes take the first micro-batch, and the ticks until the next.

    Both lists are in the order of the stages. If the last stage's passes start together, they are one task.
    """

    forward: Sequence[int]
    backward: Sequence[int] = ()
    period: int = 1


class Timetable(NamedTuple):
    """Task `k` takes micro-batch `i` at tick `starts[k] + i * period`.

    Tasks are numbered as a micro-batch meets them: the forward passes, then the backward ones in reverse.
    """

    stages: int
    starts: tuple[int, ...]
    period: int
    micro_batches: int
    is_cyclic: bool = False  # later tasks begin a call with micro-batches of the call before

    @property
    def tasks(self) -> int:
        return len(self.starts)

    @property
    def ticks(self) -> int:
        if self.is_cyclic:  # a micro-batch starts its next call a tick after it has left this one
            return max(self.micro_batches * self.period, self.starts[-1] + 2)
        return self.stop(self.tasks - 1)

    @property
    def is_serial(self) -> bool:
        """Whether one micro-batch finishes before the next starts, or one task before the next."""
        return self.period > self.starts[-1] or len(self.overlapping_tasks()) == self.tasks

    def stop(self, task: int) -> int:
        """Return the tick after the one in which a task takes the last micro-batch."""
        return self.starts[task] + (self.micro_batches - 1) * self.period + 1

    def stage(self, task: int) -> int:
        return task if task < self.stages else self.tasks - 1 - task

    def backward_task(self, stage: int) -> int:
        return self.tasks - 1 - stage

    def depth(self, writer: int, reader: int) -> int:
        """Count the micro-batches whose values wait at once between two tasks."""
        return min((self.starts[reader] - self.starts[writer]) // self.period + 1, self.micro_batches)

    def at(self, task: int, tick: Any) -> tuple[Any, Any]:
        """Return whether a task works in a tick, and on which micro-batch. The tick may be an array."""
        elapsed = tick - self.starts[task]
        micro_batch, wait = divmod(elapsed % self.ticks if self.is_cyclic else elapsed, self.period)
        return (wait == 0) & (micro_batch >= 0) & (micro_batch < self.micro_batches), micro_batch

    def overlapping_tasks(self) -> list[range]:
        """Group the tasks, so that each group finishes before the next one starts."""
        firsts = [task for task in range(1, self.tasks) if self.starts[task] >= self.stop(task - 1)]
        return list(itertools.starmap(range, itertools.pairwise([0, *firsts, self.tasks])))

    def intervals(self) -> list[range]:
        """Cut the ticks wherever a task starts or stops. Within an interval, every period is the same."""
        edges = {
            tick % self.ticks for task, start in enumerate(self.starts) for tick in (start, self.stop(task))
        }
        return list(itertools.starmap(range, itertools.pairwise([*sorted(edges), self.ticks])))

    def tick_kinds(self) -> tuple[np.ndarray, np.ndarray]:
        """Return which tasks work in each kind of tick, as `[kind, task]`, and how often each kind occurs."""
        return _tick_kinds(self)


@functools.lru_cache(2**10)  # the splitter asks for each of its estimates
def _tick_kinds(timetable: Timetable) -> tuple[np.ndarray, np.ndarray]:
    period = timetable.period
    alike = [range(tick, run.stop, period) for run in timetable.intervals() for tick in run[:period]]
    ticks = np.array([each.start for each in alike])
    is_working = np.stack([timetable.at(task, ticks)[0] for task in range(timetable.tasks)], 1)
    kinds, kind_of_tick = np.unique(is_working, axis=0, return_inverse=True)
    return kinds, np.bincount(kind_of_tick.ravel(), [float(len(each)) for each in alike])


@dataclass(frozen=True)
class Schedule:
    """A rule that gives a timetable for any number of stages and micro-batches."""

    name: str
    starts: Callable[[int, int], Starts]
    trains: bool  # `train_step` takes it
    serves: bool  # `pipeline` takes it
    is_cyclic: bool
    is_phased: bool  # the stages take turns on the same IPUs, and wait in Streaming Memory meanwhile

    def timetable(self, stages: int, micro_batches: int, is_training: bool) -> Timetable:
        forward, backward, period = self.starts(stages, micro_batches)

        def require(holds: bool, rule: str) -> None:
            if not holds:
                raise ValueError(
                    f"schedule {self.name!r} must {rule}. "
                    f"With stages={stages} and micro_batches={micro_batches}, "
                    f"it gives forward={list(forward)}, backward={list(backward)} and period={period}"
                )

        require(len(forward) == stages, "give a start for each stage's forward pass")
        require(len(backward) == stages or not is_training, "give a start for each stage's backward pass")
        starts = [*forward, *reversed(backward)] if is_training else [*forward]
        if is_training and forward[-1] == backward[-1]:
            del starts[stages]
        require(starts[0] == 0, "start at tick 0")
        require(starts == sorted(set(starts)), "start each pass after the one that feeds it")
        busy_period = min(period, starts[-1] + 1)  # a longer one only adds ticks in which nothing works
        require(1 <= busy_period <= len(starts), "have a period from 1 to the number of passes")
        return Timetable(stages, tuple(starts), busy_period, micro_batches, self.is_cyclic)

    @functools.cached_property
    def overlaps_stages(self) -> bool:
        """Whether several stages work at once, given enough micro-batches."""
        return not self.timetable(stages=2, micro_batches=8, is_training=self.trains).is_serial

    def least_micro_batches(self, stages: int, is_training: bool) -> int:
        """Count the micro-batches that fill the pipeline. Graphcore's software refuses fewer."""
        if not self.overlaps_stages:
            return 1
        timetable = self.timetable(stages, 1, is_training)
        return timetable.starts[-1] // timetable.period + 1

    def fills(self, stages: int, micro_batches: int, is_training: bool) -> bool:
        """Return whether Graphcore's software takes this count. One micro-batch of inference always does."""
        is_one_call = micro_batches == 1 and not is_training
        return is_one_call or micro_batches >= self.least_micro_batches(stages, is_training)


SCHEDULES: dict[str, Schedule] = {}


def register(
    *, trains: bool = True, serves: bool = False, is_cyclic: bool = False, is_phased: bool = False
) -> Callable[[Callable[[int, int], Starts]], Schedule]:
    """Register a function from `(stages, micro_batches)` to `Starts` as the schedule of its name."""

    def add(starts: Callable[[int, int], Starts]) -> Schedule:
        name = starts.__name__
        SCHEDULES[name] = Schedule(name, starts, trains, serves, is_cyclic, is_phased)
        return SCHEDULES[name]

    return add


def registered(wanted: object) -> dict[str, Schedule]:
    """Return the schedules by name, after loading the plugins if `wanted` is not yet among them."""
    if wanted not in list(SCHEDULES):
        load_plugins()
    return SCHEDULES


@register(serves=True)
def grouped(stages: int, micro_batches: int) -> Starts:
    """Run a forward and a backward pass of every stage in each tick."""
    return Starts(range(stages), [2 * (stages - 1) - stage for stage in range(stages)])


@register()
def interleaved(stages: int, micro_batches: int) -> Starts:
    """Let each stage alternate between its passes, which halves the stashes."""
    if stages == 1:
        return Starts([0], [0])
    return Starts(range(stages), [2 * stages - 1 - stage for stage in range(stages)], period=2)


@register()
def sequential(stages: int, micro_batches: int) -> Starts:
    """Finish each micro-batch before starting the next."""
    return grouped.starts(stages, micro_batches)._replace(period=2 * stages - 1)


@register(serves=True, is_phased=True)
def phased(stages: int, micro_batches: int) -> Starts:
    """Let each task take all the micro-batches before the next task starts."""
    forward, backward, _ = grouped.starts(stages, micro_batches)
    return Starts([tick * micro_batches for tick in forward], [tick * micro_batches for tick in backward])


@register(trains=False, serves=True, is_cyclic=True)
def continuous(stages: int, micro_batches: int) -> Starts:
    """Keep the pipeline full from one call to the next, as a server that decodes does."""
    return Starts(range(stages))
