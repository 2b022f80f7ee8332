"""Count a superstep's work and temporary bytes from its rule and its exchanges, and nothing else."""

import collections
import functools
from collections.abc import Sequence

from ipujax import ops
from ipujax.graph.control import wiring
from ipujax.graph.ir import Placement, Shape
from ipujax.graph.mesh import ipus_along
from ipujax.hardware import System, topology
from ipujax.plan import routes
from ipujax.plan.tiles.cost import Cost, Flows, Inflow, Outflow, kernel_cost
from ipujax.plan.tiles.exchanges import Direction, Exchange, Footprint, Held, Kind, Level, stored_bytes
from ipujax.plan.tiles.layout import Split, block_bytes, block_elements
from ipujax.plan.tiles.program import Superstep
from ipujax.plan.tiles.target import Budget, Target
from ipujax.timing import Work, ceil_div

_SLOTS_TO_ADD_A_BYTE = 3 / 8  # two loads and a store for 64 bits


def priced(step: Superstep, target: Target) -> Superstep:
    """Return a superstep with its work and its temporary bytes filled in."""
    work, temporary_bytes = cost_of(step, target)
    return step._replace(work=work, temporary_bytes=temporary_bytes)


def cost_of(step: Superstep, target: Target) -> Cost:
    """Count the cost of a kernel, a loop, a collective or a transfer."""
    if step.rule:
        split = step.split  # where its tiles are costs nothing
        moves = tuple(map(_move, step.exchanges))
        pool = target.tiles(step.placement), target.pooled_ipus(step.placement), target.spanned_ipus
        return _kernel_cost(step.rule, split.parallel, split.serial_splits, moves, target.system, *pool)
    if step.bodies:
        return Cost(Work() if step.is_call else _control_work(step), 0)
    if step.nodes and step.nodes[0].channel in (Level.SHARDS, Level.REPLICAS):
        return _collective_cost(step.exchanges[0], step, target)
    is_callback = bool(step.nodes) and ops.traits(step.nodes[0]).is_callback
    return Cost(_transfer_work(step, target).plus(Work(host_round_trips=int(is_callback))), 0)


# All that a kernel's cost needs of an exchange, so equal kernels are priced once: its kind, direction and
# position, and then its size: the bytes that it streams or can send, or the elements of a stored block.
_Move = tuple[Kind, Direction, int, int]


def _move(exchange: Exchange) -> _Move:
    kind, level, direction, position, value, source, target, _ = exchange
    size = 0
    if level is Level.STREAMING:
        size = value.nbytes
    elif isinstance(source, Held):
        size = stored_bytes(value, source)
    elif isinstance(target, Held) and (layout := target.layouts[0]):
        size = block_elements(value.shape, layout.counts)
    return kind, direction, position, size


@functools.lru_cache(2**14)
def _kernel_cost(
    rule: ops.Rule,
    parallel: Shape,
    serial_splits: Shape,
    moves: Sequence[_Move],
    system: System,
    tiles: int,
    ipus: int,
    spanned_ipus: int,
) -> Cost:
    """Count a kernel's cost among so many `tiles`, which so many `ipus` have pooled."""
    split = Split(parallel, serial_splits, ())
    work, temporary_bytes = kernel_cost(rule, split, _flows(moves), Budget(system, tiles, 0))
    work = Work._make(map(float, work))
    if work.exchanges and ipus > 1 and split.tiles > 1:
        work = work.plus(
            routes.across_pool(system, _bytes_laid_out_anew(rule, split, moves) / ipus, spanned_ipus)
        )
    for kind, _, _, size_bytes in moves:
        if kind is Kind.COPY:
            own_bytes = size_bytes / ipus
            work = work.plus(
                Work(own_streaming_bytes=own_bytes, streaming_bytes=own_bytes, streaming_copies=split.serial)
            )
    return Cost(work, int(temporary_bytes))


def _flows(moves: Sequence[_Move]) -> Flows:
    inflows = []
    outflows = []
    is_coupled = False
    for kind, direction, position, size in moves:
        crossing_size = 0 if kind in (Kind.LOCAL, Kind.COPY) else size
        if direction is Direction.IN:
            inflows.append(Inflow(position, crossing_size))
        elif direction is Direction.OUT:
            outflows.append(Outflow(position, crossing_size))
        else:
            is_coupled = True
    return Flows(tuple(inflows), tuple(outflows), is_coupled)


def _bytes_laid_out_anew(rule: ops.Rule, split: Split, moves: Sequence[_Move]) -> int:
    """Return the bytes that cross the links too when several IPUs pool their tiles."""
    tensors = {Direction.IN: rule.operands, Direction.OUT: rule.results}
    moved = (
        tensors[direction][position]
        for kind, direction, position, _ in moves
        if kind is Kind.ALL_TO_ALL and direction in tensors
    )
    return split.tiles * sum(tensor.block_elements(split.counts) * tensor.itemsize for tensor in moved)


