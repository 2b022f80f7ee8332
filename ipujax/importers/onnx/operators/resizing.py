"""Resizing, one axis at a time. Each new element is a weighted sum of a few old ones, found in NumPy."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from ipujax.importers.onnx.operators.registry import Array, along, choose, operator, widened

_ROUNDINGS = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_POLICIES = {"stretch": None, "not_larger": min, "not_smaller": max}


def _sources(mode: str, old: int, new: int, scale: float, start: float, end: float) -> np.ndarray:
    """Return where each new element lies among the old ones."""
    steps = np.arange(new, dtype=float)
    centres, spread = (steps + 0.5) / scale - 0.5, steps * (old - 1) / max(new - 1, 1)
    cropped = start * (old - 1) + (end - start) * (spread if new > 1 else steps + (old - 1) / 2)
    places = {
        "half_pixel": centres,
        "half_pixel_symmetric": centres + (old - new / scale) / 2,
        "pytorch_half_pixel": centres if new > 1 else steps,
        "align_corners": spread,
        "asymmetric": steps / scale,
        "tf_half_pixel_for_nn": centres + 0.5,
        "tf_crop_and_resize": cropped,
    }
    return choose("coordinate_transformation_mode", mode, places)


def _linear(distance: np.ndarray) -> np.ndarray:
    return np.maximum(1 - distance, 0)


def _cubic(a: float, distance: np.ndarray) -> np.ndarray:
    """Return the weights of Keys's cubic convolution."""
    near, far = np.polyval([a + 2, -a - 3, 0, 1], distance), a * np.polyval([1, -5, 8, -4], distance)
    return np.select([distance <= 1, distance < 2], [near, far])


def _interpolated(
    x: Array,
    axis: int,
    sources: np.ndarray,
    kernel: Callable[..., Any],
    radius: int,
    zoom: float,
    is_bounded: bool,
) -> Array:
    reach = math.ceil(radius / zoom)
    taps = np.floor(sources).astype(int) + np.arange(1 - reach, reach + 1)[:, None]
    inside = taps.clip(0, x.shape[axis] - 1)
    weights = kernel(abs(taps - sources) * zoom)
    if is_bounded:
        weights = np.where(taps == inside, weights, 0)
    weights = (weights / weights.sum(0)).astype(x.dtype)
    terms = (jnp.take(x, i, axis, mode="clip") * along(w, axis, x.ndim) for i, w in zip(inside, weights))
    return functools.reduce(jnp.add, terms)


def _nearest(x: Array, axis: int, sources: np.ndarray) -> Array:
    old = x.shape[axis]
    indices, copies = sources.clip(0, old - 1).astype(int), len(sources) // old
    if np.array_equal(indices, np.arange(old).repeat(copies)):
        return jnp.repeat(x, copies, axis)
    return jnp.take(x, indices, axis, mode="clip")


def _targets(old: list[int], scales: Any, sizes: Any, policy: str) -> tuple[list[int], list[float]]:
    """Return the new size and the scale of each axis."""
    if sizes is None or not len(sizes):
        exact = np.asarray(scales, np.float32)
        new_sizes = [int(np.float32(n) * scale) for n, scale in zip(old, exact, strict=True)]
        return new_sizes, list(map(float, scales))
    ratios = [int(new) / n for n, new in zip(old, sizes, strict=True)]
    if pick := choose("keep_aspect_ratio_policy", policy, _POLICIES):
        ratios = [pick(ratios)] * len(old)
    return [int(n * ratio + 0.5) for n, ratio in zip(old, ratios)], ratios


@operator("Resize", static=("roi", "scales", "sizes"))
def resize(
    x: Array,
    roi: Any = None,
    scales: Any = None,
    sizes: Any = None,
    *,
    antialias: int = 0,
    axes: list[int] | None = None,
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    mode: str = "nearest",
    nearest_mode: str = "round_prefer_floor",
) -> Array:
    axes = axes or list(range(x.ndim))
    old = [x.shape[axis] for axis in axes]
    is_cropped = coordinate_transformation_mode == "tf_crop_and_resize"
    boxes = np.reshape(roi, (2, -1)).T.tolist() if is_cropped else [(0, 1)] * len(axes)
    kernels = {
        "nearest": None,
        "linear": (_linear, 1),
        "cubic": (functools.partial(_cubic, cubic_coeff_a), 2),
    }
    kernel = choose("mode", mode, kernels)
    y = widened(x) if kernel else x
    new_sizes, ratios = _targets(old, scales, sizes, keep_aspect_ratio_policy)
    for axis, n, box, new, scale in zip(axes, old, boxes, new_sizes, ratios):
        sources = _sources(coordinate_transformation_mode, n, new, scale, *box)
        if np.array_equal(sources, np.arange(n)):
            continue
        if kernel:
            zoom = min(scale, 1) if antialias else 1
            y = _interpolated(y, axis, sources, kernel[0], kernel[1], zoom, bool(exclude_outside))
        else:
            y = _nearest(y, axis, choose("nearest_mode", nearest_mode, _ROUNDINGS)(sources))
        if is_cropped:
            y = jnp.where(along((sources < 0) | (sources > n - 1), axis, x.ndim), extrapolation_value, y)
    if kernel and jnp.issubdtype(x.dtype, jnp.integer):
        y = jnp.rint(y).clip(jnp.iinfo(x.dtype).min, jnp.iinfo(x.dtype).max)
    return y.astype(x.dtype)


@operator("Resize", "Upsample", static=("scales",), before=11)
def upsample(x: Array, scales: Any, *, mode: str = "nearest") -> Array:
    return resize(
        x, None, scales, mode=mode, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )
