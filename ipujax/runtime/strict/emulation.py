"""Run a program strictly, one superstep at a time, and show the tiles after each.

Every array here has a leading dimension for each axis of the mesh, if there is one.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.graph.control import is_cond, is_while, wiring
from ipujax.graph.ir import Value
from ipujax.graph.mesh import Axes
from ipujax.plan import Plan
from ipujax.plan.tiles.program import Program, Superstep
from ipujax.runtime import shards
from ipujax.runtime.mode import Mode
from ipujax.runtime.program import call_inputs
from ipujax.runtime.strict.receipts import received_bytes
from ipujax.runtime.strict.stores import Store, positions
from ipujax.runtime.strict.supersteps import Chip, initial_stores


@dataclasses.dataclass(frozen=True, repr=False)
class ChipState:
    """This shows the tiles after one superstep."""

    name: str  # the superstep's
    received_bytes: np.ndarray  # [ipus, tiles], from other tiles or from off the chip, in this superstep
    held_bytes: np.ndarray  # [ipus, tiles], in the blocks that each tile now holds
    _stores: Mapping[str, Store]
    _mesh: Axes

    def blocks(self, ipu: int, tile: int) -> dict[str, Any]:
        """Return the block of each tensor that a tile holds, by name. Padding reads as zero."""
        if not (0 <= ipu < len(self.held_bytes) and 0 <= tile < self.held_bytes.shape[1]):
            ipus, tiles = self.held_bytes.shape
            raise IndexError(f"there is no tile {tile} on IPU {ipu}: the system has {ipus} x {tiles} tiles")
        sizes = [axis.size for axis in self._mesh]
        stage_ipu, *position = np.unravel_index(ipu, (len(self.held_bytes), *sizes))
        return {
            name: _block(_of_ipu(store, position), int(row))
            for name, store in self._stores.items()
            if store.placement == (stage_ipu,)
            for row in np.flatnonzero(store.addresses == tile)
        }

    def __repr__(self) -> str:
        return f"<State after {self.name}: a tile received up to {self.received_bytes.max():,} bytes>"


def emulate(plan: Plan, operands: Sequence[Any], mode: Mode) -> Iterator[ChipState]:
    """Yield the state after each superstep. A loop's own comes after those of all its trips."""
    (section,) = plan.sections
    meshing = plan.meshing
    load = shards.on_each(meshing.mesh, lambda: call_inputs(section, shards.shards(operands, meshing.inputs)))
    yield from _Emulator(meshing.mesh).program(section.program, load(), mode, {}, "")


