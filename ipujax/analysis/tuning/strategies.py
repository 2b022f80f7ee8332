"""Strategies: the orders in which candidates are tried.

A strategy is a generator. The evaluator has reported on each candidate by the time that it resumes. It may
ask for traces and estimates, but it plans nothing, keeps no results and knows nothing of memory.
"""

import collections
import itertools
import math
from collections.abc import Generator, Iterable, Iterator, Sequence

from ipujax.analysis.tuning.budget import SearchStep
from ipujax.analysis.tuning.estimator import Proposal
from ipujax.analysis.tuning.evaluator import UNBEATEN, Evaluator
from ipujax.analysis.tuning.problem import Point, Rank
from ipujax.analysis.tuning.space import Candidate, SearchSpace
from ipujax.options import PROPORTIONS

_FIRST_ROWS = 8
_OPTIMISM = 0.97, 0.9, 0.8  # in each round, a candidate is tried if it would win in this share of its time
_BISECTIONS = 3  # of the count of micro-batches
_FIRST_PHASED_SHARDS = 16  # Graphcore's choice for its decoders
_WORTH_GROWING = 1.03  # times the throughput: a micro-batch stops growing once that gains less

Climb = Generator[Candidate, None, Candidate | None]  # yields candidates, and returns the best that fits


def best_first(
    candidates: Sequence[Candidate], evaluator: Evaluator, optimism: float = 1, seeks_winner: bool = False
) -> Iterator[Candidate]:
    """Yield whichever proposal looks best, after tracing its size, until none could be among those kept."""
    estimator = evaluator.estimator
    while True:
        if not evaluator.budget.allows(SearchStep.TRACE, SearchStep.REPORT):
            candidates = list(filter(estimator.is_traced, candidates))
        best = _most_promising(candidates, evaluator, optimism, seeks_winner)
        if best is None:
            return
        if estimator.is_traced(best):
            yield best
        else:
            evaluator.trace(best)


def _most_promising(
    candidates: Sequence[Candidate], evaluator: Evaluator, optimism: float, seeks_winner: bool
) -> Candidate | None:
    """Run the splitter on candidates in the order of their bounds, until no later one can be the best.

    The winner comes with its split, unless its size is yet to be traced.
    """
    estimator = evaluator.estimator

    def rank(candidate: Candidate, point: Point) -> Rank:
        return evaluator.goal.rank(point.slowed(optimism * estimator.correction(candidate)))

    leaders = evaluator.leaders()
    family_ranks = {leader.family: evaluator.rank(leader) for leader in leaders}
    best, to_beat = None, UNBEATEN
    if leaders and (seeks_winner or len(leaders) == evaluator.keep):
        to_beat = evaluator.rank(leaders[0 if seeks_winner else -1])
    if leaders:  # more candidates that miss the limit on latency would tell nothing new
        to_beat = min(to_beat, max((1,), evaluator.rank(leaders[0])))
    bounds = [(rank(each, point), each) for each in candidates if (point := estimator.bound(each))]
    for bound, candidate in sorted(bounds, key=lambda pair: pair[0]):
        if bound >= to_beat or not evaluator.budget.has_time_for(SearchStep.REPORT):
            break
        if not candidate.spreads and bound >= family_ranks.get(candidate.family, UNBEATEN):
            continue
        for proposal in estimator.proposals(candidate):
            own = rank(candidate, proposal.point)
            is_better = own < min(to_beat, family_ranks.get(proposal.candidate.family, UNBEATEN))
            if is_better and proposal.fills_pipeline and _is_new(proposal, evaluator):
                best = proposal.candidate if estimator.is_traced(candidate) else candidate
                to_beat = own
    return best


