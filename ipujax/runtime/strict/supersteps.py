"""Run a program's supersteps on the tiles' stores: exchange, compute, exchange."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax

from ipujax import ops
from ipujax.graph.control import is_cond, is_scan, is_while, run_control, wiring
from ipujax.graph.ir import OFF_CHIP, Placement, Shape, Value, constant
from ipujax.ops.tensor import Tensor
from ipujax.ops.views import changes_only_varying_axes, intact_axes
from ipujax.plan.tiles.exchanges import Direction, Exchange, Footprint, Kind, Level
from ipujax.plan.tiles.program import Program, Superstep
from ipujax.runtime.mode import Mode, transfer
from ipujax.runtime.strict.fabric import Fabric, Inbox, gathered, require_kind
from ipujax.runtime.strict.kernels import TileKernel
from ipujax.runtime.strict.stores import Store, Undelivered, is_stored, loaded, rows_at, split_addresses, take


def run(program: Program, inputs: Sequence[Any], mode: Mode) -> list[Any]:
    """Run a program strictly, and return its outputs where they lie."""
    return _after_running(program, inputs, mode).outputs()


def _after_running(program: Program, inputs: Sequence[Any], mode: Mode) -> "Chip":
    chip = Chip(program, initial_stores(program, inputs), mode)
    for step in program.supersteps:
        chip.run(step)
    return chip


def initial_stores(program: Program, inputs: Sequence[Any]) -> dict[Value, Any]:
    """Put a program's inputs and constants on the tiles."""
    constants = {value: constant(value) for value in program.placements if value.data is not None}
    given = constants | dict(zip(program.graph.inputs, inputs, strict=True))
    return {value: loaded(program, value, array) for value, array in given.items()}


def exchange_at(step: Superstep, direction: Direction, position: int, value: Value) -> Exchange | None:
    """Return the exchange of one operand or result of a superstep, or None if it has none."""
    found = [
        exchange
        for exchange in step.exchanges
        if (exchange.direction, exchange.position) == (direction, position)
    ]
    if [exchange.value for exchange in found] not in ([], [value]):
        raise Undelivered(f"{step.name} exchanges something else in place of {value}")
    return found[0] if found else None


