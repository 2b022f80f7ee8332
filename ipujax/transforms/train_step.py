"""`ipujax.train_step` makes one weight update, pipelined over IPUs and repeated over replicas."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ipujax.graph import compat
from ipujax.graph.constraints import named_meshes
from ipujax.graph.mesh import Axes
from ipujax.graph.sharding import placed_as_planned, replicated
from ipujax.numerics.advice import search_loss_scale
from ipujax.numerics.findings import Numerics
from ipujax.numerics.recording import Recording, record
from ipujax.numerics.tensors import NarrowTensor, tensors_of
from ipujax.ops.rule import accumulator_dtype
from ipujax.options import Options, Transform, shows_options
from ipujax.plan import Plan, followed_mesh, make_plan
from ipujax.plan.jobs.job import Job
from ipujax.plan.jobs.phased import job_class
from ipujax.report import require_fit
from ipujax.runtime import Mode, shards
from ipujax.runtime.pipeline import Feed, run_pipeline, run_update
from ipujax.runtime.watch import Watch
from ipujax.transforms import annotations, loss_scale, moments
from ipujax.transforms.checks import require_arrays, require_callable, require_key
from ipujax.transforms.devices import Devices
from ipujax.transforms.function import IS_INSIDE_JIT, Function, leaf_names
from ipujax.transforms.micro_batches import (
    cut,
    feed_of,
    micro_batch_types,
    rows_per_micro_batch,
    signature,
    types_of,
)
from ipujax.transforms.primitive import collector_paused
from ipujax.transforms.row_wise import RowWise
from ipujax.transforms.trace_cache import TraceCache, cache_for_new_step
from ipujax.transforms.tracing import Loss, TracedLoss, TracedUpdate, trace_loss, trace_update

T = TypeVar("T")


@shows_options(Transform.TRAIN_STEP)
def train_step(
    loss_fn: Callable[..., Any],
    optimizer: Any,
    *,
    weight: Callable[[Any], Any] | None = None,
    has_aux: bool = False,
    has_state: bool = False,
    row_wise: Sequence[str] = (),
    mesh: Mesh | None = None,
    **options: Any,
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
    checked = Options.checked(Transform.TRAIN_STEP, options)
    if not isinstance(row_wise, list | tuple) or not all(isinstance(name, str) for name in row_wise):
        raise TypeError(f"row_wise must be a list of module names, such as ['embed'], not {row_wise!r}")
    if row_wise:  # replicas that shared out the update would have to gather whole tables after it
        checked = checked.replace(shard_optimizer=False)
    devices = None if mesh is None else Devices.of(mesh, checked)
    loss = Loss(loss_fn, bool(has_aux), bool(has_state))
    return TrainStep(loss, optimizer, checked, weight, devices, tuple(row_wise))


class _Arguments(NamedTuple):
    params: Any
    state: Any
    opt_state: Any
    batch: Any
    key: Any


class _Traced:
    """This holds the traces of a step for one signature, and the plan that they lead to."""

    def __init__(
        self,
        loss: TracedLoss,
        update: TracedUpdate,
        options: Options,
        rows: int,
        is_weighted: bool,
        tables: RowWise | None,
    ) -> None:
        self.tables = tables
        self.loss = loss
        self.update = update
        self.options = options
        self.rows = rows
        self.function = loss.function.for_step(update.update.frozen_leaves, is_weighted)
        self.meshes = named_meshes(self.function.jaxpr)
        self.jaxprs = *loss.jaxprs, *update.jaxprs

    def job(self, mesh: Axes) -> Job:
        return job_class(self.options)(self.function, self.update.update, self.options, self.rows, mesh)

    @functools.cached_property
    def plan(self) -> Plan:
        return while_planning(self.options, lambda: make_plan(self.meshes, self.job))


class TrainStep(Function):
    """A step takes `(params, [state,] opt_state, batch, key=None)`, and gives new state and the loss."""

    def __init__(
        self,
        loss: Loss,
        optimizer: Any,
        options: Options,
        weight: Callable[[Any], Any] | None,
        devices: Devices | None,
        row_wise: tuple[str, ...],
    ) -> None:
        super().__init__(jax.jit(self._step) if devices else annotations.ShardingJit(self._step), loss.fn)
        del self.__wrapped__  # pyright: ignore[reportAttributeAccessIssue]
        self._loss = loss
        self._optimizer = optimizer
        self._options = options
        self._weight = weight
        self._devices = devices
        self._row_wise = row_wise
        self._traces = cache_for_new_step()
        self._plans = TraceCache()

    def init(self, params: Any) -> Any:
        """Make the optimizer's first state: float32 moments for float16 weights, and any automatic scale."""
        state = moments.first_state(self._optimizer, params, is_scaled=self._options.loss_scale is not None)
        return loss_scale.with_scale(state) if self._options.loss_scale == "auto" else state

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
        rows_per_micro_batch(types_of(given.batch), self._options.replicas, self._options.micro_batches)
        everywhere = NamedSharding(devices.mesh, PartitionSpec())
        by_rows = NamedSharding(devices.mesh, PartitionSpec(devices.replica_axis))
        shardings = everywhere, everywhere, everywhere, by_rows  # jit copies the keys itself
        params, state, opt_state, batch = jax.device_put(tuple(given[:4]), shardings)
        held = self._held(params, state, opt_state)
        return self._compiled(*held, batch, given.key, rounding_key=kwargs.get("rounding_key"))

    def _held(self, params: Any, state: Any, opt_state: Any) -> tuple[Any, ...]:
        """Return what a step takes first and gives back."""
        return (params, state, opt_state) if self._loss.has_state else (params, opt_state)

    def plan(self, /, *args: Any, **kwargs: Any) -> Plan:
        given = self._arguments(*args, **kwargs)
        return self._traced(types_of(given), self._constraints(given)).plan

    def job(self, /, *args: Any, **kwargs: Any) -> Job:
        given = self._arguments(*args, **kwargs)
        traced = self._traced(types_of(given), self._constraints(given))
        return traced.job(followed_mesh(traced.meshes, self._options))

    def numerics(self, /, *args: Any, **kwargs: Any) -> Numerics:
        require_arrays("numerics", (args, kwargs))
        given = self._arguments(*args, **kwargs)
        loss_dtype = self._traced(types_of(given), self._constraints(given)).loss.loss.dtype

        def watch(scale: float) -> tuple[NarrowTensor, ...]:
            return tensors_of(self._record(*args, watched_scale=np.float32(scale), **kwargs))

        used = float(self._scale(given))
        tensors = watch(used)
        limits = loss_scale.LEAST_SCALE, loss_scale.largest_scale(loss_dtype)
        return Numerics(tensors, search_loss_scale(watch, tensors, used, limits))

    @functools.cached_property
    def _recorder(self) -> Any:
        def watched(*args: Any, **kwargs: Any) -> Recording:
            return record(lambda: self._step(*args, **kwargs))

        return jax.jit(watched) if self._devices else annotations.ShardingJit(watched)

    def _record(self, /, *args: Any, **kwargs: Any) -> Recording:
        """A `mesh` changes no result, so each of its devices runs the whole of a watched step."""
        if self._devices is None:
            return self._recorder(*args, **kwargs)
        with jax.set_mesh(self._devices.mesh):
            args, kwargs = jax.device_put((args, kwargs), NamedSharding(self._devices.mesh, PartitionSpec()))
            return self._recorder(*args, **kwargs)

    def _scale(self, given: _Arguments) -> Any:
        scale = self._options.loss_scale
        return given.opt_state.scale if scale == "auto" else scale or 1

    def clear_cache(self) -> None:
        super().clear_cache()
        self._plans.clear()
        self._traces.clear()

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
        return annotations.of_micro_batch(given.params, given.state, given.batch, self._options.replicas)

    def _traced(self, types: _Arguments, constraints: annotations.Constraints) -> _Traced:
        def trace() -> _Traced:
            return while_planning(self._options, lambda: self._trace(types, constraints))

        return self._plans.get((signature(types), constraints), trace)

    def _trace(self, types: _Arguments, constraints: annotations.Constraints) -> _Traced:
        params, state, opt_state, batch, key = types
        for number, leaf in enumerate(jax.tree.leaves(params)):
            if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                name = leaf_names(params, "params")[number]
                raise TypeError(
                    f"{name} is a random key; pass a key to the step, or keep it in has_state's state"
                )
        options = self._options
        scale = options.loss_scale
        if scale == "auto" and not isinstance(opt_state, loss_scale.ScaledState):
            raise TypeError("with loss_scale='auto', opt_state must come from step.init(params)")
        rows = rows_per_micro_batch(batch, options.replicas, options.micro_batches)
        count = options.replicas * options.micro_batches
        micro_batch = micro_batch_types(batch, count)
        loss = trace_loss(self._traces, self._loss, params, state, micro_batch, key, constraints)
        if isinstance(scale, float) and scale > float(jnp.finfo(loss.loss.dtype).max):
            raise ValueError(f"loss_scale={scale:g} overflows a {loss.loss.dtype} loss; return float32")
        trace = functools.partial(trace_update, self._traces, self._optimizer, scale, loss=loss.loss)
        is_weighted = self._weight is not None
        if not self._row_wise:
            return _Traced(loss, trace(params, opt_state), options, rows, is_weighted, None)
        tables = self._traces.get(
            (id(loss), self._row_wise, count), lambda: RowWise(loss, self._row_wise, count)
        )
        update = tables.update(trace, self.init, params, opt_state)
        return _Traced(tables.loss, update, options, rows, is_weighted, tables)

    def _step(self, *args: Any, watched_scale: Any = None, **kwargs: Any) -> Any:
        """With a `watched_scale`, the step is watched and its loss has that scale."""
        given = self._arguments(*args, **kwargs)
        constraints = self._constraints(given)
        with replicated(given) as whole:
            traced = self._traced(types_of(whole), constraints)
            results = self._update(traced, whole, kwargs.get("rounding_key"), watched_scale)
            held = self._held(given.params, given.state, given.opt_state)
            return *map(annotations.typed_like, results, held), results[-1]

    def _update(self, traced: _Traced, given: _Arguments, rounding_key: Any, watched_scale: Any) -> Any:
        names = leaf_names(given.opt_state, "opt_state")
        moments.require_wide_squares(traced.update.jaxprs[0], traced.update.update.leaves, names)
        require_fit(traced.plan)
        count = self._options.replicas * self._options.micro_batches
        micro_batches = cut(given.batch, count)
        weights = None if self._weight is None else jax.vmap(self._micro_batch_weight)(micro_batches)
        keys = None
        if given.key is not None:
            keys = jax.vmap(jax.random.fold_in, (None, 0))(given.key, jnp.arange(count))
        sent = jax.tree.leaves((micro_batches, keys))
        listings, used_rows = traced.tables.listed(sent) if traced.tables else ((), ())
        feed = feed_of([*sent, *jax.tree.leaves(listings)], self._options.replicas, weights)
        run = functools.partial(self._run, traced)
        if self._devices and watched_scale is None:
            whole = PartitionSpec()
            specs = whole, PartitionSpec(self._devices.replica_axis), whole, whole, whole
            mesh = self._devices.for_plan(traced.plan.meshing)
            run = jax.shard_map(run, mesh=mesh, in_specs=specs, out_specs=whole, check_vma=False)
        run = jax.custom_jvp(run)
        run.defjvp(_refuse_derivative)
        return run(given._replace(batch=None), feed, used_rows, rounding_key, watched_scale)

    def _micro_batch_weight(self, micro_batch: Any) -> jax.Array:
        assert self._weight is not None
        weight = jnp.asarray(self._weight(micro_batch), float)
        if weight.shape:
            raise TypeError(
                f"weight must return one number for a micro-batch, not an array of shape {weight.shape}"
            )
        return jnp.where(weight >= 0, weight, jnp.nan)  # as for any invalid input, the step then gives NaN

    def _run(
        self,
        traced: _Traced,
        given: _Arguments,
        feed: Feed,
        used_rows: Any,
        rounding_key: Any,
        watched_scale: Any,
    ) -> Any:
        plan = traced.plan
        assert plan.update is not None
        watch = None if watched_scale is None else Watch(plan.meshing.mesh)
        mode = Mode.of(self._options, rounding_key, watch)
        params, params_tree = jax.tree.flatten(given.params)
        if traced.tables:
            params += (jnp.zeros_like(offsets) for offsets in traced.tables.offsets)
        state, state_tree = jax.tree.flatten(given.state)
        loss_dtype = plan.update.program.graph.inputs[-1].dtype
        devices = None if watch else self._devices
        axis = devices.replica_axis if devices else None
        scale = watched_scale if watch else self._scale(given)
        constants = map(jnp.asarray, compat.opened(traced.loss.jaxprs[0])[1])

        def on_one_ipu() -> Any:
            own = shards.shards([*params, *constants], plan.meshing.inputs)
            outcome = run_pipeline(plan, own, state, feed, jnp.asarray(scale, loss_dtype), mode, axis)
            losses, *aux = (x.reshape(math.prod(x.shape[:2]), *x.shape[2:]) for x in outcome.results)
            weights = (feed.weights if axis is None else jax.lax.all_gather(feed.weights, axis)).ravel()
            shares = weights / jnp.where(weights.sum() == 0, 1, weights.sum())
            loss = jnp.where(weights == 0, 0, shares * losses).sum().astype(loss_dtype)
            own = own[: len(params)]
            gradients = (outcome.gradients.get(leaf, jnp.zeros_like(x)) for leaf, x in enumerate(own))
            operands = [*own, *gradients, *jax.tree.leaves(given.opt_state), *used_rows, loss]
            return run_update(plan, operands, 2 * len(own), mode), outcome.state, loss, aux

        virtual = devices.virtual_axes(plan.meshing) if devices else plan.meshing.mesh
        updated, replicas_state, loss, aux = shards.apart(virtual, on_one_ipu)
        if plan.meshing.mesh:
            updated = placed_as_planned(updated, [value.sharding for value in plan.update.spec.graph.outputs])
        opt_state = traced.update.state.unflatten(updated[len(params) :])
        new_state = map(_mean_over_replicas, replicas_state)
        if self._options.loss_scale == "auto":  # a step that overflowed leaves no trace in the state either
            new_state = (jnp.where(opt_state.skipped, old, new) for old, new in zip(state, new_state))
        new_params = params_tree.unflatten(updated[: params_tree.num_leaves])
        held = self._held(new_params, state_tree.unflatten(new_state), opt_state)
        return *held, (loss, traced.loss.aux.unflatten(aux)) if self._loss.has_aux else loss


def _mean_over_replicas(leaf: jax.Array) -> jax.Array:
    """Average a float over the replicas. Counters and keys are the first replica's."""
    if len(leaf) == 1 or not jnp.issubdtype(leaf.dtype, jnp.inexact):
        return leaf[0]
    return leaf.mean(0, accumulator_dtype(leaf.dtype)).astype(leaf.dtype)


def _refuse_derivative(*_: Any) -> Any:
    raise TypeError(
        "a train_step cannot be differentiated; write the update as a function, and use ipujax.jit"
    )


def while_planning(options: Options, work: Callable[[], T]) -> T:
    """Trace or plan. Whatever that traces may use the replicas' named axis."""
    with jax.disable_jit(False), collector_paused():
        if options.axis_name is None:
            return work()
        made = []
        jax.make_jaxpr(lambda: made.append(work()), axis_env=[(options.axis_name, options.replicas)])()
        return made[0]
