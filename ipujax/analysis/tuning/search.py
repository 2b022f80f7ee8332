"""One search: which strategies run, on which system, and what is said of the outcome."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ipujax.analysis.tuning import strategies
from ipujax.analysis.tuning.budget import SearchBudget, SearchStep
from ipujax.analysis.tuning.estimator import Estimator
from ipujax.analysis.tuning.evaluator import Evaluator
from ipujax.analysis.tuning.problem import Goal, Point, Problem
from ipujax.analysis.tuning.results import Configuration, Tuning
from ipujax.analysis.tuning.space import COUNTS, Candidate, SearchSpace
from ipujax.hardware import PRESETS, System
from ipujax.options import Options, TooFewIpus, positive_count
from ipujax.plugins import load_plugins
from ipujax.report.advice import Remedy, memory_remedies, worded
from ipujax.report.errors import shortfall, what_would_help
from ipujax.report.trust import DOUBTFUL_MARGIN
from ipujax.report.units import counted, duration, throughput
from ipujax.train.tasks.graph.fanouts import fanout_remedy
from ipujax.transforms.primitive import collector_paused
from ipujax.transforms.trace_cache import shared_traces

_LEAST_MARGIN = 0.001  # the planner uses all of its memory only if it is given some margin
_MOST_IPUS = 256  # of the largest Pod
# Shards exchange in every layer, so training tries them only if a large model leaves many IPUs idle.
_LARGE_SHARE = 1 / 4  # of an IPU's memory
_BUSY_SHARE = 1 / 2
_NEARLY_FITS = 1.1  # up to this load of weights, streaming only what overflows may be faster than phases
_WORTH_A_NOTE = 1.05  # times as fast


class SearchRequest(NamedTuple):
    """What the user asks of a search, besides the model and its options."""

    goal: Goal
    keep: int
    allow_doubtful: bool
    budget_seconds: float | None
    progress: bool
    smallest: bool = False


@collector_paused()
def search(problems: Sequence[Problem], fixed: Mapping[str, Any], request: SearchRequest) -> Tuning:
    """Find the best configurations of some ways to write a model, holding the `fixed` settings."""
    positive_count("keep", request.keep)
    load_plugins()  # their schedules are candidates too
    estimator, budget = Estimator(), SearchBudget(request.budget_seconds, request.progress)
    spaces = _spaces(problems, fixed, request.smallest)
    with shared_traces():
        margin = _LEAST_MARGIN if request.allow_doubtful else DOUBTFUL_MARGIN
        space, evaluator = _on_first_that_fits(spaces, margin, request, estimator, budget)
        can_relax = spaces[0].options.memory_margin < margin == DOUBTFUL_MARGIN and not budget.ran_out
        if can_relax and evaluator.fitting() and not evaluator.best:
            budget.say("nothing fits beyond doubt")
            space, evaluator = _on_first_that_fits(spaces, _LEAST_MARGIN, request, estimator, budget)
    goal = request.goal
    fitting = sorted(evaluator.fitting(), key=lambda each: goal.rank(each.point))
    leaders = [evaluator.results[each] for each in evaluator.leaders()]
    in_time = ([each for each in group if goal.is_met(each.point)] for group in (leaders, fitting))
    # A plan that lacks its margin is better than none.
    found = tuple(next(filter(None, in_time), [])[: request.keep])
    return Tuning(
        system=space.options.system,
        batch_size=problems[0].batch_size,
        configurations=found,
        obstacle=None if found else _obstacle(fitting, space, evaluator, request),
        notes=tuple(_notes(found[0], space, evaluator, request)) if found else (),
        search_seconds=budget.elapsed_seconds,
        goal=goal,
        frontier=_frontier([each.point for each in estimator.proposed.values() if each.fills_pipeline]),
    )


def _spaces(problems: Sequence[Problem], fixed: Mapping[str, Any], smallest: bool) -> list[SearchSpace]:
    """Check the settings, and make the space of each system that may be tried, from the smallest."""
    problem = problems[0]
    # Where None or "auto" leaves a choice to the planner, it leaves it to the tuner.
    fixed = {name: value for name, value in fixed.items() if value is not None or name == "offload"}
    fixed |= {name: positive_count(name, fixed[name]) for name in COUNTS if name in fixed}
    keywords = {**problem.keywords, **fixed}
    keywords.pop("micro_batch_size", None)
    problem.make_step(**keywords)  # refuses now what it would refuse later
    given = {name: keywords[name] for name in Options.names() if name in keywords}
    options = Options.checked(problem.transform, given)
    if keywords.get("row_wise"):  # as `train_step` does
        options = options.replace(shard_optimizer=False)
    if options.stages == "auto":
        fixed.pop("stages", None)
    may_stream = options.offload == "auto" if smallest or "offload" in fixed else True
    may_stream &= options.system.streaming_bytes > 0
    if options.offload == "auto":
        options = options.replace(offload=None)
    systems = _systems_like(options.system) if smallest else [options.system]
    spaces = [SearchSpace(problems, options.replace(system=each), fixed, may_stream) for each in systems]
    possible = [each for each in spaces if each.batch_shapes(each.options.system.ipus // options.shards)]
    if not possible:
        system = spaces[-1].options.system
        counts = {"batch_size": problem.batch_size} | {name: fixed.get(name) for name in (*COUNTS, "shards")}
        raise ValueError(
            f"no layout on the {counted(system.ipus, 'IPU')} of {system.name} has "
            f"{', '.join(f'{name}={count}' for name, count in counts.items() if count)}. A batch is "
            f"{' x '.join(COUNTS)}, so change batch_size, or leave one of them to the tuner"
        )
    return possible


def _systems_like(system: System) -> Iterator[System]:
    """Yield systems of the same chips and links with 1, 2, 4, ... IPUs, as presets where there are such."""
    one = system.replace(ipus=1, hosts=1)
    kind = next((name for name, chip in PRESETS.items() if chip == one.replace(name=name)), system.name)
    for ipus in (2**n for n in range(max(_MOST_IPUS, system.ipus).bit_length())):
        sized = system.replace(ipus=ipus, hosts=PRESETS[f"pod{min(max(ipus, 4), _MOST_IPUS)}"].hosts)
        presets = [preset for name, preset in PRESETS.items() if preset == sized.replace(name=name)]
        yield presets[-1] if presets else sized.replace(name=f"{kind}-x{ipus}")


def _on_first_that_fits(
    spaces: Sequence[SearchSpace],
    margin: float,
    request: SearchRequest,
    estimator: Estimator,
    budget: SearchBudget,
) -> tuple[SearchSpace, Evaluator]:
    """Search each system in turn until something fits with the margin, or else stop at the last."""
    *smaller, largest = (space.with_margin(margin) for space in spaces)
    for space in (each for each in smaller if each.may_stream_weights or each.weight_load() <= 1):
        budget.say(f"trying {space.options.system.name}")
        with contextlib.suppress(TooFewIpus):  # for the function's markers
            evaluator = _explored(space, Evaluator(request.goal, request.keep, estimator, budget))
            if evaluator.best or budget.ran_out:
                return space, evaluator
    return largest, _explored(largest, Evaluator(request.goal, request.keep, estimator, budget))


def _explored(space: SearchSpace, evaluator: Evaluator) -> Evaluator:
    if not space.problems[0].is_training:
        _search_serving(space, evaluator)
    elif space.options.scheduler.is_phased:
        evaluator.run(strategies.phased_descent(space, evaluator))
    else:
        _search_training(space, evaluator)
    return evaluator


def _search_training(space: SearchSpace, evaluator: Evaluator) -> None:
    """Try pipelines, then pipelines of shards, then phases, and last the planner's own split."""
    problem, counts = space.problems[0], space.shard_counts()
    # No pipeline can part a table, so a large one is tried in every count of shards, from the most.
    has_large_table = bool(problem.keywords.get("row_wise")) and _is_large(problem, space.options.system)
    for shards in counts[::-1] if has_large_table else [space.options.shards]:
        evaluator.run(strategies.best_first_in_rounds(space.pipelined(shards), evaluator))
    for shards in counts[1:] if not has_large_table and space.weight_load() <= 1 else ():
        before = evaluator.best
        if before and not _leaves_ipus_idle(evaluator.results[before], before.problem):
            break
        evaluator.run(strategies.best_first_in_rounds(space.pipelined(shards), evaluator))
        if before and evaluator.best is before:
            break
    if evaluator.best:
        return
    if space.may_stream_weights and "schedule" not in space.fixed:
        evaluator.run(strategies.phased_descent(space, evaluator))
    phased = evaluator.best
    if not phased or space.weight_load() < _NEARLY_FITS:
        _fall_back(space.pipelined(space.options.shards), evaluator)
        if evaluator.best is phased:
            _fall_back(space.streamed(space.options.shards), evaluator)


