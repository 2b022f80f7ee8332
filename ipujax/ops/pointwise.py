"""A chain of elementwise operations is one superstep, and needs no memory for its intermediates.

It is priced as the kernels that PopLibs would run. That fuses neighbouring operations, but not one that reads
a broadcast other than a scalar (`analyseExpr` in popops/ExpressionGenerator.cpp), nor a cast of float8. It
also has kernels of its own: softmax multiplies by a reciprocal, and dropout masks and scales in a cheap pass.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from ipujax.graph.ir import Builtin, Node, Shape, Value
from ipujax.hardware import System
from ipujax.ops.dimensions import alike
from ipujax.ops.registry import OPERATIONS, Dimensions, Traits, is_pointwise, is_view, register, traits
from ipujax.ops.rule import Group, Rule, accumulator_dtype, is_float, lanes
from ipujax.ops.tensor import Tensor, Types, types
from ipujax.timing import Count, Work, ceil_div


def _elementwise(names: str, slots: tuple[float, float, float], **fields: Any) -> None:
    register(names, slots=slots, **{"dimensions": alike, "rounds": True} | fields)


_cheap = functools.partial(_elementwise, stays_narrow=True)


def _bitcast_dimensions(node: Node, system: System) -> Dimensions | None:
    return alike(node) if node.inputs[0].shape == node.outputs[0].shape else None


# Slots for one element of (float32, float16, int32), loads and stores included, from PopLibs'
# estimators (popops/popopsCycleEstimators.cpp). The last rows have no kernel there, and are priced
# as the nearest that does. Those that give one of their operands, or its bits, never round.
_ADDITION = 3 / 2, 3 / 4, 7
_NEGATION = 2 / 2, 2 / 4, 6
_MOVE = 1 / 2, 1 / 4, 1 / 2
_cheap("add", _ADDITION, is_linear=True, is_addition=True)
_cheap("add_any", _ADDITION, is_linear=True, is_addition=True, joins_cotangents=True)
_cheap("sub mul", _ADDITION)
_elementwise("fma fmuladd complex", _ADDITION)
_elementwise("running_mean", (2, 1, 26 / 3), is_linear=True)
_cheap("div", (10 / 2, 21 / 4, 277))
_cheap("max min clamp", (3 / 2, 4 / 4, 7), rounds=False)
_cheap("eq lt gt le ge eq_to lt_to le_to is_finite", (14 / 4, 9 / 4, 22 / 4))
_cheap("ne", (20 / 4, 11 / 4, 22 / 4))
_cheap("select_n mask_cotangent", (5, 5, 5), rounds=False, is_linear=True)
_cheap("neg", _NEGATION, rounds=False)
_elementwise("square one_minus_square integer_pow conj real imag sign", _NEGATION)
_cheap("abs", (5 / 2, 5 / 4, 6), rounds=False)
_elementwise("pow", (312, 325, 32))
_elementwise("rem", (133 / 2, 300 / 4, 292))
_elementwise("and or xor not shift_left shift_right_logical shift_right_arithmetic", (7, 7, 7))
_elementwise("clz population_count mulhi", (7, 7, 7))
_elementwise("nextafter", (7, 7, 7), rounds=False)
_elementwise("exp exp2", (6 / 2, 4 / 4, 6))
_elementwise("log log2", (12 / 2, 4 / 4, 12))
_cheap("tanh", (12 / 2, 4 / 4, 12))
_elementwise("log1p expm1 log2p1 exp2m1", (22 / 2, 22 / 4, 22))
_cheap("logistic", (12 / 2, 6 / 4, 12))
_elementwise("sqrt", (10 / 2, 23 / 4, 10))
_elementwise("rsqrt", (8 / 2, 19 / 4, 8))
_cheap("erf erfc", (41, 13, 41))
_elementwise("erf_inv polynomial", (41, 13, 41))
_elementwise("sin cos tan sinpi cospi tanpi", (2304, 25, 2304))
_elementwise("floor ceil round reduce_precision", (6 / 2, 6 / 4, 6))
_elementwise("convert_element_type", (1 / 2, 1 / 2, 2), is_cast=True, is_linear=True)
_elementwise("copy", _MOVE, rounds=False, is_linear=True)
_elementwise("bitcast_convert_type", _MOVE, rounds=False, is_view=True, dimensions=_bitcast_dimensions)
_elementwise("iota", _MOVE, rounds=False, is_positional=True, shape_param="shape")
# The hardware generator (poprand/poprandCycleEstimators.cpp).
_elementwise("random_bits", (1 / 2, 1 / 2, 1 / 2), is_positional=True, is_random=True)
_elementwise("threefry2x32", (100, 100, 100))
_elementwise("acos acosh asin asinh atan atan2 atanh cbrt cosh sinh", (312, 325, 312))
_elementwise("acospi asinpi atanpi atan2pi", (312, 325, 312))
_elementwise("bessel_i0e bessel_i1e digamma lgamma polygamma zeta", (312, 325, 312))
_elementwise("igamma igammac igamma_grad_a random_gamma_grad regularized_incomplete_beta", (2304, 2304, 2304))

_FLOAT32, _FLOAT16, _INTEGER = range(3)  # the entries of an operation's `slots`
_MOST_CHEAP_SLOTS = 16
# How JAX shapes raw bits into a distribution. The IPU's generator does that itself.
_SHAPING = frozenset({
    "add", "bitcast_convert_type", "convert_element_type", "erf_inv", "lt", "max", "mul", "or",
    "shift_right_logical", "sub",
})  # fmt: skip
_BROADCASTING = frozenset({"add", "div", "eq", "ge", "gt", "le", "lt", "max", "min", "mul", "ne", "sub"})


def _running_mean(mean: jax.Array, sample: jax.Array, rate: jax.Array) -> jax.Array:
    wide = mean.astype(accumulator_dtype(mean.dtype))
    moved = wide + rate.astype(wide.dtype) * (sample.astype(wide.dtype) - wide)
    return jnp.where(rate > 0, moved, wide).astype(mean.dtype)  # a skipped sample may be NaN


def _mask_cotangent(x: jax.Array, cotangent: jax.Array) -> jax.Array:
    return jnp.where(cotangent == 0, jnp.zeros_like(x), x)


RUNNING_MEAN = Builtin("running_mean", _running_mean)
MASK_COTANGENT = Builtin("mask_cotangent", _mask_cotangent)


def element_slots(node: Node) -> float:
    """Return the slots that an elementwise node would take for one element, as a kernel of its own."""
    return _slots(node.name)[_kind(node.outputs[0].dtype)]


def is_cheap(node: Node) -> bool:
    """Return whether a node is a view, or elementwise work that is quicker to do again than to keep."""
    return is_view(node) or (is_pointwise(node) and element_slots(node) <= _MOST_CHEAP_SLOTS)


def is_square(node: Node) -> bool:
    """Return whether a node multiplies a value by itself, however that is spelt."""
    if node.name == "mul":
        return node.inputs[0] is node.inputs[1] and node.inputs[0].dtype == node.outputs[0].dtype
    return node.name == "square" or (node.name == "integer_pow" and node.params["y"] == 2)


def may_read_unrepeated(node: Node) -> bool:
    """Return whether an elementwise node means the same when an operand lacks its broadcast axes."""
    operation = traits(node)
    return not operation.is_view and not operation.is_random


def counts_as_arithmetic(operation: Traits) -> bool:
    """Return whether an elementwise operation on floats is a floating-point operation."""
    return operation.rounds and not operation.is_cast


@dataclass(frozen=True)
class Pointwise(Rule):
    """This is the rule of a fused chain of elementwise operations."""

    slots_per_element: float = 0.0
    flops_per_element: int = 0
    kernels: int = 1

    kernel: ClassVar[str] = "pointwise"
    in_place: ClassVar[bool] = True

    def work(self, block: Sequence[Count], cuts: Sequence[Count], system: System) -> Work:
        grain = system.workers * lanes(self.results[0].itemsize) if self.results else 1
        return Work(
            launches=self.kernels, vector_slots=ceil_div(block[0], grain) * grain * self.slots_per_element
        )

    def flops(self) -> int:
        return self.flops_per_element * math.prod(self.sizes)


def fused(
    nodes: Sequence[Node], operands: Sequence[Value], results: Sequence[Value], is_serial: bool
) -> Pointwise:
    """Return the rule of an elementwise chain of one shape. `is_serial` lets a tile take several blocks."""
    shape = nodes[0].outputs[0].shape
    return _chain_rule(shape, types(operands), types(results), _chain_counts(nodes, shape), is_serial)


@functools.lru_cache(2**12)
def _chain_rule(
    shape: Shape, operands: Types, results: Types, counts: tuple[float, int, int], is_serial: bool
) -> Pointwise:
    slots, flops, kernels = counts
    # One store shares its slot with a load.
    slots += sum(itemsize for own, itemsize in (*operands, *results[1:]) if own == shape) / 8

    def tensor(own: Shape, itemsize: int) -> Tensor:
        """Keys have only the leading axes of their bits, and a broadcast operand has some of length one."""
        return Tensor(
            own, itemsize, tuple(axis if size == shape[axis] else None for axis, size in enumerate(own))
        )

    return Pointwise(
        sizes=shape,
        operands=tuple(itertools.starmap(tensor, operands)),
        results=tuple(itertools.starmap(tensor, results)),
        groups=(Group(tuple(range(len(shape))), serial=is_serial),),
        slots_per_element=slots,
        flops_per_element=flops,
        kernels=kernels,
    )


def _chain_counts(nodes: Sequence[Node], shape: Shape) -> tuple[float, int, int]:
    """Count an element's slots and floating-point operations, and the kernels, but not the chain's loads."""
    random: set[Value] = set()
    slots, flops, kernels = 0.0, 0, 0
    can_join = False
    for node in nodes:
        name = node.name
        result = node.outputs[0]
        if name == "random_bits" or (random and _shapes_bits(node, shape, random)):
            random.update(node.outputs)
            if name in ("random_bits", "erf_inv"):
                slots += float32_slots("random_bits")
            continue
        dtype = node.inputs[-1 if name == "select_n" else 0].dtype if node.inputs else jnp.dtype("int32")
        is_product = _is_masking(node) if name == "select_n" else name == "div" and _shares_reciprocal(node)
        own_slots, own_flops, is_alone = _counts(name, is_product, dtype, result.dtype, len(node.inputs))
        slots += _power_slots(node.params["y"], dtype) if name == "integer_pow" else own_slots
        flops += own_flops
        for value in node.inputs:
            is_alone |= 1 < value.size < result.size  # a broadcast
        if is_alone or not can_join:
            if kernels:  # it loads what the last kernel stored
                slots += result.itemsize / 8
            kernels += 1
        can_join = not is_alone
    return slots, flops, max(kernels, 1)


@functools.cache
def _counts(
    name: str, is_product: bool, dtype: Any, result_dtype: Any, arity: int
) -> tuple[float, int, bool]:
    """Count one operation's slots and floating-point operations, and say if it needs its own kernel."""
    slots = _arithmetic_slots("mul" if is_product else name, dtype, result_dtype, arity)
    flops = 1 if counts_as_arithmetic(OPERATIONS[name]) and _kind(dtype) != _INTEGER else 0
    return slots, flops, _is_float8(dtype) or _is_float8(result_dtype)


