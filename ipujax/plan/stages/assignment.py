"""Assign each top-level equation to a stage: by its markers, by module names, or by given cuts."""

import bisect
import functools
import itertools
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ipujax.graph import compat
from ipujax.graph.control import is_checkpoint, is_scan, is_while
from ipujax.graph.ir import Node, Value, total_bytes
from ipujax.graph.top_level import CutPoint, Kind, TopLevelGraph, top_level
from ipujax.ops import is_product
from ipujax.plan.provenance import Sources, is_derived, parameter_sources, parameters_read
from ipujax.plan.stages.names import module_and_trip, module_starts, names_module, require_order
from ipujax.plan.stages.stacks import LAYER, between_layers, with_scans_cut, with_scans_unrolled


def _is_heavy(node: Node) -> bool:
    """Return whether a node is a product, or holds layers of its own."""
    return is_product(node) or is_scan(node) or is_while(node) or is_checkpoint(node) or node.name == LAYER


@dataclass(eq=False)
class MicroBatchFunction:
    """This is a traced function from (parameters, state, micro-batch) to (*outputs, *new state)."""

    jaxpr: compat.ClosedJaxpr
    names: tuple[str, ...]
    kinds: tuple[Kind, ...]  # of the parameters
    states: int
    is_weighted: bool = False
    # By the parameters' kinds: each top-level graph, and whether it opened each checkpoint that it met.
    _top_levels: dict[object, list[tuple[TopLevelGraph, list[tuple[Node, bool]]]]] = field(
        default_factory=dict
    )

    @property
    def parameters(self) -> int:
        return len(self.kinds)

    def for_step(self, frozen: Container[int], is_weighted: bool) -> "MicroBatchFunction":
        """Say which leaves need no gradient, and whether the micro-batches have weights of their own."""
        kinds = tuple("frozen" if leaf in frozen else kind for leaf, kind in enumerate(self.kinds))
        return replace(self, kinds=kinds, is_weighted=is_weighted)

    def top_level(self, stages: str | tuple[str, ...], ipus: int) -> TopLevelGraph:
        """Build the top-level graph, opening a checkpoint only if a cut may have to go through it."""
        avals = [var.aval for var in compat.opened(self.jaxpr)[0].invars[: self.parameters]]
        share_bytes = total_bytes(map(Value.of, avals)) / (2 * ipus)
        names = set(self.names[: self.parameters])

        def spans(node: Node) -> bool:
            weights = [value for value in node.inputs if value.name in names]
            if stages == "auto":
                return ipus > 1 and total_bytes(weights) > share_bytes
            return any(_lies_among(name, [value.name for value in weights]) for name in stages)

        known = self._top_levels.setdefault(self.kinds, [])
        for built, answers in known:
            if all(spans(node) == answer for node, answer in answers):
                return built
        answers = []

        def remembered(node: Node) -> bool:
            answers.append((node, spans(node)))
            return answers[-1][1]

        known.append((top_level(self.jaxpr, self.names, self.kinds, remembered), answers))
        return known[-1][0]


def _lies_among(name: str, paths: Sequence[str]) -> bool:
    """Return whether a cut at this name may part some parameters, or the layers of a stacked one."""
    named = {names_module(path, name) for path in paths}
    module, layer = module_and_trip(name)
    if True in named:
        return False in named
    return layer.isdigit() and any(
        names_module(path, module) and not names_module(path, f"{module}/0") for path in paths
    )


class Staging(NamedTuple):
    """A staging gives each top-level node a stage, and each stage an IPU."""

    whole: TopLevelGraph
    top_level: TopLevelGraph  # with its scans cut
    stages: tuple[int | None, ...]  # of each node; None for one that goes wherever it is needed
    ipus: tuple[int, ...]  # of each stage

    def __str__(self) -> str:
        lines = []
        for stage, ipu in enumerate(self.ipus):
            nodes = (node for node, own in zip(self.top_level.graph.nodes, self.stages) if own == stage)
            lines.append(f"stage {stage} on IPU {ipu}: {' '.join(node.name for node in nodes)}")
        return "\n".join(lines)


