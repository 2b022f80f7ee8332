"""From a configuration to the arguments of `ipujax.train_step`, as shapes. No data is read or allocated."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import optax

import ipujax
from ipujax.train.config import RunConfig
from ipujax.train.defaults import resolve
from ipujax.train.loop.optimizers import optimizer
from ipujax.train.tasks.objectives import Task

_PLACEMENT = (
    "replicas", "micro_batches", "shards", "execution", "stages", "memory_proportion", "partials", "overflow",
)  # fmt: skip
_TRAINING = ("schedule", "recompute", "offload", "loss_scale")
STEP_KEYS = ("system", *_PLACEMENT, *_TRAINING)


class Workload(NamedTuple):
    """`ipujax.train_step(loss_fn, optimizer, **options)` and the shapes that it is called on."""

    loss_fn: Callable[..., jax.Array]  #: `(params, piece, key)`
    optimizer: optax.GradientTransformation
    params: Any
    batch: Callable[[int], Any]  #: the shapes of a batch of so many rows
    options: dict[str, Any]
    batch_size: int

    def step(self, **options: Any) -> Any:
        """The training step, with any options replaced."""
        return ipujax.train_step(self.loss_fn, self.optimizer, **self.options | options)

    def arguments(self, step: Any) -> tuple[Any, Any, Any, Any]:
        """The shapes of `(params, opt_state, batch, key)`."""
        opt_state, key = jax.eval_shape(step.init, self.params), jax.eval_shape(jax.random.key, 0)
        return self.params, opt_state, self.batch(self.batch_size), key

    def report(self, **options: Any) -> "ipujax.Report":
        step = self.step(**options)
        return step.report(*self.arguments(step))


def workload(config: RunConfig, steps: int | None = None) -> Workload:
    """What `config` would train. `steps` is the length of the rate's schedule, and changes no cost."""
    config = resolve(config)
    task = Task(config)
    return Workload(
        loss_fn=task.loss,
        optimizer=optimizer(config, steps or config.steps or 1000),
        params=task.param_shapes(),
        batch=task.batch_shapes,
        options=step_options(config) | {"weight": task.weight},
        batch_size=config.need("batch_size"),
    )


def with_config(report: "ipujax.Report", config: RunConfig) -> "ipujax.Report":
    """The report with the run's settings, but for those that it has anyway. Reports name no directories."""
    known = ("version", "system", "micro_batch_size")
    values = {key: value for key, value in config.to_dict().items() if key not in known}
    if config.data:
        values["data"] = Path(config.data).name
    if config.pretrained and Path(config.pretrained).expanduser().exists():
        values["pretrained"] = Path(config.pretrained).name
    return ipujax.Report(report.plan, values)


def placement_options(config: RunConfig) -> dict[str, Any]:
    """The options that training and inference share."""
    fields = dict(config.system) if isinstance(config.system, dict) else {"base": config.system}
    system = ipujax.system(fields.pop("base", "bow"), **fields)
    return {"system": system} | {key: getattr(config, key) for key in _PLACEMENT}


def step_options(config: RunConfig) -> dict[str, Any]:
    return placement_options(config) | {key: getattr(config, key) for key in _TRAINING}
