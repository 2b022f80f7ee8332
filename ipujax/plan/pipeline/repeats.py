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
    """The work that is for one parameter alone. With an equal `form` and `settings`, it is alike."""

    places: Sequence[int]  # of its nodes in the update
    graph: Graph
    form: Hashable
    settings: object  # of the nodes. They need not be hashable


def with_outlined_functions(graph: Graph, leaves: int) -> Graph:
    """The first outputs are so many parameters. Those whose work is alike call one outlined function."""
    outputs = set(graph.outputs)
    nodes: list[Node | None] = list(graph.nodes)
    for alike in _repeated(_own(graph, places, outputs) for places in _own_places(graph, leaves)):
        outlined = OutlinedFunction(alike[0].graph)
        for own in alike:
            for place in own.places:
                nodes[place] = None
            nodes[own.places[-1]] = outlined.call(own.graph)
    return graph._replace(nodes=tuple(filter(None, nodes)))


def _repeated(works: Iterable[_Own]) -> list[list[_Own]]:
    """The sets of two or more that are alike."""
    sets: dict[Hashable, list[list[_Own]]] = collections.defaultdict(list)
    for own in works:
        of_form = sets[own.form]
        for alike in of_form:
            if alike[0].settings == own.settings:
                alike.append(own)
                break
        else:
            of_form.append([own])
    return [alike for of_form in sets.values() for alike in of_form if len(alike) > 1]


def _own_places(graph: Graph, leaves: int) -> list[list[int]]:
    """For each parameter whose work can be taken out of the graph, the places of its nodes."""
    owners: dict[Value, int] = {}
    for leaf, value in enumerate(graph.outputs[:leaves]):
        owners[value] = _SEVERAL if value in owners else leaf
    node_owners = [_claim(node, owners) for node in reversed(graph.nodes)][::-1]

    places: dict[int, list[int]] = collections.defaultdict(list)
    entangled = {_SEVERAL}
    for place, (node, owner) in enumerate(zip(graph.nodes, node_owners)):
        if owner is None:  # it leads only to state, and so goes with what it reads
            read = {owners.get(value, _SEVERAL) for value in node.inputs} - {_SEVERAL}
            owner = read.pop() if len(read) == 1 else _SEVERAL
            entangled |= read
            owners.update(dict.fromkeys(node.outputs, owner))
        if not (is_comparable(node) and node.outputs[0].size):
            entangled.add(owner)
        places[owner].append(place)
    return [own for owner, own in places.items() if owner not in entangled]


def _claim(node: Node, owners: dict[Value, int]) -> int | None:
    """The parameter that a node's results lead to, which its operands then lead to as well."""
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


def _own(graph: Graph, places: Sequence[int], outputs: Collection[Value]) -> _Own:
    nodes = tuple(map(graph.nodes.__getitem__, places))
    form = structural_key(nodes)
    inputs = tuple(value for value in form.read if not value.is_literal)
    literals = tuple(_literal(value) for value in form.read if value.is_literal)
    returned = tuple(number for number, value in enumerate(form.made) if value in outputs)
    results = tuple(form.made[number] for number in returned)
    settings = form.params, [node.context for node in nodes], [node.scope for node in nodes]
    return _Own(places, Graph(inputs, nodes, results), (form.structure, literals, returned), settings)


def _literal(value: Value) -> Hashable:
    """By its bits, which tell zero from minus zero. A tracer or a key has none to show."""
    return value if isinstance(value.data, jax.Array) else np.asarray(value.data).tobytes()