def _search_serving(space: SearchSpace, evaluator: Evaluator) -> None:
    """Try pipelines with ever more shards, then the planner's own split, and last streamed weights."""
    evaluator.run(strategies.climb_then_best_first(space, evaluator))
    if not evaluator.fitting():
        _fall_back(space.pipelined(space.options.shards), evaluator)
    if not evaluator.fitting():
        _fall_back(space.streamed(space.shard_counts()[-1]), evaluator)


def _fall_back(candidates: Sequence[Candidate], evaluator: Evaluator) -> None:
    evaluator.run(strategies.fallback(candidates, evaluator), SearchStep.AUTOMATIC_SPLIT)


def _leaves_ipus_idle(best: Configuration, problem: Problem) -> bool:
    system = best.report.plan.system
    return _is_large(problem, system) and best.ipus * (1 - best.idle_share) <= _BUSY_SHARE * system.ipus


def _is_large(problem: Problem, system: System) -> bool:
    return problem.parameter_bytes > _LARGE_SHARE * system.tiles * system.tile_bytes


def _frontier(points: Sequence[Point]) -> tuple[Point, ...]:
    """Keep the points that no other beats in both latency and throughput."""
    kept: list[Point] = []
    for point in sorted(points):
        if not kept or point.samples_per_second > kept[-1].samples_per_second:
            kept.append(point)
    return tuple(kept)


