"""Spread cuts along edges to a fixed point. Where two meet, the one that moves fewer bytes wins."""

import heapq
from collections.abc import Iterator, Mapping

from ipujax.graph.constraints import Constraint
from ipujax.graph.ir import Value
from ipujax.graph.mesh import Axis, DimSharding, DimShardings, Sharding
from ipujax.ops.dimensions import can_be_cut
from ipujax.plan.sharding.factor_graph import End, FactorEdge, FactorGraph


class Propagation:
    """This spreads shardings. An edge's decide how it runs, and a value's only guide undecided edges."""

    def __init__(self, factor_graph: FactorGraph) -> None:
        self.factor_graph = factor_graph
        self.of_edges: dict[FactorEdge, dict[int, DimSharding]] = {}
        self._of_values: dict[Value, list[DimSharding | None]] = {}
        self._taken: dict[FactorEdge | Value, set[Axis]] = {}
        self._settled: set[Value] = set()
        # Layers wait until all else has spread, so that they see what each of their operands offers.
        self._ranks = {
            edge: (edge.is_layer, number) for number, edge in enumerate(factor_graph.edges.values())
        }
        self._waiting: list[tuple[tuple[bool, int], FactorEdge]] = []
        self._queued: set[FactorEdge] = set()
        for edge in factor_graph.edges.values():
            if edge.node and "constraint" in edge.node.params:
                self._constrain(edge, edge.node.params["constraint"])

    def cuts(self, value: Value) -> DimShardings:
        return tuple(self._of_values.get(value) or [None] * len(value.shape))

    def sharding(self, edge: FactorEdge, end: End) -> Sharding:
        """Return how an edge's operation reads or makes a value."""
        value, factors = end
        cuts = self.of_edges.get(edge)
        if not cuts:
            return Sharding.whole(value.shape)
        return Sharding(
            value.shape, tuple(None if factor is None else cuts.get(factor) for factor in factors)
        )

    def uses(self, holder: FactorEdge | Value, axes: tuple[Axis, ...]) -> bool:
        return holder in self._taken and not self._taken[holder].isdisjoint(axes)

    def seed(self, value: Value, cuts: DimShardings, is_final: bool = False) -> None:
        self._settled.discard(value)
        for dim, cut in enumerate(cuts):
            if cut:
                self._offer(value, dim, cut)
        if is_final:
            self._settled.add(value)

    def spread(self, past_layers: bool = True) -> None:
        """Spread to a fixed point. Without `past_layers`, a product follows its weight and stops there."""
        while self._waiting:
            _, edge = heapq.heappop(self._waiting)
            self._queued.remove(edge)
            while offers := dict.fromkeys(self._offers(edge)):
                factor, cut = min(offers, key=lambda offer: self._moved_bytes(edge, *offer))
                self._assign(edge, factor, cut, past_layers or not edge.is_layer)

    def _constrain(self, edge: FactorEdge, constraint: Constraint) -> None:
        result, factors = edge.results[0]
        for factor, size, axes in zip(factors, result.shape, constraint.dims):
            if axes and factor is not None and size > 1:
                self._assign(edge, factor, DimSharding.of(axes, size), True)
        for holder in (edge, result):
            self._taken.setdefault(holder, set()).update(constraint.closed)

    def _offers(self, edge: FactorEdge) -> Iterator[tuple[int, DimSharding]]:
        decided = self.of_edges.get(edge, ())
        for value, factors in edge.ends:
            for factor, cut in zip(factors, self._of_values.get(value, ())):
                if cut and factor is not None and factor not in decided and not self.uses(edge, cut.axes):
                    sizes = (v.shape[fs.index(factor)] for v, fs in edge.ends if factor in fs)
                    if not any(size % cut.units for size in sizes):
                        yield factor, cut

    def _moved_bytes(self, edge: FactorEdge, factor: int, cut: DimSharding) -> int:
        moved_bytes = 2 * edge.results[0][0].nbytes if factor in edge.reduced else 0
        for value, factors in edge.ends:
            others = (own for f, own in zip(factors, self._of_values.get(value, ())) if own and f != factor)
            if any(not set(cut.axes).isdisjoint(own.axes) for own in others):
                moved_bytes += value.nbytes
        return moved_bytes

    def _assign(self, edge: FactorEdge, factor: int, cut: DimSharding, passes_it_on: bool) -> None:
        self.of_edges.setdefault(edge, {})[factor] = cut
        self._taken.setdefault(edge, set()).update(cut.axes)
        for value, factors in edge.ends if passes_it_on else ():
            if factor in factors:
                self._offer(value, factors.index(factor), cut)

    def _offer(self, value: Value, dim: int, cut: DimSharding) -> None:
        if value in self._settled or self.uses(value, cut.axes) or not can_be_cut(value):
            return
        cuts = self._of_values.setdefault(value, [None] * len(value.shape))
        if cuts[dim]:
            return
        cuts[dim] = cut
        self._taken.setdefault(value, set()).update(cut.axes)
        for edge in self.factor_graph.touching.get(value, ()):
            if edge not in self._queued:
                self._queued.add(edge)
                heapq.heappush(self._waiting, (self._ranks[edge], edge))


def spread_from(
    factor_graph: FactorGraph, wide: Mapping[Value, DimShardings], final: Mapping[Value, DimShardings]
) -> Propagation:
    """Spread the inputs' `final` shardings. Those that are not among the `wide` stop at the first layer."""
    propagation = Propagation(factor_graph)
    for seeds, past_layers in ((wide, True), (final, False)):
        for value, cuts in seeds.items():
            propagation.seed(value, cuts, is_final=True)
        propagation.spread(past_layers)
    return propagation