class Dataflow:
    """This follows parameters and values through a top-level graph. Position `p` is just before node `p`."""

    def __init__(self, top_level: TopLevelGraph, states: int) -> None:
        self.top_level = top_level
        self.states = states
        graph = top_level.graph
        parts = len(top_level.parts)
        constants = {value for value, part in zip(graph.inputs, top_level.parts) if part.kind == "constant"}

        def is_layer(node: Node, sources: Sources) -> bool:
            """Count a product of a weight with closed-over data as a layer like any other."""
            return _is_heavy(node) and any(constants.issuperset(sources.get(v, ())) for v in node.inputs)

        sources = parameter_sources(graph, graph.inputs[:parts], is_layer)
        self.is_roaming = [is_derived(node, sources) for node in graph.nodes]  # runs wherever it is needed
        self.uses: dict[Value, list[int]] = {}  # of each parameter, by the nodes that do not roam
        spans: dict[Value, list[int]] = {}
        old_state = dict.fromkeys(graph.inputs[parts : parts + states])
        self.state_reads: dict[Value, int] = {}  # the first of each leaf
        for index, node in enumerate(graph.nodes):
            for value in filter(old_state.__contains__, node.inputs):
                self.state_reads.setdefault(value, index)
            if self.is_roaming[index]:
                continue
            for weight in parameters_read(node, sources):
                self.uses.setdefault(weight, []).append(index)
            for value in node.inputs:
                spans.get(value, [0, 0])[1] = index
            spans.update((value, [index, index]) for value in node.outputs)

        steps = np.zeros(len(graph.nodes) + 2)
        for value, (made, last_read) in spans.items():
            steps[made + 1] += value.nbytes
            steps[last_read + 1] -= value.nbytes
        self.crossing_bytes = steps.cumsum()
        # A leaf of state is read and written in one stage.
        for old, new in zip(old_state, graph.outputs[len(graph.outputs) - states :]):
            if old in self.state_reads and new in spans:
                self.crossing_bytes[self.state_reads[old] + 1 : spans[new][0] + 1] = np.inf

    @functools.cached_property
    def anchors(self) -> list[int]:
        """The nodes that are worth a cut before them: products, loops, and the users of parameters."""
        heavy = (
            index
            for index, node in enumerate(self.top_level.graph.nodes)
            if not self.is_roaming[index] and _is_heavy(node)
        )
        return sorted({*heavy, *itertools.chain(*self.uses.values())})

    def cut_before(self, index: int) -> int:
        """Find the position that the fewest bytes cross, between this node and the anchor before it."""
        earlier = bisect.bisect_left(self.anchors, index)
        if not earlier:
            return 0
        return index - int(self.crossing_bytes[index : self.anchors[earlier - 1] : -1].argmin())

    def tied_tail(self) -> tuple[int, int] | None:
        """Return the first use of a large weight that both ends use, and the cut before its last use."""
        ends = [
            (weight.nbytes, uses[0], uses[-1])
            for weight, uses in self.uses.items()
            if bisect.bisect(self.anchors, uses[0]) <= max(1, len(self.anchors) / 4)
            and bisect.bisect(self.anchors, uses[-1]) > max(1, len(self.anchors) * 3 / 4)
            and len(uses) <= 3
        ]
        if not ends or max(ends)[0] < max(weight.nbytes for weight in self.uses) / 2:
            return None
        _, first, last = max(ends)
        cut = self.cut_before(last)
        return (first, cut) if np.isfinite(self.crossing_bytes[cut]) else None


def by_cuts(whole: TopLevelGraph, states: int, cuts: Sequence[CutPoint], ipus: Sequence[int]) -> Staging:
    """Start a stage at each cut point, on the given IPUs."""
    cut = with_scans_cut(whole, cuts)
    is_roaming = Dataflow(cut, states).is_roaming
    stages = (
        None if roams else bisect.bisect(cuts, cut_point)
        for cut_point, roams in zip(cut.cut_points, is_roaming)
    )
    return Staging(whole, cut, tuple(stages), tuple(ipus))


