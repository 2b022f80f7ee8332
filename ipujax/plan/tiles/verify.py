"""Prove that a tile computes only on blocks that it holds, and pays for those that it is brought.

The proof trusts the graph, the rules and the formulas of `pricing`. Where blocks lie, what has to move
and how many bytes that is, it works out for itself: it shares no arithmetic with the planner.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

from ipujax import ops
from ipujax.graph.control import gives_results, is_cond, is_scan, wiring
from ipujax.graph.ir import OFF_CHIP, Placement, Shape, Value, total_bytes
from ipujax.ops.tensor import Tensor
from ipujax.ops.views import intact_axes
from ipujax.plan.tiles.exchanges import Direction, Exchange, Footprint, Held, Kind, Level
from ipujax.plan.tiles.layout import Split
from ipujax.plan.tiles.pricing import cost_of
from ipujax.plan.tiles.program import Program, Superstep

_Arrangement = tuple[Shape, Shape, int]  # each axis' count and stride, and the first tile


class InvalidPlan(AssertionError):
    """This reports a fault of ipujax's own, never of the user's."""


def verify_program(program: Program) -> None:
    """Check a program's layouts, the order of its supersteps, and each superstep and body."""
    for value, layout in program.layouts.items():
        tiles = _tiles(program, program.placements[value])
        if len(layout.counts) != len(value.shape) or not _is_one_to_one(*layout, tiles):
            raise InvalidPlan(f"{value} is not laid out one block to a tile of its IPU: {layout!r}")
    ready = set(program.graph.inputs)
    for step in program.supersteps:
        for root in program.views.all_roots(step.operands):
            if root not in ready:
                _require(root.data is not None, step, "runs before its operand exists", root)
        ready.update(step.results)
        verify_superstep(program, step)
    for body in dict.fromkeys(body for step in program.supersteps for body in step.bodies):
        verify_program(body)
    for root in program.views.all_roots(program.graph.outputs):
        if root not in ready and root.data is None:
            raise InvalidPlan(f"no superstep makes the output {root}")


def verify_superstep(program: Program, step: Superstep) -> None:
    """Check that a superstep has exactly the exchanges that it needs, and is charged for them."""
    if step.rule:
        _verify_kernel(program, step, step.rule)
    elif step.is_call:
        _verify_call(program, step)
    elif step.bodies:
        _verify_control(program, step)
    else:
        _verify_transfer(program, step)
    due = cost_of(step, program.target)
    _require(step.work == due.work, step, "is charged for other work than it does")
    _require(step.temporary_bytes == due.temporary_bytes, step, "is given other room than it uses")


def _require(condition: object, step: Superstep, fault: str, value: Value | None = None) -> None:
    if not condition:
        where = f" at {step.nodes[0].source}" if step.nodes else ""
        what = "" if value is None else f": {value}"
        raise InvalidPlan(f"{step.name}{where} {fault}{what}")


def _require_exchanges(step: Superstep, needed: Sequence[Exchange]) -> None:
    """Check that a superstep has these exchanges and no others."""
    if list(step.exchanges) == needed:
        return
    for exchange in needed:
        _require(exchange in step.exchanges, step, f"lacks the right {exchange.name}", exchange.value)
    _require(len(step.exchanges) == len(needed), step, "has an exchange that moves nothing it needs")


def _tiles(program: Program, placement: Placement) -> int:
    target = program.target
    return 1 if target.collective_tiles else target.system.tiles * len(placement) * target.pooled_replicas


@functools.lru_cache(2**14)
def _is_one_to_one(counts: Shape, strides: Shape, first: int, tiles: int) -> bool:
    """Return whether blocks fill a run of tiles, one on each. Each stride must step over the lesser ones."""
    if len(counts) != len(strides):
        return False
    run = 1
    for stride, count in sorted(zip(strides, counts)):
        if count < 1 or stride != (run if count > 1 else 0):
            return False
        run *= count
    return run <= tiles and 0 <= first < tiles


def _where_it_lies(program: Program, value: Value) -> _Arrangement | None:
    """Return a value's arrangement, or None if only an exchange can read it."""
    view = program.views.nodes.get(value)
    if view is None:
        return program.layouts.get(value)
    axes = intact_axes(view)
    behind = None if axes is None else _where_it_lies(program, view.inputs[0])
    if axes is None or behind is None:
        return None
    counts, strides, first = behind
    if any(count > 1 and axis not in axes for axis, count in enumerate(counts)):
        return None
    return _picked(counts, axes, 1), _picked(strides, axes, 0), first


def _picked(numbers: Shape, axes: Sequence[int | None], otherwise: int) -> Shape:
    return tuple(otherwise if axis is None else numbers[axis] for axis in axes)


