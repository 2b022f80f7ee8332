"""Twins: programs that differ only in their names and their IPU, as the middle stages of a transformer do.

The first is tiled. The others copy its supersteps, and so are what tiling would have made them.
"""

import functools
from collections.abc import Hashable, Mapping
from typing import NamedTuple

from ipujax.graph.ir import OFF_CHIP, Graph, Node, Site, Value
from ipujax.ops.pointwise import is_zero
from ipujax.ops.rearranging import Origin
from ipujax.plan.forms import form_of, is_comparable
from ipujax.plan.tiles.exchanges import Exchange, Footprint, Held, Level
from ipujax.plan.tiles.fuse import Fusion
from ipujax.plan.tiles.layout import Layout
from ipujax.plan.tiles.program import Program, Superstep


def sole_site(graph: Graph) -> Site | None:
    """Where all of a graph's work is, apart from what it sends over the links. None if it has no twins."""
    link = Level.LINK
    sites = {node.site for node in graph.nodes if node.channel != link}
    sites.update(graph.sites.values(), map(graph.site, graph.inputs))
    sites.discard(OFF_CHIP)
    return sites.pop() if len(sites) == 1 else None


def surroundings(program: Program, pins: Mapping[Value, Layout], origins: Mapping[Value, Origin]) -> Hashable:
    """What a program has been given before its first superstep. It is much quicker to compare than nodes."""
    graph = program.graph
    inputs = [(program.layouts.get(v), origins.get(v), v in program.donated) for v in graph.inputs]
    return len(graph.nodes), tuple(inputs), tuple(map(pins.get, graph.outputs))


class Renaming(NamedTuple):
    """From a program that has been tiled to its twin."""

    values: Mapping[Value, Value]
    nodes: Mapping[int, Node]  # by the id of the original's
    site: Site

    def fusion(self, step: Superstep) -> Fusion:
        rename = self.values.__getitem__
        nodes = tuple([self.nodes[id(node)] for node in step.nodes])
        return Fusion(nodes, tuple(map(rename, step.operands)), tuple(map(rename, step.results)))

    def superstep(self, step: Superstep) -> Superstep:
        nodes, operands, results = self.fusion(step)
        exchanges = tuple(map(self._exchange, step.exchanges))
        return Superstep(
            nodes,
            self.site,
            step.split,
            operands,
            results,
            exchanges,
            step.work,
            step.temporary_bytes,
            step.rule,
        )

    def _exchange(self, exchange: Exchange) -> Exchange:
        kind, level, phase, place, value, source, target, axes = exchange
        return Exchange(
            kind, level, phase, place, self.values[value], self._end(source), self._end(target), axes
        )

    def _end(self, end: Held | Footprint) -> Held | Footprint:
        if isinstance(end, Footprint):
            return end
        site, values, layouts = end
        return Held(site and self.site, tuple(map(self.values.__getitem__, values)), layouts)


class Original:
    """A program that has been tiled, and the tile that its IPU was to deal out next."""

    def __init__(self, program: Program, next_tile: int) -> None:
        self.program = program
        self.next_tile = next_tile

    @functools.cached_property
    def _likeness(self) -> "_Likeness | None":
        return _Likeness.of(self.program.graph)

    def renaming(self, graph: Graph, site: Site) -> Renaming | None:
        """None unless the graph is a twin of this program's."""
        own = self._likeness
        other = own and _Likeness.of(graph)
        if not own or not other or own.traits != other.traits:
            return None
        nodes = dict(zip(map(id, self.program.graph.nodes), graph.nodes))
        return Renaming(dict(zip(own.values, other.values)), nodes, site)


class _Likeness(NamedTuple):
    traits: list[object]  # all that fusion and the rules can see of a graph
    values: list[Value]

    @staticmethod
    def of(graph: Graph) -> "_Likeness | None":
        if not all(map(is_comparable, graph.nodes)):
            return None
        form = form_of(graph.nodes)
        values = [*form.read, *form.made]
        number_of = {value: number for number, value in enumerate(values)}.get
        traits = [
            form.structure,
            form.params,
            [node.scope.recomputed for node in graph.nodes],
            [bool(value.name) for value in values],
            [(value.data is None, is_zero(value)) for value in form.read],
            list(map(number_of, graph.inputs)),
            list(map(number_of, graph.outputs)),
            {number_of(value) for value, site in graph.sites.items() if site == OFF_CHIP},
        ]
        return _Likeness(traits, values)
