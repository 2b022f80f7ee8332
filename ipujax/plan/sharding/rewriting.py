"""Rewrite a whole graph, given its shardings, as the graph that each IPU runs, with collectives.

A partial sum stays partial through additions and views for as long as nothing else reads it. So the
gradients that queries, keys and values send back are added first, and reduced once. It has the type of the
tiles' own partial sums, and is narrowed only once it is whole.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from ipujax.graph.control import gives_results, wiring
from ipujax.graph.ir import COPY, Builtin, Graph, Node, Value
from ipujax.graph.mesh import Axes, Sharding
from ipujax.ops import across, keeps_terms, traits
from ipujax.ops.matmul import has_float16_partials
from ipujax.ops.reductions import identity, summed_axes
from ipujax.ops.rule import accumulator_dtype, is_float
from ipujax.plan.sharding.factor_graph import FactorEdge
from ipujax.plan.sharding.operations import add_local
from ipujax.plan.sharding.propagation import Propagation
from ipujax.plan.sharding.resharding import Resharder, shard_of, sharding_of


class _Held(NamedTuple):
    """This is one IPU's shard of a value. A partial sum may be wider, and have terms `waiting`."""

    shard: Value
    maker: Node | None = None
    waiting: tuple[tuple[Node, Value], ...] = ()


def rewritten(
    graph: Graph,
    cuts: Propagation,
    inputs: Sequence[Sharding],
    outputs: Sequence[Sharding | None],
    partials: str = "float32",
) -> Graph:
    """Return the graph that each IPU runs. An output with no sharding keeps the one that it is made with."""
    return _Rewriter(graph, cuts, inputs, outputs, partials).finished()


