"""The evaluator: it makes the real report on each candidate that a strategy yields, and keeps the score."""

import dataclasses
import math
from collections.abc import Iterable

from ipujax.analysis.tuning.budget import SearchBudget, SearchStep
from ipujax.analysis.tuning.estimator import Estimator
from ipujax.analysis.tuning.problem import Goal, Rank
from ipujax.analysis.tuning.results import Configuration, searched_model_keys
from ipujax.analysis.tuning.space import SEARCHED, Candidate
from ipujax.options import Options
from ipujax.report import Report, settings
from ipujax.report.units import throughput

UNBEATEN: Rank = (math.inf,)


def evaluate(candidate: Candidate, pins_proportions: bool = False) -> Configuration:
    """Plan a candidate as the user's own call would, and return its keywords with its report.

    Where the memory proportions are all that the planner chooses, pinning them gives the same plan without
    its search, and so without its margin.
    """
    problem, _, options, _ = candidate
    taken = Options.names(problem.transform)
    chosen = {name: getattr(options, name) for name in ("system", *SEARCHED) if name in taken}
    margin = {"memory_margin": options.memory_margin}
    report = problem.report({**problem.keywords, **chosen, **margin}, candidate.batch_size)
    if pins_proportions:
        proportions = report.plan.proportions
        chosen["memory_proportion"] = proportions[0] if len(set(proportions)) == 1 else proportions
        own_margin = problem.keywords.get("memory_margin", Options.memory_margin)
        pinned = options.replace(memory_proportion=chosen["memory_proportion"], memory_margin=own_margin)
        report = Report(dataclasses.replace(report.plan, options=pinned))
    else:
        chosen |= margin
    sized = {} if problem.is_training else {"batch_size": candidate.batch_size}
    config = problem.config and problem.config.replace(**settings.plain(chosen), **sized)
    return Configuration({**problem.keywords, **chosen}, report, config, problem.precision)


class Evaluator:
    """The results on one system. The estimator and the budget may be shared with searches on others."""

    def __init__(self, goal: Goal, keep: int, estimator: Estimator, budget: SearchBudget) -> None:
        self.goal = goal
        self.keep = keep
        self.estimator = estimator
        self.budget = budget
        self.results: dict[Candidate, Configuration] = {}
        self._ranks: dict[Candidate, Rank] = {}  # of those that fit with their margin

    def run(self, strategy: Iterable[Candidate], step: SearchStep = SearchStep.REPORT) -> None:
        """Evaluate a strategy's candidates in its order, until it ends or has used up its budget."""
        self.budget.effort = 0.0
        for candidate in strategy:
            if candidate in self.results:
                continue
            if not self.budget.allows(step):
                return
            with self.budget.spending(step):
                found = evaluate(candidate, pins_proportions=step is SearchStep.REPORT)
            self._record(candidate, found)

    def trace(self, candidate: Candidate) -> None:
        """Give the estimator the true costs of a candidate's size, unless it has them."""
        if not self.estimator.is_traced(candidate):
            self.budget.say(f"trace   {_describe_size(candidate)}")
            with self.budget.spending(SearchStep.TRACE):
                self.budget.scale_to(self.estimator.trace(candidate).equations)

    def rank(self, candidate: Candidate | None) -> Rank:
        """Return a candidate's rank, which is the worst unless it was evaluated and kept its margin."""
        return self._ranks.get(candidate, UNBEATEN) if candidate else UNBEATEN

    def accepts(self, candidate: Candidate) -> bool:
        return candidate in self._ranks

    def leaders(self) -> list[Candidate]:
        """List the best accepted candidate of each of the `keep` best families, the best first."""
        best: dict[object, Candidate] = {}
        for candidate in sorted(self._ranks, key=self.rank):
            best.setdefault(candidate.family, candidate)
        return list(best.values())[: self.keep]

    def fitting(self) -> list[Configuration]:
        """List the results that fit, whether or not they keep their margin."""
        return [each for each in self.results.values() if each.report.fits]

    @property
    def best(self) -> Candidate | None:
        return min(self._ranks, key=self.rank, default=None)

    def _record(self, candidate: Candidate, found: Configuration) -> None:
        options, report = candidate.options, found.report
        self.results[candidate] = found
        self.estimator.learn(candidate, dataclasses.replace(report.plan, options=options))
        if report.fits and report.plan.shortfall_bytes(options.memory_margin).max() <= 0:
            self._ranks[candidate] = self.goal.rank(found.point)
        words = [found.layout, *_model_switches(candidate), options.schedule]
        if options.recompute:
            words.append("recompute")
        if options.offload:
            words.append(f"offload {options.offload}")
        speed = f"{throughput(found.samples_per_second)}, " if report.fits else ""
        self.budget.say(f"report  {', '.join(words)}: {speed}{report.verdict}")


def _model_switches(candidate: Candidate) -> list[str]:
    return [key for key, is_on in searched_model_keys(candidate.problem.config).items() if is_on]


def _describe_size(candidate: Candidate) -> str:
    words = [f"micro-batch {candidate.rows}", *_model_switches(candidate)]
    if candidate.options.shards > 1:
        words.append(f"{candidate.options.shards} shards")
    return ", ".join(words)
