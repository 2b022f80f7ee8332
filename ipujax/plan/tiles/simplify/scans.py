"""Let a scan slice the rows that it indexes by its counter, and drop what nothing reads of it."""

import collections
from collections.abc import Mapping

import numpy as np

from ipujax import ops
from ipujax.graph.control import Carry, Scan, is_scan
from ipujax.graph.ir import Graph, Node, Value, producers
from ipujax.ops import indexing, scalars, views
from ipujax.plan.tiles.simplify.sums import PLUS_ZERO

Known = dict[Value, np.ndarray]  # a scalar, or its value at each row of a scan
_MOST_ROWS = 2**16  # for which indices are worked out


def scan_indexed_rows(graph: Graph) -> Graph:
    """Make `weights[i]` in a `fori_loop`, and its gradient, what a `scan` over the weights would be."""
    makers = producers(graph.nodes)
    known: Known = {}
    forwarded: dict[Value, Value] = {}
    nodes: list[Node] = []
    for node in graph.nodes:
        if is_scan(node) and 1 < node.params["length"] <= _MOST_ROWS:
            rewriter = _RowRewriter(node.substituted(forwarded), makers, known)
            rewriter.slice_tables(nodes)
            rewriter.stack_accumulators()
            forwarded |= rewriter.passed_through()
            node = rewriter.scan.node()
        nodes.append(node)
    return graph._replace(nodes=tuple(nodes)).substituted(forwarded)


