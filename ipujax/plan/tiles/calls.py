"""Calls of an outlined function share one body, if their values lie alike from each call's first tile on."""

from collections.abc import Mapping
from typing import NamedTuple

from ipujax.graph.ir import OFF_CHIP, Graph, Node, Placement, Shape, Value
from ipujax.graph.outlined import CALL, OutlinedFunction
from ipujax.plan.tiles.layout import Layout
from ipujax.plan.tiles.program import Boundary, Program


class Situation(NamedTuple):
    """A situation holds all that the body of a call depends on."""

    outlined: OutlinedFunction
    placement: Placement
    input_placements: tuple[Placement, ...]
    inputs: tuple[Layout | None, ...]
    outputs: tuple[Layout | None, ...]

    def graph(self) -> Graph:
        graph = self.outlined.graph
        placements = {
            value: placement for value, placement in graph.placements.items() if placement == OFF_CHIP
        }
        placements.update(zip(graph.inputs, self.input_placements))
        return graph._replace(
            nodes=tuple(node.on(self.placement) for node in graph.nodes), placements=placements
        )

    def boundary(self) -> Boundary:
        inputs = self.outlined.graph.inputs
        return Boundary(
            layouts=dict(zip(inputs, self.inputs)),
            returns={index: layout for index, layout in enumerate(self.outputs) if layout},
            external_inputs=frozenset(inputs),
            external_outputs=frozenset(range(len(self.outputs))),
        )


def situation_of(call: Node, program: Program, pins: Mapping[Value, Layout]) -> tuple[Situation, int]:
    """Return a call's situation and first tile. Scalars are always exchanged, wherever they lie."""
    tiles = program.target.tiles(call.placement)
    inputs = [program.layout(value) if value.size > 1 else None for value in call.inputs]
    outputs = [pins.get(value) for value in call.outputs]
    first = next((layout.first for layout in (*inputs, *outputs) if layout), 0)
    situation = Situation(
        outlined=call.params["outlined"],
        placement=call.placement,
        input_placements=tuple(program.held(value, call.placement).placement for value in call.inputs),
        inputs=tuple(layout and layout.shifted(-first, tiles) for layout in inputs),
        outputs=tuple(layout and layout.shifted(-first, tiles) for layout in outputs),
    )
    return situation, first


def leaders(graph: Graph) -> dict[Value, Value]:
    """Map each input that a call reads to the first of its shape, such as a moment to its parameter.

    Each should start on its leader's first tile. Otherwise they would lie differently in every call.
    """
    positions = {value: position for position, value in enumerate(graph.inputs) if value.size > 1}
    found = {}
    for call in (node for node in graph.nodes if node.primitive is CALL):
        firsts: dict[Shape, Value] = {}
        for value in sorted(positions.keys() & call.inputs, key=positions.__getitem__):
            found[value] = firsts.setdefault(value.shape, value)
    return found
