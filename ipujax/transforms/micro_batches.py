"""Cut a batch into micro-batches, and trace a function of one micro-batch."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.core
import jax.numpy as jnp

from ipujax.graph import compat
from ipujax.plan.pipeline.schedules import divisors
from ipujax.runtime.pipeline import Feed
from ipujax.transforms.function import leaf_names
from ipujax.transforms.settings import MOST_COUNT


def rows_per_micro_batch(batch: Any, replicas: int, micro_batches: int) -> int:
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
    for name, shape in shapes.items() if total > 1 else ():
        if not shape:
            raise ValueError(f"{name} is a scalar, but every leaf of batch is cut into {total} micro-batches")
        if shape[0] % total or not shape[0]:
            fewer = shape[0] // total * total
            counts = [] if shape[0] % replicas else divisors(shape[0] // replicas)
            nearest = min(counts, key=lambda n: abs(n - micro_batches), default=None)
            raise ValueError(
                f"{name} has {shape[0]} rows, which do not divide into {replicas} replicas x {micro_batches} "
                f"micro_batches = {total} micro-batches. "
                f"Use {f'{fewer} or ' * (fewer > 0)}{fewer + total} rows"
                + f", or micro_batches={nearest}"
                * (nearest is not None)
            )
    return min((shape[0] for shape in shapes.values() if shape), default=1) // total


def micro_batch_types(batch: Any, micro_batches: int) -> Any:
    def one(leaf: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            (leaf.shape[0] // micro_batches, *leaf.shape[1:]) if leaf.shape else (), leaf.dtype
        )

    return jax.tree.map(one, batch)


def cut(batch: Any, micro_batches: int) -> Any:
    """Each leaf with a new leading axis of micro-batches."""
    return jax.tree.map(
        lambda x, one: x.reshape(micro_batches, *one.shape), batch, micro_batch_types(batch, micro_batches)
    )


def feed_of(
    micro_batches: Sequence[jax.Array],
    replicas: int,
    weights: jax.Array | None = None,
    state: Sequence[Any] = (),
) -> Feed:
    count = len(micro_batches[0])
    weights = jnp.ones(count, float) if weights is None else weights
    feed = Feed(list(micro_batches), weights, jnp.arange(count, dtype=jnp.int32), list(state))
    return jax.tree.map(lambda x: x.reshape(replicas, count // replicas, *x.shape[1:]), feed)


def types_of(tree: Any, keep_weak: bool = True) -> Any:
    """Shapes and dtypes alone, as JAX would see them in a call."""

    def type_of(leaf: Any) -> jax.ShapeDtypeStruct:
        aval = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
        dtype = jax.dtypes.canonicalize_dtype(aval.dtype, allow_extended_dtype=True)
        return jax.ShapeDtypeStruct(aval.shape, dtype, weak_type=keep_weak and aval.weak_type)

    return jax.tree.map(type_of, tree)


def signature(tree: Any) -> Hashable:
    leaves, structure = jax.tree.flatten(tree)
    return (
        structure,
        tuple((leaf.shape, leaf.dtype, leaf.weak_type) for leaf in leaves),
        jnp.result_type(float),
        jax.sharding.get_abstract_mesh(),
    )


class Memo:
    """A small cache that forgets the least recently used, and never keeps a result that holds tracers."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._entries: dict[Hashable, Any] = {}

    def get(
        self, key: Hashable, make: Callable[[], Any], jaxprs: Callable[[Any], Sequence[compat.ClosedJaxpr]]
    ) -> Any:
        value = self._entries.pop(key) if key in self._entries else make()
        constants = (const for jaxpr in jaxprs(value) for const in compat.opened(jaxpr)[1])
        if not any(isinstance(const, jax.core.Tracer) for const in constants):
            self._entries[key] = value
            if len(self._entries) > self._size:
                del self._entries[next(iter(self._entries))]
        return value

    def clear(self) -> None:
        self._entries.clear()
