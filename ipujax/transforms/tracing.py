"""Trace the two halves of a training step: the loss of one micro-batch, and the optimizer's update."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ipujax.graph import compat
from ipujax.graph.build import build_graph
from ipujax.graph.top_level import Kind
from ipujax.plan.pipeline.update import Update
from ipujax.plan.stages.assignment import MicroBatchFunction
from ipujax.transforms import annotations, loss_scale, nnx
from ipujax.transforms.function import CLOSED_OVER, leaf_names
from ipujax.transforms.micro_batches import signature, types_of
from ipujax.transforms.trace_cache import TraceCache


class Loss(NamedTuple):
    """This gives any loss one signature: (params, state, micro-batch, key) -> (loss, aux, state)."""

    fn: Callable[..., Any]
    has_aux: bool
    has_state: bool

    def __call__(self, params: Any, state: Any, micro_batch: Any, key: Any) -> tuple[Any, Any, Any]:
        args = (params, state, micro_batch) if self.has_state else (params, micro_batch)
        result = self.fn(*args) if key is None else self.fn(*args, key)
        extras = [name for name, is_given in (("state", self.has_state), ("aux", self.has_aux)) if is_given]
        loss, *rest = result if extras and isinstance(result, tuple | list) else (result,)
        if len(extras) == 2 and len(rest) == 1 and isinstance(rest[0], tuple):
            rest = list(rest[0])
        if len(rest) != len(extras) or isinstance(loss, tuple | list | dict):
            expected = f"({', '.join(['loss', *extras])})"
            raise TypeError(
                f"with has_state={self.has_state} and has_aux={self.has_aux}, loss_fn must return {expected}"
            )
        if jnp.shape(loss) != () or not jnp.issubdtype(jnp.result_type(loss), jnp.floating):
            raise TypeError(f"loss_fn must return a floating-point scalar, not {jax.typeof(loss)}")
        new_state = rest[0] if self.has_state else state
        if len({signature(types_of(tree, keep_weak=False)) for tree in (state, new_state)}) > 1:
            raise TypeError(
                f"loss_fn must return state like its argument, {types_of(state)}, not {types_of(new_state)}"
            )
        return loss, rest[-1] if self.has_aux else None, new_state


class TracedLoss(NamedTuple):
    """This is the trace of a loss on one micro-batch."""

    function: MicroBatchFunction
    loss: jax.ShapeDtypeStruct
    aux: Any  # the tree of the further results
    jaxprs: tuple[compat.ClosedJaxpr]  # its constants are the function's last parameters
    owner: Loss  # held so that the id in the cache's key stays its own


class TracedUpdate(NamedTuple):
    """This is the trace of an optimizer's update."""

    update: Update
    state: Any  # the tree of the new optimizer state
    jaxprs: tuple[compat.ClosedJaxpr]
    owner: Any  # the optimizer, held so that its id stays its own


def trace_loss(
    cache: TraceCache,
    loss: Loss,
    params: Any,
    state: Any,
    micro_batch: Any,
    key: Any,
    constraints: annotations.Constraints = (),
) -> TracedLoss:
    """Trace a loss on trees of `jax.ShapeDtypeStruct`s. The `constraints` are for their first leaves."""
    inputs = {"params": params, "state": state, "batch": micro_batch, "key": key}

    def trace() -> TracedLoss:
        advice = "Use nnx.split(model, nnx.Param, ...), and pass the rest with has_state=True"
        fn = annotations.annotated(nnx.unchanging(lambda *xs: loss(*xs), advice), constraints)
        jaxpr, (value, aux, _) = jax.make_jaxpr(fn, return_shape=True)(*inputs.values())
        names = [name for root, tree in inputs.items() for name in leaf_names(tree, root)]
        leaves = len(jax.tree.leaves(params))
        opened, constants = compat.with_constants_as_inputs(compat.without_refs(jaxpr), leaves)
        names[leaves:leaves] = [CLOSED_OVER] * len(constants)
        kinds: tuple[Kind, ...] = ("trained",) * leaves + ("constant",) * len(constants)
        function = MicroBatchFunction(opened, tuple(names), kinds, len(jax.tree.leaves(state)))
        return TracedLoss(function, types_of(value), jax.tree.structure(aux), (jaxpr,), loss)

    identity = id(loss.fn), loss.has_aux, loss.has_state, signature(inputs), constraints
    return cache.get(identity, trace)


def trace_update(
    cache: TraceCache, optimizer: Any, scale: float | str | None, params: Any, state: Any, loss: Any
) -> TracedUpdate:
    """Trace an optimizer's update, with any loss scaling, on trees of `jax.ShapeDtypeStruct`s."""

    def trace() -> TracedUpdate:
        apply = functools.partial(loss_scale.apply, optimizer, scale)
        try:
            jaxpr, (_, new_state) = jax.make_jaxpr(apply, return_shape=True)(params, params, state, loss)
        except Exception as error:
            expected = jax.tree.structure(jax.eval_shape(optimizer.init, params))
            if scale != "auto" and jax.tree.structure(state) != expected:
                raise TypeError(
                    "opt_state is not this optimizer's for these params; use step.init(params)"
                ) from error
            raise
        names = [
            *leaf_names(params, "params"),
            *leaf_names(params, "gradients"),
            *leaf_names(state, "opt_state"),
        ]
        update = Update(build_graph(jaxpr, names), len(jax.tree.leaves(params)))
        return TracedUpdate(update, jax.tree.structure(new_state), (jaxpr,), optimizer)

    return cache.get((id(optimizer), scale, signature((params, state, loss))), trace)
