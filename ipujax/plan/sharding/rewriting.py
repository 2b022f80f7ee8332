"""From the whole graph and its cuts to the graph that each IPU runs, with collectives.

A partial sum stays partial through additions and views for as long as nothing else reads it. So the
gradients that queries, keys and values send back are added first, and reduced once.
"""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ipujax.graph.control import gives_results, wiring
from ipujax.graph.ir import COPY, Graph, Node, Value
from ipujax.graph.mesh import Sharding
from ipujax.ops import across
from ipujax.ops.dimensions import COMBINERS
from ipujax.ops.reductions import identity
from ipujax.ops.rule import is_float
from ipujax.plan.sharding.links import Link
from ipujax.plan.sharding.operations import add_local
from ipujax.plan.sharding.propagation import Propagation
from ipujax.plan.sharding.resharding import Resharder, shard_of, sharding_of

_SUMS = frozenset({"add", "add_any"})
_LINEAR = frozenset({"constraint", "convert_element_type", "reshape", "squeeze", "transpose"})


class _Held(NamedTuple):
    """A shard may be a partial sum. Then further terms may wait to be added to its total."""

    shard: Value
    maker: Node | None = None
    waiting: tuple[tuple[Node, Value], ...] = ()


def rewritten(
    graph: Graph, cuts: Propagation, inputs: Sequence[Sharding], outputs: Sequence[Sharding | None]
) -> Graph:
    """An output with no given sharding keeps the cuts that it is made with."""
    return _Rewriter(graph, cuts, inputs).finished(outputs)


