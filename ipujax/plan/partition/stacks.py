"""Cut a scan over layers between its iterations, so that each part needs only its own rows of the weights.

Rows are followed back from the scan through transposes, elementwise work and `stack`, to the parameters.
A sum over a stacked parameter, such as a penalty, becomes a sum over the same rows.
"""

import functools
import itertools
import weakref
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from ipujax.graph.build import IDENTITIES
from ipujax.graph.control import wiring
from ipujax.graph.ir import Builtin, Graph, Node, Value, producers
from ipujax.graph.outline import Outline, Place
from ipujax.ops import is_pointwise, pointwise
from ipujax.timing import ceil_div

_MOST_CUTS = 48  # of one scan
_ADD = Builtin("add", lambda *terms: functools.reduce(jnp.add, terms))
_JOIN = Builtin("concatenate", lambda *arrays: jnp.concatenate(arrays))
_cut_outlines = weakref.WeakKeyDictionary[Outline, dict[tuple[Place, ...], Outline]]()


def stacked_weights(outline: Outline) -> dict[int, dict[Value, int | None]]:
    """For each scan over layers, by its position: the parameters that it takes a row of on each trip.

    One that the function itself stacks with others has the trip that reads it.
    """
    scans = {index: node for index, node in enumerate(outline.graph.nodes) if node.name == "scan"}
    if not scans:
        return {}
    stacks, found = _Stacks(outline), {}
    for index, node in scans.items():
        trips = range(node.params["length"])[:: -1 if node.params["reverse"] else 1]
        for value in node.inputs[wiring(node).sliced.start :]:
            for (weight, axis), row in stacks.sources(value, 0).items():
                found.setdefault(index, {})[weight] = trips[row] if axis is None else None
    return found


def between_layers(outline: Outline) -> list[Place]:
    """The places where scans over layers may be cut. Long scans have only some."""
    scans = (outline.graph.nodes[index] for index in stacked_weights(outline))
    lengths = {node.uid: node.params["length"] for node in scans}
    return [(uid, trip) for uid, n in lengths.items() for trip in range(0, n, ceil_div(n, _MOST_CUTS) or 1)]


def with_scans_cut(whole: Outline, cuts: Sequence[Place]) -> Outline:
    """Each scan over layers as several, one starting at each cut."""
    inside = tuple(sorted({cut for cut in cuts if cut[1]}))
    if not inside:
        return whole
    known = _cut_outlines.setdefault(whole, {})
    if inside not in known:
        known[inside] = _Cutter(whole, inside).outline()
    return known[inside]


class _Stacks:
    def __init__(self, outline: Outline) -> None:
        graph = outline.graph
        self.parts = dict(zip(graph.inputs, outline.parts))
        varying = set(graph.inputs[len(self.parts) :])
        for node in graph.nodes:
            if not varying.isdisjoint(node.inputs):
                varying.update(node.outputs)
        self.made_by = {value: node for value, node in producers(graph.nodes).items() if value not in varying}
        self.sources = functools.cache(self._sources)

    def operand_axes(self, value: Value, axis: int) -> list[int | None] | None:
        """If each row of a value is made from the same row of its operands: their axes that hold the rows."""
        node = self.made_by.get(value)
        if node is None or len(node.outputs) > 1 or node.name in pointwise.SOURCES:
            return None
        if node.name == "transpose":
            return [node.params["permutation"][axis]]
        if is_pointwise(node) or node.name in IDENTITIES:
            return [axis if x.shape and x.shape[axis] == value.shape[axis] else None for x in node.inputs]
        return None

    def stacker(self, value: Value, axis: int) -> Node | None:
        node = self.made_by.get(value)
        return node if node and node.name == "stack" and node.params["axis"] == axis else None

    def _sources(self, value: Value, axis: int | None) -> dict[tuple[Value, int | None], int]:
        """The parameters behind a value's rows: each with the axis of its own rows, or the row it fills."""
        if value in self.parts:
            return {(value, axis): 0}
        if axis is None:  # one whole row
            operands = self.made_by[value].inputs if value in self.made_by else ()
            return {source: 0 for operand in operands for source in self.sources(operand, None)}
        if node := self.stacker(value, axis):
            return {source: row for row, x in enumerate(node.inputs) for source in self.sources(x, None)}
        axes = self.operand_axes(value, axis) or ()
        found = (self.sources(self.made_by[value].inputs[i], a) for i, a in enumerate(axes) if a is not None)
        return {source: row for sources in found for source, row in sources.items()}


