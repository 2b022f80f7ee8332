"""Rewrite the primitives that are better said with others, which have rules."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from ipujax.graph import sparse_formats
from ipujax.graph.ir import Node

_POOLS = {
    "reduce_window_max": jax.lax.reduce_max,
    "reduce_window_min": jax.lax.reduce_min,
    "reduce_window_sum": jax.lax.reduce_sum,
}
_LARGE_WINDOW = 256  # elements


def rewrite(node: Node) -> Callable[..., Any] | None:
    """Return a function of the node's operands that replaces it, if one should."""
    params = node.params
    if node.name == "broadcast_in_dim" and list(axes := params["broadcast_dimensions"]) != sorted(axes):
        return lambda x: jax.lax.broadcast_in_dim(
            x.transpose(np.argsort(axes)), params["shape"], sorted(axes)
        )
    if node.name in _POOLS and _has_large_separate_windows(node):
        return functools.partial(_pooled_by_reduction, node)
    if node.name == "ragged_dot_general" and _has_ragged_batch(node):
        numbers = params["ragged_dot_dimension_numbers"].dot_dimension_numbers
        dtype = node.outputs[0].dtype
        return lambda left, right, _: jax.lax.dot_general(left, right, numbers, preferred_element_type=dtype)
    if node.name == "run_state":  # its implementation turns the refs of its body into values
        return functools.partial(node.primitive.impl, **params)
    return sparse_formats.opened(node)


def _has_large_separate_windows(node: Node) -> bool:
    params = node.params
    windows = params["window_dimensions"]
    is_plain = {*params["base_dilation"], *params["window_dilation"]} == {1} and not np.any(params["padding"])
    steps = zip(node.outputs[0].shape, windows, params["window_strides"])
    abut = all(positions == 1 or stride == window for positions, window, stride in steps)
    return is_plain and abut and node.outputs[0].size > 0 and math.prod(windows) >= _LARGE_WINDOW


def _pooled_by_reduction(node: Node, x: jax.Array) -> jax.Array:
    """Pool by a reduction, which can share a large window out among tiles as pooling cannot."""
    sides = list(zip(node.outputs[0].shape, node.params["window_dimensions"]))
    covered = jax.lax.slice(x, (0,) * x.ndim, [positions * window for positions, window in sides])
    return _POOLS[node.name](covered.reshape(sum(sides, ())), range(1, 2 * x.ndim, 2))


def _has_ragged_batch(node: Node) -> bool:
    """Return whether the ragged axis is a batch axis, so that the groups make no difference."""
    numbers = node.params["ragged_dot_dimension_numbers"]
    _, (batch, _) = numbers.dot_dimension_numbers
    return len(node.inputs) == 3 and numbers.lhs_ragged_dimensions[0] in batch
