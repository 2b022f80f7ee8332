"""`tune_inference` and `tune_inference_config`: check the arguments, search, and sum up."""

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ipujax.analysis.tuning.budget import Budget, require_seconds
from ipujax.analysis.tuning.caution import Caution
from ipujax.analysis.tuning.serving.results import Deployment, InferenceTuning, frontier_of
from ipujax.analysis.tuning.serving.search import Search
from ipujax.analysis.tuning.serving.service import GOALS, Goal, Service
from ipujax.options import Options, Transform, one_of, positive_count
from ipujax.report.advice import room_remedies, worded
from ipujax.report.errors import shortfall, what_would_help
from ipujax.report.units import duration
from ipujax.train import RunConfig, decoding
from ipujax.train.estimates import call_function, names_function
from ipujax.train.objective import Objective
from ipujax.train.resizing import resized
from ipujax.train.tasks.registry import resolve, task_of
from ipujax.train.workloads import placement_options
from ipujax.transforms.checks import require_callable
from ipujax.transforms.micro_batches import types_of

_COUNTS = "batch_size", "micro_batch_size", "micro_batches", "replicas", "shards"
_SEARCHED = *_COUNTS, "stages", "schedule", "memory_proportion", "offload"


def tune_inference(
    fn: Callable[..., Any],
    params: Any,
    batch: Any,
    *,
    state: Any = None,
    goal: str = "throughput",
    latency_seconds: float | None = None,
    allow_doubtful: bool = False,
    keep: int = 3,
    budget_seconds: float | None = None,
    progress: bool = True,
    **options: Any,
) -> InferenceTuning:
    """Find the best batch and options of `pipeline` for `fn`, from shapes alone.

    >>> tuning = ipujax.tune_inference(model.apply, params, batch, system="bow-pod4", latency_seconds=0.01)
    >>> predict = ipujax.pipeline(model.apply, **tuning.best.options)  # for tuning.best.batch_size rows

    `batch`, and any `state`, are samples with any number of rows. The `goal` is the most "throughput", the
    least "latency" or the fewest "ipus", among layouts whose call takes at most `latency_seconds`. `options`
    are those of `pipeline`, `batch_size` and `micro_batch_size`, and are held fixed. See docs/serving.md.
    """
    require_callable("fn", fn)
    fixed = {name: options.pop(name) for name in _COUNTS if name in options}
    service = _service(fn, params, state, batch, options)
    budget = Budget(budget_seconds, progress)
    return _tune(service, fixed, _goal(goal, latency_seconds), keep, budget, Caution(allow_doubtful))


def tune_inference_config(
    target: RunConfig | str | os.PathLike[str],
    *,
    goal: str = "throughput",
    latency_seconds: float | None = None,
    allow_doubtful: bool = False,
    keep: int = 3,
    budget_seconds: float | None = None,
    progress: bool = True,
    **changes: Any,
) -> InferenceTuning:
    """`tune_inference` for whatever `ipujax estimate` takes. Only `changes` are held fixed."""
    wanted = _goal(goal, latency_seconds)
    budget = Budget(budget_seconds, progress)
    given = RunConfig().replace(**changes)  # parses the values, which may be text
    fixed = {name: getattr(given, name) for name in _COUNTS if name in changes}
    options = {name: getattr(given, name) for name in _SEARCHED if name in changes and name not in fixed}
    name = "" if isinstance(target, RunConfig) else os.fspath(target)
    if names_function(name):
        placement = placement_options(given)
        if unused := [key for key in changes if key not in (*placement, *_SEARCHED)]:
            raise ValueError(f"{', '.join(unused)} cannot apply to what {name} returns; set it in that code")
        service = _function_service(name, _unsearched(placement) | options)
    else:
        config = target if isinstance(target, RunConfig) else RunConfig.named(name)
        plain = {key: getattr(RunConfig(), key) for key in _SEARCHED}
        service = _config_service(config.replace(**changes | plain), options)
    return _tune(service, fixed, wanted, keep, budget, Caution(allow_doubtful))


