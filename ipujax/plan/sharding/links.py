"""A graph as links: each ties together some dimensions of some values, which are best cut alike."""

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
class Link:
    """An operation, or a wire between a loop and its bodies, or between an input and an output."""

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


class Network:
    """The links of a graph and its bodies, in order. `ties` are values that must end up sharded alike."""

    def __init__(self, graph: Graph, system: System, ties: Iterable[tuple[Value, Value]] = ()) -> None:
        self.graph = graph
        self._system = system
        self.links: dict[Hashable, Link] = dict(self._links(graph, 1))
        self.links.update((pair, _wire(pair, ())) for pair in ties)
        self.stacks = [
            node.inputs[place] for node in graph.walk() if node.bodies for place in wiring(node).sliced
        ]
        self.touching: dict[Value, list[Link]] = collections.defaultdict(list)
        for link in self.links.values():
            for value, _ in link.ends:
                if value.size > 1:
                    self.touching[value].append(link)

    def of_node(self, node: Node) -> Link:
        return self.links[node]

    def of_operand(self, node: Node, place: int) -> Link:
        """Of a loop or a branch. Its first end is the operand, and its last is inside."""
        return self.links[node, "operand", place]

    def of_result(self, node: Node, place: int) -> Link:
        """Likewise. What a loop carries has one link for both."""
        carried = wiring(node).carried
        if place < len(carried):
            return self.of_operand(node, carried[place])
        return self.links[node, "result", place]

    def _links(self, graph: Graph, runs: int) -> Iterator[tuple[Hashable, Link]]:
        for node in graph.nodes:
            if node.bodies:
                yield from _wires(node)
                for body in node.bodies:
                    yield from self._links(body, runs * wiring(node).trips)
            else:
                yield node, self._operation(node, runs)

    def _operation(self, node: Node, runs: int) -> Link:
        found = dimensions(node, self._system)
        if found is None:
            operands, results = (
                tuple((value, (None,) * len(value.shape)) for value in values)
                for values in (node.inputs, node.outputs)
            )
            return Link(operands, results, (), node, runs)
        operands = tuple(zip(node.inputs, found.operands, strict=True))
        return Link(operands, tuple(zip(node.outputs, found.results, strict=True)), found.reduced, node, runs)


def _wires(node: Node) -> Iterator[tuple[Hashable, Link]]:
    wires = wiring(node)
    givers = [body for number, body in enumerate(node.bodies) if gives_results(node, number)]
    inside: dict[int, list[Value]] = collections.defaultdict(list)
    for body, places in zip(node.bodies, wires.operands):
        for value, place in zip(body.inputs, places):
            inside[place].append(value)
    for index, place in enumerate(wires.carried):
        inside[place] += node.outputs[index], givers[0].outputs[index]
    for place, operand in enumerate(node.inputs):
        stacks = [operand] if place in wires.sliced else []
        yield (node, "operand", place), _wire([operand, *inside[place]], stacks)
    for place in range(len(wires.carried), len(node.outputs)):
        result = node.outputs[place]
        stacks = [result] if is_scan(node) else []
        yield (node, "result", place), _wire([result, *(body.outputs[place] for body in givers)], stacks)


def _wire(values: Collection[Value], stacks: Collection[Value]) -> Link:
    """A trip of a scan takes one row of each of the `stacks`."""
    is_cut = all(map(can_be_cut, values))

    def factors(value: Value) -> Factors:
        first = -1 if value in stacks else 0
        return tuple(dim if is_cut and dim >= 0 else None for dim in range(first, first + len(value.shape)))

    return Link(tuple((value, factors(value)) for value in values))
