"""Count the floating-point operations of what the fallback prices.

The counts are leading terms, for real numbers, from Golub and Van Loan, "Matrix Computations": the
algorithm is named beside each. Those of the iterative ones are the book's typical figures.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp

from ipujax.graph.ir import Graph, Node
from ipujax.ops.pointwise import counts_as_arithmetic
from ipujax.ops.registry import is_pointwise, traits


def operation_count(node: Node) -> int:
    """Return a node's operations over the whole batch, or 0 if they are not known."""
    if estimate := node.params.get("cost_estimate"):
        return estimate.flops
    if "sealed" in node.params:
        return node.params["runs"] * sum(map(_in_graph, node.params["sealed"]))
    if node.name == "call_exported":
        return node.params.get("flops", 0)
    if not all(value.size for value in node.inputs):
        return 0
    if node.name == "fft":
        return _fft(node)
    if node.name in _PRODUCTS:
        return 2 * _PRODUCTS[node.name](node) * real_per_complex(node)
    if node.name in _ON_MATRICES:
        matrix = node.inputs[_MATRIX_OPERAND.get(node.name, 0)]
        *batch, rows, columns = matrix.shape
        return round(math.prod(batch) * _ON_MATRICES[node.name](rows, columns, node) * real_per_complex(node))
    return 0


def real_per_complex(node: Node) -> int:
    """Return how many real multiply-adds each of a node's takes: four if they are complex."""
    return 4 if jnp.issubdtype(node.inputs[0].dtype, jnp.complexfloating) else 1


def _in_graph(graph: Graph) -> int:
    return sum(map(_in_body, graph.nodes))


def _in_body(node: Node) -> int:
    """Count a body's operations. A `while` loop counts once, and a `cond` as its dearest branch."""
    if node.bodies:
        counts = list(map(_in_graph, node.bodies))
        return max(counts) if node.name == "cond" else sum(counts) * node.params.get("length", 1)
    if node.name.startswith(("reduce_", "cum", "argm")):
        return node.inputs[0].size
    if is_pointwise(node):
        is_float = jnp.issubdtype(node.outputs[0].dtype, jnp.inexact)
        return node.outputs[0].size if is_float and counts_as_arithmetic(traits(node)) else 0
    return operation_count(node)


def _fft(node: Node) -> int:
    """Radix 2 takes 5 n log2(n), and half of that for a real signal."""
    lengths = node.params["fft_lengths"]
    length = math.prod(lengths)
    signals = math.prod(node.inputs[0].shape[: -len(lengths)])
    is_complex = all(jnp.issubdtype(v.dtype, jnp.complexfloating) for v in (*node.inputs, *node.outputs))
    return round(signals * (5 if is_complex else 2.5) * length * math.log2(max(length, 1)))


def _dot_macs(node: Node) -> int:
    (inner, _), _ = node.params["dimension_numbers"]
    return node.outputs[0].size * math.prod(node.inputs[0].shape[axis] for axis in inner)


def _ragged_macs(node: Node) -> int:
    """Count a ragged product, in which each element of the left operand meets one group's columns."""
    numbers = node.params["ragged_dot_dimension_numbers"]
    (_, inner), (_, batch) = numbers.dot_dimension_numbers
    others = (*inner, *batch, *numbers.rhs_group_dimensions)
    columns = (size for axis, size in enumerate(node.inputs[1].shape) if axis not in others)
    return node.inputs[0].size * math.prod(columns)


def _convolution_macs(node: Node) -> int:
    kernel = node.inputs[1]
    output_channels = kernel.shape[node.params["dimension_numbers"].rhs_spec[0]]
    return node.outputs[0].size * kernel.size // max(output_channels, 1)


_PRODUCTS: dict[str, Callable[[Node], int]] = {
    "conv_general_dilated": _convolution_macs,
    "dot_general": _dot_macs,
    "ragged_dot_general": _ragged_macs,
    "scaled_dot": _dot_macs,
    "scaled_matmul_wrapper": lambda node: node.outputs[0].size * node.inputs[0].shape[-1],
}


def _householder_qr(m: int, n: int, node: Node) -> float:
    long, short = max(m, n), min(m, n)
    return 2 * short**2 * (long - short / 3)


def _forming_q(m: int, n: int, reflectors: int) -> float:
    """Count the backward accumulation of n columns."""
    return 4 * m * n * reflectors - 2 * (m + n) * reflectors**2 + 4 * reflectors**3 / 3


def _qr(m: int, n: int, node: Node) -> float:
    return _householder_qr(m, n, node) + _forming_q(m, node.outputs[0].shape[-1], min(m, n))


def _applying_q(m: int, n: int, node: Node) -> float:
    reflectors = node.inputs[1].shape[-1]
    return 4 * m * n * reflectors - 2 * (n if node.params["left"] else m) * reflectors**2


def _svd(m: int, n: int, node: Node) -> float:
    """Count the cheaper of Golub-Reinsch and R-SVD."""
    m, n = max(m, n), min(m, n)
    if not node.params["compute_uv"]:
        return min(4 * m * n**2 - 4 * n**3 / 3, 2 * m * n**2 + 2 * n**3)
    if node.params["full_matrices"]:
        return min(4 * m**2 * n + 8 * m * n**2 + 9 * n**3, 4 * m**2 * n + 22 * n**3)
    return min(14 * m * n**2 + 8 * n**3, 6 * m * n**2 + 20 * n**3)


def _unsymmetric_qr(m: int, n: int, node: Node) -> float:
    keys = "compute_left_eigenvectors", "compute_right_eigenvectors", "compute_schur_vectors"
    return (25 if any(node.params.get(key) for key in keys) else 10) * n**3


# For one matrix of m rows and n columns, which is the first operand unless `_MATRIX_OPERAND` says otherwise.
_ON_MATRICES: dict[str, Callable[[int, int, Node], float]] = {
    "cholesky": lambda m, n, node: n**3 / 3,
    "cholesky_update": lambda m, n, node: 3 * n**2,  # n Givens rotations
    "eig": _unsymmetric_qr,
    "eigh": lambda m, n, node: 9 * n**3,  # symmetric QR, with vectors
    "geqp3": _householder_qr,
    "geqrf": _householder_qr,
    "hessenberg": lambda m, n, node: 10 * n**3 / 3,  # Householder reduction
    "householder_product": lambda m, n, node: _forming_q(m, n, node.inputs[1].shape[-1]),
    "lu": lambda m, n, node: max(m, n) * min(m, n) ** 2 - min(m, n) ** 3 / 3,  # Gaussian elimination
    "ormqr": _applying_q,
    "qr": _qr,
    "schur": _unsymmetric_qr,
    "svd": _svd,
    "symmetric_product": lambda m, n, node: m**2 * n,  # half of a product
    "triangular_solve": lambda m, n, node: m * n * node.inputs[0].shape[-1],  # substitution
    "tridiagonal": lambda m, n, node: 4 * n**3 / 3,  # Householder reduction
    "tridiagonal_solve": lambda m, n, node: m * (3 + 5 * n),  # band elimination, then substitution
}
_MATRIX_OPERAND = {"ormqr": 2, "triangular_solve": 1, "tridiagonal_solve": 3}
