"""The runs of single operations: dense and block-sparse products, gathers and scatters."""

import functools
import re
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import ipujax
from ipujax.analysis.validation.cells import Row
from ipujax.analysis.validation.runs import DTYPES, RebuiltRun, Timed, pod_of

_MOST_CELLS = 2**28  # of a mask, which takes a byte for each
_INDEXING_FOLDS = 4  # one benchmark has all the gathers, so they are left out by the table's length


class Product(NamedTuple):
    """The product `[m, k] @ [k, n]`, as graphcore-research/sparsity-benchmarks ran it."""

    system: ipujax.System
    dtype: str
    partials: str
    m: int
    k: int
    n: int

    def __str__(self) -> str:
        return f"{self.dtype} {self.m}x{self.k}x{self.n} on {self.system.name}"

    def dense(self) -> RebuiltRun:
        return self._run(jnp.matmul, (self.m, self.k))

    def sparse(self, side: int, density: float) -> RebuiltRun:
        """Return the product with a random share of the left operand's blocks."""
        pattern = self.m // side, self.k // side, density

        def product(blocks: Any, x: Any) -> jax.Array:
            return ipujax.sparse_matmul(blocks, _random_mask(*pattern), x)

        return self._run(product, (int(np.count_nonzero(_random_mask(*pattern))), side, side))

    def _run(self, fn: Any, left: tuple[int, ...]) -> RebuiltRun:
        args = tuple(jax.ShapeDtypeStruct(shape, self.dtype) for shape in (left, (self.k, self.n)))
        return RebuiltRun.call(self.system, fn, *args, partials=self.partials)


@functools.lru_cache(1)  # masks are large, and neighbouring runs share one
def _random_mask(rows: int, columns: int, density: float) -> np.ndarray:
    return np.random.default_rng(0).random((rows, columns), np.float32) < density


def _product(row: Row) -> Product:
    dtype = DTYPES[row.choice("dtype", ("fp16", "fp32"))]
    partials = DTYPES[row.choice("partials", ("fp16", "fp32"))] if row.has("partials") else dtype
    return Product(row.system(), dtype, partials, *map(row.count, "mkn"))


def matmul(row: Row) -> Timed:
    """Rebuild a product whose `value` is in TFLOP/s."""
    product = _product(row)
    seconds = 2e-12 * product.m * product.k * product.n / row.positive("value")
    return Timed(str(product), f"{product.dtype} products on {product.system.name}", seconds, product.dense())


def sparse_matmul(row: Row) -> Timed:
    """Rebuild a product whose `value` is TFLOP/s of non-zero work, or a speed-up over the dense one."""
    product = _product(row)
    side = row.count("block")
    if product.m % side or product.k % side:
        raise row.error("block", "a divisor of m and k")
    if product.m * product.k > _MOST_CELLS * side**2:
        raise row.error("block", f"large enough to leave at most {_MOST_CELLS:,} blocks in the matrix")
    density = row.positive("density")
    if density > 1:
        raise row.error("density", "a share like 0.125")
    run = product.sparse(side, density)
    if not run.args[0].size:
        raise row.error("density", "enough to leave at least one block")
    if row.choice("unit", ("speed-up", "tflop/s")) == "speed-up":
        seconds = _dense_seconds(product) / row.positive("value")
    else:
        seconds = 2e-12 * run.args[0].size * product.n / row.positive("value")
    label = f"{product}, {density:g} of blocks of {side}"
    return Timed(label, f"sparse products of {product.m} rows", seconds, run)


@functools.cache
def _dense_seconds(product: Product) -> float:
    return product.dense().plan().step_seconds()


def _take(table: jax.Array, indices: jax.Array) -> jax.Array:
    return table[indices]


def gather_scatter(row: Row) -> Timed:
    """Rebuild a lookup whose `value` is in cycles."""
    operation = row.choice("op", ("gather", "scatter_add"))
    inputs, width, outputs = map(row.count, ("num_inputs", "num_features", "num_outputs"))
    fn = _take if operation == "gather" else functools.partial(jax.ops.segment_sum, num_segments=outputs)
    indices = jax.ShapeDtypeStruct((outputs if operation == "gather" else inputs,), jnp.int32)
    run = RebuiltRun.call(row.system(), fn, jax.ShapeDtypeStruct((inputs, width), "float32"), indices)
    seconds = row.positive("value") / run.system.clock_hz
    family = f"indexing, fold {inputs.bit_length() % _INDEXING_FOLDS}"
    return Timed(f"{operation} {inputs}x{width} to {outputs}", family, seconds, run)


def chained_products(row: Row) -> tuple[str, RebuiltRun]:
    """Return a label and a product of matrices from left to right, whose partial sums have their type."""
    listed = re.findall(r"\[(\d+),(\d+)\]", row.text("config_extra"))
    shapes = [tuple(map(int, pair)) for pair in listed] or [
        tuple(map(row.count, dims)) for dims in ("mk", "kn")
    ]
    precision = row.choice("precision", ("fp16", "fp32"))
    dtype = DTYPES[precision]
    args = (jax.ShapeDtypeStruct(shape, dtype) for shape in shapes)
    label = f"{precision} {' @ '.join(f'{rows}x{columns}' for rows, columns in shapes)}"
    return label, RebuiltRun.call(
        pod_of(row), lambda *xs: functools.reduce(jnp.matmul, xs), *args, partials=dtype
    )
