"""Split one operation over the tiles: the fewest cycles within a bound on temporary memory.

All candidates are costed at once in NumPy, by the formulas that later price the plan, and equal
operations share one cached search.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ipujax.hardware import System
from ipujax.ops import Rule
from ipujax.ops.reductions import column_slots
from ipujax.ops.rule import Group, Tensor, elements, lanes
from ipujax.plan.tiles.layout import Cuttings, Layout, Split, block_elements, cuttings, row_major, spread
from ipujax.timing import Count, Work, ceil_div, on_chip_cycles

_SERIAL_STEPS = (2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64, 128, 256)
_STAGE_DEPTHS = 16, 125  # a deeper reduction takes one more stage (PopLibs, poplin/ConvReducePlan.cpp)


class Room(NamedTuple):
    system: System
    tiles: int
    temporary_bytes: int


class Choice(NamedTuple):
    rule: Rule
    split: Split
    anchor: int | None  # the operand on whose tiles it runs, if any
    received: tuple[bool, ...]  # which operands have to be brought
    work: Work
    temporary_bytes: int
    cycles: float


@functools.lru_cache(2**14)
def choose(rule: Rule, held: tuple[Layout | None, ...], stored_bytes: tuple[int, ...], room: Room) -> Choice:
    """The best of staying where an operand lies and moving to the best split.

    `stored_bytes` bounds what a tile can receive of each operand: a broadcast has little behind it.
    """
    choices, seen = [], set()
    for index, (tensor, layout) in enumerate(zip(rule.operands, held) if rule.stays else ()):
        if layout is not None and layout not in seen and (split := _around(rule, tensor, layout)):
            seen.add(layout)
            received = tuple(at is None or at != split.layout(t) for t, at in zip(rule.operands, held))
            cuts = _group_cuts(rule, split)
            choices.append(_costed(rule, split, cuts, index, received, stored_bytes, room))
    return _best([*choices, _search(rule, stored_bytes, room)], room)


def _best(choices: Sequence[Choice], room: Room) -> Choice:
    """The fastest within the bound, or else the nearest to it."""
    return min(choices, key=lambda choice: (max(choice.temporary_bytes, room.temporary_bytes), choice.cycles))


def _around(rule: Rule, tensor: Tensor, layout: Layout) -> Split | None:
    """The split that reads an operand where it lies, if it is one of the operation's largest."""
    if math.prod(tensor.shape) < max(math.prod(other.shape) for other in (*rule.operands, *rule.results)):
        return None
    counts, strides = [1] * len(rule.sizes), [0] * len(rule.sizes)
    for factor, count, stride in zip(tensor.axes, layout.counts, layout.strides):
        if factor is not None:
            counts[factor], strides[factor] = count, stride
        elif count > 1:
            return None
    return Split(tuple(counts), tuple(strides), layout.tiles, 1, layout.first)


def _group_cuts(rule: Rule, split: Split) -> list[int]:
    return [elements(split.counts, group.factors) for group in rule.groups]


@functools.lru_cache(2**12)
def _search(rule: Rule, stored_bytes: tuple[int, ...], room: Room) -> Choice:
    everything, choices = (True,) * len(rule.operands), []
    if len(rule.groups) == 1:
        itemsize = max((tensor.itemsize for tensor in (*rule.operands, *rule.results)), default=1)
        tiles = spread(rule.sizes, itemsize, room.tiles).tiles
        for steps in (1, *_SERIAL_STEPS) if rule.groups[0].serial else (1,):
            counts, strides, _ = spread(rule.sizes, itemsize, room.tiles * steps)
            split = Split(counts, strides, tiles, ceil_div(math.prod(counts), tiles))
            choices.append(_costed(rule, split, [tiles], None, everything, stored_bytes, room))
            if choices[-1].temporary_bytes <= room.temporary_bytes:
                break
    else:
        found = [_best_split(variant, stored_bytes, room) for variant in rule.variants()]
        choices += (_costed(*best, None, everything, stored_bytes, room) for best in found)
    return _best(choices, room)


