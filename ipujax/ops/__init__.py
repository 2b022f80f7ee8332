"""One rule for each primitive, and a file for each family of rules."""

from collections.abc import Callable

from ipujax.graph.ir import Node
from ipujax.hardware import System
from ipujax.ops import convolution, generic, indexing, matmul, ragged, reductions, sequences, sparse, windows
from ipujax.ops.pointwise import EXACT, is_pointwise
from ipujax.ops.rule import Rule
from ipujax.ops.views import is_view

__all__ = [
    "CALLBACKS",
    "PRODUCTS",
    "RULES",
    "Rule",
    "combines",
    "describe",
    "is_pointwise",
    "is_view",
    "rounds",
]

RULES: dict[str, Callable[[Node, System, str], Rule]] = {
    "conv_general_dilated": convolution.conv_general_dilated,
    "dot_general": matmul.dot_general,
    "dynamic_slice": indexing.dynamic_slice,
    "dynamic_update_slice": indexing.dynamic_update_slice,
    "gather": indexing.gather,
    "ragged_dot_general": ragged.ragged_dot_general,
    "sampled_matmul": sparse.sampled_matmul,
    "sparse_matmul": sparse.sparse_matmul,
    **dict.fromkeys(indexing.SCATTERS, indexing.scatter),
    **dict.fromkeys(reductions.NAMES, reductions.reduction),
    **dict.fromkeys((*sequences.COMBINERS, *sequences.SORTS), sequences.along_axis),
    **dict.fromkeys(windows.POOLS, windows.pool),
    windows.GRADIENT: windows.pool_gradient,
    **dict.fromkeys(generic.SLOTS, generic.generic),
}
PRODUCTS = frozenset(
    {"conv_general_dilated", "dot_general", "ragged_dot_general", "sampled_matmul", "sparse_matmul"}
)
CALLBACKS = frozenset({"debug_callback", "debug_print", "io_callback", "pure_callback"})
_SUMS = PRODUCTS | {
    "all_reduce", "cumlogsumexp", "cumprod", "cumsum", "psum", "reduce_prod", "reduce_scatter", "reduce_sum",
    "reduce_window_sum", "select_and_scatter_add",
}  # fmt: skip


def describe(node: Node, system: System, partials: str) -> Rule:
    """The rule of a node that is not elementwise, a view or a loop. Any primitive has one."""
    if any(not value.size for value in (*node.inputs, *node.outputs)):
        return generic.generic(node, system, partials)
    return RULES.get(node.name, generic.generic)(node, system, partials)


def rounds(node: Node) -> bool:
    """Whether a node does arithmetic or converts, as opposed to moving data."""
    if is_pointwise(node):
        return node.name not in EXACT and node.name != "iota"
    return node.name in _SUMS or indexing.rounds(node)


def combines(node: Node) -> bool:
    """Whether a node runs a combiner of the user's. That keeps its own types, so only overflow applies."""
    return node.name in ("reduce", "reduce_window") or (
        node.name == "scatter" and node.params["update_jaxpr"] is not None
    )
