"""Give every node and value an IPU, and copy over the links what is needed elsewhere."""

from collections.abc import Mapping, Sequence

from ipujax.graph.control import gives_results, is_cond, wiring
from ipujax.graph.ir import COPY, FIRST_IPU, Graph, Node, Placement, Value, producers, total_bytes
from ipujax.ops import is_product, is_view
from ipujax.plan.provenance import WeightFlow


def place_nodes(
    graph: Graph,
    homes: Mapping[Value, Placement],
    returns: Mapping[int, Value | Placement],
    default: Placement = FIRST_IPU,
) -> Graph:
    """Place each node by its marker, or else by its inputs that have `homes`, or by its largest operand.

    Other inputs live where they are first used. `returns` are outputs that must end up on a placement,
    or beside an input.
    """
    nodes = _Assignment(graph, homes, default).nodes
    placements = dict(homes)
    made_by = producers(nodes)
    placed = []
    copies: dict[tuple[Value, Placement], Value] = {}

    def bring(value: Value, placement: Placement, reader: Node) -> Value:
        if value.is_literal or placements.setdefault(value, placement) == placement:
            return value
        if (value, placement) not in copies:
            maker, copy = made_by.get(value), value.another()
            if maker and is_cheap_view(maker):  # a broadcast is repeated there, not sent
                inputs = tuple(bring(operand, placement, reader) for operand in maker.inputs)
                placed.append(maker.replace(inputs=inputs, outputs=(copy,), placement=placement))
            else:
                placed.append(reader.beside(COPY, (value,), copy, placement=placement, channel="link"))
            copies[value, placement], placements[copy] = copy, placement
        return copies[value, placement]

    for node in nodes:
        if node.bodies or _has_remote_operand(node, placements):
            wanted, given = _placements_around(node)
            inputs = [bring(value, placement, node) for value, placement in zip(node.inputs, wanted)]
            placed.append(node.reading(tuple(inputs)))
            placements.update(zip(node.outputs, given))
        else:
            placed.append(node)
            for value in node.outputs:
                placements[value] = node.placement
    for value in graph.inputs:
        placements.setdefault(value, default)
    outputs = list(graph.outputs)
    for index, like in returns.items():
        placement = placements[like] if isinstance(like, Value) else like
        outputs[index] = bring(outputs[index], placement, made_by.get(outputs[index]) or Node(COPY, (), ()))
    return Graph(graph.inputs, tuple(placed), tuple(outputs), placements)


def _has_remote_operand(node: Node, placements: Mapping[Value, Placement]) -> bool:
    """Return whether a node has an operand that lies elsewhere, or has no placement yet."""
    return any(placements.get(value) != node.placement for value in node.inputs if not value.is_literal)


def is_cheap_view(node: Node) -> bool:
    """Return whether a view has no more behind it than it shows, and so is better remade than kept."""
    return is_view(node) and len(node.outputs) == 1 and total_bytes(node.inputs) <= node.outputs[0].nbytes


def on_placement(graph: Graph, placement: Placement) -> Graph:
    """Run all of a graph's nodes, loops included, on one placement."""
    nodes = (
        node.replace(placement=placement, bodies=tuple(on_placement(b, placement) for b in node.bodies))
        if node.bodies
        else node.on(placement)
        for node in graph.nodes
    )
    return graph._replace(nodes=tuple(nodes), placements=dict.fromkeys(graph.inputs, placement))


