"""Do once, before a loop, what no trip changes."""

from ipujax import ops
from ipujax.graph.control import is_cond, is_scan, wiring, with_fixed_operands
from ipujax.graph.ir import Graph, Node, total_bytes
from ipujax.ops.pointwise import is_cheap
from ipujax.plan.provenance import is_derived, parameter_sources
from ipujax.plan.tiles.fuse import Views


def hoist_invariants(graph: Graph) -> Graph:
    """Move what each loop repeats to just before it, from the innermost loop outwards."""
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.bodies and not is_cond(node) and not (is_scan(node) and wiring(node).trips < 2):
            node = node.replace(bodies=tuple(map(hoist_invariants, node.bodies)))
            for number in range(len(node.bodies)):
                node = _hoisted(node, number, nodes)
        nodes.append(node)
    return graph._replace(nodes=tuple(nodes))


def _hoisted(loop: Node, number: int, before: list[Node]) -> Node:
    """Append what one of a loop's bodies repeats to the nodes `before` it, and return the loop without it."""
    wires, body = wiring(loop), loop.bodies[number]
    outer = {
        inner: loop.inputs[position]
        for inner, position in zip(body.inputs, wires.operands[number])
        if position < wires.carried.start and body.placement(inner) == loop.placement
    }
    fixed = parameter_sources(body, outer, lambda node, _: not _may_leave(node, loop, body))
    invariant = [node for node in body.nodes if is_derived(node, fixed)]
    views = Views(invariant)
    leaving = {node for node in invariant if _gains(node, views)}
    if not leaving:
        return loop
    staying = body._replace(nodes=tuple(node for node in body.nodes if node not in leaving)).pruned()
    read = staying.reads()
    given = [value for node in invariant if node in leaving for value in node.outputs if value in read]
    for node in Graph((), tuple(invariant), tuple(given)).pruned().nodes:
        outer.update((value, value.another()) for value in node.outputs)
        before.append(node.substituted(outer).replace(outputs=tuple(outer[value] for value in node.outputs)))
    staying = staying._replace(placements={**body.placements, **dict.fromkeys(given, loop.placement)})
    return with_fixed_operands(loop, number, staying, {value: outer[value] for value in given})


def _may_leave(node: Node, loop: Node, body: Graph) -> bool:
    """Return whether a node is plain work on the loop's own IPU, which no checkpoint repeats on purpose."""
    is_checkpointed = node.scope.recomputed and not loop.scope.recomputed
    placements = {node.placement, *(body.placements.get(value, node.placement) for value in node.outputs)}
    return ops.is_pure(node) and not is_checkpointed and placements == {loop.placement}


def _gains(node: Node, views: Views) -> bool:
    """Return whether work is dear, or leaves the loop no more to keep than its operands would."""
    if ops.is_view(node):
        return False
    return not is_cheap(node) or total_bytes(node.outputs) <= total_bytes(views.all_roots(node.inputs))
