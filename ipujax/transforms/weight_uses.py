"""Run a function again while following its weights, through views, calls and loops, to their uses."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

from ipujax.graph import compat
from ipujax.graph.build import IDENTITIES
from ipujax.numerics.walk import Frame, Walk, apply
from ipujax.ops import Traits, traits


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Weight:
    """This holds elements of a followed weight, whose type need not be the one that was traced."""

    name: str = field(metadata={"static": True})
    array: Any


class Follower(Walk):
    """A subclass says what each use of a weight comes to."""

    @abc.abstractmethod
    def product(self, eqn: core.JaxprEqn, operands: list[Any], position: int, memo: dict[Any, Any]) -> Any:
        """Multiply the `Weight` at this position with an array. `memo` lasts as long as the jaxpr runs."""

    @abc.abstractmethod
    def plain(self, weight: Weight, dtype: Any) -> Any:
        """Return the array for any other use."""

    def follow(self, fn: Callable[[dict[str, Any]], Any], types: Mapping[str, Any], arrays: Mapping) -> Any:
        """Trace `fn(weights)` for weights of these types, and run it on these arrays."""
        jaxpr, results = jax.make_jaxpr(fn, return_shape=True)(dict(types))
        weights = [Weight(name, arrays[name]) for name in sorted(types)]  # as JAX flattens a dict
        return jax.tree.structure(results).unflatten(
            map(self.settled, self.run(jaxpr, weights), jaxpr.out_avals)
        )

    def settled(self, value: Any, aval: Any) -> Any:
        return self.plain(value, aval.dtype) if isinstance(value, Weight) else value

    def enters(self, eqn: core.JaxprEqn, operands: list[Any]) -> bool:
        return any(isinstance(x, Weight) for x in operands)

    def operation(self, eqn: core.JaxprEqn, operands: list[Any], frame: Frame) -> Sequence[Any]:
        operation = traits(eqn.primitive)
        positions = [position for position, x in enumerate(operands) if isinstance(x, Weight)]
        if positions and operation.is_cast and jnp.issubdtype(eqn.params["new_dtype"], jnp.floating):
            return operands
        if positions == [0] and _gives_elements(eqn, operation):
            weight, *others = operands
            return [Weight(weight.name, array) for array in apply(eqn, [weight.array, *others])]
        if operation.is_product and "dimension_numbers" in eqn.params and len(positions) == 1:
            return [self.product(eqn, operands, positions[0], frame.memo)]
        return apply(eqn, [self.settled(x, atom.aval) for x, atom in zip(operands, eqn.invars)])


def _gives_elements(eqn: core.JaxprEqn, operation: Traits) -> bool:
    """Return whether an equation only picks among its first operand's elements, whatever their type."""
    if eqn.primitive.name in IDENTITIES:
        return len(eqn.invars) == 1
    is_layer = bool(operation.weight_operands)  # a gather, which may also give a fill value
    return operation.is_broadcast or operation.divides or (operation.selects and not is_layer)


def summed_channels(eqn: core.JaxprEqn) -> int:
    """Return the number of channels that a product sums over."""
    shape, numbers = compat.abstract(eqn.invars[1].aval).shape, eqn.params["dimension_numbers"]
    axes = numbers[0][1] if eqn.primitive.name == "dot_general" else numbers.rhs_spec[1:2]
    return math.prod(shape[axis] for axis in axes)
