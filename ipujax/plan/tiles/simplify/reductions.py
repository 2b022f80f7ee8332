"""Simplify reductions: a sum squares its own terms, and a reduction of one term is a view."""

import numpy as np

from ipujax.graph.ir import Graph, Node, Value, producers
from ipujax.ops import pointwise, traits, views
from ipujax.ops.reductions import SQUARE_SUM, summed_axes


def drop_trivial_reductions(graph: Graph) -> Graph:
    """Turn each reduction along axes of length one into a view. The gradient of a broadcast makes many."""

    def viewed(node: Node) -> Node:
        operation = traits(node)
        if not (operation.is_reduction and operation.joined_by):
            return node
        (operand,), (result,) = node.inputs, node.outputs
        is_trivial = operand.size == result.size > 0 and operand.dtype == result.dtype
        if not is_trivial or operand.is_literal or not graph.is_local(node):
            return node
        return views.with_unit_axes(operand, result, node)

    return graph._replace(nodes=tuple(map(viewed, graph.nodes)))


def fold_squares(graph: Graph) -> Graph:
    """Let a float32 sum square its terms, and widen them first, if nothing else reads the squares."""
    squares = producers(filter(pointwise.is_square, graph.nodes))
    if not any(summed_axes(node) and node.inputs[0] in squares for node in graph.nodes):
        return graph
    casts = producers(node for node in graph.nodes if traits(node).is_cast and _widens(node))
    reads = graph.reads()

    def behind(value: Value, makers: dict[Value, Node], reader: Node) -> Value:
        maker = makers.get(value)
        is_beside = maker is not None and maker.placement == reader.placement and graph.is_local(maker)
        return maker.inputs[0] if maker and is_beside else value

    def folded(node: Node) -> Node:
        if not summed_axes(node) or node.inputs[0].dtype != np.float32 or reads[node.inputs[0]] > 1:
            return node
        terms = behind(node.inputs[0], squares, node)
        if terms is node.inputs[0] or terms.shape != node.inputs[0].shape:
            return node
        return node.replace(primitive=SQUARE_SUM, inputs=(behind(terms, casts, node),))

    return graph._replace(nodes=tuple(map(folded, graph.nodes)))


def _widens(cast: Node) -> bool:
    return cast.inputs[0].dtype == np.float16 and cast.outputs[0].dtype == np.float32
