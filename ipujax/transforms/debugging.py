"""Name the operation behind a NaN or an infinity, as `jax.debug_nans` and `jax.debug_infs` ask."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ipujax.graph import compat
from ipujax.graph.build import build_graph
from ipujax.graph.ir import constant


def checked_as_a_whole(
    run: Callable[[], list[Any]], jaxpr: compat.ClosedJaxpr, operands: Sequence[Any]
) -> list[Any]:
    """Run a call. JAX would answer an invalid result by running the same call again, without end."""
    flags = {"nan": (jnp.isnan, jax.debug_nans.value), "inf": (jnp.isinf, jax.debug_infs.value)}

    def fault(arrays: Sequence[Any]) -> str | None:
        floats = [x for x in arrays if hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.inexact)]
        found = (
            name for name, (test, is_on) in flags.items() if is_on and any(test(x).any() for x in floats)
        )
        return next(found, None)

    with jax.debug_nans(False), jax.debug_infs(False):
        results = run()
        if not (kind := fault(results)):
            return results
        graph = build_graph(jaxpr)
        arrays = dict(zip(graph.inputs, operands))
        for node in graph.nodes:
            made = node.apply(
                *(arrays[value] if value in arrays else constant(value) for value in node.inputs)
            )
            if own := fault(made):
                raise FloatingPointError(f"invalid value ({own}) encountered in {node.name} at {node.source}")
            arrays.update(zip(node.outputs, made))
    raise FloatingPointError(
        f"invalid value ({kind}) encountered in an argument, or in the IPU's own rounding"
    )
