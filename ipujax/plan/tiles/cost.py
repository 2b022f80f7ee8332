"""Count the work and the temporary bytes of a kernel with its exchanges on the chip.

The search calls these formulas with an array for each count, one entry for each candidate. A plan calls
them with the numbers in its exchanges. So a condition that differs between candidates is a mask, which
multiplies the counts that depend on it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ipujax.hardware import System
from ipujax.ops import Rule
from ipujax.ops.reductions import column_slots
from ipujax.ops.rule import elements, lanes
from ipujax.plan.tiles.layout import Split
from ipujax.plan.tiles.target import Budget
from ipujax.timing import Count, Work, ceil_div

# From these depths on, a reduction takes more stages (PopLibs, poplin/ConvReducePlan.cpp).
_TWO_STAGE_DEPTH = 16
_THREE_STAGE_DEPTH = 125


class Inflow(NamedTuple):
    """An inflow brings an operand to a kernel's tiles."""

    operand: int
    stored_bytes: int  # that the tiles hold of it; 0 if it does not cross the fabric


class Outflow(NamedTuple):
    """An outflow takes a result from a kernel's tiles."""

    result: int
    target_elements: int  # of a block where it will lie; 0 if it does not cross the fabric
    happens: Count = True


class Flows(NamedTuple):
    """Flows are a kernel's exchanges, as far as they bear on its cost."""

    inflows: tuple[Inflow, ...]
    outflows: tuple[Outflow, ...]
    is_coupled: bool


class Cost(NamedTuple):
    """A cost is the work and the temporary memory of one tile."""

    work: Work
    temporary_bytes: Count

    def plus(self, work: Work) -> "Cost":
        return Cost(self.work.plus(work), self.temporary_bytes)


class Stage(NamedTuple):
    """The tiles with partial results of one block form groups, and each group joins its own."""

    groups: Count
    senders: Count  # in the largest group
    holders: Count  # the tiles of each group that take a share of the elements


