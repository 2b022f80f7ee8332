"""`tune` and `tune_config`: check the arguments, search one system or a series of them, and sum up."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ipujax.analysis.tuning.budget import Budget
from ipujax.analysis.tuning.caution import Caution
from ipujax.analysis.tuning.layouts import Layouts
from ipujax.analysis.tuning.obstacles import obstacle
from ipujax.analysis.tuning.problem import Problem
from ipujax.analysis.tuning.results import Configuration, Tuning
from ipujax.analysis.tuning.space import SEARCHED, batch_shapes
from ipujax.hardware import PRESETS, System
from ipujax.models import family_of
from ipujax.options import Options, Transform, positive_count
from ipujax.train import RunConfig, workload
from ipujax.train.estimates import call_function, names_function
from ipujax.train.resizing import resized
from ipujax.train.tasks.graph.fanouts import fanout_remedy
from ipujax.train.tasks.registry import resolve
from ipujax.train.workloads import STEP_KEYS, step_options
from ipujax.transforms import train_step
from ipujax.transforms.checks import require_key
from ipujax.transforms.micro_batches import types_of
from ipujax.transforms.primitive import collector_paused
from ipujax.transforms.trace_cache import shared_traces

_MOST_IPUS = 256  # of the largest Pod
_COUNTS = SEARCHED[:3]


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
    require_key("key", key)
    if state is not None and not options.setdefault("has_state", True):
        raise ValueError("state is given, but has_state is False")
    fixed = {name: options.pop(name) for name in SEARCHED if name in options}
    params, state, opt_state, batch, key = types_of((params, state, opt_state, batch, key))
    batch = resized(batch, None if batch_size is None else positive_count("batch_size", batch_size))
    problem = Problem(loss_fn, optimizer, params, state, batch, key, options, given_opt_state=opt_state)
    return _tune([problem], fixed, smallest, allow_doubtful, keep, Budget(budget_seconds, progress))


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
    """`tune` for whatever `ipujax estimate` takes. `changes` are held fixed, and a file's keys are not."""
    budget = Budget(budget_seconds, progress)
    given = RunConfig().replace(**changes)  # parses the values, which may be text
    fixed = {name: getattr(given, name) for name in SEARCHED if name in changes}
    others = {name: value for name, value in changes.items() if name not in fixed}
    name = "" if isinstance(target, RunConfig) else os.fspath(target)
    if names_function(name):
        return _tune([_function_problem(name, given, others)], fixed, smallest, allow_doubtful, keep, budget)
    config = target if isinstance(target, RunConfig) else RunConfig.named(name)
    return _tune(_run_problems(config, others), fixed, smallest, allow_doubtful, keep, budget)


def _function_problem(target: str, given: RunConfig, changes: Mapping[str, Any]) -> Problem:
    if unused := [name for name in changes if name not in (*STEP_KEYS, "batch_size")]:
        raise ValueError(f"{', '.join(unused)} cannot apply to what {target} returns; set it in that code")
    match call_function(target):
        case (loss_fn, optimizer, params, batch, *more) if callable(loss_fn) and len(more) < 2:
            require_key("key", key := more[0] if more else None)
            options = {name: value for name, value in step_options(given).items() if name in changes}
            batch = resized(types_of(batch), given.batch_size)
            return Problem(loss_fn, optimizer, types_of(params), None, batch, types_of(key), options)
    raise ValueError(f"to be tuned, {target} must return (loss_fn, optimizer, params, batch[, key])")


def _in_one_micro_batch(config: RunConfig, changes: Mapping[str, Any]) -> RunConfig:
    """With the batch that `estimate` would give it. The usual one depends on the task and the fan-out."""
    config = config.replace(**changes)
    batch_size = config.batch_size or resolve(config).batch_size
    return config.replace(batch_size=batch_size, micro_batch_size=None, micro_batches=1, replicas=1, shards=1)


def _run_problems(config: RunConfig, changes: Mapping[str, Any]) -> list[Problem]:
    """One for each way to write the model: a BERT's layers may be recomputed or not."""
    config = _in_one_micro_batch(config, changes)
    is_open = "recompute_layers" in family_of(config).searched_keys and "recompute_layers" not in changes
    problems = []
    for recompute_layers in (False, True) if is_open else (config.recompute_layers,):
        variant = config.replace(recompute_layers=recompute_layers)
        work = workload(variant)
        params, _, batch, key = work.arguments(work.step())
        options = {name: value for name, value in work.options.items() if name not in SEARCHED}
        problems.append(Problem(work.loss_fn, work.optimizer, params, None, batch, key, options, variant))
    return problems


