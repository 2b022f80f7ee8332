"""This is the one module that knows how JAX versions differ (0.10 and 0.12), and how jaxprs nest."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.core
from jax.extend import core
from jax.interpreters import batching

from ipujax.graph.markers import TRANSPOSED

ClosedJaxpr = Any  # 0.12 made it an alias of Jaxpr
_closed_jaxpr: Any = core.ClosedJaxpr  # pyright: ignore[reportPrivateImportUsage]
JAXPR_TYPES = core.Jaxpr, _closed_jaxpr

IPU_CALL = "ipujax_call"  # the primitive behind a transformed function
# Primitives that only call a jaxpr on their operands.
CALLS = frozenset({
    "call", "closed_call", "composite", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call",
    "eval_jaxpr", "jit", "linear_call", "remat2", "remat_opt", IPU_CALL,
})  # fmt: skip


def callee(params: Mapping[str, Any]) -> ClosedJaxpr | None:
    """Return the jaxpr of one of `CALLS`. Its parameter's name depends on the primitive and the version."""
    for key in "call_jaxpr", "jaxpr", "call", "callee", "fwd_jaxpr":
        if key in params:
            return params[key]
    return None


def opened(jaxpr: ClosedJaxpr) -> tuple[core.Jaxpr, Sequence[Any]]:
    """Return the open form of any jaxpr, and the values of its constant variables."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def as_function(jaxpr: ClosedJaxpr) -> Callable[..., list[Any]]:
    """Return a function that evaluates a jaxpr on flat operands."""
    inner, consts = opened(jaxpr)
    return lambda *operands: jax.core.eval_jaxpr(inner, consts, *operands)


def closure_converted(fn: Callable[..., Any], *args: Any) -> tuple[ClosedJaxpr, list[Any], Any]:
    """Trace `fn`. What it closes over becomes leading inputs, since that may hold outer tracers.

    Returns the jaxpr, those leading operands and the tree of the results.
    """
    closed, results = jax.make_jaxpr(fn, return_shape=True)(*args)
    return *with_constants_as_inputs(without_refs(closed)), jax.tree.structure(results)


def without_refs(closed: ClosedJaxpr) -> ClosedJaxpr:
    """Turn the `jax.Ref`s that a function makes for itself into plain values, as `jax.jit` does."""
    jaxpr = opened(closed)[0]
    if any(hasattr(var.aval, "inner_aval") for var in (*jaxpr.constvars, *jaxpr.invars)):
        raise TypeError(
            "a jax.Ref cannot be passed to ipujax or closed over; pass an array and return the new one"
        )
    if all(type(effect).__name__ != "InternalMutableArrayEffect" for effect in jaxpr.effects):
        return closed
    try:
        from jax._src.interpreters.pxla import _discharge_internal_refs  # JAX has no public way
    except ImportError as error:
        raise NotImplementedError(
            f"ipujax cannot run a function that makes a jax.Ref with JAX {jax.__version__}; use plain arrays"
        ) from error
    return _discharge_internal_refs(closed)


def with_constants_as_inputs(closed: ClosedJaxpr, position: int = 0) -> tuple[ClosedJaxpr, list[Any]]:
    """Return a jaxpr that takes its constants as inputs from this position, and those constants."""
    jaxpr, consts = opened(closed)
    if consts:
        inputs = [*jaxpr.invars[:position], *jaxpr.constvars, *jaxpr.invars[position:]]
        debug_info = jaxpr.debug_info._replace(arg_names=None)
        closed = _closed_jaxpr(
            core.Jaxpr([], inputs, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, debug_info), ()
        )
    return closed, list(consts)


def rewritten(closed: ClosedJaxpr, rewrite: Callable[[core.JaxprEqn], core.JaxprEqn]) -> ClosedJaxpr:
    """Return a jaxpr with each equation, however deep, replaced by one with the same variables."""

    def inside(param: Any) -> Any:
        if isinstance(param, JAXPR_TYPES):
            return rewritten(param, rewrite)
        return tuple(map(inside, param)) if type(param) is tuple else param

    jaxpr = opened(closed)[0]
    eqns = [
        rewrite(eqn.replace(params={key: inside(p) for key, p in eqn.params.items()})) for eqn in jaxpr.eqns
    ]
    return jaxpr.replace(eqns=eqns) if jaxpr is closed else closed.replace(jaxpr=jaxpr.replace(eqns=eqns))


def scan_arity(params: dict[str, Any]) -> tuple[int, int]:
    """Return how many of a scan's operands are constants, and how many are carried."""
    if "num_carry" in params:
        return params["num_consts"], params["num_carry"]
    consts, carry, _ = params["ft_in"].unpack()
    return len(consts), len(carry)


