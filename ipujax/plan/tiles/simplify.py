"""Drop work that JAX traces but that no compiler would run."""

from collections.abc import Hashable

import jax.numpy as jnp
import numpy as np

from ipujax.graph.ir import Graph, Node, Value
from ipujax.ops import is_pointwise, is_view, traits
from ipujax.ops.reductions import WIDE_SUM, summed_axes

_HALVES = np.dtype(jnp.float16), np.dtype(jnp.bfloat16)
_MOST_SHARED_BYTES = 4096  # anything larger is better made again than kept


def simplified(graph: Graph) -> Graph:
    return _with_wide_sums(_with_shared_indices(graph))


def _with_shared_indices(graph: Graph) -> Graph:
    """Work out equal indices and small masks once, and not again in every layer. Zero needs no cast."""
    firsts: dict[Hashable, Value] = {}
    replaced: dict[Value, Value] = {}
    outputs = set(graph.outputs)
    nodes = []
    for node in graph.nodes:
        if not replaced.keys().isdisjoint(node.inputs):
            node = node.reading(tuple(replaced.get(value, value) for value in node.inputs))
        if _casts_zero(node) and (result := node.outputs[0]) not in outputs:
            replaced[result] = Value((), result.dtype, data=np.zeros((), result.dtype))
            continue
        if _is_index_work(node) and (result := node.outputs[0]) not in outputs:
            operands = tuple((v.dtype, int(v.data)) if v.is_literal else v for v in node.inputs)
            key = (
                node.primitive,
                operands,
                repr(node.params),
                repr(result),
                node.placement,
                graph.placements.get(result),
            )
            if (first := firsts.setdefault(key, result)) is not result:
                replaced[result] = first
                continue
        nodes.append(node)
    return graph._replace(nodes=tuple(nodes))


def _casts_zero(node: Node) -> bool:
    """Of an integer, as in `jnp.where(keep, x, 0)`; or of a float, unless it has a sign to keep."""
    if not traits(node).is_cast or node.channel or not node.inputs[0].is_literal:
        return False
    return not any(np.asarray(node.inputs[0].data).tobytes())


def _is_index_work(node: Node) -> bool:
    for value in node.inputs:
        if value.opaque or getattr(value.dtype, "kind", "key") not in ("b", "i", "u"):
            return False
    is_small = len(node.outputs) == 1 and node.outputs[0].nbytes <= _MOST_SHARED_BYTES
    return is_small and not node.channel and (is_pointwise(node) or is_view(node))


def _with_wide_sums(graph: Graph) -> Graph:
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

    is_summed = any(summed_axes(node) and node.inputs[0] in casts for node in graph.nodes)
    return graph._replace(nodes=tuple(map(folded, graph.nodes))).pruned() if is_summed else graph
