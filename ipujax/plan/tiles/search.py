"""Split one operation over the tiles: the fewest cycles within a bound on temporary memory.

All candidates are costed at once in NumPy, by the formulas that later price the plan, and equal
operations share one cached search.
"""

import functools
import itertools
import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from ipujax.graph.ir import Shape
from ipujax.ops import Rule
from ipujax.ops.rule import Group, elements
from ipujax.ops.tensor import Tensor
from ipujax.plan.tiles.cost import Flows, Inflow, Outflow, kernel_cost, must_leave
from ipujax.plan.tiles.layout import (
    Cuttings,
    Layout,
    Split,
    block_elements,
    cuttings,
    records,
    row_major,
    spread,
)
from ipujax.plan.tiles.target import Budget
from ipujax.timing import Count, ceil_div, on_chip_cycles

_MOST_UNEVEN = 1.12  # of the memory on a tile that an evenly spread weight would take
_MOST_ANCHORS = 32  # each is costed over all the operands, and a chain may have thousands
_AS_FAST = 1.03  # the model cannot tell such splits from the fastest, so the smallest of them is taken
_NEAR_FASTEST = 1.25  # serial splits are first tried within this factor of the fastest, which mostly does
_SERIAL_SPLITS = (2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 64, 128, 256)


class Choice(NamedTuple):
    """A choice is a variant of a rule with its split, and what that is estimated to cost."""

    rule: Rule
    split: Split
    anchor: int | None  # the operand on whose tiles it runs, if any
    cycles: float
    temporary_bytes: int


class _Candidates(NamedTuple):
    """The last axis of each array is that of the candidates."""

    parallel: np.ndarray  # [factor, candidate]
    serial_splits: np.ndarray
    cycles: np.ndarray
    temporary_bytes: np.ndarray


@functools.lru_cache(2**14)
def choose(
    rule: Rule,
    held: tuple[Layout | None, ...],
    pinned: tuple[Layout | None, ...],
    stored_bytes: tuple[int, ...],
    budget: Budget,
) -> Choice:
    """Return the best of staying where an operand lies and moving to the best split.

    `held` says where each operand lies, and `pinned` where each result must end up, if anywhere.
    `stored_bytes` bounds what a tile can receive of each operand: a broadcast has little behind it.
    """

    def costed(variant: Rule, split: Split, anchor: int | None) -> Choice:
        def is_there(layout: Layout | None, tensor: Tensor) -> bool:
            return anchor is not None and layout is not None and layout == split.layout(tensor)

        moving = [i for i, at in enumerate(held) if not is_there(at, variant.operands[i])]
        leaving = [i for i, at in enumerate(pinned) if at and not is_there(at, variant.results[i])]
        cycles, temporary_bytes = _estimate(variant, split, moving, stored_bytes, budget, leaving)
        return Choice(variant, split, anchor, float(cycles), int(temporary_bytes))

    choices = []
    tried = set()
    for variant, (anchor, layout) in itertools.product(rule.variants(), enumerate(held)):
        if layout is None or (variant, layout) in tried or not variant.may_stay(anchor):
            continue
        if len(tried) < _MOST_ANCHORS and (split := _around(variant, variant.operands[anchor], layout)):
            tried.add((variant, layout))
            choices.append(costed(variant, split, anchor))
    if not (choices and rule.must_stay):
        moved = search(rule, stored_bytes, budget)
        choices.append(costed(moved.rule, moved.split, None) if choices and any(pinned) else moved)
    return _best(choices, budget)


@functools.lru_cache(2**12)
def weight_stationary_layout(rule: Rule, operand: int, budget: Budget) -> Layout | None:
    """Return where an operand should lie for the operation to run there, if that beats bringing it."""
    if not _can_anchor(rule, rule.operands[operand]):
        return None
    stored_bytes = tuple(math.prod(other.shape) * other.itemsize for other in rule.operands)
    variants = (variant for variant in rule.variants() if variant.may_stay(operand))
    stays = [stay for variant in variants if (stay := _best_stay(variant, operand, stored_bytes, budget))]
    if not stays or min(stays)[0] >= search(rule, stored_bytes, budget).cycles:
        return None
    _, counts = min(stays)
    return Layout(counts, row_major(counts))


