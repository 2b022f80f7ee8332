"""A training step for a model that carries state from one batch to the next.

The state travels with the optimizer's, so the loop and its checkpoints need no case of their own for it.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import optax


class Carried(NamedTuple):
    """The optimizer's state, with the model's beside it."""

    optimizer: Any
    state: Any

    @property
    def scale(self) -> Any:
        """The automatic loss scale."""
        return self.optimizer.scale

    @property
    def skipped(self) -> Any:
        """Whether the automatic loss scale skipped the last update."""
        return self.optimizer.skipped


class CarryingStep:
    """A `train_step` with `has_state`, called as one without. Its `opt_state` is a `Carried`."""

    def __init__(self, step: Any, state_shapes: Any) -> None:
        self._step = step
        self._state_shapes = state_shapes
        self.plan, self.report, self.numerics, self.eval_shape = (
            functools.partial(_unpacked, method)
            for method in (step.plan, step.report, step.numerics, step.eval_shape)
        )

    def init(self, params: Any) -> Carried:
        """Return the optimizer's first state, and zeros for the model's."""
        return Carried(self._step.init(params), optax.tree.zeros_like(self._state_shapes))

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[Any, Carried, Any]:
        params, state, opt_state, loss = _unpacked(self._step, *args, **kwargs)
        return params, Carried(opt_state, state), loss


def for_new_epoch(opt_state: Any) -> Any:
    """Clear any state that the model carries, since it has seen the items that are about to come again."""
    if isinstance(opt_state, Carried):
        return opt_state._replace(state=optax.tree.zeros_like(opt_state.state))
    return opt_state


def _unpacked(fn: Callable[..., Any], params: Any, held: Carried, *args: Any, **kwargs: Any) -> Any:
    return fn(params, held.state, held.optimizer, *args, **kwargs)
