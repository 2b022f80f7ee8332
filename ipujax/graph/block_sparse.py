"""`sparse_matmul` has two primitives: the product, and a dense product sampled at the pattern's blocks.

Each is the other's derivative. Dense operands are `[row or column of the pattern, side, width]`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, mlir

from ipujax.graph import accelerators, compat
from ipujax.graph.pattern import Pattern

_RUN_ELEMENTS = 2**22  # of the rows that are taken at once, which bounds the host's memory


def sparse_matmul(blocks: Any, mask: np.ndarray, x: Any) -> jax.Array:
    """Return `W @ x`, for a matrix `W` of square blocks in a fixed pattern. It also works outside ipujax.

    Args:
        blocks: `[mask.sum(), side, side]`, in the mask's row-major order. The rest of `W` is zero.
        mask: booleans `[rows, columns]`, known when tracing, that say which blocks `W` has.
        x: `[columns * side]`, or `[..., columns * side, n]`.
    """
    pattern = _pattern(mask)
    blocks, x = jnp.asarray(blocks), jnp.asarray(x)
    rows, columns = pattern.shape
    if blocks.ndim != 3 or len(blocks) != pattern.entries or blocks.shape[1] != blocks.shape[2]:
        raise ValueError(
            f"blocks must have shape ({pattern.entries}, side, side), a square block for each True in the "
            f"mask, not {blocks.shape}"
        )
    side = blocks.shape[1]
    inner = max(x.ndim - 2, 0)
    if not x.ndim or x.shape[inner] != columns * side:
        raise ValueError(
            f"x must have {columns * side} rows, for the mask's {columns} columns of blocks of side {side}, "
            f"but its shape is {x.shape}"
        )
    dtype = jnp.result_type(blocks, x)
    if dtype == jnp.bool_:
        raise TypeError("sparse_matmul multiplies numbers, but blocks and x are both booleans")
    x = jnp.moveaxis(x.astype(dtype), inner, 0)
    dense = x.reshape(columns, side, math.prod(x.shape[1:]))
    y = product_p.bind(*compat.varying_alike(blocks.astype(dtype), dense), pattern=pattern)
    return jnp.moveaxis(y.reshape(rows * side, *x.shape[1:]), 0, inner)


def _pattern(mask: Any) -> Pattern:
    try:
        mask = np.asarray(mask)
    except jax.errors.TracerArrayConversionError:
        raise TypeError(
            "mask must be known when tracing: close over a NumPy array. For a pattern that changes from "
            "call to call, use jax.experimental.sparse"
        ) from None
    if mask.dtype != bool or mask.ndim != 2:
        raise TypeError(f"mask must be booleans [rows, columns], not {mask.dtype} of shape {mask.shape}")
    return Pattern.of(mask)


def multiplied(blocks: Any, x: Any, rows: Any, columns: Any, height: int) -> jax.Array:
    """Return the sums for `height` rows, in a wide type. An entry whose row is beyond them is left out."""

    def add(total: jax.Array, run: Sequence[jax.Array]) -> jax.Array:
        own_blocks, own_rows, own_columns = run
        taken = jnp.take(x, own_columns, 0, mode="clip")
        with accelerators.full_precision():
            products = jnp.einsum("eij,ejn->ein", own_blocks, taken, preferred_element_type=total.dtype)
        return total.at[own_rows].add(products, mode="drop")

    total = jnp.zeros_like(x, _wide(x.dtype), shape=(height, *x.shape[1:]))
    if not blocks.size or not x.size:
        return total
    runs, rest = _in_runs((blocks, rows, columns), x[0].size)
    if runs:
        total, _ = jax.lax.scan(lambda total, run: (add(total, run), None), total, runs)
    return add(total, rest)


def sampled(y: Any, x: Any, rows: Any, columns: Any) -> jax.Array:
    """Return the blocks of `y @ x.T` at these rows and columns, in a wide type."""

    def of(run: Sequence[jax.Array]) -> jax.Array:
        taken = (jnp.take(dense, places, 0, mode="clip") for dense, places in zip((y, x), run))
        with accelerators.full_precision():
            return jnp.einsum("ein,ejn->eij", *taken, preferred_element_type=_wide(x.dtype))

    side = x.shape[1]
    if not rows.size or not x.size:
        return jnp.zeros_like(x, _wide(x.dtype), shape=(len(rows), side, side))
    runs, rest = _in_runs((rows, columns), x[0].size)
    return jnp.concatenate([jax.lax.map(of, runs).reshape(-1, side, side), of(rest)]) if runs else of(rest)


def _in_runs(arrays: Sequence[Any], entry_elements: int) -> tuple[list[Any], list[Any]]:
    """Return equal runs of entries on a new leading axis, if one is not enough, and the entries left over."""
    length = max(1, _RUN_ELEMENTS // entry_elements)
    stop = (len(arrays[0]) - 1) // length * length
    runs = [array[:stop].reshape(-1, length, *array.shape[1:]) for array in arrays] if stop else []
    return runs, [array[stop:] for array in arrays]


def _wide(dtype: Any) -> Any:
    return jnp.float32 if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def _product(blocks: jax.Array, x: jax.Array, *, pattern: Pattern) -> jax.Array:
    return multiplied(blocks, x, *pattern.coordinates(), pattern.shape[0]).astype(x.dtype)


def _sample(y: jax.Array, x: jax.Array, *, pattern: Pattern) -> jax.Array:
    return sampled(y, x, *pattern.coordinates()).astype(x.dtype)


def _by_transpose(blocks: Any, y: Any, pattern: Pattern) -> jax.Array:
    return product_p.bind(jnp.swapaxes(blocks, 1, 2), y, pattern=pattern.transposed)


def _product_transpose(cotangent: Any, blocks: Any, x: Any, *, pattern: Pattern) -> list[Any]:
    cotangent = ad.instantiate_zeros(cotangent)
    if ad.is_undefined_primal(blocks):
        return [sampled_p.bind(cotangent, x, pattern=pattern), None]
    return [None, _by_transpose(blocks, cotangent, pattern)]


def _sampled_transpose(cotangent: Any, y: Any, x: Any, *, pattern: Pattern) -> list[Any]:
    cotangent = ad.instantiate_zeros(cotangent)
    if ad.is_undefined_primal(y):
        return [product_p.bind(cotangent, x, pattern=pattern), None]
    return [None, _by_transpose(cotangent, y, pattern)]


def _batch(
    primitive: Primitive, axis: Any, operands: Sequence[Any], dims: Sequence[Any], **params: Any
) -> Any:
    """Widen the product for a batch of dense operands. For any other, run one product after another."""
    if all(dim is None for dim in dims):
        return primitive.bind(*operands, **params), None
    if primitive is product_p and dims[0] is None:
        x = jnp.moveaxis(operands[1], dims[1], 2)
        y = primitive.bind(operands[0], x.reshape(*x.shape[:2], math.prod(x.shape[2:])), **params)
        return y.reshape(len(y), *x.shape[1:]), 2
    stacks = {i: jnp.moveaxis(operands[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}

    def one(own: dict[int, Any]) -> jax.Array:
        return primitive.bind(*(own.get(i, operand) for i, operand in enumerate(operands)), **params)

    return jax.lax.map(one, stacks), 0


def _bilinear(
    name: str, run: Callable[..., Any], shape: Callable[..., Any], transpose: Callable[..., Any]
) -> Primitive:
    primitive = Primitive(name)

    def result_type(_: Any, x: Any, *, pattern: Pattern) -> Any:
        whole = x.sharding.update(spec=jax.P(None, None, None))
        return x.update(shape=shape(x, pattern), weak_type=False, sharding=whole)

    primitive.def_impl(jax.jit(run, static_argnames="pattern"))
    primitive.def_abstract_eval(result_type)
    mlir.register_lowering(primitive, mlir.lower_fun(run, multiple_results=False))
    ad.defjvp(
        primitive,
        lambda tangent, _, right, **params: primitive.bind(tangent, right, **params),
        lambda tangent, left, _, **params: primitive.bind(left, tangent, **params),
    )
    ad.primitive_transposes[primitive] = transpose
    compat.define_batching(primitive, functools.partial(_batch, primitive))
    return primitive


product_p = _bilinear(
    "sparse_matmul", _product, lambda x, pattern: (pattern.shape[0], *x.shape[1:]), _product_transpose
)
sampled_p = _bilinear(
    "sampled_matmul",
    _sample,
    lambda x, pattern: (pattern.entries, x.shape[1], x.shape[1]),
    _sampled_transpose,
)
