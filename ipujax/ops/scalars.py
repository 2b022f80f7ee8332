"""Work out what follows from known scalars while planning, in NumPy and without compiling anything."""

import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from ipujax.graph.ir import Builtin, Node, Value
from ipujax.ops.registry import is_view, traits
from ipujax.ops.rule import NARROW
from ipujax.ops.views import broadcast

# NumPy and XLA agree on these to the bit.
_EXACT: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "select_n": lambda which, *cases: np.choose(which.astype(int), cases, mode="clip"),
}
_NUMBERS = bool, int, float, np.generic, np.ndarray
_ROOTS = {0.5: "sqrt", -0.5: "rsqrt"}
_LARGEST_POWER = 16


def of_literal(value: Value) -> np.ndarray | None:
    """Return a literal's number, unless it is traced, complex or a key. Any other value gives None."""
    if not value.is_literal or not isinstance(value.dtype, np.dtype) or value.dtype.kind == "c":
        return None
    data = getattr(value.data, "val", value.data)  # JAX may wrap a literal, to keep its weak type
    return np.asarray(data).astype(value.dtype) if isinstance(data, _NUMBERS) and not value.opaque else None


def identity(literal: Value) -> Hashable:
    """Return a key that literals share only if they have the same type and bits."""
    number = of_literal(literal)
    return literal if number is None else (literal.dtype, number.tobytes())


def evaluate(node: Node, operands: Sequence[np.ndarray | None]) -> np.ndarray | None:
    """Return each element of a node's result, from that of each operand, if no rounding option changes it."""
    if any(operand is None for operand in operands) or node.channel or isinstance(node.primitive, Builtin):
        return None
    operation = traits(node)
    if _repeats_elements(node):
        return operands[0]
    if not operation.is_cast and node.name not in _EXACT:
        return None
    dtype = node.outputs[0].dtype
    with np.errstate(all="ignore"):
        if operation.is_cast:
            source = np.asarray(operands[0])
            result = source.astype(dtype)
            is_exact = result.dtype.kind != "c" and np.array_equal(result.astype(source.dtype), source)
            is_nearest = dtype == np.float32 and source.dtype.kind in "iu"
            return result if is_exact or is_nearest else None
        if operation.rounds and dtype in NARROW:
            return None
        return np.asarray(_EXACT[node.name](*operands)).astype(dtype)


def repeat(literal: Value, node: Node) -> Node:
    """Return a view that gives a node's result, all of whose elements are this literal."""
    return node if is_view(node) else broadcast(literal, node.outputs[0], node)


def counting(node: Node | None) -> np.ndarray | None:
    """Return the result of a node that counts along a vector, as `arange` does."""
    if node is None or node.name != "iota" or len(node.outputs[0].shape) != 1:
        return None
    return np.arange(node.outputs[0].size).astype(node.outputs[0].dtype)


def is_zeros(value: Value, makers: Mapping[Value, Node]) -> bool:
    """Return whether a value is a real, positive zero, or only repeats one."""
    while (maker := makers.get(value)) and _repeats_elements(maker):
        value = maker.inputs[0]
    number = of_literal(value)
    return number is not None and not any(number.tobytes())


def _repeats_elements(node: Node) -> bool:
    operation = traits(node)
    return operation.is_view and (operation.is_broadcast or operation.selects) and not node.channel


def as_products_and_roots(node: Node, operands: Sequence[np.ndarray | None]) -> list[Node]:
    """Return the nodes that stand for a power with a whole or half exponent. For any other there are none.

    They are priced as products and roots, but keep what `pow` gives for zeros and infinities.
    """
    if node.name != "pow" or operands[1] is None or node.outputs[0].dtype.kind == "c":
        return []
    exponent = float(operands[1])
    base, (result,) = node.inputs[0], node.outputs
    if base.shape != result.shape:
        return []
    if exponent.is_integer() and abs(exponent) <= _LARGEST_POWER:
        params = {"y": int(exponent)}
        return [node.replace(primitive=_power("integer_pow", exponent), inputs=(base,), params=params)]
    if exponent in _ROOTS:
        return [node.replace(primitive=_power(_ROOTS[exponent], exponent), inputs=(base,))]
    if exponent / 3 in _ROOTS and result.itemsize >= 4:  # a narrow root would be rounded too coarsely
        root = result.another()
        return [
            node.replace(
                primitive=_power(_ROOTS[exponent / 3], exponent / 3), inputs=(base,), outputs=(root,)
            ),
            node.replace(primitive=jax.lax.integer_pow_p, inputs=(root,), params={"y": 3}),
        ]
    return []


@functools.cache
def _power(name: str, exponent: float) -> Builtin:
    return Builtin(name, lambda x, **_: jax.lax.pow(x, jax.lax.full_like(x, exponent)))
