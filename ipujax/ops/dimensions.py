"""Find which dimensions of an operation can be cut over IPUs, so that each runs it on its own shards.

For most operations these are the rule's factors, less those whose blocks need each other.
"""

from collections.abc import Collection

import jax
import jax.numpy as jnp

from ipujax.graph.ir import Node, Value
from ipujax.hardware import System
from ipujax.ops.registry import Dimensions, Factors, traits


def can_be_cut(value: Value) -> bool:
    """Return whether a value is an ordinary array with more than one element."""
    return value.size > 1 and not value.opaque and not jnp.issubdtype(value.dtype, jax.dtypes.extended)


def dimensions(node: Node, system: System) -> Dimensions | None:
    """Return how a node can be cut, or None if every IPU must run the whole operation."""
    operation = traits(node)
    if node.has_effects or not node.outputs:
        return None
    if operation.is_random:  # every IPU has the whole key
        return Dimensions(((None,) * len(node.inputs[0].shape),), (every(node.outputs[0]),))
    if not all(can_be_cut(value) or value.size == 1 for value in (*node.inputs, *node.outputs)):
        return None
    if node.channel:  # a collective of replicas
        return alike(node) if "axes" in node.params else None
    return operation.dimensions(node, system) if operation.dimensions else None


def every(value: Value) -> Factors:
    """Give each dimension of a value the factor with its own number."""
    return tuple(range(len(value.shape)))


def alike(node: Node, system: System | None = None, but: Collection[int] = ()) -> Dimensions:
    """Give a dimension one factor in all the tensors in which it has the result's size."""
    shape = node.outputs[0].shape

    def factors(value: Value) -> Factors:
        return tuple(dim if n == shape[dim] and dim not in but else None for dim, n in enumerate(value.shape))

    return Dimensions(tuple(map(factors, node.inputs)), tuple(map(factors, node.outputs)))


def covered_by_window(node: Node, system: System) -> Dimensions:
    """Return the dimensions that a slice, or the update of a slice, covers whole."""
    table = node.inputs[0]
    window = node.inputs[1] if traits(node).is_update else node.outputs[0]
    return alike(node, but=[dim for dim, size in enumerate(table.shape) if size != window.shape[dim]])


def from_rule(node: Node, system: System) -> Dimensions | None:
    """Return the factors of a node's rule along which blocks need nothing of each other."""
    operation = traits(node)
    assert operation.rule is not None
    rule = operation.rule(node, system, "float32")
    tensors = (*rule.operands, *rule.results)
    if any(tensor.is_reshaped for tensor in tensors):
        return None
    unfit = set(rule.coupled) if operation.joined_by else {*rule.coupled, *rule.reduced}
    for tensor in tensors:
        for dim, factor in enumerate(tensor.axes):
            if halo := tensor.halo(dim):
                unfit.update(f for f in (factor, halo.window_factor) if f is not None)
    factors = [tuple(None if f in unfit else f for f in tensor.axes) for tensor in tensors]
    return Dimensions(
        tuple(factors[: len(rule.operands)]), tuple(factors[len(rule.operands) :]), rule.reduced
    )
