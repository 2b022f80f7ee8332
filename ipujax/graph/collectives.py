"""Run the collectives of a `shard_map` as array operations on the rows of all its devices."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.graph import devices
from ipujax.graph.constraints import permuted
from ipujax.graph.devices import Axes
from ipujax.graph.ir import Node

SUMS = frozenset({"psum", "psum_invariant", "unreduced_psum"})


def _sum(x: Any, dims: tuple[int, ...]) -> jax.Array:
    return jax.lax.reduce_or(x, dims) if x.dtype == bool else jax.lax.reduce_sum(x, dims)


_REDUCERS: dict[str, Callable[..., jax.Array]] = {
    **dict.fromkeys((*SUMS, "reduce_scatter", "unreduced_reduce_scatter"), _sum),
    **dict.fromkeys(("pmax", "pmax_scatter", "unreduced_pmax"), jax.lax.reduce_max),
    **dict.fromkeys(("pmin", "pmin_scatter", "unreduced_pmin"), jax.lax.reduce_min),
    "pxor": jax.lax.reduce_xor,
}
# They change only what a type says about the devices.
CASTS = frozenset({
    "preduced", "pvary", "reduced_vary_cast", "reduced_vary_cast_p", "vary_unreduced_cast",
    "vary_unreduced_cast_p",
})  # fmt: skip


def axis_names(node: Node) -> tuple[Any, ...]:
    """Return the axes that a collective acts along. A `vmap` leaves numbers of dimensions among them."""
    names = node.params.get("axis_name", ())
    if node.name in CASTS or node.name in _REDUCERS:
        names = node.params.get("axes", names)
    return tuple(names) if isinstance(names, tuple | list | frozenset) else (names,)


def run_collective(node: Node, operands: list[Any], mesh: Axes) -> list[Any]:
    """Return one device's results of a collective. `mesh` has the axes that are mapped here."""
    names = axis_names(node)
    axes = {name: mesh[name] for name in names if name in mesh}
    dims = tuple(name for name in names if type(name) is int)
    outer = tuple(name for name in names if name not in axes and name not in dims)
    if node.name in CASTS:
        return node.apply(*operands, axes=outer) if outer else operands
    if node.name in _REDUCERS and "axes" in node.params:
        reduce = _REDUCERS[node.name]
        results = [_reduced(node, reduce(x, dims) if dims else x, axes) for x in operands]
        return node.apply(*results, axes=outer) if outer else results
    if outer or node.name not in _RULES:
        raise NotImplementedError(
            f"ipujax cannot plan the {node.name} over {names} at {node.source}; use psum, pmax, pmin, "
            "all_gather, psum_scatter, all_to_all or ppermute, over axes of a shard_map inside the call"
        )
    if node.name == "ppermute":  # it alone numbers devices in the mesh's order, however its axes are given
        axes = {name: size for name, size in mesh.items() if name in axes}
    return [_RULES[node.name](node, axes, *operands)]


def _groups(node: Node, axes: Axes) -> np.ndarray:
    """Return the devices of each group that communicates, one group a row."""
    return np.array(node.params.get("axis_index_groups") or [range(devices.count(axes))])


def _by_group(x: Any, groups: np.ndarray, axes: Axes) -> jax.Array:
    """Return every device's `x`, as `[group, member, ...]`."""
    rows = _taken(devices.gathered(x, axes), groups.ravel())
    return rows.reshape(*groups.shape, *jnp.shape(x))


def _to_members(results: jax.Array, groups: np.ndarray, axes: Axes) -> jax.Array:
    """Give each device its own entry of an array that `_by_group` has arranged."""
    rows = jax.lax.collapse(results, 0, 2)
    return devices.own_row(_taken(rows, np.argsort(groups.ravel())), axes)


