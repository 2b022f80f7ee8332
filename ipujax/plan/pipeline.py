"""Plan a pipeline: choose the stages, plan each slot and the update, and lay them out in time."""

import collections
import itertools

import numpy as np

from ipujax.graph.ir import OFF_CHIP, Site, Value
from ipujax.plan.options import PROPORTIONS, Options, require_ipus, tightened
from ipujax.plan.partition.balance import Balancer
from ipujax.plan.partition.schedule import Batching
from ipujax.plan.partition.slots import Pipeline, Port, Slot, cut_into_slots
from ipujax.plan.partition.stages import Piece, Staging, by_cuts, by_markers, by_names, layer_by_layer
from ipujax.plan.partition.update import Update, exchange_program, plan_update, transfers
from ipujax.plan.plan import Plan, Section
from ipujax.plan.residency.contention import waits
from ipujax.plan.residency.offload import offload
from ipujax.plan.tiles.layout import Layout
from ipujax.plan.tiles.memory import Buffer, Memory, code_buffers, resident, tensor_buffers
from ipujax.plan.tiles.program import Boundary, Program
from ipujax.plan.tiles.supersteps import Tiler
from ipujax.plan.tiles.target import Target
from ipujax.plan.verify import verify_plan

_SPLIT_ATTEMPTS = 4
_UPDATE_PROPORTION = 0.15  # an update has no matmuls that would gain from more
_CATEGORIES = {"parameter": "parameters", "gradient": "gradients", "stash": "stashes", "state": "state"}


def plan_pipeline(piece: Piece, update: Update | None, options: Options, batching: Batching) -> Plan:
    """With `offload="auto"`, optimizer state leaves the chip before any weight does."""
    require_ipus(batching.replicas, options.system, f"replicas={batching.replicas}")
    stream_state = options.offload == "optimizer"
    plan, staging = _best_split(piece, update, options, batching, stream_state)
    if options.offload == "auto" and update and not plan.fits:
        plan, staging = _best_split(piece, update, options, batching, stream_state := True)
        if not plan.fits and (finer := layer_by_layer(staging, piece.states)).outline is not staging.outline:
            plan = _plan_staging(piece, staging := finer, update, options, batching, stream_state)
    streamed: frozenset[int] = frozenset()
    while options.offload == "auto" and (more := _leaves_to_stream(plan, streamed)):
        plan = _plan_staging(
            piece, staging, update, options, batching, stream_state, streamed := streamed | more
        )
    verify_plan(plan)
    return plan


def _best_split(
    piece: Piece, update: Update | None, options: Options, batching: Batching, stream_state: bool
) -> tuple[Plan, Staging]:
    def planned(staging: Staging) -> tuple[Plan, Staging]:
        return _plan_staging(piece, staging, update, options, batching, stream_state), staging

    most_ipus = options.system.ipus // batching.replicas
    if isinstance(options.memory_proportion, tuple):
        most_ipus = min(most_ipus, len(options.memory_proportion))
    whole = piece.outline(options.stages, most_ipus)
    marked = any(node.scope.is_marked for node in whole.graph.nodes)
    if marked and options.stages != "auto":
        raise ValueError("stages: the function has markers of its own; remove them, or use stages='auto'")
    if marked:
        return planned(by_markers(whole, piece.states))
    if options.stages != "auto":
        return planned(by_names(whole, piece.states, options.stages))
    if most_ipus == 1 or not whole.graph.nodes:
        return planned(by_cuts(whole, piece.states, (), (0,)))

    state_ratio = update.state_ratio / batching.replicas if update and not stream_state else 0
    balancer, tried = Balancer(whole, piece.states, options, batching, state_ratio), {}
    for _ in range(_SPLIT_ATTEMPTS):
        if (choice := balancer.best(most_ipus)) in tried:
            break
        plan, _ = tried[choice] = planned(balancer.staging(choice))
        if plan.excess_bytes.max() <= 0:
            break
        least_bytes = plan.memory.without("temporaries").peak_bytes.max(1)
        least_bytes += int(PROPORTIONS[-2] * options.system.tile_bytes)
        is_culprit = (plan.excess_bytes > 0) & (
            least_bytes >= min(least_bytes.max(), options.system.tile_bytes)
        )
        for ipu in np.flatnonzero(is_culprit if is_culprit.any() else plan.excess_bytes > 0):
            balancer.overflowed(choice, int(ipu), least_bytes[ipu])
    return min(tried.values(), key=lambda found: found[0].excess_bytes.max())


