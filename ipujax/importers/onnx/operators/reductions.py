"""Reductions, running sums, rankings and losses."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.importers.onnx.operators.registry import Array, cast, choose, ints, library, operator, widened


def _extreme(dtype: Any, is_largest: bool) -> Any:
    """Return the end of a type's range, which is the other end's reduction of nothing."""
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.iinfo(dtype).max if is_largest else jnp.iinfo(dtype).min
    if dtype == np.bool_:
        return is_largest
    return np.inf if is_largest else -np.inf


def _max(x: Array, **axes: Any) -> Array:
    return x.max(**axes, initial=None if x.size else _extreme(x.dtype, is_largest=False))


def _min(x: Array, **axes: Any) -> Array:
    return x.min(**axes, initial=None if x.size else _extreme(x.dtype, is_largest=True))


def _l2(x: Array, **axes: Any) -> Array:
    """Return the Euclidean norm, with a gradient of zero at zero, as in PyTorch."""
    squares = jnp.square(x).sum(**axes)
    return jnp.where(squares == 0, 0, jnp.sqrt(jnp.where(squares == 0, 1, squares)))


_REDUCTIONS = {
    "ReduceL1": lambda x, **axes: abs(x).sum(**axes),
    "ReduceL2": _l2,
    "ReduceLogSum": lambda x, **axes: jnp.log(x.sum(**axes)),
    "ReduceLogSumExp": jax.nn.logsumexp,
    "ReduceMax": _max,
    "ReduceMean": lambda x, **axes: x.mean(**axes),
    "ReduceMin": _min,
    "ReduceProd": lambda x, **axes: x.prod(**axes),
    "ReduceSum": lambda x, **axes: x.sum(**axes),
    "ReduceSumSquare": lambda x, **axes: jnp.square(x).sum(**axes),
}


def _reduction(fn: Callable[..., Array]) -> Callable[..., Array]:
    def reduce(x: Array, axes: Any = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0) -> Array:
        axis = ints(axes)
        wide = widened(x) if jnp.issubdtype(x.dtype, jnp.floating) else x
        y = fn(wide, axis=axis if axis or noop_with_empty_axes else None, keepdims=bool(keepdims))
        return y.astype(x.dtype)

    return reduce


def _position(name: str) -> Callable[..., Array]:
    def find(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Array:
        xp = library(x)
        index = getattr(xp, name)(xp.flip(x, axis) if select_last_index else x, axis, keepdims=bool(keepdims))
        return x.shape[axis] - 1 - index if select_last_index else index

    return find


def _running(name: str, neutral: int) -> Callable[..., Array]:
    def accumulate(x: Array, axis: Array, *, exclusive: int = 0, reverse: int = 0) -> Array:
        xp, at = library(x), axis.item()
        x = xp.flip(x, at) if reverse else x
        if exclusive:
            widths = [(0, 0)] * x.ndim
            widths[at] = 1, 0
            x = xp.pad(x, widths, constant_values=neutral)[tuple(map(slice, x.shape))]
        totals = getattr(xp, name)(x, at, x.dtype)
        return xp.flip(totals, at) if reverse else totals

    return accumulate


for _name, _fn in _REDUCTIONS.items():
    operator(_name, static=("axes",))(_reduction(_fn))
operator("ArgMax")(_position("argmax"))
operator("ArgMin")(_position("argmin"))
operator("CumSum", static=("axis",))(_running("cumsum", 0))
operator("CumProd", static=("axis",))(_running("cumprod", 1))


@operator("TopK", static=("k",))
def top_k(x: Array, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    def turned(y: Array) -> Array:
        if largest:
            return y
        return ~y if jnp.issubdtype(y.dtype, jnp.integer) else -y

    values, indices = jax.lax.top_k(turned(jnp.moveaxis(x, axis, -1)), np.asarray(k).item())
    return jnp.moveaxis(turned(values), -1, axis), cast(jnp.moveaxis(indices, -1, axis), np.int64)


@operator("NegativeLogLikelihoodLoss", fixed=("weights",))
def negative_log_likelihood(
    scores: Array, labels: Array, weights: Array = None, *, ignore_index: Any = None, reduction: str = "mean"
) -> Array:
    counts = jnp.ones(labels.shape, bool) if ignore_index is None else labels != ignore_index
    labels = jnp.where(counts, labels, 0)
    picked = widened(jnp.take_along_axis(scores, labels[:, None], 1).squeeze(1))
    shares = jnp.where(counts, 1 if weights is None else jnp.take(weights, labels), 0).astype(picked.dtype)
    losses = jnp.where(counts, -picked * shares, 0)
    totals = {"none": lambda: losses, "sum": losses.sum, "mean": lambda: losses.sum() / shares.sum()}
    return choose("reduction", reduction, totals)().astype(scores.dtype)


@operator("SoftmaxCrossEntropyLoss", fixed=("weights",))
def cross_entropy(
    logits: Array, labels: Array, weights: Array = None, *, ignore_index: Any = None, reduction: str = "mean"
) -> Any:
    scores = jax.nn.log_softmax(widened(logits), 1)
    loss = negative_log_likelihood(scores, labels, weights, ignore_index=ignore_index, reduction=reduction)
    return loss.astype(logits.dtype), scores.astype(logits.dtype)