@shared_traces()
def _tune(
    problems: Sequence[Problem],
    fixed: dict[str, Any],
    smallest: bool,
    allow_doubtful: bool,
    keep: int,
    budget: Budget,
) -> Tuning:
    first = problems[0]
    keep = positive_count("keep", keep)
    # Where None or "auto" leaves the choice to the planner, it leaves it to the tuner.
    fixed = {name: value for name, value in fixed.items() if value is not None or name == "offload"}
    fixed |= {name: positive_count(name, fixed[name]) for name in _COUNTS if name in fixed}
    given = {**first.options, **fixed}
    given.pop("micro_batch_size", None)
    train_step(first.loss_fn, first.optimizer, **given)  # refuses what it would refuse later
    options = Options.checked(
        Transform.TRAIN_STEP, {k: v for k, v in given.items() if k in Options.names(Transform.JIT)}
    )
    if options.stages == "auto":
        fixed.pop("stages", None)
    sizes = _sizes_of(options.system) if smallest else [options.system]
    systems = [system for system in sizes if system.ipus >= options.shards]
    _require_a_shape(first, systems[-1], fixed)

    def search(caution: Caution) -> tuple[Layouts, System, list[Configuration]]:
        layouts = Layouts(problems, options, fixed, budget, caution, keep)
        with collector_paused():
            return layouts, *layouts.on_the_first(systems, smallest)

    caution = Caution(allow_doubtful)
    layouts, system, tried = search(caution)
    if caution.refused_all(each.report for each in tried) and not budget.ran_out:
        budget.say("nothing fits beyond doubt")
        layouts, system, tried = search(Caution(allows_doubtful=True))

    found = tuple(each for each in tried if each.report.fits)
    why = None
    if not found and tried and not budget.ran_out:
        why = obstacle(
            tried[0], fixed, layouts.is_marked, smallest, first.config and fanout_remedy(first.config)
        )
    elif not found:
        why = f"The budget of {budget.seconds:g} s was too short to find a configuration that fits."
    notes = (*caution.excuses(found[0].report), *_notes(found[0], layouts, smallest)) if found else ()
    return Tuning(system, first.batch_size, found, why, notes, budget.elapsed_seconds)


def _notes(best: Configuration, layouts: Layouts, smallest: bool) -> Iterator[str]:
    system = best.report.plan.system
    problem = layouts.problems[0]
    budget = layouts.budget
    yield from layouts.caution.regrets(best.report, problem.batch_size)
    if smallest:
        yield f"{system.name} is the smallest system of this kind on which the tuner found a fit."
    if len({shape[0] for shape in batch_shapes(problem, system.ipus, layouts.fixed)}) > 1:
        yield (
            "Another micro-batch size changes batch statistics: batch norm, and a loss that compares rows, "
            "see one micro-batch at a time. "
            + "This model has state, so its results will probably change. "
            * bool(best.options.get("has_state"))
            + "Set micro_batch_size to keep yours."
        )
    if layouts.is_marked:
        yield "The split is that of the function's markers. Without them the tuner would choose it."
    if budget.ran_out:
        yield f"The budget of {budget.seconds:g} s ended the search, so a faster configuration may exist."
    yield from best.report.notes


def _require_a_shape(problem: Problem, system: System, fixed: Mapping[str, Any]) -> None:
    if not batch_shapes(problem, system.ipus // fixed.get("shards", 1), fixed):
        given = ", ".join(f"{name}={fixed[name]}" for name in (*_COUNTS, "shards") if name in fixed)
        raise ValueError(
            f"with {given}, no micro_batch_size x micro_batches x replicas makes a batch of "
            f"{problem.batch_size:,} on the {system.ipus} IPU{'s' * (system.ipus > 1)} of {system.name}. "
            "Change batch_size, or leave one of them to the tuner"
        )


def _sizes_of(system: System) -> Iterator[System]:
    """Systems of the same chips and links with 1, 2, 4, ... IPUs, under a preset's name if they are one."""
    for ipus in (2**n for n in range(max(_MOST_IPUS, system.ipus).bit_length())):
        hosts = PRESETS[f"pod{min(max(ipus, 4), _MOST_IPUS)}"].hosts
        sized = system.replace(ipus=ipus, hosts=hosts)
        presets = [preset for name, preset in PRESETS.items() if preset == sized.replace(name=name)]
        one = system.replace(ipus=1, hosts=1)
        kind = next((name for name, chip in PRESETS.items() if chip == one.replace(name=name)), system.name)
        yield presets[-1] if presets else sized.replace(name=f"{kind}-x{ipus}")
