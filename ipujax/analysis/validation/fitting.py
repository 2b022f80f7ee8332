"""Gradient descent on the timing model's constants, through the times of plans that are already counted."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ipujax.analysis.validation.constants import CONSTANTS, SPARSE_TABLE
from ipujax.analysis.validation.measurements import Case
from ipujax.hardware import PRESETS, RATES, System
from ipujax.plan import Plan
from ipujax.report import trust
from ipujax.timing import timeline_seconds

_STEPS = 300
_PULL = 0.003  # of the start, against a mean absolute error in log time


class CountedPlan(NamedTuple):
    """What fitting needs of one plan."""

    system: System
    counts: np.ndarray
    repeats: np.ndarray
    fits: bool
    shares: dict[str, float]

    @classmethod
    def of(cls, plan: Plan) -> "CountedPlan":
        return cls(plan.system, plan.counts, plan.repeats, plan.fits, trust.time_shares(plan))


class Fitter:
    """The counts of many plans, stacked so that one gradient covers them all."""

    def __init__(self, cases: Sequence[Case], plans: Sequence[CountedPlan]) -> None:
        groups = collections.defaultdict(list)  # of like shapes, so that little of a stack is padding
        for row, plan in enumerate(plans):
            phases, ipus, _ = plan.counts.shape
            groups[phases > 1, ipus > 1, ipus > 8].append(row)
        moves = _may_move(np.array([case.table for case in cases]))
        self._stacks = [(*_stacked([plans[row] for row in rows]), moves[rows]) for rows in groups.values()]
        self._order = np.argsort(np.concatenate(list(groups.values())))
        self._measured = np.array([case.seconds for case in cases])
        self._descend, self._compiled_ratios = jax.jit(self._descent), jax.jit(self._ratios)

    def ratios(self, constants: Mapping[str, float]) -> np.ndarray:
        """Return modeled over measured time, for each case."""
        return np.asarray(self._compiled_ratios(dict(constants)), float)

    def fit(self, weights: np.ndarray) -> dict[str, float]:
        """Return the constants that best explain the cases, each with its weight."""
        return {name: float(f"{value:.3g}") for name, value in zip(CONSTANTS, np.exp(self._descend(weights)))}

    def _ratios(self, constants: Mapping[str, Any]) -> jax.Array:
        def seconds(counts: Any, repeats: Any, rates: dict[str, Any], moves: Any) -> jax.Array:
            own = {
                name: jnp.where(may, constants[name], jax.lax.stop_gradient(constants[name]))
                for name, may in zip(CONSTANTS, moves)
            }
            return timeline_seconds(counts, repeats, PRESETS["bow"].replace(**{**rates, **own}), jnp)

        modeled = jnp.concatenate([jax.vmap(seconds)(*stack) for stack in self._stacks])
        return modeled[self._order] / self._measured

    def _descent(self, weights: jax.Array) -> jax.Array:
        starts = np.log([constant.start for constant in CONSTANTS.values()])
        trusts = np.array([constant.trust for constant in CONSTANTS.values()])

        def loss(logs: jax.Array) -> jax.Array:
            errors = jnp.log(self._ratios(dict(zip(CONSTANTS, jnp.exp(logs)))))
            return weights @ jnp.hypot(errors, 0.02) + _PULL * jnp.square(logs - starts) @ trusts

        optimizer = optax.adam(optax.cosine_decay_schedule(0.1, _STEPS))

        def step(_: Any, state: Any) -> Any:
            updates, moments = optimizer.update(jax.grad(loss)(state[0]), state[1])
            return optax.apply_updates(state[0], updates), moments

        logs = jnp.asarray(starts, jnp.float32)
        return jax.lax.fori_loop(0, _STEPS, step, (logs, optimizer.init(logs)))[0]


def _may_move(tables: np.ndarray) -> np.ndarray:
    """Return whether each row, by its table, may move each constant.

    A constant that a table measures directly follows that table alone, or whole models would bend it to make
    up for what the model lacks. Sparse rows are mostly ratios to a modeled dense time, so they move no other.
    """
    columns = (
        tables == constant.table if constant.table in set(tables) else tables != SPARSE_TABLE
        for constant in CONSTANTS.values()
    )
    return np.stack(list(columns), 1)


def _stacked(plans: Sequence[CountedPlan]) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """Return counts and repeats padded to one shape, and each plan's rates as for a system with one host."""
    largest = map(max, zip(*(plan.counts.shape for plan in plans)))
    counts = np.zeros((len(plans), *largest), np.float32)
    repeats = np.zeros(counts.shape[:2], np.float32)
    for row, plan in enumerate(plans):
        phases, ipus, _ = plan.counts.shape
        counts[row, :phases, :ipus] = plan.counts
        repeats[row, :phases] = plan.repeats
    rates = {name: np.array([getattr(plan.system, name) for plan in plans], np.float32) for name in RATES}
    rates["host_server_bytes_per_second"] *= [plan.system.hosts for plan in plans]
    return counts, repeats, rates
