"""A BSP program is a list of supersteps, each of which syncs, exchanges and computes."""

import collections
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ipujax.graph.ir import Graph, Node, Placement, Value
from ipujax.graph.outlined import CALL
from ipujax.ops import Rule
from ipujax.ops.rearranging import Origin
from ipujax.ops.views import intact_axes
from ipujax.plan.tiles.exchanges import Exchange, Held, Level
from ipujax.plan.tiles.fuse import Views
from ipujax.plan.tiles.layout import Layout, Split
from ipujax.plan.tiles.target import Target
from ipujax.timing import Work


class Superstep(NamedTuple):
    """A superstep is a kernel with its `rule`, a loop, branch or call with its `bodies`, or a transfer.

    Calls share a body. All tiles are alike, so a call may take its split's first tile as the body's tile 0.
    """

    nodes: tuple[Node, ...]
    placement: Placement
    split: Split
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    exchanges: tuple[Exchange, ...]
    work: Work = Work()
    temporary_bytes: int = 0
    rule: Rule | None = None
    bodies: tuple["Program", ...] = ()
    trips: tuple[int, ...] = ()  # charged for each body

    @property
    def is_call(self) -> bool:
        return bool(self.bodies) and self.nodes[0].primitive is CALL

    @property
    def is_link_copy(self) -> bool:
        """Whether it is a node's copy to another IPU."""
        return bool(self.nodes) and self.nodes[0].channel == Level.LINK

    @property
    def length(self) -> int:
        """The number of supersteps, with those of its bodies. A call takes no time of its own."""
        if not self.bodies:
            return 1
        return sum(body.length for body in self.bodies) + (0 if self.is_call else 1)

    @property
    def name(self) -> str:
        if not self.nodes:
            return " ".join(dict.fromkeys(exchange.name for exchange in self.exchanges))
        if self.nodes[0].channel:
            return f"{self.nodes[0].channel} {self.nodes[0].name}"
        names = list(dict.fromkeys(node.name for node in self.nodes))
        return "+".join([*names[:3], "..."] if len(names) > 3 else names)


@dataclass(eq=False)
class Program:
    """A program holds a graph's supersteps, and where each of its values lies."""

    graph: Graph
    views: Views
    target: Target
    supersteps: list[Superstep] = field(default_factory=list)
    layouts: dict[Value, Layout] = field(default_factory=dict)  # a value without one must be exchanged
    placements: dict[Value, Placement] = field(default_factory=dict)
    donated: frozenset[Value] = frozenset()  # inputs whose memory is reused after their last reader
    external: frozenset[Value] = frozenset()  # inputs and outputs whose memory someone else accounts for

    def held(self, value: Value, reader: Placement) -> Held:
        """Return where a value is stored. A repeated literal is stored nowhere, and its reader makes it."""
        if value in self.layouts:
            return Held(self.placements[value], (value,), (self.layouts[value],))
        roots = self.views.roots(value)
        placement = self.placements[roots[0]] if roots else reader
        return Held(placement, roots, tuple(map(self.layouts.get, roots)))

    def layout(self, value: Value) -> Layout | None:
        """Return where a value lies. A view that keeps blocks intact lies where its operand does."""
        node = self.views.nodes.get(value)
        if node is None:
            return self.layouts.get(value)
        axes = intact_axes(node)
        layout = None if axes is None else self.layout(node.inputs[0])
        if axes is None or layout is None:
            return None
        viewed = layout.viewed(axes)
        return viewed if viewed.tiles == layout.tiles else None

    def walk(self) -> Iterator[tuple[Superstep, int]]:
        """Yield each superstep but calls, with how often it is charged. A loop precedes its body."""
        return ((step, runs) for _, step, runs in self.walk_with_owners())

    def walk_with_owners(self, runs: int = 1) -> Iterator[tuple["Program", Superstep, int]]:
        for step in self.supersteps:
            if not step.is_call:
                yield self, step, runs
            for body, trips in zip(step.bodies, step.trips):
                yield from body.walk_with_owners(runs * trips)

    @cached_property
    def length(self) -> int:
        return sum(step.length for step in self.supersteps)

    @cached_property
    def work_by_ipu(self) -> np.ndarray:
        """The work of one run, as `[ipu, field of Work]`."""
        counts = np.zeros((self.target.ipus, len(Work._fields)))
        works: dict[Placement, list[Work]] = collections.defaultdict(list)
        for step in self.supersteps:
            works[step.placement].append(step.work)
            for body, trips in zip(step.bodies, step.trips):
                counts += trips * body.work_by_ipu
        for placement, own in works.items():
            counts[list(placement)] += np.array(list(map(sum, zip(*own))), float)
        return counts

    def flops(self) -> int:
        return sum(runs * step.rule.flops() for step, runs in self.walk() if step.rule)


class Boundary(NamedTuple):
    """A boundary holds what a program's surroundings have already decided."""

    layouts: Mapping[Value, Layout | None] = {}  # of inputs; None for one that must be exchanged
    returns: Mapping[int, Value | Layout] = {}  # outputs that must lie like an input, or in a layout
    donated: frozenset[Value] = frozenset()
    external_inputs: frozenset[Value] = frozenset()
    external_outputs: frozenset[int] = frozenset()
    origins: Mapping[Value, Origin] = {}  # of a body's inputs
