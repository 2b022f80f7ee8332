"""Which dimensions of an operation can be cut over IPUs, so that each IPU runs it on its own shards.

These are the rule's factors, less those whose blocks need each other. Views, which have no rule, get
factors here.
"""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from ipujax import ops
from ipujax.graph.ir import Node, Shape, Value
from ipujax.hardware import System
from ipujax.ops import indexing, reductions, sequences, windows

Factors = tuple[int | None, ...]  # of each dimension of a tensor; one with None must be whole

_DENSE_PRODUCTS = "conv_general_dilated", "dot_general"  # a pattern, or groups of rows, is for a whole matrix
# How the IPUs' partial results are joined.
COMBINERS = {
    **dict.fromkeys((*_DENSE_PRODUCTS, "gather", "reduce_sum", "scatter-add"), "sum"),
    **dict.fromkeys(("reduce_max", "reduce_or"), "max"),
    **dict.fromkeys(("reduce_min", "reduce_and"), "min"),
}
_BY_RULE = frozenset({
    *_DENSE_PRODUCTS, *reductions.NAMES, *sequences.COMBINERS, *sequences.SORTS, *windows.POOLS,
    windows.GRADIENT,
})  # fmt: skip


class Dimensions(NamedTuple):
    operands: tuple[Factors, ...]
    results: tuple[Factors, ...]
    reduced: Collection[int] = ()  # cutting these leaves partial results


def can_be_cut(value: Value) -> bool:
    return value.size > 1 and not value.opaque and not jnp.issubdtype(value.dtype, jax.dtypes.extended)


def dimensions(node: Node, system: System) -> Dimensions | None:
    """None if every IPU must run the whole operation."""
    if node.has_effects or not node.outputs:
        return None
    if node.name == "random_bits":
        return Dimensions((_whole(node.inputs[0]),), (_every(node.outputs[0]),))
    if not all(can_be_cut(value) or value.size == 1 for value in (*node.inputs, *node.outputs)):
        return None
    if node.name in _OWN:
        return _OWN[node.name](node)
    if ops.is_pointwise(node) or node.channel:  # a collective of replicas
        return _alike(node)
    return _of_rule(node, ops.describe(node, system, "float32")) if node.name in _BY_RULE else None


def _every(value: Value) -> Factors:
    return tuple(range(len(value.shape)))


def _whole(value: Value) -> Factors:
    return (None,) * len(value.shape)


def _alike(node: Node, but: Collection[int] = ()) -> Dimensions | None:
    """A dimension has one factor in all the tensors in which it has the result's size."""
    shape = node.outputs[0].shape
    if node.channel and "axes" not in node.params:
        return None

    def factors(value: Value) -> Factors:
        return tuple(dim if n == shape[dim] and dim not in but else None for dim, n in enumerate(value.shape))

    return Dimensions(tuple(map(factors, node.inputs)), tuple(map(factors, node.outputs)))


def _of_rule(node: Node, rule: ops.Rule) -> Dimensions | None:
    tensors = (*rule.operands, *rule.results)
    if any(tensor.is_reshaped for tensor in tensors):
        return None
    unfit = set(rule.coupled) if node.name in COMBINERS else {*rule.coupled, *rule.reduced}
    for tensor in tensors:
        for dim, factor in enumerate(tensor.axes):
            if halo := tensor.halo(dim):
                unfit.update(f for f in (factor, halo.window_factor) if f is not None)
    factors = [tuple(None if f in unfit else f for f in tensor.axes) for tensor in tensors]
    return Dimensions(
        tuple(factors[: len(rule.operands)]), tuple(factors[len(rule.operands) :]), rule.reduced
    )


def _broadcast(node: Node) -> Dimensions:
    shape = node.outputs[0].shape
    targets = zip(node.params["broadcast_dimensions"], node.inputs[0].shape)
    operand = tuple(dim if size == shape[dim] else None for dim, size in targets)
    return Dimensions((operand,), (_every(node.outputs[0]),))


def _transpose(node: Node) -> Dimensions:
    return Dimensions((_every(node.inputs[0]),), (tuple(node.params["permutation"]),))


def _reshape(node: Node) -> Dimensions | None:
    """Dimensions share a factor if as many elements lie before them, as `heads * width` and `heads` do."""
    if node.name == "reshape" and node.params.get("dimensions") is not None:  # it transposes too
        return None

    def starts(shape: Shape) -> list[int | None]:
        return [math.prod(shape[:dim]) if size > 1 else None for dim, size in enumerate(shape)]

    before, after = starts(node.inputs[0].shape), starts(node.outputs[0].shape)
    operand = tuple(start if start in after else None for start in before)
    return Dimensions((operand,), (tuple(start if start in before else None for start in after),))


