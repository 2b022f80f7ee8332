"""Group nodes into fusions, one for each superstep, in an order that keeps little alive.

Matmuls and their like keep the order of the program. Light work (elementwise chains, scalars, loads)
moves around them:

1. It starts as soon as its operands exist, joining the chain that made the last of them. So a
   gradient is accumulated, and a weight updated, at once. A recomputation never starts early.
2. It sinks to its first reader, and joins that one's chain, if its operands take no more memory than
   its results. So masks and casts are made where they are used.
3. A chain whose results would wait for later chains is run again there, if its operands are half
   the size. So GELU keeps only its input for the backward pass, as a fused kernel does. Dear
   work is never run again for several readers, and the dearest not even for one.
4. Anything that frees as much as it allocates runs as soon as it can.
"""

import itertools
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ipujax.graph.ir import COPY, Graph, Node, Placement, Shape, Value, producers, total_bytes
from ipujax.ops import is_pointwise, is_product, is_view, traits
from ipujax.ops.pointwise import element_slots, is_cheap, may_read_unrepeated
from ipujax.ops.views import with_unit_axes

_TINY_BYTES = 256
_MOST_REPEATED_SLOTS = 64  # of one operation, for an element: an `erf` is run again, but not a sine
Position = tuple[float, ...]


class Fusion(NamedTuple):
    """A fusion is the nodes that run as one kernel: an elementwise chain, or one other operation."""

    nodes: tuple[Node, ...]
    operands: tuple[Value, ...]
    results: tuple[Value, ...]


class Views:
    """This holds the views of a graph, and knows the stored values behind each."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.nodes: dict[Value, Node] = {}
        self._roots: dict[Value, tuple[Value, ...]] = {}
        for node in nodes:
            if is_view(node) and not node.channel:
                roots = tuple(dict.fromkeys(self.all_roots(node.inputs)))
                for value in node.outputs:
                    self.nodes[value], self._roots[value] = node, roots

    def roots(self, value: Value) -> tuple[Value, ...]:
        """Return the stored values behind a value, which is its own unless it is a view or a literal."""
        return () if value.is_literal else self._roots.get(value, (value,))

    def all_roots(self, values: Iterable[Value]) -> list[Value]:
        """Return the stored values behind each of some values."""
        roots: list[Value] = []
        for value in values:
            if value in self._roots:
                roots += self._roots[value]
            elif not value.is_literal:
                roots.append(value)
        return roots

    def behind_views(self, values: Iterable[Value]) -> tuple[Value, ...]:
        """Return the roots of those values that are views."""
        roots: tuple[Value, ...] = ()
        for value in values:
            roots += self._roots.get(value, ())
        return roots


def expose_broadcasts(graph: Graph) -> Graph:
    """Let elementwise nodes read what a broadcast repeats, and copy the outputs that are views."""
    views = producers(node for node in graph.nodes if is_view(node) and not node.channel)
    broadcasts = {value: node for value, node in views.items() if traits(node).is_broadcast}
    nodes = []
    thin = {}

    def unrepeated(value: Value) -> Value:
        if (maker := broadcasts.get(value)) is None:
            return value
        if value not in thin:
            source = thin[value] = unrepeated(maker.inputs[0])
            if source.shape:
                sizes = dict(zip(maker.params["broadcast_dimensions"], source.shape))
                shape = tuple(sizes.get(axis, 1) for axis in range(len(value.shape)))
                thin[value] = Value(shape, value.dtype)
                nodes.append(with_unit_axes(source, thin[value], maker))
        return thin[value]

    for node in graph.nodes:
        reads_broadcast = not broadcasts.keys().isdisjoint(node.inputs)
        if reads_broadcast and is_pointwise(node) and may_read_unrepeated(node):
            node = node.reading(tuple(map(unrepeated, node.inputs)))
        nodes.append(node)
    stored = {}
    for value in graph.outputs:
        needs_memory = value.size and not value.opaque and value not in stored
        if needs_memory and (maker := views.get(value)):
            stored[value] = value.another()
            nodes.append(maker.beside(COPY, (unrepeated(value),), stored[value]))
    return graph._replace(
        nodes=tuple(nodes), outputs=tuple(stored.get(value, value) for value in graph.outputs)
    )


_Kind = tuple[Shape, Placement] | None  # of an elementwise chain. Only equal ones may fuse


class _Group:
    def __init__(self, node: Node, kind: _Kind, position: Position, light: bool) -> None:
        self.members: dict[int, Node] = {}  # by their position in the graph
        self.kind = kind
        self.position = position
        self.light = light
        self.reads: dict[Value, None] = {}  # stored values, in order
        self.viewed: set[Value] = set()  # those of them that it reads through a view
        self.writes: list[Value] = []
        self.is_product = is_product(node)
        is_copy = node.channel in ("host", "streaming")
        self.loads = is_copy and light
        self.stores = is_copy and not light
        self.pinned = node.has_effects or node.scope.recomputed  # never moved earlier

    def chain(self, results: Iterable[Value]) -> dict[int, Node]:
        """Return the members that these results need, by their position in the graph."""
        needed = set(results)
        kept = []
        for index in sorted(self.members, reverse=True):
            node = self.members[index]
            if not needed.isdisjoint(node.outputs):
                needed.update(node.inputs)
                kept.append((index, node))
        return dict(reversed(kept))


_position = operator.attrgetter("position")


def fuse(graph: Graph, views: Views, lasting: set[Value]) -> list[Fusion]:
    """Return a graph's fusions in order. `lasting` values stay allocated, so may be read late."""
    made_in: dict[Value, _Group] = {}
    groups = _start_early(graph, views, made_in)
    readers: dict[Value, dict[_Group, None]] = {}
    for group in groups:
        for value in group.reads:
            readers.setdefault(value, {})[group] = None
    lasting = lasting | set(graph.outputs)
    groups = _sink(groups, made_in, readers, lasting, set(graph.outputs))
    _repeat_in_readers(groups, readers, lasting)
    fusions = []
    for group in _free_early(groups, made_in, readers, lasting, graph):
        if group.kind is None:
            (node,) = group.members.values()
            fusions.append(Fusion((node,), node.inputs, node.outputs))
        elif results := tuple([value for value in group.writes if value in readers or value in lasting]):
            chain = tuple(group.chain(results).values())
            fusions.append(Fusion(chain, _operands(chain), results))
    return fusions