class _RowRewriter:
    """This rewrites one scan, and adds what it learns of the scan's stacked results to `known`."""

    def __init__(self, loop: Node, outer_makers: Mapping[Value, Node], known: Known) -> None:
        self.loop = loop
        self.scan = scan = Scan(loop)
        self.rows = np.arange(loop.params["length"])
        self.outer_makers = outer_makers
        self.makers = producers(scan.nodes)
        self.known: Known = {}
        for inner, outer in scan.fixed.items():
            self._learn(inner, scalars.of_literal(outer))
        for inner, outer in scan.sliced.items():
            self._learn(inner, known.get(outer, scalars.counting(outer_makers.get(outer))))
        for carry in scan.carried:
            self._learn(carry.before, self._counter(carry))
        for node in scan.nodes:
            if len(node.outputs) == 1 and not node.outputs[0].shape:
                self._learn(node.outputs[0], scalars.evaluate(node, list(map(self._value, node.inputs))))
        for outer, inner in scan.stacked.items():
            if inner in self.known and self.known[inner].shape:
                known[outer] = self.known[inner]

    def slice_tables(self, before: list[Node]) -> None:
        """Replace each lookup of the trip's own row by a sliced operand, which is a view of the table."""
        scan = self.scan
        for index, node in enumerate(scan.nodes):
            rows = self._rows_indexed(node) if ops.traits(node).is_lookup else None
            if rows is None or node.inputs[0] not in scan.fixed:
                continue
            stack = views.take_rows(scan.fixed[node.inputs[0]], rows, self.loop, before)
            (result,) = node.outputs
            row = Value(result.shape[1:], result.dtype)
            scan.sliced[row] = stack
            scan.nodes[index] = self.makers[result] = views.with_unit_axes(row, result, node)

    def stack_accumulators(self) -> None:
        """Replace each sum of arrays that are zero but for the trip's own row by a stack of those rows."""
        scan = self.scan
        readers = collections.Counter(value for node in scan.nodes for value in node.inputs)
        readers.update([*scan.stacked.values(), *(carry.after for carry in scan.carried)])
        for carry in list(scan.carried):
            addition = self.makers.get(carry.after)
            if (
                addition is None
                or not ops.traits(addition).is_addition
                or carry.before not in addition.inputs
            ):
                continue
            update = self.makers.get(addition.inputs[1 - addition.inputs.index(carry.before)])
            if update is None or not ops.traits(update).is_update:
                continue
            is_private = readers[carry.before] == readers[carry.after] == 1
            starts_empty = scalars.is_zeros(carry.first, self.outer_makers)
            adds_one_row = scalars.is_zeros(update.inputs[0], self.makers)
            fills_all = self._rows_indexed(update) == range(len(self.rows)) == range(carry.last.shape[0])
            if is_private and starts_empty and adds_one_row and fills_all and self._is_here(addition):
                term, row = (Value(carry.last.shape[1:], carry.last.dtype) for _ in range(2))
                scan.nodes.append(views.with_unit_axes(update.inputs[1], term, update))
                scan.nodes.append(addition.beside(PLUS_ZERO, (term,), row))
                scan.carried.remove(carry)
                scan.stacked[carry.last] = row

    def passed_through(self) -> dict[Value, Value]:
        """Return the stacked results that are only a sliced operand again, with that operand."""
        found = {}
        for outer, inner in self.scan.stacked.items():
            while (view := self.makers.get(inner)) and views.changes_only_unit_axes(view):
                inner = view.inputs[0]
            stack = self.scan.sliced.get(inner)
            if stack and stack.shape == outer.shape and self.scan.placement(inner) == self.loop.placement:
                found[outer] = stack
        return found

    def _rows_indexed(self, node: Node) -> range | None:
        """Return the whole row that a dynamic slice or its update takes at each trip, if those are a run."""
        starts = indexing.row_starts(node)
        if starts is None or not self._is_here(node):
            return None
        first, *others = map(self._value, starts)
        if first is None or not first.shape or any(other is None for other in others):
            return None
        start, step = int(first[0]), int(first[1]) - int(first[0])
        is_inside = first.min() >= 0 and first.max() < node.inputs[0].shape[0]
        if step and is_inside and np.array_equal(first, start + step * self.rows):
            return range(start, start + step * len(first), step)
        return None

    def _is_here(self, node: Node) -> bool:
        """Return whether a node and all its values are on the loop's own IPU."""
        return self.loop.bodies[0].is_local(node) and node.placement == self.loop.placement

    def _counter(self, carry: Carry) -> np.ndarray | None:
        """Return an integer's value at each row, if it starts at a literal and each trip adds another."""
        addition = self.makers.get(carry.after)
        if addition is None or not ops.traits(addition).is_addition or addition.inputs[0] is not carry.before:
            return None
        start, step = map(scalars.of_literal, (carry.first, addition.inputs[1]))
        if start is None or step is None or start.dtype.kind != "i":
            return None
        trips = self.rows[::-1] if self.loop.params["reverse"] else self.rows
        return (start + step * trips).astype(start.dtype)

    def _value(self, value: Value) -> np.ndarray | None:
        return self.known[value] if value in self.known else scalars.of_literal(value)

    def _learn(self, value: Value, numbers: np.ndarray | None) -> None:
        if numbers is not None:
            self.known[value] = numbers


def prune_scans(graph: Graph) -> Graph:
    """Drop each scan's unread results, and the operands and work that only those need."""
    needed = set(graph.outputs)
    nodes = []
    for node in reversed(graph.nodes):
        if node.has_effects or not needed.isdisjoint(node.outputs):
            if is_scan(node):
                node = _pruned(node, needed)
            needed.update(node.inputs)
            nodes.append(node)
    return graph._replace(nodes=tuple(reversed(nodes)))


def _pruned(loop: Node, needed: set[Value]) -> Node:
    scan = Scan(loop)
    scan.stacked = {outer: inner for outer, inner in scan.stacked.items() if outer in needed}
    every = scan.carried
    scan.carried = [carry for carry in every if carry.last in needed]
    while True:
        read = scan.body().reads()
        carried = [carry for carry in every if carry.last in needed or carry.before in read]
        if len(carried) == len(scan.carried):
            break
        scan.carried = carried
    scan.fixed = {inner: outer for inner, outer in scan.fixed.items() if inner in read}
    scan.sliced = {inner: outer for inner, outer in scan.sliced.items() if inner in read}
    return scan.node()
