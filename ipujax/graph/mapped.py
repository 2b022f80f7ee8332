"""Rewrite a `shard_map`, and so a `pmap`, as the whole computation that its devices do between them.

Its body's nodes are evaluated again, for all devices at once. The trace of that has no mesh in it, and
keeps each node's scope and source line.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import source_info_util
from jax.interpreters import batching

from ipujax.graph import collectives, devices
from ipujax.graph.control import run_control
from ipujax.graph.devices import Axes
from ipujax.graph.ir import Graph, Node, Value
from ipujax.graph.markers import TRANSPOSED, Scope, tag
from ipujax.graph.summed import product_of_all, summed_products

# Under `vmap` these fail, or give what separate devices would not.
_ONE_DEVICE_AT_A_TIME = frozenset({"ffi_call", "pure_callback", "ragged_dot_general", "rng_bit_generator"})


def run_whole(node: Node, *operands: Any) -> list[Any]:
    """Run a node with bodies, whose own nodes have scopes that start from it."""
    with source_info_util.user_context(node.traceback):
        return _run_node(node, list(operands), {})


class Repeats:
    """This remembers which results of maps are one block repeated, so that a later map can share it again.

    That is how a weight which all devices share reaches the backward pass.
    """

    def __init__(self) -> None:
        self._axes: dict[tuple[Value, Any, Any], tuple[Any, ...]] = {}

    def marked(self, node: Node) -> Node:
        """Return a `shard_map` that lists, for each operand, the axes along which its blocks are equal."""
        mesh = tuple(node.params["mesh"].shape.items())
        keys = ((value, spec, mesh) for value, spec in zip(node.inputs, node.params["in_specs"]))
        return node.replace(params={**node.params, "repeats": [self._axes.get(key, ()) for key in keys]})

    def remember(self, node: Node, results: Sequence[Value]) -> None:
        """Note the axes along which each result of a `marked` map repeats one block."""
        mesh = tuple(node.params["mesh"].shape.items())
        body = node.bodies[0]
        operands = zip(body.inputs, node.params["in_specs"], node.params["repeats"])
        varying = {value: _names(spec).difference(repeated) for value, spec, repeated in operands}
        for inner in body.nodes:
            names = set().union(*(varying.get(value, ()) for value in inner.inputs))
            if inner.bodies or inner.has_effects:
                names.update(name for name, _ in mesh)
            elif inner.name not in collectives.CASTS:
                names.update(collectives.axis_names(inner))
            varying.update(dict.fromkeys(inner.outputs, names))
        for value, result, spec in zip(results, body.outputs, node.params["out_specs"]):
            equal = _names(spec).difference(spec.unreduced, varying.get(result, ()))
            equal &= node.params["newly_manual_axes"]
            self._axes[value, spec, mesh] = tuple(name for name, _ in mesh if name in equal)


def _run_node(node: Node, operands: list[Any], mesh: Axes) -> list[Any]:
    if node.name == "shard_map":
        return _run_shard_map(node, operands, mesh)
    if node.bodies:
        return run_control(node, operands, lambda index, _, xs, __: _run_graph(node.bodies[index], xs, mesh))
    if any(name in mesh or type(name) is int for name in collectives.axis_names(node)):
        return collectives.run_collective(node, operands, mesh)
    if devices.count(mesh) > 1 and operands and not _can_be_mapped(node):
        return jax.custom_batching.sequential_vmap(lambda *xs: node.apply(*xs))(*operands)
    return node.apply(*operands)


def _can_be_mapped(node: Node) -> bool:
    if node.name.startswith("random_") and any("rbg" in str(value.dtype) for value in node.inputs):
        return False  # they would use only the first device's key
    return node.name not in _ONE_DEVICE_AT_A_TIME and node.primitive in batching.fancy_primitive_batchers


def _run_shard_map(node: Node, operands: list[Any], outer: Axes) -> list[Any]:
    in_specs, out_specs, sizes = node.params["in_specs"], node.params["out_specs"], node.params["mesh"].shape
    manual = node.params["newly_manual_axes"]
    mesh = {name: size for name, size in {**sizes, **outer}.items() if name in manual or name in outer}
    # The specs of a nested map's residuals also name the axes of the maps around it.
    named = manual.union(*map(_names, (*in_specs, *out_specs))).difference(outer)
    axes = {name: size for name, size in sizes.items() if name in named}
    repeats = node.params.get("repeats") or [()] * len(operands)

    def on_device() -> list[Any]:
        shards = [
            devices.of_first(_shard(x, spec, sizes), {name: sizes[name] for name in repeated})
            for x, spec, repeated in zip(operands, in_specs, repeats, strict=True)
        ]
        results = _run_graph(node.bodies[0], shards, mesh)
        wholes = (_whole(x, spec, sizes) for x, spec in zip(results, out_specs, strict=True))
        return [devices.of_first(x, axes) for x in wholes]

    return devices.on_each(axes, on_device)


def _cuts(spec: Any) -> list[tuple[Any, ...]]:
    """Return the axes that cut each dimension."""
    return [
        entry if isinstance(entry, tuple) else () if entry is None else (entry,) for entry in spec.partitions
    ]


def _names(spec: Any) -> set[Any]:
    return set(spec.unreduced).union(*_cuts(spec))


def _unreduced(spec: Any, axes: Axes) -> Axes:
    """Return the axes along which devices hold terms of a sum."""
    return {name: size for name, size in axes.items() if name in spec.unreduced and size > 1}


def _shard(x: Any, spec: Any, axes: Axes) -> Any:
    """Return one device's part of an operand."""
    for dim, cut in enumerate(_cuts(spec)):
        x = devices.own_block(x, dim, {name: axes[name] for name in cut})
    if terms := _unreduced(spec, axes):
        is_first = devices.own_row(jnp.arange(devices.count(terms)) == 0, terms)
        return jnp.where(is_first, x, jnp.zeros_like(x))
    return x


