"""Make compiled work give the same bits each time. A GPU would add a scatter's updates in any order."""

from collections.abc import Callable
from typing import Any

import jax


def compiler_options() -> dict[str, Any] | None:
    """Return what an outermost `jax.jit` needs for that, if anything."""
    return {"xla_gpu_deterministic_ops": True} if jax.default_backend() == "gpu" else None


def reproducible(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a transformed function with those options."""
    options = compiler_options()
    return jax.jit(compiled, compiler_options=options) if options else compiled
