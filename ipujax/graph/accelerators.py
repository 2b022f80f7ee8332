"""Hold a GPU or a TPU to the arithmetic that a plan states, which the CPU does by itself.

There XLA multiplies float32 in fewer bits, adds float8 products in fewer still, and drops a cast to a
narrow type if a cast back follows. Each would hide the rounding and the overflow that we emulate.
"""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_FLOAT32 = jnp.dtype(jnp.float32)


def is_in_use() -> bool:
    """Return whether JAX computes on something other than the CPU."""
    return jax.default_backend() != "cpu"


def full_precision() -> contextlib.AbstractContextManager[Any]:
    """Give the products that are traced meanwhile, as in a user's kernel, all of float32's bits."""
    return jax.default_matmul_precision("highest") if is_in_use() else contextlib.nullcontext()


def rounded(x: Any) -> Any:
    """Return `x` so that, if its type is a narrow float, its readers see no more bits than that has."""
    if is_in_use() and _float_bytes(x) in (1, 2):
        return jax.lax.optimization_barrier(x)
    return x


def exact_product(bind: Callable[..., Any], operands: Sequence[Any], params: Mapping[str, Any]) -> Any:
    """Bind a matmul or a convolution so that it multiplies exactly and adds in at least float32."""
    if not is_in_use() or not isinstance(params["precision"], tuple | None):  # the user chose an algorithm
        return bind(*operands, **params)
    params = {**params, "precision": (jax.lax.Precision.HIGHEST,) * 2}
    left, right, *others = operands
    if 1 not in (_float_bytes(left), _float_bytes(right)):
        return bind(*operands, **params)
    dtype = params["preferred_element_type"] or left.dtype
    wide = bind(widened(left), widened(right), *others, **params | {"preferred_element_type": _FLOAT32})
    return wide.astype(dtype)


def widened(x: Any) -> jax.Array:
    """Convert a product's operand to float32, so that XLA cannot hand it to a float8 unit after all."""
    wide = jnp.asarray(x, _FLOAT32)
    return jax.lax.optimization_barrier(wide) if is_in_use() and _float_bytes(x) == 1 else wide


def _float_bytes(x: Any) -> int:
    """Return the size of a floating-point array's elements, and 0 for anything else."""
    is_float = isinstance(x, jax.Array | np.ndarray) and jnp.issubdtype(x.dtype, jnp.floating)
    return x.dtype.itemsize if is_float else 0
