"""Operations that only rename elements. They cost nothing: the exchange that reads them pays."""

import functools
import math

import jax.numpy as jnp

from ipujax.graph.ir import Builtin, Node, Shape
from ipujax.hardware import System
from ipujax.ops.dimensions import alike, covered_by_window, every
from ipujax.ops.registry import Dimensions, register

WITH_UNIT_AXES = Builtin("with_unit_axes", lambda x, shape: jnp.reshape(x, shape))


def source_axes(node: Node) -> tuple[int | None, ...] | None:
    """For a view that keeps blocks intact, return the operand's axis behind each axis of its result.

    A new axis of length one has None. Any other view gives None, and must be exchanged to be read.
    """
    if node.name == "transpose":
        return permutation(node)
    reshapes = node.name in ("broadcast_in_dim", "pvary", "reshape", "squeeze", "with_unit_axes")
    if not reshapes or (node.name == "reshape" and node.params.get("dimensions") is not None):
        return None
    return _past_unit_axes(node.inputs[0].shape, node.outputs[0].shape)


def permutation(node: Node) -> tuple[int, ...] | None:
    """Return the order in which a transposition puts its operand's axes, or None for any other node."""
    return tuple(node.params["permutation"]) if node.name == "transpose" else None


def stacking_axis(node: Node) -> int | None:
    """Return the new axis along which a node stacks its operands, or None if it does something else."""
    return node.params["axis"] if node.name == "stack" else None


def regroups_axes(node: Node) -> bool:
    """Return whether a view may merge or part its operand's axes."""
    return node.name == "reshape"


def changes_only_varying_axes(node: Node) -> bool:
    """Return whether a view changes only its operand's type, for a `shard_map` around the call."""
    return node.name == "pvary"


def reinterprets(node: Node) -> bool:
    """Return whether a view's elements are not its operand's, but their bits regrouped, or none at all."""
    return node.name in ("bitcast_convert_type", "empty", "empty2", "random_unwrap", "random_wrap")


@functools.lru_cache(2**12)
def _past_unit_axes(before: Shape, after: Shape) -> tuple[int | None, ...] | None:
    if [size for size in before if size != 1] != [size for size in after if size != 1]:
        return None
    kept = (axis for axis, size in enumerate(before) if size != 1)
    return tuple(None if size == 1 else next(kept) for size in after)


def _broadcast(node: Node, system: System) -> Dimensions:
    shape = node.outputs[0].shape
    targets = zip(node.params["broadcast_dimensions"], node.inputs[0].shape)
    operand = tuple(dim if size == shape[dim] else None for dim, size in targets)
    return Dimensions((operand,), (every(node.outputs[0]),))


def _transpose(node: Node, system: System) -> Dimensions:
    return Dimensions((every(node.inputs[0]),), (tuple(node.params["permutation"]),))


def _reshape(node: Node, system: System) -> Dimensions | None:
    """Dimensions share a factor if as many elements lie before them, as `heads * width` and `heads` do."""
    if node.name == "reshape" and node.params.get("dimensions") is not None:  # it transposes too
        return None

    def starts(shape: Shape) -> list[int | None]:
        return [math.prod(shape[:dim]) if size > 1 else None for dim, size in enumerate(shape)]

    before, after = starts(node.inputs[0].shape), starts(node.outputs[0].shape)
    operand = tuple(start if start in after else None for start in before)
    return Dimensions((operand,), (tuple(start if start in before else None for start in after),))


def _pad(node: Node, system: System) -> Dimensions:
    return alike(node, but=[dim for dim, widths in enumerate(node.params["padding_config"]) if any(widths)])


def _stacking(node: Node, system: System) -> Dimensions:
    """The rows of `stack` and `unstack` are cut like the stack, whose own axis stays whole."""
    stack = node.outputs[0] if node.name == "stack" else node.inputs[0]
    row = tuple(dim for dim in every(stack) if dim != node.params["axis"])
    stacked = tuple(dim if dim in row else None for dim in every(stack))
    if node.name == "stack":
        return Dimensions((row,) * len(node.inputs), (stacked,))
    return Dimensions((stacked,), (row,) * len(node.outputs))


_view = functools.partial(register, is_view=True)
_selection = functools.partial(_view, selects=True, is_linear=True)

_selection("reshape", dimensions=_reshape, shape_param="new_sizes")
_selection("slice", dimensions=covered_by_window)
_selection("squeeze", dimensions=_reshape)
_selection("transpose", dimensions=_transpose)
_view("broadcast_in_dim", dimensions=_broadcast, shape_param="shape", is_broadcast=True)
_view("concatenate", dimensions=lambda node, _: alike(node, but=[node.params["dimension"]]))
_view("pad", dimensions=_pad, is_linear=True)
_view("pvary", dimensions=alike)
_view("rev", dimensions=lambda node, _: alike(node, but=node.params["dimensions"]))
_view("split", dimensions=lambda node, _: alike(node, but=[node.params["axis"]]))
_view("stack unstack", dimensions=_stacking)
_view("tile", dimensions=covered_by_window)
_view("after_all create_token empty empty2 random_unwrap random_wrap with_unit_axes")

# Sharding removes these two, or turns them into collectives.
register("constraint", dimensions=alike, is_constraint=True, is_linear=True)
register("permute_rows", dimensions=alike)