def _best_split(rule: Rule, stored_bytes: tuple[int, ...], room: Room) -> tuple[Rule, Split, list[int]]:
    cuts, ways = _parallel_candidates(rule, room.tiles)
    serial = np.ones_like(cuts[0])
    cycles, temporary = _estimate(rule, cuts, ways, serial, stored_bytes, room)
    if temporary[cycles.argmin()] > room.temporary_bytes and any(group.serial for group in rule.groups):
        cuts, ways, serial = _with_serial_steps(rule, cuts, ways, room.tiles)
        cycles, temporary = _estimate(rule, cuts, ways, serial, stored_bytes, room)
    # Like PopLibs, loosen a bound that cannot be met, and let the memory check have the last word.
    bound = room.temporary_bytes if temporary.min() <= room.temporary_bytes else 1.25 * temporary.min()
    best = np.where(temporary <= bound, cycles, np.inf).argmin()
    counts = [1] * len(rule.sizes)
    for group, way in zip(rule.groups, ways):
        for factor, count in zip(group.factors, way.counts[best].tolist()):
            counts[factor] = count
    parallel = [int(cut[best]) for cut in cuts]
    return (
        rule,
        Split(tuple(counts), row_major(tuple(counts)), math.prod(parallel), int(serial[best])),
        parallel,
    )


def _group_cuttings(rule: Rule, group: Group, most_blocks: int) -> Cuttings:
    """Those that shrink the block even after the kernel has rounded it up."""
    ways = cuttings(tuple(rule.sizes[factor] for factor in group.factors), most_blocks)
    grains = np.minimum.accumulate(ceil_div(ways.elements, group.grain))
    shrinks = np.diff(grains, prepend=grains[0] + 1) < 0
    # Blocks thinner than a grain waste the kernel's time, but may be the only ones that fit.
    return ways.take(np.flatnonzero(shrinks | ((grains == 1) & (ways.elements & (ways.elements - 1) == 0))))


