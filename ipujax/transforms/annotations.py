"""Turn the shardings of a call's arguments into constraints inside the traced function."""

import contextlib
import contextvars
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.core
from jax.sharding import AbstractMesh, NamedSharding

from ipujax.graph import constraints
from ipujax.graph.constraints import Constraint, constrained
from ipujax.graph.sharding import sharded_like

Constraints = tuple[Constraint | None, ...]  # of each leaf; empty if none has one

# While a `ShardingJit` traces: how the array behind each tracer lies, by the tracer's id.
_BEHIND_TRACERS = contextvars.ContextVar[Mapping[int, Constraint | None]]("BEHIND_TRACERS", default={})  # noqa: B039


class _OnAMesh(Exception):
    """This is raised while tracing, so that calls without sharded arrays never pay to look for them."""


class ShardingJit:
    """This is `jax.jit`, traced again for each sharding of its arguments, which types do not show."""

    def __init__(self, fn: Callable[..., Any], **options: Any) -> None:
        self._fn = fn
        self._options = {name: given for name, given in options.items() if not _is_virtual(given)}
        self._plain = self._compile(None)
        self._placed: dict[Constraints, Any] = {}

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not self._placed:
            try:
                return self._plain(*args, **kwargs)
            except _OnAMesh:
                pass
        return self._call(lambda compiled: compiled, args, kwargs)

    def trace(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(lambda compiled: compiled.trace, args, kwargs)

    def eval_shape(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(lambda compiled: compiled.eval_shape, args, kwargs)

    def clear_cache(self) -> None:
        for compiled in (self._plain, *self._placed.values()):
            compiled.clear_cache()

    def around(self, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> "ShardingJit":
        """Compile a wrapping of the function, which has other results and leaves its arguments alone."""
        static = {name: given for name, given in self._options.items() if name.startswith("static")}
        return ShardingJit(wrap(self._fn), **static)

    def _call(self, method: Callable[[Any], Any], args: Any, kwargs: Any) -> Any:
        placements = _unless_none(tuple(map(_of_leaf, jax.tree.leaves((args, kwargs)))))
        if not placements:
            with contextlib.suppress(_OnAMesh):
                return method(self._plain)(*args, **kwargs)
        if placements not in self._placed:
            self._placed[placements] = self._compile(placements)
        return method(self._placed[placements])(*args, **kwargs)

    def _compile(self, placements: Constraints | None) -> Any:
        @functools.wraps(self._fn, updated=())
        def traced(*args: Any, **kwargs: Any) -> Any:
            leaves = jax.tree.leaves((args, kwargs))
            if placements is None and any(map(_is_on_automatic_axes, leaves)):
                raise _OnAMesh
            token = _BEHIND_TRACERS.set(dict(zip(map(id, leaves), placements or ())))
            try:
                return self._fn(*args, **kwargs)
            finally:
                _BEHIND_TRACERS.reset(token)

        return jax.jit(traced, **self._options)


def of_arguments(arguments: list[Any], in_shardings: Any = None) -> Constraints:
    """Return a constraint for each leaf. `in_shardings` is a prefix of the arguments, as for `jax.jit`."""
    prefix = tuple(in_shardings) if isinstance(in_shardings, list) else in_shardings
    given = _broadcast(prefix, tuple(arguments))
    return tuple(
        Constraint.of(sharding, len(getattr(leaf, "shape", ()))) or _of_leaf(leaf) or boxed
        for leaf, sharding, boxed in zip(jax.tree.leaves(arguments), given, _of_variables(arguments))
    )


def of_micro_batch(params: Any, state: Any, batch: Any, replicas: int) -> Constraints:
    """Return the constraints of a pipelined function's leaves. Any replicas cut the batch's rows."""
    of_batch = of_arguments([batch])
    if replicas > 1:
        of_batch = tuple(each and each._replace(dims=((), *each.dims[1:])) for each in of_batch)
    return _unless_none((*of_arguments([params, state]), *of_batch))


def annotated(fn: Callable[..., Any], given: Constraints) -> Callable[..., Any]:
    """Wrap a function so that it puts these constraints on the first leaves of its arguments."""
    if not given:
        return fn

    @functools.wraps(fn, updated=())
    def call(*args: Any) -> Any:
        leaves, tree = jax.tree.flatten(args)
        return fn(*tree.unflatten([*map(constrained, leaves, given), *leaves[len(given) :]]))

    return call


def constrained_results(results: Any, out_shardings: Any) -> Any:
    """Constrain results by `out_shardings`, which is a prefix of their tree."""
    if out_shardings is None:
        return results
    leaves, tree = jax.tree.flatten(results)
    given = zip(leaves, _broadcast(out_shardings, results))
    return tree.unflatten(constrained(x, Constraint.of(sharding, x.ndim)) for x, sharding in given)


def typed_like(new: Any, old: Any) -> Any:
    """Give a step's results the explicit shardings of what they replace."""
    if jax.tree.structure(new) != jax.tree.structure(old):
        return new
    return jax.tree.map(
        lambda x, like: sharded_like(x, jax.typeof(like)) if x.shape == like.shape else x, new, old
    )


def _unless_none(given: Constraints) -> Constraints:
    return given if any(given) else ()


def _broadcast(prefix: Any, tree: Any) -> list[Any]:
    """Return a sharding for each leaf of a tree. A bare spec is for the current mesh."""
    found: list[Any] = []

    def add(sharding: Any, subtree: Any) -> None:
        mesh = jax.sharding.get_abstract_mesh()
        if isinstance(sharding, jax.P) and not mesh.empty:
            sharding = NamedSharding(mesh, sharding)
        found.extend([sharding] * len(jax.tree.leaves(subtree)))

    jax.tree.map(add, prefix, tree, is_leaf=lambda node: node is None)
    return found


def _of_leaf(leaf: Any) -> Constraint | None:
    if isinstance(leaf, jax.core.Tracer):
        return _BEHIND_TRACERS.get().get(id(leaf)) or constraints.of_type(jax.typeof(leaf))
    return Constraint.of(getattr(leaf, "sharding", None), len(getattr(leaf, "shape", ())))


def _of_variables(tree: Any) -> Iterator[Constraint | None]:
    """Yield the constraint that each leaf's NNX variable names. Linen's boxes apply their own."""
    nnx = sys.modules.get("flax.nnx")
    kinds = (nnx.Variable,) if nnx else ()
    for node in jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kinds)):
        leaves = jax.tree.leaves(node)
        constraint = None
        if nnx and isinstance(node, kinds) and len(leaves) == 1:
            mesh = node.get_metadata().get("mesh") or jax.sharding.get_abstract_mesh()
            specs = [] if mesh.empty else jax.tree.leaves(nnx.get_partition_spec(node))
            if specs and isinstance(specs[0], jax.P) and any(specs[0]):
                constraint = Constraint.of(NamedSharding(mesh, specs[0]), len(leaves[0].shape))
        yield from [constraint] * len(leaves)


def _is_on_automatic_axes(leaf: Any) -> bool:
    mesh = getattr(getattr(getattr(leaf, "aval", None), "sharding", None), "mesh", None)
    return mesh is not None and any(mesh.shape[name] > 1 for name in mesh.auto_axes)


def _is_virtual(shardings: Any) -> bool:
    """Return whether shardings name a mesh with no real devices, which `jax.jit` could not run on."""
    leaves = jax.tree.leaves(shardings)
    if any(isinstance(leaf, jax.P) for leaf in leaves):
        return len(jax.devices()) < jax.sharding.get_abstract_mesh().size
    return any(isinstance(getattr(leaf, "mesh", None), AbstractMesh) for leaf in leaves)
