"""Turn a placed graph into supersteps: fuse, split each fusion, and add the exchanges it needs."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ipujax import ops
from ipujax.graph.control import gives_results, is_cond, is_scan, wiring
from ipujax.graph.ir import OFF_CHIP, Graph, Node, Value
from ipujax.graph.outlined import CALL
from ipujax.ops import collectives, pointwise
from ipujax.ops.rearranging import Origin, Storage
from ipujax.ops.tensor import Tensor
from ipujax.ops.views import source_axes
from ipujax.plan.tiles.allocator import TileAllocator
from ipujax.plan.tiles.calls import Situation, situation_of
from ipujax.plan.tiles.exchanges import (
    Direction,
    Exchange,
    Footprint,
    Held,
    Kind,
    Level,
    fetch,
    store,
    stored_bytes,
)
from ipujax.plan.tiles.fuse import Fusion, Views
from ipujax.plan.tiles.layout import Layout, Split
from ipujax.plan.tiles.pricing import priced
from ipujax.plan.tiles.program import Boundary, Program, Superstep
from ipujax.plan.tiles.search import choose
from ipujax.plan.tiles.target import Target
from ipujax.plan.tiles.weight_stationary import accumulator_layouts
from ipujax.timing import on_chip_cycles


def transfer_program(exchanges: Sequence[Exchange], target: Target) -> Program:
    """Return a program with one superstep for the exchanges of each kind between two IPUs."""
    by_route: dict[object, list[Exchange]] = collections.defaultdict(list)
    for exchange in exchanges:
        source, destination = exchange.memories
        by_route[exchange.kind, source.placement, destination.placement].append(exchange)
    program = Program(Graph((), (), ()), Views(()), target)
    for merged in by_route.values():
        source, destination = merged[0].memories
        placement = source.placement or destination.placement
        step = Superstep((), placement, Split.everywhere(target.system.tiles), (), (), tuple(merged))
        program.supersteps.append(priced(step, target))
    return program


def _relative(layouts: Sequence[Layout | None]) -> tuple[tuple[Layout | None, ...], list[int]]:
    """Number the layouts' first tiles from 0, and return the first tile that each number stands for.

    Only whether first tiles agree matters, and leaving them out lets equal operations share a search.
    """
    numbers: dict[int, int] = {}
    relative = [at and at.from_tile(numbers.setdefault(at.first, len(numbers))) for at in layouts]
    return tuple(relative), list(numbers)


class _Blocks(NamedTuple):
    """Where a split has each operand and result. None for one that no layout could hold in place."""

    operands: list[Layout | None]
    results: list[Layout | None]
    are_shared: list[bool]  # for each operand: whether several tiles want one block
    coupling: Kind | None
    is_partial: bool


@functools.lru_cache(2**12)
def _blocks(rule: ops.Rule, split: Split) -> _Blocks:
    """Find where a split has its blocks. Only counts and strides matter, since first tiles differ."""
    coupling = rule.coupling_kind(split.counts)
    cut = {factor for factor, count in enumerate(split.parallel) if count > 1}
    return _Blocks(
        operands=list(map(split.layout, rule.operands)),
        results=list(map(split.layout, rule.results)),
        are_shared=[not cut <= tensor.factors for tensor in rule.operands],
        coupling=Kind(coupling) if coupling else None,
        is_partial=any(split.counts[factor] > 1 for factor in rule.reduced),
    )


class SuperstepBuilder:
    """This appends a superstep for each fusion. `pins` are results that must lie in a given layout."""

    def __init__(
        self,
        program: Program,
        pins: Mapping[Value, Layout],
        origins: Mapping[Value, Origin],
        allocator: TileAllocator,
        tile_body: Callable[[Graph, Boundary], Program],
    ) -> None:
        self.allocator = allocator
        self.tile_body = tile_body
        self.target = program.target
        self.budget = functools.cache(program.target.budget)
        self.program = program
        self.pins = pins
        self.origins = dict(origins)
        self.called: dict[Situation, Program] = {}

    def add_all(self, fusions: Sequence[Fusion]) -> None:
        for fusion in fusions:
            self.add(fusion)

    def add(self, fusion: Fusion) -> None:
        node = fusion.nodes[0]
        program = self.program
        for root in program.views.all_roots(fusion.operands):
            if root not in program.placements:  # a constant, which lives where it is first used
                program.placements[root] = program.graph.placements.get(root, node.placement)
                self._lay_out(root)
        for value in fusion.results:
            program.placements[value] = program.graph.placements.get(value, node.placement)
        if ops.traits(node).is_update and self._storage(node.inputs[0]).origin is not Origin.COMPUTED:
            self.origins[node.outputs[0]] = Origin.KEPT
        if node.bodies:
            step = self._control(node)
        elif node.primitive is CALL:
            step = self._call(node)
        elif not node.channel and not ops.traits(node).is_callback:
            step = self._kernel(fusion)
        elif node.channel in (Level.SHARDS, Level.REPLICAS):
            step = self._collective(node)
        else:
            step = self._transfer(node)
        program.supersteps.append(priced(step, self.target))

    def _lay_out(self, value: Value, computed: Layout | None = None) -> Held:
        """Decide where a new value lies: where it is wanted, or else where it is computed."""
        placement = self.program.placements[value]
        if placement == OFF_CHIP:
            return Held.off_chip(value)
        layout = self.pins.get(value) or computed or self.allocator.home(value, placement)
        self.program.layouts[value] = layout
        return Held(placement, (value,), (layout,))

    def _kernel(self, fusion: Fusion) -> Superstep:
        program = self.program
        placement = fusion.nodes[0].placement
        budget = self.budget(placement)
        tiles = budget.tiles
        sources = [program.held(value, placement) for value in fusion.operands]
        layouts = list(map(program.layout, fusion.operands))
        relative, firsts = _relative([*layouts, *map(self.pins.get, fusion.results)])
        held, pinned = relative[: len(layouts)], relative[len(layouts) :]
        sizes = tuple(map(stored_bytes, fusion.operands, sources))
        choice = choose(self._rule(fusion, sources), held, pinned, sizes, budget)
        rule = choice.rule
        is_anchored = choice.anchor is not None
        first = (
            firsts[choice.split.first]
            if is_anchored
            else self.allocator.first_tile(placement, choice.split.tiles)
        )
        split = choice.split.from_tile(first)
        blocks = _blocks(rule, choice.split)

        exchanges = []
        for position, (value, lies, wanted) in enumerate(zip(fusion.operands, layouts, blocks.operands)):
            is_in_place = lies and wanted and lies == (wanted.counts, wanted.strides, first)
            if not is_in_place and not value.is_literal:
                target = Footprint(split, rule.operands[position])
                exchanges.append(
                    fetch(position, value, sources[position], target, tiles, blocks.are_shared[position])
                )
        if blocks.coupling:
            end = Footprint(split, rule.results[0])
            exchanges.append(
                Exchange(blocks.coupling, Level.TILES, Direction.BETWEEN, 0, fusion.results[0], end, end)
            )
        for position, (value, made) in enumerate(zip(fusion.results, blocks.results)):
            computed = made and made.from_tile(first)
            target = self._lay_out(value, computed)
            if computed is None or target.layouts != (computed,):
                source = Footprint(split, rule.results[position])
                exchanges.append(store(position, value, source, target, tiles, blocks.is_partial))
        return Superstep(
            fusion.nodes, placement, split, fusion.operands, fusion.results, tuple(exchanges), rule=rule
        )

    def _rule(self, fusion: Fusion, sources: Sequence[Held]) -> ops.Rule:
        node = fusion.nodes[0]
        placements = [source.placement for source in sources] + [
            self.program.placements[value] for value in fusion.results
        ]
        is_streamed = OFF_CHIP in placements
        if ops.is_pointwise(node):
            return pointwise.fused(fusion.nodes, fusion.operands, fusion.results, is_streamed)
        if self.target.collective_tiles and ops.traits(node).is_collective:
            return collectives.collective(node, self.target.collective_tiles)
        rule = ops.describe(node, self.target.system, self.target.partials)
        if ops.is_product(node):
            rule = rule.reading([self._storage(value) for value in node.inputs])
        if is_streamed:
            return dataclasses.replace(
                rule, groups=tuple(group._replace(serial=True) for group in rule.groups)
            )
        return rule

    def _storage(self, value: Value) -> Storage:
        """Describe how a value is stored. Only a view that keeps blocks intact can change its minor axis."""
        view = self.program.views.nodes.get(value)
        if view is None:
            is_argument = bool(value.name) or value.data is not None
            origin = self.origins.get(value, Origin.ARGUMENT if is_argument else Origin.COMPUTED)
            return Storage.plain(value.shape, origin)
        if len(view.inputs) != 1:
            return Storage.plain(value.shape)
        behind = self._storage(view.inputs[0])
        axes = source_axes(view)
        if axes is None or behind.minor_axis is None:
            return Storage.plain(value.shape, behind.origin)
        return behind._replace(minor_axis=axes.index(behind.minor_axis))

    def _transfer(self, node: Node) -> Superstep:
        """Plan a copy across the chip's edge, which may select rows, or a round trip to the host."""
        level = Level(node.channel or Level.HOST)
        exchanges = []
        for position, value in enumerate(node.inputs):
            if not value.is_literal and (position or not node.channel):
                kind = Kind.REQUEST if node.channel else Kind.COPY
                source = self.program.held(value, node.placement)
                exchanges.append(
                    Exchange(kind, level, Direction.IN, position, value, source, Held.off_chip(value))
                )
        for position, value in enumerate(node.outputs):
            direction = Direction.BETWEEN if node.channel else Direction.OUT
            source = (
                self.program.held(node.inputs[0], node.placement) if node.channel else Held.off_chip(value)
            )
            exchanges.append(
                Exchange(Kind.COPY, level, direction, position, value, source, self._lay_out(value))
            )
        split = Split.everywhere(self.target.tiles(node.placement))
        return Superstep((node,), node.placement, split, node.inputs, node.outputs, tuple(exchanges))

    def _collective(self, node: Node) -> Superstep:
        """Plan a collective. A result of the operand's shape lies where the operand does."""
        (operand,), (result,) = node.inputs, node.outputs
        level = Level(node.channel)
        exchange = Exchange(
            kind=Kind(ops.traits(node).ipu_exchange),
            level=level,
            direction=Direction.BETWEEN,
            position=0,
            value=result,
            source=self.program.held(operand, node.placement),
            target=self._lay_out(
                result, self.program.layout(operand) if operand.shape == result.shape else None
            ),
            axes=node.params["axes"] if level is Level.SHARDS else (),
        )
        split = Split.everywhere(self.target.tiles(node.placement))
        return Superstep((node,), node.placement, split, node.inputs, node.outputs, (exchange,))

    def _call(self, node: Node) -> Superstep:
        situation, first = situation_of(node, self.program, self.pins)
        if situation not in self.called:
            self.called[situation] = self.tile_body(situation.graph(), situation.boundary())
        body = self.called[situation]
        split = Split.everywhere(self.target.tiles(node.placement)).from_tile(first)
        for value, inner in zip(node.outputs, body.graph.outputs):
            layout = body.layouts.get(inner)
            self._lay_out(value, layout and layout.shifted(first, split.tiles))
        return Superstep(
            (node,), node.placement, split, node.inputs, node.outputs, (), bodies=(body,), trips=(1,)
        )

    def _control(self, node: Node) -> Superstep:
        """Plan a loop or a branch, and each body once. Carries and results return to one layout."""
        summed = self._accumulators(node)
        results = [self._lay_out(value, summed.get(value)) for value in node.outputs]
        bodies = self._bodies(node, [held.layouts[0] for held in results])
        split = Split.everywhere(self.target.tiles(node.placement))
        exchanges = self._control_exchanges(node, bodies, results, split)
        if split.tiles == 1:
            exchanges = [exchange._replace(kind=Kind.LOCAL) for exchange in exchanges]
        return Superstep(
            nodes=(node,),
            placement=node.placement,
            split=split,
            operands=node.inputs,
            results=node.outputs,
            exchanges=tuple(exchanges),
            bodies=bodies,
            trips=self._trips(node, bodies),
        )

    def _accumulators(self, node: Node) -> dict[Value, Layout]:
        """Lay out each result of a loop that adds up products where those are made."""
        wires, body = wiring(node), node.bodies[-1]
        inputs = dict(zip(wires.operands[-1], body.inputs))
        results = {inputs[position]: result for position, result in zip(wires.carried, node.outputs)}
        layouts = accumulator_layouts(body, list(results), self.target)
        return {
            results[value]: self.allocator.home(value, node.placement, layout)
            for value, layout in layouts.items()
            if self.program.placements[results[value]] == node.placement
        }

    def _bodies(self, node: Node, homes: Sequence[Layout | None]) -> tuple[Program, ...]:
        wires = wiring(node)
        wanted = [
            None if i in wires.sliced else self.program.layout(value) for i, value in enumerate(node.inputs)
        ]
        wanted[wires.carried.start : wires.carried.stop] = homes[: len(wires.carried)]
        origins = [self._storage(value).origin for value in node.inputs]
        if wires.trips > 1:  # what every trip reads is rearranged once, beforehand
            origins = [origin if i in wires.sliced else Origin.ARGUMENT for i, origin in enumerate(origins)]
        origins[wires.carried.start : wires.carried.stop] = [Origin.KEPT] * len(wires.carried)
        bodies = []
        for number, (body, operands) in enumerate(zip(node.bodies, wires.operands)):
            carried = [value for value, i in zip(body.inputs, operands) if i in wires.carried]
            replaced = carried if gives_results(node, number) else []
            pinned = {index: home for index, home in enumerate(homes) if home}
            boundary = Boundary(
                layouts={value: wanted[i] for value, i in zip(body.inputs, operands)},
                returns=pinned if is_cond(node) else dict(enumerate(replaced)),
                donated=frozenset(replaced),
                origins={value: origins[i] for value, i in zip(body.inputs, operands)},
                external_inputs=frozenset(body.inputs).difference(carried),
            )
            bodies.append(self.tile_body(body, boundary))
        return tuple(bodies)

    def _control_exchanges(
        self, node: Node, bodies: Sequence[Program], results: Sequence[Held], split: Split
    ) -> list[Exchange]:
        carried = wiring(node).carried
        exchanges = []
        for position, result in zip(carried, results):
            value = node.inputs[position]
            if (self.program.layout(value),) != result.layouts:
                source = self.program.held(value, result.placement)
                target = result._replace(values=(value,))
                exchanges.append(
                    Exchange(Kind.ALL_TO_ALL, Level.TILES, Direction.IN, position, value, source, target)
                )
        if not is_scan(node):
            owner = self.program if is_cond(node) else bodies[0]
            value = node.inputs[0] if is_cond(node) else owner.graph.outputs[0]
            source = owner.held(value, node.placement)
            target = Footprint(split, Tensor.of(value))
            return [
                *exchanges,
                Exchange(Kind.MULTICAST, Level.TILES, Direction.BETWEEN, 0, value, source, target),
            ]
        for position in range(len(carried), len(results)):
            if results[position].placement != OFF_CHIP:
                source = bodies[0].held(bodies[0].graph.outputs[position], node.placement)
                value, target = node.outputs[position], results[position]
                exchanges.append(
                    Exchange(Kind.ALL_TO_ALL, Level.TILES, Direction.OUT, position, value, source, target)
                )
        return exchanges

    def _trips(self, node: Node, bodies: Sequence[Program]) -> tuple[int, ...]:
        """Return how often each body is charged. A branch is charged for its slowest body."""
        if not is_cond(node):
            return (wiring(node).trips,) * len(bodies)
        system = self.target.system
        cycles = [sum(runs * on_chip_cycles(step.work, system) for step, runs in b.walk()) for b in bodies]
        return tuple(int(branch == cycles.index(max(cycles))) for branch in range(len(bodies)))
