"""The job of `jit` and `tile_map` has one section, which runs once.

Nothing says which arguments are parameters, nor where a backward pass starts. So a cut gives each weight
an IPU, and work follows the weights.
"""

import bisect
import collections
import dataclasses
import functools
import itertools
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from ipujax.graph.ir import Graph, Placement, Value
from ipujax.graph.mesh import Axes
from ipujax.graph.top_level import CutPoint, Part, TopLevelGraph
from ipujax.ops import traits
from ipujax.options import Options
from ipujax.plan.jobs.job import Cuts, Job, Partition
from ipujax.plan.ports import Argument, Port, Returned
from ipujax.plan.provenance import WeightFlow
from ipujax.plan.sections import Role, SectionSpec
from ipujax.plan.sharding.meshing import Meshing, described, sharded_call
from ipujax.plan.stages.costs import StageCosts, proportions_to_try, segment_costs
from ipujax.plan.stages.names import module_starts, names_module
from ipujax.plan.stages.placement import place_nodes
from ipujax.plan.stages.stacks import between_layers, with_stacks_cut
from ipujax.plan.tiles.exchanges import Level
from ipujax.plan.tiles.mapping import TileMapper
from ipujax.plan.tiles.memory import tensor_buffers
from ipujax.plan.tiles.program import Boundary, Program

_MOST_SEGMENTS = 128


@dataclasses.dataclass(frozen=True, eq=False)
class ShardedCall:
    """A sharded call is what one IPU of its mesh runs."""

    meshing: Meshing
    graph: Graph

    def __str__(self) -> str:
        return f"mesh: {described(self.meshing.mesh) or 'none'}\n{self.graph}"

    @functools.cached_property
    def whole(self) -> TopLevelGraph:
        """The same graph, with each argument and each closed-over array as a part that may be placed."""
        given = tuple(self.graph.given())
        parts = tuple(Part(leaf, "frozen") for leaf in range(len(given)))
        cut_points = tuple((node.uid, 0) for node in self.graph.nodes)
        return TopLevelGraph(self.graph._replace(inputs=given), parts, cut_points, {})


@dataclasses.dataclass(frozen=True, eq=False)
class PlacedCall:
    """In a placed call, nodes have IPUs, and inputs and outputs have ports."""

    graph: Graph
    reads: Mapping[Value, Port]
    writes: tuple[Port, ...]
    follows_markers: bool

    def __str__(self) -> str:
        return str(self.graph)


class CallJob(Job[ShardedCall, PlacedCall]):
    """This job plans one call of a function, on more IPUs only if one is not enough."""

    prefers_one_ipu = True
    section_name = "call"

    def __init__(
        self,
        graph: Graph,
        options: Options,
        donated: Collection[int] = (),
        from_host: Collection[int] = (),
        annotated: Axes = (),
    ) -> None:
        """Take the graph of a call. `donated` and `from_host` number its inputs."""
        super().__init__(options, annotated)
        self._unsharded = graph
        self.donated = donated
        self.from_host = from_host

    def shard(self) -> ShardedCall:
        return ShardedCall(*sharded_call(self._unsharded, self.annotated, self.options))

    def assign_stages(self, sharded: ShardedCall, cuts: Cuts | None, unrolls_scans: bool) -> PlacedCall:
        top_level, output_parts = with_stacks_cut(sharded.whole, cuts.cut_points if cuts else ())
        graph = top_level.graph
        arguments = {value: self._argument(part) for value, part in zip(graph.inputs, top_level.parts)}
        by_part = {port.part: port for port in arguments.values()}
        writes = []
        for part, value in zip(output_parts, graph.outputs):
            donor = by_part.get(part._replace(leaf=self._donors.get(part.leaf, -1)))
            writes.append(Returned(part, donor, value in arguments))
        graph = graph._replace(inputs=tuple(value for value in graph.inputs if value.data is None))
        if cuts is None or cuts.cut_points:
            values = {port: value for value, port in arguments.items()}
            returns = {index: values[port.replaces] for index, port in enumerate(writes) if port.replaces}
            graph = place_nodes(graph, self._homes(top_level, cuts) if cuts else {}, returns)
        return PlacedCall(graph, arguments, tuple(writes), follows_markers=cuts is None)

    def cut_into_sections(self, staged: PlacedCall) -> Partition:
        graph = staged.graph
        spec = SectionSpec(self.section_name, Role.CALL, graph, staged.reads, staged.writes)
        placements = {*graph.placements.values(), *(node.placement for node in graph.walk())}
        ipus = 1 + max((ipu for placement in placements for ipu in placement), default=0)
        if not staged.follows_markers:
            return Partition((spec,), ipus, tuple(range(ipus)))
        marks = (node.scope.ipu for node in self.shard().graph.walk() if not node.scope.transposed)
        stage_ipus = (ipu for ipu, _ in itertools.groupby(mark for mark in marks if mark is not None))
        return Partition((spec,), ipus, tuple(stage_ipus))

    @property
    def is_marked(self) -> bool:
        return any(node.scope.ipu is not None for node in self.shard().graph.walk())

    def cuts_at(self, names: Sequence[str]) -> Cuts:
        starts = module_starts(names, self.shard().whole, self._first_uses(self.shard().whole))
        return Cuts(tuple(starts), tuple(range(len(starts) + 1)))

    def measure_costs(self) -> StageCosts:
        """Take the costs from a program that has an IPU for each segment."""
        layered, _ = with_stacks_cut(self.shard().whole, between_layers(self.shard().whole))
        starts = _segment_starts(self._first_uses(layered)) or [(0, 0)]
        cuts = Cuts(tuple(starts[1:]), tuple(range(len(starts))))
        placed = self.assign_stages(self.shard(), cuts, False)
        inputs = {port: value for value, port in placed.reads.items()}
        returns = {index: inputs[port.like] for index, port in enumerate(placed.writes) if port.like}
        donated = frozenset(
            value for port, value in inputs.items() if isinstance(port, Argument) and port.is_donated
        )
        proportions = proportions_to_try(self.options)
        target = self.target(proportions[:1] * len(starts))
        program = TileMapper(target).compile(placed.graph, Boundary(returns=returns, donated=donated))
        seconds, working_bytes = segment_costs(
            program, proportions, len(starts), lambda step: step.placement[0], counts_results=True
        )
        nothing = np.zeros(len(starts))
        return StageCosts(
            cut_points=tuple(starts),
            seconds=seconds,
            working_bytes=working_bytes,
            weight_bytes=_lasting_bytes(program, len(starts)),
            trained_bytes=nothing,
            trained_leaves=nothing,
            stashed_bytes=nothing,
            crossing_bytes=_crossing_bytes(program, len(starts)),
        )

    def _homes(self, top_level: TopLevelGraph, cuts: Cuts) -> dict[Value, Placement]:
        uses = self._first_uses(top_level)
        return {weight: (cuts.ipus[bisect.bisect(cuts.cut_points, use)],) for weight, use in uses.items()}

    def _argument(self, part: Part) -> Argument:
        value = self.shard().whole.graph.inputs[part.leaf]
        constant = None if value.data is None else value
        return Argument(part, part.leaf in self.donated, part.leaf in self.from_host, constant)

    @functools.cached_property
    def _donors(self) -> dict[int, int]:
        """Pair each result with the first free donated argument of its type, as XLA does."""
        graph = self.shard().graph
        passed = set(graph.inputs).intersection(graph.outputs)
        free: dict[object, collections.deque[int]] = collections.defaultdict(collections.deque)
        for leaf, value in enumerate(graph.inputs):
            if leaf in self.donated and value not in passed:
                free[value.shape, value.dtype].append(leaf)
        return {
            index: like.popleft()
            for index, value in enumerate(graph.outputs)
            if value not in passed and (like := free[value.shape, value.dtype])
        }

    def _first_uses(self, top_level: TopLevelGraph) -> dict[Value, CutPoint]:
        """Find the first use of whatever a product, a lookup or a layer scan reads, or `stages` names."""
        names = () if self.options.stages == "auto" else self.options.stages
        layer_scans = {uid for uid, _ in between_layers(top_level)}
        graph = top_level.graph
        cut_points = dict(zip(graph.nodes, top_level.cut_points))
        uses: dict[Value, CutPoint] = {}
        for node, _, weight, _ in WeightFlow(
            graph, graph.inputs, enters=lambda n: n.uid not in layer_scans
        ).uses:
            is_layer = bool(traits(node).weight_operands or node.bodies)
            if is_layer or any(names_module(weight.name, name) for name in names):
                uses.setdefault(weight, cut_points.get(node, (node.uid, 0)))
        return uses


