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

from ipujax.graph import compat
from ipujax.graph.build import is_identity
from ipujax.graph.control import is_scan, wiring
from ipujax.graph.ir import Builtin, Graph, Node, Value, producers
from ipujax.graph.top_level import CutPoint, Part, TopLevelGraph
from ipujax.ops import is_pointwise, is_product, traits, views
from ipujax.ops.reductions import summed_axes
from ipujax.plan.provenance import is_derived, parameter_sources
from ipujax.timing import ceil_div

LAYER = "layer"  # the name of one trip of a scan, run as a call
_MOST_CUTS = 48  # of one scan
_ADD = Builtin("add", lambda *terms: functools.reduce(jnp.add, terms))
_JOIN = Builtin("concatenate", lambda *arrays: jnp.concatenate(arrays))
_cut_top_levels = weakref.WeakKeyDictionary[TopLevelGraph, dict[tuple[CutPoint, ...], TopLevelGraph]]()


def stacked_weights(top_level: TopLevelGraph) -> dict[int, dict[Value, int | None]]:
    """Map the position of each scan over layers to the parameters that each trip takes a row of.

    One that the function itself stacks with others has the trip that reads it.
    """
    scans = {index: node for index, node in enumerate(top_level.graph.nodes) if is_scan(node)}
    if not scans:
        return {}
    stacks, found = _Stacks(top_level), {}
    for index, node in scans.items():
        trips = range(node.params["length"])[:: -1 if node.params["reverse"] else 1]
        for value in node.inputs[wiring(node).sliced.start :]:
            for (weight, axis), row in stacks.sources(value, 0).items():
                found.setdefault(index, {})[weight] = trips[row] if axis is None else None
    return found


def between_layers(top_level: TopLevelGraph) -> list[CutPoint]:
    """List the points where scans over layers may be cut. Long scans have only some."""
    scans = (top_level.graph.nodes[index] for index in stacked_weights(top_level))
    lengths = {node.uid: node.params["length"] for node in scans}
    return [(uid, trip) for uid, n in lengths.items() for trip in range(0, n, ceil_div(n, _MOST_CUTS) or 1)]


def with_scans_cut(whole: TopLevelGraph, cuts: Sequence[CutPoint]) -> TopLevelGraph:
    """Replace each scan over layers by several, one starting at each cut."""
    inside = tuple(sorted({cut for cut in cuts if cut[1]}))
    if not inside:
        return whole
    known = _cut_top_levels.setdefault(whole, {})
    if inside not in known:
        known[inside] = _ScanCutter(whole, inside).top_level(whole.graph.outputs)
    return known[inside]


def with_scans_unrolled(whole: TopLevelGraph) -> TopLevelGraph:
    """Make each layer of a scan a call of its own, so that no rows or gradients are stacked."""
    scans = [whole.graph.nodes[index] for index in stacked_weights(whole)]
    cut = with_scans_cut(whole, [(scan.uid, trip) for scan in scans for trip in range(scan.params["length"])])
    uids = {scan.uid for scan in scans if scan.params["length"]}
    nodes = tuple(_one_trip(node) if is_scan(node) and node.uid in uids else node for node in cut.graph.nodes)
    if not uids:
        return whole
    return TopLevelGraph(cut.graph._replace(nodes=nodes), cut.parts, cut.cut_points, cut.checkpoints)


def _one_trip(scan: Node) -> Node:
    wires, body = wiring(scan), compat.as_function(scan.params["jaxpr"])

    def layer(*operands: jax.Array) -> list[jax.Array]:
        results = body(*(x.squeeze(0) if index in wires.sliced else x for index, x in enumerate(operands)))
        return [x if index < len(wires.carried) else jnp.expand_dims(x, 0) for index, x in enumerate(results)]

    return scan.replace(primitive=Builtin(LAYER, layer, multiple_results=True), params={})


def with_stacks_cut(whole: TopLevelGraph, cuts: Sequence[CutPoint]) -> tuple[TopLevelGraph, list[Part]]:
    """Cut the scans of a whole call, which may hold a backward pass and an update too.

    Every scan over a cut weight is cut at the same rows, and results that have those rows stay in parts.
    Also return which part of a result each output is.
    """
    inside = _with_matching_cuts(whole, {cut for cut in cuts if cut[1]})
    if not inside:
        return whole, [Part(leaf, "frozen") for leaf in range(len(whole.graph.outputs))]
    cutter = _ScanCutter(whole, sorted(inside))
    outputs = [
        found for leaf, value in enumerate(whole.graph.outputs) for found in cutter.in_parts(leaf, value)
    ]
    return cutter.top_level([value for _, value in outputs]), [part for part, _ in outputs]