def _is_new(proposal: Proposal, evaluator: Evaluator) -> bool:
    """Rule out what was tried, and what only saves memory for a split that had all that it wanted."""
    new = proposal.candidate
    for old in (each for each in evaluator.results if each.layout == new.layout):
        # A schedule and recomputation mean nothing to a single stage.
        if old == new or (proposal.split.ipus == 1 and old.options.offload == new.options.offload):
            return False
        plan, earlier = evaluator.results[old].report.plan, evaluator.estimator.proposed[old]
        was_loose = evaluator.accepts(old) and plan.proportions == old.options.proportions(plan.memory.ipus)
        if was_loose and earlier.point.latency_seconds <= proposal.point.latency_seconds:
            return False
    return True


def best_first_in_rounds(candidates: Sequence[Candidate], evaluator: Evaluator) -> Iterator[Candidate]:
    """Search sizes that are mostly extrapolated. Each round gives the losers more benefit of the doubt."""
    estimator = evaluator.estimator
    started: list[Candidate] = []
    for _, group in itertools.groupby(candidates, lambda candidate: candidate.problem):
        # Begin at a middling size. Until a plan has shown what fills a tile, huge ones look best.
        own = list(group)
        first = min(own, key=lambda candidate: abs(math.log(candidate.rows / _FIRST_ROWS)))
        if estimator.is_traced(first) or evaluator.budget.allows(SearchStep.TRACE):
            evaluator.trace(first)
            started += own
            alike = [candidate for candidate in own if candidate.rows == first.rows]
            yield from itertools.islice(best_first(alike, evaluator), 1)
    is_ample = evaluator.budget.is_ample
    yield from best_first(started, evaluator, _OPTIMISM[0], seeks_winner=True)
    if not is_ample:  # traces are dear, so the runners-up come from known sizes if they can
        yield from best_first(list(filter(estimator.is_traced, started)), evaluator, _OPTIMISM[0])
    if is_ample or len(evaluator.leaders()) < evaluator.keep:
        yield from best_first(started, evaluator, _OPTIMISM[0])
    for optimism in _OPTIMISM[1:]:
        estimator.relax_margins()
        yield from best_first(started, evaluator, optimism if is_ample else _OPTIMISM[0], seeks_winner=True)


def climb_then_best_first(space: SearchSpace, evaluator: Evaluator) -> Iterator[Candidate]:
    """Trace more shards and larger micro-batches while their estimates improve, and then confirm the best."""
    ranks: dict[Candidate, Rank] = {}
    is_count_open = space.problems[0].batch_size is None and "micro_batches" not in space.fixed

    def estimate_size(candidates: Sequence[Candidate]) -> Rank:
        if not evaluator.budget.has_time_for(SearchStep.TRACE, SearchStep.REPORT):
            return UNBEATEN
        evaluator.trace(candidates[0])
        found = {}
        for each in _counts_in_reach(candidates, evaluator) if is_count_open else candidates:
            if points := [p.point for p in evaluator.estimator.proposals(each) if p.fills_pipeline]:
                found[each] = ranks[each] = min(map(evaluator.goal.rank, points))
        return min(found.values(), default=UNBEATEN)

    for shards in space.shard_counts():
        latest = UNBEATEN
        for candidates in _by_size(space.pipelined(shards))[::2]:
            if (rank := estimate_size(candidates)) >= latest:
                break
            latest = rank
        if ranks and 4 * min(ranks, key=ranks.__getitem__).options.shards <= shards:
            break  # two doublings have not helped
    if best := min(ranks, key=ranks.__getitem__, default=None):
        sizes = _by_size(space.pipelined(best.options.shards))
        index = [candidates[0].rows for candidates in sizes].index(best.rows)
        for candidates in sizes[max(index - 1, 0) : index + 2]:  # the climb skipped its neighbours
            estimate_size(candidates)
    evaluator.budget.effort = 0.0  # the climb ends by itself, so only the reports count
    yield from best_first(list(ranks), evaluator, seeks_winner=True)
    runners_up = best_first(list(ranks), evaluator)
    while len(evaluator.leaders()) < evaluator.keep and (candidate := next(runners_up, None)):
        yield candidate


