"""The tuner's public functions, which turn their arguments into problems and a request for a search."""

import dataclasses
import functools
import itertools
import math
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax

from ipujax.analysis.tuning.budget import require_seconds
from ipujax.analysis.tuning.problem import FASTEST_UPDATE, SERVING_GOALS, Goal, Problem
from ipujax.analysis.tuning.results import Tuning, searched_model_keys
from ipujax.analysis.tuning.search import Request, search
from ipujax.analysis.tuning.space import COUNTS, SEARCHED
from ipujax.options import Transform, one_of, positive_count
from ipujax.schedules import SCHEDULES
from ipujax.train import RunConfig, decoding, workload
from ipujax.train.estimates import call_function, in_precision, names_function
from ipujax.train.objective import Objective
from ipujax.train.resizing import resized
from ipujax.train.tasks.registry import resolve, task_of
from ipujax.train.workloads import option_keys, step_options
from ipujax.transforms import pipeline, train_step
from ipujax.transforms.checks import require_callable, require_key
from ipujax.transforms.micro_batches import rows_per_micro_batch, types_of

_SETTINGS = "micro_batch_size", *SEARCHED  # which the user may hold fixed
_DEFAULTS = {key: getattr(RunConfig, key) for key in ("batch_size", *_SETTINGS)}


def tune(
    loss_fn: Callable[..., Any],
    optimizer: Any,
    params: Any,
    batch: Any,
    key: Any = None,
    *,
    state: Any = None,
    opt_state: Any = None,
    batch_size: int | None = None,
    smallest: bool = False,
    allow_doubtful: bool = False,
    keep: int = 3,
    budget_seconds: float | None = None,
    progress: bool = True,
    **options: Any,
) -> Tuning:
    """Find the `keep` fastest configurations of `train_step` that fit, from shapes alone.

    >>> tuning = ipujax.tune(loss_fn, optimizer, params, batch, system="bow-pod16", batch_size=65536)
    >>> step = ipujax.train_step(loss_fn, optimizer, **tuning.best.options)

    `batch` is that of one update, or any sample of it if `batch_size` is given. `options` are those of
    `train_step`, and `micro_batch_size`; the search holds fixed whatever they set. With `smallest`, the
    search is on the fewest IPUs of the system's kind that fit. A doubtful configuration is returned only if
    there is no other, or with `allow_doubtful`. See docs/tuning.md.
    """
    request = Request(FASTEST_UPDATE, keep, allow_doubtful, budget_seconds, progress, smallest)
    if state is not None and not options.setdefault("has_state", True):
        raise ValueError("state is given, but has_state is False")
    batch = resized(types_of(batch), None if batch_size is None else positive_count("batch_size", batch_size))
    problem = _training(loss_fn, optimizer, params, batch, key, _unsearched(options), state, opt_state)
    return search([problem], _fixed(options), request)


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
) -> Tuning:
    """Find the best batch and options of `pipeline` for `fn`, from shapes alone.

    >>> tuning = ipujax.tune_inference(model.apply, params, batch, system="bow-pod4", latency_seconds=0.01)
    >>> predict = ipujax.pipeline(model.apply, **tuning.best.options)  # for tuning.best.batch_size rows

    `batch`, and any `state`, are samples with any number of rows. The `goal` is the most "throughput", the
    least "latency" or the fewest "ipus", among layouts whose call takes at most `latency_seconds`. `options`
    are those of `pipeline`, `batch_size` and `micro_batch_size`, and are held fixed. See docs/serving.md.
    """
    request = Request(_goal(goal, latency_seconds), keep, allow_doubtful, budget_seconds, progress)
    return _serve(_function_for_inference(fn, params, state, batch, _unsearched(options)), options, request)


def tune_config(
    target: RunConfig | str | os.PathLike[str],
    *,
    smallest: bool = False,
    allow_doubtful: bool = False,
    keep: int = 3,
    budget_seconds: float | None = None,
    progress: bool = True,
    **changes: Any,
) -> Tuning:
    """Tune whatever `ipujax estimate` takes. `changes` are held fixed, and a file's keys are not."""
    request = Request(FASTEST_UPDATE, keep, allow_doubtful, budget_seconds, progress, smallest)
    changes = _parsed(changes)
    if not isinstance(target, RunConfig) and names_function(name := os.fspath(target)):
        options = _function_options(name, changes, Transform.TRAIN_STEP)
        precision = changes.get("precision", "float32")
        match in_precision(call_function(name), precision):
            case (loss_fn, optimizer, params, batch, *key) if callable(loss_fn) and len(key) < 2:
                batch = resized(types_of(batch), changes.get("batch_size"))
                problem = _training(loss_fn, optimizer, params, batch, key[0] if key else None, options)
                return search([dataclasses.replace(problem, precision=precision)], _fixed(changes), request)
        raise ValueError(f"to be tuned, {name} must return (loss_fn, optimizer, params, batch[, key])")
    config = _config_of(target).replace(**{key: changes[key] for key in changes.keys() - set(_SETTINGS)})
    # The usual batch depends on the task and the fan-out, and a file may give it as a product of counts.
    batch_size = config.batch_size or resolve(config).batch_size
    config = config.replace(**_DEFAULTS | {"batch_size": batch_size, "micro_batches": 1})
    switches = [key for key in searched_model_keys(config) if key not in changes]
    problems = []
    for values in itertools.product((False, True), repeat=len(switches)):
        variant = config.replace(**dict(zip(switches, values)))
        work = workload(variant)
        params, _, batch, key = work.arguments(work.step())
        problem = _training(work.loss_fn, work.optimizer, params, batch, key, _unsearched(work.options))
        problems.append(dataclasses.replace(problem, config=variant))
    return search(problems, _fixed(changes), request)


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
) -> Tuning:
    """Tune whatever `ipujax estimate` takes for inference. Only `changes` are held fixed."""
    request = Request(_goal(goal, latency_seconds), keep, allow_doubtful, budget_seconds, progress)
    changes = _parsed(changes)
    if not isinstance(target, RunConfig) and names_function(name := os.fspath(target)):
        options = _function_options(name, changes, Transform.PIPELINE)
        precision = changes.get("precision", "float32")
        match in_precision(call_function(name), precision):
            case (fn, (params, *state, batch)) if callable(fn) and len(state) < 2:
                problem = _function_for_inference(fn, params, state[0] if state else None, batch, options)
                return _serve(dataclasses.replace(problem, precision=precision), changes, request)
        raise ValueError(f"for inference, {name} must return (fn, (params, [state,] batch))")
    config = _config_of(target).replace(**changes | _DEFAULTS)
    options = _unsearched(step_options(config, Transform.PIPELINE))
    if task_of(resolved := resolve(config)).generates:
        step = decoding(config)
        problem = _inference(step.fn, step.params, step.state, step.batch, options)
    else:
        objective = Objective(resolved)
        problem = _inference(objective.infer, objective.param_shapes(), None, objective.batch_shapes, options)
    return _serve(dataclasses.replace(problem, config=config), changes, request)