def _with_matching_cuts(whole: TopLevelGraph, cuts: set[CutPoint]) -> set[CutPoint]:
    """Add cuts at the same rows to every other scan over the same weights, such as the backward one."""
    scans = [
        (whole.graph.nodes[index], weights)
        for index, weights in (stacked_weights(whole) if cuts else {}).items()
    ]
    matching = set(cuts)
    for (scan, weights), (other, others) in itertools.permutations(scans, 2):
        length = scan.params["length"]
        if length == other.params["length"] and not weights.keys().isdisjoint(others):
            is_opposed = scan.params["reverse"] != other.params["reverse"]
            trips = (trip for uid, trip in cuts if uid == scan.uid)
            matching.update((other.uid, length - trip if is_opposed else trip) for trip in trips)
    return matching


class _Stacks:
    def __init__(self, top_level: TopLevelGraph) -> None:
        graph = top_level.graph
        self.parts = dict(zip(graph.inputs, top_level.parts))
        derived = parameter_sources(graph, self.parts)
        self.made_by = producers(node for node in graph.nodes if is_derived(node, derived))
        self.sources = functools.cache(self._sources)

    def operand_axes(self, value: Value, axis: int) -> list[int | None] | None:
        """Return the operands' axes that hold a value's rows, if each row is made from that row alone."""
        node = self.made_by.get(value)
        if node is None or len(node.outputs) > 1 or traits(node).is_positional:
            return None
        if order := views.permutation(node):
            return [order[axis]]
        if is_pointwise(node) or is_identity(node):
            return [axis if x.shape and x.shape[axis] == value.shape[axis] else None for x in node.inputs]
        return None

    def stacker(self, value: Value, axis: int) -> Node | None:
        node = self.made_by.get(value)
        return node if node and views.stacking_axis(node) == axis else None

    def repeater(self, value: Value, axis: int) -> Node | None:
        """Return the broadcast that gives a value equal rows, if one does."""
        node = self.made_by.get(value)
        is_broadcast = node and traits(node).is_broadcast
        return node if node and is_broadcast and axis not in node.params["broadcast_dimensions"] else None

    def _sources(self, value: Value, axis: int | None) -> dict[tuple[Value, int | None], int]:
        """Find the parameters behind a value's rows, each with its axis of rows or the row that it fills."""
        if value in self.parts:
            return {(value, axis): 0}
        if axis is None:  # one whole row
            maker = self.made_by.get(value)
            operands = maker.inputs if maker and not is_product(maker) and not maker.bodies else ()
            return {source: 0 for operand in operands for source in self.sources(operand, None)}
        if node := self.stacker(value, axis):
            return {source: row for row, x in enumerate(node.inputs) for source in self.sources(x, None)}
        axes = self.operand_axes(value, axis) or ()
        found = (self.sources(self.made_by[value].inputs[i], a) for i, a in enumerate(axes) if a is not None)
        return {source: row for sources in found for source, row in sources.items()}


