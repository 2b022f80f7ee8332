"""Products of matrices."""

import jax.numpy as jnp

from ipujax.importers.onnx.operators.registry import Array, operator


@operator("MatMul")
def matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b)


@operator("Gemm")
def gemm(
    a: Array,
    b: Array,
    c: Array = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Array:
    product = jnp.tensordot(a, b, (-2 if transA else -1, 1 if transB else 0))
    y = product if alpha == 1 else alpha * product
    if c is not None and beta:
        y += c if beta == 1 else beta * c
    return y.astype(a.dtype)


@operator("Einsum")
def einsum(*operands: Array, equation: str) -> Array:
    return jnp.einsum(equation.replace(" ", ""), *operands)
