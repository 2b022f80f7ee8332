"""Run a pipeline tick by tick, with stashes of the planned depth, and join the replicas."""

import collections
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ipujax.graph.accelerators import rounded
from ipujax.graph.ir import Builtin, Node
from ipujax.graph.markers import Scope
from ipujax.ops.rule import accumulator_dtype
from ipujax.plan import Plan
from ipujax.plan.pipeline.tasks import Pipeline
from ipujax.plan.ports import Batch, Gradient, HostResult, Parameter, Port, Rate, Scale, Stash, State
from ipujax.runtime import shards
from ipujax.runtime.mode import Mode
from ipujax.runtime.program import loaded, part_of, run_on_chip, run_program
from ipujax.runtime.strict.stores import unloaded
from ipujax.runtime.strict.transfers import require_transfers

# No micro-batch has these numbers, so their random bits are their own.
GRADIENT_STREAM = 2**31
UPDATE_STREAM = 2**31 + 1


class Feed(NamedTuple):
    """The host gives each replica these arrays, whose leading axes are replicas and micro-batches."""

    micro_batches: Sequence[jax.Array]
    weights: jax.Array
    numbers: jax.Array  # of the micro-batches in the whole batch
    state: Sequence[jax.Array] = ()  # in inference, where each micro-batch has its own


class Outcome(NamedTuple):
    """An outcome holds what all the replicas of a pipeline have made."""

    gradients: dict[int, jax.Array]  # of the trained leaves: the weighted mean over all micro-batches
    results: list[jax.Array]  # [replica, micro-batch, ...]
    state: list[jax.Array]  # [replica, ...]


def run_pipeline(
    plan: Plan,
    parameters: Sequence[jax.Array],
    state: Sequence[jax.Array],
    feed: Feed,
    scale: Any,
    mode: Mode,
    axis: Hashable | None = None,
) -> Outcome:
    """Run on one IPU of a mesh, which has its shards of the `parameters` and gets those of the gradients.

    The replicas of `feed` run in turn, unless they meet in the loss. With `axis`, further ones run on the
    devices of that mesh axis.
    """
    pipeline = plan.pipeline
    assert pipeline is not None
    if mode.execution == "strict":
        require_transfers(plan, pipeline)
    given = plan.meshing.inputs[len(parameters) :]
    states = len(state or feed.state)
    state = shards.shards(state, given)
    feed = feed._replace(
        micro_batches=shards.shards(feed.micro_batches, given[states:]),
        state=shards.shards(feed.state, given),
    )
    fixed: dict[Port, Any] = {Scale(): scale}
    for index, part in enumerate(pipeline.parts):
        fixed[Parameter(index, part.leaf)] = part_of(parameters[part.leaf], part)
    total = feed.weights.sum() if axis is None else jax.lax.psum(feed.weights.sum(), axis)

    def replica(sums: dict[int, jax.Array] | None, feed: Feed) -> tuple[dict[int, jax.Array], Any]:
        replica = _Replica(plan, pipeline, fixed, feed, mode)
        ports = replica.run(state or feed.state)
        share = replica.weights.sum() / jnp.where(total == 0, 1, total)
        gradients = _gradients(pipeline, parameters, ports, share)

        def joined(port: Port) -> Any:
            return shards.joined(ports[port], pipeline.values[port].sharding)

        result_count = sum(isinstance(port, HostResult) for port in ports)
        results = [joined(HostResult(leaf)) for leaf in range(result_count)]
        new_state = [joined(State(leaf)) for leaf in range(states)]
        return (jax.tree.map(jnp.add, sums, gradients) if sums else gradients), (results, new_state)

    if pipeline.options.axis_name is not None and axis is None:
        together = jax.vmap(functools.partial(replica, None), axis_name=pipeline.options.axis_name)
        terms, stacked = together(feed)
        sums = {leaf: x.sum(0) for leaf, x in terms.items()}
    elif len(feed.weights) == 1:
        sums, stacked = replica(None, jax.tree.map(lambda x: x[0], feed))
        stacked = jax.tree.map(lambda x: x[None], stacked)
    else:
        trained = {part.leaf: parameters[part.leaf] for part in pipeline.parts if part.kind == "trained"}
        zeros = jax.tree.map(lambda p: jnp.zeros(p.shape, accumulator_dtype(p.dtype)), trained)
        sums, stacked = jax.lax.scan(replica, zeros, feed)
    if axis is not None:  # the plan's collectives, for real
        sums = jax.lax.psum(sums, axis)
        stacked = jax.lax.all_gather(stacked, axis, tiled=True)
    # One replica's only term is a float16 already.
    terms = collections.Counter(
        port.parameter.leaf for port, tasks in pipeline.contributors.items() for _ in tasks
    )
    rounding = mode.rounding.fold(GRADIENT_STREAM)
    gradients = {}
    for leaf, x in sums.items():
        dtype = parameters[leaf].dtype
        rounds = dtype == jnp.float16 and terms[leaf] * pipeline.options.replicas > 1
        gradients[leaf] = rounding.fold(leaf).narrow(x, x.shape) if rounds else rounded(x.astype(dtype))
        if rounds and rounding.watch:
            rounding.mark(_sum_of_gradients(plan, leaf), x, gradients[leaf], from_finite=False)
    return Outcome(gradients, *stacked)


