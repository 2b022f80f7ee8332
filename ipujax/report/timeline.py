"""Work out when each section and superstep of a report runs, on one replica.

Times are whole picoseconds, so that a span ends exactly where its last part does. Their number follows
the program's text: a loop's body is laid out once, each superstep as long as all its trips, and the middle
of a long pipeline is folded into one run.
"""

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from ipujax.report.schema import Document, SavedPipeline, SavedTask
from ipujax.schedules import SCHEDULES, Timetable

PICOSECONDS = 10**12
_PHASE_ORDER = "sync", "exchange", "compute"  # of a superstep; transfers come after these
_MOST_RUNS = 20_000
_ROUNDING = 1e-4  # of a step: its supersteps are stored to six digits


class Span(NamedTuple):
    """A span is a superstep on one IPU, from its section's start. A loop's body follows its `stop_ps`."""

    step: int
    ipu: int
    start_ps: int
    stop_ps: int


class Run(NamedTuple):
    """A run is a section's work on one IPU or, with no section, `folded` micro-batches of a full pipeline."""

    section: int | None
    ipu: int
    start_ps: int
    stop_ps: int
    micro_batch: int | None = None
    folded: int = 0


class Stall(NamedTuple):
    """A stall is an IPU's wait for the copies of others, with the `"host"` or over the `"links"`."""

    ipu: int
    start_ps: int
    stop_ps: int
    kind: str


def timetable_of(pipeline: SavedPipeline) -> Timetable:
    """Read a report's timetable. One that was saved without its ticks has a built-in schedule."""
    tasks = pipeline["slots"]
    stages = 1 + max(task["stage"] for task in tasks)
    starts = tuple(task["start"] for task in tasks if "start" in task)
    if not starts:
        return SCHEDULES[pipeline["schedule"]].timetable(
            stages, pipeline["micro_batches"], pipeline["training"]
        )
    return Timetable(
        stages, starts, pipeline["period"], pipeline["micro_batches"], pipeline.get("cyclic", False)
    )


def tasks_of(data: Document) -> list[SavedTask]:
    """Return a report's tasks, which are its first sections. Under `jit` there are none."""
    return data["pipeline"]["slots"] if data["pipeline"] else []


def is_phased(data: Document) -> bool:
    """Return whether a report's stages run one by one on the same IPUs, with transfers between them."""
    pipeline = data["pipeline"]
    if pipeline is None:
        return False
    return pipeline["phased"] if "phased" in pipeline else SCHEDULES[pipeline["schedule"]].is_phased


def _parts_ps(task: SavedTask, length_ps: int) -> np.ndarray:
    """Part a task's time into its own work, its copies with the host, and its copies to other IPUs."""
    host_ps, links_ps = (round(seconds * PICOSECONDS) for seconds in task.get("stalls", (0, 0)))
    return np.array([length_ps - host_ps - links_ps, host_ps, links_ps], object)