def layer_by_layer(staging: Staging, states: int) -> Staging:
    """Keep the stages but run each layer of a scan alone, so that no whole stack has a gradient."""
    cut = with_scans_unrolled(staging.whole)
    staged = {
        cut_point: stage
        for cut_point, stage in zip(staging.top_level.cut_points, staging.stages)
        if stage is not None
    }
    cut_points = list(staged)
    stages = (
        None if roams else staged[cut_points[max(bisect.bisect(cut_points, cut_point) - 1, 0)]]
        for cut_point, roams in zip(cut.cut_points, Dataflow(cut, states).is_roaming)
    )
    return staging._replace(top_level=cut, stages=tuple(stages))


def cuts_by_names(
    whole: TopLevelGraph, states: int, names: Sequence[str]
) -> tuple[tuple[CutPoint, ...], tuple[int, ...]]:
    """Return the stages' cut points and IPUs. The last use of a tied weight goes back to IPU 0."""
    flow = Dataflow(whole, states)
    first_uses = {weight: whole.cut_points[uses[0]] for weight, uses in flow.uses.items()}
    cuts = [
        _module_start(name, cut_point, flow)
        for name, cut_point in zip(names, module_starts(names, whole, first_uses))
    ]
    require_order(names, cuts)
    ipus = list(range(len(cuts) + 1))
    layers = with_scans_cut(whole, between_layers(whole))
    tail = (flow if layers is whole else Dataflow(layers, states)).tied_tail()
    if tail and cuts and layers.cut_points[tail[0]] < cuts[0] and cuts[-1] < layers.cut_points[tail[1]]:
        cuts.append(layers.cut_points[tail[1]])
        ipus.append(0)
    return tuple(cuts), tuple(ipus)


def _module_start(name: str, first_use: CutPoint, flow: Dataflow) -> CutPoint:
    """Find where a module starts. Linen names equations too, which may precede its first parameter."""
    top_level = flow.top_level
    if first_use not in top_level.cut_points:  # a later trip of a scan
        return first_use
    start = first = top_level.cut_points.index(first_use)
    while start and names_module(top_level.graph.nodes[start - 1].scope.path, name):
        start -= 1
    return top_level.cut_points[start if start < first else flow.cut_before(start)]


def by_markers(whole: TopLevelGraph, states: int) -> Staging:
    """Follow the markers. An unmarked equation stays in the stage before it, or follows a later operand."""
    nodes, is_roaming = whole.graph.nodes, Dataflow(whole, states).is_roaming
    fixed = [node for node, roams in zip(nodes, is_roaming) if not roams]
    numbers = sorted({node.scope.stage for node in fixed if node.scope.stage is not None})
    ipus: list[int | None] = [None] * len(numbers)
    stages: list[int | None] = []
    current, made_in = 0, {}
    for node, roams in zip(nodes, is_roaming):
        stage, ipu = node.scope.stage, node.scope.ipu
        if roams:
            stages.append(None)
            continue
        latest = max((made_in.get(value, 0) for value in node.inputs), default=0)
        if stage is not None:
            current = numbers.index(stage)
            if latest > current:
                raise ValueError(
                    f"stages are out of order: pipeline_stage({stage}) at {node.source} reads a result of "
                    f"stage {numbers[latest]}, so it must be stage {numbers[latest]} or later. "
                    "A loss that takes a gradient itself needs virtual_graph alone"
                )
            if ipu is not None and ipus[current] not in (None, ipu):
                raise ValueError(
                    f"pipeline_stage({stage}) is on both IPU {ipus[current]} and IPU {ipu} ({node.source}); "
                    "give each IPU a stage of its own"
                )
        elif numbers and ipu is not None and ipu != (current if ipus[current] is None else ipus[current]):
            raise ValueError(
                f"virtual_graph({ipu}) at {node.source} has no pipeline_stage, and the stage before it is "
                f"on another IPU; give it pipeline_stage({numbers[current] + 1}) or later"
            )
        elif not numbers and ipu is not None and ipus[-1:] != [ipu]:
            current = len(ipus)
            ipus.append(ipu)
        if ipu is not None and stage is not None:
            ipus[current] = ipu
        stages.append(max(current, latest))
        made_in.update(dict.fromkeys(node.outputs, stages[-1]))
    placed = tuple(rank if ipu is None else ipu for rank, ipu in enumerate(ipus))
    return Staging(whole, whole, tuple(stages), placed or (0,))
