"""Check that a plan's memory covers what its ports and its supersteps hold."""

import collections
from collections.abc import Iterator

import numpy as np

from ipujax.graph.ir import Placement
from ipujax.plan.plan import Plan
from ipujax.plan.ports import Moment, Stash
from ipujax.plan.sections import Holding
from ipujax.plan.tiles.verify import InvalidPlan


def verify_memory(plan: Plan) -> None:
    """Check that the buffers cover the ports, the code and each IPU's largest kernel."""
    needed = collections.Counter[tuple[int, str]]()
    streamed_bytes = 0.0
    for (port, _, placement), size_bytes in _port_bytes(plan):
        if port.offload_group in plan.streamed:
            streamed_bytes += size_bytes
        elif port.category:
            needed.update({(ipu, port.category): size_bytes // len(placement) for ipu in placement})
    if sum(plan.streamed_bytes.values()) < streamed_bytes:
        raise InvalidPlan("the plan's Streaming Memory has no room for all that is offloaded")

    held = collections.Counter[tuple[int, str]]()
    for buffer in plan.memory.buffers:
        for ipu in buffer.placement:
            held[ipu, buffer.category] += buffer.tiles * buffer.tile_bytes
    for ipu, category in needed - held:
        raise InvalidPlan(f"the plan's memory has no room for the {category} of IPU {ipu}")

    lasting_bytes = np.zeros(plan.memory.ipus)
    for (ipu, category), size_bytes in needed.items():
        if category != Stash.category:  # a stash may be empty for a while
            lasting_bytes[ipu] += size_bytes
    total_peak_bytes = plan.memory.peak_bytes.sum(1)
    for placement, size_bytes in _most_working_bytes(plan).items():
        for ipu in placement:
            if not held[ipu, "code"] or total_peak_bytes[ipu] < lasting_bytes[ipu] + size_bytes:
                raise InvalidPlan(f"the plan's memory has no room for the supersteps of IPU {ipu}")


def _port_bytes(plan: Plan) -> Iterator[tuple[Holding, int]]:
    """List each port that has memory of its own, with the bytes that one replica needs for it."""
    holdings = (
        each for section in plan.sections for each in (*section.spec.inputs(), *section.spec.outputs())
    )
    for holding in {each.port: each for each in holdings if each.port.category}.values():
        copies = plan.pipeline.depth(holding.port) if plan.pipeline else 1
        shares = plan.options.update_shards if isinstance(holding.port, Moment) else 1
        parts = shares * max(1, len(holding.placement))
        if not holding.value.opaque:
            yield holding, holding.value.nbytes * copies // parts * max(1, len(holding.placement))


def _most_working_bytes(plan: Plan) -> dict[Placement, float]:
    """Find the most that one kernel needs on each IPU of its placement, beside the ports."""
    stored = {buffer.value for buffer in plan.memory.buffers}
    most = collections.defaultdict[Placement, float](float)
    for section in plan.sections:
        for program, step, _ in section.program.walk_with_owners():
            if step.rule is None:
                continue
            size_bytes = step.temporary_bytes * step.split.tiles  # its results may overwrite its operands
            for value in {*step.operands} - program.external:
                if value in program.layouts and value.nbytes and not value.opaque:
                    if value not in stored:
                        raise InvalidPlan(f"the plan's memory has no room for an operand of {step.name}")
                    size_bytes += value.nbytes
            ipus = program.target.pooled_ipus(step.placement)
            most[step.placement] = max(most[step.placement], size_bytes / ipus)
    return most