def _by_size(candidates: Iterable[Candidate]) -> list[list[Candidate]]:
    return [list(group) for _, group in itertools.groupby(candidates, lambda each: each.rows)]


def _counts_in_reach(doubling: Sequence[Candidate], evaluator: Evaluator) -> Iterator[Candidate]:
    """Double the micro-batches until memory or time runs out, and then close in on that limit."""

    def is_in_reach(candidate: Candidate) -> bool:
        return any(evaluator.goal.is_met(each.point) for each in evaluator.estimator.proposals(candidate))

    for candidate in doubling:
        yield candidate
        if not is_in_reach(candidate):
            too_many = candidate.options.micro_batches
            enough = too_many // 2
            for _ in range(_BISECTIONS):
                if (count := (enough + too_many) // 2) > enough:
                    yield (between := candidate.with_options(micro_batches=count))
                    enough, too_many = (count, too_many) if is_in_reach(between) else (enough, count)
            return


def phased_descent(space: SearchSpace, evaluator: Evaluator) -> Iterator[Candidate]:
    """Halve the shards of a phased run while that is faster, or else double them.

    Fewer shards exchange less and leave IPUs for replicas, but each loads more weights. Time has one minimum
    along that trade, so a few reports find it.
    """
    counts = [shards for shards in space.shard_counts() if space.phased(shards)]
    fewer = [shards for shards in reversed(counts) if shards <= _FIRST_PHASED_SHARDS] or counts[:1]
    if not fewer:
        return
    first = best = yield from _phased_size(space.phased(fewer[0]), 1, evaluator)
    for direction in (fewer[1:] if first else [], counts[len(fewer) :]):
        for shards in direction if best is first else ():
            found = yield from _phased_size(space.phased(shards), best.rows if best else 1, evaluator)
            if best and evaluator.rank(found) >= evaluator.rank(best):
                break
            best = found


def _phased_size(candidates: Sequence[Candidate], first_rows: int, evaluator: Evaluator) -> Climb:
    """Shrink the micro-batch from `first_rows` until it fits, or else grow it. Return the best."""
    smaller = [each for each in candidates if each.rows <= first_rows] or candidates[:1]
    for candidate in reversed(smaller):
        yield candidate
        if evaluator.accepts(candidate):
            larger = candidates[len(smaller) :] if candidate is smaller[-1] else []
            return (yield from _climb(candidate, larger, evaluator))
    return None


def _climb(best: Candidate | None, larger: Iterable[Candidate], evaluator: Evaluator) -> Climb:
    """Yield larger micro-batches for as long as that pays, and return the best."""
    for candidate in larger:
        yield candidate
        if evaluator.rank(candidate) >= evaluator.rank(best):
            break
        rate_before = evaluator.results[best].samples_per_second if best else 0
        best = candidate
        if evaluator.results[best].samples_per_second < _WORTH_GROWING * rate_before:
            break
    return best


def fallback(candidates: Sequence[Candidate], evaluator: Evaluator) -> Iterator[Candidate]:
    """Let the planner split the candidate that needs least memory, since estimates cannot prove a misfit.

    If it fits, the micro-batch grows under the fastest schedule, and then under those that save memory.
    """
    if not candidates:
        return
    least = min(reversed(candidates), key=lambda each: (*each.family, each.batch_size))
    tightest = least.with_options(memory_proportion=least.options.memory_proportion or PROPORTIONS[-1])
    yield tightest
    variants: dict[object, list[Candidate]] = collections.defaultdict(list)
    for each in candidates if evaluator.accepts(tightest) else ():
        is_alike = each.problem is least.problem and each.options.replicas == least.options.replicas
        if is_alike and each.options.offload == least.options.offload:
            variants[each.options.schedule, each.options.recompute].append(each)
    best = None
    for variant in variants.values():
        larger = (own[0] for own in _by_size(variant)[::2] if best is None or own[0].rows > best.rows)
        best = yield from _climb(best, larger, evaluator)
