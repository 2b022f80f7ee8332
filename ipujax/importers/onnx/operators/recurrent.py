"""Recurrent layers. The inputs of all steps are projected at once, and a `scan` does the rest."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ipujax.importers.onnx.operators.registry import Array, choose, operator

_ACTIVATIONS = {"Relu": jax.nn.relu, "Sigmoid": jax.nn.sigmoid, "Tanh": jnp.tanh}
_BACKWARDS = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}


class _Direction(NamedTuple):
    """What a cell needs of one direction of a layer."""

    number: int
    weights: Array  #: those of the hidden state, as `[gates × hidden, hidden]`
    bias: Array
    activations: list[Callable[[Array], Array]]

    def project(self, h: Array, rows: slice = slice(None)) -> Array:
        return jnp.inner(h, self.weights[rows]) + self.bias[rows]


# From a direction, a projected input and the states to the new states.
Cell = Callable[..., tuple[Array, ...]]


def _layer(
    cell: Cell,
    operands: Sequence[Array],
    initial: Sequence[Array],
    activations: Sequence[str],
    direction: str,
    layout: int,
    clip: float | None,
) -> tuple[Array, ...]:
    """Return the hidden state of every step, and then each kind of state after the last."""

    def batch_second(array: Array) -> Array:
        return array.swapaxes(0, 1) if layout else array

    x, w, r, biases, lengths = operands
    backwards = choose("direction", direction, _BACKWARDS)
    x = batch_second(x)
    zeros = jnp.zeros((len(backwards), x.shape[1], r.shape[-1]), x.dtype)
    initial = [zeros if each is None else batch_second(each) for each in initial]
    biases = jnp.zeros((len(w), 2 * w.shape[1]), x.dtype) if biases is None else biases
    fns = [_clipped(choose("activations", name, _ACTIVATIONS), clip) for name in activations]
    count, results = len(fns) // len(backwards), []
    for i, is_backward in enumerate(backwards):
        input_bias, hidden_bias = jnp.split(biases[i], 2)
        own = _Direction(i, r[i], hidden_bias, fns[i * count : (i + 1) * count])
        states = tuple(each[i] for each in initial)
        results.append(_scanned(cell, own, jnp.inner(x, w[i]) + input_bias, states, lengths, is_backward))
    steps, *lasts = zip(*results)
    y = jnp.stack(steps, 1)
    return y.transpose(2, 0, 1, 3) if layout else y, *(jnp.stack(each, 1 if layout else 0) for each in lasts)


def _clipped(fn: Callable[[Array], Array], limit: float | None) -> Callable[[Array], Array]:
    return fn if limit is None else lambda x: fn(x.clip(-limit, limit))


def _scanned(
    cell: Cell, own: _Direction, inputs: Array, states: tuple[Array, ...], lengths: Array, is_backward: bool
) -> tuple[Array, ...]:
    """Run one direction. Past a sequence's length, its states stand still and its outputs are zero."""

    def step(old: tuple[Array, ...], row: tuple[Array, Array]) -> tuple[tuple[Array, ...], Array]:
        projected, is_live = row
        new = cell(own, projected, *old)
        if is_live is None:
            return new, new[0]
        return tuple(jnp.where(is_live, a, b) for a, b in zip(new, old)), jnp.where(is_live, new[0], 0)

    live = None if lengths is None else jnp.arange(len(inputs))[:, None, None] < lengths[:, None]
    lasts, steps = jax.lax.scan(step, states, (inputs, live), reverse=is_backward)
    return steps, *lasts


def _names(given: Sequence[str] | None, usual: list[str], w: Array) -> Sequence[str]:
    return (given or usual * len(w))[: len(usual) * len(w)]


@operator("RNN")
def rnn(
    x: Array,
    w: Array,
    r: Array,
    biases: Array = None,
    lengths: Array = None,
    h: Array = None,
    *,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
) -> Any:
    def cell(own: _Direction, projected: Array, h: Array) -> tuple[Array]:
        return (own.activations[0](projected + own.project(h)),)

    names = _names(activations, ["Tanh"], w)
    return _layer(cell, (x, w, r, biases, lengths), [h], names, direction, layout, clip)


@operator("GRU")
def gru(
    x: Array,
    w: Array,
    r: Array,
    biases: Array = None,
    lengths: Array = None,
    h: Array = None,
    *,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 0,
) -> Any:
    gates, rest = slice(2 * r.shape[-1]), slice(2 * r.shape[-1], None)

    def cell(own: _Direction, projected: Array, h: Array) -> tuple[Array]:
        gate, squash = own.activations
        update, reset = jnp.split(gate(projected[:, gates] + own.project(h, gates)), 2, -1)
        recalled = reset * own.project(h, rest) if linear_before_reset else own.project(reset * h, rest)
        return ((1 - update) * squash(projected[:, rest] + recalled) + update * h,)

    names = _names(activations, ["Sigmoid", "Tanh"], w)
    return _layer(cell, (x, w, r, biases, lengths), [h], names, direction, layout, clip)


@operator("LSTM")
def lstm(
    x: Array,
    w: Array,
    r: Array,
    biases: Array = None,
    lengths: Array = None,
    h: Array = None,
    c: Array = None,
    peepholes: Array = None,
    *,
    activations: list[str] | None = None,
    clip: float | None = None,
    direction: str = "forward",
    hidden_size: int = 0,
    input_forget: int = 0,
    layout: int = 0,
) -> Any:
    def cell(own: _Direction, projected: Array, h: Array, c: Array) -> tuple[Array, Array]:
        gate, squash, emit = own.activations
        *sums, candidate = jnp.split(projected + own.project(h), 4, -1)

        def opened(index: int, c: Array) -> Array:
            if peepholes is None:
                return gate(sums[index])
            return gate(sums[index] + c * peepholes[own.number].reshape(3, -1)[index])

        enter = opened(0, c)
        c = (1 - enter if input_forget else opened(2, c)) * c + enter * squash(candidate)
        return opened(1, c) * emit(c), c

    names = _names(activations, ["Sigmoid", "Tanh", "Tanh"], w)
    return _layer(cell, (x, w, r, biases, lengths), [h, c], names, direction, layout, clip)
