"""Run a pipeline tick by tick, with stashes of the planned depth, and join the replicas."""

import collections
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ipujax.ops.rule import accumulator_dtype
from ipujax.plan.partition.slots import Pipeline, Port
from ipujax.runtime.mode import Mode
from ipujax.runtime.program import run_program

# No piece has these numbers, so their random bits are their own.
GRADIENT_STREAM, UPDATE_STREAM = 2**31, 2**31 + 1


class Feed(NamedTuple):
    """What the host gives a replica, with a leading axis of pieces. Before that, one of replicas."""

    pieces: Sequence[jax.Array]
    weights: jax.Array
    numbers: jax.Array  # of the pieces in the whole batch


class Outcome(NamedTuple):
    gradients: dict[int, jax.Array]  # of the trained leaves: the weighted mean over all pieces
    results: list[jax.Array]  # [replica, piece, ...]
    state: list[jax.Array]  # [replica, ...]


def run_pipeline(
    pipeline: Pipeline,
    parameters: Sequence[jax.Array],
    state: Sequence[jax.Array],
    feed: Feed,
    scale: Any,
    mode: Mode,
    axis: str | None = None,
) -> Outcome:
    """The replicas of `feed` run in turn. With `axis`, further ones run on the devices of that mesh axis."""
    parts = [
        parameters[leaf][*[slice(None)] * along, rows.start : rows.stop] if rows else parameters[leaf]
        for leaf, _, rows, along in pipeline.parts
    ]
    fixed = {Port("parameter", i): part for i, part in enumerate(parts)} | {Port("scale", None): scale}
    total = feed.weights.sum() if axis is None else jax.lax.psum(feed.weights.sum(), axis)

    def replica(sums: dict[int, jax.Array] | None, feed: Feed) -> tuple[dict[int, jax.Array], Any]:
        stores = _Replica(pipeline, fixed, feed, mode).run(state)
        share = feed.weights.sum() / jnp.where(total > 0, total, 1)
        gradients = _gradients(pipeline, parameters, stores, share)
        results = [stores[port] for port in sorted(port for port in stores if port.kind == "result")]
        new_state = [stores[Port("state", i)] for i in range(len(state))]
        return (jax.tree.map(jnp.add, sums, gradients) if sums else gradients), (results, new_state)

    if len(feed.weights) == 1:
        sums, stacked = replica(None, jax.tree.map(lambda x: x[0], feed))
        stacked = jax.tree.map(lambda x: x[None], stacked)
    else:
        trained = {part.leaf: parameters[part.leaf] for part in pipeline.parts if part.kind == "trained"}
        zeros = jax.tree.map(lambda p: jnp.zeros(p.shape, accumulator_dtype(p.dtype)), trained)
        sums, stacked = jax.lax.scan(replica, zeros, feed)
    if axis is not None:  # the plan's collectives, for real
        sums, stacked = jax.lax.psum(sums, axis), jax.lax.all_gather(stacked, axis, tiled=True)
    # One replica's only term is a float16 already.
    terms = collections.Counter(
        pipeline.parts[p.key[0]].leaf for p, slots in pipeline.contributors.items() for _ in slots
    )
    rounding, gradients = mode.rounding.fold(GRADIENT_STREAM), {}
    for leaf, x in sums.items():
        dtype = parameters[leaf].dtype
        rounds = dtype == jnp.float16 and terms[leaf] * pipeline.batching.replicas > 1
        gradients[leaf] = rounding.fold(leaf).narrow(x, x.shape) if rounds else x.astype(dtype)
    return Outcome(gradients, *stacked)


def _gradients(
    pipeline: Pipeline, parameters: Sequence[jax.Array], stores: dict[Port, jax.Array], share: jax.Array
) -> dict[int, jax.Array]:
    """A replica's share of each leaf's gradient, from the accumulators of its parts on every IPU."""
    sums: dict[int, jax.Array] = {}
    for port, slots in pipeline.contributors.items():
        leaf, _, rows, along = pipeline.parts[port.key[0]]
        mean = stores[port].astype(accumulator_dtype(stores[port].dtype))
        # Slots that share an accumulator leave the mean of their terms in it.
        term = jnp.where(share > 0, mean * (share * len(slots)), 0).astype(mean.dtype)
        if rows:
            widths = [(0, 0)] * term.ndim
            widths[along] = rows.start, parameters[leaf].shape[along] - rows.stop
            term = jnp.pad(term, widths)
        sums[leaf] = sums[leaf] + term if leaf in sums else term
    return sums


