"""Normalisations and softmaxes. Statistics are taken in at least float32."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from ipujax.importers.onnx.operators.registry import Array, along, operator, widened


def _moments(x: Array, axes: tuple[int, ...]) -> tuple[Array, Array]:
    """Return the mean and the variance.

    For 16-bit floats, one pass in float32 loses no more than their own rounding did, and the backward pass
    then keeps no float32 copy.
    """
    wide = widened(x)
    mean = wide.mean(axes, keepdims=True)
    if wide.dtype != x.dtype:
        return mean, jnp.maximum(jnp.square(wide).mean(axes, keepdims=True) - jnp.square(mean), 0)
    return mean, jnp.square(x - mean).mean(axes, keepdims=True)


def _standardized(x: Array, axes: tuple[int, ...], epsilon: float) -> tuple[Array, Array, Array]:
    """Return an array with zero mean and unit variance over these axes, its mean, and 1 / its deviation."""
    wide = widened(x)
    mean = wide.mean(axes, keepdims=True)
    centred = wide - mean
    inverse = jax.lax.rsqrt(jnp.square(centred).mean(axes, keepdims=True) + epsilon)
    return (centred * inverse).astype(x.dtype), mean, inverse


def _from(axis: int, x: Array) -> tuple[int, ...]:
    return tuple(range(axis % x.ndim, x.ndim))


@operator("LayerNormalization")
def layer_norm(
    x: Array, scale: Array, bias: Array = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Any:
    y, mean, inverse = _standardized(x, _from(axis, x), epsilon)
    return y * scale if bias is None else y * scale + bias, mean, inverse


@operator("RMSNormalization")
def rms_norm(x: Array, scale: Array, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Array:
    wide = widened(x)
    inverse = jax.lax.rsqrt(jnp.square(wide).mean(_from(axis, x), keepdims=True) + epsilon)
    return (wide * inverse).astype(x.dtype) * scale


@operator("BatchNormalization", fixed=("mean", "variance"))
def batch_norm(
    x: Array,
    scale: Array,
    bias: Array,
    mean: Array,
    variance: Array,
    *,
    outputs: int,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    spatial: int = 1,
) -> Any:
    """Normalise each channel. Before opset 14, a node was in training mode if it had several results."""
    if not spatial:
        raise ValueError("spatial=0 is not supported")
    running = ()
    if training_mode or outputs > 1:
        own = [each.ravel() for each in _moments(x, (0, *range(2, x.ndim)))]
        running = (
            momentum * old + (1 - momentum) * new.astype(old.dtype) for old, new in zip((mean, variance), own)
        )
        mean, variance = own
    factor = scale * jax.lax.rsqrt(widened(variance) + epsilon)
    mean, factor, bias = (along(each, 1, x.ndim) for each in (mean, factor, bias))
    return ((widened(x) - mean) * factor + bias).astype(x.dtype), *running


@operator("InstanceNormalization")
def instance_norm(x: Array, scale: Array, bias: Array, *, epsilon: float = 1e-5) -> Array:
    return _standardized(x, _from(2, x), epsilon)[0] * along(scale, 1, x.ndim) + along(bias, 1, x.ndim)


@operator("GroupNormalization")
def group_norm(
    x: Array, scale: Array, bias: Array, *, num_groups: int, epsilon: float = 1e-5, stash_type: int = 1
) -> Array:
    """Normalise groups of channels. Opset 18 has a scale for each group, and later ones for each channel."""
    y = _standardized(x.reshape(len(x), num_groups, -1), (2,), epsilon)[0].reshape(x.shape)
    scale, bias = (along(each.repeat(x.shape[1] // each.size), 1, x.ndim) for each in (scale, bias))
    return y * scale + bias


@operator("LpNormalization")
def lp_norm(x: Array, *, axis: int = -1, p: int = 2) -> Array:
    total = (abs(widened(x)) ** p).sum(axis, keepdims=True)
    return (x / jnp.where(total == 0, 1, total) ** (1 / p)).astype(x.dtype)


@operator("LRN")
def local_response_norm(
    x: Array, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Array:
    window, padding = [1] * x.ndim, [(0, 0)] * x.ndim
    window[1], padding[1] = size, ((size - 1) // 2, size // 2)
    squares = jax.lax.reduce_window(jnp.square(widened(x)), 0.0, jax.lax.add, window, (1,) * x.ndim, padding)
    return (x / (bias + alpha / size * squares) ** beta).astype(x.dtype)


def _log_softmax(x: Array, axis: int) -> Array:
    return jax.nn.log_softmax(widened(x), axis).astype(x.dtype)


def _hardmax(x: Array, axis: int) -> Array:
    return jax.nn.one_hot(jnp.argmax(x, axis), x.shape[axis], dtype=x.dtype, axis=axis)


def _register_softmax(name: str, fn: Callable[[Array, int], Array]) -> None:
    @operator(name)
    def over_one_axis(x: Array, *, axis: int = -1) -> Array:
        return fn(x, axis)

    @operator(name, before=13)
    def over_all_later_axes(x: Array, *, axis: int = 1) -> Array:
        return fn(x.reshape(*x.shape[:axis], math.prod(x.shape[axis:])), -1).reshape(x.shape)


_register_softmax("Softmax", jax.nn.softmax)
_register_softmax("LogSoftmax", _log_softmax)
_register_softmax("Hardmax", _hardmax)
