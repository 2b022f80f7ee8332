"""Run a traced function again, equation by equation, keeping its loops, checkpoints and derivative rules.

A subclass decides what each plain operation comes to. Its values need not have their traced types, and may
be any pytrees.
"""

import abc
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core, source_info_util

from ipujax.graph import compat
from ipujax.graph.control import where_going
from ipujax.graph.markers import Scope
from ipujax.graph.source import is_users


class Frame(NamedTuple):
    """A frame says where an equation stands in the user's program."""

    scope: Scope
    traceback: Any
    memo: dict[Any, Any]  # for a subclass; it lasts as long as the equation's jaxpr runs


class Walk(abc.ABC):
    """A walk evaluates a jaxpr under the current trace, and rebuilds whatever holds another jaxpr."""

    state: Any = ()  # a pytree that loops and branches carry along, for a subclass to change

    @abc.abstractmethod
    def operation(self, eqn: core.JaxprEqn, operands: list[Any], frame: Frame) -> Sequence[Any]:
        """Return the results of an equation that the walk does not enter."""

    def settled(self, value: Any, aval: Any) -> Any:
        """Return a value in the one form that a loop carries, or that all branches give."""
        return value

    def enters(self, eqn: core.JaxprEqn, operands: list[Any]) -> bool:
        """Return whether the walk looks inside a call, a loop or a branch."""
        return True

    def run(self, closed: compat.ClosedJaxpr, operands: Sequence[Any], caller: Frame | None = None) -> list:
        """Return the results of a jaxpr. Each equation keeps its scopes and its line."""
        jaxpr, consts = compat.opened(closed)
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*consts, *operands), strict=True))
        outer = caller.scope if caller else _scope(Scope(), source_info_util.current_name_stack())
        borrowed = caller.traceback if caller and not is_users(jaxpr) else None
        memo: dict[Any, Any] = {}

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        for eqn in jaxpr.eqns:
            source = eqn.source_info
            frame = Frame(_scope(outer, source.name_stack), borrowed or source.traceback, memo)
            with _as_traced(eqn, frame):
                values.update(zip(eqn.outvars, self.equation(eqn, list(map(read, eqn.invars)), frame)))
        return list(map(read, jaxpr.outvars))

    def equation(self, eqn: core.JaxprEqn, operands: list[Any], frame: Frame) -> Sequence[Any]:
        """Return the results of any equation."""
        name = eqn.primitive.name
        if name in _RULES and self.enters(eqn, operands):
            return _RULES[name](self, eqn, operands, frame)
        if name == compat.IPU_CALL and self.enters(eqn, operands):
            return self.ipu_call(eqn.params["call"], operands, frame)
        if name in compat.CALLS and self.enters(eqn, operands):
            return self.call(eqn, operands, frame)
        return self.operation(eqn, operands, frame)

    def ipu_call(self, call: Any, operands: list[Any], frame: Frame) -> Sequence[Any]:
        """Walk through a function of `ipujax.jit`, which then still runs on the IPU."""
        return call.derive(lambda *own: self.run(call.jaxpr, own, frame), *call.split(operands))

    def call(self, eqn: core.JaxprEqn, operands: list[Any], frame: Frame) -> Sequence[Any]:
        """Put a call's equations in its place."""
        callee = compat.callee(eqn.params)
        return self.operation(eqn, operands, frame) if callee is None else self.run(callee, operands, frame)

    def body(self, closed: compat.ClosedJaxpr, state: Any, operands: Sequence[Any], frame: Frame) -> Any:
        """Run the body of a loop or a branch from this state, and return the new one with its results."""
        self.state = state
        results = self._settle(self.run(closed, operands, frame), compat.opened(closed)[0].outvars)
        return self.state, results

    def _settle(self, values: Sequence[Any], atoms: Sequence[Any]) -> list[Any]:
        return [self.settled(value, atom.aval) for value, atom in zip(values, atoms)]

    def _scan(self, eqn: core.JaxprEqn, operands: list[Any], frame: Frame) -> list[Any]:
        fixed, carried = compat.scan_arity(eqn.params)

        def trip(before: Any, rows: list[Any]) -> Any:
            state, carry = before
            state, results = self.body(eqn.params["jaxpr"], state, [*operands[:fixed], *carry, *rows], frame)
            return (state, results[:carried]), results[carried:]

        start = self.state, self._settle(operands[fixed : fixed + carried], eqn.invars[fixed:])
        options = {key: eqn.params[key] for key in ("length", "reverse", "unroll")}
        (self.state, carry), rows = jax.lax.scan(trip, start, operands[fixed + carried :], **options)
        return [*carry, *rows]

    def _while(self, eqn: core.JaxprEqn, operands: list[Any], frame: Frame) -> list[Any]:
        """Under `vmap` the predicate has a shape, and the elements that have finished keep their values."""
        tested = eqn.params["cond_nconsts"]
        fixed = tested + eqn.params["body_nconsts"]

        def goes_on(carry: list[Any]) -> jax.Array:
            return jnp.asarray(self.run(eqn.params["cond_jaxpr"], [*operands[:tested], *carry], frame)[0])

        def trip(before: Any) -> Any:
            state, carry = before
            state, after = self.body(
                eqn.params["body_jaxpr"], state, [*operands[tested:fixed], *carry], frame
            )
            if eqn.params["cond_jaxpr"].out_avals[0].shape:
                after = jax.tree.map(functools.partial(where_going, goes_on(carry)), after, carry)
            return state, after

        start = self.state, self._settle(operands[fixed:], eqn.invars[fixed:])
        self.state, carry = jax.lax.while_loop(lambda now: goes_on(now[1]).any(), trip, start)
        return carry

    def _cond(self, eqn: core.JaxprEqn, operands: list[Any], frame: Frame) -> list[Any]:
        if (branch := compat.platform_branch(eqn.params)) is not None:
            return self.run(branch, operands[1:], frame)
        branches = [
            functools.partial(self.body, body, self.state, operands[1:], frame)
            for body in eqn.params["branches"]
        ]
        self.state, results = jax.lax.switch(operands[0], branches)
        return results

    def _checkpoint(self, eqn: core.JaxprEqn, operands: list[Any], frame: Frame) -> list[Any]:
        def fn() -> list[Any]:
            return self.run(eqn.params["jaxpr"], operands, frame)

        prevent_cse = bool(np.any(eqn.params["prevent_cse"]))
        return jax.checkpoint(fn, prevent_cse=prevent_cse, policy=eqn.params["policy"])()

    def _custom_jvp(self, eqn: core.JaxprEqn, operands: list[Any], frame: Frame) -> list[Any]:
        types = _types(eqn.invars)
        moving, moved = _floats(eqn.invars), _floats(eqn.outvars)

        def pushed(primals: list[Any], tangents: list[Any]) -> Any:
            fn = _of_floats(eqn, primals)
            _, pushed, results = jax.jvp(fn, [primals[i] for i in moving], tangents, has_aux=True)
            return results, pushed

        @jax.custom_jvp
        def fn(*primals: Any) -> list[Any]:
            return self.run(compat.callee(eqn.params), primals, frame)

        @fn.defjvp
        def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
            traced = jax.make_jaxpr(pushed)(types, [types[i] for i in moving])
            flat = self.run(traced, [*primals, *(tangents[i] for i in moving)], frame)
            wanted = jax.eval_shape(fn, *primals)
            changes = dict(zip(moved, flat[len(wanted) :]))
            results = _like(flat, wanted)
            pushed_tangents = [
                _like([changes[i]], [x])[0] if i in changes else np.zeros(x.shape, jax.dtypes.float0)
                for i, x in enumerate(wanted)
            ]
            return results, pushed_tangents

        return fn(*operands)

    def _custom_vjp(self, eqn: core.JaxprEqn, operands: list[Any], frame: Frame) -> list[Any]:
        types = _types(eqn.invars)
        moving, moved = _floats(eqn.invars), _floats(eqn.outvars)
        given = jax.eval_shape(lambda: operands)

        def with_pullback(*primals: Any) -> Any:
            fn = _of_floats(eqn, primals)
            _, pullback, results = jax.vjp(fn, *(primals[i] for i in moving), has_aux=True)
            return results, pullback

        @functools.cache
        def traced_forward() -> tuple[compat.ClosedJaxpr, Any]:
            return jax.make_jaxpr(with_pullback, return_shape=True)(*types)

        @jax.custom_vjp
        def fn(*primals: Any) -> list[Any]:
            return self.run(compat.callee(eqn.params), primals, frame)

        def forward(*primals: Any) -> Any:
            flat = self.run(traced_forward()[0], primals, frame)
            return _like(flat, jax.eval_shape(fn, *primals)), flat[len(eqn.outvars) :]

        def backward(residuals: list[Any], cotangents: list[Any]) -> Any:
            results, pullback = traced_forward()[1]
            traced = jax.make_jaxpr(lambda pull, some: pull(some))(pullback, [results[i] for i in moved])
            pulled = self.run(traced, [*residuals, *(cotangents[i] for i in moved)], frame)
            found = dict(zip(moving, _like(pulled, [given[i] for i in moving])))
            return tuple(found.get(i) for i in range(len(given)))

        fn.defvjp(forward, backward)
        return fn(*operands)