def _leaves_to_stream(plan: Plan, already: frozenset[int]) -> frozenset[int]:
    """On each IPU that overflows, the largest parameters that would cover it and make room to load one."""
    assert plan.pipeline is not None
    pipeline, chosen = plan.pipeline, set()
    wanted = plan.excess_bytes * plan.system.tiles
    parts = [
        (pipeline.values[Port("parameter", i)].nbytes, home, i) for i, home in enumerate(pipeline.homes())
    ]
    for size, home, part in sorted(parts, reverse=True):
        if wanted[home] > 0 and pipeline.parts[part].leaf not in already and size > 16 * plan.system.tiles:
            is_first = not already and all(ipu != home for ipu, _ in chosen)
            wanted[home] -= 0 if is_first else size * (1 + (pipeline.parts[part].kind == "trained"))
            chosen.add((home, pipeline.parts[part].leaf))
    return frozenset(leaf for _, leaf in chosen)


def _plan_staging(
    piece: Piece,
    staging: Staging,
    update: Update | None,
    options: Options,
    batching: Batching,
    stream_state: bool,
    streamed_leaves: frozenset[int] = frozenset(),
) -> Plan:
    ipus, replicas = max(staging.ipus) + 1, batching.replicas
    require_ipus(ipus * replicas, options.system, f"{replicas} replica{'s' * (replicas > 1)} of {ipus} IPUs")
    pipeline = cut_into_slots(staging, piece.states, batching)

    def attempt(proportions: tuple[float, ...]) -> Plan:
        target = Target(options.system, proportions, options.partials, replicas)
        assembly = _Assembly(pipeline, Tiler(target), streamed_leaves)
        if update:
            assembly.add_update(update, stream_state)
        return assembly.plan(options, staging.ipus)

    return tightened(attempt, lambda plan: plan.excess_bytes, options, ipus)