def _best_stay(
    rule: Rule, operand: int, stored_bytes: tuple[int, ...], budget: Budget
) -> tuple[float, Shape] | None:
    """Return the cycles and the operand's counts of the fastest split that leaves it evenly spread."""
    tensor = rule.operands[operand]
    parallel = _parallel_candidates(rule.reading(()), budget.tiles)
    even_elements = block_elements(tensor.shape, spread(tensor.shape, tensor.itemsize, budget.tiles).counts)
    is_unshared = parallel[list(tensor.factors)].prod(0) == parallel.prod(0)
    is_even = tensor.block_elements(tuple(parallel)) <= _MOST_UNEVEN * even_elements
    parallel = parallel[:, is_unshared & is_even]
    if not parallel.size:
        return None
    moving = [other for other in range(len(rule.operands)) if other != operand]
    cycles, temporary_bytes = _estimate(rule, _all_parallel(parallel), moving, stored_bytes, budget)
    cycles = np.where(temporary_bytes <= budget.temporary_bytes, cycles, np.inf)
    return cycles.min(), tensor.counts(parallel[:, cycles.argmin()].tolist())


@functools.lru_cache(2**12)
def search(rule: Rule, stored_bytes: tuple[int, ...], budget: Budget) -> Choice:
    """Return the best split if every operand has to be brought."""
    return _best([_best_split(variant, stored_bytes, budget) for variant in rule.variants()], budget)


def _best(choices: Sequence[Choice], budget: Budget) -> Choice:
    """Return the fastest choice within the budget, or else the nearest to it."""
    return min(
        choices, key=lambda choice: (max(choice.temporary_bytes, budget.temporary_bytes), choice.cycles)
    )


def _can_anchor(rule: Rule, tensor: Tensor) -> bool:
    return math.prod(tensor.shape) == rule.largest_elements and tensor.is_plain


def _around(rule: Rule, tensor: Tensor, layout: Layout) -> Split | None:
    """Return the split that reads an operand where it lies, if it is one of the operation's largest."""
    if not _can_anchor(rule, tensor):
        return None
    parallel = [1] * len(rule.sizes)
    strides = [0] * len(rule.sizes)
    for factor, count, stride in zip(tensor.axes, layout.counts, layout.strides):
        if factor is not None:
            parallel[factor] = count
            strides[factor] = stride
        elif count > 1:
            return None
    return Split(tuple(parallel), (1,) * len(parallel), tuple(strides), layout.first)


def _best_split(rule: Rule, stored_bytes: tuple[int, ...], budget: Budget) -> Choice:
    """Search as if the operands lay plainly. How they do lie adds the same cycles to every split."""
    plain = rule.reading(())
    choice = _best_plain_split(plain, stored_bytes, budget)
    if plain is rule:
        return choice
    further_cycles = _preparation_cycles(rule, budget) - _preparation_cycles(plain, budget)
    return choice._replace(rule=rule, cycles=choice.cycles + further_cycles)


def _preparation_cycles(rule: Rule, budget: Budget) -> float:
    return on_chip_cycles(rule.preparation(range(len(rule.operands)), budget.tiles), budget.system)


def _best_plain_split(rule: Rule, stored_bytes: tuple[int, ...], budget: Budget) -> Choice:
    any_budget = budget._replace(temporary_bytes=0)
    choices = _frontier(rule, stored_bytes, any_budget)
    if choices[0].temporary_bytes > budget.temporary_bytes and any(group.serial for group in rule.groups):
        choices = _frontier_with_serial_splits(
            rule, stored_bytes, any_budget, _NEAR_FASTEST * choices[0].cycles
        )
        if not choices or choices[-1].temporary_bytes > budget.temporary_bytes:
            choices = _frontier_with_serial_splits(rule, stored_bytes, any_budget, math.inf)
    # Like PopLibs, loosen a bound that cannot be met, and let the memory check have the last word.
    least_bytes = choices[-1].temporary_bytes
    bound = budget.temporary_bytes if least_bytes <= budget.temporary_bytes else 1.25 * least_bytes
    fastest = next(choice for choice in choices if choice.temporary_bytes <= bound)
    return [choice for choice in choices if choice.cycles <= _AS_FAST * fastest.cycles][-1]


