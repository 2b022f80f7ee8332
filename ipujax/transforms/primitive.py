"""The primitive behind a call holds the untouched jaxpr, and is planned only when it is lowered.

Transforms from outside therefore act on the user's function, custom derivatives and all. Each rule
transforms the jaxpr and binds the primitive again, so a backward pass gets a plan, and a check, of its own.
"""

import contextlib
import dataclasses
import functools
import gc
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from ipujax.graph import compat
from ipujax.graph.build import build_graph
from ipujax.graph.constraints import named_meshes
from ipujax.graph.mesh import Axes
from ipujax.graph.sharding import placed_as_planned, replicated, sharded_like
from ipujax.options import Options
from ipujax.plan import Plan, make_plan
from ipujax.plan.jobs.call import CallJob
from ipujax.plan.jobs.job import Job
from ipujax.report import require_fit
from ipujax.runtime import Mode, run_call
from ipujax.runtime.watch import Watch
from ipujax.transforms.debugging import checked_as_a_whole


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the garbage collector, since planning makes a great many small objects and no garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclasses.dataclass(eq=False, repr=False)
class Call:
    """A call knows how to plan and run a jaxpr. A subclass may know a better way than as one program."""

    options: Options
    jaxpr: compat.ClosedJaxpr
    names: Sequence[str] = ()
    donated: frozenset[int] = frozenset()
    from_host: frozenset[int] = frozenset()

    @functools.cached_property
    def plan(self) -> Plan:
        with collector_paused():
            return make_plan(named_meshes(self.jaxpr), self.job)

    def job(self, mesh: Axes) -> Job:
        """Describe the call to the planner, which follows the function's annotations over `mesh`."""
        graph = build_graph(self.jaxpr, self.names, mesh)
        return CallJob(graph, self.options, self.donated, self.from_host, mesh)

    def run(self, operands: Sequence[Any], mode: Mode) -> list[Any]:
        return run_call(self.plan, operands, mode)

    def check_and_run(self, operands: Sequence[Any], watch: Watch | None = None) -> list[Any]:
        """Run the plan on the primitive's operands, or raise if it does not fit."""
        require_fit(self.plan)
        arguments, key = self.split(operands)
        with replicated(arguments) as whole:
            results = self.run(whole, Mode.of(self.options, key, watch))
            placed = placed_as_planned(results, self.plan.meshing.outputs)
            return list(map(sharded_like, placed, self.jaxpr.out_avals))

    @property
    def keeps_stage_names(self) -> bool:
        """Whether `stages` means the same to a transform of this call's jaxpr."""
        return True

    def bind(self, operands: Sequence[Any], rounding_key: jax.Array | None) -> list[Any]:
        keys = () if rounding_key is None else (rounding_key,)
        return call_p.bind(*operands, *keys, jaxpr=self.jaxpr, call=self)

    def split(self, operands: Sequence[Any]) -> tuple[Sequence[Any], Any]:
        """Part the function's operands from the rounding key, if there is one."""
        count = len(self.jaxpr.in_avals)
        return operands[:count], operands[count] if len(operands) > count else None

    def derive(
        self, fn: Callable[..., Any], operands: Sequence[Any], key: Any, names: Sequence[str] | None = None
    ) -> Any:
        """Call a transform of this function. Unless they have other `names`, its operands are this call's."""
        jaxpr, closed_over, tree = compat.closure_converted(fn, *operands)
        options = self.options.for_one_call()
        # The modules that `stages` names are not among other operands.
        if names is not None or not self.keeps_stage_names:
            options = options.replace(stages="auto")
        unnamed = [""] * len(closed_over)
        if names is None:
            donated = frozenset(i + len(closed_over) for i in self.donated)
            from_host = frozenset(i + len(closed_over) for i in self.from_host)
            call = Call(options, jaxpr, [*unnamed, *self.names], donated, from_host)
        else:
            call = Call(options, jaxpr, [*unnamed, *names])
        return tree.unflatten(call.bind([*closed_over, *jax.tree.leaves(operands)], key))

    def __repr__(self) -> str:
        return self.options.system.name


call_p = Primitive(compat.IPU_CALL)
call_p.multiple_results = True


def calls_in(jaxpr: compat.ClosedJaxpr) -> list[Call]:
    """Find the calls of a traced wrapper, which may have put them inside a `jit` of its own."""
    calls = []
    for eqn in compat.opened(jaxpr)[0].eqns:
        if eqn.primitive is call_p:
            calls.append(eqn.params["call"])
        elif eqn.primitive.name == "jit":
            calls += calls_in(eqn.params["jaxpr"])
    return calls


def _plan_check_and_run(*operands: Any, jaxpr: compat.ClosedJaxpr, call: Call) -> list[Any]:
    return call.check_and_run(operands)