class _ScanCutter:
    def __init__(self, whole: TopLevelGraph, cuts: Sequence[CutPoint]) -> None:
        self.whole = whole
        self.stacks = _Stacks(whole)
        self.parts = dict(self.stacks.parts)
        self.placed: list[tuple[CutPoint, Node]] = []
        self._taken: dict[tuple[Value, int, range], Value] = {}
        self.spans: dict[int, dict[int, range]] = {}  # by a scan's uid: the rows of the part at each trip
        # By a value and its axis: the runs of rows that it is cut in. Weights and the scans' results first.
        self._cut_rows: dict[tuple[Value, int | None], tuple[range, ...]] = {}
        for node in whole.graph.nodes:
            if starts := [trip for uid, trip in cuts if uid == node.uid]:
                self._plan_scan(node, starts)
        for node in whole.graph.nodes:
            if node.uid in self.spans:
                self._cut_scan(node)
            else:
                self.placed.append(((node.uid, 0), self._summed_by_rows(node) or node))

    def top_level(self, outputs: Sequence[Value]) -> TopLevelGraph:
        graph = self.whole.graph._replace(
            nodes=tuple(node for _, node in self.placed), outputs=tuple(outputs)
        )
        kept = set(graph.pruned().nodes)
        cut_points, nodes = zip(*((cut_point, node) for cut_point, node in self.placed if node in kept))
        used = {value for node in nodes for value in node.inputs}.union(outputs)
        cut_leaves = {part.leaf for part in self.parts.values() if part.rows}
        parts = {
            value: part
            for value, part in self.parts.items()
            if value in used or part.rows or part.leaf not in cut_leaves
        }
        inputs = *parts, *graph.inputs[len(self.whole.parts) :]
        return TopLevelGraph(
            Graph(inputs, nodes, graph.outputs), tuple(parts.values()), cut_points, self.whole.checkpoints
        )

    def in_parts(self, leaf: int, value: Value) -> list[tuple[Part, Value]]:
        """Split a result by its rows, if those come from different parts of a scan."""
        for axis in range(len(value.shape)):
            if runs := self._runs_of(value, axis):
                cut_point, reader = self.placed[-1]
                return [
                    (Part(leaf, "frozen", rows, axis), self._rows(value, axis, rows, reader, cut_point))
                    for rows in sorted(runs, key=lambda rows: rows.start)
                ]
        return [(Part(leaf, "frozen"), value)]

    def _plan_scan(self, node: Node, starts: Sequence[int]) -> None:
        trips, wires = node.params["length"], wiring(node)
        spans = self.spans[node.uid] = {
            start: range(trips - stop, trips - start) if node.params["reverse"] else range(start, stop)
            for start, stop in itertools.pairwise([0, *starts, trips])
        }
        stacks = [source for index in wires.sliced for source in self.stacks.sources(node.inputs[index], 0)]
        stacks += ((value, 0) for value in node.outputs[len(wires.carried) :])
        self._cut_rows |= dict.fromkeys(stacks, tuple(spans.values()))

    def _runs_of(self, value: Value, axis: int) -> tuple[range, ...]:
        """Return the runs in which a value's rows are cut along an axis, or nothing if they are whole."""
        if (value, axis) not in self._cut_rows:
            axes = self.stacks.operand_axes(value, axis) or ()
            operands = zip(self.stacks.made_by[value].inputs, axes) if axes else ()
            found = (self._runs_of(operand, along) for operand, along in operands if along is not None)
            self._cut_rows[value, axis] = next(filter(None, found), ())
        return self._cut_rows[value, axis]

    def _cut_scan(self, node: Node) -> None:
        wires, spans = wiring(node), self.spans[node.uid]
        fixed = node.inputs[: wires.carried.start]
        carry = tuple(node.inputs[index] for index in wires.carried)
        last_carry, stacks = node.outputs[: len(carry)], node.outputs[len(carry) :]
        for start, rows in spans.items():
            cut_point = node.uid, start
            sliced = [self._rows(node.inputs[index], 0, rows, node, cut_point) for index in wires.sliced]
            inputs = *fixed, *carry, *sliced
            carry = last_carry if start == max(spans) else tuple(value.another() for value in last_carry)
            made = [Value((len(rows), *stack.shape[1:]), stack.dtype) for stack in stacks]
            self._taken.update(((stack, 0, rows), some) for stack, some in zip(stacks, made))
            params = {**node.params, "length": len(rows)}
            self.placed.append(
                (cut_point, node.replace(inputs=inputs, outputs=(*carry, *made), params=params))
            )
        in_order = sorted(spans.values(), key=lambda rows: rows.start)
        for stack in stacks:
            runs = tuple(self._taken[stack, 0, rows] for rows in in_order)
            self.placed.append(((node.uid, max(spans)), node.beside(_JOIN, runs, stack)))

    def _summed_by_rows(self, node: Node) -> Node | None:
        cut_point = node.uid, 0
        for axis in summed_axes(node):
            terms = []
            for rows in self._runs_of(node.inputs[0], axis):
                some = self._rows(node.inputs[0], axis, rows, node, cut_point)
                terms.append(node.outputs[0].another())
                self.placed.append((cut_point, node.replace(inputs=(some,), outputs=(terms[-1],))))
            if terms:
                return node.beside(_ADD, tuple(terms), node.outputs[0])
        return None

    def _rows(self, value: Value, axis: int, rows: range, reader: Node, cut_point: CutPoint) -> Value:
        """Make some rows of a value from as little as possible."""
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
            node = node.reading(node.inputs[rows.start : rows.stop])
        elif axes := self.stacks.operand_axes(value, axis):
            node = self.stacks.made_by[value]
            operands = zip(node.inputs, axes)
            node = node.replace(
                inputs=tuple(
                    x if a is None else self._rows(x, a, rows, reader, cut_point) for x, a in operands
                )
            )
        elif node := self.stacks.repeater(value, axis):
            node = node.replace(params={**node.params, "shape": some.shape})
        else:
            take = functools.partial(
                jax.lax.slice_in_dim, start_index=rows.start, limit_index=rows.stop, axis=axis
            )
            node = reader.beside(Builtin("slice", take), (value,), some)
        self.placed.append((cut_point, node.replace(outputs=(some,))))
        return some
