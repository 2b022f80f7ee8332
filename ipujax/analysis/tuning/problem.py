"""A model to tune, as shapes: its traces for each size of micro-batch, and its real reports."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax

from ipujax.graph.ir import Value, total_bytes
from ipujax.plan.pipeline.update import Update
from ipujax.plan.stages.assignment import MicroBatchFunction
from ipujax.report import Report
from ipujax.train import RunConfig
from ipujax.transforms import train_step
from ipujax.transforms.micro_batches import micro_batch_types, rows_per_micro_batch, types_of
from ipujax.transforms.trace_cache import cache_for_new_step
from ipujax.transforms.tracing import Loss, trace_loss, trace_update


@dataclass(eq=False)
class Problem:
    loss_fn: Callable[..., Any]
    optimizer: Any
    params: Any
    state: Any
    batch: Any  # of one update
    key: Any
    options: Mapping[str, Any]  # of `train_step`, which the search passes on untouched
    config: RunConfig | None = None  # that all this was made from
    given_opt_state: Any = None

    @property
    def shards_optimizer(self) -> bool:
        return bool(self.options.get("shard_optimizer", True))

    @functools.cached_property
    def batch_size(self) -> int:
        return rows_per_micro_batch(self.batch, 1, 1)

    @functools.cached_property
    def most_micro_batches(self) -> int:
        """Any number of micro-batches that the batch can be cut into divides this."""
        micro_batches = math.gcd(
            *(leaf.shape[0] if leaf.shape else 1 for leaf in jax.tree.leaves(self.batch))
        )
        try:
            rows_per_micro_batch(self.batch, 1, micro_batches)
        except ValueError:  # such as one GraphsTuple
            return 1
        return micro_batches

    @functools.cached_property
    def opt_state(self) -> Any:
        if self.given_opt_state is not None:
            return self.given_opt_state
        step = train_step(self.loss_fn, self.optimizer, loss_scale=self.options.get("loss_scale"))
        return jax.eval_shape(step.init, self.params)

    @functools.cached_property
    def state_ratio(self) -> float:
        """Bytes of optimizer state for each byte of parameters."""
        return _bytes(self.opt_state) / max(1, _bytes(self.params))

    @functools.cached_property
    def parameter_bytes(self) -> int:
        return _bytes(self.params)

    def traced(self, rows: int) -> tuple[MicroBatchFunction, Update]:
        """The traces that `train_step` will find in its caches."""
        loss = Loss(self.loss_fn, bool(self.options.get("has_aux")), bool(self.options.get("has_state")))
        micro_batch = micro_batch_types(self.batch, self.batch_size // rows)
        try:
            with jax.disable_jit(False):
                traced = trace_loss(
                    cache_for_new_step(), loss, self.params, self.state, micro_batch, self.key
                )
        except Exception as error:
            error.add_note(
                f"While tracing a micro-batch of {rows} rows. micro_batch_size= keeps to one size."
            )
            raise
        params, opt_state = types_of((self.params, self.opt_state))
        update = trace_update(
            cache_for_new_step(),
            self.optimizer,
            self.options.get("loss_scale"),
            params,
            opt_state,
            traced.loss,
        )
        return traced.function.for_step(update.update.frozen_leaves, False), update.update

    def report(self, options: Mapping[str, Any]) -> Report:
        step = train_step(self.loss_fn, self.optimizer, **{**self.options, **options})
        state = [self.state] * bool(self.options.get("has_state"))
        return step.report(self.params, *state, self.opt_state, self.batch, self.key)


def _bytes(tree: Any) -> int:
    return total_bytes(map(Value.of, jax.tree.leaves(tree)))