class _Replica:
    def __init__(self, pipeline: Pipeline, fixed: dict[Port, Any], feed: Feed, mode: Mode) -> None:
        self.pipeline, self.schedule = pipeline, pipeline.schedule
        self.fixed, self.feed, self.mode = fixed, feed, mode
        self.weight_before = jnp.concatenate([jnp.zeros(1, feed.weights.dtype), feed.weights.cumsum()])

    def run(self, state: Sequence[jax.Array]) -> dict[Port, jax.Array]:
        pipeline, schedule = self.pipeline, self.schedule
        stores = {Port("state", i): leaf for i, leaf in enumerate(state)}
        for port, value in pipeline.values.items():
            if port.kind in ("gradient", "result", "stash"):
                rows = () if port.kind == "gradient" else (pipeline.depths.get(port, schedule.pieces),)
                stores[port] = jnp.zeros((*rows, *value.shape), value.dtype)
        if schedule.ticks == 1:
            return self._tick(jnp.int32(0), stores)
        ports = list(stores)  # as a list, since JAX would sort a dictionary's keys

        def tick(number: jax.Array, arrays: list[jax.Array]) -> list[jax.Array]:
            return list(self._tick(number, dict(zip(ports, arrays))).values())

        return dict(zip(ports, jax.lax.fori_loop(0, jnp.int32(schedule.ticks), tick, list(stores.values()))))

    def _tick(self, tick: jax.Array, stores: dict[Port, jax.Array]) -> dict[Port, jax.Array]:
        schedule = self.schedule
        for number, slot in enumerate(self.pipeline.slots):
            piece, wait = jnp.divmod(tick - number, schedule.period)
            work = functools.partial(self._work, number, tick, piece, stores)
            written = [stores[port] for port in slot.writes]
            if schedule.slots == 1:
                written = work(written)
            else:
                is_busy = (wait == 0) & (piece >= 0) & (piece < schedule.pieces)
                written = jax.lax.cond(is_busy, work, list, written)
            stores = stores | dict(zip(slot.writes, written))
        return stores

    def _work(
        self,
        number: int,
        tick: jax.Array,
        piece: jax.Array,
        stores: dict[Port, jax.Array],
        written: list[jax.Array],
    ) -> list[jax.Array]:
        slot, depths, weight = self.pipeline.slots[number], self.pipeline.depths, self.feed.weights[piece]
        stores = stores | dict(zip(slot.writes, written))

        def read(port: Port) -> Any:
            if port.kind == "stash":
                return jax.lax.dynamic_index_in_dim(stores[port], piece % depths[port], keepdims=False)
            if port.kind == "piece":
                return jax.lax.dynamic_index_in_dim(self.feed.pieces[port.key], piece, keepdims=False)
            if port.kind == "rate":
                return weight / jnp.where(weight > 0, self._weight_seen(port.key, number, tick), 1)
            return stores[port] if port in stores else self.fixed[port]

        def write(port: Port, array: jax.Array) -> jax.Array:
            if port.kind in ("stash", "result"):
                return jax.lax.dynamic_update_index_in_dim(stores[port], array, piece % len(stores[port]), 0)
            return jax.lax.select(weight > 0, array, stores[port]) if port.kind == "state" else array

        mode = self.mode.fold(self.feed.numbers[piece])
        outputs = run_program(self.pipeline.programs[number], list(map(read, slot.reads)), mode)
        return list(map(write, slot.writes, outputs))

    def _weight_seen(self, slots: Sequence[int], current: int, tick: jax.Array) -> jax.Array:
        """The weight that an accumulator holds once this slot has added to it. A tick runs slots in order."""
        done = jnp.stack([(tick - slot - int(slot > current)) // self.schedule.period + 1 for slot in slots])
        return self.weight_before[done.clip(0, self.schedule.pieces)].sum()
