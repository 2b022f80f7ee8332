"""Refuse a plan that does not fit, and say why."""

import collections
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from ipujax.plan import Plan
from ipujax.report.advice import Remedy, memory_remedies, worded
from ipujax.report.units import ipu_name, size

_LISTED = 6


class OutOfTileMemory(MemoryError):
    """A call needs more memory than a tile, or Streaming Memory, has. Nothing has run.

    Attributes:
        shortfall: where the memory ran out, and what filled it.
        remedies: the changes that would help.
    """

    def __init__(self, shortfall: str, remedies: Iterable[Remedy] = ()) -> None:
        self.shortfall, self.remedies = shortfall, tuple(remedies)
        super().__init__(shortfall + what_would_help(worded(self.remedies)))

    def with_remedies(self, remedies: Iterable[Remedy]) -> Self:
        """Return the same error with these remedies in place of its own."""
        return type(self)(self.shortfall, remedies)


def require_fit(plan: Plan) -> None:
    """Raise `OutOfTileMemory`, with remedies, unless a plan fits."""
    if not plan.fits:
        raise OutOfTileMemory(shortfall(plan), memory_remedies(plan))


def what_would_help(advice: Sequence[str]) -> str:
    """List advice under a heading, for the end of an error's message."""
    return "".join(["\nWhat would help:", *(f"\n  - {line}" for line in advice)]) if advice else ""


def shortfall(plan: Plan) -> str:
    """Say where a plan runs out of memory, and what fills it."""
    system, peaks = plan.system, plan.memory.peak_bytes
    if plan.excess_bytes.max() <= 0:
        return (
            f"Out of Streaming Memory on {system.name}: {plan.machine_streaming_bytes:,} bytes needed in one "
            f"machine, {system.streaming_bytes:,} available."
        )
    ipu, tile = map(int, np.unravel_index(peaks.argmax(), peaks.shape))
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
