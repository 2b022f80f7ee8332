"""Running a model forward over any number of rows, as evaluation and prediction do."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import ipujax
from ipujax.train.config import RunConfig
from ipujax.train.tasks.datasets import Batches, one_ahead, row_count
from ipujax.train.workloads import placement_options

Forward = Callable[[Any, Any], Any]  # of the parameters and some rows

_MOST_MICRO_BATCHES = 8  # thousands, as training may have, would be nearly all padding


def over_rows(fn: Forward, config: RunConfig) -> Forward:
    """Run `fn(params, micro_batch)` on the configured IPUs, for any number of rows, with one compilation."""
    return in_batches(pipelined(fn, config), call_rows(config))


def pipelined(fn: Forward, config: RunConfig) -> Any:
    """Return `fn` as a pipeline on the configured IPUs, which takes `call_rows` rows."""
    options = {
        "micro_batches": _micro_batches(config),
        "offload": "auto" if config.offload == "auto" else None,
        "schedule": "phased" if config.schedule == "phased" else "grouped",
    }
    return ipujax.pipeline(fn, **placement_options(config) | options)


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
