"""Run the IPUs of a mesh apart: each sees its own shards, and meets the others only in collectives."""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from ipujax.graph.mesh import Axes, Sharding
from ipujax.ops.across import all_gather, shard_index
from ipujax.plan.sharding.resharding import own_shard, trimmed


def on_each(mesh: Axes, fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` for arguments and results that have a leading dimension for each axis of the mesh."""
    for axis in reversed(mesh):
        fn = jax.vmap(fn, axis_name=axis.bound_name, axis_size=axis.size)
    return fn


def apart(mesh: Axes, fn: Callable[[], Any]) -> Any:
    """The first IPU's results. `fn` takes its `shard` of each argument, and has each result `joined`."""
    if not mesh:
        return fn()
    return jax.tree.map(lambda x: x[(0,) * len(mesh)], on_each(mesh, fn)())


def shard(x: Any, sharding: Sharding | None) -> Any:
    """What the host gives this IPU. `x` may have further leading dimensions."""
    for dim, cut in enumerate(sharding.cuts if sharding else ()):
        if sharding and cut:
            x = own_shard(x, shard_index(cut.axes), x.ndim - len(sharding.cuts) + dim, cut)
    return x


def shards(arrays: Sequence[Any], shardings: Sequence[Sharding | None]) -> list[Any]:
    """With no shardings, there is no mesh."""
    return list(map(shard, arrays, shardings) if shardings else arrays)


def joined(x: Any, sharding: Sharding | None) -> Any:
    """What the host makes of every IPU's `x`."""
    for dim, cut in enumerate(sharding.cuts if sharding else ()):
        if sharding and cut:
            place = x.ndim - len(sharding.cuts) + dim
            x = trimmed(all_gather(x, cut.axes, place), place, sharding.shape[dim])
    return x
