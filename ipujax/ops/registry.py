"""The registry of operations holds each primitive's rule and traits, under its name.

A family's file registers its primitives. Passes ask `traits(node)`, and never look at a name.
"""

from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

from jax.extend.core import Primitive

from ipujax.graph.ir import Node
from ipujax.hardware import System
from ipujax.ops.rule import Rule

Factors = tuple[int | None, ...]  # the factor of each dimension of a tensor; one with None must be whole


class Dimensions(NamedTuple):
    """These dimensions can be cut over IPUs, so that each IPU runs an operation on its own shards."""

    operands: tuple[Factors, ...]
    results: tuple[Factors, ...]
    reduced: Collection[int] = ()  # cutting these leaves partial results


@dataclass(frozen=True, kw_only=True, slots=True)
class Traits:
    """Traits are all that the compiler knows of a primitive. The defaults describe an unknown one."""

    # How it is planned. With none of the first three, it runs whole and is priced roughly.
    rule: Callable[[Node, System, str], Rule] | None = None  # from a node, a system and the type of partials
    is_view: bool = False  # it only renames elements, and the exchange that reads it pays
    slots: tuple[float, float, float] | None = None  # if elementwise: for a float32, a float16 and an int32
    is_callback: bool = False  # it makes a round trip to the host

    # How it is sharded. Without `dimensions`, every IPU runs all of it.
    dimensions: Callable[[Node, System], Dimensions | None] | None = None
    joined_by: str | None = None  # "sum", "max" or "min", if IPUs can join their partial results
    shape_param: str | None = None  # the parameter that holds its result's shape

    # What it does with weights.
    is_product: bool = False  # a matrix product or a convolution
    weight_operands: Container[int] = ()  # a parameter that arrives as one of these makes it a layer
    selects: bool = False  # its one result is some of its first operand's elements
    divides: bool = False  # its results are the parts of its operand
    is_lookup: bool = False  # it reads only the rows of its first operand that the others name
    is_update: bool = False  # it gives its first operand with some rows changed
    is_cast: bool = False
    is_broadcast: bool = False
    is_constraint: bool = False  # it gives its operand, and says how that is sharded

    # Its arithmetic.
    rounds: bool = False  # it computes or converts, as opposed to moving data
    stays_narrow: bool = False  # it is cheap and safe, so `autocast` runs it in its float16 operands' type
    is_reduction: bool = False
    is_linear: bool = False  # applied to the terms of sums, it gives the terms of its result
    is_addition: bool = False
    joins_cotangents: bool = False  # JAX adds it where a value has several uses
    is_positional: bool = False  # an element depends on its place in the whole tensor
    is_random: bool = False
    is_stateful: bool = False  # it gives another result each time, though JAX records no effect

    # A collective acts along a named axis: of IPUs, or of tiles under `tile_map`.
    is_collective: bool = False
    ipu_exchange: str | None = None
    tile_exchange: str | None = None


_UNKNOWN = Traits()
_operations: dict[str, Traits] = {}
OPERATIONS: Mapping[str, Traits] = MappingProxyType(_operations)


def register(names: str, **fields: Any) -> None:
    """Give the primitives with these names, which spaces part, a rule and the other `Traits`."""
    operation = Traits(**fields)
    for name in names.split():
        if _operations.setdefault(name, operation) is not operation:
            raise ValueError(f"the primitive {name} is already registered")


def traits(node: Node | Primitive) -> Traits:
    """Return what is known of a primitive, or of a node's."""
    return _operations.get(node.name, _UNKNOWN)


def is_view(node: Node) -> bool:
    """Return whether a node only renames elements. A bitcast does if it changes their width."""
    operation = _operations.get(node.name, _UNKNOWN)
    return operation.is_view and not (operation.slots and _keeps_shape(node))


def is_pointwise(node: Node) -> bool:
    """Return whether a node is elementwise work on the tiles, which a chain may fuse."""
    operation = _operations.get(node.name, _UNKNOWN)
    if not operation.slots or node.channel or not node.outputs[0].size:
        return False
    return not operation.is_view or _keeps_shape(node)


def _keeps_shape(node: Node) -> bool:
    return node.inputs[0].shape == node.outputs[0].shape and node.outputs[0].size > 0