def _shapes_bits(node: Node, shape: Shape, random: set[Value]) -> bool:
    full = [value for value in node.inputs if value.shape == shape]
    return node.name in _SHAPING and bool(full) and random.issuperset(full)


def _is_masking(selection: Node) -> bool:
    """Return whether a selection is between a float and zero, which is a product with the mask."""
    choices = selection.inputs[1:] if is_float(selection.outputs[0].dtype) else ()
    return len(choices) == 2 and any(map(is_zero, choices))


def is_zero(value: Value) -> bool:
    """Return whether a value is a literal float zero. That is all that a rule may ask of a literal."""
    return value.is_literal and is_float(value.dtype) and not value.data


def _shares_reciprocal(division: Node) -> bool:
    """Return whether one reciprocal serves many elements, so that they are only multiplied."""
    divisor, quotient = division.inputs[1], division.outputs[0]
    return is_float(quotient.dtype) and divisor.size < quotient.size


def _power_slots(exponent: int, dtype: Any) -> float:
    """Return the slots of repeated squaring, and of a reciprocal if the exponent is negative."""
    products = max(abs(exponent).bit_length() + abs(exponent).bit_count() - 2, 1)
    slots = products * _arithmetic_slots("square", dtype, dtype, 1)
    return slots + _arithmetic_slots("div", dtype, dtype, 2) if exponent < 0 else slots


