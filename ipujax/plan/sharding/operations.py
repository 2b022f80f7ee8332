"""Rewrite one operation as each IPU runs it, on its own shards of the operands."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.graph.constraints import permute_p
from ipujax.graph.ir import Builtin, Node, Value
from ipujax.graph.mesh import Sharding
from ipujax.ops import across, traits
from ipujax.ops.indexing import is_indexed
from ipujax.ops.lookups import Lookup
from ipujax.plan.sharding.resharding import Resharder, own_shard, shard_of, sharding_of

_MODE = jax.lax.GatherScatterMode


def add_local(
    out: Resharder, node: Node, operands: Sequence[Value], results: Sequence[Sharding]
) -> Sequence[Value]:
    """Append the nodes that make these shards of a node's results."""
    local = node.replace(inputs=tuple(operands), outputs=tuple(map(shard_of, node.outputs, results)))
    if all(value.sharding is None for value in (*local.inputs, *local.outputs)):
        out.nodes.append(local)
        return local.outputs
    local = local.replace(params={**node.params, **_local_sizes(node, local)})
    if special := _local_builder(node):
        return [special(out, node, local)]
    out.nodes.append(local)
    return local.outputs


def _local_sizes(node: Node, local: Node) -> dict[str, Any]:
    if key := traits(node).shape_param:
        return {key: local.outputs[0].shape}
    for key in node.params.keys() & {"limit_indices", "slice_sizes"}:
        return {key: tuple(map(min, node.params[key], local.inputs[0].shape))}
    return {}


def _iota(out: Resharder, node: Node, local: Node) -> Value:
    (result,) = local.outputs
    dim = node.params["dimension"]
    cut = sharding_of(result).cuts[dim]
    if cut is None:
        out.nodes.append(local)
        return result
    settings = result.shape, dim, result.dtype
    return out.traced(_counted_from, (out.index(cut.axes, node),), settings, result.sharding, node)


def _counted_from(index: Any, shape: tuple[int, ...], dim: int, dtype: Any) -> jax.Array:
    return (jax.lax.broadcasted_iota(jnp.int32, shape, dim) + index * shape[dim]).astype(dtype)


def _random_bits(out: Resharder, node: Node, local: Node) -> Value:
    """Make one IPU's random bits. The emulator takes them from the whole, so no mesh changes them."""
    cuts = sharding_of(local.outputs[0]).cuts

    def own_bits(key: Any) -> jax.Array:
        (bits,) = node.apply(key)
        for dim, cut in enumerate(cuts):
            bits = own_shard(bits, across.shard_index(cut.axes), dim, cut) if cut else bits
        return bits

    out.nodes.append(local.replace(primitive=Builtin(node.name, own_bits), params={}, context=None))
    return local.outputs[0]


def _permute_rows(out: Resharder, node: Node, local: Node) -> Value:
    (rows,) = local.inputs
    params = {"axes": node.params["constraint"].closed, "sources": node.params["sources"]}
    return out.collective(across.PERMUTE, rows, sharding_of(rows), node, **params)


def _starts(out: Resharder, node: Node, table: Value) -> tuple[list[Value], tuple[int, ...]]:
    """Return the shard's index for each column of the indices that picks cut rows, and those columns."""
    lookup = Lookup.of(node)
    cuts = sharding_of(table).cuts
    chosen = {column: cuts[dim] for column, dim in enumerate(lookup.indexed_axes) if dim in lookup.row_axes}
    indices = {column: out.index(cut.axes, node) for column, cut in chosen.items() if cut}
    return list(indices.values()), tuple(indices)


def _last_starts(lookup: Lookup) -> tuple[int, ...]:
    """Return, for each column of the indices, the last at which the window is inside the whole table."""
    return tuple(lookup.table.shape[dim] - lookup.window_shape[dim] for dim in lookup.indexed_axes)


