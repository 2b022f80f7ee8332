"""The job of `pipeline` and `train_step` has a section for each task, and then those of the update."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ipujax.graph.ir import Graph, Value, total_bytes
from ipujax.graph.mesh import Axes, ipus_along
from ipujax.graph.top_level import TopLevelGraph
from ipujax.ops import traits
from ipujax.options import Options
from ipujax.plan.jobs.job import Cuts, Job, Partition
from ipujax.plan.pipeline import transfers
from ipujax.plan.pipeline.local import LocalFunction
from ipujax.plan.pipeline.pinned import PinnedPlan
from ipujax.plan.pipeline.tasks import Pipeline, cut_into_tasks
from ipujax.plan.pipeline.update import Update, update_spec
from ipujax.plan.sections import Holding
from ipujax.plan.stages.assignment import (
    Dataflow,
    MicroBatchFunction,
    Staging,
    by_cuts,
    by_markers,
    cuts_by_names,
    layer_by_layer,
)
from ipujax.plan.stages.costs import StageCosts, Tail, proportions_to_try, segment_costs
from ipujax.plan.stages.stacks import between_layers, with_scans_cut
from ipujax.plan.tiles.mapping import TileMapper
from ipujax.plan.tiles.target import Target
from ipujax.timing import Work, seconds_by_kind

_MOST_BOUNDARIES = 192


@dataclass(frozen=True, eq=False)
class StagedFunction:
    """This is one micro-batch's graph, with any gradients. Each node knows the equation that it came from."""

    staging: Staging
    graph: Graph

    def __str__(self) -> str:
        return f"{self.staging}\n{self.graph}"


class PipelineJob(Job[LocalFunction, StagedFunction]):
    """This job plans a function of one micro-batch as a pipeline, with any update after it."""

    def __init__(
        self,
        function: MicroBatchFunction,
        update: Update | None,
        options: Options,
        rows: int,
        annotated: Axes = (),
        pinned: PinnedPlan | None = None,
    ) -> None:
        super().__init__(options, annotated)
        self.function = function
        self.rows = rows
        self.is_training = update is not None
        self._whole_update = update
        self._pinned = pinned

    @functools.cached_property
    def whole(self) -> TopLevelGraph:
        return self.function.top_level(self.options.stages, self._likely_stages())

    def _likely_stages(self) -> int:
        return max(1, self.options.most_meshes(max(ipus_along(self.annotated), self.options.shards)))

    def shard(self) -> LocalFunction:
        return LocalFunction(
            self.whole, self.function, self.annotated, self.options, self.is_training, self._pinned
        )

    def assign_stages(self, sharded: LocalFunction, cuts: Cuts | None, unrolls_scans: bool) -> StagedFunction:
        states = self.function.states
        staging = by_markers(self.whole, states) if cuts is None else by_cuts(self.whole, states, *cuts)
        if unrolls_scans:
            staging = layer_by_layer(staging, states)
        return StagedFunction(staging, sharded.flattened(staging.top_level, staging.stages))

    def cut_into_sections(self, staged: StagedFunction) -> Partition:
        pipeline = self._pipeline(staged)
        specs = [*pipeline.tasks, *transfers.around_phases(pipeline)]
        if self.update:
            specs += transfers.before_update(pipeline)
            specs.append(update_spec(self.update, pipeline))
            specs += transfers.after_update(pipeline, specs[-1].graph)
        specs += transfers.host_call(pipeline)
        homes = (Holding(port, pipeline.values[port], (ipu,)) for port, ipu in pipeline.homes().items())
        ipus = staged.staging.ipus
        partition = Partition(tuple(specs), max(ipus) + 1, ipus, tuple(homes), pipeline)
        if self._pinned is None:
            return partition
        layouts, streamed = self._pinned.ports_in(pipeline)
        return partition._replace(streamed=streamed, pinned_layouts=layouts, other_code=self._pinned.programs)

    def _pipeline(self, staged: StagedFunction) -> Pipeline:
        states = self.function.states
        return cut_into_tasks(staged.staging, staged.graph, states, self.options, self.rows, self.is_training)

    @functools.cached_property
    def update(self) -> Update | None:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self._whole_update and self.shard().update(self._whole_update)

    @property
    def fixed_cuts(self) -> Cuts | None:
        if self._pinned is None:
            return None
        flow = layered_flow(self.whole, self.function.states)
        cut_points = tuple(flow.top_level.cut_points[start] for start in self._pinned.stage_starts(flow))
        return Cuts(cut_points, tuple(task.ipu for task in self._pinned.pipeline.tasks))

    @property
    def is_marked(self) -> bool:
        return any(node.scope.is_marked for node in self.whole.graph.nodes)

    @property
    def stacks_gradients(self) -> bool:
        return self.is_training and bool(between_layers(self.whole))

    def cuts_at(self, names: Sequence[str]) -> Cuts:
        return Cuts(*cuts_by_names(self.whole, self.function.states, names))

    def measure_costs(self) -> StageCosts:
        flow = layered_flow(self.whole, self.function.states)
        costs = micro_batch_costs(flow, self.options, self.shard())
        return costs.with_boundaries([flow.cut_before(anchor) for anchor in flow.anchors], _MOST_BOUNDARIES)


