"""The job of `pipeline` and `train_step`: a section for each slot, and then those of the update."""

import collections
import functools
from collections.abc import Sequence

import numpy as np

from ipujax.graph.ir import Graph, Value
from ipujax.graph.mesh import Axes, ipus_along
from ipujax.graph.outline import Outline
from ipujax.plan.jobs.job import Cuts, Job, Partition
from ipujax.plan.options import Options
from ipujax.plan.pipeline import phases, transfers
from ipujax.plan.pipeline.local import LocalPiece
from ipujax.plan.pipeline.pinned import Precedent
from ipujax.plan.pipeline.schedules import Batching
from ipujax.plan.pipeline.tasks import Pipeline, cut_into_slots
from ipujax.plan.pipeline.update import Update, update_blueprint
from ipujax.plan.sections import Blueprint, Holding
from ipujax.plan.sharding.meshing import Meshing
from ipujax.plan.stages import assignment as stages
from ipujax.plan.stages.assignment import Dataflow, PieceFunction
from ipujax.plan.stages.costs import StageCosts, Tail, ladder, tally
from ipujax.plan.stages.stacks import between_layers, with_scans_cut
from ipujax.plan.tiles.target import Target
from ipujax.plan.tiles.tiler import Tiler
from ipujax.timing import Work, seconds_by_kind

_MOST_BOUNDARIES = 192


class PipelineJob(Job):
    def __init__(
        self,
        function: PieceFunction,
        update: Update | None,
        options: Options,
        batching: Batching,
        annotated: Axes = (),
        precedent: Precedent | None = None,
    ) -> None:
        super().__init__(options, batching, annotated)
        self.function = function
        self._whole_update = update
        self._precedent = precedent

    @functools.cached_property
    def _whole(self) -> Outline:
        most = self.most_meshes(max(ipus_along(self.annotated), self.options.shards))
        is_phased = self.batching.schedule == "phased"
        return self.function.outline(self.options.stages, phases.FEWEST if is_phased else max(most, 1))

    @functools.cached_property
    def _local(self) -> LocalPiece:
        states = self.function.states
        return LocalPiece(self._whole, states, self.annotated, self.options, self.batching, self._precedent)

    @property
    def meshing(self) -> Meshing:
        return self._local.meshing

    @functools.cached_property
    def update(self) -> Update | None:  # pyright: ignore[reportIncompatibleMethodOverride]
        return self._whole_update and self._local.update(self._whole_update)

    @property
    def fixed_cuts(self) -> Cuts | None:
        if self.batching.schedule != "phased" and self._precedent is None:
            return None
        flow = layered_flow(self._whole, self.function.states)
        if self._precedent:
            places = tuple(flow.outline.places[start] for start in self._precedent.stage_starts(flow))
            return Cuts(places, tuple(slot.ipu for slot in self._precedent.pipeline.slots))
        places = phases.starts(flow, self._local.weight_bytes(flow.outline), self.options.system)
        return Cuts(places, (0,) * (len(places) + 1))

    @property
    def is_marked(self) -> bool:
        return any(node.scope.is_marked for node in self._whole.graph.nodes)

    @property
    def stacks_gradients(self) -> bool:
        return self.update is not None and bool(between_layers(self._whole))

    def cuts_at(self, names: Sequence[str]) -> Cuts:
        return Cuts(*stages.cuts_by_names(self._whole, self.function.states, names))

    def survey(self) -> StageCosts:
        flow = layered_flow(self._whole, self.function.states)
        costs = piece_costs(flow, self.options, self._local)
        return costs.with_boundaries([flow.cut_before(anchor) for anchor in flow.anchors], _MOST_BOUNDARIES)

    def partition(self, cuts: Cuts | None, unrolls_scans: bool = False) -> Partition:
        states = self.function.states
        staging = (
            stages.by_markers(self._whole, states)
            if cuts is None
            else stages.by_cuts(self._whole, states, *cuts)
        )
        is_phased = self.batching.schedule == "phased"
        if is_phased and all(node.scope.ipu is None for node in self._whole.graph.nodes):
            staging = staging._replace(ipus=(0,) * len(staging.ipus))
        if unrolls_scans or is_phased:
            staging = stages.layer_by_layer(staging, states)
        flat = self._local.flattened(staging.outline, staging.stages)
        pipeline = cut_into_slots(staging, flat, states, self.batching)
        if is_phased:
            pipeline = phases.with_parking(pipeline, self.meshing.mesh)
        blueprints = [*pipeline.slots, *transfers.around_phases(pipeline)]
        if self.update:
            blueprints += transfers.before_update(pipeline)
            blueprints.append(_update_blueprint(self.update, pipeline))
            blueprints += transfers.after_update(pipeline)
        blueprints += transfers.host_call(pipeline)
        layouts, streamed = self._precedent.ports_in(pipeline) if self._precedent else ({}, frozenset())
        return Partition(
            blueprints=tuple(blueprints),
            ipus=max(staging.ipus) + 1,
            stage_ipus=staging.ipus,
            parameters=tuple(
                Holding(port, pipeline.values[port], (ipu,)) for port, ipu in pipeline.homes().items()
            ),
            pipeline=pipeline,
            streamed=streamed | phases.tenants(pipeline),
            layouts=layouts,
            other_code=self._precedent.programs if self._precedent else (),
        )


