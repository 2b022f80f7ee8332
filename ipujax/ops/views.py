"""Views only rename elements. They cost nothing, since the exchange that reads them pays."""

import functools
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.graph.ir import Builtin, Node, Shape, Value
from ipujax.hardware import System
from ipujax.ops.dimensions import alike, covered_by_window, every
from ipujax.ops.registry import Dimensions, register

_WITH_UNIT_AXES = Builtin("with_unit_axes", lambda x, shape: jnp.reshape(x, shape))
_BROADCAST = Builtin("broadcast_in_dim", jax.lax.broadcast_in_dim)
_CONCATENATE = Builtin("concatenate", lambda *parts, dimension: jax.lax.concatenate(parts, dimension))
_SLICE_ROWS = Builtin("slice", jax.lax.slice_in_dim)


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


def intact_axes(node: Node) -> tuple[int | None, ...] | None:
    """Return `source_axes`, or for a reshape the same with None for each axis that it merges or parts.

    Its blocks stay intact too, if only the other axes are cut.
    """
    axes = source_axes(node)
    if axes is None and node.name == "reshape" and node.params.get("dimensions") is None:
        return _unchanged_axes(node.inputs[0].shape, node.outputs[0].shape)
    return axes


def permutation(node: Node) -> tuple[int, ...] | None:
    """Return the order in which a transposition puts its operand's axes, or None for any other node."""
    return tuple(node.params["permutation"]) if node.name == "transpose" else None


def stacking_axis(node: Node) -> int | None:
    """Return the new axis along which a node stacks its operands, or None if it does something else."""
    return node.params["axis"] if node.name == "stack" else None


def padding(node: Node) -> tuple[int, int] | None:
    """Return the axis and the start of the operand in a node's result, if it only pads one axis's ends."""
    if node.name != "pad":
        return None
    padded = [(axis, widths) for axis, widths in enumerate(node.params["padding_config"]) if any(widths)]
    if len(padded) != 1:
        return None
    ((axis, (before, after, between)),) = padded
    return (axis, int(before)) if min(before, after) >= 0 and not between else None


def changes_only_unit_axes(node: Node) -> bool:
    """Return whether a view only adds or drops axes of length one."""
    return not node.channel and permutation(node) is None and source_axes(node) is not None


def regroups_axes(node: Node) -> bool:
    """Return whether a view may merge or part its operand's axes."""
    return node.name == "reshape"


def changes_only_varying_axes(node: Node) -> bool:
    """Return whether a view changes only its operand's type, for a `shard_map` around the call."""
    return node.name == "pvary"


def reinterprets(node: Node) -> bool:
    """Return whether a view's elements are not its operand's, but their bits regrouped, or none at all."""
    return node.name in ("bitcast_convert_type", "empty", "empty2", "random_unwrap", "random_wrap")


def with_unit_axes(operand: Value, result: Value, beside: Node) -> Node:
    """Return a view that adds or drops axes of length one."""
    return beside.beside(_WITH_UNIT_AXES, (operand,), result, params={"shape": result.shape})


def broadcast(scalar: Value, result: Value, beside: Node) -> Node:
    """Return a view that repeats a scalar."""
    params = {"shape": result.shape, "broadcast_dimensions": ()}
    return beside.beside(_BROADCAST, (scalar,), result, params=params)


def take_rows(table: Value, rows: range, beside: Node, nodes: list[Node]) -> Value:
    """Append the views that show these rows of a table, and return their result."""
    ascending = rows if rows.step > 0 else rows[::-1]
    if len(rows) < table.shape[0]:
        taken = Value((len(rows), *table.shape[1:]), table.dtype)
        params = {"start_index": ascending[0], "limit_index": ascending[-1] + 1, "stride": ascending.step}
        nodes.append(beside.beside(_SLICE_ROWS, (table,), taken, params=params))
        table = taken
    if rows.step < 0:
        nodes.append(beside.beside(jax.lax.rev_p, (table,), table.another(), params={"dimensions": (0,)}))
        (table,) = nodes[-1].outputs
    return table


def concatenate(parts: Mapping[int, Value], axis: int, beside: Node, nodes: list[Node]) -> Value:
    """Append views that put parts at their starts along an axis of a node's result, with zeros between."""
    whole = beside.outputs[0].another()
    zero = Value((), whole.dtype, data=np.zeros((), whole.dtype))
    operands = []
    filled = 0
    for start, part in (*parts.items(), (whole.shape[axis], None)):
        if start > filled:
            operands.append(
                Value((*whole.shape[:axis], start - filled, *whole.shape[axis + 1 :]), whole.dtype)
            )
            nodes.append(broadcast(zero, operands[-1], beside))
        if part is not None:
            operands.append(part)
            filled = start + part.shape[axis]
    nodes.append(beside.beside(_CONCATENATE, tuple(operands), whole, params={"dimension": axis}))
    return whole


@functools.lru_cache(2**12)
def _past_unit_axes(before: Shape, after: Shape) -> tuple[int | None, ...] | None:
    if [size for size in before if size != 1] != [size for size in after if size != 1]:
        return None
    kept = (axis for axis, size in enumerate(before) if size != 1)
    return tuple(None if size == 1 else next(kept) for size in after)


@functools.lru_cache(2**12)
def _unchanged_axes(before: Shape, after: Shape) -> tuple[int | None, ...]:
    sources = {(math.prod(before[:axis]), size): axis for axis, size in enumerate(before) if size > 1}
    return tuple(sources.get((math.prod(after[:axis]), size)) for axis, size in enumerate(after))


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
    """Shard the rows of `stack` and `unstack` like the stack, whose own axis stays whole."""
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
_view("concatenate", is_linear=True, dimensions=lambda node, _: alike(node, but=[node.params["dimension"]]))
_view("pad", dimensions=_pad, is_linear=True)
_view("pvary", dimensions=alike)
_view("rev", selects=True, dimensions=lambda node, _: alike(node, but=node.params["dimensions"]))
_view("split", divides=True, dimensions=lambda node, _: alike(node, but=[node.params["axis"]]))
_view("stack", dimensions=_stacking)
_view("unstack", divides=True, dimensions=_stacking)
_view("tile", dimensions=covered_by_window)
_view("after_all create_token empty empty2 random_unwrap random_wrap with_unit_axes")

# Sharding removes these two, or turns them into collectives.
register("constraint", dimensions=alike, is_constraint=True, is_linear=True)
register("permute_rows", dimensions=alike)
