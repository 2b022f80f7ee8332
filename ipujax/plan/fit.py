"""Make a plan fit: first by the cuts, then by tighter memory proportions, and last by Streaming Memory."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from ipujax.plan.assemble import assemble
from ipujax.plan.options import PROPORTIONS, require_ipus
from ipujax.plan.partition.costs import StageCosts
from ipujax.plan.partition.job import Cuts, Job, Partition
from ipujax.plan.partition.ports import OPTIMIZER_STATE
from ipujax.plan.partition.splitter import PRICE_OF_AN_IPU, ROLES, Estimate, Setting, best_cuts, role_of
from ipujax.plan.plan import Plan
from ipujax.plan.residency.tenants import more_to_stream

_FIRST_MARGIN = 0.03  # of a tile
_ATTEMPTS = 4  # for each number of IPUs while plans are cheap, and in all after that
_CHEAP_SUPERSTEPS = 4000  # planned in all
_DOUBT = (
    0.15  # while plans are cheap, an estimate may be this much too slow, or this share of a tile too full
)


class Decisions(NamedTuple):
    """With the memory proportions, these make one plan of a job."""

    cuts: Cuts | None  # None follows the function's markers
    streamed: frozenset[Hashable] = frozenset()
    streams_layers: bool = False


class Attempt(NamedTuple):
    decisions: Decisions
    partition: Partition
    plan: Plan

    @property
    def excess_bytes(self) -> int:
        return int(self.plan.excess_bytes.max())

    @property
    def rank(self) -> tuple[int, float]:
        """The best has the least."""
        return max(self.excess_bytes, 0), self.plan.step_seconds() * PRICE_OF_AN_IPU**self.partition.ipus


def fitted(job: Job) -> Plan:
    """A plan that fits, or else the nearest. Optimizer state leaves the chip before any weight does."""
    options = job.options
    require_ipus(job.batching.replicas, options.system, f"replicas={job.batching.replicas}")
    search = _CutSearch(job)
    state = frozenset({OPTIMIZER_STATE})
    best = search.best(state if options.offload == "optimizer" else frozenset())
    if options.offload != "auto" or best.plan.fits:
        return best.plan
    if job.update and (best := search.best(state)).plan.fits:
        return best.plan
    while more := more_to_stream(
        best.partition, best.decisions.streamed, best.plan.excess_bytes, options.system.tiles
    ):
        best = tightened(
            job, Decisions(best.decisions.cuts, best.decisions.streamed | more, streams_layers=True)
        )
    return best.plan


def tightened(job: Job, decisions: Decisions) -> Attempt:
    """Lower the memory proportion of each IPU that overflows. If nothing fits, give the first plan."""
    options, replicas = job.options, job.batching.replicas
    partition = job.partition(decisions.cuts, decisions.streams_layers)
    ipus = partition.ipus
    why = (
        f"{replicas} replicas of {ipus} IPUs"
        if replicas > 1
        else f"the function is placed on IPUs 0 to {ipus - 1}"
    )
    require_ipus(ipus * replicas, options.system, why)
    proportions = np.array(options.proportions(ipus))
    first = latest = assemble(job, partition, decisions.streamed, tuple(proportions.tolist()))
    for proportion in PROPORTIONS[1:] if options.memory_proportion is None else ():
        overflows = latest.excess_bytes > 0
        # Temporaries are the most that tightening can win back.
        if not overflows.any() or (_bytes_without_temporaries(latest) > options.system.tile_bytes).any():
            break
        proportions = np.where(overflows, proportion, proportions)
        latest = assemble(job, partition, decisions.streamed, tuple(proportions.tolist()))
    return Attempt(decisions, partition, latest if latest.excess_bytes.max() <= 0 else first)


def _bytes_without_temporaries(plan: Plan) -> np.ndarray:
    """On each IPU's fullest tile."""
    return plan.memory.without("temporaries").peak_bytes.max(1)


