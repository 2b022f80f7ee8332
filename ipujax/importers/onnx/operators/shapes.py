"""Constants, shapes, and operators that only rearrange elements."""

import itertools
import math
from typing import Any

import einops
import numpy as np

from ipujax.importers.onnx.operators.registry import Array, choose, ints, library, numpy_dtype, operator


@operator("Constant")
def constant(
    *,
    value: Any = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Array:
    if value is not None:
        return value
    if value_float is not None or value_floats is not None:
        return np.array(value_floats if value_float is None else value_float, np.float32)
    return np.array(value_ints if value_int is None else value_int, np.int64)


@operator("ConstantOfShape", static=("shape",))
def constant_of_shape(shape: Array, *, value: Any = None) -> Array:
    return np.broadcast_to(np.float32(0) if value is None else value.reshape(()), ints(shape))


@operator("Range", static=("start", "limit", "delta"))
def arange(start: Array, limit: Array, delta: Array, *, stash_type: int = 1) -> Array:
    return np.arange(start.item(), limit.item(), delta.item()).astype(start.dtype)


@operator("EyeLike", values_read=0)
def eye_like(x: Array, *, dtype: int = 0, k: int = 0) -> Array:
    return np.eye(x.shape[0], x.shape[1], k, numpy_dtype(dtype) if dtype else x.dtype)


@operator("Shape", values_read=0)
def shape_of(x: Array, *, start: int = 0, end: int | None = None) -> Array:
    return np.array(x.shape[start:end], np.int64)


@operator("Size", values_read=0)
def size_of(x: Array) -> Array:
    return np.array(x.size, np.int64)


@operator("Identity")
def identity(x: Array) -> Array:
    return x


@operator("Reshape", static=("shape",))
def reshape(x: Array, shape: Array, *, allowzero: int = 0) -> Array:
    return x.reshape([size if size or allowzero else x.shape[axis] for axis, size in enumerate(ints(shape))])


@operator("Flatten")
def flatten(x: Array, *, axis: int = 1) -> Array:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@operator("Squeeze", static=("axes",))
def squeeze(x: Array, axes: Any = None) -> Array:
    return x.squeeze(ints(axes) or None)


@operator("Unsqueeze", static=("axes",))
def unsqueeze(x: Array, axes: Any) -> Array:
    return library(x).expand_dims(x, ints(axes))


@operator("Transpose")
def transpose(x: Array, *, perm: list[int] | None = None) -> Array:
    return library(x).transpose(x, perm)


@operator("Expand", static=("shape",))
def expand(x: Array, shape: Array) -> Array:
    return library(x).broadcast_to(x, np.broadcast_shapes(x.shape, ints(shape)))


@operator("Tile", static=("repeats",))
def tile(x: Array, repeats: Array) -> Array:
    return library(x).tile(x, ints(repeats))


@operator("Concat")
def concatenate(*parts: Array, axis: int) -> Array:
    return library(*parts).concatenate(parts, axis)


@operator("Split", static=("split",))
def split(x: Array, split: Any = None, *, outputs: int, axis: int = 0, num_outputs: int = 0) -> Any:
    """Cut an array into parts of the given sizes, or else into equal ones of which the last may be short."""
    size, sizes = x.shape[axis], ints(split)
    if sizes and sum(sizes) != size:
        raise ValueError(f"parts of {sizes} do not add up to {size}")
    sizes = sizes or [math.ceil(size / outputs)] * outputs
    return tuple(library(x).split(x, [min(end, size) for end in itertools.accumulate(sizes[:-1])], axis))


@operator("Slice", static=("starts", "ends", "axes", "steps"))
def strided_slice(x: Array, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Array:
    index = [slice(None)] * x.ndim
    cuts = zip(ints(axes) or range(x.ndim), ints(starts), ints(ends), ints(steps) or itertools.repeat(1))
    for axis, start, end, step in cuts:
        size = x.shape[axis]
        index[axis] = slice(min(max(start, -size), size), min(max(end, -size - 1), size), step)
    return x[tuple(index)]


@operator("Pad", static=("pads", "axes"), fixed=("value",))
def pad(x: Array, pads: Any, value: Array = None, axes: Any = None, *, mode: str = "constant") -> Array:
    """Pad an array. A negative amount crops it, and what is cropped is not copied into padding."""
    widths = [(0, 0)] * x.ndim
    for axis, low, high in zip(ints(axes) or range(x.ndim), *np.reshape(pads, (2, -1)).tolist(), strict=True):
        widths[axis] = low, high
    xp, added = library(x, value), np.maximum(widths, 0)

    def cropped(y: Array) -> Array:
        return y[tuple(slice(max(-low, 0), n + min(high, 0)) for n, (low, high) in zip(y.shape, widths))]

    if mode != "constant":
        return xp.pad(cropped(x), added, mode)
    return cropped(xp.pad(x, added, constant_values=0 if value is None else xp.reshape(value, ())))


@operator("Trilu", static=("k",))
def triangle(x: Array, k: Any = 0, *, upper: int = 1) -> Array:
    return (library(x).triu if upper else library(x).tril)(x, np.asarray(k).item())


_CHANNELS = {"DCR": "(i j c)", "CRD": "(c i j)"}


@operator("DepthToSpace")
def depth_to_space(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    pattern = f"n {choose('mode', mode, _CHANNELS)} h w -> n c (h i) (w j)"
    return einops.rearrange(x, pattern, i=blocksize, j=blocksize)


@operator("SpaceToDepth")
def space_to_depth(x: Array, *, blocksize: int, mode: str = "DCR") -> Array:
    pattern = f"n c (h i) (w j) -> n {choose('mode', mode, _CHANNELS)} h w"
    return einops.rearrange(x, pattern, i=blocksize, j=blocksize)