def _notes(
    best: Configuration, space: SearchSpace, evaluator: Evaluator, request: SearchRequest
) -> Iterator[str]:
    system = space.options.system
    if not evaluator.best and (margin := space.problems[0].keywords.get("memory_margin")):
        yield f"Nothing was found that keeps memory_margin={margin} free."
    if not request.allow_doubtful:
        if best.report.verdict == "doubtful":
            yield "Nothing was found that fits beyond doubt, so this may run out of memory on real IPUs."
        to_beat = request.goal.rank(best.point.slowed(1 / _WORTH_A_NOTE))
        doubtful = (each.point for each in evaluator.results.values() if each.report.verdict == "doubtful")
        if faster := [point for point in doubtful if request.goal.rank(point) < to_beat]:
            rate = throughput(min(faster, key=request.goal.rank).samples_per_second)
            (remedy,) = worded([Remedy("lets such plans win", {"allow_doubtful": True})])
            yield f"A doubtful plan, which may not fit real IPUs, would reach about {rate}. {remedy}."
    if request.smallest:
        yield f"{system.name} is the smallest system of this kind on which the tuner found a fit."
    if best.is_training and len({rows for rows, *_ in space.batch_shapes(system.ipus)}) > 1:
        has_state = best.options.get("has_state")
        warning = "This model has state, so its results will probably change. " if has_state else ""
        yield (
            "Another micro-batch size changes batch statistics: batch norm, and a loss that compares rows, "
            f"see one micro-batch at a time. {warning}Set micro_batch_size to keep yours."
        )
    if best.report.plan.is_marked:
        yield "The split is that of the function's markers. Without them the tuner would choose it."
    if evaluator.budget.ran_out:
        yield f"The budget of {request.budget_seconds:g} s ended the search, so there may be a better one."
    yield from best.report.notes


def _obstacle(
    too_slow: Sequence[Configuration], space: SearchSpace, evaluator: Evaluator, request: SearchRequest
) -> str:
    """Say why nothing was found, from the configuration that came closest."""
    if too_slow:
        return (
            f"Nothing answers within {duration(request.goal.most_seconds)}. The quickest found takes a "
            f"modeled {duration(too_slow[0].latency_seconds)}, with {too_slow[0].layout}."
        )
    if evaluator.budget.ran_out:
        return f"The budget of {request.budget_seconds:g} s was too short to find a configuration that fits."
    if not evaluator.results:
        return f"The function's markers and shardings need more IPUs than {space.options.system.name} has."
    closest = min(evaluator.results.values(), key=lambda each: each.report.peak_bytes.max())
    plan, config = closest.report.plan, space.problems[0].config
    remedies = [Remedy(f"let the tuner choose {', '.join(space.fixed)}")] if space.fixed else []
    if plan.is_marked:
        remedies.append(Remedy("the tuner can then choose the split", code="remove the function's markers"))
    # On this system, the search has tried every option that it was free to.
    remedies += (each for each in memory_remedies(plan) if not each.options or "system" in each.options)
    if closest.is_training and not request.smallest:
        remedies.append(Remedy("looks for the smallest system that fits", {"smallest": True}))
    if closest.is_training and config and (sampling := fanout_remedy(config)):
        remedies = [sampling]  # which is known to fit
    return (
        f"Nothing fits on {plan.system.name}, not even micro-batch {closest.micro_batch_size} with\n"
        f"  {closest.flags}\n{shortfall(plan)}{what_would_help(worded(remedies))}"
    )
