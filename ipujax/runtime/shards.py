"""Run the IPUs of a mesh apart: each sees its own shards, and meets the others only in collectives."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from ipujax.graph.mesh import Axes, Sharding
from ipujax.ops.across import all_gather, shard_index
from ipujax.plan.sharding.resharding import own_shard, trimmed


def on_each(mesh: Axes, fn: Callable[..., Any]) -> Callable[..., Any]:
    """Map `fn` over arguments and results that have a leading dimension for each axis of the mesh."""
    for axis in reversed(mesh):
        fn = jax.vmap(fn, axis_name=axis.bound_name, axis_size=axis.size)
    return fn


def apart(mesh: Axes, fn: Callable[[], Any]) -> Any:
    """Run `fn` on every IPU, and return the first's results. It must use `shard` and `joined` itself."""
    if not mesh:
        return fn()
    return jax.tree.map(lambda x: x[(0,) * len(mesh)], on_each(mesh, fn)())


def shard(x: Any, sharding: Sharding | None) -> Any:
    """Return what the host gives this IPU. `x` may have further leading dimensions."""
    if sharding is None:
        return x
    for dim, cut in enumerate(sharding.cuts):
        if cut:
            x = own_shard(x, shard_index(cut.axes), x.ndim - len(sharding.cuts) + dim, cut)
    return x


def shards(arrays: Sequence[Any], shardings: Sequence[Sharding | None]) -> list[Any]:
    """Return this IPU's shard of each array, or the arrays themselves if there is no mesh."""
    return list(map(shard, arrays, shardings) if shardings else arrays)


def joined(x: Any, sharding: Sharding | None) -> Any:
    """Return what the host makes of every IPU's `x`."""
    if sharding is None:
        return x
    for dim, cut in enumerate(sharding.cuts):
        if cut:
            axis = x.ndim - len(sharding.cuts) + dim
            x = trimmed(all_gather(x, cut.axes, axis), axis, sharding.shape[dim])
    return x
