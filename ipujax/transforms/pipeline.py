"""`ipujax.pipeline` runs inference as a pipeline over IPUs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from ipujax.graph import compat
from ipujax.graph.mesh import Axes
from ipujax.graph.sharding import replicated
from ipujax.options import Options, Transform, shows_options
from ipujax.plan import Plan
from ipujax.plan.jobs.job import Job
from ipujax.plan.jobs.phased import job_class
from ipujax.plan.pipeline.pinned import PinnedPlan
from ipujax.plan.stages.assignment import MicroBatchFunction
from ipujax.runtime import Mode, shards
from ipujax.runtime.pipeline import run_pipeline
from ipujax.transforms import annotations, nnx
from ipujax.transforms.checks import require_callable, require_key
from ipujax.transforms.function import CLOSED_OVER, Function, leaf_names
from ipujax.transforms.micro_batches import cut, feed_of, micro_batch_types, rows_per_micro_batch, types_of
from ipujax.transforms.primitive import Call


@shows_options(Transform.PIPELINE)
def pipeline(
    fn: Callable[..., Any], *, has_state: bool = False, like: Plan | None = None, **options: Any
) -> Function:
    """Run `fn(params, micro_batch)` on each micro-batch, pipelined over IPUs, and join the outputs.

    >>> predict = ipujax.pipeline(model.apply, system="bow-pod4", micro_batches=16)
    >>> logits = predict(params, batch)

    The leading axis of every leaf of the batch is cut into `replicas * micro_batches` micro-batches. Outputs
    are joined along their leading axis; scalars are stacked.

    With `has_state`, `fn(params, state, micro_batch)` returns `(outputs, state)`, as does the pipeline. It
    is cut as the batch is, and stays on the IPU that uses it. `like` is the plan of another pipeline, whose
    weights and state this one uses where they lie. See docs/serving.md.
    """
    require_callable("fn", fn)
    checked = Options.checked(Transform.PIPELINE, options)
    replicas, micro_batches = checked.replicas, checked.micro_batches
    pinned = None if like is None else _pinned(like, checked)
    stateful = fn if has_state else without_state(fn)

    def with_state(params: Any, state: Any, batch: Any, *, rounding_key: jax.Array | None = None) -> Any:
        require_key("rounding_key", rounding_key)
        annotated = annotations.annotated(
            stateful, annotations.of_micro_batch(params, None, (state, batch), replicas)
        )
        with replicated((params, state, batch)) as (params, state, batch):
            return piped(annotated, params, state, batch, rounding_key)

    def stateless(params: Any, batch: Any, *, rounding_key: jax.Array | None = None) -> Any:
        return with_state(params, None, batch, rounding_key=rounding_key)[0]

    def piped(fn: Callable[..., Any], params: Any, state: Any, batch: Any, key: jax.Array | None) -> Any:
        rows = rows_per_micro_batch(batch, replicas, micro_batches)
        total = replicas * micro_batches
        function, closed_over, results = trace_micro_batch(fn, params, state, batch, total)
        weights = [*closed_over, *jax.tree.leaves(params)]
        stacked = jax.tree.leaves(cut((state, batch), total))

        def one_by_one(weights: list[Any], stacked: list[Any]) -> list[Any]:
            return jax.lax.map(lambda own: compat.as_function(function.jaxpr)(*weights, *own), stacked)

        # A transform from outside sees the plain loop, and so runs one IPU at a time.
        loop = jax.make_jaxpr(one_by_one)(weights, stacked)
        call = _PipelineCall(checked, loop, function.names, function=function, rows=rows, pinned=pinned)
        outputs, new_state = results.unflatten(call.bind([*weights, *stacked], key))
        outputs = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2) if x.ndim > 1 else x, outputs)
        return outputs, jax.tree.map(lambda new, old: new.reshape(old.shape), new_state, state)

    return Function(annotations.ShardingJit(with_state if has_state else stateless), fn)


def without_state(fn: Callable[[Any, Any], Any]) -> Callable[[Any, None, Any], Any]:
    """Give a function of parameters and a micro-batch the signature of one with state."""
    return lambda params, _, micro_batch: (fn(params, micro_batch), None)


class TracedFunction(NamedTuple):
    """This is the trace of one micro-batch, with the arrays that it closes over."""

    function: MicroBatchFunction
    closed_over: list[Any]
    results: Any  # the tree of `(outputs, state)`


def trace_micro_batch(
    fn: Callable[..., Any], params: Any, state: Any, batch: Any, micro_batches: int
) -> TracedFunction:
    """Trace `fn(params, state, micro_batch)` for one of so many micro-batches."""
    rows = rows_per_micro_batch(batch, 1, 1)
    for name, leaf in zip(leaf_names(state, "state"), jax.tree.leaves(state)):
        if micro_batches > 1 and leaf.shape[:1] != (rows,):  # A lone micro-batch has the whole state.
            raise ValueError(f"{name} has shape {leaf.shape}, but state needs a row for each of {rows} rows")
    old = micro_batch_types(state, micro_batches)

    def checked(params: Any, state: Any, micro_batch: Any) -> Any:
        results = fn(params, state, micro_batch)
        if not (isinstance(results, tuple | list) and len(results) == 2):
            raise TypeError("with has_state, fn must return (outputs, state)")
        new = types_of(results[1], keep_weak=False)
        if jax.tree.structure(new) != jax.tree.structure(old):
            trees = f"{jax.tree.structure(new)}, but was given {jax.tree.structure(old)}"
            raise TypeError(f"fn returns the state as {trees}")
        for name, before, after in zip(leaf_names(old, "state"), jax.tree.leaves(old), jax.tree.leaves(new)):
            if (before.shape, before.dtype) != (after.shape, after.dtype):
                raise TypeError(f"fn turns {name} from {before} into {after}; state must keep its type")
        return tuple(results)

    with jax.disable_jit(False):
        unchanging = nnx.unchanging(checked, "Call model.eval() first")
        jaxpr, closed_over, results = compat.closure_converted(
            unchanging, types_of(params), old, micro_batch_types(batch, micro_batches)
        )
    weights = (CLOSED_OVER,) * len(closed_over) + tuple(leaf_names(params, "params"))
    states = leaf_names(state, "state")
    names = *weights, *states, *leaf_names(batch, "batch")
    return TracedFunction(
        MicroBatchFunction(jaxpr, names, ("frozen",) * len(weights), len(states)), closed_over, results
    )


def _pinned(plan: Plan, options: Options) -> PinnedPlan:
    if not isinstance(plan, Plan) or plan.pipeline is None or plan.update is not None:
        raise TypeError("like must be the plan of a pipeline, as from ipujax.pipeline(...).plan(...)")
    for name in "system", "shards", "stages", "micro_batches", "replicas":  # these decide where tensors lie
        theirs = getattr(plan.options, name)
        if theirs != getattr(options, name):
            shown = theirs.name if name == "system" else theirs
            raise ValueError(f"like is a plan with {name}={shown!r}; give this pipeline the same")
    if plan.options.scheduler.is_phased != options.scheduler.is_phased:
        raise ValueError("like: either both pipelines have schedule='phased', or neither")
    programs = [section.program for section in plan.sections]
    return PinnedPlan(plan.pipeline, plan.meshing, plan.port_layouts, plan.streamed, programs)


@dataclass(eq=False, repr=False, kw_only=True)
class _PipelineCall(Call):
    function: MicroBatchFunction
    rows: int
    pinned: PinnedPlan | None

    def job(self, mesh: Axes) -> Job:
        return job_class(self.options)(self.function, None, self.options, self.rows, mesh, self.pinned)

    @property
    def keeps_stage_names(self) -> bool:
        return False  # its modules are inside the loop over micro-batches

    def run(self, operands: Sequence[Any], mode: Mode) -> list[Any]:
        weights = operands[: self.function.parameters]
        stacked = operands[self.function.parameters :]
        states = self.function.states
        feed = feed_of(stacked[states:], self.options.replicas, state=stacked[:states])
        meshing = self.plan.meshing

        def on_one_ipu() -> list[Any]:
            outcome = run_pipeline(self.plan, shards.shards(weights, meshing.inputs), (), feed, None, mode)
            return [*outcome.results, *outcome.state]

        return [x.reshape(len(stacked[0]), *x.shape[2:]) for x in shards.apart(meshing.mesh, on_one_ipu)]
