"""Compute equal subexpressions once, unless keeping the result would cost more than making it again."""

import functools
from collections.abc import Hashable

from ipujax import ops
from ipujax.graph.ir import COPY, Graph, Node, Value
from ipujax.ops import scalars
from ipujax.ops.pointwise import is_cheap

_INDEX_BYTES = 2**12  # of indices and masks that even a checkpoint may keep
_SMALL_SHARE = 1 / 8  # of the largest result of a product: what is no larger is kept, however cheap


def share_subexpressions(graph: Graph) -> Graph:
    """Let the readers of a repeated result read its earlier copy.

    Equal values are found whether or not they are shared, so dear work on cheap operands is done once.
    """
    repeats = _repeats(graph)
    if not repeats:
        return graph
    lifetimes = _Lifetimes(graph)
    outputs = set(graph.outputs)
    latest: dict[Node, Node] = {}  # for the first of some equal nodes, the last that is still computed
    shared: dict[Value, Value] = {}
    nodes = []
    for index, node in enumerate(graph.nodes):
        first = repeats.get(node)
        if first is not None:
            earlier = latest.get(first, first)
            if not is_cheap(node) or lifetimes.is_worth_keeping(earlier, index):
                for own, other in zip(node.outputs, earlier.outputs):
                    shared[own] = other
                    lifetimes.extend(other, own)
                    if own in outputs:  # which needs memory of its own
                        nodes.append(node if is_cheap(node) else node.beside(COPY, (other,), own))
                continue
            latest[first] = node
        nodes.append(node)
    return graph._replace(nodes=tuple(dict.fromkeys(nodes))).substituted(shared)


def _repeats(graph: Graph) -> dict[Node, Node]:
    """Return, for each node that repeats an earlier one, the first that gives the same results."""
    identities: dict[Value, Hashable] = {}  # of the values that are not the first of their kind
    firsts: dict[Hashable, Node] = {}
    repeats = {}
    recomputation = 0
    was_recomputed = False
    for node in graph.nodes:
        if node.scope.recomputed and not was_recomputed:
            recomputation += 1
        was_recomputed = node.scope.recomputed
        key: list[Hashable] = [node.name, node.placement]
        for value in node.inputs:
            key.append(scalars.identity(value) if value.is_literal else identities.get(value, value))
        if was_recomputed and not _is_index_work(node):
            key.append(recomputation)  # a checkpoint shares nothing with the work around it
        first = firsts.setdefault(tuple(key), node)
        if first is node or not ops.is_pure(node):
            continue
        if not _is_same(first, node, graph):
            first = firsts.setdefault((*key, _hash_of_params(node)), node)
            if first is node or not _is_same(first, node, graph):
                continue
        repeats[node] = first
        identities.update(zip(node.outputs, first.outputs))
    return repeats


def _is_index_work(node: Node) -> bool:
    for value in (*node.inputs, *node.outputs):
        if value.nbytes > _INDEX_BYTES or getattr(value.dtype, "kind", "key") not in ("b", "i", "u"):
            return False
    return True


def _hash_of_params(node: Node) -> Hashable:
    try:
        return hash(tuple(node.params.values()))
    except TypeError:
        return None


def _is_same(first: Node, node: Node, graph: Graph) -> bool:
    """Return whether two nodes with one name and equal operands do the same."""
    if first.primitive != node.primitive or first.context != node.context or not ops.is_pure(first):
        return False
    if not ops.has_plain_params(node) and None in (_hash_of_params(first), _hash_of_params(node)):
        return False  # they might not compare
    if first.params != node.params:
        return False
    return all(
        (a.shape, a.dtype, a.sharding, a.opaque) == (b.shape, b.dtype, b.sharding, False)
        and graph.placements.get(a) == graph.placements.get(b)
        for a, b in zip(first.outputs, node.outputs, strict=True)
    )


class _Lifetimes:
    """This knows how long each value lives, counted in the products and loops before its last reader."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._layers_before = [0]
        largest_bytes = 0
        for node in graph.nodes:
            is_product = ops.is_product(node)
            self._layers_before.append(self._layers_before[-1] + (1 if is_product or node.bodies else 0))
            if is_product:
                largest_bytes = max(largest_bytes, node.outputs[0].nbytes)
        self._small_bytes = max(_INDEX_BYTES, _SMALL_SHARE * largest_bytes)

    @functools.cached_property
    def _ends(self) -> dict[Value, int]:
        """Return the position after each value's last reader, which may read it through views."""
        nodes = self._graph.nodes
        ends = dict.fromkeys(self._graph.outputs, len(nodes))
        for index in reversed(range(len(nodes))):
            node = nodes[index]
            end = max(ends.get(value, 0) for value in node.outputs) if ops.is_view(node) else index + 1
            for value in node.inputs:
                if ends.get(value, 0) < end:
                    ends[value] = end
        return ends

    def is_worth_keeping(self, earlier: Node, index: int) -> bool:
        """Return whether a cheap result is small, or need wait through no product to be read at an index."""
        result = earlier.outputs[0]
        if result.nbytes <= self._small_bytes:
            return True
        if ops.is_view(earlier):  # it is free, and would keep what is behind it alive
            return False
        return self._layers_before[self._ends.get(result, 0)] >= self._layers_before[index]

    def extend(self, value: Value, replaced: Value) -> None:
        """Note that a value also serves the readers of another."""
        if value.nbytes > self._small_bytes:
            self._ends[value] = max(self._ends.get(value, 0), self._ends.get(replaced, 0))
