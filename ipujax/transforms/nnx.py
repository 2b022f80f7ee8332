"""Let a pure transform take Flax NNX objects, and write their changes back, as `nnx.jit` does."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import jax

from ipujax.graph.build import build_graph
from ipujax.graph.control import forwarded

_CONTEXT = "ipujax"


class HasObjects(Exception):
    """This is raised while tracing, so that calls without NNX objects never pay to look for them."""


def holds_objects(tree: Any) -> bool:
    """Return whether a tree holds NNX objects that a function could mutate. A `State` is plain data."""
    nnx = sys.modules.get("flax.nnx")  # without it there are none, and Flax is slow to import
    if nnx is None:
        return False
    mutable = nnx.Variable, nnx.Pytree, nnx.Module
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, (*mutable, nnx.State)))
    return any(isinstance(leaf, mutable) for leaf in leaves)


def watched(fn: Callable[..., Any], kind: str, lost: Callable[[], Exception]) -> Callable[..., Any]:
    """Wrap a function so that it raises if it changes a variable of this kind without returning it."""

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if (nnx := sys.modules.get("flax.nnx")) is None:
            return fn(*args, **kwargs)
        is_watched = lambda node: isinstance(node, getattr(nnx, kind))  # noqa: E731
        nodes, tree = jax.tree.flatten((args, kwargs), is_leaf=is_watched)
        variables = {index: node for index, node in enumerate(nodes) if is_watched(node)}
        before, structure = jax.tree.flatten(variables)

        def again(*arrays: Any) -> Any:
            fresh = structure.unflatten(arrays)
            args, kwargs = tree.unflatten(fresh.get(index, node) for index, node in enumerate(nodes))
            results = fn(*args, **kwargs)
            return fresh, results

        results = fn(*args, **kwargs)
        kept = set(map(id, before + jax.tree.leaves(results)))
        # `nnx.remat` and its like write unchanged values back as new tracers, which only a trace can tell.
        if not kept.issuperset(map(id, jax.tree.leaves(variables))):
            graph = build_graph(jax.make_jaxpr(again)(*before))
            outputs = forwarded(graph)
            if not set(outputs[: len(before)]) <= {*graph.inputs, *outputs[len(before) :]}:
                raise lost()
        return results

    return call


def unchanging(fn: Callable[..., Any], advice: str) -> Callable[..., Any]:
    """Refuse any change of an NNX variable, for the transforms that write nothing back."""
    message = (
        f"the function changes NNX variables, such as batch statistics, and that would be lost. {advice}"
    )
    return watched(fn, "Variable", lambda: TypeError(message))


def purified(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Turn a function of objects into one of their state, which also returns their new state."""

    def pure(*args: Any, **kwargs: Any) -> Any:
        from flax import nnx

        args, kwargs = nnx.from_tree((args, kwargs), ctxtag=_CONTEXT, is_inner=True)
        result = fn(*args, **kwargs)
        objects = [leaf for leaf in jax.tree.leaves((args, kwargs), is_leaf=_is_object) if _is_object(leaf)]
        return nnx.to_tree((objects, result), ctxtag=_CONTEXT)

    return pure


def on_state(call: Callable[..., Any], args: Any, kwargs: Any, write_back: bool) -> Any:
    """Call something made of a `purified` function on objects."""
    from flax import nnx

    with nnx.update_context(_CONTEXT):
        args, kwargs = nnx.to_tree((args, kwargs), ctxtag=_CONTEXT)
        result = call(*args, **kwargs)
        return nnx.from_tree(result, ctxtag=_CONTEXT, is_inner=False)[1] if write_back else result


def inspected(plain: Callable[..., Any], stateful: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Call `plain`, or else its `purified` counterpart if there are objects. None of them is changed."""
    if not holds_objects((args, kwargs)):
        with contextlib.suppress(HasObjects):
            return plain(*args, **kwargs)
    return on_state(stateful, args, kwargs, write_back=False)


def _is_object(node: Any) -> bool:
    nnx = sys.modules["flax.nnx"]
    return isinstance(node, nnx.Variable | nnx.Pytree | nnx.Module)