def _is_float8(dtype: Any) -> bool:
    return is_float(dtype) and dtype.itemsize == 1


def apply_in_chain(node: Node, operands: Sequence[Any], shape: Shape) -> list[Any]:
    """Run one node of a chain. Operands may lack axes that the plan broadcasts."""
    if node.name not in _BROADCASTING or all(jnp.shape(operand) != shape for operand in operands):
        operands = [x if jnp.shape(x) == shape else jnp.broadcast_to(x, shape) for x in operands]
    return node.apply(*operands)


def float32_slots(name: str) -> float:
    """Return the slots that an elementwise primitive takes for one float32."""
    return _slots(name)[_FLOAT32]


def _slots(name: str) -> tuple[float, float, float]:
    slots = OPERATIONS[name].slots
    assert slots is not None
    return slots


def _kind(dtype: Any) -> int:
    """Return which of an operation's `slots` applies to a type."""
    if is_float(dtype):
        return _FLOAT16 if dtype.itemsize < 4 else _FLOAT32
    return _FLOAT32 if jnp.issubdtype(dtype, jnp.complexfloating) else _INTEGER


def _arithmetic_slots(name: str, dtype: Any, result_dtype: Any, arity: int) -> float:
    """Count a kernel's slots without its loads, which a fused chain makes only at its edges."""
    if name == "convert_element_type":
        has_integers = _INTEGER in (_kind(dtype), _kind(result_dtype))
        return _slots(name)[_INTEGER if has_integers else _FLOAT32] / 2
    if dtype == jnp.bool_:
        return 5 / 4
    slots = _slots(name)[_kind(dtype)] * max(1, dtype.itemsize // 4) ** 2  # wide types take several steps
    one_vector = 1 / lanes(dtype.itemsize)
    return max(slots - min(arity, 2) * one_vector, one_vector)
