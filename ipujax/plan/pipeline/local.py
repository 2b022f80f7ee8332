"""One IPU of a stage runs a pipelined function and its update on shards, with collectives."""

import dataclasses
import functools
from collections.abc import Hashable, Sequence

from ipujax.graph.collectives import axis_names
from ipujax.graph.ir import Graph, Node, Value
from ipujax.graph.mesh import Axes, Sharding
from ipujax.graph.top_level import TopLevelGraph
from ipujax.hardware import System
from ipujax.ops import traits
from ipujax.ops.rule import is_float
from ipujax.options import Options
from ipujax.plan.pipeline.masking import without_weightless_cotangents
from ipujax.plan.pipeline.pinned import PinnedPlan
from ipujax.plan.pipeline.update import Update
from ipujax.plan.sharding.factor_graph import FactorGraph
from ipujax.plan.sharding.meshing import Meshing, decided, described
from ipujax.plan.sharding.propagation import Propagation, spread_from
from ipujax.plan.sharding.rewriting import rewritten
from ipujax.plan.stages.assignment import MicroBatchFunction
from ipujax.plan.stages.stacks import between_layers, with_scans_cut
from ipujax.plan.tiles.exchanges import Level


class LocalFunction:
    """This is a function as one IPU runs it. Its inputs are sharded once, so that all splits agree."""

    def __init__(
        self,
        whole: TopLevelGraph,
        function: MicroBatchFunction,
        annotated: Axes,
        options: Options,
        is_training: bool,
        pinned: PinnedPlan | None = None,
    ) -> None:
        self._whole = whole
        self._states = function.states
        self._is_weighted = function.is_weighted
        self._annotated = annotated
        self._options = options
        self.is_training = is_training
        self._graphs: dict[int, Graph] = {}  # by the id of a flat graph, which its owner keeps alive
        self._first: tuple[Graph, Propagation] | None = None
        self.meshing = self._decided(options, pinned) if annotated or options.shards > 1 else Meshing()

    def __str__(self) -> str:
        graph = self.flattened(self._whole, [None] * len(self._whole.cut_points))
        return f"mesh: {described(self.meshing.mesh) or 'none'}\n{graph}"

    def flattened(self, top_level: TopLevelGraph, stages: Sequence[int | None]) -> Graph:
        """Flatten a top-level graph, with any gradients, and rewrite it as one IPU runs it."""
        flat = top_level.flattened(stages, self.is_training, self._annotated)
        if id(flat) not in self._graphs:
            local = self._sharded(top_level, flat) if self.meshing.mesh else flat
            if self._options.axis_name is not None:
                local = _with_replica_collectives(local, self._options.axis_name)
            if self._options.axis_name is not None and self._is_weighted:
                local = without_weightless_cotangents(local)
            self._graphs[id(flat)] = local
        return self._graphs[id(flat)]

    def weight_bytes(self, top_level: TopLevelGraph) -> dict[Value, int]:
        """Count the bytes that one IPU has of each part."""
        weights = top_level.graph.inputs[: len(top_level.parts)]
        if not self.meshing.mesh:
            return {weight: weight.nbytes for weight in weights}
        shards = (
            Sharding(w.shape, self.meshing.inputs[p.leaf].cuts) for w, p in zip(weights, top_level.parts)
        )
        return {
            weight: Value(shard.local_shape, weight.dtype).nbytes for weight, shard in zip(weights, shards)
        }

    def update(self, update: Update) -> Update:
        if not self.meshing.mesh:
            return update
        weights = self.meshing.inputs[: update.leaves]
        gradients = tuple(map(self._of_gradient, update.graph.inputs, weights))
        return _sharded_update(update, weights, gradients, self._options.system)

    def _decided(self, options: Options, pinned: PinnedPlan | None) -> Meshing:
        whole = self._whole
        flat = whole.flattened([None] * len(whole.cut_points), self.is_training, self._annotated)
        weights = flat.inputs[: len(whole.parts)]
        factor_graph = self._factor_graph(whole, flat)
        if pinned and pinned.meshing.mesh:
            meshing, cuts = pinned.followed(factor_graph)
        else:
            meshing, cuts = decided(factor_graph, self._annotated, options, weights)
        inputs = list(meshing.inputs)
        for part in with_scans_cut(whole, between_layers(whole)).parts:
            if part.rows:  # stages take rows of it
                inputs[part.leaf] = inputs[part.leaf].with_cut(part.axis, None)
        self._first = flat, cuts
        return dataclasses.replace(meshing, inputs=tuple(inputs))

    def _factor_graph(self, top_level: TopLevelGraph, flat: Graph) -> FactorGraph:
        """Build the factor graph, with new state tied to the old and each gradient to its parameter."""
        parts = len(top_level.parts)
        results = len(top_level.graph.outputs) - self._states
        ties = [*zip(flat.inputs[parts:], flat.outputs[results : results + self._states])]
        ties += zip(flat.inputs, flat.outputs[results + self._states :])
        return FactorGraph(flat, self._options.system, ties)

    def _sharded(self, top_level: TopLevelGraph, flat: Graph) -> Graph:
        meshing, parts = self.meshing, len(top_level.parts)
        numbers = [
            *(part.leaf for part in top_level.parts),
            *range(len(self._whole.parts), len(meshing.inputs)),
        ]
        inputs = [Sharding(value.shape, meshing.inputs[n].cuts) for value, n in zip(flat.inputs, numbers)]
        if self._first and self._first[0] is flat:
            cuts = self._first[1]
        else:
            final = {value: sharding.cuts for value, sharding in zip(flat.inputs, inputs)}
            wide = {
                value: tuple(cut and own for cut, own in zip(meshing.wide_cuts[number], final[value]))
                for value, number in zip(flat.inputs, numbers)
            }
            cuts = spread_from(self._factor_graph(top_level, flat), wide, final)
        outputs: list[Sharding | None] = [None] * (len(top_level.graph.outputs) - self._states)
        outputs += inputs[parts : parts + self._states]
        if self.is_training:
            outputs += map(self._of_gradient, flat.inputs, inputs[:parts])
        return rewritten(flat, cuts, inputs, outputs, self._options.partials)

    def _of_gradient(self, weight: Value, sharding: Sharding) -> Sharding:
        """Shard a gradient. Along an axis that cuts only the batch, it stays partial until the update.

        A phased schedule has no memory to hold such terms, and adds them up at once.
        """
        waits = is_float(weight.dtype) and not self._options.scheduler.is_phased
        return sharding._replace(partial=self.meshing.data_axes if waits else ())


