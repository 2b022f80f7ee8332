"""Make a plan fit: first by the cuts, then by tighter memory proportions, and last by Streaming Memory."""

import collections
from collections.abc import Hashable, Mapping
from typing import NamedTuple

import numpy as np

from ipujax.options import PROPORTIONS
from ipujax.plan.jobs.job import Cuts, Job
from ipujax.plan.offload.groups import more_to_stream
from ipujax.plan.passes import Decisions, run_passes
from ipujax.plan.plan import Plan
from ipujax.plan.ports import OPTIMIZER_STATE
from ipujax.plan.stages.splitter import PRICE_OF_AN_IPU, ROLES, Estimate, Setting, best_cuts, role_of

FIRST_MARGIN = 0.03  # of a tile, for what the splitter's table misses, until a plan shows more
# These are fixed steps, and not any number, so that plans share their searches for each operation's split.
_FINE_PROPORTIONS = 0.45, 0.35, 0.3, 0.25, 0.2, 0.15, 0.1, 0.07, 0.05, PROPORTIONS[-1]
_ATTEMPTS = 4  # for each number of IPUs while plans are cheap, and in all after that
# Effort is counted in planned supersteps.
_CHEAP_EFFORT = 5000
_EFFORT_OF_AN_ATTEMPT = 150  # for its traces and searches
# While plans are cheap: how much too slow, or by what share of a tile too full, an estimate may be.
_DOUBT = 0.15

StageIpus = tuple[int, ...]


class Attempt(NamedTuple):
    """An attempt is a plan with the decisions that gave it."""

    decisions: Decisions
    plan: Plan

    @property
    def excess_bytes(self) -> int:
        return int(self.plan.shortfall_bytes(self.plan.options.memory_margin).max())

    @property
    def rank(self) -> tuple[int, float]:
        """A key that sorts the best attempt first."""
        return max(self.excess_bytes, 0), self.plan.step_seconds() * PRICE_OF_AN_IPU**self.plan.memory.ipus


def fitted(job: Job) -> Plan:
    """Find a plan that fits, or else the nearest. Optimizer state leaves the chip before any weight does."""
    options = job.options
    job.require_meshes(1)
    state = frozenset({OPTIMIZER_STATE})
    best = _with_best_cuts(job, state if options.offload == "optimizer" else frozenset())
    if options.offload != "auto" or not job.can_offload_more:
        return best.plan
    if job.update and best.excess_bytes > 0:
        best = _with_best_cuts(job, state)
    if job.stacks_gradients and best.excess_bytes > 0:
        best = _tightened(job, best.decisions._replace(unrolls_scans=True))
    partition = job.partition(best.decisions.cuts, best.decisions.unrolls_scans)
    tiles = options.system.tiles
    while more := more_to_stream(
        partition, best.decisions.streamed, best.plan.shortfall_bytes(options.memory_margin), tiles
    ):
        best = _tightened(job, best.decisions._replace(streamed=best.decisions.streamed | more))
    return best.plan


def _with_best_cuts(job: Job, streamed: frozenset[Hashable]) -> Attempt:
    stages = job.options.stages
    if job.is_marked and stages != "auto":
        raise ValueError("stages: the function has markers of its own; remove them, or use stages='auto'")
    if job.is_marked:
        return _tightened(job, Decisions(None, streamed=streamed))
    if stages != "auto":
        return _tightened(job, Decisions(job.cuts_at(stages), streamed=streamed))
    if cuts := job.fixed_cuts:
        return _tightened(job, Decisions(cuts, streamed=streamed))
    return _CutSearch(job, streamed).best()


def _tightened(job: Job, decisions: Decisions) -> Attempt:
    """Lower the memory proportion of each IPU that lacks its margin.

    If no plan keeps the margin, give the first that fits without it, or else the first.
    """
    plans = [run_passes(job, decisions)]
    while job.options.memory_proportion is None and (proportions := _tighter(plans[-1])):
        plans.append(run_passes(job, decisions._replace(proportions=proportions)))
    attempts = [Attempt(decisions, plan) for plan in plans]
    if attempts[-1].excess_bytes <= 0:
        return attempts[-1]
    return next((each for each in attempts if each.plan.excess_bytes.max() <= 0), attempts[0])


def _tighter(plan: Plan) -> tuple[float, ...] | None:
    """Choose the next memory proportions for a plan that lacks memory, or return None if none would help.

    Without a margin they are halved, which tends to leave some slack. With one, they take all it allows.
    """
    margin, tile_bytes = plan.options.memory_margin, plan.system.tile_bytes
    is_short = plan.shortfall_bytes(margin) > 0
    # Temporaries are the most that tightening can win back.
    if not is_short.any() or (bytes_without_temporaries(plan) > tile_bytes).any():
        return None
    current = np.array(plan.proportions)
    steps, most = PROPORTIONS, current
    if margin:
        steps, most = _FINE_PROPORTIONS, plan.affordable_temporary_bytes(margin) / tile_bytes
        most[plan.memory.peak_temporary_bytes > current * tile_bytes] = 0  # already as small as they get
        if plan.fits and (most[is_short] < steps[-1]).any():
            return None
    lower = [
        next((step for step in steps if step < own and step <= limit), steps[-1])
        for own, limit in zip(current, most)
    ]
    proportions = tuple(np.where(is_short, lower, current).tolist())
    return None if proportions == plan.proportions else proportions


