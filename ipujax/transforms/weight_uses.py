"""Run a function again while following its weights, through views, calls and loops, to their uses."""

import abc
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core, source_info_util

from ipujax.graph import compat
from ipujax.graph.build import IDENTITIES
from ipujax.ops import OPERATIONS, Operation


@dataclass(frozen=True)
class Weight:
    """Elements of a followed weight. Their type need not be the one that the function was traced for."""

    name: str
    array: Any


class Follower(abc.ABC):
    """A subclass says what each use of a weight comes to."""

    @abc.abstractmethod
    def product(self, eqn: core.JaxprEqn, operands: list[Any], place: int, memo: dict[Any, Any]) -> Any:
        """Of the `Weight` at this place with an array. `memo` lasts as long as the equation's jaxpr runs."""

    @abc.abstractmethod
    def plain(self, weight: Weight, dtype: Any) -> Any:
        """The array for any other use."""

    def call(self, fn: Callable[[dict[str, Any]], Any], types: Mapping[str, Any], arrays: Mapping) -> Any:
        """`fn(weights)` as it is traced for weights of these types, run on these arrays."""
        jaxpr, results = jax.make_jaxpr(fn, return_shape=True)(dict(types))
        weights = [Weight(name, arrays[name]) for name in sorted(types)]  # as JAX flattens a dict
        return jax.tree.structure(results).unflatten(self._arrays(jaxpr, weights))

    def _arrays(self, closed: compat.ClosedJaxpr, operands: Sequence[Any]) -> list[Any]:
        return self._plainly(self._run(closed, operands), compat.opened(closed)[0].outvars)

    def _plainly(self, values: Sequence[Any], atoms: Sequence[Any]) -> list[Any]:
        return [
            self.plain(x, atom.aval.dtype) if isinstance(x, Weight) else x for x, atom in zip(values, atoms)
        ]

    def _run(self, closed: compat.ClosedJaxpr, operands: Sequence[Any]) -> list[Any]:
        jaxpr, consts = compat.opened(closed)
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *operands), strict=True))
        memo: dict[Any, Any] = {}

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        for eqn in jaxpr.eqns:
            names = source_info_util.current_name_stack() + eqn.source_info.name_stack
            with source_info_util.user_context(eqn.source_info.traceback, name_stack=names), eqn.ctx.manager:
                values.update(zip(eqn.outvars, self._equation(eqn, list(map(read, eqn.invars)), memo)))
        return list(map(read, jaxpr.outvars))

    def _equation(self, eqn: core.JaxprEqn, operands: list[Any], memo: dict[Any, Any]) -> Sequence[Any]:
        name = eqn.primitive.name
        operation = OPERATIONS.get(name, Operation())
        places = [place for place, x in enumerate(operands) if isinstance(x, Weight)]
        if not places:
            return apply(eqn, operands)
        if operation.is_cast and jnp.issubdtype(eqn.params["new_dtype"], jnp.floating):
            return operands
        if places == [0] and _gives_elements(eqn, operation):
            weight, *others = operands
            return [Weight(weight.name, array) for array in apply(eqn, [weight.array, *others])]
        if operation.is_product and "dimension_numbers" in eqn.params and len(places) == 1:
            return [self.product(eqn, operands, places[0], memo)]
        if name in compat.CALLS and (callee := compat.callee(eqn.params)) is not None:
            return self._run(callee, operands)
        if name == "scan":
            return self._scan(eqn, operands)
        if name == "while":
            return self._while(eqn, operands)
        if name == "cond" and not eqn.params.get("branches_platforms"):
            branches = [lambda body=body: self._arrays(body, operands[1:]) for body in eqn.params["branches"]]
            return jax.lax.switch(operands[0], branches)
        return apply(eqn, self._plainly(operands, eqn.invars))

    def _scan(self, eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        fixed, carried = compat.scan_arity(eqn.params)
        stacks = operands[fixed + carried :]

        def body(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
            own = [Weight(x.name, row) if isinstance(x, Weight) else row for x, row in zip(stacks, rows)]
            results = self._arrays(eqn.params["jaxpr"], [*operands[:fixed], *carry, *own])
            return results[:carried], results[carried:]

        start = self._plainly(operands[fixed : fixed + carried], eqn.invars[fixed:])
        arrays = [x.array if isinstance(x, Weight) else x for x in stacks]
        options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
        carry, rows = jax.lax.scan(body, start, arrays, **options)
        return [*carry, *rows]

    def _while(self, eqn: core.JaxprEqn, operands: list[Any]) -> list[Any]:
        tested = eqn.params["cond_nconsts"]
        fixed = tested + eqn.params["body_nconsts"]
        if eqn.params["cond_jaxpr"].out_avals[0].shape:  # under `vmap`; `while_loop` takes only a scalar
            return apply(eqn, self._plainly(operands, eqn.invars))
        return jax.lax.while_loop(
            lambda carry: self._arrays(eqn.params["cond_jaxpr"], [*operands[:tested], *carry])[0],
            lambda carry: self._arrays(eqn.params["body_jaxpr"], [*operands[tested:fixed], *carry]),
            self._plainly(operands[fixed:], eqn.invars[fixed:]),
        )


def _gives_elements(eqn: core.JaxprEqn, operation: Operation) -> bool:
    """Return whether an equation only picks among its first operand's elements, whatever their type."""
    if eqn.primitive.name in IDENTITIES:
        return len(eqn.invars) == 1
    is_layer = bool(operation.weight_operands)  # a gather, which may also give a fill value
    return operation.is_broadcast or operation.divides or (operation.selects and not is_layer)


def apply(eqn: core.JaxprEqn, operands: Sequence[Any]) -> list[Any]:
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def summed_channels(eqn: core.JaxprEqn) -> int:
    """Return the number of channels that a product sums over."""
    shape, numbers = compat.abstract(eqn.invars[1].aval).shape, eqn.params["dimension_numbers"]
    axes = numbers[0][1] if eqn.primitive.name == "dot_general" else numbers.rhs_spec[1:2]
    return math.prod(shape[axis] for axis in axes)