def _gather(out: Resharder, node: Node, local: Node) -> Value:
    """Look up the rows that this IPU holds, and give zeros for the others."""
    table, indices = local.inputs
    shards, columns = _starts(out, node, table)
    if not columns:
        out.nodes.append(local)
        return local.outputs[0]
    lookup = Lookup.of(node)
    lengths = tuple(table.shape[lookup.indexed_axes[column]] for column in columns)
    lasts = _last_starts(lookup)
    clipped = out.traced(_own_indices, (indices, *shards), (columns, lengths, lasts, False), None, node)
    own = clipped
    if node.params["mode"] is _MODE.FILL_OR_DROP:  # the IPU of the nearest row gives the fill value
        own = out.traced(_own_indices, (indices, *shards), (columns, lengths, lasts, True), None, node)
    (result,) = local.outputs
    rows = Value(result.shape, result.dtype)
    mode = _MODE.CLIP if own is clipped else _MODE.FILL_OR_DROP
    params = {**local.params, "mode": mode, "unique_indices": False}
    out.nodes.append(local.replace(inputs=(table, own), outputs=(rows,), params=params))
    settings = columns, lengths, lookup.lookup_axes
    return out.traced(_own_rows, (rows, clipped), settings, result.sharding, node)


def _scatter(out: Resharder, node: Node, local: Node) -> Value:
    """Update the rows that this IPU holds, and drop the other updates."""
    table, indices, updates = local.inputs
    shards, columns = _starts(out, node, table)
    params = dict(local.params)
    if columns:
        lookup = Lookup.of(node)
        lasts = _last_starts(lookup)
        lengths = tuple(table.shape[lookup.indexed_axes[column]] for column in columns)
        settings = columns, lengths, lasts, params["mode"] is not _MODE.CLIP
        indices = out.traced(_own_indices, (indices, *shards), settings, None, node)
        params["mode"] = _MODE.FILL_OR_DROP
    if (result := sharding_of(local.outputs[0])).partial:  # each IPU adds its own updates
        table = out.resharded(table, result, node)
    params |= {"indices_are_sorted": False, "unique_indices": False}  # padding is neither
    out.nodes.append(local.replace(inputs=(table, indices, updates), params=params))
    return local.outputs[0]


def _own_indices(indices: Any, *given: Any) -> jax.Array:
    """Count indices from the shard's first row. One outside the table is clipped, or else stays outside."""
    *shards, columns, lengths, lasts, stays_outside = given
    indices = indices.astype(jnp.int32)
    clipped = jax.lax.clamp(np.int32(0), indices, jnp.broadcast_to(np.int32(lasts), indices.shape))
    own = clipped
    for shard, column, length in zip(shards, columns, lengths):
        own = own - shard * (length * (np.arange(len(lasts)) == column)).astype(np.int32)
    return jax.lax.select(clipped == indices, own, jnp.full_like(own, -1)) if stays_outside else own


def _own_rows(
    rows: Any, indices: Any, columns: Sequence[int], lengths: Sequence[int], lookup_dims: Sequence[int]
) -> jax.Array:
    chosen = [jax.lax.index_in_dim(indices, column, -1, keepdims=False) for column in columns]
    is_own = (chosen[0] >= 0) & (chosen[0] < lengths[0])
    for index, length in zip(chosen[1:], lengths[1:]):
        is_own &= (index >= 0) & (index < length)
    return jax.lax.select(
        jax.lax.broadcast_in_dim(is_own, rows.shape, lookup_dims), rows, jnp.zeros_like(rows)
    )


def _local_builder(node: Node) -> Callable[[Resharder, Node, Node], Value] | None:
    """Return how an IPU runs an operation that has to know which shard it has."""
    operation = traits(node)
    if is_indexed(node):
        return _gather if operation.is_lookup else _scatter
    if operation.is_positional:
        return _random_bits if operation.is_random else _iota
    return _permute_rows if node.primitive is permute_p else None