def _operands(chain: Iterable[Node]) -> tuple[Value, ...]:
    inside: set[Value] = set()
    reads: dict[Value, None] = {}
    for node in chain:
        for value in node.inputs:
            if value not in inside and not value.is_literal:
                reads[value] = None
        inside.update(node.outputs)
    return tuple(reads)


def _start_early(graph: Graph, views: Views, made_in: dict[Value, _Group]) -> list[_Group]:
    groups = []
    earliest = -1  # where the current recomputation began
    for index, node in enumerate(graph.nodes):
        if not node.scope.recomputed:
            earliest = -1
        elif earliest < 0:
            earliest = index
        if node.outputs and node.outputs[0] in views.nodes:
            continue
        reads = views.all_roots(node.inputs)
        viewed = views.behind_views(node.inputs)
        group = _last_maker(reads, made_in)
        kind = (node.outputs[0].shape, node.placement) if is_pointwise(node) else None
        joins = group and kind and kind == group.kind and group.position[0] >= earliest
        if not (group and joins) or (viewed and group in map(made_in.get, viewed)):
            light = _is_light(node, graph)
            anchor = max(earliest, group.position[0] if group else -1) if light else index
            groups.append(group := _Group(node, kind, (anchor, index, 0), light))
        group.members[index] = node
        for value in reads:
            if made_in.get(value) is not group:
                group.reads[value] = None
        group.viewed.update(viewed)
        group.writes += node.outputs
        for value in node.outputs:
            made_in[value] = group
    return sorted(groups, key=_position)


def _last_maker(values: Iterable[Value], made_in: Mapping[Value, _Group]) -> _Group | None:
    last = None
    for value in values:
        maker = made_in.get(value)
        if maker and (last is None or maker.position > last.position):
            last = maker
    return last


def _is_light(node: Node, graph: Graph) -> bool:
    if node.has_effects or node.bodies:
        return False
    if node.channel:
        return bool(node.inputs) and not graph.placement(node.inputs[0])
    return is_pointwise(node) or total_bytes((*node.inputs, *node.outputs)) <= _TINY_BYTES


