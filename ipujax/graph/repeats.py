"""Find the runs of nodes that a function repeats, such as its layers, so that each is differentiated once."""

import collections
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ipujax.graph.control import is_checkpoint
from ipujax.graph.ir import Graph, Node, Value

_PLAIN_NUMBERS = int, float, complex, np.generic, np.ndarray  # unlike a key or a tracer, these have bits


class Span(NamedTuple):
    """A span is a run of a graph's nodes. Those with an equal `key` compute the same, at the same lines."""

    start: int
    nodes: Sequence[Node]
    read: list[Value]  # what its nodes are given, but for the numbers that are built in
    returned: list[Value]  # what later nodes or the graph's outputs need
    key: Hashable


def spans(graph: Graph, runs: Sequence[tuple[int, bool]]) -> Iterator[Span]:
    """Cut a graph into spans. `runs` are lengths that no span crosses, and whether each must stay whole."""
    kinds: dict[Hashable, int] = {}
    numbers = [kinds.setdefault(_kind(node), len(kinds)) for node in graph.nodes]
    counts = collections.Counter(numbers)
    last_reads = {value: position for position, node in enumerate(graph.nodes) for value in node.inputs}
    last_reads |= dict.fromkeys(graph.outputs, len(graph.nodes))
    stop = 0
    for length, is_whole in runs:
        start, stop = stop, stop + length
        starts = [start] if is_whole else list(_starts(numbers, counts, range(start, stop)))
        for first, end in zip(starts, [*starts[1:], stop]):
            yield _span(first, graph.nodes[first:end], numbers[first:end], last_reads)


def _kind(node: Node) -> Hashable:
    """Identify an operation by its settings, its literals and the calls that led to it."""
    settings = tuple(node.params.items())
    if node.has_effects or not _is_hashable(settings):  # as a custom derivative's rules may not be
        return node
    literals = tuple(_bits(value) if _is_built_in(value, node) else None for value in node.inputs)
    costs = node.scope.trips, node.scope.skew, node.scope.stationary
    return node.primitive, settings, literals, node.context, node.traceback, costs


def _is_hashable(settings: object) -> bool:
    try:
        hash(settings)
    except TypeError:
        return False
    return True


def _is_built_in(value: Value, node: Node) -> bool:
    """Return whether an operand is a number that is part of its operation. A checkpoint's are arguments."""
    return value.is_literal and isinstance(value.data, _PLAIN_NUMBERS) and not is_checkpoint(node)


def _bits(value: Value) -> Hashable:
    return value.dtype, type(value.data), np.asarray(value.data).tobytes()


def _starts(kinds: Sequence[int], counts: collections.Counter[int], positions: range) -> Iterator[int]:
    """Start a span wherever its rarest operation comes round again. One that never does stands alone."""
    seen: set[int] = set()
    rarest = 1
    for position in positions:
        kind, count = kinds[position], counts[kinds[position]]
        if 1 in (count, rarest) or (kind in seen and count == rarest):
            seen, rarest = set(), count
            yield position
        seen.add(kind)
        rarest = min(rarest, count)


def _span(start: int, nodes: Sequence[Node], kinds: Sequence[int], last_reads: dict[Value, int]) -> Span:
    numbers: dict[Value, int] = {}
    wiring, read, returned = [], [], []
    for node in nodes:
        for value in node.inputs:
            if _is_built_in(value, node):
                continue
            if value not in numbers:
                numbers[value] = len(numbers)
                read.append(value)
            wiring.append(numbers[value])
        for value in node.outputs:
            numbers[value] = len(numbers)
            # A checkpoint gives all its results, so that it does not matter which ones a layer uses.
            if is_checkpoint(node) or last_reads.get(value, start) >= start + len(nodes):
                returned.append(value)
    types = tuple((value.shape, value.dtype) for value in read)
    key = tuple(kinds), tuple(wiring), types, tuple(numbers[value] for value in returned)
    return Span(start, nodes, read, returned, key)
