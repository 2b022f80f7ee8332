"""A factor graph's edges each tie together some dimensions of some values, which are best cut alike."""

import collections
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass

from ipujax.graph.control import gives_results, is_scan, wiring
from ipujax.graph.ir import Graph, Node, Value
from ipujax.hardware import System
from ipujax.ops import is_product
from ipujax.ops.dimensions import can_be_cut, dimensions
from ipujax.ops.indexing import is_indexed
from ipujax.ops.registry import Factors

End = tuple[Value, Factors]


@dataclass(eq=False, slots=True)
class FactorEdge:
    """An edge is an operation, or a wire between a loop and its bodies or an input and an output."""

    operands: tuple[End, ...]
    results: tuple[End, ...] = ()
    reduced: Collection[int] = ()
    node: Node | None = None
    runs: int = 1

    @property
    def ends(self) -> tuple[End, ...]:
        return self.operands + self.results

    @property
    def is_product(self) -> bool:
        return self.node is not None and is_product(self.node)

    @property
    def is_layer(self) -> bool:
        """Whether it is where weights meet activations."""
        return self.is_product or (self.node is not None and is_indexed(self.node))


class FactorGraph:
    """This holds the edges of a graph and its bodies, in order. `ties` must end up sharded alike."""

    def __init__(self, graph: Graph, system: System, ties: Iterable[tuple[Value, Value]] = ()) -> None:
        self.graph = graph
        self._system = system
        self.edges: dict[Hashable, FactorEdge] = dict(self._edges(graph, 1))
        self.edges.update((pair, _wire(pair, ())) for pair in ties)
        self.stacks = [
            node.inputs[position] for node in graph.walk() if node.bodies for position in wiring(node).sliced
        ]
        self.touching: dict[Value, list[FactorEdge]] = collections.defaultdict(list)
        for edge in self.edges.values():
            for value, _ in edge.ends:
                if value.size > 1:
                    self.touching[value].append(edge)

    def of_node(self, node: Node) -> FactorEdge:
        return self.edges[node]

    def of_operand(self, node: Node, position: int) -> FactorEdge:
        """Return the edge from an operand of a loop or a branch, its first end, to the inside, its last."""
        return self.edges[node, "operand", position]

    def of_result(self, node: Node, position: int) -> FactorEdge:
        """Return the edge from a result to the inside. What a loop carries shares its operand's edge."""
        carried = wiring(node).carried
        if position < len(carried):
            return self.of_operand(node, carried[position])
        return self.edges[node, "result", position]

    def _edges(self, graph: Graph, runs: int) -> Iterator[tuple[Hashable, FactorEdge]]:
        for node in graph.nodes:
            if node.bodies:
                yield from _wires(node)
                for body in node.bodies:
                    yield from self._edges(body, runs * wiring(node).trips)
            else:
                yield node, self._operation(node, runs)

    def _operation(self, node: Node, runs: int) -> FactorEdge:
        found = dimensions(node, self._system)
        if found is None:
            operands, results = (
                tuple((value, (None,) * len(value.shape)) for value in values)
                for values in (node.inputs, node.outputs)
            )
            return FactorEdge(operands, results, (), node, runs)
        operands = tuple(zip(node.inputs, found.operands, strict=True))
        return FactorEdge(
            operands, tuple(zip(node.outputs, found.results, strict=True)), found.reduced, node, runs
        )


def _wires(node: Node) -> Iterator[tuple[Hashable, FactorEdge]]:
    wires = wiring(node)
    givers = [body for number, body in enumerate(node.bodies) if gives_results(node, number)]
    inside: dict[int, list[Value]] = collections.defaultdict(list)
    for body, positions in zip(node.bodies, wires.operands):
        for value, position in zip(body.inputs, positions):
            inside[position].append(value)
    for index, position in enumerate(wires.carried):
        inside[position] += node.outputs[index], givers[0].outputs[index]
    for position, operand in enumerate(node.inputs):
        stacks = [operand] if position in wires.sliced else []
        yield (node, "operand", position), _wire([operand, *inside[position]], stacks)
    for position in range(len(wires.carried), len(node.outputs)):
        result = node.outputs[position]
        stacks = [result] if is_scan(node) else []
        yield (
            (node, "result", position),
            _wire([result, *(body.outputs[position] for body in givers)], stacks),
        )


def _wire(values: Collection[Value], stacks: Collection[Value]) -> FactorEdge:
    """Tie some values together. A trip of a scan takes one row of each of the `stacks`."""
    is_cut = all(map(can_be_cut, values))

    def factors(value: Value) -> Factors:
        first = -1 if value in stacks else 0
        return tuple(dim if is_cut and dim >= 0 else None for dim in range(first, first + len(value.shape)))

    return FactorEdge(tuple((value, factors(value)) for value in values))