def _memory_of(program: Program, step: Superstep, value: Value, placement: Placement | None = None) -> Held:
    """Return where a value is stored, and check that it is one place."""
    if value in program.layouts:
        return Held(program.placements[value], (value,), (program.layouts[value],))
    roots = program.views.roots(value)
    placements = set(map(program.placements.__getitem__, roots)) or {placement or step.placement}
    _require(len(placements) == 1, step, "reads a view of several IPUs' memory", value)
    return Held(placements.pop(), roots, tuple(map(program.layouts.get, roots)))


class _Use(NamedTuple):
    """A use says how a kernel's tiles read an operand or write a result, wherever the first of them is."""

    tensor: Tensor
    is_shared: bool  # whether several tiles want one block
    cuts: tuple[Shape, Shape] | None  # counts and strides, if any layout could serve
    least_block_elements: int


class _Uses(NamedTuple):
    operands: list[_Use]
    results: list[_Use]
    coupling: str | None
    is_partial: bool


@functools.lru_cache(2**12)
def _uses(rule: ops.Rule, parallel: Shape, serial_splits: Shape, strides: Shape) -> _Uses:
    counts = tuple(count * serial for count, serial in zip(parallel, serial_splits))

    def use(tensor: Tensor) -> _Use:
        is_shared = math.prod(parallel[factor] for factor in tensor.factors) < math.prod(parallel)
        cuts = _picked(parallel, tensor.axes, 1), _picked(strides, tensor.axes, 0)
        can_lie_there = tensor.is_plain and math.prod(serial_splits) == 1 and not is_shared
        return _Use(tensor, is_shared, cuts if can_lie_there else None, _least_block_elements(tensor, counts))

    return _Uses(
        operands=list(map(use, rule.operands)),
        results=list(map(use, rule.results)),
        coupling=rule.coupling_kind(counts),
        is_partial=any(counts[factor] > 1 for factor in rule.reduced),
    )


def _verify_kernel(program: Program, step: Superstep, rule: ops.Rule) -> None:
    split = step.split
    has_every_factor = len(split.parallel) == len(split.serial_splits) == len(rule.sizes)
    tiles = _tiles(program, step.placement)
    if not (has_every_factor and _is_one_to_one(split.parallel, split.strides, split.first, tiles)):
        _require(False, step, f"is not split one block to a tile of its IPU: {split!r}")
    for factor, serial_splits in enumerate(split.serial_splits):
        if serial_splits != 1:
            is_serial = any(group.serial and factor in group.factors for group in rule.groups)
            _require(serial_splits > 1 and is_serial, step, "has serial splits that its kernel cannot take")

    uses = _uses(rule, split.parallel, split.serial_splits, split.strides)
    needed = _crossings(program, step, Direction.IN, uses)
    if uses.coupling:
        end = Footprint(split, rule.results[0])
        needed.append(
            Exchange(Kind(uses.coupling), Level.TILES, Direction.BETWEEN, 0, step.results[0], end, end)
        )
    needed += _crossings(program, step, Direction.OUT, uses)
    _require_exchanges(step, needed)
    if needed:
        _verify_cover(step, uses)


def _crossings(program: Program, step: Superstep, direction: Direction, uses: _Uses) -> list[Exchange]:
    """List the exchanges that a kernel's operands or results need. Their kinds follow from their ends."""
    is_inbound = direction is Direction.IN
    values, own_uses = (step.operands, uses.operands) if is_inbound else (step.results, uses.results)
    _require(len(values) == len(own_uses), step, "has other tensors than its rule")
    exchanges = []
    for position, value in enumerate(values):
        if value.is_literal:
            continue
        use = own_uses[position]
        is_in_place = use.cuts and (*use.cuts, step.split.first) == _where_it_lies(program, value)
        if is_in_place and program.placements.get(value) == step.placement:
            continue
        held = _memory_of(program, step, value)
        _require(
            held.placement in (step.placement, OFF_CHIP), step, "touches memory that is not its IPU's", value
        )
        if is_in_place:  # a view
            continue
        if held.placement == OFF_CHIP:
            _require(is_inbound or not uses.is_partial, step, "never joins its partial results", value)
            kind = Kind.COPY
        elif _tiles(program, step.placement) == 1 or not held.values:
            kind = Kind.LOCAL
        elif is_inbound:
            kind = Kind.MULTICAST if use.is_shared else Kind.ALL_TO_ALL
        else:
            kind = Kind.REDUCE_SCATTER if uses.is_partial else Kind.ALL_TO_ALL
        blocks = Footprint(step.split, use.tensor)
        source, target = (held, blocks) if is_inbound else (blocks, held)
        level = Level.STREAMING if held.placement == OFF_CHIP else Level.TILES
        exchanges.append(Exchange(kind, level, direction, position, value, source, target))
    return exchanges


