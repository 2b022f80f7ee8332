"""Make a plan fit: first by the cuts, then by tighter memory proportions, and last by Streaming Memory."""

import collections
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from ipujax.options import PROPORTIONS
from ipujax.plan.jobs.job import Cuts, Job
from ipujax.plan.offload.groups import more_to_stream
from ipujax.plan.passes import Decisions, run_passes
from ipujax.plan.plan import Plan
from ipujax.plan.ports import OPTIMIZER_STATE
from ipujax.plan.stages.splitter import PRICE_OF_AN_IPU, ROLES, Estimate, Setting, best_cuts, role_of

_FIRST_MARGIN = 0.03  # of a tile
_ATTEMPTS = 4  # for each number of IPUs while plans are cheap, and in all after that
# Effort is counted in planned supersteps.
_CHEAP_EFFORT = 5000
_EFFORT_OF_AN_ATTEMPT = 150  # for its traces and searches
_DOUBT = (
    0.15  # while plans are cheap: how much too slow, or by what share of a tile too full, an estimate may be
)

StageIpus = tuple[int, ...]


class Attempt(NamedTuple):
    decisions: Decisions
    plan: Plan

    @property
    def excess_bytes(self) -> int:
        return int(self.plan.shortfall_bytes(self.plan.options.memory_margin).max())

    @property
    def rank(self) -> tuple[int, float]:
        """The best has the least."""
        return max(self.excess_bytes, 0), self.plan.step_seconds() * PRICE_OF_AN_IPU**self.plan.memory.ipus


def fitted(job: Job) -> Plan:
    """A plan that fits, or else the nearest. Optimizer state leaves the chip before any weight does."""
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
    options = job.options
    plans = [run_passes(job, decisions)]
    for proportion in PROPORTIONS[1:] if options.memory_proportion is None else ():
        latest = plans[-1]
        is_short = latest.shortfall_bytes(options.memory_margin) > 0
        # Temporaries are the most that tightening can win back.
        if not is_short.any() or (_bytes_without_temporaries(latest) > options.system.tile_bytes).any():
            break
        proportions = tuple(np.where(is_short, proportion, latest.proportions).tolist())
        plans.append(run_passes(job, decisions._replace(proportions=proportions)))
    attempts = [Attempt(decisions, plan) for plan in plans]
    if attempts[-1].excess_bytes <= 0:
        return attempts[-1]
    return next((each for each in attempts if each.plan.excess_bytes.max() <= 0), attempts[0])


def _bytes_without_temporaries(plan: Plan) -> np.ndarray:
    """On each IPU's fullest tile."""
    return plan.memory.without("temporaries").peak_bytes.max(1)


class _CutSearch:
    """Plans the splitter's proposals in earnest, the most promising first, and learns from each overflow.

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
            self.costly_attempts += not self._is_cheap
        return self.tried[cuts]

    def _try_proposals(self) -> None:
        job = self.job
        rates = job.update and job.update.rates._replace(is_streamed=OPTIMIZER_STATE in self.streamed)
        margins = dict.fromkeys(
            ROLES, (_FIRST_MARGIN + job.options.memory_margin) * job.options.system.tile_bytes
        )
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
            settings[ipus] = _after_overflow(settings[ipus], proposal, plan)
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
        hoped_seconds = (proposal.seconds - proposal.tightening_seconds) * self.least_error * (1 - _DOUBT)
        could_fit = max(proposal.excess_bytes) <= _DOUBT * self.job.options.system.tile_bytes
        return could_fit and hoped_seconds < min(fitting, default=np.inf)


def _rank(proposal: Estimate) -> tuple[float, float]:
    return max(*proposal.excess_bytes, 0), proposal.seconds * PRICE_OF_AN_IPU**proposal.ipus


def _after_overflow(setting: Setting, proposal: Estimate, plan: Plan) -> Setting:
    """Leave more room on IPUs like those that overflowed: at least enough to rule this proposal out."""
    tile_bytes = setting.options.system.tile_bytes
    rigid_bytes = _bytes_without_temporaries(plan)
    overflows = plan.shortfall_bytes(setting.options.memory_margin) > 0
    # If one could not have fitted anyhow, the others were not tightened, and may be innocent.
    is_culprit = overflows & (rigid_bytes >= min(rigid_bytes[overflows].max(), tile_bytes))
    margins = dict(setting.margin_bytes)
    for ipu in np.flatnonzero(is_culprit[: proposal.ipus]):
        role = role_of(int(ipu), proposal.ipus)
        ruling_out = setting.margin_bytes[role] - proposal.excess_bytes[ipu] + 1
        margins[role] = max(margins[role], ruling_out, rigid_bytes[ipu] - proposal.held_bytes[ipu])
    return setting._replace(margin_bytes=margins)
