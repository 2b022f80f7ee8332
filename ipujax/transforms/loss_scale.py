"""Apply an optimizer's update, with the loss scaling that float16 gradients need."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ipujax.ops.rule import accumulator_dtype, is_float
from ipujax.transforms import moments

# PopART's rule (popx/op/lossscaleupdatex.cpp): halve if more than this share of the gradients lies
# in the top seven eighths of float16's range, and otherwise double.
_HIGH = 65504 / 8
_HIGH_SHARE = 1e-7
_FIRST_SCALE = 2.0**10
LEAST_SCALE = 2.0**-14
_PATIENCE_STEPS = 200  # an overflow may lie in activations, which the rule cannot see: wait before doubling


class ScaledState(NamedTuple):
    """This is the optimizer's state under `loss_scale="auto"`."""

    inner: Any
    scale: jax.Array
    waiting_steps: jax.Array

    @property
    def skipped(self) -> jax.Array:
        """Whether the last step overflowed."""
        return self.waiting_steps == _PATIENCE_STEPS


def with_scale(state: Any) -> ScaledState:
    """Put the first automatic scale beside an optimizer's state."""
    return ScaledState(state, jnp.float32(_FIRST_SCALE), jnp.int32(0))


def largest_scale(loss_dtype: Any) -> float:
    """Return the largest scale. It is the loss's cotangent, so it must fit the loss's type."""
    return 2.0**15 if loss_dtype == jnp.float16 else 2.0**24


def apply(
    optimizer: optax.GradientTransformation,
    loss_scale: float | str | None,
    params: Any,
    grads: Any,
    state: Any,
    loss: Any,
) -> tuple[Any, Any]:
    """Return new parameters and state, from gradients that carry the scale."""
    if loss_scale != "auto":
        return _unscaled_step(optimizer, params, grads, state, loss, loss_scale)

    moved, inner = _unscaled_step(optimizer, params, grads, state.inner, loss, state.scale)
    leaves = [grad for grad, old, new in zip(*map(jax.tree.leaves, (grads, params, moved))) if new is not old]
    finite = jnp.array([jnp.isfinite(leaf).all() for leaf in leaves], bool).all()
    high = sum((jnp.abs(leaf) >= _HIGH).sum(dtype=jnp.float32) for leaf in leaves)
    halves = ~finite | (high > _HIGH_SHARE * sum(leaf.size for leaf in leaves))
    scale = state.scale * jnp.where(halves, 0.5, jnp.where(state.waiting_steps > 0, 1.0, 2.0))
    waiting_steps = jnp.where(finite, jnp.maximum(state.waiting_steps - 1, 0), _PATIENCE_STEPS)
    params, inner = jax.tree.map(
        lambda new, old: old if new is old else jnp.where(finite, new, old),
        (moved, inner),
        (params, state.inner),
    )
    return params, ScaledState(inner, scale.clip(LEAST_SCALE, largest_scale(loss.dtype)), waiting_steps)


def _unscaled_step(
    optimizer: Any, params: Any, grads: Any, state: Any, loss: Any, scale: Any
) -> tuple[Any, Any]:
    """Run the optimizer in float32, since squares, norms and unscaled gradients underflow in float16.

    There is no master copy: each new weight is narrowed once. The state keeps its own types.
    """
    is_narrow = moments.is_narrow if scale is None else _is_short
    wide_params, grads = moments.widened((params, grads), is_narrow)
    if scale is not None:
        grads = jax.tree.map(lambda leaf: leaf / scale, grads)
    if any(map(is_narrow, jax.tree.leaves(state))):
        expected = jax.eval_shape(optimizer.init, wide_params)  # it may ask for a narrow moment itself
        updates, new = _updates(optimizer, wide_params, grads, _typed_like(state, expected), loss)
        new = _typed_like(new, state)
    else:
        updates, new = _updates(optimizer, wide_params, grads, state, loss)
    return jax.tree.map(_moved, params, updates), new


def _moved(param: jax.Array, update: Any) -> Any:
    """Apply an update, but not to integers, which weight decay would wear down, nor if it is NumPy's zero."""
    if _is_frozen(update) or not jnp.issubdtype(param.dtype, jnp.inexact):
        return param
    return optax.apply_updates(param, update)


def _is_frozen(update: Any) -> bool:
    return isinstance(update, np.generic) and bool(update == 0)


def _is_short(leaf: jax.Array) -> bool:
    return is_float(leaf.dtype) and leaf.dtype != accumulator_dtype(leaf.dtype)


def _typed_like(tree: Any, model: Any) -> Any:
    return jax.tree.map(lambda x, like: x if x.dtype == like.dtype else x.astype(like.dtype), tree, model)


def _updates(optimizer: Any, params: Any, grads: Any, state: Any, loss: Any) -> tuple[Any, Any]:
    if isinstance(grads, optax.LookaheadParams):  # it takes the gradient of its fast weights alone
        grads = grads.fast
    if any(map(_is_line_search, jax.tree.leaves(state, is_leaf=_is_line_search))):
        raise TypeError("optimizer: a line search runs the loss again; use linesearch=None, or ipujax.jit")
    try:
        return optimizer.update(grads, state, params, value=loss)
    except TypeError:  # wrappers hide the signature that would say whether it takes a value
        return optimizer.update(grads, state, params)


def _is_line_search(state: Any) -> bool:
    return isinstance(state, optax.ScaleByZoomLinesearchState | optax.ScaleByBacktrackingLinesearchState)
