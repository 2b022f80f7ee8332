"""Operations that only rename elements. They cost nothing: the exchange that reads them pays."""

import functools

import jax.numpy as jnp

from ipujax.graph.ir import Builtin, Node, Shape

NAMES = frozenset({
    "after_all", "bitcast_convert_type", "broadcast_in_dim", "concatenate", "create_token", "empty", "empty2",
    "pad", "pvary", "random_unwrap", "random_wrap", "reshape", "rev", "slice", "split", "squeeze", "stack",
    "tile", "transpose", "unstack", "with_unit_axes",
})  # fmt: skip

WITH_UNIT_AXES = Builtin("with_unit_axes", lambda x, shape: jnp.reshape(x, shape))


def is_view(node: Node) -> bool:
    if node.name == "bitcast_convert_type":  # elementwise, unless it changes the width
        return node.inputs[0].shape != node.outputs[0].shape or not node.outputs[0].size
    return node.name in NAMES


def source_axes(node: Node) -> tuple[int | None, ...] | None:
    """For a view that keeps blocks intact, the operand's axis behind each axis of its result.

    A new axis of length one has None. Any other view gives None, and must be exchanged to be read.
    """
    if node.name == "transpose":
        return tuple(node.params["permutation"])
    reshapes = node.name in ("broadcast_in_dim", "pvary", "reshape", "squeeze", "with_unit_axes")
    if not reshapes or (node.name == "reshape" and node.params.get("dimensions") is not None):
        return None
    return _past_unit_axes(node.inputs[0].shape, node.outputs[0].shape)


@functools.lru_cache(2**12)
def _past_unit_axes(before: Shape, after: Shape) -> tuple[int | None, ...] | None:
    if [size for size in before if size != 1] != [size for size in after if size != 1]:
        return None
    kept = (axis for axis, size in enumerate(before) if size != 1)
    return tuple(None if size == 1 else next(kept) for size in after)
