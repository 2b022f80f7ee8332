"""How the operands and results of `scan`, `while` and `cond` meet those of their bodies."""

from typing import NamedTuple

from ipujax.graph import compat
from ipujax.graph.ir import Graph, Node, Value


class Wiring(NamedTuple):
    """The last body gives the node's results; a `cond`'s other branches give them too."""

    operands: tuple[tuple[int, ...], ...]  # for each body, the operand behind each of its inputs
    carried: range  # operands that the first results replace after each trip
    sliced: range  # operands that a trip takes one row of
    trips: int  # as priced: a `while` loop's are not known


def wiring(node: Node) -> Wiring:
    count = len(node.inputs)
    if node.name == "scan":
        consts, carry = compat.scan_arity(dict(node.params))
        rows = range(consts + carry, count)
        return Wiring((tuple(range(count)),), range(consts, consts + carry), rows, node.params["length"])
    if node.name == "while":
        first = node.params["cond_nconsts"]
        carried = range(first + node.params["body_nconsts"], count)
        return Wiring(((*range(first), *carried), tuple(range(first, count))), carried, range(0), 1)
    return Wiring((tuple(range(1, count)),) * len(node.bodies), range(0), range(0), 1)


def gives_results(node: Node, body_index: int) -> bool:
    """False only for the predicate of a `while` loop."""
    return node.name != "while" or body_index == 1


def forwarded(graph: Graph) -> list[Value]:
    """A graph's outputs, with each that scans only pass along replaced by the value that went in."""
    sources: dict[Value, Value] = {}
    for node in graph.nodes:
        if node.name == "scan":
            operands = dict(zip(node.bodies[0].inputs, node.inputs))
            for result, inner in zip(node.outputs, forwarded(node.bodies[0])):
                if inner in operands and operands[inner].shape == result.shape:
                    sources[result] = sources.get(operands[inner], operands[inner])
    return [sources.get(value, value) for value in graph.outputs]
