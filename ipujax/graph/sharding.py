"""Run on arrays whose types say how they are sharded over real devices."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax

from ipujax.graph import compat
from ipujax.graph.mesh import Sharding


@contextlib.contextmanager
def replicated(tree: Any) -> Iterator[Any]:
    """Yield a tree with no array split over an explicit mesh axis, since blocks are cut regardless of one.

    New arrays join its mesh meanwhile.
    """

    def whole(x: Any) -> Any:
        is_split = isinstance(x, jax.Array) and any(jax.typeof(x).sharding.spec)
        return jax.sharding.reshard(x, jax.typeof(x).sharding.update(spec=jax.P())) if is_split else x

    meshes = (jax.typeof(x).sharding.mesh for x in jax.tree.leaves(tree) if isinstance(x, jax.Array))
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        yield tree
        return
    with jax.sharding.use_abstract_mesh(mesh):
        yield jax.tree.map(whole, tree)


def sharded_like(x: Any, aval: Any) -> Any:
    """Return `x` sharded as an abstract value is."""
    sharding = getattr(aval, "sharding", None)
    return jax.sharding.reshard(x, sharding) if sharding and any(sharding.spec) else x


def placed_as_planned(arrays: Sequence[Any], shardings: Sequence[Sharding | None]) -> list[Any]:
    """Cut results on real devices as on the virtual IPUs, so that the next call finds them so."""

    def placed(x: Any, sharding: Sharding | None) -> Any:
        mesh = jax.typeof(x).sharding.mesh if isinstance(x, jax.Array) else None
        if mesh is None or not mesh.auto_axes or mesh.manual_axes or mesh.explicit_axes:
            return x
        real = {(name, mesh.shape[name]) for name in mesh.auto_axes}
        cuts = sharding.cuts if sharding else ()
        spec = [
            tuple(axis.name for axis in cut.axes)
            if cut and not cut.is_padded and real.issuperset(cut.axes)
            else None
            for cut in cuts
        ]
        return jax.lax.with_sharding_constraint(x, jax.NamedSharding(mesh, jax.P(*spec)))

    return list(map(placed, arrays, shardings) if shardings else arrays)


def without_shardings(params: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return an equation's parameters for operands that are `replicated`."""
    for key in ("out_sharding", "out_shardings", "sharding"):
        if params.get(key) is not None:
            params = {**params, key: None}
    return params


def unsharded_type(aval: Any) -> Any:
    """Return the type of a `replicated` operand. Inside a `shard_map` it still says where it varies."""
    sharding = getattr(aval, "sharding", None)
    if sharding is not None and sharding.mesh.manual_axes:
        return aval.update(sharding=sharding.update(spec=jax.P()))
    return compat.abstract(aval)
