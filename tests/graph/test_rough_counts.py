"""Linear algebra and what the fallback prices report their textbook FLOPs, and never beat the chip's peak."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.lax import linalg
from oracle import typed

import ipujax

N = 4096
SQUARE, TALL = typed(N, N), typed(2 * N, N)
CASES = {
    "cholesky": (functools.partial(linalg.cholesky, symmetrize_input=False), [SQUARE], N**3 / 3),
    "lu": (linalg.lu, [SQUARE], 2 * N**3 / 3),
    "complex lu": (linalg.lu, [typed(N, N, dtype=jnp.complex64)], 8 * N**3 / 3),
    "qr": (linalg.qr, [SQUARE], 8 * N**3 / 3),
    "singular values": (functools.partial(linalg.svd, compute_uv=False), [SQUARE], 8 * N**3 / 3),
    "svd": (linalg.svd, [SQUARE], 21 * N**3),
    "eigh": (linalg.eigh, [SQUARE], 9 * N**3),
    "eig": (linalg.eig, [SQUARE], 25 * N**3),
    "schur": (linalg.schur, [SQUARE], 25 * N**3),
    "hessenberg": (linalg.hessenberg, [SQUARE], 10 * N**3 / 3),
    "tridiagonal": (linalg.tridiagonal, [SQUARE], 4 * N**3 / 3),
    "householder_product": (linalg.householder_product, [SQUARE, typed(N)], 4 * N**3 / 3),
    "ormqr": (linalg.ormqr, [SQUARE, typed(N), SQUARE], 2 * N**3),
    "triangular_solve": (linalg.triangular_solve, [SQUARE, TALL], 2 * N**3),
    "tridiagonal_solve": (linalg.tridiagonal_solve, [typed(N)] * 3 + [typed(N, 1)], 8 * N),
    "fft": (jnp.fft.fft2, [typed(N, N, dtype=jnp.complex64)], 5 * N**2 * 24),
    "rfft": (jnp.fft.rfft, [SQUARE], 2.5 * N**2 * 12),
    "scaled_dot": (jax.lax.scaled_dot, [typed(N, N, dtype=jnp.bfloat16)] * 2, 2 * N**3),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("batch", [None, 3])
def test_textbook_counts(name, batch):
    fn, args, flops = CASES[name]
    if batch:
        fn, flops = jax.vmap(fn), batch * flops
        args = [typed(batch, *x.shape, dtype=x.dtype) for x in args]
    system = ipujax.system("bow")
    report = ipujax.jit(fn, system=system).report(*args)
    assert report.flops == pytest.approx(flops, rel=0.01)
    assert bool(report.rough_ops) == (name in ("eig", "schur", "scaled_dot"))
    assert report.step_seconds > flops / (2 * system.float32_macs_per_cycle * system.tiles * system.clock_hz)


def test_a_batch_of_ragged_products():
    numbers = jax.lax.RaggedDotDimensionNumbers((((2,), (2,)), ((0,), (1,))), [1], [0])
    fn = functools.partial(jax.lax.ragged_dot_general, ragged_dot_dimension_numbers=numbers)
    report = ipujax.jit(fn).report(typed(2, 64, 32), typed(4, 2, 32, 16), typed(2, 4, dtype=jnp.int32))
    assert report.flops == 2 * 2 * 64 * 32 * 16
