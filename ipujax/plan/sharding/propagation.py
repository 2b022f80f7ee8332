"""Spread cuts along links to a fixed point. Where two meet, the one that moves fewer bytes wins."""

import heapq
from collections.abc import Iterator, Mapping

from ipujax.graph.constraints import Constraint
from ipujax.graph.ir import Value
from ipujax.graph.mesh import Axis, Cut, Cuts, Sharding
from ipujax.ops.dimensions import can_be_cut
from ipujax.plan.sharding.links import End, Link, Network


class Propagation:
    """A link's cuts decide how its operation runs. A value's own only guide the links that are undecided."""

    def __init__(self, network: Network) -> None:
        self.network = network
        self.of_links: dict[Link, dict[int, Cut]] = {}
        self._of_values: dict[Value, list[Cut | None]] = {}
        self._taken: dict[Link | Value, set[Axis]] = {}
        self._settled: set[Value] = set()
        # Layers wait until all else has spread, so that they see what each of their operands offers.
        self._ranks = {link: (link.is_layer, number) for number, link in enumerate(network.links.values())}
        self._waiting: list[tuple[tuple[bool, int], Link]] = []
        self._queued: set[Link] = set()
        for link in network.links.values():
            if link.node and "constraint" in link.node.params:
                self._constrain(link, link.node.params["constraint"])

    def cuts(self, value: Value) -> Cuts:
        return tuple(self._of_values.get(value) or [None] * len(value.shape))

    def sharding(self, link: Link, end: End) -> Sharding:
        """How a link's operation reads or makes a value."""
        value, factors = end
        cuts = self.of_links.get(link)
        if not cuts:
            return Sharding.whole(value.shape)
        return Sharding(
            value.shape, tuple(None if factor is None else cuts.get(factor) for factor in factors)
        )

    def uses(self, holder: Link | Value, axes: tuple[Axis, ...]) -> bool:
        return holder in self._taken and not self._taken[holder].isdisjoint(axes)

    def seed(self, value: Value, cuts: Cuts, is_final: bool = False) -> None:
        self._settled.discard(value)
        for dim, cut in enumerate(cuts):
            if cut:
                self._offer(value, dim, cut)
        if is_final:
            self._settled.add(value)

    def spread(self, past_layers: bool = True) -> None:
        """Without `past_layers`, a product follows its weight, but leaves its other tensors as they are."""
        while self._waiting:
            _, link = heapq.heappop(self._waiting)
            self._queued.remove(link)
            while offers := dict.fromkeys(self._offers(link)):
                factor, cut = min(offers, key=lambda offer: self._moved_bytes(link, *offer))
                self._assign(link, factor, cut, past_layers or not link.is_layer)

    def _constrain(self, link: Link, constraint: Constraint) -> None:
        result, factors = link.results[0]
        for factor, size, axes in zip(factors, result.shape, constraint.dims):
            if axes and factor is not None and size > 1:
                self._assign(link, factor, Cut.of(axes, size), True)
        for holder in (link, result):
            self._taken.setdefault(holder, set()).update(constraint.closed)

    def _offers(self, link: Link) -> Iterator[tuple[int, Cut]]:
        decided = self.of_links.get(link, ())
        for value, factors in link.ends:
            for factor, cut in zip(factors, self._of_values.get(value, ())):
                if cut and factor is not None and factor not in decided and not self.uses(link, cut.axes):
                    sizes = (v.shape[fs.index(factor)] for v, fs in link.ends if factor in fs)
                    if not any(size % cut.units for size in sizes):
                        yield factor, cut

    def _moved_bytes(self, link: Link, factor: int, cut: Cut) -> int:
        moved_bytes = 2 * link.results[0][0].nbytes if factor in link.reduced else 0
        for value, factors in link.ends:
            others = (own for f, own in zip(factors, self._of_values.get(value, ())) if own and f != factor)
            moved_bytes += value.nbytes * any(not set(cut.axes).isdisjoint(own.axes) for own in others)
        return moved_bytes

    def _assign(self, link: Link, factor: int, cut: Cut, passes_it_on: bool) -> None:
        self.of_links.setdefault(link, {})[factor] = cut
        self._taken.setdefault(link, set()).update(cut.axes)
        for value, factors in link.ends if passes_it_on else ():
            if factor in factors:
                self._offer(value, factors.index(factor), cut)

    def _offer(self, value: Value, dim: int, cut: Cut) -> None:
        if value in self._settled or self.uses(value, cut.axes) or not can_be_cut(value):
            return
        cuts = self._of_values.setdefault(value, [None] * len(value.shape))
        if cuts[dim]:
            return
        cuts[dim] = cut
        self._taken.setdefault(value, set()).update(cut.axes)
        for link in self.network.touching.get(value, ()):
            if link not in self._queued:
                self._queued.add(link)
                heapq.heappush(self._waiting, (self._ranks[link], link))


def spread_from(network: Network, wide: Mapping[Value, Cuts], final: Mapping[Value, Cuts]) -> Propagation:
    """The inputs' `final` cuts. Those that are not among the `wide` stop at the first layer."""
    propagation = Propagation(network)
    for seeds, past_layers in ((wide, True), (final, False)):
        for value, cuts in seeds.items():
            propagation.seed(value, cuts, is_final=True)
        propagation.spread(past_layers)
    return propagation