class _Cutter:
    def __init__(self, whole: Outline, cuts: Sequence[Place]) -> None:
        self.whole, self.stacks = whole, _Stacks(whole)
        self.parts = dict(self.stacks.parts)
        self.placed: list[tuple[Place, Node]] = []
        self._taken: dict[tuple[Value, int, range], Value] = {}
        self.spans: dict[int, dict[int, range]] = {}  # by a scan's uid: the rows of the part at each trip
        self.weight_rows: dict[tuple[Value, int | None], tuple[range, ...]] = {}
        for node in whole.graph.nodes:
            if starts := [trip for uid, trip in cuts if uid == node.uid]:
                trips, is_reversed = node.params["length"], node.params["reverse"]
                spans = self.spans[node.uid] = {
                    start: range(trips - stop, trips - start) if is_reversed else range(start, stop)
                    for start, stop in itertools.pairwise([0, *starts, trips])
                }
                for value in node.inputs[wiring(node).sliced.start :]:
                    self.weight_rows |= dict.fromkeys(self.stacks.sources(value, 0), tuple(spans.values()))

    def outline(self) -> Outline:
        graph = self.whole.graph
        for node in graph.nodes:
            if node.uid in self.spans:
                self._cut_scan(node)
            else:
                self.placed.append(((node.uid, 0), self._summed_by_rows(node) or node))
        kept = {id(node) for node in graph._replace(nodes=tuple(n for _, n in self.placed)).pruned().nodes}
        places, nodes = zip(*((place, node) for place, node in self.placed if id(node) in kept))
        used = {value for node in nodes for value in node.inputs}.union(graph.outputs)
        cut_leaves = {part.leaf for part in self.parts.values() if part.rows}
        parts = {
            value: part
            for value, part in self.parts.items()
            if value in used or part.rows or part.leaf not in cut_leaves
        }
        inputs = *parts, *graph.inputs[len(self.whole.parts) :]
        return Outline(
            Graph(inputs, nodes, graph.outputs), tuple(parts.values()), places, self.whole.checkpoints
        )

    def _cut_scan(self, node: Node) -> None:
        wires, spans = wiring(node), self.spans[node.uid]
        fixed, carried = node.inputs[: wires.carried.start], len(wires.carried)
        carry, stacked = node.inputs[wires.carried.start : wires.carried.stop], {}
        for start, rows in spans.items():
            place, is_last = (node.uid, start), start == max(spans)
            sliced = [self._rows(value, 0, rows, node, place) for value in node.inputs[wires.sliced.start :]]
            inputs = *fixed, *carry, *sliced
            carry = tuple(value if is_last else value.twin() for value in node.outputs[:carried])
            stacked[rows.start] = [Value((len(rows), *v.shape[1:]), v.dtype) for v in node.outputs[carried:]]
            outputs, params = (*carry, *stacked[rows.start]), {**node.params, "length": len(rows)}
            self.placed.append((place, node._replace(inputs=inputs, outputs=outputs, params=params)))
        for value, *pieces in zip(node.outputs[carried:], *(stacked[row] for row in sorted(stacked))):
            self.placed.append(((node.uid, max(spans)), node.beside(_JOIN, tuple(pieces), value)))

    def _summed_by_rows(self, node: Node) -> Node | None:
        for axis in node.params["axes"] if node.name == "reduce_sum" else ():
            for source in self.stacks.sources(node.inputs[0], axis):
                if source[1] is not None and source in self.weight_rows:
                    place, terms = (node.uid, 0), []
                    for rows in self.weight_rows[source]:
                        some = self._rows(node.inputs[0], axis, rows, node, place)
                        terms.append(node.outputs[0].twin())
                        self.placed.append((place, node._replace(inputs=(some,), outputs=(terms[-1],))))
                    return node.beside(_ADD, tuple(terms), node.outputs[0])
        return None

    def _rows(self, value: Value, axis: int, rows: range, reader: Node, place: Place) -> Value:
        """Some rows of a value, made from as little as possible."""
        if (value, axis, rows) in self._taken:
            return self._taken[value, axis, rows]
        some = self._taken[value, axis, rows] = Value(
            (*value.shape[:axis], len(rows), *value.shape[axis + 1 :]),
            value.dtype,
            value.name and f"{value.name}[{':,' * axis}{rows.start}:{rows.stop}]",
        )
        if value in self.stacks.parts:
            self.parts[some] = self.parts[value]._replace(rows=rows, axis=axis)
            return some
        if node := self.stacks.stacker(value, axis):
            node = node._replace(inputs=node.inputs[rows.start : rows.stop])
        elif axes := self.stacks.operand_axes(value, axis):
            node = self.stacks.made_by[value]
            operands = zip(node.inputs, axes)
            node = node._replace(
                inputs=tuple(x if a is None else self._rows(x, a, rows, reader, place) for x, a in operands)
            )
        else:
            take = functools.partial(
                jax.lax.slice_in_dim, start_index=rows.start, limit_index=rows.stop, axis=axis
            )
            node = reader.beside(Builtin("slice", take), (value,), some)
        self.placed.append((place, node._replace(outputs=(some,))))
        return some
