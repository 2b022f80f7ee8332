"""This package has the registry of operations, and a file for each family, which its import registers."""

from ipujax.graph.ir import Node, Value
from ipujax.graph.outlined import CALL
from ipujax.hardware import System
from ipujax.ops import (  # noqa: F401
    collectives,
    convolution,
    fourier,
    generic,
    indexing,
    kernels,
    matmul,
    pointwise,
    ragged,
    reductions,
    sequences,
    solvers,
    sparse,
    views,
    windows,
)
from ipujax.ops.registry import OPERATIONS, Traits, is_pointwise, is_view, traits
from ipujax.ops.rule import Rule

__all__ = [
    "OPERATIONS",
    "Rule",
    "Traits",
    "combines",
    "describe",
    "has_plain_params",
    "is_pointwise",
    "is_product",
    "is_pure",
    "is_view",
    "keeps_terms",
    "shows_operand",
    "traits",
    "weight_operands",
]


def describe(node: Node, system: System, partials: str) -> Rule:
    """Return the rule of a node that is not elementwise, a view or a loop. Any primitive has one."""
    rule = traits(node).rule
    if rule is None or any(not value.size for value in (*node.inputs, *node.outputs)):
        return generic.generic(node, system, partials)
    return rule(node, system, partials)


def is_product(node: Node) -> bool:
    """Return whether a node is a matrix product or a convolution."""
    return traits(node).is_product


def weight_operands(node: Node) -> list[Value]:
    """Return the operands that make a node a layer, if one of them is a parameter."""
    positions = traits(node).weight_operands
    return [value for position, value in enumerate(node.inputs) if position in positions]


def shows_operand(node: Node) -> bool:
    """Return whether a node's result is still its operand: viewed, cast or constrained."""
    operation = traits(node)
    return operation.is_cast or operation.is_constraint or is_view(node)


def keeps_terms(node: Node) -> bool:
    """Return whether a node can be applied to each term of a sum for what it costs on the total."""
    return traits(node).is_linear and len(node.inputs) == 1 and node.inputs[0].size == node.outputs[0].size


def is_pure(node: Node) -> bool:
    """Return whether a node is plain work on one IPU, which may be moved or shared with an equal one."""
    operation = traits(node)
    is_bound = operation.is_callback or operation.is_collective or operation.is_stateful
    return not (is_bound or node.has_effects or node.channel or node.bodies or node.primitive is CALL)


def has_plain_params(node: Node) -> bool:
    """Return whether a node's parameters are known to compare, which those of a user's primitive may not."""
    operation = traits(node)
    return operation.is_view or operation.slots is not None or operation.rule is not None


def combines(node: Node) -> bool:
    """Return whether a node runs a combiner or a kernel of the user's, which keeps its own types."""
    return node.name in ("kernel", "reduce", "reduce_window") or indexing.has_own_combiner(node)