def _verify_cover(step: Superstep, uses: _Uses) -> None:
    """Check that a tile has memory for its blocks and time for their bytes, whatever the formulas say."""
    inbound_bytes = outbound_bytes = moved_bytes = streamed_bytes = 0
    for exchange in step.exchanges:
        if exchange.direction is Direction.IN:
            use = uses.operands[exchange.position]
            block_bytes = use.least_block_elements * use.tensor.itemsize
            inbound_bytes += block_bytes
        elif exchange.direction is Direction.OUT:
            use = uses.results[exchange.position]
            # Partial sums may be narrower than their result, but never narrower than float16.
            block_bytes = use.least_block_elements * min(use.tensor.itemsize, 2)
            outbound_bytes += block_bytes
        else:
            continue
        if exchange.kind is Kind.COPY:
            streamed_bytes += exchange.value.nbytes
        elif exchange.kind is not Kind.LOCAL:
            behind_bytes = total_bytes(exchange.held.values)
            sharing_a_bus = 2 if exchange.kind is Kind.MULTICAST else 1
            moved_bytes += (
                math.prod(step.split.serial_splits) * min(block_bytes, behind_bytes) / sharing_a_bus
            )
    work = step.work
    _require(
        step.temporary_bytes >= max(inbound_bytes, outbound_bytes), step, "has no room for its exchanges"
    )
    _require(work.exchange_bytes >= moved_bytes, step, "is not charged for the bytes that it exchanges")
    _require(work.exchanges >= (moved_bytes > 0), step, "exchanges without a sync")
    _require((work.streaming_bytes > 0) == (streamed_bytes > 0), step, "streams for nothing")


def _least_block_elements(tensor: Tensor, counts: Shape) -> int:
    """Count the elements of a block, without its halos."""
    elements = 1
    for axis, (size, factor) in enumerate(zip(tensor.shape, tensor.axes)):
        cuts = 1 if factor is None else counts[factor]
        size = tensor.picks.length(counts) if tensor.picks and axis == 0 else size
        halo = tensor.halos[axis] if tensor.halos else None
        elements *= min(
            size, math.ceil(halo.positions / cuts / halo.dilation) if halo else math.ceil(size / cuts)
        )
    return elements


def _require_every_tile(program: Program, step: Superstep) -> None:
    tiles = _tiles(program, step.placement)
    _require(step.split == Split((tiles,), (1,), (int(tiles > 1),), 0), step, "leaves tiles out")


def _verify_transfer(program: Program, step: Superstep) -> None:
    _require_every_tile(program, step)
    if not step.nodes:  # it moves what other programs hold, and only a whole plan can tell what that needs
        for exchange in step.exchanges:
            levels = (Level.LINK, Level.REPLICAS)
            if exchange.kind is Kind.HOST_CALL:
                levels = (Level.HOST,)
            elif OFF_CHIP in (memory.placement for memory in exchange.memories):
                levels = (Level.STREAMING,)
            _require(
                exchange.level in levels and exchange.direction is Direction.BETWEEN,
                step,
                "has no operands to exchange",
                exchange.value,
            )
        return
    channel = step.nodes[0].channel
    level = Level(channel or Level.HOST)
    if level in (Level.SHARDS, Level.REPLICAS):
        _verify_collective(program, step, level)
        return
    needed = []
    for position, value in enumerate(step.operands):
        if not value.is_literal and not (channel and position == 0):
            ends = _memory_of(program, step, value), Held(OFF_CHIP, (value,), (None,))
            needed.append(
                Exchange(Kind.REQUEST if channel else Kind.COPY, level, Direction.IN, position, value, *ends)
            )
    for position, value in enumerate(step.results):
        source = _memory_of(program, step, step.operands[0]) if channel else Held(OFF_CHIP, (value,), (None,))
        target = _memory_of(program, step, value)
        is_between_chips = OFF_CHIP not in (source.placement, target.placement)
        _require(is_between_chips == (level is Level.LINK), step, f"cannot go by {level}", value)
        direction = Direction.BETWEEN if channel else Direction.OUT
        needed.append(Exchange(Kind.COPY, level, direction, position, value, source, target))
    _require_exchanges(step, needed)


