"""Find the work that an update repeats for its parameters, so that it is planned once."""

import collections
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from ipujax.graph.ir import Graph, Node, Value
from ipujax.graph.outlined import OutlinedFunction
from ipujax.plan.structure import is_comparable, structural_key

_SEVERAL = -1  # as an owner


class _Own(NamedTuple):
    """This is the work for one parameter alone. Work with an equal `key` and `settings` is alike."""

    positions: Sequence[int]  # of its nodes in the update
    graph: Graph
    key: Hashable
    settings: object  # of the nodes. They need not be hashable


def with_outlined_functions(graph: Graph, leaves: int) -> Graph:
    """Let the parameters whose updates are alike call one function. They are the first `leaves` outputs."""
    outputs = set(graph.outputs)
    nodes: list[Node | None] = list(graph.nodes)
    for alike in _repeated(_own(graph, positions, outputs) for positions in _own_positions(graph, leaves)):
        outlined = OutlinedFunction(alike[0].graph)
        for own in alike:
            for position in own.positions:
                nodes[position] = None
            nodes[own.positions[-1]] = outlined.call(own.graph)
    return graph._replace(nodes=tuple(filter(None, nodes)))


def _repeated(works: Iterable[_Own]) -> list[list[_Own]]:
    """Group the work that is alike, and return the groups of two or more."""
    sets: dict[Hashable, list[list[_Own]]] = collections.defaultdict(list)
    for own in works:
        with_key = sets[own.key]
        for alike in with_key:
            if alike[0].settings == own.settings:
                alike.append(own)
                break
        else:
            with_key.append([own])
    return [alike for with_key in sets.values() for alike in with_key if len(alike) > 1]


def _own_positions(graph: Graph, leaves: int) -> list[list[int]]:
    """List the positions of the nodes of each parameter whose work can be taken out of the graph."""
    owners: dict[Value, int] = {}
    for leaf, value in enumerate(graph.outputs[:leaves]):
        owners[value] = _SEVERAL if value in owners else leaf
    node_owners = [_claim(node, owners) for node in reversed(graph.nodes)][::-1]

    positions: dict[int, list[int]] = collections.defaultdict(list)
    entangled = {_SEVERAL}
    for position, (node, owner) in enumerate(zip(graph.nodes, node_owners)):
        if owner is None:  # it leads only to state, and so goes with what it reads
            read = {owners.get(value, _SEVERAL) for value in node.inputs} - {_SEVERAL}
            owner = read.pop() if len(read) == 1 else _SEVERAL
            entangled |= read
            owners.update(dict.fromkeys(node.outputs, owner))
        if not (is_comparable(node) and node.outputs[0].size):
            entangled.add(owner)
        positions[owner].append(position)
    return [own for owner, own in positions.items() if owner not in entangled]


def _claim(node: Node, owners: dict[Value, int]) -> int | None:
    """Return the parameter that a node's results lead to, and mark its operands as leading there too."""
    owner = None
    for value in node.outputs:
        if (other := owners.get(value, owner)) != owner:
            owner = other if owner is None else _SEVERAL
    if owner is None:
        return None
    for value in node.outputs:
        owners[value] = owner
    for value in node.inputs:
        if owners.setdefault(value, owner) != owner:
            owners[value] = _SEVERAL
    return owner


def _own(graph: Graph, positions: Sequence[int], outputs: Collection[Value]) -> _Own:
    nodes = tuple(map(graph.nodes.__getitem__, positions))
    key = structural_key(nodes)
    inputs = tuple(value for value in key.read if not value.is_literal)
    literals = tuple(_literal(value) for value in key.read if value.is_literal)
    returned = tuple(number for number, value in enumerate(key.made) if value in outputs)
    results = tuple(key.made[number] for number in returned)
    settings = key.params, [node.context for node in nodes], [node.scope for node in nodes]
    return _Own(positions, Graph(inputs, nodes, results), (key.structure, literals, returned), settings)


def _literal(value: Value) -> Hashable:
    """Identify a literal by its bits, which tell zero from minus zero. A tracer or a key has none."""
    return value if isinstance(value.data, jax.Array) else np.asarray(value.data).tobytes()