def _eagerly(*operands: Any, jaxpr: compat.ClosedJaxpr, call: Call) -> list[Any]:
    compiled = jax.jit(functools.partial(call_p.bind, jaxpr=jaxpr, call=call))
    with jax.disable_jit(False):
        return checked_as_a_whole(lambda: compiled(*operands), jaxpr, call.split(operands)[0])


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, jaxpr: compat.ClosedJaxpr, call: Call) -> Any:
    """Make two calls: the function with its residuals, and the linear map that `grad` transposes."""
    primals, key = call.split(primals)
    moving = [i for i in range(len(primals)) if type(tangents[i]) is not ad.Zero]

    def linearized(*primals: Any) -> Any:
        def fn(*moved: Any) -> list[Any]:
            changed = dict(zip(moving, moved))
            return compat.as_function(jaxpr)(*(changed.get(i, x) for i, x in enumerate(primals)))

        return jax.linearize(fn, *(primals[i] for i in moving))

    outputs, linear = call.derive(linearized, primals, key)
    residuals, tree = jax.tree.flatten(linear)
    floats = [
        i for i, aval in enumerate(jaxpr.out_avals) if aval.to_tangent_aval().dtype != jax.dtypes.float0
    ]

    def pushed(*arrays: Any) -> dict[int, Any]:
        results = tree.unflatten(arrays[: len(residuals)])(*arrays[len(residuals) :])
        return {i: results[i] for i in floats}

    operands = [*residuals, *(tangents[i] for i in moving)]
    moved = call.derive(pushed, operands, _another(key), ["a residual of the forward pass"] * len(residuals))
    return outputs, [moved.get(i, ad.Zero(aval.to_tangent_aval())) for i, aval in enumerate(jaxpr.out_avals)]


def _transpose(cotangents: Sequence[Any], *operands: Any, jaxpr: compat.ClosedJaxpr, call: Call) -> list[Any]:
    arguments, key = call.split(operands)
    linear = [i for i, x in enumerate(arguments) if ad.is_undefined_primal(x)]
    known = [i for i, x in enumerate(arguments) if not ad.is_undefined_primal(x)]
    given = [i for i, cotangent in enumerate(cotangents) if type(cotangent) is not ad.Zero]

    def pulled(*arrays: Any) -> Sequence[Any]:
        def fn(*unknown: Any) -> list[Any]:
            values = dict(zip(known, arrays)) | dict(zip(linear, unknown))
            results = compat.as_function(jaxpr)(*(values[i] for i in range(len(arguments))))
            return [results[i] for i in given]

        transposed = jax.linear_transpose(fn, *(compat.abstract(arguments[i].aval) for i in linear))
        return transposed(list(arrays[len(known) :]))

    names = [call.names[i] if i < len(call.names) else "" for i in known]
    arrays = [*(arguments[i] for i in known), *(cotangents[i] for i in given)]
    results = dict(zip(linear, call.derive(pulled, arrays, key, names)))
    return [results.get(i) for i in range(len(operands))]


def _batch(
    axis: Any, operands: Sequence[Any], dims: Sequence[Any], *, jaxpr: compat.ClosedJaxpr, call: Call
) -> Any:
    uses_axis = any(getattr(effect, "name", None) == axis.name for effect in jaxpr.effects)
    if all(dim is None for dim in dims) and not uses_axis:
        return call_p.bind(*operands, jaxpr=jaxpr, call=call), [None] * len(jaxpr.out_avals)
    arguments, key = call.split(operands)
    argument_dims, key_dim = call.split(dims)
    result_dims = [0] * len(jaxpr.out_avals)
    if key_dim is not None:  # each element rounds by its own key, so they run one after another
        moved = [batching.bdim_at_front(x, dim, axis.size) for x, dim in zip(operands, dims)]
        return jax.lax.map(lambda xs: call_p.bind(*xs, jaxpr=jaxpr, call=call), moved), result_dims
    fn = jax.vmap(compat.as_function(jaxpr), tuple(argument_dims), axis_name=axis.name, axis_size=axis.size)
    return call.derive(fn, arguments, key), result_dims


def _checkify(checked: Callable[..., Any], *operands: Any, jaxpr: compat.ClosedJaxpr, call: Call) -> Any:
    return call.derive(functools.partial(checked, jaxpr), *call.split(operands))


def _another(key: Any) -> Any:
    return None if key is None else jax.random.fold_in(key, np.uint32(1))


call_p.def_impl(_eagerly)
call_p.def_effectful_abstract_eval(lambda *_, jaxpr, call: (jaxpr.out_avals, jaxpr.effects))
mlir.register_lowering(call_p, mlir.lower_fun(_plan_check_and_run, multiple_results=True))
ad.primitive_jvps[call_p] = _jvp
ad.primitive_transposes[call_p] = _transpose
compat.define_batching(call_p, _batch)
compat.keep_whole(call_p)
compat.define_checkify(call_p, _checkify)
