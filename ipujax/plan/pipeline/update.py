"""The optimizer's update follows the last micro-batch."""

import collections
import functools
from dataclasses import dataclass
from typing import NamedTuple

from ipujax.graph.ir import Graph, Placement, Value, total_bytes
from ipujax.ops import is_pointwise, is_view, pointwise, traits
from ipujax.plan.pipeline.repeats import with_outlined_functions
from ipujax.plan.pipeline.tasks import Pipeline
from ipujax.plan.ports import MeanLoss, Moment, Parameter, Port, Share, UsedRows
from ipujax.plan.sections import Role, SectionSpec
from ipujax.plan.stages.placement import place_nodes
from ipujax.timing import Count, Work

_BYTES_PER_LOAD = 8


class UpdateRates(NamedTuple):
    """These rates estimate an update for any share of the parameters, without planning it."""

    state_ratio: float  # bytes of state for each byte of trained parameters
    touched_ratio: float  # the same for the state that one update reads
    slots_per_byte: float
    supersteps_per_leaf: float
    moments_per_leaf: float
    is_streamed: bool = False  # the state

    @property
    def held_ratio(self) -> float:
        return 0 if self.is_streamed else self.state_ratio

    def work(self, trained_bytes: Count, leaves: Count, tiles: int) -> Work:
        """Estimate the work of one IPU that updates so many bytes and leaves."""
        passes = 2 if self.is_streamed else 0  # the state is loaded, and stored again
        streamed_bytes = passes * trained_bytes * self.touched_ratio
        return Work(
            launches=leaves * self.supersteps_per_leaf,
            vector_slots=trained_bytes / tiles * self.slots_per_byte,
            own_streaming_bytes=streamed_bytes,
            streaming_bytes=streamed_bytes,
            streaming_copies=passes * leaves * self.moments_per_leaf,
        )


@dataclass(frozen=True, eq=False)
class Update:
    """An update maps (parameters, gradients, state, used rows, loss) to (parameters, state)."""

    graph: Graph
    leaves: int  # of the parameters
    # Each leaf that is updated only in its used rows, with the leaves of the state that have the same rows.
    tables: tuple[tuple[int, tuple[int, ...]], ...] = ()

    @property
    def state(self) -> tuple[Value, ...]:
        return self.graph.inputs[2 * self.leaves : -1 - len(self.tables)]

    @property
    def table_moments(self) -> dict[Value, Value]:
        """The table of each leaf of the state that has one."""
        return {self.state[i]: self.graph.inputs[leaf] for leaf, moments in self.tables for i in moments}

    @functools.cached_property
    def with_outlined_functions(self) -> Graph:
        return with_outlined_functions(self.graph, self.leaves)

    @functools.cached_property
    def frozen_leaves(self) -> frozenset[int]:
        """The leaves whose gradients the optimizer never reads."""
        read = self.graph.reads()
        gradients = self.graph.inputs[self.leaves : 2 * self.leaves]
        return frozenset(leaf for leaf, gradient in enumerate(gradients) if gradient not in read)

    @functools.cached_property
    def rates(self) -> UpdateRates:
        trained = [self.graph.inputs[leaf] for leaf in range(self.leaves) if leaf not in self.frozen_leaves]
        trained_bytes = max(1, total_bytes(trained))
        leaves = max(1, len(trained))
        moments = self.table_moments
        lookups = (node for node in self.graph.nodes if traits(node).is_lookup and node.inputs[0] in moments)
        rows_bytes = total_bytes(node.outputs[0] for node in lookups)
        touched_bytes = total_bytes(self.state) - total_bytes(moments) + rows_bytes
        slots = (2 * trained_bytes + touched_bytes) / _BYTES_PER_LOAD
        breaks = 0  # each, such as a norm, ends one chain and starts another
        for node in self.graph.nodes:
            if is_pointwise(node):
                slots += node.outputs[0].size * pointwise.fused([node], (), (), False).slots_per_element
            elif not is_view(node):
                slots += (
                    total_bytes(node.inputs[1:] if node.scope.stationary else node.inputs) / _BYTES_PER_LOAD
                )
                breaks += 1
        return UpdateRates(
            state_ratio=total_bytes(self.state) / trained_bytes,
            touched_ratio=touched_bytes / trained_bytes,
            slots_per_byte=slots / trained_bytes,
            supersteps_per_leaf=1 + 3 * breaks / leaves,
            moments_per_leaf=sum(value.size > 1 for value in self.state) / leaves,
        )


def update_spec(update: Update, pipeline: Pipeline) -> SectionSpec:
    """Place the update. A leaf whose rows lie on several IPUs is updated over all their tiles."""
    ipus: dict[int, set[int]] = collections.defaultdict(set)
    wholes = {}
    for port, home in pipeline.homes().items():
        ipus[port.leaf].add(home)
        if pipeline.options.update_shards == 1 and not pipeline.parts[port.part].rows:
            wholes[port.leaf] = port
    placements = {leaf: tuple(sorted(homes)) for leaf, homes in ipus.items()}
    wholes = {leaf: port for leaf, port in wholes.items() if len(placements[leaf]) == 1}
    return _spec(update, tuple(placements.items()), tuple(wholes.items()))


@functools.lru_cache(4)  # the same object again lets its tiling be reused
def _spec(
    update: Update, placements: tuple[tuple[int, Placement], ...], wholes: tuple[tuple[int, Parameter], ...]
) -> SectionSpec:
    """Update each leaf on its `placements`. `wholes` names the leaves that are all of one parameter."""
    graph, whole_of, placement_of = update.with_outlined_functions, dict(wholes), dict(placements)
    weights, gradients = (
        [Share(leaf, is_gradient, whole_of.get(leaf)) for leaf in range(update.leaves)]
        for is_gradient in (False, True)
    )
    moments = [Moment(leaf, value.size <= 1) for leaf, value in enumerate(update.state)]
    used = [UsedRows(leaf) for leaf, _ in update.tables]
    reads: dict[Value, Port] = dict(
        zip(graph.inputs, [*weights, *gradients, *moments, *used, MeanLoss()], strict=True)
    )
    homes = {value: placement_of[port.leaf] for value, port in reads.items() if isinstance(port, Share)}
    before = *graph.inputs[: update.leaves], *update.state
    returns = {i: old for i, (old, new) in enumerate(zip(before, graph.outputs)) if old.shape == new.shape}
    # State that the optimizer adds, or gives another shape, has no place to return to.
    writes = tuple(reads[returns[i]] if i in returns else Port() for i in range(len(graph.outputs)))
    return SectionSpec("update", Role.UPDATE, place_nodes(graph, homes, returns), reads, writes)
