"""Run a program strictly, one superstep at a time, and show the tiles after each."""

import dataclasses
import itertools
import math
from collections.abc import Generator, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.graph.control import wiring
from ipujax.graph.ir import Value
from ipujax.plan.tiles.program import Program, Superstep
from ipujax.runtime.mode import Mode
from ipujax.runtime.strict.receipts import received_bytes
from ipujax.runtime.strict.stores import Store, positions
from ipujax.runtime.strict.supersteps import Chip, initial_stores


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
        names = {value: value.name or f"given {path}{i}" for i, value in enumerate(chip.stores)}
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
                self._received[id(step)] = received_bytes(program, step, chip.stores)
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
        node = step.nodes[0]
        wires = wiring(step.nodes[0])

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
        block_bytes = math.prod(store.blocks.shape[1:]) * store.blocks.dtype.itemsize
        held[store.site[0], store.addresses] += block_bytes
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
