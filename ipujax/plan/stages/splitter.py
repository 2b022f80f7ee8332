"""The splitter finds the best cuts for each number of IPUs, by dynamic programming over a `StageCosts`.

A stage with little memory for temporaries is slower, so cuts and memory proportions are weighed together.
Memory is only estimated. What the table misses, such as code, is a margin, which callers learn from
real plans.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ipujax.hardware import System, topology
from ipujax.options import Options
from ipujax.plan import routes
from ipujax.plan.offload.contention import waits
from ipujax.plan.pipeline.update import UpdateRates
from ipujax.plan.stages.costs import StageCosts, running_total
from ipujax.schedules import Schedule, Timetable
from ipujax.timing import Work, seconds_by_kind

# An IPU's place in a pipeline. Those with the same role tend to need the same margin.
ROLES: tuple[str, ...] = "only", "first", "middle", "last"
PRICE_OF_AN_IPU = 1.005  # as a factor of the time: another must earn its place
_ACCUMULATION_SLOTS_PER_BYTE = 0.5
_BALANCE = 1e-3  # the weight of the slowest stage where only the sum matters, to break ties
_OVERFLOW_RANK = 1e9  # more seconds than any step takes

Boundaries = np.ndarray | int
_timetable = functools.lru_cache(2**10)(Schedule.timetable)


class Setting(NamedTuple):
    """A setting holds all that the splitter needs besides the cost table."""

    options: Options
    margin_bytes: Mapping[str, float]  # for what the table misses on a tile, by role
    update: UpdateRates | None = None  # None in inference
    mesh_ipus: int = 1  # that each IPU of a split stands for

    @property
    def usable_bytes(self) -> float:
        """The bytes of a tile that the options allow a plan to fill."""
        return (1 - self.options.memory_margin) * self.options.system.tile_bytes

    def resident_bytes(self, costs: StageCosts) -> np.ndarray:
        state_ratio = self.update.held_ratio / self.options.update_shards if self.update else 0
        return costs.resident_bytes(state_ratio, self.options.micro_batches)

    def host_seconds(self, costs: StageCosts) -> float:
        """Return the time of the host's call and copies, which every stage waits for however it is cut."""
        options, system = self.options, self.options.system
        exposed = 1 / options.device_iterations if system.io_tiles else options.micro_batches
        return system.host_call_seconds / options.device_iterations + exposed * costs.host_seconds

    def timetable(self, stages: int) -> Timetable:
        return _timetable(self.options.scheduler, stages, self.options.micro_batches, self.update is not None)


class Estimate(NamedTuple):
    """An estimate is some cuts with the time and the memory that the cost table predicts for them."""

    cuts: tuple[int, ...]  # boundaries
    stage_ipus: tuple[int, ...]
    micro_batches_seconds: float  # with the host's call and copies
    update_seconds: float
    tightening_seconds: float  # the part of the micro-batches' that is due to lack of memory
    held_bytes: tuple[float, ...]  # on a tile of each IPU, without temporaries and margin
    margin_bytes: tuple[float, ...]  # that was assumed for each
    excess_bytes: tuple[float, ...]  # with both, at the tightest proportion; negative if it fits

    @property
    def seconds(self) -> float:
        return self.micro_batches_seconds + self.update_seconds

    @property
    def ipus(self) -> int:
        return len(self.held_bytes)

    @property
    def fits(self) -> bool:
        return max(self.excess_bytes) <= 0


def role_of(ipu: int, ipus: int) -> str:
    """Return which of the `ROLES` an IPU has in a pipeline of so many."""
    if ipus == 1:
        return "only"
    return {0: "first", ipus - 1: "last"}.get(ipu, "middle")