def _whole(x: Any, spec: Any, axes: Axes) -> Any:
    """Join every device's part of a result."""
    for dim, cut in enumerate(_cuts(spec)):
        x = devices.joined(x, dim, {name: axes[name] for name in cut})
    if terms := _unreduced(spec, axes):
        x = jax.lax.reduce_sum(devices.gathered(x, terms), (0,))
    return x


def _run_graph(graph: Graph, inputs: Sequence[Any], mesh: Axes) -> list[Any]:
    known = dict(zip(graph.inputs, inputs, strict=True))
    summed = summed_products(graph, mesh)

    def read(value: Value) -> Any:
        if value.data is None:
            return known[value]
        # A literal's own type would bring the body's mesh with it.
        return value.data if isinstance(value.data, jax.Array) else np.asarray(value.data, value.dtype)

    for node in graph.nodes:
        operands = list(map(read, node.inputs))
        with _traced_as(node):
            if node.name == "dot_general" and node.outputs[0] in summed.products:
                results = [product_of_all(node, summed.products[node.outputs[0]], *operands)]
            elif not summed.sums.isdisjoint(node.outputs):
                results = operands
            else:
                results = _run_node(node, operands, mesh)
        known.update(zip(node.outputs, results, strict=True))
    return list(map(read, graph.outputs))


@contextlib.contextmanager
def _traced_as(node: Node) -> Iterator[None]:
    """Give whatever is traced meanwhile this node's scope and source line."""
    names = source_info_util.current_name_stack()
    names = functools.reduce(lambda stack, name: stack.extend(name), _scope_names(node.scope), names)
    with source_info_util.user_context(node.traceback, name_stack=names):
        yield


def _scope_names(scope: Scope) -> Iterator[str]:
    """Yield the names from which `Scope.enter` would make this scope."""
    if scope.path:
        yield scope.path
    for field in ("ipu", "stage", "origin"):
        if (number := getattr(scope, field)) is not None:
            yield tag(field, number)
    yield from scope.cost_tags()
    if scope.backward:
        yield tag("backward", scope.backward)
    if scope.transposed:
        yield TRANSPOSED
    if scope.recomputed:
        yield "rematted_computation"