class _CutSearch:
    """Plans the splitter's proposals in earnest, the most promising first, and learns from each overflow.

    While plans are cheap, each number of IPUs learns on its own and is tried unless it clearly loses. What
    a system finds, a larger one then finds too. After that all learn together, and the first fit wins.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self._costs: StageCosts | None = None
        self._supersteps = 0

    def best(self, streamed: frozenset[Hashable]) -> Attempt:
        job, stages = self.job, self.job.options.stages
        if job.is_marked:
            if stages != "auto":
                raise ValueError(
                    "stages: the function has markers of its own; remove them, or use stages='auto'"
                )
            return tightened(job, Decisions(None, streamed))
        if stages != "auto":
            return tightened(job, Decisions(job.cuts_at(stages), streamed))
        tried: dict[Cuts, Attempt] = {}
        if job.most_ipus == 1 or job.prefers_one_ipu:
            whole = tried[Cuts()] = tightened(job, Decisions(Cuts(), streamed))
            if job.most_ipus == 1 or whole.excess_bytes <= 0:
                return whole
        self._costs = self._costs or job.costs()
        if len(self._costs) > 1:
            self._search(self._costs, streamed, tried)
        return (
            min(tried.values(), key=lambda each: each.rank)
            if tried
            else tightened(job, Decisions(Cuts(), streamed))
        )

    def _search(self, costs: StageCosts, streamed: frozenset[Hashable], tried: dict[Cuts, Attempt]) -> None:
        job, tile_bytes = self.job, self.job.options.system.tile_bytes
        rates = job.update and job.update.rates._replace(is_streamed=OPTIMIZER_STATE in streamed)
        shared = Setting(
            job.options.system, job.batching, dict.fromkeys(ROLES, _FIRST_MARGIN * tile_bytes), rates
        )
        proposals = _proposals(costs, shared, job.most_ipus)
        settings = dict.fromkeys(proposals, shared)
        failures = dict.fromkeys(proposals, 0)
        costly_attempts = 0
        least_error = 1.0  # true over estimated time
        while proposals and costly_attempts < _ATTEMPTS:
            is_cheap = self._supersteps < _CHEAP_SUPERSTEPS
            kind = min(proposals, key=lambda kind: _rank(proposals[kind]))
            proposal = proposals.pop(kind)
            fitting = [each.plan.step_seconds() for each in tried.values() if each.excess_bytes <= 0]
            if fitting and not is_cheap:
                return
            hoped_seconds = (proposal.seconds - proposal.tightening_seconds) * least_error * (1 - _DOUBT)
            could_win = hoped_seconds < min(fitting, default=np.inf)
            could_fit = max(proposal.excess_bytes) <= _DOUBT * tile_bytes * is_cheap
            is_first_split = not tried.keys() - {Cuts()} and not fitting  # to say how far it is from fitting
            if not (could_win and could_fit) and not is_first_split:
                continue

            cuts = Cuts(tuple(costs.places[cut] for cut in proposal.cuts), proposal.stage_ipus)
            if cuts not in tried:
                tried[cuts] = tightened(job, Decisions(cuts, streamed))
                self._supersteps += sum(section.program.length for section in tried[cuts].plan.sections)
                costly_attempts += self._supersteps >= _CHEAP_SUPERSTEPS
            elif failures[kind]:  # it has nothing new to propose
                continue
            plan = tried[cuts].plan
            if plan.excess_bytes.max() <= 0:
                least_error = min(least_error, plan.step_seconds() / (proposal.seconds or 1))
                continue
            failures[kind] += 1
            settings[kind] = _after_overflow(settings[kind], proposal, plan)
            if self._supersteps >= _CHEAP_SUPERSTEPS:
                settings = dict.fromkeys(settings, settings[kind])
                proposals = _proposals(costs, settings[kind], job.most_ipus)
            elif failures[kind] < _ATTEMPTS:
                proposals[kind] = _proposals(costs, settings[kind], proposal.ipus)[kind]


def _proposals(costs: StageCosts, setting: Setting, most_ipus: int) -> dict[tuple[int, ...], Estimate]:
    """By the IPUs of their stages."""
    tails = (False, True) if costs.tail else (False,)
    return {
        each.stage_ipus: each
        for with_tail in tails
        for each in best_cuts(costs, setting, most_ipus, with_tail)
    }


def _rank(proposal: Estimate) -> tuple[float, float]:
    return max(*proposal.excess_bytes, 0), proposal.seconds * PRICE_OF_AN_IPU**proposal.ipus


def _after_overflow(setting: Setting, proposal: Estimate, plan: Plan) -> Setting:
    """Leave more room on IPUs like those that overflowed: at least enough to rule this proposal out."""
    tile_bytes = setting.system.tile_bytes
    rigid_bytes = _bytes_without_temporaries(plan)
    overflows = plan.excess_bytes > 0
    # If one could not have fitted anyhow, the others were not tightened, and may be innocent.
    is_culprit = overflows & (rigid_bytes >= min(rigid_bytes[overflows].max(), tile_bytes))
    margins = dict(setting.margin_bytes)
    for ipu in np.flatnonzero(is_culprit[: proposal.ipus]):
        role = role_of(int(ipu), proposal.ipus)
        ruling_out = setting.margin_bytes[role] - proposal.excess_bytes[ipu] + 1
        margins[role] = max(margins[role], ruling_out, rigid_bytes[ipu] - proposal.held_bytes[ipu])
    return setting._replace(margin_bytes=margins)
