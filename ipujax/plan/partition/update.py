"""What follows the last piece: gradients meet, the optimizer runs, and new weights go back out."""

import collections
import functools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ipujax.graph.ir import Graph, Site, Value, total_bytes
from ipujax.plan.partition.place import place
from ipujax.plan.partition.slots import Pipeline, Port
from ipujax.plan.residency.offload import offload
from ipujax.plan.tiles.exchanges import Exchange, Held, Kind, Level, Phase
from ipujax.plan.tiles.fuse import Views
from ipujax.plan.tiles.layout import Layout, Split
from ipujax.plan.tiles.pricing import priced
from ipujax.plan.tiles.program import Boundary, Program, Superstep
from ipujax.plan.tiles.supersteps import Tiler
from ipujax.plan.tiles.target import Target


@dataclass(frozen=True, eq=False)
class Update:
    """(parameters, gradients, optimizer state, loss) -> (parameters, optimizer state)"""

    graph: Graph
    leaves: int  # of the parameters

    @property
    def state(self) -> tuple[Value, ...]:
        return self.graph.inputs[2 * self.leaves : -1]

    @functools.cached_property
    def frozen_leaves(self) -> frozenset[int]:
        """Those whose gradients the optimizer never reads."""
        read = {value for node in self.graph.nodes for value in node.inputs}.union(self.graph.outputs)
        gradients = self.graph.inputs[self.leaves : 2 * self.leaves]
        return frozenset(leaf for leaf, gradient in enumerate(gradients) if gradient not in read)

    @property
    def state_ratio(self) -> float:
        trained = (self.graph.inputs[leaf] for leaf in range(self.leaves) if leaf not in self.frozen_leaves)
        return total_bytes(self.state) / max(1, total_bytes(trained))


@functools.lru_cache(4)  # tightening the memory proportion does not change it
def plan_update(
    update: Update,
    target: Target,
    leaf_sites: tuple[tuple[int, Site], ...],
    leaf_layouts: tuple[tuple[int, Layout], ...],
    stream_state: bool,
    streamed_leaves: frozenset[int],
) -> tuple[Program, dict[Value, Site]]:
    """The update's program, and where each leaf of optimizer state belongs.

    Each replica updates its own shard of every tensor, so the program is planned over all their tiles.
    """
    graph, leaves, sites, layouts = update.graph, update.leaves, dict(leaf_sites), dict(leaf_layouts)
    leaf_of = {value: index % leaves for index, value in enumerate(graph.inputs[: 2 * leaves])}
    before = (*graph.inputs[:leaves], *update.state)
    returns = {i: old for i, (old, new) in enumerate(zip(before, graph.outputs)) if old.shape == new.shape}
    placed = place(graph, {value: sites[leaf] for value, leaf in leaf_of.items()}, returns)
    streamed = {value for value, leaf in leaf_of.items() if leaf in streamed_leaves}
    streamed.update(value for value in update.state if stream_state and value.size > 1)
    stored = {index: "streaming" for index, old in enumerate(before) if old in streamed}
    boundary = Boundary(
        layouts={value: layouts[leaf] for value, leaf in leaf_of.items() if leaf in layouts},
        returns={index: old for index, old in returns.items() if index not in stored},
        external_inputs=frozenset(graph.inputs),
        external_outputs=frozenset(range(len(graph.outputs))),
    )
    # A step that waits for a norm is as large as the weight, and so has no more room on the chip.
    spilled = {graph.inputs[leaf].shape for leaf in streamed_leaves if leaf < leaves}
    moved = offload(placed, dict.fromkeys(streamed, "streaming"), stored, spilled)
    program = Tiler(target).program(moved, boundary)
    return program, {value: placed.site(value) for value in update.state}


class Transfer(NamedTuple):
    kind: str
    ipu: int
    value: Value
    other_ipu: int | None = None  # of a link copy


def transfers(pipeline: Pipeline) -> tuple[list[Transfer], list[Transfer], list[Transfer], list[Transfer]]:
    """What must move around the update, in four phases.

    Gradients of shared weights go home; replicas reduce-scatter gradients and average their state;
    they all-gather the new weights; and shared weights go back out.
    """
    homes, replicated = pipeline.homes(), pipeline.batching.replicas > 1
    weights = [pipeline.values[Port("parameter", part)] for part in range(len(homes))]
    users = dict.fromkeys(
        (port.key, slot.ipu) for slot in pipeline.slots for port in slot.reads if port.kind == "parameter"
    )
    state = [
        (slot.ipu, pipeline.values[port])
        for slot in pipeline.slots
        for port in slot.writes
        if port.kind == "state"
    ]
    gradients = [port.key for port in pipeline.contributors]
    kinds = [part.kind for part in pipeline.parts]
    changed = {i: (homes[i], weights[i]) for i, kind in enumerate(kinds) if kind != "constant"}
    reduced = [Transfer("reduce_scatter", *changed[i]) for i in changed if kinds[i] == "trained"]
    reduced += [Transfer("all_reduce", ipu, value) for ipu, value in state]
    return (
        [Transfer("link", ipu, weights[part], homes[part]) for part, ipu in gradients if ipu != homes[part]],
        reduced * replicated,
        [Transfer("all_gather", ipu, value) for ipu, value in changed.values()] * replicated,
        [
            Transfer("link", *changed[part], ipu)
            for part, ipu in users
            if part in changed and ipu != homes[part]
        ],
    )


def exchange_program(moves: Iterable[Transfer], target: Target) -> Program:
    """One superstep for the transfers of one kind on an IPU."""
    merged: dict[tuple[str, int, int | None], list[Value]] = collections.defaultdict(list)
    for kind, ipu, value, other_ipu in moves:
        merged[kind, ipu, other_ipu].append(value)
    program = Program(Graph((), (), ()), Views(()), target)
    for (name, ipu, other_ipu), values in merged.items():
        kind, level = (Kind(name), Level.REPLICAS) if other_ipu is None else (Kind.COPY, Level.LINK)
        ends = (ipu,), (ipu if other_ipu is None else other_ipu,)
        exchanges = tuple(
            Exchange(kind, level, Phase.BETWEEN, i, value, *(Held(site, (value,), (None,)) for site in ends))
            for i, value in enumerate(values)
        )
        step = Superstep((), (ipu,), Split.everywhere(target.system.tiles), (), (), exchanges)
        program.supersteps.append(priced(step, target))
    return program