class _Rewriter:
    def __init__(self, graph: Graph, cuts: Propagation, inputs: Sequence[Sharding]) -> None:
        self.graph = graph
        self.cuts = cuts
        self.out = Resharder([])
        self.inputs = tuple(map(shard_of, graph.inputs, inputs))
        self.held = {value: _Held(shard) for value, shard in zip(graph.inputs, self.inputs, strict=True)}
        self.readers = collections.Counter(
            [*graph.outputs, *(v for node in graph.nodes for v in node.inputs)]
        )
        self._made: dict[tuple[Value, Sharding, bool], Value] = {}

    def finished(self, outputs: Sequence[Sharding | None]) -> Graph:
        for node in self.graph.nodes:
            if node.bodies:
                self._control(node)
            else:
                self._operation(node, self.cuts.network.of_node(node))
        results = []
        for value, wanted in zip(self.graph.outputs, outputs, strict=True):
            held = self._held(value)
            wanted = wanted or sharding_of(held.shard)._replace(partial=())
            results.append(self._read(value, wanted, held.maker or Node(COPY, (), ())))
        return Graph(self.inputs, tuple(self.out.nodes), tuple(results)).pruned()

    def _held(self, value: Value) -> _Held:
        return self.held.get(value) or _Held(value)  # a constant, which every IPU has

    def _read(self, value: Value, wanted: Sharding, reader: Node) -> Value:
        shard, maker, waiting = self._held(value)
        held = sharding_of(shard)
        if held == wanted and not waiting:
            return shard
        # A backward pass gathers for itself, so that the whole tensor need not wait for it.
        key = value, wanted, reader.scope.transposed and not held.partial
        if key not in self._made:
            if waiting or (held.partial and self.readers[value] > 1):
                shard = self._total(value, maker or reader)
            beside = maker if maker and held.partial else reader
            self._made[key] = self.out.resharded(shard, wanted, beside)
        return self._made[key]

    def _total(self, value: Value, beside: Node) -> Value:
        shard, maker, waiting = self.held[value]
        shard = self.out.resharded(shard, sharding_of(shard)._replace(partial=()), beside)
        for addition, term in waiting:
            total = shard.another()
            self.out.nodes.append(addition.replace(inputs=(shard, term), outputs=(total,)))
            shard = total
        self.held[value] = _Held(shard, maker)
        return shard

    def _operation(self, node: Node, link: Link) -> None:
        wanted = [self.cuts.sharding(link, end) for end in link.operands]
        results = [self.cuts.sharding(link, end) for end in link.results]
        if node.name in _SUMS and self._add_lazily(node, wanted, results[0]):
            return
        if node.name in _LINEAR and self._is_lazy(node.inputs[0], wanted[0]) and _stays_float(node):
            shard, _, waiting = self.held[node.inputs[0]]
            partial = () if waiting else sharding_of(shard).partial
            wanted[0] = wanted[0]._replace(partial=partial)
            results[0] = results[0]._replace(partial=partial)
        operands = [self._read(value, sharding, node) for value, sharding in zip(node.inputs, wanted)]
        summed = {f: cut for f, cut in self.cuts.of_links.get(link, {}).items() if f in link.reduced}
        if node.name == "constraint":
            made = operands
        elif summed:
            axes = tuple(axis for cut in summed.values() for axis in cut.axes)
            made = [self._reduction(node, link, operands, results[0]._replace(partial=axes))]
        else:
            made = add_local(self.out, node, operands, results)
        self.held.update((value, _Held(shard, node)) for value, shard in zip(node.outputs, made))

    def _reduction(self, node: Node, link: Link, operands: list[Value], result: Sharding) -> Value:
        for place, (value, factors) in enumerate(link.operands if node.name != "gather" else ()):
            fill = identity(node.name, value.dtype) if node.name.startswith("reduce") else 0
            for dim in (dim for dim, factor in enumerate(factors) if factor in link.reduced):
                operands[place] = self.out.filled(operands[place], dim, np.asarray(fill).item(), node)
        (shard,) = add_local(self.out, node, operands, [result])
        if (combine := COMBINERS[node.name]) == "sum":
            return shard
        whole = result._replace(partial=())
        return self.out.collective(
            across.ALL_REDUCE, shard, whole, node, axes=result.partial, combine=combine
        )

    def _is_lazy(self, value: Value, wanted: Sharding) -> bool:
        """Whether a value is a partial sum that only this reader wants, cut as it is."""
        held = self._held(value).shard.sharding
        if held is None or not held.partial or self.readers[value] > 1:
            return False
        return held.cuts == wanted.cuts

    def _add_lazily(self, node: Node, wanted: Sequence[Sharding], result: Sharding) -> bool:
        lazy = [
            value
            for value, sharding in zip(node.inputs, wanted)
            if value.shape == result.shape and self._is_lazy(value, sharding)
        ]
        if not lazy:
            return False
        shard, _, waiting = self.held[lazy[0]]
        place = 1 - node.inputs.index(lazy[0])
        other = node.inputs[place]
        if other in lazy and self.held[other].shard.sharding == shard.sharding:
            total = shard.another()
            self.out.nodes.append(node.replace(inputs=(shard, self.held[other].shard), outputs=(total,)))
            self.held[node.outputs[0]] = _Held(total, node, waiting + self.held[other].waiting)
        else:
            term = self._read(other, wanted[place], node)
            self.held[node.outputs[0]] = _Held(shard, node, (*waiting, (node, term)))
        return True

    def _control(self, node: Node) -> None:
        network, sharding = self.cuts.network, self.cuts.sharding
        entries = [network.of_operand(node, place) for place in range(len(node.inputs))]
        exits = [network.of_result(node, place) for place in range(len(node.outputs))]
        operands = [
            self._read(v, sharding(link, link.ends[0]), node) for v, link in zip(node.inputs, entries)
        ]
        returned = [sharding(link, link.ends[-1]) for link in exits]
        bodies = []
        for number, (body, places) in enumerate(zip(node.bodies, wiring(node).operands)):
            given = [sharding(entries[place], entries[place].ends[-1]) for place in places]
            predicate = [Sharding.whole(value.shape) for value in body.outputs]
            bodies.append(
                rewritten(body, self.cuts, given, returned if gives_results(node, number) else predicate)
            )
        results = [shard_of(value, sharding(link, link.ends[0])) for value, link in zip(node.outputs, exits)]
        self.out.nodes.append(
            node.replace(inputs=tuple(operands), outputs=tuple(results), bodies=tuple(bodies))
        )
        self.held.update((value, _Held(shard, node)) for value, shard in zip(node.outputs, results))


def _stays_float(node: Node) -> bool:
    """Float8 is too coarse for partial sums."""
    result = node.outputs[0]
    return is_float(node.inputs[0].dtype) and is_float(result.dtype) and result.itemsize > 1
