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
    """A section's work on one IPU or, with no section, `folded` pieces through the full pipeline."""

    section: int | None
    ipu: int
    start_ps: int
    stop_ps: int
    piece: int | None = None
    folded: int = 0


class Timeline:
    def __init__(self, data: Document) -> None:
        self._data, steps = data, data["supersteps"]
        self._slots = data["pipeline"]["slots"] if data["pipeline"] else []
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
        before_slot = collections.defaultdict[int | None, list[int]](list)
        for number, section in list(enumerate(data["sections"]))[len(self._slots) :]:
            before_slot[section.get("before_slot")].append(number)
        if (pipeline := data["pipeline"]) and pipeline["schedule"] == "phased":
            for slot in range(len(self._slots)):
                self._add_once(before_slot[slot])
                self._add_phase(slot, pipeline["micro_batches"])
            self._add_once(before_slot[len(self._slots)])
        elif pipeline and pipeline["schedule"] == "continuous":
            self._add_round(pipeline["micro_batches"])
        elif pipeline:
            self.runs += self._pipeline_runs(pipeline)
            self._now_ps = max(run.stop_ps for run in self.runs)
        self._add_once(before_slot[None])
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

    def _add_phase(self, slot: int, pieces: int) -> None:
        ipu = self._slots[slot]["ipu"]
        length_ps = self.lengths_ps[slot]
        drawn = min(pieces, max(1, _MOST_RUNS // len(self._slots)))
        starts = [self._now_ps + piece * length_ps for piece in range(drawn)]
        self.runs += (Run(slot, ipu, start, start + length_ps, piece) for piece, start in enumerate(starts))
        self._now_ps += pieces * length_ps
        if pieces > drawn:
            self.runs.append(Run(None, ipu, starts[-1] + length_ps, self._now_ps, folded=pieces - drawn))

    def _add_round(self, pieces: int) -> None:
        """Later slots begin with pieces of the call before."""
        slots = len(self._slots)
        ticks = max(pieces, slots + 1)
        drawn = min(ticks, max(slots + 1, _MOST_RUNS // slots))
        for tick in range(drawn):
            clocks = collections.defaultdict[int, int](lambda: self._now_ps)
            for slot in (slot for slot in range(slots) if (tick - slot) % ticks < pieces):
                ipu = self._slots[slot]["ipu"]
                start = clocks[ipu]
                clocks[ipu] += self.lengths_ps[slot]
                self.runs.append(Run(slot, ipu, start, clocks[ipu], (tick - slot) % ticks))
            self._now_ps = max(clocks.values(), default=self._now_ps)
        if ticks > drawn:  # the pipeline is full, so all ticks are equal
            start, self._now_ps = self._now_ps, self._now_ps // drawn * ticks
            ipus = sorted({slot["ipu"] for slot in self._slots})
            self.runs += (Run(None, ipu, start, self._now_ps, folded=ticks - drawn) for ipu in ipus)

    def _spans(self, section: int) -> Iterator[Span]:
        """A slot's IPU pays for all its supersteps. Then IPUs work at once; under `jit`, in turn."""
        bounds, steps = self._data["sections"][section], self._data["supersteps"]
        is_slot = section < len(self._slots)
        in_parallel = bool(self._slots) and not is_slot
        clocks: dict[int, int] = {}
        for step in range(bounds["start"], bounds["stop"]):
            length = sum(column[step] for column in self.phases_ps.values())
            for ipu in steps["ipus"][step] if steps["trips"][step] else ():
                clock = ipu if in_parallel else 0
                start = clocks.get(clock, 0)
                clocks[clock] = start + length
                yield Span(step, self._slots[section]["ipu"] if is_slot else ipu, start, start + length)

    def _pipeline_runs(self, pipeline: Pipeline) -> Iterator[Run]:
        """Slot `k` takes piece `i` at tick `k + i * period`, and a tick waits for its slowest IPU."""
        slots, period = len(self._slots), pipeline["period"]
        drawn = min(pipeline["micro_batches"], max(_MOST_RUNS // slots, slots // period + 3))
        folded = pipeline["micro_batches"] - drawn
        fold_tick = max(slots - 1, drawn * period // 2) + period  # after a period in which every slot works
        now, skipped, starts = 0, 0, []
        for tick in range((drawn - 1) * period + slots):
            if folded and tick == fold_tick:
                stop = now + folded * (now - starts[-period])
                for ipu in sorted({slot["ipu"] for slot in self._slots}):
                    yield Run(None, ipu, now, stop, folded=folded)
                now, skipped = stop, folded
            starts.append(now)
            clocks: dict[int, int] = {}
            for slot in range(tick % period, min(tick + 1, slots), period):
                if (piece := (tick - slot) // period) < drawn:
                    ipu = self._slots[slot]["ipu"]
                    start = clocks.get(ipu, now)
                    clocks[ipu] = start + self.lengths_ps[slot]
                    yield Run(slot, ipu, start, clocks[ipu], piece + skipped)
            now = max(clocks.values(), default=now)