def _goal(name: str, latency_seconds: float | None) -> Goal:
    require_seconds("latency_seconds", latency_seconds)
    return Goal(one_of("goal", name, GOALS), latency_seconds or math.inf)


def _service(fn: Callable[..., Any], params: Any, state: Any, batch: Any, options: dict[str, Any]) -> Service:
    if options.pop("has_state", state is not None) != (state is not None):
        raise ValueError("has_state needs a sample of the state, as state=")
    params, state, batch = types_of((params, state, batch))
    states = None if state is None else functools.partial(resized, state)
    return Service(fn, params, states, functools.partial(resized, batch), options)


def _function_service(target: str, options: dict[str, Any]) -> Service:
    match call_function(target):
        case (fn, (params, batch)) if callable(fn):
            return _service(fn, params, None, batch, options)
        case (fn, (params, state, batch)) if callable(fn):
            return _service(fn, params, state, batch, options)
    raise ValueError(f"for inference, {target} must return (fn, (params, [state,] batch))")


def _config_service(config: RunConfig, options: dict[str, Any]) -> Service:
    options = _unsearched(placement_options(config)) | options
    if task_of(resolved := resolve(config)).generates:
        step = decoding(config)
        return Service(step.fn, step.params, step.state, step.batch, options, config)
    objective = Objective(resolved)
    return Service(objective.infer, objective.param_shapes(), None, objective.batch_shapes, options, config)


def _unsearched(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _SEARCHED}


def _tune(
    service: Service, fixed: dict[str, Any], goal: Goal, keep: int, budget: Budget, caution: Caution
) -> InferenceTuning:
    keep = positive_count("keep", keep)
    fixed = {name: positive_count(name, value) for name, value in fixed.items() if value is not None}
    if goal.name != "throughput" and "batch_size" not in fixed:  # the least batch is the quickest
        fixed["batch_size"] = math.prod(fixed.get(name, 1) for name in _COUNTS[1:4])
    one_of("schedule", service.schedule, ("grouped", "continuous"))  # phases have no stages to search
    keywords = {name: value for name, value in service.options.items() if name != "schedule"}
    options = Options.checked(Transform.JIT, dict(keywords, shards=fixed.get("shards", 1)))
    system = options.system
    search = Search(service, options, fixed, goal, budget, caution)
    if not search.sizes() or fixed.get("replicas", 1) * options.shards > system.ipus:
        given = ", ".join(f"{name}={value}" for name, value in fixed.items())
        raise ValueError(f"no layout on the {system.ipus} IPUs of {system.name} has {given}")
    tried = search.run(keep)
    if caution.refused_all(each.report for each in tried) and not budget.ran_out:
        budget.say("nothing fits beyond doubt")
        tried = search.rerun(keep, Caution(allows_doubtful=True)) or tried
    tried.sort(key=lambda each: goal.rank(each.point))
    fitting = [each for each in tried if each.report.fits and each.latency_seconds <= goal.most_seconds]
    found = ([each for each in fitting if caution.accepts(each.report)] or fitting)[:keep]
    notes = [f"The budget of {budget.seconds:g} s ended the search."] if budget.ran_out else []
    if found:
        notes += *caution.excuses(found[0].report), *found[0].report.notes
    return InferenceTuning(
        system=system,
        goal=goal,
        configurations=tuple(found),
        obstacle=None if found else _obstacle(tried, goal),
        frontier=frontier_of(guess.point for guess in search.guesses),
        notes=tuple(notes),
        search_seconds=budget.elapsed_seconds,
    )


def _obstacle(tried: Sequence[Deployment], goal: Goal) -> str:
    if not tried:
        return "The budget was too short to find a layout that fits."
    if quickest := next((each for each in tried if each.report.fits), None):
        return (
            f"Nothing answers within {duration(goal.most_seconds)}. The quickest found takes a modeled "
            f"{duration(quickest.latency_seconds)}, with {quickest.layout}."
        )
    closest = min(tried, key=lambda each: each.report.peak_bytes.max())
    plan = closest.report.plan
    advice = what_would_help(worded(room_remedies(plan)))
    return f"Nothing fits on {plan.system.name}, not even {closest.layout}.\n{shortfall(plan)}{advice}"
