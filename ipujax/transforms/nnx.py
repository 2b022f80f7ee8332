"""Let a pure transform take Flax NNX objects, and write their changes back, as `nnx.jit` does."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import jax

_CONTEXT = "ipujax"


class HasObjects(Exception):
    """Raised while tracing, so that calls without NNX objects never pay to look for them."""


def holds_objects(tree: Any) -> bool:
    """Whether a tree holds NNX objects that a function could mutate. A `State` is plain data."""
    nnx = sys.modules.get("flax.nnx")  # without it there are none, and Flax is slow to import
    if nnx is None:
        return False
    mutable = nnx.Variable, nnx.Pytree, nnx.Module
    leaves = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, (*mutable, nnx.State)))
    return any(isinstance(leaf, mutable) for leaf in leaves)


def holds_changing_state(tree: Any) -> bool:
    """Whether a tree holds a module with variables, such as batch statistics, that no optimizer trains."""
    if not holds_objects(tree):
        return False
    nnx = sys.modules["flax.nnx"]
    modules = (leaf for leaf in jax.tree.leaves(tree, is_leaf=_is_object) if isinstance(leaf, nnx.Module))
    return any(jax.tree.leaves(nnx.state(module, nnx.Not(nnx.Param))) for module in modules)


def watched(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` as it is, unless it changes a `Param` of a `State` and does not return the new value."""

    @functools.wraps(fn, updated=())
    def call(*args: Any, **kwargs: Any) -> Any:
        if (nnx := sys.modules.get("flax.nnx")) is None:
            return fn(*args, **kwargs)
        params = [x for x in jax.tree.leaves((args, kwargs), is_leaf=_is_object) if isinstance(x, nnx.Param)]
        before, results = jax.tree.leaves(params), fn(*args, **kwargs)
        if not set(map(id, jax.tree.leaves(params))) <= set(map(id, before + jax.tree.leaves(results))):
            raise HasObjects
        return results

    return call


def purified(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`fn` on the state of its arguments. It returns their new state beside its result."""
    from flax import nnx

    def pure(*args: Any, **kwargs: Any) -> Any:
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


def _is_object(node: Any) -> bool:
    nnx = sys.modules["flax.nnx"]
    return isinstance(node, nnx.Variable | nnx.Pytree | nnx.Module)