def _training(
    loss_fn: Callable[..., Any],
    optimizer: Any,
    params: Any,
    batch: Any,
    key: Any,
    options: Mapping[str, Any],
    state: Any = None,
    opt_state: Any = None,
) -> Problem:
    require_key("key", key)
    make_step = functools.partial(train_step, loss_fn, optimizer)
    if opt_state is None:
        opt_state = jax.eval_shape(make_step(loss_scale=options.get("loss_scale")).init, types_of(params))
    held = (params, state, opt_state) if options.get("has_state") else (params, opt_state)
    arguments = types_of((*held, batch, key))
    most = math.gcd(*(leaf.shape[0] if leaf.shape else 1 for leaf in jax.tree.leaves(batch)))
    try:
        rows_per_micro_batch(batch, 1, most)
    except ValueError:  # it cannot be cut, such as one GraphsTuple
        most = 1
    rows, has_state = rows_per_micro_batch(batch, 1, 1), bool(jax.tree.leaves(opt_state))
    return Problem(Transform.TRAIN_STEP, make_step, lambda _: arguments, options, None, rows, most, has_state)


def _inference(
    fn: Callable[..., Any],
    params: Any,
    state: Callable[[int], Any] | None,
    batch: Callable[[int], Any],
    options: dict[str, Any],
) -> Problem:
    """Make the problem of a pipeline, whose `state` and `batch` give the shapes for so many rows."""
    make_step = functools.partial(pipeline, fn)
    if state is None:
        return Problem(Transform.PIPELINE, make_step, lambda rows: (params, batch(rows)), options)
    # Calls that pass state on follow each other, and need not wait for the pipeline to drain.
    options = options | {"has_state": True, "schedule": "continuous"}
    return Problem(Transform.PIPELINE, make_step, lambda rows: (params, state(rows), batch(rows)), options)


def _function_for_inference(
    fn: Callable[..., Any], params: Any, state: Any, batch: Any, options: dict[str, Any]
) -> Problem:
    require_callable("fn", fn)
    if options.pop("has_state", state is not None) != (state is not None):
        raise ValueError("has_state needs a sample of the state, as state=")
    params, state, batch = types_of((params, state, batch))
    states = None if state is None else functools.partial(resized, state)
    return _inference(fn, params, states, functools.partial(resized, batch), options)


def _serve(problem: Problem, settings: Mapping[str, Any], request: Request) -> Tuning:
    if settings.get("schedule") is not None:  # phases have no stages to search
        staged = [name for name, each in SCHEDULES.items() if each.serves and not each.is_phased]
        one_of("schedule", settings["schedule"], staged)
    batch_size = settings.get("batch_size")
    if batch_size is None and request.goal.name != "throughput":  # the least batch is the quickest
        batch_size = math.prod(positive_count(name, settings[name]) for name in COUNTS if settings.get(name))
    if batch_size is not None:
        problem = dataclasses.replace(problem, batch_size=positive_count("batch_size", batch_size))
    return search([problem], _fixed(settings), request)


def _goal(name: str, latency_seconds: float | None) -> Goal:
    require_seconds("latency_seconds", latency_seconds)
    goal = SERVING_GOALS[one_of("goal", name, list(SERVING_GOALS))]
    return goal._replace(most_seconds=latency_seconds or math.inf)


def _fixed(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: settings[name] for name in _SETTINGS if name in settings}


def _unsearched(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in _DEFAULTS}


def _parsed(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Check changes to a configuration, and parse those that are text."""
    given = RunConfig().replace(**changes)
    return {**changes, **{key: getattr(given, key) for key in _DEFAULTS if key in changes}}


def _config_of(target: RunConfig | str | os.PathLike[str]) -> RunConfig:
    return target if isinstance(target, RunConfig) else RunConfig.named(os.fspath(target))


def _function_options(target: str, changes: Mapping[str, Any], transform: Transform) -> dict[str, Any]:
    """Return the options that `changes` give to a user's function, which has no other keys."""
    given = [key for key in _unsearched(changes) if key != "precision"]
    if unused := [key for key in given if key not in option_keys(transform)]:
        raise ValueError(f"{', '.join(unused)} cannot apply to what {target} returns; set it in that code")
    options = step_options(RunConfig().replace(**changes), transform)
    return {name: options[name] for name in given}
