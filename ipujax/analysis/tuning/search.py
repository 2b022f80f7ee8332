"""Best first: whatever now looks fastest is made one step more certain.

A guess at a size not yet seen gets a trace. Any other guess gets drafts, tightened until one fits. A
draft gets a real report, and only those are returned. Each plan corrects the remaining guesses. While
the budget lasts, further rounds give the guesses that lost more benefit of the doubt.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ipujax.analysis.tuning import space
from ipujax.analysis.tuning.budget import Budget
from ipujax.analysis.tuning.forecast import Forecast, Guess
from ipujax.analysis.tuning.frugal import last_resort
from ipujax.analysis.tuning.problem import Problem
from ipujax.analysis.tuning.results import Configuration, describe, reported
from ipujax.analysis.tuning.space import Recipe
from ipujax.analysis.tuning.trials import (
    Trial,
    code_bytes_per_parameter,
    draft_plan,
    first_proportions,
    needed,
    trial_of,
)
from ipujax.hardware import System
from ipujax.plan import Plan
from ipujax.report.units import throughput

_FIRST_ROWS = 8
_HOPES = 0.97, 0.9, 0.8  # in each round, a guess is tried if it would win in this share of its time


class Search:
    """The search on one system. The forecast and the budget may be shared with those on others."""

    def __init__(
        self,
        problems: Sequence[Problem],
        system: System,
        fixed: Mapping[str, Any],
        forecast: Forecast,
        budget: Budget,
        keep: int,
    ) -> None:
        self.system = system
        self.fixed = fixed
        self.forecast = forecast
        self.caution = forecast.caution
        self.budget = budget
        self.keep = keep
        self.options = dataclasses.replace(forecast.options, system=system)
        self.recipes = space.recipes(problems, system, fixed, self.options.shards)
        self._found: dict[object, Configuration] = {}  # the best of each family
        self._confirmed: list[Trial] = []
        self._waiting: list[Trial] = []  # drafts that fit
        self._tried: set[object] = set()
        self._drafts: dict[object, Plan] = {}
        self._wants_winners = False  # after the first round, nothing less is worth the effort
        self._least_error = 1.0  # true over estimated time

    def run(self) -> list[Configuration]:
        """Configurations that fit, with their weights on the chip."""
        for problem in dict.fromkeys(recipe.problem for recipe in self.recipes):
            self._start(problem)
        for hope in _HOPES:
            self._wants_winners = hope < _HOPES[0]
            if not self.budget.is_cheap:  # hope no further than estimates have yet been wrong
                hope = max(hope, _HOPES[0] * self._least_error)
            while self._step(hope):
                pass
            self.forecast.relax()
        return list(self._found.values())

    def run_frugally(self, stream_weights: bool, is_largest: bool) -> list[Configuration]:
        """Configurations that fit, or else the one that came closest."""
        # If markers need more IPUs than the largest system has, the planner's refusal says so best.
        if not self.recipes or not (is_largest or self._has_enough_ipus()):
            return []
        closest = last_resort(self.recipes, self._attempt, self.caution, stream_weights)
        return [closest] if closest else list(self._found.values())

    def _start(self, problem: Problem) -> None:
        """Draft at a middling size first. Until a plan has shown the margins, huge sizes look best."""
        own = [recipe for recipe in self.recipes if recipe.problem is problem]
        first = min(own, key=lambda recipe: abs(math.log(recipe.rows / _FIRST_ROWS)))
        if not self.forecast.is_traced(first) and self._allows("trace", *["report"] * bool(self._waiting)):
            self._trace(first)
        if not self.forecast.is_traced(first):
            self.recipes = [recipe for recipe in self.recipes if recipe.problem is not problem]
            return
        self.budget.fit_to(self.forecast.surveys[problem, first.rows].nodes)
        if guess := self._best_guess([recipe for recipe in own if recipe.rows == first.rows], 1):
            self._draft(guess)

    def _step(self, hope: float) -> bool:
        self._waiting = [
            trial for trial in self._waiting if trial.seconds < self._bar(trial.guess.recipe, self._confirmed)
        ]
        draft = min(self._waiting, key=lambda trial: trial.seconds, default=None)
        can_trace = self._can_explore("trace", "draft")
        open_ = [recipe for recipe in self.recipes if can_trace or self.forecast.is_traced(recipe)]
        guess = self._best_guess(open_, hope) if can_trace or self._can_explore("draft") else None
        if guess and not (draft and draft.seconds <= guess.seconds * hope):
            if self.forecast.is_traced(guess.recipe):
                self._draft(guess)
            elif self._can_explore("trace", "draft"):
                self._trace(guess.recipe)
        elif draft and self.budget.allows("report", is_needed=len(self._found) < self.keep):
            self._waiting = [trial for trial in self._waiting if trial is not draft]
            self._confirm(draft)
        else:
            return False
        return True

    def _has_enough_ipus(self) -> bool:
        ipus = max(survey.least_ipus for survey in self.forecast.surveys.values())
        ipus *= self.forecast.mesh_ipus
        return ipus * min(recipe.batching.replicas for recipe in self.recipes) <= self.system.ipus

    def _allows(self, *steps: str) -> bool:
        return self.budget.allows(*steps, is_needed=not self._found)

    def _can_explore(self, *steps: str) -> bool:
        """Leave enough for a report on the best draft."""
        return self.budget.allows(*steps, "report")

    def _bar(self, recipe: Recipe, trials: Sequence[Trial]) -> float:
        """The time to beat: that of its own family, and of the last family that would be kept."""
        best: dict[object, float] = {}
        for trial in sorted(trials, key=lambda trial: -trial.seconds):
            best[trial.guess.recipe.family] = trial.seconds
        return min([best.get(recipe.family, math.inf), *sorted(best.values())[self.keep - 1 :]])

    def _best_guess(self, recipes: Sequence[Recipe], hope: float) -> Guess | None:
        best = None
        trials = self._confirmed + self._waiting
        best_seconds = min((t.seconds / hope for t in trials if self._wants_winners), default=math.inf)
        bounds = self.forecast.least_seconds(recipes, self.system)
        for recipe in sorted(recipes, key=bounds.__getitem__):
            if bounds[recipe] >= best_seconds:
                break
            if bounds[recipe] >= (bar := min(self._bar(recipe, trials) / hope, best_seconds)):
                continue
            if not self.budget.allows("report", is_needed=True):  # on a large Pod, even guesses take a while
                return None
            guess = next(
                (g for g in self.forecast.guesses(recipe, self.system) if self._is_new(g, trials)), None
            )
            if guess and guess.seconds < bar:
                best = guess
                best_seconds = guess.seconds
        return best

    def _is_new(self, guess: Guess, trials: Sequence[Trial]) -> bool:
        """Not if it has been tried, or only saves memory for a split that had all the room it wanted."""
        return _identity(guess) not in self._tried and not any(
            trial.guess.seconds <= guess.seconds
            and min(trial.proportions) >= max(first_proportions(guess, self.options))
            and trial.guess.recipe.family == guess.recipe.family
            and trial.guess.recipe.problem is guess.recipe.problem
            and trial.guess.split.stages == guess.split.stages
            for trial in trials
        )

    def _trace(self, recipe: Recipe) -> None:
        self.budget.say(f"trace   {describe(recipe, self.options.shards)}")
        with self.budget.spending("trace"):
            self.forecast.trace(recipe.problem, recipe.rows)

    def _draft(self, guess: Guess) -> None:
        def plan(proportions: tuple[float, ...]) -> Plan | None:
            key = _draft_key(guess, proportions)
            is_new = opens_checkpoint and proportions is first
            step = "draft of a new gradient" if is_new else "draft"
            if key not in self._drafts and self._can_explore(step):
                with self.budget.spending(step):
                    self._drafts[key] = draft_plan(guess, proportions, self.options)
            return self._drafts.get(key)

        self._tried.add(_identity(guess))
        first = first_proportions(guess, self.options)
        micro_batch = guess.recipe.problem.traced(guess.recipe.rows)[0]
        opens_checkpoint = guess.split.stages != self.options.stages and bool(
            micro_batch.top_level(guess.split.stages, 1).checkpoints
        )
        bar = self._bar(guess.recipe, self._confirmed + self._waiting)
        trial = self._tightened(guess, plan, first, bar, is_draft=True)
        if trial:
            self._least_error = min(self._least_error, trial.seconds / (guess.seconds or 1))
            rate = f"about {throughput(guess.recipe.problem.batch_size / trial.seconds)}"
            verdict = rate if trial.fits else "too slow" if trial.seconds >= bar else "too full"
            layout = describe(guess.recipe, self.options.shards, len(trial.used))
            self.budget.say(f"draft   {layout}: {verdict}")
            self._waiting += [trial] * trial.fits

    def _confirm(self, draft: Trial) -> None:
        guess = draft.guess
        tried = []

        def plan(proportions: tuple[float, ...]) -> Plan | None:
            if tried and not self.budget.allows("report", is_needed=not self._found):
                return None
            proportion = proportions[0] if len(set(proportions)) == 1 else proportions
            has_one_ipu = self.system.ipus // guess.recipe.batching.replicas // self.forecast.mesh_ipus == 1
            stages = self.options.stages if has_one_ipu else guess.split.stages
            tried.append(self._report(guess.recipe, "report", stages, proportion))
            return tried[-1].report.plan

        self._tightened(guess, plan, draft.proportions, math.inf, is_draft=False)
        self.forecast.update_code_bytes = code_bytes_per_parameter(tried[0].report.plan)
        if self.caution.accepts(report := tried[-1].report):
            self._confirmed.append(
                draft._replace(seconds=report.step_seconds, proportions=report.plan.proportions)
            )
        update_seconds = tried[0].report.step_seconds - self._draft_of(draft).step_seconds()
        self.forecast.learn_update(guess, update_seconds)
        self._waiting = [
            trial._replace(seconds=trial_of(self._draft_of(trial), trial.guess, self.forecast).seconds)
            for trial in self._waiting
        ]

    def _draft_of(self, trial: Trial) -> Plan:
        return self._drafts[_draft_key(trial.guess, trial.proportions)]

    def _tightened(
        self,
        guess: Guess,
        plan: Callable[[tuple[float, ...]], Plan | None],
        first: tuple[float, ...],
        bar: float,
        is_draft: bool,
    ) -> Trial | None:
        """Tighten until the plan fits, cannot fit, or is slower than `bar`."""
        trials = []
        proportions = first
        can_tighten = self.options.memory_proportion is None
        while proportions and (planned := plan(proportions)):
            trials.append(trial := trial_of(planned, guess, self.forecast))
            if not trial.fits and trial.used.max() <= 1:
                self.caution.refuse(trial.seconds)
            proportions = trial.tighter() if can_tighten and not trial.fits and trial.seconds < bar else None
        if trials and (is_draft or not trials[-1].fits):
            needed_bytes = needed(trials, can_tighten) * self.system.tile_bytes
            self.forecast.learn(guess, needed_bytes, shared=is_draft)
        return trials[-1] if trials else None

    def _report(self, recipe: Recipe, step: str, stages: Any, proportion: Any) -> Configuration:
        options = dataclasses.replace(self.options, stages=stages, memory_proportion=proportion)
        found = reported(recipe, options, self.budget, self.caution, step)
        report = found.report
        best = self._found.get(recipe.family)
        if self.caution.accepts(report) and (best is None or report.step_seconds < best.report.step_seconds):
            self._found[recipe.family] = found
        return found

    def _attempt(self, recipe: Recipe, proportion: float | None) -> Configuration | None:
        """A report with the planner's own split."""
        if not self._allows("automatic split"):
            return None
        if not self._found:  # the search has spent its effort, and the last resort starts afresh
            self.budget.effort = 0.0
        given = self.options.memory_proportion
        return self._report(
            recipe, "automatic split", self.options.stages, proportion if given is None else given
        )


def _draft_key(guess: Guess, proportions: tuple[float, ...]) -> object:
    """Only the update knows about offloading."""
    return guess.recipe._replace(offload=None), guess.split.stages, proportions


def _identity(guess: Guess) -> object:
    """Schedule and recomputation mean nothing to a single stage."""
    recipe = guess.recipe
    is_whole = guess.split.stages == ()
    return (recipe.problem, recipe.family, recipe.offload) if is_whole else (recipe, guess.split.stages)
