"""Work out beforehand what depends on no input, and turn constant powers into products and roots."""

from collections.abc import Mapping

import numpy as np

from ipujax import ops
from ipujax.graph.ir import Folded, Graph, Node, Value
from ipujax.ops import scalars
from ipujax.ops.pointwise import is_cheap
from ipujax.ops.rule import NARROW

# A constant takes its memory for good. [assumed] These are 3 and 712 bytes on each of an IPU's tiles.
_MOST_CHEAP_BYTES = 2**12
_MOST_DEAR_BYTES = 2**20


def fold_scalars(graph: Graph) -> Graph:
    """Replace exact arithmetic on known scalars, and on arrays that repeat one, by its result."""
    known: dict[Value, np.ndarray] = {}
    literals: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        if not _reads_known(node, known):
            nodes.append(node)
            continue
        operands = [known[value] if value in known else scalars.of_literal(value) for value in node.inputs]
        if not node.channel:
            node = node.substituted(literals)
        if (number := scalars.evaluate(node, operands)) is not None:
            (result,) = node.outputs
            known[result] = number
            literal = Value((), result.dtype, data=number)
            if result.shape:
                node = scalars.repeat(literal, node)
            else:
                literals[result] = literal
        nodes += scalars.as_products_and_roots(node, operands) or [node]
    return graph._replace(nodes=tuple(nodes))


def _reads_known(node: Node, known: Mapping[Value, np.ndarray]) -> bool:
    """Return whether a node reads a folded value, or has a literal last, as any that can be folded does."""
    return bool(node.inputs) and (node.inputs[-1].is_literal or not known.keys().isdisjoint(node.inputs))


def fold_tables(graph: Graph) -> Graph:
    """Make constants of small masks and indices, and of tables that are dear to compute, such as sines."""
    makers: dict[Value, Node] = {}
    dear: set[Value] = set()
    for node in graph.nodes:
        if _is_constant(node, makers):
            makers[node.outputs[0]] = node
            if not is_cheap(node) or not dear.isdisjoint(node.inputs):
                dear.add(node.outputs[0])
    if not makers:
        return graph
    recipe = tuple(makers.values())
    computed = set(graph.outputs)
    needed = set(graph.outputs)
    fused: set[Value] = set()  # a chain would make these where it needs them, with no exchange
    constants: dict[Value, Value] = {}
    for node in reversed(graph.nodes):
        result = node.outputs[0] if node.outputs else None
        if result in makers:
            if result not in needed:
                continue
            most_bytes = _MOST_DEAR_BYTES if result in dear else _MOST_CHEAP_BYTES
            gains = result in dear or not result.shape or result not in fused
            if gains and result.nbytes <= most_bytes and result not in computed and not ops.is_view(node):
                data = Folded(recipe, result)
                constants[result] = Value(result.shape, result.dtype, data=data, sharding=result.sharding)
                continue
        for value in node.inputs:
            if value in makers:
                needed.add(value)
                if node.channel:
                    computed.add(value)
                elif ops.is_pointwise(node) and node.outputs[0].shape == value.shape:
                    fused.add(value)
    homes = {constant: makers[value].placement for value, constant in constants.items() if value.shape}
    return graph.substituted(constants)._replace(placements={**graph.placements, **homes})


def _is_constant(node: Node, makers: Mapping[Value, Node]) -> bool:
    """Return whether a node's result is the same in every call, whatever the rounding."""
    for value in node.inputs:
        if value not in makers and (value.data is None or value.nbytes > _MOST_CHEAP_BYTES):
            return False
    if len(node.outputs) != 1 or node.channel or not (ops.is_pointwise(node) or ops.is_view(node)):
        return False
    operation, result = ops.traits(node), node.outputs[0]
    is_plain = isinstance(result.dtype, np.dtype) and not result.opaque and not operation.is_random
    return is_plain and not (operation.rounds and result.dtype in NARROW)
