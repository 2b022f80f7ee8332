"""Running a model forward over any number of rows, as evaluation and prediction do."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

import ipujax
from ipujax.train.config import RunConfig
from ipujax.train.objective import Objective
from ipujax.train.reproducible import compiler_options, reproducible
from ipujax.train.tasks.datasets import Batches, one_ahead, row_count
from ipujax.train.workloads import placement_options

Forward = Callable[[Any, Any], Any]  # of the parameters and some rows

_MOST_MICRO_BATCHES = 8  # thousands, as training may have, would be nearly all padding


def inference(objective: Objective) -> Forward:
    """Return the objective's outputs as a function of the parameters and any number of rows."""
    if objective.state_shapes is None:
        return over_rows(objective.infer, objective.config)
    return _in_order(objective)


def _in_order(objective: Objective) -> Forward:
    """Run a model with state on one micro-batch after another, as training does, starting from zeros."""
    config = objective.config
    options: dict[str, Any] = _options(config) | {"micro_batches": 1, "replicas": 1}
    piped = ipujax.pipeline(objective.infer_with_state, has_state=True, **options)
    # Donated, the state is updated in place. To copy a large one would take longer than the rest of a call.
    step = jax.jit(piped, donate_argnums=1, compiler_options=compiler_options())

    def run(params: Any, rows: Any) -> Any:
        # On a named device, as the step returns it, or the second call would compile again.
        state = jax.device_put(optax.tree.zeros_like(objective.state_shapes), jax.local_devices()[0])

        def forward(params: Any, batch: Any) -> Any:
            nonlocal state
            outputs, state = step(params, state, batch)
            return outputs

        return in_batches(forward, config.need("batch_size") // config.need("micro_batches"))(params, rows)

    return run


def over_rows(fn: Forward, config: RunConfig) -> Forward:
    """Run `fn(params, micro_batch)` on the configured IPUs, for any number of rows, with one compilation."""
    return in_batches(reproducible(pipelined(fn, config)), call_rows(config))


def pipelined(fn: Forward, config: RunConfig) -> Any:
    """Return `fn` as a pipeline on the configured IPUs, which takes `call_rows` rows."""
    return ipujax.pipeline(fn, **_options(config))


def _options(config: RunConfig) -> dict[str, Any]:
    return placement_options(config) | {
        "micro_batches": _micro_batches(config),
        "offload": "auto" if config.offload == "auto" else None,
        "schedule": "phased" if config.schedule == "phased" else "grouped",
    }


def call_rows(config: RunConfig) -> int:
    """Return how many rows one call of the pipeline takes."""
    return config.need("batch_size") // config.need("micro_batches") * _micro_batches(config)


def in_batches(forward: Forward, size: int) -> Forward:
    """Make a function of `size` rows take any number, by padding the last batch."""

    def run(params: Any, rows: Any) -> Any:
        count = row_count(rows)
        batches = one_ahead(iter(Batches(rows, size, np.arange(count))))
        outputs = [jax.device_get(forward(params, batch)) for batch in batches]
        return jax.tree.map(lambda *parts: np.concatenate(parts)[:count], *outputs)

    return run


def _micro_batches(config: RunConfig) -> int:
    return min(config.need("micro_batches"), _MOST_MICRO_BATCHES)