def bytes_without_temporaries(plan: Plan) -> np.ndarray:
    """Count what each IPU's fullest tile would hold if no operation needed temporaries."""
    return plan.memory.without("temporaries").peak_bytes.max(1)


class _CutSearch:
    """This plans the splitter's proposals, the most promising first, and learns from each overflow.

    While plans are cheap, each number of IPUs learns on its own and is tried unless it clearly loses. What
    a system finds, a larger one then finds too. After that all learn together, and the first fit wins.
    """

    def __init__(self, job: Job, streamed: frozenset[Hashable]) -> None:
        self.job = job
        self.streamed = streamed
        self.tried: dict[Cuts, Attempt] = {}
        self.effort = 0
        self.costly_attempts = 0
        self.least_error = 1.0  # true over estimated time

    def best(self) -> Attempt:
        job = self.job
        if job.most_ipus == 1 or job.prefers_one_ipu:
            whole = self._attempt(Cuts())
            if job.most_ipus == 1 or whole.excess_bytes <= 0:
                return whole
        if len(job.costs) > 1:
            self._try_proposals()
        return min(self.tried.values() or [self._attempt(Cuts())], key=lambda attempt: attempt.rank)

    @property
    def _is_cheap(self) -> bool:
        return self.effort < _CHEAP_EFFORT

    def _attempt(self, cuts: Cuts) -> Attempt:
        if cuts not in self.tried:
            attempt = self.tried[cuts] = _tightened(self.job, Decisions(cuts, streamed=self.streamed))
            self.effort += _EFFORT_OF_AN_ATTEMPT + sum(each.program.length for each in attempt.plan.sections)
            if not self._is_cheap:
                self.costly_attempts += 1
        return self.tried[cuts]

    def _try_proposals(self) -> None:
        job = self.job
        rates = job.update and job.update.rates._replace(is_streamed=OPTIMIZER_STATE in self.streamed)
        margins = dict.fromkeys(ROLES, FIRST_MARGIN * job.options.system.tile_bytes)
        first = Setting(job.options, margins, rates, job.meshing.ipus)
        proposals = self._proposals(first, job.most_ipus)
        settings = dict.fromkeys(proposals, first)
        failures = collections.Counter[StageIpus]()
        while proposals and self.costly_attempts < _ATTEMPTS:
            ipus = min(proposals, key=lambda ipus: _rank(proposals[ipus]))
            proposal = proposals.pop(ipus)
            cuts = Cuts(tuple(job.costs.cut_points[cut] for cut in proposal.cuts), ipus)
            is_repeated = failures[ipus] and cuts in self.tried
            if is_repeated or not self._is_worth_planning(proposal):
                continue
            plan = self._attempt(cuts).plan
            if self.tried[cuts].excess_bytes <= 0:
                self.least_error = min(self.least_error, plan.step_seconds() / (proposal.seconds or 1))
                continue
            failures[ipus] += 1
            raised = raised_margins(settings[ipus].margin_bytes, proposal, plan)
            settings[ipus] = first._replace(margin_bytes=raised)
            if not self._is_cheap:
                settings = dict.fromkeys(settings, settings[ipus])
                proposals = self._proposals(settings[ipus], job.most_ipus)
            elif failures[ipus] < _ATTEMPTS:
                proposals[ipus] = self._proposals(settings[ipus], proposal.ipus)[ipus]

    def _proposals(self, setting: Setting, most_ipus: int) -> dict[StageIpus, Estimate]:
        costs = self.job.costs
        estimates = best_cuts(costs, setting, most_ipus)
        if costs.tail:
            estimates += best_cuts(costs, setting, most_ipus, with_tail=True)
        return {estimate.stage_ipus: estimate for estimate in estimates}

    def _is_worth_planning(self, proposal: Estimate) -> bool:
        fitting = [
            attempt.plan.step_seconds() for attempt in self.tried.values() if attempt.excess_bytes <= 0
        ]
        if not fitting and self.tried.keys() <= {Cuts()}:  # if only to say how far it is from fitting
            return True
        if not self._is_cheap:
            return proposal.fits and not fitting
        least_seconds = (proposal.seconds - proposal.tightening_seconds) * self.least_error * (1 - _DOUBT)
        could_fit = max(proposal.excess_bytes) <= _DOUBT * self.job.options.system.tile_bytes
        return could_fit and least_seconds < min(fitting, default=np.inf)


def _rank(proposal: Estimate) -> tuple[float, float]:
    return max(*proposal.excess_bytes, 0), proposal.seconds * PRICE_OF_AN_IPU**proposal.ipus


def raised_margins(margins: Mapping[str, float], proposal: Estimate, plan: Plan) -> dict[str, float]:
    """Raise the splitter's margins for IPUs like those that overflowed, enough to rule the proposal out."""
    margin = plan.options.memory_margin
    rigid_bytes = bytes_without_temporaries(plan)
    overflows = plan.shortfall_bytes(margin) > 0
    # If one could not have fitted anyhow, the others were not tightened, and may be innocent.
    guilty_bytes = min(rigid_bytes[overflows].max(initial=0), (1 - margin) * plan.system.tile_bytes)
    raised = dict(margins)
    for ipu in np.flatnonzero((overflows & (rigid_bytes >= guilty_bytes))[: proposal.ipus]):
        role = role_of(int(ipu), proposal.ipus)
        ruling_out = proposal.margin_bytes[ipu] - proposal.excess_bytes[ipu] + 1
        raised[role] = max(raised.get(role, 0), ruling_out, rigid_bytes[ipu] - proposal.held_bytes[ipu])
    return raised
