"""Build the nodes that take a value from one sharding to another, in the graph that each IPU runs."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ipujax.graph.build import Flattener
from ipujax.graph.ir import Builtin, Node, Value
from ipujax.graph.mesh import Axes, DimSharding, Sharding, ipus_along
from ipujax.ops import across
from ipujax.plan.tiles.exchanges import Level

_UNUSED_UID = 2**24 - 1  # a loop is known by its uid, so what is added beside one needs another


def shard_of(value: Value, sharding: Sharding) -> Value:
    """Return a new value with the type of one IPU's part."""
    if not sharding.partial and not any(sharding.cuts):
        return Value(sharding.shape, value.dtype, value.name, opaque=value.opaque)
    return Value(sharding.local_shape, value.dtype, value.name, sharding=sharding)


def sharding_of(value: Value) -> Sharding:
    """Return a value's sharding, which is whole if it has none."""
    return value.sharding or Sharding.whole(value.shape)


class Resharder:
    """This builder appends to `nodes`. What it adds is reported under the node that it is `beside`."""

    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes

    def resharded(self, x: Value, wanted: Sharding, beside: Node, dtype: Any = None) -> Value:
        """Return a shard as it is `wanted`. A partial sum is added up before it is narrowed to `dtype`."""
        if x.sharding and x.sharding.partial:
            x = self._summed(x, wanted, beside)
        if dtype is not None:
            x = self.cast(x, dtype, beside)
        for dim, cut in enumerate(sharding_of(x).cuts):
            if cut and cut != wanted.cuts[dim]:
                x = self._joined(x, dim, wanted, beside)
        for dim, cut in enumerate(wanted.cuts):
            if cut and not sharding_of(x).cuts[dim]:
                result = sharding_of(x).with_cut(dim, cut)
                x = self.traced(own_shard, (x, self.index(cut.axes, beside)), (dim, cut), result, beside)
        if missing := tuple(axis for axis in wanted.partial if axis not in sharding_of(x).partial):
            x = self.traced(_on_first, (x, self.index(missing, beside)), (), wanted, beside)
        return x

    def cast(self, x: Value, dtype: Any, beside: Node) -> Value:
        if x.dtype == dtype:
            return x
        return self.traced(jax.lax.convert_element_type, (x,), (dtype,), x.sharding, beside)

    def filled(self, x: Value, dim: int, fill: Any, beside: Node) -> Value:
        """Return a shard with `fill` in its padding along a dimension."""
        sharding = sharding_of(x)
        cut = sharding.cuts[dim]
        if cut is None or not cut.is_padded:
            return x
        operands = x, self.index(cut.axes, beside)
        return self.traced(_filled, operands, (dim, sharding.shape[dim], fill), sharding, beside)

    def index(self, axes: Axes, beside: Node) -> Value:
        index = Value((), jnp.dtype(jnp.int32))
        self._add(Node(across.SHARD_INDEX, (), (index,), {"axes": axes}), beside)
        return index

    def collective(self, kind: Builtin, x: Value, result: Sharding, beside: Node, **params: Any) -> Value:
        made = shard_of(x, result)
        self._add(Node(kind, (x,), (made,), params, channel=Level.SHARDS), beside)
        return made

    def traced(
        self,
        fn: Callable[..., Any],
        operands: Sequence[Value],
        settings: tuple[Hashable, ...],
        result: Sharding | None,
        beside: Node,
    ) -> Value:
        """Append the nodes of `fn(*operands, *settings)`, which must make a new array."""
        jaxpr = _jaxpr(fn, tuple((value.shape, value.dtype) for value in operands), settings)
        nodes: list[Node] = []
        (made,) = Flattener().inline(jaxpr, operands, nodes, None)
        for node in nodes:
            self._add(node, beside)
        made.sharding = result if result and (result.partial or any(result.cuts)) else None
        return made

    def _add(self, node: Node, beside: Node) -> None:
        uid = _UNUSED_UID if beside.bodies else beside.uid
        self.nodes.append(node.replace(scope=beside.scope, traceback=beside.traceback, uid=uid))

    def _summed(self, x: Value, wanted: Sharding, beside: Node) -> Value:
        for dim, cut in enumerate(wanted.cuts):
            held = sharding_of(x)
            if cut and not held.cuts[dim] and set(cut.axes) <= set(held.partial):
                left = tuple(axis for axis in held.partial if axis not in cut.axes)
                result = held.with_cut(dim, cut)._replace(partial=left)
                x = self._padded(x, dim, cut, beside)
                x = self.collective(across.REDUCE_SCATTER, x, result, beside, axes=cut.axes, dim=dim)
        held = sharding_of(x)
        if axes := tuple(axis for axis in held.partial if axis not in wanted.partial):
            result = held._replace(partial=tuple(axis for axis in held.partial if axis not in axes))
            x = self.collective(across.ALL_REDUCE, x, result, beside, axes=axes, combine="sum")
        return x

    def _joined(self, x: Value, dim: int, wanted: Sharding, beside: Node) -> Value:
        """Make a dimension whole. If its axis is wanted on another, cut that in the same exchange."""
        held = sharding_of(x)
        cut = held.cuts[dim]
        assert cut is not None
        length = ipus_along(cut.axes) * x.shape[dim]
        padded = held.with_cut(dim, None)._replace(shape=(*held.shape[:dim], length, *held.shape[dim + 1 :]))
        for other, next_cut in enumerate(wanted.cuts):
            if next_cut and next_cut.axes == cut.axes and len(cut.axes) == 1 and not held.cuts[other]:
                dims = {"split_dim": other, "joined_dim": dim}
                x = self._padded(x, other, next_cut, beside)
                padded = padded.with_cut(other, next_cut)
                x = self.collective(across.ALL_TO_ALL, x, padded, beside, axes=cut.axes, **dims)
                break
        else:
            x = self.collective(across.ALL_GATHER, x, padded, beside, axes=cut.axes, dim=dim)
        if not cut.is_padded:
            return x
        return self.traced(trimmed, (x,), (dim, held.shape[dim]), padded._replace(shape=held.shape), beside)

    def _padded(self, x: Value, dim: int, cut: DimSharding, beside: Node) -> Value:
        return self.traced(_padded, (x,), (dim, cut), sharding_of(x), beside) if cut.is_padded else x