def run_update(plan: Plan, operands: Sequence[Any], sharded: int, mode: Mode) -> list[Any]:
    """Update on one IPU of a mesh, which already has its shards of so many operands, and join the results."""
    assert plan.update is not None
    graph = plan.update.spec.graph
    others = shards.shards(operands[sharded:], [value.sharding for value in graph.inputs[sharded:]])
    replaced = (value.name for value in (*graph.inputs[: sharded // 2], *graph.inputs[sharded:]))
    mode = mode.fold(UPDATE_STREAM).watching(
        lambda watch: watch.in_update(dict(zip(graph.outputs, replaced)))
    )
    results = run_program(plan.update.program, [*operands[:sharded], *others], mode)
    return [shards.joined(x, value.sharding) for x, value in zip(results, graph.outputs)]


def _sum_of_gradients(plan: Plan, leaf: int) -> Node:
    """Describe the sum of a leaf's gradient over stages and replicas, which no program has a node for."""
    assert plan.update is not None
    weight = plan.update.spec.graph.inputs[leaf]
    return Node(Builtin("sum of gradients", sum), (), (weight,), scope=Scope(weight.name, transposed=True))


def _gradients(
    pipeline: Pipeline, parameters: Sequence[jax.Array], ports: dict[Port, Any], share: jax.Array
) -> dict[int, jax.Array]:
    """Gather a replica's share of each leaf's gradient from the accumulators of its parts on every IPU."""
    sums: dict[int, jax.Array] = {}
    for port, tasks in pipeline.contributors.items():
        leaf, _, rows, along = pipeline.parts[port.parameter.part]
        mean = unloaded(ports[port]).astype(accumulator_dtype(pipeline.values[port].dtype))
        # Tasks that share an accumulator leave the mean of their terms in it.
        term = jnp.where(share == 0, 0, mean * (share * len(tasks))).astype(mean.dtype)
        if rows:
            widths = [(0, 0)] * term.ndim
            widths[along] = rows.start, parameters[leaf].shape[along] - rows.stop
            term = jnp.pad(term, widths)
        sums[leaf] = sums[leaf] + term if leaf in sums else term
    return sums


class _Replica:
    """This runs one replica. In strict execution, rings and accumulators stay on their tiles."""

    def __init__(
        self, plan: Plan, pipeline: Pipeline, fixed: dict[Port, Any], feed: Feed, mode: Mode
    ) -> None:
        self.tasks = plan.tasks
        self.pipeline = pipeline
        self.timetable = pipeline.timetable._replace(is_cyclic=False)  # the emulator drains it in each call
        self.fixed = fixed
        self.feed = feed
        self.mode = mode
        # Replicas that meet in the loss pass cotangents to each other, so those must carry the weights.
        name = pipeline.options.axis_name
        self.weights = feed.weights if name is None else jax.lax.pmean(feed.weights, name)
        self.weight_before = jnp.concatenate([jnp.zeros(1, self.weights.dtype), self.weights.cumsum()])

    def run(self, state: Sequence[jax.Array]) -> dict[Port, Any]:
        ports = self._blank_ports() | {State(leaf): array for leaf, array in enumerate(state)}
        return functools.reduce(self._run_tasks, self.timetable.overlapping_tasks(), ports)

    def _blank_ports(self) -> dict[Port, Any]:
        ports = {}
        for task in self.tasks:
            for port, value in zip(task.spec.writes, task.program.graph.outputs):
                blank = jnp.zeros(value.shape, value.dtype)
                if isinstance(port, Gradient):
                    ports[port] = loaded(task.program, value, blank, self.mode)
                elif isinstance(port, Stash):
                    row = loaded(task.program, value, blank, self.mode)
                    ports[port] = _ring(row, self.pipeline.depth(port))
                elif isinstance(port, HostResult):
                    ports[port] = _ring(blank, self.timetable.micro_batches)
        return ports

    def _run_tasks(self, ports: dict[Port, Any], tasks: range) -> dict[Port, Any]:
        """Loop over the ticks of some tasks that overlap. A task alone needs no test of whether it works."""
        timetable = self.timetable
        written = list(dict.fromkeys(port for task in tasks for port in self.pipeline.tasks[task].writes))
        ticks = range(timetable.starts[tasks[0]], timetable.stop(tasks[-1]))
        if len(tasks) == 1:
            ticks = ticks[:: timetable.period]

        def run_tick(index: jax.Array, arrays: list[Any]) -> list[Any]:  # JAX would sort a dictionary
            tick = ticks.start + index * ticks.step
            now = ports | dict(zip(written, arrays))
            for task in tasks:
                writes = self.pipeline.tasks[task].writes
                is_working, micro_batch = timetable.at(task, tick)
                work = functools.partial(self._work, task, tick, micro_batch, now)
                before = [now[port] for port in writes]
                after = work(before) if len(tasks) == 1 else jax.lax.cond(is_working, work, list, before)
                now = now | dict(zip(writes, after))
            return [now[port] for port in written]

        arrays = [ports[port] for port in written]
        if len(ticks) == 1:
            return ports | dict(zip(written, run_tick(jnp.int32(0), arrays)))
        return ports | dict(zip(written, jax.lax.fori_loop(0, jnp.int32(len(ticks)), run_tick, arrays)))

    def _work(
        self, number: int, tick: jax.Array, micro_batch: jax.Array, ports: dict[Port, Any], written: list[Any]
    ) -> list[Any]:
        task, program, *_ = self.tasks[number]
        is_training = self.pipeline.is_training
        weight = self.weights[micro_batch]
        own_weight = self.feed.weights[micro_batch]
        ports = ports | dict(zip(task.writes, written))

        def row(ring: jax.Array) -> jax.Array:
            return jax.lax.dynamic_index_in_dim(ring, micro_batch % len(ring), keepdims=False)

        def with_row(ring: jax.Array, new: jax.Array) -> jax.Array:
            return jax.lax.dynamic_update_index_in_dim(ring, new, micro_batch % len(ring), 0)

        def read(port: Port) -> Any:
            if isinstance(port, Stash) or (isinstance(port, State) and not is_training):
                return jax.tree.map(row, ports[port])
            if isinstance(port, Batch):
                return row(self.feed.micro_batches[port.leaf])
            if isinstance(port, Rate):
                return weight / jnp.where(weight > 0, self._weight_seen(port.tasks, number, tick), 1)
            if isinstance(port, Scale) and self.weights is not self.feed.weights:
                share = own_weight / jnp.where(weight > 0, weight, 1)
                return self.fixed[port] * share.astype(self.fixed[port].dtype)
            return ports[port] if port in ports else self.fixed[port]

        def write(port: Port, output: Any) -> Any:
            if isinstance(port, Stash | HostResult):
                return jax.tree.map(with_row, ports[port], output)
            if isinstance(port, State) and not is_training:
                return with_row(ports[port], unloaded(output))
            if isinstance(port, State):
                return jax.lax.select(own_weight > 0, unloaded(output), ports[port])
            return output

        mode = self.mode.for_micro_batch(self.feed.numbers[micro_batch])
        mode = mode.watching(lambda watch: watch.in_task(number).where(own_weight > 0))
        return list(map(write, task.writes, run_on_chip(program, list(map(read, task.reads.values())), mode)))

    def _weight_seen(self, tasks: Sequence[int], current: int, tick: jax.Array) -> jax.Array:
        """Sum the weights that an accumulator holds once this task has added to it."""
        done = []
        for task in tasks:
            last_tick = tick - 1 if task > current else tick  # a tick runs its tasks in order
            done.append(self.timetable.at(task, last_tick)[1] + 1)
        return self.weight_before[jnp.stack(done).clip(0, self.timetable.micro_batches)].sum()


def _ring(blank: Any, depth: int) -> Any:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (depth, *x.shape)), blank)
