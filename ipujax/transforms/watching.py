"""Run a transformed function's call with every narrow result watched."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend import core

from ipujax.numerics.recording import Recording, record
from ipujax.numerics.walk import Frame, Walk, apply
from ipujax.runtime.watch import Watch
from ipujax.transforms.primitive import call_p


def recorded(fn: Callable[..., Any]) -> Callable[..., Recording]:
    """Return a function that runs the call which `fn` binds, and gives what it counted."""

    @functools.wraps(fn, updated=())
    def run(*args: Any, **kwargs: Any) -> Recording:
        traced = jax.make_jaxpr(lambda: fn(*args, **kwargs))()
        return record(lambda: _CallWatcher().run(traced, ()))

    return run


class _CallWatcher(Walk):
    def enters(self, eqn: core.JaxprEqn, operands: list[Any]) -> bool:
        return False

    def operation(self, eqn: core.JaxprEqn, operands: list[Any], frame: Frame) -> Sequence[Any]:
        if eqn.primitive is not call_p:
            return apply(eqn, operands)
        call = eqn.params["call"]
        return call.check_and_run(operands, Watch(call.plan.meshing.mesh))