def _collective_cost(exchange: Exchange, step: Superstep, target: Target) -> Cost:
    """Count a ring that moves one fragment a round. Tiles keep one that arrives and one being added."""
    if exchange.level is Level.SHARDS:
        members = ipus_along(exchange.axes)
        last = max(
            (position for position, axis in enumerate(target.mesh) if axis in exchange.axes), default=0
        )
        apart_ipus = ipus_along(target.mesh[last + 1 :])
    else:
        members = target.replicas
        apart_ipus = target.ipus * target.mesh_ipus
    kind = exchange.kind
    whole_bytes = exchange.value.nbytes * (members if kind is Kind.REDUCE_SCATTER else 1)
    whole_bytes /= target.pooled_ipus(step.placement)
    rounds = {Kind.ALL_REDUCE: 2 * (members - 1), Kind.PERMUTE: 1}.get(kind, members - 1)
    fragment_bytes = whole_bytes if kind is Kind.PERMUTE else whole_bytes / members
    tile_bytes = ceil_div(fragment_bytes, target.system.tiles)
    added_bytes = (members - 1) * tile_bytes if kind in (Kind.ALL_REDUCE, Kind.REDUCE_SCATTER) else 0
    on_chip = Work(
        launches=1,
        vector_slots=added_bytes * _SLOTS_TO_ADD_A_BYTE,
        exchange_bytes=rounds * tile_bytes,
        exchanges=rounds,
    )
    # Round a ring both ways, a fragment for any one member goes a quarter of the way on average.
    legs = rounds * max(1, members / 4) if kind is Kind.ALL_TO_ALL else rounds
    if kind is not Kind.PERMUTE:
        legs /= topology.ring_directions(target.system, members, apart_ipus)
    links = routes.ring_rounds(target.system, members, apart_ipus, rounds, legs * fragment_bytes)
    return Cost(on_chip.plus(links), int(2 * tile_bytes))


def _control_work(step: Superstep) -> Work:
    """Count the work of a loop or a branch itself, without its bodies."""
    trips = wiring(step.nodes[0]).trips
    received_bytes = 0
    syncs: dict[Direction, int] = {}
    for exchange in step.exchanges:
        if exchange.kind is Kind.LOCAL:
            continue
        syncs[exchange.direction] = 1 if exchange.direction is Direction.IN else trips
        if isinstance(exchange.target, Footprint):  # every tile must learn the predicate
            received_bytes += trips * exchange.value.nbytes
        elif exchange.direction is Direction.IN:
            received_bytes += _block_bytes(exchange.target)
        else:  # each trip sends one row of a stack
            received_bytes += max(trips * _block_bytes(exchange.memories[0]), _block_bytes(exchange.target))
    return Work(launches=trips, exchange_bytes=received_bytes, exchanges=sum(syncs.values()))


def _block_bytes(held: Held) -> int:
    return sum(
        block_bytes(value, layout.counts) for value, layout in zip(held.values, held.layouts) if layout
    )


def _transfer_work(step: Superstep, target: Target) -> Work:
    """Like the vendor's software, merge what takes the same route between IPUs, so that it shares latency."""
    system = target.system
    work = Work()
    merged = collections.Counter[tuple[Kind, Placement, Placement]]()
    for exchange in step.exchanges:
        size_bytes = exchange.value.nbytes
        if exchange.kind is Kind.HOST_CALL:
            work = work.plus(Work(host_calls=1 / target.device_iterations))
        elif exchange.level is Level.HOST:
            work = work.plus(_host_copy(size_bytes, target))
        elif exchange.level is Level.STREAMING:
            copies = int(exchange.kind is Kind.COPY)
            if copies and step.nodes and ops.traits(step.nodes[0]).is_update:
                size_bytes = 0  # the table is overwritten in place, with the rows that its request brought
            own_bytes = size_bytes / target.pooled_ipus(step.placement)
            work = work.plus(
                Work(own_copied_bytes=own_bytes, streaming_bytes=own_bytes, streaming_copies=copies)
            )
        else:
            source, destination = exchange.memories
            merged[exchange.kind, source.placement, destination.placement] += size_bytes
    for (kind, source_placement, target_placement), size_bytes in merged.items():
        if kind is Kind.COPY:
            ends = source_placement[0], target_placement[0]
            work = work.plus(routes.link_copy(system, *ends, size_bytes, target.ipus, target.mesh_ipus))
        else:
            # An all-reduce is a reduce-scatter and an all-gather, of all its tensors as one. Tensors that
            # stay sharded are each padded and cut on their own, and PopART does not merge their collectives.
            passes, collectives = (2, 1) if kind is Kind.ALL_REDUCE else (1, len(step.exchanges))
            ring = routes.ring_pass(
                system, target.replicas, target.ipus, size_bytes, target.mesh_ipus, collectives
            )
            work = work.plus(ring.times(passes))
    return work


def _host_copy(size_bytes: int, target: Target) -> Work:
    """Count a copy with the host. Any I/O tiles make it, and the other tiles fetch from them."""
    work = Work(host_bytes=size_bytes, host_server_bytes=size_bytes * target.replicas * target.mesh_ipus)
    if io_tiles := target.system.io_tiles:
        work = work.plus(Work(io_tile_bytes=size_bytes, exchange_bytes=size_bytes / io_tiles, exchanges=1))
    return work