def kernel_cost(rule: Rule, split: Split, flows: Flows, budget: Budget) -> Cost:
    """Count what one tile takes in all its serial splits to receive, compute, and join or store results."""
    counts, serial_splits = split.counts, split.serial
    sizes = tuple(map(ceil_div, rule.sizes, counts))
    block = [elements(sizes, group.factors) for group in rule.groups]
    cuts = [elements(split.parallel, group.factors) for group in rule.groups]
    inbound = _inbound(rule, split, cuts, flows.inflows, budget)
    work = rule.block_work(sizes, split.parallel, budget.system).plus(inbound.work)
    if flows.is_coupled:
        traffic = rule.coupling_traffic(block, cuts)
        work = work.plus(Work(exchange_bytes=traffic.tile_bytes, exchanges=traffic.rounds))
    outbound, landing_bytes = _outbound(rule, split, flows.outflows, budget.system)
    # A result may take the place of an operand's buffer, unless it has to wait for others.
    overwrites = rule.in_place & (elements(counts, rule.reduced) == 1)
    computing_bytes = rule.scratch_bytes(block) + np.where(
        overwrites,
        np.maximum(inbound.temporary_bytes, outbound.temporary_bytes),
        inbound.temporary_bytes + outbound.temporary_bytes,
    )
    if not rule.in_place:  # a result that is made apart takes its own place only after the kernel
        result_bytes = sum(math.prod(tensor.shape) * tensor.itemsize for tensor in rule.results)
        is_late = (serial_splits == 1) & (outbound.temporary_bytes > 0)
        spare_bytes = np.minimum(result_bytes // budget.tiles, outbound.temporary_bytes)
        computing_bytes = computing_bytes - np.where(is_late, spare_bytes, 0)
    joining_bytes = outbound.temporary_bytes + landing_bytes
    preparation = rule.preparation([inflow.operand for inflow in flows.inflows], budget.tiles)
    work = work.times(serial_splits).plus(outbound.work).plus(preparation)
    return Cost(work, np.maximum(computing_bytes, joining_bytes))


def early_stages(depth: Count) -> list[Stage]:
    """Return the stages of a reduction before the last, which ends where the result will lie."""
    left = 1 + (depth >= _TWO_STAGE_DEPTH) + (depth >= _THREE_STAGE_DEPTH)
    stages = []
    for _ in range(int(np.max(left)) - 1):
        root = np.sqrt(depth, where=left == 2, out=np.ones(np.shape(depth)))
        fan_in = np.ceil(np.cbrt(depth, where=left == 3, out=root) - 1e-9).astype(int)
        groups = ceil_div(depth, fan_in)
        stages.append(Stage(groups, ceil_div(depth, groups), depth // groups))
        depth, left = groups, left - 1
    return stages


def _inbound(
    rule: Rule, split: Split, cuts: Sequence[Count], inflows: Sequence[Inflow], budget: Budget
) -> Cost:
    """Count the receiving for one serial split. All the operands arrive after one sync."""
    counts = split.counts
    buffer_bytes = received_bytes = 0
    for operand, stored_bytes in inflows:
        block_bytes = rule.operand_bytes(operand, counts)
        buffer_bytes = buffer_bytes + block_bytes
        bus_share = 1 - rule.shares_bus(operand, cuts) / 2
        received_bytes = received_bytes + np.minimum(block_bytes, stored_bytes) * bus_share
    stored_bytes = sum(inflow.stored_bytes for inflow in inflows)
    work = Work(
        exchange_bytes=received_bytes,
        sent_bytes=stored_bytes / budget.tiles / split.serial,
        exchanges=int(stored_bytes > 0),
    )
    return Cost(work, buffer_bytes)


def _outbound(rule: Rule, split: Split, outflows: Sequence[Outflow], system: System) -> tuple[Cost, Count]:
    """Count the results' way out for all serial splits, and the bytes where others' partial results land."""
    counts, serial_splits = split.counts, split.serial
    depth = elements(split.parallel, rule.reduced)
    by_result = {outflow.result: outflow for outflow in outflows}
    work = Work()
    own_bytes = landing_bytes = copied_slots = syncs = 0
    for result, tensor in enumerate(rule.results):
        outflow = by_result.get(result)
        itemsize = rule.partial_itemsize(result)
        if outflow is None and itemsize <= tensor.itemsize:
            continue
        outputs = tensor.block_elements(counts)
        leaves = outflow.happens if outflow else False
        narrows = itemsize > tensor.itemsize
        if narrows and rule.in_place:  # only partial results are kept in the wider type
            narrows = elements(counts, rule.reduced) > 1
        own_itemsize = np.where(narrows, itemsize, min(itemsize, tensor.itemsize))
        own_bytes = own_bytes + (leaves | narrows) * outputs * own_itemsize
        is_copied = (depth == 1) & (narrows | (serial_splits > 1))
        copied_slots = copied_slots + is_copied * outputs / lanes(itemsize)
        if outflow and outflow.target_elements:
            joined = _join(rule, split, outflow, outputs, system)
            work = work.plus(joined.work.times(1 * leaves))
            landing_bytes = landing_bytes + joined.temporary_bytes
            syncs = syncs | leaves
    copies = Work(
        launches=serial_splits * (copied_slots > 0),
        vector_slots=serial_splits * copied_slots,
        exchanges=serial_splits * syncs,
    )
    return Cost(work.plus(copies), own_bytes), landing_bytes


def _join(rule: Rule, split: Split, outflow: Outflow, outputs: Count, system: System) -> Cost:
    """Send each block of `outputs` to where it will lie, joining partial results in up to three stages."""
    tensor, serial_splits = rule.results[outflow.result], split.serial
    depth = elements(split.parallel, rule.reduced)
    depth_in_time = elements(split.serial_splits, rule.reduced)
    partial_itemsize = rule.partial_itemsize(outflow.result)
    itemsize = np.where(depth * depth_in_time > 1, partial_itemsize, tensor.itemsize)
    share = outputs
    early_bytes = slots = stages = landing_bytes = 0
    for stage in early_stages(depth):
        happens = stage.senders > 1
        share = ceil_div(share, stage.holders)
        received_bytes = happens * share * stage.senders * itemsize
        early_bytes = early_bytes + received_bytes
        landing_bytes = np.maximum(landing_bytes, received_bytes)
        slots = slots + happens * column_slots(share, stage.senders, partial_itemsize, system)
        stages = stages + happens
        depth = stage.groups
    joins = depth > 1
    # The last stage lasts as long as the busier of its senders and its receivers.
    sent_bytes = serial_splits * share * itemsize
    received_bytes = depth * depth_in_time * outflow.target_elements * itemsize
    owned = ceil_div(outflow.target_elements * depth_in_time, serial_splits)
    work = Work(
        launches=serial_splits * (stages + joins),
        reduce_slots=serial_splits * (slots + joins * column_slots(owned, depth, partial_itemsize, system)),
        exchange_bytes=serial_splits * early_bytes + np.maximum(sent_bytes, received_bytes),
        sent_bytes=serial_splits * early_bytes + sent_bytes,
        exchanges=serial_splits * stages,
    )
    return Cost(work, np.maximum(landing_bytes, joins * owned * depth * itemsize))


def must_leave(rule: Rule, split: Split, result: int) -> Count:
    """Return whether a result cannot stay on the tiles that compute it."""
    tensor = rule.results[result]
    blocks = math.prod(tensor.counts(split.counts))
    return (not tensor.is_plain) | (split.serial > 1) | (blocks != split.tiles)
