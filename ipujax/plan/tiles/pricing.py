"""A superstep's work and temporary bytes, counted from its rule and its exchanges and nothing else."""

import collections
import functools
from collections.abc import Sequence

from ipujax import ops
from ipujax.graph.control import wiring
from ipujax.graph.ir import Shape, Site
from ipujax.graph.mesh import ipus_along
from ipujax.hardware import System
from ipujax.plan import routes
from ipujax.plan.tiles.cost import Cost, Flows, Inflow, Outflow, kernel_cost
from ipujax.plan.tiles.exchanges import Exchange, Footprint, Held, Kind, Level, Phase, stored_bytes
from ipujax.plan.tiles.layout import Split, block_bytes, block_elements
from ipujax.plan.tiles.program import Superstep
from ipujax.plan.tiles.target import Room, Target
from ipujax.timing import Work, ceil_div

_SLOTS_TO_ADD_A_BYTE = 3 / 8  # two loads and a store for 64 bits


def priced(step: Superstep, target: Target) -> Superstep:
    work, temporary_bytes = cost_of(step, target)
    return step._replace(work=work, temporary_bytes=temporary_bytes)


def cost_of(step: Superstep, target: Target) -> Cost:
    if step.rule:
        split = step.split  # where its tiles are costs nothing
        flows = _flows(step.exchanges)
        cost = _kernel_cost(
            step.rule, split.parallel, split.turns, flows, target.system, target.tiles(step.site)
        )
        if cost.work.exchanges and target.pooled_ipus(step.site) > 1 and split.tiles > 1:
            cost = cost.plus(_across_pool(step, target))
    elif step.bodies:
        cost = Cost(_control_work(step), 0)
    elif step.nodes and step.nodes[0].channel in (Level.SHARDS, Level.REPLICAS):
        return _collective_cost(step.exchanges[0], step, target)
    elif step.nodes and step.nodes[0].name in ops.CALLBACKS:
        cost = Cost(Work(host_round_trips=1), 0)
    else:
        cost = Cost(Work(), 0)
    if far := [exchange for exchange in step.exchanges if exchange.level is not Level.TILES]:
        cost = cost.plus(_far_work(far, step, target))
    return cost


@functools.lru_cache(2**14)
def _kernel_cost(
    rule: ops.Rule, parallel: Shape, turns: Shape, flows: Flows, system: System, tiles: int
) -> Cost:
    work, temporary_bytes = kernel_cost(rule, Split(parallel, turns, ()), flows, Room(system, tiles, 0))
    return Cost(Work._make(map(float, work)), int(temporary_bytes))


def _flows(exchanges: Sequence[Exchange]) -> Flows:
    inflows = []
    outflows = []
    is_coupled = False
    for exchange in exchanges:
        crosses = exchange.level is Level.TILES and exchange.kind is not Kind.LOCAL
        if exchange.phase is Phase.IN:
            inflows.append(Inflow(exchange.place, crosses * stored_bytes(exchange.value, exchange.held)))
        elif exchange.phase is Phase.OUT:
            layout = exchange.held.layouts[0]
            elements = block_elements(exchange.value.shape, layout.counts) if layout and crosses else 0
            outflows.append(Outflow(exchange.place, elements))
        else:
            is_coupled = True
    return Flows(tuple(inflows), tuple(outflows), is_coupled)


def _across_pool(step: Superstep, target: Target) -> Work:
    """When several IPUs pool their tiles, what is laid out anew crosses the links too."""
    ipus = target.pooled_ipus(step.site)
    moved = (exchange.footprint for exchange in step.exchanges if _lays_out_anew(exchange))
    tile_bytes = sum(tensor.block_elements(split.counts) * tensor.itemsize for split, tensor in moved)
    return routes.across_pool(target.system, ipus, tile_bytes * step.split.tiles / ipus)


def _lays_out_anew(exchange: Exchange) -> bool:
    return exchange.kind is Kind.ALL_TO_ALL and exchange.phase is not Phase.BETWEEN