class _Emulator:
    def __init__(self, mesh: Axes) -> None:
        self._mesh = mesh
        # By the id of a superstep, which is the same on each trip of a loop.
        self._compiled: dict[int, Any] = {}
        self._received: dict[int, np.ndarray] = {}

    def program(
        self, program: Program, inputs: Sequence[Any], mode: Mode, outer: Mapping[str, Store], path: str
    ) -> Generator[ChipState, None, Chip]:
        chip = Chip(program, self._initial_stores(program, inputs), mode)
        names = {value: value.name or f"given {path}{i}" for i, value in enumerate(chip.stores)}
        last_reads = {root: i for i, step in enumerate(program.supersteps) for root in _roots(program, step)}
        lasting = set(program.views.all_roots(program.graph.outputs))
        lasting |= chip.stores.keys() - program.donated

        def visible() -> dict[str, Store]:
            shown = dict(outer)
            seen = {id(store.blocks) for store in outer.values()}
            for value, store in chip.stores.items():
                is_new = isinstance(store, Store) and id(store.blocks) not in seen
                if is_new and value not in program.external:
                    shown[_unused(names[value], shown)] = store
            return shown

        def forget(values: Sequence[Value], number: int) -> None:
            for value in values:
                if value not in lasting and last_reads.get(value, -1) <= number:
                    chip.stores.pop(value, None)

        for number, step in enumerate(program.supersteps):
            if id(step) not in self._received:
                stores = {value: self._first(chip.stores[value]) for value in _roots(program, step)}
                self._received[id(step)] = self._on_every_ipu(received_bytes(program, step, stores))
            if step.bodies:
                operands = self._on_each(chip, Chip.control_operands, step)
                carried = [step.operands[position] for position in wiring(step.nodes[0]).carried]
                forget([value for value in carried if step.operands.count(value) == 1], number)
                results = yield from self._control(step, operands, mode, visible(), f"{path}{number}.")
                stored = self._on_each(chip, Chip.control_results, step, results)
                chip.stores.update(zip(step.results, stored))
            else:
                chip.stores.update(zip(step.results, self._run(program, step, chip.stores, mode)))
            names.update((value, f"{step.name} {path}{number}") for value in step.results)
            forget(list(chip.stores), number)
            stores = visible()
            held_bytes = self._on_every_ipu(_held_bytes(program, stores, len(self._mesh)))
            yield ChipState(step.name, self._received[id(step)], held_bytes, stores, self._mesh)
        return chip

    def _initial_stores(self, program: Program, inputs: Sequence[Any]) -> dict[Value, Any]:
        values: list[Value] = []

        def load(arrays: Sequence[Any]) -> list[Any]:
            stores = initial_stores(program, arrays)
            values.extend(stores)
            return list(stores.values())

        loaded = shards.on_each(self._mesh, load)(list(inputs))
        return dict(zip(values, loaded))

    def _on_each(self, chip: Chip, method: Callable[..., Any], step: Superstep, *arrays: Any) -> Any:
        """Call a chip's method on each IPU of the mesh."""

        def call(stores: list[Any], *own: Any) -> Any:
            return method(Chip(chip.program, dict(zip(chip.stores, stores)), chip.mode), step, *own)

        return shards.on_each(self._mesh, call)(list(chip.stores.values()), *arrays)

    def _first(self, held: Any) -> Any:
        return _of_ipu(held, [0] * len(self._mesh))

    def _on_every_ipu(self, rows: np.ndarray) -> np.ndarray:
        return rows[np.arange(len(rows)) // math.prod(axis.size for axis in self._mesh)]

    def _run(self, program: Program, step: Superstep, stores: Mapping[Value, Any], mode: Mode) -> list[Any]:
        roots = _roots(program, step)

        def run(operands: list[Any], seed: jax.Array | None) -> list[Any]:
            own_mode = mode._replace(rounding=mode.rounding._replace(seed=seed))
            chip = Chip(program, dict(zip(roots, operands)), own_mode)
            chip.run(step)
            return [chip.stores[value] for value in step.results]

        def run_apart(operands: list[Any], seed: jax.Array | None) -> list[Any]:
            return shards.on_each(self._mesh, lambda own: run(own, seed))(operands)

        compiled = self._compiled.setdefault(id(step), jax.jit(run_apart))
        return compiled([stores[root] for root in roots], mode.rounding.seed)

    def _control(
        self, step: Superstep, operands: list[Any], mode: Mode, outer: Mapping[str, Store], path: str
    ) -> Generator[ChipState, None, list[Any]]:
        node = step.nodes[0]
        wires = wiring(node)

        def run_body(
            number: int, trip: int | None, changing: list[Any]
        ) -> Generator[ChipState, None, list[Any]]:
            fixed = [
                operands[position] for position in wires.operands[number] if position < wires.carried.start
            ]
            body_mode = mode.fold(None if trip is None else jnp.uint32(trip))
            chip = yield from self.program(step.bodies[number], [*fixed, *changing], body_mode, outer, path)
            return self._on_each(chip, lambda own, _: own.body_outputs(step, number), step)

        if is_cond(node):
            branch = int(np.clip(self._first(operands[0]), 0, len(step.bodies) - 1))
            return (yield from run_body(branch, None, operands[1:]))
        carry = [operands[position] for position in wires.carried]
        if is_while(node):
            for trip in itertools.count():
                (is_going,) = yield from run_body(0, trip, carry)
                if not self._first(is_going):
                    break
                carry = yield from run_body(1, trip, carry)
            return carry
        rows = {}
        sizes = [axis.size for axis in self._mesh]
        every_ipu = (slice(None),) * len(sizes)
        for trip, row in enumerate(range(wires.trips)[:: -1 if node.params["reverse"] else 1]):
            sliced = (operands[position][*every_ipu, row] for position in wires.sliced)
            results = yield from run_body(0, trip, [*carry, *sliced])
            carry, rows[row] = results[: len(carry)], results[len(carry) :]
        stacks = [
            jnp.stack([rows[row][i] for row in sorted(rows)], len(sizes))
            if rows
            else jnp.zeros((*sizes, *value.shape), value.dtype)
            for i, value in enumerate(step.results[len(carry) :])
        ]
        return [*carry, *stacks]


def _of_ipu(held: Any, position: Sequence[Any]) -> Any:
    return jax.tree.map(lambda x: x[tuple(position)], held) if position else held


def _roots(program: Program, step: Superstep) -> list[Value]:
    return list(dict.fromkeys(program.views.all_roots(step.operands)))


def _unused(name: str, taken: Mapping[str, Any]) -> str:
    candidates = itertools.chain([name], (f"{name} ({count})" for count in itertools.count(2)))
    return next(candidate for candidate in candidates if candidate not in taken)


def _held_bytes(program: Program, stores: Mapping[str, Store], mesh_rank: int) -> np.ndarray:
    system = program.target.system
    held = np.zeros((system.ipus, system.tiles), np.int64)
    for store in stores.values():
        block_bytes = math.prod(store.blocks.shape[mesh_rank + 1 :]) * store.blocks.dtype.itemsize
        held[store.placement[0], store.addresses] += block_bytes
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