def layered_flow(whole: TopLevelGraph, states: int) -> Dataflow:
    """Follow the data through a function whose scans over layers are cut wherever they may be."""
    return Dataflow(with_scans_cut(whole, between_layers(whole)), states)


def micro_batch_costs(flow: Dataflow, options: Options, local: LocalFunction) -> StageCosts:
    """Make the cost table that has a segment for each node of the top-level graph."""
    top_level = flow.top_level
    length = len(top_level.cut_points)
    is_training = local.is_training
    flat = local.flattened(top_level, [None] * length)
    proportions = proportions_to_try(options)
    target = Target(options.system, proportions[:1], options.partials, mesh=local.meshing.mesh)
    program = TileMapper(target).compile(flat)
    seconds, working_bytes = segment_costs(
        program, proportions, length, lambda step: step.nodes[-1].scope.origin, counts_results=not is_training
    )

    weight_bytes, trained_bytes, trained_leaves = np.zeros((3, length))
    for weight, shard, part in zip(top_level.graph.inputs, flat.inputs, top_level.parts):
        for first_use in flow.uses.get(weight, ())[:1]:
            weight_bytes[first_use] += shard.nbytes
            if is_training and part.kind == "trained":
                trained_bytes[first_use] += shard.nbytes
                trained_leaves[first_use] += 1
    state_bytes = np.zeros(length)
    for state, shard in zip(top_level.graph.inputs, flat.inputs):
        if state in flow.state_reads and not is_training:
            state_bytes[flow.state_reads[state]] += shard.nbytes
    graph = top_level.graph
    batch_bytes = total_bytes(graph.inputs[len(top_level.parts) + flow.states :])
    result_bytes = total_bytes(graph.outputs[: len(graph.outputs) - flow.states])
    if options.batch_on_chip:
        state_bytes[:1] += batch_bytes
    copied = Work(host_bytes=result_bytes if options.batch_on_chip else batch_bytes + result_bytes)
    tail = None
    if tied := flow.tied_tail():
        first_use, start = tied
        tail = Tail(first_use + 1, start, weight_bytes[first_use] + trained_bytes[first_use])
    return StageCosts(
        cut_points=top_level.cut_points,
        seconds=seconds,
        working_bytes=working_bytes,
        weight_bytes=weight_bytes,
        trained_bytes=trained_bytes,
        trained_leaves=trained_leaves,
        stashed_bytes=_stashed_bytes(flat, len(top_level.parts), length),
        crossing_bytes=flow.crossing_bytes[: length + 1],
        tail=tail,
        state_bytes=state_bytes,
        host_seconds=float(seconds_by_kind(np.array(copied, float), options.system).sum()),
    )


def _stashed_bytes(flat: Graph, parts: int, origins: int) -> np.ndarray:
    """Count the bytes that each equation's backward pass needs of the forward pass."""
    stashed = np.zeros(origins)
    varying = set(flat.inputs[parts:])
    forward: set[Value] = set(varying)
    for node in flat.nodes:
        if not node.scope.backward and not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
            forward.update(() if traits(node).is_broadcast else node.outputs)
        elif node.scope.backward and node.scope.origin is not None:
            stashed[node.scope.origin] += sum(value.nbytes for value in forward.intersection(node.inputs))
            forward.difference_update(node.inputs)
    return stashed