@functools.lru_cache(2**10)
def _jaxpr(fn: Callable[..., Any], types: tuple[Any, ...], settings: tuple[Hashable, ...]) -> Any:
    shapes = (jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in types)
    return jax.make_jaxpr(lambda *arrays: fn(*arrays, *settings))(*shapes)


def own_shard(x: Any, index: Any, dim: int, cut: DimSharding) -> jax.Array:
    """Slice the shard of one IPU from a whole array, padding the last."""
    length = cut.length(x.shape[dim])
    padded = _padded(x, dim, cut) if cut.is_padded else x
    return jax.lax.dynamic_slice_in_dim(padded, index * length, length, dim, allow_negative_indices=False)


def trimmed(x: Any, dim: int, size: int) -> jax.Array:
    """Drop the padding beyond `size` along a dimension."""
    return jax.lax.slice_in_dim(x, 0, size, axis=dim)


def _padded(x: Any, dim: int, cut: DimSharding) -> jax.Array:
    widths = [(0, 0, 0)] * x.ndim
    widths[dim] = 0, ipus_along(cut.axes) * cut.length(x.shape[dim]) - x.shape[dim], 0
    return jax.lax.pad(x, jnp.zeros((), x.dtype), widths)


def _filled(x: Any, index: Any, dim: int, size: int, fill: Any) -> jax.Array:
    is_real = jax.lax.iota(jnp.int32, x.shape[dim]) < size - index * x.shape[dim]
    mask = jax.lax.broadcast_in_dim(is_real, x.shape, (dim,))
    return jax.lax.select(mask, x, jax.lax.full_like(x, fill))


def _on_first(x: Any, index: Any) -> jax.Array:
    """Keep a value on the first IPU alone, so that a sum over the IPUs counts it once."""
    return jax.lax.select(index == 0, x, jnp.zeros_like(x))
