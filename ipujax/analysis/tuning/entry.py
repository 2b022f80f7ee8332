"""The tuner's public functions, which turn their arguments into problems and a request for a search."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax

from ipujax.analysis.tuning.budget import require_seconds
from ipujax.analysis.tuning.problem import FASTEST_UPDATE, SERVING_GOALS, Goal, Problem
from ipujax.analysis.tuning.results import Tuning
from ipujax.analysis.tuning.search import SearchRequest, search
from ipujax.analysis.tuning.space import COUNTS, SEARCHED
from ipujax.options import Transform, one_of, positive_count
from ipujax.schedules import registered
from ipujax.train import RunConfig
from ipujax.train.resizing import resized
from ipujax.train.targets import Target, TargetLike, open_target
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
    request = SearchRequest(FASTEST_UPDATE, keep, allow_doubtful, budget_seconds, progress, smallest)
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
    request = SearchRequest(_goal(goal, latency_seconds), keep, allow_doubtful, budget_seconds, progress)
    return _serve(_function_for_inference(fn, params, state, batch, _unsearched(options)), options, request)


def tune_config(
    target: TargetLike,
    *,
    sizes: Mapping[str, int] | None = None,
    smallest: bool = False,
    allow_doubtful: bool = False,
    keep: int = 3,
    budget_seconds: float | None = None,
    progress: bool = True,
    **changes: Any,
) -> Tuning:
    """Tune whatever `ipujax estimate` takes. `changes` are held fixed, and a file's keys are not."""
    request = SearchRequest(FASTEST_UPDATE, keep, allow_doubtful, budget_seconds, progress, smallest)
    changes = _parsed(changes)
    unsearched = {key: value for key, value in changes.items() if key not in _SETTINGS}
    model, problems = open_target(target, sizes).replace(**unsearched), []
    for variant in model.variants(_DEFAULTS, inference=False):
        work = variant.training()
        batch, options = types_of(work.batch(work.batch_size)), _unsearched(work.options)
        problem = _training(work.loss_fn, work.optimizer, work.params, batch, work.key, options, work.state)
        if (together := variant.rows_together({k: changes[k] for k in COUNTS if k in changes})) > 1:
            problem = dataclasses.replace(problem, most_micro_batches=work.batch_size // together)
        problems.append(_of(variant, problem))
    tuning = search(problems, _fixed(model.fixed_settings(inference=False) | changes), request)
    return dataclasses.replace(tuning, notes=(*model.notes(inference=False), *tuning.notes))


def tune_inference_config(
    target: TargetLike,
    *,
    sizes: Mapping[str, int] | None = None,
    goal: str = "throughput",
    latency_seconds: float | None = None,
    allow_doubtful: bool = False,
    keep: int = 3,
    budget_seconds: float | None = None,
    progress: bool = True,
    **changes: Any,
) -> Tuning:
    """Tune whatever `ipujax estimate` takes for inference. Only `changes` are held fixed."""
    request = SearchRequest(_goal(goal, latency_seconds), keep, allow_doubtful, budget_seconds, progress)
    changes = _parsed(changes)
    [model] = open_target(target, sizes).replace(**_unsearched(changes)).variants(_DEFAULTS, inference=True)
    work = model.inference()
    problem = _inference(work.fn, work.params, work.state, work.batch, _unsearched(work.options))
    tuning = _serve(_of(model, problem), model.fixed_settings(inference=True) | changes, request)
    return dataclasses.replace(tuning, notes=(*model.notes(inference=True), *tuning.notes))


def _of(target: Target, problem: Problem) -> Problem:
    """Give a problem what its results need to be saved: the whole run, or else the precision."""
    if target.run:
        return dataclasses.replace(problem, config=target.run)
    return dataclasses.replace(problem, precision=target.config.precision)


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
    return Problem(
        Transform.TRAIN_STEP,
        make_step,
        lambda _: arguments,
        options,
        batch_size=rows,
        most_micro_batches=most,
        has_optimizer_state=has_state,
    )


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
        return Problem(Transform.PIPELINE, make_step, lambda rows: types_of((params, batch(rows))), options)
    # Calls that pass state on follow each other, and need not wait for the pipeline to drain.
    options = options | {"has_state": True, "schedule": "continuous"}
    return Problem(
        Transform.PIPELINE, make_step, lambda rows: types_of((params, state(rows), batch(rows))), options
    )


def _function_for_inference(
    fn: Callable[..., Any], params: Any, state: Any, batch: Any, options: dict[str, Any]
) -> Problem:
    require_callable("fn", fn)
    if options.pop("has_state", state is not None) != (state is not None):
        raise ValueError("has_state needs a sample of the state, as state=")
    params, state, batch = types_of((params, state, batch))
    states = None if state is None else functools.partial(resized, state)
    return _inference(fn, params, states, functools.partial(resized, batch), options)


def _serve(problem: Problem, settings: Mapping[str, Any], request: SearchRequest) -> Tuning:
    if settings.get("schedule") is not None:  # phases have no stages to search
        schedules = registered(settings["schedule"])
        staged = [name for name, each in schedules.items() if each.serves and not each.is_phased]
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