def _collective_cost(exchange: Exchange, step: Superstep, target: Target) -> Cost:
    """A ring moves one fragment a round. Tiles keep two: one that arrives, and one that is being added."""
    if exchange.level is Level.SHARDS:
        members = ipus_along(exchange.axes)
        last = max((place for place, axis in enumerate(target.mesh) if axis in exchange.axes), default=0)
        apart_ipus = ipus_along(target.mesh[last + 1 :])
    else:
        members = target.replicas
        apart_ipus = target.ipus * target.mesh_ipus
    kind = exchange.kind
    whole_bytes = exchange.value.nbytes * (members if kind is Kind.REDUCE_SCATTER else 1)
    whole_bytes /= target.pooled_ipus(step.site)
    rounds = {Kind.ALL_REDUCE: 2 * (members - 1), Kind.PERMUTE: 1}.get(kind, members - 1)
    fragment_bytes = whole_bytes if kind is Kind.PERMUTE else whole_bytes / members
    tile_bytes = ceil_div(fragment_bytes, target.system.tiles)
    added_bytes = (members - 1) * tile_bytes * (kind in (Kind.ALL_REDUCE, Kind.REDUCE_SCATTER))
    on_chip = Work(
        launches=1,
        vector_slots=added_bytes * _SLOTS_TO_ADD_A_BYTE,
        exchange_bytes=rounds * tile_bytes,
        exchanges=rounds,
    )
    # Round a ring both ways, a fragment for any one member goes a quarter of the way on average.
    legs = rounds * max(1, members / 4) if kind is Kind.ALL_TO_ALL else rounds
    links = routes.ring_rounds(target.system, members, apart_ipus, rounds, legs * fragment_bytes)
    return Cost(on_chip.plus(links), int(2 * tile_bytes))


def _control_work(step: Superstep) -> Work:
    """Of a loop or a branch itself, without its bodies."""
    trips = wiring(step.nodes[0]).trips
    received_bytes = 0
    syncs: dict[Phase, int] = {}
    for exchange in step.exchanges:
        if exchange.kind is Kind.LOCAL:
            continue
        syncs[exchange.phase] = 1 if exchange.phase is Phase.IN else trips
        if isinstance(exchange.target, Footprint):  # every tile must learn the predicate
            received_bytes += trips * exchange.value.nbytes
        elif exchange.phase is Phase.IN:
            received_bytes += _block_bytes(exchange.target)
        else:  # each trip sends one row of a stack
            received_bytes += max(trips * _block_bytes(exchange.memories[0]), _block_bytes(exchange.target))
    return Work(launches=trips, exchange_bytes=received_bytes, exchanges=sum(syncs.values()))


def _block_bytes(held: Held) -> int:
    return sum(
        block_bytes(value, layout.counts) for value, layout in zip(held.values, held.layouts) if layout
    )


def _far_work(exchanges: Sequence[Exchange], step: Superstep, target: Target) -> Work:
    """Like the vendor's software, merge what takes the same route between IPUs, so that it shares latency."""
    system = target.system
    work = Work()
    merged = collections.Counter[tuple[Kind, Site, Site]]()
    for exchange in exchanges:
        size_bytes = exchange.value.nbytes
        if exchange.kind is Kind.CALL:
            work = work.plus(Work(host_calls=1))
        elif exchange.level is Level.HOST:
            work = work.plus(_host_copy(size_bytes, target))
        elif exchange.level is Level.STREAMING:
            copies = step.split.serial * (exchange.kind is Kind.COPY)
            own_bytes = size_bytes / target.pooled_ipus(step.site)
            own_leg = Work(own_streaming_bytes=own_bytes) if step.rule else Work(own_copied_bytes=own_bytes)
            work = work.plus(own_leg).plus(Work(streaming_bytes=own_bytes, streaming_copies=copies))
        else:
            source, destination = exchange.memories
            merged[exchange.kind, source.site, destination.site] += size_bytes
    for (kind, source_site, target_site), size_bytes in merged.items():
        if kind is Kind.COPY:
            work = work.plus(
                routes.link_copy(system, source_site[0], target_site[0], size_bytes, target.mesh_ipus)
            )
        else:
            passes = 2 if kind is Kind.ALL_REDUCE else 1
            ring = routes.ring_pass(system, target.replicas, target.ipus, size_bytes, target.mesh_ipus)
            work = work.plus(ring.times(passes))
    return work


def _host_copy(size_bytes: int, target: Target) -> Work:
    """I/O tiles take the bytes from the host, and the others fetch them from there."""
    work = Work(host_bytes=size_bytes, host_server_bytes=size_bytes * target.replicas * target.mesh_ipus)
    if io_tiles := target.system.io_tiles:
        work = work.plus(Work(io_tile_bytes=size_bytes, exchange_bytes=size_bytes / io_tiles, exchanges=1))
    return work
