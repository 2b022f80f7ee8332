"""Estimates for every layout, which improve with each size that is traced and each plan that is made.

The splitter knows weights and stashes. What else fills a tile (code, and the activations in use) is a
*margin*, learned from plans for the first, middle and last IPUs at each size of piece.
"""

import functools
import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from ipujax.analysis.tuning.problem import Problem
from ipujax.analysis.tuning.space import Layout
from ipujax.analysis.tuning.splitter import Split, Splitter
from ipujax.hardware import System
from ipujax.plan import routes
from ipujax.plan.options import Options
from ipujax.plan.partition.balance import role_of
from ipujax.plan.partition.schedule import Batching
from ipujax.timing import Work, seconds_by_kind

_ROLES = "only", "first", "middle", "last"
_LEAST_MARGIN = 0.02  # of a tile
_UPDATE_SLOTS_PER_BYTE = 1.0  # of weights and state: a rough figure, which only orders the search
_RELAXATION = 0.7
_PRICE_OF_AN_IPU = 1.005  # another must earn its place
# What is known at one size is scaled to others as a power of the rows. The powers are on the hopeful side,
# since hope leads to a trace, which then tells the truth.
_POWER_UP, _POWER_DOWN = 0.75, 0.85


class Guess(NamedTuple):
    seconds: float
    layout: Layout
    split: Split
    room: tuple[float, ...]  # the share of a tile left for temporaries, on each IPU