class Chip:
    """A chip runs a program on stores. A value without a layout is a plain array, for exchanges to read."""

    def __init__(self, program: Program, stores: dict[Value, Any], mode: Mode) -> None:
        self.program = program
        self.stores = stores
        self.mode = mode
        self.fabric = Fabric(program, stores)

    def run(self, step: Superstep) -> None:
        if step.rule:
            results = self._kernel(step, step.rule)
        elif step.is_call:
            results = self._call(step)
        elif step.bodies:
            results = self._control(step)
        else:
            results = self._transfer(step)
        self.stores.update(zip(step.results, results))

    def outputs(self) -> list[Any]:
        outputs = [self._as_it_is(value) for value in self.program.graph.outputs]
        for value, held in zip(self.program.graph.outputs, outputs):
            expected = self.program.placements.get(value), self.program.layouts.get(value)
            if isinstance(held, Store) and (held.placement, held.layout) != expected:
                raise Undelivered(f"the output {value} is not on the tiles where it will be looked for")
        return outputs

    def _as_it_is(self, value: Value) -> Any:
        """Return a value's store, or else its elements, which only a later exchange may put on a tile."""
        if value in self.stores:
            return self.stores[value]
        if value.data is not None:
            return constant(value)
        return self.fabric.read(value, self.program.held(value, OFF_CHIP))

    def _in_place(self, value: Value) -> Store:
        """Return a value as the tiles can read it with no exchange: stored, or as a view of each block."""
        view = self.program.views.nodes.get(value)
        if view is None and isinstance(store := self.stores[value], Store):
            return store
        axes = view and intact_axes(view)
        if view is None or axes is None:
            raise Undelivered(f"no exchange brings {value} to the tiles that read it")
        store = self._in_place(view.inputs[0]).viewed(value.shape, axes)
        if changes_only_varying_axes(view):
            return dataclasses.replace(store, blocks=view.apply(store.blocks)[0])
        return store

    def _kernel(self, step: Superstep, rule: ops.Rule) -> list[Any]:
        operands = [self._operand(step, position, tensor) for position, tensor in enumerate(rule.operands)]
        if kind := rule.coupling_kind(step.split.counts):
            between = _required(step, Direction.BETWEEN, 0, step.results[0])
            require_kind(between, Kind(kind))
            if {between.source, between.target} != {Footprint(step.split, rule.results[0])}:
                raise Undelivered(f"the blocks of {step.name} do not reach each other")
        kernel = TileKernel(step, rule, self.mode.rounding)
        return [
            self._result(kernel, position, computed) for position, computed in enumerate(kernel.run(operands))
        ]

    def _operand(self, step: Superstep, position: int, tensor: Tensor) -> Any:
        value = step.operands[position]
        tiles = self.program.target.tiles(step.placement)
        if value.is_literal or not is_stored(value):
            return self._as_it_is(value)
        block = tensor.block_shape(step.split.counts)
        if exchange := exchange_at(step, Direction.IN, position, value):
            _require_placement(step, exchange.held.placement)
            inbox = self.fabric.fetch(exchange, step.split, tiles)
        else:
            store = self._in_place(value)
            _require_placement(step, store.placement)
            inbox = Inbox(store.blocks, rows_at(store.addresses, split_addresses(step.split, tiles)))
        if inbox.blocks.shape[1:] != block:
            raise Undelivered(f"{step.name} wants blocks of shape {block}, and has {inbox.blocks.shape[1:]}")
        return inbox

    def _result(self, kernel: TileKernel, position: int, computed: Any) -> Any:
        step = kernel.step
        value = step.results[position]
        tiles = self.program.target.tiles(step.placement)
        if not is_stored(value):
            return computed
        exchange = exchange_at(step, Direction.OUT, position, value)
        if exchange is None:  # each block stays on the tile that computed it
            layout = step.split.layout(kernel.rule.results[position])
            if layout is None:
                raise Undelivered(f"no exchange takes {value} from the tiles that compute it")
            stays = Store(None, value.shape, step.placement, layout, tiles)
            rows = rows_at(split_addresses(step.split, tiles), stays.addresses)
            own = jax.tree.map(lambda blocks: take(blocks, rows), computed)
            return dataclasses.replace(stays, blocks=kernel.finish(value, own, layout))

        _require_placement(step, exchange.held.placement)
        join = kernel.join if kernel.is_on_tiles else _first
        arrived = self.fabric.send(exchange, computed, step.split, tiles, join)
        stores = jax.tree.leaves(arrived, is_leaf=lambda node: isinstance(node, Store))
        if not isinstance(stores[0], Store):  # off the chip
            return stores[0][0]
        partials = jax.tree.structure(computed).unflatten(store.blocks for store in stores)
        joined = (join if len(stores[0].blocks) > 1 else _first)(partials, ())
        return dataclasses.replace(stores[0], blocks=kernel.finish(value, joined, stores[0].layout))

    def _transfer(self, step: Superstep) -> list[Any]:
        node = step.nodes[0]
        level = node.channel or Level.HOST

        def crossing(direction: Direction, position: int, value: Value, kind: Kind) -> Exchange:
            exchange = _required(step, direction, position, value)
            source, target = exchange.memories
            far_end = target if direction is Direction.IN else source
            reaches_outside = direction is Direction.BETWEEN or far_end.placement == OFF_CHIP
            if (exchange.kind, exchange.level) != (kind, level) or not reaches_outside:
                raise Undelivered(f"a {exchange.kind} by {exchange.level} cannot deliver {value}")
            return exchange

        direction = Direction.BETWEEN if node.channel else Direction.OUT
        kind = Kind(ops.traits(node).ipu_exchange) if level in (Level.SHARDS, Level.REPLICAS) else Kind.COPY
        copies = [crossing(direction, position, value, kind) for position, value in enumerate(step.results)]
        operands = []
        for position, value in enumerate(step.operands):
            if node.channel and position == 0:
                operands.append(self.fabric.read(value, copies[0].memories[0]))
            elif value.is_literal:
                operands.append(constant(value))
            else:
                exchange = crossing(
                    Direction.IN, position, value, Kind.REQUEST if node.channel else Kind.COPY
                )
                operands.append(self.fabric.read(value, exchange.held))
        if level is Level.SHARDS:  # it goes where its record says
            node = node.replace(params={**node.params, "axes": copies[0].axes})
        results = zip(copies, transfer(node, operands, self.mode))
        return [self.fabric.write(copy.value, array, copy.memories[1]) for copy, array in results]

    def _call(self, step: Superstep) -> list[Any]:
        """Run an outlined function. No block moves, since its body counts tiles from the call's first."""
        (body,) = step.bodies
        operands = [
            _renumbered(self._handed(value, step, inner in body.layouts), -step.split.first)
            for value, inner in zip(step.operands, body.graph.inputs, strict=True)
        ]
        results = run(body, operands, self.mode.inside(step.nodes[0]))
        return [_renumbered(held, step.split.first) for held in results]

    def _control(self, step: Superstep) -> list[Any]:
        def run_body(number: int, trip: jax.Array | None, inputs: list[Any], is_taken: Any) -> list[Any]:
            mode = self.mode.in_body(step.nodes[0], trip, is_taken)
            return _after_running(step.bodies[number], inputs, mode).body_outputs(step, number)

        return self.control_results(step, run_control(step.nodes[0], self.control_operands(step), run_body))

    def control_operands(self, step: Superstep) -> list[Any]:
        """Return what a loop or a branch hands to its bodies."""
        wires = wiring(step.nodes[0])
        inner = {
            position: body.layouts.get(value)
            for body, positions in zip(step.bodies, wires.operands)
            for value, position in zip(body.graph.inputs, positions)
        }
        operands = []
        for position, value in enumerate(step.operands):
            if position not in inner and is_cond(step.nodes[0]):
                operands.append(self._predicate(step, value))
            elif exchange := exchange_at(step, Direction.IN, position, value):
                source, target = exchange.memories
                require_kind(exchange, Kind.ALL_TO_ALL, step.split.tiles > 1)
                operands.append(self.fabric.write(value, self.fabric.read(value, source), target))
            else:
                operands.append(self._handed(value, step, inner.get(position) is not None))
        return operands

    def _handed(self, value: Value, step: Superstep, has_layout: bool) -> Any:
        """Hand a value to a body: as its blocks if it has a layout there, and otherwise whole."""
        if has_layout and is_stored(value):
            return self._in_place(value)
        return self.fabric.read(value, self.program.held(value, step.placement))

    def body_outputs(self, step: Superstep, number: int) -> list[Any]:
        """Return what this program, the body of a loop or a branch, hands back."""
        values = self.program.graph.outputs
        outputs = self.outputs()
        if is_while(step.nodes[0]) and number == 0:
            return [self._predicate(step, values[0])]
        if not is_scan(step.nodes[0]):
            return outputs
        for position in range(len(wiring(step.nodes[0]).carried), len(values)):
            if exchange := exchange_at(step, Direction.OUT, position, step.results[position]):
                require_kind(exchange, Kind.ALL_TO_ALL, step.split.tiles > 1)
                outputs[position] = self.fabric.read(values[position], exchange.memories[0])
            elif isinstance(outputs[position], Store):
                raise Undelivered(f"no exchange stacks the rows of {step.results[position]}")
        return outputs

    def control_results(self, step: Superstep, results: Sequence[Any]) -> list[Any]:
        stored = []
        for position, (value, result) in enumerate(zip(step.results, results)):
            exchange = exchange_at(step, Direction.OUT, position, value)
            stored.append(self.fabric.write(value, result, exchange.memories[1]) if exchange else result)
        return stored

    def _predicate(self, step: Superstep, value: Value) -> Any:
        """Read a predicate. Every tile must be told it, since they all take the same way."""
        exchange = _required(step, Direction.BETWEEN, 0, value)
        told = exchange._replace(direction=Direction.IN)
        if not told.held.values:
            return self.fabric.read(value, told.held)
        return gathered(self.fabric.fetch(told, step.split, step.split.tiles), told.footprint)


def _renumbered(held: Any, by_tiles: int) -> Any:
    """Count a store's tiles from another first tile. A value that is held whole has none."""
    if not isinstance(held, Store):
        return held
    return dataclasses.replace(held, layout=held.layout.shifted(by_tiles, held.tiles))


def _first(partials: Any, sharing: Shape) -> Any:
    return jax.tree.map(lambda stacked: stacked[0], partials)


def _required(step: Superstep, direction: Direction, position: int, value: Value) -> Exchange:
    exchange = exchange_at(step, direction, position, value)
    if exchange is None:
        raise Undelivered(f"{step.name} has no exchange for {value}")
    return exchange


def _require_placement(step: Superstep, placement: Placement) -> None:
    if placement not in (step.placement, OFF_CHIP):
        raise Undelivered(f"{step.name} on IPU {step.placement} cannot reach the tiles of IPU {placement}")