class ReportTimeline:
    """This lays out a saved report's sections and supersteps in time, for the page and the trace."""

    def __init__(self, data: Document) -> None:
        self._data, steps = data, data["supersteps"]
        self._tasks = tasks_of(data)
        kinds = [
            kind for kind in dict.fromkeys([*_PHASE_ORDER, *steps["seconds"]]) if kind in steps["seconds"]
        ]
        self.phases_ps = {
            kind: [round(s * trips * PICOSECONDS) for s, trips in zip(steps["seconds"][kind], steps["trips"])]
            for kind in kinds
        }
        self.spans = [list(self._spans(section)) for section in range(len(data["sections"]))]
        self.lengths_ps = [max((span.stop_ps for span in spans), default=0) for spans in self.spans]
        self._parts_ps = [_parts_ps(task, length) for task, length in zip(self._tasks, self.lengths_ps)]
        self._ipus = sorted({task["ipu"] for task in self._tasks})
        self.stalls: list[Stall] = []
        self.runs: list[Run] = []
        self._now_ps = 0
        self._before_task = collections.defaultdict[int | None, list[int]](list)
        for number, section in list(enumerate(data["sections"]))[len(self._tasks) :]:
            self._before_task[section.get("before_slot")].append(number)
        if data["pipeline"]:
            self._add_pipeline(timetable_of(data["pipeline"]))
        self._add_once(self._before_task[None])
        self.working_ps = self._now_ps
        # No superstep holds the wait for hosts that cannot keep up, nor the round trip of a `jit` call.
        wait_seconds = data["step_seconds"] - self._now_ps / PICOSECONDS
        is_waiting = wait_seconds > _ROUNDING * data["step_seconds"]
        self.host_wait_ps = round(wait_seconds * PICOSECONDS) if is_waiting else 0

    def _add_once(self, sections: Iterable[int]) -> None:
        for section in sections:
            now = self._now_ps
            stops = {span.ipu: span.stop_ps for span in self.spans[section]}
            self.runs += (Run(section, ipu, now, now + stops[ipu]) for ipu in sorted(stops))
            self._now_ps += self.lengths_ps[section]

    def _add_pipeline(self, timetable: Timetable) -> None:
        """Lay out the ticks. Where a long interval repeats one period, its middle is folded."""
        period = timetable.period
        most_periods = max(2, _MOST_RUNS // timetable.tasks)
        first_tasks = {start: task for task, start in enumerate(timetable.starts)}
        for ticks in timetable.intervals():
            if ticks.start in first_tasks:
                self._add_once(self._before_task[first_tasks[ticks.start]])
            folded = max(0, len(ticks) // period - most_periods)
            middle = most_periods // 2 * period
            start_ps, first_run = self._now_ps, len(self.runs)
            self._add_ticks(timetable, ticks[:middle])
            if folded:
                stop_ps = self._now_ps + folded * (self._now_ps - start_ps) // (middle // period)
                ipus = sorted({run.ipu for run in self.runs[first_run:]})
                self.runs += (Run(None, ipu, self._now_ps, stop_ps, folded=folded) for ipu in ipus)
                self._now_ps = stop_ps
            self._add_ticks(timetable, ticks[middle + folded * period :])
        self._add_once(self._before_task[timetable.tasks])

    def _add_ticks(self, timetable: Timetable, ticks: range) -> None:
        """Lay out ticks. An IPU runs its tasks in order, and each part of a tick waits for the slowest."""
        found = [timetable.at(task, np.asarray(ticks, int)) for task in range(timetable.tasks)]
        is_working, micro_batches = np.moveaxis(np.array(found), 0, -1)  # [tick, task]
        for working, numbers in zip(is_working, micro_batches):
            parts_ps: dict[int, np.ndarray] = {}  # by IPU
            for task in np.flatnonzero(working).tolist():
                ipu = self._tasks[task]["ipu"]
                start = self._now_ps + int(sum(parts_ps.get(ipu, ())))
                parts_ps[ipu] = parts_ps.get(ipu, 0) + self._parts_ps[task]
                self.runs.append(Run(task, ipu, start, start + self.lengths_ps[task], int(numbers[task])))
            if parts_ps:
                self._end_tick(parts_ps)

    def _end_tick(self, parts_ps: dict[int, np.ndarray]) -> None:
        """End a tick, making each IPU wait for the rest of the slowest copies, beyond its own."""
        slowest = np.max([*parts_ps.values()], 0)
        for ipu in self._ipus:
            own = parts_ps[ipu] if ipu in parts_ps else np.zeros_like(slowest)
            start = self._now_ps + int(sum(own))
            for kind, wait_ps in zip(("host", "links"), (slowest - own)[1:]):
                if wait_ps:
                    self.stalls.append(Stall(ipu, start, start + wait_ps, kind))
                    start += wait_ps
        self._now_ps += int(sum(slowest))

    def _spans(self, section: int) -> Iterator[Span]:
        """Lay out a section's supersteps. IPUs work at once around an update, and in turn under `jit`."""
        bounds, steps = self._data["sections"][section], self._data["supersteps"]
        is_task = section < len(self._tasks)
        in_parallel = bool(self._tasks) and not is_task
        clocks: dict[int, int] = {}
        for step in range(bounds["start"], bounds["stop"]):
            length = sum(column[step] for column in self.phases_ps.values())
            for ipu in steps["ipus"][step] if steps["trips"][step] else ():
                clock = ipu if in_parallel else 0
                start = clocks.get(clock, 0)
                clocks[clock] = start + length
                yield Span(step, self._tasks[section]["ipu"] if is_task else ipu, start, start + length)
