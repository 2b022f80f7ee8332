"""Twins: programs that differ only in their names and their IPU, as the middle stages of a transformer do.

The first is tiled. The others copy its supersteps, and so are just what tiling would have made them.
"""

import functools
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ipujax.graph.ir import OFF_CHIP, Graph, Node, Site, Value
from ipujax.ops.pointwise import is_zero
from ipujax.plan.forms import form_of, is_comparable
from ipujax.plan.tiles.exchanges import Exchange, Footprint, Held, Level
from ipujax.plan.tiles.fuse import Fusion
from ipujax.plan.tiles.program import Program, Superstep
from ipujax.plan.tiles.supersteps import Sequencer


class Twins:
    """Remembers the programs that have been tiled."""

    def __init__(self) -> None:
        self._originals: dict[Hashable, _Original] = {}

    def build(self, sequencer: Sequencer) -> None:
        """Give a program its supersteps: a twin's, if it has one."""
        graph = sequencer.program.graph
        site = _sole_site(graph)
        if site is None:
            sequencer.add_all()
            return
        start = _start(sequencer, site)
        original = self._originals.get(start)
        if original and (renaming := original.renaming(graph, site)):
            _copy(original, renaming, sequencer)
        else:
            sequencer.add_all()
            self._originals[start] = _Original(sequencer.program, site, sequencer.dealer.next_tile[site])


def _sole_site(graph: Graph) -> Site | None:
    """Where all of a graph's work is, apart from what it sends over the links."""
    sites = {node.site for node in graph.nodes if node.channel != Level.LINK}
    sites.update(graph.sites.values(), map(graph.site, graph.inputs))
    sites.discard(OFF_CHIP)
    return sites.pop() if len(sites) == 1 else None


def _start(sequencer: Sequencer, site: Site) -> Hashable:
    """All that tiling depends on, but for the nodes. Those are slow to compare, and so are only counted."""
    program = sequencer.program
    graph = program.graph
    inputs = tuple(
        (program.layouts.get(v), sequencer.origins.get(v), v in program.donated) for v in graph.inputs
    )
    outputs = tuple(map(sequencer.pins.get, graph.outputs))
    return sequencer.room(site), sequencer.dealer.next_tile[site], inputs, outputs, len(graph.nodes)


class _Likeness(NamedTuple):
    traits: list[object]  # all that fusion and the rules can see of a graph
    values: list[Value]


def _likeness(graph: Graph) -> _Likeness | None:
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


class _Renaming(NamedTuple):
    """From a program that has been tiled to its twin."""

    values: Mapping[Value, Value]
    nodes: Mapping[Node, Node]
    site: Site

    def fusion(self, step: Superstep) -> Fusion:
        nodes = tuple(map(self.nodes.__getitem__, step.nodes))
        return Fusion(nodes, self._all(step.operands), self._all(step.results))

    def superstep(self, step: Superstep) -> Superstep:
        nodes, operands, results = self.fusion(step)
        exchanges = tuple(map(self._exchange, step.exchanges))
        return step._replace(
            nodes=nodes, site=self.site, operands=operands, results=results, exchanges=exchanges
        )

    def _exchange(self, exchange: Exchange) -> Exchange:
        kind, level, phase, place, value, source, target, axes = exchange
        ends = self._end(source), self._end(target)
        return Exchange(kind, level, phase, place, self.values[value], *ends, axes)

    def _end(self, end: Held | Footprint) -> Held | Footprint:
        if isinstance(end, Footprint):
            return end
        return Held(OFF_CHIP if end.site == OFF_CHIP else self.site, self._all(end.values), end.layouts)

    def _all(self, values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(map(self.values.__getitem__, values))


@dataclass
class _Original:
    program: Program
    site: Site
    next_tile: int  # of its site, once it had been tiled

    @functools.cached_property
    def likeness(self) -> _Likeness | None:
        return _likeness(self.program.graph)

    def renaming(self, graph: Graph, site: Site) -> _Renaming | None:
        """None unless the graph is a twin of this program's."""
        own = self.likeness
        other = own and _likeness(graph)
        if not own or not other or own.traits != other.traits:
            return None
        nodes = dict(zip(self.program.graph.nodes, graph.nodes))
        return _Renaming(dict(zip(own.values, other.values)), nodes, site)


def _copy(original: _Original, renaming: _Renaming, sequencer: Sequencer) -> None:
    """Only what goes over the links is planned again, since it takes another route."""
    program = sequencer.program
    for value, site in original.program.sites.items():
        if site in (original.site, OFF_CHIP) and (own := renaming.values.get(value)):
            program.sites[own] = renaming.site if site else OFF_CHIP
            if layout := original.program.layouts.get(value):
                program.layouts[own] = layout
    for step in original.program.supersteps:
        if step.is_link_copy:
            sequencer.add(renaming.fusion(step))
        else:
            program.supersteps.append(renaming.superstep(step))
    sequencer.dealer.next_tile[renaming.site] = original.next_tile