@functools.lru_cache(4)  # the same object again lets its tiling be reused
def _sharded_update(
    update: Update, weights: tuple[Sharding, ...], gradients: tuple[Sharding, ...], system: System
) -> Update:
    """Shard an update, in which the optimizer's state follows its parameter."""
    graph = update.graph
    new_state = graph.outputs[update.leaves :]
    kept = {new: old for old, new in zip(update.state, new_state) if old.shape == new.shape}
    given = {value: sharding.cuts for value, sharding in zip(graph.inputs, (*weights, *gradients))}
    given |= {moment: given[table] for moment, table in update.table_moments.items()}
    cuts = spread_from(FactorGraph(graph, system, kept.items()), given, {})
    others = [Sharding(value.shape, cuts.cuts(value)) for value in graph.inputs[2 * update.leaves :]]
    state = [
        old if new.shape == old.shape else None for old, new in zip(others[: len(update.state)], new_state)
    ]
    state += [None] * (len(new_state) - len(state))
    local = rewritten(graph, cuts, [*weights, *gradients, *others], [*weights, *state])
    return dataclasses.replace(update, graph=local)


def _with_replica_collectives(graph: Graph, name: Hashable) -> Graph:
    def marked(node: Node) -> Node:
        if node.bodies:
            return node.replace(bodies=tuple(_with_replica_collectives(body, name) for body in node.bodies))
        is_collective = traits(node).ipu_exchange and not node.channel and name in axis_names(node)
        return node.replace(channel=Level.REPLICAS) if is_collective else node

    return graph._replace(nodes=tuple(map(marked, graph.nodes)))
