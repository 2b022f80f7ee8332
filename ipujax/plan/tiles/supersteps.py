"""Turn a placed graph into supersteps: fuse, split each task, and add the exchanges it needs."""

import collections
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ipujax import ops
from ipujax.graph.control import gives_results, wiring
from ipujax.graph.ir import COPY, OFF_CHIP, Graph, Node, Site, Value, total_bytes
from ipujax.hardware import System
from ipujax.ops import collectives, pointwise
from ipujax.plan import routes
from ipujax.plan.tiles.fuse import Task, Views, expose_broadcasts, fuse
from ipujax.plan.tiles.layout import Layout, Split, block_bytes, spread
from ipujax.plan.tiles.program import Boundary, Exchange, Program, Superstep
from ipujax.plan.tiles.search import Choice, Room, choose
from ipujax.timing import Work, on_chip_cycles

_NEARLY_ALL = 0.9  # of the tiles: such layouts all start at tile 0, so that they line up


class Target(NamedTuple):
    """What a program is planned for."""

    system: System
    proportions: tuple[float, ...]  # of a tile, for one operation's temporaries, on each IPU of a replica
    partials: str = "float32"
    replicas: int = 1
    shards: int = 1  # replicas that share out each tensor
    concurrent_ipus: int = 1  # that may use Streaming Memory at the same time
    collective_tiles: int = 0  # for hand-written tile code: how many tiles run it


class Planner:
    """Plans programs that share IPUs. It deals out first tiles, so that small tensors do not pile up."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._next_tile: dict[Site, int] = collections.defaultdict(int)
        self._rooms: dict[Site, Room] = {}

    def room(self, site: Site) -> Room:
        if site not in self._rooms:
            system, proportion = self.target.system, min(self.target.proportions[ipu] for ipu in site)
            tiles = system.tiles * len(site) * self.target.shards
            self._rooms[site] = Room(system, tiles, int(proportion * system.tile_bytes))
        return self._rooms[site]

    def first_tile(self, site: Site, used: int) -> int:
        tiles, first = self.room(site).tiles, self._next_tile[site]
        if used >= _NEARLY_ALL * tiles:
            return 0
        self._next_tile[site] = (first + used) % tiles
        return first

    def home(self, value: Value, site: Site) -> Layout:
        """A fresh layout that spreads a value as thinly as is worthwhile."""
        layout = spread(value.shape, 0 if value.opaque else value.itemsize, self.room(site).tiles)
        return layout._replace(first=self.first_tile(site, layout.tiles))

    def program(self, graph: Graph, boundary: Boundary = Boundary()) -> Program:  # noqa: B008
        graph = expose_broadcasts(_with_own_returns(graph, boundary))
        external = boundary.external_inputs | {graph.outputs[index] for index in boundary.external_outputs}
        program = Program(graph, Views(graph.nodes), donated=boundary.donated, external=external)
        program.shards = self.target.shards
        for value in graph.inputs:
            site = program.sites[value] = graph.site(value)
            if site and (
                layout := boundary.layouts[value] if value in boundary.layouts else self.home(value, site)
            ):
                program.layouts[value] = layout
        pins = {
            graph.outputs[index]: layout
            for index, like in boundary.returns.items()
            if (layout := program.layouts.get(like) if isinstance(like, Value) else like)
        }
        builder = _Builder(self, program, pins)
        lasting = {value for value in graph.inputs if value not in boundary.donated or not graph.site(value)}
        for task in fuse(graph, program.views, lasting):
            builder.add(task)
        return program


def _with_own_returns(graph: Graph, boundary: Boundary) -> Graph:
    """An output that must lie in a given layout needs a copy, if the value is also someone else's."""
    outputs, nodes, taken = list(graph.outputs), list(graph.nodes), set(graph.inputs)
    sites = {value: node.site for node in graph.nodes for value in node.outputs} if boundary.returns else {}
    for index, like in boundary.returns.items():
        value = outputs[index]
        if (
            value is not like
            and value.size
            and not value.opaque
            and (value in taken or value.data is not None)
        ):
            site = sites.get(value) or graph.site(like if isinstance(like, Value) else value)
            outputs[index] = value.twin()
            nodes.append(Node(COPY, (value,), (outputs[index],), site=site))
        taken.add(value)
    return graph._replace(nodes=tuple(nodes), outputs=tuple(outputs))


