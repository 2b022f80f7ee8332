"""Simplify the sums that need less work than JAX traces for them."""

from itertools import pairwise
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from ipujax.graph.ir import Builtin, Graph, Node, Value
from ipujax.ops import scalars, traits, views
from ipujax.ops.reductions import WIDE_SUM, summed_axes

_HALVES = np.dtype(jnp.float16), np.dtype(jnp.bfloat16)

# Adding zeros changes nothing but the sign of a zero. XLA would drop a plain `x + 0`.
PLUS_ZERO = Builtin("copy", lambda x: jnp.where(x == 0, jnp.zeros_like(x), x))


class _Padded(NamedTuple):
    """A padded array is zero but for some parts along one axis."""

    axis: int
    parts: dict[int, Value]  # by where they start


def join_padded_terms(graph: Graph) -> Graph:
    """Concatenate the parts of a sum of padded arrays, such as the gradient of a stack that is sliced."""
    padded: dict[Value, _Padded] = {}
    sums: dict[Value, Node] = {}
    for node in graph.nodes:
        if padding := views.padding(node):
            if scalars.is_zeros(node.inputs[1], {}) and not node.channel:
                axis, start = padding
                padded[node.outputs[0]] = _Padded(axis, {start: node.inputs[0]})
        elif padded and traits(node).is_addition and all(value in padded for value in node.inputs):
            (result,) = node.outputs
            is_local = graph.placements.get(result, node.placement) == node.placement
            if is_local and (both := _joined(*map(padded.__getitem__, node.inputs))):
                padded[result], sums[result] = both, node
    if not sums:
        return graph
    others = (node for node in graph.nodes if not (node.outputs and node.outputs[0] in sums))
    read = {*graph.outputs, *(value for node in others for value in node.inputs)}
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.outputs and (result := node.outputs[0]) in sums and result in read:
            whole = views.concatenate(padded[result].parts, padded[result].axis, node, nodes)
            node = node.beside(PLUS_ZERO, (whole,), result)
        nodes.append(node)
    return graph._replace(nodes=tuple(nodes))


def _joined(left: _Padded, right: _Padded) -> _Padded | None:
    """Return the sum of two padded arrays, unless their parts overlap."""
    if left.axis != right.axis or not left.parts.keys().isdisjoint(right.parts):
        return None
    parts = dict(sorted((left.parts | right.parts).items()))
    overlaps = any(start + parts[start].shape[left.axis] > after for start, after in pairwise(parts))
    return None if overlaps else _Padded(left.axis, parts)


def widen_sums(graph: Graph) -> Graph:
    """Let a float32 sum read narrow floats itself, where JAX first makes a wide copy of them."""
    casts = {
        node.outputs[0]: node
        for node in graph.nodes
        if traits(node).is_cast and node.inputs[0].dtype in _HALVES and node.outputs[0].dtype == np.float32
    }

    def folded(node: Node) -> Node:
        cast = casts.get(node.inputs[0]) if summed_axes(node) else None
        if (
            cast is None
            or cast.placement != node.placement
            or graph.placements.get(cast.inputs[0], node.placement) != node.placement
        ):
            return node
        return node.replace(primitive=WIDE_SUM, inputs=cast.inputs)

    return graph._replace(nodes=tuple(map(folded, graph.nodes))) if casts else graph
