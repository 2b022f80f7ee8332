"""Find the *degree* of a value, which is the power of some input that it grows with."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend import core

from ipujax.graph import compat

_POWERS = {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5, "cbrt": 1 / 3}
_FLAT = frozenset({"sign", "log", "log1p", "exp", "tanh", "logistic"})  # no power of their operand


def degrees(closed: compat.ClosedJaxpr, inputs: Sequence[float]) -> list[float]:
    """Return the degree of each result of a jaxpr whose inputs have these."""
    jaxpr = compat.opened(closed)[0]
    known: dict[Any, float] = dict(zip(jaxpr.invars, inputs))

    def degree(atom: Any) -> float:
        is_mask = isinstance(atom, core.Literal) or getattr(atom.aval, "dtype", None) == jnp.bool_
        return 0.0 if is_mask else known.get(atom, 0.0)

    for eqn in jaxpr.eqns:
        operands = [degree(atom) for atom in eqn.invars]
        if eqn.primitive.name == "cond":
            branches = [degrees(branch, operands[1:]) for branch in eqn.params["branches"]]
            results = [max(each) for each in zip(*branches)]
        elif eqn.primitive.name in compat.CALLS:
            results = degrees(compat.callee(eqn.params), operands)
        else:
            results = [_degree(eqn, operands)] * len(eqn.outvars)
        known.update(zip(eqn.outvars, results))
    return [degree(atom) for atom in jaxpr.outvars]


def _degree(eqn: core.JaxprEqn, operands: Sequence[float]) -> float:
    match eqn.primitive.name:
        case "mul" | "dot_general":
            return sum(operands)
        case "div":
            return operands[0] - operands[1]
        case "integer_pow":
            return operands[0] * eqn.params["y"]
        case "pow":
            exponent = eqn.invars[1]
            return operands[0] * float(exponent.val) if isinstance(exponent, core.Literal) else 0.0
        case name if name in _POWERS:
            return operands[0] * _POWERS[name]
        case name:
            return 0.0 if name in _FLAT else max(operands, default=0.0)
