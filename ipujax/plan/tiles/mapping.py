"""Map a placed graph to tiles: fuse it, lay out its inputs, and add a superstep for each fusion."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

from ipujax.graph.control import wiring
from ipujax.graph.ir import COPY, OFF_CHIP, Graph, Node, Value
from ipujax.ops import is_pointwise
from ipujax.plan.tiles.allocator import TileAllocator
from ipujax.plan.tiles.cache import ProgramCache
from ipujax.plan.tiles.calls import leaders
from ipujax.plan.tiles.fuse import Fusion, Views, expose_broadcasts, fuse
from ipujax.plan.tiles.layout import Layout
from ipujax.plan.tiles.program import Boundary, Program
from ipujax.plan.tiles.simplify import simplify
from ipujax.plan.tiles.supersteps import SuperstepBuilder
from ipujax.plan.tiles.target import Target
from ipujax.plan.tiles.weight_stationary import weight_stationary_layouts

_NO_BOUNDARY = Boundary()


@dataclass(frozen=True, eq=False)
class FusedGraph:
    """A fused graph knows the kernels that will run it."""

    graph: Graph
    views: Views
    boundary: Boundary

    @functools.cached_property
    def fusions(self) -> list[Fusion]:
        """The kernels, in order. They are found on first use, since a repeated program needs none."""
        graph = self.graph
        lasting = {v for v in graph.inputs if v not in self.boundary.donated or not graph.placement(v)}
        return fuse(graph, self.views, lasting)

    def __str__(self) -> str:
        names = ("+".join(node.name for node in fusion.nodes) for fusion in self.fusions)
        return "\n".join(f"{name} -> {list(fusion.results)}" for name, fusion in zip(names, self.fusions))


def fuse_graph(graph: Graph, boundary: Boundary) -> FusedGraph:
    """Prepare a graph for fusion, with a copy for each output that needs memory of its own."""
    graph = expose_broadcasts(_with_own_returns(graph, boundary))
    return FusedGraph(graph, Views(graph.nodes), boundary)


class TileMapper:
    """This holds what the programs on the same IPUs share: the tile allocator and the program cache."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.allocator = TileAllocator(target)
        self.cache = ProgramCache()

    def compile(self, graph: Graph, boundary: Boundary = _NO_BOUNDARY) -> Program:
        """Take a graph that is no section, such as a loop's body, through the passes that tile one."""
        return map_to_tiles(fuse_graph(simplify(graph), boundary), self)


def map_to_tiles(fused: FusedGraph, mapper: TileMapper) -> Program:
    """Split each kernel over the tiles, and add the exchanges that it needs."""
    graph, boundary = fused.graph, fused.boundary
    external = boundary.external_inputs | {graph.outputs[index] for index in boundary.external_outputs}
    program = Program(graph, fused.views, mapper.target, donated=boundary.donated, external=external)
    _lay_out_inputs(program, boundary.layouts, mapper.allocator)
    pins = {
        graph.outputs[index]: layout
        for index, like in boundary.returns.items()
        if (layout := program.layouts.get(like) if isinstance(like, Value) else like)
    }
    pins = _loop_weights(program, mapper.allocator) | pins
    builder = SuperstepBuilder(program, pins, boundary.origins, mapper.allocator, mapper.compile)
    mapper.cache.build(builder, lambda: fused.fusions)
    return program


def _lay_out_inputs(program: Program, given: Mapping[Value, Layout | None], allocator: TileAllocator) -> None:
    graph = program.graph
    weight_stationary = weight_stationary_layouts(
        graph, [value for value in graph.inputs if value not in given], program.target
    )
    leader_of = leaders(graph)
    for value in graph.inputs:
        placement = program.placements[value] = graph.placement(value)
        if placement == OFF_CHIP:
            continue
        if value in given:
            layout = given[value]
        elif beside := program.layouts.get(leader_of.get(value, value)):
            layout = allocator.beside(value, placement, beside)
        else:
            layout = allocator.home(value, placement, weight_stationary.get(value))
        if layout:
            program.layouts[value] = layout


def _loop_weights(program: Program, allocator: TileAllocator) -> dict[Value, Layout]:
    """Lay out the weights that are computed for a loop, such as casts, where its products will read them."""
    graph = program.graph
    read = {
        root
        for node in graph.nodes
        if node.bodies and (wires := wiring(node)).trips > 1
        for position, value in enumerate(node.inputs)
        if position not in wires.carried and position not in wires.sliced
        for root in program.views.roots(value)
    }
    if not read:
        return {}
    made = {
        v: node.placement for node in graph.nodes if is_pointwise(node) for v in node.outputs if v in read
    }
    placed = graph._replace(placements={**made, **graph.placements})
    layouts = weight_stationary_layouts(placed, list(made), program.target)
    return {value: allocator.home(value, made[value], layout) for value, layout in layouts.items()}


def _with_own_returns(graph: Graph, boundary: Boundary) -> Graph:
    """Copy each output that must lie in a given layout, if its value is also used elsewhere."""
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
