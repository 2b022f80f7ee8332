"""Run a program strictly, one superstep at a time, and show the tiles after each.

To count what a tile receives, every element is given a number, and the numbers take the same
exchanges as the data. Where one arrives, it tells which tile it came from.
"""

import dataclasses
import itertools
import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.graph.control import wiring
from ipujax.graph.ir import OFF_CHIP, Node, Shape, Site, Value
from ipujax.plan.tiles.exchanges import Exchange, Footprint, Held, Kind, Phase
from ipujax.plan.tiles.program import Program, Superstep
from ipujax.runtime.mode import Mode
from ipujax.runtime.strict.fabric import Fabric, scattered
from ipujax.runtime.strict.stores import Store, is_stored, positions, split_addresses
from ipujax.runtime.strict.supersteps import Chip, initial_stores

_NOWHERE = -1  # in place of a tile: off the chip, or in a stack that a loop takes rows of


@dataclasses.dataclass(frozen=True, repr=False)
class State:
    """The tiles after one superstep."""

    name: str  # the superstep's
    received_bytes: np.ndarray  # [ipus, tiles], from other tiles or from off the chip, in this superstep
    held_bytes: np.ndarray  # [ipus, tiles], in the blocks that each tile now holds
    _stores: Mapping[str, Store]

    def blocks(self, ipu: int, tile: int) -> dict[str, Any]:
        """The block of each tensor that a tile holds, by name. Padding reads as zero."""
        if not (0 <= ipu < len(self.held_bytes) and 0 <= tile < self.held_bytes.shape[1]):
            ipus, tiles = self.held_bytes.shape
            raise IndexError(f"there is no tile {tile} on IPU {ipu}: the system has {ipus} x {tiles} tiles")
        return {
            name: _block(store, int(row))
            for name, store in self._stores.items()
            if store.site == (ipu,)
            for row in np.flatnonzero(store.addresses == tile)
        }

    def __repr__(self) -> str:
        return f"<State after {self.name}: a tile received up to {self.received_bytes.max():,} bytes>"


def emulate(program: Program, inputs: Sequence[Any], mode: Mode) -> Iterator[State]:
    """The supersteps of a loop's body come once for each trip, and then the loop's own."""
    yield from _Emulator().program(program, inputs, mode, {}, "")


class _Emulator:
    def __init__(self) -> None:
        # By the id of a superstep, which is the same on each trip of a loop.
        self._compiled: dict[int, Any] = {}
        self._received: dict[int, np.ndarray] = {}

    def program(
        self, program: Program, inputs: Sequence[Any], mode: Mode, outer: Mapping[str, Store], path: str
    ) -> Generator[State, None, Chip]:
        chip = Chip(program, initial_stores(program, inputs), mode)
        names = {value: value.name or f"input {path}{i}" for i, value in enumerate(chip.stores)}
        last_reads = {root: i for i, step in enumerate(program.supersteps) for root in _roots(program, step)}
        lasting = {root for value in program.graph.outputs for root in program.views.roots(value)}
        lasting |= chip.stores.keys() - program.donated

        def visible() -> dict[str, Store]:
            shown = dict(outer)
            seen = {id(store.blocks) for store in outer.values()}
            for value, store in chip.stores.items():
                if (
                    isinstance(store, Store)
                    and id(store.blocks) not in seen
                    and value not in program.external
                ):
                    shown[_unused(names[value], shown)] = store
            return shown

        def forget(values: Sequence[Value], number: int) -> None:
            for value in values:
                if value not in lasting and last_reads.get(value, -1) <= number:
                    chip.stores.pop(value, None)

        for number, step in enumerate(program.supersteps):
            if id(step) not in self._received:
                self._received[id(step)] = _received_bytes(program, step, chip.stores)
            if step.bodies:
                operands = chip.control_operands(step)
                carried = [step.operands[place] for place in wiring(step.nodes[0]).carried]
                forget([value for value in carried if step.operands.count(value) == 1], number)
                results = yield from self._control(step, operands, mode, visible(), f"{path}{number}.")
                chip.stores.update(zip(step.results, chip.control_results(step, results)))
            else:
                chip.stores.update(zip(step.results, self._run(program, step, chip.stores, mode)))
            names.update((value, f"{step.name} {path}{number}") for value in step.results)
            forget(list(chip.stores), number)
            stores = visible()
            yield State(step.name, self._received[id(step)], _held_bytes(program, stores), stores)
        return chip

    def _run(self, program: Program, step: Superstep, stores: Mapping[Value, Any], mode: Mode) -> list[Any]:
        roots = _roots(program, step)

        def run(operands: list[Any], seed: jax.Array | None) -> list[Any]:
            own_mode = mode._replace(rounding=mode.rounding._replace(seed=seed))
            chip = Chip(program, dict(zip(roots, operands)), own_mode)
            chip.run(step)
            return [chip.stores[value] for value in step.results]

        compiled = self._compiled.setdefault(id(step), jax.jit(run))
        return compiled([stores[root] for root in roots], mode.rounding.seed)

    def _control(
        self, step: Superstep, operands: list[Any], mode: Mode, outer: Mapping[str, Store], path: str
    ) -> Generator[State, None, list[Any]]:
        node, wires = step.nodes[0], wiring(step.nodes[0])

        def run_body(number: int, trip: int | None, changing: list[Any]) -> Generator[State, None, list[Any]]:
            fixed = [operands[place] for place in wires.operands[number] if place < wires.carried.start]
            body_mode = mode.fold(None if trip is None else jnp.uint32(trip))
            chip = yield from self.program(step.bodies[number], [*fixed, *changing], body_mode, outer, path)
            return chip.body_outputs(step, number)

        if node.name == "cond":
            return (
                yield from run_body(int(np.clip(operands[0], 0, len(step.bodies) - 1)), None, operands[1:])
            )
        carry = [operands[place] for place in wires.carried]
        if node.name == "while":
            for trip in itertools.count():
                (is_going,) = yield from run_body(0, trip, carry)
                if not is_going:
                    break
                carry = yield from run_body(1, trip, carry)
            return carry
        rows = {}
        for trip, row in enumerate(range(wires.trips)[:: -1 if node.params["reverse"] else 1]):
            results = yield from run_body(
                0, trip, [*carry, *(operands[place][row] for place in wires.sliced)]
            )
            carry, rows[row] = results[: len(carry)], results[len(carry) :]
        stacks = [
            jnp.stack([rows[row][i] for row in sorted(rows)]) if rows else jnp.zeros(value.shape, value.dtype)
            for i, value in enumerate(step.results[len(carry) :])
        ]
        return [*carry, *stacks]


