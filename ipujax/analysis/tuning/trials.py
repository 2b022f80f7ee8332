"""Try a split: plan it, see how full each IPU is, and choose tighter memory proportions if one overflows.

A *draft* is a real plan of every stage, without the update. It only steers the search, so it is not verified.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ipujax.analysis.tuning.caution import PROPORTIONS, Caution
from ipujax.analysis.tuning.forecast import Forecast, Guess
from ipujax.analysis.tuning.survey import followed_mesh
from ipujax.options import Options
from ipujax.plan import Plan
from ipujax.plan.fit import fitted
from ipujax.plan.jobs.pipeline import PipelineJob
from ipujax.plan.tiles.memory import code_buffers

_HOPED_ROOM = 0.1  # a first trial errs on the loose side, since trials only ever tighten


class Trial(NamedTuple):
    seconds: float
    guess: Guess
    proportions: tuple[float, ...]
    # Shares of each IPU's fullest tile, at its fullest moment.
    used: np.ndarray
    temporaries: np.ndarray
    caution: Caution

    @property
    def excess(self) -> np.ndarray:
        return self.caution.margin.excess(self.used, self.temporaries)

    @property
    def fits(self) -> bool:
        return bool(self.excess.max() <= 0)

    @property
    def affordable(self) -> np.ndarray:
        return self.caution.margin.affordable(self.used, self.temporaries)

    def tighter(self) -> tuple[float, ...] | None:
        """The loosest proportions that might fit, if there are any."""
        if self.is_stuck().any():
            return None
        return tuple(
            given if excess <= 0 else max(p for p in PROPORTIONS if p <= affordable)
            for given, excess, affordable in zip(self.proportions, self.excess, self.affordable)
        )

    def is_stuck(self) -> np.ndarray:
        is_rigid = self.temporaries > self.proportions  # this operation cannot keep to its bound
        return (self.excess > 0) & (is_rigid | (self.affordable < PROPORTIONS[-1]))


def needed(trials: Sequence[Trial], can_tighten: bool) -> np.ndarray:
    """The share of a tile that each IPU of a split needs, without the temporaries that could shrink."""
    least = np.min([trial.used - trial.temporaries for trial in trials], 0)
    is_stuck = trials[-1].is_stuck() if can_tighten else trials[-1].excess > 0
    return np.where(is_stuck, np.maximum(least, 1.001 - trials[-1].caution.margin.tile_share), least)


def first_proportions(guess: Guess, options: Options) -> tuple[float, ...]:
    if options.memory_proportion is not None:
        return options.proportions(len(guess.split.room))
    return tuple(min(p for p in PROPORTIONS if p >= min(room + _HOPED_ROOM, 1)) for room in guess.split.room)


def draft_plan(guess: Guess, proportions: tuple[float, ...], options: Options) -> Plan:
    recipe = guess.recipe
    options = dataclasses.replace(options, stages=guess.split.stages, memory_proportion=proportions)
    function, _ = recipe.problem.traced(recipe.rows)
    mesh = followed_mesh(function, options.system)
    job = PipelineJob(function, None, recipe.batching.on(options), recipe.rows, mesh)
    job.is_training = True
    return fitted(job)


def code_bytes_per_parameter(plan: Plan) -> float:
    """What the update's code takes of a tile, on average."""
    assert plan.pipeline is not None
    tiles = plan.system.tiles
    with_update, without = (
        sum(
            buffer.tile_bytes * buffer.tiles * len(buffer.placement)
            for buffer in buffers
            if buffer.category == "code"
        )
        for buffers in (plan.memory.buffers, code_buffers((slot.program for slot in plan.tasks), tiles))
    )
    return (with_update - without) / tiles / max(1, len(plan.pipeline.parts))


def trial_of(plan: Plan, guess: Guess, forecast: Forecast) -> Trial:
    """What a plan shows. A draft is given estimates of the update's time and memory."""
    pipeline = plan.pipeline
    memory = plan.memory
    system = plan.system
    assert pipeline is not None
    seconds = float(plan.step_seconds())
    used = memory.peak_bytes.max(1).astype(float)
    if plan.update is None:
        seconds += forecast.update_seconds(guess.recipe, guess.split)
        homes = pipeline.homes()
        sizes = np.array([pipeline.values[port].nbytes for port in homes])
        unseen = sizes * guess.recipe.held_state_ratio / system.tiles + forecast.update_code_bytes
        used += np.bincount(np.array(list(homes.values()), int), unseen, memory.ipus)
    return Trial(
        seconds=seconds,
        guess=guess,
        proportions=plan.proportions,
        used=used / system.tile_bytes,
        temporaries=memory.peak_temporary_bytes / system.tile_bytes,
        caution=forecast.caution,
    )
