"""Primitives that are better said with others, which have rules."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.graph import compat
from ipujax.graph.control import wiring
from ipujax.graph.ir import Node

RAGGED = "masked_ragged_product"  # the scope of its parts


def rewrite(node: Node) -> Callable[..., Any] | None:
    """A function of the node's operands that takes its place, if one should."""
    params = node.params
    if node.name == "broadcast_in_dim" and list(axes := params["broadcast_dimensions"]) != sorted(axes):
        return lambda x: jax.lax.broadcast_in_dim(
            x.transpose(np.argsort(axes)), params["shape"], sorted(axes)
        )
    if node.name == "ragged_dot_general" and len(node.inputs) == 3 and len(node.inputs[2].shape) == 1:
        return functools.partial(
            _masked_product, params["ragged_dot_dimension_numbers"], node.outputs[0].dtype
        )
    if node.name == "while" and params["cond_jaxpr"].out_avals[0].shape:
        return functools.partial(_masked_loop, node)
    return None


def _masked_loop(node: Node, *operands: jax.Array) -> list[jax.Array]:
    """A `while` under `vmap`. It runs until all its elements finish. Finished ones keep their values."""
    wires = wiring(node)

    def run(body_index: int, key: str, carried: list[jax.Array]) -> list[jax.Array]:
        fixed = [operands[i] for i in wires.operands[body_index] if i not in wires.carried]
        return compat.as_function(node.params[key])(*fixed, *carried)

    def tested(carried: list[jax.Array]) -> Any:
        return run(0, "cond_jaxpr", carried)[0], carried

    def step(state: Any) -> Any:
        is_going, before = state

        def kept(new: jax.Array, old: jax.Array) -> jax.Array:
            mask = jax.lax.broadcast_in_dim(is_going, old.shape, tuple(range(is_going.ndim)))
            return jax.lax.select(mask, new, old)

        return tested(list(map(kept, run(1, "body_jaxpr", before), before)))

    start = tested([operands[i] for i in wires.carried])
    return jax.lax.while_loop(lambda state: state[0].any(), step, start)[1]


@jax.named_scope(RAGGED)
def _masked_product(
    numbers: Any, dtype: Any, left: jax.Array, right: jax.Array, sizes: jax.Array
) -> jax.Array:
    """A ragged product. An IPU's exchanges are fixed in advance, so every group meets every row."""
    (left_inner, right_inner), (left_batch, right_batch) = numbers.dot_dimension_numbers
    (ragged,) = numbers.lhs_ragged_dimensions
    product = functools.partial(jax.lax.dot_general, preferred_element_type=dtype)
    if ragged in left_batch:
        return product(left, right, numbers.dot_dimension_numbers)
    rows = jax.lax.broadcasted_iota(sizes.dtype, (*left.shape, 1), ragged)
    stops = sizes.cumsum()
    by_group = jnp.where((stops - sizes <= rows) & (rows < stops), left[..., None], jnp.zeros((), left.dtype))
    if ragged in left_inner:
        result = product(by_group, right, numbers.dot_dimension_numbers)
        return jnp.moveaxis(result, left.ndim - len(left_inner), 0)
    inner = (*left_inner, left.ndim), (*right_inner, *numbers.rhs_group_dimensions)
    return product(by_group, right, (inner, (left_batch, right_batch)))
