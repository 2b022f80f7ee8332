"""Cut a batch into micro-batches, and describe their types."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from ipujax.options import MOST_COUNT, divisors
from ipujax.runtime.pipeline import Feed
from ipujax.transforms.function import leaf_names


def rows_per_micro_batch(batch: Any, replicas: int, micro_batches: int) -> int:
    """Count the rows of one micro-batch, or say why the batch cannot be cut."""
    total = replicas * micro_batches
    nodes = jax.tree.leaves(batch, is_leaf=lambda node: hasattr(node, "n_node"))
    if total > 1 and any(hasattr(node, "n_node") and len(node.n_node.shape) == 1 for node in nodes):
        raise ValueError(
            f"batch holds one GraphsTuple, and cutting it into {total} micro-batches "
            "would cut through its graphs. "
            f"Pad {total} packs to one size and stack them: jax.tree.map(lambda *x: jnp.stack(x), *packs)"
        )
    shapes = dict(zip(leaf_names(batch, "batch"), (leaf.shape for leaf in jax.tree.leaves(batch))))
    if not shapes:
        raise ValueError("batch holds no arrays")
    for name, shape in shapes.items():
        if shape and shape[0] > MOST_COUNT:
            raise ValueError(f"{name} has {shape[0]:,} rows, and a batch has at most {MOST_COUNT:,}")
        if total > 1 and not shape:
            raise ValueError(f"{name} is a scalar, but every leaf of batch is cut into {total} micro-batches")
        if total > 1 and (shape[0] % total or not shape[0]):
            raise ValueError(
                f"{name} has {shape[0]} rows, which do not divide into {replicas} replicas x {micro_batches} "
                f"micro_batches = {total} micro-batches. "
                f"Use {_what_divides(shape[0], replicas, micro_batches)}"
            )
    return min((shape[0] for shape in shapes.values() if shape), default=1) // total


def _what_divides(rows: int, replicas: int, micro_batches: int) -> str:
    total = replicas * micro_batches
    fewer = rows // total * total
    remedy = f"{fewer} or {fewer + total} rows" if fewer else f"{total} rows"
    if rows % replicas or not rows:
        return remedy
    nearest = min(divisors(rows // replicas), key=lambda count: abs(count - micro_batches))
    return f"{remedy}, or micro_batches={nearest}"


def micro_batch_types(batch: Any, micro_batches: int) -> Any:
    """Return the shapes and dtypes of one of a batch's micro-batches."""

    def one(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            (leaf.shape[0] // micro_batches, *leaf.shape[1:]) if leaf.shape else (), leaf.dtype
        )

    return jax.tree.map(one, batch)


def cut(batch: Any, micro_batches: int) -> Any:
    """Give each leaf a new leading axis of micro-batches."""
    return jax.tree.map(
        lambda x, one: x.reshape(micro_batches, *one.shape), batch, micro_batch_types(batch, micro_batches)
    )


def feed_of(
    micro_batches: Sequence[jax.Array],
    replicas: int,
    weights: jax.Array | None = None,
    state: Sequence[Any] = (),
) -> Feed:
    """Deal stacked micro-batches to the replicas, with their weights, numbers and state."""
    count = len(micro_batches[0])
    weights = jnp.ones(count, float) if weights is None else weights
    feed = Feed(list(micro_batches), weights, jnp.arange(count, dtype=jnp.int32), list(state))
    return jax.tree.map(lambda x: x.reshape(replicas, count // replicas, *x.shape[1:]), feed)


def types_of(tree: Any, keep_weak: bool = True) -> Any:
    """Keep only the shapes and dtypes, as JAX would see them in a call."""

    def type_of(leaf: Any) -> jax.ShapeDtypeStruct:
        aval = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
        dtype = jax.dtypes.canonicalize_dtype(aval.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(aval.shape, dtype, weak_type=keep_weak and aval.weak_type)

    return jax.tree.map(type_of, tree)


def signature(types: Any) -> Hashable:
    """Return a hashable key for a tree of types."""
    leaves, structure = jax.tree.flatten(types)
    return structure, tuple((leaf.shape, leaf.dtype, leaf.weak_type) for leaf in leaves)
