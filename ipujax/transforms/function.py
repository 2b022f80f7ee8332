"""Every transform returns a compiled function that can also say what it would cost."""

import contextvars
import functools
import re
import types
from collections.abc import Callable
from typing import Any

import jax

from ipujax.graph.constraints import named_meshes
from ipujax.numerics.findings import Numerics
from ipujax.numerics.recording import Recording
from ipujax.numerics.tensors import tensors_of
from ipujax.plan import Plan, followed_mesh
from ipujax.plan.jobs.job import Job
from ipujax.report import Report
from ipujax.transforms.checks import require_arrays
from ipujax.transforms.primitive import calls_in
from ipujax.transforms.watching import recorded

CLOSED_OVER = "a closed-over array"  # in reports, in place of a path
IS_INSIDE_JIT = contextvars.ContextVar("IS_INSIDE_JIT", default=False)  # while `ipujax.jit` traces
_NNX_WRAPPING = re.compile(r"/states/0(?=/)|(?<=[^/])/value$")


class Function:
    """This is a compiled function, which can also plan a call, report on it and watch its numerics."""

    def __init__(self, compiled: Any, original: Callable[..., Any]) -> None:
        functools.update_wrapper(self, original, updated=())
        self._compiled = compiled

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled(*args, **kwargs)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        """Plan a call, from arrays or `jax.ShapeDtypeStruct`s. Nothing is allocated or compiled."""
        return calls_in(self.trace(*args, **kwargs).jaxpr)[0].plan

    def job(self, /, *args: Any, **kwargs: Any) -> Job:
        """Trace a call, and return what the planner would be asked. This is for the tuner, not for users."""
        call = calls_in(self.trace(*args, **kwargs).jaxpr)[0]
        return call.job(followed_mesh(named_meshes(call.jaxpr), call.options))

    def report(self, /, *args: Any, **kwargs: Any) -> Report:
        """Say whether a call fits, and give its modeled time. It never raises for lack of memory."""
        return Report(self.plan(*args, **kwargs))

    def numerics(self, /, *args: Any, **kwargs: Any) -> Numerics:
        """Run a call once, and say which of its float16 and float8 results overflowed or were lost."""
        require_arrays("numerics", (args, kwargs))
        return Numerics(tensors_of(self._record(*args, **kwargs)))

    def _record(self, /, *args: Any, **kwargs: Any) -> Recording:
        return self._recorder(*args, **kwargs)

    @functools.cached_property
    def _recorder(self) -> Any:
        return self._compiled.around(recorded)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        """Trace a call. This works as for `jax.jit`, and so do `lower`, `eval_shape` and `clear_cache`."""
        return self._compiled.trace(*args, **kwargs)

    def lower(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.trace(*args, **kwargs).lower()

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._compiled.eval_shape(*args, **kwargs)

    def clear_cache(self) -> None:
        self._compiled.clear_cache()
        vars(self).pop("_recorder", None)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else _Method(self, instance)


class _Method(functools.partial[Any]):
    """This binds a transformed method, so that `plan` and `report` get the instance too."""

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.func, name)
        takes_arguments = name in ("emulate", "eval_shape", "lower", "numerics", "plan", "report", "trace")
        return types.MethodType(found, self.args[0]) if takes_arguments else found


def leaf_names(tree: Any, root: str) -> list[str]:
    """Name each leaf by its path, such as `params/encoder/layer_3/kernel`."""
    paths = (
        jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in jax.tree.leaves_with_path(tree)
    )
    return [_NNX_WRAPPING.sub("", f"{root}/{path}".removesuffix("/")) for path in paths]