def best_cuts(
    costs: StageCosts, setting: Setting, most_ipus: int, with_tail: bool = False, must_fit: bool = False
) -> list[Estimate]:
    """Find, for each number of IPUs, the fastest cuts that should fit, or else those that overflow least.

    `with_tail` adds a last stage, on IPU 0, from the table's tail. `must_fit` leaves out what overflows.
    """
    if must_fit and least_seconds(costs, setting, most_ipus) is None:
        return []
    stages = _Stages(costs, setting)
    tail = costs.tail if with_tail else None
    end = tail.start if tail else len(costs)
    worst_rank = _OVERFLOW_RANK if must_fit else np.inf
    # The boundaries from which the stages so far can reach the end, and the best way on from each.
    stops = np.array([end])
    rest = _Score(np.zeros(1), np.zeros(1), np.zeros((stages.period, 1, 1)), np.zeros(1))
    next_stops: list[dict[int, int]] = []
    estimates = []
    for ipus in range(1, min(most_ipus, max(end, 1)) + 1):
        later = ipus if tail else ipus - 1
        if not (tail and ipus == 1):
            first = stages.score(1, stops, later, role_of(0, ipus), with_tail).then(rest)
            least_stop = min(tail.first_stop if tail else 1, end)
            ranks = np.where(stops >= least_stop, first.rank(setting.options)[0], np.inf)
            if ranks.min() < worst_rank:
                cuts = [int(stops[ranks.argmin()])]
                for next_stop in reversed(next_stops):
                    cuts.append(next_stop[cuts[-1]])
                stage_ipus = (*range(ipus), 0) if tail else tuple(range(ipus))
                estimates.append(stages.estimate(cuts if tail else cuts[:-1], stage_ipus))
        if ipus == most_ipus:
            break
        starts = np.arange(stops[-1])
        scores = stages.score(len(starts), stops, later, "last" if ipus == 1 else "middle", with_tail)
        scores = scores.then(rest)
        ranks = np.where(starts[:, None] < stops, scores.rank(setting.options), np.inf)
        starts = starts[ranks.min(1) < worst_rank]
        if not starts.size:
            break
        choice = ranks[starts].argmin(1)
        rest = _Score._make(each[..., None, starts, choice] for each in scores)
        next_stops.append(dict(zip(starts.tolist(), stops[choice].tolist())))
        stops = starts
    return estimates


def estimate(costs: StageCosts, setting: Setting, cuts: Sequence[int], stage_ipus: Sequence[int]) -> Estimate:
    """Estimate the time and the memory of any cuts."""
    return _Stages(costs, setting).estimate(cuts, stage_ipus)


def least_seconds(costs: StageCosts, setting: Setting, ipus: int) -> float | None:
    """Bound the time of any cuts over so many IPUs from below, at once. Return None if none can fit."""
    options = setting.options
    budget_bytes = ipus * options.system.tiles * (setting.usable_bytes - min(setting.margin_bytes.values()))
    if not ipus or (setting.resident_bytes(costs) + costs.stashed_bytes).sum() > budget_bytes:
        return None
    through = costs.micro_batch_seconds
    slowest = through
    if options.scheduler.overlaps_stages:
        # Only the last stage is not recomputed, and its forward pass is no longer than the slowest stage.
        recomputed = costs.forward_seconds if options.recompute and setting.update else 0
        slowest = max(through / ipus, (through + recomputed) / (ipus + 1), costs.slowest_segment_seconds)
    if options.scheduler.is_cyclic:  # the pipeline is already full
        return max(through, options.micro_batches * slowest) + setting.host_seconds(costs)
    return through + (options.micro_batches - 1) * slowest + setting.host_seconds(costs)


class _Score(NamedTuple):
    """The cost of a run of stages. Each field has an entry for each way to choose the first."""

    excess_bytes: np.ndarray  # the most, or 0
    total_seconds: np.ndarray  # of one micro-batch
    tick_seconds: np.ndarray  # the slowest stage's, with a leading axis for the ticks of a period
    update_seconds: np.ndarray  # the most

    def then(self, rest: "_Score") -> "_Score":
        return _Score(
            np.maximum(self.excess_bytes, rest.excess_bytes),
            self.total_seconds + rest.total_seconds,
            np.maximum(self.tick_seconds, rest.tick_seconds),
            np.maximum(self.update_seconds, rest.update_seconds),
        )

    def rank(self, options: Options) -> np.ndarray:
        """Return a key to minimise. Each micro-batch after the first waits for the slowest stage.

        A byte too many counts for more than any time.
        """
        through = 1 if options.scheduler.overlaps_stages else options.micro_batches
        waiting = options.micro_batches - through + _BALANCE
        slowest_seconds = self.tick_seconds.sum(0)
        seconds = through * self.total_seconds + waiting * slowest_seconds + self.update_seconds
        return np.where(self.excess_bytes > 0, _OVERFLOW_RANK * (1 + self.excess_bytes), seconds)