def _parallel_candidates(rule: Rule, tiles: int) -> tuple[list[np.ndarray], list[Cuttings]]:
    """Every combination for the leading groups; the last takes all the tiles left, or a part of them."""
    used, chosen = np.ones(1, int), []
    for group in rule.groups[:-1]:
        ways = _group_cuttings(rule, group, tiles)
        kept, picks = np.nonzero(used[:, None] * ways.blocks <= tiles)
        used = used[kept] * ways.blocks[picks]
        chosen = [*(way.take(kept) for way in chosen), ways.take(picks)]
    ways = _group_cuttings(rule, rule.groups[-1], tiles)
    picks = ways.best_within(np.maximum(tiles // used[:, None] // np.array([1, 2, 8, 64]), 1))
    kept, columns = np.nonzero(np.diff(picks, prepend=-1))
    chosen = [*(way.take(kept) for way in chosen), ways.take(picks[kept, columns])]
    return [way.blocks for way in chosen], chosen


def _with_serial_steps(
    rule: Rule, cuts: list[np.ndarray], ways: list[Cuttings], tiles: int
) -> tuple[list[np.ndarray], list[Cuttings], np.ndarray]:
    """The candidates that keep most tiles busy, with one group or two also cut in time."""
    used = np.prod(cuts, 0)
    busy = np.flatnonzero(used >= 0.75 * used.max())
    groups = [
        g for g, group in enumerate(rule.groups) if group.serial and elements(rule.sizes, group.factors) > 1
    ]
    plans = [{}, *({g: steps} for g in groups for steps in _SERIAL_STEPS)]
    plans += [{g: steps, h: steps} for g in groups for h in groups if g < h for steps in (2, 4, 16)]
    plans += [dict.fromkeys(groups[-3:], steps) for steps in (4, 8, 16, 32)]
    index = np.tile(busy, len(plans))
    cuts, ways, serial = [cut[index] for cut in cuts], [way.take(index) for way in ways], np.ones_like(index)
    for g in groups:
        finer = _group_cuttings(rule, rule.groups[g], tiles * _SERIAL_STEPS[-1])
        steps = np.repeat([plan.get(g, 1) for plan in plans], len(busy))
        finer = finer.take(finer.best_within(cuts[g] * steps))
        more = finer.blocks > cuts[g] * (1 + (steps == 1) * finer.blocks)
        ways[g] = Cuttings(*(np.where(more, new.T, old.T).T for new, old in zip(finer, ways[g])))
        serial = serial * ceil_div(ways[g].blocks, cuts[g])
    return cuts, ways, serial


def _estimate(
    rule: Rule,
    cuts: Sequence[np.ndarray],
    ways: Sequence[Cuttings],
    serial: np.ndarray,
    stored_bytes: tuple[int, ...],
    room: Room,
) -> tuple[np.ndarray, np.ndarray]:
    counts = {
        f: way.counts[:, i] for group, way in zip(rule.groups, ways) for i, f in enumerate(group.factors)
    }

    def block_size(tensor: Tensor) -> Count:
        return math.prod(
            n if f is None else ceil_div(n, counts[f]) for n, f in zip(tensor.shape, tensor.axes)
        )

    buffers = [block_size(tensor) * tensor.itemsize for tensor in rule.operands]
    block = [way.elements for way in ways]
    work, temporary = _cost(
        rule, block, cuts, serial, buffers, stored_bytes, block_size(rule.results[0]), room
    )
    return on_chip_cycles(work, room.system), np.broadcast_to(temporary, serial.shape)


def _costed(
    rule: Rule,
    split: Split,
    cuts: list[int],
    anchor: int | None,
    received: tuple[bool, ...],
    stored_bytes: tuple[int, ...],
    room: Room,
) -> Choice:
    def block_size(tensor: Tensor) -> int:
        return block_elements(tensor.shape, tensor.counts(split.counts))

    sizes = tuple(map(ceil_div, rule.sizes, split.counts))
    block = [elements(sizes, group.factors) for group in rule.groups]
    buffers = [moves * block_size(tensor) * tensor.itemsize for moves, tensor in zip(received, rule.operands)]
    outputs = max(map(block_size, rule.results), default=0)
    work, temporary = _cost(rule, block, cuts, split.serial, buffers, stored_bytes, outputs, room)
    work = Work._make(map(float, work))
    return Choice(rule, split, anchor, received, work, int(temporary), on_chip_cycles(work, room.system))


def _cost(
    rule: Rule,
    block: Sequence[Count],
    cuts: Sequence[Count],
    serial: Count,
    buffer_bytes: Sequence[Count],
    stored_bytes: Sequence[int],
    outputs: Count,
    room: Room,
) -> tuple[Work, Count]:
    """One tile's work and temporary bytes: receive, compute, then join or store the results."""
    inbound = sum(
        np.minimum(size, stored) * rule.exchange_share(i, block, cuts)
        for i, (size, stored) in enumerate(zip(buffer_bytes, stored_bytes))
    )
    depth = math.prod(cut for cut, group in zip(cuts, rule.groups) if set(group.factors) & set(rule.reduced))
    itemsize = rule.partial_itemsize()
    partial_bytes, joins, stores = outputs * itemsize, depth > 1, (depth == 1) & (serial > 1)
    result_itemsize = sum(result.itemsize for result in rule.results)
    narrows = (depth == 1) & (itemsize > result_itemsize)
    stored_out = stores * outputs * result_itemsize
    sent = sum((size > 0) * stored for size, stored in zip(buffer_bytes, stored_bytes)) / room.tiles / serial
    work = rule.work(block, cuts, room.system).plus(
        Work(
            launches=1 * (narrows | stores),
            vector_slots=(narrows | stores) * outputs / lanes(itemsize),
            exchange_bytes=(inbound + stored_out) * (room.tiles > 1),
            sent_bytes=(sent + stored_out) * (room.tiles > 1),
            exchanges=(1 * (inbound > 0) + stores) * (room.tiles > 1),
        )
    )
    if rule.reduced:
        work = work.plus(_reduction(outputs, depth, itemsize, room.system))
    own_partials = (joins | stores | narrows) * partial_bytes
    return work.times(serial), np.maximum(sum(buffer_bytes) + own_partials, 2 * joins * partial_bytes)


def _reduction(outputs: Count, depth: Count, itemsize: int, system: System) -> Work:
    """Join `depth` blocks of partial results on the tiles that hold them, in up to three stages."""
    stages = 1 * (depth > 1) + (depth >= _STAGE_DEPTHS[0]) + (depth >= _STAGE_DEPTHS[1])
    fan_in = depth ** (1 / np.maximum(stages, 1))
    received = slots = 0
    for stage in range(1, int(np.max(stages)) + 1):
        share, happens = np.ceil(outputs / fan_in**stage), stages >= stage
        received = received + happens * share * fan_in * itemsize
        slots = slots + happens * column_slots(share, fan_in, itemsize, system)
    return Work(
        launches=stages, reduce_slots=slots, exchange_bytes=received, sent_bytes=received, exchanges=stages
    )
