"""Primitives that are better said with others, which have rules."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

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
    if node.name == "run_state":  # its implementation turns the refs of its body into values
        return functools.partial(node.primitive.impl, **params)
    return None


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