def _taken(rows: jax.Array, indices: np.ndarray) -> jax.Array:
    if np.array_equal(indices, np.arange(len(rows))):
        return rows
    return rows.at[indices].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _within_groups(node: Node, x: Any, axes: Axes, combine: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """Return what `combine` makes of the rows of a device's group."""
    rows = devices.gathered(x, axes)
    groups = node.params.get("axis_index_groups")
    if groups is None:
        return combine(rows)
    results = jnp.stack([combine(_taken(rows, np.array(group))) for group in groups])
    group_of = {device: number for number, group in enumerate(groups) for device in group}
    return devices.own_row(_taken(results, np.array([group_of[i] for i in range(len(rows))])), axes)


def _reduced(node: Node, x: Any, axes: Axes) -> jax.Array:
    if devices.count(axes) == 1:
        return x
    return _within_groups(node, x, axes, lambda rows: _REDUCERS[node.name](rows, (0,)))


def _axis_index(node: Node, axes: Axes) -> jax.Array:
    return devices.own_row(jax.lax.iota(node.outputs[0].dtype, devices.count(axes)), axes)


def _all_gather(node: Node, axes: Axes, x: Any) -> jax.Array:
    def combine(rows: jax.Array) -> jax.Array:
        rows = devices.on_all(rows, axes)
        return jnp.moveaxis(rows, 0, node.params["all_gather_dimension"]).reshape(node.outputs[0].shape)

    return _within_groups(node, x, axes, combine)


def _reduce_scatter(node: Node, axes: Axes, x: Any) -> jax.Array:
    groups = _groups(node, axes)
    totals = _REDUCERS[node.name](_by_group(x, groups, axes), (1,))
    blocks = devices.blocks_as_rows(totals, 1 + node.params["scatter_dimension"], groups.shape[1])
    return _to_members(blocks.swapaxes(0, 1), groups, axes).reshape(node.outputs[0].shape)


def _all_to_all(node: Node, axes: Axes, x: Any) -> jax.Array:
    groups = _groups(node, axes)
    blocks = devices.blocks_as_rows(x, node.params["split_axis"], groups.shape[1])
    received = _to_members(_by_group(blocks, groups, axes).swapaxes(1, 2), groups, axes)
    return jnp.moveaxis(received, 0, node.params["concat_axis"]).reshape(node.outputs[0].shape)


def _ppermute(node: Node, axes: Axes, x: Any) -> jax.Array:
    rows = devices.gathered(x, axes)
    if len(along := devices.long_axes(axes)) == 1:
        senders = {destination: source for source, destination in node.params["perm"]}
        return devices.own_row(permuted(rows, along[0], list(map(senders.get, range(len(rows))))), axes)
    sources = np.full(len(rows), len(rows))
    for source, destination in node.params["perm"]:
        sources[destination] = source
    if len(node.params["perm"]) < len(rows):  # a device that is sent nothing gets zeros
        rows = jnp.concatenate([rows, jnp.zeros_like(rows[:1])])
    return devices.own_row(_taken(rows, sources), axes)


def _pbroadcast(node: Node, axes: Axes, x: Any, *source: Any) -> jax.Array:
    return devices.gathered(x, axes)[source[0] if source else node.params["source"]]


def _ragged_all_to_all(node: Node, axes: Axes, *operands: Any) -> jax.Array:
    """Exchange ragged slices, by finding for each row of the output the slice that lands on it."""
    x, output, starts, sizes, landings, _ = operands
    members = _groups(node, axes).shape[1]

    def received(numbers: jax.Array) -> jax.Array:
        """Return the senders' numbers for the slices that come here, as `[sender, slice]`."""
        groups = _groups(node, axes)
        by_receiver = _by_group(numbers.reshape(members, -1), groups, axes)
        return _to_members(by_receiver.swapaxes(1, 2), groups, axes)

    senders_starts = received(starts) + len(x) * jnp.arange(members)[:, None]
    offsets = jnp.arange(len(output))[:, None, None] - received(landings)
    lands = (offsets >= 0) & (offsets < received(sizes))
    sources = jnp.where(lands, senders_starts + offsets, 0).max((1, 2))
    sent = _within_groups(node, x, axes, lambda rows: jax.lax.collapse(rows, 0, 2))
    return jnp.where(lands.any((1, 2)).reshape(-1, *(1,) * (output.ndim - 1)), sent[sources], output)


_RULES: dict[str, Callable[..., jax.Array]] = {
    **dict.fromkeys(("all_gather", "all_gather_invariant", "all_gather_reduced"), _all_gather),
    **dict.fromkeys(("pbroadcast", "pbroadcast_dynamic"), _pbroadcast),
    **dict.fromkeys((name for name in _REDUCERS if name.endswith("scatter")), _reduce_scatter),
    "all_to_all": _all_to_all,
    "axis_index": _axis_index,
    "ppermute": _ppermute,
    "ragged_all_to_all": _ragged_all_to_all,
}
