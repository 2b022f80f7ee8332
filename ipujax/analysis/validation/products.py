"""The dense and the block-sparse product of graphcore-research/sparsity-benchmarks."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import ipujax
from ipujax.analysis.validation.rebuilt import Run

MOST_CELLS = 2**28  # of a mask, which takes a byte for each


class Product(NamedTuple):
    """`[m, k] @ [k, n]`"""

    system: ipujax.System
    dtype: str
    partials: str
    m: int
    k: int
    n: int

    def __str__(self) -> str:
        return f"{self.dtype} {self.m}x{self.k}x{self.n} on {self.system.name}"

    def dense(self) -> Run:
        return self._run(jnp.matmul, (self.m, self.k))

    def sparse(self, side: int, density: float) -> Run:
        """With a random share of the left operand's blocks."""
        pattern = self.m // side, self.k // side, density

        def product(blocks: Any, x: Any) -> jax.Array:
            return ipujax.sparse_matmul(blocks, _random_mask(*pattern), x)

        return self._run(product, (int(np.count_nonzero(_random_mask(*pattern))), side, side))

    def _run(self, fn: Any, left: tuple[int, ...]) -> Run:
        args = tuple(jax.ShapeDtypeStruct(shape, self.dtype) for shape in (left, (self.k, self.n)))
        return Run(self.system, functools.partial(ipujax.jit, fn, partials=self.partials), args)


@functools.lru_cache(1)  # masks are large, and neighbouring runs share one
def _random_mask(rows: int, columns: int, density: float) -> np.ndarray:
    return np.random.default_rng(0).random((rows, columns), np.float32) < density