class _Assembly:
    """Plans the slots in order, so that each finds its inputs where an earlier one left them."""

    def __init__(self, pipeline: Pipeline, planner: Tiler, streamed_leaves: frozenset[int]) -> None:
        self.pipeline, self.planner, self.streamed_leaves = pipeline, planner, streamed_leaves
        self.ipus = len(planner.target.proportions)
        self.layouts: dict[tuple[Port, int], Layout] = {}
        self.buffers: list[Buffer] = []
        self.streamed_bytes = collections.Counter[int]()
        self.rings: dict[Port, Buffer] = {}
        for part, home in enumerate(pipeline.homes()):
            self._layout(Port("parameter", part), home)
        self.programs = [self._slot(slot) for slot in pipeline.slots]
        self.after: list[Section] = []

    def _is_streamed(self, port: Port) -> bool:
        part = port.key if port.kind == "parameter" else port.key[0] if port.kind == "gradient" else None
        return part is not None and self.pipeline.parts[part].leaf in self.streamed_leaves

    def _layout(self, port: Port, ipu: int, made: Layout | None = None) -> Layout | None:
        """Where what a port holds lies on an IPU. The first call decides, and reserves the room."""
        if port.kind not in _CATEGORIES:
            return None
        if (port, ipu) not in self.layouts:
            value = self.pipeline.values[port]
            if port.kind == "gradient":  # lined up with its parameter, for the update
                made = self.layouts.get((Port("parameter", port.key[0]), ipu))
            layout = self.layouts[port, ipu] = made or self.planner.home(value, (ipu,))
            if self._is_streamed(port):
                self.streamed_bytes[ipu] += value.nbytes
            else:
                copies = self.pipeline.depths.get(port, 1)
                self.buffers.append(resident(_CATEGORIES[port.kind], value, (ipu,), layout, copies))
        return None if self._is_streamed(port) else self.layouts[port, ipu]

    def _slot(self, slot: Slot) -> Program:
        reads, writes = dict(zip(slot.graph.inputs, slot.reads)), dict(enumerate(slot.writes))
        layouts = {value: self._layout(port, slot.ipu) for value, port in reads.items()}
        returns = {
            i: self._layout(port, slot.ipu)
            for i, port in writes.items()
            if port.kind in ("gradient", "state")
        }
        loaded = {value: "streaming" for value, port in reads.items() if self._is_streamed(port)}
        stored = {i: "streaming" for i, port in writes.items() if self._is_streamed(port)}
        stored |= {i: "host" for i, port in writes.items() if port.kind == "result"}
        pins = {index: layout for index, layout in returns.items() if layout}
        boundary = Boundary(layouts, pins, frozenset(), frozenset(reads), frozenset(writes))
        program = self.planner.program(offload(slot.graph, loaded, stored), boundary)
        makers = {value: step.nodes[-1] for step in program.supersteps for value in step.results}
        for port, value in zip(slot.writes, program.graph.outputs):
            if port.kind == "stash":
                self._layout(port, port.key[1], program.layouts.get(value))
                self.rings[port] = self.buffers.pop()._replace(node=makers.get(value))
        return program

    def add_update(self, update: Update, stream_state: bool) -> None:
        pipeline, target = self.pipeline, self.planner.target
        homes: dict[int, set[int]] = collections.defaultdict(set)
        layouts = {}
        for index, (part, home) in enumerate(zip(pipeline.parts, pipeline.homes())):
            homes[part.leaf].add(home)
            if (
                target.replicas == 1
                and (layout := self._layout(Port("parameter", index), home))
                and not part.rows
            ):
                layouts[part.leaf] = layout
        sites = {leaf: tuple(sorted(ipus)) for leaf, ipus in homes.items()}
        layouts = {leaf: layout for leaf, layout in layouts.items() if len(sites[leaf]) == 1}
        sharded = target._replace(shards=target.replicas, proportions=(_UPDATE_PROPORTION,) * self.ipus)
        placing = tuple(sites.items()), tuple(layouts.items())
        program, state_sites = plan_update(update, sharded, *placing, stream_state, self.streamed_leaves)
        for value, site in state_sites.items():
            self._hold_state(value, site, program)
        home, reduce, gather, share = (exchange_program(moves, target) for moves in transfers(pipeline))
        named = {
            "sum of shared gradients": home,
            "reduction over replicas": reduce,
            "update": program,
            "gather from replicas": gather,
            "copy of shared weights": share,
        }
        self.after = [
            Section(name, step) for name, step in named.items() if step.supersteps or step is program
        ]
        self.pipeline = pipeline._replace(update=program)

    def _hold_state(self, value: Value, site: Site, program: Program) -> None:
        if program.sites[value] != OFF_CHIP:
            self.buffers.append(
                resident("optimizer state", value, site, program.layouts[value], 1, program.target.shards)
            )
        else:
            self.streamed_bytes.update(
                dict.fromkeys(site, value.nbytes // program.target.shards // len(site))
            )

    def _ring_buffers(self, starts: list[int]) -> list[Buffer]:
        """Rings are live until the update, unless only one piece is in flight and needs them for a while."""
        schedule = self.pipeline.schedule
        rings = {port: ring._replace(stop=starts[schedule.slots]) for port, ring in self.rings.items()}
        for number, slot in enumerate(self.pipeline.slots if schedule.period == schedule.slots else ()):
            for port in rings.keys() & slot.writes:
                rings[port] = rings[port]._replace(start=starts[number])
            for port in rings.keys() & slot.reads:
                rings[port] = rings[port]._replace(stop=starts[number + 1])
        return list(rings.values())

    def plan(self, options: Options, stage_ipus: tuple[int, ...]) -> Plan:
        pipeline, tiles = self.pipeline._replace(programs=tuple(self.programs)), options.system.tiles
        schedule = pipeline.schedule
        slots = [
            Section(_slot_name(pipeline, k), program, schedule.pieces)
            for k, program in enumerate(self.programs)
        ]
        replicas = pipeline.batching.replicas
        in_a_tick = sum(program.work_by_ipu(self.ipus) for program in self.programs)
        shared = waits(in_a_tick, options.system, replicas, pipeline.batching.schedule != "sequential")
        slots = [section._replace(waits=shared) for section in slots]
        after = [
            section._replace(
                waits=waits(section.program.work_by_ipu(self.ipus), options.system, replicas, True)
            )
            for section in self.after
        ]
        sections = (*slots, *after)
        starts = list(itertools.accumulate((section.program.length for section in sections), initial=0))
        buffers = self.buffers + self._ring_buffers(starts)
        buffers += code_buffers((section.program for section in sections), tiles)
        for section, start in zip(sections, starts):
            buffers += tensor_buffers(section.program, start, "activations")
        # A slot's IPU also spends the time of the copies that it sends.
        by_slot = np.array([section.counts().sum(0) for section in slots])
        on_ipu = np.eye(self.ipus)[[slot.ipu for slot in pipeline.slots]]
        working, repeats = schedule.phases()
        counts = [*np.einsum("ps,si,sf->pif", working, on_ipu, by_slot, optimize=True)]
        counts += [section.counts() for section in after]
        pieces = schedule.pieces * pipeline.batching.replicas
        flops = pieces * sum(p.flops() for p in self.programs) + sum(s.program.flops() for s in self.after)
        return Plan(
            options, sections, Memory(buffers, self.ipus, tiles), np.array(counts),
            np.append(repeats, np.ones(len(self.after))), self.planner.target.proportions, stage_ipus, flops,
            self.streamed_bytes, pipeline,
        )  # fmt: skip


def _slot_name(pipeline: Pipeline, slot: int) -> str:
    schedule, stage = pipeline.schedule, pipeline.schedule.stage(slot)
    if not pipeline.batching.training:
        return f"stage {stage}"
    passes = ["forward"] * (slot == stage) + ["backward"] * (slot == schedule.backward_slot(stage))
    return f"stage {stage} {' and '.join(passes)}"
