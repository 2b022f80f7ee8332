"""Branches, loops, and sequences of tensors, which are Python's lists."""

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from ipujax.importers.onnx.operators.registry import Array, is_known, library, operator


class Body(Protocol):
    """A subgraph, as a function."""

    def __call__(self, *inputs: Array, trip: Array = 0) -> list[Array]:
        """Run it. A loop gives the `trip`, so that each draws its own random numbers."""
        ...

    def arrays(self, values: Sequence[Array]) -> tuple[Array, ...]:
        """Return values, known ones too, as JAX's arrays of the types in which the subgraph computes."""
        ...


@operator("If", values_read=1)
def branch(condition: Array, *, then_branch: Body, else_branch: Body) -> Any:
    if is_known(condition):
        return tuple(then_branch() if condition.item() else else_branch())
    return jax.lax.cond(
        condition.reshape(()),
        lambda: then_branch.arrays(then_branch()),
        lambda: else_branch.arrays(else_branch()),
    )


@operator("Scan")
def scan(
    *operands: Array,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Any:
    carried = len(operands) - num_scan_inputs

    def step(states: tuple[Array, ...], row: tuple[Array, list[Array]]) -> Any:
        results = body.arrays(body(*states, *row[1], trip=row[0]))
        return results[:carried], results[carried:]

    inputs = itertools.zip_longest(operands[carried:], scan_input_axes, scan_input_directions, fillvalue=0)
    rows = [jnp.moveaxis(jnp.flip(x, axis) if is_reversed else x, axis, 0) for x, axis, is_reversed in inputs]
    states, stacks = jax.lax.scan(step, body.arrays(operands[:carried]), (jnp.arange(len(rows[0])), rows))
    outputs = itertools.zip_longest(stacks, scan_output_axes, scan_output_directions, fillvalue=0)
    return *states, *(
        jnp.moveaxis(jnp.flip(y, 0) if is_reversed else y, 0, axis) for y, axis, is_reversed in outputs
    )


@operator("Scan", before=9)
def batched_scan(
    lengths: Array, *operands: Array, body: Body, num_scan_inputs: int, directions: Sequence[int] = ()
) -> Any:
    if lengths is not None:
        raise ValueError("sequence_lens is not supported")
    options = {"body": body, "num_scan_inputs": num_scan_inputs, "scan_input_directions": directions}
    return jax.vmap(lambda *row: scan(*row, **options))(*operands)


@operator("Loop")
def loop(trips: Array = None, condition: Array = None, *initial: Array, body: Body) -> Any:
    """Run a loop as a `scan`, which can be differentiated, if its trips are known, and else as a `while`."""
    always, carried = np.array(True), len(initial)
    is_endless = condition is None or (
        is_known(condition) and condition.item() and _never_stops(body, initial)
    )
    if is_endless and trips is not None and is_known(trips):

        def step(states: tuple[Array, ...], trip: Array) -> Any:
            results = body.arrays(body(trip, always, *states, trip=trip)[1:])
            return results[:carried], results[carried:]

        states, stacks = jax.lax.scan(step, body.arrays(initial), jnp.arange(trips.item()))
        return *states, *stacks

    def goes_on(state: tuple[Array, ...]) -> Array:
        return state[1] if trips is None else state[1] & (state[0] < trips.reshape(()))

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        again, *results = body.arrays(body(*state, trip=state[0]))
        if len(results) > carried:
            raise ValueError(
                "it stacks a result of each trip, so the number of trips must not depend on the data"
            )
        return state[0] + 1, jnp.asarray(always if condition is None else again).reshape(()), *results

    first = always if condition is None else condition.reshape(())
    return jax.lax.while_loop(goes_on, advance, body.arrays([np.array(0), first, *initial]))[2:]


def _never_stops(body: Body, initial: Sequence[Array]) -> bool:
    """Return whether a loop's condition stays true whatever the data."""
    conditions = []
    jax.eval_shape(
        lambda trip, *states: conditions.append(body(trip, np.array(True), *states)[0]), 0, *initial
    )
    return is_known(conditions[0]) and bool(conditions[0].item())


@operator("SequenceEmpty")
def empty_sequence(*, dtype: int = 1) -> list[Array]:
    return []


@operator("SequenceConstruct")
def sequence_of(*items: Array) -> list[Array]:
    return list(items)


@operator("SequenceInsert", static=("position",))
def sequence_insert(items: list[Array], item: Array, position: Array = None) -> list[Array]:
    at = len(items) if position is None else position.item()
    return [*items[:at], item, *items[at:]]


@operator("SequenceAt", static=("position",))
def sequence_at(items: list[Array], position: Array) -> Array:
    return items[position.item()]


@operator("SequenceLength", values_read=0)
def sequence_length(items: list[Array]) -> Array:
    return np.array(len(items), np.int64)


@operator("SplitToSequence", static=("sizes",))
def split_to_sequence(x: Array, sizes: Array = None, *, axis: int = 0, keepdims: int = 1) -> list[Array]:
    step = 1 if sizes is None else sizes
    ends = np.cumsum(step)[:-1] if np.ndim(step) else np.arange(step, x.shape[axis], step)
    parts = library(x).split(x, ends.tolist(), axis)
    return [part.squeeze(axis) if sizes is None and not keepdims else part for part in parts]


@operator("ConcatFromSequence")
def concatenate_sequence(items: list[Array], *, axis: int, new_axis: int = 0) -> Array:
    return (library(items).stack if new_axis else library(items).concatenate)(items, axis)