def _roots(program: Program, step: Superstep) -> list[Value]:
    return list(dict.fromkeys(root for value in step.operands for root in program.views.roots(value)))


def _unused(name: str, taken: Mapping[str, Any]) -> str:
    candidates = itertools.chain([name], (f"{name} ({count})" for count in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in taken)


def _held_bytes(program: Program, stores: Mapping[str, Store]) -> np.ndarray:
    system = program.target.system
    held = np.zeros((system.ipus, system.tiles), np.int64)
    for store in stores.values():
        held[store.site[0], store.addresses] += (
            math.prod(store.blocks.shape[1:]) * store.blocks.dtype.itemsize
        )
    return held


def _block(store: Store, row: int) -> Any:
    block = store.blocks[row]
    starts = positions(store.layout.counts)[:, row] * block.shape
    if jnp.issubdtype(block.dtype, jax.dtypes.prng_key):
        block = jax.random.key_data(block)
    block = np.array(block)
    for axis, (start, size) in enumerate(zip(starts, store.shape)):
        block[(slice(None),) * axis + (slice(max(size - start, 0), None),)] = 0
    return block


def _received_bytes(program: Program, step: Superstep, stores: Mapping[Value, Any]) -> np.ndarray:
    system = program.target.system
    received = np.zeros((system.ipus, system.tiles), np.int64)
    for exchange in step.exchanges:
        if not is_stored(exchange.value) or exchange.kind is Kind.LOCAL:
            continue
        if isinstance(exchange.target, Held) and exchange.target.site == OFF_CHIP:
            continue
        site = exchange.target.site if isinstance(exchange.target, Held) else step.site
        if step.rule and exchange.phase is Phase.OUT:
            received[site[0]] += _sent_from_kernel(program, step, exchange)
        elif isinstance(exchange.source, Held):
            received[site[0]] += _sent_from_memory(program, step, exchange, exchange.source, site, stores)
    return received


class _Numbered(Fabric):
    """A fabric whose elements are their own numbers. 0 is padding, or a literal that every tile has."""

    def __init__(self, program: Program, source: Held, site: Site, stores: Mapping[Value, Any]) -> None:
        numbered: dict[Value, Any] = {}
        owners, itemsizes = [np.full(1, _NOWHERE)], [np.zeros(1, int)]
        for value in source.values:
            store = stores[value]
            shape = store.blocks.shape if isinstance(store, Store) else value.shape
            numbers = sum(map(len, owners)) + jnp.arange(math.prod(shape), dtype=jnp.int32).reshape(shape)
            numbered[value] = (
                dataclasses.replace(store, blocks=numbers) if isinstance(store, Store) else numbers
            )
            is_here = isinstance(store, Store) and store.site == site
            owners.append(
                np.repeat(store.addresses, numbers[0].size) if is_here else np.full(numbers.size, _NOWHERE)
            )
            itemsizes.append(np.full(numbers.size, value.itemsize))
        super().__init__(program, numbered)
        self.owners = np.concatenate(owners)
        self.itemsizes = np.concatenate(itemsizes)

    def literal(self, value: Value) -> Any:
        return np.int32(0)

    def view(self, node: Node, operands: list[Any]) -> list[Any]:
        if node.name not in ("bitcast_convert_type", "empty", "empty2", "random_unwrap", "random_wrap"):
            return node.apply(*operands)
        # Their elements change width, so one number stands for all the parts of an element.
        shape = node.outputs[0].shape
        numbers = jnp.asarray(operands[0] if operands else 0)
        if jnp.ndim(numbers) > len(shape):
            return [numbers[..., 0]]
        return [jnp.broadcast_to(jnp.expand_dims(numbers, range(jnp.ndim(numbers), len(shape))), shape)]


def _sent_from_memory(
    program: Program,
    step: Superstep,
    exchange: Exchange,
    source: Held,
    site: Site,
    stores: Mapping[Value, Any],
) -> np.ndarray:
    """The bytes that each tile receives. An element that a broadcast repeats in a block arrives once."""
    tiles = program.target.tiles(site)
    value = exchange.value if exchange.phase is not Phase.BETWEEN or step.bodies else step.operands[0]
    is_selected = step.nodes[0].channel and len(step.operands) > 1
    is_made_here = is_selected or exchange.phase is Phase.OUT or not stores.keys() >= set(source.values)
    if is_made_here:  # rows that a copy selects, or that a body makes: all of them come from elsewhere
        value, source = exchange.value, Held.off_chip(exchange.value)
        stores = {value: None}
    fabric = _Numbered(program, source, site, stores)
    numbers = fabric.stores[value] if is_made_here else fabric.read(value, source)
    if isinstance(exchange.target, Footprint):
        blocks = scattered(numbers, exchange.target)
        receivers = split_addresses(exchange.target.split, tiles) % tiles
    else:
        store = fabric.write(exchange.value, numbers, exchange.target)
        blocks, receivers = store.blocks, store.addresses
    arrived = np.sort(np.asarray(blocks).reshape(len(receivers), -1))
    is_new = np.diff(arrived, prepend=0) > 0
    is_foreign = fabric.owners[arrived] != receivers[:, None]
    sizes = np.where(fabric.itemsizes[arrived] > 0, np.maximum(fabric.itemsizes[arrived], value.itemsize), 0)
    return np.bincount(receivers, (sizes * (is_new & is_foreign)).sum(1), tiles).astype(np.int64)


def _sent_from_kernel(program: Program, step: Superstep, exchange: Exchange) -> np.ndarray:
    """The same for a result. Each partial result carries the number of the tile that has it, from 1 up."""
    assert step.rule is not None
    tiles, (split, tensor) = program.target.tiles(step.site), exchange.footprint
    block = tensor.block_shape(split.counts)
    senders = 1 + split_addresses(step.split, tiles) % tiles
    computed = jnp.broadcast_to(
        senders.astype(np.int32).reshape(-1, *(1,) * len(block)), (len(senders), *block)
    )
    received = np.zeros(tiles + 1, np.int64)

    def count(sent: Any, receivers: Any) -> None:
        sent, receivers = np.broadcast_arrays(sent, receivers)
        received[:] += np.bincount(receivers[(sent != receivers) & (sent > 0)], minlength=tiles + 1)

    def join(partials: jax.Array, sharing: Shape) -> jax.Array:
        """Each element goes to one of its group's tiles, which have been dealt the elements in turn."""
        element = np.arange(math.prod(block)).reshape(block) // math.prod(sharing[:-1]) % sharing[-1]
        holder = np.take_along_axis(np.asarray(partials), np.broadcast_to(element, partials.shape)[:1], 0)
        count(partials, holder)
        return jnp.asarray(holder[0])

    arrived = Fabric(program, {}).send(exchange, computed, step.split, tiles, join)
    count(arrived.blocks, 1 + arrived.addresses.reshape(-1, *(1,) * len(arrived.shape)))
    is_partial = exchange.kind is Kind.REDUCE_SCATTER
    return received[1:] * (step.rule.partial_itemsize(exchange.place) if is_partial else tensor.itemsize)
