"""Convolutions and pooling, on arrays laid out as `[batch, channels, ...]`."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import einops
import jax
import jax.numpy as jnp
import numpy as np

from ipujax.importers.onnx.operators.registry import Array, along, choose, is_known, operator, widened

Ints = Sequence[int] | None


class _Axis(NamedTuple):
    """How a window slides along one axis."""

    size: int
    taps: int
    stride: int
    dilation: int
    low: int
    high: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def overhang(self) -> int:
        """Return the further padding for a last, partial window, unless that would start in the padding."""
        last = math.ceil((self.size + self.low + self.high - self.span) / self.stride) * self.stride
        return last + self.span - self.size - self.low - self.high if last < self.size + self.low else 0


def _axes(x: Array, kernel: Sequence[int], strides: Ints, dilations: Ints, pads: Ints) -> list[_Axis]:
    rank = len(kernel)
    ones, pads = [1] * rank, pads or [0] * 2 * rank
    columns = x.shape[2:], kernel, strides or ones, dilations or ones, pads[:rank], pads[rank:]
    return [_Axis(*row) for row in zip(*columns, strict=True)]


def _shared(axis: _Axis, total: int, auto_pad: str) -> _Axis:
    """Share padding between the ends of an axis. SAME_UPPER gives an odd element to the upper one."""
    low = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return axis._replace(low=low, high=total - low)


def _is_same(auto_pad: str) -> bool:
    return choose(
        "auto_pad", auto_pad, {"NOTSET": False, "VALID": False, "SAME_UPPER": True, "SAME_LOWER": True}
    )


def _padded(axes: list[_Axis], auto_pad: str) -> list[_Axis]:
    if not _is_same(auto_pad):
        return axes
    totals = ((a.size - 1) // a.stride * a.stride + a.span - a.size for a in axes)
    return [_shared(axis, max(total, 0), auto_pad) for axis, total in zip(axes, totals)]


def _with_bias(y: Array, bias: Array) -> Array:
    """Add a bias to each channel. PyTorch's exporter gives a layer that has none an expanded zero."""
    is_absent = bias is None or (is_known(bias) and not bias.any())
    return y if is_absent else y + along(bias, 1, y.ndim)


@operator("Conv", broadcast=("bias",))
def convolution(
    x: Array,
    w: Array,
    bias: Array = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    axes = _padded(_axes(x, w.shape[2:], strides, dilations, pads), auto_pad)
    y = jax.lax.conv_general_dilated(
        x,
        w.astype(x.dtype),
        window_strides=[a.stride for a in axes],
        padding=[(a.low, a.high) for a in axes],
        rhs_dilation=[a.dilation for a in axes],
        feature_group_count=group,
    )
    return _with_bias(y, bias)


@operator("ConvTranspose", broadcast=("bias",))
def transposed_convolution(
    x: Array,
    w: Array,
    bias: Array = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints = None,
    group: int = 1,
    kernel_shape: Ints = None,
    output_padding: Ints = None,
    output_shape: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    axes = _axes(x, w.shape[2:], strides, dilations, pads)
    extras = output_padding or [0] * len(axes)
    if output_shape or _is_same(auto_pad):
        sizes = output_shape[-len(axes) :] if output_shape else [a.size * a.stride for a in axes]
        totals = ((a.size - 1) * a.stride + a.span + extra - n for a, extra, n in zip(axes, extras, sizes))
        axes = [_shared(axis, total, auto_pad) for axis, total in zip(axes, totals)]
    kernel = einops.rearrange(w, "(g i) o ... -> (g o) i ...", g=group)
    y = jax.lax.conv_general_dilated(
        x,
        jnp.flip(kernel, range(2, w.ndim)).astype(x.dtype),
        window_strides=[1] * len(axes),
        padding=[(a.span - 1 - a.low, a.span - 1 - a.high + extra) for a, extra in zip(axes, extras)],
        lhs_dilation=[a.stride for a in axes],
        rhs_dilation=[a.dilation for a in axes],
        feature_group_count=group,
    )
    return _with_bias(y, bias)


def _pooled(x: Array, start: Any, combine: Any, axes: list[_Axis], ceil_mode: int) -> Array:
    return jax.lax.reduce_window(
        x,
        np.array(start, x.dtype),
        combine,
        window_dimensions=(1, 1, *(a.taps for a in axes)),
        window_strides=(1, 1, *(a.stride for a in axes)),
        padding=[(0, 0), (0, 0), *((a.low, a.high + (a.overhang() if ceil_mode else 0)) for a in axes)],
        window_dilation=(1, 1, *(a.dilation for a in axes)),
    )


@operator("MaxPool")
def max_pool(
    x: Array,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    storage_order: int = 0,
    strides: Ints = None,
) -> Array:
    axes = _padded(_axes(x, kernel_shape, strides, dilations, pads), auto_pad)
    least = jnp.iinfo(x.dtype).min if jnp.issubdtype(x.dtype, jnp.integer) else -np.inf
    return _pooled(x, least, jax.lax.max, axes, ceil_mode)


@operator("AveragePool")
def average_pool(
    x: Array,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints = None,
    pads: Ints = None,
    strides: Ints = None,
    counts_overhang: bool = True,
) -> Array:
    """Average each window. ONNX counts what `ceil_mode` adds as padding, and PyTorch never counts it."""
    axes = _padded(_axes(x, kernel_shape, strides, dilations, pads), auto_pad)
    sums = _pooled(widened(x), 0, jax.lax.add, axes, ceil_mode)

    def counted(axis: _Axis, windows: int) -> np.ndarray:
        taps = np.arange(windows)[:, None] * axis.stride + np.arange(axis.taps) * axis.dilation - axis.low
        end = math.inf if counts_overhang else axis.size + axis.high
        low, high = (-axis.low, end) if count_include_pad else (0, axis.size)
        return ((low <= taps) & (taps < high)).sum(1)

    counts = functools.reduce(np.multiply.outer, map(counted, axes, sums.shape[2:]))
    divisor = int(counts.max()) if counts.min() == counts.max() else counts.astype(sums.dtype)
    return (sums / divisor).astype(x.dtype)


operator("AveragePool", producer="pytorch")(functools.partial(average_pool, counts_overhang=False))


@operator("LpPool")
def lp_pool(
    x: Array,
    *,
    kernel_shape: list[int],
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints = None,
    p: int = 2,
    pads: Ints = None,
    strides: Ints = None,
) -> Array:
    axes = _padded(_axes(x, kernel_shape, strides, dilations, pads), auto_pad)
    return (_pooled(abs(widened(x)) ** p, 0, jax.lax.add, axes, ceil_mode) ** (1 / p)).astype(x.dtype)


@operator("GlobalAveragePool")
def global_average_pool(x: Array) -> Array:
    return widened(x).mean(tuple(range(2, x.ndim)), keepdims=True).astype(x.dtype)


@operator("GlobalMaxPool")
def global_max_pool(x: Array) -> Array:
    return x.max(tuple(range(2, x.ndim)), keepdims=True)
