"""Keep a micro-batch of weight 0 out of the gradients, when replicas meet in the loss.

Such a micro-batch cannot simply be skipped, since the other replicas' cotangents flow through it. Its own
loss has a cotangent of 0, but may be 0 / 0, and 0 times NaN is NaN. So whatever follows from that cotangent
alone is set to 0 before it meets a collective, mixes with what came from one, or leaves as a gradient.
"""

from ipujax.graph.ir import Graph, Node, Value
from ipujax.ops.pointwise import MASK_COTANGENT
from ipujax.ops.rule import is_float
from ipujax.plan.tiles.exchanges import Level


def without_weightless_cotangents(graph: Graph) -> Graph:
    """Rewrite a differentiated graph, whose last input is the cotangent of the loss."""
    cotangent = graph.inputs[-1]
    own: dict[Value, Node | None] = {cotangent: None}  # with the nodes that make them
    mixed: set[Value] = set()
    masked: dict[Value, Value] = {}
    nodes = []

    def mask(value: Value) -> Value:
        maker = own.get(value)
        if maker is None or not is_float(value.dtype):
            return value
        if value not in masked:
            masked[value] = value.another()
            nodes.append(maker.beside(MASK_COTANGENT, (value, cotangent), masked[value]))
        return masked[value]

    for node in graph.nodes:
        reads_own = not own.keys().isdisjoint(node.inputs)
        if not mixed.isdisjoint(node.inputs) or (reads_own and _meets_replicas(node)):
            node = node.reading(tuple(map(mask, node.inputs)))
            mixed.update(node.outputs)
        elif reads_own:
            own.update(dict.fromkeys(node.outputs, node))
        nodes.append(node)
    outputs = tuple(map(mask, graph.outputs))
    return graph._replace(nodes=tuple(nodes), outputs=outputs)


def _meets_replicas(node: Node) -> bool:
    inner = (each for body in node.bodies for each in body.walk())
    return any(each.channel == Level.REPLICAS for each in (node, *inner))
