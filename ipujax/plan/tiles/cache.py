"""Share programs that differ only in their names and their IPU, as a transformer's middle stages do.

The first is mapped to tiles. The others copy its supersteps, and so are what mapping would have made them.
"""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ipujax.graph.ir import OFF_CHIP, Graph, Node, Placement, Value
from ipujax.ops.pointwise import is_zero
from ipujax.plan.structure import is_comparable, structural_key
from ipujax.plan.tiles.exchanges import Exchange, Footprint, Held, Level
from ipujax.plan.tiles.fuse import Fusion
from ipujax.plan.tiles.program import Program, Superstep
from ipujax.plan.tiles.supersteps import SuperstepBuilder


class ProgramCache:
    """This keeps the programs that have been mapped to tiles, by all that their mapping depended on."""

    def __init__(self) -> None:
        self._originals: dict[Hashable, _Original] = {}

    def build(self, builder: SuperstepBuilder, fusions: Callable[[], Sequence[Fusion]]) -> None:
        """Give a program its supersteps: copies of an earlier one's, or else one for each of its fusions."""
        graph = builder.program.graph
        placement = _sole_placement(graph)
        if placement is None:
            builder.add_all(fusions())
            return
        start = _start(builder, placement)
        original = self._originals.get(start)
        if original and (renaming := original.renaming(graph, placement)):
            _copy(original, renaming, builder)
        else:
            builder.add_all(fusions())
            self._originals[start] = _Original(
                builder.program, placement, builder.allocator.next_tile[placement]
            )


def _sole_placement(graph: Graph) -> Placement | None:
    """Find where all of a graph's work is, apart from what it sends over the links."""
    placements = {node.placement for node in graph.nodes if node.channel != Level.LINK}
    placements.update(graph.placements.values(), map(graph.placement, graph.inputs))
    placements.discard(OFF_CHIP)
    return placements.pop() if len(placements) == 1 else None


def _start(builder: SuperstepBuilder, placement: Placement) -> Hashable:
    """Collect all that mapping depends on. Nodes are slow to compare, and so are only counted."""
    program = builder.program
    graph = program.graph
    inputs = tuple(
        (program.layouts.get(v), builder.origins.get(v), v in program.donated) for v in graph.inputs
    )
    outputs = tuple(map(builder.pins.get, graph.outputs))
    return (
        builder.budget(placement),
        builder.allocator.next_tile[placement],
        inputs,
        outputs,
        len(graph.nodes),
    )


class _Likeness(NamedTuple):
    traits: list[object]  # all that fusion and the rules can see of a graph
    values: list[Value]


def _likeness(graph: Graph) -> _Likeness | None:
    if not all(map(is_comparable, graph.nodes)):
        return None
    key = structural_key(graph.nodes)
    values = [*key.read, *key.made]
    number_of = {value: number for number, value in enumerate(values)}.get
    traits = [
        key.structure,
        key.params,
        [node.scope.recomputed for node in graph.nodes],
        [bool(value.name) for value in values],
        [(value.data is None, is_zero(value)) for value in key.read],
        list(map(number_of, graph.inputs)),
        list(map(number_of, graph.outputs)),
        {number_of(value) for value, placement in graph.placements.items() if placement == OFF_CHIP},
    ]
    return _Likeness(traits, values)


class _Renaming(NamedTuple):
    """A renaming maps a program that has its supersteps to another with the same structure."""

    values: Mapping[Value, Value]
    nodes: Mapping[Node, Node]
    placement: Placement

    def fusion(self, step: Superstep) -> Fusion:
        nodes = tuple(map(self.nodes.__getitem__, step.nodes))
        return Fusion(nodes, self._all(step.operands), self._all(step.results))

    def superstep(self, step: Superstep) -> Superstep:
        nodes, operands, results = self.fusion(step)
        exchanges = tuple(map(self._exchange, step.exchanges))
        return step._replace(
            nodes=nodes, placement=self.placement, operands=operands, results=results, exchanges=exchanges
        )

    def _exchange(self, exchange: Exchange) -> Exchange:
        kind, level, direction, position, value, source, target, axes = exchange
        ends = self._end(source), self._end(target)
        return Exchange(kind, level, direction, position, self.values[value], *ends, axes)

    def _end(self, end: Held | Footprint) -> Held | Footprint:
        if isinstance(end, Footprint):
            return end
        return Held(
            OFF_CHIP if end.placement == OFF_CHIP else self.placement, self._all(end.values), end.layouts
        )

    def _all(self, values: tuple[Value, ...]) -> tuple[Value, ...]:
        return tuple(map(self.values.__getitem__, values))


@dataclass
class _Original:
    program: Program
    placement: Placement
    next_tile: int  # of its placement, once it had been tiled

    @functools.cached_property
    def likeness(self) -> _Likeness | None:
        return _likeness(self.program.graph)

    def renaming(self, graph: Graph, placement: Placement) -> _Renaming | None:
        """Map this program's values and nodes to a graph's, or return None if its structure differs."""
        own = self.likeness
        other = own and _likeness(graph)
        if not own or not other or own.traits != other.traits:
            return None
        nodes = dict(zip(self.program.graph.nodes, graph.nodes))
        return _Renaming(dict(zip(own.values, other.values)), nodes, placement)


def _copy(original: _Original, renaming: _Renaming, builder: SuperstepBuilder) -> None:
    """Copy a program's supersteps. Only copies over the links are planned again, as their routes differ."""
    program = builder.program
    for value, placement in original.program.placements.items():
        if placement in (original.placement, OFF_CHIP) and (own := renaming.values.get(value)):
            program.placements[own] = renaming.placement if placement else OFF_CHIP
            if layout := original.program.layouts.get(value):
                program.layouts[own] = layout
    for step in original.program.supersteps:
        if step.is_link_copy:
            builder.add(renaming.fusion(step))
        else:
            program.supersteps.append(renaming.superstep(step))
    builder.allocator.next_tile[renaming.placement] = original.next_tile