def _pad(node: Node) -> Dimensions | None:
    return _alike(node, [dim for dim, widths in enumerate(node.params["padding_config"]) if any(widths)])


def _stacking(node: Node) -> Dimensions:
    """Of `stack` and `unstack`."""
    stack = node.outputs[0] if node.name == "stack" else node.inputs[0]
    row = tuple(dim for dim in _every(stack) if dim != node.params["axis"])
    stacked = tuple(dim if dim in row else None for dim in _every(stack))
    if node.name == "stack":
        return Dimensions((row,) * len(node.inputs), (stacked,))
    return Dimensions((stacked,), (row,) * len(node.outputs))


def _window(node: Node) -> Dimensions | None:
    """Of slices and their updates: the dimensions that the window covers."""
    table = node.inputs[0]
    window = node.inputs[1] if node.name == "dynamic_update_slice" else node.outputs[0]
    return _alike(node, [dim for dim, size in enumerate(table.shape) if size != window.shape[dim]])


class Lookup(NamedTuple):
    """What a gather and a scatter have in common."""

    window_dims: Sequence[int]  # of the rows
    row_dims: Sequence[int]  # of the table: those of which a lookup takes one element
    indexed_dims: Sequence[int]  # of the table, for each column of the indices
    batching: dict[int, int]  # the table's dimension, by that of the indices

    @staticmethod
    def of(node: Node) -> "Lookup":
        numbers = node.params["dimension_numbers"]
        if node.name == "gather":
            batching = dict(zip(numbers.start_indices_batching_dims, numbers.operand_batching_dims))
            return Lookup(
                numbers.offset_dims, numbers.collapsed_slice_dims, numbers.start_index_map, batching
            )
        return Lookup(
            window_dims=numbers.update_window_dims,
            row_dims=numbers.inserted_window_dims,
            indexed_dims=numbers.scatter_dims_to_operand_dims,
            batching=dict(zip(numbers.scatter_indices_batching_dims, numbers.operand_batching_dims)),
        )


def _lookup(node: Node) -> Dimensions:
    """The table's dimensions are the first factors, and the lookups the others."""
    is_gather = node.name == "gather"
    lookup = Lookup.of(node)
    table, indices = node.inputs[:2]
    rows = node.outputs[0] if is_gather else node.inputs[2]
    rank = len(table.shape)
    can_be_summed = node.name in COMBINERS and jnp.issubdtype(table.dtype, jnp.number)

    lookups = [rank + dim if is_gather or can_be_summed else None for dim in range(len(indices.shape) - 1)]
    of_indices = [lookup.batching.get(dim, factor) for dim, factor in enumerate(lookups)]
    dropped = {*lookup.row_dims, *lookup.batching.values()}
    windows = iter(dim for dim in range(rank) if dim not in dropped)
    others = iter(of_indices)
    of_rows = []
    for dim, size in enumerate(rows.shape):
        factor = next(windows) if dim in lookup.window_dims else next(others)
        is_partly_covered = factor is not None and factor < rank and size != table.shape[factor]
        of_rows.append(None if is_partly_covered else factor)
    chosen = set(lookup.row_dims).intersection(lookup.indexed_dims) if can_be_summed or not is_gather else ()
    of_table = tuple(dim if dim in chosen or dim in of_rows else None for dim in range(rank))
    if is_gather:
        return Dimensions((of_table, (*of_indices, None)), (tuple(of_rows),), chosen)
    reduced = [factor for factor in of_indices if factor is not None and factor >= rank]
    return Dimensions((of_table, (*of_indices, None), tuple(of_rows)), (of_table,), reduced)


_OWN: dict[str, Callable[[Node], Dimensions | None]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": lambda node: _alike(node, [node.params["dimension"]]),
    "pad": _pad,
    "rev": lambda node: _alike(node, node.params["dimensions"]),
    "split": lambda node: _alike(node, [node.params["axis"]]),
    "transpose": _transpose,
    **dict.fromkeys(("constraint", "permute_rows", "pvary"), _alike),
    **dict.fromkeys(("dynamic_slice", "dynamic_update_slice", "slice", "tile"), _window),
    **dict.fromkeys(("gather", *indexing.SCATTERS), _lookup),
    **dict.fromkeys(("reshape", "squeeze"), _reshape),
    **dict.fromkeys(("stack", "unstack"), _stacking),
}