@functools.lru_cache(2**12)
def _frontier(rule: Rule, stored_bytes: tuple[int, ...], budget: Budget) -> list[Choice]:
    """Return the fastest split, then each that needs less memory than all before. They serve any budget."""
    return _unbeaten(rule, _without_serial_splits(rule, stored_bytes, budget), math.inf)


@functools.lru_cache(2**12)
def _frontier_with_serial_splits(
    rule: Rule, stored_bytes: tuple[int, ...], budget: Budget, most_cycles: float
) -> list[Choice]:
    """Return the frontier of the candidates that keep most tiles busy, as far as `most_cycles`."""
    parallel, _, cycles, _ = _without_serial_splits(rule, stored_bytes, budget)
    used = parallel.prod(0)
    # Serial splits only add to the cycles.
    busy = parallel[:, (used >= 0.75 * used.max()) & (cycles <= most_cycles)]
    if not busy.size:
        return []
    return _unbeaten(rule, _costed(rule, *_with_serial_splits(rule, busy), stored_bytes, budget), most_cycles)


@functools.lru_cache(4)  # serial splits are tried at once, if at all
def _without_serial_splits(rule: Rule, stored_bytes: tuple[int, ...], budget: Budget) -> _Candidates:
    parallel = _parallel_candidates(rule, budget.tiles)
    return _costed(rule, parallel, np.ones_like(parallel), stored_bytes, budget)


def _all_parallel(parallel: np.ndarray) -> Split:
    """Return the candidates `parallel[factor, candidate]` as one split, with no serial splits."""
    return Split(tuple(parallel), (1,) * len(parallel), ())


def _costed(
    rule: Rule, parallel: np.ndarray, serial_splits: np.ndarray, stored_bytes: tuple[int, ...], budget: Budget
) -> _Candidates:
    split = Split(tuple(map(_as_count, parallel)), tuple(map(_as_count, serial_splits)), ())
    costs = _estimate(rule, split, range(len(rule.operands)), stored_bytes, budget)
    return _Candidates(parallel, serial_splits, *(np.full(parallel.shape[1], cost) for cost in costs))


def _as_count(counts: np.ndarray) -> Count:
    """Return one number if all the candidates agree, so that what follows from it is worked out once."""
    return int(counts[0]) if counts.min() == counts.max() else counts


def _unbeaten(rule: Rule, candidates: _Candidates, most_cycles: float) -> list[Choice]:
    parallel, serial_splits, cycles, temporary_bytes = candidates
    order = np.flatnonzero(cycles <= most_cycles)
    order = order[np.argsort(cycles[order], kind="stable")]
    choices = []
    for best in order[records(temporary_bytes[order])]:
        counts = tuple(parallel[:, best].tolist())
        split = Split(counts, tuple(serial_splits[:, best].tolist()), row_major(counts))
        choices.append(Choice(rule, split, None, float(cycles[best]), int(temporary_bytes[best])))
    return choices


def _estimate(
    rule: Rule,
    split: Split,
    moving: Sequence[int],
    stored_bytes: Sequence[int],
    budget: Budget,
    leaving: Collection[int] = (),
) -> tuple[Count, Count]:
    """Return cycles and temporary bytes, if results that leave their tiles are spread in the usual way."""
    has_fabric = budget.tiles > 1
    inflows = tuple(Inflow(operand, stored_bytes[operand] if has_fabric else 0) for operand in moving)
    outflows = []
    for result, tensor in enumerate(rule.results):
        if np.any(leaves := result in leaving or must_leave(rule, split, result)):
            home = spread(tensor.shape, tensor.itemsize, budget.tiles)
            outflows.append(
                Outflow(result, block_elements(tensor.shape, home.counts) if has_fabric else 0, leaves)
            )
    work, temporary_bytes = kernel_cost(rule, split, Flows(inflows, tuple(outflows), True), budget)
    return on_chip_cycles(work, budget.system), temporary_bytes


