"""`ipujax.train_step`: one weight update, pipelined over IPUs and repeated over replicas."""

import functools
import math
import numbers
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, Unpack

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ipujax.graph import compat
from ipujax.graph.constraints import named_meshes
from ipujax.graph.sharding import placed_as_planned, replicated
from ipujax.ops.rule import accumulator_dtype
from ipujax.plan import Plan, make_annotated_plan
from ipujax.plan.jobs.pipeline import PipelineJob
from ipujax.plan.pipeline.schedules import SCHEDULES, Batching
from ipujax.report import require_fit
from ipujax.runtime import shards
from ipujax.runtime.pipeline import Feed, run_pipeline, run_update
from ipujax.transforms import annotations, loss_scale, moments
from ipujax.transforms.devices import Devices
from ipujax.transforms.function import IS_INSIDE_JIT, Function, leaf_names
from ipujax.transforms.micro_batches import (
    Memo,
    cut,
    feed_of,
    micro_batch_types,
    rows_per_micro_batch,
    signature,
    types_of,
)
from ipujax.transforms.primitive import collector_paused
from ipujax.transforms.settings import (
    Keywords,
    Settings,
    one_of,
    positive_count,
    require_callable,
    require_key,
    settings_from,
)
from ipujax.transforms.tracing import Loss, forget_traces, trace_loss, trace_update


def train_step(
    loss_fn: Callable[..., Any],
    optimizer: Any,
    *,
    micro_batches: int = 1,
    replicas: int = 1,
    schedule: str = "grouped",
    recompute: bool = False,
    shard_optimizer: bool = True,
    weight: Callable[[Any], Any] | None = None,
    has_aux: bool = False,
    has_state: bool = False,
    loss_scale: float | str | None = None,
    axis_name: Hashable | None = None,
    mesh: Mesh | None = None,
    **options: Unpack[Keywords],
) -> "TrainStep":
    """Make one update of an Optax optimizer, on the mean of `loss_fn(params, micro_batch)` over a batch.

    >>> step = ipujax.train_step(loss_fn, optax.lamb(1e-3), system="bow-pod16", replicas=4, micro_batches=64)
    >>> params, opt_state, loss = step(params, step.init(params), batch)

    The leading axis of every leaf of the batch is cut into `replicas * micro_batches` micro-batches. Given a
    key after the batch, micro-batch `i` gets `fold_in(key, i)` as a last argument. docs/pipelines.md
    describes each option.
    """
    require_callable("loss_fn", loss_fn)
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(
            f"optimizer must be an Optax transformation, such as optax.adam(1e-3), not {optimizer!r}"
        )
    if weight is not None:
        require_callable("weight", weight)
    is_number = isinstance(loss_scale, numbers.Real) and 0 < float(loss_scale) < math.inf
    if not (loss_scale is None or loss_scale == "auto" or is_number):
        raise ValueError(f"loss_scale must be None, a positive number or 'auto', not {loss_scale!r}")
    counts = positive_count("micro_batches", micro_batches), positive_count("replicas", replicas)
    batching = Batching(
        0,
        *counts,
        training=True,
        schedule=one_of("schedule", schedule, SCHEDULES),
        recompute=bool(recompute),
        shard_optimizer=bool(shard_optimizer),
        axis_name=axis_name,
    )
    if not isinstance(axis_name, Hashable) or isinstance(axis_name, tuple | int):
        raise TypeError(f"axis_name must be one name, such as 'batch', not {axis_name!r}")
    loss = Loss(
        loss_fn, bool(has_aux), bool(has_state), () if axis_name is None else ((axis_name, replicas),)
    )
    settings = settings_from(options)
    devices = None if mesh is None else Devices.of(mesh, batching, settings.options.shards)
    return TrainStep(loss, optimizer, settings, batching, weight, loss_scale, devices)


class _Arguments(NamedTuple):
    params: Any
    state: Any
    opt_state: Any
    batch: Any
    key: Any


class _Traced(NamedTuple):
    plan: Plan
    aux: Any  # the tree of the loss's further results
    opt_state: Any  # the tree of the new optimizer state
    jaxprs: tuple[compat.ClosedJaxpr, compat.ClosedJaxpr]  # of the loss and the update