def _update_blueprint(update: Update, pipeline: Pipeline) -> Blueprint:
    """A leaf whose rows lie on several IPUs is updated over all their tiles."""
    ipus: dict[int, set[int]] = collections.defaultdict(set)
    wholes = {}
    for port, home in pipeline.homes().items():
        ipus[port.leaf].add(home)
        if pipeline.batching.update_shards == 1 and not pipeline.parts[port.part].rows:
            wholes[port.leaf] = port
    sites = {leaf: tuple(sorted(homes)) for leaf, homes in ipus.items()}
    return update_blueprint(
        update, sites, {leaf: port for leaf, port in wholes.items() if len(sites[leaf]) == 1}
    )


def layered_flow(whole: Outline, states: int) -> Dataflow:
    """With each scan over layers cut wherever it may be."""
    return Dataflow(with_scans_cut(whole, between_layers(whole)), states)


def piece_costs(flow: Dataflow, options: Options, local: LocalPiece) -> StageCosts:
    """With a stretch for each node of the outline."""
    outline = flow.outline
    length = len(outline.places)
    is_training = local.batching.training
    flat = local.flattened(outline, [None] * length)
    proportions = ladder(options)
    target = Target(options.system, proportions[:1], options.partials, mesh=local.meshing.mesh)
    program = Tiler(target).program(flat)
    seconds, working_bytes = tally(
        program, proportions, length, lambda s: s.nodes[-1].scope.origin, not is_training
    )
    seconds[:, 0] += _host_seconds(flow, options)

    weight_bytes, trained_bytes, trained_leaves = np.zeros((3, length))
    for weight, shard, part in zip(outline.graph.inputs, flat.inputs, outline.parts):
        for first_use in flow.uses.get(weight, ())[:1]:
            weight_bytes[first_use] += shard.nbytes
            if is_training and part.kind == "trained":
                trained_bytes[first_use] += shard.nbytes
                trained_leaves[first_use] += 1
    state_bytes = np.zeros(length)
    for state, shard in zip(outline.graph.inputs, flat.inputs):
        if state in flow.state_reads and not is_training:
            state_bytes[flow.state_reads[state]] += shard.nbytes
    tail = None
    if tied := flow.tied_tail():
        first_use, start = tied
        tail = Tail(first_use + 1, start, weight_bytes[first_use] + trained_bytes[first_use])
    return StageCosts(
        places=outline.places,
        seconds=seconds,
        working_bytes=working_bytes,
        weight_bytes=weight_bytes,
        trained_bytes=trained_bytes,
        trained_leaves=trained_leaves,
        stashed_bytes=_stashed_bytes(flat, len(outline.parts), length),
        crossing_bytes=flow.crossing_bytes[: length + 1],
        tail=tail,
        state_bytes=state_bytes,
    )


def _host_seconds(flow: Dataflow, options: Options) -> np.ndarray:
    """Each leaf of the piece arrives where it is first read, and each result leaves where it is made."""
    graph = flow.outline.graph
    waiting = set(graph.inputs[len(flow.outline.parts) + flow.states :])
    results = set(graph.outputs[: len(graph.outputs) - flow.states])
    counts = np.zeros((len(graph.nodes), len(Work._fields)))
    for index, node in enumerate(graph.nodes):
        moved = waiting.intersection(node.inputs) | results.intersection(node.outputs)
        counts[index] = Work(host_bytes=sum(value.nbytes for value in moved))
        waiting -= moved
    return seconds_by_kind(counts, options.system).sum(-1)


def _stashed_bytes(flat: Graph, parts: int, origins: int) -> np.ndarray:
    """What each equation's backward pass needs of the forward pass."""
    stashed = np.zeros(origins)
    varying = set(flat.inputs[parts:])
    forward: set[Value] = set(varying)
    for node in flat.nodes:
        if not node.scope.backward and not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
            forward.update(node.outputs if node.name != "broadcast_in_dim" else ())
        elif node.scope.backward and node.scope.origin is not None:
            stashed[node.scope.origin] += sum(value.nbytes for value in forward.intersection(node.inputs))
            forward.difference_update(node.inputs)
    return stashed