@functools.lru_cache(8)  # an operand that may stay is tried just before the search
def _parallel_candidates(rule: Rule, tiles: int) -> np.ndarray:
    """List each way to cut the leading groups. The last takes all the tiles left, or a part of them."""
    if len(rule.groups) == 1:
        itemsize = max((tensor.itemsize for tensor in (*rule.operands, *rule.results)), default=1)
        return np.array(spread(rule.sizes, itemsize, tiles).counts, int).reshape(-1, 1)
    used = np.ones(1, int)
    chosen = []
    for group in rule.groups[:-1]:
        ways = _group_cuttings(rule, group, tiles)
        kept, picks = np.nonzero(used[:, None] * ways.blocks <= tiles)
        used = used[kept] * ways.blocks[picks]
        chosen = [*(counts[kept] for counts in chosen), ways.counts[picks]]
    ways = _group_cuttings(rule, rule.groups[-1], tiles)
    picks = ways.best_within(np.maximum(tiles // used[:, None] // np.array([1, 2, 8, 64]), 1))
    kept, columns = np.nonzero(np.diff(picks, prepend=-1))
    chosen = [*(counts[kept] for counts in chosen), ways.counts[picks[kept, columns]]]
    parallel = np.ones((len(rule.sizes), len(kept)), int)
    for group, counts in zip(rule.groups, chosen):
        parallel[list(group.factors)] = counts.T
    return parallel


def _group_cuttings(rule: Rule, group: Group, most_blocks: int) -> Cuttings:
    shape = tuple(rule.sizes[factor] for factor in group.factors)
    return _shrinking_cuttings(shape, group.grain, most_blocks)


@functools.lru_cache(2**12)
def _shrinking_cuttings(shape: Shape, grain: int, most_blocks: int) -> Cuttings:
    """Return the cuttings that shrink the block even after the kernel has rounded it up."""
    ways = cuttings(shape, most_blocks)
    grains = np.minimum.accumulate(ceil_div(ways.elements, grain))
    # Blocks thinner than a grain waste the kernel's time, but may be the only ones that fit.
    is_power_of_two = ways.elements & (ways.elements - 1) == 0
    return ways.take(np.flatnonzero(records(grains) | ((grains == 1) & is_power_of_two)))


def _with_serial_splits(rule: Rule, busy: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Repeat these candidates with up to three groups also cut in time, and give each's serial splits."""
    groups = [group for group in rule.groups if group.serial and elements(rule.sizes, group.factors) > 1]
    plans = [{}, *({group: count} for group in groups for count in _SERIAL_SPLITS)]
    plans += [
        dict.fromkeys(pair, count) for pair in itertools.combinations(groups, 2) for count in (2, 4, 16)
    ]
    plans += [dict.fromkeys(groups[-3:], count) for count in (4, 8, 16, 32)]
    blocks = ceil_div(np.array(rule.sizes, int)[:, None], busy)
    serial_splits = np.ones((len(rule.sizes), len(plans), busy.shape[1]), int)
    for group in groups:
        factors = list(group.factors)
        counts, of_plans = np.unique([plan.get(group, 1) for plan in plans], return_inverse=True)
        serial_splits[factors] = _dealt(counts, blocks[factors])[:, of_plans]
    is_new = np.ones(serial_splits.shape[1:], bool)  # a short block gives many counts the same splits
    is_new[1:] = (serial_splits[:, 1:] != serial_splits[:, :-1]).any(0)
    is_new[1:] &= (serial_splits[:, 1:] > 1).any(0)
    return np.tile(busy, len(plans)).compress(is_new.ravel(), 1), serial_splits[:, is_new]


def _dealt(counts: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Deal each count of serial splits to the factors of `blocks[factor, candidate]`, longest first.

    The result has axes `[factor, count, candidate]`.
    """
    serial_splits = np.ones((len(blocks), len(counts), blocks.shape[1]), int)
    left = counts[:, None]
    candidates = np.arange(blocks.shape[1])
    for factors in np.argsort(-blocks, axis=0, kind="stable"):
        side = blocks[factors, candidates]
        length = ceil_div(side, left)
        serial_splits[factors, :, candidates] = ceil_div(side, length).T  # so that none is empty
        left = np.where(left > side, left // side, 1)
    return serial_splits