class TrainStep(Function):
    """`(params, [state,] opt_state, batch, key=None) -> (params, [state,] opt_state, loss)`"""

    def __init__(
        self,
        loss: Loss,
        optimizer: Any,
        settings: Settings,
        batching: Batching,
        weight: Callable[[Any], Any] | None,
        loss_scale: float | str | None,
        devices: Devices | None,
    ) -> None:
        super().__init__(jax.jit(self._step) if devices else annotations.ShardingJit(self._step), loss.fn)
        del self.__wrapped__  # pyright: ignore[reportAttributeAccessIssue]
        self._loss = loss
        self._optimizer = optimizer
        self._settings = settings
        self._batching = batching
        self._weight = weight
        self._loss_scale = loss_scale
        self._devices = devices
        self._plans = Memo(8)

    def init(self, params: Any) -> Any:
        """The optimizer's first state, with float32 moments for float16 weights, and any automatic scale."""
        state = moments.first_state(self._optimizer, params, is_scaled=self._loss_scale is not None)
        return loss_scale.with_scale(state) if self._loss_scale == "auto" else state

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if IS_INSIDE_JIT.get():
            raise TypeError("a train_step has a plan of its own; put jax.jit around it, not ipujax.jit")
        if self._devices is None:
            return self._compiled(*args, **kwargs)
        if jax.sharding.get_abstract_mesh().empty:
            return self._on_devices(self._devices, *args, **kwargs)
        users = NamedSharding(jax.sharding.get_mesh(), PartitionSpec())
        with jax.set_mesh(self._devices.mesh):
            return jax.device_put(self._on_devices(self._devices, *args, **kwargs), users)

    def _on_devices(self, devices: Devices, /, *args: Any, **kwargs: Any) -> Any:
        given = self._arguments(*args, **kwargs)
        rows_per_micro_batch(types_of(given.batch), self._batching.replicas, self._batching.micro_batches)
        everywhere = NamedSharding(devices.mesh, PartitionSpec())
        by_rows = NamedSharding(devices.mesh, PartitionSpec(devices.replica_axis))
        shardings = everywhere, everywhere, everywhere, by_rows  # jit copies the keys itself
        params, state, opt_state, batch = jax.device_put(tuple(given[:4]), shardings)
        held = self._held(params, state, opt_state)
        return self._compiled(*held, batch, given.key, rounding_key=kwargs.get("rounding_key"))

    def _held(self, params: Any, state: Any, opt_state: Any) -> tuple[Any, ...]:
        """What a step takes first and gives back."""
        return (params, state, opt_state) if self._loss.has_state else (params, opt_state)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        given = self._arguments(*args, **kwargs)
        return self._traced(types_of(given), self._constraints(given)).plan

    def clear_cache(self) -> None:
        super().clear_cache()
        self._plans.clear()
        forget_traces()

    def _arguments(self, *args: Any, rounding_key: Any = None, **kwargs: Any) -> _Arguments:
        names = [name for name in _Arguments._fields if name != "state" or self._loss.has_state]
        given = {"key": None} | dict(zip(names, args)) | kwargs
        if given.keys() != set(names) or len(args) > len(names) or kwargs.keys() & names[: len(args)]:
            raise TypeError(
                f"the step takes ({', '.join(names)}=None), but got {len(args)} arguments and {list(kwargs)}"
            )
        require_key("key", given["key"])
        require_key("rounding_key", rounding_key)
        return _Arguments(**{"state": None} | given)

    def _constraints(self, given: _Arguments) -> annotations.Constraints:
        if self._devices:  # the arguments lie as the emulator wants them, which says nothing of the model
            return ()
        return annotations.of_micro_batch(given.params, given.state, given.batch, self._batching.replicas)

    def _traced(self, types: _Arguments, constraints: annotations.Constraints) -> _Traced:
        trace = functools.partial(
            _with_axes, self._loss.axes, functools.partial(self._trace, types, constraints)
        )
        return self._plans.get((signature(types), constraints), trace, lambda traced: traced.jaxprs)

    def _trace(self, types: _Arguments, constraints: annotations.Constraints) -> _Traced:
        params, state, opt_state, batch, key = types
        for name, leaf in zip(leaf_names(params, "params"), jax.tree.leaves(params)):
            if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                raise TypeError(
                    f"{name} is a random key; pass a key to the step, or keep it in has_state's state"
                )
        if self._loss_scale == "auto" and not isinstance(opt_state, loss_scale.ScaledState):
            raise TypeError("with loss_scale='auto', opt_state must come from step.init(params)")
        replicas = self._batching.replicas
        micro_batches = self._batching.micro_batches
        batching = self._batching._replace(rows=rows_per_micro_batch(batch, replicas, micro_batches))
        with jax.disable_jit(False), collector_paused():
            micro_batch, loss, aux, _, closed = trace_loss(
                self._loss,
                params,
                state,
                micro_batch_types(batch, replicas * micro_batches),
                key,
                constraints,
            )
            if (
                isinstance(self._loss_scale, numbers.Real)
                and float(self._loss_scale) > jnp.finfo(loss.dtype).max
            ):
                raise ValueError(
                    f"loss_scale={self._loss_scale} overflows a {loss.dtype} loss; return float32"
                )
            update = trace_update(self._optimizer, self._loss_scale, params, opt_state, loss)
            micro_batch = micro_batch.freezing(update.update.frozen_leaves)
            job = functools.partial(PipelineJob, micro_batch, update.update, self._settings.options, batching)
            plan = make_annotated_plan(named_meshes(micro_batch.jaxpr), job)
        return _Traced(plan, aux, update.state, (closed, update.jaxpr))

    def _step(self, *args: Any, **kwargs: Any) -> Any:
        given = self._arguments(*args, **kwargs)
        constraints = self._constraints(given)
        with replicated(given) as whole:
            results = self._update(
                self._traced(types_of(whole), constraints), whole, kwargs.get("rounding_key")
            )
            held = self._held(given.params, given.state, given.opt_state)
            return *map(annotations.typed_like, results, held), results[-1]

    def _update(self, traced: _Traced, given: _Arguments, rounding_key: Any) -> Any:
        names = leaf_names(given.opt_state, "opt_state")
        moments.require_wide_squares(traced.jaxprs[1], len(jax.tree.leaves(given.params)), names)
        require_fit(traced.plan)
        count = self._batching.replicas * self._batching.micro_batches
        micro_batches = cut(given.batch, count)
        weights = None if self._weight is None else jax.vmap(self._micro_batch_weight)(micro_batches)
        keys = (
            None
            if given.key is None
            else jax.vmap(jax.random.fold_in, (None, 0))(given.key, jnp.arange(count))
        )
        feed = feed_of(jax.tree.leaves((micro_batches, keys)), self._batching.replicas, weights)
        run = functools.partial(self._run, traced)
        if self._devices:
            specs = PartitionSpec(), PartitionSpec(self._devices.replica_axis), PartitionSpec()
            mesh = self._devices.for_plan(traced.plan.meshing)
            run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=PartitionSpec(), check_vma=False)
        run = jax.custom_jvp(run)
        run.defjvp(_refuse_derivative)
        return run(given._replace(batch=None), feed, rounding_key)

    def _micro_batch_weight(self, micro_batch: Any) -> jax.Array:
        assert self._weight is not None
        weight = jnp.asarray(self._weight(micro_batch), float)
        if weight.shape:
            raise TypeError(
                f"weight must return one number for a micro-batch, not an array of shape {weight.shape}"
            )
        return jnp.maximum(weight, 0)

    def _run(self, traced: _Traced, given: _Arguments, feed: Feed, rounding_key: Any) -> Any:
        plan = traced.plan
        assert plan.update is not None
        mode = self._settings.mode(rounding_key)
        params, params_tree = jax.tree.flatten(given.params)
        state, state_tree = jax.tree.flatten(given.state)
        loss_dtype = plan.update.program.graph.inputs[-1].dtype
        axis = self._devices.replica_axis if self._devices else None
        scale = given.opt_state.scale if self._loss_scale == "auto" else self._loss_scale or 1
        constants = map(jnp.asarray, compat.opened(traced.jaxprs[0])[1])

        def on_one_ipu() -> Any:
            own = shards.shards([*params, *constants], plan.meshing.inputs)
            outcome = run_pipeline(plan, own, state, feed, jnp.asarray(scale, loss_dtype), mode, axis)
            losses, *aux = (x.reshape(math.prod(x.shape[:2]), *x.shape[2:]) for x in outcome.results)
            weights = (feed.weights if axis is None else jax.lax.all_gather(feed.weights, axis)).ravel()
            shares = weights / jnp.where(weights.sum() > 0, weights.sum(), 1)
            loss = jnp.where(weights > 0, shares * losses, 0).sum().astype(loss_dtype)
            own = own[: len(params)]
            gradients = (outcome.gradients.get(leaf, jnp.zeros_like(x)) for leaf, x in enumerate(own))
            operands = [*own, *gradients, *jax.tree.leaves(given.opt_state), loss]
            return run_update(plan, operands, 2 * len(own), mode), outcome.state, loss, aux

        virtual = self._devices.virtual_axes(plan.meshing) if self._devices else plan.meshing.mesh
        updated, replicas_state, loss, aux = shards.apart(virtual, on_one_ipu)
        if plan.meshing.mesh:
            updated = placed_as_planned(updated, [value.sharding for value in plan.update.spec.graph.outputs])
        opt_state = traced.opt_state.unflatten(updated[len(params) :])
        new_state = map(_mean_over_replicas, replicas_state)
        if self._loss_scale == "auto":  # a step that overflowed leaves no trace in the state either
            new_state = (jnp.where(opt_state.skipped, old, new) for old, new in zip(state, new_state))
        new_params = params_tree.unflatten(updated[: len(params)])
        held = self._held(new_params, state_tree.unflatten(new_state), opt_state)
        return *held, (loss, traced.aux.unflatten(aux)) if self._loss.has_aux else loss


def _mean_over_replicas(leaf: jax.Array) -> jax.Array:
    """Counters and keys are the first replica's."""
    if len(leaf) == 1 or not jnp.issubdtype(leaf.dtype, jnp.inexact):
        return leaf[0]
    return leaf.mean(0, accumulator_dtype(leaf.dtype)).astype(leaf.dtype)


def _refuse_derivative(*_: Any) -> Any:
    raise TypeError(
        "a train_step cannot be differentiated; write the update as a function, and use ipujax.jit"
    )


def _with_axes(axes: tuple[tuple[Hashable, int], ...], make: Callable[[], _Traced]) -> _Traced:
    """Whatever `make` traces may use these named axes."""
    if not axes:
        return make()
    made = []
    jax.make_jaxpr(lambda: made.append(make()), axis_env=axes)()
    return made[0]
