"""Check the arguments that transforms take beside their options."""

from typing import Any

import jax
import jax.numpy as jnp


def require_callable(name: str, value: Any) -> None:
    """Refuse an argument that is not a function."""
    if not callable(value):
        raise TypeError(f"{name} must be a function, not {value!r}")


def require_key(name: str, key: Any) -> None:
    """Accept one typed or raw random key, or None."""
    if key is None:
        return
    dtype = getattr(key, "dtype", None)
    shape = getattr(key, "shape", ())
    is_typed = dtype is not None and jnp.issubdtype(dtype, jax.dtypes.prng_key) and shape == ()
    is_raw = dtype == "uint32" and len(shape) == 1
    if not (is_typed or is_raw):
        raise TypeError(f"{name} must be one key, such as jax.random.key(0), not {key!r}")


def require_arrays(method: str, arguments: Any) -> None:
    """Refuse shapes in place of arrays, for a method that runs the function."""
    if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(arguments)):
        raise TypeError(f"{method} runs the function, so it needs arrays; plan and report take shapes")