class _Stages:
    """This costs the stages from `start` to `stop`, each with `later` stages after it."""

    def __init__(self, costs: StageCosts, setting: Setting) -> None:
        options, _, update, _ = setting
        system = self.system = options.system
        self.is_training = update is not None
        # The ticks in which the stages' loads are told apart. Stages that do not overlap only add up.
        self.period = setting.timetable(2).period if options.scheduler.overlaps_stages else 1
        self.costs = costs
        self.setting = setting
        self.tiles = system.tiles
        self.resident = running_total(setting.resident_bytes(costs))
        self.stashed = running_total(costs.stashed_bytes)
        self.trained = running_total(costs.trained_bytes)
        self.leaves = running_total(costs.trained_leaves)
        self.forward = running_total(costs.seconds[:, 0])  # [memory proportion, boundary]
        self.backward = running_total(costs.seconds[:, 1])
        if options.micro_batches > 1:
            slots = self.trained / self.tiles * _ACCUMULATION_SLOTS_PER_BYTE
            self.backward += slots / system.clock_hz
        self.sending = self._link_seconds(costs.crossing_bytes)
        # Its gradient goes home, and the new weight comes back.
        self.tail_seconds = self._link_seconds(np.array([costs.tail.copy_bytes]))[0] if costs.tail else 0
        self.updating = self._seconds(self._update_counts(self.trained, self.leaves, with_streaming=False))

    def score(self, starts: int, stops: np.ndarray, later: int, role: str, with_tail: bool) -> _Score:
        """Score the stages from each of the first `starts` boundaries to each stop, as `[start, stop]`."""
        start, stop = np.arange(starts)[:, None], stops[None]
        held = self._held(start, stop, later, with_tail)
        working = self.costs.most_working_bytes[:, :starts].take(stops, -1)
        tail = self.costs.tail if with_tail and role == "first" else None
        if tail:
            held = held + self._held(tail.start, len(self.costs), 0, True)
            working = np.maximum(working, self.costs.most_working_bytes[:, tail.start, -1, None, None])
        tightness, excess = self._tightness(held, working, self.setting.margin_bytes[role])
        by_tick = self._by_tick(start, stop, later, tightness)
        if tail:
            by_tick += self._by_tick(tail.start, len(self.costs), 0, tightness)
        return _Score(
            np.maximum(excess, 0), by_tick.sum(0), by_tick, self.updating[stop] - self.updating[start]
        )

    def _by_tick(self, start: Boundaries, stop: Boundaries, later: int, tightness: np.ndarray) -> np.ndarray:
        """Spread a stage's seconds over the ticks of a period, counted from the last stage's forward pass."""
        timetable = self.setting.timetable(later + 2)  # this stage is its second
        seconds = np.zeros((self.period, *np.shape(tightness)))
        tasks = 1, timetable.backward_task(1)
        for task, pass_seconds in zip(tasks, self._passes(start, stop, later, tightness)):
            seconds[(timetable.starts[task] - timetable.starts[later + 1]) % self.period] += pass_seconds
        return seconds

    def estimate(self, cuts: Sequence[int], stage_ipus: Sequence[int]) -> Estimate:
        system, margin_bytes = self.system, self.setting.margin_bytes
        ipus = max(stage_ipus) + 1
        bounds = [0, *cuts, len(self.costs)]
        stages = [(bounds[s], bounds[s + 1], len(stage_ipus) - 1 - s) for s in range(len(stage_ipus))]
        has_copy = stage_ipus[-1] != stage_ipus[0]
        held = np.bincount(stage_ipus, [self._held(*stage, not has_copy) for stage in stages], ipus)
        working = np.zeros((len(self.forward), ipus))
        np.maximum.at(
            working.T, list(stage_ipus), self.costs.most_working_bytes[:, bounds[:-1], bounds[1:]].T
        )
        margins = np.array([margin_bytes[role_of(ipu, ipus)] for ipu in range(ipus)])
        tightness, excess = self._tightness(held, working, margins)

        timetable = self.setting.timetable(len(stage_ipus))
        is_working, repeats = timetable.tick_kinds()

        def micro_batches_seconds(tightness: np.ndarray) -> float:
            by_task = np.zeros((timetable.tasks, ipus))
            for number, (stage, ipu) in enumerate(zip(stages, stage_ipus)):
                forward, backward = self._passes(*stage, tightness[ipu])
                by_task[number, ipu] += forward
                by_task[timetable.backward_task(number), ipu] += backward
            return float((is_working @ by_task).max(1) @ repeats)

        seconds = micro_batches_seconds(tightness)
        trained, leaves = (
            np.bincount(stage_ipus, np.diff(x[bounds]), ipus) for x in (self.trained, self.leaves)
        )
        return Estimate(
            cuts=tuple(cuts),
            stage_ipus=tuple(stage_ipus),
            micro_batches_seconds=seconds + self.setting.host_seconds(self.costs),
            tightening_seconds=seconds - micro_batches_seconds(np.zeros_like(tightness))
            if tightness.any()
            else 0.0,
            update_seconds=self._update_seconds(trained, leaves, has_copy),
            held_bytes=tuple(held / system.tiles),
            margin_bytes=tuple(margins),
            excess_bytes=tuple(excess),
        )

    def _held(self, start: Boundaries, stop: Boundaries, later: int, with_tail: bool) -> np.ndarray:
        options, crossing = self.setting.options, self.costs.crossing_bytes
        timetable = self.setting.timetable(later + 1)
        depth = timetable.depth(0, timetable.backward_task(0)) if self.is_training else 1
        stashed = self.stashed[stop] - self.stashed[start]
        stashed = stashed + crossing[start] * depth if options.recompute and later else stashed * depth
        rings = 2 * (crossing[start] + crossing[stop]) if options.micro_batches > 1 else crossing[start]
        held = self.resident[stop] - self.resident[start] + stashed + rings
        if self.costs.tail and not with_tail and not later:
            held = held + np.where(start > 0, self.costs.tail.copy_bytes, 0)
        return held

    def _tightness(
        self, held: np.ndarray, working: np.ndarray, margin_bytes: np.ndarray | float
    ) -> tuple[np.ndarray, ...]:
        """Find the index of the loosest proportion that fits, and a tile's excess at the tightest."""
        free_bytes = (self.setting.usable_bytes - margin_bytes) * self.tiles - held
        return (working[:-1] > free_bytes).sum(0), (working[-1] - free_bytes) / self.tiles

    def _passes(
        self, start: Boundaries, stop: Boundaries, later: int, tightness: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the seconds of the forward and of the backward task, each with what it sends."""
        options = self.setting.options
        rows = tightness * self.forward.shape[1]  # `take` is much faster than indexing two axes
        ends, beginnings = rows + stop, rows + start
        forward = self.forward.take(ends) - self.forward.take(beginnings)
        backward = self.backward.take(ends) - self.backward.take(beginnings)
        if options.recompute and later:
            backward = backward + forward
        returning = self.sending[start] if self.is_training else 0
        if self.is_training and options.scheduler.overlaps_stages and self.period == 1:
            # Both of its links are used at once, and each carries an activation and a gradient in turn.
            returning = 2 * np.maximum(self.sending[start], self.sending[stop]) - self.sending[stop]
        return forward + self.sending[stop], backward + returning

    def _update_counts(self, trained: np.ndarray, leaves: np.ndarray, with_streaming: bool) -> np.ndarray:
        update = self.setting.update
        if update is None:
            return np.zeros((len(trained), len(Work._fields)))
        work = update.work(trained / self.setting.options.update_shards, leaves, self.tiles)
        if not with_streaming:  # a machine's IPUs wait for the sum, however it is shared out
            work = work._replace(streaming_bytes=0, streaming_copies=0)
        return _as_counts(work, len(trained))

    def _update_seconds(self, trained: np.ndarray, leaves: np.ndarray, has_copy: bool) -> float:
        options, _, update, mesh_ipus = self.setting
        system = options.system
        if update is None:
            return 0.0
        counts = self._update_counts(trained, leaves, with_streaming=True)
        seconds = self._seconds(counts * waits(counts, system, options.replicas, True, mesh_ipus)).max()
        if options.replicas > 1:
            sent_bytes = max(trained.max(), trained.sum() / max(1, topology.rails(system) // mesh_ipus))
            collectives = leaves.sum() if options.shard_optimizer else len(trained)
            ring = routes.ring_pass(
                system, options.replicas, len(trained), sent_bytes, mesh_ipus, collectives
            )
            seconds += 2 * self._seconds(np.array(ring, float))
        return float(seconds + self.tail_seconds if has_copy else seconds)

    def _link_seconds(self, size_bytes: np.ndarray) -> np.ndarray:
        work = routes.link_copy(self.system, 0, 1, size_bytes, 2, self.setting.mesh_ipus)
        return np.where(size_bytes > 0, self._seconds(_as_counts(work, len(size_bytes))), 0)

    def _seconds(self, counts: np.ndarray) -> np.ndarray:
        return counts @ _unit_seconds(self.system)


@functools.lru_cache(8)
def _unit_seconds(system: System) -> np.ndarray:
    """Price one of each field of `Work`. Time is linear in them."""
    return seconds_by_kind(np.eye(len(Work._fields)), system).sum(-1)


def _as_counts(work: Work, length: int) -> np.ndarray:
    """Turn work whose counts are numbers or arrays of a length into `[entry, field of Work]`."""
    counts = np.empty((length, len(work)))
    for field, count in enumerate(work):
        counts[:, field] = count
    return counts
