"""A model with its task's loss and batch shapes, from a resolved configuration alone. No data is read here.

The loss is a weighted mean and `weight` is its denominator, so an update does not depend on how its batch is
cut into micro-batches.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ipujax.models import family_of
from ipujax.train.config import RunConfig
from ipujax.train.tasks.classes import balanced_weights
from ipujax.train.tasks.datasets import Dataset
from ipujax.train.tasks.registry import task_of


class Objective:
    """The functions of the parameters and a batch that training and inference put on the IPUs."""

    def __init__(self, config: RunConfig) -> None:
        self.config = config
        self.task = task_of(config)
        self.module = family_of(config).build(config)
        self._is_balanced = config.class_weights == "balanced" and "class_weights" in self.task.keys

    def batch_shapes(self, rows: int) -> Any:
        """Return the shapes of a batch of so many rows."""
        return self.task.batch_shapes(self.config, rows)

    def training_shapes(self, rows: int) -> Any:
        """Return the shapes of a batch that has been through `weighting`, which makes floats of a mask."""
        batch = self.batch_shapes(rows)
        if not self._is_balanced:
            return batch
        return self.task.reweighted(batch, self.task.targets(batch)[1].update(dtype=jnp.float32))

    def weighting(self, dataset: Dataset) -> Callable[[Any], Any]:
        """Return the function that gives a training batch its `class_weights`.

        It runs on the host, so folds share one compiled step although each has weights of its own.
        """
        if not self._is_balanced:
            return lambda batch: batch
        by_class = balanced_weights(dataset.labels_of(dataset.splits["train"]), self.config.need("outputs"))

        def weighted(batch: Any) -> Any:
            labels, weights = self.task.targets(batch)
            return self.task.reweighted(batch, weights * by_class[np.where(weights > 0, labels, 0)])

        return weighted

    def init(self, key: jax.Array) -> Any:
        """Draw random parameters. That is done in float32, so that every precision starts from the same."""
        row = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), self.batch_shapes(1))
        params = {}

        def initialize(batch: Any, mutable: Any = False) -> Any:
            outputs, variables = self.module.init_with_output(key, batch)
            params.update(variables["params"])
            return (outputs, variables) if mutable else outputs

        # Through the task, so that the module sees the batch as it will in a step.
        self.task.logits(self.config, initialize, row)
        return optax.tree.cast(params, jnp.float16 if self.config.precision.startswith("float16") else None)

    def param_shapes(self) -> Any:
        """Return the shapes of the parameters, without allocating them."""
        return jax.eval_shape(lambda: self.init(jax.random.key(0)))

    @functools.cached_property
    def state_shapes(self) -> Any:
        """The shapes of the state that the model carries, or None if it carries none."""
        if not family_of(self.config).carries_state:
            return None
        return jax.eval_shape(self.module.init, jax.random.key(0), self.batch_shapes(1))["state"]

    def weight(self, batch: Any) -> jax.Array:
        """Return the total weight of a batch's labels."""
        return self.task.targets(batch)[1].sum(dtype=jnp.float32)

    def loss(self, params: Any, batch: Any, key: jax.Array | None = None) -> jax.Array:
        """Return the weighted mean loss, with dropout if there is a `key`."""
        return self._mean_loss(self._logits(params, batch, key), batch)

    def infer(self, params: Any, batch: Any) -> dict[str, jax.Array]:
        """Return each label's `loss`, and the task's other outputs."""
        return self._outputs(self._logits(params, batch, None), batch)

    def loss_with_state(self, params: Any, state: Any, batch: Any, key: jax.Array | None = None) -> Any:
        """Do as `loss` does for a model that carries state, and return the new state too."""
        logits, state = self._logits_with_state(params, state, batch, key)
        return self._mean_loss(logits, batch), state

    def infer_with_state(self, params: Any, state: Any, batch: Any) -> Any:
        """Do as `infer` does for a model that carries state, and return the new state too."""
        logits, state = self._logits_with_state(params, state, batch, None)
        return self._outputs(logits, batch), state

    def _logits_with_state(self, params: Any, state: Any, batch: Any, key: jax.Array | None) -> Any:
        rngs = None if key is None else {"dropout": key}
        model = self.module.bind({"params": params, "state": state}, rngs=rngs, mutable="state")
        logits = self.task.logits(self.config, functools.partial(model, train=key is not None), batch)
        return logits.astype(jnp.float32), model.variables["state"]

    def _mean_loss(self, logits: jax.Array, batch: Any) -> jax.Array:
        labels, weights = self.task.targets(batch)
        return (self.task.losses(logits, labels) * weights).sum() / jnp.maximum(self.weight(batch), 1)

    def _outputs(self, logits: jax.Array, batch: Any) -> dict[str, jax.Array]:
        loss = self.task.losses(logits, self.task.targets(batch)[0])
        return {"loss": loss} | self.task.outputs(logits, batch)

    def _logits(self, params: Any, batch: Any, key: jax.Array | None) -> jax.Array:
        rngs = None if key is None else {"dropout": key}
        model = functools.partial(self.module.apply, {"params": params}, train=key is not None, rngs=rngs)
        return self.task.logits(self.config, model, batch).astype(jnp.float32)