class _Rewriter:
    def __init__(
        self,
        graph: Graph,
        cuts: Propagation,
        inputs: Sequence[Sharding],
        outputs: Sequence[Sharding | None],
        partials: str,
    ) -> None:
        self.graph = graph
        self.outputs = outputs
        self.partials = partials
        # Along these axes the IPUs act as replicas: each keeps a gradient of its own until the update.
        self.replica_axes = {axis for wanted in outputs if wanted for axis in wanted.partial}
        self.cuts = cuts
        self.out = Resharder([])
        self.inputs = tuple(map(shard_of, graph.inputs, inputs))
        self.held = {value: _Held(shard) for value, shard in zip(graph.inputs, self.inputs, strict=True)}
        self.readers = graph.reads()
        self._made: dict[tuple[Value, Sharding, bool], Value] = {}

    def finished(self) -> Graph:
        for node in self.graph.nodes:
            if node.bodies:
                self._control(node)
            else:
                self._operation(node, self.cuts.factor_graph.of_node(node))
        results = []
        for value, wanted in zip(self.graph.outputs, self.outputs, strict=True):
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
            self._made[key] = self.out.resharded(shard, wanted, beside, value.dtype)
        return self._made[key]

    def _total(self, value: Value, beside: Node) -> Value:
        shard, maker, waiting = self.held[value]
        shard = self.out.resharded(shard, sharding_of(shard)._replace(partial=()), beside)
        for addition, term in waiting:
            total = shard.another()
            term = self.out.cast(term, shard.dtype, addition)
            self.out.nodes.append(addition.replace(inputs=(shard, term), outputs=(total,)))
            shard = total
        shard = self.out.cast(shard, value.dtype, beside)
        self.held[value] = _Held(shard, maker)
        return shard

    def _operation(self, node: Node, edge: FactorEdge) -> None:
        wanted = [self.cuts.sharding(edge, end) for end in edge.operands]
        results = [self.cuts.sharding(edge, end) for end in edge.results]
        if traits(node).is_addition and self._add_lazily(node, wanted, results[0]):
            return
        if self._keeps_partial_sum(node, wanted):
            self._pass_partial_sum(node, results[0])
            return
        operands = [self._read(value, sharding, node) for value, sharding in zip(node.inputs, wanted)]
        summed = {f: cut for f, cut in self.cuts.of_edges.get(edge, {}).items() if f in edge.reduced}
        if traits(node).is_constraint:
            made = operands
        elif summed:
            axes = tuple(axis for cut in summed.values() for axis in cut.axes)
            made = [self._reduction(node, edge, operands, results[0]._replace(partial=axes))]
        else:
            made = add_local(self.out, node, operands, results)
        self.held.update((value, _Held(shard, node)) for value, shard in zip(node.outputs, made))

    def _keeps_partial_sum(self, node: Node, wanted: Sequence[Sharding]) -> bool:
        """Return whether a node can act on each IPU's term of a sum, and lose nothing."""
        is_cast = traits(node).is_cast
        if not (_is_widening_cast(node) if is_cast else keeps_terms(node)):
            return False
        (value,) = node.inputs
        shard, _, waiting = self._held(value)
        if waiting or not self._is_lazy(value, wanted[0]):
            return False
        return not is_cast or shard.dtype == value.dtype  # or a cast would skip a rounding

    def _pass_partial_sum(self, node: Node, result: Sharding) -> None:
        shard, (value,) = self.held[node.inputs[0]].shard, node.outputs
        if not traits(node).is_constraint:
            local = node if traits(node).is_cast else _with_result_type(node, shard.dtype)
            result = result._replace(partial=sharding_of(shard).partial)
            (shard,) = add_local(self.out, local, [shard], [result])
        self.held[value] = _Held(shard, node)

    def _reduction(self, node: Node, edge: FactorEdge, operands: list[Value], result: Sharding) -> Value:
        for position, (value, factors) in enumerate(() if traits(node).is_lookup else edge.operands):
            fill = identity(node.name, value.dtype) if traits(node).is_reduction else 0
            for dim in (dim for dim, factor in enumerate(factors) if factor in edge.reduced):
                operands[position] = self.out.filled(operands[position], dim, np.asarray(fill).item(), node)
        if self._needs_wide_sum(node, edge, operands[0], result.partial):
            node = _with_result_type(node, jnp.dtype(jnp.float32))
            if summed_axes(node):
                operands = [self.out.cast(operands[0], jnp.dtype(jnp.float32), node)]
        (shard,) = add_local(self.out, node, operands, [result])
        if (combine := traits(node).joined_by) == "sum":
            return shard
        whole = result._replace(partial=())
        return self.out.collective(
            across.ALL_REDUCE, shard, whole, node, axes=result.partial, combine=combine
        )

    def _needs_wide_sum(self, node: Node, edge: FactorEdge, first: Value, axes: Axes) -> bool:
        """Return whether an operation's own type would round a sum that one IPU keeps in float32."""
        dtype = node.outputs[0].dtype
        if accumulator_dtype(dtype) == dtype or (node.scope.transposed and self.replica_axes >= set(axes)):
            return False
        if summed_axes(node):  # one term on each IPU, as in a `psum`, is not rounded
            return math.prod(first.shape[dim] for dim in node.params["axes"]) > 1
        return edge.is_product and not (dtype == jnp.float16 and has_float16_partials(dtype, self.partials))

    def _is_lazy(self, value: Value, wanted: Sharding) -> bool:
        """Return whether a value is a partial sum that only this reader wants, cut as it is."""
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
        position = 1 - node.inputs.index(lazy[0])
        other = node.inputs[position]
        if other in lazy and _are_alike(self.held[other].shard, shard):
            total = shard.another()
            self.out.nodes.append(node.replace(inputs=(shard, self.held[other].shard), outputs=(total,)))
            self.held[node.outputs[0]] = _Held(total, node, waiting + self.held[other].waiting)
        else:
            term = self._read(other, wanted[position], node)
            self.held[node.outputs[0]] = _Held(shard, node, (*waiting, (node, term)))
        return True

    def _control(self, node: Node) -> None:
        factor_graph, sharding = self.cuts.factor_graph, self.cuts.sharding
        entries = [factor_graph.of_operand(node, position) for position in range(len(node.inputs))]
        exits = [factor_graph.of_result(node, position) for position in range(len(node.outputs))]
        outside = [sharding(edge, edge.ends[0]) for edge in entries]
        inside = [sharding(edge, edge.ends[-1]) for edge in entries]
        for position in wiring(node).sliced:
            if stack := self._sliceable(node.inputs[position]):
                outside[position], inside[position] = stack, Sharding(stack.shape[1:], stack.cuts[1:])
        operands = [self._read(value, wanted, node) for value, wanted in zip(node.inputs, outside)]
        returned = [sharding(edge, edge.ends[-1]) for edge in exits]
        bodies = []
        for number, (body, positions) in enumerate(zip(node.bodies, wiring(node).operands)):
            predicate = [Sharding.whole(value.shape) for value in body.outputs]
            outputs = returned if gives_results(node, number) else predicate
            given = [inside[position] for position in positions]
            bodies.append(rewritten(body, self.cuts, given, outputs, self.partials))
        results = [shard_of(value, sharding(edge, edge.ends[0])) for value, edge in zip(node.outputs, exits)]
        self.out.nodes.append(
            node.replace(inputs=tuple(operands), outputs=tuple(results), bodies=tuple(bodies))
        )
        self.held.update((value, _Held(shard, node)) for value, shard in zip(node.outputs, results))

    def _sliceable(self, stack: Value) -> Sharding | None:
        """Return the sharding of a stack that a scan can slice as it lies, and reshard a row at a time.

        No second copy of the stack is then made, and stages can still take their own rows of it.
        """
        shard, maker, _ = self._held(stack)
        held = sharding_of(shard)
        is_whole_result = maker is not None and not any(held.cuts)  # which is smaller once it is cut
        return None if held.partial or held.cuts[0] or is_whole_result else held


def _is_widening_cast(node: Node) -> bool:
    """Return whether a node is a cast that keeps every float as it is. A scaled one saturates."""
    if isinstance(node.primitive, Builtin):
        return False
    old, new = node.inputs[0].dtype, node.outputs[0].dtype
    return is_float(old) and is_float(new) and new in (old, accumulator_dtype(old), jnp.dtype(jnp.float64))


def _with_result_type(node: Node, dtype: Any) -> Node:
    (result,) = node.outputs
    params = dict(node.params)
    if "preferred_element_type" in params:
        params["preferred_element_type"] = dtype
    return node.replace(params=params, outputs=(Value(result.shape, dtype, result.name),))


def _are_alike(first: Value, second: Value) -> bool:
    return first.sharding == second.sharding and first.dtype == second.dtype