class TileJob(CallJob):
    """This job plans hand-written tile code. Its `graph` is what each of the first `tiles` tiles runs."""

    def __init__(self, graph: Graph, options: Options, tiles: int) -> None:
        super().__init__(graph, options)
        self.collective_tiles = tiles
        self.section_name = f"each of {tiles} tiles"

    @property
    def is_marked(self) -> bool:
        return False

    @property
    def most_ipus(self) -> int:
        return 1


def _segment_starts(first_uses: Mapping[Value, CutPoint]) -> list[CutPoint]:
    """Start a segment where each weight is first used or, if that makes too many, at equal shares."""
    sizes = collections.Counter[CutPoint]()
    for weight, use in first_uses.items():
        sizes[use] += weight.nbytes
    cut_points = sorted(sizes)
    if len(cut_points) <= _MOST_SEGMENTS:
        return cut_points
    before = np.cumsum([0, *(sizes[use] for use in cut_points)])
    _, firsts = np.unique(before[:-1] * _MOST_SEGMENTS // max(before[-1], 1), return_index=True)
    return [cut_points[index] for index in firsts]


def _lasting_bytes(program: Program, ipus: int) -> np.ndarray:
    """Find the most that each IPU holds while others work, such as what waits for a gradient."""
    steps = [step for step, _ in program.walk()]
    changes = np.zeros((ipus, len(steps) + 2))
    for buffer in tensor_buffers(program):
        if buffer.value is not None:
            size_bytes = buffer.tile_bytes * buffer.tiles
            changes[buffer.placement[0], buffer.start] += size_bytes
            changes[buffer.placement[0], min(buffer.stop, len(steps) + 1)] -= size_bytes
    live = changes.cumsum(1)[:, :-1]
    working = np.array([*(-1 if step.nodes[0].channel else step.placement[0] for step in steps), -2])
    # During a copy over the links the sender is still at work.
    is_idle = (working != np.arange(ipus)[:, None]) & (working != -1)
    return np.where(is_idle, live, 0).max(1)


def _crossing_bytes(program: Program, ipus: int) -> np.ndarray:
    """Count the bytes that cross each boundary. A value goes once to its furthest reader."""
    spans: dict[Value, tuple[int, int, int]] = {}
    for step, runs in program.walk():
        for exchange in (exchange for exchange in step.exchanges if exchange.level is Level.LINK):
            ends = [held.placement[0] for held in exchange.memories]
            low, high, _ = spans.get(step.operands[0], (ipus, 0, 0))
            spans[step.operands[0]] = min(low, *ends), max(high, *ends), runs * exchange.value.nbytes
    crossing = np.zeros(ipus + 1)
    for low, high, size_bytes in spans.values():
        crossing[low + 1 : high + 1] += size_bytes
    return crossing
