"""Estimates for every recipe, which improve with each size that is traced and each plan that is made.

The splitter knows weights and stashes. What else fills a tile (code, and the activations in use) is a
*margin*, learned from plans for the first, middle and last IPUs at each size of micro-batch.
"""

import functools
import math
from collections.abc import Collection, Iterable
from typing import NamedTuple

import numpy as np

from ipujax.analysis.tuning.caution import Caution
from ipujax.analysis.tuning.problem import Problem
from ipujax.analysis.tuning.space import Batching, Recipe
from ipujax.analysis.tuning.survey import Proposal, Survey
from ipujax.hardware import System
from ipujax.options import Options
from ipujax.plan.stages.splitter import PRICE_OF_AN_IPU, ROLES, role_of

_LEAST_MARGIN = 0.02  # of a tile
_RELAXATION = 0.7
# What is known at one size is scaled to others as a power of the rows. The powers are on the hopeful side,
# since hope leads to a trace, which then tells the truth.
_POWER_UP = 0.75
_POWER_DOWN = 0.85


class Guess(NamedTuple):
    seconds: float
    recipe: Recipe
    split: Proposal


class Forecast:
    def __init__(self, options: Options, caution: Caution) -> None:
        self.options = options
        self.caution = caution
        self.surveys: dict[tuple[Problem, int], Survey] = {}
        self.update_code_bytes = 150.0  # on a tile, for each parameter, until a report shows the true figure
        self._update_errors: dict[str | None, float] = {}  # true over rough time, by offload
        self._margins: dict[tuple[Problem, int], dict[str, float]] = {}
        self._own_margins: dict[Recipe, dict[str, float]] = {}  # for what one recipe alone overflowed
        self._scaled: dict[object, Survey] = {}
        self._proposals: dict[object, list[Proposal]] = {}

    def trace(self, problem: Problem, rows: int) -> None:
        self.surveys[problem, rows] = Survey.of(*problem.traced(rows), self.options, rows)

    @property
    def mesh_ipus(self) -> int:
        return max((survey.mesh_ipus for survey in self.surveys.values()), default=self.options.shards)

    def is_traced(self, recipe: Recipe) -> bool:
        return (recipe.problem, recipe.rows) in self.surveys

    def least_seconds(self, recipes: Iterable[Recipe], system: System) -> dict[Recipe, float]:
        """Bounds on the guesses, which are much quicker to find."""

        @functools.cache
        def at_size(problem: Problem, rows: int) -> tuple[Survey, float]:
            plain = Recipe(problem, Batching(rows, 1, 1, True), "optimizer")
            return self._survey(plain), min(self._margins_of(plain).values())

        bounds = {}
        for recipe in recipes:
            survey, margin_bytes = at_size(recipe.problem, recipe.rows)
            bounds[recipe] = survey.least_seconds(
                recipe, system, margin_bytes, self._most_ipus(recipe, system)
            )
        return bounds

    def guesses(self, recipe: Recipe, system: System) -> list[Guess]:
        """The recipe's best split for each number of IPUs on which it should fit, the best first."""
        margins = self._margins_of(recipe)
        key = recipe, system.ipus, self._growth(recipe), *margins.values()
        if key not in self._proposals:
            most_ipus = self._most_ipus(recipe, system)
            self._proposals[key] = self._survey(recipe).proposals(recipe, system, margins, most_ipus)
        guesses = (
            Guess(split.estimate.micro_batches_seconds + self.update_seconds(recipe, split), recipe, split)
            for split in self._proposals[key]
        )
        return sorted(guesses, key=lambda guess: guess.seconds * PRICE_OF_AN_IPU**guess.split.estimate.ipus)

    def update_seconds(self, recipe: Recipe, split: Proposal) -> float:
        return self._update_errors.get(recipe.offload, 1) * split.estimate.update_seconds

    def learn_update(self, guess: Guess, seconds: float) -> None:
        """A report has shown how long an update takes."""
        if rough := guess.split.estimate.update_seconds:
            self._update_errors[guess.recipe.offload] = max(seconds, 0) / rough

    def relax(self) -> None:
        """Doubt the margins. They are the worst seen, and another split may need less."""
        for margins in self._margins.values():
            margins.update({role: margin * _RELAXATION for role, margin in margins.items()})

    def learn(self, guess: Guess, needed_bytes: Iterable[float], shared: bool = True) -> None:
        """Each IPU needed so much. Unless `shared`, that says nothing about other recipes of this size."""
        recipe = guess.recipe
        held = guess.split.estimate.held_bytes
        if shared:
            margins = self._margins.setdefault((recipe.problem, recipe.rows), {})
        else:
            margins = self._own_margins.setdefault(recipe, {})
        for ipu, (needed, counted) in enumerate(zip(needed_bytes, held)):
            role = role_of(ipu, len(held))
            margins[role] = max(margins.get(role, 0), needed - counted)

    def _most_ipus(self, recipe: Recipe, system: System) -> int:
        given = self.options.memory_proportion
        most = system.ipus // recipe.batching.replicas // self.mesh_ipus
        return min(most, len(given)) if isinstance(given, tuple) else most

    def _survey(self, recipe: Recipe) -> Survey:
        rows, growth = self._growth(recipe)
        key = recipe.problem, rows, recipe.rows, growth
        if key not in self._scaled:
            self._scaled[key] = self.surveys[recipe.problem, rows].scaled(recipe.rows, growth)
        return self._scaled[key]

    def _growth(self, recipe: Recipe) -> tuple[int, float]:
        """The nearest traced size, and how many times as long the recipe's micro-batches should take."""
        rows = _nearest(recipe, self.surveys)[0]
        for problem in (recipe.problem, *(problem for problem, _ in self.surveys)):
            sizes = _nearest(recipe._replace(problem=problem), self.surveys)[:2]
            times = [self.surveys[problem, size].costs.micro_batch_seconds for size in sizes]
            if len(sizes) == 2 and min(times) > 0:
                power = np.clip(math.log(times[1] / times[0], sizes[1] / sizes[0]), 0, 1)
                return rows, float((recipe.rows / rows) ** power)
        return rows, _hoped_growth(recipe.rows / rows)

    def _margins_of(self, recipe: Recipe) -> dict[str, float]:
        """A role that no plan has shown yet gets the least of those seen."""
        least = _LEAST_MARGIN * self.options.system.tile_bytes
        rows = [*_nearest(recipe, self._margins), 1][0]
        seen = self._margins.get((recipe.problem, rows), {})
        own = self._own_margins.get(recipe, {})
        growth = _hoped_growth(recipe.rows / rows)
        unseen = min(seen.values(), default=0)
        free = self.caution.margin.tile_share * self.options.system.tile_bytes
        return {role: free + max(least, seen.get(role, unseen) * growth, own.get(role, 0)) for role in ROLES}


def _hoped_growth(factor: float) -> float:
    return factor ** (_POWER_UP if factor > 1 else _POWER_DOWN)


def _nearest(recipe: Recipe, known: Collection[tuple[Problem, int]]) -> list[int]:
    """The known sizes of the recipe's model, the most like its own first."""
    sizes = (rows for problem, rows in known if problem is recipe.problem)
    return sorted(sizes, key=lambda rows: abs(math.log(rows / recipe.rows)))
