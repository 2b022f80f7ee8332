"""Advise shards for a tensor that no split into stages can hold."""

import math
from collections.abc import Container, Iterable

from ipujax.graph.ir import Shape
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
    largest = max(tensors, key=lambda b: (_needed_bytes(plan, b), b.category == "parameters"), default=None)
    if largest is None or largest.value is None or _needed_bytes(plan, largest) <= usable_bytes:
        return None
    ipu_bytes = system.tiles * plan.memory.without("temporaries").peak_bytes.mean(1)
    factor = _doublings(max(ipu_bytes[ipu], _needed_bytes(plan, largest)) / usable_bytes)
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


def _needed_bytes(plan: Plan, buffer: Buffer) -> float:
    assert buffer.value is not None
    if plan.update is None or buffer.category not in _TRAINED:
        return buffer.value.nbytes
    beside = (b for b in plan.memory.buffers if b.category in _TRAINED and b.placement == buffer.placement)
    by_category = {
        b.category: b.value.nbytes for b in beside if b.value and b.value.shape == buffer.value.shape
    }
    # One more for a gradient while it is being made, and a second moment, as for Adam.
    further_bytes = by_category.get("gradients", buffer.value.nbytes) + by_category.get("optimizer state", 0)
    return sum(by_category.values()) + further_bytes


def _doublings(ratio: float) -> int:
    return 2 ** max(1, math.ceil(math.log2(ratio)))