class Forecast:
    def __init__(self, options: Options) -> None:
        self.options = options
        self.splitters: dict[tuple[Problem, int], Splitter] = {}
        self.update_code_bytes = 150.0  # on a tile, for each parameter, until a report shows the true figure
        self._update_errors: dict[str | None, float] = {}  # true over rough time, by offload
        self._margins: dict[tuple[Problem, int], dict[str, float]] = {}
        self._own_margins: dict[Layout, dict[str, float]] = {}  # for what one layout alone overflowed
        self._guesses: dict[object, list[Guess]] = {}

    def trace(self, problem: Problem, rows: int) -> None:
        self.splitters[problem, rows] = Splitter(problem.piece(rows), self.options, rows)

    def is_traced(self, layout: Layout) -> bool:
        return (layout.problem, layout.rows) in self.splitters

    def least_seconds(self, layouts: Iterable[Layout], system: System) -> dict[Layout, float]:
        """Bounds on the guesses, which are much quicker to find."""

        @functools.cache
        def at_size(problem: Problem, rows: int) -> Splitter:
            return self._splitter(Layout(problem, Batching(rows, 1, 1, True), "optimizer"), system)

        return {
            layout: at_size(layout.problem, layout.rows).least_seconds(
                layout, self._most_ipus(layout, system)
            )
            for layout in layouts
        }

    def guesses(self, layout: Layout, system: System) -> list[Guess]:
        """The layout's best split for each number of IPUs on which it should fit, the best first."""
        key = layout, system.ipus, self._growth(layout), *self._margins_of(layout).values()
        if key not in self._guesses:
            splitter = self._splitter(layout, system)
            guesses = (
                Guess(
                    split.seconds + self.update_seconds(layout, split, system),
                    layout,
                    split,
                    splitter.room(split),
                )
                for split in splitter.splits(self._most_ipus(layout, system))
            )
            self._guesses[key] = sorted(guesses, key=lambda g: g.seconds * _PRICE_OF_AN_IPU ** len(g.room))
        return self._guesses[key]

    def update_seconds(self, layout: Layout, split: Split, system: System) -> float:
        return self._update_errors.get(layout.offload, 1) * _rough_update_seconds(layout, split, system)

    def learn_update(self, guess: Guess, seconds: float, system: System) -> None:
        """A report has shown how long an update takes."""
        if rough := _rough_update_seconds(guess.layout, guess.split, system):
            self._update_errors[guess.layout.offload] = max(seconds, 0) / rough
            self._guesses.clear()

    def relax(self) -> None:
        """Doubt the margins. They are the worst seen, and another split may need less."""
        for margins in self._margins.values():
            margins.update({role: margin * _RELAXATION for role, margin in margins.items()})

    def learn(self, guess: Guess, needed_bytes: Iterable[float], shared: bool = True) -> None:
        """Each IPU needed so much. Unless `shared`, that says nothing about other layouts of this size."""
        layout, held = guess.layout, guess.split.held_bytes
        if shared:
            margins = self._margins.setdefault((layout.problem, layout.rows), {})
        else:
            margins = self._own_margins.setdefault(layout, {})
        for ipu, (needed, counted) in enumerate(zip(needed_bytes, held)):
            role = role_of(ipu, len(held))
            margins[role] = max(margins.get(role, 0), needed - counted)

    def _most_ipus(self, layout: Layout, system: System) -> int:
        given, most = self.options.memory_proportion, system.ipus // layout.batching.replicas
        return min(most, len(given)) if isinstance(given, tuple) else most

    def _splitter(self, layout: Layout, system: System) -> Splitter:
        rows, growth = self._growth(layout)
        return self.splitters[layout.problem, rows].under(layout, system, self._margins_of(layout), growth)

    def _growth(self, layout: Layout) -> tuple[int, float]:
        """The nearest traced size, and how many times as long the layout's pieces should take."""
        rows = _nearest(layout, self.splitters)[0]
        for problem in (layout.problem, *(problem for problem, _ in self.splitters)):
            sizes = _nearest(layout._replace(problem=problem), self.splitters)[:2]
            times = [self.splitters[problem, size].piece_seconds for size in sizes]
            if len(sizes) == 2 and min(times) > 0:
                power = np.clip(math.log(times[1] / times[0], sizes[1] / sizes[0]), 0, 1)
                return rows, float((layout.rows / rows) ** power)
        return rows, _hoped_growth(layout.rows / rows)

    def _margins_of(self, layout: Layout) -> dict[str, float]:
        """A role that no plan has shown yet gets the least of those seen."""
        least, rows = _LEAST_MARGIN * self.options.system.tile_bytes, [*_nearest(layout, self._margins), 1][0]
        seen, own = self._margins.get((layout.problem, rows), {}), self._own_margins.get(layout, {})
        growth, unseen = _hoped_growth(layout.rows / rows), min(seen.values(), default=0)
        return {role: max(least, seen.get(role, unseen) * growth, own.get(role, 0)) for role in _ROLES}


def _rough_update_seconds(layout: Layout, split: Split, system: System) -> float:
    """Roughly: the rings over the replicas, the optimizer's arithmetic, and any copies of its state."""
    replicas, ipus, ratio = layout.batching.replicas, len(split.held_bytes), layout.problem.state_ratio
    shard_bytes, sharers = split.weight_bytes / replicas, min(system.ipus_per_machine, ipus * replicas)
    work = Work(
        vector_slots=shard_bytes * (1 + ratio) / system.tiles * _UPDATE_SLOTS_PER_BYTE,
        streaming_bytes=2 * shard_bytes * ratio * sharers * bool(layout.offload),
        streaming_copies=2 * layout.problem.state_leaves / ipus * sharers * bool(layout.offload),
    )
    if replicas > 1:
        work = work.plus(routes.ring_pass(system, replicas, ipus, split.weight_bytes).times(2))
    return float(seconds_by_kind(np.array(work, float), system).sum())


def _hoped_growth(factor: float) -> float:
    return factor ** (_POWER_UP if factor > 1 else _POWER_DOWN)


def _nearest(layout: Layout, known: Collection[tuple[Problem, int]]) -> list[int]:
    """The known sizes of the layout's model, the most like its own first."""
    sizes = (rows for problem, rows in known if problem is layout.problem)
    return sorted(sizes, key=lambda rows: abs(math.log(rows / layout.rows)))
