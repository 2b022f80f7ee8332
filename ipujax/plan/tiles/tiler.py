"""From a placed graph to a program: tidy the graph, lay out its inputs, and add its supersteps."""

from collections.abc import Mapping

from ipujax.graph.ir import COPY, OFF_CHIP, Graph, Node, Value
from ipujax.plan.tiles.allocator import TileAllocator
from ipujax.plan.tiles.cache import ProgramCache
from ipujax.plan.tiles.calls import leaders
from ipujax.plan.tiles.fuse import Views, expose_broadcasts
from ipujax.plan.tiles.layout import Layout
from ipujax.plan.tiles.program import Boundary, Program
from ipujax.plan.tiles.simplify import simplified
from ipujax.plan.tiles.supersteps import Sequencer
from ipujax.plan.tiles.target import Target
from ipujax.plan.tiles.weight_stationary import weight_stationary_layouts


class Tiler:
    """Plans programs that share IPUs."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.allocator = TileAllocator(target)
        self._cache = ProgramCache()

    def program(self, graph: Graph, boundary: Boundary = Boundary()) -> Program:  # noqa: B008
        graph = expose_broadcasts(simplified(_with_own_returns(graph, boundary)))
        external = boundary.external_inputs | {graph.outputs[index] for index in boundary.external_outputs}
        program = Program(graph, Views(graph.nodes), self.target, donated=boundary.donated, external=external)
        self._lay_out_inputs(program, boundary.layouts)
        pins = {
            graph.outputs[index]: layout
            for index, like in boundary.returns.items()
            if (layout := program.layouts.get(like) if isinstance(like, Value) else like)
        }
        self._cache.build(Sequencer(program, pins, boundary.origins, self.allocator, self.program))
        return program

    def _lay_out_inputs(self, program: Program, given: Mapping[Value, Layout | None]) -> None:
        graph = program.graph
        weight_stationary = weight_stationary_layouts(
            graph, [value for value in graph.inputs if value not in given], self.target
        )
        leader_of = leaders(graph)
        for value in graph.inputs:
            placement = program.placements[value] = graph.placement(value)
            if placement == OFF_CHIP:
                continue
            if value in given:
                layout = given[value]
            elif beside := program.layouts.get(leader_of.get(value, value)):
                layout = self.allocator.beside(value, placement, beside)
            else:
                layout = self.allocator.home(value, placement, weight_stationary.get(value))
            if layout:
                program.layouts[value] = layout


def _with_own_returns(graph: Graph, boundary: Boundary) -> Graph:
    """An output that must lie in a given layout needs a copy, if the value is also someone else's."""
    outputs = list(graph.outputs)
    nodes = list(graph.nodes)
    taken = set(graph.inputs)
    placements = (
        {value: node.placement for node in graph.nodes for value in node.outputs} if boundary.returns else {}
    )
    for index, like in boundary.returns.items():
        value = outputs[index]
        is_anothers = value in taken or value.data is not None
        if value is not like and value.size and not value.opaque and is_anothers:
            placement = placements.get(value) or graph.placement(like if isinstance(like, Value) else value)
            outputs[index] = value.another()
            nodes.append(Node(COPY, (value,), (outputs[index],), placement=placement))
        taken.add(value)
    return graph._replace(nodes=tuple(nodes), outputs=tuple(outputs))
