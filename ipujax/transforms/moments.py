"""Widen the optimizer's state beside float16 weights, and refuse state that cannot work.

Float16 rounds what is under 3e-8 to zero, so it loses the square of an everyday gradient, and an optimizer
then divides by that. Squares are found by their *degree*: the power of the gradient that a value grows with.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ipujax.graph import compat
from ipujax.ops.degrees import degrees


def is_narrow(leaf: Any) -> bool:
    """Return whether an array has less range than float32, as float16 and float8 have."""
    dtype = getattr(leaf, "dtype", None)
    if dtype is None or not jnp.issubdtype(dtype, jnp.floating):
        return False
    return jnp.finfo(dtype).maxexp < jnp.finfo(jnp.float32).maxexp


def widened(tree: Any, is_chosen: Callable[[Any], bool] = is_narrow) -> Any:
    """Convert the chosen leaves of a tree to float32."""
    return jax.tree.map(lambda leaf: leaf.astype(jnp.float32) if is_chosen(leaf) else leaf, tree)


def first_state(optimizer: Any, params: Any, is_scaled: bool) -> Any:
    """Make the state that float32 weights would have. Only plain momentum stays narrow."""
    state = optimizer.init(widened(params))
    if is_scaled or not any(map(is_narrow, jax.tree.leaves(params))):
        return state
    nodes = jax.tree.leaves(state, is_leaf=_is_momentum)
    if all(_is_momentum(node) or not jnp.issubdtype(jnp.result_type(node), jnp.inexact) for node in nodes):
        return optimizer.init(params)
    return state


def _is_momentum(node: Any) -> bool:
    return isinstance(node, optax.TraceState)


def require_wide_squares(update: compat.ClosedJaxpr, leaves: int, state_names: Sequence[str]) -> None:
    """Refuse narrow state that holds squares of gradients, in the update of `leaves` parameters."""
    new_state = update.out_avals[leaves:]
    if not any(map(is_narrow, new_state)):
        return
    inputs = [1.0 if leaves <= index < 2 * leaves else 0.0 for index in range(len(update.in_avals))]
    for name, aval, degree in zip(state_names, new_state, degrees(update, inputs)[leaves:]):
        if degree > 1 and is_narrow(aval):
            raise ValueError(
                f"{name} is {aval.dtype}, but holds squares of gradients, which {aval.dtype} rounds to zero. "
                "Start from step.init(params), or convert that state to float32"
            )
