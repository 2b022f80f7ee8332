"""From a configuration to the arguments of a transform, as shapes. No data is read or allocated."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import optax

import ipujax
from ipujax.models import family_of
from ipujax.options import Options, Transform
from ipujax.train.config import KEYS, RunConfig
from ipujax.train.freezing import Freezing
from ipujax.train.loop.carried import CarryingStep
from ipujax.train.loop.optimizers import optimizer
from ipujax.train.objective import Objective
from ipujax.train.tasks.registry import resolve


def option_keys(transform: Transform) -> tuple[str, ...]:
    """Return the keys of a configuration that are options of this transform."""
    return tuple(name for name in Options.names(transform) if name in KEYS)


STEP_KEYS = option_keys(Transform.TRAIN_STEP)


class Workload(NamedTuple):
    """The arguments of `ipujax.train_step(loss_fn, optimizer, **options)`, and the shapes it is called on."""

    loss_fn: Callable[..., jax.Array]  #: `(params, micro_batch, key)`, without the last if `key` is None
    optimizer: optax.GradientTransformation
    params: Any
    batch: Callable[..., Any]  #: the shapes of a batch of so many rows
    options: dict[str, Any]
    batch_size: Any  #: None keeps the rows of a user's own batch
    key: Any = None
    state: Any = None  #: the shapes of any state, which `loss_fn` then takes and returns as for `has_state`

    def step(self, **options: Any) -> Any:
        """Return the training step, with any options replaced."""
        step = ipujax.train_step(self.loss_fn, self.optimizer, **self.options | options)
        return step if self.state is None else CarryingStep(step, self.state)

    def arguments(self, step: Any) -> tuple[Any, Any, Any, Any]:
        """Return the shapes of `(params, opt_state, batch, key)`."""
        return self.params, jax.eval_shape(step.init, self.params), self.batch(self.batch_size), self.key

    def report(self, **options: Any) -> "ipujax.Report":
        """Plan the step, with any options replaced, and return its report."""
        step = self.step(**options)
        return step.report(*self.arguments(step))


class Inference(NamedTuple):
    """The arguments of `ipujax.pipeline(fn, **options)`, and the shapes that it is called on."""

    fn: Callable[..., Any]  #: `(params, state, micro_batch)`, without the state if `state` is None
    params: Any
    state: Callable[..., Any] | None  #: the shapes of the state of so many rows
    batch: Callable[..., Any]
    options: dict[str, Any]
    batch_size: int | None  #: None keeps the rows of a user's own batch

    def report(self, **options: Any) -> "ipujax.Report":
        """Plan the pipeline, with any options replaced, and return its report."""
        keywords: dict[str, Any] = self.options | {"has_state": self.state is not None} | options
        step = ipujax.pipeline(self.fn, **keywords)
        return step.report(self.params, *(each(self.batch_size) for each in (self.state, self.batch) if each))


def workload(config: RunConfig, steps: int | None = None) -> Workload:
    """Return what `config` would train. `steps` is the length of the rate's schedule, and changes no cost."""
    config = resolve(config)
    objective = Objective(config)
    params, tables = objective.param_shapes(), family_of(config).tables(config)
    work = Workload(
        loss_fn=objective.loss,
        optimizer=Freezing(config, params).optimizer(optimizer(config, steps or config.steps or 1000)),
        params=params,
        batch=objective.training_shapes,
        options=step_options(config) | {"weight": objective.weight, "row_wise": tables},
        batch_size=config.need("batch_size"),
        key=jax.eval_shape(jax.random.key, 0),
    )
    if objective.state_shapes is None:
        return work
    if config.replicas > 1:
        raise ValueError(
            f"model {config.model} carries state from each row to the next, so replicas must be 1"
        )
    options = work.options | {"has_state": True}
    return work._replace(loss_fn=objective.loss_with_state, options=options, state=objective.state_shapes)


def with_config(report: "ipujax.Report", config: RunConfig) -> "ipujax.Report":
    """Add the run's settings to a report, but for those that it has anyway. It names no directory."""
    known = ("version", "system", "micro_batch_size")
    values = {key: value for key, value in config.to_dict().items() if key not in known}
    if config.data:
        values["data"] = Path(config.data).name
    if config.pretrained and Path(config.pretrained).expanduser().exists():
        values["pretrained"] = Path(config.pretrained).name
    return ipujax.Report(report.plan, values)


def system_of(config: RunConfig) -> "ipujax.System":
    """Return the system that a configuration names or describes."""
    fields = dict(config.system) if isinstance(config.system, dict) else {"base": config.system}
    return ipujax.system(fields.pop("base", "bow"), **fields)


def step_options(config: RunConfig, transform: Transform = Transform.TRAIN_STEP) -> dict[str, Any]:
    """Return the configuration's options for a transform. Those that it leaves open have their defaults."""
    values = {key: getattr(config, key) for key in option_keys(transform)}
    values = {key: getattr(Options, key) if value is None else value for key, value in values.items()}
    return values | {"system": system_of(config)}


def placement_options(config: RunConfig) -> dict[str, Any]:
    """Return the options of a pipeline, but for two whose values differ between training and inference."""
    options = step_options(config, Transform.PIPELINE)
    return {key: value for key, value in options.items() if key not in ("schedule", "offload")}