class _Assignment:
    """This decides each node's placement, in the order of the graph."""

    def __init__(self, graph: Graph, homes: Mapping[Value, Placement], default: Placement) -> None:
        self.nodes = list(graph.nodes)
        self._known = dict(homes)
        self._weights = WeightFlow(graph, homes, enters=lambda node: False).aliases.keys()
        # Where a value was multiplied with a weight of some size. That weight's gradient belongs there.
        self._met: dict[tuple[Value, int], Placement] = {}
        undecided = [index for index in range(len(self.nodes)) if not self._follow_operands(index)]
        # The rest join their first reader, or failing that any operand.
        orphans = [index for index in reversed(undecided) if not self._follow_readers(index)]
        for index in reversed(orphans):
            self._settle(index, self._placement_of_largest(self.nodes[index].inputs) or default)

    def _follow_operands(self, index: int) -> bool:
        node = self.nodes[index]
        if self._weights.isdisjoint(node.inputs):
            placement = (
                _marked_placement(node)
                or self._placement_of_gradient(node)
                or self._placement_of_largest_operand(node)
            )
        else:
            weights = [value for value in node.inputs if value in self._weights]
            placement = _marked_placement(node) or self._placement_of_largest(weights)
            if placement and is_product(node):
                self._met.update(
                    ((value, weight.size), placement) for weight in weights for value in node.inputs
                )
        if placement:
            self._settle(index, placement)
        return bool(placement)

    def _follow_readers(self, index: int) -> bool:
        placement = next(
            (self._known[value] for value in self.nodes[index].outputs if value in self._known), None
        )
        if placement:
            self._settle(index, placement)
        return bool(placement)

    def _placement_of_gradient(self, node: Node) -> Placement | None:
        if not is_product(node) or not node.scope.transposed:
            return None
        return next(
            filter(None, (self._met.get((value, node.outputs[0].size)) for value in node.inputs)), None
        )

    def _placement_of_largest_operand(self, node: Node) -> Placement | None:
        """Return the placement of a node's largest operand, or None if that has none yet."""
        size = max([value.size for value in node.inputs], default=0)
        return self._placement_of_largest(node.inputs, size)

    def _placement_of_largest(self, values: Sequence[Value], least_size: int = 0) -> Placement | None:
        """Return the placement of the largest value that has one, among those of at least `least_size`."""
        placement = None
        for value in values:
            if value.size >= least_size and value in self._known and not value.is_literal:
                placement = self._known[value]
                least_size = value.size + 1
        return placement

    def _settle(self, index: int, placement: Placement) -> None:
        node = self.nodes[index] = self.nodes[index].on(placement)
        if node.bodies:
            self._settle_bodies(index)
            return
        for value in node.inputs:
            self._known.setdefault(value, placement)
        for value in node.outputs:
            self._known[value] = placement

    def _settle_bodies(self, index: int) -> None:
        """Place a loop. If all its weights are on one IPU it runs there, and the rest is brought once."""
        node = self.nodes[index]
        homes = {self._known[value] for value in node.inputs if value in self._weights}
        has_one_home = homes == {node.placement}
        node = self.nodes[index] = _with_placed_bodies(node, {} if has_one_home else self._known)
        wanted, given = _placements_around(node)
        for value, where in zip(node.inputs, wanted):
            self._known.setdefault(value, where)
        self._known.update(zip(node.outputs, given))


def _marked_placement(node: Node) -> Placement | None:
    if node.scope.ipu is not None:
        return (node.scope.ipu,)
    for body in node.bodies:
        if placement := next(filter(None, map(_marked_placement, body.nodes)), None):
            return placement
    return None


def _with_placed_bodies(node: Node, known: Mapping[Value, Placement]) -> Node:
    """Place a node's bodies by the operands that have a placement. The largest body decides the rest."""
    wires, bodies = wiring(node), list(node.bodies)
    operand_placements = {
        i: known[value] for i, value in enumerate(node.inputs) if value in known and value.size > 1
    }
    if len(set(operand_placements.values())) < 2:
        operand_placements = {}
    returns: dict[int, Value | Placement] = {}
    for number in sorted(range(len(bodies)), key=lambda number: -len(bodies[number].nodes)):
        body, operands = bodies[number], wires.operands[number]
        homes = {
            value: operand_placements[i] for value, i in zip(body.inputs, operands) if i in operand_placements
        }
        if not is_cond(node):
            carried = (value for value, i in zip(body.inputs, operands) if i in wires.carried)
            returns = dict(enumerate(carried)) if gives_results(node, number) else {}
        body = bodies[number] = place_nodes(body, homes, returns, node.placement)
        operand_placements.update(zip(operands, map(body.placement, body.inputs)))
        returns = {
            i: body.placements[value] for i, value in enumerate(body.outputs) if value in body.placements
        } | returns
    return node.replace(bodies=tuple(bodies))


def _placements_around(node: Node) -> tuple[list[Placement], list[Placement]]:
    """Return where a node wants its operands, and where it leaves its results."""
    wanted, given = [node.placement] * len(node.inputs), [node.placement] * len(node.outputs)
    if node.bodies:
        wires = wiring(node)
        for number, (body, operands) in enumerate(zip(node.bodies, wires.operands)):
            for value, index in zip(body.inputs, operands):
                wanted[index] = body.placement(value)
            if gives_results(node, number):
                given = [
                    body.placements.get(value, placement) for value, placement in zip(body.outputs, given)
                ]
        given[: len(wires.carried)] = wanted[wires.carried.start : wires.carried.stop]
    return wanted, given
