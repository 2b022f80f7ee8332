"""Cast a streamed weight wherever it is used, and only the part that is used, so that no copy waits."""

from collections.abc import Iterable, Mapping

from ipujax.graph.control import wiring
from ipujax.graph.ir import Graph, Node, Value
from ipujax.ops import is_product, is_view, traits
from ipujax.ops.rule import is_float
from ipujax.plan.provenance import WeightFlow


def with_late_casts(graph: Graph, streamed: Iterable[Value]) -> Graph:
    """Cast each streamed weight anew after each product or loop, since it is loaded anew too."""
    floats = [value for value in streamed if not value.opaque and is_float(value.dtype)]
    if not floats:
        return graph
    weights = WeightFlow(graph, floats, passes=lambda node: traits(node).selects and is_view(node)).aliases
    casts: dict[Value, Node] = {}
    made: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        selects = traits(node).selects
        if traits(node).is_cast and node.inputs[0] in weights:
            if is_float(node.outputs[0].dtype):
                casts[node.outputs[0]] = node
        elif selects and (cast := casts.get(node.inputs[0])):
            uncast = Value(node.outputs[0].shape, cast.inputs[0].dtype)
            nodes.append(node.replace(inputs=(*cast.inputs, *node.inputs[1:]), outputs=(uncast,)))
            node = cast.replace(inputs=(uncast,), outputs=node.outputs, placement=node.placement)
            if is_view(nodes[-1]):
                casts[node.outputs[0]] = node
        elif casts:
            node = _casting_inside(node, casts) if node.bodies else node
            for value in node.inputs:
                if value in casts and value not in made:
                    made[value] = value.another()
                    nodes.append(casts[value].replace(outputs=(made[value],)))
            node = node.reading(tuple(made.get(value, value) for value in node.inputs))
            if is_product(node) or node.bodies:
                made.clear()
        nodes.append(node)
    return graph._replace(nodes=tuple(nodes)).pruned() if casts else graph


def _casting_inside(node: Node, casts: Mapping[Value, Node]) -> Node:
    wires, bodies = wiring(node), []
    moved = {
        i: casts[value] for i, value in enumerate(node.inputs) if value in casts and i not in wires.carried
    }
    for body, operands in zip(node.bodies, wires.operands):
        inputs, first, placements = list(body.inputs), [], dict(body.placements)
        for position, (value, index) in enumerate(zip(body.inputs, operands)):
            if cast := moved.get(index):
                inputs[position] = Value(value.shape, cast.inputs[0].dtype)
                placements[inputs[position]] = body.placement(value)
                first.append(
                    cast.replace(
                        inputs=(inputs[position],), outputs=(value,), placement=body.placement(value)
                    )
                )
        bodies.append(Graph(tuple(inputs), (*first, *body.nodes), body.outputs, placements))
    inputs = (moved[i].inputs[0] if i in moved else value for i, value in enumerate(node.inputs))
    return node.replace(inputs=tuple(inputs), bodies=tuple(bodies))