_RULES: dict[str, Callable[..., Sequence[Any]]] = {
    "cond": Walk._cond,
    "custom_jvp_call": Walk._custom_jvp,
    "custom_vjp_call": Walk._custom_vjp,
    "remat2": Walk._checkpoint,
    "scan": Walk._scan,
    "while": Walk._while,
}


def apply(eqn: core.JaxprEqn, operands: Sequence[Any], **changed_params: Any) -> list[Any]:
    """Run an equation's own operation, and return its results as a list."""
    results = eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params | changed_params))
    return list(results) if eqn.primitive.multiple_results else [results]


@contextlib.contextmanager
def _as_traced(eqn: core.JaxprEqn, frame: Frame) -> Iterator[None]:
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    with source_info_util.user_context(frame.traceback, name_stack=names), eqn.ctx.manager:
        yield


def _scope(outer: Scope, name_stack: Any) -> Scope:
    return outer.enter(compat.scope_names(name_stack)) if name_stack.stack else outer


def _types(atoms: Sequence[Any]) -> list[Any]:
    return [atom.aval for atom in atoms]


def _floats(atoms: Sequence[Any]) -> list[int]:
    """List the places of the atoms that can be differentiated."""
    return [place for place, atom in enumerate(atoms) if jnp.issubdtype(atom.aval.dtype, jnp.inexact)]


def _of_floats(eqn: core.JaxprEqn, primals: Sequence[Any]) -> Callable[..., Any]:
    """Return an equation as a function from its float operands to its float results and all its results."""

    def fn(*floats: Any) -> Any:
        changed = dict(zip(_floats(eqn.invars), floats))
        results = apply(eqn, [changed.get(place, x) for place, x in enumerate(primals)])
        return [results[place] for place in _floats(eqn.outvars)], results

    return fn


def _like(values: Sequence[Any], types: Sequence[Any]) -> list[Any]:
    """Cast the first values to these types, as JAX requires of a derivative rule."""

    def cast(x: Any, like: Any) -> Any:
        return x if jax.typeof(x).dtype == like.dtype else jnp.asarray(x, like.dtype)

    return [jax.tree.map(cast, value, like) for value, like in zip(values, types)]
