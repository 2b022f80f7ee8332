"""Quick estimates for every candidate, which improve with each trace and each plan.

A cost table knows weights and stashes. What else fills a tile, such as code and the activations in use, is
learned from plans as a margin for the first, middle and last IPUs. So is the error in time.
"""

import math
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from ipujax.analysis.tuning.cost_table import CostTable
from ipujax.analysis.tuning.problem import Point, Problem
from ipujax.analysis.tuning.space import Candidate
from ipujax.plan import Plan
from ipujax.plan.fit import FIRST_MARGIN, bytes_without_temporaries, raised_margins
from ipujax.plan.stages.splitter import ROLES, Estimate, role_of
from ipujax.transforms.train_step import while_planning

# What is known at one size is scaled to others as a power of the rows. The powers are optimistic, since a
# promising estimate leads to a trace, which then tells the truth.
_POWER_UP = 0.75
_POWER_DOWN = 0.85
_RELAXATION = 0.7
_SERVING_MARGIN = 0.07  # of a tile. It is cautious, since serving chooses its sizes before any plan


class Size(NamedTuple):
    """The candidates that share a cost table."""

    problem: Problem
    shards: int
    rows: int

    @staticmethod
    def of(candidate: Candidate) -> "Size":
        return Size(candidate.problem, candidate.options.shards, candidate.rows)

    def neighbours(self, known: Collection["Size"]) -> list["Size"]:
        """List the known sizes of the same problem and shards, the nearest first."""
        alike = (size for size in known if (size.problem, size.shards) == (self.problem, self.shards))
        return sorted(alike, key=lambda size: abs(math.log(size.rows / self.rows)))


class Proposal(NamedTuple):
    """A candidate with its split and its replicas decided, and what the table says of it."""

    candidate: Candidate
    point: Point
    split: Estimate

    @property
    def fills_pipeline(self) -> bool:
        """Whether it has as many micro-batches as Graphcore's software needs for its stages."""
        problem, _, options, _ = self.candidate
        return options.scheduler.fills(len(self.split.stage_ipus), options.micro_batches, problem.is_training)


class Estimator:
    """The cost tables of one tuning, and what its plans have shown of their errors."""

    def __init__(self) -> None:
        self.tables: dict[Size, CostTable] = {}
        self.proposed: dict[Candidate, Proposal] = {}  # the latest of each, from a traced size
        self._margins: dict[Size, dict[str, float]] = {}  # bytes on a tile, by role
        self._errors: dict[Size, float] = {}  # the least ratio of reported to estimated time
        self._scaled: dict[Size, CostTable] = {}
        self._proposals: dict[object, list[Proposal]] = {}

    def trace(self, candidate: Candidate) -> CostTable:
        options = candidate.options.replace(replicas=1)
        job = candidate.problem.job(candidate.rows, options)
        table = while_planning(options, lambda: CostTable.measure(job, options))
        self.tables[Size.of(candidate)] = table
        self._scaled.clear()
        return table

    def is_traced(self, candidate: Candidate) -> bool:
        return Size.of(candidate) in self.tables

    def correction(self, candidate: Candidate) -> float:
        """Return the factor by which an estimated time is probably off. Without a report, it is at most 1."""
        return self._errors.get(Size.of(candidate)) or min([1.0, *self._errors.values()])

    def bound(self, candidate: Candidate) -> Point | None:
        """Return a point that none of a candidate's proposals can beat, or None if it has none."""
        table, options = self._table(Size.of(candidate)), candidate.options
        seconds = table.least_seconds(options, self._margins_of(candidate))
        if seconds is None:
            return None
        batch_size = candidate.batch_size
        if candidate.spreads:  # at best, every mesh is always busy
            each = seconds / (table.costs.micro_batch_seconds or seconds) * candidate.rows
            batch_size = max(batch_size, math.ceil(each * options.system.ipus / table.mesh_ipus))
        return Point(seconds, batch_size, table.mesh_ipus * options.replicas)

    def proposals(self, candidate: Candidate) -> list[Proposal]:
        """Propose the fastest split for each number of IPUs on which a candidate should fit."""
        table, margins = self._table(Size.of(candidate)), self._margins_of(candidate)
        key = candidate, self.is_traced(candidate), table.costs.micro_batch_seconds, *margins.values()
        if key not in self._proposals:
            self._proposals[key] = []
            for options, split in table.splits(candidate.options, margins):
                ipus = split.ipus * table.mesh_ipus  # of a replica
                if candidate.spreads:
                    options = options.replace(replicas=options.system.ipus // ipus)
                decided = Candidate(candidate.problem, candidate.rows, options)
                point = Point(split.seconds, decided.batch_size, ipus * options.replicas)
                self._proposals[key].append(Proposal(decided, point, split))
            if self.is_traced(candidate):
                self.proposed |= {each.candidate: each for each in self._proposals[key]}
        return self._proposals[key]

    def learn(self, candidate: Candidate, plan: Plan) -> None:
        """Correct later estimates by the plan of a candidate, if it was one of the proposals."""
        if candidate not in self.proposed:
            return
        size, split = Size.of(candidate), self.proposed[candidate].split
        margins = self._margins[size] = raised_margins(self._margins.get(size, {}), split, plan)
        for ipu, (needed, counted) in enumerate(zip(bytes_without_temporaries(plan), split.held_bytes)):
            role = role_of(ipu, split.ipus)
            margins[role] = max(margins.get(role, 0), needed - counted)
        if plan.fits:
            error = float(plan.step_seconds()) / split.seconds
            self._errors[size] = min(error, self._errors.get(size, error))

    def relax_margins(self) -> None:
        """Lower the learned margins. They are the worst seen, and another split may need less."""
        for margins in self._margins.values():
            margins.update({role: margin * _RELAXATION for role, margin in margins.items()})

    def _table(self, size: Size) -> CostTable:
        if size not in self.tables and size not in self._scaled:
            nearest = size.neighbours(self.tables)[0]
            growth = size.rows / nearest.rows
            self._scaled[size] = self.tables[nearest].scaled(growth, self._time_growth(size, growth))
        return self.tables.get(size) or self._scaled[size]

    def _time_growth(self, size: Size, growth: float) -> float:
        """Fit a power to the two nearest traces of this problem, or else of another way to write it."""
        for problem in (size.problem, *(each.problem for each in self.tables)):
            pair = size._replace(problem=problem).neighbours(self.tables)[:2]
            times = [self.tables[each].costs.micro_batch_seconds for each in pair]
            if len(pair) == 2 and min(times) > 0:
                power = math.log(times[1] / times[0], pair[1].rows / pair[0].rows)
                return growth ** float(np.clip(power, 0, 1))
        return _optimistic(growth)

    def _margins_of(self, candidate: Candidate) -> dict[str, float]:
        """Scale the margins of the nearest planned size. A role that no plan has shown gets their least."""
        size = Size.of(candidate)
        nearest = next(iter(size.neighbours(self._margins)), size)
        seen = self._margins.get(nearest, {})
        unseen = min(seen.values(), default=0)
        growth = _optimistic(size.rows / nearest.rows)
        share = FIRST_MARGIN if candidate.problem.is_training else _SERVING_MARGIN
        least = share * candidate.options.system.tile_bytes
        return {role: max(least, growth * seen.get(role, unseen)) for role in ROLES}


def _optimistic(growth: float) -> float:
    return growth ** (_POWER_UP if growth > 1 else _POWER_DOWN)
