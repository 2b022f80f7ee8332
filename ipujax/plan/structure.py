"""A structural key says what some nodes compute, whatever their values are called."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

from ipujax.graph.ir import Node, Value
from ipujax.ops import has_plain_params


class StructuralKey(NamedTuple):
    """Nodes with an equal `structure` and `params` differ at most in their constants and their scopes."""

    structure: Hashable
    params: list[Mapping[str, Any]]  # they need not be hashable
    read: list[Value]  # what the nodes are given, constants included, in order of use
    made: list[Value]


def is_comparable(node: Node) -> bool:
    """Return whether a node has no effects, and has parameters that `==` can compare."""
    return (has_plain_params(node) or bool(node.channel)) and not node.has_effects


def structural_key(nodes: Iterable[Node]) -> StructuralKey:
    """Return the key of some nodes, which must all be comparable."""
    structure: list[Hashable] = []
    params = []
    read = []
    made = []
    numbers: dict[Value, int] = {}
    for node in nodes:
        structure += node.primitive, node.channel, node.scope.skew, node.scope.stationary
        params.append(node.params)
        for value in node.inputs:
            if value not in numbers:
                numbers[value] = len(numbers)
                read.append(value)
            structure.append(numbers[value])
        for value in node.outputs:
            numbers[value] = len(numbers)
            made.append(value)
    for value in numbers:
        structure += value.shape, value.dtype, value.sharding, value.opaque, value.is_literal
    return StructuralKey(tuple(structure), params, read, made)
