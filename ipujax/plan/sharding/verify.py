"""Check that no collective is missing from the graph that each IPU runs, and that none is wrong."""

from collections.abc import Iterable

from ipujax.graph.ir import Graph, Node, Value
from ipujax.graph.mesh import Axis, ipus_along
from ipujax.graph.outlined import CALL
from ipujax.ops import across, is_pointwise, traits
from ipujax.ops.matmul import contracted_axes
from ipujax.plan.tiles.exchanges import Level
from ipujax.plan.tiles.verify import InvalidPlan


def verify_shards(graph: Graph) -> None:
    """Check that each node of a graph treats its shards and its partial sums rightly."""
    for outlined in {node.params["outlined"] for node in graph.nodes if node.primitive is CALL}:
        verify_shards(outlined.graph)
    for node in graph.walk():
        if node.channel == Level.SHARDS:
            _verify_collective(node)
            continue
        if node.primitive is CALL:
            continue
        terms = _partial(node.inputs)
        if terms and not traits(node).is_linear:
            raise _fault(node, "reads a sum that its IPUs have not yet added up")
        if terms and _narrows(node) and not node.scope.transposed:
            raise _fault(node, "narrows a sum that its IPUs have not yet added up")
        if not (terms | _summed_axes(node)) <= _partial(node.outputs):
            raise _fault(node, "takes a partial sum for the whole")
        if is_pointwise(node):
            cuts = {v.sharding.cuts for v in node.inputs if v.sharding and v.shape == node.outputs[0].shape}
            if len(cuts) > 1 and 1 not in node.outputs[0].shape:
                raise _fault(node, "combines shards that are cut differently")
        for body in node.bodies:
            verify_whole(body.outputs)


def verify_whole(results: Iterable[Value]) -> None:
    """Check that no result is still a partial sum."""
    for value in results:
        if _partial([value]):
            raise InvalidPlan(f"the result {value} is a sum that its IPUs have not added up")


def _fault(node: Node, fault: str) -> InvalidPlan:
    return InvalidPlan(f"{node.name} at {node.source} {fault}")


def _narrows(node: Node) -> bool:
    return traits(node).is_cast and node.outputs[0].itemsize < node.inputs[0].itemsize


def _partial(values: Iterable[Value]) -> set[Axis]:
    return {axis for value in values if value.sharding for axis in value.sharding.partial}


def _cutting(value: Value, dims: Iterable[int]) -> set[Axis]:
    cuts = (value.sharding.cuts[dim] for dim in dims) if value.sharding else ()
    return {axis for cut in cuts if cut for axis in cut.axes}


def _summed_axes(node: Node) -> set[Axis]:
    if inner := contracted_axes(node):
        left, right = map(_cutting, node.inputs, inner)
        if left != right:
            raise _fault(node, "multiplies shards that are cut differently")
        return left
    if traits(node).is_reduction and "axes" in node.params:
        return _cutting(node.inputs[0], node.params["axes"])
    return set()


def _verify_collective(node: Node) -> None:
    (operand,), (result,) = node.inputs, node.outputs
    axes = set(node.params["axes"])
    ipus = ipus_along(node.params["axes"])
    is_sum = across.adds_up(node)
    if is_sum and not axes <= _partial([operand]):
        raise _fault(node, "adds up what is no partial sum")
    if _partial([result]) != _partial([operand]) - axes:
        raise _fault(node, "goes along the wrong axes")
    if node.primitive is across.ALL_GATHER and _cutting(operand, [node.params["dim"]]) != axes:
        raise _fault(node, "gathers a dimension that these axes do not cut")
    grown = ipus if node.primitive is across.ALL_GATHER else 1
    shrunk = ipus if node.primitive is across.REDUCE_SCATTER else 1
    if result.size * shrunk != operand.size * grown:
        raise _fault(node, "gives a result of the wrong size")
