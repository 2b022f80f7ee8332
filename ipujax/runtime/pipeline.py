"""Run a pipeline tick by tick, with stashes of the planned depth, and join the replicas."""

import collections
import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ipujax.ops.rule import accumulator_dtype
from ipujax.plan import Plan
from ipujax.plan.pipeline.tasks import Pipeline
from ipujax.plan.ports import Batch, Gradient, Parameter, Port, Rate, Result, Scale, Stash, State
from ipujax.runtime import shards
from ipujax.runtime.mode import Mode
from ipujax.runtime.program import loaded, part_of, run_on_chip, run_program
from ipujax.runtime.strict.stores import unloaded
from ipujax.runtime.strict.transfers import require_transfers

# No micro-batch has these numbers, so their random bits are their own.
GRADIENT_STREAM = 2**31
UPDATE_STREAM = 2**31 + 1


class Feed(NamedTuple):
    """What the host gives a replica, with a leading axis of micro-batches. Before that, one of replicas."""

    micro_batches: Sequence[jax.Array]
    weights: jax.Array
    numbers: jax.Array  # of the micro-batches in the whole batch
    state: Sequence[jax.Array] = ()  # in inference, where each micro-batch has its own


class Outcome(NamedTuple):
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
    """On one IPU of a mesh, which has its shards of the `parameters`, and gets its shards of the gradients.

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
        share = replica.weights.sum() / jnp.where(total > 0, total, 1)
        gradients = _gradients(pipeline, parameters, ports, share)
        results, new_state = (
            [shards.joined(ports[kind(leaf)], pipeline.values[kind(leaf)].sharding) for leaf in range(count)]
            for kind, count in (
                (Result, sum(isinstance(port, Result) for port in ports)),
                (State, states),
            )
        )
        return (jax.tree.map(jnp.add, sums, gradients) if sums else gradients), (results, new_state)

    if pipeline.batching.axis_name is not None and axis is None:
        together = jax.vmap(functools.partial(replica, None), axis_name=pipeline.batching.axis_name)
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
        rounds = dtype == jnp.float16 and terms[leaf] * pipeline.batching.replicas > 1
        gradients[leaf] = rounding.fold(leaf).narrow(x, x.shape) if rounds else x.astype(dtype)
    return Outcome(gradients, *stacked)


def run_update(plan: Plan, operands: Sequence[Any], sharded: int, mode: Mode) -> list[Any]:
    """On one IPU of a mesh, which already has its shards of so many operands. The results are joined."""
    assert plan.update is not None
    graph = plan.update.spec.graph
    others = shards.shards(operands[sharded:], [value.sharding for value in graph.inputs[sharded:]])
    results = run_program(plan.update.program, [*operands[:sharded], *others], mode.fold(UPDATE_STREAM))
    return [shards.joined(x, value.sharding) for x, value in zip(results, graph.outputs)]


def _gradients(
    pipeline: Pipeline, parameters: Sequence[jax.Array], ports: dict[Port, Any], share: jax.Array
) -> dict[int, jax.Array]:
    """A replica's share of each leaf's gradient, from the accumulators of its parts on every IPU."""
    sums: dict[int, jax.Array] = {}
    for port, tasks in pipeline.contributors.items():
        leaf, _, rows, along = pipeline.parts[port.parameter.part]
        mean = unloaded(ports[port]).astype(accumulator_dtype(pipeline.values[port].dtype))
        # Tasks that share an accumulator leave the mean of their terms in it.
        term = jnp.where(share > 0, mean * (share * len(tasks)), 0).astype(mean.dtype)
        if rows:
            widths = [(0, 0)] * term.ndim
            widths[along] = rows.start, parameters[leaf].shape[along] - rows.stop
            term = jnp.pad(term, widths)
        sums[leaf] = sums[leaf] + term if leaf in sums else term
    return sums


class _Replica:
    """In strict execution, rings and accumulators stay on their tiles from task to task."""

    def __init__(
        self, plan: Plan, pipeline: Pipeline, fixed: dict[Port, Any], feed: Feed, mode: Mode
    ) -> None:
        self.tasks = plan.tasks
        self.pipeline = pipeline
        self.schedule = pipeline.schedule
        self.fixed = fixed
        self.feed = feed
        self.mode = mode
        # Replicas that meet in the loss pass cotangents to each other, so those must carry the weights.
        name = pipeline.batching.axis_name
        self.weights = feed.weights if name is None else jax.lax.pmean(feed.weights, name)
        self.weight_before = jnp.concatenate([jnp.zeros(1, self.weights.dtype), self.weights.cumsum()])

    def run(self, state: Sequence[jax.Array]) -> dict[Port, Any]:
        ports = self._blank_ports() | {State(leaf): array for leaf, array in enumerate(state)}
        if self.schedule.ticks == 1:
            return self._tick(jnp.int32(0), ports)
        if self.schedule.is_phased:
            return functools.reduce(self._phase, range(self.schedule.tasks), ports)

        def tick(number: jax.Array, held: list[Any]) -> list[Any]:  # a list, since JAX would sort the keys
            return list(self._tick(number, dict(zip(ports, held))).values())

        return dict(
            zip(ports, jax.lax.fori_loop(0, jnp.int32(self.schedule.ticks), tick, list(ports.values())))
        )

    def _blank_ports(self) -> dict[Port, Any]:
        ports = {}
        for task in self.tasks:
            for port, value in zip(task.spec.writes, task.program.graph.outputs):
                blank = jnp.zeros(value.shape, value.dtype)
                if isinstance(port, Gradient):
                    ports[port] = loaded(task.program, value, blank, self.mode)
                elif isinstance(port, Stash):
                    ports[port] = _ring(
                        loaded(task.program, value, blank, self.mode), self.pipeline.depth(port)
                    )
                elif isinstance(port, Result):
                    ports[port] = _ring(blank, self.schedule.micro_batches)
        return ports

    def _phase(self, ports: dict[Port, Any], number: int) -> dict[Port, Any]:
        writes = self.pipeline.tasks[number].writes

        def work(micro_batch: jax.Array, written: list[Any]) -> list[Any]:
            return self._work(
                number, number * self.schedule.micro_batches + micro_batch, micro_batch, ports, written
            )

        before = [ports[port] for port in writes]
        return ports | dict(
            zip(writes, jax.lax.fori_loop(0, jnp.int32(self.schedule.micro_batches), work, before))
        )

    def _tick(self, tick: jax.Array, ports: dict[Port, Any]) -> dict[Port, Any]:
        schedule = self.schedule
        for number, task in enumerate(self.pipeline.tasks):
            micro_batch, wait = jnp.divmod(tick - number, schedule.period)
            work = functools.partial(self._work, number, tick, micro_batch, ports)
            written = [ports[port] for port in task.writes]
            if schedule.tasks == 1:
                written = work(written)
            else:
                is_busy = (wait == 0) & (micro_batch >= 0) & (micro_batch < schedule.micro_batches)
                written = jax.lax.cond(is_busy, work, list, written)
            ports = ports | dict(zip(task.writes, written))
        return ports

    def _work(
        self, number: int, tick: jax.Array, micro_batch: jax.Array, ports: dict[Port, Any], written: list[Any]
    ) -> list[Any]:
        task, program, *_ = self.tasks[number]
        is_training = self.pipeline.batching.training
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
                return self.fixed[port] * (own_weight / jnp.where(weight > 0, weight, 1)).astype(
                    self.fixed[port].dtype
                )
            return ports[port] if port in ports else self.fixed[port]

        def write(port: Port, output: Any) -> Any:
            if isinstance(port, Stash | Result):
                return jax.tree.map(with_row, ports[port], output)
            if isinstance(port, State) and not is_training:
                return with_row(ports[port], unloaded(output))
            if isinstance(port, State):
                return jax.lax.select(own_weight > 0, unloaded(output), ports[port])
            return output

        mode = self.mode.fold(self.feed.numbers[micro_batch])
        return list(map(write, task.writes, run_on_chip(program, list(map(read, task.reads.values())), mode)))

    def _weight_seen(self, tasks: Sequence[int], current: int, tick: jax.Array) -> jax.Array:
        """The weight that an accumulator holds once this task has added to it. A tick runs tasks in order."""
        schedule = self.schedule
        if schedule.is_phased:
            done = jnp.stack([tick - task * schedule.micro_batches + 1 for task in tasks])
        else:
            done = jnp.stack([(tick - task - int(task > current)) // schedule.period + 1 for task in tasks])
        return self.weight_before[done.clip(0, schedule.micro_batches)].sum()


def _ring(blank: Any, depth: int) -> Any:
    return jax.tree.map(lambda x: jnp.broadcast_to(x, (depth, *x.shape)), blank)
