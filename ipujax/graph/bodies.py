"""Decide which of the jaxprs that primitives hold are only called, and what stands for the others."""

import dataclasses
import functools
import math
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from ipujax.graph import compat
from ipujax.graph.ir import Builtin, Graph, Node, Value

# Their jaxprs say how two scalars combine.
_COMBINERS = ("reduce", "reduce_window", "scatter", "select_and_scatter")
_TENSOR_TYPE = re.compile(r"tensor<((?:\d+x)+)[a-z<]+(1|8|16|32|64)(?!\d)")  # as in tensor<4x8xf32>


def held_jaxprs(node: Node) -> list[compat.ClosedJaxpr]:
    """Return the jaxprs among a node's parameters, unless they only say how two scalars combine."""
    if node.name in _COMBINERS or node.name.startswith(("scatter-", "scatter_")):
        return []
    params = [item for param in node.params.values() for item in (param if type(param) is tuple else [param])]
    return [param for param in params if isinstance(param, compat.JAXPR_TYPES)]


def called(node: Node, jaxprs: Sequence[compat.ClosedJaxpr]) -> compat.ClosedJaxpr | None:
    """Return the jaxpr that takes a node's operands to its results, if the node only calls it."""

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
    """Return a node that runs as it is but is priced by its bodies, such as a Pallas kernel."""
    made = [value for body in bodies for inner in body.walk() for value in inner.outputs]
    params = {"sealed": tuple(bodies), "runs": _runs(node.params)}
    return _with_scratch(node, made, params | {"cost_estimate": node.params.get("cost_estimate")})


def sealed_export(node: Node) -> Node:
    """Seal a function from `jax.export`. Its body is StableHLO, whose FLOPs only XLA can count."""
    exported = node.params["exported"]
    made = []
    for sizes, bits in dict.fromkeys(_TENSOR_TYPE.findall(exported.mlir_module())):
        shape = tuple(map(int, sizes.split("x")[:-1]))
        made.append(Value(shape, jnp.dtype(f"uint{max(int(bits), 8)}")))
    return _with_scratch(node, made, {"flops": _exported_flops(node) if exported.nr_devices == 1 else 0})


def _exported_flops(node: Node) -> int:
    """Count as if the function were exported for the CPU, the one backend that counts without compiling."""
    exported = node.params["exported"]
    if "cpu" not in exported.platforms:
        exported = dataclasses.replace(exported, platforms=("cpu", *exported.platforms[1:]))
    cpu = jax.sharding.make_single_device_sharding(jax.devices("cpu")[0])
    types = (jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=cpu) for value in node.inputs)
    costs = jax.jit(functools.partial(node.apply, exported=exported)).lower(*types).cost_analysis() or {}
    return max(int(costs.get("flops", 0)), 0)


def _with_scratch(node: Node, made: Sequence[Value], params: Mapping[str, Any]) -> Node:
    """Give a node one more result, which reserves memory for the largest value made inside it."""
    largest = max(made, key=lambda value: value.nbytes, default=None)
    scratch = []
    if largest is not None and largest.size:
        scratch.append(Value(largest.shape, largest.dtype, f"a value inside {node.name}"))

    def run(*operands: Any, **_: Any) -> list[Any]:
        return [*node.apply(*operands), *(jnp.zeros(value.shape, value.dtype) for value in scratch)]

    primitive = Builtin(node.name, run, multiple_results=True)
    return node.replace(primitive=primitive, outputs=(*node.outputs, *scratch), params=params)


def _runs(params: Mapping[str, Any]) -> int:
    """Return the size of a kernel's grid. A bound that is known only at run time counts as 1."""
    grid = getattr(params.get("grid_mapping"), "grid", None)
    if grid is None:
        meshes = params.get("meshes") or [params.get("mesh")]
        grid = getattr(meshes[0], "shape", {}).values()
    return math.prod(bound for bound in grid if isinstance(bound, int))
