"""Run on arrays whose types say how they are sharded over real devices."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax

from ipujax.graph import compat


@contextlib.contextmanager
def replicated(tree: Any) -> Iterator[Any]:
    """A tree with no array split over an explicit mesh axis, since blocks are cut without regard to one.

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
    sharding = getattr(aval, "sharding", None)
    return jax.sharding.reshard(x, sharding) if sharding and any(sharding.spec) else x


def without_shardings(params: Mapping[str, Any]) -> Mapping[str, Any]:
    """An equation's parameters, for operands that are `replicated`."""
    given = [key for key in ("out_sharding", "out_shardings", "sharding") if params.get(key) is not None]
    return {**params, **dict.fromkeys(given)} if given else params


def unsharded_type(aval: Any) -> Any:
    """The type of an operand that is `replicated`. Inside a `shard_map` it still says where it varies."""
    sharding = getattr(aval, "sharding", None)
    if sharding is not None and sharding.mesh.manual_axes:
        return aval.update(sharding=sharding.update(spec=jax.P()))
    return compat.abstract(aval)
