"""Count what each tile receives in a superstep.

Every element is given a number, and the numbers take the same exchanges as the data. Where one
arrives, it tells which tile it came from.
"""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.graph.control import is_cond
from ipujax.graph.ir import OFF_CHIP, Node, Placement, Shape, Value
from ipujax.ops.views import reinterprets
from ipujax.plan.tiles.exchanges import Direction, Exchange, Footprint, Held, Kind, Level
from ipujax.plan.tiles.program import Program, Superstep
from ipujax.runtime.strict.fabric import Fabric, Inbox, distributed
from ipujax.runtime.strict.stores import Store, is_stored, split_addresses


def received_bytes(program: Program, step: Superstep, stores: Mapping[Value, Any]) -> np.ndarray:
    """Return the bytes that reach `[ipus, tiles]`, from the stores as they are before the superstep."""
    system = program.target.system
    received = np.zeros((system.ipus, system.tiles), np.int64)
    for exchange in step.exchanges:
        placement = exchange.target.placement if isinstance(exchange.target, Held) else step.placement
        if placement == OFF_CHIP or exchange.kind is Kind.LOCAL or not is_stored(exchange.value):
            continue
        if isinstance(exchange.source, Held):
            origin = _origin(step, exchange, exchange.source, stores)
            received[placement[0]] += _from_memory(program, exchange, origin, placement)
        elif exchange.direction is Direction.OUT:
            received[placement[0]] += _from_kernel(program, step, exchange)
    return received


class _Origin(NamedTuple):
    """An origin holds what an exchange reads."""

    value: Value
    source: Held
    stores: Mapping[Value, Any]


def _origin(step: Superstep, exchange: Exchange, source: Held, stores: Mapping[Value, Any]) -> _Origin:
    value = exchange.value
    is_copy = step.nodes[0].channel not in (None, Level.SHARDS) and len(step.operands) == 1
    if is_copy:  # its exchange is named for what it makes
        return _Origin(step.operands[0], source, stores)
    is_predicate = is_cond(step.nodes[0]) and exchange.direction is Direction.BETWEEN
    if exchange.direction is Direction.IN or is_predicate:
        return _Origin(value, source, stores)
    # Rows that a copy selects, or what a loop's body or the host makes: all of it comes from elsewhere.
    return _Origin(value.another(), Held.off_chip(value), {})


class _Numbered(Fabric):
    """This fabric's elements are their own numbers. 0 is padding, or a literal that every tile has."""

    def literal(self, value: Value) -> Any:
        return np.int32(0)

    def view(self, node: Node, operands: list[Any]) -> list[Any]:
        if not reinterprets(node):
            return node.apply(*operands)
        # One number stands for all the parts of an element.
        shape = node.outputs[0].shape
        numbers = jnp.asarray(operands[0] if operands else 0)
        if numbers.ndim > len(shape):
            return [numbers[..., 0]]
        return [jnp.broadcast_to(jnp.expand_dims(numbers, range(numbers.ndim, len(shape))), shape)]


def _from_memory(program: Program, exchange: Exchange, origin: _Origin, placement: Placement) -> np.ndarray:
    """Return the bytes that each tile receives. What a broadcast repeats in a block arrives once."""
    tiles = program.target.tiles(placement)
    # By number: the tile that has the element, or `tiles` for none here; and its bytes.
    owners = [np.full(1, tiles)]
    sizes = [np.zeros(1, int)]
    numbered: dict[Value, Any] = {}
    for value in origin.source.values:
        store = origin.stores.get(value)
        shape = store.blocks.shape if isinstance(store, Store) else value.shape
        numbers = sum(map(len, owners)) + np.arange(math.prod(shape), dtype=np.int32).reshape(shape)
        numbered[value] = dataclasses.replace(store, blocks=numbers) if isinstance(store, Store) else numbers
        if isinstance(store, Store) and store.placement == placement:
            owners.append(np.repeat(store.addresses, numbers[0].size))
        else:
            owners.append(np.full(numbers.size, tiles))
        sizes.append(np.full(numbers.size, max(value.itemsize, origin.value.itemsize)))

    @jax.jit  # one compilation is quicker than one for each of its operations
    def route(held: list[Any]) -> tuple[Inbox, Any]:
        fabric = _Numbered(program, dict(zip(numbered, held)))
        numbers = fabric.read(origin.value, origin.source) if origin.stores else held[0]
        if isinstance(exchange.target, Footprint):
            receivers = split_addresses(exchange.target.split, tiles) % tiles
            return distributed(numbers, exchange.target), receivers
        store = fabric.write(exchange.value, numbers, exchange.target)
        return Inbox(store.blocks, np.arange(len(store.blocks))), store.addresses

    inbox, receivers = jax.device_get(route(list(numbered.values())))
    arrived = np.sort(inbox.blocks.reshape(len(inbox.blocks), -1))
    weights = np.where(np.diff(arrived, prepend=0) > 0, np.concatenate(sizes)[arrived], 0)
    cells = np.arange(len(arrived))[:, None] * (tiles + 1) + np.concatenate(owners)[arrived]
    by_owner = np.bincount(cells.ravel(), weights.ravel(), len(arrived) * (tiles + 1)).reshape(-1, tiles + 1)
    foreign_bytes = by_owner.sum(1)[inbox.rows] - by_owner[inbox.rows, receivers]
    return np.bincount(receivers, foreign_bytes, tiles).astype(np.int64)


def _from_kernel(program: Program, step: Superstep, exchange: Exchange) -> np.ndarray:
    """Return the bytes of a result that each tile receives. Each part carries its tile, from 1 up."""
    assert step.rule is not None
    tiles = program.target.tiles(step.placement)
    split, tensor = exchange.footprint
    block = tensor.block_shape(split.counts)
    senders = (1 + split_addresses(step.split, tiles) % tiles).astype(np.int32)
    computed = np.broadcast_to(senders.reshape(-1, *(1,) * len(block)), (len(senders), *block))
    received = np.zeros(tiles + 1, np.int64)

    def count(sent: Any, receivers: Any) -> None:
        sent, receivers = np.broadcast_arrays(sent, receivers)
        received[:] += np.bincount(receivers[(sent != receivers) & (sent > 0)], minlength=tiles + 1)

    def join(partials: jax.Array, sharing: Shape) -> np.ndarray:
        """Send each element to one of its group's tiles, which take the elements in turn."""
        member = np.arange(math.prod(block)).reshape(block) // math.prod(sharing[:-1]) % sharing[-1]
        holders = np.take_along_axis(np.asarray(partials), np.broadcast_to(member, partials.shape)[:1], 0)
        count(partials, holders)
        return holders[0]

    arrived = Fabric(program, {}).send(exchange, computed, step.split, tiles, join)
    count(arrived.blocks, 1 + arrived.addresses.reshape(-1, *(1,) * len(arrived.shape)))
    is_partial = exchange.kind is Kind.REDUCE_SCATTER
    return received[1:] * (step.rule.partial_itemsize(exchange.position) if is_partial else tensor.itemsize)