@dataclass
class _Builder:
    planner: Planner
    program: Program
    pins: Mapping[Value, Layout]

    def add(self, task: Task) -> None:
        node, program = task.nodes[0], self.program
        for root in (root for value in task.operands for root in program.views.roots(value)):
            if root not in program.sites:  # a constant, which lives where it is first used
                site = program.sites[root] = program.graph.sites.get(root, node.site)
                if site != OFF_CHIP:
                    program.layouts[root] = self.planner.home(root, site)
        for value in task.results:
            program.sites[value] = program.graph.sites.get(value, node.site)
        if node.bodies:
            step = self._control(node)
        elif node.channel or node.name in ops.CALLBACKS:
            step = self._transfer(node)
        else:
            step = self._kernel(task)
        program.supersteps.append(step)

    def _kernel(self, task: Task) -> Superstep:
        node, program, target = task.nodes[0], self.program, self.planner.target
        room = self.planner.room(node.site)
        held = [program.layout(value) for value in task.operands]
        streamed = [value for value in (*task.operands, *task.results) if program.is_off_chip(value)]
        stored = tuple(
            0 if value in streamed else min(value.nbytes, total_bytes(program.views.roots(value)))
            for value in task.operands
        )
        # Only whether first tiles agree matters, and leaving them out lets equal operations share a search.
        firsts = list(dict.fromkeys(layout.first for layout in held if layout))
        relative = tuple(layout and layout._replace(first=firsts.index(layout.first)) for layout in held)
        choice = choose(self._rule(task, bool(streamed)), relative, stored, room)
        rule, work = choice.rule, choice.work
        first = self.planner.first_tile(node.site, choice.split.tiles) if choice.anchor is None else None
        split = choice.split._replace(first=firsts[choice.split.first] if first is None else first)

        exchanges = []
        for index, (value, tensor) in enumerate(zip(task.operands, rule.operands)):
            if (
                choice.received[index]
                and not value.is_literal
                and held[index] != (split.layout(tensor) or ())
            ):
                counts = tensor.counts(split.counts)
                kind = "multicast" if math.prod(counts) < math.prod(split.counts) else "all_to_all"
                if value in streamed:
                    kind = "streaming"
                else:
                    kind = self._on_chip(kind, node.site) if stored[index] else "local"
                exchanges.append(Exchange(kind, value, "in", index, block_bytes(value, counts)))
        if kind := between_blocks(rule, split):
            exchanges.append(Exchange(kind, task.results[0], "between", 0, 0))
        exchanges, work = self._store(task, choice, split, exchanges)
        if streamed:
            work = work.plus(self._streaming(node, total_bytes(streamed), len(streamed) * split.serial))
        if (ipus := len(node.site) * target.shards) > 1 and split.tiles > 1 and work.exchanges:
            moved = sum(e.tile_bytes * split.tiles / ipus for e in exchanges if e.kind == "all_to_all")
            work = work.plus(routes.across_shards(target.system, ipus, moved))
        return Superstep(
            task.nodes, node.site, split, task.operands, task.results, tuple(exchanges), work,
            choice.temporary_bytes, rule,
        )  # fmt: skip

    def _rule(self, task: Task, streams: bool) -> ops.Rule:
        node, target = task.nodes[0], self.planner.target
        if ops.is_pointwise(node):
            return pointwise.fused(task.nodes, task.operands, task.results, streams)
        if target.collective_tiles and node.name in collectives.EXCHANGES:
            return collectives.collective(node, target.collective_tiles)
        rule = ops.describe(node, target.system, target.partials)
        if streams:
            return replace(rule, groups=tuple(group._replace(serial=True) for group in rule.groups))
        return rule

    def _store(
        self, task: Task, choice: Choice, split: Split, exchanges: list[Exchange]
    ) -> tuple[list[Exchange], Work]:
        """Results stay where they are computed, unless they are partial or wanted elsewhere."""
        site, rule, moved_bytes = task.nodes[0].site, choice.rule, 0
        is_partial = any(split.counts[factor] > 1 for factor in rule.reduced)
        kind = self._on_chip("reduce_scatter" if is_partial else "all_to_all", site)
        for index, (value, tensor) in enumerate(zip(task.results, rule.results)):
            computed, size = split.layout(tensor), block_bytes(value, tensor.counts(split.counts))
            if self.program.is_off_chip(value):
                exchanges.append(Exchange("streaming", value, "out", index, size))
                continue
            layout = self.program.layouts[value] = (
                self.pins.get(value) or computed or self.planner.home(value, site)
            )
            if layout != computed:
                exchanges.append(Exchange(kind, value, "out", index, size))
                moved_bytes += size * (computed is not None)  # the search has paid for the others
        return exchanges, choice.work.plus(Work(exchange_bytes=moved_bytes, exchanges=int(moved_bytes > 0)))

    def _transfer(self, node: Node) -> Superstep:
        program, target, channel = self.program, self.planner.target, node.channel or "host"
        system = target.system
        size = total_bytes(node.outputs if node.channel else (*node.inputs, *node.outputs))
        if channel == "link":
            sources = (program.sites[root] for root in program.views.roots(node.inputs[0]))
            work = routes.link_copy(system, next(sources, node.site)[0], node.site[0], size)
        elif channel == "host":
            work = Work(
                host_bytes=size, host_server_bytes=size * target.replicas, host_round_trips=not node.channel
            )
        else:
            work = self._streaming(node, size, 1)
        for value in node.outputs:
            if not program.is_off_chip(value):
                program.layouts[value] = self.pins.get(value) or self.planner.home(value, node.site)
        moved = node.outputs if node.channel else node.inputs or node.outputs
        exchanges = tuple(Exchange(channel, value, "between", i, 0) for i, value in enumerate(moved))
        return Superstep(
            (node,), node.site, self._everywhere(node), node.inputs, node.outputs, exchanges, work
        )

    def _streaming(self, node: Node, size_bytes: int, copies: int) -> Work:
        target = self.planner.target
        sharers = min(target.system.ipus_per_machine, target.concurrent_ipus)
        shards = target.shards * len(node.site)
        return Work(streaming_bytes=size_bytes * sharers / shards, streaming_copies=copies * sharers)

    def _on_chip(self, kind: str, site: Site) -> str:
        return kind if self.planner.room(site).tiles > 1 else "local"

    def _everywhere(self, node: Node) -> Split:
        return Split((), (), self.planner.room(node.site).tiles)

    def _control(self, node: Node) -> Superstep:
        """Bodies are planned once. What is carried returns to one layout, and so do a branch's results."""
        program, wires, planner = self.program, wiring(node), self.planner
        homes = {
            i: self.pins.get(value) or planner.home(value, program.sites[value])
            for i, value in enumerate(node.outputs)
            if not program.is_off_chip(value)
        }
        program.layouts.update((node.outputs[i], home) for i, home in homes.items())
        carried_homes = [homes[i] for i in range(len(wires.carried))]
        held = [program.layout(value) for value in node.inputs]
        wanted = [None if i in wires.sliced else layout for i, layout in enumerate(held)]
        wanted[wires.carried.start : wires.carried.stop] = carried_homes
        bodies = []
        for number, (body, operands) in enumerate(zip(node.bodies, wires.operands)):
            carried = [value for value, i in zip(body.inputs, operands) if i in wires.carried]
            gives = gives_results(node, number)
            boundary = Boundary(
                layouts={value: wanted[i] for value, i in zip(body.inputs, operands)},
                returns=homes if node.name == "cond" else dict(enumerate(carried if gives else ())),
                donated=frozenset(carried if gives else ()),
                external_inputs=frozenset(body.inputs).difference(carried),
            )
            bodies.append(planner.program(body, boundary))

        kind = self._on_chip("all_to_all", node.site)
        exchanges = [
            Exchange(kind, node.inputs[i], "in", i, block_bytes(node.inputs[i], home.counts))
            for i, home in zip(wires.carried, carried_homes)
            if held[i] != home
        ]
        moved_bytes, syncs = sum(exchange.tile_bytes for exchange in exchanges), bool(exchanges)
        if node.name == "scan":  # each trip stores one row of each stacked result
            rows = [(i, bodies[0].graph.outputs[i]) for i in range(len(wires.carried), len(node.outputs))]
            for i, row in rows:
                size = block_bytes(row, spread(row.shape, row.itemsize, planner.room(node.site).tiles).counts)
                exchanges.append(Exchange(kind, node.outputs[i], "out", i, size))
                moved_bytes += size * wires.trips
            syncs += bool(rows) * wires.trips
        else:  # every tile must learn the predicate
            syncs += 1
        work = Work(launches=wires.trips, exchange_bytes=moved_bytes, exchanges=syncs)
        work = work if kind != "local" else Work(launches=wires.trips)
        return Superstep(
            (node,), node.site, self._everywhere(node), node.inputs, node.outputs, tuple(exchanges), work,
            bodies=tuple(bodies), trips=self._trips(node, bodies, wires.trips),
        )  # fmt: skip

    def _trips(self, node: Node, bodies: list[Program], trips: int) -> tuple[int, ...]:
        if node.name != "cond":
            return (trips,) * len(bodies)
        system = self.planner.target.system
        cycles = [
            sum(runs * on_chip_cycles(step.work, system) for step, runs in body.walk()) for body in bodies
        ]
        return tuple(int(branch == cycles.index(max(cycles))) for branch in range(len(bodies)))


def between_blocks(rule: ops.Rule, split: Split) -> str | None:
    """The exchange that an operation's blocks make among themselves, if any."""
    if isinstance(rule, collectives.Collective):
        return rule.exchange
    return rule.coupling if any(split.counts[factor] > 1 for factor in rule.coupled) else None