def _sink(
    groups: list[_Group],
    made_in: dict[Value, _Group],
    readers: dict[Value, dict[_Group, None]],
    lasting: set[Value],
    outputs: set[Value],
) -> list[_Group]:
    kept, ranks = [], itertools.count(1)
    lasting = lasting.union(*(group.writes for group in groups if group.loads))  # those sink too
    last_read = {value: group.position for group in groups for value in group.reads}  # they are in order
    for group in reversed(groups):
        first = _first_reader(group, readers) if group.light else None
        if first is None:
            kept.append(group)
            continue
        results = [value for value in group.writes if value in readers or value in outputs]
        prolonged = total_bytes(
            [v for v in group.reads if v not in lasting and last_read[v] < first.position]
        )
        freed = total_bytes(results)
        joins = group.kind is not None and group.kind == first.kind and first.viewed.isdisjoint(results)
        # Scalars stay early, so that they hold nothing else back.
        is_next = joins and group.position[0] == first.position[0]
        if (prolonged > 1.1 * freed and not is_next) or (freed <= _TINY_BYTES and not joins):
            kept.append(group)
            continue
        for value in group.reads:
            last_read[value] = max(last_read[value], first.position)
        if joins:
            _merge(group, first, made_in, readers)
        else:
            group.position = (*first.position[:-1], -next(ranks), 0)
            kept.append(group)
    return sorted(kept, key=_position)


def _first_reader(group: _Group, readers: Mapping[Value, Iterable[_Group]]) -> _Group | None:
    """Return a group's first reader, not counting a store, which follows whatever it stores."""
    first = None
    for value in group.writes:
        for reader in readers.get(value, ()):
            if not reader.stores and (first is None or reader.position < first.position):
                first = reader
    return first


def _merge(
    group: _Group, into: _Group, made_in: dict[Value, _Group], readers: dict[Value, dict[_Group, None]]
) -> None:
    for value in group.writes:
        made_in[value] = into
        if value in into.reads:
            del into.reads[value], readers[value][into]
            if not readers[value]:
                del readers[value]
    for value in group.reads:
        del readers[value][group]
        readers[value][into] = into.reads[value] = None
    into.members |= group.members
    into.writes += group.writes
    into.viewed |= group.viewed
    into.pinned |= group.pinned


def _repeat_in_readers(
    groups: Sequence[_Group], readers: dict[Value, dict[_Group, None]], lasting: set[Value]
) -> None:
    products = itertools.accumulate(group.is_product for group in groups)
    products_before = dict(zip(groups, products))
    for group in groups:
        if not group.kind or products_before[group] == products_before[groups[-1]]:
            continue
        waiting: dict[_Group, list[Value]] = {}
        for value in (value for value in group.writes if value in readers and value not in lasting):
            late = [reader for reader in readers[value] if products_before[reader] > products_before[group]]
            if all(reader.kind == group.kind and value not in reader.viewed for reader in late):
                for reader in late:
                    waiting.setdefault(reader, []).append(value)
        saved = {value for values in waiting.values() for value in values}
        if total_bytes(saved) <= _TINY_BYTES:
            continue
        size = group.writes[0].size
        repeated = group.chain(saved).values()
        if max(map(element_slots, repeated)) > _MOST_REPEATED_SLOTS:
            continue
        if len(waiting) > 1 and not all(map(is_cheap, repeated)):
            continue
        reads = {value for value in _operands(repeated) if value not in lasting}
        if total_bytes(saved) < 1.9 * total_bytes(value for value in reads if value.size == size):
            continue
        for reader, values in waiting.items():
            chain = group.chain(values)
            reader.members |= chain
            reader.viewed |= group.viewed
            for value in values:
                del readers[value][reader], reader.reads[value]
            for value in group.reads:
                readers[value][reader] = reader.reads[value] = None
        for value in (value for value in saved if not readers[value]):
            del readers[value]


def _free_early(
    groups: list[_Group],
    made_in: Mapping[Value, _Group],
    readers: Mapping[Value, Mapping[_Group, None]],
    lasting: set[Value],
    graph: Graph,
) -> list[_Group]:
    waiting = {group: len(made_in.keys() & group.reads) for group in groups}
    unread = {value: len(groups) for value, groups in readers.items()}

    def costs_no_memory(group: _Group) -> bool:
        gained_bytes = 0
        for value in group.reads:
            if unread[value] == 1 and value not in lasting:
                gained_bytes += value.nbytes
        for value in group.writes:
            if (value in readers or value in lasting) and graph.placement(value):
                gained_bytes -= value.nbytes
        return not group.pinned and gained_bytes >= 0

    order: dict[_Group, None] = {}
    for group in groups:
        ready = [group]
        while ready:
            group = ready.pop()
            if group in order:
                continue
            order[group] = None
            for value in group.reads:
                unread[value] -= 1
            for value in group.writes:
                for reader in readers.get(value, ()):
                    waiting[reader] -= 1
                    if not waiting[reader] and costs_no_memory(reader):
                        ready.append(reader)
    return list(order)
