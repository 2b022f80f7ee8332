"""The error for a plan that does not fit."""

import collections
from collections.abc import Sequence

import numpy as np

from ipujax.plan import Plan
from ipujax.report.advice import room_remedies, worded
from ipujax.report.units import ipu_name, size

_LISTED = 6


class OutOfTileMemory(MemoryError):
    """A call needs more memory than a tile, or Streaming Memory, has. Nothing has run."""


def require_fit(plan: Plan) -> None:
    if not plan.fits:
        raise OutOfTileMemory(shortfall(plan) + what_would_help(worded(room_remedies(plan))))


def what_would_help(advice: Sequence[str]) -> str:
    return "".join(["\nWhat would help:", *(f"\n  - {line}" for line in advice)]) if advice else ""


def fullest_tile(plan: Plan) -> tuple[int, int]:
    ipu, tile = np.unravel_index(plan.memory.peak_bytes.argmax(), plan.memory.peak_bytes.shape)
    return int(ipu), int(tile)


def shortfall(plan: Plan) -> str:
    system, peaks = plan.system, plan.memory.peak_bytes
    if plan.excess_bytes.max() <= 0:
        return (
            f"Out of Streaming Memory on {system.name}: {plan.machine_streaming_bytes:,} bytes needed in one "
            f"machine, {system.streaming_bytes:,} available."
        )
    ipu, tile = fullest_tile(plan)
    mesh_ipus = plan.meshing.ipus
    held = plan.memory.at_peak(ipu, tile)
    tensors = [buffer for buffer in held if buffer.category != "code"]
    lines = [
        f"Out of memory on {ipu_name(ipu, mesh_ipus)}, tile {tile} of {system.name}: "
        f"{peaks[ipu, tile]:,} bytes needed, {system.tile_bytes:,} available. "
        f"{mesh_ipus * (peaks > system.tile_bytes).sum():,} tiles overflow.",
        "The largest that it holds then:",
    ]
    for buffer in tensors[:_LISTED]:
        lines.append(
            f"  {size(buffer.tile_bytes):>10}  {buffer.name}  {buffer.value or ''}  ({buffer.category})"
        )
    totals = collections.Counter[str]()
    for buffer in held:
        totals[buffer.category] += buffer.tile_bytes
    return "\n".join(
        [*lines, "In all: " + ", ".join(f"{name} {size(n)}" for name, n in totals.most_common())]
    )