def expanded(eqn: core.JaxprEqn) -> ClosedJaxpr:
    """Return an opaque `call_hi_primitive` equation, or one that holds some, as ordinary primitives."""

    def call(*operands: Any) -> Any:
        return list(eqn.primitive.bind(*operands, **eqn.primitive.get_bind_params(eqn.params)))

    return jax.jit(call, keep_unused=True).trace(*(abstract(var.aval) for var in eqn.invars)).lojax.jaxpr


def keep_whole(primitive: Any) -> None:
    """Stop JAX 0.12 from asking a primitive to expand its opaque equations. A graph does that later."""
    primitive.is_high = lambda *_, **__: False


def abstract(aval: Any) -> jax.ShapeDtypeStruct:
    """Return the shape and type of an abstract value, without its sharding."""
    return jax.ShapeDtypeStruct(aval.shape, aval.dtype, weak_type=getattr(aval, "weak_type", False))


def varying_alike(*arrays: jax.Array) -> list[jax.Array]:
    """Inside a `shard_map`, cast each array to vary along every axis that any of them does."""
    own = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    every = frozenset().union(*own)
    return [
        jax.lax.pcast(x, tuple(every - axes), to="varying") if every - axes else x
        for x, axes in zip(arrays, own)
    ]


def name_stack(eqn: core.JaxprEqn, in_checkpoint: bool) -> Any:
    """Return an equation's name stack. JAX repeats it in the backward pass of an outermost checkpoint."""
    names = eqn.source_info.name_stack
    if eqn.primitive.name == "remat2" and eqn.params["differentiated"] and not in_checkpoint:
        for length in range(len(names.stack) // 2, 0, -1):
            if names.stack[-length:] == names.stack[-2 * length : -length]:
                return names[:-length]
    return names


def scope_names(name_stack: Any) -> tuple[str, ...]:
    """Return the scopes of a name stack. Of the transforms that wrap them, only transposition is kept."""
    entries = name_stack.stack
    names = (f"{entry.name}()" if type(entry).__name__ == "Transform" else entry.name for entry in entries)
    return tuple(name for name in names if name == TRANSPOSED or not name.endswith("()"))


def platform_branch(params: dict[str, Any]) -> ClosedJaxpr | None:
    """Return the branch that lowering would keep, if this `cond` chooses by platform."""
    backend = jax.default_backend()
    wanted = {"cuda", "rocm"} if backend == "gpu" else {backend}
    for platforms, branch in zip(params.get("branches_platforms") or (), params["branches"]):
        if platforms is None or wanted & set(platforms):
            return branch
    return None


def define_checkify(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """Register `rule(checked, *operands, **params)`, where `checked(jaxpr, *xs)` gives (error, results)."""
    try:
        from jax._src.checkify import Error, checkify_jaxpr, error_checks  # JAX has no public way
    except ImportError:
        # Without a rule checkify would pass over a call in silence, and its use cannot be seen from here.
        logging.getLogger("ipujax").warning(
            "With JAX %s, checkify cannot look inside ipujax's calls. Apply it to the inner function.",
            jax.__version__,
        )
        return

    def check(*args: Any, **params: Any) -> Any:
        start = next(i for i, arg in enumerate(args) if isinstance(arg, Error))
        context, (error, enabled, *operands) = args[:start], args[start:]  # 0.12 added the context

        def checked(jaxpr: ClosedJaxpr, *arrays: Any) -> Any:
            return checkify_jaxpr(*context, jaxpr, enabled, error, *arrays)

        return rule(checked, *operands, **params)

    error_checks[primitive] = check


def define_batching(primitive: core.Primitive, rule: Callable[..., Any]) -> None:
    """Register a rule that is also told of the mapped axis. Without JAX's table, only `vmap` fails."""
    getattr(batching, "fancy_primitive_batchers", {})[primitive] = rule