def _verify_collective(program: Program, step: Superstep, level: Level) -> None:
    (node,), (operand,), (result,) = step.nodes, step.operands, step.results
    ends = _memory_of(program, step, operand), _memory_of(program, step, result)
    is_local = all(end.placement == step.placement for end in ends)
    _require(is_local, step, "touches memory that is not its IPU's", result)
    axes = node.params["axes"] if level is Level.SHARDS else ()
    _require(set(axes) <= set(program.target.mesh), step, "goes along an axis that the mesh lacks", result)
    kind = Kind(ops.traits(node).ipu_exchange)
    _require_exchanges(step, [Exchange(kind, level, Direction.BETWEEN, 0, result, *ends, axes)])
    if axes and result.nbytes:
        _require(
            step.work.collective_bytes + step.work.link_bytes > 0, step, "uses the links for nothing", result
        )
        _require(step.temporary_bytes > 0, step, "has no room for what it receives", result)


def _verify_call(program: Program, step: Superstep) -> None:
    """Check that a body looks for each value where the caller has it, from the call's first tile."""
    tiles = _tiles(program, step.placement)
    first = step.split.first
    _require_every_tile(program, step._replace(split=step.split._replace(first=0)))
    _require(0 <= first < tiles, step, "starts on a tile that its IPU lacks")
    _require(step.trips == (1,), step, "is charged for the wrong number of trips")
    _require_exchanges(step, [])
    (body,) = step.bodies
    _require(all(inner.placement == step.placement for inner in body.supersteps), step, "runs on another IPU")
    insides = *body.graph.inputs, *body.graph.outputs
    for inner, outer in zip(insides, (*step.operands, *step.results), strict=True):
        _require((inner.shape, inner.dtype) == (outer.shape, outer.dtype), step, "mistakes the type", outer)
        placement = _memory_of(program, step, outer).placement
        _require(body.placements[inner] == placement, step, "reads another IPU's memory", outer)
        if layout := body.layouts.get(inner):
            expected = layout.counts, layout.strides, (first + layout.first) % tiles
            _require(expected == _where_it_lies(program, outer), step, "looks on the wrong tiles", outer)
        else:
            _require(outer in step.operands or placement == OFF_CHIP, step, "lays out no result", outer)


def _verify_control(program: Program, step: Superstep) -> None:
    _require_every_tile(program, step)
    node, wires = step.nodes[0], wiring(step.nodes[0])
    is_charged = sum(step.trips) == 1 if is_cond(node) else set(step.trips) == {wires.trips}
    _require(is_charged, step, "is charged for the wrong number of trips")
    needed = []

    def need(
        kind: Kind, direction: Direction, position: int, value: Value, source: Held, target: Held | Footprint
    ) -> None:
        kind = kind if _tiles(program, step.placement) > 1 else Kind.LOCAL
        needed.append(Exchange(kind, Level.TILES, direction, position, value, source, target))

    entering = {position: _where_it_lies(program, value) for position, value in enumerate(step.operands)}
    for position, result in zip(wires.carried, step.results):
        value, home = step.operands[position], _memory_of(program, step, result)
        if entering[position] != home.layouts[0]:
            source = _memory_of(program, step, value, home.placement)
            need(Kind.ALL_TO_ALL, Direction.IN, position, value, source, home._replace(values=(value,)))
            entering[position] = home.layouts[0]
    entering.update(dict.fromkeys(wires.sliced))
    for number, (body, positions) in enumerate(zip(step.bodies, wires.operands, strict=True)):
        for inner, position in zip(body.graph.inputs, positions, strict=True):
            outer, placement = step.operands[position], body.placements[inner]
            held = _memory_of(program, step, outer, placement)
            _require(held.placement == placement, step, "reads another IPU's memory", outer)
            expected = body.layouts.get(inner)
            _require(
                expected in (None, entering[position]), step, "looks for an operand on the wrong tiles", outer
            )
        if not gives_results(node, number):
            continue
        kept = len(wires.carried) if is_scan(node) else len(step.results)
        for inner, outer in zip(body.graph.outputs, step.results[:kept]):
            is_in_place = body.layouts.get(inner) == program.layouts.get(outer)
            has_blocks = outer.size and not outer.opaque
            _require(is_in_place or not has_blocks, step, "leaves a result on the wrong tiles", outer)

    first_body = step.bodies[0]
    if not is_scan(node):
        owner, value = (
            (program, node.inputs[0]) if is_cond(node) else (first_body, first_body.graph.outputs[0])
        )
        every_tile = Footprint(step.split, Tensor.of(value))
        need(Kind.MULTICAST, Direction.BETWEEN, 0, value, _memory_of(owner, step, value), every_tile)
    for position in range(len(wires.carried), len(step.results) if is_scan(node) else 0):
        row, stack = first_body.graph.outputs[position], _memory_of(program, step, step.results[position])
        if stack.placement != OFF_CHIP:
            source = _memory_of(first_body, step, row)
            need(Kind.ALL_TO_ALL, Direction.OUT, position, step.results[position], source, stack)
    _require_exchanges(step, needed)
