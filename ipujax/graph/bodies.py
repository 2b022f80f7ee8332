"""The jaxprs that primitives hold: which of them are only called, and what stands for the others."""

import functools
import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from ipujax.graph import compat
from ipujax.graph.ir import Builtin, Graph, Node, Value

# Their jaxprs say how two scalars combine.
_COMBINERS = ("reduce", "reduce_window", "scatter", "select_and_scatter")


def held_jaxprs(node: Node) -> list[compat.ClosedJaxpr]:
    if node.name in _COMBINERS or node.name.startswith(("scatter-", "scatter_")):
        return []
    params = (item for param in node.params.values() for item in (param if type(param) is tuple else [param]))
    return [param for param in params if isinstance(param, core.Jaxpr | core.ClosedJaxpr)]


def called(node: Node, jaxprs: Sequence[compat.ClosedJaxpr]) -> compat.ClosedJaxpr | None:
    """The jaxpr that takes a node's operands to its results, if the node is not a loop or a branch."""

    def match(variables: Sequence[Any], values: Sequence[Value]) -> bool:
        types = [Value.of(variable.aval) for variable in variables]
        return [(v.shape, v.dtype, v.opaque) for v in types] == [(v.shape, v.dtype, v.opaque) for v in values]

    for closed in jaxprs:
        jaxpr = compat.opened(closed)[0]
        if match(jaxpr.invars, node.inputs) and match(jaxpr.outvars, node.outputs):
            is_kernel = any(value.opaque for value in node.inputs) or not node.outputs
            return closed if _is_jaxs(node.primitive) and not is_kernel else None
    return None


@functools.cache
def _is_jaxs(primitive: core.Primitive) -> bool:
    """Another library's primitive may do anything with a jaxpr of the right type, such as iterate it."""
    modules = (module for name, module in list(sys.modules.items()) if name.startswith("jax."))
    return any(member is primitive for module in modules for member in vars(module).values())


def sealed(node: Node, bodies: Sequence[Graph]) -> Node:
    """A node whose bodies cannot be opened, such as a Pallas kernel. It runs as it is, but is not free.

    Its parameters say what runs inside it, and how often. One more result, which nothing reads, holds
    room for the largest value that it makes.
    """
    made = (value for body in bodies for inner in body.walk() for value in inner.outputs)
    largest = max(made, key=lambda value: value.nbytes, default=None)
    room = []
    if largest is not None and largest.size:
        room.append(Value(largest.shape, largest.dtype, f"a value inside {node.name}"))

    def run(*operands: Any, **_: Any) -> list[Any]:
        return [*node.apply(*operands), *(jnp.zeros(value.shape, value.dtype) for value in room)]

    return node._replace(
        primitive=Builtin(node.name, run, multiple_results=True),
        outputs=(*node.outputs, *room),
        params={"sealed": tuple(bodies), "runs": _runs(node.params)},
    )


def _runs(params: Mapping[str, Any]) -> int:
    """The size of a kernel's grid. A bound that is known only at run time counts as 1."""
    grid = getattr(params.get("grid_mapping"), "grid", None)
    if grid is None:
        meshes = params.get("meshes") or [params.get("mesh")]
        grid = getattr(meshes[0], "shape", {}).values()
    return math.prod(bound for bound in grid if isinstance(bound, int))
