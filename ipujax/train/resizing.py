"""The shapes of a user's batch with another number of rows."""

from typing import Any

import jax
import jax.numpy as jnp


def resized(batch: Any, batch_size: int | None) -> Any:
    """Return the batch's shapes with `batch_size` rows.

    A leaf that has several entries for each row keeps that ratio.
    """
    shapes = list(map(jnp.shape, jax.tree.leaves(batch)))
    rows = min((shape[0] for shape in shapes if shape), default=1)
    if rows == 0:
        raise ValueError("batch has a leaf with no rows")
    if batch_size in (None, rows):
        return batch
    if not all(shape and shape[0] % rows == 0 for shape in shapes):
        raise ValueError(f"batch_size cannot resize a batch whose leaves do not all have {rows} rows")
    return jax.tree.map(
        lambda leaf: jax.ShapeDtypeStruct((leaf.shape[0] // rows * batch_size, *leaf.shape[1:]), leaf.dtype),
        batch,
    )
