"""Arithmetic, comparisons, activations, casts and random numbers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.importers.onnx.operators.registry import (
    Array,
    along,
    cast,
    choose,
    is_known,
    library,
    numpy_dtype,
    operator,
)

_UNARY = {
    "Abs": "abs", "Acos": "acos", "Acosh": "acosh", "Asin": "asin", "Asinh": "asinh", "Atan": "atan",
    "Atanh": "atanh", "BitwiseNot": "invert", "Ceil": "ceil", "Cos": "cos", "Cosh": "cosh", "Exp": "exp",
    "Expm1": "expm1", "Floor": "floor", "IsNaN": "isnan", "Log": "log", "Log1p": "log1p", "Neg": "negative",
    "Not": "logical_not", "Reciprocal": "reciprocal", "Round": "rint", "Sign": "sign", "Sin": "sin",
    "Sinh": "sinh", "Sqrt": "sqrt", "Tan": "tan", "Tanh": "tanh",
}  # fmt: skip
_BINARY = {
    "Add": "add", "And": "logical_and", "BitwiseAnd": "bitwise_and", "BitwiseOr": "bitwise_or",
    "BitwiseXor": "bitwise_xor", "Equal": "equal", "Greater": "greater", "GreaterOrEqual": "greater_equal",
    "Less": "less", "LessOrEqual": "less_equal", "Mul": "multiply", "Or": "logical_or", "Sub": "subtract",
    "Xor": "logical_xor",
}  # fmt: skip
_VARIADIC = {"Max": "maximum", "Min": "minimum", "Sum": "add"}
_ACTIVATIONS = {
    "Erf": jax.lax.erf,
    "HardSwish": jax.nn.hard_swish,
    "Mish": jax.nn.mish,
    "Relu": jax.nn.relu,
    "Sigmoid": jax.nn.sigmoid,
    "Softplus": jax.nn.softplus,
    "Softsign": jax.nn.soft_sign,
}


def _unary(name: str) -> Callable[..., Array]:
    return lambda x: getattr(library(x), name)(x)


def _binary(name: str) -> Callable[..., Array]:
    return lambda a, b: getattr(library(a, b), name)(a, b)


def _variadic(name: str) -> Callable[..., Array]:
    return lambda first, *others: functools.reduce(_binary(name), others, first)


def _activation(fn: Callable[..., Array]) -> Callable[..., Array]:
    return lambda x: fn(x)


for _name, _function in _UNARY.items():
    operator(_name)(_unary(_function))
for _name, _function in _BINARY.items():
    operator(_name)(_binary(_function))
for _name, _function in _VARIADIC.items():
    operator(_name)(_variadic(_function))
for _name, _fn in _ACTIVATIONS.items():
    operator(_name)(_activation(_fn))


@operator("Div")
def divide(a: Array, b: Array) -> Array:
    """Divide. Integers round towards zero."""
    xp = library(a, b)
    return (a - xp.fmod(a, b)) // b if jnp.issubdtype(a.dtype, jnp.integer) else a / b


@operator("Mod")
def modulo(a: Array, b: Array, *, fmod: int = 0) -> Array:
    return library(a, b).fmod(a, b) if fmod else library(a, b).mod(a, b)


@operator("Pow", fixed=("exponent",))
def power(x: Array, exponent: Array) -> Array:
    """Raise to a power. A known whole one becomes products, as a square should."""
    if not is_known(x) and is_known(exponent) and not exponent.ndim and float(exponent).is_integer():
        return x ** int(exponent)
    return cast(library(x, exponent).power(x, exponent), x.dtype)


@operator("Mean")
def mean(*operands: Array) -> Array:
    return sum(operands[1:], operands[0]) / len(operands)


@operator("BitShift")
def bit_shift(x: Array, bits: Array, *, direction: str) -> Array:
    return choose("direction", direction, {"LEFT": jnp.left_shift, "RIGHT": jnp.right_shift})(x, bits)


@operator("IsInf")
def is_infinite(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    return ((x == -np.inf) & bool(detect_negative)) | ((x == np.inf) & bool(detect_positive))


@operator("Where")
def where(condition: Array, a: Array, b: Array) -> Array:
    return library(condition, a, b).where(condition, a, b)


@operator("Clip", fixed=("min", "max"))
def clip(x: Array, min: Array = None, max: Array = None) -> Array:
    """Clip. A value on a bound keeps its whole gradient, as in PyTorch."""
    xp = library(x, min, max)
    x = x if min is None else xp.where(x < min, min, x)
    return x if max is None else xp.where(x > max, max, x)


@operator("Cast")
def cast_to(x: Array, *, to: int, saturate: int = 1, round_mode: str = "up") -> Array:
    """Convert. The other attributes concern only the 8-bit floats, which are refused."""
    return cast(x, numpy_dtype(to))


@operator("CastLike", values_read=1)
def cast_like(x: Array, like: Array, *, saturate: int = 1, round_mode: str = "up") -> Array:
    return cast(x, like.dtype)


@operator("Celu")
def celu(x: Array, *, alpha: float = 1.0) -> Array:
    return jax.nn.celu(x, alpha)


@operator("Elu")
def elu(x: Array, *, alpha: float = 1.0) -> Array:
    return jax.nn.elu(x, alpha)


@operator("Selu")
def selu(x: Array, *, alpha: float = 1.6732632423543772, gamma: float = 1.0507009873554805) -> Array:
    return gamma * jax.nn.elu(x, alpha)


@operator("Gelu")
def gelu(x: Array, *, approximate: str = "none") -> Array:
    return jax.nn.gelu(x, choose("approximate", approximate, {"none": False, "tanh": True}))


@operator("HardSigmoid")
def hard_sigmoid(x: Array, *, alpha: float = 0.2, beta: float = 0.5) -> Array:
    return jnp.clip(alpha * x + beta, 0, 1)


@operator("LeakyRelu")
def leaky_relu(x: Array, *, alpha: float = 0.01) -> Array:
    return jnp.where(x > 0, x, alpha * x)


@operator("PRelu")
def parametric_relu(x: Array, slope: Array) -> Array:
    return jnp.where(x > 0, x, slope * x)


@operator("Swish")
def swish(x: Array, *, alpha: float = 1.0) -> Array:
    return x * jax.nn.sigmoid(alpha * x)


@operator("ThresholdedRelu")
def thresholded_relu(x: Array, *, alpha: float = 1.0) -> Array:
    return jnp.where(x > alpha, x, 0)


@operator("Shrink")
def shrink(x: Array, *, bias: float = 0.0, lambd: float = 0.5) -> Array:
    return jnp.where(abs(x) > lambd, x - jnp.sign(x) * bias, 0).astype(x.dtype)


@operator("DequantizeLinear", fixed=("scale",))
def dequantize(x: Array, scale: Array, zero: Array = None, *, axis: int = 1) -> Array:
    x = x.astype(scale.dtype)
    return (x if zero is None else x - _per_channel(zero, axis, x)) * _per_channel(scale, axis, x)


@operator("QuantizeLinear", fixed=("scale",))
def quantize(x: Array, scale: Array, zero: Array = None, *, axis: int = 1, saturate: int = 1) -> Array:
    zero = np.zeros((), np.uint8) if zero is None else zero
    steps = jnp.rint(x / _per_channel(scale, axis, x)) + _per_channel(zero, axis, x)
    return steps.clip(jnp.iinfo(zero.dtype).min, jnp.iinfo(zero.dtype).max).astype(zero.dtype)


def _per_channel(value: Array, axis: int, x: Array) -> Array:
    return (value.reshape(()) if value.size == 1 else along(value, axis, x.ndim)).astype(x.dtype)


@operator("Dropout", static=("ratio", "training"))
def dropout(x: Array, ratio: Any = None, training: Any = False, *, new_key: Any, seed: int = 0) -> Any:
    """Drop elements if the node is in training mode. The caller's key decides which, and not the seed."""
    ratio = 0.5 if ratio is None else np.asarray(ratio).item()
    if not (np.any(training) and ratio):
        return x, np.broadcast_to(True, x.shape)
    kept = jax.random.bernoulli(new_key(), 1 - ratio, x.shape)
    return jnp.where(kept, x / (1 - ratio) if ratio < 1 else x, 0), kept


@operator("RandomUniformLike")
def uniform_like(
    x: Array, *, new_key: Any, dtype: int = 0, low: float = 0.0, high: float = 1.0, seed: float = 0.0
) -> Array:
    return jax.random.uniform(new_key(), x.shape, numpy_dtype(dtype) if dtype else x.dtype, low, high)


@operator("RandomNormalLike")
def normal_like(
    x: Array, *, new_key: Any, dtype: int = 0, mean: float = 0.0, scale: float = 1.0, seed: float = 0.0
) -> Array:
    return mean + scale * jax.random.normal(new_key(), x.shape, numpy_dtype(dtype) if dtype else x.dtype)


@operator("Bernoulli")
def bernoulli(p: Array, *, new_key: Any, dtype: int = 0, seed: float = 0.0) -> Array:
    return cast(jax.random.bernoulli(new_key(), p), numpy_dtype(dtype) if dtype else p.dtype)
