"""Advise shards for a tensor that no split into stages can hold."""

import collections
import math
from collections.abc import Container, Iterable

from ipujax.graph.ir import Placement, Shape
from ipujax.hardware import with_more_ipus
from ipujax.plan import Plan
from ipujax.plan.tiles.memory import Buffer
from ipujax.report.advice.remedy import Remedy
from ipujax.report.units import size

_USABLE_SHARE = 0.7  # of an IPU: the rest is for code, temporaries and what is not cut
_TRAINED = "parameters", "gradients", "optimizer state"


def remedy(plan: Plan, ipu: int, held: Iterable[Buffer], weights: Container[Shape]) -> Remedy | None:
    """Advise shards if one tensor fills this IPU, with any gradient and optimizer state beside it.

    `held` is what its fullest tile holds, and `weights` are the weights' shapes, each sorted.
    """
    system = plan.system
    usable_bytes = _USABLE_SHARE * system.tiles * system.tile_bytes
    tensors = [b for b in held if b.value and len(b.placement) == 1 and _is_cut(b, weights)]
    trained = _trained_bytes(plan)

    def needed_bytes(buffer: Buffer) -> int:
        assert buffer.value is not None
        if plan.update is None or buffer.category not in _TRAINED:
            return buffer.value.nbytes
        beside = trained[buffer.placement, buffer.value.shape]
        # One more for a gradient while it is being made, and a second moment, as for Adam.
        further_bytes = beside.get("gradients", buffer.value.nbytes) + beside.get("optimizer state", 0)
        return sum(beside.values()) + further_bytes

    largest = max(tensors, key=lambda b: (needed_bytes(b), b.category == "parameters"), default=None)
    if largest is None or largest.value is None or needed_bytes(largest) <= usable_bytes:
        return None
    ipu_bytes = system.tiles * plan.memory.without("temporaries").peak_bytes.mean(1)
    factor = _doublings(max(ipu_bytes[ipu], needed_bytes(largest)) / usable_bytes)
    meshes = plan.memory.ipus
    if factor * meshes * plan.meshing.ipus * plan.replicas > system.ipus and plan.options.stages == "auto":
        factor = max(factor, _doublings(ipu_bytes.sum() / usable_bytes))
        meshes = 1
    on_each = " on each IPU" if largest.value.sharding else ""
    need = "can" if plan.fits else "must"
    reason = f"{largest.name} takes {size(largest.value.nbytes)}{on_each}, and {need} be cut over more IPUs"
    return more_shards(plan, factor, meshes, reason)


def more_shards(plan: Plan, factor: int, meshes: int, reason: str) -> Remedy:
    """Advise `factor` times the shards, for a replica of so many `meshes`."""
    if plan.meshing.shards > plan.options.shards:
        return Remedy(reason, code=f"make the function's mesh {factor} times as large")
    options: dict[str, object] = {"shards": factor * plan.meshing.shards}
    if (ipus := factor * plan.meshing.ipus * meshes * plan.replicas) > plan.system.ipus:
        options["system"] = with_more_ipus(plan.system, ipus)
    return Remedy(reason, options)


def _is_cut(buffer: Buffer, weights: Container[Shape]) -> bool:
    """Return whether shards shrink a buffer. Of activations, only those shaped like a weight count."""
    assert buffer.value is not None
    return buffer.category not in ("activations", "stashes") or tuple(sorted(buffer.value.shape)) in weights


def _trained_bytes(plan: Plan) -> dict[tuple[Placement, Shape], dict[str, int]]:
    """Return the bytes of a weight, of its gradient and of a moment, for each place and shape."""
    found = collections.defaultdict(dict)
    for buffer in plan.memory.buffers:
        if buffer.value and buffer.category in _TRAINED:
            found[buffer.placement, buffer.value.shape][buffer.category] = buffer.value.nbytes
    return found


def _doublings(ratio: float) -> int:
    return 2 ** max(1, math.ceil(math.log2(ratio)))
