"""When each section and superstep of a report runs, on one replica.

Times are whole picoseconds, so that a span ends exactly where its last part does. Their number follows
the program's text: a loop's body is laid out once, each superstep as long as all its trips, and the middle
of a long pipeline is folded into one run.
"""

import collections
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ipujax.report.schema import Document, Pipeline

PICOSECONDS = 10**12
_PHASE_ORDER = "sync", "exchange", "compute"  # of a superstep; transfers come after these
_MOST_RUNS = 20_000
_ROUNDING = 1e-4  # of a step: its supersteps are stored to six digits


class Span(NamedTuple):
    """A superstep on one IPU, from the start of its section. A loop's body comes after its `stop_ps`."""

    step: int
    ipu: int
    start_ps: int
    stop_ps: int


class Run(NamedTuple):
    """A section's work on one IPU or, with no section, `folded` micro-batches through the full pipeline."""

    section: int | None
    ipu: int
    start_ps: int
    stop_ps: int
    micro_batch: int | None = None
    folded: int = 0


class Timeline:
    def __init__(self, data: Document) -> None:
        self._data, steps = data, data["supersteps"]
        self._tasks = data["pipeline"]["slots"] if data["pipeline"] else []
        kinds = [
            kind for kind in dict.fromkeys([*_PHASE_ORDER, *steps["seconds"]]) if kind in steps["seconds"]
        ]
        self.phases_ps = {
            kind: [round(s * trips * PICOSECONDS) for s, trips in zip(steps["seconds"][kind], steps["trips"])]
            for kind in kinds
        }
        self.spans = [list(self._spans(section)) for section in range(len(data["sections"]))]
        self.lengths_ps = [max((span.stop_ps for span in spans), default=0) for spans in self.spans]
        self.runs: list[Run] = []
        self._now_ps = 0
        before_task = collections.defaultdict[int | None, list[int]](list)
        for number, section in list(enumerate(data["sections"]))[len(self._tasks) :]:
            before_task[section.get("before_slot")].append(number)
        if (pipeline := data["pipeline"]) and pipeline["schedule"] == "phased":
            for task in range(len(self._tasks)):
                self._add_once(before_task[task])
                self._add_phase(task, pipeline["micro_batches"])
            self._add_once(before_task[len(self._tasks)])
        elif pipeline and pipeline["schedule"] == "continuous":
            self._add_round(pipeline["micro_batches"])
        elif pipeline:
            self.runs += self._pipeline_runs(pipeline)
            self._now_ps = max(run.stop_ps for run in self.runs)
        self._add_once(before_task[None])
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

    def _add_phase(self, task: int, micro_batches: int) -> None:
        ipu = self._tasks[task]["ipu"]
        length_ps = self.lengths_ps[task]
        drawn = min(micro_batches, max(1, _MOST_RUNS // len(self._tasks)))
        starts = [self._now_ps + micro_batch * length_ps for micro_batch in range(drawn)]
        self.runs += (
            Run(task, ipu, start, start + length_ps, micro_batch) for micro_batch, start in enumerate(starts)
        )
        self._now_ps += micro_batches * length_ps
        if micro_batches > drawn:
            self.runs.append(
                Run(None, ipu, starts[-1] + length_ps, self._now_ps, folded=micro_batches - drawn)
            )

    def _add_round(self, micro_batches: int) -> None:
        """Later tasks begin with micro-batches of the call before."""
        tasks = len(self._tasks)
        ticks = max(micro_batches, tasks + 1)
        drawn = min(ticks, max(tasks + 1, _MOST_RUNS // tasks))
        for tick in range(drawn):
            clocks = collections.defaultdict[int, int](lambda: self._now_ps)
            for task in (task for task in range(tasks) if (tick - task) % ticks < micro_batches):
                ipu = self._tasks[task]["ipu"]
                start = clocks[ipu]
                clocks[ipu] += self.lengths_ps[task]
                self.runs.append(Run(task, ipu, start, clocks[ipu], (tick - task) % ticks))
            self._now_ps = max(clocks.values(), default=self._now_ps)
        if ticks > drawn:  # the pipeline is full, so all ticks are equal
            start, self._now_ps = self._now_ps, self._now_ps // drawn * ticks
            ipus = sorted({task["ipu"] for task in self._tasks})
            self.runs += (Run(None, ipu, start, self._now_ps, folded=ticks - drawn) for ipu in ipus)

    def _spans(self, section: int) -> Iterator[Span]:
        """A task's IPU pays for all its supersteps. Then IPUs work at once; under `jit`, in turn."""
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

    def _pipeline_runs(self, pipeline: Pipeline) -> Iterator[Run]:
        """Task `k` takes micro-batch `i` at tick `k + i * period`, and a tick waits for its slowest IPU."""
        tasks, period = len(self._tasks), pipeline["period"]
        drawn = min(pipeline["micro_batches"], max(_MOST_RUNS // tasks, tasks // period + 3))
        folded = pipeline["micro_batches"] - drawn
        fold_tick = max(tasks - 1, drawn * period // 2) + period  # after a period in which every task works
        now, skipped, starts = 0, 0, []
        for tick in range((drawn - 1) * period + tasks):
            if folded and tick == fold_tick:
                stop = now + folded * (now - starts[-period])
                for ipu in sorted({task["ipu"] for task in self._tasks}):
                    yield Run(None, ipu, now, stop, folded=folded)
                now, skipped = stop, folded
            starts.append(now)
            clocks: dict[int, int] = {}
            for task in range(tick % period, min(tick + 1, tasks), period):
                if (micro_batch := (tick - task) // period) < drawn:
                    ipu = self._tasks[task]["ipu"]
                    start = clocks.get(ipu, now)
                    clocks[ipu] = start + self.lengths_ps[task]
                    yield Run(task, ipu, start, clocks[ipu], micro_batch + skipped)
            now = max(clocks.values(), default=now)
